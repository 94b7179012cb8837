"""Gives one rank's model as a tree with repeated blocks folded into one, and the source lines of each node."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from paddle_trainer.analysis.figures import LayerFigures, LineFigures
from paddle_trainer.analysis.layers import block_pattern, group_layers

_MOST_LINES = 200  # which bounds the page's size


class LayerNode(NamedTuple):
    parent: int | None
    layer: LayerFigures

    @property
    def label(self) -> str:
        """The last part of its name, unless that is only a number."""
        last = self.layer.name.rpartition(".")[2]
        if block_pattern(last) in ("", "*"):
            return self.layer.type
        return last

    @property
    def title(self) -> str:
        """Its whole name. Numbered layers differ only by their types."""
        name = self.layer.name
        if name and self.label == self.layer.type:
            return f"{name} ({self.layer.type})"
        return name or self.layer.type


class LayerTree:
    """A node follows its parent, and node 0 is the model."""

    def __init__(self, layers: Sequence[LayerFigures]) -> None:
        self.nodes: list[LayerNode] = []
        self._node_of = {"": 0}  # by a layer's name
        root = next((layer for layer in layers if not layer.name), None)
        if root:
            self.nodes = self._fold(root, [layer for layer in layers if layer.name])

    def _fold(self, root: LayerFigures, sublayers: list[LayerFigures]) -> list[LayerNode]:
        nodes: dict[tuple[int, str, str], int] = {}
        members: list[tuple[int | None, list[LayerFigures]]] = [(None, [root])]
        for layer in sorted(sublayers, key=lambda layer: layer.name.count(".")):
            parent = self._nearest_node(layer.name.rpartition(".")[0])
            if not layer.calls and layer.type == "LayerList":  # it would only repeat the row below it
                self._node_of[layer.name] = parent
                continue
            kin = (parent, layer.type, block_pattern(layer.name))
            node = self._node_of[layer.name] = nodes.setdefault(kin, len(members))
            if node == len(members):
                members.append((parent, []))
            members[node][1].append(layer)
        return [LayerNode(parent, group_layers(group)[0]) for parent, group in members]

    def _nearest_node(self, name: str) -> int:
        while name not in self._node_of:  # a layer's own name may hold dots
            name = name.rpartition(".")[0]
        return self._node_of[name]

    def lines_by_node(self, lines: Sequence[LineFigures]) -> dict[int, list[tuple[LineFigures, int]]]:
        """Share out each line's bytes among the nodes that ran it. The largest come first."""
        shares: Counter[tuple[int, int]] = Counter()
        for index, line in enumerate(lines):
            for name, size in line.numbered_layers.items():
                shares[self._nearest_node(name), index] += size
        groups: defaultdict[int, list[tuple[LineFigures, int]]] = defaultdict(list)
        for (node, index), size in shares.most_common(_MOST_LINES):
            groups[node].append((lines[index], size))
        return groups
