"""All that the summary and the findings need of one rank's records, in bounded memory.

The same digest reads a file and follows a live run, so the two cannot disagree.
"""

from collections import Counter
from collections.abc import Iterable

from paddle_trainer.analysis.figures import Stage
from paddle_trainer.analysis.floors import Floors
from paddle_trainer.analysis.headroom import LeastRoom
from paddle_trainer.analysis.readings import highest, peak_of
from paddle_trainer.analysis.step_totals import StepTotals
from paddle_trainer.trace import records
from paddle_trainer.trace.records import AnyRecord, Header, Step, Timing
from paddle_trainer.units import SECOND

_BATCH = 256


def expected_bytes(pile: records.Predictions) -> int:
    return pile.row_bytes * max(pile.total_rows or 0, pile.rows)


class Digest:
    """Steps wait in a buffer. Call `settle` before reading any figure."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.steps = StepTotals()
        self.room = LeastRoom(header.limits)
        self.schedule: records.Schedule | None = None
        self.position: records.Position | None = None
        self.pulse: records.Pulse | None = None
        self.failure: records.Failure | None = None  # unless the run got past it
        self.micro_batches: dict[str, int] = {}  # by stage, the last size that the trainer chose
        self.open_stages: list[records.StageStart] = []
        self.last_stage: records.StageEnd | None = None
        self.stages: dict[str, Stage] = {}
        self.peaks: dict[str, records.Peak] = {}  # by stage
        self.predictions: dict[str, records.Predictions] = {}  # by stage, the largest
        self.layers: dict[str, records.Layer] = {}
        self.notes: dict[str, str] = {}
        self.apart: Counter[str] = Counter()  # nanoseconds
        self.worker_floors = Floors()
        self.rss_peak: int | None = None
        self.reserved_peak: int | None = None
        self.workers_peak: int | None = None
        self.tensors_kept: int | None = None  # after training, with the garbage collected
        self.retries = 0  # in stages that have ended
        self._steps: list[Step] = []
        self._timings: list[Timing] = []

    def add(self, record: AnyRecord) -> None:
        self.extend((record,))

    def argument(self, name: str) -> int:
        """A whole number or a flag among the training arguments. 0 if it is not set."""
        value = self.header.arguments.get(name)
        return value if isinstance(value, int) else 0

    def extend(self, chunk: Iterable[AnyRecord]) -> None:
        steps, timings = self._steps, self._timings
        for record in chunk:
            if type(record) is Step:
                steps.append(record)
            elif type(record) is Timing:
                timings.append(record)
            else:
                self._add_rare(record)
        if len(steps) + len(timings) >= _BATCH:
            self.settle()

    def settle(self) -> None:
        if steps := self._steps:
            self.steps.add_steps(steps)
            self._observe(
                max([step.rss.peak for step in steps if step.rss is not None], default=None),
                max([step.reserved.peak for step in steps if step.reserved is not None], default=None),
            )
            self.failure = None
            steps.clear()
        if self._timings:
            self.steps.add_timings(self._timings)
            self._timings.clear()

    def _observe(self, rss: int | None, reserved: int | None) -> None:
        self.rss_peak, self.reserved_peak = highest(self.rss_peak, rss), highest(self.reserved_peak, reserved)
        self.room.observe(rss, reserved)

    def _add_rare(self, record: AnyRecord) -> None:  # noqa: C901  one flat case for each kind
        match record:
            case records.Workers():
                self._add_workers(record)
            case records.Limits():
                self._add_limits(record)
            case records.Peak():
                self.peaks[record.stage] = record
            case records.Layer():
                self.layers[record.name] = record
            case records.Predictions():
                self._add_predictions(record)
            case records.StageStart():
                self._start_stage(record)
            case records.StageEnd():
                self._end_stage(record)
            case records.Checkpoint():
                self.apart["saving"] += record.wall
                self._observe(peak_of(record.rss), None)
            case records.Failure():
                self._add_failure(record)
            case records.Pulse():
                self.pulse = record
            case records.Position():
                self.position = record
            case records.Schedule():
                self.schedule = record
            case records.MicroBatch():
                self.micro_batches[record.stage] = record.size
            case records.Note():
                self.notes[record.topic] = record.message

    def _add_limits(self, reading: records.Limits) -> None:
        self.settle()  # first, or the result would depend on how the steps were batched
        self.room.limits = reading.limits
        if step := self.steps.last:
            self._observe(peak_of(step.rss), peak_of(step.reserved))

    def _add_workers(self, workers: records.Workers) -> None:
        self.workers_peak = highest(self.workers_peak, workers.bytes)
        if self.open_stages and self.open_stages[-1].stage == "train":  # evaluation has workers of its own
            self.worker_floors.extend([workers.step], [workers.bytes])

    def _add_predictions(self, pile: records.Predictions) -> None:
        largest = self.predictions.get(pile.stage)
        if largest is None or expected_bytes(pile) >= expected_bytes(largest):
            self.predictions[pile.stage] = pile
        self._observe(pile.rss, None)

    def _add_failure(self, failure: records.Failure) -> None:
        self.settle()
        self.failure = self.failure or failure  # a later one is most likely its consequence
        self.room.limits = failure.limits or self.room.limits
        self._observe(failure.rss, failure.reserved)

    def _start_stage(self, start: records.StageStart) -> None:
        self.open_stages.append(start)
        if self.failure and self.failure.stage == start.stage:
            self.failure = None

    def _end_stage(self, end: records.StageEnd) -> None:
        self.settle()
        self.open_stages = [start for start in self.open_stages if start.stage != end.stage]
        before = self.stages.get(end.stage) or Stage(runs=0, seconds=0, tensor_bytes=None, rss_bytes=None)
        rss, reserved = peak_of(end.rss), peak_of(end.reserved)
        self.stages[end.stage] = Stage(
            runs=before.runs + 1,
            seconds=before.seconds + end.wall / SECOND,
            tensor_bytes=highest(before.tensor_bytes, peak_of(end.tensors)),
            rss_bytes=highest(before.rss_bytes, rss),
        )
        if end.stage == "init":
            return
        self.last_stage = end
        if end.stage == "train" and end.tensors and not self.failure:
            self.tensors_kept = end.tensors.end
        self.workers_peak = highest(self.workers_peak, end.workers_peak)
        # A peak that a step already showed may be long past, and today's limits say nothing about it.
        self._observe(
            rss if rss and rss > (self.rss_peak or 0) else None,
            reserved if reserved and reserved > (self.reserved_peak or 0) else None,
        )
        if not self.open_stages:
            self.retries += end.retries
        elif self.open_stages[-1].stage == "train":
            self.apart["evaluation"] += end.wall
