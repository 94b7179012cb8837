"""Reads and sets upstream's own gradient checkpointing on a model that is already built."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from paddle_trainer.protocols import PaddleLayer

# PaddleNLP's layers have a flag. PaddleFormers' models read their configuration.
_LAYER_FLAG = "enable_recompute"
_CONFIG_FLAG = "recompute_granularity"
_CONFIGURED = {_CONFIG_FLAG: "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class _RecomputeSwitch(NamedTuple):
    owner: object
    name: str
    value: object
    value_when_on: object


def has_recompute(model: PaddleLayer) -> bool:
    return bool(_switches(model))


def uses_recompute(model: PaddleLayer) -> bool:
    return any(switch.value for switch in _switches(model) if switch.name in (_LAYER_FLAG, _CONFIG_FLAG))


@contextlib.contextmanager
def recompute_set(model: PaddleLayer, on: bool) -> Iterator[None]:
    """Turn it on or off for the length of a block."""
    switches = _switches(model)
    for switch in switches:
        setattr(switch.owner, switch.name, switch.value_when_on if on else None)
    try:
        yield
    finally:
        for switch in switches:
            setattr(switch.owner, switch.name, switch.value)


def _switches(model: PaddleLayer) -> list[_RecomputeSwitch]:
    switches = []
    for layer in model.sublayers(include_self=True):
        if _LAYER_FLAG in vars(layer):
            switches.append(_RecomputeSwitch(layer, _LAYER_FLAG, vars(layer)[_LAYER_FLAG], value_when_on=True))
        config = vars(layer).get("config")
        if all(hasattr(config, name) for name in _CONFIGURED):
            switches += [_RecomputeSwitch(config, name, getattr(config, name), on) for name, on in _CONFIGURED.items()]
    return switches
