"""Holds the tensors that are saved for backward, and moves the oldest to a store when asked.

It knows nothing of the model. A tensor comes back with the same bytes and strides, so the gradient is bit-identical.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import paddle

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.backward import BackwardTracker
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.link import Transfer
from paddle_trainer.compat.storage import (
    EmptiedTensor,
    bytes_of,
    elements_used,
    flat_view,
    is_reversed,
    slice_view,
    storage_of,
)
from paddle_trainer.levers.offload.stores import Store, Stored
from paddle_trainer.protocols import Tensor
from paddle_trainer.units import KIB

_SMALLEST = 2 * KIB  # below this, keeping track of a tensor takes as much memory as the tensor
_MANY = 1000
_current: ContextVar["Offloader | None"] = ContextVar("offloader", default=None)


class _Activation(saved_tensors.SavedTensor):
    """A tensor that is saved for backward, and may be offloaded."""

    __slots__ = ("__weakref__", "emptied", "is_retained", "size", "storage")

    def __init__(self, tensor: Tensor, by_operator: bool) -> None:
        super().__init__(tensor, by_operator)
        self.size = 0 if tensor.persistable else bytes_of(tensor)  # what moving it could free
        self.storage: _SharedStorage | None = None
        self.emptied: EmptiedTensor | None = None  # while it is offloaded
        self.is_retained = False  # Paddle holds on to what a backward with `retain_graph` has read

    @property
    def is_overwritten(self) -> bool:
        return not self.emptied and super().is_overwritten

    @property
    def is_held_elsewhere(self) -> bool:
        """Whether Paddle keeps its memory, or a PyLayer's caller may still use the object."""
        return self.is_retained or sys.getrefcount(self.tensor) > 2  # the attribute, and the argument

    def release(self) -> None:
        if self.storage:
            self.storage.members.discard(self)
        self.storage = None
        del self.tensor


class _StoredElements(NamedTuple):
    stored: Stored
    elements: range  # of the storage
    dtype: object
    element_size: int


class _SharedStorage:
    """The activations that are views of one storage. Memory is freed only if they all leave.

    Both ways have two steps, so that a copy can run beside the kernels: `copy_out` and `leave`, `copy_in` and `arrive`.
    """

    def __init__(self, address: int) -> None:
        self.address = address
        self.members: weakref.WeakSet[_Activation] = weakref.WeakSet()
        self.is_away = False
        self.copy: _StoredElements | None = None
        self.arriving: tuple[Tensor, Transfer] | None = None

    def add(self, activation: _Activation) -> None:
        self.members.add(activation)
        activation.storage = self
        self.copy = None  # the newcomer may lie outside it

    @property
    def can_leave(self) -> bool:
        for member in self.members:
            if member.is_held_elsewhere or storage_of(member.tensor) != self.address or member.is_overwritten:
                return False
        return bool(self.members)

    def copy_out(self, store: Store) -> int:
        """Copy the stretch that the members lie in to the store, unless that has begun, and return its size."""
        if self.copy is None:
            members = sorted(self.members, key=lambda member: elements_used(member.tensor).start)
            first = members[0].tensor
            end = max(elements_used(member.tensor).stop for member in members)
            elements = range(elements_used(first).start, end)
            stored = store.put(flat_view(first, len(elements)))
            self.copy = _StoredElements(stored, elements, first.dtype, first.element_size())
        return len(self.copy.elements) * self.copy.element_size

    def leave(self) -> int:
        """Let go of the memory, and return how much it takes to come back."""
        assert self.copy
        self.copy.stored.leaving.before_compute()
        self.is_away = True
        for member in self.members:
            member.emptied = EmptiedTensor(member.tensor)
        return self.copy.elements.stop * self.copy.element_size

    def copy_in(self) -> tuple[Tensor, Transfer]:
        assert self.copy
        if self.arriving is None:
            storage = paddle.empty([self.copy.elements.stop], self.copy.dtype)  # an operator remembers its offset
            self.arriving = storage, self.copy.stored.fetch(slice_view(storage, self.copy.elements))
        return self.arriving

    def turn_back(self) -> None:
        """Let go of what `copy_in` has allocated. The store still has the values."""
        _, transfer = self.copy_in()
        transfer.before_compute()
        self.arriving = None

    def arrive(self) -> None:
        storage, transfer = self.copy_in()
        transfer.before_compute()
        self.is_away = False
        self.copy = self.arriving = None
        for member in self.members:
            assert member.emptied
            member.emptied.refill(member.tensor, storage)
            member.emptied = None
            member.version = member.tensor.inplace_version


