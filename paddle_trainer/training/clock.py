"""`StepClock`: the callback that turns the trainer's events into phases."""

from collections.abc import Callable
from typing import Any

from paddle_trainer.log import logger
from paddle_trainer.training.steps import StepRun


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class StepClock:
    """A callback that adds the time of each phase to the training log.

    Tracing turns it on. For timing alone, pass `callbacks=[StepClock()]` to this library's Trainer. The trainer moves
    it to the end of the list, so that other callbacks' work does not pass for waiting on data.

    A step runs from the end of one optimizer step to the end of the next.
    """

    def __init__(self) -> None:
        self._run: StepRun | None = None

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Upstream calls every event on every callback, and each stack has events of its own."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        setattr(self, name, _ignore)
        return _ignore

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.begin(state.global_step, state.max_steps)
        else:
            logger.warning("StepClock times nothing here: it needs paddle_trainer's Trainer, or TracingMixin.")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.await_batch(state.global_step)

    on_substep_end = on_step_end = on_epoch_begin

    def on_load_data_end(self, args: Any, state: Any, control: Any, inputs: object = None, **kwargs: Any) -> None:
        if self._run:
            self._run.batch_loaded(inputs, state.global_step)

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.enter("optimizer")

    def on_optimizer_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not in `on_step_end`: the step must be on disk before another callback's `on_step_end` can end the process.
        if self._run:
            self._run.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.wait_for_device()  # the last steps' events may still be unread
            self._run.enter("other", state.global_step)
