"""The decoder's linear layers: whole or split among GPUs, quantized or not, and with LoRA's adapters if any."""

import enum

import paddle
from paddle import Tensor
from paddle.distributed.fleet import meta_parallel

from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.quantized import QuantizedLinear
from paddle_trainer.planning.estimate.quantization import Quantization


class Split(enum.Enum):
    """What each GPU has a part of under tensor parallel."""

    NOTHING = enum.auto()
    OUTPUTS = enum.auto()
    INPUTS = enum.auto()


class Projection(paddle.nn.Layer):  # type: ignore[misc]
    """A linear layer of a block. `names` are what models call it, and LoRA's targets are sought in them."""

    def __init__(
        self, job: Job, names: str, inputs: int, outputs: int, *, has_bias: bool, split: Split, is_expert: bool = False
    ) -> None:
        super().__init__()
        self.names = names.split()
        self.linear = _linear(inputs, outputs, has_bias, split if job.tensor_parallel > 1 else Split.NOTHING)
        quantization = _quantization(job, is_expert=is_expert)
        if quantization:
            self.linear = QuantizedLinear(job, quantization, self.linear)
        self.is_adapted = _is_adapted(job, self.names, is_expert=is_expert)
        if self.is_adapted:
            own_inputs, own_outputs = self.linear.weight.shape
            self.lora_A = self.create_parameter([own_inputs, job.lora], dtype=job.dtype)
            self.lora_B = self.create_parameter([job.lora, own_outputs], dtype=job.dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        result = self.linear(hidden)
        if self.is_adapted:
            return result + paddle.scale(paddle.matmul(paddle.matmul(hidden, self.lora_A), self.lora_B), 0.5)
        return result


def stacks_experts(job: Job) -> bool:
    """Tell whether a layer's routed experts are one weight, and so no linear layers that upstream would quantize."""
    code = job.code
    return code.stacks_experts or (code.library == "paddlefleet" and bool(job.config.values.get("moe_expert_fusion")))


def _quantization(job: Job, *, is_expert: bool) -> Quantization | None:
    if is_expert and stacks_experts(job):
        return None
    return job.quantization_of(is_expert=is_expert)


def _is_adapted(job: Job, names: list[str], *, is_expert: bool) -> bool:
    if not job.lora:
        return False
    if job.lora_targets:
        return any(target in name for target in job.lora_targets for name in names)
    return not is_expert or job.code.adapts_experts


def _linear(inputs: int, outputs: int, has_bias: bool, split: Split) -> paddle.nn.Layer:
    if split is Split.OUTPUTS:
        return meta_parallel.ColumnParallelLinear(inputs, outputs, has_bias=has_bias, gather_output=False)
    if split is Split.INPUTS:
        return meta_parallel.RowParallelLinear(inputs, outputs, has_bias=has_bias, input_is_parallel=True)
    return paddle.nn.Linear(inputs, outputs, bias_attr=None if has_bias else False)
