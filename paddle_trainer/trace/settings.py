"""Chooses what a trace keeps of a program's arguments: numbers, flags and text known to be safe. The rest is hidden."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping
from enum import Enum
from numbers import Integral, Real
from pathlib import Path

from paddle_trainer.trace.fingerprints import fingerprint, key_of
from paddle_trainer.trace.vocabulary import is_field_name

# Kept even at their defaults, because findings read them. Format 1.0 kept no others, apart from a Layout's.
ALWAYS_KEPT = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("micro_batch_size", "auto_micro_batch", "memory_budget"),
    *("eval_accumulation_steps", "prediction_loss_only", "predict_with_generate"),
    *("max_seq_length", "max_steps", "num_train_epochs", "dataloader_num_workers"),
    *("recompute", "recompute_granularity", "release_grads", "to_static", "optim"),
)
# These tell runs or ranks apart, and change nothing in them.
_LABELS = (
    *("output_dir", "overwrite_output_dir", "output_signal_dir", "logging_dir", "trace_dir"),
    *("run_name", "local_rank"),
)

# Each of these picks among options that upstream or Paddle defines.
_CHOICES = (
    *("evaluation_strategy", "eval_strategy", "logging_strategy", "save_strategy", "lr_scheduler_type", "optim"),
    *("device", "report_to", "log_level", "log_level_replica", "model_type", "dtype", "padding_side", "loss_type"),
    *("fp16_opt_level", "amp_custom_black_list", "amp_custom_white_list", "weight_quantize_algo", "quant_type"),
    *("sharding", "sharding_parallel_mesh_dimension", "hybrid_parallel_topo_order", "cp_balance_mode", "cp_comm_type"),
    *("data_parallel_config", "sequence_parallel_config", "tensor_parallel_config", "pipeline_parallel_config"),
    *("sharding_parallel_config", "unified_checkpoint_config", "ckpt_quant_stage", "flex_ckpt_comm_method"),
    *("save_checkpoint_format", "load_checkpoint_format", "muon_qkv_update_mode", "muon_ns_coeff_type"),
    *("recompute_granularity", "recompute_method", "recompute_modules", "refined_recompute"),
    *("recompute_mtp_granularity", "recompute_mtp_method", "recompute_mtp_modules", "_attn_implementation"),
)
# A script may have an argument of the same name for something else, so the text must look the part too.
_OPTIONS = re.compile(r"([a-z][a-z_]*([0-9]{1,2}[a-z_]*){0,2}(:-?[0-9]{1,3})?|O[0-9D])")
_CLASS = re.compile(r"_?[A-Z][A-Za-z]*[0-9]{0,4}[A-Za-z]*")
_SIZE = re.compile(r"\s*[0-9][0-9.,]*\s*(%|[KMGT]?i?B?)\s*", re.IGNORECASE)
_SAFE_TEXT: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(_CHOICES, lambda text: all(map(_OPTIONS.fullmatch, text.replace(",", " ").split()))),
    **dict.fromkeys(("train_dataset", "optimizer"), lambda text: all(map(_CLASS.fullmatch, text.split(" + ")))),
    **dict.fromkeys(("label_names", "metric_for_best_model"), is_field_name),
    "memory_budget": _SIZE.fullmatch,
}
_PASSWORD = re.compile(r"secret|passw|passphrase|pwd|credential", re.IGNORECASE)  # which may be all digits
_LONGEST = 200  # characters. A longer list of numbers is more likely data, such as a prompt's tokens.
_LARGEST = 2**64
OTHER_SETTINGS = "<other>"  # together, those whose names are data
# We choose these, and findings read them.
_OUR_OWN_NAMES = (
    *(OTHER_SETTINGS, *ALWAYS_KEPT, "evaluates_with_gradients", "recompute_layers", "trace_stall_seconds"),
    *("eval_batch_size", "first_bs", "largest_image_pixels", "logit_channels", "padding_free", "_attn_implementation"),
)
_DEEPEST = 4


def changed_fields(arguments: object) -> dict[str, object]:
    """Collect the public attributes that are not at their dataclass's defaults."""
    defaults = {}
    if dataclasses.is_dataclass(arguments):
        defaults = {field.name: _plain(_default(field)) for field in dataclasses.fields(arguments)}
    return {
        name: value
        for name, value in getattr(arguments, "__dict__", {}).items()
        if not name.startswith("_") and _plain(value) != defaults.get(name)
    }


def _default(field: "dataclasses.Field[object]") -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        return None
    return field.default


def for_trace(settings: Mapping[str, object], output_dir: str = "") -> dict[str, object]:
    """Convert settings to what JSON can hold, the same in any output folder. Their text is not hidden yet."""
    plain = {name: _plain(value) for name, value in settings.items() if name not in _LABELS}
    return {name: _without_folder(value, output_dir) for name, value in plain.items() if value is not None}


def _plain(value: object, depth: int = 0) -> object:
    """Convert a value to what JSON can hold, or else to None."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if depth >= _DEEPEST or isinstance(value, type):
        return None
    return _plain_container(value, depth)


def _plain_container(value: object, depth: int) -> object:
    if dataclasses.is_dataclass(value):
        value = changed_fields(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, depth + 1) for item in value), key=str)
    return None


def _without_folder(value: object, output_dir: str) -> object:
    if isinstance(value, dict):
        return {name: _without_folder(item, output_dir) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folder(item, output_dir) for item in value]
    if not (isinstance(value, str) and output_dir):
        return value
    path = value.replace("/", os.sep)  # Windows takes both
    if os.sep not in path:
        return value
    path = path.removeprefix(f".{os.sep}")
    for folder in (str(Path(output_dir)), str(Path(output_dir).absolute())):
        if f"{path}{os.sep}".startswith(folder + os.sep):
            return f"<output_dir>{path[len(folder) :]}"
    return value


def public_settings(
    settings: dict[str, object], is_name: Callable[[str], bool], *, were_scrubbed: bool = False
) -> dict[str, object]:
    """Replace each value that is not known to be safe with its fingerprint.

    The settings of formats before 1.2 `were_scrubbed` of what looked like a secret.
    """
    named = {name: value for name, value in settings.items() if name in _OUR_OWN_NAMES or is_name(name)}
    others = {name: value for name, value in settings.items() if name not in named}
    if others:
        named[OTHER_SETTINGS] = others
    public = {}
    for name, value in named.items():
        if key_of(value) or _is_public(name, value):
            public[name] = value
        else:
            public[name] = fingerprint(name, value, is_partial=were_scrubbed and _may_be_partial(value))
    return public


def _may_be_partial(value: object) -> bool:
    return not isinstance(value, str) or "***" in value or value.startswith("sha256:")


def _is_public(name: str, value: object) -> bool:
    if name == OTHER_SETTINGS or (_PASSWORD.search(name) and not isinstance(value, bool)):
        return False
    if name not in _CHOICES and len(json.dumps(value)) > _LONGEST:
        return False
    return _holds_only_safe_text(value, _SAFE_TEXT.get(name))


def _holds_only_safe_text(value: object, is_safe: Callable[[str], object] | None) -> bool:
    if isinstance(value, dict):
        has_safe_keys = all(map(is_safe or is_field_name, value))
        return has_safe_keys and _holds_only_safe_text(list(value.values()), is_safe)
    if isinstance(value, list):
        return all(_holds_only_safe_text(item, is_safe) for item in value)
    if isinstance(value, str):
        return not value or bool(is_safe and is_safe(value))
    return not isinstance(value, int) or abs(value) < _LARGEST
