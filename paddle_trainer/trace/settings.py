"""The arguments that a trace keeps: all that are not at their default, without secrets or the run's folder."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from numbers import Integral, Real
from pathlib import Path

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

_PASSWORD = r"secret|passw|passphrase|pwd|credential"
_TOKEN = r"token(?!iz)|key(?!word)|auth|cookie|webhook|bearer|signature|dsn"
_PASSWORD_NAME = re.compile(_PASSWORD, re.IGNORECASE)
_TOKEN_NAME = re.compile(_TOKEN, re.IGNORECASE)
_SECRETS_IN_TEXT = re.compile(
    "|".join(
        (
            r"(?<=://)\S+(?=@)",  # a URL's user and password
            r"(?<=\?)\S*=\S*",  # and its query, which may be signed
            r"\b[\w.-]+:[^\s/@]+(?=@)",  # the same without a scheme
            rf"(?:{_PASSWORD}|{_TOKEN})[\w-]*[\"']?\s*[=:].*",
            rf"(?:--[\w-]*(?:{_PASSWORD}|{_TOKEN})[\w-]*|\bbearer)\s+\S+",
            r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)(?=[\w-]{16})[\w.-]+",
        )
    ),
    re.IGNORECASE | re.DOTALL,
)
_HIDDEN = "***"
_LONGEST = 200  # characters. Anything longer, such as a prompt, is kept only as a hash.
_DEEPEST = 4


def changed_fields(arguments: object) -> dict[str, object]:
    """The public attributes that are not at their dataclass's defaults."""
    fields = dataclasses.fields(arguments) if dataclasses.is_dataclass(arguments) else ()
    defaults = {field.name: _plain(_default(field)) for field in fields}
    return {
        name: value
        for name, value in getattr(arguments, "__dict__", {}).items()
        if not name.startswith("_") and _plain(value) != defaults.get(name)
    }


def _default(field: "dataclasses.Field[object]") -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


def for_trace(settings: Mapping[str, object], output_dir: str = "") -> dict[str, object]:
    """As JSON can hold them, and as they would be in any other output folder."""
    plain = {name: _plain(value) for name, value in settings.items() if name not in _LABELS}
    public = _public_items(plain, output_dir)
    return {name: _short(name, value) for name, value in public.items() if value is not None}


def _plain(value: object, depth: int = 0) -> object:
    """None for an object that JSON cannot hold."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if dataclasses.is_dataclass(value):
        value = changed_fields(value) if depth < _DEEPEST and not isinstance(value, type) else None
    if isinstance(value, Mapping) and depth < _DEEPEST:
        return {str(name): _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < _DEEPEST:
        items = [_plain(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    return None


def _is_secret(name: str, value: object) -> bool:
    """A number is no token, whatever its name: `pad_token_id`, `max_new_tokens`."""
    return bool(_PASSWORD_NAME.search(name) or (_TOKEN_NAME.search(name) and not isinstance(value, int | float)))


def _public_items(settings: dict[str, object], output_dir: str) -> dict[str, object]:
    return {name: _public(value, output_dir) for name, value in settings.items() if not _is_secret(name, value)}


def _public(value: object, output_dir: str) -> object:
    if isinstance(value, dict):
        return _public_items(value, output_dir)
    if isinstance(value, list):
        # In a command line or a pair, a secret follows its name.
        names = ["", *(item if isinstance(item, str) and re.fullmatch(r"[\w-]+", item) else "" for item in value)]
        return [_HIDDEN if _is_secret(n, item) else _public(item, output_dir) for n, item in zip(names, value)]  # noqa: B905
    return _SECRETS_IN_TEXT.sub(_HIDDEN, _without_folder(value, output_dir)) if isinstance(value, str) else value


def _without_folder(text: str, output_dir: str) -> str:
    folders = (str(Path(output_dir)), str(Path(output_dir).absolute())) if output_dir and os.sep in text else ()
    path = text.removeprefix(f".{os.sep}")
    inside = (path[len(folder) :] for folder in folders if f"{path}{os.sep}".startswith(folder + os.sep))
    return next((f"<output_dir>{rest}" for rest in inside), text)


def _short(name: str, value: object) -> object:
    """A parallel mode's options stay whole, since a `Layout` is read from them."""
    text = json.dumps(value, sort_keys=True)
    return (
        value
        if len(text) <= _LONGEST or name.endswith("_parallel_config")
        else f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    )
