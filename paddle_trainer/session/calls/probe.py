"""Makes one call between two readings of the clock and the counters, and tells whether another call came between."""

import functools
import itertools
import operator
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from paddle_trainer.capture.meter import MeterSpan
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.compat.device import Device
from paddle_trainer.host.heap import open_heap_gauge
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.trace.records import EXACT

Action = Callable[[], Any]

_BEFORE_THE_COUNTERS, _FOR_EACH_COUNTER = 3, 4  # readings
_perform = operator.methodcaller("__call__")
_do_nothing: Action = type(None)
_running: list[None] = []  # one for each call in progress, in any thread
_tickets = itertools.count()  # one is drawn at each end of each call


@when_forked
def _forget_the_parents_calls() -> None:
    """They never end in the child. A new list leaves the old one whole for a call that has forked."""
    global _running
    _running = []


class CounterReading(NamedTuple):
    """One device's tensor bytes around a call."""

    device: Device
    start: int
    end: int
    peak: int | None  # where it cannot be reset, it is known only if it is the highest so far


class CallReading(NamedTuple):
    at: int  # of `perf_counter_ns`, as it ended
    wall: int
    overlaps: bool  # so its time may include that of another call
    counters: list[CounterReading]  # the host's last
    owns_counters: bool  # no other call has moved them
    native_growth: int | None  # of host memory outside tensors, if that was read


class CallProbe:
    """The readings to take around a call, as a list of native functions.

    Python switches threads only between bytecodes, and `map` runs none. So a predictor that keeps the GIL is measured
    in one piece with its readings, and neither another thread's call nor the wait for the GIL is charged to it.
    """

    def __init__(self, recorders: list[Recorder], *, reads_heap: bool = False) -> None:
        """`recorders` are those whose tensors to count, with the host's last."""
        self._meters = [(each.device, each.tensors, each.tensor_quality == EXACT) for each in recorders if each.tensors]
        self._accelerators = [each.device for each in recorders if not each.device.is_cpu]
        self._heap = open_heap_gauge()
        read_heap = _do_nothing
        if reads_heap:
            read_heap = self._heap.read if self._heap else resident_bytes
        before: list[Action] = []
        after: list[Action] = []
        for device, meter, resets in self._meters:
            counter = device.allocated()
            readings = [counter.peak, counter.current, counter.reset_peak if resets else _do_nothing]
            # The meter resets the peak too if it is read during the call, as when the layers are measured.
            before += [*readings, functools.partial(setattr, meter.gauge, "erased_peak", 0)]
            after += [*readings, functools.partial(getattr, meter.gauge, "erased_peak")]
        enter = functools.partial(_running.append, None)
        self._before = (enter, _running.__len__, _tickets.__next__, *before, read_heap, perf_counter_ns)
        self._after = (_running.pop, perf_counter_ns, _tickets.__next__, *after, read_heap)

    def run(self, work: Action, values: list[Any], *, is_native: bool) -> Any:
        """Call `work`, and put the readings into `values`, even if it raises."""
        place = len(self._before)
        try:
            if is_native:
                values.extend(map(_perform, (*self._before, work, *self._after)))
            else:  # `map` would swallow a StopIteration
                values.extend(map(_perform, self._before))
                values.append(work())
            return values[place]
        finally:
            values[place : place + 1] = [None]  # the result is the program's to keep
            if len(values) == place + 1:
                values.extend(map(_perform, self._after))

    def finish(self, values: list[Any], *, has_failed: bool, apart_from: MeterSpan | None) -> None:
        """Give the meters the peaks that the probe has reset, and wait for the work that the call has queued."""
        before = _BEFORE_THE_COUNTERS
        after = len(self._before) + 1 + _BEFORE_THE_COUNTERS
        for _, meter, resets in self._meters:
            if resets:
                meter.raise_peaks(values[before], values[after], apart_from)
            before += _FOR_EACH_COUNTER
            after += _FOR_EACH_COUNTER
        if self._accelerators and not has_failed:
            for device in self._accelerators:
                device.wait_for_compute()
            values.append((perf_counter_ns(), next(_tickets)))
        else:
            values.append(None)

    def reading_of(self, values: list[Any]) -> CallReading:
        _, running, ticket, *before, heap_before, began = values[: len(self._before)]
        _, ended, next_ticket, *after, heap_after, after_waiting = values[len(self._before) + 1 :]
        owns_counters = running == 1 and next_ticket == ticket + 1
        overlaps = not owns_counters
        if after_waiting:
            ended, last_ticket = after_waiting
            overlaps |= last_ticket != next_ticket + 1
        counters = []
        for index, (device, _, resets) in enumerate(self._meters):
            own = slice(_FOR_EACH_COUNTER * index, _FOR_EACH_COUNTER * (index + 1))
            earlier_peak, start, _, _ = before[own]
            peak, end, _, erased = after[own]
            is_known = resets or peak > earlier_peak
            counters.append(CounterReading(device, start, end, max(peak, erased, start, end) if is_known else None))
        native_growth = None
        if heap_before is not None and counters:
            host = counters[-1]
            native_growth = self._in_use(heap_after) - self._in_use(heap_before) - (host.end - host.start)
        return CallReading(ended, ended - began, overlaps, counters, owns_counters, native_growth)

    def _in_use(self, reading: Any) -> int:
        return self._heap.level(reading).used if self._heap else int(reading)
