"""Measures the layers of the few passes that may be the peak's, besides the one that `LayerStep` measures.

A pass cannot be run again, so it is chosen before it runs, by the size of its inputs.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from paddle_trainer.analysis.usual_shapes import Shapes
from paddle_trainer.capture.breakdown import Where
from paddle_trainer.capture.layers import LayerProfile, LayerStep, MeasuredProgram, obstacle_to_hooks
from paddle_trainer.capture.pinned import PinnedBatch
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Shape
from paddle_trainer.session.inputs import KindOfPass
from paddle_trainer.trace.records import LIMITS_THAT_RAISE, AnyRecord, Limit, Lines, PeakPass

# Passes of one stage
_AT_ONCE = 4  # after these, one needs twice the size, or must wait until the run is twice as long
_MOST_ORDINARY = 8
MOST_PASSES = 12  # the last are kept for unusual inputs

_LARGER = 1.02
_MOST_KINDS = 64
_LAYERS_IN_A_RECORD = 1000  # a reader takes lines of up to 1 MiB


@dataclass
class _Sizes:
    """The elements in the inputs of one kind of pass."""

    passes: int = 0
    largest: int = 0
    measured: int = 0  # the largest that was
    measured_in: int = 0  # the number of that pass


@dataclass
class _Measured:
    profile: LayerProfile
    stage: str
    step: int
    shape: Shape | None
    sizes: _Sizes
    size: int
    is_early: bool = False  # it comes before the layer step
    is_layer_step: bool = False
    peak: int = 0


class PeakPasses:
    """Writes `PeakPass` records, for at most `MOST_PASSES` passes of each stage."""

    def __init__(
        self, program: MeasuredProgram, recorder: Recorder, add: Callable[[AnyRecord], object], limits: list[Limit]
    ) -> None:
        self.profile: LayerProfile | None = None  # while it measures
        self._program = program
        self._recorder = recorder
        self._add = add
        # Other limits kill the process, and leave no time to write what was measured.
        self._can_run_out = not recorder.device.is_cpu or any(limit.kind in LIMITS_THAT_RAISE for limit in limits)
        self._sizes: dict[KindOfPass, _Sizes] = {}
        self._counts: Counter[str] = Counter()  # by stage, as is the next
        self._highest: Counter[str] = Counter()
        self._current: _Measured | None = None  # it stays after a failure
        self._early: _Measured | None = None  # it waits to be compared with the layer step

    @harmless
    def begin(
        self,
        where: Where,
        kind: KindOfPass,
        shapes: Shapes,
        layer_step: LayerStep,
        pinned: PinnedBatch,
        *,
        is_unusual: bool,
    ) -> None:
        self.stop()
        self._current = None
        stage = kind.stage
        if kind not in self._sizes and len(self._sizes) == _MOST_KINDS:
            return
        sizes = self._sizes.get(kind) or self._sizes.setdefault(kind, _Sizes())
        size = sum(map(math.prod, shapes.values()))
        sizes.passes += 1
        sizes.largest = max(sizes.largest, size)
        if stage == "train" and layer_step.profile:
            self._current = _Measured(
                layer_step.profile, stage, where.step, where.shape, sizes, size, is_layer_step=True
            )
            return
        is_early = stage == "train" and layer_step.due is not None
        if self._is_worth_measuring(stage, sizes, size, is_early=is_early, is_unusual=is_unusual):
            self._counts[stage] += 1
            self.profile = self._open_profile(pinned, predicts=stage != "train")
        if self.profile:
            self._current = _Measured(self.profile, stage, where.step, where.shape, sizes, size, is_early=is_early)

    def _is_worth_measuring(self, stage: str, sizes: _Sizes, size: int, *, is_early: bool, is_unusual: bool) -> bool:
        count = self._counts[stage]
        if is_unusual:
            return count < MOST_PASSES
        if is_early:  # the first pass is the likeliest of all to run out of memory
            return self._can_run_out and count == 0
        if size <= _LARGER * sizes.measured or size < sizes.largest or count >= _MOST_ORDINARY:
            return False
        return count < _AT_ONCE or size >= 2 * sizes.measured or sizes.passes >= 2 * sizes.measured_in

    def _open_profile(self, pinned: PinnedBatch, *, predicts: bool) -> LayerProfile | None:
        program, recorder = self._program, self._recorder
        if not program.layer_step or recorder.tensors is None or recorder.offloads:
            return None
        model = program.model
        if obstacle_to_hooks(model):
            return None
        return LayerProfile(
            model, program.wrapper, recorder, recorder.tensors, pinned, in_stages=False, predicts=predicts
        )

    @harmless
    def stop(self) -> None:
        """Stop measuring, as the pass ends or raises."""
        profile, self.profile = self.profile, None
        if profile:
            profile.close()

    @harmless
    def end(self, peak: int) -> None:
        """Conclude a pass whose tensors have reached `peak`."""
        ended, self._current = self._current, None
        if ended is None or not ended.profile.has_figures:
            return
        ended.peak = peak
        if ended.is_early:
            self._early = ended
            return
        self._keep(ended)
        if ended.is_layer_step and self._early:
            early, self._early = self._early, None
            if early.peak > _LARGER * peak and early.size > ended.size:
                self._keep(early)

    def _keep(self, ended: _Measured) -> None:
        sizes = ended.sizes
        sizes.measured, sizes.measured_in = max(sizes.measured, ended.size), sizes.passes
        if ended.peak > self._highest[ended.stage]:
            self._highest[ended.stage] = ended.peak
            if not ended.is_layer_step:
                self._write(ended, is_cut_short=False)

    @harmless
    def write_after_oom(self) -> None:
        """Write the pass that ran out of memory or, if that came in the first update, the pass before it."""
        failed, early = self._current, self._early
        self._current = self._early = None
        try:
            if failed and failed.profile.has_figures:
                self._write(failed, is_cut_short=True)
            elif early:
                self._write(early, is_cut_short=False)
        except MemoryError:
            pass

    def end_stage(self) -> None:
        self._current = None

    def _write(self, measured: _Measured, *, is_cut_short: bool) -> None:
        layers = measured.profile.records(measured.step, measured.shape)
        lines = measured.profile.lines(measured.step)
        for start in range(0, len(layers), _LAYERS_IN_A_RECORD):
            record = PeakPass(
                stage=measured.stage,
                step=measured.step,
                shape=measured.shape,
                layers=layers[start : start + _LAYERS_IN_A_RECORD],
                lines=lines.lines if isinstance(lines, Lines) and not start else [],
                is_cut_short=is_cut_short,
                continues=start > 0,
            )
            self._add(record)
