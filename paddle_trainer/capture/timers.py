"""Times the phases of a step. An accelerator lags the host, so a host clock alone blames the wrong one."""

import math
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import paddle

from paddle_trainer.compat.device import PADDLE_ERRORS, Device, DeviceError, has_passed
from paddle_trainer.trace.records import EXACT, SAMPLED, Phases, Timing
from paddle_trainer.units import MILLISECOND

# The first five are the fields of Phases. The rest are timed apart from any step.
SLOTS = {
    "data": 0,
    "forward": 1,
    "forward_backward": 1,
    "backward": 2,
    "optimizer": 3,
    "other": 4,
    "callback": 4,
    "load": 6,
    "log": 5,
    "eval": 6,
    "save": 6,
}
IN_STEP = len(Phases.__struct_fields__)
SLOT_COUNT = max(SLOTS.values()) + 1
_FIRST_STEPS = 3
_OCCASIONAL_EVERY = 10
_STEPS_IN_A_LONG_WAIT = 2  # a loader that copies to the device may wait for one step that is still queued there


class Stamp(Protocol):
    """A moment on the stream that computes, in the terms of Paddle's events."""

    def query(self) -> bool:
        """Whether the device has got there."""

    def elapsed_time(self, later: Any, /) -> float:
        """In milliseconds."""


class Event(Stamp, Protocol):
    def record(self) -> None: ...
    def synchronize(self) -> None: ...


def time_by_slot(marks: list[tuple[int, Stamp]], slots: int = SLOT_COUNT) -> list[int]:
    spent = [0] * slots
    for (slot, start), (_, end) in pairwise(marks):
        spent[slot] += round(start.elapsed_time(end) * MILLISECOND)
    return spent


class StepTime(NamedTuple):
    wall: int
    log: int
    phases: Phases | None
    long_wait: int = 0  # for data. Only a timer that samples tells it apart.


class HostTimer:
    """Times phases with the host's clock. That is right on a CPU, where an operator is done when it returns."""

    quality = EXACT
    reports_late = False

    def __init__(self, now: Callable[[], int] = time.perf_counter_ns) -> None:
        self._now = now
        self._spent = [0] * SLOT_COUNT
        self._slot = SLOTS["other"]
        self._since = now()
        self.is_sampled = True  # whether this step gets the measurements that cost a device time

    def mark(self, slot: int) -> None:
        """Charge the time from now on to this slot."""
        now = self._now()
        self._spent[self._slot] += now - self._since
        self._slot, self._since = slot, now

    def restart(self, slot: int) -> None:
        """Forget the step so far, except the time since the last mark, which turns out to belong to `slot`."""
        self._spent = [0] * SLOT_COUNT
        self._slot = slot

    def wait(self) -> None:
        """Let the device finish, so that what follows is not charged for the step's work."""

    def end_step(self, step: int) -> StepTime:
        """End the step at the last mark."""
        spent, self._spent = self._spent, [0] * SLOT_COUNT
        return StepTime(sum(spent[:IN_STEP]), spent[SLOTS["log"]], Phases(*spent[:IN_STEP]))

    def late_timings(self) -> list[Timing]:
        return []


class _DeviceTimer(HostTimer):
    def __init__(self, synchronize: Callable[[], object], now: Callable[[], int] = time.perf_counter_ns) -> None:
        super().__init__(now)
        self._synchronize = synchronize
        self._steps = 0

    def wait(self) -> None:
        self._synchronize()

    def _count_step(self) -> None:
        self._steps += 1
        self.is_sampled = self._steps < _FIRST_STEPS or (self._steps + 1) % _OCCASIONAL_EVERY == 0


class SyncTimer(_DeviceTimer):
    """Waits for the device at each boundary, but only on the first steps and on every tenth.

    A sample would miss a stall of the loader, or count it ten times. So the host's clock times long waits in each step.
    """

    quality = SAMPLED

    def __init__(self, synchronize: Callable[[], object], now: Callable[[], int] = time.perf_counter_ns) -> None:
        super().__init__(synchronize, now)
        self._usual_wall = math.inf  # of the last sampled step, without its long waits
        self._long_wait = 0

    def mark(self, slot: int) -> None:
        waited = self._now() - self._since
        if self._slot == SLOTS["data"] and waited > _STEPS_IN_A_LONG_WAIT * self._usual_wall:
            self._long_wait += waited
        if self.is_sampled:
            self.wait()
        super().mark(slot)

    def restart(self, slot: int) -> None:
        self._long_wait = 0
        super().restart(slot)

    def end_step(self, step: int) -> StepTime:
        timed = self.is_sampled
        self._count_step()
        if self.is_sampled and not timed:
            self.mark(self._slot)  # so that the next step starts on an idle device
        measured = super().end_step(step)._replace(long_wait=self._long_wait)
        self._long_wait = 0
        if not timed:
            return measured._replace(phases=None)
        self._usual_wall = measured.wall - measured.long_wait
        return measured


class EventTimer(_DeviceTimer):
    """Queues an event at each boundary, and reads a step's events once the device has passed them all."""

    reports_late = True

    def __init__(
        self,
        make_event: Callable[[], Event],
        synchronize: Callable[[], object],
        now: Callable[[], int] = time.perf_counter_ns,
    ) -> None:
        super().__init__(synchronize, now)
        self._make_event = make_event
        self._marks: list[tuple[int, Stamp]] = []
        self._unread: deque[tuple[int, list[tuple[int, Stamp]]]] = deque()
        self._has_failed = False
        self.mark(self._slot)

    def mark(self, slot: int) -> None:
        try:
            event = self._make_event()
            event.record()
        except DeviceError:
            self._has_failed = True
        else:
            self._marks.append((slot, event))
        super().mark(slot)

    def restart(self, slot: int) -> None:
        self._marks = [(slot, event) for _, event in self._marks[-1:]]
        super().restart(slot)

    def end_step(self, step: int) -> StepTime:
        if not self._has_failed:
            self._unread.append((step, self._marks))
        self._marks = self._marks[-1:]
        self._count_step()
        return super().end_step(step)._replace(phases=None)

    def late_timings(self) -> list[Timing]:
        timings = []
        while self._unread and has_passed(self._unread[0][1][-1][1]):
            step, marks = self._unread.popleft()
            timings.append(Timing(step=step, times=Phases(*time_by_slot(marks)[:IN_STEP])))
        return timings


def timing_event() -> Event:
    event: Event = paddle.device.Event(enable_timing=True)
    return event


def events_work(make_event: Callable[[], Event]) -> bool:
    """Try timing with events. Paddle 2.6 has the calls, but answers 0."""
    try:
        start, end = make_event(), make_event()
        start.record()
        start.synchronize()
        time.sleep(0.002)
        end.record()
        end.synchronize()
        return bool(start.elapsed_time(end) > 1)
    except PADDLE_ERRORS:
        return False


def open_timer(device: Device, *, in_pipeline: bool = False) -> HostTimer:
    if device.is_cpu:
        return HostTimer()
    if device.is_cuda and events_work(timing_event):
        return EventTimer(timing_event, device.wait)
    if in_pipeline:
        return SyncTimer(device.wait_for_compute)
    return SyncTimer(device.wait)