class Offloader:
    """Holds the activations of forward and backward passes.

    `lasting_tensors` gives those that outlive a pass, whose views are no use to move. `on_save` gets the size of each
    tensor that is saved. `make_room` gets the bytes that reading one is about to allocate, and returns how many more
    may be fetched ahead. If backward may come after the hooks have left, give a tracker that is at work until then.
    """

    def __init__(
        self,
        lasting_tensors: Callable[[], Iterable[Tensor]],
        on_save: Callable[[int], None],
        make_room: Callable[[int], float],
        backward: BackwardTracker | None = None,
    ) -> None:
        self.moved_bytes = 0  # in this pass
        self.nanoseconds = 0  # that the host has spent on moving them, both ways
        self.has_retained = False  # a graph, in this pass
        self._lasting_tensors = lasting_tensors
        self._lasting_addresses: set[int] | None = None
        self._on_save = on_save
        self._make_room = make_room
        self._backward = backward or BackwardTracker()
        self._tracking = contextlib.nullcontext if backward else self._backward.tracking
        # Most steps move nothing, so activations are sorted by their storages only when needed. The oldest come first.
        self._unsorted: list[weakref.ref[_Activation]] = []
        self._most_unsorted = _MANY
        self._storages: weakref.WeakValueDictionary[object, _SharedStorage] = weakref.WeakValueDictionary()
        self._away: dict[weakref.ref[_SharedStorage], int] = {}  # in the order of their leaving, with their sizes
        self._fetched_ahead: weakref.WeakSet[_SharedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def holding_saved_tensors(self) -> Iterator[None]:
        """Take over what is saved for backward. Put it around forward and backward."""
        outer = _current.get()
        _current.set(self)
        try:
            with (
                saved_tensors.nestable(),
                self._tracking(),
                saved_tensors.taken_over(self._pack, self._unpack, only_store=True),
            ):
                yield
        finally:
            _current.set(outer)  # `reset` would fail in another of asyncio's tasks

    @property
    def is_in_backward(self) -> bool:
        return self._backward.current is not None

    def begin_pass(self) -> None:
        """Count anew. What an earlier pass has saved stays in hand, as a GAN's generator needs it to."""
        self.moved_bytes = self.nanoseconds = 0
        self.has_retained = False
        self._lasting_addresses = None
        self._forget_the_dead()

    def move_oldest(self, size: float, store: Store) -> bool:
        """Move at least so many bytes, if there are that many. Return False if nothing could be moved."""
        if self._give_up_fetching_ahead():
            return True
        before = self.moved_bytes
        with self._timed():
            for key, storage in self._free_to_leave():
                self.moved_bytes += storage.copy_out(store)
                self._away[weakref.ref(storage)] = storage.leave()
                del self._storages[key]
                if self.moved_bytes - before >= size:
                    break
        return self.moved_bytes > before

    def copy_ahead(self, size: int, store: Store) -> None:
        """Start to copy so many of the bytes that would move next."""
        with self._timed():
            for _, storage in self._free_to_leave():
                size -= storage.copy_out(store)
                if size <= 0:
                    return

    def track(self, activation: _Activation) -> None:
        if activation.size >= _SMALLEST:
            self._on_save(activation.size)
            self._unsorted.append(weakref.ref(activation))
            if len(self._unsorted) > self._most_unsorted:  # a program may predict for ever, with no backward
                self._forget_the_dead()

    def have_on_device(self, activation: _Activation) -> None:
        if activation.size < _SMALLEST:
            return
        storage = activation.storage
        if storage is not None and storage.is_away:
            spare = self._fetch(storage)
        else:
            _in_use = activation.tensor  # so that it is not the one to leave
            spare = self._make_room(0)
        if self._away and spare > 0:
            self._fetch_ahead(spare)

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
        if activation.by_operator and backward:
            activation.is_retained = backward.retains_graph
            self.has_retained |= backward.retains_graph
            if not backward.retains_graph:
                activation.release()
        return tensor

    def _fetch(self, storage: _SharedStorage) -> float:
        size = self._away.pop(weakref.ref(storage), 0)
        self._fetched_ahead.discard(storage)
        spare = self._make_room(0 if storage.arriving else size)
        with self._timed():
            storage.arrive()
        self._unsorted += map(weakref.ref, storage.members)  # those that are needed later may leave again
        return spare

    def _fetch_ahead(self, spare: float) -> None:
        """Have up to `spare` bytes on their way. Backward reads first what left last."""
        with self._timed():
            for reference, size in reversed(self._away.items()):
                storage = reference()
                if storage is not None:
                    spare -= size
                    if spare < 0:
                        return
                    storage.copy_in()
                    self._fetched_ahead.add(storage)

    def _give_up_fetching_ahead(self) -> bool:
        had_any = bool(self._fetched_ahead)
        while self._fetched_ahead:
            self._fetched_ahead.pop().turn_back()
        return had_any

    def _free_to_leave(self) -> Iterator[tuple[object, _SharedStorage]]:
        """Yield the storages that can leave, with their keys, the oldest first."""
        self._sort_by_storage()
        for key in list(self._storages):
            storage = self._storages.get(key)
            if storage and storage.can_leave:
                yield key, storage

    def _sort_by_storage(self) -> None:
        if self._lasting_addresses is None:
            self._lasting_addresses = {0, *map(storage_of, self._lasting_tensors())}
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
                self._storages.setdefault((address, tensor.dtype), _SharedStorage(address)).add(activation)

    def _forget_the_dead(self) -> None:
        self._unsorted = [reference for reference in self._unsorted if reference() is not None]
        self._away = {reference: size for reference, size in self._away.items() if reference() is not None}
        self._most_unsorted = _MANY + 2 * len(self._unsorted)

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
