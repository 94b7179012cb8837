"""Counts the long-lived parts of training's memory from the tensors themselves."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import paddle

from paddle_trainer.capture.device import Device


class Census(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int


def tensors_in(value: object) -> Iterator[paddle.Tensor]:
    """Every tensor in nested mappings, lists and tuples."""
    if isinstance(value, paddle.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class Tally:
    """Adds up the allocations behind tensors on one device. Each counts once, in the first call that meets it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._seen: set[int] = set()

    def add(self, tensors: Iterable[paddle.Tensor | None]) -> int:
        total = 0
        for tensor in map(_dense_part, tensors):
            if tensor is None or not self._device.holds(tensor):
                continue
            address, size = _allocation(tensor)
            if address not in self._seen:
                self._seen.add(address)
                total += size
        return total


def _dense_part(tensor: paddle.Tensor | None) -> paddle.Tensor | None:
    """The tensor itself or, under auto parallel, this rank's piece of it. None if it is freed or sparse."""
    if tensor is None or not tensor._is_initialized():
        return None
    if tensor.is_dense():
        return tensor
    return _dense_part(tensor._local_value()) if tensor.is_dist() else None


def _allocation(tensor: paddle.Tensor) -> tuple[int, int]:
    """Views and fused buffers share one allocation, which on a device is also rounded up."""
    if hasattr(tensor, "_holder_size"):
        return tensor.data_ptr() - tensor._offset(), tensor._holder_size()
    return tensor.data_ptr(), math.prod(tensor.shape) * tensor.element_size()


def take_census(model: paddle.nn.Layer, optimizer: object, device: Device) -> Census:
    tally = Tally(device)
    parameters = model.parameters()
    return Census(
        parameters=tally.add(_weights(parameters)) + tally.add(model.buffers()),
        gradients=tally.add(_gradients(parameters)),
        optimizer=tally.add(_optimizer_tensors(optimizer, set())),
    )


def _weights(parameters: list[paddle.Tensor]) -> Iterator[paddle.Tensor | None]:
    for parameter in parameters:
        yield parameter
        yield getattr(parameter, "fw_storage", None)  # sharding stage 3 frees a parameter, and keeps its shard here


def _gradients(parameters: list[paddle.Tensor]) -> Iterator[paddle.Tensor | None]:
    for parameter in parameters:
        yield parameter._grad_ivar()
        yield getattr(parameter, "main_grad", None)
        yield getattr(parameter, "bw_storage", None)  # the shard under stage 3


def _optimizer_tensors(optimizer: Any, visited: set[int]) -> Iterator[paddle.Tensor]:
    """Whatever it holds, under any name: moments, master weights, and the state of optimizers that it wraps."""
    if optimizer is None or id(optimizer) in visited:
        return
    visited.add(id(optimizer))
    for value in list(getattr(optimizer, "__dict__", {}).values()):
        if hasattr(type(value), "step") and hasattr(type(value), "clear_grad"):
            yield from _optimizer_tensors(value, visited)
        else:
            yield from tensors_in(value)
