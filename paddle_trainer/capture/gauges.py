"""Paddle's counters as gauges. What a counter can do is found by trying it."""

import paddle

from paddle_trainer.capture.device import Counter, Device, read_flag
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


class TensorGauge:
    """Without a reset, a peak is known only when it is the highest so far. Otherwise the edges bound it from below."""

    def __init__(self, counter: Counter, *, resets: bool, earlier_peak: int) -> None:
        self.resets = resets
        self.current = counter.current
        self._peak = counter.peak
        self._reset_peak = counter.reset_peak
        self._last = 0
        self._highest = self.earlier_peak = earlier_peak

    def take(self) -> tuple[int, int]:
        # Counters are kept per thread: a peak can read below the edges, and Paddle 2.6 can go below zero.
        current, peak = self.current(), self._peak()
        if current < 0:
            current = 0
        if self.resets:
            self._reset_peak()
        elif peak > self._highest:
            self._highest = peak
        else:
            peak = 0
        peak = max(peak, current, self._last)
        self._last = current
        return current, peak


class ReservedGauge(TensorGauge):
    """Also counts the allocator's retries, for which Paddle has no counter.

    A caching allocator releases memory only when asked to, or to retry a request that failed. So a fall that nobody
    asked for proves a retry. Two falls between readings count as one, and regrowth hides some: a lower bound.
    """

    retries = 0
    falls_are_retries = False

    def take(self) -> tuple[int, int]:
        current, peak = super().take()
        if current < peak and self.falls_are_retries:
            self.retries += self.resets or peak - current > peak * _LEAST_RETRY_SHARE_ON_PADDLE_2
        return current, peak


def open_gauges(device: Device) -> tuple[TensorGauge | None, ReservedGauge | None]:
    """Allocated and reserved bytes. None for a counter that is missing or does not move."""
    allocated = device.allocated()
    try:
        earlier_peak = allocated.peak()
        if not any(_counts(allocated) for _ in range(_SELF_TEST_TRIES)):
            return None, None
    except Exception:  # each build fails in its own way
        return None, None
    resets = any(_resets(allocated) for _ in range(_SELF_TEST_TRIES))
    tensors = TensorGauge(allocated, resets=resets, earlier_peak=earlier_peak)
    return tensors, None if device.is_cpu else _open_reserved(device.reserved(), resets=resets)


def _open_reserved(counter: Counter, *, resets: bool) -> ReservedGauge | None:
    try:
        gauge = ReservedGauge(counter, resets=resets, earlier_peak=counter.peak())
        gauge.take()
    except Exception:
        return None
    caches = read_flag("FLAGS_allocator_strategy") == "auto_growth" and not any(map(read_flag, _NON_CACHING_FLAGS))
    gauge.falls_are_retries = caches
    return gauge if gauge.earlier_peak else None


def _known_tensor() -> paddle.Tensor:
    with paddle.no_grad():
        return paddle.zeros([_SELF_TEST_BYTES // 4], dtype="float32")


def _counts(counter: Counter) -> bool:
    before = counter.current()
    tensor = _known_tensor()
    rise = counter.current() - before
    del tensor
    return rise >= _SELF_TEST_BYTES


def _resets(counter: Counter) -> bool:
    try:
        _known_tensor()
        counter.reset_peak()
        return counter.peak() - counter.current() < _SELF_TEST_BYTES // 2
    except Exception:
        return False
