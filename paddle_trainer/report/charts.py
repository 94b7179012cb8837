"""The figures behind the page's charts, as plain data. page.js decides how they look."""

import html
from collections.abc import Sequence
from typing import Any

from paddle_trainer.analysis.figures import LayerFigures
from paddle_trainer.analysis.layers import block_pattern, group_layers
from paddle_trainer.analysis.series import Series
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.analysis.thinning import Curve, Point, StepBlock
from paddle_trainer.units import GIB, KIB, MIB, MILLISECOND, SECOND, format_bytes, format_duration

Data = dict[str, Any]

_BYTE_UNITS = {"KiB": KIB, "MiB": MIB, "GiB": GIB}
_CLOCK_UNITS = {"s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND}
_STEP_UNITS = {"ms": MILLISECOND, "s": SECOND}
_LONGEST_LABEL = 120


def plotly_text(text: str) -> str:
    """Plotly reads labels as a dialect of HTML, with links and styles."""
    shown = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
    return html.escape(shown, quote=False)


def _unit(units: dict[str, int], largest: float) -> tuple[str, int]:
    """The largest unit of which there are at least two."""
    return next((unit for unit in reversed(units.items()) if largest >= 2 * unit[1]), next(iter(units.items())))


def memory_chart(series: Series) -> Data:
    clock_name, clock = _unit(_CLOCK_UNITS, series.end)
    tensors = {"peak": series.peaks, "live": series.live, "reserved": series.reserved}
    host = {"resident": series.rss, "workers": series.workers}
    panels = {
        "tensors": _panel(tensors, series.device_ceiling, series.highest, clock),
        "process": _panel(host, series.host_ceiling, None, clock),
    }
    return {
        "clock": clock_name,
        "end": series.end / clock,
        "thinned": series.peaks.is_thinned or series.rss.is_thinned,
        "panels": {name: panel for name, panel in panels.items() if panel},
        "spans": [
            {
                "name": plotly_text(span.name),
                "start": round(span.start / clock, 7),
                "end": round(span.end / clock, 7),
                "length": format_duration(span.end - span.start) + ("" if span.finished else ", unfinished"),
            }
            for span in series.spans()
        ],
    }


def _panel(curves: dict[str, Curve], ceiling: Curve, highest: Point | None, clock: int) -> Data | None:
    drawn = {name: points for name, curve in curves.items() if (points := curve.points())}
    if highest:
        drawn["highest"] = [highest]
    if not drawn:
        return None
    top = max(max(points)[0] for points in drawn.values())
    unit_name, unit = _unit(_BYTE_UNITS, top)
    limits = ceiling.points()
    return {
        "unit": unit_name,
        "top": top / unit,
        "highest": highest and format_bytes(highest[0]),
        "curves": {name: _columns(points, clock, unit) for name, points in drawn.items()},
        "limit": _columns(limits, clock, unit) | {"text": format_bytes(min(limits)[0])} if limits else None,
    }


def _columns(points: list[Point], clock: int, unit: int) -> Data:
    return {
        "x": [round(at / clock, 7) for _, at, _ in points],
        "y": [round(size / unit, 4) for size, _, _ in points],
        "step": [step for _, _, step in points],
    }


def time_chart(series: Series) -> Data | None:
    blocks = [block for block in series.times.values() if block.steps]
    if not blocks:
        return None
    typical = sorted(block.wall / block.steps for block in blocks)[len(blocks) // 2]
    unit_name, unit = _unit(_STEP_UNITS, typical)

    def mean(block: StepBlock, phase: int) -> float | None:
        return round(block.phases[phase] / block.timed / unit, 4) if block.timed else None

    return {
        "unit": unit_name,
        "first": [block.first for block in blocks],
        "last": [block.last for block in blocks],
        "phases": {name: [mean(block, phase) for block in blocks] for phase, name in enumerate(PHASES)},
        "slowest": [round(block.slowest / unit, 4) for block in blocks],
        "all_shown": all(block.steps == block.timed == 1 for block in blocks),
    }


def layer_chart(layers: Sequence[LayerFigures]) -> list[Data]:
    """The model as a tree with repeated blocks folded into one. A node follows its parent, and node 0 is the model."""
    root = next((layer for layer in layers if not layer.name), None)
    if root is None:
        return []
    node_of: dict[str, int] = {"": 0}
    nodes: dict[tuple[int, str, str], int] = {}
    members: list[tuple[int | None, list[LayerFigures]]] = [(None, [root])]
    for layer in sorted((layer for layer in layers if layer.name), key=lambda layer: layer.name.count(".")):
        parent = node_of.get(layer.name.rpartition(".")[0], 0)
        if not layer.calls and layer.type == "LayerList":  # it would only repeat the row below it
            node_of[layer.name] = parent
            continue
        kin = (parent, layer.type, block_pattern(layer.name))
        node = node_of[layer.name] = nodes.setdefault(kin, len(members))
        if node == len(members):
            members.append((parent, []))
        members[node][1].append(layer)
    return [_node(parent, group_layers(group)[0]) for parent, group in members]


def _node(parent: int | None, layer: LayerFigures) -> Data:
    own_name = layer.name.rpartition(".")[2]
    label = layer.type if block_pattern(own_name) in ("", "*") else own_name
    forward = layer.forward_seconds * SECOND
    return {
        "parent": parent,
        "label": plotly_text(label),
        "name": plotly_text(layer.name or layer.type),
        "type": plotly_text(layer.type),
        "count": layer.count,
        "activations": [layer.activation_bytes, format_bytes(layer.activation_bytes)],
        "parameters": [layer.parameter_bytes, format_bytes(layer.parameter_bytes)],
        "time": [forward, format_duration(forward)],
        "backward": None if layer.backward_peak_bytes is None else format_bytes(layer.backward_peak_bytes),
    }
