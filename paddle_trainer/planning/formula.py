"""`Formula`: a tensor's size as a function of dimensions, such as a batch's rows and length or a model's width."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Dimensions = Mapping[str, float]


class Monomial(NamedTuple):
    coefficient: float
    dimensions: tuple[str, ...] = ()  # that it is multiplied by. A square has its name twice.


@dataclass(frozen=True)
class Formula:
    """A polynomial. A tensor's size is the product of its axes, so nearly every one has a single term."""

    terms: tuple[Monomial, ...]

    @classmethod
    def of(cls, coefficient: float, *dimensions: str) -> "Formula":
        """Make one term: `Formula.of(4, "rows", "length")` is 4 * rows * length."""
        return cls.sum_of([Monomial(coefficient, dimensions)])

    @classmethod
    def sum_of(cls, terms: Iterable[Monomial]) -> "Formula":
        """Add terms up, in a form that is the same for equal formulas."""
        coefficients: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for term in terms:
            coefficients[tuple(sorted(term.dimensions))] += term.coefficient
        return cls(tuple(Monomial(value, names) for names, value in sorted(coefficients.items()) if value))

    @property
    def is_constant(self) -> bool:
        return not any(term.dimensions for term in self.terms)

    def at(self, dimensions: Dimensions) -> int:
        """Return the size for these values of the dimensions."""
        return max(round(self.exactly_at(dimensions)), 0)

    def exactly_at(self, dimensions: Dimensions) -> float:
        return sum(term.coefficient * math.prod(dimensions[name] for name in term.dimensions) for term in self.terms)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Each of a pass's thousands of allocations looks its formula up."""
        return hash(self.terms)

    def __add__(self, other: "Formula") -> "Formula":
        return Formula.sum_of(self.terms + other.terms)

    def __sub__(self, other: "Formula") -> "Formula":
        return self + other * Formula.of(-1)

    def __mul__(self, other: "Formula") -> "Formula":
        products = []
        for own in self.terms:
            for term in other.terms:
                products.append(Monomial(own.coefficient * term.coefficient, own.dimensions + term.dimensions))
        return Formula.sum_of(products)
