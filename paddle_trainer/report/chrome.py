"""Writes a run in the Trace Event Format, for Perfetto and chrome://tracing. Each rank is a process."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from paddle_trainer.analysis.services import read_service
from paddle_trainer.analysis.step_totals import peak_of, step_peak, step_wall
from paddle_trainer.report.call_series import call_moments
from paddle_trainer.report.series import StageSpan, StageSpans, counters_in
from paddle_trainer.trace.reader import Trace
from paddle_trainer.trace.records import (
    AnyRecord,
    Calls,
    Checkpoint,
    Failure,
    Header,
    Phases,
    Position,
    Pulse,
    StageEnd,
    StageStart,
    Step,
    Timing,
)
from paddle_trainer.units import MIB

Event = dict[str, object]

_BYTES_SHOWN_WHOLE = 16 * MIB  # of trace files: about 80,000 steps, which become 80 MB of events
_MOST_KEPT_OF_A_STRIDE = 4
_AWAITED_TIMINGS = 4096
_STAGES, _STEPS, _PHASES = 1, 2, 3
# no message: queries in Perfetto find tracks and events by their names, which are the same in every language
_TRACK_NAMES = {_STAGES: "Stages", _STEPS: "Steps", _PHASES: "Phase totals"}
# A step ends with its optimizer, and most of "other" is the previous step's callbacks.
_PHASE_ORDER = ("other", "data", "forward", "backward", "optimizer")


def chrome_trace(traces: list[Trace]) -> Iterator[bytes]:
    """Yield the file's bytes, piece by piece."""
    stride = _stride(sum(trace.size for trace in traces))
    yield b'{"displayTimeUnit":"ms","otherData":{"steps_per_sample":%d},"traceEvents":[' % stride
    separator = b"\n"
    for trace, offset in zip(traces, _clock_offsets(traces), strict=True):
        records = extreme_steps(trace, stride) if stride > 1 else trace
        for event in _RankEvents(trace.whole_header(), offset, read_service(trace)).events(records):
            yield separator + msgspec.json.encode(event)
            separator = b",\n"
    yield b"\n]}\n"


def _stride(size: int) -> int:
    """Return how many steps one sample stands for, in traces of this size."""
    if size <= _BYTES_SHOWN_WHOLE:
        return 1
    return _MOST_KEPT_OF_A_STRIDE * size // _BYTES_SHOWN_WHOLE


def extreme_steps(records: Iterable[AnyRecord], stride: int) -> Iterator[AnyRecord]:
    """Keep, of every `stride` steps, only the slowest and those with a memory peak. Other records all pass."""
    steps: list[Step] = []
    timings: list[Timing] = []  # which must follow their steps
    for record in records:
        if isinstance(record, Step):
            steps.append(record)
        elif isinstance(record, Timing):
            timings.append(record)
        else:
            yield record
        if len(steps) == stride:
            yield from _extremes_among(steps)
            yield from timings
            steps, timings = [], []
    yield from _extremes_among(steps)
    yield from timings


def _extremes_among(steps: list[Step]) -> list[Step]:
    figures = [
        (step_wall(step) or 0, step_peak(step) or 0, peak_of(step.rss) or 0, peak_of(step.reserved) or 0)
        for step in steps
    ]
    kept = {column.index(max(column)) for column in zip(*figures, strict=True)}
    return [steps[index] for index in sorted(kept)]


class _Opening(NamedTuple):
    header: Header
    init: int  # how long before its clock's zero the rank's first event lies
    first_step: int | None  # when that ended


def _opening(trace: Trace) -> _Opening:
    header, init = trace.whole_header(), 0
    for record in trace:
        if isinstance(record, StageEnd):
            init = max(init, record.wall - record.at)
        elif isinstance(record, Step):
            return _Opening(header, init, record.at)
    return _Opening(header, init, None)


def _clock_offsets(traces: list[Trace]) -> list[int]:
    """Return what to add to each rank's times.

    Ranks of one host share a clock. Hosts do not, so they are lined up at the end of the first step, which they reach
    together, or at their start if one never got there.
    """
    openings = [_opening(trace) for trace in traces]
    all_stepped = all(opening.first_step is not None for opening in openings)
    origins: dict[tuple[str, str | None], int] = {}
    offsets = []
    for opening in openings:
        process, started = opening.header.process, opening.header.started
        meeting = started
        if all_stepped:
            meeting += opening.first_step or 0
        offsets.append(started - origins.setdefault((process.host, process.boot), meeting))
    earliest = min((offset - opening.init for opening, offset in zip(openings, offsets, strict=True)), default=0)
    return [offset - earliest for offset in offsets]


