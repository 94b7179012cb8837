"""What the library adds to callbacks: `StepClock`, and the event `on_compute_loss`."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import paddle

from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.language import tr
from paddle_trainer.log import logger
from paddle_trainer.nesting import map_leaves
from paddle_trainer.protocols import Batch, Call, PaddleLayer, UpstreamTrainer

_HANDLER_FIELDS = ("model", "tokenizer", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


def _ignore(*args: object, **kwargs: object) -> None:
    pass


class StepClock:
    """A callback that adds the time of each phase to the training log.

    Tracing does that too. For timing alone, pass `callbacks=[StepClock()]` to this library's Trainer.
    """

    is_followed = False

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Accept any event: upstream calls each on every callback, and each stack has events of its own."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return _ignore

    def on_train_begin(self, args: object, state: object, control: object, **kwargs: object) -> None:
        if not self.is_followed:
            logger.warning(tr("StepClock times nothing here: it needs paddle_trainer's Trainer, or TracingMixin."))


class ComputeLossEvent:
    """Declares the event. `TrainerCallback` is this and upstream's."""

    def on_compute_loss(self, args: Any, state: Any, control: Any, inputs: Any, loss: Any, **kwargs: Any) -> Any:
        """Called after each forward pass that gives a loss, while its activations are still alive.

        `inputs` is the whole batch, labels included, and `loss` is detached. The keyword `is_training` is False in
        evaluation and prediction. A `control` that is returned takes effect.
        """


class LossEvents:
    """Fires `on_compute_loss` itself, because upstream's handler fails on a callback that lacks the method."""

    def __init__(self, trainer: UpstreamTrainer, outside_phases: Callable[[], AbstractContextManager[None]]) -> None:
        self._trainer = trainer
        self._outside_phases = outside_phases
        self._predicting = self._fired = False

    @property
    def is_on(self) -> bool:
        return bool(self._listeners())

    def _listeners(self) -> list[Call]:
        declared = ComputeLossEvent.on_compute_loss
        return [
            callback.on_compute_loss
            for callback in self._trainer.callback_handler.callbacks
            if getattr(type(callback), "on_compute_loss", declared) is not declared
        ]

    def compute_loss(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        complete = _snapshot(inputs)
        result = call(model, inputs, *args, **kwargs)
        self._fire(complete, result[0] if isinstance(result, tuple | list) else result)
        return result

    def prediction_step(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        complete = _snapshot(inputs)
        self._predicting, self._fired = True, False
        try:
            result = call(model, inputs, *args, **kwargs)
            if not self._fired and result[0] is not None:  # generation finds its loss without `compute_loss`
                self._fire(complete, result[0])
        finally:
            self._predicting = False
        return result

    def _fire(self, inputs: Batch, loss: object) -> None:
        trainer = self._trainer
        self._fired = True
        detached = map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, paddle.Tensor) else leaf, loss)
        extras = {name: getattr(trainer.callback_handler, name, None) for name in _HANDLER_FIELDS}
        extras |= {"inputs": inputs, "loss": detached, "is_training": not self._predicting}
        with self._outside_phases(), muted(Role.FITTING):
            for listener in self._listeners():
                trainer.control = listener(trainer.args, trainer.state, trainer.control, **extras) or trainer.control


def _snapshot(inputs: Batch) -> Batch:
    """Copy a batch's container, since `compute_loss` pops the labels."""
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if isinstance(inputs, list):
        return copy.copy(inputs)
    return inputs
