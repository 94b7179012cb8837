"""`Job`: the training that is asked about. It needs no Paddle."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from paddle_trainer.installation import installed_trainers
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever
from paddle_trainer.levers.choice import MOVING, OFFLOAD_STATE, Choice
from paddle_trainer.planning import unsupported_mode
from paddle_trainer.planning.estimate.config import ModelConfig, size_of
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.parts.families import FAMILIES, Code
from paddle_trainer.planning.estimate.quantization import (
    INT4,
    INT8,
    MIXED,
    OTHER_NAMES,
    Quantization,
    quantization_refusal,
)

STAGES = ("stage1", "stage2", "stage3")
_GPUS_IN_A_MACHINE = 8  # tensor parallel is too slow between machines
SWITCHES = {"recompute": "recompute", "use_flash_attention": "flash_attention", "amp_master_grad": "master_grad"}
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}


def forecast_levers() -> list[Lever]:
    """List the levers that a job may give a number. It may also switch on those that are `MOVING`."""
    return [lever for lever in LEVERS if lever.is_forecast and lever.setting not in MOVING]


def _installed_library() -> str:
    return next(iter(installed_trainers()), "paddleformers")


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, and how it is to be trained. Most fields are named after the command's flags."""

    config: ModelConfig
    batch_size: int
    seq_len: int
    library: str = field(default_factory=_installed_library)  # that trains it: "paddlenlp" or "paddleformers"
    device: str = "gpu"
    precision: str = "float32"
    amp_level: str = "O2"
    master_grad: bool = False
    flash_attention: bool = False
    has_dense_mask: bool = False  # a sample brings a float32 for each pair of its tokens
    optimizer: str = "adamw"
    lora: int | None = None  # the rank
    lora_targets: tuple[str, ...] = ()
    quantization: str | None = None  # of the frozen weights, by upstream's name for it, such as "nf4"
    quantization_block: int = 64  # elements that share a scale, in nf4 and fp4
    double_quantization: bool = False
    trains_vision: bool = False  # a vision tower has gradients and state too
    dpo: bool = False  # a prompt and both its answers share one row of `seq_len`
    reference_free: bool = False  # DPO with no reference to compare with
    fused_loss: int | None = None  # the tokens that use_fused_head_and_loss_fn takes at a time, if fewer than a row's
    recompute: bool = False  # upstream's own gradient checkpointing
    choice: Choice = field(default_factory=Choice)
    forbidden: tuple[str, ...] = ()  # the levers, or "recompute", that are never offered
    upstream_offload: str | None = None  # upstream's own switch for the optimizer's state
    cards: int = 1
    sharding: str | None = None
    shards: int | None = None  # None for all the copies of the model
    split_param: bool | None = None  # stage 1 cuts weights, to shard evenly. None for the library's default.
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    pipeline_parallel: int = 1
    expert_parallel: int = 1  # it takes no more cards: the experts are shared out among those of a pipeline's stage
    accumulation: int = 1
    is_laid_out: bool = False  # a file gives the layout, even plain data parallel, so none is searched for
    left_out: tuple[str, ...] = ()  # settings that lower the peak and are not modelled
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
    def code(self) -> Code:
        """How its model is written, if its family is known."""
        if self.config.family is None:
            raise ConfigError(tr("the parts of {architecture} are not known", architecture=self.config.architecture))
        return FAMILIES[self.config.family].code_in(self.library)

    @property
    def experts(self) -> int:
        return size_of(self.config.values, "experts")

    @property
    def expert_ranks(self) -> int:
        """Among how many GPUs a layer's experts are shared out. Upstream ignores the setting for a dense model."""
        return self.expert_parallel if self.experts else 1

    @property
    def expert_copies(self) -> int:
        """Under expert parallel, how many GPUs have the same experts. They shard those experts' state."""
        return self.cards // (self.pipeline_parallel * self.expert_parallel)

    @property
    def shards_evenly(self) -> bool:
        """Whether sharding stage 1 gives each rank a slice of every weight's state, and not whole weights'."""
        if self.sharding != "stage1":
            return False
        if self.split_param is None:
            return self.library == "paddleformers" or self.expert_ranks > 1
        return self.split_param

    @property
    def has_reference(self) -> bool:
        return self.dpo and not self.reference_free

    @property
    def has_reference_model(self) -> bool:
        """With LoRA, DPO's reference is the model itself, without its adapters."""
        return self.has_reference and not self.lora

    @property
    def is_upper_bound(self) -> bool:
        return bool(self.left_out) or self.layout.sequence_parallel

    @property
    def ruled_out(self) -> tuple[str, ...]:
        """The levers that are never offered for it."""
        levers = list(self.forbidden)
        if self.dpo or self.layout.micro_batch_refusal:
            levers.append("micro_batch_size")
        if self.fused_loss or self.expert_ranks > 1:
            levers.append("loss_chunk_size")
        return tuple(levers)

    def quantization_of(self, *, is_expert: bool) -> Quantization | None:
        """Tell how a linear layer of a block is stored. A shared expert is an expert too."""
        if self.quantization is None:
            return None
        algorithm = OTHER_NAMES.get(self.quantization, self.quantization)
        if algorithm == MIXED:
            algorithm = INT4 if is_expert else INT8
        return Quantization(algorithm, self.quantization_block, self.double_quantization)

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
        if self.shards_evenly and self.library == "paddlenlp":
            arguments["sharding_parallel_config"] = "split_param"
        arguments |= self._arguments_that_split_it()
        arguments |= {name: True for name, switch in SWITCHES.items() if getattr(self, switch)}
        if self.upstream_offload:
            arguments[self.upstream_offload] = True
        return arguments | dict(self.choice)

    def refusal(self) -> str | None:
        """Say why upstream would not run it, or why it cannot be forecast."""
        reasons = (self._against_layout, self._against_expert_parallel, self._against_settings, self._against_training)
        return next(itertools.chain(*(against() for against in reasons)), None)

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
            jobs = [replace(split, sharding=stage) for stage in (None, *stages)]
            jobs[2:2] = split._with_expert_parallel()  # which communicates less than the higher stages
            yield from (job for job in jobs if not job.refusal())

    def _with_expert_parallel(self) -> list["Job"]:
        """List it with the experts shared out as widely as can be, if it has any.

        With tensor parallel too, upstream would need sequence parallel, for which there is only an upper bound.
        """
        widest = math.gcd(self.experts, self.cards // self.pipeline_parallel)
        if not self.experts or widest == 1 or self.tensor_parallel > 1:
            return []
        return [replace(self, expert_parallel=widest, sharding="stage1", master_grad=self.layout.casts_parameters)]

    def _arguments_that_split_it(self) -> dict[str, object]:
        arguments: dict[str, object] = {}
        if self.tensor_parallel > 1:
            arguments["tensor_parallel_degree"] = self.tensor_parallel
        if self.tensor_parallel > 1 and self.sequence_parallel:
            arguments["sequence_parallel"] = True
        if self.pipeline_parallel > 1:
            arguments["pipeline_parallel_degree"] = self.pipeline_parallel
        if self.expert_ranks > 1:
            arguments |= {"use_expert_parallel": True, "expert_parallel_degree": self.expert_parallel}
        return arguments

    def _against_layout(self) -> Iterator[str]:
        group = self.tensor_parallel * self.pipeline_parallel * (self.shards or 1)
        if self.cards % group:
            yield tr("The layout takes {group} GPUs at a time, and there are {cards}.", group=group, cards=self.cards)
        if self.sharding and self.sharding_degree < 2:
            yield tr("Sharding needs two copies of the model or more. Give more --cards.")
        if self.sharding in STAGES[1:] and self.pipeline_parallel > 1:
            yield tr("A pipeline works only with sharding stage1.")
        if self.sharding == "stage3" and self.tensor_parallel > 1:
            yield tr("Tensor parallel works only with sharding stage1 or stage2.")

    def _against_expert_parallel(self) -> Iterator[str]:
        ranks, in_a_stage = self.expert_ranks, self.cards // self.pipeline_parallel
        if ranks == 1:
            return
        if self.experts % ranks:
            yield tr("Its {experts} experts do not split among {ranks} GPUs.", experts=self.experts, ranks=ranks)
        if in_a_stage % ranks:
            yield tr(
                "Expert parallel takes {group} GPUs at a time, and there are {cards}.",
                group=ranks * self.pipeline_parallel,
                cards=self.cards,
            )
        if self.layout.data_degree > 1 or self.sharding in STAGES[1:]:
            yield tr("Expert parallel needs sharding stage1, over all the copies of the model.")
        if self.sharding and not self.shards_evenly:
            yield tr("Expert parallel needs split_param.")
        if self.sharding_degree % self.expert_copies:
            yield tr(
                "Expert parallel ({ranks}) must be a multiple of tensor parallel ({tensor_parallel}).",
                ranks=ranks,
                tensor_parallel=self.tensor_parallel,
            )
        if self.choice.loss_chunk_size:
            yield tr("loss_chunk_size does not work with expert parallelism.")

    def _against_training(self) -> Iterator[str]:
        if self.dpo and self.choice.micro_batch_size:
            yield tr("micro_batch_size cannot be forecast for DPO, whose loss sees the whole batch.")
        if self.fused_loss and self.choice.loss_chunk_size:
            yield tr("use_fused_head_and_loss_fn already does what loss_chunk_size would.")
        if self.quantization is None:
            return
        yield from filter(None, [quantization_refusal(self.quantization)])
        if not self.lora:
            yield tr("Quantized weights are frozen, so they need LoRA.")
        if self.device == "cpu":
            yield tr("Quantized weights need a GPU.")

    def _against_settings(self) -> Iterator[str]:
        if self.sharding == "stage3" and self.quantization:
            yield tr("Quantized weights cannot be forecast under sharding stage3, which cuts all weights as floats.")
        if self.master_grad and not self.layout.casts_parameters:
            yield tr("amp_master_grad needs half precision at level O2.")
        if self.flash_attention and (self.device == "cpu" or not self.is_half):
            yield tr("Flash attention needs a GPU and half precision.")
        if self.device == "cpu" and self.layout.communicates_in_passes:
            yield tr("On CPUs there are only data parallel and sharding stage1.")
        if self.choice.micro_batch_size and self.layout.micro_batch_refusal:
            yield tr("micro_batch_size does not work with {mode}.", mode=self.layout.micro_batch_refusal)
        in_passes = self.choice.with_values(offload_optimizer_state=None)
        if in_passes and self.pipeline_parallel > 1:
            yield tr("{settings:and} cannot be forecast in a pipeline.", settings=list(in_passes))
        mode = unsupported_mode(replace(self, expert_parallel=1).layout)  # no probe has its ranks, but this needs none
        if mode:
            yield tr("Memory cannot be forecast with {mode}.", mode=mode)
        if self.upstream_offload and self.optimizer != "adamw":
            yield tr("{setting} is forecast for adamw only.", setting=self.upstream_offload)


def _complexity(job: Job) -> tuple[bool, bool, int]:
    """Rank tensor parallel before a pipeline, and that before both together."""
    has_pipeline = job.pipeline_parallel > 1
    has_both = has_pipeline and job.tensor_parallel > 1
    return has_both, has_pipeline, job.tensor_parallel * job.pipeline_parallel
