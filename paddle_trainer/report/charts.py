"""Gives the figures of the page's charts, as plain data. The page's scripts draw them."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest, offloaded_bytes
from paddle_trainer.analysis.figures import PredictorFigures, Summary
from paddle_trainer.analysis.services import read_service
from paddle_trainer.analysis.step_totals import PHASES, StepBlock
from paddle_trainer.analysis.summary import empty_digest, read_digest, seen_from
from paddle_trainer.language import LANGUAGES, speaking, tr
from paddle_trainer.report.call_series import call_series
from paddle_trainer.report.layer_tree import LayerNode, LayerTree
from paddle_trainer.report.sentences import describe_moment
from paddle_trainer.report.series import ChartMark, Curve, OffloadBlock, Point, Series
from paddle_trainer.trace.reader import Trace
from paddle_trainer.trace.records import AnyRecord, Offload
from paddle_trainer.units import GIB, KIB, MIB, MILLISECOND, SECOND, format_bytes, format_duration

Data = dict[str, object]

_STRETCHES = 8000  # for all charted ranks together, which bounds the file's size
_MOST_STRETCHES_A_RANK = 2000  # more than a screen has pixels
_BYTE_UNITS = {"KiB": KIB, "MiB": MIB, "GiB": GIB}
_CLOCK_UNITS = {"s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND}
_STEP_UNITS = {"ms": MILLISECOND, "s": SECOND}
_LONGEST_LABEL = 120
_NOTHING = Offload(step=0, activations=0, wall=0)
_LEVELS_OF_THE_PEAK = ("peak", "highest", "resident", "resting")  # the curves that can show a tile's figure


class _Unit(NamedTuple):
    name: str
    size: int


class ChartedRank(NamedTuple):
    """What the page reads of a rank beyond the summary."""

    number: int
    series: Series
    digest: Digest | None  # unless the summary has this rank's layers

    def view(self, summary: Summary) -> Summary:
        figures = next(rank for rank in summary.ranks if rank.rank == self.number)
        return seen_from(summary, figures, self.digest)


def read_ranks(summary: Summary, traces: list[Trace]) -> list[ChartedRank]:
    stretches = min(_STRETCHES // len(traces), _MOST_STRETCHES_A_RANK)
    return [_read_rank(summary, trace, stretches) for trace in traces]


def _read_rank(summary: Summary, trace: Trace, stretches: int) -> ChartedRank:
    number = trace.whole_header().rank
    service = read_service(trace) if summary.is_of_calls else None
    if service:  # its trace is small
        digest = None if number == summary.peak_rank else read_digest(trace)
        return ChartedRank(number, call_series(trace, service, stretches), digest)
    if number == summary.peak_rank:
        return ChartedRank(number, Series(trace, stretches), None)
    digest = empty_digest(trace)
    return ChartedRank(number, Series(_also_into(digest, trace), stretches), digest)


def _also_into(digest: Digest, trace: Trace) -> Iterator[AnyRecord]:
    for chunk in trace.chunks():
        digest.extend(chunk)
        yield from chunk


def chart_data(summary: Summary, ranks: list[ChartedRank]) -> Data:
    """Chart each rank, for every language. The ranks share one unit of time, so a zoom holds for all."""
    clock = _unit(_CLOCK_UNITS, max(rank.series.end for rank in ranks))
    charted = [_rank_charts(rank.view(summary), rank.series, clock.size) for rank in ranks]
    return {"clock": clock.name, "of_calls": summary.is_of_calls, "ranks": charted}


def _rank_charts(view: Summary, series: Series, clock: int) -> Data:
    return {
        "rank": view.peak_rank,
        "memory": memory_chart(series, view, clock),
        "time": time_chart(series),
        "offload": offload_chart(series),
        "sizes": [size_chart(predictor) for predictor in view.predictors if predictor.by_input_size],
        "layers": list(map(_node, LayerTree(view.layers).nodes)),
    }


def _in_each_language(describe: Callable[[], str]) -> dict[str, str]:
    words = {}
    for language in LANGUAGES:
        with speaking(language):
            words[language] = describe()
    return words


def _label(text: str) -> str:
    if len(text) <= _LONGEST_LABEL:
        return text
    return text[: _LONGEST_LABEL - 1] + "…"


def _unit(units: dict[str, int], largest: float) -> _Unit:
    """Pick the largest unit of which there are at least two, or else the smallest."""
    smallest, *larger = map(_Unit._make, units.items())
    return next((unit for unit in reversed(larger) if largest >= 2 * unit.size), smallest)


def memory_chart(series: Series, view: Summary, clock: int) -> Data:
    curves, marks, peak = series.curves, series.marks(), view.peak
    tensors = {"peak": curves["tensors_peak"], "live": curves["tensors_live"], "reserved": curves["reserved"]}
    host = {"resident": curves["process"], "resting": curves["process_live"], "workers": curves["workers"]}
    panels = {
        "tensors": _panel(_points(tensors, series.highest), curves["device_limit"], peak.tensor_bytes, clock),
        "process": _panel(_points(host, None), curves["process_limit"], peak.rss_bytes, clock),
    }
    if view.status == "killed":
        killed = ChartMark(
            "failure", series.end, series.end, lambda: tr("Killed {place}", place=describe_moment(view, view.last))
        )
        marks.append(killed)
    # A rank records its wait for another's evaluation too. Only the verdict tells whether the run stalled.
    has_stalled = any(finding.id == "stall" for finding in view.findings)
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
            {
                "kind": mark.kind,
                "start": round(mark.start / clock, 7),
                "end": round(mark.end / clock, 7),
                "text": _in_each_language(mark.describe),
            }
            for mark in marks
            if has_stalled or mark.kind != "stall"
        ],
        "workers": _unless_drawn(peak.workers_bytes, host["workers"].points()),
    }


def _points(curves: dict[str, Curve], highest: Point | None) -> dict[str, list[Point]]:
    drawn = {name: curve.points() for name, curve in curves.items()}
    if highest:
        drawn["highest"] = [highest]
    return {name: points for name, points in drawn.items() if points}


def _unless_drawn(size: int | None, points: list[Point]) -> str | None:
    """Return a tile's figure, if a reader would not find it at the top of its curve."""
    if size and points and format_bytes(max(points).bytes) != format_bytes(size):
        return format_bytes(size)
    return None


