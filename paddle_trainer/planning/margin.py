"""What a process needs beyond its tensors, and the limit that both must fit."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import paddle

from paddle_trainer.capture.card import read_card
from paddle_trainer.capture.recorder import Recorder, get_recorder
from paddle_trainer.compat.device import can_stop_caching
from paddle_trainer.host.resident import HEAP_BYTES, resident_bytes
from paddle_trainer.planning import PlanningError
from paddle_trainer.trace.records import EXACT
from paddle_trainer.units import MIB, format_bytes, parse_budget, whole_number

Requests = list[tuple[int, int]]  # a tensor's number and its size, which is negative when it is freed

# Shares of the bytes that come and go in a step. benchmarks/budgets.py and forecast.py check them.
_DEVICE_SLACK = 0.02  # on top of the gaps that the model of its allocator shows
_HOST_SLACK = 0.25
_ASSUMED_CUDA_CONTEXT = 768 * MIB
_SPARE_CHUNKS = 3  # for the batches that a loader reads while a pass runs
_CHUNK_SPACING = 1 << 80  # so that blocks of different chunks are never neighbours
_PAGE = 4096
_TRIES_A_TENSOR = 8  # sizes of the arena, within the size of its largest tensor
_PASSES = 2  # the second finds the first one's chunks, and may use them differently


class Chunks(NamedTuple):
    """The sizes of a cache that is laid out for a step."""

    small: list[int]  # for tensors no larger than a batch, which is what outlives a pass
    arena: int  # for all the others
    passes: Sequence[Requests]  # that it is for, the largest first

    @classmethod
    def of(cls, passes: Sequence[Requests], inputs: int, least: int) -> "Chunks":
        """`inputs` are the bytes of all the batches that are held, and the arena has at least `least`."""
        batch = math.ceil(inputs / _SPARE_CHUNKS / 512) * 512
        small = _Pool().serve([request for request in passes[0] if abs(request[1]) <= batch], _PASSES)
        used = max(arena_for([request for request in each if abs(request[1]) > batch]) for each in passes)
        first = cls([*small.chunks, *[batch] * _SPARE_CHUNKS], math.ceil(max(used, least) / _PAGE) * _PAGE, passes)
        return first._replace(arena=next(filter(first._is_enough, itertools.count(first.arena, first._step))))

    def arena_within(self, room: int) -> int:
        """Up to one tensor larger, for what no probe has shown."""
        most = min(self.arena + largest_of(self.passes[0]), room - room % _PAGE)
        return next(filter(self._is_enough, range(most, self.arena, -self._step)), min(self.arena, most))

    @property
    def _step(self) -> int:
        return _PAGE * (1 + largest_of(self.passes[0]) // (_TRIES_A_TENSOR * _PAGE))

    def _is_enough(self, arena: int) -> bool:
        """Where an arena ends decides which gap is the best fit, so a larger one can fail where a smaller holds."""
        layout = list(enumerate(size for size in (*self.small, arena) if size))
        return all(len(_Pool().serve(layout).serve(each).chunks) == len(layout) for each in self.passes)


@dataclass(frozen=True)
class Room:
    device: str
    capacity: int | None  # None where the device does not tell
    available: int | None  # the capacity, less what others hold
    overhead: int
    overhead_is: str
    stranded: int = 0  # in the gaps of chunks that live tensors hold on to
    can_be_laid_out: bool = False  # the device's cache

    def margin(self, passing: int, gaps: Callable[[], int]) -> int:
        """For a step that rises by `passing` bytes, between which a device's allocator would leave `gaps`."""
        if self.device != "cpu":
            return self.overhead + self.stranded + max(gaps(), 0) + round(_DEVICE_SLACK * passing)
        in_heap = min(passing, HEAP_BYTES)
        return self.overhead + in_heap + round(_HOST_SLACK * (passing - in_heap))

    def describe(self, margin: int) -> str:
        gaps = f"{format_bytes(margin - self.overhead)} for the allocator's gaps (calculated)"
        return f"{format_bytes(self.overhead)} {self.overhead_is}, and {gaps}" if self.overhead else gaps

    def resolve(self, budget: int | str) -> int:
        """In bytes. A share is of the capacity, but never more than others have left."""
        if not isinstance(budget, str):
            return whole_number("A budget in bytes", budget)
        parsed = parse_budget(budget)
        if not parsed.is_share:
            return parsed.of(0)
        if self.capacity is None or self.available is None:
            raise PlanningError(f'{self.device} does not tell its capacity. Give a size such as "20GiB", not {budget}.')
        return min(parsed.of(self.capacity), self.available)


