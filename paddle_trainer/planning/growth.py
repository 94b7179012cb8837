"""Finds how sizes grow with a batch's rows and length.

A tensor's size is the product of its axes, so nearly every size is one term `c * rows**i * length**j`. Looking for the
simplest formula that fits, in place of fitting all terms at once, keeps the allocator's rounding from being
extrapolated as growth.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Powers of the rows and of the length. Ties go to the earlier one.
_TERMS = [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2), (2, 0)]
_SINGLE = [[term] for term in _TERMS]
# For axes such as `length - 1` and `length + prefix`.
_PAIRS = [[(1, 0), (1, 1)], [(0, 0), (0, 1)], [(0, 0), (1, 0)], [(0, 0), (1, 1)], [(1, 1), (1, 2)]]
_TRIPLES = [[(1, 0), (1, 1), (1, 2)], [(0, 0), (0, 1), (0, 2)]]


class Shape(NamedTuple):
    rows: int
    length: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.length}"


def _terms(shape: Shape) -> Floats:
    return np.array([float(shape.rows) ** i * float(shape.length) ** j for i, j in _TERMS])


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
    formulas: list[list[tuple[int, int]]], solve: Callable[[Floats, Floats], Floats], terms: Floats, sizes: Floats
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
