"""`Session` alone knows where a run is. An adapter tells it of each boundary, and it hands records to its sinks."""

import contextlib
import gc
import mmap
import sys
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from paddle_trainer import ledger
from paddle_trainer.analysis.digest import Digest
from paddle_trainer.capture.breakdown import PhaseMemory
from paddle_trainer.capture.layers import LayerStep
from paddle_trainer.capture.pinned import NOT_PINNED
from paddle_trainer.capture.process import ProcessWatch
from paddle_trainer.capture.recorder import Span, get_recorder
from paddle_trainer.capture.tokens import batch_shape, find_long_row
from paddle_trainer.compat import errors
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Shape
from paddle_trainer.runtime.signals import relay_handlers
from paddle_trainer.session.advisor import Advisor
from paddle_trainer.session.ending import ending, error_behind
from paddle_trainer.session.leaks import LeakSearch, largest_holders
from paddle_trainer.session.program import Program, describe_run
from paddle_trainer.session.stalls import StallWatch
from paddle_trainer.session.steps import Steps
from paddle_trainer.trace.frames import frames_of_traceback
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import (
    AnyRecord,
    Aside,
    Exhausted,
    Failure,
    LongRow,
    Position,
    Schedule,
    StageEnd,
    StageStart,
    Step,
)
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import MIB

# An interleaved pipeline makes its gradients chunk by chunk, over its first backward steps.
_MOST_BACKWARDS_TOLD_APART = 32
_BALLAST = 8 * MIB  # let go of when memory runs out, so that the post-mortem has some


class _Run:
    """One trace: a call of `train`, with the stages before and after it."""

    def __init__(self, program: Program, first_stage: str) -> None:
        self.recorder = get_recorder()
        header = describe_run(program, self.recorder, is_setting_up=first_stage == "init")
        self.name = header.run
        self.has_trained = False
        self.writer = TraceWriter(program.trace_dir, header)
        ledger.note_trace(self.writer.path)
        ending.follow(self.writer, is_setting_up=first_stage == "init")
        self.advisor = Advisor(header, LeakSearch(self.add))
        self.ballast = mmap.mmap(-1, _BALLAST)  # never touched, so it takes only address space
        self.memory = PhaseMemory(self.recorder, program.take_census, self.add, has_trainer=program.has_trainer)
        self._sinks: tuple[Callable[[AnyRecord], object], ...] = (self.writer.append, self.advisor.add)
        self._origin = time.perf_counter_ns()

    def now(self) -> int:
        return time.perf_counter_ns() - self._origin

    @harmless
    def add(self, record: AnyRecord) -> None:
        record = redacted(record)
        for sink in self._sinks:
            sink(record)


