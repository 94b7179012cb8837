"""Gives any number of overlapping stretches of time their own peak, from a counter that keeps only one.

What one of Paddle's counters can do is found by trying it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol

from paddle_trainer.compat.device import PADDLE_ERRORS, Counter, Device, read_flag
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Usage
from paddle_trainer.units import KIB

_SELF_TEST_BYTES = 64 * KIB
_SELF_TEST_TRIES = 3  # a loader's thread may allocate or free at the same moment

# Paddle 2 forgets what a thread reserved when that thread ends, as the loader's does. That is a few batches' worth.
_LEAST_RETRY_SHARE_ON_PADDLE_2 = 0.05

# With any of these the allocator gives memory back as a matter of course.
_NON_CACHING_FLAGS = (
    "FLAGS_use_system_allocator",
    "FLAGS_free_idle_chunk",
    "FLAGS_free_when_no_cache_hit",
    "FLAGS_use_cuda_malloc_async_allocator",
)


class Gauge(Protocol):
    def take(self) -> tuple[int, int]:
        """The bytes now, and their peak since the call before."""


class MeterSpan:
    """One counter over one stretch of time. `end` and `peak` are final once the meter has closed it."""

    __slots__ = ("end", "peak", "start")

    def __init__(self, start: int) -> None:
        self.start = self.end = self.peak = start

    def usage(self) -> Usage:
        return Usage(self.end, self.peak)


class Meter:
    """A stack of open spans.

    Each reading goes to the newest span, and a span that closes hands its peak to the one below. So a span's
    peak is the highest of itself and all above it, and spans may close in any order.
    """

    def __init__(self, gauge: Gauge, earlier_peak: int = 0) -> None:
        self.gauge = gauge
        self.lifetime = MeterSpan(earlier_peak)
        self._open = [self.lifetime]
        self._lock = threading.RLock()

    @property
    def is_idle(self) -> bool:
        return len(self._open) == 1

    @property
    def peak_so_far(self) -> int:
        """The lifetime peak up to the last reading."""
        return max(span.peak for span in self._open)

    def open(self) -> MeterSpan:
        with self._lock:
            span = MeterSpan(self._read())
            self._open.append(span)
            return span

    def refresh(self, span: MeterSpan) -> MeterSpan:
        """Bring an open span up to now."""
        with self._lock:
            span.end = self._read()
            span.peak = max(above.peak for above in self._open[self._open.index(span) :])
            return span

    def close(self, span: MeterSpan) -> None:
        with self._lock:
            try:
                self.refresh(span)
            finally:
                index = self._open.index(span)
                below = self._open[index - 1]
                below.peak = max(below.peak, span.peak)
                del self._open[index]

    def restart(self, span: MeterSpan) -> tuple[int, int]:
        """Give an open span's end and peak, and start it anew on the same reading."""
        with self._lock:
            stack = self._open
            if stack[-1] is span:
                end, peak = self.gauge.take()
                if span.peak > peak:
                    peak = span.peak
                if peak > stack[-2].peak:
                    stack[-2].peak = peak
            else:
                self.close(span)
                stack.append(span)
                end, peak = span.end, span.peak
            span.start = span.end = span.peak = end
            return end, peak

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """What happens inside counts towards the lifetime's peak, and towards no other span that is open now."""
        with self._lock:
            self._read()
            peaks = [(span, span.peak) for span in self._open[1:]]
        try:
            yield
        finally:
            with self._lock:
                self.refresh(self.lifetime)
                for span, peak in peaks:
                    span.peak = peak

    def raise_peaks(self, earlier: int, peak: int, apart_from: MeterSpan | None) -> None:
        """Take two peaks that someone else has read and reset. The second is none of `apart_from`'s."""
        for span in self._open:
            if earlier > span.peak:
                span.peak = earlier
            if peak > span.peak and span is not apart_from:
                span.peak = peak

    def poll(self) -> None:
        with self._lock:
            self._read()

    def _read(self) -> int:
        current, peak = self.gauge.take()
        newest = self._open[-1]
        if peak > newest.peak:
            newest.peak = peak
        return current


class TensorGauge:
    """Reads one of Paddle's counters, and resets its peak.

    Without a reset, a peak is known only when it is the highest so far. Otherwise the edges bound it from below.
    """

    def __init__(self, counter: Counter, *, resets: bool, earlier_peak: int) -> None:
        self.resets = resets
        self.current = counter.current
        self.erased_peak = 0  # the highest that it has reset, for another reader of the counter, who may set it to 0
        self._peak = counter.peak
        self._reset_peak = counter.reset_peak
        self._last = 0
        self._highest = self.earlier_peak = earlier_peak

    def take(self) -> tuple[int, int]:
        current, peak = self.current(), self._peak()
        if self.resets:
            self._reset_peak()
            if peak > self.erased_peak:
                self.erased_peak = peak
        elif peak > self._highest:
            self._highest = peak
        else:
            peak = 0
        # Counters are kept per thread: a peak can read below the edges, and Paddle 2.6 can go below zero.
        if current < 0:
            current = 0
        if peak < current or peak < self._last:
            peak = max(current, self._last)
        self._last = current
        return current, peak


class ReservedGauge(TensorGauge):
    """Also counts the allocator's retries, for which Paddle has no counter.

    A caching allocator releases memory only when asked to, or to retry a request that failed. So a fall that nobody
    asked for proves a retry. Two falls between readings count as one, and regrowth hides some: a lower bound.
    """

    retries = releases_expected = 0
    falls_are_retries = False

    def take(self) -> tuple[int, int]:
        current, peak = super().take()
        if current < peak and self.falls_are_retries and not self.releases_expected:
            self.retries += self.resets or peak - current > peak * _LEAST_RETRY_SHARE_ON_PADDLE_2
        return current, peak


def open_gauges(device: Device) -> tuple[TensorGauge | None, ReservedGauge | None]:
    """Open the gauges of allocated and reserved bytes. One is None if its counter is missing or does not move."""
    allocated = harmless(device.allocated)()
    if allocated is None:
        return None, None
    try:
        earlier_peak = allocated.peak()
        if not any(_counts(allocated, device) for _ in range(_SELF_TEST_TRIES)):
            return None, None
    except PADDLE_ERRORS:
        return None, None
    resets = any(_resets(allocated, device) for _ in range(_SELF_TEST_TRIES))
    tensors = TensorGauge(allocated, resets=resets, earlier_peak=earlier_peak)
    if device.is_cpu:
        return tensors, None
    return tensors, _open_reserved(device.reserved(), resets=resets)


def _open_reserved(counter: Counter, *, resets: bool) -> ReservedGauge | None:
    try:
        gauge = ReservedGauge(counter, resets=resets, earlier_peak=counter.peak())
        gauge.take()
    except PADDLE_ERRORS:
        return None
    caches = read_flag("FLAGS_allocator_strategy") == "auto_growth" and not any(map(read_flag, _NON_CACHING_FLAGS))
    gauge.falls_are_retries = caches
    return gauge if gauge.earlier_peak else None


def _counts(counter: Counter, device: Device) -> bool:
    before = counter.current()
    tensor = device.zeros(_SELF_TEST_BYTES)
    rise = counter.current() - before
    del tensor
    return rise >= _SELF_TEST_BYTES


def _resets(counter: Counter, device: Device) -> bool:
    try:
        device.zeros(_SELF_TEST_BYTES)
        counter.reset_peak()
        return counter.peak() - counter.current() < _SELF_TEST_BYTES // 2
    except PADDLE_ERRORS:
        return False
