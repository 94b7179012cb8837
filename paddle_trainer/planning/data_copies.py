"""Copies of data sets and collators for probes to read, so that the originals' counters and generators stand still."""

import copy
import functools
import inspect
import random
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import paddle

from paddle_trainer.installation import is_users_module

T = TypeVar("T")

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_MOST_HELPERS = 64  # in one container. A longer one holds the data itself.
_DEEPEST = 8


def twin(original: T) -> T:
    """It has counters, orders and generators of its own, and shares the data and whatever cannot be copied."""
    made: T = _Copier().copy(original, 0)
    return made


def is_read_once(dataset: object) -> bool:
    """Whether it holds something like a generator or an open file."""
    held = getattr(dataset, "__dict__", {}).values()
    return any(
        is_read_once(each) if isinstance(each, paddle.io.Dataset) else isinstance(each, Iterator) and twin(each) is each
        for each in held
    )


class _Copier:
    def __init__(self) -> None:
        self._made: dict[int, Any] = {}  # by the original's id, so that what was shared stays shared

    def copy(self, value: Any, depth: int) -> Any:
        if id(value) not in self._made:
            try:
                self._made[id(value)] = value if depth > _DEEPEST else self._copy(value, depth + 1)
            except (TypeError, ValueError, RuntimeError):  # it refuses to be pickled, as a file or a queue does
                self._made[id(value)] = value
        return self._made[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        inner = functools.partial(self.copy, depth=depth)
        if isinstance(value, (*_GENERATORS, Iterator)):
            return copy.deepcopy(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, inner(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(inner(value.func), *inner(value.args), **inner(value.keywords))
        if type(value) in (list, tuple, dict):
            if len(value) > _MOST_HELPERS:
                return copy.copy(value)
            return {k: inner(v) for k, v in value.items()} if type(value) is dict else type(value)(map(inner, value))
        if not _may_keep_state(value, is_root=depth == 1) or (made := copy.copy(value)) is value:
            return value
        if hasattr(type(made), "__del__"):  # it would close what the two share
            object.__setattr__(made, "__class__", _without_finalizer(made.__class__))
        self._made[id(value)] = made  # its helpers may refer back to it
        object.__setattr__(made, "__dict__", {name: inner(held) for name, held in vars(value).items()})
        return made


def _may_keep_state(value: object, *, is_root: bool) -> bool:
    """A library's objects, such as a tokenizer, are shared unless they draw random numbers. So is a model."""
    attributes = getattr(value, "__dict__", None)
    if attributes is None or inspect.isroutine(value) or isinstance(value, type | types.ModuleType | paddle.nn.Layer):
        return False
    if "callback_handler" in attributes:  # a trainer
        return False
    is_random = any(isinstance(held, _GENERATORS) for held in attributes.values())
    return is_root or is_random or isinstance(value, paddle.io.Dataset) or is_users_module(type(value).__module__)


@functools.cache
def _without_finalizer(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda _: None})
