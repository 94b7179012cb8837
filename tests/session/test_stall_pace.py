"""How long a pause must be, and what follows it, on a fake clock."""

import logging
import threading
from types import SimpleNamespace

import pytest

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.capture import process
from paddle_trainer.log import logger
from paddle_trainer.session.stalls import StallWatch
from paddle_trainer.trace.reader import read_trace
from paddle_trainer.trace.records import Position, Stall
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import SECOND
from tests.report import runs


class Run:
    is_full = False

    def __init__(self, folder, seconds):
        self.writer, self.time = TraceWriter(folder, runs.header()), 0
        self.add, self.advisor = self.writer.append, SimpleNamespace(digest=Digest(runs.header()))
        self.watch = StallWatch(self, seconds)
        self.watch.begin_steps(1)

    @property
    def stalls(self):
        return [record for record in read_trace(self.writer.path) if isinstance(record, Stall)]

    def now(self):
        return round(self.time * SECOND)

    def spend(self, seconds, step, phase="forward", stage="train"):
        self.watch.moved(Position(at=self.now(), stage=stage, step=step, phase=phase))
        self.time += seconds
        self.watch.check()


@pytest.mark.parametrize(
    ("seconds", "earlier", "place", "wait"),
    [
        (None, [0.016] * 10, (11,), 30),
        (None, [100] * 10, (11,), 1000),
        (None, [500, 0.016], (3,), 30),
        (None, [500], (2,), 5000),
        (None, [], (1,), 1800),
        (None, [1, 1], (2, "save"), 1800),
        (None, [1, 1], (2, "forward", "eval"), 1800),
        (5, [4] * 10, (11,), 5),
        (5, [], (1,), 300),
        (7200, [], (1,), 7200),
    ],
)
def test_the_wait_follows_from_the_pace(tmp_path, seconds, earlier, place, wait):
    run = Run(tmp_path, seconds)
    for step, length in enumerate(earlier, 1):
        run.spend(length, step)
    run.spend(0.99 * wait, *place)
    assert not run.stalls
    run.time += 0.02 * wait
    run.watch.check()
    run.watch.close()
    (stall,) = run.stalls
    assert stall.step == place[0] and "test_the_wait_follows_from_the_pace" in str(stall.threads[0].frames)


def test_each_warning_is_withdrawn_once_when_the_run_moves_on(tmp_path, caplog):
    run = Run(tmp_path, 5)
    for step, length in enumerate([1, 1, 7, 1, 9, 1, 1], 1):
        run.spend(length, step)
    run.watch.close()
    assert [message.partition(" at step")[0] for message in caplog.messages] == [
        "stall: Nothing has moved for 7.0 s",
        "The stall is over: the run moved on after 7.0 s.",
        "stall: Nothing has moved for 9.0 s",
        "The stall is over: the run moved on after 9.0 s.",
    ]
    assert [stall.has_ended for stall in run.stalls] == [False, True, False, True]
    assert run.advisor.digest.stalls.time == 16 * SECOND


def test_a_stall_that_an_exception_ends_is_not_withdrawn(tmp_path, caplog):
    run = Run(tmp_path, 5)
    run.spend(7, 2)
    run.watch.cut_short()
    run.spend(0, 2, "other")
    run.watch.close()
    assert len(caplog.messages) == 1 and not any(stall.has_ended for stall in run.stalls)


class Blockage:
    """Stops the looking thread where it is called. It tells whether the training thread had to wait for it."""

    def __init__(self):
        self._reached, self._released = threading.Event(), threading.Event()
        self._thread = self._has_timed_out = None

    def __call__(self, *_):
        if threading.current_thread() is self._thread and not self._reached.is_set():
            self._reached.set()
            self._has_timed_out = not self._released.wait(20)
        return 1, 1

    def holds_up(self, looking, training):
        self._thread = threading.Thread(target=looking)
        self._thread.start()
        assert self._reached.wait(60)
        training()
        self._released.set()
        self._thread.join()
        return self._has_timed_out


@pytest.mark.parametrize("blocked", ["log", "storage", "workers"])
def test_training_never_waits_for_a_look(tmp_path, monkeypatch, blocked):
    run, blockage, handler = Run(tmp_path, 5), Blockage(), logging.Handler()
    run.spend(0, 2)
    run.time += 7
    handler.emit = blockage
    if blocked == "log":
        monkeypatch.setattr(logger, "handlers", [handler])
    elif blocked == "storage":
        monkeypatch.setattr(run.writer, "append", blockage)
    else:
        monkeypatch.setattr("paddle_trainer.session.stalls.worker_stacks", lambda: blockage() and [])

    def save():
        run.watch.moved(Position(at=run.now(), stage="train", step=2, phase="save"))
        run.watch.cut_short()

    assert not blockage.holds_up(run.watch.check, save)
    run.watch.close()


def test_nor_for_a_measurement_of_the_workers(monkeypatch):
    gauge, blockage, peaks = process._WorkerGauge(), Blockage(), []
    monkeypatch.setattr(process, "measure_workers", blockage)
    assert not blockage.holds_up(gauge.sample, lambda: (gauge.sample(), peaks.append(gauge.take())))
    assert peaks == [(0, 1)]


def test_a_signal_handler_may_end_a_stage_in_the_middle_of_a_measurement(monkeypatch):
    gauge = process._WorkerGauge()
    monkeypatch.setattr(process, "measure_workers", lambda: gauge.take() and (5, 1))
    thread = threading.Thread(target=gauge.sample, daemon=True)
    thread.start()
    thread.join(20)
    assert not thread.is_alive() and gauge.take() == (0, 5)
