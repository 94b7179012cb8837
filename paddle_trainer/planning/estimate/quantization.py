"""Upstream's ways to quantize the weights that LoRA freezes, and the bytes that each takes. It needs no Paddle."""

from typing import NamedTuple

from paddle_trainer.language import tr
from paddle_trainer.units import FLOAT32_BYTES

INT8, INT4 = "weight_only_int8", "weight_only_int4"
MIXED = "wint4/8"  # 4 bits for routed and shared experts, and 8 for the rest
IN_BLOCKS = ("nf4", "fp4")  # these have a scale for each block of elements, and the others one for each column
OTHER_NAMES = {"wint8": INT8, "wint4": INT4}  # PaddleFormers' `compute_type` has these
QUANTIZATIONS = (*IN_BLOCKS, INT8, INT4, MIXED)

_SCALES_IN_A_BLOCK = 256  # of double quantization


class Quantization(NamedTuple):
    """How one linear layer's weight is stored."""

    algorithm: str  # any of `QUANTIZATIONS` but `MIXED`
    block_size: int
    is_double: bool  # the blocks' scales are quantized too, to a byte each

    def bytes_of(self, inputs: int, outputs: int, scale_bytes: int) -> int:
        """Weigh a weight with its scales. `scale_bytes` is for those of columns, which have the model's type."""
        elements = inputs * outputs
        values = elements if self.algorithm == INT8 else elements // 2
        if self.algorithm not in IN_BLOCKS:
            return values + outputs * scale_bytes
        blocks = elements // self.block_size
        if self.is_double:
            return values + blocks + FLOAT32_BYTES * (blocks // _SCALES_IN_A_BLOCK + 1)  # with one offset for all
        return values + FLOAT32_BYTES * blocks


def quantization_refusal(name: str) -> str | None:
    if name == "llm.int8":
        return tr("Upstream's LoRA does not train on llm.int8. weight_only_int8 takes as much memory.")
    if OTHER_NAMES.get(name, name) not in QUANTIZATIONS:
        return tr(
            "Weights in {name!r:.40} cannot be forecast. These can: {known:names}.", name=name, known=QUANTIZATIONS
        )
    return None
