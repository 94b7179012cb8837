"""Records every allocation and free of one pass, in order. Every forecast starts from such recordings."""

import contextlib
import gc
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.profiler import AllocationProfiler, ProfiledChange, mark_time
from paddle_trainer.language import tr
from paddle_trainer.levers.device_errors import caching_after_device_error, followed_by
from paddle_trainer.log import FeatureOffError
from paddle_trainer.planning import PlanningError

# no message: an identifier
BACKWARD_BEGINS = "backward begins"  # a mark that every recording has, at its end if there was no backward
# no message: an identifier
BEFORE_THE_PASS = "before the pass"  # the operator of an allocation that the pass only frees

_marks: ContextVar[list[object] | None] = ContextVar("marks", default=None)  # of the pass that is being recorded


class Allocation(NamedTuple):
    """Names the same allocation in passes of different shapes.

    Kernels choose their scratch space by shape. So allocations are counted within each call of an operator, scratch
    apart from results, and one more or less does not shift all that follow.
    """

    operator: str
    call: int
    is_scratch: bool  # it is freed before its operator returns
    ordinal: int


class MemoryChange(NamedTuple):
    allocation: Allocation
    address: int
    size: int  # negative when it is freed

    @property
    def sign(self) -> int:
        return 1 if self.size > 0 else -1


@dataclass(frozen=True)
class Recording:
    entries: list[object]  # each `MemoryChange` and each mark, in order
    counted_rise: int  # the peak above the start, by Paddle's counter; a lower bound where that cannot be reset

    @cached_property
    def changes(self) -> list[MemoryChange]:
        return [entry for entry in self.entries if isinstance(entry, MemoryChange)]

    @cached_property
    def latest_marks(self) -> list[object]:
        """For each change, the last thing that `mark` was given before it, or None."""
        marks: list[object] = []
        latest = None
        for entry in self.entries:
            if isinstance(entry, MemoryChange):
                marks.append(latest)
            elif entry is not BACKWARD_BEGINS:
                latest = entry
        return marks

    @cached_property
    def sizes(self) -> dict[Allocation, int]:
        return {change.allocation: abs(change.size) for change in self.changes}

    @property
    def turn(self) -> int:
        """How many changes came before backward."""
        forward = self.entries[: self.entries.index(BACKWARD_BEGINS)]
        return sum(isinstance(entry, MemoryChange) for entry in forward)

    @property
    def peak(self) -> int:
        """The highest level above the start. The counter is asked too, in case the profiler misses allocations."""
        levels = itertools.accumulate(change.size for change in self.changes)
        return max(self.counted_rise, *levels)


def record(run: Callable[[], object]) -> Recording:
    """Call `run`, and record what it allocates on the current device."""
    if sys.platform == "win32":  # there it reads `GetLocalTime`, which counts whole milliseconds at best
        raise PlanningError(
            tr("On Windows, Paddle's profiler has too coarse a clock for a forecast. It works under WSL.")
        )
    profiler = AllocationProfiler()
    if not profiler.is_available:
        raise PlanningError(tr("Paddle allows one profiler at a time. Plan before making a paddle.profiler.Profiler."))
    with _without_collecting_garbage():
        return _record_with(profiler, run)


def prepare_to_record() -> None:
    """Call this before starting a thread that may allocate during a recording, such as a loader's.

    Paddle's profiler sets up a table at the first allocation that it sees on each device, and takes no lock. If two
    threads do that at once, they corrupt the heap.
    """

    def allocate_on_host_and_device() -> None:
        paddle.to_tensor([0.0], place=paddle.CPUPlace())
        paddle.empty([1])

    with contextlib.suppress(PlanningError, FeatureOffError):  # a real recording will raise it again
        record(allocate_on_host_and_device)


def _record_with(profiler: AllocationProfiler, run: Callable[[], object]) -> Recording:
    recorder = get_recorder()
    with contextlib.closing(profiler), _collecting_marks() as marks:
        profiler.start()
        span = recorder.open()
        with followed_by(profiler.stop), contextlib.closing(span), caching_after_device_error():
            run()
    gc.collect(0)
    profile = profiler.read(recorder.device)
    if not profile.changes or span.tensors is None:
        raise PlanningError(tr("This Paddle does not report its allocations on {device}.", device=str(recorder.device)))

    change_times = [change.time for change in profile.changes]
    backward_time = min(profile.backward_times, default=change_times[-1] + 1)
    timed = [
        (backward_time, BACKWARD_BEGINS),
        *zip(profile.mark_times, marks, strict=True),
        *zip(change_times, _named(profile.changes), strict=True),
    ]
    timed.sort(key=lambda pair: pair[0])
    return Recording([entry for _, entry in timed], span.tensors.peak - span.tensors.start)


def mark(what: object) -> None:
    """Put `what` among the entries of the recording that is being made, if there is one."""
    marks = _marks.get()
    if marks is not None:
        marks.append(what)
        mark_time()


@contextlib.contextmanager
def _collecting_marks() -> Iterator[list[object]]:
    marks: list[object] = []
    token = _marks.set(marks)
    try:
        yield marks
    finally:
        _marks.reset(token)


@contextlib.contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """A collection would free tensors at a different point in each pass, and slow the reading of its profile down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _named(changes: list[ProfiledChange]) -> Iterator[MemoryChange]:
    scratch = _scratch_among(changes)
    counts: defaultdict[tuple[str, int, bool], int] = defaultdict(int)
    alive: dict[int, Allocation] = {}  # by address

    def next_allocation(group: tuple[str, int, bool]) -> Allocation:
        counts[group] += 1
        return Allocation(*group, counts[group])

    for index, change in enumerate(changes):
        if change.size > 0:
            allocation = next_allocation((change.operator, change.call, index in scratch))
            alive[change.address] = allocation
        elif change.address in alive:
            allocation = alive.pop(change.address)
        else:
            allocation = next_allocation((BEFORE_THE_PASS, 0, False))
        yield MemoryChange(allocation, change.address, change.size)


def _scratch_among(changes: list[ProfiledChange]) -> set[int]:
    """Return the indices of the allocations that are freed before their operator returns."""
    scratch = set()
    alive: dict[int, int] = {}  # by address
    for index, change in enumerate(changes):
        if change.size > 0:
            alive[change.address] = index
        elif change.address in alive:
            made = alive.pop(change.address)
            if change.time <= changes[made].call_ends:
                scratch.add(made)
    return scratch
