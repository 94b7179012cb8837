"""Describes a run for its trace. Only listed settings are kept, so that no secret or training text can get in."""

import platform
import time
from enum import Enum
from typing import Any

import paddle

from paddle_trainer import __version__
from paddle_trainer.capture.parameters import get_num_params, model_name, parameter_bytes
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.capture.timers import open_timer
from paddle_trainer.host.identity import this_process
from paddle_trainer.installation import TRAINERS, installed_version
from paddle_trainer.planning.recompute import has_recompute
from paddle_trainer.trace.records import FORMAT, SAMPLED, UNAVAILABLE, VERSION, Header, Model
from paddle_trainer.training import parallel
from paddle_trainer.training.run_name import name_run

_ARGUMENTS = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "micro_batch_size",
    "auto_micro_batch",
    "memory_budget",
    "eval_accumulation_steps",
    "prediction_loss_only",
    "predict_with_generate",
    "max_seq_length",
    "max_steps",
    "num_train_epochs",
    "dataloader_num_workers",
    "recompute",
    "recompute_granularity",
    "release_grads",
    "to_static",
    "optim",
    "offload_optim",
    "fp16",
    "bf16",
    "fp16_opt_level",
    "amp_master_grad",
    *parallel.ARGUMENTS,
)
_MODEL_CONFIG = (
    "model_type",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "recompute",
    "recompute_granularity",
)


def describe_run(trainer: Any, recorder: Recorder) -> Header:
    world_size = paddle.distributed.get_world_size()
    return Header(
        format=FORMAT,
        version=VERSION,
        run=name_run(world_size),
        rank=paddle.distributed.get_rank(),
        world_size=world_size,
        started=time.time_ns(),
        process=this_process(),
        software=_software(trainer),
        device=str(recorder.device),
        device_name=recorder.device.name(),
        model=describe_model(trainer.model),
        arguments=_settings(trainer.args, _ARGUMENTS),
        limits=recorder.limits(),
        sources={
            "process": recorder.process.quality,
            "tensors": recorder.tensor_quality,
            "reserved": recorder.reserved_quality,
            "timing": open_timer(recorder.device).quality,
            "workers": SAMPLED if trainer.args.dataloader_num_workers else UNAVAILABLE,
        },
    )


def describe_model(model: paddle.nn.Layer) -> Model:
    return Model(
        name=model_name(model),
        parameters=get_num_params(model),
        trainable_parameters=get_num_params(model, only_trainable=True),
        parameter_bytes=parameter_bytes(model),
        can_recompute=has_recompute(model),
        config=_settings(getattr(model, "config", None), _MODEL_CONFIG),
    )


def _software(trainer: object) -> dict[str, str]:
    versions = {FORMAT: __version__, "python": platform.python_version(), "paddle": paddle.__version__}
    packages = {base.__module__.partition(".")[0] for base in type(trainer).__mro__}
    # One that is run from a checkout has no version.
    return versions | {name: installed_version(name) or "unknown" for name in packages.intersection(TRAINERS)}


def _settings(owner: object, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: _plain(getattr(owner, name, None)) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _plain(value: object) -> object:
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if type(value) in (bool, int, float, str) else None
