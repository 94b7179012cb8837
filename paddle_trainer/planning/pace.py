"""Forecasts the time of a step's passes, to rank the choices that fit.

Probes are too small to time: an accelerator spends them waiting for the host. So a pass's effort is counted, as
operators, bytes written and multiplications, and each is priced at a rate measured on the device.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import paddle

from paddle_trainer.compat.device import PADDLE_ERRORS, Device, current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.pricing import Effort
from paddle_trainer.levers.workloads import matrices_of, workload_of
from paddle_trainer.planning.forecast import Forecast, Shape
from paddle_trainer.protocols import PaddleLayer, Tensor
from paddle_trainer.units import FLOAT32_BYTES

_LONG_ENOUGH = 300_000  # nanoseconds, beside which the start of a kernel does not count
_SIDES = (128, 256, 512, 1024, 2048, 4096)
_REPEATS = 7
_TINY_CALLS = 20
# An allocation's share of Python's and autograd's time, in calls of a tiny kernel. benchmarks/budgets.py checks it.
_CALLS_OF_AN_OPERATOR = 3.0


class Rates(NamedTuple):
    """The nanoseconds that one of each takes."""

    operator: float
    byte: float
    multiplication: float


class Pace:
    """Prices the passes of one model. `rates` are for a device that this machine does not have."""

    def __init__(self, model: PaddleLayer, precision: str, rates: Rates | None = None) -> None:
        self._precision = precision
        self._rates = rates
        self._work = workload_of(model)
        self._multiplications_per_token = 0
        for weight in matrices_of(model):
            products = 2 if weight.stop_gradient else 3  # one in forward, and in backward one for each gradient
            self._multiplications_per_token += products * math.prod(weight.shape)

    def nanoseconds(self, forecast: Forecast, choice: Choice) -> int:
        """Forecast forward and backward of one batch, in all its parts."""
        if not forecast.splits(choice):
            choice = choice.in_whole_batches()
        part = forecast.part(choice)
        full_parts, rows_left = divmod(forecast.shape.rows, part.rows)
        total = full_parts * self._one_pass(forecast, choice, part)
        if rows_left:
            total += self._one_pass(forecast, choice, Shape(rows_left, part.length))
        return round(total)

    def _one_pass(self, forecast: Forecast, choice: Choice, shape: Shape) -> float:
        work = self._work.of_batch(shape.rows, shape.length)
        if forecast.splits_backbone:
            work = replace(work, splitting="backbone")
        allocations = [size for _, size in forecast.requests(choice.in_whole_batches(), shape) if size > 0]
        effort = Effort(
            operators=len(allocations),
            bytes_written=sum(allocations) + forecast.steady.gradients,  # each pass adds to the gradients
            multiplications=work.tokens * self._multiplications_per_token,
        )
        for lever in reversed(choice.levers()):
            effort = effort.plus(lever.added_effort(choice[lever.setting], work, effort))
        rates = self._rates or _measure_rates(current_device(), self._precision)
        return (
            effort.operators * _CALLS_OF_AN_OPERATOR * rates.operator
            + effort.bytes_written * rates.byte
            + effort.multiplications * rates.multiplication
        )


class _SquareTime(NamedTuple):
    side: int
    nanoseconds: int


@cache
def _measure_rates(device: Device, precision: str) -> Rates:
    dtype = "float32" if device.is_cpu else precision
    with paddle.no_grad():
        tiny = paddle.ones([2, 2], "float32")
        tiny_calls = _least_time(device, lambda: [tiny * tiny for _ in range(_TINY_CALLS)])
        streaming = _time_when_busy(device, "float32", lambda square: paddle.nn.functional.softmax(square) * square)
        product = _time_when_busy(device, dtype, lambda square: paddle.matmul(square, square))
    return Rates(
        operator=tiny_calls / _TINY_CALLS,
        byte=streaming.nanoseconds / (2 * FLOAT32_BYTES * streaming.side**2),  # it writes two squares
        multiplication=product.nanoseconds / product.side**3,
    )


def _time_when_busy(device: Device, dtype: str, work: Callable[[Tensor], object]) -> _SquareTime:
    """Time `work` on a square that keeps the device busy, or else on the largest that fits."""

    def timed(side: int) -> _SquareTime:
        square = paddle.full([side, side], 1 / side, dtype)
        return _SquareTime(side, _least_time(device, lambda: work(square)))

    found = timed(_SIDES[0])
    for side in _SIDES[1:]:
        if found.nanoseconds >= _LONG_ENOUGH:
            break
        try:
            found = timed(side)
        except PADDLE_ERRORS as error:
            if not is_out_of_memory(error):
                raise
            break
    return found


def _least_time(device: Device, work: Callable[[], object]) -> int:
    times = []
    for _ in range(_REPEATS):
        device.synchronize()
        start = time.perf_counter_ns()
        work()
        device.synchronize()
        times.append(time.perf_counter_ns() - start)
    return min(times)
