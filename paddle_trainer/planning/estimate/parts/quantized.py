"""A linear layer whose weight is quantized, with the tensors that upstream's make and keep.

| Library | nf4 and fp4 | weight_only_int8 and weight_only_int4 |
|---|---|---|
| PaddleFormers | Dequantizes in forward, and again in backward | Dequantizes only in backward |
| PaddleNLP | Dequantizes in forward, and keeps that for backward | The same, but it does not keep its input |
"""

from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet import meta_parallel

from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.quantization import IN_BLOCKS, Quantization

_FILL = 0.01


class QuantizedLinear(paddle.nn.Layer):  # type: ignore[misc]
    """Takes the place of `linear`. Its weight keeps that one's shape, and `stored_bytes` is what it really takes."""

    def __init__(self, job: Job, quantization: Quantization, linear: paddle.nn.Layer) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        inputs, outputs = self.weight.shape
        self.stored_bytes = quantization.bytes_of(inputs, outputs, scale_bytes=self.weight.element_size())
        self.is_in_blocks = quantization.algorithm in IN_BLOCKS
        self.is_paddlenlps = job.library == "paddlenlp"
        self._copies_input = isinstance(linear, meta_parallel.ColumnParallelLinear)

    def forward(self, hidden: Tensor) -> Tensor:
        if self._copies_input:
            hidden = hidden.clone()
        if self.is_paddlenlps and self.is_in_blocks:
            with paddle.amp.auto_cast(False):
                result = paddle.matmul(hidden.astype(self.weight.dtype), self.dequantized())
        else:
            result = _QuantizedProduct.apply(hidden, layer=self)
        if self.bias is None:
            return result
        return result + self.bias

    def dequantized(self) -> Tensor:
        """The kernel for blocks gives float32, whatever the model's type."""
        dtype = paddle.float32 if self.is_in_blocks else self.weight.dtype
        return paddle.full(self.weight.shape, _FILL, dtype).astype(self.weight.dtype)


class _QuantizedProduct(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, hidden: Tensor, layer: QuantizedLinear) -> Tensor:
        context.layer, context.dtype = layer, hidden.dtype
        if not layer.is_paddlenlps:
            context.save_for_backward(hidden)
        if layer.is_in_blocks:
            return paddle.matmul(hidden, layer.dequantized())
        return paddle.full([*hidden.shape[:-1], layer.weight.shape[-1]], _FILL, hidden.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        weight = context.layer.dequantized()
        if context.layer.is_paddlenlps:
            return paddle.matmul(gradient, weight, transpose_y=True).astype(context.dtype)
        return paddle.matmul(gradient, weight.transpose([1, 0])).astype(context.dtype)
