"""Counts the long-lived parts of training's memory from the tensors themselves."""

import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.device import Device
from paddle_trainer.compat.parallel import gathered_parameters, gradients_of, weights_of
from paddle_trainer.compat.tensors import MemoryRange, allocated_range, element_range, local_part
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import Walker, attributes_of, container_base, few_values_of, items_of
from paddle_trainer.protocols import PaddleLayer, Tensor

_MOST_MODELS = 64  # in one list. A longer one is more likely a data set, too slow to search.
_LEAST_SHARE_OF_BUCKETS = 0.9  # the loader's thread may free a batch meanwhile

# By DataParallel wrapper, for as long as it lives.
_bucket_bytes: weakref.WeakKeyDictionary[PaddleLayer, int] = weakref.WeakKeyDictionary()


class Census(NamedTuple):
    """The bytes of each part that outlives a pass."""

    parameters: int
    gradients: int
    optimizer: int


class Tally:
    """Adds up the memory of tensors on one device. Shared memory counts once, in the first call that meets it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._counted_addresses: set[int] = set()

    def add(self, tensors: Iterable[Tensor | None]) -> int:
        """Count the whole allocations behind these tensors."""
        return self._add(tensors, allocated_range)

    def add_elements(self, tensors: Iterable[Tensor | None]) -> int:
        """Count only the tensors' own bytes, so that those which share a fused buffer each get their part of it."""
        return self._add(tensors, element_range)

    def _add(self, tensors: Iterable[Tensor | None], locate: Callable[[Tensor], MemoryRange]) -> int:
        total = 0
        for tensor in map(local_part, tensors):
            if tensor is None or not self._device.holds(tensor):
                continue
            address, size = locate(tensor)
            if address not in self._counted_addresses:
                self._counted_addresses.add(address)
                total += size
        return total


def allocation_of(tensor: Tensor, device: Device) -> MemoryRange:
    """Locate the allocation behind a tensor. Its address and size are 0 if it has none on this device."""
    local = local_part(tensor)
    if local is None or not device.holds(local):
        return MemoryRange(address=0, size=0)
    return allocated_range(local)


def held_models(trainer: object) -> list[PaddleLayer]:
    """List the models among a trainer's attributes: its own, its wrappers, a criterion, a reference model, teachers."""
    attributes = [value for _, value in attributes_of(trainer)]
    held = Walker().walk(attributes, lambda value: few_values_of(value, _MOST_MODELS), max_depth=1)
    return [value for value in held if isinstance(value, paddle.nn.Layer)]


def take_census(
    model: PaddleLayer,
    optimizer: object,
    device: Device,
    others: Iterable[PaddleLayer] = (),
    loose: Iterable[Tensor] = (),
) -> Census:
    """Count the parameters, gradients and optimizer state on a device.

    `optimizer` may be a list. `others` may repeat the model, or wrap it. `loose` parameters need be in no layer.
    """
    models = [model, *(other for other in others if other is not model)]
    with_repeats = chain(*(each.parameters() for each in models), loose)
    parameters = list({id(parameter): parameter for parameter in with_repeats}.values())
    counted_as_parameters = list(weights_of(parameters))
    for each in models:
        counted_as_parameters += [*each.buffers(), *gathered_parameters(each).values()]
    buckets = sum(_bucket_bytes.get(each, 0) for each in models)
    tally = Tally(device)
    return Census(
        parameters=tally.add(counted_as_parameters),
        gradients=tally.add(gradients_of(parameters)) + buckets,
        optimizer=tally.add(_optimizer_tensors(optimizer)),
    )


def _optimizer_tensors(optimizer: object) -> Iterable[Tensor]:
    """Find all that an optimizer holds, under any name: moments, master weights, and the state of those it wraps."""
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer]
    attributes = [value for each in optimizers for _, value in attributes_of(each)]
    held: Iterable[Any] = Walker().walk(attributes, _held_for_optimizer)
    return filter(is_tensor, held)


def _held_for_optimizer(value: object) -> list[object]:
    if is_tensor(value):
        return []
    if container_base(value):
        return [item for _, item in items_of(value)]
    if hasattr(type(value), "step") and hasattr(type(value), "clear_grad"):  # a wrapper need not inherit
        return [attribute for _, attribute in attributes_of(value)]
    return []


def notice_buckets(wrapper: PaddleLayer, left_over: Callable[[], int], device: Device) -> bool:
    """Tell whether the bytes that a pass has `left_over` are data parallel's buckets, which then count as gradients.

    It copies the gradients into buckets for the all-reduce, out of Python's sight. Some devices keep them, some do not.
    """
    if not isinstance(wrapper, paddle.DataParallel) or wrapper in _bucket_bytes or not wrapper.grad_need_sync:
        return False
    parameters = wrapper.parameters()
    if not Tally(device).add(gradients_of(parameters)):  # no backward has run yet
        return False
    size = Tally(device).add_elements(parameter for parameter in parameters if _is_bucketed(parameter))
    if left_over() < size * _LEAST_SHARE_OF_BUCKETS:
        size = 0
    _bucket_bytes[wrapper] = size
    return size > 0


def _is_bucketed(parameter: Tensor) -> bool:
    is_sparse = any(gradient is not None and gradient.is_selected_rows() for gradient in gradients_of([parameter]))
    return not (parameter.stop_gradient or is_sparse or getattr(parameter, "no_sync", False))