def measure_room(to_come: Sequence[int] = ()) -> Room:
    """`to_come` are the sizes of the tensors that training has yet to make and keep."""
    recorder = get_recorder()
    device = recorder.device
    recorder.release_cache()
    limit = next((limit for limit in recorder.limits() if device.is_cpu or limit.kind == "device"), None)
    if device.is_cpu:
        overhead = max(resident_bytes() - (recorder.live_bytes() or 0), 0)
        overhead_is, context = "of Python, libraries and data (measured)", 0
    else:
        context, overhead_is = _context(recorder)
        overhead = context
    # A card counts our own context among what is taken.
    available = None if limit is None else limit.bytes - max(limit.taken - context, 0)
    stranded = max((recorder.reserved_bytes() or 0) - (recorder.live_bytes() or 0), 0)
    stranded -= _taken_from_gaps(recorder, to_come, stranded)
    # Laying a cache out takes a tensor as large as a step, which only a reset can take out of Paddle's peak again.
    can_be_laid_out = recorder.tensor_quality == EXACT and recorder.sees_retries and can_stop_caching()
    capacity = limit.bytes if limit else None
    return Room(str(device), capacity, available, overhead, overhead_is, stranded, can_be_laid_out)


def room_on_any_card() -> Room:
    """For a GPU that this machine does not have."""
    return Room("gpu", None, None, _ASSUMED_CUDA_CONTEXT, "for CUDA's context (assumed)")


def _taken_from_gaps(recorder: Recorder, sizes: Sequence[int], gaps: int) -> int:
    """The allocator does not list its gaps, so stand-ins are tried. One that makes it reserve more has found none."""
    reserved, too_large, held = recorder.reserved_bytes(), gaps + 1, []
    for size in sorted(sizes, reverse=True):
        if size < too_large:
            with contextlib.suppress(MemoryError):
                held.append(paddle.empty([size // 4], "float32"))
                if recorder.reserved_bytes() == reserved:
                    continue
                held.pop()
            recorder.release_cache()
            too_large = size
    return sum(4 * each.shape[0] for each in held)


def _context(recorder: Recorder) -> tuple[int, str]:
    if not recorder.device.is_cuda:
        return 0, ""
    card = read_card(recorder.device)
    if card is None or card.this_process is None:
        return _ASSUMED_CUDA_CONTEXT, "for CUDA's context (assumed)"
    return max(card.this_process - (recorder.reserved_bytes() or 0), 0), "for CUDA's context (measured)"


def reserved_by(requests: Requests) -> int:
    """What an empty cache grows to."""
    return sum(_Pool().serve(requests, _PASSES).chunks)


def arena_for(requests: Requests) -> int:
    """How much of an endless chunk a pass uses. Freed neighbours join, so this is seldom far above its peak."""
    endless = _CHUNK_SPACING // 2
    pool = _Pool().serve([(0, endless)]).serve(requests)
    return _CHUNK_SPACING + endless - pool.lowest_split if pool.lowest_split else 0


def largest_of(requests: Requests) -> int:
    return max((size for _, size in requests), default=0)


class _Pool:
    """A model of Paddle's caching allocator.

    It takes the smallest free block that is large enough, and splits it. With none, it reserves a new chunk of just the
    size asked for. So one small tensor can hold on to a large chunk, and how often that happens depends on the order of
    the pass: no fixed share of the peak describes it.
    """

    def __init__(self) -> None:
        self.chunks: list[int] = []
        self.lowest_split = 0  # the address. A block is cut from the upper end of a free one.
        self._free: list[tuple[int, int]] = []  # size and address, sorted
        self._free_from: dict[int, int] = {}  # sizes, by first address
        self._free_until: dict[int, int] = {}  # and by the address after the last

    def serve(self, requests: Requests, times: int = 1) -> "_Pool":
        for _ in range(times):
            held: dict[int, tuple[int, int]] = {}
            for tensor, size in requests:
                if size > 0:
                    held[tensor] = self._take(size), size
                elif tensor in held:
                    self._give_back(*held.pop(tensor))
            for block in held.values():
                self._give_back(*block)
        return self

    def _take(self, size: int) -> int:
        index = bisect.bisect_left(self._free, (size, 0))
        if index == len(self._free):
            self.chunks.append(size)
            return len(self.chunks) * _CHUNK_SPACING
        found, address = self._free[index]
        self._remove(address, found)
        if found > size:
            self._add(address, found - size)
            address += found - size
            self.lowest_split = min(self.lowest_split or address, address)
        return address

    def _give_back(self, address: int, size: int) -> None:
        if after := self._free_from.get(address + size):
            self._remove(address + size, after)
            size += after
        if before := self._free_until.get(address):
            self._remove(address - before, before)
            address, size = address - before, size + before
        self._add(address, size)

    def _add(self, address: int, size: int) -> None:
        bisect.insort(self._free, (size, address))
        self._free_from[address] = self._free_until[address + size] = size

    def _remove(self, address: int, size: int) -> None:
        del self._free[bisect.bisect_left(self._free, (size, address))]
        del self._free_from[address], self._free_until[address + size]
