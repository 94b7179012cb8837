"""Counts the long-lived parts of training's memory from the tensors themselves."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import paddle

from paddle_trainer.compat.device import Device
from paddle_trainer.compat.parallel import gathered_parameters, gradients_of, weights_of
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Layer, Tensor

_MOST_MODELS = 64  # in one list. A longer one is more likely a data set, too slow to search.
_LEAST_SHARE_OF_BUCKETS = 0.9  # the loader's thread may free a batch meanwhile

# By DataParallel wrapper, for as long as it lives.
_kept_buckets: "weakref.WeakKeyDictionary[Layer, int]" = weakref.WeakKeyDictionary()


class Census(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int


class Tally:
    """Adds up the allocations behind tensors on one device. Each counts once, in the first call that meets it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._seen: set[int] = set()

    def add(self, tensors: Iterable[Tensor | None]) -> int:
        return self._add(tensors, _allocation)

    def add_elements(self, tensors: Iterable[Tensor | None]) -> int:
        """Only the tensors' own bytes, so that those which share a fused buffer each get their part of it."""
        return self._add(tensors, _elements)

    def _add(self, tensors: Iterable[Tensor | None], locate: Callable[[Tensor], tuple[int, int]]) -> int:
        total = 0
        for tensor in map(_local_part, tensors):
            if tensor is None or not self._device.holds(tensor):
                continue
            address, size = locate(tensor)
            if address not in self._seen:
                self._seen.add(address)
                total += size
        return total


def allocation_of(tensor: Tensor, device: Device) -> tuple[int, int]:
    """Its address and its bytes, or zeros if it has none there."""
    local = _local_part(tensor)
    return _allocation(local) if local is not None and device.holds(local) else (0, 0)


def _local_part(tensor: Tensor | None) -> Tensor | None:
    """The tensor itself or, under auto parallel, this rank's piece of it. None if it is freed, or COO or CSR."""
    if tensor is None or not tensor._is_initialized():
        return None
    if tensor.is_dense() or tensor.is_selected_rows():
        return tensor
    return _local_part(tensor._local_value()) if tensor.is_dist() else None


def _allocation(tensor: Tensor) -> tuple[int, int]:
    """Views and fused buffers share one allocation, which on a device is also rounded up."""
    if tensor.is_dense() and hasattr(tensor, "_holder_size"):
        return tensor.data_ptr() - tensor._offset(), tensor._holder_size()
    return _elements(tensor)


def _elements(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_dense():
        return tensor.data_ptr(), math.prod(tensor.shape) * tensor.element_size()
    rows = tensor.get_selected_rows().get_tensor()  # the gradient of a sparse embedding
    return rows._ptr(), rows._numel() * tensor.element_size()


def held_models(trainer: object) -> list[Layer]:
    """Every model among a trainer's attributes: its own, its wrappers, a criterion, a reference model, teachers."""
    found = {id(model): model for value in list(vars(trainer).values()) for model in _models_in(value)}
    return list(found.values())


def _models_in(value: object) -> Iterator[Layer]:
    if isinstance(value, paddle.nn.Layer):
        yield value
    elif isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        yield from (item for item in islice(items, _MOST_MODELS) if isinstance(item, paddle.nn.Layer))


def take_census(
    model: Layer, optimizer: object, device: Device, others: Iterable[Layer] = (), loose: Iterable[Tensor] = ()
) -> Census:
    """`optimizer` may be a list. `others` may repeat the model, or wrap it. `loose` parameters need be in no layer."""
    tally = Tally(device)
    models = [model, *(other for other in others if other is not model)]
    parameters = list({id(each): each for each in chain(*(model.parameters() for model in models), loose)}.values())
    extras = (tensor for each in models for tensor in (*each.buffers(), *gathered_parameters(each).values()))
    return Census(
        parameters=tally.add(weights_of(parameters)) + tally.add(extras),
        gradients=tally.add(gradients_of(parameters)) + sum(_kept_buckets.get(each, 0) for each in models),
        optimizer=tally.add(_optimizer_tensors(optimizer, set())),
    )


def notice_buckets(wrapper: Layer, left_over: Callable[[], int], device: Device) -> bool:
    """Whether the bytes that a pass has just `left_over` are data parallel's buckets. From then on they are gradients.

    It copies the gradients into buckets for the all-reduce, out of Python's sight. Some devices keep them, some do not.
    """
    if not isinstance(wrapper, paddle.DataParallel) or wrapper in _kept_buckets or not wrapper.grad_need_sync:
        return False
    parameters = wrapper.parameters()
    if not Tally(device).add(gradients_of(parameters)):  # no backward has run yet
        return False
    size = Tally(device).add_elements(each for each in parameters if _is_bucketed(each))
    _kept_buckets[wrapper] = size if left_over() >= size * _LEAST_SHARE_OF_BUCKETS else 0
    return _kept_buckets[wrapper] > 0


def _is_bucketed(parameter: Tensor) -> bool:
    gradient = parameter._grad_ivar()
    is_sparse = gradient is not None and gradient.is_selected_rows()
    return not (parameter.stop_gradient or is_sparse or getattr(parameter, "no_sync", False))


def _optimizer_tensors(optimizer: object, visited: set[int]) -> Iterator[Tensor]:
    """Whatever it holds, under any name: moments, master weights, and the state of optimizers that it wraps."""
    if optimizer is None or id(optimizer) in visited:
        return
    visited.add(id(optimizer))
    for value in optimizer if isinstance(optimizer, list) else list(getattr(optimizer, "__dict__", {}).values()):
        if isinstance(optimizer, list) or (hasattr(type(value), "step") and hasattr(type(value), "clear_grad")):
            yield from _optimizer_tensors(value, visited)
        else:
            yield from tensors_in(value)
