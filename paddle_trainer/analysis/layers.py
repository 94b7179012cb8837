"""The layers' figures, one by one and with repeated blocks grouped."""

from collections import defaultdict
from collections.abc import Iterable

from paddle_trainer.analysis.figures import LayerFigures
from paddle_trainer.analysis.readings import highest
from paddle_trainer.trace.records import Layer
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
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def group_layers(layers: Iterable[LayerFigures]) -> list[LayerFigures]:
    """Sum layers of one type whose names differ only in numbers, as `layers.*.mlp`. The order stays the model's."""
    groups: defaultdict[tuple[str, str], list[LayerFigures]] = defaultdict(list)
    for layer in layers:
        groups[block_pattern(layer.name), layer.type].append(layer)
    return [members[0] if len(members) == 1 else _sum(pattern, members) for (pattern, _), members in groups.items()]


def _sum(name: str, members: list[LayerFigures]) -> LayerFigures:
    return LayerFigures(
        name=name,
        type=members[0].type,
        activation_bytes=sum(layer.activation_bytes for layer in members),
        own_activation_bytes=sum(layer.own_activation_bytes for layer in members),
        parameter_bytes=sum(layer.parameter_bytes for layer in members),
        forward_seconds=sum(layer.forward_seconds for layer in members),
        backward_peak_bytes=highest(*(layer.backward_peak_bytes for layer in members)),
        calls=sum(layer.calls for layer in members),
        count=sum(layer.count for layer in members),
    )
