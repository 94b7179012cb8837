"""Tells steady growth from warm-up, steps and sawteeth."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

_PIECES = 6
_STEADY = 0.4  # the slowest piece's rate, as a share of the median's


class Trend(NamedTuple):
    rate: float  # bytes a step
    first_step: int
    last_step: int

    @property
    def growth(self) -> float:
        return self.rate * (self.last_step - self.first_step)


def find_growth(steps: Sequence[int], values: Sequence[int], *, least: float, points: int) -> Trend | None:
    """Steady growth by `least` bytes or more, over at least `points` values that include the last.

    A leak may begin late, so ever shorter tails are tried. What has once fallen may fall again, as garbage does, so
    growth must be twice the deepest fall.
    """
    if len(values) < points or max(values) - min(values) < least:
        return None
    deepest_fall = max(high - value for high, value in zip(accumulate(values, max), values, strict=True))
    halvings = range((len(values) // points).bit_length())
    for length in (*(len(values) >> times for times in halvings), points):
        trend = _steady_trend(steps[-length:], values[-length:])
        if trend and trend.growth >= max(least, 2 * deepest_fall):
            return trend
    return None


def _steady_trend(steps: Sequence[int], values: Sequence[int]) -> Trend | None:
    pieces = min(_PIECES, len(values))
    edges = [len(values) * piece // pieces for piece in range(pieces + 1)]
    floors = [(steps[start], min(values[start:end])) for start, end in pairwise(edges)]
    rates = [(high - low) / max(late - early, 1) for (early, low), (late, high) in pairwise(floors)]
    rate = median(rates)
    return Trend(rate, steps[0], steps[-1]) if rate > 0 and min(rates) >= _STEADY * rate else None


def lifetimes(values: Sequence[int]) -> Iterator[slice]:
    """Loader workers start afresh with each epoch, which shows as a fall by a quarter or more."""
    restarts = [index for index, (before, after) in enumerate(pairwise(values), 1) if after < 0.75 * before]
    return (slice(start, end) for start, end in pairwise([0, *restarts, len(values)]))
