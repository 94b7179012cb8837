"""Watches a loss being computed, and notes each mean in it with what it divides by.

Whatever the model, a mean ends in one of a few operations: Paddle's `mean`, or a sum divided by a count.
"""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle import _C_ops

from paddle_trainer.microbatch.patching import intercepted

_PADDLE = str(Path(paddle.__file__).parent / "_")[:-1]
_OURS = str(Path(__file__).parent / "_")[:-1]
_EPSILON = 1e-4  # at most this is added to a count to keep it from being zero


class Site(NamedTuple):
    """Tells one mean from another, from pass to pass."""

    file: str
    line: int
    occurrence: int
    occurrences: int


@dataclass
class Mean:
    tensor: Any
    denominator: float
    doubtful: bool = False  # it is 0 / 1, which may be one label with no loss, or a guard against no label at all


class MeanWatch:
    """`fillers` is the number of made-up masked positions. `tap` may replace each mean as it is made."""

    def __init__(self, fillers: int = 0, tap: Callable[[Mean], Any] = lambda mean: mean.tensor) -> None:
        self._fillers = fillers
        self._tap = tap
        self._seen: defaultdict[tuple[str, int], list[Mean]] = defaultdict(list)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            intercepted(_C_ops, "mean", self._mean),
            intercepted(_C_ops, "mean_all", self._mean),
            intercepted(_C_ops, "divide", self._divide),
            intercepted(paddle.Tensor, "__truediv__", self._divide),
        ):
            yield

    @property
    def means(self) -> dict[Site, Mean]:
        return {
            Site(*place, index, len(means)): mean
            for place, means in self._seen.items()
            for index, mean in enumerate(means)
        }

    def _mean(self, mean: Callable[..., Any], values: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(values, paddle.Tensor) and values.shape == [0]:  # Paddle 2 would raise, and Paddle 3 give NaN
            return self._note(Mean(differentiable_zeros([], values.dtype), 0))
        result = mean(values, *args, **kwargs)
        if not isinstance(result, paddle.Tensor) or result.ndim or not values.ndim:
            return result
        count = int(values.size)
        of_fillers = count == self._fillers and float(result) == 0
        return self._note(Mean(result, 0 if of_fillers else count))

    def _divide(self, divide: Callable[..., Any], total: Any, count: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(total, paddle.Tensor) and isinstance(count, paddle.Tensor)) or total.ndim or count.size != 1:
            return divide(total, count, *args, **kwargs)
        denominator = float(count)
        if denominator > 1 or float(total) != 0:
            return self._note(Mean(divide(total, count, *args, **kwargs), denominator))
        if denominator <= _EPSILON:  # 0 / 0 would spoil the whole batch
            return self._note(Mean(total, 0))
        mean = Mean(divide(total, count, *args, **kwargs), denominator, doubtful=denominator == 1)
        if mean.doubtful and _caller(_OURS).f_code.co_filename.startswith(_PADDLE):  # cross_entropy's own guard
            mean.denominator, mean.doubtful = 0, False
        return self._note(mean)

    def _note(self, mean: Mean) -> Any:
        caller = _caller(_OURS, _PADDLE)
        self._seen[caller.f_code.co_filename, caller.f_lineno].append(mean)
        return self._tap(mean)


def differentiable_zeros(shape: Any, dtype: Any) -> Any:
    zeros = paddle.zeros(shape, dtype)
    zeros.stop_gradient = False
    return zeros


def _caller(*skipped_folders: str) -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(skipped_folders):
        frame = frame.f_back
    return frame
