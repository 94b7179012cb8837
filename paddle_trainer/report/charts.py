"""Gives the figures of the page's charts, as plain data. page.js draws them."""

from collections.abc import Sequence
from typing import NamedTuple

from paddle_trainer.analysis.figures import LayerFigures, RankSummary, Summary
from paddle_trainer.analysis.layers import block_pattern, group_layers
from paddle_trainer.analysis.services import read_service
from paddle_trainer.analysis.step_totals import PHASES, StepBlock
from paddle_trainer.report.call_series import call_series
from paddle_trainer.report.sentences import describe_moment
from paddle_trainer.report.series import ChartMark, Curve, Point, Series
from paddle_trainer.trace.reader import Trace
from paddle_trainer.units import GIB, KIB, MIB, MILLISECOND, SECOND, format_bytes, format_duration

Data = dict[str, object]

_STRETCHES = 8000  # for all charted ranks together, which bounds the file's size
_MOST_STRETCHES_A_RANK = 2000  # more than a screen has pixels
_BYTE_UNITS = {"KiB": KIB, "MiB": MIB, "GiB": GIB}
_CLOCK_UNITS = {"s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND}
_STEP_UNITS = {"ms": MILLISECOND, "s": SECOND}
_LONGEST_LABEL = 120


class _Unit(NamedTuple):
    name: str
    size: int


def chart_data(summary: Summary, traces: list[Trace]) -> Data:
    """Chart the layers, and the ranks of `traces` over time. They share one unit of time, so a zoom holds for all."""
    stretches = min(_STRETCHES // len(traces), _MOST_STRETCHES_A_RANK)
    all_series = {trace.whole_header().rank: _series(summary, trace, stretches) for trace in traces}
    clock_name, clock = _unit(_CLOCK_UNITS, max(series.end for series in all_series.values()))
    figures = {rank.rank: rank for rank in summary.ranks}
    ranks = [
        {"rank": rank, "memory": memory_chart(series, summary, figures[rank], clock), "time": time_chart(series)}
        for rank, series in all_series.items()
    ]
    return {"clock": clock_name, "of_calls": summary.is_of_calls, "ranks": ranks, "layers": layer_chart(summary.layers)}


def _series(summary: Summary, trace: Trace, stretches: int) -> Series:
    service = read_service(trace) if summary.is_of_calls else None
    if service:
        return call_series(trace, service, stretches)
    return Series(trace, stretches)


def _label(text: str) -> str:
    if len(text) <= _LONGEST_LABEL:
        return text
    return text[: _LONGEST_LABEL - 1] + "…"


def _unit(units: dict[str, int], largest: float) -> _Unit:
    """Pick the largest unit of which there are at least two, or else the smallest."""
    smallest, *larger = map(_Unit._make, units.items())
    return next((unit for unit in reversed(larger) if largest >= 2 * unit.size), smallest)


def memory_chart(series: Series, summary: Summary, rank: RankSummary, clock: int) -> Data:
    curves, marks = series.curves, series.marks()
    tensors = {"peak": curves["tensors_peak"], "live": curves["tensors_live"], "reserved": curves["reserved"]}
    host = {"resident": curves["process"], "resting": curves["process_live"], "workers": curves["workers"]}
    panels = {
        "tensors": _panel(tensors, curves["device_limit"], series.highest, clock),
        "process": _panel(host, curves["process_limit"], None, clock),
    }
    if rank.status == "killed":
        marks.append(ChartMark("failure", series.end, series.end, f"Killed {describe_moment(summary, rank.last)}"))
    # A rank records its wait for another's evaluation too. Only the verdict tells whether the run stalled.
    has_stalled = any(finding.id == "stall" for finding in summary.findings)
    return {
        "end": series.end / clock,
        "thinned": tensors["peak"].is_thinned or host["resident"].is_thinned,
        "panels": {name: panel for name, panel in panels.items() if panel},
        "spans": [
            {
                "name": _label(span.name),
                "start": round(span.start / clock, 7),
                "end": round(span.end / clock, 7),
            }
            for span in series.spans()
        ],
        "marks": [
            {"kind": kind, "start": round(start / clock, 7), "end": round(end / clock, 7), "text": text}
            for kind, start, end, text in marks
            if has_stalled or kind != "stall"
        ],
    }


def _panel(curves: dict[str, Curve], ceiling: Curve, highest: Point | None, clock: int) -> Data | None:
    drawn = {name: curve.points() for name, curve in curves.items()}
    drawn = {name: points for name, points in drawn.items() if points}
    if highest:
        drawn["highest"] = [highest]
    if not drawn:
        return None
    top = max(max(points).bytes for points in drawn.values())
    unit = _unit(_BYTE_UNITS, top)
    limits, limit = ceiling.points(), None
    if limits:
        limit = _columns(limits, clock, unit.size) | {"text": format_bytes(min(limits).bytes)}
    return {
        "unit": unit.name,
        "top": top / unit.size,
        "highest": highest and format_bytes(highest.bytes),
        "curves": {name: _columns(points, clock, unit.size) for name, points in drawn.items()},
        "limit": limit,
    }


def _columns(points: list[Point], clock: int, unit: int) -> Data:
    return {
        "x": [round(point.at / clock, 7) for point in points],
        "y": [round(point.bytes / unit, 4) for point in points],
        "step": [point.step for point in points],
        "stage": {index: _label(point.stage) for index, point in enumerate(points) if point.stage != "train"},
    }


def time_chart(series: Series) -> Data | None:
    blocks = [block for block in series.times.values() if block.steps]
    if not blocks:
        return None
    typical = sorted(block.wall / block.steps for block in blocks)[len(blocks) // 2]
    unit_name, unit = _unit(_STEP_UNITS, typical)

    def mean(block: StepBlock, phase: int) -> float | None:
        if not block.timed:
            return None
        return round(block.phases[phase] / block.timed / unit, 4)

    return {
        "unit": unit_name,
        "first": [block.first for block in blocks],
        "last": [block.last for block in blocks],
        "phases": {name: [mean(block, phase) for block in blocks] for phase, name in enumerate(PHASES)},
        "untimed": [None if block.timed else round(block.wall / block.steps / unit, 4) for block in blocks],
        "slowest": [round(block.slowest / unit, 4) for block in blocks],
        "all_shown": all(block.steps == 1 for block in blocks),
    }


def layer_chart(layers: Sequence[LayerFigures]) -> list[Data]:
    """Give the model as a tree with repeated blocks folded into one. A node follows its parent, and 0 is the model."""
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
    label = layer.name.rpartition(".")[2]
    if block_pattern(label) in ("", "*"):
        label = layer.type
    forward = layer.forward_seconds * SECOND
    return {
        "parent": parent,
        "label": _label(label),
        "name": _label(layer.name or layer.type),
        "type": _label(layer.type),
        "count": layer.count,
        "activations": [layer.activation_bytes, format_bytes(layer.activation_bytes)],
        "parameters": [layer.parameter_bytes, format_bytes(layer.parameter_bytes)],
        "time": [forward, format_duration(forward)],
        "backward": None if layer.backward_peak_bytes is None else format_bytes(layer.backward_peak_bytes),
    }
