"""Keeps a device's cache as a budget's margin assumes it to be: holding only the chunks of the largest pass.

Left alone, the allocator puts gradients and the optimizer's state into chunks that activations have freed, and so pins
those for good. Chunks left by smaller passes lead a larger one into more gaps. Emptying it is slow, so that is done
only in the first step, and before a pass that is larger than all so far.
"""

from collections.abc import Sequence
from typing import Any

import paddle

from paddle_trainer.capture.device import current_device
from paddle_trainer.microbatch.splitting import count_rows, row_width
from paddle_trainer.training.hooks import Call, Hooks


class TidyCache:
    def __init__(self, trainer: Any, hooks: Hooks) -> None:
        self._trainer = trainer
        self._is_on = False
        self._trained: set[str] = set()
        self._first_step: int | None = None
        self._largest = 0
        hooks.around("training_step", self._training_step)
        hooks.around("compute_loss", self._compute_loss)

    def start(self, trained: Sequence[str]) -> None:
        """`trained` names the parameters that get a gradient."""
        self._is_on = not current_device().is_cpu
        self._trained, self._first_step, self._largest = set(trained), None, 0

    def _training_step(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        if self._is_on and self._first_step is None:
            self._first_step = self._trainer.state.global_step
            self._place_gradients()
        loss = call(*args, **kwargs)
        if self._trainer.state.global_step == self._first_step:
            current_device().empty_cache()  # the optimizer is about to make its state
            self._largest = 0
        return loss

    def _place_gradients(self) -> None:
        """As zeros, which is how every later step finds them."""
        if self._trainer.args.amp_master_grad:  # its hooks insist that a parameter has no gradient of its own
            return
        current_device().empty_cache()
        for parameter in self._trainer.model.parameters():
            if parameter.name in self._trained and parameter.grad is None:
                parameter.grad = paddle.zeros_like(parameter)

    def _compute_loss(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_on and paddle.is_grad_enabled():
            size = count_rows(inputs) * row_width(inputs)
            if size > self._largest:
                self._largest = size
                current_device().empty_cache()
        return call(model, inputs, *args, **kwargs)
