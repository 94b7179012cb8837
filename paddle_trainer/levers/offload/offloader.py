"""Holds the tensors that are saved for backward, and moves the oldest to a store when asked.

It knows nothing of the model. A tensor comes back with the same bytes and strides, so the gradient is bit-identical.
"""

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cached_property, partial

import paddle

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.storage import Emptied, bytes_of, elements_used, flat_view, part_of, runs_forward, storage_of
from paddle_trainer.levers.offload.stores import Fetch, Store
from paddle_trainer.protocols import Tensor
from paddle_trainer.units import KIB

Kept = Callable[[], Tensor | None]  # gives a tensor again, outside the graph, or None if it has been overwritten

_SMALLEST = 2 * KIB  # below this, keeping track of a tensor takes as much memory as the tensor
_running: ContextVar["Offloader | None"] = ContextVar("offloader", default=None)


class _Saved(saved_tensors.Saved):
    """One tensor that is saved once, and may leave."""

    __slots__ = ("__weakref__", "block", "emptied", "size")

    def __init__(self, tensor: Tensor, by_operator: bool) -> None:
        super().__init__(tensor, by_operator)
        self.size = 0 if tensor.persistable else bytes_of(tensor)  # that moving it could free
        self.block: _Block | None = None
        self.emptied: Emptied | None = None  # while it is offloaded

    @property
    def is_overwritten(self) -> bool:
        return not self.emptied and super().is_overwritten

    @property
    def is_held_elsewhere(self) -> bool:
        """A PyLayer's caller may still use the object."""
        return sys.getrefcount(self.tensor) > 2  # the attribute, and the argument


class _Block:
    """The saved tensors that share one storage. Memory is freed only if they all leave."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.members: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._stored: tuple[Fetch, range, object] | None = None  # with the elements that it covers, and their type

    @property
    def can_leave(self) -> bool:
        return not any(
            each.is_held_elsewhere or storage_of(each.tensor) != self.address or each.is_overwritten
            for each in self.members
        )

    def leave(self, store: Store) -> int:
        """Gives the bytes that were stored."""
        members = sorted(self.members, key=lambda each: elements_used(each.tensor).start)
        first = members[0].tensor
        elements = range(elements_used(first).start, max(elements_used(each.tensor).stop for each in members))
        flat = flat_view(first, len(elements))
        self._stored = store.put(flat), elements, first.dtype
        for each in members:
            each.emptied = Emptied(each.tensor)
        return bytes_of(flat)

    @property
    def bytes_to_return(self) -> int:
        assert self._stored
        _, elements, dtype = self._stored
        return int(elements.stop * paddle.empty([0], dtype).element_size())

    def come_back(self) -> None:
        assert self._stored
        fetch, elements, dtype = self._stored
        storage = paddle.empty([elements.stop], dtype)  # an operator remembers where in it its tensor began
        fetch(part_of(storage, elements))
        self._stored = None
        for each in self.members:
            assert each.emptied
            each.emptied.refill(each.tensor, storage)
            each.emptied, each.version = None, each.tensor.inplace_version


class Offloader:
    """For one training step.

    `heard` gets the size of each tensor that is saved, and `make_room` the bytes that reading one will allocate.
    `lasting` gives the tensors that outlive the step, whose views are no use to move.
    """

    def __init__(
        self,
        lasting: Callable[[], Iterable[Tensor]],
        heard: Callable[[int], None],
        make_room: Callable[[int], None],
    ) -> None:
        self.moved_bytes = 0
        self.nanoseconds = 0  # of moving, both ways
        self._lasting = lasting
        self._heard = heard
        self._make_room = make_room
        self._autograd = saved_tensors.Autograd()
        self._new: list[weakref.ref[_Saved]] = []  # most steps move nothing, so blocks are made only when needed
        self._blocks: weakref.WeakValueDictionary[object, _Block] = weakref.WeakValueDictionary()  # the oldest first

    @contextlib.contextmanager
    def holding_saved_tensors(self) -> Iterator[None]:
        """Put it around forward and backward."""
        token = _running.set(self)
        try:
            with (
                saved_tensors.nestable(),
                self._autograd.followed(),
                saved_tensors.taken_over(self._pack, self._unpack, only_store=True),
            ):
                yield
        finally:
            _running.reset(token)

    def move_oldest(self, size: float, store: Store) -> bool:
        """Moves at least so many bytes, if there are that many. False if nothing could be moved."""
        self._sort_into_blocks()
        before = self.moved_bytes
        for key in list(self._blocks):
            if self.moved_bytes - before >= size:
                break
            block = self._blocks.get(key)
            if block and block.members and block.can_leave:
                with self._timed():
                    self.moved_bytes += block.leave(store)
                del self._blocks[key]
        return self.moved_bytes > before

    def keep(self, tensor: Tensor) -> Kept:
        saved = self._hold(tensor, by_operator=True)

        def read() -> Tensor | None:
            self._have_on_device(saved)
            return _unless_overwritten(saved)

        return read

    def _pack(self, tensor: object, by_operator: bool) -> _Saved | None:
        """A PyLayer may save a None."""
        return self._hold(tensor, by_operator) if isinstance(tensor, paddle.Tensor) else None

    def _hold(self, tensor: Tensor, by_operator: bool) -> _Saved:
        saved = _Saved(tensor, by_operator)
        if saved.size >= _SMALLEST:
            self._heard(saved.size)
            self._new.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: _Saved | None) -> Tensor | None:
        if saved is None:
            return None
        self._have_on_device(saved)
        tensor = saved.unpack()
        # Paddle keeps what an operator saved until the whole graph dies. A PyLayer may ask again, but lets go itself.
        if saved.by_operator and self._autograd.frees_graph:
            self._forget(saved)
        return tensor

    def _have_on_device(self, saved: _Saved) -> None:
        if saved.size < _SMALLEST:
            return
        if not saved.emptied:
            _held = saved.tensor  # so that it is not the one to leave
            self._make_room(0)
        elif saved.block:
            self._make_room(saved.block.bytes_to_return)
            with self._timed():
                saved.block.come_back()
            self._new += map(weakref.ref, saved.block.members)  # those that are needed later may leave again

    def _forget(self, saved: _Saved) -> None:
        if saved.block:
            saved.block.members.discard(saved)
        saved.block = None
        del saved.tensor

    @cached_property
    def _lasting_storages(self) -> set[int]:
        return {0, *map(storage_of, self._lasting())}

    def _sort_into_blocks(self) -> None:
        new, self._new = self._new, []
        device = current_device()
        for saved in filter(None, (reference() for reference in new)):
            if not hasattr(saved, "tensor"):
                continue
            address = storage_of(saved.tensor)
            if address not in self._lasting_storages and device.holds(saved.tensor) and runs_forward(saved.tensor):
                saved.block = self._blocks.setdefault((address, saved.tensor.dtype), _Block(address))
                saved.block.members.add(saved)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter_ns()
        yield
        self.nanoseconds += time.perf_counter_ns() - started


def kept(tensor: Tensor) -> Kept:
    """For what a lever keeps until backward. It may be offloaded meanwhile."""
    offloader = _running.get()
    if offloader:
        return offloader.keep(tensor)
    return partial(_unless_overwritten, saved_tensors.Saved(tensor, by_operator=True))


def _unless_overwritten(saved: saved_tensors.Saved) -> Tensor | None:
    return None if saved.is_overwritten else saved_tensors.alias(saved.tensor)
