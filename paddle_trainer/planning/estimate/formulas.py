"""Recovers the formula of a tensor's size from its sizes in two twins.

A size is a constant times a product of dimensions. Each dimension changes between the twins by a ratio that no others
multiply to, so the ratio of the two sizes tells the product. One factor may be a sum, such as `length - 1`, or
`groups + 2` in a fused projection.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

Dimensions = Mapping[str, float]

_HIGHEST_POWER = 2
_HIGHEST_DEGREE = 7  # a square weight is (heads * groups * head size) squared
_OFFSETS = (2, -1, 1)
_SPARE_BYTES = (0, 1, 4, 8)
_EXACT = 1e-12


class Factor(NamedTuple):
    """A sum of dimensions and a number."""

    names: tuple[str, ...]
    offset: int = 0

    def at(self, dimensions: Dimensions) -> float:
        return sum(dimensions[name] for name in self.names) + self.offset


class Formula(NamedTuple):
    constant: float
    factors: tuple[Factor, ...] = ()
    spare: int = 0  # an element on top

    def at(self, dimensions: Dimensions) -> int:
        return round(self.constant * math.prod(factor.at(dimensions) for factor in self.factors)) + self.spare


class Solver:
    def __init__(self, first: Dimensions, second: Dimensions) -> None:
        self._first, self._second = first, second
        self._plain = [Factor((name,)) for name in first]
        self._powers = np.zeros((1, 0), np.int8)  # a row for each product, a column for each dimension
        for _ in self._plain:
            rows = [np.insert(self._powers, 0, power, axis=1) for power in range(_HIGHEST_POWER + 1)]
            self._powers = np.concatenate([each[each.sum(axis=1) <= _HIGHEST_DEGREE] for each in rows])
        self._logs = self._powers @ np.array([self._log_ratio(factor) for factor in self._plain])
        self._solved: dict[tuple[int, int], Formula | None] = {}

    def solve(self, first: int, second: int) -> Formula | None:
        """The simplest formula that gives these two sizes, if there is one."""
        if (first, second) not in self._solved:
            spares = (spare for spare in _SPARE_BYTES if spare < min(first, second))
            found = (each._replace(spare=n) for n in spares for each in self._formulas(first - n, second - n))
            self._solved[first, second] = next(found, None)
        return self._solved[first, second]

    def _formulas(self, first: int, second: int) -> Iterator[Formula]:
        for sums in self._sums():
            rest = math.log(first / second) - sum(map(self._log_ratio, sums))
            for powers in sorted(self._powers[np.abs(self._logs - rest) < _EXACT].tolist(), key=sum):
                factors = (
                    *sums,
                    *(each for each, power in zip(self._plain, powers, strict=True) for _ in range(power)),
                )
                yield Formula(first / math.prod(factor.at(self._first) for factor in factors), factors)

    def _sums(self) -> Iterator[tuple[Factor, ...]]:
        yield ()
        shifted = [Factor((name,), offset) for offset in _OFFSETS for name in self._first]
        added = [Factor(names) for names in itertools.combinations(self._first, 2)]
        yield from ((factor,) for factor in (*shifted, *added))
        yield from ((factor, factor) for factor in shifted)

    def _log_ratio(self, factor: Factor) -> float:
        return math.log(factor.at(self._first) / factor.at(self._second))