def _panel(drawn: dict[str, list[Point]], ceiling: Curve, peak: int | None, clock: int) -> Data | None:
    if not drawn:
        return None
    top = max(peak or 0, *(max(points).bytes for points in drawn.values()))
    unit = _unit(_BYTE_UNITS, top)
    limits, limit = ceiling.points(), None
    if limits:
        limit = _columns(limits, clock, unit.size) | {"text": format_bytes(min(limits).bytes)}
    levels = [point for name in _LEVELS_OF_THE_PEAK for point in drawn.get(name, ())]
    return {
        "unit": unit.name,
        "top": top / unit.size,
        "peak": _tiles_figure(peak, levels, clock, unit.size) if peak else None,
        "curves": {name: _columns(points, clock, unit.size) for name, points in drawn.items() if name != "highest"},
        "limit": limit,
    }


def _tiles_figure(peak: int, levels: list[Point], clock: int, unit: int) -> Data:
    """Place a tile's figure on its curve, or give what the curve has instead, so that the page can say why."""
    figure: Data = {"text": format_bytes(peak), "y": round(peak / unit, 4)}
    same = [point for point in levels if format_bytes(point.bytes) == figure["text"]]
    if same:
        first = min(same, key=lambda point: (point.bytes != peak, point.stage == "init", point.at))
        figure["x"] = round(first.at / clock, 7)
    highest = max(levels, default=None)
    if highest and highest.bytes > peak and highest not in same:
        figure["start_up" if highest.stage == "init" else "exceeded"] = format_bytes(highest.bytes)
    below = [point.bytes for point in levels if point.bytes < peak]
    if below and not same and "exceeded" not in figure:
        figure["drawn"] = format_bytes(max(below))
    return figure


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
        spent = block.mean_phases()[phase]
        if not (block.timed or spent):
            return None
        return round(spent / unit, 4)

    def untimed(block: StepBlock) -> float | None:
        if block.timed:
            return None
        return round((block.wall - block.long_waits) / block.steps / unit, 4)

    return {
        "unit": unit_name,
        "first": [block.first for block in blocks],
        "last": [block.last for block in blocks],
        "phases": {name: [mean(block, phase) for block in blocks] for phase, name in enumerate(PHASES)},
        "untimed": [untimed(block) for block in blocks],
        "slowest": [round(block.slowest / unit, 4) for block in blocks],
        "all_shown": all(block.steps == 1 for block in blocks),
    }


def offload_chart(series: Series) -> Data | None:
    blocks = _with_idle_steps(series.offloads.values(), series.times.values())
    if not any(offloaded_bytes(block.most) for block in blocks):
        return None
    size = _unit(_BYTE_UNITS, max(offloaded_bytes(block.most) for block in blocks))
    time = _unit(_STEP_UNITS, max(block.most.wall for block in blocks))
    return {
        "unit": size.name,
        "time_unit": time.name,
        "first": [block.first for block in blocks],
        "last": [block.last for block in blocks],
        "activations": [round(block.most.activations / size.size, 4) for block in blocks],
        "optimizer": [round(block.most.optimizer / size.size, 4) for block in blocks],
        "time": [round(block.most.wall / time.size, 4) for block in blocks],
    }


def _with_idle_steps(moving: list[OffloadBlock], steps: list[StepBlock]) -> list[OffloadBlock]:
    """Add a block for each stretch of steps that moved nothing, since those have no records."""
    if not (moving and steps):
        return moving
    before, after = OffloadBlock(0, steps[0].first - 1, _NOTHING), OffloadBlock(steps[-1].last + 1, 0, _NOTHING)
    idle = [
        OffloadBlock(earlier.last + 1, later.first - 1, _NOTHING)
        for earlier, later in itertools.pairwise([before, *moving, after])
        if earlier.last + 1 < later.first
    ]
    return sorted([*moving, *idle], key=lambda block: block.first)


def size_chart(predictor: PredictorFigures) -> Data:
    """Chart what a predictor's calls needed against the size of their inputs."""
    calls = predictor.by_input_size
    unit = _unit(_BYTE_UNITS, max(call.bytes for call in calls))
    return {
        "name": _label(predictor.name),
        "unit": unit.name,
        "peak": predictor.peak_bytes,
        "buffers": predictor.buffer_bytes > 0 and format_bytes(predictor.buffer_bytes),
        "x": [call.elements for call in calls],
        "y": [round(call.bytes / unit.size, 4) for call in calls],
        "text": [format_bytes(call.bytes) for call in calls],
        "shape": [call.shape for call in calls],
        "call": [call.call for call in calls],
    }


def _node(node: LayerNode) -> Data:
    layer = node.layer
    forward = layer.forward_seconds * SECOND
    return {
        "parent": node.parent,
        "label": _label(node.label),
        "name": _label(layer.name or layer.type),
        "type": _label(layer.type),
        "count": layer.count,
        "activations": [layer.activation_bytes, format_bytes(layer.activation_bytes)],
        "parameters": [layer.parameter_bytes, format_bytes(layer.parameter_bytes)],
        "time": [forward, format_duration(forward)],
        "backward": None if layer.backward_peak_bytes is None else format_bytes(layer.backward_peak_bytes),
    }
