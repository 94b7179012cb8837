"""`Job`: the training that is asked about. It needs no Paddle."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever
from paddle_trainer.levers.choice import MOVING, OFFLOAD_STATE, Choice
from paddle_trainer.planning import unsupported_mode
from paddle_trainer.planning.estimate.config import ModelConfig

STAGES = ("stage1", "stage2", "stage3")
_GPUS_IN_A_MACHINE = 8  # tensor parallel is too slow between machines
SWITCHES = {"recompute": "recompute", "use_flash_attention": "flash_attention", "amp_master_grad": "master_grad"}
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}


def forecast_levers() -> list[Lever]:
    """List the levers that a job may give a number. It may also switch on those that are `MOVING`."""
    return [lever for lever in LEVERS if lever.is_forecast and lever.setting not in MOVING]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, and how it is to be trained. Most fields are named after the command's flags."""

    config: ModelConfig
    batch_size: int
    seq_len: int
    device: str = "gpu"
    precision: str = "float32"
    amp_level: str = "O2"
    master_grad: bool = False
    flash_attention: bool = False
    optimizer: str = "adamw"
    lora: int | None = None  # the rank
    lora_targets: tuple[str, ...] = ()
    quantization: str | None = None  # of the frozen weights, by upstream's name for it, such as "nf4"
    dpo: bool = False
    recompute: bool = False  # upstream's own gradient checkpointing
    choice: Choice = field(default_factory=Choice)
    forbidden: tuple[str, ...] = ()  # the levers that a file of arguments sets to 0 or false
    upstream_offload: str | None = None  # upstream's own switch for the optimizer's state
    cards: int = 1
    sharding: str | None = None
    shards: int | None = None  # None for all the copies of the model
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1
    accumulation: int = 1
    by_parts: bool = False  # measure a decoder that is put together from its parts, and not the model's class

    @property
    def is_half(self) -> bool:
        return self.precision != "float32"

    @property
    def dtype(self) -> str:
        """That of the weights."""
        if self.layout.casts_parameters:
            return self.precision
        return "float32"

    @property
    def sharding_degree(self) -> int:
        return self.shards or self.cards // (self.tensor_parallel * self.pipeline_parallel)

    @property
    def accumulates(self) -> bool:
        """Whether several passes add up their gradients."""
        return self.accumulation > 1 or (self.choice.micro_batch_size or self.batch_size) < self.batch_size

    @property
    def state_switch(self) -> str | None:
        """The argument that takes the optimizer's state off the device, if one does."""
        if self.device == "cpu":
            return None
        if self.choice.offload_optimizer_state and not self.upstream_offload:
            return OFFLOAD_STATE
        return self.upstream_offload

    @property
    def chunks_mlps(self) -> bool:
        """Sharding stage 3 hooks every layer, and an MLP with hooks runs whole."""
        return bool(self.choice.block_chunk_size) and self.sharding != "stage3"

    def with_state_offloaded(self) -> "Job":
        return replace(self, choice=self.choice.with_values(offload_optimizer_state=True))

    @cached_property
    def layout(self) -> Layout:
        return Layout.read(self.arguments, self.cards)

    @property
    def arguments(self) -> dict[str, object]:
        """The job as PaddleNLP's JSON has it, without what is at its default."""
        arguments: dict[str, object] = {"per_device_train_batch_size": self.batch_size}
        if self.accumulation > 1:
            arguments["gradient_accumulation_steps"] = self.accumulation
        if self.is_half:
            arguments[PRECISIONS[self.precision]] = True
            arguments["fp16_opt_level"] = self.amp_level
        if self.sharding:
            arguments["sharding"] = self.sharding
            arguments["sharding_parallel_degree"] = self.sharding_degree
        if self.tensor_parallel > 1:
            arguments["tensor_parallel_degree"] = self.tensor_parallel
        if self.pipeline_parallel > 1:
            arguments["pipeline_parallel_degree"] = self.pipeline_parallel
        arguments |= {name: True for name, switch in SWITCHES.items() if getattr(self, switch)}
        if self.upstream_offload:
            arguments[self.upstream_offload] = True
        return arguments | dict(self.choice)

    def refusal(self) -> str | None:
        """Say why upstream would not run it, or why it cannot be forecast."""
        return next(itertools.chain(self._against_layout(), self._against_settings()), None)

    def layouts(self) -> Iterator["Job"]:
        """Yield the ways to lay it out on its GPUs, simplest first."""
        degrees = [degree for degree in range(1, self.cards + 1) if self.cards % degree == 0]
        splits = []
        for pipeline, tensor in itertools.product(degrees, degrees):
            if tensor <= _GPUS_IN_A_MACHINE:
                accumulation = max(self.accumulation, pipeline)
                splits.append(
                    replace(self, tensor_parallel=tensor, pipeline_parallel=pipeline, accumulation=accumulation)
                )
        for split in sorted(splits, key=_complexity):
            stages = STAGES[:1] if split.layout.split_model_modes else STAGES
            for stage in (None, *stages):
                job = replace(split, sharding=stage)
                if not job.refusal():
                    yield job

    def _against_layout(self) -> Iterator[str]:
        group = self.tensor_parallel * self.pipeline_parallel * (self.shards or 1)
        if self.cards % group:
            yield f"The layout takes {group} GPUs at a time, and there are {self.cards}."
        if self.sharding and self.sharding_degree < 2:
            yield "Sharding needs two copies of the model or more. Give more --cards."
        if self.sharding in STAGES[1:] and self.pipeline_parallel > 1:
            yield "A pipeline works only with sharding stage1."
        if self.sharding == "stage3" and self.tensor_parallel > 1:
            yield "Tensor parallel works only with sharding stage1 or stage2."

    def _against_settings(self) -> Iterator[str]:
        if self.sharding == "stage3" and self.lora:
            yield "LoRA under sharding stage3 cannot be forecast: it gathers frozen weights and may keep them."
        if self.master_grad and not self.layout.casts_parameters:
            yield "amp_master_grad needs half precision at level O2."
        if self.flash_attention and (self.device == "cpu" or not self.is_half):
            yield "Flash attention needs a GPU and half precision."
        if self.device == "cpu" and self.layout.communicates_in_passes:
            yield "On CPUs there are only data parallel and sharding stage1."
        if self.choice.micro_batch_size and self.layout.micro_batch_refusal:
            yield f"micro_batch_size does not work with {self.layout.micro_batch_refusal}."
        in_passes = self.choice.with_values(offload_optimizer_state=None)
        if in_passes and self.pipeline_parallel > 1:
            yield f"{' and '.join(in_passes)} cannot be forecast in a pipeline."
        mode = unsupported_mode(self.layout)
        if mode:
            yield f"Memory cannot be forecast with {mode}."
        if self.upstream_offload and self.optimizer != "adamw":
            yield f"{self.upstream_offload} is forecast for adamw only."


def _complexity(job: Job) -> tuple[bool, bool, int]:
    """Rank tensor parallel before a pipeline, and that before both together."""
    has_pipeline = job.pipeline_parallel > 1
    has_both = has_pipeline and job.tensor_parallel > 1
    return has_both, has_pipeline, job.tensor_parallel * job.pipeline_parallel
