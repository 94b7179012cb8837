"""The busy clock on a simulated GPU, whose work lags the host: no host clock could tell its waits from its work."""

from unittest import mock

import paddle

from paddle_trainer.capture import busy
from paddle_trainer.compat.device import Device
from paddle_trainer.trace.records import Phases
from paddle_trainer.units import MILLISECOND


class Stream:
    """Launching takes no time. The device has got as far as `done`, in milliseconds."""

    def __init__(self):
        self.queued = self.done = 0

    def launch(self, milliseconds):
        self.queued += milliseconds

    def event(self, enable_timing=False):
        event = mock.NonCallableMock(spec=["record", "query", "elapsed_time"])  # it cannot be waited for
        event.record = lambda: setattr(event, "at", self.queued)
        event.query = lambda: event.at <= self.done
        event.elapsed_time = lambda later: later.at - event.at
        return event


def sample(timed_events, steps):
    stream, found = Stream(), []
    paddle.base.core.task.wait = lambda task: stream.launch(50)
    paddle.device.Event = stream.event
    paddle.distributed.get_world_size = lambda: 2
    busy.events_work = lambda make_event: timed_events
    clock = busy.open_busy_clock(Device("gpu"), 0)
    for step in range(1, steps + 1):
        stream.done = stream.queued
        for phase, work, collectives in (("forward", 10, 1), ("backward", 20, 2), ("eval", 99, 1), ("other", 0, 0)):
            clock.mark(busy.SLOTS[phase])
            stream.launch(work)
            for _ in range(collectives):
                paddle.base.core.task.wait(None)
        clock.mark(busy.SLOTS["other"])
        found += clock.end_step(step, paddle.nn.Layer())
    return found


def test_waits_are_timed_on_the_stream_and_read_once_the_device_is_past_them(isolated):
    samples = isolated(sample, timed_events=True, steps=26)
    assert [each.step for each in samples] == [*range(4, 12), 13]  # 26 is still running
    assert {(each.times, each.waited) for each in samples} == {
        (Phases(0, 10 * MILLISECOND, 20 * MILLISECOND, 0, 0), 150 * MILLISECOND)
    }


def test_a_device_that_lags_and_cannot_time_events_gives_no_samples(isolated):
    assert isolated(sample, timed_events=False, steps=14) == []
