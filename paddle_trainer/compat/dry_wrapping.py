"""Wraps a model as `train()` does, for a dry run, in a way that can be undone.

The wrappers for sharding, pipelines and master gradients change what a pass allocates, and cannot be taken off a
parameter again. So they are given aliases: new parameters that share the weights' memory.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from paddle_trainer.compat.autograd import parameter_alias
from paddle_trainer.compat.optimizers import has_stepped, innermost, never_stepping
from paddle_trainer.compat.parallel import forget_gathered_parameters, is_stage_3
from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.compat.private import PrivateAttribute
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call, PaddleLayer, Tensor, UpstreamTrainer

_FEATURE = Phrase("planning for several GPUs or half precision")
_WRAP_MODEL = PrivateAttribute("_wrap_model", _FEATURE)
_LAYER_TABLES = [
    PrivateAttribute(name, _FEATURE) for name in ("_parameters", "_forward_pre_hooks", "_forward_post_hooks")
]
_GRADIENT_HOOKS = EntryPoint(
    "paddle:Tensor._register_grad_hook", "paddle:Tensor._register_backward_hook", feature=_FEATURE
)
# The first copies all weights. The second communicates where no lockstep sees it.
_SKIPPED_IN_WRAPPING = EntryPoint(
    "paddle.distributed.parallel:sync_params_buffers", "paddle:DataParallel.init_reducer", feature=_FEATURE
)


def is_wrapped(trainer: UpstreamTrainer) -> bool:
    """Tell whether `train()` has set the model up already."""
    has_master_gradients = any(hasattr(parameter, "main_grad") for parameter in trainer.model.parameters())
    return trainer.model_wrapped is not trainer.model or has_master_gradients or has_stepped(trainer.optimizer)


@contextlib.contextmanager
def wrapped_with_aliases(trainer: UpstreamTrainer) -> Iterator[None]:
    """Set `model_wrapped` with upstream's own code. The trainer is left with an optimizer that cannot step."""
    model = trainer.model
    aliases = {id(parameter): parameter_alias(parameter) for parameter in model.parameters()}
    with _gradient_hooks_dropped_after(aliases.values()), contextlib.ExitStack() as stack:
        for layer in model.sublayers(include_self=True):
            for table in _LAYER_TABLES:
                original = table.of(layer)
                stack.callback(vars(layer).update, {table.path: original})
                vars(layer)[table.path] = _with_aliases(original, aliases)
        optimizer = innermost(trainer.optimizer)
        trainer.optimizer = never_stepping(optimizer, _with_aliases(vars(optimizer), aliases))
        stack.callback(setattr, trainer, "model_wrapped", model)
        trainer.model_wrapped = _wrap(trainer)
        yield


def _wrap(trainer: UpstreamTrainer) -> PaddleLayer:
    with _SKIPPED_IN_WRAPPING.subscribed(_do_nothing):
        wrapped: PaddleLayer = _WRAP_MODEL.of(trainer)(trainer.model)
    if is_stage_3(wrapped):
        forget_gathered_parameters(wrapped)
    vars(trainer.optimizer)["step"] = _do_nothing  # wrapping has put an optimizer of its own around ours
    return wrapped


@contextlib.contextmanager
def _gradient_hooks_dropped_after(aliases: Iterable[Tensor]) -> Iterator[None]:
    """A gradient's hook refers back to its wrapper from C++, where the garbage collector cannot see the cycle."""
    ours = set(map(id, aliases))
    hooks: list[Call] = []

    def call_hook(number: int, *gradient: Tensor) -> object:
        return hooks[number](*gradient)

    def register(call: Call, tensor: Tensor, hook: Call) -> object:
        if id(tensor) not in ours:
            return call(tensor, hook)
        hooks.append(hook)
        return call(tensor, partial(call_hook, len(hooks) - 1))

    with _GRADIENT_HOOKS.subscribed(register):
        try:
            yield
        finally:
            hooks.clear()


def _with_aliases(value: Any, aliases: dict[int, Tensor]) -> Any:
    """Copy containers, with each parameter's alias in its place."""
    if isinstance(value, list):
        return [_with_aliases(item, aliases) for item in value]
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({key: _with_aliases(item, aliases) for key, item in value.items()})
        return copied
    if isinstance(value, set):
        return copy.copy(value)
    return aliases.get(id(value), value)


def _do_nothing(*_: object, **__: object) -> None:
    pass
