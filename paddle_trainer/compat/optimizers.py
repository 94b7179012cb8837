"""Looks inside Paddle's optimizers: their parameters, the state that they keep or will keep, and their calls."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.patching import Subscriber
from paddle_trainer.compat.private import PrivateAttribute
from paddle_trainer.language import Phrase
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, Optimizer, Tensor

_FEATURE = Phrase("forecasting the optimizer's state")
_GRADIENT_CLIP = PrivateAttribute("_grad_clip", _FEATURE)
_MASTER_WEIGHTS = PrivateAttribute("_master_weights", _FEATURE)
_ADD_STATE = PrivateAttribute("_add_accumulator", _FEATURE)
_ADD_MASTER_WEIGHT = PrivateAttribute("_create_master_weight", _FEATURE)
_CREATE_STATE = PrivateAttribute("_create_accumulators", _FEATURE)
# Where the wrappers for several ranks keep the optimizer that they wrap.
_WRAPPED = ("_inner_opt", "inner_optimizer", "_optim")


class ParameterShape(NamedTuple):
    """All that an optimizer needs to know of a parameter, or of a shard of one, to set up its state."""

    name: str
    shape: list[int]
    dtype: object


def parameters_of(optimizer: object) -> list[Any]:
    """List an optimizer's parameters, with or without groups. One that is not Paddle's may show none."""
    return list(tensors_in(getattr(optimizer, "_parameter_list", None)))


def innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside any wrappers for several ranks."""
    for name in _WRAPPED:
        inner = vars(optimizer).get(name, optimizer)
        if inner is not optimizer:
            return innermost(inner)
    return optimizer


def has_stepped(optimizer: Optimizer) -> bool:
    """Tell whether the optimizer has made its state, which can then be measured."""
    attributes = vars(innermost(optimizer))
    if any(attributes.get("_accumulators", {}).values()):
        return True
    # The versions spell this differently.
    return any(made for name, made in attributes.items() if name.startswith("_already_create_accumul"))


def gradient_clip_of(optimizer: Optimizer) -> object:
    """Return what clips the gradients, or None. An optimizer that is not built on Paddle's does not tell."""
    inner = innermost(optimizer)
    if not isinstance(inner, paddle.optimizer.Optimizer):
        return None
    return _GRADIENT_CLIP.of(inner)


def state_sizes(optimizer: Optimizer, parameters: Sequence[Tensor | ParameterShape], *, is_cuda: bool) -> list[int]:
    """List the bytes of each tensor that the optimizer would make on the device for these parameters.

    A copy of it sets up its state, and each request is noted in place of being granted.
    """
    sizes = []
    dry = copy.copy(innermost(optimizer))
    for name, value in vars(dry).items():  # it notes which parameters it has seen, under names that differ by version
        if isinstance(value, set | dict):
            vars(dry)[name] = copy.copy(value)
    # No function below may refer to the copy. In a cycle, it would keep a checkpoint's state on the device.
    master_weights = _MASTER_WEIGHTS.of(dry)

    def note_state(
        name: str, param: Any, dtype: object = None, fill_value: float = 0, shape: Sequence[int] = (), **more: object
    ) -> None:
        stays_on_host = is_cuda and more.get("device") == "cpu"  # other devices' kernels may bring it over
        if not stays_on_host:
            element_bytes = paddle.empty([0], dtype or param.dtype).element_size()
            sizes.append(math.prod(shape or param.shape) * element_bytes)

    def note_master_weight(parameter: ParameterShape) -> ParameterShape:
        master = ParameterShape(f"{parameter.name}_master", parameter.shape, paddle.float32)
        if parameter.name not in master_weights:  # sharding's wrappers make them at once
            note_state("master", master)
        return master

    _ADD_STATE.set(dry, note_state)
    _ADD_MASTER_WEIGHT.set(dry, note_master_weight)
    _CREATE_STATE.of(dry)(paddle.static.default_main_program().global_block(), list(parameters))
    return sizes


def never_stepping(optimizer: Optimizer, attributes: dict[str, object] | None = None) -> Optimizer:
    """Return a shallow copy whose `step` does nothing. It has these attributes in place of the original's."""
    dry = object.__new__(type(optimizer))  # `copy` recurses for ever in the wrappers that forward attributes
    vars(dry).update(attributes or vars(optimizer))
    # Sharding's wrappers update weights through the second.
    vars(dry).update(step=_do_nothing, _apply_optimize=_do_nothing)
    return dry


def _do_nothing(*_: object, **__: object) -> None:
    pass


class OptimizerHooks:
    """Subscribes to some methods, by name, in every class of optimizer, since each may have its own."""

    def __init__(self, subscriber: Subscriber, hooks: dict[str, Call]) -> None:
        self._subscriber = subscriber
        self._hooks = hooks
        self._followed: set[type] = set()
        for kind in _family(paddle.optimizer.Optimizer):
            self.follow(kind)

    def follow(self, kind: type) -> None:
        """Follow a class and its bases. Call it for each new optimizer, whose class may be younger than we are."""
        for base in kind.__mro__:
            if base not in self._followed and issubclass(base, paddle.optimizer.Optimizer):
                self._followed.add(base)
                for name in vars(base).keys() & self._hooks:
                    self._subscriber.subscribe(base, name, self._hooks[name])


class OptimizerCalls(OptimizerHooks):
    """Subscribes to `__init__`, `step` and `minimize`. AdamW never calls those of its base."""

    def __init__(self, subscriber: Subscriber, *, making: Call, stepping: Call) -> None:
        super().__init__(subscriber, {"__init__": making, "step": stepping, "minimize": stepping})


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
