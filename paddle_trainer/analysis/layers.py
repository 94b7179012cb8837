"""Turns the records of layers and source lines into figures, and sums those of repeated blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from paddle_trainer.analysis.figures import LayerFigures, LineFigures, highest
from paddle_trainer.trace.records import Layer, Line
from paddle_trainer.units import SECOND


def layer_figures(layer: Layer) -> LayerFigures:
    return LayerFigures(
        name=layer.name,
        type=layer.type,
        activation_bytes=layer.activations,
        own_activation_bytes=layer.own_activations,
        parameter_bytes=layer.parameter_bytes,
        forward_seconds=layer.forward_time / SECOND,
        backward_peak_bytes=layer.backward_peak,
        calls=layer.calls,
    )


def block_pattern(name: str) -> str:
    """Put "*" for each number in a layer's name, as in `layers.*.mlp`."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def group_layers(layers: Iterable[LayerFigures]) -> list[LayerFigures]:
    """Sum layers of one type whose names differ only in numbers. The order stays the model's."""
    groups: defaultdict[tuple[str, str], list[LayerFigures]] = defaultdict(list)
    for layer in layers:
        groups[block_pattern(layer.name), layer.type].append(layer)
    return [_sum_of_layers(members) for members in groups.values()]


def _sum_of_layers(members: list[LayerFigures]) -> LayerFigures:
    if len(members) == 1:
        return members[0]
    return LayerFigures(
        name=block_pattern(members[0].name),
        type=members[0].type,
        activation_bytes=sum(layer.activation_bytes for layer in members),
        own_activation_bytes=sum(layer.own_activation_bytes for layer in members),
        parameter_bytes=sum(layer.parameter_bytes for layer in members),
        forward_seconds=sum(layer.forward_seconds for layer in members),
        backward_peak_bytes=highest(*(layer.backward_peak_bytes for layer in members)),
        calls=sum(layer.calls for layer in members),
        count=sum(layer.count for layer in members),
    )


def group_lines(lines: Iterable[Line]) -> list[LineFigures]:
    """Give each source line once, whatever the layers that ran it, the largest first."""
    groups: defaultdict[Line, Counter[str]] = defaultdict(Counter)
    for line in lines:
        groups[replace(line, layer="", bytes=0)][line.layer] += line.bytes
    figures = [
        LineFigures(
            file=line.file,
            line=line.line,
            function=line.function,
            text=line.text,
            bytes=by_layer.total(),
            layers=_by_pattern(by_layer),
            numbered_layers=dict(by_layer),
        )
        for line, by_layer in groups.items()
    ]
    return sorted(figures, key=lambda line: -line.bytes)


def _by_pattern(by_layer: Counter[str]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for name, size in by_layer.items():
        sums[block_pattern(name)] += size
    return dict(sums)
