"""The figures of the page's charts, as plain data. page.js draws them."""

from collections.abc import Iterator, Sequence

from paddle_trainer.analysis.figures import LayerFigures, RankSummary, Summary, block_pattern, group_layers
from paddle_trainer.analysis.series import Curve, Event, Point, Series, StepBlock
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.analysis.wording import count_of, describe_place
from paddle_trainer.trace.reader import Trace
from paddle_trainer.trace.records import Checkpoint, MicroBatch, Stall
from paddle_trainer.units import GIB, KIB, MIB, MILLISECOND, SECOND, format_bytes, format_duration

Data = dict[str, object]

_STRETCHES = 8000  # for all charted ranks together, which bounds the file's size
_MOST_STRETCHES_A_RANK = 2000  # more than a screen has pixels
_BYTE_UNITS = {"KiB": KIB, "MiB": MIB, "GiB": GIB}
_CLOCK_UNITS = {"s": SECOND, "min": 60 * SECOND, "h": 3600 * SECOND}
_STEP_UNITS = {"ms": MILLISECOND, "s": SECOND}
_LONGEST_LABEL = 120
_REASONS = {
    "out_of_memory": "after an OOM",
    "grown": "to try a larger size",
    "budget": "for the budget",
    "refused": "after a setting was refused",
}


def chart_data(summary: Summary, traces: list[Trace]) -> Data:
    """`traces` are the ranks to chart over time. They share one unit of time, so that a zoom holds for all."""
    stretches = min(_STRETCHES // len(traces), _MOST_STRETCHES_A_RANK)
    all_series = {trace.whole_header().rank: Series(trace, stretches) for trace in traces}
    clock_name, clock = _unit(_CLOCK_UNITS, max(series.end for series in all_series.values()))
    figures = {rank.rank: rank for rank in summary.ranks}
    # A rank records its wait for another's evaluation too. Only the verdict tells whether the run stalled.
    has_stalled = any(finding.id == "stall" for finding in summary.findings)
    ranks = [
        {"rank": rank, "memory": memory_chart(series, figures[rank], clock, has_stalled), "time": time_chart(series)}
        for rank, series in all_series.items()
    ]
    return {"clock": clock_name, "ranks": ranks, "layers": layer_chart(summary.layers)}


def _label(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _unit(units: dict[str, int], largest: float) -> tuple[str, int]:
    """The largest unit of which there are at least two."""
    return next((unit for unit in reversed(units.items()) if largest >= 2 * unit[1]), next(iter(units.items())))


def memory_chart(series: Series, rank: RankSummary, clock: int, has_stalled: bool) -> Data:
    tensors = {"peak": series.peaks, "live": series.live, "reserved": series.reserved}
    host = {"resident": series.rss, "workers": series.workers}
    panels = {
        "tensors": _panel(tensors, series.device_ceiling, series.highest, clock),
        "process": _panel(host, series.host_ceiling, None, clock),
    }
    return {
        "end": series.end / clock,
        "thinned": series.peaks.is_thinned or series.rss.is_thinned,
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
            for kind, start, end, text in _marks(series, rank)
            if has_stalled or kind != "stall"
        ],
    }


def _marks(series: Series, rank: RankSummary) -> Iterator[tuple[str, int, int, str]]:
    """Each has a kind, a start, an end and a text."""
    events = series.events()
    yield from map(_mark, events)
    last = rank.last
    place = describe_place(last.stage, last.step, last.phase)
    is_marked = any(isinstance(record, Stall) and not record.has_ended for _, record in events)
    if series.held_the_gil and last.stack and not is_marked:
        yield "stall", series.end, series.end, f"Stalled {place}"
    if rank.status == "killed":
        yield "failure", series.end, series.end, f"Killed {place}"


def _mark(event: Event) -> tuple[str, int, int, str]:
    at, record = event
    if isinstance(record, Checkpoint):
        return "save", at, at, f"Saved after step {record.step:,}, in {format_duration(record.wall)}"
    if isinstance(record, MicroBatch):
        return "sizes", at, at, _describe_sizes(record)
    place = describe_place(record.stage, record.step, record.phase)
    if isinstance(record, Stall):
        return "stall", record.since, at, f"Stalled for {format_duration(at - record.since)} {place}"
    return "failure", at, at, f"{'Out of memory' if record.cause == 'out_of_memory' else record.error} {place}"


def _describe_sizes(choice: MicroBatch) -> str:
    facts = (
        f"Micro-batches of {count_of(choice.size, 'sample')} from step {choice.step:,}",
        choice.loss_chunk_size and f"loss_chunk_size={choice.loss_chunk_size}",
        choice.recompute_layers and f"recompute_layers={choice.recompute_layers}",
        _REASONS.get(choice.reason),
    )
    return ", ".join(fact for fact in facts if fact)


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
        "x": [round(at / clock, 7) for _, at, _, _ in points],
        "y": [round(size / unit, 4) for size, _, _, _ in points],
        "step": [step for _, _, step, _ in points],
        "stage": {index: _label(stage) for index, (_, _, _, stage) in enumerate(points) if stage != "train"},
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
        "untimed": [None if block.timed else round(block.wall / block.steps / unit, 4) for block in blocks],
        "slowest": [round(block.slowest / unit, 4) for block in blocks],
        "all_shown": all(block.steps == 1 for block in blocks),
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
        "label": _label(label),
        "name": _label(layer.name or layer.type),
        "type": _label(layer.type),
        "count": layer.count,
        "activations": [layer.activation_bytes, format_bytes(layer.activation_bytes)],
        "parameters": [layer.parameter_bytes, format_bytes(layer.parameter_bytes)],
        "time": [forward, format_duration(forward)],
        "backward": None if layer.backward_peak_bytes is None else format_bytes(layer.backward_peak_bytes),
    }
