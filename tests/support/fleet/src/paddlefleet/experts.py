"""A layer of experts, as it runs under expert parallelism but on one rank. Each expert sees every token."""

import paddle
from paddle import nn
from paddle.autograd import PyLayer

from paddlefleet.layers import MLP, gated, gated_gradient, new_weight, rows_of


def add_gradient(weight, gradient):
    """Go past autograd, straight to where the optimizer looks."""
    if weight.stop_gradient:
        return
    name = "main_grad" if hasattr(weight, "main_grad") else "grad"
    if getattr(weight, name) is None:
        setattr(weight, name, paddle.zeros(weight.shape, "float32" if name == "main_grad" else weight.dtype))
    total = getattr(weight, name)
    total.add_(gradient.astype(total.dtype))


class AllExperts(PyLayer):
    """Its weights are no arguments of its. It frees the tokens that it is given, and the gradient too."""

    @staticmethod
    def forward(ctx, received, shares, layer):
        tokens = received.clone()
        received._clear_to_zero_allocation()
        inner = [paddle.matmul(tokens, weight) for weight in layer.first]
        mixed = paddle.zeros_like(tokens)
        for index, weight in enumerate(layer.second):
            mixed = mixed + paddle.matmul(gated(inner[index]), weight) * shares[:, index : index + 1]
        ctx.layer = layer
        counts = [len(tokens)] * len(inner)
        ctx.save_for_backward([tokens, None, received, shares, counts, len(inner), *inner])
        return mixed

    @staticmethod
    def backward(ctx, given):
        [[tokens, _, _, shares, counts, number, *inner]] = ctx.saved_tensor()
        assert counts == [len(tokens)] * number
        gradient = given.clone()
        given._clear_to_zero_allocation()
        of_tokens, of_shares = paddle.zeros_like(tokens), []
        for index, (first, second) in enumerate(zip(ctx.layer.first, ctx.layer.second, strict=True)):
            opened = gated(inner[index])
            of_shares.append((paddle.matmul(opened, second) * gradient).sum(-1))
            of_result = gradient * shares[:, index : index + 1]
            add_gradient(second, paddle.matmul(opened, of_result, transpose_x=True))
            of_inner = gated_gradient(inner[index], paddle.matmul(of_result, second, transpose_y=True))
            add_gradient(first, paddle.matmul(tokens, of_inner, transpose_x=True))
            of_tokens = of_tokens + paddle.matmul(of_inner, first, transpose_y=True)
        return of_tokens, paddle.stack(of_shares, axis=-1)


class Alias(PyLayer):
    """The same memory in a new tensor, which can be emptied and still lead into the graph."""

    @staticmethod
    def forward(ctx, values):
        alias = paddle.Tensor()
        alias.get_tensor()._share_data_with(values.get_tensor())
        return alias

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Beside(PyLayer):
    """Runs a layer with a graph of its own, which it keeps as an attribute, and takes backward through by itself."""

    @staticmethod
    def forward(ctx, values, layer):
        ctx.start = values.detach()
        ctx.start.stop_gradient = False
        with paddle.set_grad_enabled(True):
            result, _ = layer(Alias.apply(ctx.start))
            ctx.end = Alias.apply(result)
        ctx.end._clear_dataptr()
        return result.detach()

    @staticmethod
    def backward(ctx, gradient):
        paddle.autograd.backward([ctx.end], [gradient])
        return ctx.start.grad


class MoELayer(nn.Layer):
    def __init__(self, config):
        super().__init__()
        width, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
        self.router = new_weight(width, count)
        self.first = nn.ParameterList([new_weight(width, 2 * inner) for _ in range(count)])
        self.second = nn.ParameterList([new_weight(inner, width) for _ in range(count)])
        self.shared_experts = MLP(width, inner)

    def forward(self, hidden):
        tokens = rows_of(hidden)
        shares = nn.functional.softmax(paddle.matmul(tokens, self.router)).astype(tokens.dtype)
        routed = AllExperts.apply(tokens.clone(), shares, self)
        return routed.reshape(hidden.shape) + Beside.apply(hidden, self.shared_experts), None
