"""One trace in the making, with all that measures for it."""

import mmap
import time

from msgspec.structs import replace

from paddle_trainer import ledger
from paddle_trainer.capture.averages import MovingAverages
from paddle_trainer.capture.breakdown import PhaseMemory, Where
from paddle_trainer.capture.layers import LayerStep
from paddle_trainer.capture.process import ProcessWatch
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.capture.shared_memory import describe_shared_memory, watch_workers_batches
from paddle_trainer.capture.tokens import find_long_row
from paddle_trainer.compat import errors
from paddle_trainer.compat.failed_pass import share_done
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.session.advisor import Advisor
from paddle_trainer.session.ending import ending
from paddle_trainer.session.failures import describe_refusal
from paddle_trainer.session.inputs import InputWatch
from paddle_trainer.session.leaks import LeakSearch, largest_holders
from paddle_trainer.session.peak_passes import PeakPasses
from paddle_trainer.session.program import Program, describe_run
from paddle_trainer.session.stalls import StallWatch
from paddle_trainer.trace.frames import frames_of_traceback
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import AnyRecord, Failure, LongRow
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import MIB

_BALLAST = 8 * MIB  # let go of when memory runs out, so that the post-mortem has some


class TracedRun:
    """A call of `train` with the stages before and after it. Its records go to the trace file and to the advisor.

    `layers`, `stalls` and `process` are made anew each time that it is opened for an outermost stage.
    """

    def __init__(self, program: Program, *, is_setting_up: bool) -> None:
        self.program = program
        self.recorder = get_recorder()
        self.header = describe_run(program, self.recorder, is_setting_up=is_setting_up)
        self.has_trained = False
        self.is_full = False  # a service's trace has reached its bound
        self.writer = TraceWriter(program.trace_dir, self.header)
        ledger.note_trace(self.writer.path)
        ending.follow(self.writer, is_setting_up=is_setting_up)
        self.advisor = Advisor(self.header, LeakSearch(self.add))
        averages = MovingAverages(program, self.recorder.device)
        self.memory = PhaseMemory(
            self.recorder, program.take_census, averages, self.add, has_trainer=program.has_trainer
        )
        self.inputs = InputWatch(self.add)
        self.peak_passes = PeakPasses(program, self.recorder, self.add, self.header.limits)
        harmless(watch_workers_batches)()
        self._ballast = mmap.mmap(-1, _BALLAST)  # never touched, so it takes only address space
        self.origin = time.perf_counter_ns()

    def now(self) -> int:
        return time.perf_counter_ns() - self.origin

    @harmless
    def add(self, record: AnyRecord) -> None:
        record = redacted(record)
        self.writer.append(record)
        self.advisor.add(record)

    def open(self) -> None:
        """Start measuring, as an outermost stage begins."""
        self.layers = LayerStep(self.program, self.recorder, self.add)
        self.stalls = StallWatch(self, self.program.stall_seconds)
        self.process = ProcessWatch(
            self.recorder, self, self.writer.set_pulse, self.stalls.check, has_workers=self.program.has_workers
        )
        self.stalls.start(self.process.start())

    def close(self) -> None:
        """Call it once `process` has stopped."""
        self.stalls.close()
        self.writer.close()

    def record_failure(self, error: BaseException, where: Where, *, is_resumed: bool) -> None:
        """Record an exception that has left a stage. Memory may be out, so this makes no tensor."""
        self._ballast.close()
        refusal, refusal_phrase = describe_refusal(error) or (None, None)
        error = errors.root_cause(error)
        self.stalls.cut_short()
        self.recorder.count_error(error)
        cause, signal = errors.cause_of(error)
        failure = Failure(
            at=self.now(),
            stage=where.stage,
            step=where.step,
            phase=where.phase,
            error=type(error).__name__,
            cause=cause,
            layer=errors.failing_layer(error, self.program.model),
            shape=where.shape,
            parts=self.memory.explain_failed_phase(where),
            rss=harmless(resident_bytes)(),
            reserved=self.recorder.reserved_bytes(),
            limits=harmless(self.recorder.limits)() or [],
            signal=signal,
            stack=frames_of_traceback(error.__traceback__),
            callback=where.callback,
            is_resumed=is_resumed,
            refusal=refusal,
            refusal_phrase=refusal_phrase,
        )
        if cause == "out_of_memory":
            on_device = errors.ran_out_on_device(error)
            pass_bytes = failure.parts.activations if failure.parts else 0
            failure = replace(
                failure,
                on_device=on_device,
                requested=errors.requested_bytes(error),
                holders=largest_holders(error, on_device=on_device, pass_bytes=pass_bytes) or [],
                long_row=self._long_row(),
                share_done=share_done(error, self.program.model) if where.phase == "forward" else None,
                unusual=self.inputs.in_failed_pass(),
            )
        if signal == "SIGBUS":
            failure = replace(failure, shared_memory=describe_shared_memory())
        self.add(failure)
        if cause == "out_of_memory":
            self.peak_passes.write_after_oom()

    @harmless
    def _long_row(self) -> LongRow | None:
        try:
            return find_long_row(self.memory.batch, self.program.pad_id)
        except (MemoryError, OSError):  # reading a mask may need the device
            return None
