"""Gives each phase its tensor peak, and explains a stage's highest from what was alive at the phase's edges."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from paddle_trainer.capture.averages import MovingAverages
from paddle_trainer.capture.census import Census, Tally, notice_buckets
from paddle_trainer.capture.meter import MeterSpan
from paddle_trainer.capture.pinned import NOT_PINNED, find_pinned
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.capture.timers import IN_STEP, SLOT_COUNT, SLOTS
from paddle_trainer.compat.device import Device
from paddle_trainer.log import harmless
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import PaddleLayer, Shape
from paddle_trainer.trace.records import AnyRecord, Breakdown, Peak, Phases
from paddle_trainer.units import KIB

# The loader's thread makes batches ahead, so the live bytes between steps are never quite still.
_NOISE_SHARE = 0.0025
_NOISE_BYTES = 64 * KIB
_WORTH_A_RECORD = 1.005  # so that slow growth costs neither a census nor a line at every step
_NO_CENSUS = Census(0, 0, 0)

# At one boundary: the live bytes, the census, and the bytes outside the census when the open pass began.
Edge = tuple[int, Census, int | None]


class Where(Protocol):
    """Where a run is, as its `Session` knows."""

    stage: str
    step: int
    phase: str
    callback: str | None
    shape: Shape | None
    in_pass: bool
    passes: int
    backwards: int


class PhaseMemory:
    """Follows the tensor counter from phase to phase, and records each stage's highest peak with its parts.

    A census counts the bytes of parameters, gradients and optimizer state. It is too slow for each boundary. Steady
    steps repeat, so one is kept for each kind of boundary, and taken again when a peak is about to be explained
    or the memory at rest moves.
    """

    def __init__(
        self,
        recorder: Recorder,
        take_census: Callable[[Device], Census],
        averages: MovingAverages,
        add: Callable[[AnyRecord], object],
        *,
        has_trainer: bool,
    ) -> None:
        self.batch: object = None
        self.pinned = NOT_PINNED  # of the open pass
        self.live: int | None = None  # at the last boundary
        self.pass_peak = 0  # of the open pass, or else of the last
        self._recorder = recorder
        self._averages = averages
        self._count_parts = harmless(take_census)
        self._can_explain = True  # until a census fails. Then phases still get their peaks, but no parts.
        self._add_record = add
        self._has_trainer = has_trainer
        self._level: MeterSpan | None = None
        self._inputs: object = None
        self._census_by_kind: dict[object, Census] = {}
        self._kind: object = None
        self._before_pass: int | None = None
        self._before_batch: int | None = None
        self._first_state: int | None = None  # the gradients and optimizer state that the first step left
        self._new_state = 0
        self._at_rest: int | None = None
        self._previous: Edge = (0, _NO_CENSUS, None)
        self._latest: Edge = self._previous
        self._step_peaks = [0] * SLOT_COUNT
        self._highest: defaultdict[str, int] = defaultdict(int)  # by stage, as are the next two
        self._written: defaultdict[str, int] = defaultdict(int)
        self._unwritten: dict[str, Peak] = {}
        self._peaks: dict[str, Peak] = {}  # with their moving averages not yet set apart

    @property
    def open_phase(self) -> MeterSpan | None:
        return self._level

    def close_phase(self, where: Where) -> int | None:
        """Begin a phase, and give the peak of the one that ends, if there was one. This runs at every boundary."""
        recorder = self._recorder
        if recorder.tensors is None:
            return None
        if recorder.reserved:
            recorder.reserved.poll()  # the more often it is read, the fewer of the allocator's retries go unseen
        if self._level:
            live, peak = recorder.tensors.restart(self._level)
        else:
            self._level = recorder.tensors.open()
            live, peak = self._level.start, None
        self.live = live
        stage, phase, in_pass = where.stage, where.phase, where.in_pass
        # Gradients may not exist before a step's first backward, so those boundaries are of kinds of their own.
        kind = self._kind = (stage, phase, where.passes, where.backwards, in_pass)
        census = self._census_by_kind.get(kind)
        if census is None:
            census = self._census_by_kind[kind] = self._take_census()
        self._previous, self._latest = self._latest, (live, census, self._before_pass)
        if peak is not None:
            if peak > self.pass_peak:
                self.pass_peak = peak
            if stage == "train" and peak > self._step_peaks[SLOTS[phase]]:
                self._step_peaks[SLOTS[phase]] = peak
            if peak > self._highest[stage]:
                self._keep_peak(peak, where)
        if not in_pass:
            self._inputs, self.pinned = None, NOT_PINNED
        return peak

    def _take_census(self) -> Census:
        census = self._count_parts(self._recorder.device) if self._can_explain else None
        if census is None:
            self._can_explain = False
            return _NO_CENSUS
        self._averages.recount()
        return census

    def _keep_peak(self, size: int, where: Where) -> None:
        stage = where.stage
        is_notable = size > self._written[stage] * _WORTH_A_RECORD
        if is_notable:
            self._retake_census()
        self._highest[stage] = size
        if not self._can_explain:
            return
        peak = Peak(
            stage=stage,
            step=where.step,
            phase=where.phase,
            bytes=size,
            parts=self._explain(size, has_returned=stage != "train"),
            shape=where.shape,
            callback=where.callback,
        )
        self._peaks[stage] = peak
        self._unwritten[stage] = self._with_averages(peak)
        if is_notable:
            self._write_peaks()

    def _with_averages(self, peak: Peak) -> Peak:
        return replace(peak, parts=self._averages.set_apart(peak.parts))

    def look_for_averages(self) -> None:
        """Call it as training begins and as each step ends. A copy may turn out to be an average after the peak."""
        live, census, _ = self._latest
        if self._level is None or not self._averages.look_if_due(live - census.gradients - census.optimizer):
            return
        for peak in map(self._with_averages, self._peaks.values()):
            if peak.parts.ema:
                self._unwritten[peak.stage] = peak
        self._write_peaks()

    def _write_peaks(self) -> None:
        while self._unwritten:
            stage, peak = self._unwritten.popitem()
            self._written[stage] = peak.bytes
            self._add_record(peak)

    def _retake_census(self) -> None:
        """Take the latest boundary's census anew. If it has changed, so may all the others have."""
        live, kept, before_pass = self._latest
        census = self._take_census()
        if census != kept:
            self._census_by_kind = {self._kind: census}
            self._latest = (live, census, before_pass)

    def _explain(self, peak: int, *, has_returned: bool) -> Breakdown:
        """Split the peak between the last two edges into parts. An evaluation's pass `has_returned` by the last."""
        edge = live, census, before_pass = max(self._latest, self._previous, key=lambda edge: edge[0])
        activations, temporaries = _activations(edge), peak - live
        rest = live - sum(census) - activations
        arrived = min(self.pinned.moved_bytes(), activations)
        # A batch from the loader's workers lies in shared memory, which Paddle does not count.
        held = Tally(self._recorder.device).add(tensors_in([self.batch, self._inputs])) - arrived
        copies, passing = self.pinned.copied_bytes(), 0
        if not self._has_trainer:  # a loop's own copies are made before its pass
            held += copies
        elif before_pass is None or has_returned:  # a Trainer's last as long as its pass
            passing = min(copies, temporaries)
        else:
            arrived += min(copies, activations)
        held = min(held, max(rest, 0))
        return Breakdown(
            *census,
            activations=activations - arrived,
            temporaries=temporaries - passing,
            inputs=held + arrived + passing,
            other=rest - held,
        )

    @harmless
    def explain_failed_phase(self, where: Where) -> Breakdown | None:
        inputs, pinned = self._inputs, self.pinned
        self._census_by_kind.clear()
        peak = self.close_phase(where)
        self._write_peaks()
        self._inputs, self.pinned = inputs, pinned
        if peak is None or not self._can_explain:
            return None
        return self._averages.set_apart(self._explain(peak, has_returned=False))

    def begin_pass(self, inputs: object, set_aside: object) -> None:
        """Begin to count as activations any rise from the latest boundary that the census does not explain."""
        self._inputs = inputs
        self.pass_peak = 0
        if set_aside is not None:
            self._inputs = list(tensors_in([inputs, set_aside]))  # a pipeline takes the tensors out of their batches
        self.pinned = find_pinned(self._inputs, self._recorder.device)
        live, census, _ = self._latest
        self._before_pass = live - sum(census)

    def continue_activations(self, left_over: int, *, from_earlier_passes: bool) -> None:
        """Count some of what was alive as this pass began as activations too."""
        if self._before_pass is not None:
            self._before_pass -= left_over
            if from_earlier_passes and self._before_batch is not None:
                self._before_pass = min(self._before_pass, self._before_batch)
            self._before_batch = self._before_pass

    def end_pass(self, trained: PaddleLayer | None = None) -> None:
        """Stop counting activations. `trained` is the model's wrapper, on one of several ranks."""
        if trained is not None and notice_buckets(trained, self._left_over, self._recorder.device):
            self._census_by_kind.clear()
        self._before_pass = None

    def _left_over(self) -> int:
        return _activations((self._recorder.tensor_count(), self._take_census(), self._before_pass))

    def doubt_census_in_first_step(self) -> None:
        if self._at_rest is None:
            self._census_by_kind.clear()

    def end_step(self) -> tuple[Phases | None, int | None, int]:
        """Give a `Step` its `peaks`, `live` and `new_state`."""
        live = self._latest[0]
        if self._at_rest is None or abs(live - self._at_rest) > max(live * _NOISE_SHARE, _NOISE_BYTES):
            self._recount_at_rest()
        self.look_for_averages()
        return self.take_step_peaks(), self.live, self._new_state

    def _recount_at_rest(self) -> None:
        """Memory that stays after a step may be new gradients or optimizer state, as it is after the first."""
        if self._at_rest is None:
            self._census_by_kind.clear()
        self._retake_census()
        self._at_rest, census, _ = self._latest
        state = census.gradients + census.optimizer
        if self._first_state is None:
            self._first_state = state
        self._new_state = state - self._first_state

    def take_step_peaks(self) -> Phases | None:
        peaks, self._step_peaks = self._step_peaks, [0] * SLOT_COUNT
        return Phases(*peaks[:IN_STEP]) if self._level else None

    def end_stage(self, *, is_last: bool) -> None:
        self.end_pass()  # in case it raised
        self._write_peaks()
        if is_last:
            level, self._level = self._level, None
            self.batch = self._inputs = self._at_rest = None
            self.pinned = NOT_PINNED
            self._census_by_kind.clear()
            if level and self._recorder.tensors:
                self._recorder.tensors.close(level)


def _activations(edge: Edge) -> int:
    live, census, before_pass = edge
    if before_pass is None:
        return 0
    return max(live - sum(census) - before_pass, 0)
