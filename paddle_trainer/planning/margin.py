"""What a process needs beyond its tensors, and the limit that both must fit."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import paddle

from paddle_trainer.capture.card import read_card
from paddle_trainer.capture.recorder import Recorder, get_recorder
from paddle_trainer.compat.device import can_stop_caching
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import HEAP_BYTES, resident_bytes, trim_heap
from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.planning import PlanningError
from paddle_trainer.quantities import parse_budget, whole_number
from paddle_trainer.trace.records import EXACT, Limit
from paddle_trainer.units import FLOAT32_BYTES, MIB

# Shares of the bytes that come and go in a step. benchmarks/budgets.py and forecast.py check them.
_DEVICE_SLACK = 0.02  # on top of the gaps that the model of its allocator shows
_HOST_SLACK = 0.25
_ASSUMED_CUDA_CONTEXT = 768 * MIB


@dataclass(frozen=True)
class Room:
    """A device's memory, and what the process takes of it besides tensors."""

    device: str
    capacity: int | None  # None where the device does not tell. Ranks that share a CPU have an equal part each.
    available: int | None  # the capacity, less what others hold
    overhead: int
    overhead_is: Phrase | None  # in words that follow its size
    stranded: int = 0  # in the gaps of chunks that live tensors hold on to
    can_be_laid_out: bool = False  # the device's cache
    on_host: int | None = None  # what an accelerator may offload to its host. None where that is unknown, or a disk.

    def margin(self, rise: int, gaps: int) -> int:
        """Return the margin of a step that rises by so many bytes, between which a device's allocator leaves `gaps`."""
        if self.device != "cpu":
            return self.overhead + self.stranded + gaps + round(_DEVICE_SLACK * rise)
        in_heap = min(rise, HEAP_BYTES)
        return self.overhead + in_heap + round(_HOST_SLACK * (rise - in_heap))

    def describe(self, margin: int) -> str:
        gaps = tr("{size:bytes} for the allocator's gaps (calculated)", size=margin - self.overhead)
        if not self.overhead:
            return gaps
        return tr("{overhead}, and {gaps}", overhead=self.describe_overhead(), gaps=gaps)

    def describe_overhead(self) -> str:
        return tr("{overhead:bytes} {purpose}", overhead=self.overhead, purpose=self.overhead_is)

    def resolve(self, budget: int | str) -> int:
        """Return a budget in bytes. A share is of the capacity, but never more than others have left."""
        if not isinstance(budget, str):
            return whole_number(tr("A budget in bytes"), budget)
        parsed = parse_budget(budget)
        if not parsed.is_share:
            return parsed.of(0)
        if self.capacity is None or self.available is None:
            raise PlanningError(
                tr(
                    '{device} does not tell its capacity. Give a size such as "20GiB", not {budget}.',
                    device=self.device,
                    budget=budget,
                )
            )
        whole = max(self.capacity, self.available)  # the pages of libraries are resident, and count against no rlimit
        return min(parsed.of(whole), self.available)

    def limit(self, budgets: Sequence[str]) -> float:
        """Return the tightest of the budgets, or what is available, if that is less."""
        limit: float = min(map(self.resolve, budgets), default=math.inf)
        if self.available is not None:
            limit = min(limit, self.available)
        return limit


def measure_ceiling(budgets: Sequence[str]) -> Ceiling:
    """Measure the limit under these budgets or, without any, all that the current device has left."""
    trim_heap()
    room = measure_room()
    return Ceiling(room.limit(budgets), room.overhead, is_budget=bool(budgets))


def measure_room(to_come: Sequence[int] = ()) -> Room:
    """Measure the current device. `to_come` are the sizes of the tensors that training has yet to make and keep."""
    recorder = get_recorder()
    device = recorder.device
    recorder.release_cache()
    overhead = _measure_overhead(recorder)
    capacity = available = None
    limits = recorder.limits()
    if device.is_cpu:
        available, capacity = min(map(_own_part, limits))
    elif limits[0].kind == "device":
        capacity = limits[0].bytes
        available = capacity - max(limits[0].taken - overhead.bytes, 0)  # a GPU counts our own context as taken
    gaps = max((recorder.reserved_bytes() or 0) - (recorder.live_bytes() or 0), 0)
    stranded = gaps - _bytes_that_find_a_gap(recorder, to_come, gaps)
    # Laying a cache out takes a tensor as large as a step, which only a reset can take out of Paddle's peak again.
    can_be_laid_out = recorder.tensor_quality == EXACT and recorder.sees_retries and can_stop_caching()
    on_host = None
    if not device.is_cpu:
        on_host = min(map(_own_part, host_limits())).available - resident_bytes()
    return Room(str(device), capacity, available, overhead.bytes, overhead.words, stranded, can_be_laid_out, on_host)


def room_on_any_gpu() -> Room:
    """Describe a GPU that this machine does not have."""
    return Room("gpu", None, None, *_assumed_context())


class _HostPart(NamedTuple):
    available: int
    capacity: int


def _own_part(limit: Limit) -> _HostPart:
    """Return this process's part of a limit of the host. The ranks on one host share what is free equally."""
    ranks = 1 if limit.kind.startswith("rlimit") else _ranks_on_this_host()
    own = resident_bytes()
    return _HostPart(own + (limit.bytes - limit.taken - own) // ranks, limit.bytes // ranks)


def _ranks_on_this_host() -> int:
    """Paddle's launcher gives their number. `spawn` gives only their addresses."""
    count = os.environ.get("PADDLE_LOCAL_SIZE", "")
    if count.isdecimal():
        return max(int(count), 1)
    own_host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
    hosts = [endpoint.rpartition(":")[0] for endpoint in os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")]
    return max(hosts.count(own_host), 1)


class _Overhead(NamedTuple):
    bytes: int
    words: Phrase | None


def _measure_overhead(recorder: Recorder) -> _Overhead:
    if recorder.device.is_cpu:
        beside_tensors = resident_bytes() - (recorder.live_bytes() or 0)
        return _Overhead(max(beside_tensors, 0), Phrase("of Python, libraries and data (measured)"))
    if not recorder.device.is_cuda:
        return _Overhead(0, None)
    card = read_card(recorder.device)
    if card is None or card.this_process is None:
        return _assumed_context()
    beside_cache = card.this_process - (recorder.reserved_bytes() or 0)
    return _Overhead(max(beside_cache, 0), Phrase("for CUDA's context (measured)"))


def _assumed_context() -> _Overhead:
    return _Overhead(_ASSUMED_CUDA_CONTEXT, Phrase("for CUDA's context (assumed)"))


def _bytes_that_find_a_gap(recorder: Recorder, sizes: Sequence[int], gaps: int) -> int:
    """The allocator does not list its gaps, so each size is tried. One that makes it reserve more has found none."""
    reserved = recorder.reserved_bytes()
    held = []

    def finds_a_gap(size: int) -> bool:
        try:
            tensor = paddle.empty([size // FLOAT32_BYTES], "float32")
        except MemoryError:
            return False
        if recorder.reserved_bytes() != reserved:
            return False
        held.append(tensor)
        return True

    too_large = gaps + 1
    for size in sorted(sizes, reverse=True):
        if size < too_large and not finds_a_gap(size):
            recorder.release_cache()
            too_large = size
    return sum(FLOAT32_BYTES * tensor.shape[0] for tensor in held)
