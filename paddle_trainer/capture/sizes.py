"""Measures how much memory Python objects hold, in tensors on the device and on the host."""

import array
import gc
import io
import mmap
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.capture.census import allocation_of
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.pictures import pixel_bytes
from paddle_trainer.compat.tensors import has_graph, is_parameter
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import CONTAINERS, Walker, class_attribute, referents_of

_SIZED_BY_PYTHON = (str, bytes, bytearray, array.array, io.BytesIO, int, float, *CONTAINERS)
# Whoever refers to one of these is not the reason that it is alive.
_SHARED = (type, types.ModuleType, types.CodeType, paddle.nn.Layer, paddle.optimizer.Optimizer, paddle.io.Dataset)


class HeldMemory(NamedTuple):
    """The bytes that some objects keep alive."""

    tensors: int  # on the device
    host: int  # all else
    with_graphs: tuple[Any, ...] = ()  # tensors that have one: at most one for each of the objects


def estimate_held_memory(
    sample: list[Any], count: int, device: Device, most_objects: int, containers: Iterable[object] = ()
) -> HeldMemory:
    """Estimate what `count` items hold from a sample of them. Memory that several of them share counts once.

    An item may lead back to its `containers`, as an exception does through its frames. The others are not its own.
    """
    walker = Walker()
    for _ in walker.walk(containers, lambda _: ()):
        pass
    addresses: set[int] = set()
    sizes: list[HeldMemory] = []
    for item in sample:
        # One item may use up only half of what is left, so that another can be compared with it.
        held = list(walker.walk([item], _held_by, most_objects=most_objects - most_objects // 2))
        most_objects -= walker.objects_taken
        if walker.was_cut_short and len(sizes) >= 2:
            break
        sizes.append(_memory_of(held, device, addresses))
    return HeldMemory(
        tensors=_extrapolate([size.tensors for size in sizes], count),
        host=_extrapolate([size.host for size in sizes], count),
        with_graphs=tuple(tensor for size in sizes for tensor in size.with_graphs),
    )


def _extrapolate(sizes: list[int], count: int) -> int:
    """Sum the sizes of `count` items. The largest may be one of a kind, so it stands for no unmeasured item."""
    if len(sizes) < 2:
        return sum(sizes)
    if len(sizes) > 2:  # the first has been charged for all that the items share
        sizes = [min(sizes[0], max(sizes[1:])), *sizes[1:]]
    usual = (sum(sizes) - max(sizes)) / (len(sizes) - 1)
    return sum(sizes) + round(usual * (count - len(sizes)))


def _held_by(value: Any) -> list[object]:
    if is_tensor(value) or issubclass(type(value), _SHARED):
        return []
    if issubclass(type(value), np.ndarray):
        return [np.ndarray.base.__get__(value)]
    return referents_of(value)


def _memory_of(values: list[Any], device: Device, counted_addresses: set[int]) -> HeldMemory:
    """Add up the objects' own memory, without that of what they hold."""
    on_device = on_host = 0
    with_graphs = []
    for value in values:
        if not is_tensor(value):
            on_host += _own_size(value)
        elif not is_parameter(value):
            on_device += _uncounted_bytes(value, device, counted_addresses)
            if not device.is_cpu:
                on_host += _uncounted_bytes(value, Device("cpu"), counted_addresses)
            if has_graph(value):
                with_graphs.append(value)
    return HeldMemory(on_device, on_host, tuple(with_graphs[:1]))


def _uncounted_bytes(tensor: Any, device: Device, counted_addresses: set[int]) -> int:
    address, size = allocation_of(tensor, device)
    if not size or address in counted_addresses:
        return 0
    counted_addresses.add(address)
    return size


def _own_size(value: Any) -> int:
    kind = type(value)
    if issubclass(kind, _SHARED):
        return 0
    if issubclass(kind, np.ndarray):
        return _own_size_of_array(value)
    for base in _SIZED_BY_PYTHON:
        if kind is base:
            return sys.getsizeof(value)
        if issubclass(kind, base):
            return int(base.__sizeof__(value))
    # Not `object.__sizeof__`: it reads a count of items that generators, coroutines and frames do not have.
    return int(class_attribute(kind, "__basicsize__")) + pixel_bytes(value)


def _own_size_of_array(values: Any) -> int:
    # A view may repeat its base any number of times, and a mapped file is on disk. But an array that Paddle made has
    # its memory in a base that cannot be measured, so the array counts in its place.
    base = np.ndarray.base.__get__(values)
    if issubclass(type(base), np.ndarray | bytes | bytearray | mmap.mmap) or gc.is_tracked(base):
        return 0
    return int(np.ndarray.nbytes.__get__(values))
