"""Tells a rank's own work from its waiting for the others, on a sample of the steps.

A step takes equally long on every rank, so only this shows which one is slow. Every call that can wait for another rank
is timed on the stream that computes. Nothing here waits for the device, or starts a collective.
"""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable

import paddle

from paddle_trainer.capture.timers import IN_STEP, SLOT_COUNT, SLOTS, Stamp, events_work, time_by_slot, timing_event
from paddle_trainer.compat.communication import after_gradient_is_stored, around_waits
from paddle_trainer.compat.device import Device, has_passed
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call, PaddleLayer, Tensor
from paddle_trainer.runtime.signals import native_callback
from paddle_trainer.trace.records import Busy, Phases
from paddle_trainer.units import MILLISECOND

_FIRST_STEPS = range(4, 12)  # after the warm-up
_THEN_EVERY = 13  # a prime, so as not to keep meeting what a callback does every tenth step
_WAITING = SLOT_COUNT  # a slot of its own


class _HostStamp:
    def __init__(self) -> None:
        self.at = time.perf_counter_ns()

    def query(self) -> bool:
        return True

    def elapsed_time(self, later: "_HostStamp") -> float:
        return (later.at - self.at) / MILLISECOND


def _event_stamp() -> Stamp:
    event = timing_event()
    event.record()
    return event


def _stamp_if_idle(event: paddle.device.Event) -> Stamp | None:
    """The host's clock speaks for a device only while that has nothing queued."""
    event.record()
    return _HostStamp() if event.query() else None


@functools.cache
def _lasting_event(device: Device) -> paddle.device.Event:
    """A plug-in's event waits as it is destroyed, or aborts the process if the device has failed."""
    return paddle.device.Event()


def _stamps_for(device: Device) -> Callable[[], Stamp | None]:
    if device.is_cpu:
        return _HostStamp
    if device.is_cuda and events_work(timing_event):
        return _event_stamp
    return functools.partial(_stamp_if_idle, _lasting_event(device))


class BusyClock:
    """Times a rank's own work and its waiting.

    Between sampled steps it has nothing in place but one idle hook on each of `DataParallel`'s parameters.
    """

    def __init__(self, stamp: Callable[[], Stamp | None], pipeline_stage: int = 0) -> None:
        self._stamp = harmless(stamp)
        self._pipeline_stage = pipeline_stage
        self._steps = 0
        self._slot = SLOTS["other"]
        self._is_waiting = self._has_given_up = self._follows_reducer = False
        self._marks: list[tuple[int, Stamp]] | None = None  # None unless this step is sampled
        self._unread: deque[tuple[int, list[tuple[int, Stamp]]]] = deque()
        self._undo = contextlib.ExitStack()

    def mark(self, slot: int) -> None:
        """Charge the rank's own work from now on to this slot."""
        self._slot, self._is_waiting = slot, False
        self._stamp_for(slot)

    @harmless
    def end_step(self, step: int, model: PaddleLayer) -> list[Busy]:
        """The step ends at the last mark. Returns the samples that the device has got through by now."""
        if self._marks:
            self._unread.append((step, self._marks))
        self.stop()
        self._steps += 1
        following = self._steps + 1
        if not self._has_given_up and (following in _FIRST_STEPS or following % _THEN_EVERY == 0):
            self._start(model)
        samples = []
        while self._unread and has_passed(self._unread[0][1][-1][1]):
            samples.append(self._sum_up(*self._unread.popleft()))
        return samples

    def stop(self) -> None:
        self._marks = None
        self._undo.close()

    def _start(self, model: PaddleLayer) -> None:
        self._undo.enter_context(around_waits(self._timed))
        if isinstance(model, paddle.DataParallel):
            self._follow_reducer([parameter for parameter in model.parameters() if not parameter.stop_gradient])
        self._marks = []
        self._stamp_for(self._slot)

    def _follow_reducer(self, parameters: list[Tensor]) -> None:
        """It all-reduces from C++ as each gradient is stored: after `register_hook`s, before later backward hooks."""
        begin = native_callback(lambda _: self._begin_waiting())
        for parameter in parameters:
            self._undo.callback(parameter.register_hook(begin).remove)
        if not self._follows_reducer:
            self._follows_reducer = True
            for parameter in parameters:
                after_gradient_is_stored(parameter, self._end_waiting)

    def _timed(self, call: Call, *args: object, **kwargs: object) -> object:
        self._begin_waiting()
        try:
            return call(*args, **kwargs)
        finally:
            self._end_waiting()

    def _begin_waiting(self) -> None:
        if self._marks is not None and self._slot < IN_STEP and not self._is_waiting:
            self._is_waiting = True
            self._stamp_for(_WAITING)

    def _end_waiting(self) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._stamp_for(self._slot)

    def _stamp_for(self, slot: int) -> None:
        if self._marks is None:
            return
        stamp = self._stamp()
        if stamp:
            self._marks.append((slot, stamp))
        else:
            self._marks, self._has_given_up = None, True
            self._unread.clear()

    def _sum_up(self, step: int, marks: list[tuple[int, Stamp]]) -> Busy:
        spent = time_by_slot(marks, _WAITING + 1)
        times = Phases(*spent[:IN_STEP])
        return Busy(step=step, times=times, waited=spent[_WAITING], pipeline_stage=self._pipeline_stage)


@harmless
def open_busy_clock(device: Device, pipeline_stage: int) -> BusyClock | None:
    """None for a rank that is alone."""
    return BusyClock(_stamps_for(device), pipeline_stage) if paddle.distributed.get_world_size() > 1 else None
