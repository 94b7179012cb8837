"""The `on_compute_loss` event."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import paddle

from paddle_trainer.microbatch.patching import not_intercepted
from paddle_trainer.training.hooks import Call, Hooks

_HANDLER_FIELDS = ("model", "tokenizer", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


class ComputeLossEvent:
    """Declares the event. `TrainerCallback` is this and upstream's."""

    def on_compute_loss(self, args: Any, state: Any, control: Any, inputs: Any, loss: Any, **kwargs: Any) -> Any:
        """Called after each forward pass that gives a loss, while its activations are still alive.

        `inputs` is the whole batch, labels included, and `loss` is detached. The keyword `is_training` is False in
        evaluation and prediction. A `control` that is returned takes effect.
        """


def _detached(loss: Any) -> Any:
    if isinstance(loss, paddle.Tensor):
        return loss.detach()
    if isinstance(loss, Mapping):
        return {name: _detached(value) for name, value in loss.items()}
    return tuple(map(_detached, loss)) if isinstance(loss, list | tuple) else loss


class LossEvents:
    """Fires the event itself, because upstream's handler fails on a callback that lacks the method."""

    def __init__(self, trainer: Any, hooks: Hooks, outside_phases: Callable[[], AbstractContextManager[None]]) -> None:
        self._trainer = trainer
        self._outside_phases = outside_phases
        self._predicting = False
        self._fired = False
        hooks.around("compute_loss", self._compute_loss)
        hooks.around("prediction_step", self._prediction_step)

    def _listeners(self) -> list[Call]:
        declared = ComputeLossEvent.on_compute_loss
        return [
            callback.on_compute_loss
            for callback in self._trainer.callback_handler.callbacks
            if getattr(type(callback), "on_compute_loss", declared) is not declared
        ]

    def _compute_loss(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        listeners = self._listeners()
        if not listeners:
            return call(model, inputs, *args, **kwargs)
        complete = _snapshot(inputs)
        result = call(model, inputs, *args, **kwargs)
        self._fire(listeners, complete, result[0] if isinstance(result, tuple | list) else result)
        return result

    def _prediction_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        listeners = self._listeners()
        if not listeners:
            return call(model, inputs, *args, **kwargs)
        complete = _snapshot(inputs)
        self._predicting, self._fired = True, False
        try:
            result = call(model, inputs, *args, **kwargs)
            if not self._fired and result[0] is not None:  # generation finds its loss without `compute_loss`
                self._fire(listeners, complete, result[0])
        finally:
            self._predicting = False
        return result

    def _fire(self, listeners: list[Call], inputs: Any, loss: Any) -> None:
        trainer = self._trainer
        self._fired = True
        extras = {name: getattr(trainer.callback_handler, name, None) for name in _HANDLER_FIELDS}
        extras |= {"inputs": inputs, "loss": _detached(loss), "is_training": not self._predicting}
        with self._outside_phases(), not_intercepted():
            for listener in listeners:
                trainer.control = listener(trainer.args, trainer.state, trainer.control, **extras) or trainer.control


def _snapshot(inputs: Any) -> Any:
    """`compute_loss` pops the labels."""
    return dict(inputs) if isinstance(inputs, Mapping) else copy.copy(inputs) if isinstance(inputs, list) else inputs
