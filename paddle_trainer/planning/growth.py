"""Finds how each allocation of a pass grows with a batch's rows and length.

A small probe peaks at another moment than the real step does, so its peak cannot be extrapolated. Each allocation can,
and the forecast replays them in their order at the sizes that they would have.

A tensor's size is the product of its axes, so nearly every size is one term `c * rows**i * length**j`. Looking for the
simplest formula that fits, in place of fitting all terms at once, keeps the allocator's rounding from being
extrapolated as growth.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.planning.allocations import Key, Recording
from paddle_trainer.planning.forecast import Floats, Shape, Timeline
from paddle_trainer.planning.margin import Requests

BLOCK = 128  # flash attention rounds lengths up to this
_COARSE = 256  # bytes. A device's allocator rounds to so many or more.
_ROUNDINGS = 4  # how far the allocator's rounding of a fitted size can grow on the way to the largest probe


class _Term(NamedTuple):
    """The powers of its factors."""

    rows: int
    length: int
    blocks: int = 0  # that a row fills
    packed_blocks: int = 0  # that all rows fill, joined into one


def _formulas(*formulas: Sequence[tuple[int, ...]]) -> list[list[_Term]]:
    return [[_Term(*powers) for powers in formula] for formula in formulas]


_PLAIN = [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2), (2, 0), (2, 2)]
_IN_BLOCKS = [(1, 0, 1), (1, 1, 1), (1, 0, 2), (0, 0, 1), (0, 0, 2), (0, 0, 0, 1), (0, 0, 0, 2)]
_TERMS = [_Term(*powers) for powers in (*_PLAIN, *_IN_BLOCKS)]  # ties go to the earlier one
_SINGLE = [[term] for term in _TERMS]
# For axes such as `length - 1` and `length + prefix`.
_PAIRS = _formulas([(1, 0), (1, 1)], [(0, 0), (0, 1)], [(0, 0), (1, 0)], [(0, 0), (1, 1)], [(1, 1), (1, 2)])
_TRIPLES = _formulas([(1, 0), (1, 1), (1, 2)], [(0, 0), (0, 1), (0, 2)], [(0, 0), (1, 1), (2, 2)])


def _terms(shape: Shape) -> Floats:
    factors = np.array([*shape, np.ceil(shape.length / BLOCK), np.ceil(shape.rows / BLOCK * shape.length)], float)
    return np.asarray((factors ** np.array(_TERMS)).prod(axis=1))


class Growth:
    """A formula for each of many sizes."""

    def __init__(self, shapes: Sequence[Shape], sizes: Floats, alignment: int = 1) -> None:
        """`sizes` has a row for each shape and a column for each size. It is NaN where a size was not seen."""
        self.alignment = alignment
        terms = np.array([_terms(shape) for shape in shapes])
        self._coefficients = np.zeros((len(_TERMS), sizes.shape[1]))
        patterns, pattern_of = np.unique(~np.isnan(sizes), axis=1, return_inverse=True)
        for number, seen in enumerate(patterns.T):
            columns = pattern_of.ravel() == number
            self._coefficients[:, columns] = _simplest_fit(terms[seen], sizes[seen][:, columns], alignment)

    def assume_blocks(self, columns: NDArray[np.bool_]) -> None:
        """Within one block, a size that is rounded to blocks seems to follow the rows alone."""
        by_rows, by_blocks = _TERMS.index(_Term(1, 0)), _TERMS.index(_Term(1, 0, 1))
        self._coefficients[by_blocks, columns] += self._coefficients[by_rows, columns]
        self._coefficients[by_rows, columns] = 0

    @property
    def is_constant(self) -> NDArray[np.bool_]:
        return np.asarray(~self._coefficients[1:].any(axis=0))

    def at(self, shape: Shape) -> Floats:
        sizes = np.maximum(np.rint(_terms(shape) @ self._coefficients), 0)
        return np.asarray(np.ceil(sizes / self.alignment) * self.alignment)


def _simplest_fit(terms: Floats, sizes: Floats, alignment: int) -> Floats:
    """A size that no formula explains gets the closest single term, which at least extrapolates tamely."""
    chosen, _ = _best_fit(_SINGLE, _least_squares, terms, sizes)
    unexplained = np.ones(sizes.shape[1], bool)
    for formulas, solve in ((_SINGLE, _rounded_up), (_PAIRS, _least_squares), (_TRIPLES, _least_squares)):
        if len(formulas[0]) < len(terms):  # with as many terms as probes, anything fits
            coefficients, misfit = _best_fit(formulas, solve, terms, sizes)
            explained = unexplained & (misfit < alignment)
            chosen[:, explained] = coefficients[:, explained]
            unexplained &= ~explained
    return chosen


def _least_squares(terms: Floats, sizes: Floats) -> Floats:
    return np.asarray(np.linalg.lstsq(terms, sizes, rcond=None)[0])


def _rounded_up(term: Floats, sizes: Floats) -> Floats:
    """An allocator only ever rounds up, so the least ratio is the closest to the truth."""
    return np.asarray((sizes / term).min(axis=0))


def _best_fit(
    formulas: list[list[_Term]], solve: Callable[[Floats, Floats], Floats], terms: Floats, sizes: Floats
) -> tuple[Floats, Floats]:
    best = np.zeros((len(_TERMS), sizes.shape[1]))
    least_misfit = np.full(sizes.shape[1], np.inf)
    for formula in formulas:
        used = [_TERMS.index(term) for term in formula]
        coefficients = np.zeros_like(best)
        coefficients[used] = solve(terms[:, used], sizes)
        misfit = np.abs(terms @ coefficients - sizes).max(axis=0).round(3)
        better = misfit < least_misfit
        best[:, better], least_misfit[better] = coefficients[:, better], misfit[better]
    return best, least_misfit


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
        self._fit(probes, fitted)
        self.error = max(
            max(self._peak_error(shape, probe), self._size_error(shape, probe)) for shape, probe in probes.items()
        )
        if self.alignment >= _COARSE:  # rounding makes formulas look alike, which the largest probe tells apart best
            self._fit(probes, list(probes))

    def _fit(self, probes: Mapping[Shape, Recording], shapes: Sequence[Shape]) -> None:
        sizes = [[probes[shape].sizes.get(key, np.nan) for key in self._columns] for shape in shapes]
        self._growth = Growth(shapes, np.array(sizes, dtype=float), self.alignment)
        if max(shape.length for shape in shapes) <= BLOCK:
            self._growth.assume_blocks(np.array(["flash" in key.operator for key in self._columns]))
        self._sizes_at: Callable[[Shape], Floats] = self._growth.at

    def timeline(self, shape: Shape) -> Timeline:
        return Timeline(np.concatenate([[0], self._changes(shape).cumsum()]), self._turn)

    def requests(self, shape: Shape) -> Requests:
        return list(zip(self._order.tolist(), map(int, self._changes(shape)), strict=True))

    def towards(self, other: "FittedPass", steps: int) -> "FittedPass":
        """For a pass that differs from this one so many times as much as `other` does."""
        shared = [key for key in self._columns if key in other._columns]
        own, others = ([each._columns[key] for key in shared] for each in (self, other))

        def sizes_at(shape: Shape) -> Floats:
            sizes = self._sizes_at(shape)
            sizes[own] += steps * (other._sizes_at(shape)[others] - sizes[own])
            return sizes

        return self._with(sizes_at, other.error)

    def grown(self, slopes: Mapping[Key, float], steps: Callable[[Shape], int]) -> "FittedPass":
        """For a pass in which each size is larger by so many times its slope."""
        by_column = np.array([slopes.get(key, 0) for key in self._columns])
        return self._with(lambda shape: self._sizes_at(shape) + steps(shape) * by_column)

    def _with(self, sizes_at: Callable[[Shape], Floats], error: float = 0) -> "FittedPass":
        made = copy.copy(self)
        made._sizes_at = lambda shape: np.ceil(sizes_at(shape).clip(0).round() / self.alignment) * self.alignment
        made.error = max(self.error, error)
        return made

    def _changes(self, shape: Shape) -> Floats:
        return np.asarray(self._sizes_at(shape)[self._order] * self._signs)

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
