"""`Job`: the training that is asked about, from flags or from a file of PaddleNLP's arguments. It needs no Paddle."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever
from paddle_trainer.levers.choice import MOVING, OFFLOAD_STATE, Choice
from paddle_trainer.planning import unsupported_mode
from paddle_trainer.planning.estimate.config import ConfigError, ModelConfig, whole

STAGES = ("stage1", "stage2", "stage3")
_GPUS_IN_A_MACHINE = 8  # tensor parallel is too slow between machines
# A job's fields, by the names that they have among the arguments.
_COUNTS = {
    "per_device_train_batch_size": "batch_size",
    "max_seq_length": "seq_len",
    "max_length": "seq_len",
    "gradient_accumulation_steps": "accumulation",
    "tensor_parallel_degree": "tensor_parallel",
    "tensor_model_parallel_size": "tensor_parallel",
    "pipeline_parallel_degree": "pipeline_parallel",
    "pipeline_model_parallel_size": "pipeline_parallel",
    "sharding_parallel_degree": "shards",
    "sharding_parallel_size": "shards",
}
_SWITCHES = {"recompute": "recompute", "use_flash_attention": "flash_attention", "amp_master_grad": "master_grad"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
_DEFAULT_LORA_RANK = 8
# Upstream's scripts copy these to the model's config.
_OF_THE_MODEL = (
    *("use_fused_rms_norm", "use_fused_rope", "use_fused_linear_cross_entropy", "tensor_parallel_output"),
    *("fuse_attention_qkv", "fuse_attention_ffn", "recompute_granularity", "hidden_dropout_prob"),
    "attention_probs_dropout_prob",
)
_NOT_FORECAST = ("weight_quantize_algo", "prefix_tuning", "vera", "lokr", "reft", "sequence_parallel")
_NOT_MODELLED = (
    *("sharding_parallel_config", "pipeline_parallel_config", "tensor_parallel_config", "virtual_pp_degree"),
    *("release_grads", "refined_recompute", "zero_padding", "optim", "memory_budget", "auto_micro_batch"),
)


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
    recompute: bool = False  # upstream's own gradient checkpointing
    choice: Choice = field(default_factory=Choice)
    forbidden: tuple[str, ...] = ()  # the levers that a file of arguments sets to 0 or false
    upstream_offload: str | None = None  # upstream's own switch for the optimizer's state
    cards: int = 1
    sharding: str | None = None
    shards: int | None = None  # None for all the copies of the model
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    accumulation: int = 1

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
            arguments[_PRECISIONS[self.precision]] = True
            arguments["fp16_opt_level"] = self.amp_level
        if self.sharding:
            arguments["sharding"] = self.sharding
            arguments["sharding_parallel_degree"] = self.sharding_degree
        if self.tensor_parallel > 1:
            arguments["tensor_parallel_degree"] = self.tensor_parallel
        if self.pipeline_parallel > 1:
            arguments["pipeline_parallel_degree"] = self.pipeline_parallel
        arguments |= {name: True for name, switch in _SWITCHES.items() if getattr(self, switch)}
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


@dataclass(frozen=True)
class ArgumentsFile:
    """What a JSON of PaddleNLP's arguments says."""

    model: Path
    settings: dict[str, Any]  # by the name of a `Job`'s field, or of a lever's setting
    of_the_model: dict[str, Any]
    notes: list[str]


def read_arguments(values: Mapping[str, Any], file: Path) -> ArgumentsFile:
    on = {name: value for name, value in values.items() if value not in (None, False, "", -1)}
    layout = Layout.read(on, 1)
    _check_arguments(on, layout)
    counts = _COUNTS | {lever.setting: lever.setting for lever in forecast_levers()}
    settings: dict[str, Any] = {setting: whole(name, on[name]) for name, setting in counts.items() if name in on}
    settings |= {setting: True for name, setting in _SWITCHES.items() if name in on}
    settings |= {name: True for name in MOVING if name in on}
    forbidden = tuple(lever.setting for lever in LEVERS if values.get(lever.setting) == 0)
    if forbidden:
        settings["forbidden"] = forbidden
    if layout.upstream_offload:
        settings["upstream_offload"] = layout.upstream_offload
    if layout.precision != "float32":
        settings["precision"] = layout.precision
        settings["amp_level"] = "O2" if layout.casts_parameters else "O1"
    if layout.sharding_stage:
        settings["sharding"] = STAGES[layout.sharding_stage - 1]
    else:
        settings.pop("shards", None)
    if "lora" in on:
        settings["lora"] = whole("lora_rank", on.get("lora_rank", _DEFAULT_LORA_RANK))
    unmodelled = [name for name in _NOT_MODELLED if on.get(name) is True or on.get(name) not in (None, "adamw", 1)]
    notes = [f'"{name}" is not modelled, and changes nothing here.' for name in unmodelled]
    of_the_model = {name: values[name] for name in _OF_THE_MODEL if name in values}
    return ArgumentsFile(_local_model(values["model_name_or_path"], file), settings, of_the_model, notes)


def _check_arguments(on: Mapping[str, Any], layout: Layout) -> None:
    mode = unsupported_mode(layout)
    if mode:
        raise ConfigError(f"memory cannot be forecast with {mode}")
    for name in _NOT_FORECAST:
        if name in on:
            raise ConfigError(f'memory cannot be forecast with "{name}"')
    for name in (*_SWITCHES, *_PRECISIONS.values(), *MOVING, "lora"):
        if on.get(name, True) not in (True, 1):
            raise ConfigError(f'"{name}" must be true or false, not {on[name]!r:.40}')
    if on.get("sharding") and not layout.sharding_stage:
        raise ConfigError(f'"sharding" must be one of {", ".join(STAGES)}, not {on["sharding"]!r:.40}')


def _local_model(name: object, file: Path) -> Path:
    """Find the model as a script would, from where it is started. That is often the folder of its arguments."""
    if isinstance(name, str) and name and name.isprintable():
        for path in (Path(name).expanduser(), file.parent / name):
            if path.exists():
                return path
    raise ConfigError(f'its "model_name_or_path", {name!r:.200}, is no local folder, and nothing is looked up online')
