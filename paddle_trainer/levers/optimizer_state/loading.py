"""Keeps an optimizer's state on the host while a checkpoint is loaded or saved."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from paddle_trainer.compat import optimizer_state as state
from paddle_trainer.compat.communication import around_collectives
from paddle_trainer.compat.device import is_on_host, is_pinned
from paddle_trainer.compat.link import empty_on_host
from paddle_trainer.compat.patching import Role, Subscriber, muted
from paddle_trainer.compat.storage import bytes_of, copy_on_host, second_handle
from paddle_trainer.levers.optimizer_state.pieces import check_host_room, move_to_device, move_to_host
from paddle_trainer.nesting import leaves, map_leaves, tensors_in
from paddle_trainer.protocols import Call, Tensor


class StateLoader:
    """Finds the state in what a file holds, at any depth. All else in the file goes where it always does."""

    def __init__(self, subscriber: Subscriber, must_leave: Callable[[int], bool]) -> None:
        self._must_leave = must_leave
        self._arrays: set[int] = set()  # the ids of the state's, in the file that is being loaded
        self._bytes = 0
        self._is_leaving: bool | None = None  # until the first is made a tensor
        state.FILE_READ.add(subscriber, self._find_state)
        state.LOAD_ARRAY.add(subscriber, self._load_array)
        state.LOAD_INTO.add(subscriber, _load_into)

    def _find_state(self, call: Call, content: object) -> object:
        content = call(content)
        arrays = [leaf for leaf in leaves(list(state.saved_state_in(content))) if isinstance(leaf, np.ndarray)]
        self._arrays = {id(array) for array in arrays if array.size > 1}
        self._bytes = sum(array.nbytes for array in arrays)
        self._is_leaving = None
        return content

    def _load_array(self, call: Call, saved: Any, return_numpy: bool) -> object:
        array = saved[1] if isinstance(saved, tuple) else saved  # after its name
        is_state = id(array) in self._arrays
        self._arrays.discard(id(array))  # another array may get that id
        if return_numpy or not is_state or not state.computes_on_device():
            return call(saved, return_numpy)
        if self._is_leaving is None:
            self._is_leaving = self._must_leave(self._bytes)
        if not self._is_leaving:
            return call(saved, return_numpy)
        check_host_room(array.nbytes)
        with state.tensors_made_on_host():
            return call(saved, return_numpy)


def _load_into(load: Call, *args: object, **kwargs: object) -> object:
    """Paddle's loader writes through views, and a view of a pinned tensor is one of a copy. An update pins it again."""
    if not state.computes_on_device():
        return load(*args, **kwargs)
    arguments = state.loading_arguments(args, kwargs)
    for target in filter(is_pinned, state.targets_in(arguments["state_dict"])):
        state.swap_memory(target, copy_on_host(target))
    return load(**arguments)


@contextlib.contextmanager
def loading_to_host() -> Iterator[None]:
    """For upstream's loaders, which copy the state to the device, or make room there for what another rank sends."""
    with (
        state.EMPTY.subscribed(_empty_on_host),
        state.COPY_TO_PLACE.subscribed(_copy_on_host),
        around_collectives(_through_device),
    ):
        yield


@contextlib.contextmanager
def saving_from_host() -> Iterator[None]:
    """For upstream's savers, which take the state to be on the device."""
    with state.PIN.subscribed(_pinned_copy), around_collectives(_through_device):
        yield


def _pinned_copy(pin: Call, tensor: Tensor, *args: object, **kwargs: object) -> object:
    """A saver that goes on in the background must not see the next update."""
    if not is_on_host(tensor):
        return pin(tensor, *args, **kwargs)
    check_host_room(bytes_of(tensor))
    copy = empty_on_host(list(tensor.shape), tensor.dtype)
    copy.copy_(second_handle(tensor), True)
    return copy


def _is_like_state(tensor: Tensor) -> bool:
    return math.prod(tensor.shape) > 1 and bool(paddle.is_floating_point(tensor))


def _empty_on_host(empty: Call, *args: object, **kwargs: object) -> object:
    tensor = empty(*args, **kwargs)
    if _is_like_state(tensor):
        move_to_host(tensor)
    return tensor


def _copy_on_host(copy_to: Call, tensor: Tensor, place: object, blocking: bool) -> object:
    if not (_is_like_state(tensor) and is_on_host(tensor)):
        return copy_to(tensor, place, blocking)
    check_host_room(bytes_of(tensor))
    return copy_to(tensor, paddle.CPUPlace(), True)


def _through_device(collective: Call, group: Any, *args: object, **kwargs: object) -> object:
    """Have a tensor on the host visit the device for the collective that it is given to."""
    on_host = [tensor for tensor in tensors_in(args) if state.is_flat(tensor) and is_on_host(tensor)]
    if not on_host or group.name() == "GLOO":
        return collective(group, *args, **kwargs)
    copies = {id(tensor): second_handle(tensor) for tensor in on_host}
    with muted(Role.FITTING):
        for copy in copies.values():
            move_to_device(copy)
    task = collective(group, *map_leaves(lambda leaf: copies.get(id(leaf), leaf), args), **kwargs)
    if task is not None:
        task.wait()
    for tensor in on_host:
        second_handle(tensor).copy_(copies[id(tensor)], True)
    return task
