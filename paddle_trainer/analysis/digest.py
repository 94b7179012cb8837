"""Keeps all that the summary and the findings need of one rank's records, in bounded memory.

The same digest reads a file and follows a live run, so the two cannot disagree.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from paddle_trainer.analysis.figures import CallbackFigures, StageFigures, highest
from paddle_trainer.analysis.headroom import LeastRoom
from paddle_trainer.analysis.pauses import Pauses
from paddle_trainer.analysis.step_totals import Floors, StepTotals, peak_of
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.trace import records
from paddle_trainer.trace.records import STALL_SECONDS, AnyRecord, Header, Step, Timing
from paddle_trainer.trace.stored_words import note_in_words
from paddle_trainer.units import SECOND

_BATCH = 256
_BUSY_SAMPLES = _SEARCHES = 16


def expected_bytes(collected: records.Predictions) -> int:
    """Return the size of the predictions once evaluation has collected all of them."""
    return collected.row_bytes * max(collected.total_rows or 0, collected.rows)


def chosen_values(choice: records.MicroBatch) -> dict[str, int]:
    """Return the values that the trainer chose, by each lever's setting."""
    return {
        "micro_batch_size": choice.size,
        "loss_chunk_size": choice.loss_chunk_size or 0,
        "recompute_layers": choice.recompute_layers,
        **choice.other_settings,
    }


def offload_of_step(so_far: records.Offload | None, batch: records.Offload) -> records.Offload:
    """Add a batch's offload to that of its step so far. The first of another step starts anew."""
    if so_far is None or so_far.step != batch.step:
        return batch
    return replace(
        batch,
        activations=so_far.activations + batch.activations,
        optimizer=so_far.optimizer + batch.optimizer,
        wall=so_far.wall + batch.wall,
    )


def offloaded_bytes(moved: records.Offload) -> int:
    return moved.activations + moved.optimizer


class StallTotals:
    """Keeps the stall that has not ended, and sums over those that have."""

    def __init__(self) -> None:
        self.open: records.Stall | None = None
        self.longest: records.Stall | None = None
        self.count = self.time = 0

    def add(self, stall: records.Stall) -> None:
        self.open = stall
        if stall.has_ended:
            self.open = None
            self.count += 1
            self.time += stall.at - stall.since
            self.longest = max(self.longest or stall, stall, key=lambda each: each.at - each.since)


