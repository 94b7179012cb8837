"""One rank's figures over time, thinned as they stream by, so that memory stays bounded and no peak is lost."""

from collections.abc import Iterable

from msgspec.structs import astuple

from paddle_trainer.analysis.headroom import ceiling
from paddle_trainer.analysis.readings import peak_of, step_peak
from paddle_trainer.analysis.spans import Span, Spans
from paddle_trainer.analysis.thinning import Buckets, Curve, Point, StepBlock
from paddle_trainer.trace.records import (
    AnyRecord,
    Checkpoint,
    Failure,
    Header,
    Limit,
    Limits,
    Peak,
    Position,
    Predictions,
    Pulse,
    StageEnd,
    StageStart,
    Step,
    Timing,
    Workers,
)


def _longest_of_each(one: dict[str, Span], other: dict[str, Span]) -> dict[str, Span]:
    for name, span in other.items():
        if name not in one or span.end - span.start > one[name].end - one[name].start:
            one[name] = span
    return one


class Series:
    """All that the charts over time need. `stretches` bounds the size of each part.

    The peak of a step, an evaluation or a checkpoint stands at its end.
    """

    def __init__(self, records: Iterable[AnyRecord], stretches: int) -> None:
        self.peaks, self.live, self.reserved, self.device_ceiling = (Curve(stretches) for _ in range(4))
        self.rss, self.workers, self.host_ceiling = (Curve(stretches) for _ in range(3))
        self.times = Buckets(stretches // 4, StepBlock.absorb)
        self.highest: Point | None = None  # of tensors, wherever it fell
        self.end = 0
        self._step = self._last_step = 0
        self._undated_peak: Peak | None = None
        self._open_spans = Spans()
        self._spans = Buckets(stretches // 4, _longest_of_each)
        for record in records:
            self._add(record)
        self._reach(self.end)
        for span in self._open_spans.unfinished(self.end):
            self._spans.add(span.start, {span.name: span})

    def spans(self) -> list[Span]:
        return [span for spans in self._spans.values() for span in spans.values()]

    def _add(self, record: AnyRecord) -> None:
        if isinstance(record, Step):
            self._add_step(record)
        elif isinstance(record, Timing):
            self.times.add(record.step, StepBlock.of(record))
        elif isinstance(record, StageStart | StageEnd | Checkpoint):
            self._add_span(record)
        elif isinstance(record, Peak):
            if record.bytes > (self.highest[0] if self.highest else 0):
                self.highest, self._undated_peak = (record.bytes, self.end, record.step), record
        elif isinstance(record, Header):
            self._add_limits(record.limits, 0, 0)
        elif isinstance(record, Position | Pulse):
            self._add_last_sign(record)
        elif isinstance(record, Limits | Workers | Predictions | Failure):
            self._add_reading(record)

    def _reach(self, at: int) -> None:
        """A peak carries no time, so it takes that of the next record which does."""
        self.end = max(self.end, at)
        if peak := self._undated_peak:
            self.highest, self._undated_peak = (peak.bytes, at, peak.step), None

    def _add_step(self, step: Step) -> None:
        at, number = step.at, step.step
        self._step = number
        self._reach(at)
        peak = step_peak(step)
        self.peaks.add(peak, at, number)
        if peak and peak > (self.highest[0] if self.highest else 0):  # small rises get no Peak until the stage ends
            self.highest = (peak, at, number)
        self.live.add(step.live, at, number)
        self.rss.add(peak_of(step.rss), at, number)
        self.reserved.add(peak_of(step.reserved), at, number)
        self.times.add(number, StepBlock.of(step))

    def _add_span(self, record: StageStart | StageEnd | Checkpoint) -> None:
        self._reach(record.at)
        self._step = record.step
        if span := self._open_spans.follow(record):
            self._spans.add(span.start, {span.name: span})
            if span.name != "train":
                self.peaks.add(peak_of(span.tensors), span.end, span.step)
                self.rss.add(peak_of(span.rss), span.end, span.step)
                self.reserved.add(
                    peak_of(record.reserved) if isinstance(record, StageEnd) else None, span.end, span.step
                )

    def _add_reading(self, record: Limits | Workers | Predictions | Failure) -> None:
        self._reach(record.at)
        if isinstance(record, Limits):
            self._add_limits(record.limits, record.at, record.step)
        elif isinstance(record, Workers):
            self.workers.add(record.bytes, record.at, record.step)
        elif isinstance(record, Predictions):
            self.live.add(record.tensors, record.at, self._step)
            self.rss.add(record.rss, record.at, self._step)
        else:
            self.peaks.add(sum(astuple(record.parts)) if record.parts else None, record.at, record.step)
            self.rss.add(record.rss, record.at, record.step)
            self.reserved.add(record.reserved, record.at, record.step)
            self._add_limits(record.limits, record.at, record.step)

    def _add_last_sign(self, record: Position | Pulse) -> None:
        """These come first in the file, yet are its latest records: all that a killed run leaves of its last step."""
        self.end = max(self.end, record.at)
        if isinstance(record, Position):
            self._last_step = record.step
        else:
            self.rss.add(record.rss, record.at, self._last_step)
            self._add_limits([record.limit] if record.limit else [], record.at, self._last_step)

    def _add_limits(self, limits: list[Limit], at: int, step: int) -> None:
        self.device_ceiling.add(ceiling(limits, on_device=True), at, step)
        self.host_ceiling.add(ceiling(limits, on_device=False), at, step)