class _RankEvents:
    """Turns one rank's records into events."""

    def __init__(self, header: Header, offset: int, service: Calls | None) -> None:
        self._service = service
        self._header = header
        self._offset = offset
        self._pid = header.rank + 1  # 0 is the idle process to Perfetto
        self._spans = StageSpans()
        self._free_from = {_STEPS: -offset, _PHASES: -offset}
        self._untimed: dict[int, tuple[int, bool]] = {}  # by step: its start, and whether forward holds backward
        self._position: Position | None = None
        self._end = 0

    def events(self, records: Iterable[AnyRecord]) -> Iterator[Event]:
        # no message: a name in Perfetto
        yield self._metadata("process_name", 0, name=f"Rank {self._header.rank} ({self._header.device})")
        yield self._metadata("process_sort_index", 0, sort_index=self._header.rank)
        for track, name in _TRACK_NAMES.items():
            if track == _STAGES or not self._service:
                yield self._metadata("thread_name", track, name=name)
        if self._service:
            yield from self._calls(self._service)
        for record in records:
            self._end = max(self._end, getattr(record, "at", 0))
            yield from self._events_of(record)
        unfinished = self._spans.unfinished(self._end)
        for span in unfinished:
            yield from self._stage(span, {})
        last = self._position
        if unfinished and last:
            # no message: a name in Perfetto
            yield self._instant("last seen", last.at, stage=last.stage, step=last.step, phase=last.phase)

    def _events_of(self, record: AnyRecord) -> Iterator[Event]:
        if isinstance(record, Step):
            yield from self._step(record)
        elif isinstance(record, Timing):
            if record.step in self._untimed:
                yield from self._phases(record.times, *self._untimed.pop(record.step))
        elif isinstance(record, StageStart | StageEnd | Checkpoint):
            span = self._spans.follow(record)
            if span:
                yield from self._stage(span, counters_in(record))
        elif isinstance(record, Failure):
            details = {name: getattr(record, name) for name in ("error", "step", "phase", "layer", "requested")}
            yield self._instant(record.cause, record.at, **details)
        elif isinstance(record, Position):
            self._position = record
        elif isinstance(record, Pulse) and self._service:  # its size is no peak
            sizes = counters_in(record)
            sizes["process_live"] = sizes.pop("process")
            yield from self._counters(record.at, sizes)
        else:
            yield from self._counters(getattr(record, "at", 0), counters_in(record))

    def _calls(self, service: Calls) -> Iterator[Event]:
        start = 0
        for moment in call_moments(service):
            yield from self._counters(start, moment.peaks)  # as for a step
            yield from self._counters(moment.at, moment.sizes)
            yield self._event("C", 0, "calls", moment.at, {"count": moment.calls})
            start = moment.at
        failed = service.out_of_memory
        if failed:
            details = {"predictor": failed.predictor, "call": failed.call.number, "shapes": failed.call.shapes}
            # no message: a name in Perfetto
            yield self._instant("call out of memory", failed.failure.at, **details)

    def _step(self, step: Step) -> Iterator[Event]:
        wall = step_wall(step) or 0
        start = self._claim(_STEPS, step.at - wall, wall)
        yield self._slice(_STEPS, "step", start, start + wall, step=step.step, shape=step.shape, tokens=step.tokens)
        # A counter holds its value until the next, so a step's peaks stand at its start.
        peaks = counters_in(step)
        live = {"tensors_live": peaks.pop("tensors_live")}
        yield from self._counters(start, peaks)
        yield from self._counters(step.at, live)
        if step.times:
            yield from self._phases(step.times, start, step.merged)
            return
        self._untimed[step.step] = (start, step.merged)
        if len(self._untimed) > _AWAITED_TIMINGS:  # where times are sampled, most steps never get any
            del self._untimed[next(iter(self._untimed))]

    def _phases(self, times: Phases, start: int, merged: bool) -> Iterator[Event]:
        for phase in _PHASE_ORDER:
            length = getattr(times, phase)
            if length > 0:
                start = self._claim(_PHASES, start, length)
                # no message: a name in Perfetto
                name = "forward and backward" if merged and phase == "forward" else phase
                yield self._slice(_PHASES, name, start, start + length)

    def _stage(self, span: StageSpan, peaks: dict[str, int | None]) -> Iterator[Event]:
        tensors, rss = peaks.get("tensors_peak"), peaks.get("process")
        details = {"step": span.step, "tensor_peak_bytes": tensors, "rss_peak_bytes": rss, "finished": span.finished}
        yield self._slice(_STAGES, span.name, span.start, span.end, **details)
        if span.name != "train" and not self._service:
            yield from self._counters(span.start, peaks)

    def _claim(self, track: int, start: int, length: int) -> int:
        """Return when a slice may start. Viewers drop slices that overlap on a track, so it may be later than asked."""
        start = max(start, self._free_from[track])
        self._free_from[track] = start + length
        return start

    def _microseconds(self, at: int) -> int:
        """Return whole microseconds: a viewer's rounding of fractions could make neighbours overlap."""
        return max(at + self._offset, 0) // 1000

    def _event(self, kind: str, track: int, name: str, at: int, details: Event) -> Event:
        event: Event = {"ph": kind, "name": name, "pid": self._pid, "tid": track, "ts": self._microseconds(at)}
        known = {key: value for key, value in details.items() if value is not None}
        if known:
            event["args"] = known
        return event

    def _slice(self, track: int, label: str, start: int, end: int, **details: object) -> Event:
        length = max(self._microseconds(end) - self._microseconds(start), 0)
        return self._event("X", track, label, start, details) | {"dur": length}

    def _instant(self, label: str, at: int, **details: object) -> Event:
        return self._event("i", _STAGES, label, at, details) | {"s": "p"}

    def _metadata(self, label: str, track: int, **details: object) -> Event:
        return self._event("M", track, label, -self._offset, details)

    def _counters(self, at: int, sizes: dict[str, int | None]) -> Iterator[Event]:
        for name, size in sizes.items():
            if size is not None:
                yield self._event("C", 0, name, at, {"bytes": size})
