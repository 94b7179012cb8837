"""Reads a job from a file of training arguments. It needs no Paddle."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.choice import MOVING, Choice
from paddle_trainer.planning import unsupported_mode
from paddle_trainer.planning.estimate.config import ModelConfig, whole
from paddle_trainer.planning.estimate.files import ConfigError, must_be
from paddle_trainer.planning.estimate.hub import find_model
from paddle_trainer.planning.estimate.job import PRECISIONS, STAGES, SWITCHES, Job, forecast_levers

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
    "expert_parallel_degree": "expert_parallel",
    "expert_model_parallel_size": "expert_parallel",
    "weight_blocksize": "quantization_block",
}
_SWITCHES = SWITCHES | {"sequence_parallel": "sequence_parallel", "weight_double_quant": "double_quantization"}
_DEFAULT_LORA_RANK = 8
# Upstream's scripts copy these to the model's config.
_OF_THE_MODEL = (
    *("use_fused_rms_norm", "use_fused_rope", "use_fused_linear_cross_entropy", "tensor_parallel_output"),
    *("fuse_attention_qkv", "fuse_attention_ffn", "recompute_granularity", "hidden_dropout_prob"),
    "attention_probs_dropout_prob",
)
_NOT_FORECAST = ("prefix_tuning", "vera", "lokr", "reft")
_NOT_MODELLED = (
    *("sharding_parallel_config", "pipeline_parallel_config", "tensor_parallel_config", "virtual_pp_degree"),
    *("release_grads", "refined_recompute", "zero_padding", "optim", "memory_budget", "auto_micro_batch"),
)
_MODELLED_VALUES = (None, 1, "adamw", "split_param")


@dataclass(frozen=True)
class ArgumentsFile:
    """What a JSON of PaddleNLP's arguments says."""

    model: Path
    settings: dict[str, Any]  # by the name of a `Job`'s field, or of a lever's setting
    of_the_model: dict[str, Any]
    notes: list[str]


def read_arguments(values: Mapping[str, Any], file: Path) -> ArgumentsFile:
    on = {name: value for name, value in values.items() if value not in (None, False, "", -1)}
    # With its degree, expert parallel is forecast.
    has_degree = any(_COUNTS.get(name) == "expert_parallel" for name in on)
    layout = Layout.read(on | {"use_expert_parallel": False} if has_degree else on, 1)
    _check_arguments(on, layout)
    settings: dict[str, Any] = {setting: whole(name, on[name]) for name, setting in _COUNTS.items() if name in on}
    settings |= {setting: True for name, setting in _SWITCHES.items() if name in on}
    settings |= lever_settings(values)
    if layout.upstream_offload:
        settings["upstream_offload"] = layout.upstream_offload
    if layout.precision != "float32":
        settings["precision"] = layout.precision
        settings["amp_level"] = "O2" if layout.casts_parameters else "O1"
    if layout.sharding_stage:
        settings["sharding"] = STAGES[layout.sharding_stage - 1]
    else:
        settings.pop("shards", None)
    if "split_param" in str(on.get("sharding_parallel_config")):
        settings["split_param"] = True
    if "weight_quantize_algo" in on:
        settings["quantization"] = str(on["weight_quantize_algo"])
    if "lora" in on:
        settings["lora"] = whole("lora_rank", on.get("lora_rank", _DEFAULT_LORA_RANK))
    unmodelled = [name for name in _NOT_MODELLED if on.get(name) is True or on.get(name) not in _MODELLED_VALUES]
    notes = [tr('"{name}" is not modelled, and changes nothing here.', name=name) for name in unmodelled]
    of_the_model = {name: values[name] for name in _OF_THE_MODEL if name in values}
    name = values["model_name_or_path"]
    if not isinstance(name, str) or not name:
        raise must_be("model_name_or_path", tr("a folder or a name on the hub"), name)
    return ArgumentsFile(find_model(name, file.parent), settings, of_the_model, notes)


def lever_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read our own levers from a file's arguments."""
    on = {name: value for name, value in values.items() if value not in (None, False, "", -1)}
    counts = [lever.setting for lever in forecast_levers()]
    settings: dict[str, Any] = {name: whole(name, on[name]) for name in counts if name in on}
    settings |= {name: True for name in MOVING if name in on}
    forbidden = tuple(lever.setting for lever in LEVERS if values.get(lever.setting) == 0)
    if forbidden:
        settings["forbidden"] = forbidden
    return settings


def make_job(config: ModelConfig, settings: Mapping[str, Any]) -> Job:
    """Make a job from its fields and its levers' settings. It has as few GPUs as its layout takes, unless they say."""
    fields = dict(settings)
    stages = fields.get("pipeline_parallel", 1)
    in_a_stage = fields.get("tensor_parallel", 1) * fields.get("shards", 1)
    fields.setdefault("accumulation", stages)
    fields.setdefault("cards", stages * math.lcm(in_a_stage, fields.get("expert_parallel", 1)))
    choice = Choice(**{lever.setting: fields.pop(lever.setting, None) for lever in LEVERS})
    return Job(config=config, choice=choice, **fields)


def _check_arguments(on: Mapping[str, Any], layout: Layout) -> None:
    mode = unsupported_mode(layout)
    if mode:
        raise ConfigError(tr("memory cannot be forecast with {mode}", mode=mode))
    for name in _NOT_FORECAST:
        if name in on:
            raise ConfigError(tr('memory cannot be forecast with "{name}"', name=name))
    for name in (*_SWITCHES, *PRECISIONS.values(), *MOVING, "lora"):
        if on.get(name, True) not in (True, 1):
            raise must_be(name, tr("true or false"), on[name])
    if on.get("sharding") and not layout.sharding_stage:
        raise must_be("sharding", tr("one of {choices:names}", choices=STAGES), on["sharding"])
