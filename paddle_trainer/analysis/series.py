"""Thins one rank's figures over time as they stream by, so that memory stays bounded and no peak is lost."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import astuple

from paddle_trainer.analysis.headroom import ceiling
from paddle_trainer.analysis.step_totals import PHASES, peak_of, step_peak, step_wall
from paddle_trainer.trace.records import (
    AnyRecord,
    Checkpoint,
    Failure,
    Header,
    Limit,
    Limits,
    MicroBatch,
    Peak,
    Position,
    Predictions,
    Pulse,
    Stacks,
    StageEnd,
    StageStart,
    Stall,
    Step,
    Timing,
    Usage,
    Workers,
)

T = TypeVar("T")
CHECKPOINT = "checkpoint"  # shown like a stage
_DEEPEST_NESTING = 16


class Point(NamedTuple):
    """A point of a curve. Bytes come first, so that points compare by size."""

    bytes: int
    at: int
    step: int
    stage: str


_RawPoint = tuple[int, int, int, str]  # the same, and far quicker to make for each of a million steps


class Buckets(Generic[T]):
    """At most `most` equal stretches of an axis, each with one value. Stretches double in width to make room."""

    def __init__(self, most: int, merge: Callable[[T, T], T]) -> None:
        self._most = max(most, 2)  # no widening ever joins the two sides of zero
        self._merge = merge
        self._shift = 0
        self._values: dict[int, T] = {}

    @property
    def is_thinned(self) -> bool:
        return self._shift > 0

    def add(self, position: int, value: T) -> None:
        self._put(position >> self._shift, value)
        while len(self._values) > self._most:
            narrow, self._values = self._values, {}
            self._shift += 1
            for key, kept in narrow.items():
                self._put(key >> 1, kept)

    def _put(self, key: int, value: T) -> None:
        if key in self._values:
            value = self._merge(self._values[key], value)
        self._values[key] = value

    def values(self) -> list[T]:
        return [self._values[key] for key in sorted(self._values)]


def _extremes(one: tuple[_RawPoint, _RawPoint], other: tuple[_RawPoint, _RawPoint]) -> tuple[_RawPoint, _RawPoint]:
    """Merge two pairs of a lowest and a highest point."""
    lowest, highest = one
    if other[0] < lowest:  # `min` takes twice as long
        lowest = other[0]
    if other[1] > highest:
        highest = other[1]
    return lowest, highest


class Curve:
    """Bytes over time. Thinning keeps the lowest and the highest point of each stretch, and the latest point."""

    def __init__(self, stretches: int) -> None:
        self._buckets = Buckets(stretches, _extremes)
        self._latest: _RawPoint | None = None

    @property
    def is_thinned(self) -> bool:
        return self._buckets.is_thinned

    def add(self, size: int | None, at: int, step: int, stage: str = "train") -> None:
        if size is not None:
            point = (size, at, step, stage)
            self._buckets.add(at, (point, point))
            if self._latest is None or at >= self._latest[1]:
                self._latest = point

    def points(self) -> list[Point]:
        if self._latest is None:
            return []
        kept = {self._latest, *(point for pair in self._buckets.values() for point in pair)}
        return sorted(map(Point._make, kept), key=lambda point: (point.at, point.step, point.stage))


@dataclass(slots=True)
class StepBlock:
    """The times of neighbouring steps. On an accelerator, fewer steps may have phase times than have a wall time."""

    first: int
    last: int
    phases: list[int]
    timed: int = 0  # steps that `phases` sums
    steps: int = 0  # that `wall` sums
    wall: int = 0
    slowest: int = 0

    @classmethod
    def of(cls, record: Step | Timing) -> "StepBlock":
        if record.times:
            block = cls(record.step, record.step, list(astuple(record.times)), timed=1)
        else:
            block = cls(record.step, record.step, [0] * len(PHASES))
        wall = step_wall(record) if isinstance(record, Step) else None
        if wall is not None:
            block.steps, block.wall, block.slowest = 1, wall, wall
        return block

    def absorb(self, other: "StepBlock") -> "StepBlock":
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.steps += other.steps
        self.wall += other.wall
        self.slowest = max(self.slowest, other.slowest)
        self.timed += other.timed
        self.phases = [ours + theirs for ours, theirs in zip(self.phases, other.phases, strict=True)]
        return self


_EXTREMES: tuple[Callable[[Step], int | None], ...] = (
    step_wall,
    step_peak,
    lambda step: peak_of(step.rss),
    lambda step: peak_of(step.reserved),
)


def extreme_steps(records: Iterable[AnyRecord], stride: int) -> Iterator[AnyRecord]:
    """Keep, of every `stride` steps, only the slowest and those with a memory peak. Other records all pass."""
    held: list[Step | Timing] = []
    steps = 0
    for record in records:
        if not isinstance(record, Step | Timing):
            yield record
            continue
        held.append(record)
        steps += isinstance(record, Step)
        if steps == stride:
            yield from _extremes_among(held)
            held, steps = [], 0
    yield from _extremes_among(held)


def _extremes_among(held: list[Step | Timing]) -> Iterator[Step | Timing]:
    steps = [record for record in held if isinstance(record, Step)]
    kept = set()
    for figure in _EXTREMES:
        sizes = {step.step: figure(step) or 0 for step in steps}
        kept.add(max(sizes, key=sizes.__getitem__, default=None))
    return (record for record in held if isinstance(record, Timing) or record.step in kept)


class StageSpan(NamedTuple):
    """A stage or a checkpoint."""

    name: str
    start: int
    end: int
    step: int
    tensors: Usage | None = None
    rss: Usage | None = None
    finished: bool = True


class StageSpans:
    """Pairs each stage's start with its end."""

    def __init__(self) -> None:
        self._open: dict[str, StageStart] = {}

    def follow(self, record: StageStart | StageEnd | Checkpoint) -> StageSpan | None:
        if isinstance(record, StageStart):
            if len(self._open) < _DEEPEST_NESTING:
                self._open[record.stage] = record
            return None
        if isinstance(record, Checkpoint):
            return StageSpan(CHECKPOINT, record.at - record.wall, record.at, record.step, record.tensors, record.rss)
        name, start = record.stage, record.at - record.wall
        opened = self._open.pop(name, None)
        # The trace's clock starts after "init", so that stage has a length but no time of its own.
        if opened and name != "init":
            start = opened.at
        return StageSpan(name, start, record.at, record.step, record.tensors, record.rss)

    def unfinished(self, now: int) -> list[StageSpan]:
        return [StageSpan(name, start.at, now, start.step, finished=False) for name, start in self._open.items()]


