"""Holds the tensors that are saved for backward, and moves the oldest to a store when asked.

It knows nothing of the model. A tensor comes back with the same bytes and strides, so the gradient is bit-identical.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

import paddle

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.backward import BackwardTracker
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.storage import (
    EmptiedTensor,
    bytes_of,
    elements_used,
    flat_view,
    is_reversed,
    slice_view,
    storage_of,
)
from paddle_trainer.levers.offload.stores import Fetch, Store
from paddle_trainer.protocols import Tensor
from paddle_trainer.units import KIB

_SMALLEST = 2 * KIB  # below this, keeping track of a tensor takes as much memory as the tensor
_current: ContextVar["Offloader | None"] = ContextVar("offloader", default=None)


class _Activation(saved_tensors.SavedTensor):
    """A tensor that is saved for backward, and may be offloaded."""

    __slots__ = ("__weakref__", "emptied", "size", "storage")

    def __init__(self, tensor: Tensor, by_operator: bool) -> None:
        super().__init__(tensor, by_operator)
        self.size = 0 if tensor.persistable else bytes_of(tensor)  # what moving it could free
        self.storage: _SharedStorage | None = None
        self.emptied: EmptiedTensor | None = None  # while it is offloaded

    @property
    def is_overwritten(self) -> bool:
        return not self.emptied and super().is_overwritten

    @property
    def is_held_elsewhere(self) -> bool:
        """Whether a PyLayer's caller may still use the object."""
        return sys.getrefcount(self.tensor) > 2  # the attribute, and the argument

    def release(self) -> None:
        if self.storage:
            self.storage.members.discard(self)
        self.storage = None
        del self.tensor


class _StoredElements(NamedTuple):
    fetch: Fetch
    elements: range  # of the storage
    dtype: object
    element_size: int


