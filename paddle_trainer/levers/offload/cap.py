"""Keeps a pass under a limit while it runs.

Paddle tells nobody before it runs out of memory. So the level is read wherever Python gets a turn: when a tensor is
saved or fetched, and around the operators that can make a large one. Room is kept free for what happens in between.

When the device is nearly full, each of these is tried in turn:

1. The allocator gives back its cache.
2. The oldest saved tensors are offloaded.
3. `MemoryError` is raised, if the caller can run the work again in a lighter way.
4. The optimizer's state is offloaded.
5. `MemoryError` is raised, if the tensors that must stay exceed a budget.

Offloading turns the allocator's cache off, since a small tensor that is cut from a large free chunk would keep all of
it from going back to the device. But then each free waits for the device, and no copy can run beside a kernel. So once
a pass has had room to spare, the next keeps the cache, and offloads early enough to leave room for its gaps.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat import link, saved_tensors
from paddle_trainer.compat.backward import ErrorRelay
from paddle_trainer.compat.device import can_stop_caching, is_caching
from paddle_trainer.compat.errors import is_out_of_memory, requested_bytes
from paddle_trainer.compat.growing_operators import Args, DemandOf, Kwargs, watch_operators
from paddle_trainer.compat.layer_state import tree
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.host.limits import host_limits, own_memory, rlimits
from paddle_trainer.host.resident import HEAP_BYTES, keep_large_blocks_out_of_the_heap, resident_bytes, trim_heap
from paddle_trainer.language import joined, tr
from paddle_trainer.levers.device_errors import CachingOff
from paddle_trainer.levers.memory_errors import memory_error
from paddle_trainer.levers.offload.lever import BESIDE_A_CACHE, SPARE, TEMPORARIES
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.levers.offload.stores import FileStore, HostStore, Store
from paddle_trainer.levers.replay.snapshots import tensors_of
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, PaddleLayer, Tensor


@dataclass(frozen=True)
class Ceiling:
    """The memory that a pass must stay under."""

    bytes: float  # infinite on a device that does not tell its size
    overhead: int  # of those, what is not Paddle's: a CUDA context or, on a CPU, Python and its libraries
    is_budget: bool  # if not, it is all that there is, and the device itself says when it is full


@dataclass
class _CappedPass:
    """What the cap knows of the current pass."""

    trains: bool = False
    promised: int = 0  # bytes of tensors that a forecast says will fit
    tensors_before: int = 0
    store: Store | None = None  # None if nothing may be offloaded
    largest: int = 0  # tensor so far
    largest_before: int = 0  # tensor of the pass before
    workspace: int = 0  # the largest of an operator so far
    safe_count: float = -math.inf  # while the allocator's count stays below this, there is room
    is_full: bool = False  # with nothing left to move
    keeps_cache: bool = False  # while it offloads
    has_released: bool = False  # the allocator's cache


class Cap:
    """Keeps the passes of one run of training or evaluation under a ceiling.

    On a CPU, offloaded tensors go to a file in `folder`. `program_state` has other objects that outlive a pass. The
    layers and tensors among them are never offloaded. `offload_state` moves the optimizer's state off the device, and
    returns whether any has left. `on_failure` hears of an error that nothing could prevent.
    """

    def __init__(
        self,
        model: PaddleLayer | None,
        ceiling: Ceiling,
        *,
        folder: Path,
        program_state: Collection[object] = (),
        offload_state: Callable[[], bool] = lambda: False,
        on_failure: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        self.offloader: Offloader | None = None  # of the last pass
        self.errors = ErrorRelay()
        self._model = model
        self._ceiling = ceiling
        self._folder = folder
        self._program_state = program_state
        self._offload_state = offload_state
        self._on_failure = on_failure
        self._recorder = get_recorder()
        self._device = self._recorder.device
        self._is_cpu = self._device.is_cpu
        counter = self._device.allocated() if self._is_cpu else self._device.reserved()
        self._count = counter.current
        self._tensors_at_start = (self._recorder.live_bytes() or 0) - self._recorder.tensor_count()
        self._nearly_full = ceiling.bytes * (1 - SPARE) + ceiling.overhead * SPARE
        self._is_static = model is not None and is_static(model)
        self._largest_parameter = 0
        self._pass = _CappedPass()
        self._is_tight = False  # too much so for a cache beside offloading
        self._retreats: list[Callable[[], bool]] = []
        self._uncached = CachingOff(self._recorder)
        self._store: Store | None = None
        self._rlimits = rlimits() if self._is_cpu else {}
        if self._rlimits and host_limits()[0].kind in self._rlimits:
            keep_large_blocks_out_of_the_heap()
        if model is not None:
            self.note_parameters_of(model)

    def note_parameters_of(self, model: PaddleLayer) -> None:
        self._largest_parameter = max([self._largest_parameter, *map(bytes_of, model.parameters())])

    def has_room_for(self, size: int) -> bool:
        """Tell whether so many bytes would fit, once all activations have left."""
        return (self._pass.tensors_before or self._tensors()) + size <= self._nearly_full

    def spare_bytes(self) -> float:
        """Return what is free now, beyond the room that is kept for one operator."""
        return self._free_bytes() - self._needed(0)

    def close(self) -> None:
        self._store = None
        self._uncached.stop()

    @contextlib.contextmanager
    def holding(self, *, offloads: bool, trains: bool, promised: int = 0) -> Iterator[None]:
        """Keep one pass under the ceiling. A forecast may have `promised` that so many bytes of tensors fit."""
        # An offloader without a store moves nothing. Its hooks give us turns in backward, in which to trim the heap.
        trims_heap = self._is_cpu and trains and not promised
        offloader = None
        if (offloads or trims_heap) and saved_tensors.are_available():
            offloader = Offloader(self._lasting_tensors, self.note_saved, self.make_room)
        self.begin_pass(offloader, offloads=offloads, trains=trains, promised=promised)
        with contextlib.ExitStack() as stack:
            stack.callback(self.end_pass)
            stack.enter_context(self.errors.unwrapping())
            if offloader:
                stack.enter_context(offloader.holding_saved_tensors())
            if not self._is_static:
                stack.enter_context(contextlib.closing(watch_operators(self.on_operator)))
            self.make_room()
            yield

    def begin_pass(self, offloader: Offloader | None, *, offloads: bool, trains: bool, promised: int = 0) -> None:
        has_moved = bool(self.offloader and self.offloader.moved_bytes)
        self._is_tight &= has_moved
        if not self._is_tight:
            self._uncached.stop()
        self._pass = _CappedPass(trains, promised, self._tensors(), largest_before=self._pass.largest)
        self.offloader = offloader
        if offloader:
            offloader.begin_pass()
        if not has_moved:
            self._store = None  # which gives back its file, or its pool
        if offloads:
            self._store = self._store or (FileStore(self._folder) if self._is_cpu else HostStore())
            self._store.begin_pass()
            self._pass.store = self._store
            self._pass.keeps_cache = has_moved and not (self._is_tight or self._is_cpu)

    def end_pass(self) -> None:
        self._pass.store = None
        self._pass.safe_count = math.inf  # a graph may outlive its pass, and call us
        self._pass.tensors_before = 0
        if self._pass.has_released or self._pass.keeps_cache:  # the optimizer's step is not watched
            self._release_cache()

    @contextlib.contextmanager
    def retreating(self, is_possible: Callable[[], bool]) -> Iterator[None]:
        """Raise `MemoryError` early, while `is_possible` says that the caller would redo the work in a lighter way."""
        self._retreats.append(is_possible)
        try:
            yield
        except Exception:
            self._pass.largest = self._pass.largest_before = 0  # the lighter way makes smaller tensors
            self._pass.safe_count = -math.inf
            raise
        finally:
            self._retreats.pop()

    def explain(self) -> str:
        """Say why a pass that has run out of memory could not be helped."""
        sentences = []
        if self.offloader and self.offloader.moved_bytes:
            sentences.append(tr("{size:bytes} of activations had been offloaded.", size=self.offloader.moved_bytes))
        sentences.append(
            tr(
                "What is left cannot move: the weights and gradients, what the program itself holds, and one "
                "operator's own tensors."
            )
        )
        if self.offloader and self.offloader.has_retained:
            sentences.append(tr("Nor can what a backward with retain_graph or create_graph has read."))
        return joined(sentences, "sentences")

    def least_budget(self, coming: int, *, more: int) -> int:
        """Return the least that leaves room for the `coming` bytes and their gradient, and for `more` that stay."""
        self._note_size(coming)
        in_use = self._level() + self._needed(0) + more
        return math.ceil((in_use - self._ceiling.overhead * SPARE) / (1 - SPARE))

    def _lasting_tensors(self) -> list[Tensor]:
        tensors = []
        for held in (self._model, *self._program_state):
            if isinstance(held, paddle.nn.Layer):
                tensors += tensors_of(tree(held))
            elif isinstance(held, paddle.Tensor):
                tensors.append(held)
        return tensors

    # The turns that Python gets.

    def on_operator(self, demand_of: DemandOf, operator: Call, /, *args: object, **kwargs: object) -> object:
        size, workspace = demand_of(args, kwargs)
        if size:
            self._note_size(size)
            self._pass.workspace = max(self._pass.workspace, workspace)
            self.make_room(size)
        result = self._run_or_retry(operator, args, kwargs)
        if not size and isinstance(result, paddle.Tensor):
            self._note_size(bytes_of(result))
            self.make_room()
        return result

    def note_saved(self, size: int) -> None:
        if self._pass.is_full:  # now there is something to move
            self._pass.safe_count = -math.inf
        self._note_size(size)
        self.make_room()

    def _note_size(self, size: int) -> None:
        self._pass.largest = max(self._pass.largest, size)

    def _run_or_retry(self, operator: Call, args: Args, kwargs: Kwargs) -> object:
        """Call an operator. If it runs out of memory, offload all that can move and call it again."""
        try:
            return operator(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error) or self.errors.has_caused(error):
                raise
            self._note_size(requested_bytes(error) or 0)
            # Under auto parallel, an operator may have exchanged its arguments with other ranks before it failed.
            if any(tensor.is_dist() for tensor in tensors_in((args, kwargs))):
                raise
            if not (self._offload(math.inf) or self._offload_state_as_last_resort()):
                self._on_failure(error)
                raise
        return self._run_or_retry(operator, args, kwargs)

    # Making room.

    def make_room(self, coming: int = 0) -> float:
        """Keep room for the `coming` bytes, and for what may be allocated before our next turn.

        Return how many bytes may be fetched ahead.
        """
        current = self._pass
        needed = self._needed(coming)
        if self._is_cpu:  # a heap also grows while tensors only come and go, by up to so much in each turn
            current.safe_count -= needed
            if current.trains and not self.offloader:  # then backward gives us no turn in which to trim it
                needed += min(max(self._tensors() - current.tensors_before, 0), HEAP_BYTES)
        try:
            if current.keeps_cache:
                self._offload_beside_cache(needed)
            if (
                self._count() + needed > current.safe_count
                and self._recorder.tensor_count() + coming > current.promised
            ):
                self._free_memory(coming, needed)
        except (MemoryError, OSError) as error:
            self._on_failure(error)
            self.errors.noted(error)
            raise
        if not current.keeps_cache:
            return 0
        spare = min(self._free_bytes() - needed, self._nearly_full - self._tensors() - BESIDE_A_CACHE * needed)
        return min(spare / 2, needed)  # with all of it, the next gradient would send them back

    def _needed(self, coming: int) -> int:
        current = self._pass
        needed = coming + TEMPORARIES * max(current.largest, current.largest_before) + current.workspace
        if current.trains:  # backward makes each gradient anew before it adds it
            needed += self._largest_parameter
        return needed

    def _offload_beside_cache(self, needed: int) -> None:
        offloader, store = self.offloader, self._pass.store
        if not (offloader and store):
            return
        highest = self._nearly_full - BESIDE_A_CACHE * needed
        while self._tensors() > highest:
            if not offloader.move_oldest(self._tensors() - highest, store):
                self._stop_caching()
                return
            self._recorder.offloads += 1
        if self._tensors() + needed > highest and not offloader.is_in_backward:
            offloader.copy_ahead(needed, store)

    def _free_memory(self, coming: int, needed: int) -> None:
        free = self._free_bytes()
        if free < needed:
            self._release_cache()
            free = self._free_bytes()
        while free < needed and self._offload(needed - free):
            free = self._free_bytes()
        if free < needed and self._tensors() + needed > self._nearly_full and self._offload_state_as_last_resort():
            free = self._free_bytes()
        self._pass.is_full = free < needed
        if self._pass.is_full:
            self._raise_or_go_on(coming, needed)
        else:
            self._pass.safe_count = self._count() + free

    def _raise_or_go_on(self, coming: int, needed: int) -> None:
        """Decide what happens when memory is nearly full, and nothing more can be freed."""
        self._is_tight = True
        self._stop_caching()
        if self._ceiling.is_budget and self._level() + coming > self._ceiling.bytes:
            raise self._out_of_memory(coming)
        if not self._pass.largest:  # the pass has yet to make a tensor
            self._pass.safe_count = -math.inf
            return
        is_only_gaps = not self._is_cpu and self._tensors() + needed <= self._nearly_full
        if not is_only_gaps and any(is_possible() for is_possible in self._retreats):
            raise self._out_of_memory(coming)
        self._pass.safe_count = self._count() + needed  # nothing more can be done at this level

    def _offload(self, size: float) -> bool:
        if not (self.offloader and self._pass.store):
            return False
        self._stop_caching()
        has_moved = self.offloader.move_oldest(size, self._pass.store)
        if has_moved:
            self._recorder.offloads += 1
            self._release_cache()
        return has_moved

    def _offload_state_as_last_resort(self) -> bool:
        if any(is_possible() for is_possible in self._retreats) or not self._offload_state():
            return False
        self._recorder.offloads += 1
        self._release_cache()
        return True

    def _free_bytes(self) -> float:
        if not self._is_cpu:
            return self._nearly_full - self._ceiling.overhead - self._count()
        own = own_memory()
        under_rlimits = (limit * (1 - SPARE) - own.against(kind) for kind, limit in self._rlimits.items())
        return min([self._nearly_full - own.resident, *under_rlimits])

    def _tensors(self) -> int:
        """Return what would count against the ceiling if the allocator left no gaps."""
        return self._ceiling.overhead + self._tensors_at_start + self._recorder.tensor_count()

    def _level(self) -> int:
        """Return what no release can free. On a CPU, that is also whatever else the program has allocated since."""
        if self._is_cpu:
            return resident_bytes()
        return self._tensors()

    def _release_cache(self) -> None:
        self._pass.has_released = True
        if self._is_cpu:
            trim_heap()
            return
        if self._device.wait():
            link.forget_finished()
        if is_caching():
            self._recorder.release_cache()

    def _stop_caching(self) -> None:
        self._is_tight |= self._pass.keeps_cache
        self._pass.keeps_cache = False
        if not self._uncached.is_started and self._recorder.reserved and can_stop_caching():
            self._uncached.start()

    def _out_of_memory(self, coming: int) -> MemoryError:
        ceiling = self._ceiling
        limit = tr("there is room for {limit:bytes}", limit=ceiling.bytes)
        if ceiling.is_budget:
            limit = tr("memory_budget is {limit:bytes}", limit=ceiling.bytes)
        tensors = self._tensors() - ceiling.overhead
        why = tr("{limit}, and tensors take {tensors:bytes}.", limit=limit, tensors=tensors)
        if self._level() > tensors:
            why = tr(
                "{limit}, and tensors take {tensors:bytes}, beside {others:bytes} that is not Paddle's.",
                limit=limit,
                tensors=tensors,
                others=self._level() - tensors,
            )
        return memory_error("CPU" if self._is_cpu else str(self._device), why, coming)
