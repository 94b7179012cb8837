"""The one owner of the process's peak counters. Trackers, clocks and monitors are all views of it."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import paddle

from paddle_trainer.capture.card import read_card
from paddle_trainer.capture.meter import Meter, MeterSpan, TensorGauge, open_gauges
from paddle_trainer.compat.device import (
    Device,
    around_empty_cache,
    can_stop_caching,
    current_device,
    not_caching,
    paddles_device,
)
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.host.limits import host_limits
from paddle_trainer.host.resident import KernelResident, SampledResident, open_resident_gauge
from paddle_trainer.log import harmless
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.trace.records import EXACT, SAMPLED, UNAVAILABLE, Limit, StageEnd, Usage

_COUNTED = "_paddle_trainer_counted"  # a mark on an exception


class ProcessMeter:
    """The meter of resident memory. Its gauge, which may be a thread, lives only while a level is open."""

    def __init__(self) -> None:
        self._gauge: KernelResident | SampledResident | None = None
        self.meter = Meter(self)
        self.quality = UNAVAILABLE

    def take(self) -> tuple[int, int]:
        return self._gauge.take() if self._gauge else (0, 0)

    @harmless
    def open(self, *, may_reset: bool) -> MeterSpan:
        if self._gauge and self._gauge.resets and not may_reset:
            self.meter.poll()
            self._release_gauge()
        if self._gauge is None:
            self._gauge = open_resident_gauge(may_reset=may_reset)
            self.quality = EXACT if self._gauge.resets else SAMPLED
            self.meter.lifetime.peak = max(self.meter.lifetime.peak, self._gauge.earlier_peak)
        return self.meter.open()

    @harmless
    def close(self, level: MeterSpan) -> MeterSpan:
        try:
            self.meter.close(level)
        finally:
            if self.meter.is_idle:
                self._release_gauge()
        return level

    def _release_gauge(self) -> None:
        gauge, self._gauge = self._gauge, None
        if gauge:
            gauge.close()


class CounterSpan:
    """A stretch of time on every counter. A counter that is unavailable, failed, or was not asked for, is None."""

    def __init__(self, recorder: "Recorder", process: MeterSpan | None) -> None:
        self.recorder = recorder
        self.process = process
        self.tensors, self.reserved = _open(recorder.tensors), _open(recorder.reserved)
        self._earlier_peak = recorder.tensors.peak_so_far if recorder.tensors else 0
        self._earlier_retries = recorder.retries
        self._started = time.perf_counter_ns()
        self.wall = 0
        self.retries = 0

    @property
    def tensor_peak_is_exact(self) -> bool:
        """Without a reset it is, only if it is the highest yet. Otherwise it is a lower bound."""
        return self.recorder.tensor_quality == EXACT or bool(self.tensors and self.tensors.peak > self._earlier_peak)

    def refresh(self) -> "CounterSpan":
        if self.process:
            self.recorder.process.meter.refresh(self.process)
        return self._update(Meter.refresh)

    def close(self) -> "CounterSpan":
        if self.process:
            self.process = self.recorder.process.close(self.process)
        return self._update(Meter.close)

    def usages(self) -> tuple[Usage | None, ...]:
        """Resident, tensor and reserved bytes."""
        return tuple(level.usage() if level else None for level in (self.process, self.tensors, self.reserved))

    def as_stage_end(self, at: int, stage: str, step: int, workers_peak: int | None = None) -> StageEnd:
        rss, tensors, reserved = self.usages()
        return StageEnd(
            at=at,
            stage=stage,
            step=step,
            wall=self.wall,
            rss=rss,
            tensors=tensors,
            reserved=reserved,
            workers_peak=workers_peak,
            retries=self.retries,
        )

    def _update(self, update: Callable[[Meter, MeterSpan], object]) -> "CounterSpan":
        self.tensors = _updated(update, self.recorder.tensors, self.tensors)
        self.reserved = _updated(update, self.recorder.reserved, self.reserved)
        self.wall = time.perf_counter_ns() - self._started
        self.retries = self.recorder.retries - self._earlier_retries
        return self


@harmless
def _open(meter: Meter | None) -> MeterSpan | None:
    return meter.open() if meter else None


@harmless
def _updated(
    update: Callable[[Meter, MeterSpan], object], meter: Meter | None, level: MeterSpan | None
) -> MeterSpan | None:
    if meter and level:
        update(meter, level)
    return level


class Recorder:
    """The meters of one device. Get it from `get_recorder`: a second one would reset the first one's peaks."""

    def __init__(self, device: Device, process: ProcessMeter) -> None:
        self.device = device
        self.process = process
        self.out_of_memory_errors = 0
        self.offloads = 0  # the times that tensors have been moved off the device
        self._tensor_gauge, self._reserved_gauge = open_gauges(device)
        self.tensors, self.tensor_quality = _meter_of(self._tensor_gauge)
        self.reserved, self.reserved_quality = _meter_of(self._reserved_gauge)
        for stat, meter in (("Allocated", self.tensors), ("Reserved", self.reserved)):
            if meter and self.tensor_quality == EXACT and not device.is_cpu:
                device.answer_for_peak(stat, *_scripts_peak(meter))
        if self.reserved:
            around_empty_cache(self.releasing)

    def open(self, *, process: bool = False, may_reset_process_peak: bool = True) -> CounterSpan:
        return CounterSpan(self, self.process.open(may_reset=may_reset_process_peak) if process else None)

    def live_bytes(self) -> int | None:
        """Tensor bytes now. Cheaper than a span, and leaves the peak alone."""
        return max(self._tensor_gauge.current(), 0) if self._tensor_gauge else None

    def tensor_count(self) -> int:
        """The counter as it stands, for differences. On Paddle 2 it drifts, even below zero."""
        return self._tensor_gauge.current() if self._tensor_gauge else 0

    def reserved_bytes(self) -> int | None:
        return self._reserved_gauge.current() if self._reserved_gauge else None

    @property
    def retries(self) -> int:
        return self._reserved_gauge.retries if self._reserved_gauge else 0

    @property
    def sees_retries(self) -> bool:
        return bool(self._reserved_gauge and self._reserved_gauge.falls_are_retries)

    def stop_counting_retries(self) -> None:
        """Paddle Inference releases the cache as a matter of course, which looks just like a retry."""
        if self._reserved_gauge:
            self._reserved_gauge.falls_are_retries = False

    def lifetime_peaks(self) -> tuple[int | None, int | None]:
        """Allocated and reserved, whoever has reset Paddle's peaks since."""
        allocated, reserved = (
            meter.refresh(meter.lifetime).peak if meter else None for meter in (self.tensors, self.reserved)
        )
        return allocated, reserved

    def count_error(self, error: BaseException) -> None:
        """Count running out of memory once, however many handlers the exception passes."""
        if is_out_of_memory(error) and _COUNTED not in vars(error):
            vars(error)[_COUNTED] = True
            self.out_of_memory_errors += 1

    def limits(self) -> list[Limit]:
        """The device's, if it has one that is known, then the host's with the tightest first."""
        capacity = self.device.capacity()
        if capacity is None:
            return host_limits()
        card = read_card(self.device)
        # A capacity below the card's is Paddle's own limit, against which other processes do not count at first.
        taken = card.used - (self.reserved_bytes() or 0) - (card.total - capacity) if card else 0
        return [Limit(kind="device", bytes=capacity, taken=max(taken, 0)), *host_limits()]

    @contextlib.contextmanager
    def releasing(self) -> Iterator[None]:
        """A release that someone asked for looks just like a retry."""
        gauge, meter = self._reserved_gauge, self.reserved
        assert gauge and meter
        meter.poll()
        gauge.releases_expected += 1
        try:
            yield
        finally:
            meter.poll()
            gauge.releases_expected -= 1

    def release_cache(self) -> None:
        """Give the allocator's idle chunks back, unless the device has failed: that would abort the process.

        Paddle's `empty_cache` takes no lock, and corrupts the heap if a loader's thread allocates meanwhile. With
        caching off, freeing any tensor releases the same chunks under the allocator's lock.
        """
        if self.device != paddles_device():  # a predictor's, on which the calls below would not act
            return
        if not self.device.wait():  # freeing waits too, and would be the first to meet the error of a queued kernel
            return
        if not (self.reserved and can_stop_caching()):
            self.device.empty_cache()
            return
        with self.releasing(), not_caching(), contextlib.suppress(MemoryError):  # then it has released them already
            paddle.empty([1], "float32")

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Tensors that come and go inside are in no peak. That takes a counter that can be reset."""
        assert self.tensors
        self.tensors.poll()
        try:
            yield
        finally:
            self.device.allocated().reset_peak()


def _meter_of(gauge: TensorGauge | None) -> tuple[Meter | None, str]:
    """Make a gauge's meter, and say how good its peaks are."""
    if gauge is None:
        return None, UNAVAILABLE
    return Meter(gauge, gauge.earlier_peak), EXACT if gauge.resets else SAMPLED


def _scripts_peak(meter: Meter) -> tuple[Callable[[], int], Callable[[], None]]:
    """Reads and resets `max_memory_allocated()` and its kin for the user's script, as one more level of the meter."""
    level = meter.lifetime

    def reset() -> None:
        nonlocal level
        earlier, level = level, meter.open()
        if earlier is not meter.lifetime:
            meter.close(earlier)

    return lambda: meter.refresh(level).peak, reset


@functools.cache
def _process_meter() -> ProcessMeter:
    return ProcessMeter()


_recorders: dict[Device, Recorder] = {}


def get_recorder(device: Device | None = None) -> Recorder:
    """The recorder of a device, by default of the one that the process works on."""
    device = device or current_device()
    if device not in _recorders:
        _recorders[device] = Recorder(device, _process_meter())
    return _recorders[device]


def existing_recorder() -> Recorder | None:
    """None as long as nothing has touched the device's counters."""
    return _recorders.get(current_device()) if _recorders else None


@when_forked
def _forget_in_child() -> None:
    """The open files under /proc/self are the parent's, and a child must not reset the parent's peak."""
    _recorders.clear()
    _process_meter.cache_clear()
