"""Forecasts the live bytes all through one pass.

A small probe peaks at another moment than the real step does, so its peak cannot be extrapolated. Each allocation can.
The forecast replays a probe's allocations, in their order, at the sizes that they would have.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from paddle_trainer.planning.allocations import Recording
from paddle_trainer.planning.growth import Floats, Growth, Shape
from paddle_trainer.planning.pool import reserved_by

TOLERANCE = 0.02  # a forecast that misses a probe by more is not trusted
_ROUNDINGS = 4  # how far the allocator's rounding of a fitted size can grow on the way to the largest probe


class Timeline(NamedTuple):
    levels: Floats  # bytes above the start: 0, then after each allocation and each free
    turn: int  # the level at which backward begins

    @property
    def peak(self) -> int:
        return int(self.levels.max())

    @property
    def activations(self) -> int:
        return max(int(self.levels[self.turn]), 0)


class PassForecast(Protocol):
    @property
    def error(self) -> float:
        """The largest share by which it missed a probe."""

    def timeline(self, shape: Shape) -> Timeline: ...

    def gaps(self, shape: Shape) -> int:
        """What a device's allocator reserves beyond the peak."""


class FittedPass:
    def __init__(self, probes: Mapping[Shape, Recording]) -> None:
        """The last probe is held out, to check the fit. The one before it gives the order of events."""
        *fitted, _ = probes
        reference = probes[fitted[-1]]
        self._columns = {key: column for column, key in enumerate(reference.sizes)}
        self._order = np.array([self._columns[key] for key, _ in reference.events])
        self._signs = np.array([sign for _, sign in reference.events])
        self._turn = reference.turn
        self.alignment = math.gcd(*(size for probe in probes.values() for size in probe.sizes.values())) or 1
        sizes = [[probes[shape].sizes.get(key, np.nan) for key in self._columns] for shape in fitted]
        self._growth = Growth(fitted, np.array(sizes, dtype=float), self.alignment)
        self.error = max(
            max(self._peak_error(shape, probe), self._size_error(shape, probe)) for shape, probe in probes.items()
        )

    def timeline(self, shape: Shape) -> Timeline:
        return Timeline(np.concatenate([[0], self._changes(shape).cumsum()]), self._turn)

    def gaps(self, shape: Shape) -> int:
        requests = list(zip(self._order.tolist(), map(int, self._changes(shape)), strict=True))
        return max(reserved_by(requests) - self.timeline(shape).peak, 0)

    def _changes(self, shape: Shape) -> Floats:
        return np.asarray(self._growth.at(shape)[self._order] * self._signs)

    def _peak_error(self, shape: Shape, probe: Recording) -> float:
        seen = max(probe.peak, 1)
        rounding = (self.alignment - 1) * math.isqrt(len(probe.sizes))
        return max(abs(self.timeline(shape).peak - seen) - rounding, 0) / seen

    def _size_error(self, shape: Shape, probe: Recording) -> float:
        """A probe's peak is mostly weights' gradients, and would hide a wrong forecast of the tensors that grow."""
        forecast, is_constant = self._growth.at(shape), self._growth.is_constant
        missed = growing = 0.0
        for key in self._columns.keys() | probe.sizes.keys():
            if key.is_scratch:
                continue
            column = self._columns.get(key)
            expected, seen = 0 if column is None else forecast[column], probe.sizes.get(key, 0)
            miss = max(abs(expected - seen) - _ROUNDINGS * self.alignment, 0)
            missed += miss
            if miss or column is None or not is_constant[column]:
                growing += max(expected, seen)
        return missed / growing if missed else 0.0


class DeepenedPass:
    """A deep model's pass, from two shallow copies that differ by one layer.

    Around the turn from forward to backward both copies do the same: their last layer, the head, and back. There, each
    further layer adds what the one did. The start and the end do not depend on the depth, and the rest lies between.
    """

    def __init__(self, shallow: PassForecast, deeper: PassForecast, further_layers: int) -> None:
        self._shallow, self._deeper, self._further_layers = shallow, deeper, further_layers
        self.error = max(shallow.error, deeper.error)

    def timeline(self, shape: Shape) -> Timeline:
        shallow, deeper = self._shallow.timeline(shape), self._deeper.timeline(shape)
        before = _in_step(shallow.levels[shallow.turn :: -1], deeper.levels[deeper.turn :: -1])
        after = _in_step(shallow.levels[shallow.turn :], deeper.levels[deeper.turn :])
        levels = deeper.levels.copy()
        per_layer = deeper.levels[deeper.turn] - shallow.levels[shallow.turn]
        levels[deeper.turn - before + 1 : deeper.turn + after] += self._further_layers * per_layer
        return Timeline(levels, deeper.turn)

    def gaps(self, shape: Shape) -> int:
        shallow, deeper = self._shallow.gaps(shape), self._deeper.gaps(shape)
        return deeper + self._further_layers * max(deeper - shallow, 0)


def _in_step(first: Floats, second: Floats) -> int:
    """For how many levels the two keep their distance."""
    count = min(len(first), len(second))
    apart = np.flatnonzero(second[:count] - first[:count] != second[0] - first[0])
    return int(apart[0]) if apart.size else count
