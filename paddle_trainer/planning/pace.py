"""Forecasts the time of a step's passes, to rank the choices that fit.

Probes are too small to time: an accelerator spends them waiting for the host. So a pass's work is counted, as
operators, bytes written and multiplications, and each is priced at a rate measured on the device.
"""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import paddle

from paddle_trainer.compat.device import Device, current_device
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.levers.chunked_loss.head import find_head
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.planning.forecast import Forecast, Shape
from paddle_trainer.protocols import Layer, Tensor

_LONG_ENOUGH = 300_000  # nanoseconds, beside which the start of a kernel does not count
_SIDES = (128, 256, 512, 1024, 2048, 4096)
_REPEATS = 7
# Work that a pass's allocations do not show. benchmarks/budgets.py checks the picks that follow.
_OPERATOR = 3.0  # an allocation's share of Python's and autograd's time, in calls of a tiny kernel
_REPLAYED_OPERATOR = 2.0  # as a multiple of that: recompute runs Python's hooks for each saved tensor
_CHUNK_OPERATORS = 25
_LOGIT_WRITES = 3  # a chunk works in place
_BACKBONE = 4 / 3  # forward runs twice


class Rates(NamedTuple):
    """In nanoseconds."""

    operator: float
    byte: float
    multiplication: float


class Pace:
    def __init__(self, model: Layer, precision: str, rates: Rates | None = None) -> None:
        """`rates` are for a device that this machine does not have."""
        self._precision, self._rates = precision, rates
        self._head = find_head(model)
        # Multiplications for each token: one with each weight in forward, and in backward one for each gradient.
        self._products = sum(_size(weight) * (2 if weight.stop_gradient else 3) for weight in _matrices(model))
        self._block_products = [sum(map(_size, _matrices(block))) for block in repeated_blocks(model).values()]

    def nanoseconds(self, forecast: Forecast, choice: Choice) -> int:
        whole, part = forecast.shape, forecast.part(choice)
        count, rest = divmod(whole.rows, part.rows)
        total = count * self._one_pass(forecast, choice, part)
        total += self._one_pass(forecast, choice, part._replace(rows=rest)) if rest else 0
        return round(total * (_BACKBONE if forecast.splits_backbone and part != whole else 1))

    def _one_pass(self, forecast: Forecast, choice: Choice, shape: Shape) -> float:
        sizes = [size for _, size in forecast.requests(replace(choice, micro_batch_size=None), shape) if size > 0]
        tokens, count = math.prod(shape), choice.recompute_layers
        operators = len(sizes) * (1 + (_REPLAYED_OPERATOR - 1) * min(count / max(len(self._block_products), 1), 1))
        written = sum(sizes) + forecast.steady.gradients  # which each pass adds to
        if choice.loss_chunk_size and (head := self._head):
            size = min(choice.loss_chunk_size, tokens)
            further = math.ceil(tokens / size) - 2  # the forecast's pass has two chunks
            operators += further * _CHUNK_OPERATORS
            written += (
                4 * head.words * (_LOGIT_WRITES * tokens - 2 * size + (further + 1) * head.width * (1 + head.trains))
            )
        rates = self._rates or _rates(current_device(), self._precision)
        products = tokens * (self._products + sum(self._block_products[:count]))
        return operators * _OPERATOR * rates.operator + written * rates.byte + products * rates.multiplication


def _matrices(model: Layer) -> Iterable[Tensor]:
    """An embedding's table counts only where a head has it too."""
    layers = (layer for layer in model.sublayers(include_self=True) if "Embedding" not in type(layer).__name__)
    return (each for layer in layers for each in layer._parameters.values() if each is not None and each.ndim == 2)


def _size(weight: Tensor) -> int:
    return math.prod(weight.shape)


@cache
def _rates(device: Device, precision: str) -> Rates:
    dtype = "float32" if device.is_cpu else precision
    with paddle.no_grad():
        tiny = paddle.ones([2, 2], "float32")
        operator = _least_time(device, lambda: [tiny * tiny for _ in range(20)]) / 20
        side, streaming = _saturated(device, "float32", lambda square: paddle.nn.functional.softmax(square) * square)
        byte = streaming / (2 * 4 * side**2)
        side, product = _saturated(device, dtype, lambda square: paddle.matmul(square, square))
    return Rates(operator, byte, product / side**3)


def _saturated(device: Device, dtype: str, work: Callable[[Tensor], object]) -> tuple[int, int]:
    """The side of a square that keeps the device busy, or of the largest that fits, and the time that `work` takes."""

    def timed(side: int) -> int:
        square = paddle.full([side, side], 1 / side, dtype)
        return _least_time(device, lambda: work(square))

    found = _SIDES[0], timed(_SIDES[0])
    for side in _SIDES[1:]:
        if found[1] >= _LONG_ENOUGH:
            break
        try:
            found = side, timed(side)
        except Exception as error:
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
