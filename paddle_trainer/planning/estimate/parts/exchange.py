"""Expert parallel: a GPU sends each token to the GPUs that have its experts, and gets the results back.

It makes the tensors that PaddleFormers' all-to-all does. Tokens are routed evenly, so as many arrive as leave.
"""

from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_trainer.compat.simulated_gpu import all_to_all


class AllToAll(paddle.nn.Layer):  # type: ignore[misc]
    """It is a layer so that a recording can mark it."""

    def forward(self, tokens: Tensor) -> Tensor:
        return all_to_all(tokens)


class Exchange(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.send = AllToAll()
        self.send_back = AllToAll()

    def forward(self, tokens: Tensor, weights: Tensor, experts: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        """`weights` has a row for each choice of an expert by a token. `experts` are those of this GPU."""
        choices = np.arange(weights.shape[0])
        rows, order = paddle.to_tensor(choices % tokens.shape[0]), paddle.to_tensor(choices)
        by_expert = paddle.gather(self.send(paddle.gather(tokens, rows)), order)
        outputs = [expert(share) for expert, share in zip(experts, by_expert.split(len(experts)), strict=True)]
        joined = paddle.concat(outputs)
        by_sender = paddle.gather(joined, order)
        weighted = self.send_back(by_sender) * weights
        wide_rows = rows.unsqueeze(-1).expand([-1, tokens.shape[-1]])  # upstream makes it, to take one column
        result = paddle.zeros_like(tokens)
        result.stop_gradient = False  # or Paddle 2 fails in the backward of `index_add`
        return paddle.index_add(result, wide_rows[:, 0], 0, weighted.astype(tokens.dtype))
