"""What Paddle lets us see inside: a tensor's release, the graph behind it, and the layers below a layer."""

from collections.abc import Callable
from typing import Any

from paddle_trainer.protocols import Layer, Tensor


class _Finalizer:
    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __del__(self) -> None:
        self._action()


def after_release(tensor: Tensor, key: str, action: Callable[[], object]) -> None:
    """Paddle 3 drops a tensor's attributes just after its memory. Before that it has none, and nothing is done."""
    if hasattr(tensor, "__dict__"):
        setattr(tensor, key, _Finalizer(action))


def forget_release(tensor: Tensor | None, key: str) -> None:
    """The action runs once more."""
    getattr(tensor, "__dict__", {}).pop(key, None)


def has_graph(tensor: Tensor) -> bool:
    return not (tensor.stop_gradient or tensor.is_leaf)


def graph_size(tensor: Any, most: int) -> int:
    """Its nodes, as far as `most`."""
    nodes, seen = [tensor.grad_fn], set[int]()
    while nodes and len(seen) < most:
        node = nodes.pop()
        if node is not None and node.node_ptr() not in seen:
            seen.add(node.node_ptr())
            nodes += node.next_functions
    return len(seen)


def tree(layer: Layer) -> list[Layer]:
    """The layer and all below it, each once. `sublayers` is slower, may be overridden, and fails when half built."""
    found = {id(layer): layer}
    layers = [layer]
    for parent in layers:
        for child in parent._sub_layers.values():
            if child is not None and id(child) not in found:
                layers.append(found.setdefault(id(child), child))
    return layers