class Digest:
    """One rank's records, summed up. Steps wait in a buffer, so call `settle` before reading any figure."""

    def __init__(self, header: Header, folder: Path | None = None) -> None:
        self.header = header
        self.folder = folder  # that the trace was read from
        self.layout = Layout.of_header(header)
        self.steps = StepTotals()
        self.room = LeastRoom(header.limits)
        self.schedule: records.Schedule | None = None
        self.position: records.Position | None = None
        self.pulse: records.Pulse | None = None
        self.failure: records.Failure | None = None  # unless the run got past it
        self.stalls = StallTotals()
        self.exhausted_after: int | None = None  # the last step after which a loader had no more batches
        self.stacks: records.Stacks | None = None  # from the side file
        self.exit: records.Exit | None = None
        self.choices: dict[str, records.MicroBatch] = {}  # by stage, the last sizes that the trainer chose
        self.splitting: dict[str, str] = {}  # by stage, the last method
        self.most_offloaded = self._offloaded = records.Offload(step=0, activations=0, wall=0)  # of whole steps
        self.open_stages: list[records.StageStart] = []
        self.last_stage: records.StageEnd | None = None
        self.stages: dict[str, StageFigures] = {}
        self.peaks: dict[str, records.Peak] = {}  # by stage
        self.peak_with_a_batch: records.Peak | None = None  # the latest of training. One while loading has none.
        self.predictions: dict[str, records.Predictions] = {}  # by stage, the largest
        self.layers: dict[str, records.Layer] = {}  # of the step that `trace_layer_step` names, as are the lines
        self.lines: list[records.Line] = []
        self.peak_passes: dict[tuple[str, bool], records.PeakPass] = {}  # by stage, and whether it is cut short
        self.inputs: dict[str, records.Inputs] = {}  # by stage
        self.calls: records.Calls | None = None
        self._searches: deque[records.Holders] = deque(maxlen=_SEARCHES)
        self.pauses = Pauses()
        self.callbacks: dict[str, CallbackFigures] = {}
        self.rest_before_layers: int | None = None  # tensors left by the step before they were measured
        self.saved_step: int | None = None  # of the last checkpoint
        self._notes: dict[str, records.Note] = {}
        self.apart: Counter[str] = Counter()  # nanoseconds, by the fields of `SecondsApart`
        self.worker_floors = Floors()
        self.free_heap_floors = Floors()
        self.busy: deque[records.Busy] = deque(maxlen=_BUSY_SAMPLES)  # the latest
        self.rss_peak: int | None = None
        self.reserved_peak: int | None = None
        self.workers_peak: int | None = None
        self.tensors_kept: int | None = None  # after training, with the garbage collected
        self.retries = 0  # in stages that have ended
        self._steps: list[Step] = []
        self._timings: list[Timing] = []

    def argument(self, name: str) -> int:
        """Return a whole number or a flag among the training arguments, or 0 if it is not set."""
        value = self.header.arguments.get(name)
        return value if isinstance(value, int) else 0

    @property
    def notes(self) -> dict[str, str]:
        """Why figures are missing, by topic, in the current language."""
        return {topic: note_in_words(note) for topic, note in self._notes.items()}

    @property
    def workers(self) -> int:
        if self.header.has_trainer:
            return self.argument("dataloader_num_workers")
        return self.argument("num_workers")

    @property
    def service(self) -> records.Calls | None:
        """The calls, if they are this run's unit. They are unless it trains."""
        is_training = "train" in self.stages or any(start.stage == "train" for start in self.open_stages)
        return None if is_training else self.calls

    @property
    def call_count(self) -> int:
        return sum(predictor.calls for predictor in self.calls.predictors) if self.calls else 0

    @property
    def sees_into_calls(self) -> bool:
        """Whether a pass was followed, as it is for the main thread's layers. A predictor's tensors have no parts."""
        return not self.service or any(peak.phase == "forward" for peak in self.peaks.values())

    @property
    def has_died_in_a_call(self) -> bool:
        """Whether the exception that ended the run is that of the call that is on record."""
        failed = self.calls.out_of_memory if self.calls else None
        return bool(failed and self.failure and failed.failure.stack[:1] == self.failure.stack[:1])

    @property
    def searches(self) -> Sequence[records.Holders]:
        """The latest searches for holders."""
        return self.service.searches if self.service else self._searches

    @property
    def device_has_own_memory(self) -> bool:
        """Whether its tensors are surely not resident. A plug-in's device may share the host's memory."""
        return self.header.device.startswith(("gpu", "xpu"))

    @property
    def stall_seconds(self) -> float:
        given = self.header.arguments.get("trace_stall_seconds")
        return given if isinstance(given, int | float) else STALL_SECONDS

    @property
    def last_move(self) -> int:
        return max(
            (move.at for move in (self.position, self.steps.last, self.calls, *self.open_stages) if move), default=0
        )

    @property
    def seconds_in_stages(self) -> float:
        """The time in all stages. Evaluation during training is a stage too, and counts once."""
        ended = sum(stage.seconds for name, stage in self.stages.items() if name != "init")
        going = next((self.last_move - start.at for start in self.open_stages if start.stage != "init"), 0)
        return ended + (going - self.apart["evaluation"]) / SECOND

    @property
    def last_sign_of_life(self) -> int:
        if self.pulse:
            return max(self.last_move, self.pulse.at)
        return self.last_move

    def highest_peak(self) -> records.Peak | None:
        """Return the highest tensor peak of any stage."""
        if not self.sees_into_calls:
            return None
        peak = max(self.peaks.values(), key=lambda peak: (peak.bytes, peak.phase != "other"), default=None)
        training, step = self.peaks.get("train"), self.steps.highest
        size = max(self.steps.phase_peaks)
        if not (peak and training and step and step.peaks) or size <= peak.bytes:
            return peak
        # A small rise gets its record only at the stage's end. Until then only a step shows it.
        by_phase = asdict(step.peaks)
        phase = self.steps.phase_name(max(by_phase, key=by_phase.__getitem__))
        parts = replace(training.parts, other=training.parts.other + size - training.bytes)
        return replace(training, step=step.step, phase=phase, bytes=size, parts=parts, shape=step.shape)

    def pass_to_show(self) -> records.PeakPass | None:
        """Return the measured pass that ran out of memory, or else the highest in the stage of the peak."""
        passes: dict[tuple[str, bool], records.PeakPass] = {}
        root = next(iter(self.layers.values()), None)
        if root:
            passes["train", False] = records.PeakPass(
                stage="train", step=root.step, layers=list(self.layers.values()), lines=self.lines, shape=root.shape
            )
        passes |= self.peak_passes
        wanted = [(peak.stage, False) for peak in sorted(self.peaks.values(), key=lambda peak: -peak.bytes)]
        if self.failure and self.failure.cause == "out_of_memory":
            wanted = [(self.failure.stage, True), (self.failure.stage, False), *wanted]
        return next((passes[key] for key in (*wanted, ("train", False)) if key in passes), None)

    def lever_value(self, setting: str, stage: str = "train") -> int:
        """Return the last value that was chosen for a lever, or else the one that was asked for. 0 means off."""
        chosen = 0
        if setting == "offload_optimizer_state" and self.most_offloaded.optimizer:  # it may leave at any moment
            return True
        if self.layout.fleet_model and setting != "offload_optimizer_state":
            return setting == "offload_activations" and self._offloads_for_fleet
        if stage in self.choices:
            chosen = chosen_values(self.choices[stage]).get(setting, 0)
        return chosen or self.argument(setting)

    @property
    def _offloads_for_fleet(self) -> bool:
        """Offloading takes the place of a budget's levers, and of each that the user has set."""
        replaced = [lever.setting for lever in LEVERS if lever.stands_aside(self.layout)]
        return any(
            map(self.header.arguments.get, ("offload_activations", "auto_micro_batch", "memory_budget", *replaced))
        )

    @property
    def splits_batches(self) -> bool:
        return any(map(self.header.arguments.get, ("micro_batch_size", "auto_micro_batch", "memory_budget")))

    def add(self, record: AnyRecord) -> None:
        self.extend((record,))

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
        """Add the buffered steps to the totals."""
        steps = self._steps
        if steps:
            self.steps.add_steps(steps)
            self.apart["logging"] += sum([step.log for step in steps])
            self.pauses.add_step(steps[0])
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
            case records.Setup():
                self.header = replace(self.header, model=record.model, arguments=record.arguments)
            case records.Lines():
                self.lines = record.lines
            case records.PeakPass():
                self._add_peak_pass(record)
            case records.Inputs():
                self.inputs[record.stage] = record
            case records.Holders():
                self._searches.append(record)
            case records.Calls():
                self._add_calls(record)
            case records.Aside():
                self._add_aside(record)
            case records.Busy():
                self.busy.append(record)
            case records.Limits():
                self._add_limits(record)
            case records.Peak():
                self._add_peak(record)
            case records.Layer():
                self._add_layer(record)
            case records.Predictions():
                self._add_predictions(record)
            case records.StageStart():
                self._start_stage(record)
            case records.StageEnd():
                self._end_stage(record)
            case records.Checkpoint():
                self.settle()
                self.pauses.add("save", record, self.steps.last)
                self.saved_step = record.step
                self.apart["saving"] += record.wall
                self._observe(peak_of(record.rss), None)
            case records.Failure():
                self._add_failure(record)
            case records.Pulse():
                self.pulse = record
            case records.Position():
                self.position = record
            case records.Stall():
                self.stalls.add(record)
            case records.Exhausted():
                self.exhausted_after = record.step
                self.pauses.end_epoch(record.step)
            case records.Stacks():
                self.stacks = record
            case records.Exit():
                self.exit = record
            case records.Schedule():
                self.schedule = record
            case records.MicroBatch():
                self.choices[record.stage] = record
            case records.Splitting():
                self.splitting[record.stage] = record.method
            case records.Offload():
                self._add_offload(record)
            case records.Note():
                self._notes[record.topic] = record

    def _add_calls(self, calls: records.Calls) -> None:
        self.calls = calls if calls.predictors else None
        rss = highest(*(level.rss_peak for level in calls.levels))
        reserved = highest(*(level.reserved for level in calls.levels))
        self._observe(rss, reserved)

    def _add_peak(self, peak: records.Peak) -> None:
        self.peaks[peak.stage] = peak
        if peak.stage == "train" and peak.shape and peak.parts.inputs:
            self.peak_with_a_batch = peak

    def _add_peak_pass(self, measured: records.PeakPass) -> None:
        key = measured.stage, measured.is_cut_short
        if not measured.continues:
            self.peak_passes[key] = measured
        elif key in self.peak_passes:
            first = self.peak_passes[key]
            self.peak_passes[key] = replace(first, layers=[*first.layers, *measured.layers])

    def _add_offload(self, batch: records.Offload) -> None:
        self._offloaded = offload_of_step(self._offloaded, batch)
        self.most_offloaded = max(self.most_offloaded, self._offloaded, key=offloaded_bytes)

    def _add_aside(self, aside: records.Aside) -> None:
        if aside.callback is None:
            self.apart["loading"] += aside.wall
            return
        self.apart["callbacks"] += aside.wall * aside.in_step
        before = self.callbacks.get(aside.callback) or CallbackFigures(name=aside.callback, calls=0, seconds=0)
        self.callbacks[before.name] = replace(
            before, calls=before.calls + 1, seconds=before.seconds + aside.wall / SECOND
        )

    def _add_layer(self, layer: records.Layer) -> None:
        if not self.layers:
            self.settle()
            self.rest_before_layers = self.steps.live
        self.layers[layer.name] = layer

    def _add_limits(self, reading: records.Limits) -> None:
        self.settle()  # first, or the result would depend on how the steps were batched
        self.room.limits = reading.limits
        if reading.heap_free is not None:
            self.free_heap_floors.extend([reading.step], [reading.heap_free])
        step = self.steps.last
        if step:
            self._observe(peak_of(step.rss), peak_of(step.reserved))

    def _add_workers(self, workers: records.Workers) -> None:
        self.workers_peak = highest(self.workers_peak, workers.bytes)
        if self.open_stages and self.open_stages[-1].stage == "train":  # evaluation has workers of its own
            self.worker_floors.extend([workers.step], [workers.bytes])

    def _add_predictions(self, collected: records.Predictions) -> None:
        largest = self.predictions.get(collected.stage)
        if largest is None or expected_bytes(collected) >= expected_bytes(largest):
            self.predictions[collected.stage] = collected
        self._observe(collected.rss, None)

    def _add_failure(self, failure: records.Failure) -> None:
        self.settle()
        if self.failure is None:  # a pass that an earlier one cut short says nothing of this one
            self.peak_passes.pop((failure.stage, True), None)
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
        before = self.stages.get(end.stage) or StageFigures(runs=0, seconds=0, tensor_bytes=None, rss_bytes=None)
        rss, reserved = peak_of(end.rss), peak_of(end.reserved)
        self.stages[end.stage] = StageFigures(
            runs=before.runs + 1,
            seconds=before.seconds + end.wall / SECOND,
            tensor_bytes=highest(before.tensor_bytes, peak_of(end.tensors)),
            rss_bytes=highest(before.rss_bytes, rss),
        )
        if end.stage == "init":
            return
        self.last_stage = end
        if end.stage != "train":
            self.pauses.add("evaluation", end, self.steps.last)
        if end.stage == "train" and end.tensors and not self.failure:
            self.tensors_kept = end.tensors.end
        self.workers_peak = highest(self.workers_peak, end.workers_peak)
        # A peak that a step already showed may be long past, and today's limits say nothing about it.
        if rss and rss > (self.rss_peak or 0):
            self._observe(rss, None)
        if reserved and reserved > (self.reserved_peak or 0):
            self._observe(None, reserved)
        if not self.open_stages:
            self.retries += end.retries
        elif self.open_stages[-1].stage == "train":
            self.apart["evaluation"] += end.wall
