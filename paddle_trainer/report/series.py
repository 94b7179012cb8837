"""Thins one rank's figures over time as they stream by, so that memory stays bounded and no peak is lost."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import astuple

from paddle_trainer.analysis.digest import chosen_values, offload_of_step, offloaded_bytes
from paddle_trainer.analysis.headroom import ceiling
from paddle_trainer.analysis.step_totals import StepBlock, peak_of, step_peak
from paddle_trainer.analysis.wording.phrases import describe_place
from paddle_trainer.language import Phrase, joined, tr, tr_plural
from paddle_trainer.report.sentences import describe_place_among_calls
from paddle_trainer.trace import records
from paddle_trainer.trace.records import AnyRecord, Checkpoint, StageEnd, StageStart, Step, Timing

T = TypeVar("T")
# These three are shown like stages.
CHECKPOINT = "checkpoint"
AFTER_A_STEP = "after"  # in training, but in no step
END_OF_TRAINING = "end"
_REASONS = {
    "out_of_memory": Phrase("after an OOM"),
    "grown": Phrase("to try a larger size"),
    "budget": Phrase("for the budget"),
    "refused": Phrase("after a setting was refused"),
}


def counters_in(record: AnyRecord) -> dict[str, int | None]:
    """Return the memory counters that a record has, by their names in Perfetto. One that was not measured is None."""
    match record:
        case Step():
            peaks = {"tensors_peak": step_peak(record), "process": peak_of(record.rss)}
            return peaks | {"reserved": peak_of(record.reserved), "tensors_live": record.live}
        case StageEnd() | Checkpoint():
            reserved = peak_of(getattr(record, "reserved", None))
            return {"tensors_peak": peak_of(record.tensors), "process": peak_of(record.rss), "reserved": reserved}
        case records.Header() | records.Limits():
            return _ceilings(record.limits)
        case records.Workers():
            return {"workers": record.bytes}
        case records.Predictions():
            return {"tensors_live": record.tensors, "process": record.rss}
        case records.Pulse():
            return {"process": record.rss} | _ceilings([record.limit] if record.limit else [])
        case records.Failure():
            tensors = sum(astuple(record.parts)) if record.parts else None
            used = {"tensors_peak": tensors, "process": record.rss, "reserved": record.reserved}
            return used | _ceilings(record.limits)
    return {}


def _ceilings(limits: list[records.Limit]) -> dict[str, int | None]:
    return {"device_limit": ceiling(limits, on_device=True), "process_limit": ceiling(limits, on_device=False)}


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


class StageSpan(NamedTuple):
    """A stage or a checkpoint."""

    name: str
    start: int
    end: int
    step: int
    finished: bool = True


class StageSpans:
    """Pairs each stage's start with its end."""

    def __init__(self) -> None:
        self._open: dict[str, StageStart] = {}

    def follow(self, record: StageStart | StageEnd | Checkpoint) -> StageSpan | None:
        if isinstance(record, StageStart):
            self._open[record.stage] = record
            return None
        if isinstance(record, Checkpoint):
            return StageSpan(CHECKPOINT, record.at - record.wall, record.at, record.step)
        name, start = record.stage, record.at - record.wall
        opened = self._open.pop(name, None)
        # The trace's clock starts after "init", so that stage has a length but no time of its own.
        if opened and name != "init":
            start = opened.at
        return StageSpan(name, start, record.at, record.step)

    def unfinished(self, now: int) -> list[StageSpan]:
        return [StageSpan(name, start.at, now, start.step, finished=False) for name, start in self._open.items()]


def _longest_of_each(one: dict[str, StageSpan], other: dict[str, StageSpan]) -> dict[str, StageSpan]:
    for name, span in other.items():
        if name not in one or span.end - span.start > one[name].end - one[name].start:
            one[name] = span
    return one


class ChartMark(NamedTuple):
    """An event that the memory chart marks."""

    kind: str
    start: int
    end: int
    describe: Callable[[], str]  # in the current language


class OffloadBlock(NamedTuple):
    """Neighbouring steps, and the one of them that moved most."""

    first: int
    last: int
    most: records.Offload

    def join(self, other: "OffloadBlock") -> "OffloadBlock":
        most = max(self.most, other.most, key=offloaded_bytes)
        return OffloadBlock(min(self.first, other.first), max(self.last, other.last), most)


