"""Makes the copies that `plan_memory` probes and throws away: of a trainer with its models, a data set, a collator.

`copy.deepcopy` would copy the data and the weights too, and fail at the first open file. These copies have their own
counters, orders and random generators, and share all else.
"""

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

from paddle_trainer.authorship import Author, author_of
from paddle_trainer.levers.replay.snapshots import GENERATORS, AttributeSnapshot
from paddle_trainer.objects import Walker, attributes_of, items_of
from paddle_trainer.protocols import PaddleLayer, Tensor, UpstreamTrainer

T = TypeVar("T")

_MOST_HELPERS = 64  # in one container. A longer one holds the data itself.
_MAX_DEPTH = 8


def copy_of_data(original: T) -> T:
    """Copy a data set or a collator. The copy shares the data, and whatever cannot be copied."""
    copier = _Copier(root=original)
    copier.copy_all([original], _MAX_DEPTH)
    made: T = copier.copy_of(original)
    return made


@contextlib.contextmanager
def on_a_copy(trainer: UpstreamTrainer) -> Iterator[list[Tensor]]:
    """Give the trainer and its layers copies of their attributes, for a while. Yield their tensors, which are shared.

    They stay the same objects, so code that reaches one through a closure or a global sees the copy too.
    """
    data = trainer.train_dataset, trainer.eval_dataset, trainer.data_collator
    copier = _Copier(shared=data, copies_arrays=True)
    copier.copy_all(vars(trainer).values(), _MAX_DEPTH - 1)
    for layer in copier.layers:  # the list grows as sublayers are found
        copier.copy_all(vars(layer).values(), _MAX_DEPTH - 1)
    with AttributeSnapshot([trainer, *copier.layers], copier.copy_of).in_place():
        yield copier.tensors


def is_read_once(dataset: object) -> bool:
    """Tell whether a data set, or one that it wraps, holds something like a generator or an open file."""

    def attributes(value: object) -> list[object]:
        if value is dataset or isinstance(value, paddle.io.Dataset):
            return [attribute for _, attribute in attributes_of(value)]
        return []

    held = Walker().walk(attributes(dataset), attributes)
    iterators = (each for each in held if isinstance(each, Iterator) and not isinstance(each, paddle.io.Dataset))
    return any(copy_of_data(iterator) is iterator for iterator in iterators)


class _Copier:
    """Copies objects one by one, and then links the copies as the originals are. Layers and tensors are only listed."""

    def __init__(self, root: object = None, shared: Iterable[object] = (), *, copies_arrays: bool = False) -> None:
        """The `root` is copied whoever wrote its class, and the `shared` objects never are."""
        self.layers: list[PaddleLayer] = []
        self.tensors: list[Tensor] = []
        self._root = root
        self._copies_arrays = copies_arrays
        self._copies: dict[int, Any] = {}  # by the `id` of the original, which the walker keeps alive
        self._shared = {id(each) for each in shared}
        self._walker = Walker()

    def copy_all(self, values: Iterable[object], max_depth: int) -> None:
        """Copy these values and what they hold. What an earlier call has copied is not copied again."""
        originals = []
        for value in self._walker.walk(values, self._parts_of, max_depth=max_depth):
            if isinstance(value, paddle.nn.Layer):
                self.layers.append(value)
            elif isinstance(value, paddle.Tensor):
                self.tensors.append(value)
            elif id(value) not in self._shared and self._copy_one(value):
                originals.append(value)
        for original in originals:
            self._link(original, self._copies[id(original)])

    def copy_of(self, value: Any) -> Any:
        """Return a value's copy, or the value itself if it is shared. What cannot be changed is built here, anew."""
        if id(value) in self._shared:
            return value
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy_of(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(
                self.copy_of(value.func), *self.copy_of(value.args), **self.copy_of(value.keywords)
            )
        if type(value) is tuple and not _holds_data(value):
            return tuple(map(self.copy_of, value))
        return self._copies.get(id(value), value)

    def _copy_one(self, value: Any) -> bool:
        """Copy an object, without its parts, if it may keep state. Tell whether there is a copy."""
        try:
            if self._is_copied_whole(value):
                made = copy.deepcopy(value)
            elif isinstance(value, dict | list | set | deque) or _may_keep_state(value, is_root=value is self._root):
                made = copy.copy(value)
                if made is not value and hasattr(type(made), "__del__"):  # it would close what the two share
                    object.__setattr__(made, "__class__", _without_finalizer(made.__class__))
            else:
                return False
        except (TypeError, ValueError, RuntimeError):  # it refuses to be pickled, as a file or a queue does
            return False
        if made is not value:
            self._copies[id(value)] = made
        return made is not value

    def _is_copied_whole(self, value: object) -> bool:
        return isinstance(value, (*GENERATORS, Iterator)) or (self._copies_arrays and isinstance(value, np.ndarray))

    def _parts_of(self, value: Any) -> list[object]:
        """List what a value's copy must refer to the copies of."""
        if id(value) in self._shared or self._is_copied_whole(value):
            return []
        if isinstance(value, types.MethodType):
            return [value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if type(value) is not tuple and id(value) not in self._copies:
            return []
        if isinstance(value, dict | list | tuple) and not _holds_data(value):
            return [item for _, item in items_of(value)]
        if _has_own_attributes(value):
            return list(vars(value).values())
        return []

    def _link(self, original: Any, made: Any) -> None:
        """Make a copy refer to the copies of its parts."""
        if self._is_copied_whole(original):
            return
        if isinstance(original, dict | list) and not _holds_data(original):
            pairs = original.items() if isinstance(original, dict) else enumerate(original)
            for key, item in pairs:
                made[key] = self.copy_of(item)
        elif type(original) is types.SimpleNamespace:  # whose `__dict__` cannot be replaced
            vars(made).update(self._copied_attributes(original))
        elif _has_own_attributes(original):
            object.__setattr__(made, "__dict__", self._copied_attributes(original))

    def _copied_attributes(self, original: object) -> dict[str, Any]:
        return {name: self.copy_of(attribute) for name, attribute in vars(original).items()}


def _holds_data(container: Any) -> bool:
    """Tell whether a container is too long to hold helpers, whose items would need copies too."""
    if len(container) <= _MOST_HELPERS:
        return False
    [first] = items_of(container, most=1)
    return not isinstance(first.value, paddle.nn.Layer)


def _has_own_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, dict | list | set | deque | tuple)


def _may_keep_state(value: object, *, is_root: bool) -> bool:
    """Tell whether an object needs a copy. A library's, such as a tokenizer, does only if it draws random numbers."""
    if inspect.isroutine(value) or isinstance(value, type | types.ModuleType | functools.partial):
        return False
    is_users = author_of(type(value)) is Author.USER
    attributes = getattr(value, "__dict__", None)
    if attributes is None:
        return is_users and hasattr(value, "__slots__")
    if "callback_handler" in attributes:  # a trainer
        return False
    if is_root or is_users or isinstance(value, paddle.io.Dataset | types.SimpleNamespace):
        return True
    return any(isinstance(attribute, GENERATORS) for attribute in attributes.values())


@functools.cache
def _without_finalizer(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__slots__": (), "__del__": lambda _: None})
