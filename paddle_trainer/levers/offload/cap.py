"""Keeps a pass under a limit while it runs.

Paddle tells nobody before it runs out of memory. So the level is read wherever Python gets a turn: when a tensor is
saved or fetched, and around the operators that can make a large one. Room is kept free for what happens in between.

When the device is nearly full, each of these is tried in turn:

1. The allocator gives back its cache.
2. The oldest saved tensors are offloaded.
3. `MemoryError` is raised, if the caller can run the work again in a lighter way.
4. `MemoryError` is raised, if the tensors that must stay exceed a budget.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.device import can_stop_caching, is_caching
from paddle_trainer.compat.errors import is_out_of_memory, requested_bytes
from paddle_trainer.compat.operators import growing_operators_intercepted, product_bytes
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.compat.tensors import tree
from paddle_trainer.host.resident import HEAP_BYTES, resident_bytes, trim_heap
from paddle_trainer.levers.device_errors import Uncached
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.levers.offload.stores import FileStore, HostStore, Store
from paddle_trainer.levers.replay.snapshots import tensors_of
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, Tensor
from paddle_trainer.units import format_bytes

# benchmarks/cap.py checks these.
_TEMPORARIES = 4  # tensors as large as the largest, which an operator and its gradient may make before our next turn
_SPARE = 0.05  # of the room for tensors


@dataclass(frozen=True)
class Ceiling:
    bytes: float  # infinite on a device that does not tell its size
    overhead: int  # of those, what is not Paddle's: a CUDA context or, on a CPU, Python and its libraries
    is_budget: bool  # if not, it is all that there is, and the device itself says when it is full


def _never() -> bool:
    return False


class Cap:
    """For one run of training or evaluation."""

    def __init__(
        self, model: Any, ceiling: Ceiling, *, folder: Path = Path(), program_state: Iterable[object] = ()
    ) -> None:
        if not isinstance(model, paddle.nn.Layer):  # a trainer
            model, folder, program_state = model.model, Path(model.args.output_dir), vars(model).values()
        self.offloader: Offloader | None = None  # of the last pass
        self._model, self._folder, self._program_state = model, folder, program_state
        self._ceiling = ceiling
        self._recorder = get_recorder()
        self._device = self._recorder.device
        self._count = (self._device.allocated() if self._device.is_cpu else self._device.reserved()).current
        self._tensors_at_start = (self._recorder.live_bytes() or 0) - self._recorder.tensor_count()
        self._nearly_full = ceiling.bytes * (1 - _SPARE) + ceiling.overhead * _SPARE
        self._is_static = is_static(model)
        # Backward makes each gradient anew before it adds it.
        self._largest_parameter = max(map(bytes_of, model.parameters()), default=0)
        self._largest = self._largest_before = 0  # tensors of this pass and of the one before
        self._calm = 0.0  # below this count there is no need to look closer
        self._trains = self._has_released = False  # in this pass
        self._is_full = False  # with nothing left to move
        self._promised = self._tensors_before_pass = 0
        self._can_retreat: Callable[[], bool] = _never
        self._failure: BaseException | None = None
        self._store: Store | None = None
        self._uncached = Uncached(self._recorder)

    def has_room_for(self, size: int) -> bool:
        """Once all activations have left."""
        return (self._tensors_before_pass or self._tensors()) + size <= self._nearly_full

    def close(self) -> None:
        self._uncached.stop()

    @contextlib.contextmanager
    def holding(self, *, offloads: bool, trains: bool, promised: int = 0) -> Iterator[None]:
        """Put it around a pass. A forecast has `promised` that so many bytes of tensors fit."""
        if not (self.offloader and self.offloader.moved_bytes):
            self.close()
        self._largest_before, self._largest, self._tensors_before_pass = self._largest, 0, self._tensors()
        self._trains = trains
        self._calm, self._promised, self._failure = -math.inf, promised, None
        self._is_full = self._has_released = False
        # An offloader without a store moves nothing. Its hooks give us turns in backward, in which to trim the heap.
        trims_heap = self._device.is_cpu and trains and not promised
        self.offloader = None
        if (offloads or trims_heap) and saved_tensors.are_available():
            self.offloader = Offloader(self._lasting_tensors, self._saved, self._make_room)
        self._store = self._new_store() if offloads else None
        try:
            with contextlib.ExitStack() as stack:
                if self.offloader:
                    stack.enter_context(self.offloader.holding_saved_tensors())
                if not self._is_static:
                    stack.enter_context(growing_operators_intercepted(self._product, self._operator))
                self._make_room()
                yield
        except Exception as error:
            failure, self._failure = self._failure, None
            if failure and str(failure) in str(error):  # Paddle wraps what a hook raises
                raise failure.with_traceback(error.__traceback__) from None
            raise
        finally:
            self._store, self._calm = None, math.inf  # a graph may outlive its pass
            self._tensors_before_pass = 0
            if self._has_released:  # the optimizer's step is not watched
                self._release()

    @contextlib.contextmanager
    def retreating(self, is_possible: Callable[[], bool]) -> Iterator[None]:
        """Inside, the caller catches `MemoryError` and does the work in a lighter way, for as long as it says so."""
        outer, self._can_retreat = self._can_retreat, lambda: is_possible() or outer()
        try:
            yield
        except Exception:
            self._largest = self._largest_before = 0
            self._calm = -math.inf
            raise
        finally:
            self._can_retreat = outer

    def _new_store(self) -> Store:
        return FileStore(self._folder) if self._device.is_cpu else HostStore()

    def _lasting_tensors(self) -> Iterable[Tensor]:
        held = [self._model, *self._program_state]
        layers = [layer for each in held if isinstance(each, paddle.nn.Layer) for layer in tree(each)]
        return [*tensors_of(layers), *(each for each in held if isinstance(each, paddle.Tensor))]

    def _product(self, operator: Call, *args: object, **kwargs: object) -> object:
        """Logits and attention scores are the largest tensors of most models, and their size is known beforehand."""
        size = product_bytes(args, kwargs)
        self._largest = max(self._largest, size)
        self._make_room(size)
        return self._run(operator, args, kwargs)

    def _operator(self, operator: Call, *args: object, **kwargs: object) -> object:
        result = self._run(operator, args, kwargs)
        if isinstance(result, paddle.Tensor):
            self._made(bytes_of(result))
        return result

    def _run(self, operator: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        try:
            return operator(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error) or (self._failure and str(self._failure) in str(error)):
                raise
            self._largest = max(self._largest, requested_bytes(error) or 0)
            # Under auto parallel, an operator may have exchanged its arguments with other ranks before it failed.
            if any(each.is_dist() for each in tensors_in((args, kwargs))) or not self._offload(math.inf):
                raise
        return operator(*args, **kwargs)

    def _saved(self, size: int) -> None:
        if self._is_full:  # now there is something to move
            self._calm = -math.inf
        self._made(size)

    def _made(self, size: int) -> None:
        self._largest = max(self._largest, size)
        self._make_room()

    def _make_room(self, coming: int = 0) -> None:
        """`coming` are the bytes that are about to be allocated."""
        gradient = self._largest_parameter if self._trains else 0
        needed = coming + _TEMPORARIES * max(self._largest, self._largest_before) + gradient
        if self._device.is_cpu:  # a heap also grows while tensors only come and go, by up to so much in each turn
            self._calm -= needed
            if self._trains and not self.offloader:  # then backward gives us no turn in which to trim it
                needed += min(max(self._tensors() - self._tensors_before_pass, 0), HEAP_BYTES)
        if self._count() + needed <= self._calm or self._recorder.tensor_count() + coming <= self._promised:
            return
        try:
            self._look_closer(coming, needed)
        except (MemoryError, OSError) as failure:
            self._failure = copy.copy(failure)  # without the traceback, whose frames hold tensors
            raise

    def _look_closer(self, coming: int, needed: int) -> None:
        free = self._nearly_full - self._held()
        if free < needed:
            self._release()
            free = self._nearly_full - self._held()
        while free < needed and self._offload(needed - free):
            free = self._nearly_full - self._held()
        self._is_full = free < needed
        if not self._is_full:
            self._calm = self._count() + free
            return
        self._stop_caching()
        tensors = self._tensors()
        is_exceeded = self._ceiling.is_budget and tensors + coming > self._ceiling.bytes
        is_only_gaps = not self._device.is_cpu and tensors + needed <= self._nearly_full
        if is_exceeded or (self._largest and not is_only_gaps and self._can_retreat()):
            raise self._no_room(coming)
        self._calm = self._count() + needed if self._largest else -math.inf  # nothing more can be done at this level

    def _offload(self, size: float) -> bool:
        if not (self.offloader and self._store):
            return False
        self._stop_caching()
        has_moved = self.offloader.move_oldest(size, self._store)
        if has_moved:
            self._release()
        return has_moved

    def _held(self) -> int:
        """What counts against the ceiling."""
        return resident_bytes() if self._device.is_cpu else self._ceiling.overhead + self._count()

    def _tensors(self) -> int:
        """Likewise, if the allocator left no gaps."""
        return self._ceiling.overhead + self._tensors_at_start + self._recorder.tensor_count()

    def _release(self) -> None:
        self._has_released = True
        if self._device.is_cpu:
            trim_heap()
        elif is_caching():
            self._recorder.release_cache()

    def _stop_caching(self) -> None:
        """A small tensor that is cut from a large free chunk would keep all of it from going back to the device."""
        if not self._uncached.is_started and self._recorder.reserved and can_stop_caching():
            self._uncached.start()

    def _no_room(self, coming: int) -> MemoryError:
        ceiling = self._ceiling
        device = "CPU" if self._device.is_cpu else self._device
        limit = "memory_budget is" if ceiling.is_budget else "there is room for"
        request = f" Cannot allocate {coming} bytes more." if coming else ""
        overhead = f", beside {format_bytes(ceiling.overhead)} that is not Paddle's" if ceiling.overhead else ""
        return MemoryError(
            f"Out of memory error on {device}: {limit} {format_bytes(ceiling.bytes)}, and tensors take "
            f"{format_bytes(self._tensors() - ceiling.overhead)}{overhead}.{request}"
        )

    def explain(self) -> str:
        """Why a pass that has run out of memory could not be helped."""
        moved = self.offloader.moved_bytes if self.offloader else 0
        offloaded = f"{format_bytes(moved)} of activations had been offloaded. " if moved else ""
        return (
            f"{offloaded}What is left cannot move: the weights, gradients and optimizer state, what the program "
            "itself holds, and one operator's own tensors."
        )
