"""Reaches a layer's parts and settings, which lie in private attributes or behind methods that may be overridden."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.language import Phrase
from paddle_trainer.objects import Walker
from paddle_trainer.protocols import PaddleLayer, Tensor

# A layer keeps what is assigned to it in these dicts. Under other names, only the paths of holders would be longer.
LAYER_ATTRIBUTE_TABLES = ("_sub_layers", "_buffers")
LAYER_PARAMETER_TABLE = "_parameters"

_FEATURE = Phrase("running Paddle's and upstream's code in parts")
NATIVE_OPERATORS = PrivateName("paddle:_C_ops", _FEATURE)
GRADIENT_HOOK = EntryPoint("paddle:Tensor.register_hook", feature=_FEATURE)
_PRE_HOOKS = PrivateAttribute("_forward_pre_hooks", _FEATURE)
_POST_HOOKS = PrivateAttribute("_forward_post_hooks", _FEATURE)
_USES_GLOBAL_STATISTICS = PrivateAttribute("_use_global_stats", _FEATURE)
_BATCH_NORMS = (paddle.nn.BatchNorm, paddle.nn.BatchNorm1D, paddle.nn.BatchNorm2D, paddle.nn.BatchNorm3D)


def own_parameters(layer: PaddleLayer) -> list[Tensor]:
    """List a layer's parameters without its sublayers'. PaddleNLP's prompt templates override `parameters`."""
    return [tensor for _, tensor in paddle.nn.Layer.named_parameters(layer, include_sublayers=False)]


def own_buffers(layer: PaddleLayer) -> list[Tensor]:
    """List a layer's buffers without its sublayers'."""
    return [tensor for _, tensor in paddle.nn.Layer.named_buffers(layer, include_sublayers=False)]


def has_sublayers(layer: PaddleLayer) -> bool:
    return next(paddle.nn.Layer.named_children(layer), None) is not None


def forward_hooks_of(layer: PaddleLayer) -> list[object]:
    return [*_PRE_HOOKS.of(layer).values(), *_POST_HOOKS.of(layer).values()]


def setting_of(layer: PaddleLayer, name: str, default: object = None) -> object:
    """Read an argument of a layer's constructor, which Paddle keeps under its name, with or without an underscore."""
    attributes = vars(layer)
    return attributes.get(name, attributes.get(f"_{name}", default))


def uses_batch_statistics(layer: PaddleLayer, *, training: bool) -> bool:
    """Tell whether a layer normalises over the samples of its batch."""
    if isinstance(layer, paddle.nn.SyncBatchNorm):  # it ignores the settings below, so freezing it does nothing
        return training
    if isinstance(layer, _BATCH_NORMS):
        uses_global = _USES_GLOBAL_STATISTICS.of(layer)  # a default here could give a wrong gradient
    else:
        uses_global = setting_of(layer, "use_global_stats", default=True)
    if training:
        return not uses_global
    # An explicit False holds in evaluation too, except in the old `BatchNorm`, which has a second setting for that.
    return uses_global is False and bool(setting_of(layer, "trainable_statistics", default=True))


def tree(layer: PaddleLayer) -> list[PaddleLayer]:
    """List a layer and all below it, each once. `sublayers` is slower, may be overridden, and fails when half built."""
    return list(Walker().walk([layer], sublayers_of))


def sublayers_of(layer: PaddleLayer) -> list[PaddleLayer]:
    """List the layers directly below a layer, past any override."""
    return [sublayer for _, sublayer in paddle.nn.Layer.named_children(layer)]


def has_parameters(layer: PaddleLayer) -> bool:
    """Tell whether a layer, or any below it, has a parameter. It stops at the first, and runs no override."""
    for each in Walker().walk([layer], sublayers_of):
        if next(paddle.nn.Layer.named_parameters(each, include_sublayers=False), None) is not None:
            return True
    return False


@contextlib.contextmanager
def set_on_all(owners: list[Any], name: str, value: bool) -> Iterator[None]:
    """Set a flag on each of the owners, and put it back afterwards."""
    changed = [owner for owner in owners if getattr(owner, name) != value]
    try:
        for owner in changed:
            setattr(owner, name, value)
        yield
    finally:
        for owner in changed:
            setattr(owner, name, not value)
