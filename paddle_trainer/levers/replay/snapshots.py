"""Lets code run on objects as they were at some moment, and leave no mark on them."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import paddle

from paddle_trainer.compat.storage import copy_on_host, storage_of
from paddle_trainer.compat.write_barrier import barrier
from paddle_trainer.levers.device_errors import followed_by
from paddle_trainer.protocols import Layer, Tensor

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def _shallow_copy(value: object) -> object:
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


class Attributes:
    """A copy of the attributes of some objects. Whoever refers to such an object can be made to see the copy."""

    def __init__(self, owners: Iterable[object], copy_of: Callable[[object], object] = _shallow_copy) -> None:
        self._copies = [(owner, {name: copy_of(value) for name, value in vars(owner).items()}) for owner in owners]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        originals = [vars(owner) for owner, _ in self._copies]
        try:
            for owner, attributes in self._copies:
                object.__setattr__(owner, "__dict__", dict(attributes))
            yield
        finally:
            for (owner, _), original in zip(self._copies, originals, strict=True):
                object.__setattr__(owner, "__dict__", original)


def settings_of(layers: list[Layer], *others: object) -> Attributes:
    """Of some layers and their configurations, such as which adapter is on, or whether dropout is."""
    owners = (*layers, *(vars(layer).get("config") for layer in layers), *others)
    has_attributes = (each for each in owners if isinstance(getattr(each, "__dict__", None), dict))
    return Attributes({id(each): each for each in has_attributes if not isinstance(each, paddle.Tensor)}.values())


def tensors_of(layers: list[Layer]) -> list[Tensor]:
    tables = (table for layer in layers for table in (layer._parameters, layer._buffers))
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


class Overwritten:
    """The values that some tensors had, for those that are written in place, as batch norm's statistics are."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._unwritten = {storage: tensor for tensor in tensors if (storage := storage_of(tensor))}
        self._earlier: list[tuple[Tensor, Tensor]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        barrier.open(self._save)
        try:
            yield
        finally:
            barrier.close(self._save)

    def _save(self, target: Tensor) -> None:
        if (tensor := self._unwritten.pop(storage_of(target), None)) is not None:
            self._earlier.append((tensor, copy_on_host(tensor)))

    def restore(self) -> None:
        _write(self._earlier)

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """Inside, the tensors have their earlier values."""
        current = [(tensor, copy_on_host(tensor)) for tensor, _ in self._earlier]
        self.restore()
        with followed_by(lambda: _write(current)):
            yield


def _write(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, values in pairs:
        tensor.detach().copy_(values, True)


@contextlib.contextmanager
def writes_undone(tensors: Iterable[Tensor]) -> Iterator[None]:
    overwritten = Overwritten(tensors)
    with followed_by(overwritten.restore), overwritten.watching():
        yield
