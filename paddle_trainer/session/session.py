"""`Session` alone knows where a run is. An adapter tells it of each boundary, and it has the counters read there."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from time import perf_counter_ns

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.capture.fields import Fields, fields_of_batch
from paddle_trainer.capture.layers import LayerProfile
from paddle_trainer.capture.recorder import CounterSpan, get_recorder
from paddle_trainer.capture.timers import SLOTS
from paddle_trainer.capture.tokens import batch_shape
from paddle_trainer.log import harmless, report_fault
from paddle_trainer.protocols import Shape
from paddle_trainer.runtime.signals import relay_handlers
from paddle_trainer.session.ending import error_behind
from paddle_trainer.session.inputs import KindOfPass
from paddle_trainer.session.program import Program
from paddle_trainer.session.run import TracedRun
from paddle_trainer.session.steps import StepCounter
from paddle_trainer.trace.records import AnyRecord, Aside, Exhausted, Position, Schedule, StageEnd, StageStart

# An interleaved pipeline makes its gradients chunk by chunk, over its first backward steps.
_MOST_BACKWARDS_TOLD_APART = 32


class Session:
    """Follows a program through its stages, steps, passes and phases.

    While a stage is open so is exactly one phase, and every moment belongs to one. Without a program, a session only
    measures stages. With no stage open, it only times steps.
    """

    def __init__(self, program: Program | None = None) -> None:
        self.stages: dict[str, CounterSpan] = {}  # the open ones, outermost first
        self.stage = ""
        self.phase = "other"
        self.step = 0  # in progress or, between steps, the last finished
        self.callback: str | None = None  # in the phase of that name
        self.shape: Shape | None = None
        self.fields: Fields = {}  # of the batch
        self.in_pass = False
        self.passes = 0  # begun in this step, counting no further than 2
        self.backwards = 0  # ended in this pass, where it has several
        self.run: TracedRun | None = None  # while a stage is open
        self._program = program
        self._last_run: TracedRun | None = None
        self._steps: StepCounter | None = None  # during training
        self._init: StageEnd | None = None  # it waits for a run to be recorded in
        self._failure: int | None = None  # the identity of the exception that was recorded last
        self._loading_since = 0
        self._progress: tuple[int, int] | None = None  # on one of several ranks: steps finished, and passes begun since
        self._is_resumed = False

    @property
    def batch(self) -> object:
        return self.run.memory.batch if self.run else None

    @property
    def profile(self) -> LayerProfile | None:
        """The measurement of layers, if this is a pass that gets one."""
        if self.run is None:
            return None
        return self.run.layers.profile or self.run.peak_passes.profile

    @property
    def digest(self) -> Digest | None:
        """The figures of the latest run."""
        return self._last_run.advisor.digest if self._last_run else None

    def add(self, record: AnyRecord) -> None:
        if self.run:
            self.run.add(record)

    def now(self) -> int:
        return self.run.now() if self.run else 0

    # Phases

    def _move(self, phase: str, step: int | None = None, stage: str | None = None) -> None:
        """Close the open phase on one reading of the clock and the counters, and open another.

        This is the hot path: a step comes here seven times. A fault in a measurement leaves the position right.
        """
        run = self.run
        try:
            if self._steps:
                for clock in self._steps.clocks:
                    clock.mark(SLOTS[phase])
            if run:
                profile = run.layers.profile or run.peak_passes.profile
                if profile:
                    profile.end_forward()
                run.memory.close_phase(self)
        except Exception as error:
            report_fault(error, "Session.enter")
        if self.phase == "load":
            self.add(Aside(step=self.step, wall=self.now() - self._loading_since))
        self.phase = phase
        self.callback = None
        if step is not None:
            self.step = step
        self.stage = stage or self.stage
        if run:
            if phase == "data" or stage:
                run.memory.batch = self.shape = None  # we hold a batch no longer than the loop does
                self.fields = {}
            self._write_position(run)

    enter = harmless(_move)  # begins a phase of the open stage

    def _write_position(self, run: TracedRun) -> None:
        position = Position(
            at=perf_counter_ns() - run.origin,
            stage=self.stage,
            step=self.step,
            phase=self.phase,
            tensors=run.memory.live,
            shape=self.shape,
            progress=self._progress,
        )
        run.writer.set_position(position)
        run.stalls.moved(position)

    @contextlib.contextmanager
    def apart(self, work: str) -> Iterator[None]:
        """Keep "log", "save" or "eval" out of the step. A failure leaves the phase as it is, for the post-mortem."""
        if not (self._steps and self._program):
            yield
            return
        phase, step, in_pass = self.phase, self.step, self.in_pass
        finished = self._program.finished_steps
        self.wait_for_device()
        self.in_pass = False
        if self.run and work != "log":
            self.run.stalls.rest(finished)
        with contextlib.ExitStack() as stack:
            if work == "eval":  # it has phases of its own
                stack.enter_context(self._steps.paused())
                self.enter("other", finished)
            else:
                self.enter(work, finished)
            if self.run and work != "log":
                stack.enter_context(self.run.process.between_steps())
            if self.run and work == "save":
                stack.enter_context(self.run.process.saving(finished))
            yield
        self.in_pass = in_pass
        self.enter(phase, step)

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Keep a budget's probes out of every step's figures and every stage's peak."""
        recorder = get_recorder()
        with self.apart("eval"), contextlib.ExitStack() as stack:
            for meter in (recorder.tensors, recorder.reserved):
                if meter:
                    stack.enter_context(meter.apart())
            yield

    @harmless
    def begin_loading(self) -> None:
        """Charge the time until the next boundary to loading a checkpoint."""
        if self.step == 0:
            self._is_resumed = True
        self._move("load")
        self._loading_since = self.now()

    @harmless
    def charge_callback(self, name: str, wall: int, *, among_steps: bool) -> None:
        """Give a slow callback the phase that has just passed. Nothing else in that phase needs memory."""
        phase = self.phase
        in_step = among_steps and self.stage == "train" and phase == "other"
        self.add(Aside(step=self.step, wall=wall, callback=name, in_step=in_step))
        if phase in ("other", "log") and not self.in_pass:
            self.phase, self.callback = "callback", name
            self._move(phase)

    def fail_in_callback(self, name: str) -> None:
        self.phase = "callback"
        self.callback = self.callback or name

    # Passes

    @harmless
    def batch_loaded(self, batch: object, step: int) -> None:
        """End the phase "data" with this batch."""
        if self._steps:
            self._steps.forget_unused_batch()
            self._move("other", step)
        self.take_batch(batch)

    @harmless
    def take_batch(self, batch: object, fields: Fields | None = None) -> None:
        """Count this batch's tensors as the inputs until the next is loaded and, in training, its tokens.

        Its `fields` are named by their keys, unless they are given.
        """
        if self.run:
            self.run.memory.batch = batch
            self.shape = batch_shape(batch)
            self.fields = fields_of_batch(batch) if fields is None else fields
        if self._steps and self._steps.clocks:
            self._steps.count_batch(batch, self.shape)

    @harmless
    def begin_pass(
        self, phase: str, inputs: object, *, model: int | None = None, set_aside: object = None, in_stages: bool = False
    ) -> None:
        """Begin forward, in the `model` with that identity if there are several.

        `set_aside` are earlier batches that it runs too. `in_stages` is for a pipeline's schedule.
        """
        if self._progress:
            finished, begun = self._progress
            self._progress = finished, begun + 1
        self._move(phase)
        if self.passes < 2:
            self.passes += 1
        self._take_inputs(inputs, set_aside)
        if self._steps:
            self._steps.count_pass(self.shape, in_stages)
        if self.run and self.run.layers.due is not None:
            self.run.layers.begin_if_due(self.step, self.run.memory.pinned, in_stages=in_stages)
        self._judge_fields(model, self.fields)
        if self._steps and self.run and self.run.peak_passes.profile:
            self._steps.is_measured = True

    def _judge_fields(self, model: int | None, fields: Fields) -> None:
        """Note an unusual field before its pass can fail, and measure the layers if the pass may be the peak's."""
        run = self.run
        if run:
            kind = KindOfPass(self.stage, model)
            run.inputs.begin_pass(kind, fields)
            is_unusual = run.inputs.running is not None
            run.peak_passes.begin(self, kind, fields, run.layers, run.memory.pinned, is_unusual=is_unusual)

    def _conclude_pass(self, run: TracedRun) -> None:
        run.inputs.end_pass(run.memory.pass_peak)
        run.peak_passes.end(run.memory.pass_peak)

    def _take_inputs(self, inputs: object, set_aside: object = None) -> None:
        self.in_pass = True
        self.backwards = 0
        run = self.run
        if run is None:
            return
        run.memory.begin_pass(inputs, set_aside)
        if inputs is not run.memory.batch:  # it is a micro-batch, or the program has changed it
            shape = batch_shape(inputs)
            if shape != self.shape:
                self.shape = shape
                self._write_position(run)

    @contextlib.contextmanager
    def stage_of_pipeline(self, phase: str, received: object = None, chunk: object = None) -> Iterator[None]:
        """Follow one micro-batch's forward or backward step."""
        self.enter(phase)
        profile = self.profile
        if profile and phase == "forward":
            profile.resume_forward(received, chunk)
        elif profile:
            profile.resume_backward()
        yield
        if profile:
            profile.pause()
        if phase == "backward":
            self._count_backward()
        self.enter("other")

    @contextlib.contextmanager
    def backward_in_place(self) -> Iterator[None]:
        """Follow backward in a pass that is timed as one phase. Its activations are all alive as backward begins."""
        self.enter(self.phase)
        yield
        self._count_backward()
        if self.run:
            self.run.layers.finish(self.step, self.shape)
            self.run.peak_passes.stop()
            self.enter(self.phase)
            self.run.layers.begin_if_due(self.step)

    def _count_backward(self) -> None:
        self.backwards = min(self.backwards + 1, _MOST_BACKWARDS_TOLD_APART)

    @harmless
    def end_pass(self, *, merged: bool = False) -> None:
        """End backward. The pass is `merged` if forward could not be told from backward."""
        self.in_pass = False
        self.backwards = 0
        if merged and self._steps:
            self._steps.is_merged = True
        run = self.run
        if run:
            run.memory.end_pass(run.program.wrapper if self._progress else None)
            if run.layers.profile:
                run.layers.finish(self.step, self.shape)
            if run.peak_passes.profile:
                run.peak_passes.stop()
        self._move("other")
        if run:
            self._conclude_pass(run)

    @harmless
    def begin_prediction(self, inputs: object, model: int | None = None, fields: Fields | None = None) -> None:
        """Begin a pass with no backward. Its `fields` are the batch's, unless they are given."""
        self._move("forward")
        self._take_inputs(inputs)
        self._judge_fields(model, self.fields if fields is None else fields)

    @harmless
    def end_prediction(self) -> None:
        self._move("other")  # still in the pass, so that its outputs count as activations
        self.in_pass = False
        run = self.run
        if run:
            run.memory.end_pass()
            if run.peak_passes.profile:
                run.peak_passes.stop()
            self._conclude_pass(run)

    def abandon_pass(self) -> None:
        """End a pass that has raised. The phase stays as it is, for the post-mortem."""
        self.in_pass = False
        self._stop_measuring()

    def _stop_measuring(self) -> None:
        if self.run:
            self.run.layers.abandon()
            self.run.peak_passes.stop()

    @harmless
    def retry_pass(self) -> None:
        """Explain a failed pass's peak while the error holds its activations. Later they would pass for temporaries."""
        self._stop_measuring()
        if self.run:
            self.run.memory.explain_failed_phase(self)

    # Steps

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Time and count the steps that the block takes."""
        if self._program:
            self._steps = harmless(StepCounter)(self._program, self.run)
        try:
            yield
        finally:
            steps, self._steps = self._steps, None
            if steps:
                steps.close()

    @harmless
    def begin_steps(self, finished: int, last: int | None) -> None:
        """Begin the first step. What came before was setting up."""
        run = self.run
        if run:
            run.stalls.begin_steps(finished + 1)
            if run.header.world_size > 1:
                self._progress = finished, 0
        self._move("other", finished)
        if run:
            if last is not None:
                run.add(Schedule(first_step=finished + 1, last_step=last))
            run.memory.take_step_peaks()
            run.memory.look_for_averages()
            run.process.begin_steps()
            run.layers.schedule(finished, last)
        self.restart_step()

    def restart_step(self) -> None:
        if self._steps:
            self._steps.restart(self.phase)

    @harmless
    def end_epoch(self, finished: int, *, is_exhausted: bool) -> None:
        """Note an epoch's end. It `is_exhausted` if it is known that the loader had no more batches."""
        if self.run and self.stage == "train":
            self.run.stalls.rest(finished)
            if is_exhausted:
                self.run.add(Exhausted(step=finished))

    @harmless
    def end_turn(self) -> None:
        """Note that one optimizer of several has stepped."""
        if self.run:
            self.run.memory.doubt_census_in_first_step()
        self._move("other")

    @harmless
    def end_step(self) -> None:
        """End the step with the optimizer's update, and write its record."""
        if self._progress:
            self._progress = self.step, 0
        self._move("other")
        had_passes = self.passes
        self.passes = 0
        self._failure = None
        if had_passes and self.run and self.run.layers.due is not None:
            self.run.layers.end_step(self.step)
        if self._steps:
            self._steps.end(self.step)

    @harmless
    def wait_for_device(self) -> None:
        if self._steps and self._failure is None:  # after one, queued work may wait for a rank that never comes
            self._steps.wait_for_device()

    @harmless
    def take_logs(self) -> dict[str, float]:
        """Sum up the steps since the last call, for the training log."""
        return self._steps.logs.take() if self._steps else {}

    # Stages

    def begin_stage(self, stage: str, *, may_reset_rss_peak: bool = True) -> None:
        if not self.stages:
            relay_handlers()
            self._drop_garbage(stage)
        self.stages[stage] = get_recorder().open(process=True, may_reset_process_peak=may_reset_rss_peak)
        if self._program and not (stage == "init" and self._program.has_trainer):  # a trainer's has no model yet
            self._record_start(stage, self._program)

    @harmless
    def _record_start(self, stage: str, program: Program) -> None:
        self._failure = None
        run = self.run or self._open_run(stage, program)
        step = program.finished_steps
        if stage == "train":
            self._is_resumed = False
            run.has_trained = True
            step = 0
        run.process.begin_stage(stage)
        run.add(StageStart(at=run.now(), stage=stage, step=step))
        self._move("other", step, stage)

    def _open_run(self, stage: str, program: Program) -> TracedRun:
        """Go on with the last run, or begin one. Each training has a run of its own."""
        run = self._last_run
        if run is None or (stage == "train" and run.has_trained) or not run.writer.reopen():
            run = self._last_run = TracedRun(program, is_setting_up=stage == "init")
        if self._init:
            run.add(StageStart(at=0, stage="init", step=0))
            run.add(self._init)
            self._init = None
        run.open()
        self.run = run
        return run

    def end_stage(self, stage: str) -> tuple[CounterSpan, int | None]:
        """End a stage, and give its counters with the workers' peak, if any was seen."""
        span = self.stages.pop(stage)
        outer = next((name for name in reversed(self.stages) if name != "init"), None)
        try:
            self._leave(outer or stage, is_last=outer is None)
            if not self.stages:
                self._drop_garbage(stage, keeps_cache=self._failure is not None or sys.exc_info()[1] is not None)
        finally:
            span.close()
        return span, self._record_end(stage, span, is_last=outer is None)

    @harmless
    def _drop_garbage(self, stage: str, *, keeps_cache: bool = False) -> None:
        """Collect garbage and release the cache, as upstream's tracker does, so that deltas show what a stage keeps."""
        reports_deltas = self._program is None or self._program.has_trainer
        if reports_deltas or gc.isenabled():
            gc.collect(1 if stage in ("eval", "test") else 2)  # a full collection takes as long as a short prediction
        if not keeps_cache:  # releasing waits for the device, and a traceback must not
            get_recorder().release_cache()

    @harmless
    def _leave(self, next_stage: str, *, is_last: bool) -> None:
        run = self.run
        if run is None:
            return
        try:
            self.abandon_pass()  # in case it raised
            run.peak_passes.end_stage()
            run.inputs.end_stage(self.stage)
            self._move("other", stage=next_stage)
        finally:
            if is_last:
                run.process.stop()
            run.memory.end_stage(is_last=is_last)

    @harmless
    def _record_end(self, stage: str, span: CounterSpan, *, is_last: bool) -> int | None:
        run = self.run
        if stage == "init":
            self._init = span.as_stage_end(0, stage, 0)
        if run is None:
            return None
        try:
            workers_peak = run.process.end_stage(stage)
            run.add(span.as_stage_end(run.now(), stage, run.program.finished_steps, workers_peak))
        finally:
            if is_last:
                self.stage, self.run = "", None
                run.close()
        return workers_peak

    def sample_workers(self, *, now: bool) -> None:
        if self.run:
            self.run.process.report_workers(self.step, sample_now=now)

    @harmless
    def fail(self, raised: BaseException) -> None:
        """Record an exception, once: it may leave several stages."""
        error = error_behind(raised)
        if self.run and error is not None and id(error) != self._failure:
            self._failure = id(error)
            self._stop_measuring()
            self.run.record_failure(error, self, is_resumed=self._is_resumed)

    def discard_run(self, *, keeps_folder: bool = False) -> None:
        """Delete the trace of the latest run, whose stages have all ended."""
        run, self._last_run = self._last_run, None
        if run:
            run.writer.remove(keeps_folder=keeps_folder)

    def print_summary(self) -> None:
        if self._last_run and not self.run:
            self._last_run.advisor.print_summary()
