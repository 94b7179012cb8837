"""Lets code run on objects as they were at some moment, and leave no mark on them."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import paddle

from paddle_trainer.compat.layer_state import own_buffers, own_parameters
from paddle_trainer.compat.storage import copy_on_host, storage_of
from paddle_trainer.compat.write_barrier import barrier
from paddle_trainer.levers.device_errors import followed_by
from paddle_trainer.protocols import PaddleLayer, Tensor

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


def _shallow_copy(value: object) -> object:
    if isinstance(value, GENERATORS):
        return copy.deepcopy(value)
    if isinstance(value, list | dict | set | deque):
        return copy.copy(value)
    return value


class AttributeSnapshot:
    """A copy of the attributes of some objects. Whoever refers to such an object can be made to see the copy."""

    def __init__(self, owners: Iterable[object], copy_of: Callable[[object], object] = _shallow_copy) -> None:
        self._owners = list(owners)
        self._copies = [{name: copy_of(value) for name, value in vars(owner).items()} for owner in self._owners]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the objects the copied attributes for a while. Whatever is assigned to them meanwhile is dropped."""
        originals = [vars(owner) for owner in self._owners]
        try:
            self._assign(map(dict, self._copies))
            yield
        finally:
            self._assign(originals)

    def _assign(self, attributes: Iterable[dict[str, object]]) -> None:
        for owner, own in zip(self._owners, attributes, strict=True):
            object.__setattr__(owner, "__dict__", own)


def settings_of(layers: list[PaddleLayer], *others: object) -> AttributeSnapshot:
    """Copy the settings of some layers and their configurations, such as which adapter is on, or whether dropout is."""
    configurations = [vars(layer).get("config") for layer in layers]
    owners = {}
    for owner in (*layers, *configurations, *others):
        if isinstance(getattr(owner, "__dict__", None), dict) and not isinstance(owner, paddle.Tensor):
            owners[id(owner)] = owner
    return AttributeSnapshot(owners.values())


def tensors_of(layers: list[PaddleLayer]) -> list[Tensor]:
    """List the layers' own parameters and buffers."""
    return [tensor for layer in layers for tensor in (*own_parameters(layer), *own_buffers(layer))]


class _SavedValues(NamedTuple):
    tensor: Tensor
    on_host: Tensor


class OverwrittenValues:
    """Keeps the earlier values of those tensors that are written in place, as batch norm's statistics are."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._unwritten = {storage_of(tensor): tensor for tensor in tensors}
        self._unwritten.pop(0, None)  # those that have no memory
        self._earlier: list[_SavedValues] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, save each tensor's values just before it is first written."""
        barrier.open(self._save)
        try:
            yield
        finally:
            barrier.close(self._save)

    def _save(self, target: Tensor) -> None:
        tensor = self._unwritten.pop(storage_of(target), None)
        if tensor is not None:
            self._earlier.append(_SavedValues(tensor, copy_on_host(tensor)))

    def restore(self) -> None:
        _write(self._earlier)

    @contextlib.contextmanager
    def taken_back(self) -> Iterator[None]:
        """Give the tensors their earlier values for a while."""
        current = [_SavedValues(saved.tensor, copy_on_host(saved.tensor)) for saved in self._earlier]
        self.restore()
        with followed_by(lambda: _write(current)):
            yield


def _write(values: list[_SavedValues]) -> None:
    for saved in values:
        saved.tensor.detach().copy_(saved.on_host, True)


@contextlib.contextmanager
def writes_undone(tensors: Iterable[Tensor]) -> Iterator[None]:
    """On leaving, undo whatever was written in place to these tensors."""
    overwritten = OverwrittenValues(tensors)
    with followed_by(overwritten.restore), overwritten.watching():
        yield
