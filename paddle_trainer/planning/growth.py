"""Finds how each allocation of a pass grows with a batch's rows and length, from recordings of a few small batches.

It looks for the simplest formula that fits. Fitting all terms at once would extrapolate the allocator's rounding as if
it were growth.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.planning.allocations import Allocation, Recording
from paddle_trainer.planning.allocator import aligned
from paddle_trainer.planning.forecast import TILE, PassForecast, Shape, SizedChange
from paddle_trainer.planning.formula import Formula, Monomial

_COARSE_ALIGNMENT = 256  # bytes. A device's allocator rounds to so many or more.
_ROUNDINGS = 4  # how far the allocator's rounding of a fitted size can grow on the way to the largest probe

_Product = tuple[str, ...]
_ONE: _Product = ()
_ROWS = ("rows",)
_LENGTH = ("length",)
_TOKENS = _ROWS + _LENGTH
_SCORES = _TOKENS + _LENGTH
_TILES = ("tiles",)
_PACKED_TILES = ("packed tiles",)
# The products that a size may be a multiple of. A tie goes to the earlier one.
_PRODUCTS = [
    *(_ONE, _ROWS, _LENGTH, _TOKENS, _LENGTH + _LENGTH, _SCORES, _ROWS + _ROWS, _TOKENS + _TOKENS),
    *(_ROWS + _TILES, _TOKENS + _TILES, _ROWS + _TILES + _TILES, _TILES, _TILES + _TILES),
    *(_PACKED_TILES, _PACKED_TILES + _PACKED_TILES),
]
# Axes such as `length - 1` and `length + prefix` make sums of them.
_PAIRS = [(_ROWS, _TOKENS), (_ONE, _LENGTH), (_ONE, _ROWS), (_ONE, _TOKENS), (_TOKENS, _SCORES)]
_TRIPLES = [(_ROWS, _TOKENS, _SCORES), (_ONE, _LENGTH, _LENGTH + _LENGTH), (_ONE, _TOKENS, _TOKENS + _TOKENS)]


class _Candidate(NamedTuple):
    products: Sequence[_Product]
    coefficients: NDArray[np.float64]
    misfit: float  # in bytes, at the worst of the shapes

    @property
    def formula(self) -> Formula:
        return Formula.sum_of(map(Monomial, self.coefficients.tolist(), self.products))


def fit_recordings(probes: Mapping[Shape, Recording]) -> PassForecast:
    """Forecast a pass from its probes. The last is held out to check the fit, and the one before it gives the order."""
    shapes = list(probes)
    reference = probes[shapes[-2]]
    alignment = math.gcd(*(size for probe in probes.values() for size in probe.sizes.values()))

    def replay_with(formulas: Mapping[Allocation, Formula], error: float = 0) -> PassForecast:
        changes = [
            SizedChange(change.allocation, change.sign, formulas[change.allocation]) for change in reference.changes
        ]
        return PassForecast(changes, reference.turn, error=error, alignment=alignment)

    formulas = _fit_allocations(reference, {shape: probes[shape] for shape in shapes[:-1]}, alignment)
    unchecked = replay_with(formulas)
    error = 0.0
    for shape, probe in probes.items():
        error = max(error, _peak_error(unchecked, shape, probe), _size_error(formulas, alignment, shape, probe))
    if alignment >= _COARSE_ALIGNMENT:  # rounding makes formulas look alike, which the largest probe tells apart best
        formulas = _fit_allocations(reference, probes, alignment)
    return replay_with(formulas, error)


def fit_formula(sizes: Mapping[Shape, int], alignment: int = 1) -> Formula:
    """Return the simplest formula that gives these sizes, once they are rounded up to the alignment.

    Where none does, it returns the closest single term, which at least extrapolates tamely.
    """
    shapes, seen = tuple(sizes), np.array(list(sizes.values()), float)
    singles = [(product,) for product in _PRODUCTS]
    for sums, solve in ((singles, _least_ratio), (_PAIRS, _least_squares), (_TRIPLES, _least_squares)):
        if len(sums[0]) >= len(shapes):  # with as many terms as shapes, anything fits
            break
        best = min((solve(products, shapes, seen) for products in sums), key=_misfit_of)
        if best.misfit < alignment:
            return best.formula
    return min((_least_squares(products, shapes, seen) for products in singles), key=_misfit_of).formula


def _fit_allocations(
    reference: Recording, probes: Mapping[Shape, Recording], alignment: int
) -> dict[Allocation, Formula]:
    """Give each of the reference's allocations a formula, from the probes that have it too."""

    @functools.cache
    def fit(sizes: tuple[tuple[Shape, int], ...]) -> Formula:
        return fit_formula(dict(sizes), alignment)

    is_within_a_tile = all(shape.length <= TILE for shape in probes)
    formulas = {}
    for allocation in reference.sizes:
        sizes = [(shape, probe.sizes[allocation]) for shape, probe in probes.items() if allocation in probe.sizes]
        formula = fit(tuple(sizes))
        if is_within_a_tile and "flash" in allocation.operator:
            formula = _in_tiles(formula)
        formulas[allocation] = formula
    return formulas


