"""The decoder's RMS norm: one kernel, or one of the ways in which families spell it out."""

import paddle
from paddle import Tensor

from paddle_trainer.compat.simulated_gpu import rms_norm
from paddle_trainer.planning.estimate.parts.description import DecoderParts
from paddle_trainer.planning.estimate.parts.families import NormCode

_EPSILON = 1e-6


class RmsNorm(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, parts: DecoderParts, width: int) -> None:
        super().__init__()
        self._is_fused = parts.fuses_norms
        self._code = parts.code.norm
        self.weight = self.create_parameter([width], dtype=paddle.get_default_dtype())

    def forward(self, hidden: Tensor) -> Tensor:
        if self._is_fused:
            return rms_norm(hidden, self.weight)
        with paddle.amp.auto_cast(False):
            wide = hidden.astype("float32")
            factor = paddle.rsqrt(paddle.mean(paddle.pow(wide, 2), axis=-1, keepdim=True) + _EPSILON)
            if self._code is NormCode.WIDENS_TWICE:
                wide = hidden.astype("float32")
            normalised = wide * factor
        if self._code is NormCode.STAYS_WIDE:
            return (normalised * self.weight.astype("float32")).astype(hidden.dtype)
        normalised = normalised.astype(self.weight.dtype)
        return normalised * self.weight
