"""Times and counts the steps of one training, and makes each one's record."""

import contextlib
import math
from collections.abc import Iterator

from paddle_trainer.capture.busy import BusyClock, open_busy_clock
from paddle_trainer.capture.timers import SLOTS, HostTimer, open_timer
from paddle_trainer.capture.tokens import TokenCount
from paddle_trainer.compat.device import current_device
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Shape
from paddle_trainer.session.program import Program
from paddle_trainer.session.run import TracedRun
from paddle_trainer.session.step_logs import StepLogs
from paddle_trainer.trace.records import Step


class StepCounter:
    """A step runs from the end of one optimizer step to the end of the next. Without a run, it is only timed."""

    def __init__(self, program: Program, run: TracedRun | None) -> None:
        device, stage = current_device(), program.pipeline_stage
        self.is_merged = self.is_measured = False
        self._run = run
        self._is_logged = program.has_trainer
        self._timer = open_timer(device, in_pipeline=stage is not None)
        self.logs = StepLogs(is_timed_later=self._timer.reports_late)
        self._busy = open_busy_clock(device, stage or 0) if run else None
        self._tokens = TokenCount(program.pad_id)
        self._samples = 0
        self._shape: Shape | None = None  # of the step's largest pass
        self._batch_is_unused = False
        self.clocks: list[HostTimer | BusyClock] = [self._timer]  # each is told of every boundary
        if self._busy:
            self.clocks.append(self._busy)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clocks, for evaluation."""
        clocks, self.clocks = self.clocks, []
        try:
            for clock in clocks:
                harmless(clock.mark)(SLOTS["eval"])
            yield
        finally:
            self.clocks = clocks

    def restart(self, phase: str) -> None:
        """Forget the step so far."""
        self._timer.restart(SLOTS[phase])
        self._tokens.take()
        self._samples = 0

    def forget_unused_batch(self) -> None:
        """Forget the batch before, if no pass ran on it. A loop skips some after a resume."""
        if self._batch_is_unused:
            self.restart("data")

    def count_batch(self, batch: object, shape: Shape | None) -> None:
        self._batch_is_unused = True
        has_text = self._tokens.add(batch, counts_padding=self._timer.is_sampled)
        if shape and not has_text:
            self._samples += shape[0]

    def count_pass(self, shape: Shape | None, in_stages: bool) -> None:
        self._batch_is_unused = False
        self.logs.in_stages = in_stages
        if shape and (self._shape is None or math.prod(shape) > math.prod(self._shape)):
            self._shape = shape

    def end(self, number: int) -> None:
        """End the step at the last boundary."""
        run = self._run
        wall, log, times, long_wait = self._timer.end_step(number)
        tokens, padding, overhang = self._tokens.take()
        peaks = live = rss = reserved = None
        at = new_state = retries = 0
        if run:
            rss, reserved, retries = run.process.end_step()
            peaks, live, new_state = run.memory.end_step()
            at = run.now()
        step = Step(
            step=number,
            at=at,
            times=times,
            wall=None if times else wall,
            long_wait=long_wait,
            peaks=peaks,
            live=live,
            new_state=new_state,
            rss=rss,
            reserved=reserved,
            shape=self._shape,
            tokens=tokens,
            samples=self._samples,
            padding=padding,
            overhang=overhang,
            log=log,
            retries=retries,
            merged=self.is_merged,
            measured=self.is_measured,
        )
        self._shape = None
        self._samples = 0
        self.is_merged = self.is_measured = False
        if run:
            run.add(step)
            run.process.after_step(number)
        if self._is_logged:
            self.logs.add(step)
        if run and self._busy:
            for sample in self._busy.end_step(number, run.program.wrapper) or ():
                run.add(sample)
        if self._timer.reports_late:
            self._read_late_timings()

    def wait_for_device(self) -> None:
        self._timer.wait()
        self._read_late_timings()

    def _read_late_timings(self) -> None:
        for timing in self._timer.late_timings():
            self.logs.add_times(timing.times)
            if self._run:
                self._run.add(timing)

    @harmless
    def close(self) -> None:
        if self._busy:
            self._busy.stop()
        self._read_late_timings()
