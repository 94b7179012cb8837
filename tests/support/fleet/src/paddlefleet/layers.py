"""The parts of a dense layer."""

import paddle
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute


def new_weight(*shape):
    return paddle.create_parameter(shape, "float32", default_initializer=nn.initializer.Normal(std=0.1))


def rows_of(values):
    return values.reshape([-1, values.shape[-1]])


class Product(PyLayer):
    """Saves a second handle on its input, so that Python's count of references does not show who else has it."""

    @staticmethod
    def forward(ctx, values, weight):
        ctx.needs = not values.stop_gradient, not weight.stop_gradient
        ctx.dtypes = values.dtype, weight.dtype
        ctx.save_for_backward(None if weight.stop_gradient else values._new_shared_tensor(), weight)
        return paddle.matmul(values, weight)

    @staticmethod
    def backward(ctx, gradient):
        values, weight = ctx.saved_tensor()
        of_values = of_weight = None
        if ctx.needs[0]:
            of_values = paddle.matmul(gradient, weight.astype(gradient.dtype), transpose_y=True).astype(ctx.dtypes[0])
        if ctx.needs[1]:
            values = rows_of(values).astype(gradient.dtype)
            of_weight = paddle.matmul(values, rows_of(gradient), transpose_x=True).astype(ctx.dtypes[1])
        return of_values, of_weight


class Linear(nn.Layer):
    """Returns its bias beside its result, and has none."""

    world_size, skip_bias_add, bias = 1, False, None

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = new_weight(inputs, outputs)

    def forward(self, values):
        return Product.apply(values, self.weight), None


class Norm(nn.Layer):
    def __init__(self, width):
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, values):
        wide = values.astype("float32")
        normed = wide * paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-6)
        return normed.astype(self.weight.dtype) * self.weight


def gated(both):
    gate, up = paddle.chunk(both, 2, axis=-1)
    return paddle.tanh(gate) * up


def gated_gradient(both, gradient):
    gate, up = paddle.chunk(both, 2, axis=-1)
    opened = paddle.tanh(gate)
    return paddle.concat([gradient * up * (1 - opened * opened), gradient * opened], axis=-1)


class Gate(PyLayer):
    @staticmethod
    def forward(ctx, both):
        ctx.save_for_backward(both)
        return gated(both)

    @staticmethod
    def backward(ctx, gradient):
        return gated_gradient(ctx.saved_tensor()[0], gradient)


class MLP(nn.Layer):
    def __init__(self, width, inner):
        super().__init__()
        self.up_gate_proj = Linear(width, 2 * inner)
        self.down_proj = Linear(inner, width)

    def forward(self, hidden):
        both, _ = self.up_gate_proj(hidden)
        return self.down_proj(Gate.apply(both))


class Refilled:
    """The result of `function`, whose memory is taken away after its use, from under whoever has saved it.

    A hook in backward computes it again, and puts the new memory under the old tensor.
    """

    class _Step(PyLayer):
        @staticmethod
        def forward(ctx, owner, values):
            ctx.save_for_backward(values.detach())
            owner.ctx = ctx
            return owner.function(values)

        @staticmethod
        def backward(ctx, gradient):
            values, result = ctx.second_run
            del ctx.second_run
            paddle.autograd.backward([result], [gradient])
            return values.grad

    def __init__(self, function, values):
        self.function = function
        self.result = self._Step.apply(self, values)

    def discard_until_backward_reaches(self, later):
        if not later.stop_gradient:
            self.result._clear_data()
            later.register_hook(self._refill)

    def _refill(self, _):
        values = self.ctx.saved_tensor()[0].detach()
        values.stop_gradient = False
        with paddle.set_grad_enabled(True):
            result = self.function(values)
        result._share_buffer_to(self.result)
        self.ctx.second_run = values, result
        self.ctx = self.result = None


class SelfAttention(nn.Layer):
    def __init__(self, config):
        super().__init__()
        self.heads, width = config.num_attention_heads, config.hidden_size
        self.discards = config.recompute_granularity == "selective"
        self.qkv_proj = Linear(width, 3 * width)
        self.o_proj = Linear(width, width)

    def forward(self, hidden, mask):
        fused, _ = self.qkv_proj(hidden)
        by_head = fused.reshape([*hidden.shape[:2], self.heads, -1]).transpose([0, 2, 1, 3])
        query, key, value = paddle.split(by_head, 3, axis=-1)
        scores = paddle.matmul(query, key, transpose_y=True)
        weights = nn.functional.softmax(scores + mask.astype(scores.dtype))
        mixed = paddle.matmul(weights.astype(value.dtype), value).transpose([0, 2, 1, 3]).reshape(hidden.shape)
        if not self.discards:
            return self.o_proj(paddle.tanh(mixed))
        squashed = Refilled(paddle.tanh, mixed)
        output, _ = self.o_proj(squashed.result)
        squashed.discard_until_backward_reaches(output)
        return output, None


class TransformerLayer(nn.Layer):
    """It takes a dict, changes that, and returns another."""

    def __init__(self, config, mlp):
        super().__init__()
        self.config = config
        self.input_layernorm = Norm(config.hidden_size)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = Norm(config.hidden_size)
        self.mlp = mlp

    def forward(self, fields):
        hidden = fields.pop("hidden_states")
        if self.config.recompute_granularity == "full" and self.training:
            hidden = recompute(self._run, hidden=hidden, mask=fields["mask"].clone())
        else:
            hidden = self._run(hidden, fields["mask"])
        return {**fields, "hidden_states": hidden}

    def _run(self, hidden, mask):
        attended, _ = self.self_attn(self.input_layernorm(hidden), mask)
        hidden = attended + hidden.astype(attended.dtype)
        changed, _ = self.mlp(self.post_attention_layernorm(hidden))
        return changed + hidden.astype(changed.dtype)