def _in_tiles(formula: Formula) -> Formula:
    """Correct a size that is rounded to tiles. Within one tile, it seems to follow the rows alone."""
    by_rows = Formula.sum_of(term for term in formula.terms if term.dimensions == _ROWS)
    return formula - by_rows + by_rows * Formula.of(1, *_TILES)


def _least_ratio(products: tuple[_Product, ...], shapes: tuple[Shape, ...], seen: NDArray[np.float64]) -> _Candidate:
    """Fit one term. An allocator only ever rounds up, so the least ratio is the closest to the truth."""
    values = _values_of(products, shapes)
    coefficients = (seen[:, None] / values).min(axis=0)
    return _Candidate(products, coefficients, _largest_gap(values @ coefficients, seen))


def _least_squares(products: tuple[_Product, ...], shapes: tuple[Shape, ...], seen: NDArray[np.float64]) -> _Candidate:
    values = _values_of(products, shapes)
    coefficients = np.linalg.lstsq(values, seen, rcond=None)[0]
    return _Candidate(products, coefficients, _largest_gap(values @ coefficients, seen))


@functools.lru_cache
def _values_of(products: tuple[_Product, ...], shapes: tuple[Shape, ...]) -> NDArray[np.float64]:
    """Return a matrix with a row for each shape, and a column for each product."""
    rows = [[Formula.of(1, *product).at(shape.dimensions) for product in products] for shape in shapes]
    return np.array(rows, float)


def _largest_gap(expected: NDArray[np.float64], seen: NDArray[np.float64]) -> float:
    return round(float(np.abs(expected - seen).max()), 3)  # so that floating point breaks no tie


def _misfit_of(candidate: _Candidate) -> float:
    return candidate.misfit


def _peak_error(forecast: PassForecast, shape: Shape, probe: Recording) -> float:
    seen = max(probe.peak, 1)
    rounding = (forecast.alignment - 1) * math.isqrt(len(probe.sizes))
    return max(abs(forecast.timeline(shape).peak - seen) - rounding, 0) / seen


def _size_error(formulas: Mapping[Allocation, Formula], alignment: int, shape: Shape, probe: Recording) -> float:
    """Return the share of the growing tensors that was missed. A probe's peak is mostly gradients, and hides that."""
    dimensions = shape.dimensions
    sizes = {formula: aligned(formula.at(dimensions), alignment) for formula in set(formulas.values())}
    missed = growing = 0
    for allocation in formulas.keys() | probe.sizes.keys():
        if allocation.is_scratch:
            continue
        formula = formulas.get(allocation)
        expected = 0
        if formula is not None:
            expected = sizes[formula]
        seen = probe.sizes.get(allocation, 0)
        miss = max(abs(expected - seen) - _ROUNDINGS * alignment, 0)
        missed += miss
        if miss or formula is None or not formula.is_constant:
            growing += max(expected, seen)
    return missed / max(growing, 1)
