"""Checks a job's keys and values as they were written, and brings them into one form."""

import difflib
import json
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from paddle_trainer.arguments import TracingArguments
from paddle_trainer.language import tr
from paddle_trainer.levers.choice import MOVING
from paddle_trainer.planning.estimate.files import ConfigError, with_advice
from paddle_trainer.planning.estimate.hub import HUBS
from paddle_trainer.planning.estimate.job import STAGES, forecast_levers
from paddle_trainer.planning.estimate.job_file import keys
from paddle_trainer.quantities import parse_budget

Values = dict[str, Any]

_KNOWN = {*keys.DEFAULTS, *keys.IDLE, *(field.name for field in fields(TracingArguments))}
_CHOICES = {
    "stage": ("SFT", "PT", "DPO", "VL-SFT", "VL-PT", "VL-DPO"),
    "fine_tuning": ("lora", "full"),
    "compute_type": ("bf16", "fp16", "float32", "nf4", "wint4", "wint8", "wint4/8"),
    "fp16_opt_level": ("O1", "O2"),
    "_attn_implementation": ("flashmask", "sdpa", "eager"),
    "sharding": ("", *STAGES),
    "download_hub": tuple(HUBS),
}
_SWITCHES = {
    *(key for key, default in keys.DEFAULTS.items() if isinstance(default, bool)),
    *("use_qk_norm", "tie_word_embeddings", "recompute", "auto_micro_batch", *MOVING),
}
# Whole numbers, with the least that each may be. A degree of -1, 0 or 1 is off.
_COUNTS = {
    **{key: -1 for key, default in keys.DEFAULTS.items() if default == -1},
    **dict.fromkeys(("virtual_pipeline_model_parallel_size", "recompute_num_layers"), -1),
    **dict.fromkeys(("num_nextn_predict_layers", "mtp_num_layers", "moe_subbatch_token_num_before_dispatch"), 0),
    **dict.fromkeys(("num_empty_layers_add_in_head", "num_empty_layers_add_in_tail"), 0),
    **dict.fromkeys((lever.setting for lever in forecast_levers()), 0),
    **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"), 1),
    **dict.fromkeys(("max_seq_len", "lora_rank", *(keys.OF_THE_SHAPE.keys() - _SWITCHES)), 1),
}
_LARGEST_COUNT = 1 << 24
_AMOUNTS = ("pre_alloc_memory", "hidden_dropout_prob", "attention_probs_dropout_prob", "moe_expert_capacity_factor")
_TEXTS = ("model_name_or_path", "lora_path", "device", "freeze_config", "loss_type", "optim", "recompute_granularity")


def as_lines(values: Mapping[str, Any]) -> list[str]:
    """Write settings as a YAML has them."""
    return [f"{key}: {_as_yaml(value)}" for key, value in values.items()]


def clean(written: Mapping[str, Any]) -> tuple[Values, list[str]]:
    """Return the values under today's names and in their own types, and notes on what the command would not take."""
    values: Values = {}
    to_mend: Values = {}
    for name, value in written.items():
        key = keys.RENAMED.get(name, name)
        if key in keys.RETIRED:
            continue
        if key not in _KNOWN and key != "recompute":
            _refuse_unknown(key, value, written)
        elif value is not None or keys.DEFAULTS.get(key) is not None:
            values[key] = _checked(key, value)
            if key != name or (isinstance(value, str) and value != values[key] and key != "fine_tuning"):
                to_mend[key] = values[key]
    for old, new in keys.RENAMED.items():
        if old in written and new in written and written[old] != written[new]:
            raise ConfigError(
                tr("{old} is the old name of {new}, and it gives them different values", old=old, new=new)
            )
    if values.pop("recompute", False):
        values = keys.FULL_RECOMPUTE | values
        to_mend |= {key: values[key] for key in keys.FULL_RECOMPUTE if key not in written}
    return values, list(_notes_on_mending(written, to_mend))


def _notes_on_mending(written: Mapping[str, Any], to_mend: Values) -> Iterator[str]:
    strangers = [name for name in written if name not in _KNOWN]
    if strangers:
        yield tr("PaddleFormers 1.2 does not take these keys: {keys:names}.", keys=strangers)
    if to_mend:
        yield tr("This is for these lines, as the command wants them written: {lines:names}.", lines=as_lines(to_mend))


def _refuse_unknown(key: str, value: object, written: Mapping[str, Any]) -> None:
    if isinstance(value, dict):
        if value.keys() <= written.keys():  # it only holds an anchor, which has been merged in
            return
        raise ConfigError(
            tr("{key!r:.60} is a section, and paddleformers-cli takes its keys only at the top level", key=key)
        )
    message = tr("paddleformers-cli train has no key {key!r:.60}", key=key)
    for close in difflib.get_close_matches(key.lower(), _KNOWN, n=1, cutoff=0.75):
        message = with_advice(message, tr("Did you mean {close}?", close=close))
    raise ConfigError(message)


def _checked(key: str, value: object) -> object:
    if key in _CHOICES:
        return _choice(key, value)
    if key in _SWITCHES:
        return _switch(key, value)
    if key in _COUNTS:
        return _count(key, value)
    if key in _AMOUNTS and not 0 <= _number(value) <= _LARGEST_COUNT:
        raise _must_be(key, tr("a number"), value)
    if key in _AMOUNTS:
        return _number(value)
    if key in _TEXTS and not isinstance(value, str):
        raise _must_be(key, tr("text"), value)
    if key == "memory_budget":
        _check_budget(value)
    return value


def _choice(key: str, value: object) -> str:
    if key == "sharding" and not isinstance(value, str) and value in (True, False, None):
        return STAGES[0] if value else ""
    for choice in _CHOICES[key]:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    choices = [_as_yaml(choice) for choice in _CHOICES[key]]
    raise _must_be(key, tr("one of {choices:names} for a forecast", choices=choices), value)


def _switch(key: str, value: object) -> bool:
    if value in (True, False):
        return bool(value)
    word = value.strip().lower() if isinstance(value, str) else None
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        raise ConfigError(
            tr(
                "{key} is the text {value!r}, which the command takes for true. Write {key}: false",
                key=key,
                value=value,
            )
        )
    raise _must_be(key, tr("true or false"), value)


def _count(key: str, value: object) -> int:
    if value is False and _COUNTS[key] == 0:  # as a lever is forbidden
        return 0
    number = _number(value)
    if not _COUNTS[key] <= number <= _LARGEST_COUNT or number % 1:
        raise _must_be(key, tr("a whole number from {least} to {most}", least=_COUNTS[key], most=_LARGEST_COUNT), value)
    return int(number)


def _number(value: object) -> float:
    """Return NaN, which is in no range, for what is no number. To YAML, 8e3 is text, as is anything in quotes."""
    try:
        return float(value if isinstance(value, str) else reprlib.repr(value))
    except ValueError:
        return float("nan")


def _check_budget(value: object) -> None:
    try:
        parse_budget(value if isinstance(value, str) else reprlib.repr(value), "memory_budget")
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _must_be(key: str, what: str, value: object) -> ConfigError:
    if value is None:
        return ConfigError(tr("{key} has no value. It must be {what}", key=key, what=what))
    return ConfigError(tr("{key} must be {what}, not {value}", key=key, what=what, value=reprlib.repr(value)))


def _as_yaml(value: object) -> str:
    if isinstance(value, str) and value:
        return value
    if isinstance(value, list | dict):
        return reprlib.repr(value)  # anchors can make one vast
    return json.dumps(value, default=str)
