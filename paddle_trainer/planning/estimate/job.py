"""`Job`: the training that is asked about, from flags or from a file of PaddleNLP's arguments. It needs no Paddle."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paddle_trainer.layout import Layout
from paddle_trainer.planning.estimate.config import ConfigError, ModelConfig, whole

STAGES = ("stage1", "stage2", "stage3")
_CARDS_IN_A_MACHINE = 8  # tensor parallel is too slow between machines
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
    "micro_batch_size": "micro_batch_size",
    "loss_chunk_size": "loss_chunk_size",
    "recompute_layers": "recompute_layers",
}
_SWITCHES = {"recompute": "recompute", "use_flash_attention": "flash_attention", "amp_master_grad": "master_grad"}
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


@dataclass(frozen=True, kw_only=True)
class Job:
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
    recompute: bool = False
    micro_batch_size: int | None = None
    loss_chunk_size: int | None = None
    recompute_layers: int = 0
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
        """Of the weights."""
        return self.precision if self.layout.casts_parameters else "float32"

    @property
    def copies(self) -> int:
        return self.cards // (self.tensor_parallel * self.pipeline_parallel)

    @property
    def layout(self) -> Layout:
        return Layout.read(self.arguments, self.cards)

    @property
    def arguments(self) -> dict[str, object]:
        """As PaddleNLP's JSON has them."""
        arguments = {
            "per_device_train_batch_size": self.batch_size,
            "gradient_accumulation_steps": self.accumulation > 1 and self.accumulation,
            "bf16": self.precision == "bfloat16",
            "fp16": self.precision == "float16",
            "fp16_opt_level": self.is_half and self.amp_level,
            "sharding": self.sharding,
            "sharding_parallel_degree": self.sharding and (self.shards or self.copies),
            "tensor_parallel_degree": self.tensor_parallel > 1 and self.tensor_parallel,
            "pipeline_parallel_degree": self.pipeline_parallel > 1 and self.pipeline_parallel,
            **{name: getattr(self, field) for name, field in _SWITCHES.items()},
            **{name: getattr(self, name) for name in ("micro_batch_size", "loss_chunk_size", "recompute_layers")},
        }
        return {name: value for name, value in arguments.items() if value}

    def refusal(self) -> str | None:
        """Why upstream would not run it, or why it cannot be forecast."""
        return next(itertools.chain(self._against_layout(), self._against_settings()), None)

    def _against_layout(self) -> Iterator[str]:
        parts = self.tensor_parallel * self.pipeline_parallel * (self.shards or 1)
        if self.cards % parts:
            yield f"The layout takes {parts} GPUs at a time, and there are {self.cards}."
        if self.sharding and (self.shards or self.copies) < 2:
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
        if self.micro_batch_size and (mode := self.layout.micro_batch_refusal):
            yield f"micro_batch_size does not work with {mode}."
        if (self.loss_chunk_size or self.recompute_layers) and self.pipeline_parallel > 1:
            yield "loss_chunk_size and recompute_layers cannot be forecast in a pipeline."

    def layouts(self) -> Iterator["Job"]:
        """The ways to lay it out on its cards, simplest first."""
        degrees = [degree for degree in range(1, self.cards + 1) if self.cards % degree == 0]
        splits = [(tensor, pipeline) for pipeline in degrees for tensor in degrees if tensor <= _CARDS_IN_A_MACHINE]
        for tensor, pipeline in sorted(splits, key=lambda pair: (min(pair) > 1, pair[1] > 1, pair[0] * pair[1])):
            split = replace(self, tensor_parallel=tensor, pipeline_parallel=pipeline)
            split = replace(split, accumulation=max(self.accumulation, pipeline))
            stages = STAGES if tensor * pipeline == 1 else STAGES[:1]
            jobs = (replace(split, sharding=stage) for stage in (None, *stages))
            yield from (job for job in jobs if self.cards % (tensor * pipeline) == 0 and not job.refusal())


@dataclass(frozen=True)
class ArgumentsFile:
    model: Path
    fields: dict[str, Any]  # of a `Job`
    of_the_model: dict[str, Any]
    notes: list[str]


def read_arguments(values: Mapping[str, Any], file: Path) -> ArgumentsFile:
    on = {name: value for name, value in values.items() if value not in (None, False, "", -1)}
    layout = Layout.read(on, 1)
    if refused := layout.planning_refusal or next((f'"{name}"' for name in _NOT_FORECAST if name in on), None):
        raise ConfigError(f"memory cannot be forecast with {refused}")
    for name in on.keys() & {*_SWITCHES, "bf16", "fp16", "lora"}:
        if on[name] is not True and on[name] != 1:
            raise ConfigError(f'"{name}" must be true or false, not {on[name]!r:.40}')
    if on.get("sharding") and not layout.sharding_stage:
        raise ConfigError(f'"sharding" must be one of {", ".join(STAGES)}, not {on["sharding"]!r:.40}')
    fields: dict[str, Any] = {field: whole(name, on[name]) for name, field in _COUNTS.items() if name in on}
    fields |= {field: True for name, field in _SWITCHES.items() if name in on}
    if layout.precision != "float32":
        fields |= {"precision": layout.precision, "amp_level": "O2" if layout.casts_parameters else "O1"}
    if layout.sharding_stage:
        fields["sharding"] = STAGES[layout.sharding_stage - 1]
    else:
        fields.pop("shards", None)
    if "lora" in on:
        fields["lora"] = whole("lora_rank", on.get("lora_rank", _DEFAULT_LORA_RANK))
    unmodelled = [name for name in _NOT_MODELLED if on.get(name) not in (None, "adamw", 1) or on.get(name) is True]
    notes = [f'"{name}" is not modelled, and changes nothing here.' for name in unmodelled]
    of_the_model = {name: values[name] for name in _OF_THE_MODEL if name in values}
    return ArgumentsFile(_local_model(values["model_name_or_path"], file), fields, of_the_model, notes)


def _local_model(name: object, file: Path) -> Path:
    """A script finds it from where it is started, which is often the folder of its arguments."""
    if isinstance(name, str) and name and name.isprintable():
        for path in (Path(name).expanduser(), file.parent / name):
            if path.exists():
                return path
    raise ConfigError(f'its "model_name_or_path", {name!r:.200}, is no local folder, and nothing is looked up online')
