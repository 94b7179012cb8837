"""Measures how fast the device runs an operator, writes, multiplies, and moves bytes to the host and back."""

import io
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.device import PADDLE_ERRORS, Device, can_stop_caching, current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.link import CopyStream, empty_on_host
from paddle_trainer.compat.storage import raw_bytes
from paddle_trainer.levers.device_errors import CachingOff, followed_by
from paddle_trainer.levers.pricing import Effort
from paddle_trainer.protocols import Tensor
from paddle_trainer.units import FLOAT32_BYTES

_LONG_ENOUGH = 300_000  # nanoseconds, beside which the start of a kernel does not count
_SIDES = (64, 128, 256, 512, 1024, 2048, 4096)
_SQUARES_AT_ONCE = 5  # with the smaller ones that the allocator's cache still has
_REPEATS = 7
_TINY_CALLS = 20
# An allocation's share of Python's and autograd's time, in calls of a tiny kernel. benchmarks/budgets.py checks it.
_CALLS_OF_AN_OPERATOR = 3.0


class Rates(NamedTuple):
    """The nanoseconds that one of each takes."""

    operator: float
    byte: float
    multiplication: float
    moved_byte: float  # to the host and back

    def of(self, effort: Effort) -> float:
        return (
            effort.operators * _CALLS_OF_AN_OPERATOR * self.operator
            + effort.bytes_written * self.byte
            + effort.multiplications * self.multiplication
            + effort.bytes_moved * self.moved_byte
        )


_measured: dict[tuple[Device, str, bool], Rates] = {}


def measured_rates(precision: str, room: int, *, is_cached: bool) -> Rates:
    """Return the current device's rates. The first call measures them, and takes at most `room` bytes for it."""
    device = current_device()
    key = device, precision, is_cached
    if key not in _measured:
        stopwatch = _KernelTimer(device, precision, room)
        if is_cached:
            with followed_by(get_recorder().release_cache), CachingOff.paused():
                _measured[key] = stopwatch.rates()
        else:
            _measured[key] = _without_cache(stopwatch, measured_rates(precision, room, is_cached=True))
    return _measured[key]


def _without_cache(stopwatch: "_KernelTimer", cached: Rates) -> Rates:
    """Each tensor is then asked of the driver, and handed back."""
    recorder = get_recorder()
    if recorder.device.is_cpu or not (recorder.reserved and can_stop_caching()):
        return cached
    caching_off = CachingOff(recorder)
    caching_off.start()
    with followed_by(caching_off.stop):
        uncached = stopwatch.rates()
    return cached._replace(operator=max(cached.operator, uncached.operator), byte=max(cached.byte, uncached.byte))


class _SquareTime(NamedTuple):
    side: int
    nanoseconds: int


class _KernelTimer:
    def __init__(self, device: Device, precision: str, room: int) -> None:
        self._device = device
        self._dtype = "float32" if device.is_cpu else precision
        self._larger_sides = [side for side in _SIDES[1:] if _SQUARES_AT_ONCE * FLOAT32_BYTES * side**2 <= room]

    def rates(self) -> Rates:
        with paddle.no_grad():
            tiny = paddle.ones([2, 2], "float32")
            tiny_calls = self._least_time(lambda: [tiny * tiny for _ in range(_TINY_CALLS)])
            streaming = self._time_when_busy("float32", lambda square: paddle.nn.functional.softmax(square) * square)
            product = self._time_when_busy(self._dtype, lambda square: paddle.matmul(square, square))
            moving = self._time_round_trip()
        return Rates(
            operator=tiny_calls / _TINY_CALLS,
            byte=streaming.nanoseconds / (2 * FLOAT32_BYTES * streaming.side**2),  # it writes two squares
            multiplication=product.nanoseconds / product.side**3,
            moved_byte=moving.nanoseconds / (FLOAT32_BYTES * moving.side**2),
        )

    def _time_round_trip(self) -> _SquareTime:
        """Time a square's way to where offloaded tensors wait, and back."""
        if self._device.is_cpu:
            with tempfile.TemporaryFile(buffering=0) as file:
                return self._time_when_busy("float32", partial(_through_a_file, file))
        stream = CopyStream()
        home_of = cache(lambda side: empty_on_host([side, side], paddle.float32))

        def through_the_host(square: Tensor) -> None:
            home = home_of(square.shape[0])
            stream.copy(square, home).wait()
            stream.copy(home, square).wait()

        return self._time_when_busy("float32", through_the_host)

    def _time_when_busy(self, dtype: str, work: Callable[[Tensor], object]) -> _SquareTime:
        """Time `work` on a square that keeps the device busy, or else on the largest that fits."""

        def timed(side: int) -> _SquareTime:
            square = paddle.full([side, side], 1 / side, dtype)
            return _SquareTime(side, self._least_time(lambda: work(square)))

        found = timed(_SIDES[0])
        for side in self._larger_sides:
            if found.nanoseconds >= _LONG_ENOUGH:
                break
            try:
                found = timed(side)
            except PADDLE_ERRORS as error:
                if not is_out_of_memory(error):
                    raise
                break
        return found

    def _least_time(self, work: Callable[[], object]) -> int:
        times = []
        for _ in range(_REPEATS):
            self._device.synchronize()
            start = time.perf_counter_ns()
            work()
            self._device.synchronize()
            times.append(time.perf_counter_ns() - start)
        return min(times)


def _through_a_file(file: io.FileIO, square: Tensor) -> None:
    for move in (file.write, file.readinto):
        file.seek(0)
        move(raw_bytes(square))
