"""Measures memory at each boundary between phases, and writes the steps."""

import math
from typing import Any

from msgspec.structs import replace

from paddle_trainer.capture.breakdown import Edges
from paddle_trainer.capture.census import Tally, take_census, tensors_in
from paddle_trainer.capture.meter import Level
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.capture.timers import IN_STEP, SLOTS
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Breakdown, Peak, Phases, Position, Schedule, Step, Timing
from paddle_trainer.training.batches import batch_shape
from paddle_trainer.training.journal import Journal
from paddle_trainer.training.layer_step import LayerStep
from paddle_trainer.training.peaks import StagePeaks
from paddle_trainer.training.step_memory import StepMemory


class PhaseRecorder:
    """From the first `move_to` until `close`, exactly one phase is open, so every moment of a stage has one."""

    def __init__(
        self, trainer: Any, recorder: Recorder, journal: Journal, steps: StepMemory, peaks: StagePeaks, layer_step: int
    ) -> None:
        self.stage, self.phase, self.step = "init", "other", 0
        self.shape: tuple[int, ...] | None = None
        self.layers = LayerStep(trainer.model, recorder, journal)
        self._recorder = recorder
        self._journal = journal
        self._steps = steps
        self._peaks = peaks
        self._layer_step = layer_step
        self._edges = Edges(lambda: take_census(trainer.model, trainer.optimizer, recorder.device))
        self._level: Level | None = None
        self._batch: object = None
        self._inputs: object = None
        self._in_pass = self._closed = False
        self._passes = 0  # begun in this step, counting no further than 2
        self._step_peaks = [0] * IN_STEP
        self._step_shape: tuple[int, ...] | None = None

    def move_to(self, stage: str, phase: str, step: int) -> None:
        """Close the open phase, and open another."""
        self._cross_boundary()
        # We hold a batch no longer than upstream does.
        if not self._in_pass:
            self._inputs = None
        if phase == "data" or stage != self.stage:
            self._batch = self.shape = None
        self.stage, self.phase, self.step = stage, phase, step
        self._write_position()

    def _write_position(self) -> None:
        live = self._level.start if self._level else None
        self._journal.writer.set_position(
            Position(
                at=self._journal.now(),
                stage=self.stage,
                step=self.step,
                phase=self.phase,
                tensors=live,
                shape=self.shape,
            )
        )

    def enter(self, phase: str, step: int) -> None:
        if self._closed:  # callbacks still run after the stage has ended
            return
        if self.layers.profile:
            self.layers.profile.end_forward()
        self._steps.follow(phase, step)
        self.move_to(self.stage, "other" if phase == "eval" else phase, step)

    def _cross_boundary(self) -> None:
        meter, closed = self._recorder.tensors, self._level
        if meter is None:
            return
        if reserved := self._recorder.reserved:
            reserved.poll()  # the more often it is read, the fewer of the allocator's retries go unseen
        self._level = meter.switch(closed) if closed else meter.open()
        # Gradients may not exist before a step's first backward, so those boundaries are of kinds of their own.
        self._edges.add(self._level.start, (self.stage, self.phase, self._passes, self._in_pass))
        if closed:
            slot = SLOTS.get(self.phase, IN_STEP) if self.stage == "train" else IN_STEP
            if slot < IN_STEP and closed.peak > self._step_peaks[slot]:
                self._step_peaks[slot] = closed.peak
            if closed.peak > self._peaks.highest[self.stage]:
                self._record_peak(closed.peak)

    def _record_peak(self, size: int) -> None:
        if self._peaks.is_notable(self.stage, size):
            self._edges.verify()
        parts = self._explain(size)
        self._peaks.add(
            Peak(stage=self.stage, step=self.step, phase=self.phase, bytes=size, parts=parts, shape=self.shape)
        )

    def _explain(self, peak: int) -> Breakdown:
        return self._edges.explain(peak, Tally(self._recorder.device).add(tensors_in([self._batch, self._inputs])))

    @harmless
    def explain_open_phase(self) -> Breakdown | None:
        """For a failure: the parts of the peak of the phase that raised."""
        closed = self._level
        self._edges.forget()
        self._cross_boundary()
        return self._explain(closed.peak) if closed else None

    def begin_training(self, finished_steps: int, last_step: int) -> None:
        self._journal.add(Schedule(first_step=finished_steps + 1, last_step=last_step))
        if self._layer_step:
            self.layers.due = min(finished_steps + self._layer_step, last_step)
        self._step_peaks = [0] * IN_STEP  # setting up is no part of the first step
        self._steps.begin()

    def batch_loaded(self, batch: object) -> None:
        self._batch, self.shape = batch, batch_shape(batch)

    @harmless
    def begin_pass(self, inputs: object) -> None:
        """Called just after the pass's first phase was entered."""
        self._inputs, self._in_pass = inputs, True
        self._edges.begin_pass()
        shape = self.shape if inputs is self._batch else batch_shape(inputs)
        if shape != self.shape:
            self.shape = shape
            self._write_position()
        if self.stage != "train":
            return
        self._passes = min(self._passes + 1, 2)
        if shape and (self._step_shape is None or math.prod(shape) > math.prod(self._step_shape)):
            self._step_shape = shape
        if self.layers.due is not None and self.step >= self.layers.due:
            self.layers.begin()

    def end_pass(self) -> None:
        """Called just before the pass's last phase is left. What outlives it is no activation."""
        self._edges.end_pass()
        self._in_pass = False
        if self.layers.profile:
            self.layers.finish(self.step)

    def abandon_pass(self) -> None:
        self.layers.abandon()

    def step_ended(self, step: Step) -> Step:
        peaks, self._step_peaks = self._step_peaks, [0] * IN_STEP
        rss, reserved, retries = self._steps.end_step()
        step = replace(
            step,
            at=self._journal.now(),
            peaks=Phases(*peaks) if self._level else None,
            live=self._level.start if self._level else None,
            rss=rss,
            reserved=reserved,
            retries=retries,
            shape=self._step_shape,
        )
        self._step_shape, self._passes = None, 0
        self._edges.end_step()
        self._journal.add(step)
        self._steps.after_step(step.step)
        return step

    def timed_late(self, timing: Timing) -> None:
        self._journal.add(timing)

    @harmless
    def end_stage(self, outer_stage: str) -> None:
        self.layers.abandon()
        self.move_to(outer_stage, "other", self.step)
        self.end_pass()  # in case it raised

    @harmless
    def close(self) -> None:
        self._closed = True
        self._batch = self._inputs = None
        level, self._level = self._level, None
        if level and self._recorder.tensors:
            self._recorder.tensors.close(level)
