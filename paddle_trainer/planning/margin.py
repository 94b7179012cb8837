"""What a process needs beyond its tensors, and the limit that both must fit."""

from dataclasses import dataclass

from paddle_trainer.capture.card import read_card
from paddle_trainer.capture.recorder import Recorder, get_recorder
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.passes import PassForecast
from paddle_trainer.sizes import parse_budget, whole_number
from paddle_trainer.units import MIB, format_bytes

# What allocators lose to gaps, as a share of the bytes that come and go in a step. docs/planning.md has the evidence.
_DEVICE_SLACK = 0.04  # on top of the gaps that the model of its allocator shows
_HOST_SLACK = 0.25
_HEAP_BYTES = 512 * MIB  # of these the host loses as much again: malloc keeps small blocks in a heap that only grows
_ASSUMED_CUDA_CONTEXT = 768 * MIB


@dataclass(frozen=True)
class Room:
    device: str
    capacity: int | None  # None where the device does not tell
    available: int | None  # the capacity, less what others hold
    overhead: int
    overhead_is: str

    def margin(self, forecast: PassForecast, shape: Shape) -> int:
        passing = forecast.timeline(shape).peak
        if self.device != "cpu":
            return self.overhead + forecast.gaps(shape) + round(_DEVICE_SLACK * passing)
        in_heap = min(passing, _HEAP_BYTES)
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


def measure_room() -> Room:
    recorder = get_recorder()
    device = recorder.device
    device.empty_cache()
    limit = next((limit for limit in recorder.limits() if device.is_cpu or limit.kind == "device"), None)
    if device.is_cpu:
        overhead = max(resident_bytes() - (recorder.live_bytes() or 0), 0)
        overhead_is, context = "of Python, libraries and data (measured)", 0
    else:
        context, overhead_is = _context(recorder)
        overhead = context
    # A card counts our own context among what is taken.
    available = None if limit is None else limit.bytes - max(limit.taken - context, 0)
    return Room(str(device), limit.bytes if limit else None, available, overhead, overhead_is)


def _context(recorder: Recorder) -> tuple[int, str]:
    if not recorder.device.is_cuda:
        return 0, ""
    card = read_card(recorder.device)
    if card is None or card.this_process is None:
        return _ASSUMED_CUDA_CONTEXT, "for CUDA's context (assumed)"
    return max(card.this_process - (recorder.reserved_bytes() or 0), 0), "for CUDA's context (measured)"