class Session:
    """While a stage is open so is exactly one phase, and every moment belongs to one.

    Without a program it only measures stages. With no stage open it only times steps.
    """

    def __init__(self, program: Program | None = None) -> None:
        self.stages: dict[str, Span] = {}  # the open ones, outermost first
        self.stage, self.phase = "", "other"
        self.step = 0  # in progress or, between steps, the last finished
        self.callback: str | None = None  # in the phase of that name
        self.shape: Shape | None = None
        self.in_pass = False
        self.passes = 0  # begun in this step, counting no further than 2
        self.backwards = 0  # ended in this pass, where it has several
        self.layers: LayerStep | None = None
        self._program = program
        self._run: _Run | None = None  # while a stage is open
        self._last_run: _Run | None = None
        self._process: ProcessWatch | None = None
        self._stalls: StallWatch | None = None
        self._steps: Steps | None = None
        self._init: StageEnd | None = None
        self._failure: int | None = None
        self._loading_since = 0
        self._progress: tuple[int, int] | None = None  # on one of several ranks: steps finished, and passes begun since
        self._is_resumed = False

    @property
    def run(self) -> str | None:
        return self._run.name if self._run else None

    @property
    def batch(self) -> object:
        return self._run.memory.batch if self._run else None

    @property
    def digest(self) -> Digest | None:
        """Of the latest run."""
        return self._last_run.advisor.digest if self._last_run else None

    def discard_run(self, *, keeps_folder: bool = False) -> None:
        """For one whose stages have all ended."""
        run, self._last_run = self._last_run, None
        if run:
            run.writer.remove(keeps_folder=keeps_folder)

    def add(self, record: AnyRecord) -> None:
        if self._run:
            self._run.add(record)

    def now(self) -> int:
        return self._run.now() if self._run else 0

    # Phases

    @harmless
    def enter(self, phase: str, step: int | None = None) -> None:
        """A boundary inside training."""
        if self._steps:
            self._steps.enter(phase)
        self._move(self.stage, phase, self.step if step is None else step)

    def _move(self, stage: str, phase: str, step: int) -> None:
        """Close the open phase on one reading of the counters, and open another."""
        run = self._run
        try:
            if self.layers and self.layers.profile:
                self.layers.profile.end_forward()
            if run:
                run.memory.close_phase(self)
        finally:
            if run and (phase == "data" or stage != self.stage):
                run.memory.batch = self.shape = None  # we hold a batch no longer than the loop does
            if run and self.phase == "load":
                run.add(Aside(step=self.step, wall=run.now() - self._loading_since))
            self.stage, self.phase, self.step, self.callback = stage, phase, step, None
        if run:
            self._write_position(run)

    def _write_position(self, run: _Run) -> None:
        position = Position(
            at=run.now(),
            stage=self.stage,
            step=self.step,
            phase=self.phase,
            tensors=run.memory.live,
            shape=self.shape,
            progress=self._progress,
        )
        run.writer.set_position(position)
        if self._stalls:
            self._stalls.moved(position)

    @contextlib.contextmanager
    def apart(self, work: str) -> Iterator[None]:
        """For "log", "save" and "eval", which are no part of a step. A failure leaves the phase for the post-mortem."""
        if not (self._steps and self._program):
            yield
            return
        phase, step, in_pass = self.phase, self.step, self.in_pass
        self.wait_for_device()
        self.in_pass = False
        if self._stalls and work != "log":
            self._stalls.rest(self._program.finished_steps)
        with contextlib.ExitStack() as stack:
            if work == "eval":  # it has phases of its own
                stack.enter_context(self._steps.paused())
            self.enter("other" if work == "eval" else work, self._program.finished_steps)
            if self._process and work != "log":
                stack.enter_context(self._process.apart(saved_step=self.step if work == "save" else None))
            yield
        self.in_pass = in_pass
        self.enter(phase, step)

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """For a budget's probes, whose time and tensors are in no step's figures and in no stage's peak."""
        recorder = get_recorder()
        with self.apart("eval"), contextlib.ExitStack() as stack:
            for meter in filter(None, (recorder.tensors, recorder.reserved)):
                stack.enter_context(meter.apart())
            yield

    @harmless
    def begin_loading(self) -> None:
        """A checkpoint, until the next boundary."""
        self._is_resumed |= not self.step
        self.enter("load")
        self._loading_since = self.now()

    @harmless
    def charge_callback(self, name: str, wall: int, *, among_steps: bool) -> None:
        """It is told afterwards, so that a quick one costs no boundary. Nothing else in its phase needs memory."""
        phase = self.phase
        in_step = among_steps and (self.stage, phase) == ("train", "other")
        self.add(Aside(step=self.step, wall=wall, callback=name, in_step=in_step))
        if phase in ("other", "log") and not self.in_pass:
            self.phase, self.callback = "callback", name
            self._move(self.stage, phase, self.step)

    def fail_in_callback(self, name: str) -> None:
        self.phase, self.callback = "callback", self.callback or name

    # Passes

    @harmless
    def batch_loaded(self, batch: object, step: int) -> None:
        if self._steps:
            self._steps.forget_unused_batch()
            self.enter("other", step)
        self.count_batch(batch)

    @harmless
    def count_batch(self, batch: object) -> None:
        self.hold_batch(batch)
        if self._steps:
            self._steps.count_batch(batch, self.shape)

    @harmless
    def hold_batch(self, batch: object) -> None:
        if self._run:
            self._run.memory.batch, self.shape = batch, batch_shape(batch)

    @harmless
    def begin_pass(self, phase: str, inputs: object, *, set_aside: object = None, in_stages: bool = False) -> None:
        """`set_aside` are earlier batches that it runs too. `in_stages` is for a pipeline's schedule."""
        if self._progress:
            self._progress = self._progress[0], self._progress[1] + 1
        self.enter(phase)
        self._take_inputs(inputs, set_aside)
        self.passes = min(self.passes + 1, 2)
        if self._steps:
            self._steps.count_pass(self.shape, in_stages=in_stages)
        if self.layers and self.layers.due is not None:
            pinned = self._run.memory.pinned if self._run else NOT_PINNED
            self.layers.begin_if_due(self.step, pinned, in_stages=in_stages)

    def continue_activations(self, left_over: int, *, from_earlier_passes: bool) -> None:
        if self._run:
            self._run.memory.continue_activations(left_over, from_earlier_passes=from_earlier_passes)

    def _take_inputs(self, inputs: object, set_aside: object = None) -> None:
        self.in_pass, self.backwards = True, 0
        if run := self._run:
            run.memory.begin_pass(inputs, set_aside)
            if inputs is not run.memory.batch and (shape := batch_shape(inputs)) != self.shape:
                self.shape = shape
                self._write_position(run)

    @contextlib.contextmanager
    def stage_of_pipeline(self, phase: str, received: object = None, chunk: object = None) -> Iterator[None]:
        """One micro-batch's forward or backward step."""
        self.enter(phase)
        if profile := self.layers and self.layers.profile:
            profile.resume_forward(received, chunk) if phase == "forward" else profile.resume_backward()
        yield
        if profile:
            profile.pause()
        if phase == "backward":
            self._count_backward()
        self.enter("other")

    @contextlib.contextmanager
    def backward_in_place(self) -> Iterator[None]:
        """For a pass that is timed as one phase. Its activations are all alive as backward begins."""
        self.enter(self.phase)
        yield
        self._count_backward()
        if self.layers:
            self.layers.finish(self.step, self.shape)
            self.enter(self.phase)
            self.layers.begin_if_due(self.step)

    def _count_backward(self) -> None:
        self.backwards = min(self.backwards + 1, _MOST_BACKWARDS_TOLD_APART)

    @harmless
    def end_pass(self, *, merged: bool = False) -> None:
        """`merged` if forward could not be told from backward."""
        self.in_pass, self.backwards = False, 0
        if self._steps and merged:
            self._steps.is_merged = True
        if self._run and self._program:
            self._run.memory.end_pass(self._program.wrapper)
        if self.layers and self.layers.profile:
            self.layers.finish(self.step, self.shape)
        self.enter("other")

    @harmless
    def begin_prediction(self, inputs: object) -> None:
        self._move(self.stage, "forward", self.step)
        self._take_inputs(inputs)

    @harmless
    def end_prediction(self) -> None:
        self._move(self.stage, "other", self.step)  # still in the pass, so that its outputs count as activations
        self.in_pass = False
        if self._run:
            self._run.memory.end_pass()

    def abandon_pass(self) -> None:
        """The phase stays as it is, for the post-mortem."""
        self.in_pass = False
        if self.layers:
            self.layers.abandon()

    @harmless
    def retry_pass(self) -> None:
        """Call it while the error still holds the failed pass's activations, or they would pass for temporaries."""
        if self._run:
            self._run.memory.explain_failed_phase(self)

    # Steps

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._steps = harmless(Steps)(self._program, self.add, is_traced=bool(self._run)) if self._program else None
        try:
            yield
        finally:
            steps, self._steps = self._steps, None
            if steps:
                steps.close()

    @harmless
    def begin_steps(self, finished: int, last: int | None) -> None:
        """What came before was setting up, and is no part of the first step."""
        if self._stalls:
            self._stalls.begin_steps(finished + 1)
        if self._run and self._run.advisor.digest.header.world_size > 1:
            self._progress = finished, 0
        self.enter("other", finished)
        if self._run and self._process and self.layers:
            if last is not None:
                self._run.add(Schedule(first_step=finished + 1, last_step=last))
            self._run.memory.take_step_peaks()
            self._process.begin_steps()
            self.layers.schedule(finished, last)
        self.restart_step()

    def restart_step(self) -> None:
        if self._steps:
            self._steps.restart(self.phase)

    @harmless
    def end_epoch(self, finished: int, *, is_exhausted: bool) -> None:
        """`is_exhausted` if it is known that the loader had no more batches."""
        if self._run and self._stalls and self.stage == "train":
            self._stalls.rest(finished)
            if is_exhausted:
                self._run.add(Exhausted(step=finished))

    def end_turn(self) -> None:
        """One optimizer of several has stepped."""
        if self._run:
            self._run.memory.doubt_census_in_first_step()
        self.enter("other")

    @harmless
    def end_step(self) -> None:
        if self._progress:
            self._progress = self.step, 0
        self.enter("other")
        had_passes, self.passes, self._failure = self.passes, 0, None
        if (steps := self._steps) is None:
            return
        step = steps.end(self.step)
        if self._run and self._process and self.layers:
            step = self._with_memory(step, self._run, self._process)
            if had_passes:
                self.layers.end_step(self.step)
            self._run.add(step)
            self._process.after_step(self.step)
        steps.add_to_logs(step)

    def _with_memory(self, step: Step, run: _Run, process: ProcessWatch) -> Step:
        memory = run.memory
        rss, reserved, retries = process.end_step()
        memory.end_step()
        peaks = memory.take_step_peaks()
        return replace(
            step,
            new_state=memory.new_state(),
            at=run.now(),
            peaks=peaks,
            live=memory.live,
            rss=rss,
            reserved=reserved,
            retries=retries,
        )

    @harmless
    def wait_for_device(self) -> None:
        if self._steps and self._failure is None:  # after one, queued work may wait for a rank that never comes
            self._steps.wait_for_device()

    @harmless
    def take_logs(self) -> dict[str, float]:
        return self._steps.take_logs() if self._steps else {}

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
        self._is_resumed &= stage != "train"
        run = self._run or self._open_run(stage, program)
        run.has_trained |= stage == "train"
        step = 0 if stage == "train" else program.finished_steps
        if self._process:
            self._process.begin_stage(stage)
        run.add(StageStart(at=run.now(), stage=stage, step=step))
        self._move(stage, "other", step)

    def _open_run(self, stage: str, program: Program) -> _Run:
        """The first stage after init begins a run, and so does each further training."""
        run = self._last_run
        if run is None or (stage == "train" and run.has_trained) or not run.writer.reopen():
            run = _Run(program, stage)
        self._run = self._last_run = run
        if self._init:
            run.add(StageStart(at=0, stage="init", step=0))
            run.add(self._init)
            self._init = None
        self.layers = LayerStep(program, run.recorder, run.add)
        self._stalls = stalls = StallWatch(run, program.stall_seconds)
        self._process = ProcessWatch(
            run.recorder, run, run.writer.set_pulse, stalls.look, has_workers=program.has_workers
        )
        stalls.start(self._process.thread)
        return run

    def end_stage(self, stage: str) -> tuple[Span, int | None]:
        """Its span, and the workers' peak if any was seen."""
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
        """As upstream's tracker does, so that deltas show what a stage keeps. A full collection takes as long as a
        short prediction does, so those get only the young objects."""
        reports_deltas = self._program is None or self._program.has_trainer
        if reports_deltas or gc.isenabled():
            gc.collect(1 if stage in ("eval", "test") else 2)
        if not keeps_cache:  # releasing waits for the device, and a traceback must not
            get_recorder().release_cache()

    @harmless
    def _leave(self, stage: str, *, is_last: bool) -> None:
        if run := self._run:
            try:
                self.abandon_pass()  # in case it raised
                self._move(stage, "other", self.step)
            finally:
                if is_last and self._process:
                    self._process.stop()
                run.memory.end_stage(is_last=is_last)

    @harmless
    def _record_end(self, stage: str, span: Span, *, is_last: bool) -> int | None:
        run, process = self._run, self._process
        if stage == "init":
            self._init = span.as_stage_end(0, stage, 0)
        if not (run and self._program):
            return None
        try:
            workers_peak = process.end_stage(stage) if process else None
            run.add(span.as_stage_end(run.now(), stage, self._program.finished_steps, workers_peak))
        finally:
            if is_last:
                self.stage, self._run, self._process, self.layers = "", None, None, None
                stalls, self._stalls = self._stalls, None
                if stalls:
                    stalls.close()
                run.writer.close()
        return workers_peak

    def sample_workers(self, *, now: bool) -> None:
        if self._process:
            self._process.report_workers(self.step, sample_now=now)

    @harmless
    def fail(self, raised: BaseException) -> None:
        """Only the innermost stage that an exception leaves records it. Memory may be out, so it makes no tensor."""
        run, error = self._run, error_behind(raised)
        if run is None or error is None or self._program is None or id(error) == self._failure:
            return
        self._failure = id(error)
        run.ballast.close()
        error = errors.telling(error)
        if self._stalls:
            self._stalls.cut_short()
        run.recorder.count_error(error)
        cause, signal = errors.cause_of(error)
        ran_out = cause == "out_of_memory"
        failure = Failure(
            at=run.now(),
            stage=self.stage,
            step=self.step,
            phase=self.phase,
            error=type(error).__name__,
            cause=cause,
            on_device=ran_out and errors.ran_out_on_device(error),
            requested=errors.requested_bytes(error) if ran_out else None,
            layer=errors.failing_layer(error, self._program.model),
            shape=self.shape,
            parts=run.memory.explain_failed_phase(self),
            rss=harmless(resident_bytes)(),
            reserved=run.recorder.reserved_bytes(),
            limits=harmless(run.recorder.limits)() or [],
            signal=signal,
            stack=frames_of_traceback(error.__traceback__),
            callback=self.callback,
            is_resumed=self._is_resumed,
        )
        if ran_out:
            holders = largest_holders(error, on_device=failure.on_device)
            failure = replace(failure, holders=holders or [], long_row=_long_row(run.memory.batch, self._program))
        run.add(failure)

    def print_summary(self) -> None:
        if self._last_run and not self._run:
            self._last_run.advisor.print_summary()


@harmless
def _long_row(batch: object, program: Program) -> LongRow | None:
    try:
        return find_long_row(batch, program.pad_id)
    except (MemoryError, OSError):  # reading a mask may need the device
        return None
