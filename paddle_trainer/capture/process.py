"""What is read once a step or less: resident and reserved bytes, the loader's workers, the limits and the pulse."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from paddle_trainer.capture.card import Utilisation
from paddle_trainer.capture.meter import Meter, MeterSpan
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.host.heap import open_heap_gauge
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.processes import Ticker, measure_workers
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import PULSE_SECONDS, AnyRecord, Checkpoint, Limits, Pulse, Usage, Workers

_REST_PER_SECOND_OF_WORK = 500  # measuring workers walks their page tables, so it gets 0.2% of the time
_LONGEST_GAP_BETWEEN_LIMITS = 128


class Sink(Protocol):
    def now(self) -> int: ...
    def add(self, record: AnyRecord) -> None: ...


class ThinningSchedule:
    """Is due at the calls 1, 2, 3, 4, 6, 9, ...: often while things settle, then rarely."""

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


class _WorkerGauge:
    """Samples the workers' memory from two threads. Neither waits for the other, since a sample can take long."""

    def __init__(self) -> None:
        self._peaks: dict[int, int] = {}  # by thread, so that no thread overwrites another's
        self._next_sample = 0.0
        self.unreported: tuple[int, int] | None = None

    def sample(self) -> None:
        started, thread = time.monotonic(), threading.get_ident()
        measured = measure_workers()
        if measured:
            self.unreported = measured
            self._peaks[thread] = max(self._peaks.get(thread, 0), measured[0])
        self._next_sample = started + (time.monotonic() - started) * _REST_PER_SECOND_OF_WORK

    def sample_if_rested(self) -> None:
        if time.monotonic() >= self._next_sample:
            self.sample()

    def take(self) -> tuple[int, int]:
        peaks, self._peaks = self._peaks, {}
        return 0, max(peaks.copy().values(), default=0)


class _PerStep:
    """One meter's usage in each step, leaving out the times when it is suspended."""

    def __init__(self, meter: Meter | None) -> None:
        self._meter = meter
        self._level: MeterSpan | None = None
        self._peak_so_far = 0

    @harmless
    def resume(self) -> None:
        if self._meter and self._level is None:
            self._level = self._meter.open()

    @harmless
    def suspend(self) -> bool:
        """Whether it was running."""
        level, self._level = self._level, None
        if self._meter and level:
            self._meter.close(level)
            self._peak_so_far = max(self._peak_so_far, level.peak)
        return level is not None

    @harmless
    def end_step(self) -> Usage | None:
        if self._meter is None or self._level is None:
            return None
        end, peak = self._meter.restart(self._level)
        peak_before_pauses, self._peak_so_far = self._peak_so_far, 0
        return Usage(end, max(peak, peak_before_pauses))


class ProcessWatch:
    """Measures the process while a stage is open. Its thread keeps the pulse fresh, even during a long operator."""

    def __init__(
        self,
        recorder: Recorder,
        sink: Sink,
        set_pulse: Callable[[Pulse], None],
        on_tick: Callable[[], object],
        *,
        has_workers: bool,
    ) -> None:
        self._recorder = recorder
        self._sink = sink
        self._set_pulse, self._on_tick = set_pulse, on_tick
        self._rss = _PerStep(None if recorder.process.meter.is_idle else recorder.process.meter)
        self._reserved = _PerStep(recorder.reserved)
        self._retries = recorder.retries
        self._gauge = _WorkerGauge() if has_workers else None
        self._workers = Meter(self._gauge) if self._gauge else None
        self._workers_by_stage: dict[str, MeterSpan] = {}
        self._worker_samples = ThinningSchedule()
        self._limit_readings = ThinningSchedule(_LONGEST_GAP_BETWEEN_LIMITS)
        self._utilisation = Utilisation(recorder.device)

    def start(self) -> int:
        """Start the thread, and give its native id."""
        self._ticker = Ticker(PULSE_SECONDS, self._tick)
        self._beat()  # which opens the files that the thread will read
        return self._ticker.native_id

    @harmless
    def _beat(self) -> None:
        busy = self._utilisation.read()
        self._set_pulse(Pulse(at=self._sink.now(), rss=resident_bytes(), limit=host_limits()[0], utilisation=busy))

    def _tick(self) -> None:
        self._on_tick()
        self._beat()
        if self._gauge:
            self._gauge.sample_if_rested()

    def begin_stage(self, stage: str) -> None:
        if self._workers:
            self._workers_by_stage[stage] = self._workers.open()

    def end_stage(self, stage: str) -> int | None:
        """The workers' peak, if any was seen."""
        level = self._workers_by_stage.pop(stage, None)
        if not (level and self._workers):
            return None
        self._workers.close(level)
        return level.peak or None

    def begin_steps(self) -> None:
        self._rss.resume()
        self._reserved.resume()

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Leave evaluation or a checkpoint out of the step's peaks."""
        running = [meter for meter in (self._rss, self._reserved) if meter.suspend()]
        try:
            yield
        finally:
            for meter in running:
                meter.resume()

    @contextlib.contextmanager
    def saving(self, step: int) -> Iterator[None]:
        """Record the time and the memory that a checkpoint takes."""
        with contextlib.closing(self._recorder.open(process=True)) as span:
            yield
        rss, tensors, _ = span.usages()
        self._sink.add(Checkpoint(at=self._sink.now(), step=step, wall=span.wall, rss=rss, tensors=tensors))

    def end_step(self) -> tuple[Usage | None, Usage | None, int]:
        """Give a `Step` its `rss`, `reserved` and `retries`."""
        rss = self._rss.end_step()
        if self._recorder.reserved is None:
            return rss, None, 0
        reserved = self._reserved.end_step()
        earlier, self._retries = self._retries, self._recorder.retries
        return rss, reserved, self._retries - earlier

    def after_step(self, step: int) -> None:
        """Read the workers and the limits, if they are due."""
        if self._gauge:
            self.report_workers(step, sample_now=self._worker_samples.is_due())
        if self._limit_readings.is_due():
            self._report_limits(step)

    @harmless
    def _report_limits(self, step: int) -> None:
        heap = open_heap_gauge()
        free = heap.level(heap.read()).free if heap else None
        self._sink.add(Limits(at=self._sink.now(), step=step, limits=self._recorder.limits(), heap_free=free))

    @harmless
    def report_workers(self, step: int, *, sample_now: bool) -> None:
        if self._gauge is None:
            return
        if sample_now:
            self._gauge.sample()
        measured, self._gauge.unreported = self._gauge.unreported, None
        if measured:
            self._sink.add(Workers(at=self._sink.now(), step=step, bytes=measured[0], count=measured[1]))

    def stop(self) -> None:
        self._rss.suspend()
        self._reserved.suspend()
        self._ticker.stop()
        self._beat()
