"""Chooses the widths of three small models, so that a tensor's sizes in the first two tell its formula.

A size is a constant times a product of dimensions. Each dimension changes between the two by a ratio that no others
multiply to, so the ratio of the two sizes tells the product. One factor may be a sum, such as `length - 1`, or
`groups + 2` in a fused projection.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.language import tr
from paddle_trainer.levers.chunked_loss.token_losses import PIECES
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.estimate.config import ROLES, SHAPE_KEYS, size_of
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.feed_forward import experts_built
from paddle_trainer.planning.forecast import BLOCK_CHUNK, CHUNK_POSITIONS
from paddle_trainer.planning.formula import Dimensions, Formula
from paddle_trainer.planning.probes import CHUNK

SPECIAL_TOKENS = 3  # a small vocabulary has them all at its start

# Each dimension's value in the three small models. Those of the first two have a prime that no other has.
_VALUES = {
    "rows": (2, 7, 3),
    "length": (32, 47, 139),  # the third is past the 128 that some layers round up to
    "key_value_heads": (2, 3, 3),
    "groups": (11, 2, 3),
    "head_size": (2, 5, 3),
    CHUNK: (13, 17, 19),
    CHUNK_POSITIONS: (19, 29, 43),
}
_OTHER_VALUES = [
    *((53, 59, 61), (67, 71, 73), (79, 83, 89), (97, 101, 103), (107, 109, 113), (127, 131, 137)),
    *((139, 149, 151), (157, 163, 167), (173, 179, 181), (191, 193, 197), (199, 211, 223)),
]
_CHECKED_LENGTH_OF_PARTS = 37  # they round nothing up
_HEAD_UNIT = 4  # rotary embeddings pair up the channels of a head, or of half of one

_HIGHEST_POWER = 2
_HIGHEST_DEGREE = 7  # a square weight is (heads * groups * head size) squared
_OFFSETS = (2, -1, 1)
_SPARE_BYTES = (0, 1, 4, 8)  # one element on top
_EXACT = 1e-12


class SmallDimensions(NamedTuple):
    first: dict[str, int]
    second: dict[str, int]
    check: dict[str, int]  # of the model that takes no part in finding the formulas


class Widths:
    """Describes a config's sizes as formulas in a few dimensions, and writes the config for other values of those.

    `read` are the shape keys that the class reads. With `keeps_heads`, small models have the true number of heads.
    """

    def __init__(self, job: Job, read: Mapping[str, int], *, keeps_heads: bool) -> None:
        self.true_dimensions: dict[str, float] = {}
        self._job = job
        given = {} if job.by_parts else job.config.values  # a class may read a key later, in its pass
        self._sizes = {key: value for key, value in {**given, **read}.items() if value and key in ROLES}
        self._formulas = self._attention_formulas(read, keeps_heads=keeps_heads)
        for key, size in self._sizes.items():
            if key not in self._formulas and ROLES[key] not in ("depth", "experts", "experts_for_a_token"):
                self._formulas[key] = self._own_dimension(ROLES[key], size)
        labels = job.config.values.get("num_labels", 0)
        if labels > 2:
            self._formulas["num_labels"] = self._dimension("labels", labels)
        self._dimension("lora_rank", job.lora or 1)
        if CHUNK in job.choice:
            self.true_dimensions[CHUNK] = job.choice[CHUNK]
        if BLOCK_CHUNK in job.choice:
            self.true_dimensions[CHUNK_POSITIONS] = 1  # a pass works it out from its shape

    def small_dimensions(self) -> SmallDimensions:
        others = iter(_OTHER_VALUES)
        values = {name: _VALUES.get(name) or next(others) for name in ("rows", "length", *self.true_dimensions)}
        models = SmallDimensions(*({name: each[model] for name, each in values.items()} for model in range(3)))
        experts, for_a_token = size_of(self._sizes, "experts", 1), size_of(self._sizes, "experts_for_a_token", 1)
        if self._job.by_parts:
            experts = experts_built(experts, for_a_token)
            models.check["length"] = _CHECKED_LENGTH_OF_PARTS
        for dimensions in models:  # even routing needs a whole number of tokens for each expert
            dimensions["rows"] *= experts // math.gcd(experts, for_a_token)
        for name in values:
            if name.startswith("positions"):  # the check's samples are longer than its value
                models.check[name] += models.check["length"]
        return models

    def config_at(self, dimensions: Dimensions, depth: int) -> dict[str, Any]:
        """Return the config of a small model."""
        values = dict(self._job.config.values)
        for key, value in values.items():
            is_token = key.endswith(("_token_id", "_token_index"))
            if is_token and isinstance(value, int):
                values[key] = min(value, SPECIAL_TOKENS - 1)
            elif is_token and isinstance(value, list):
                values[key] = SPECIAL_TOKENS - 1
            elif isinstance(value, list) and len(value) == self._job.config.depth and key != "architectures":
                values[key] = value[:depth]
        values |= {key: min(self._sizes[key], depth) for key in SHAPE_KEYS["depth"] if key in self._sizes}
        return values | {key: formula.at(dimensions) for key, formula in self._formulas.items()}

    def _attention_formulas(self, read: Mapping[str, int], *, keeps_heads: bool) -> dict[str, Formula]:
        """Tie the width and the heads together, as the model does."""
        width = size_of(self._sizes, "width")
        heads = size_of(self._sizes, "heads", 1)
        key_heads = size_of(read, "key_value_heads", heads)
        latent_sizes = {key: read[key] for key in SHAPE_KEYS["latent_head_size"] if key in read}
        head_size = math.gcd(*latent_sizes.values()) or size_of(read, "head_size") or width / heads
        if heads % key_heads or head_size % 1:
            raise PlanningError(
                tr(
                    "A width of {width} does not split into {heads} heads that share {key_heads} of keys.",
                    width=width,
                    heads=heads,
                    key_heads=key_heads,
                )
            )
        by_role = {"key_value_heads": Formula.of(key_heads), "heads": Formula.of(heads)}
        if not keeps_heads:
            ranks = self._job.tensor_parallel
            by_role["key_value_heads"] = Formula.of(ranks) * self._dimension("key_value_heads", key_heads // ranks)
            by_role["heads"] = by_role["key_value_heads"] * self._dimension("groups", heads // key_heads)
        self.true_dimensions["head_size"] = head_size / _HEAD_UNIT
        by_role["head_size"] = Formula.of(_HEAD_UNIT, "head_size")
        if width == heads * head_size and "d_kv" not in read:
            by_role["width"] = by_role["heads"] * by_role["head_size"]
        else:
            by_role["width"] = Formula.of(2) * self._dimension("width", width / 2)
        formulas = {key: by_role[ROLES[key]] for key in self._sizes if ROLES[key] in by_role}
        formulas |= {key: by_role["head_size"] * Formula.of(size / head_size) for key, size in latent_sizes.items()}
        for key in SHAPE_KEYS["other_width"]:
            if self._sizes.get(key) == width:  # a model adds a projection where they differ
                formulas[key] = by_role["width"]
        return formulas

    def _own_dimension(self, role: str, size: int) -> Formula:
        """Make a size a multiple of a dimension of its own, so that it divides in a small model as it must."""
        unit = 1
        if size % self._job.tensor_parallel == 0 and role != "positions":
            unit = self._job.tensor_parallel
        if role == "inner_width" and size % (2 * unit) == 0:  # a gated layer may halve it
            unit *= 2
        if role == "vocabulary" and CHUNK in self._job.choice:  # so that each small model has as many pieces
            unit *= PIECES
        return Formula.of(unit) * self._dimension(f"{role} {size}", size / unit)

    def _dimension(self, name: str, size: float) -> Formula:
        """Declare a dimension. One of 1 stays so, since models take short cuts there."""
        if size == 1:
            return Formula.of(1)
        self.true_dimensions[name] = size
        return Formula.of(1, name)


class RatioSolver:
    """Finds a size's formula from its values in the first two small models."""

    def __init__(self, first: Dimensions, second: Dimensions) -> None:
        self._first = first
        self._names = list(first)
        self._powers = _all_powers(len(first))
        self._log_ratios = self._powers @ np.log([first[name] / second[name] for name in first])
        shifted = [Formula.of(1, name) + Formula.of(offset) for offset in _OFFSETS for name in first]
        added = [Formula.of(1, one) + Formula.of(1, other) for one, other in itertools.combinations(first, 2)]
        if CHUNK_POSITIONS in first:
            shifted.insert(0, Formula.of(1, "length") - Formula.of(1, CHUNK_POSITIONS))  # the earlier chunks
        sums = [Formula.of(1), *shifted, *added, *(each * each for each in shifted)]
        self._log_ratios_of_sums = {each: math.log(each.at(first) / each.at(second)) for each in sums}
        self._solved: dict[tuple[int, int], Formula | None] = {}

    def solve(self, first: int, second: int) -> Formula | None:
        """Return the simplest formula that gives these two sizes, if there is one."""
        if (first, second) not in self._solved:
            self._solved[first, second] = next(self._formulas(first, second), None)
        return self._solved[first, second]

    def _formulas(self, first: int, second: int) -> Iterator[Formula]:
        if first == second:
            yield Formula.of(first)
        for spare in _SPARE_BYTES:
            if spare < min(first, second):
                for product in self._products(math.log((first - spare) / (second - spare))):
                    constant = (first - spare) / product.at(self._first)
                    yield product * Formula.of(constant) + Formula.of(spare)

    def _products(self, log_ratio: float) -> Iterator[Formula]:
        """Yield the products that change by this ratio, the simplest first."""
        for factor, of_factor in self._log_ratios_of_sums.items():
            matches = self._powers[np.abs(self._log_ratios + of_factor - log_ratio) < _EXACT]
            for powers in sorted(matches.tolist(), key=sum):
                names = [name for name, power in zip(self._names, powers, strict=True) for _ in range(power)]
                yield factor * Formula.of(1, *names)


def _all_powers(dimensions: int) -> NDArray[np.int8]:
    """Return a matrix with a row for each product that a size may be, and in it the power of each dimension."""
    powers = np.zeros((1, 0), np.int8)
    for _ in range(dimensions):
        longer = np.concatenate([np.insert(powers, 0, power, axis=1) for power in range(_HIGHEST_POWER + 1)])
        powers = longer[longer.sum(axis=1) <= _HIGHEST_DEGREE]
    return powers
