"""Watches the host while a stage runs, even in the middle of a long operator."""

import threading
import time

from paddle_trainer.capture.meter import Meter
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.host.ticker import Ticker
from paddle_trainer.host.workers import measure_workers
from paddle_trainer.trace.records import Pulse, Workers
from paddle_trainer.training.journal import Journal

_PULSE_SECONDS = 0.5
_REST_PER_SECOND_OF_WORK = 500  # measuring workers walks their page tables, so it gets 0.2% of the time


class Backoff:
    """Says yes at 1, 2, 3, 4, 6, 9, ...: often while things settle, then rarely."""

    def __init__(self, longest_gap: int = 1 << 62) -> None:
        self.count = 0
        self._next = 1
        self._longest_gap = longest_gap

    def is_due(self) -> bool:
        self.count += 1
        if self.count < self._next:
            return False
        self._next += max(1, min(self.count // 2, self._longest_gap))
        return True


class WorkerGauge:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._peak = 0
        self._next_sample = 0.0
        self.unreported: tuple[int, int] | None = None

    def sample(self) -> None:
        with self._lock:
            started = time.monotonic()
            if measured := measure_workers():
                self.unreported = measured
                self._peak = max(self._peak, measured[0])
            self._next_sample = started + (time.monotonic() - started) * _REST_PER_SECOND_OF_WORK

    def sample_if_rested(self) -> None:
        if time.monotonic() >= self._next_sample:
            self.sample()

    def take(self) -> tuple[int, int]:
        with self._lock:
            peak, self._peak = self._peak, 0
        return 0, peak


class HostWatch:
    """Keeps the trace's pulse fresh, and samples the loader's workers."""

    def __init__(self, journal: Journal, *, has_workers: bool) -> None:
        self._journal = journal
        self._gauge = WorkerGauge() if has_workers else None
        self.workers = Meter(self._gauge) if self._gauge else None
        self._beat()
        self._ticker = Ticker("pulse", _PULSE_SECONDS, self._tick)

    def _beat(self) -> None:
        self._journal.writer.set_pulse(Pulse(at=self._journal.now(), rss=resident_bytes(), limit=host_limits()[0]))

    def _tick(self) -> None:
        self._beat()
        if self._gauge:
            self._gauge.sample_if_rested()

    def report_workers(self, step: int, *, sample_now: bool) -> None:
        """Called between batches, since only the training thread appends to the trace."""
        if self._gauge is None:
            return
        if sample_now:
            self._gauge.sample()
        if measured := self._gauge.unreported:
            self._gauge.unreported = None
            self._journal.add(Workers(at=self._journal.now(), step=step, bytes=measured[0], count=measured[1]))

    def stop(self) -> None:
        self._ticker.stop()
        self._beat()
