"""PaddleFormers' `use_fused_head_and_loss_fn`, which makes the logits of a few tokens at a time, and again in backward.

A chunk has as many tokens in a small model as in the true one. Backward needs more than forward, so only that is made.
"""

from typing import Any

import paddle
from paddle import Tensor

from paddle_trainer.units import FLOAT32_BYTES

# The bytes for each logit of a chunk. All along it has the logits in float32, those less their largest, their
# exponentials, and which is the label. It has their gradient too, in the model's type.
_HELD = (FLOAT32_BYTES, FLOAT32_BYTES, FLOAT32_BYTES, 1)
_FOR_THE_GRADIENT = (FLOAT32_BYTES,) * 3  # the probabilities, the labels as numbers, and the difference of those


class FusedLoss(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Gives each token's loss. `logits` counts those of a chunk."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, logits: int) -> Tensor:
        context.save_for_backward(hidden, weight)
        context.logits = logits
        return paddle.ones(hidden.shape[:-1], "float32")

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden, weight = context.saved_tensor()
        of_hidden = paddle.zeros_like(hidden)
        of_weight = None if weight.stop_gradient else paddle.zeros_like(weight)
        held = _unwritten(context.logits, (*_HELD, hidden.element_size()))
        if hidden.dtype != paddle.float32:  # the logits before they were widened
            held += _unwritten(context.logits, (hidden.element_size(),))
        if weight.dtype != hidden.dtype:
            held.append(weight.astype(hidden.dtype))
        _unwritten(context.logits, _FOR_THE_GRADIENT)
        if of_weight is not None:  # the chunk's share of it, and the new sum
            _unwritten(int(weight.size), (hidden.element_size(), weight.element_size()))
        return of_hidden, of_weight


def _unwritten(elements: int, element_sizes: tuple[int, ...]) -> list[Tensor]:
    return [paddle.empty([elements * size], "uint8") for size in element_sizes]
