"""Finds how each allocation of a pass grows with a batch's rows and length, from recordings of a few small batches.

It looks for the simplest formula that fits. Fitting all terms at once would extrapolate the allocator's rounding as if
it were growth.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.planning.allocations import Allocation, Recording
from paddle_trainer.planning.allocator import aligned
from paddle_trainer.planning.forecast import TILE, PassForecast, Shape, SizedChange
from paddle_trainer.planning.formula import Formula, Monomial

_ROUNDINGS = 4  # how far the allocator's rounding of a fitted size can grow on the way to the largest probe

_Product = tuple[str, ...]
_ONE: _Product = ()
_ROWS = ("rows",)
_LENGTH = ("length",)
_TOKENS = _ROWS + _LENGTH
_SCORES = _TOKENS + _LENGTH
_TILES = ("tiles",)
_PACKED_TILES = ("packed tiles",)  # no message: an identifier
# The products that a size may be a multiple of. A tie goes to the earlier one.
_PRODUCTS = [
    *(_ONE, _ROWS, _LENGTH, _TOKENS, _LENGTH + _LENGTH, _SCORES, _ROWS + _ROWS, _TOKENS + _TOKENS),
    *(_ROWS + _TILES, _TOKENS + _TILES, _ROWS + _TILES + _TILES, _TILES, _TILES + _TILES),
    *(_PACKED_TILES, _PACKED_TILES + _PACKED_TILES),
]
# Axes such as `length - 1` and `length + prefix` make sums of them.
_PAIRS = [(_ROWS, _TOKENS), (_ONE, _LENGTH), (_ONE, _ROWS), (_ONE, _TOKENS), (_TOKENS, _SCORES)]
_TRIPLES = [(_ROWS, _TOKENS, _SCORES), (_ONE, _LENGTH, _LENGTH + _LENGTH), (_ONE, _TOKENS, _TOKENS + _TOKENS)]


def fit_recordings(probes: Mapping[Shape, Recording]) -> PassForecast:
    """Forecast a pass from its probes. The last is held out to check the fit, and the one before it gives the order."""
    shapes = list(probes)
    reference = probes[shapes[-2]]
    alignment = math.gcd(*(size for probe in probes.values() for size in probe.sizes.values()))

    def replay_with(formulas: Mapping[Allocation, Formula], error: float = 0) -> PassForecast:
        changes = []
        for change, mark in zip(reference.changes, reference.latest_marks, strict=True):
            allocation = change.allocation
            changes.append(SizedChange(allocation, change.sign, formulas[allocation], allocation.operator, mark))
        return PassForecast(changes, reference.turn, error=error, alignment=alignment)

    formulas = _fit_allocations(reference, {shape: probes[shape] for shape in shapes[:-1]}, alignment)
    unchecked = replay_with(formulas)
    error = 0.0
    for shape, probe in probes.items():
        error = max(error, _peak_error(unchecked, shape, probe), _size_error(formulas, alignment, shape, probe))
    # Rounding makes formulas look alike, and the largest probe tells them apart best. So it has a part in the result.
    return replay_with(_fit_allocations(reference, probes, alignment), error)


def fit_formula(sizes: Mapping[Shape, int], alignment: int = 1) -> Formula:
    """Return the simplest formula that gives these sizes, once they are rounded up to the alignment.

    Where none does, it returns the closest single term, which at least extrapolates tamely.
    """
    seen = np.array(list(sizes.values()), float)

    def best_among(sums: Sequence[tuple[_Product, ...]], *, by_least_ratio: bool = False) -> tuple[Formula, float]:
        """Return the formula that fits best, and the bytes by which it misses the worst of the sizes."""
        misfits: dict[Formula, float] = {}
        for products in sums:
            values = _values_of(products, tuple(sizes))
            if by_least_ratio:  # an allocator only ever rounds up, so that one is the closest to the truth
                coefficients = (seen[:, None] / values).min(axis=0)
            else:
                coefficients = np.linalg.lstsq(values, seen, rcond=None)[0]
            formula = Formula.sum_of(map(Monomial, coefficients.tolist(), products))
            misfits[formula] = np.abs(values @ coefficients - seen).max().round(3)  # so floating point breaks no tie
        return min(misfits.items(), key=lambda pair: pair[1])

    singles = [(product,) for product in _PRODUCTS]
    for sums in (singles, _PAIRS, _TRIPLES):
        if len(sums[0]) < len(sizes):  # with as many terms as shapes, anything fits
            formula, misfit = best_among(sums, by_least_ratio=sums is singles)
            if misfit < alignment:
                return formula
    closest, _ = best_among(singles)
    return closest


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


@functools.lru_cache
def _values_of(products: tuple[_Product, ...], shapes: tuple[Shape, ...]) -> NDArray[np.float64]:
    """Return a matrix with a row for each shape, and a column for each product."""
    rows = [[Formula.of(1, *product).at(shape.dimensions) for product in products] for shape in shapes]
    return np.array(rows, float)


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
