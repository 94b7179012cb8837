"""Follows one run of training through the phases of its steps."""

from typing import Protocol

from paddle_trainer.capture.timers import SLOTS, HostTimer
from paddle_trainer.log import harmless, logger, report_fault
from paddle_trainer.trace.records import Step, Timing
from paddle_trainer.training.batches import count_tokens
from paddle_trainer.training.step_logs import LogWindow


class PhaseListener(Protocol):
    def enter(self, phase: str, step: int) -> None: ...

    def begin_training(self, finished_steps: int, last_step: int) -> None: ...

    def batch_loaded(self, batch: object) -> None: ...

    def step_ended(self, step: Step) -> Step | None:
        """May return the step with more figures."""

    def timed_late(self, timing: Timing) -> None: ...


class StepRun:
    """The clock's state during one call of `train`."""

    def __init__(self, timer: HostTimer, listener: PhaseListener | None = None, pad_id: int | None = None) -> None:
        self.phase = "other"
        self.step = 0  # in progress or, between steps, the last finished
        self.in_pass = False
        self._timer = timer
        self._listener = listener
        self._pad_id = pad_id
        self._window = LogWindow()
        self._padding_share: float | None = None
        self._batch_is_unused = False
        self._loss_was_seen = False
        self._merged = False
        self._ever_merged = False
        self._tokens: int | None = None
        self._padding: int | None = None

    def enter(self, phase: str, step: int | None = None) -> None:
        self.phase = phase
        if step is not None:
            self.step = step
        try:  # as `harmless` does, without its call: this runs seven times a step
            self._timer.mark(SLOTS[phase])
            if self._listener:
                self._listener.enter(phase, self.step)
        except Exception as error:
            report_fault(error, "StepRun.enter")

    @harmless
    def begin(self, finished_steps: int, last_step: int) -> None:
        self.enter("other", finished_steps)
        if self._listener:
            self._listener.begin_training(finished_steps, last_step)
        self._timer.restart(SLOTS["other"])  # setting up is no part of the first step

    def await_batch(self, finished_steps: int) -> None:
        self.enter("data", finished_steps + 1)

    @harmless
    def batch_loaded(self, batch: object, finished_steps: int) -> None:
        if self._batch_is_unused:  # upstream skipped the one before, as it does after a resume
            self._timer.restart(SLOTS["data"])
            self._tokens = self._padding = None
        self._batch_is_unused = True
        self.enter("other", finished_steps + 1)
        if self._listener:
            self._listener.batch_loaded(batch)
        tokens, padding = count_tokens(batch, self._pad_id, may_read=self._timer.may_wait)
        if tokens is not None:
            self._tokens = (self._tokens or 0) + tokens
        if padding is not None:
            self._padding = (self._padding or 0) + padding

    def begin_pass(self) -> None:
        self.in_pass, self._loss_was_seen, self._batch_is_unused = True, False, False
        self.enter("forward_backward" if self._ever_merged else "forward")

    def begin_loss(self) -> None:
        if self._loss_was_seen:  # a training step may compute several
            self.enter("forward")

    def end_loss(self) -> None:
        self._loss_was_seen = True
        self.enter("backward")

    def end_pass(self) -> None:
        if not self._loss_was_seen:
            self._merged = True
            if not self._ever_merged:
                self._ever_merged = True
                logger.info(
                    "This trainer's training_step bypasses compute_loss, so forward and backward are measured as one."
                )
        self.enter("other")

    @harmless
    def wait_for_device(self) -> None:
        self._timer.wait()
        self._read_late_timings()

    @harmless
    def end_step(self) -> None:
        self.enter("other")
        wall, log, phases = self._timer.end_step(self.step)
        step = Step(
            step=self.step,
            at=0,
            times=phases,
            wall=None if phases else wall,
            log=log,
            tokens=self._tokens,
            padding=self._padding,
            merged=self._merged,
        )
        self._tokens = self._padding = None
        self._merged = False
        measured = (self._listener and self._listener.step_ended(step)) or step
        self._window.add(measured, 0 if self._timer.reports_late else wall)
        self._read_late_timings()

    def _read_late_timings(self) -> None:
        for timing in self._timer.late_timings():
            self._window.add_late(timing.times)
            if self._listener:
                self._listener.timed_late(timing)

    @harmless
    def take_logs(self) -> dict[str, float]:
        window, self._window = self._window, LogWindow()
        logs = window.logs(self._padding_share)
        if window.padding_share is not None:
            self._padding_share = window.padding_share
        return logs