class Series:
    """All that the charts over time need. `stretches` bounds the size of each part.

    The peak of a step, an evaluation or a checkpoint stands at its end.
    """

    def __init__(self, trace: Iterable[AnyRecord], stretches: int, *, of_calls: bool = False) -> None:
        self._of_calls = of_calls
        self.curves: defaultdict[str, Curve] = defaultdict(lambda: Curve(stretches))  # by counter
        self.times = Buckets(stretches // 4, StepBlock.absorb)
        self.offloads = Buckets(stretches // 4, OffloadBlock.join)
        self.highest: Point | None = None  # of tensors, wherever it fell
        self.end = 0
        self._step, self._stage = 0, "train"
        self._finished_step: int | None = None
        self._latest_reading = 0
        self._pulse: Point | None = None  # it stands at the top of the trace, and is the last that happened
        self._offloaded: records.Offload | None = None  # in the latest step that moved anything
        self._undated: list[records.Peak | records.MicroBatch] = []
        self._marks = Buckets[dict[str, ChartMark]](stretches // 4, operator.or_)  # the latest of each kind
        self._open_spans = StageSpans()
        self._spans = Buckets(stretches // 4, _longest_of_each)
        for record in trace:
            self._add(record)
        self._finish()

    def marks(self) -> list[ChartMark]:
        return sorted((mark for marks in self._marks.values() for mark in marks.values()), key=lambda mark: mark.end)

    def spans(self) -> list[StageSpan]:
        return [span for spans in self._spans.values() for span in spans.values()]

    def _add(self, record: AnyRecord) -> None:
        if isinstance(record, Step | Timing):
            self.times.add(record.step, StepBlock.of(record))
        elif isinstance(record, StageStart | StageEnd | Checkpoint):
            span = self._open_spans.follow(record)
            if span:
                self._spans.add(span.start, {span.name: span})
        elif isinstance(record, records.Peak | records.MicroBatch):
            self._undated.append(record)
        elif isinstance(record, records.Offload):
            moved = self._offloaded = offload_of_step(self._offloaded, record)
            self.offloads.add(moved.step, OffloadBlock(moved.step, moved.step, moved))
        if isinstance(record, records.Header) or hasattr(record, "at"):
            self._add_counters(record, getattr(record, "at", 0))
        if isinstance(record, Checkpoint | records.Failure | records.Stall | records.Stacks):
            self._mark_event(record)

    def _finish(self) -> None:
        """Close what a run that was killed, or still runs, has left open. Only then does its pulse tell anything."""
        self._date(self.end)
        unfinished, pulse = self._open_spans.unfinished(self.end), self._pulse
        for span in unfinished:
            self._spans.add(span.start, {span.name: span})
        if unfinished and pulse and pulse.at > self._latest_reading:
            self.curves["process"].add(pulse.bytes, pulse.at, pulse.step, self._stage_in(pulse.stage, pulse.step))

    def _stage_in(self, stage: str, step: int) -> str:
        """Keep a reading that follows a step's end from passing for that step."""
        if stage == "train" and self._finished_step is not None and step <= self._finished_step:
            return AFTER_A_STEP
        return stage

    def _add_counters(self, record: AnyRecord, at: int) -> None:
        self.end = max(self.end, at)
        self._date(at)
        self._step = getattr(record, "step", self._step)
        counters = counters_in(record)
        if isinstance(record, Step):
            self._stage, self._finished_step = "train", record.step
            self._raise_highest(counters["tensors_peak"] or 0, at, record.step, "train")  # small rises get no Peak
        elif isinstance(record, Checkpoint):
            self._stage = CHECKPOINT
        elif isinstance(record, records.Pulse):  # which is where the Position before it is
            self._pulse = Point(record.rss, at, self._step, self._stage)
            del counters["process"]
        elif isinstance(record, StageEnd) and record.stage == "train":
            self._end_training(record)
            return
        else:
            self._stage = self._stage_in(getattr(record, "stage", "train"), self._step)
        for name, size in counters.items():
            self.curves[name].add(size, at, self._step, self._stage)
        if counters.get("process") is not None:
            self._latest_reading = at

    def _end_training(self, end: StageEnd) -> None:
        """Its steps show its peaks. A higher one has a known time only if the process is still that large."""
        curve = self.curves["process"]
        drawn = max((point.bytes for point in curve.points() if point.stage != "init"), default=0)
        if end.rss and end.rss.end >= end.rss.peak > drawn:
            curve.add(end.rss.peak, end.at, end.step, END_OF_TRAINING)

    def _date(self, at: int) -> None:
        """Place a peak or a choice of sizes. They carry no time, so they take that of the next record."""
        for record in self._undated:
            if isinstance(record, records.Peak):
                self._raise_highest(record.bytes, at, record.step, record.stage)
            else:
                self.mark("sizes", at, at, partial(_describe_sizes, record))
        self._undated.clear()

    def _raise_highest(self, size: int, at: int, step: int, stage: str) -> None:
        if size > (self.highest.bytes if self.highest else 0):
            self.highest = Point(size, at, step, stage)

    def mark(self, kind: str, start: int, end: int, describe: Callable[[], str]) -> None:
        self._marks.add(start, {kind: ChartMark(kind, start, end, describe)})

    def _mark_event(self, record: Checkpoint | records.Failure | records.Stall | records.Stacks) -> None:
        match record:
            case Checkpoint():
                saved = Phrase("Saved after step {step:,}, in {time:duration}", step=record.step, time=record.wall)
                self.mark("save", record.at, record.at, saved.say)
            case records.Failure():
                self.mark("failure", record.at, record.at, partial(self._describe_failure, record))
            case records.Stall():  # the record of its end replaces that of its start
                end = record.at if record.has_ended else self.end
                self.mark("stall", record.since, end, partial(self._describe_stall, record, end))
            case records.Stacks(crash=None, threads=[_, *_]):
                self.mark("stall", self.end, self.end, Phrase("Stalled in native code").say)

    def _place(self, record: records.Failure | records.Stall) -> str:
        if self._of_calls:
            return describe_place_among_calls(record.stage, record.phase)
        return describe_place(record.stage, record.step, record.phase)

    def _describe_failure(self, failure: records.Failure) -> str:
        if failure.cause == "out_of_memory":
            return tr("Out of memory {place}", place=self._place(failure))
        return tr("{error} was raised {place}", error=failure.error, place=self._place(failure))

    def _describe_stall(self, stall: records.Stall, end: int) -> str:
        return tr("Stalled for {time:duration} {place}", time=end - stall.since, place=self._place(stall))


def _describe_sizes(choice: records.MicroBatch) -> str:
    values = chosen_values(choice)
    size = tr_plural(
        "Micro-batches of 1 sample from step {step:,}",
        "Micro-batches of {count:,} samples from step {step:,}",
        count=values.pop("micro_batch_size"),
        step=choice.step,
    )
    settings = [f"{setting}={value}" for setting, value in values.items() if value]
    return joined([size, *settings, _REASONS.get(choice.reason)], "commas")