def _longest_of_each(one: dict[str, StageSpan], other: dict[str, StageSpan]) -> dict[str, StageSpan]:
    for name, span in other.items():
        if name not in one or span.end - span.start > one[name].end - one[name].start:
            one[name] = span
    return one


class ChartEvent(NamedTuple):
    """A record that the memory chart marks."""

    at: int
    record: Checkpoint | MicroBatch | Stall | Failure


class Series:
    """All that the charts over time need. `stretches` bounds the size of each part.

    The peak of a step, an evaluation or a checkpoint stands at its end.
    """

    def __init__(self, records: Iterable[AnyRecord], stretches: int) -> None:
        self.peaks, self.live, self.reserved, self.device_ceiling = (Curve(stretches) for _ in range(4))
        self.rss, self.workers, self.host_ceiling = (Curve(stretches) for _ in range(3))
        self.times = Buckets(stretches // 4, StepBlock.absorb)
        self.highest: Point | None = None  # of tensors, wherever it fell
        self._highest_bytes = 0
        self.end = 0
        self.held_the_gil = False  # in a stall, which then leaves only stacks
        self._step = 0
        self._last_place = 0, "train"
        self._undated_peak: Peak | None = None
        self._undated_choice: MicroBatch | None = None
        self._events = Buckets[dict[type, ChartEvent]](stretches // 4, operator.or_)  # the latest of each kind
        self._open_stall: Stall | None = None
        self._open_spans = StageSpans()
        self._spans = Buckets(stretches // 4, _longest_of_each)
        for record in records:
            self._add(record)
        self._reach(self.end)
        for span in self._open_spans.unfinished(self.end):
            self._spans.add(span.start, {span.name: span})
        if self._open_stall:
            self._mark(self.end, self._open_stall)

    def events(self) -> list[ChartEvent]:
        return sorted((event for events in self._events.values() for event in events.values()), key=lambda e: e.at)

    def spans(self) -> list[StageSpan]:
        return [span for spans in self._spans.values() for span in spans.values()]

    def _mark(self, at: int, record: Checkpoint | MicroBatch | Stall | Failure) -> None:
        self._events.add(at, {type(record): ChartEvent(at, record)})

    def _add(self, record: AnyRecord) -> None:
        if isinstance(record, Step):
            self._add_step(record)
        elif isinstance(record, Timing):
            self.times.add(record.step, StepBlock.of(record))
        elif isinstance(record, StageStart | StageEnd | Checkpoint):
            self._add_span(record)
        elif isinstance(record, Peak | MicroBatch):
            self._add_undated(record)
        elif isinstance(record, Stall | Stacks):
            self._add_stall(record)
        elif isinstance(record, Header):
            self._add_limits(record.limits, 0, 0)
        elif isinstance(record, Position | Pulse):
            self._add_last_sign(record)
        elif isinstance(record, Limits | Workers | Predictions | Failure):
            self._add_reading(record)

    def _add_undated(self, record: Peak | MicroBatch) -> None:
        if isinstance(record, MicroBatch):
            self._undated_choice = record
        elif record.bytes > self._highest_bytes:
            self._highest_bytes, self._undated_peak = record.bytes, record

    def _add_stall(self, stall: Stall | Stacks) -> None:
        if isinstance(stall, Stacks):
            self.held_the_gil = stall.crash is None
            return
        self.end = max(self.end, stall.at)
        self._open_stall = stall
        if stall.has_ended:
            self._open_stall = None
            self._mark(stall.at, stall)

    def _reach(self, at: int) -> None:
        """Move on to this time. A peak or a choice of sizes carries none, so it takes that of the next record."""
        self.end = max(self.end, at)
        peak, choice = self._undated_peak, self._undated_choice
        if peak:
            self.highest, self._undated_peak = Point(peak.bytes, at, peak.step, peak.stage), None
        if choice:
            self._mark(at, choice)
            self._undated_choice = None

    def _add_step(self, step: Step) -> None:
        at, number = step.at, step.step
        self._step = number
        self._reach(at)
        peak = step_peak(step)
        self.peaks.add(peak, at, number)
        if peak and peak > self._highest_bytes:  # small rises get no Peak until the stage ends
            self._highest_bytes, self.highest = peak, Point(peak, at, number, "train")
        self.live.add(step.live, at, number)
        self.rss.add(peak_of(step.rss), at, number)
        self.reserved.add(peak_of(step.reserved), at, number)
        self.times.add(number, StepBlock.of(step))

    def _add_span(self, record: StageStart | StageEnd | Checkpoint) -> None:
        self._reach(record.at)
        self._step = record.step
        if isinstance(record, Checkpoint):
            self._mark(record.at, record)
        span = self._open_spans.follow(record)
        if span is None:
            return
        self._spans.add(span.start, {span.name: span})
        if span.name != "train":
            place = span.end, span.step, span.name
            self.peaks.add(peak_of(span.tensors), *place)
            self.rss.add(peak_of(span.rss), *place)
            if isinstance(record, StageEnd):
                self.reserved.add(peak_of(record.reserved), *place)

    def _add_reading(self, record: Limits | Workers | Predictions | Failure) -> None:
        self._reach(record.at)
        if isinstance(record, Limits):
            self._add_limits(record.limits, record.at, record.step)
        elif isinstance(record, Workers):
            self.workers.add(record.bytes, record.at, record.step)
        elif isinstance(record, Predictions):
            self.live.add(record.tensors, record.at, self._step, record.stage)
            self.rss.add(record.rss, record.at, self._step, record.stage)
        else:
            place = record.at, record.step, record.stage
            if record.parts:
                self.peaks.add(sum(astuple(record.parts)), *place)
            self.rss.add(record.rss, *place)
            self.reserved.add(record.reserved, *place)
            self._mark(record.at, record)
            self._add_limits(record.limits, record.at, record.step)

    def _add_last_sign(self, record: Position | Pulse) -> None:
        """Add what a killed run leaves of its last step. These records come first in the file, yet are its latest."""
        self.end = max(self.end, record.at)
        if isinstance(record, Position):
            self._last_place = record.step, record.stage
        else:
            step, stage = self._last_place
            self.rss.add(record.rss, record.at, step, stage)
            if record.limit:
                self._add_limits([record.limit], record.at, step)

    def _add_limits(self, limits: list[Limit], at: int, step: int) -> None:
        self.device_ceiling.add(ceiling(limits, on_device=True), at, step)
        self.host_ceiling.add(ceiling(limits, on_device=False), at, step)
