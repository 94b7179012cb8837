"""The decoder's linear layers: whole or split among GPUs, and with LoRA's adapters where the job has them."""

import enum

import paddle
from paddle import Tensor
from paddle.distributed.fleet import meta_parallel

from paddle_trainer.planning.estimate.job import Job


class Split(enum.Enum):
    """What each GPU has a part of under tensor parallel."""

    NOTHING = enum.auto()
    OUTPUTS = enum.auto()
    INPUTS = enum.auto()


class Projection(paddle.nn.Layer):  # type: ignore[misc]
    """A linear layer of a block. `names` are what models call it, and LoRA's targets are sought in them."""

    def __init__(self, job: Job, names: str, inputs: int, outputs: int, *, has_bias: bool, split: Split) -> None:
        super().__init__()
        self.names = names.split()
        self.linear = _linear(inputs, outputs, has_bias, split if job.tensor_parallel > 1 else Split.NOTHING)
        is_target = not job.lora_targets or any(target in name for target in job.lora_targets for name in self.names)
        self.is_adapted = bool(job.lora) and is_target
        if self.is_adapted:
            own_inputs, own_outputs = self.linear.weight.shape
            self.lora_A = self.create_parameter([own_inputs, job.lora], dtype=job.dtype)
            self.lora_B = self.create_parameter([job.lora, own_outputs], dtype=job.dtype)

    def forward(self, hidden: Tensor) -> Tensor:
        result = self.linear(hidden)
        if self.is_adapted:
            return result + paddle.scale(paddle.matmul(paddle.matmul(hidden, self.lora_A), self.lora_B), 0.5)
        return result


def _linear(inputs: int, outputs: int, has_bias: bool, split: Split) -> paddle.nn.Layer:
    if split is Split.OUTPUTS:
        return meta_parallel.ColumnParallelLinear(inputs, outputs, has_bias=has_bias, gather_output=False)
    if split is Split.INPUTS:
        return meta_parallel.RowParallelLinear(inputs, outputs, has_bias=has_bias, input_is_parallel=True)
    return paddle.nn.Linear(inputs, outputs, bias_attr=None if has_bias else False)
