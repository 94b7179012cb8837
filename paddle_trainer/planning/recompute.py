"""Switches a model's recompute on and off, whichever way its library does that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

# PaddleNLP's layers have a flag. PaddleFormers' models read their configuration.
_LAYER_FLAG = "enable_recompute"
_CONFIGURED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def _switches(model: paddle.nn.Layer) -> Iterator[tuple[Any, str, object]]:
    """Each switch's owner, its name, and the value that turns it on."""
    for layer in model.sublayers(include_self=True):
        if _LAYER_FLAG in vars(layer):
            yield layer, _LAYER_FLAG, True
        config = vars(layer).get("config")
        if all(hasattr(config, name) for name in _CONFIGURED):
            yield from ((config, name, value) for name, value in _CONFIGURED.items())


def has_recompute(model: paddle.nn.Layer) -> bool:
    return any(_switches(model))


def uses_recompute(model: paddle.nn.Layer) -> bool:
    deciding = (_LAYER_FLAG, "recompute_granularity")
    return any(getattr(owner, name) for owner, name, _ in _switches(model) if name in deciding)


@contextlib.contextmanager
def recompute_set(model: paddle.nn.Layer, on: bool) -> Iterator[None]:
    switches = [(owner, name, value, getattr(owner, name)) for owner, name, value in _switches(model)]
    for owner, name, value, _ in switches:
        setattr(owner, name, value if on else None)
    try:
        yield
    finally:
        for owner, name, _, before in switches:
            setattr(owner, name, before)
