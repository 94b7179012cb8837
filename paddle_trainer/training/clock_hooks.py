"""Tells the clock of the boundaries for which upstream has no event."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from paddle_trainer.capture.device import current_device
from paddle_trainer.capture.timers import open_timer
from paddle_trainer.log import harmless
from paddle_trainer.training.batches import unambiguous_pad_id
from paddle_trainer.training.clock import StepClock
from paddle_trainer.training.hooks import Call, Hooks
from paddle_trainer.training.phases import PhaseRecorder
from paddle_trainer.training.steps import StepRun
from paddle_trainer.training.tracing import Tracing

_REASONS_TO_PAUSE = ("should_log", "should_evaluate", "should_save", "should_save_hf")


class ClockHooks:
    """With tracing off and no `StepClock` among the callbacks, every hook passes straight through."""

    def __init__(self, trainer: Any, hooks: Hooks, tracing: Tracing | None) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self._tracing = tracing
        self._run: StepRun | None = None
        hooks.around("train", self._train)
        hooks.around("training_step", self._training_step)
        hooks.around("compute_loss", self._compute_loss)
        hooks.around("_maybe_log_save_evaluate", self._between_steps)
        hooks.around("log", self._log)

    def time_apart(self) -> None:
        """Add the hooks that must lie outside the stages' own."""
        for method, phase in (("evaluate", "eval"), ("predict", "eval"), ("_save_checkpoint", "save")):
            self._hooks.around(method, partial(self._apart, phase))

    @property
    def _phases(self) -> PhaseRecorder | None:
        return self._tracing.phases if self._tracing else None

    @contextlib.contextmanager
    def outside_phases(self) -> Iterator[None]:
        """For work in the middle of a pass that is neither forward nor backward."""
        run = self._run
        if run is None or not run.in_pass:
            yield
            return
        before = run.phase
        run.enter("other")
        yield
        run.enter(before)

    def _train(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        clock = self._last_callback_clock()
        if clock is None:
            return call(*args, **kwargs)
        self._run = clock._run = self._start_run()
        try:
            return call(*args, **kwargs)
        finally:
            self._run = clock._run = None

    def _last_callback_clock(self) -> StepClock | None:
        callbacks = self._trainer.callback_handler.callbacks
        clocks = [callback for callback in callbacks if isinstance(callback, StepClock)]
        if not clocks and self._tracing is None:
            return None
        clock = clocks[0] if clocks else StepClock()
        callbacks[:] = [*(callback for callback in callbacks if not isinstance(callback, StepClock)), clock]
        return clock

    @harmless
    def _start_run(self) -> StepRun:
        trainer = self._trainer
        pad_id = unambiguous_pad_id(trainer.tokenizer, getattr(trainer.data_collator, "tokenizer", None))
        return StepRun(open_timer(current_device()), self._phases, pad_id)

    def _training_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if run is None:
            return call(model, inputs, *args, **kwargs)
        phases = self._phases
        run.begin_pass()
        if phases:
            phases.begin_pass(inputs)
        try:
            loss = call(model, inputs, *args, **kwargs)
        except BaseException:
            # The phase stays as it is, for the post-mortem.
            if phases:
                phases.abandon_pass()
            raise
        finally:
            run.in_pass = False
        if phases:
            phases.end_pass()
        run.end_pass()
        return loss

    def _compute_loss(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if run is None or not run.in_pass:
            return call(*args, **kwargs)
        run.begin_loss()
        result = call(*args, **kwargs)
        run.end_loss()
        return result

    def _between_steps(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        control = self._trainer.control
        if self._run is None or not any(getattr(control, flag, False) for flag in _REASONS_TO_PAUSE):
            return call(*args, **kwargs)
        return self._apart("log", call, *args, **kwargs)

    def _apart(self, apart: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        if run is None:
            return call(*args, **kwargs)
        phase, step, in_pass = run.phase, run.step, run.in_pass
        run.wait_for_device()
        run.in_pass = False
        run.enter(apart, self._trainer.state.global_step)
        result = call(*args, **kwargs)
        run.in_pass = in_pass
        run.enter(phase, step)
        return result

    def _log(self, call: Call, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._run and "loss" in logs and "learning_rate" in logs:
            logs.update(self._run.take_logs() or {})
        return call(logs, *args, **kwargs)
