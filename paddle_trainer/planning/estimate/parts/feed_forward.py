"""The decoder's MLPs: dense, or routed and shared experts."""

import math
from functools import partial

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_trainer.compat.simulated_gpu import keeping, needing, swiglu
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.description import DecoderParts, ExpertParts, MlpParts
from paddle_trainer.planning.estimate.parts.exchange import Exchange
from paddle_trainer.planning.estimate.parts.linear import Projection, Split

_MOST_EXPERTS_BUILT = 8
_LIMIT = 7.0


def experts_built(count: int, for_a_token: int) -> int:
    """Return how many experts a layer is built with. Each stands for a share of all, and takes their tokens.

    They keep as much as all would. Only what an expert holds for a moment is larger. With a multiple of a token's
    experts, few tokens are needed to give each the same number.
    """
    return min(count, for_a_token * max(_MOST_EXPERTS_BUILT // for_a_token, 1))


class Mlp(paddle.nn.Layer):  # type: ignore[misc]
    """A gated MLP."""

    def __init__(
        self, job: Job, parts: DecoderParts, mlp: MlpParts, *, is_split: bool = True, is_expert: bool = False
    ) -> None:
        super().__init__()
        self._mlp = mlp
        self._fuses_swiglu = parts.code.fuses_swiglu and mlp.activation == "silu"
        up, down = Split.NOTHING, Split.NOTHING
        if is_split:
            up, down = Split.OUTPUTS, Split.INPUTS
        widths = {"gate_proj w1": mlp.inner_width, "up_proj w3": mlp.inner_width}
        if parts.code.fuses_gate_and_up:
            widths = {"up_gate_proj gate_up_proj": 2 * mlp.inner_width}
        project = partial(Projection, job, has_bias=mlp.has_bias, is_expert=is_expert)
        self.projections = paddle.nn.LayerDict()
        for names, width in widths.items():
            projection = project(names, parts.width, width, split=up)
            self.projections[projection.names[0]] = projection
        self.down = project("down_proj w2", mlp.inner_width, parts.width, split=down)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(self._gated([projection(hidden) for projection in self.projections.values()]))

    def _gated(self, projected: list[Tensor]) -> Tensor:
        if self._fuses_swiglu:
            return swiglu(*projected)
        if len(projected) == 1:
            projected = paddle.chunk(projected[0], 2, axis=-1)
        gate, up = projected
        if self._mlp.is_clamped:
            gate, up = paddle.clip(gate, max=_LIMIT), paddle.clip(up, -_LIMIT, _LIMIT)
            return (gate * functional.sigmoid(paddle.scale(gate, 2.0))) * (up + 1)
        return getattr(functional, self._mlp.activation)(gate) * up


class Experts(paddle.nn.Layer):  # type: ignore[misc]
    """A router, the experts that it sends each token to, and those that every token passes."""

    def __init__(self, job: Job, parts: DecoderParts, experts: ExpertParts) -> None:
        super().__init__()
        self._parts = experts
        self._job = job
        self._is_stacked = parts.code.stacks_experts
        self.router = paddle.nn.Linear(parts.width, experts.count, bias_attr=None if experts.has_router_bias else False)
        if experts.has_routing_bias:
            self.routing_bias = self.create_parameter([experts.count], dtype="float32")
            self.routing_bias.stop_gradient = True
        own = experts.count // job.expert_ranks
        built = experts_built(experts.count, experts.for_a_token)
        self.exchange = None
        if job.expert_ranks > 1:
            self.exchange = Exchange()
            built = math.gcd(own, built)
        is_split = parts.code.splits_experts and not self.exchange
        self.copies: dict[Mlp, int] = {}  # how many experts each one stands for
        self.experts = paddle.nn.LayerDict()
        for number in range(built):
            expert = Mlp(job, parts, experts.routed, is_split=is_split, is_expert=True)
            self.experts[f"expert_{number}"] = expert
            self.copies[expert] = len(range(number, own, built))
        if experts.shared:
            self.shared = Mlp(job, parts, experts.shared, is_expert=True)
        if experts.has_shared_gate:
            self.shared_gate = paddle.nn.Linear(parts.width, 1, bias_attr=False)

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.reshape([-1, hidden.shape[-1]])
        result = self._routed(tokens)
        if self._parts.shared:
            shared = self.shared(tokens)
            if self._parts.has_shared_gate:
                shared = shared * functional.sigmoid(self.shared_gate(tokens))
            result = result + shared
        return result.reshape(hidden.shape)

    def _routed(self, tokens: Tensor) -> Tensor:
        shares = functional.softmax(self.router(tokens).astype("float32"))
        weights, chosen = paddle.topk(shares, self._parts.for_a_token)
        weights = weights.astype(tokens.dtype).reshape([-1, 1])
        if self.exchange:
            return self.exchange(tokens, weights, [partial(self._run, expert) for expert in self.experts.values()])
        if self._is_stacked and not self._job.lora:
            return self._with_gradients_of_stacks(tokens, weights, chosen)
        return self._one_expert_at_a_time(tokens, weights, chosen)

    def _with_gradients_of_stacks(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Each expert makes a gradient as large as its whole stack, beside the sum of those.

        Backward first takes every expert's down projection, whose stack is a third of the weights. When it takes the
        other stack, the first one's sum is still there, and so are the copies of these weights.
        """
        elements = sum(_elements(expert) * copies for expert, copies in self.copies.items())
        down = elements * tokens.element_size() // 3
        gate_and_up = 2 * down
        result = self._one_expert_at_a_time(needing(tokens, down + 3 * gate_and_up), weights, chosen)
        return needing(result, 2 * down)

    def _one_expert_at_a_time(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        busy = min(len(np.unique(chosen.numpy())), len(self.experts))
        takers = np.arange(chosen.size) % busy
        result = paddle.zeros_like(tokens)
        result.stop_gradient = False  # or Paddle 2 fails in the backward of `index_add`
        for number, expert in enumerate(self.experts.values()):
            (choices,) = (takers == number).nonzero()
            if len(choices):
                rows = paddle.to_tensor(choices // self._parts.for_a_token)
                output = self._run(expert, paddle.gather(tokens, rows))
                weighted = output * paddle.gather(weights, paddle.to_tensor(choices))
                result = paddle.index_add(result, rows, 0, weighted.astype(result.dtype))
        return result

    def _run(self, expert: Mlp, tokens: Tensor) -> Tensor:
        return expert(self._keeping_weights(expert, tokens))

    def _keeping_weights(self, expert: Mlp, tokens: Tensor) -> Tensor:
        """Keep the copies that a pass makes of the weights of all the experts that this one stands for."""
        elements = _elements(expert)
        if self._job.is_half and not self._job.layout.casts_parameters:  # autocast has made this expert's own
            return keeping(tokens, 2 * elements * (self.copies[expert] - 1))
        if self._is_stacked:
            return keeping(tokens, tokens.element_size() * elements * self.copies[expert])
        return tokens


def _elements(layer: paddle.nn.Layer) -> int:
    """Count those of its matrices, without adapters."""
    matrices = (weight for name, weight in layer.named_parameters() if weight.ndim == 2 and "lora_" not in name)
    return sum(math.prod(weight.shape) for weight in matrices)
