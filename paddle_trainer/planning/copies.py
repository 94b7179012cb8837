"""The copies that `plan_memory` probes and throws away: of a trainer with its models, of a data set, of a collator."""

import contextlib
import copy
import functools
import inspect
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import paddle

from paddle_trainer.installation import is_users_module
from paddle_trainer.levers.replay.snapshots import GENERATORS, Attributes
from paddle_trainer.protocols import Call, Layer, Tensor, Trainer

T = TypeVar("T")

_MOST_HELPERS = 64  # in one container. A longer one holds the data itself.
_DEEPEST = 8


def copy_of_data(original: T) -> T:
    """It has counters, orders and generators of its own, and shares the data and whatever cannot be copied."""
    made: T = _Copier().copy(original, 0)
    return made


@contextlib.contextmanager
def on_a_copy(trainer: Trainer) -> Iterator[list[Tensor]]:
    """Inside, the trainer and its layers hold copies of their attributes. It yields their tensors, which are shared.

    They stay the same objects, so code that reaches one through a closure or a global sees the copy too.
    """
    data = trainer.train_dataset, trainer.eval_dataset, trainer.data_collator
    copier = _Copier(shared=data, copies_arrays=True)

    def owners() -> Iterator[object]:
        yield trainer
        yield from copier.layers  # the list grows as they are copied

    with Attributes(owners(), functools.partial(copier.copy, depth=1)).in_place():
        yield copier.tensors


def is_read_once(dataset: object) -> bool:
    """Whether it holds something like a generator or an open file."""
    held = getattr(dataset, "__dict__", {}).values()
    return any(
        is_read_once(each)
        if isinstance(each, paddle.io.Dataset)
        else isinstance(each, Iterator) and copy_of_data(each) is each
        for each in held
    )


class _Copier:
    """Layers and tensors are not copied, but noted."""

    def __init__(self, shared: Iterable[object] = (), *, copies_arrays: bool = False) -> None:
        self.layers: list[Layer] = []
        self.tensors: list[Tensor] = []
        self._copies_arrays = copies_arrays
        self._made = {id(each): each for each in shared}  # by the original's id, so that what was shared stays shared

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._made:
            try:
                self._made[id(value)] = value if depth > _DEEPEST else self._copy(value, depth + 1)
            except (TypeError, ValueError, RuntimeError):  # it refuses to be pickled, as a file or a queue does
                self._made[id(value)] = value
        return self._made[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        inner = functools.partial(self.copy, depth=depth)
        if isinstance(value, paddle.nn.Layer | paddle.Tensor):
            (self.tensors if isinstance(value, paddle.Tensor) else self.layers).append(value)
            return value
        if isinstance(value, (*GENERATORS, Iterator)) or (self._copies_arrays and isinstance(value, np.ndarray)):
            return copy.deepcopy(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, inner(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(inner(value.func), *inner(value.args), **inner(value.keywords))
        if isinstance(value, dict | list | set | deque) or type(value) is tuple:
            return self._copy_container(value, inner)
        if type(value) is types.SimpleNamespace:
            return types.SimpleNamespace(**inner(vars(value)))
        if hasattr(value, "__slots__") and not hasattr(value, "__dict__") and is_users_module(type(value).__module__):
            return copy.copy(value)
        if not _may_keep_state(value, is_root=depth == 1) or (made := copy.copy(value)) is value:
            return value
        if hasattr(type(made), "__del__"):  # it would close what the two share
            object.__setattr__(made, "__class__", _without_finalizer(made.__class__))
        self._made[id(value)] = made  # its helpers may refer back to it
        object.__setattr__(made, "__dict__", {name: inner(held) for name, held in vars(value).items()})
        return made

    def _copy_container(self, container: Any, inner: Call) -> Any:
        items = container.values() if isinstance(container, dict) else container
        holds_data = len(container) > _MOST_HELPERS and not isinstance(next(iter(items)), paddle.nn.Layer)
        if isinstance(container, tuple):
            return container if holds_data else tuple(map(inner, container))
        made = copy.copy(container)
        if not holds_data and isinstance(container, dict | list):
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                made[key] = inner(item)
        return made


def _may_keep_state(value: object, *, is_root: bool) -> bool:
    """A library's objects, such as a tokenizer, are shared unless they draw random numbers."""
    attributes = getattr(value, "__dict__", None)
    if attributes is None or inspect.isroutine(value) or isinstance(value, type | types.ModuleType):
        return False
    if "callback_handler" in attributes:  # a trainer
        return False
    is_random = any(isinstance(held, GENERATORS) for held in attributes.values())
    return is_root or is_random or isinstance(value, paddle.io.Dataset) or is_users_module(type(value).__module__)


@functools.cache
def _without_finalizer(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda _: None})