class _SharedStorage:
    """The activations that are views of one storage. Memory is freed only if they all leave."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.members: weakref.WeakSet[_Activation] = weakref.WeakSet()
        self.stored: _StoredElements | None = None

    @property
    def can_leave(self) -> bool:
        for member in self.members:
            if member.is_held_elsewhere or storage_of(member.tensor) != self.address or member.is_overwritten:
                return False
        return bool(self.members)

    def offload(self, store: Store) -> int:
        """Move the stretch that the members lie in to the store, and return its size."""
        members = sorted(self.members, key=lambda member: elements_used(member.tensor).start)
        first = members[0].tensor
        end = max(elements_used(member.tensor).stop for member in members)
        elements = range(elements_used(first).start, end)
        flat = flat_view(first, len(elements))
        self.stored = _StoredElements(store.put(flat), elements, first.dtype, first.element_size())
        for member in members:
            member.emptied = EmptiedTensor(member.tensor)
        return bytes_of(flat)

    def fetch(self, stored: _StoredElements) -> None:
        storage = paddle.empty([stored.elements.stop], stored.dtype)  # an operator remembers where its tensor began
        stored.fetch(slice_view(storage, stored.elements))
        self.stored = None
        for member in self.members:
            assert member.emptied
            member.emptied.refill(member.tensor, storage)
            member.emptied = None
            member.version = member.tensor.inplace_version


class Offloader:
    """Holds the activations of one forward and backward pass.

    `lasting_tensors` gives those that outlive the pass, whose views are no use to move. `on_save` gets the size of each
    tensor that is saved, and `make_room` the bytes that reading one is about to allocate.
    """

    def __init__(
        self,
        lasting_tensors: Callable[[], Iterable[Tensor]],
        on_save: Callable[[int], None],
        make_room: Callable[[int], None],
    ) -> None:
        self.moved_bytes = 0
        self.nanoseconds = 0  # of moving, both ways
        self._lasting_tensors = lasting_tensors
        self._on_save = on_save
        self._make_room = make_room
        self._backward = BackwardTracker()
        # Most steps move nothing, so activations are sorted by their storages only when needed. The oldest come first.
        self._unsorted: list[weakref.ref[_Activation]] = []
        self._storages: weakref.WeakValueDictionary[object, _SharedStorage] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def holding_saved_tensors(self) -> Iterator[None]:
        """Take over what is saved for backward. Put it around forward and backward."""
        token = _current.set(self)
        try:
            with (
                saved_tensors.nestable(),
                self._backward.tracking(),
                saved_tensors.taken_over(self._pack, self._unpack, only_store=True),
            ):
                yield
        finally:
            _current.reset(token)

    def move_oldest(self, size: float, store: Store) -> bool:
        """Move at least so many bytes, if there are that many. Return False if nothing could be moved."""
        self._sort_by_storage()
        before = self.moved_bytes
        for key in list(self._storages):
            if self.moved_bytes - before >= size:
                break
            storage = self._storages.get(key)
            if storage and storage.can_leave:
                with self._timed():
                    self.moved_bytes += storage.offload(store)
                del self._storages[key]
        return self.moved_bytes > before

    def track(self, activation: _Activation) -> None:
        if activation.size >= _SMALLEST:
            self._on_save(activation.size)
            self._unsorted.append(weakref.ref(activation))

    def have_on_device(self, activation: _Activation) -> None:
        if activation.size < _SMALLEST:
            return
        storage = activation.storage
        if storage is None or storage.stored is None:
            _in_use = activation.tensor  # so that it is not the one to leave
            self._make_room(0)
            return
        self._make_room(storage.stored.elements.stop * storage.stored.element_size)
        with self._timed():
            storage.fetch(storage.stored)
        self._unsorted += map(weakref.ref, storage.members)  # those that are needed later may leave again

    def _pack(self, tensor: object, by_operator: bool) -> _Activation | None:
        if not isinstance(tensor, paddle.Tensor):  # a PyLayer may save a None
            return None
        activation = _Activation(tensor, by_operator)
        self.track(activation)
        return activation

    def _unpack(self, activation: _Activation | None) -> Tensor | None:
        if activation is None:
            return None
        self.have_on_device(activation)
        tensor = activation.unpack()
        # Paddle keeps what an operator saved until the whole graph dies. A PyLayer may ask again, but lets go itself.
        backward = self._backward.current
        if activation.by_operator and backward and not backward.retains_graph:
            activation.release()
        return tensor

    @cached_property
    def _lasting_addresses(self) -> set[int]:
        return {0, *map(storage_of, self._lasting_tensors())}

    def _sort_by_storage(self) -> None:
        unsorted = self._unsorted
        self._unsorted = []
        device = current_device()
        for reference in unsorted:
            activation = reference()
            if activation is None or not hasattr(activation, "tensor"):
                continue
            tensor = activation.tensor
            address = storage_of(tensor)
            if address not in self._lasting_addresses and device.holds(tensor) and not is_reversed(tensor):
                activation.storage = self._storages.setdefault((address, tensor.dtype), _SharedStorage(address))
                activation.storage.members.add(activation)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter_ns()
        yield
        self.nanoseconds += time.perf_counter_ns() - started


class KeptTensor:
    """A tensor that another lever keeps until backward. If an offloader is at work, it may be offloaded meanwhile."""

    def __init__(self, tensor: Tensor) -> None:
        self._activation = _Activation(tensor, by_operator=True)
        self._stop_gradient = tensor.stop_gradient
        self._offloader = _current.get()
        if self._offloader:
            self._offloader.track(self._activation)

    def read(self) -> Tensor | None:
        """Return the tensor outside any graph, or None if it has been overwritten."""
        if self._offloader:
            self._offloader.have_on_device(self._activation)
        if self._activation.is_overwritten:
            return None
        tensor = saved_tensors.alias(self._activation.tensor)
        tensor.stop_gradient = self._stop_gradient  # a PyLayer may go by it
        return tensor
