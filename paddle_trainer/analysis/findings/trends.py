"""Finds growth in a series of levels, and tells it from warm-up, single jumps, sawteeth and a rise that has ended."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

_PIECES = 6
STEADY = 0.4  # the slowest piece's rate, as a share of the median's
_LEVEL = 0.1  # of the rate
_LEVEL_STRETCHES = (8, 16, 32)  # points. A loader reads ahead, so what it keeps stops growing a few steps early.
_LEAST_JUMPS = 3
_LEAST_TREAD = 4  # points between jumps. With fewer, it is a slope.
_MOSTLY = 0.75


class Trend(NamedTuple):
    """Growth over a stretch of steps."""

    rate: float  # bytes a step
    first_step: int
    last_step: int
    pause: str | None = None  # "evaluation" or "save", if it is they that keep it
    each: float = 0  # bytes for each of them, or for each jump
    times: int = 0  # how many of those there were

    @property
    def growth(self) -> float:
        return self.each * self.times or self.rate * (self.last_step - self.first_step)

    @property
    def comes_in_jumps(self) -> bool:
        return self.times > 0


def find_slope(steps: Sequence[int], values: Sequence[int], *, least: float, points: int) -> Trend | None:
    """Find steady growth by `least` bytes or more, over at least `points` values that include the last.

    A leak may begin late, so ever shorter tails are tried. What has once fallen may fall again, as garbage does, so
    growth must be twice the deepest fall.
    """
    if len(values) < points or max(values) - min(values) < least:
        return None
    least = beyond_falls(values, least)
    halvings = range((len(values) // points).bit_length())
    for length in (*(len(values) >> times for times in halvings), points):
        trend = _steady_trend(steps[-length:], values[-length:])
        if trend and trend.growth >= least:
            if _has_levelled(steps[-length:], values[-length:], trend.rate):
                return None
            return trend
    return None


def beyond_falls(values: Sequence[int], least: float) -> float:
    """Raise the `least` growth that counts to twice the deepest fall."""
    deepest_fall = max(high - value for high, value in zip(accumulate(values, max), values, strict=True))
    return max(least, 2 * deepest_fall)


def _steady_trend(steps: Sequence[int], values: Sequence[int]) -> Trend | None:
    pieces = min(_PIECES, len(values))
    edges = [len(values) * piece // pieces for piece in range(pieces + 1)]
    floors = [(steps[start], min(values[start:end])) for start, end in pairwise(edges)]
    rates = [(high - low) / max(late - early, 1) for (early, low), (late, high) in pairwise(floors)]
    rate = median(rates)
    if rate <= 0 or min(rates) < STEADY * rate:
        return None
    return Trend(rate, steps[0], steps[-1])


def _has_levelled(steps: Sequence[int], values: Sequence[int], rate: float) -> bool:
    """Tell whether the series ends in a level stretch, and had none as long while it rose, like a full buffer."""
    for length in _LEVEL_STRETCHES:
        starts = range(len(values) - length + 1)
        if len(starts) < 2 or abs(_rate_within(steps[-length:], values[-length:])) > _LEVEL * rate:
            continue
        rising = [_rate_within(steps[at : at + length], values[at : at + length]) > _LEVEL * rate for at in starts]
        if not any(rising[rising.index(False) :]):
            return True
    return False


def _rate_within(steps: Sequence[int], values: Sequence[int]) -> float:
    half = len(values) // 2
    return (median(values[half:]) - median(values[:half])) / max(steps[half] - steps[0], 1)


def find_stairs(steps: Sequence[int], values: Sequence[int], *, least: float) -> Trend | None:
    """Find three or more like jumps at even distances, by `least` bytes in all, of which the next is not overdue."""
    # The lowest that is still to come. What a loader holds for a while, and garbage, drop out of it.
    kept = list(accumulate(reversed(values), min))[::-1]
    rises = {index: after - before for index, (before, after) in enumerate(pairwise(kept), 1) if after > before}
    if len(rises) < _LEAST_JUMPS:
        return None
    usual = sorted(rises.values())[-_LEAST_JUMPS]
    jumps = [index for index, rise in rises.items() if 2 * rise >= usual]
    # The last few values have not had the time to fall again, so their jumps may be no part of it.
    for end in range(len(jumps), max(len(jumps) - _LEAST_TREAD, _LEAST_JUMPS - 1), -1):
        even = _evenly_spaced(jumps[:end])
        if len(even) >= _LEAST_JUMPS and len(values) - even[-1] <= 1.5 * (even[-1] - even[-2]):
            return _stairs(steps, kept, even, least)
    return None


def _evenly_spaced(jumps: list[int]) -> list[int]:
    """Return the last jumps that are evenly spaced. A point may stand for several steps, so a gap may be off by 1."""
    gap = jumps[-1] - jumps[-2]
    if gap < _LEAST_TREAD:
        return []
    first = len(jumps) - 2
    while first and abs(jumps[first] - jumps[first - 1] - gap) <= 1:
        first -= 1
    return jumps[first:]


def _stairs(steps: Sequence[int], kept: list[int], jumps: list[int], least: float) -> Trend | None:
    heights = [kept[index] - kept[index - 1] for index in jumps]
    height = median(heights)
    each = median(kept[late - 1] - kept[early - 1] for early, late in pairwise(jumps))  # with the tread after it
    are_alike = all(_MOSTLY * height <= other <= height / _MOSTLY for other in heights[-_LEAST_JUMPS:-1])
    if not are_alike or height < _MOSTLY * each or each * len(jumps) < least:
        return None
    gap = (steps[jumps[-1]] - steps[jumps[0]]) / (len(jumps) - 1)
    return Trend(each / gap, steps[jumps[0] - 1], steps[-1], each=each, times=len(jumps))
