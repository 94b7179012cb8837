"""Finds how a loss is made up, by comparing a few rows run together with the same rows run apart.

A loss is a sum of terms and a rest. A term is a mean whose denominators add up over the parts of a batch, so its
weight is its share of them. The rest is weighted by whichever of the batch's counts gives the right gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.microbatch.counts import Counts, normalised, shares
from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.microbatch.means import Site
from paddle_trainer.microbatch.probe import Probe, Reading
from paddle_trainer.microbatch.splitting import Rows

NOISE = 1e-5  # of float32, relative
SMALLEST_SCALE = 1e-2  # a loss or gradient below this is mostly rounding, so errors are taken against this instead


@dataclass
class Recipe:
    slopes: dict[Site, float]  # of the loss, for each term
    sites: set[Site]  # of all means, terms or not
    rest: list[str]  # the counts that fit the rest; empty if the terms are the whole loss
    tolerance: float
    unchecked_because: str | None = None


def find_recipe(probe: Probe, rows: list[int], counts: Counts, candidates: Sequence[str]) -> Recipe:
    try:
        if recipe := _checked_recipe(probe, rows, counts, candidates):
            return recipe
        reason = "the loss is random even with dropout off"
    except UnsplittableError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise UnsplittableError(f"the loss of a few rows raised {type(error).__name__}: {error}") from error
        reason = f"{len(rows)} rows do not fit in memory"
    last = rows[-1:]
    with probe.prepared(last, as_in_evaluation=False):
        reading = probe.read(last)
    recipe = _Comparison(reading, [reading], [last], _tolerance(probe)).recipe(counts, candidates[:1])
    recipe.unchecked_because = reason
    return recipe


def _checked_recipe(probe: Probe, rows: list[int], counts: Counts, candidates: Sequence[str]) -> Recipe | None:
    """None if the loss is random. Fused attention drops out by itself, and stops only in evaluation mode."""
    parts = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    for as_in_evaluation in (False, True):
        with probe.prepared(parts[1], as_in_evaluation=as_in_evaluation):
            comparison = _Comparison(probe.read(rows), [probe.read(part) for part in parts], parts, _tolerance(probe))
            try:
                return comparison.recipe(counts, candidates)
            except UnsplittableError:
                if probe.value(rows) == probe.value(rows):
                    raise
    return None


def _tolerance(probe: Probe) -> float:
    """Cards multiply float32 matrices with ten bits of mantissa, in an order that depends on the shapes."""
    return 5e-2 if probe.saw_half_precision else 5e-3 if paddle.get_device().startswith(("gpu", "xpu")) else 2e-4


class _Comparison:
    def __init__(self, whole: Reading, readings: list[Reading], parts: Sequence[Rows], tolerance: float) -> None:
        self._whole = whole
        self._readings = readings
        self._parts = parts
        self._tolerance = tolerance
        self._terms = {site: slope for site, slope in whole.slopes.items() if self._adds_up(site)}

    def recipe(self, counts: Counts, candidates: Sequence[str]) -> Recipe:
        rests = [reading.sample - sum(self._term(reading, site) for site in self._terms) for reading in self._readings]
        terms = sum(
            self._weighted(normalised(self._denominators(site), self._parts), self._samples(site))
            for site in self._terms
        )
        errors = {
            name: self._size(terms + self._weighted(shares(counts, name, self._parts), rests) - self._target)
            for name in candidates
        }
        least = min(errors.values())
        if least > self._tolerance:
            raise UnsplittableError(
                "the loss of a few rows together is no weighted sum of their losses apart"
                + (f" (the best weights are {least:.2%} off)" if np.isfinite(least) else "")
            )
        has_rest = not self._terms or max(map(self._size, rests)) > max(NOISE, self._tolerance / 10)
        fitting = [name for name, error in errors.items() if error <= max(3 * least, NOISE)]
        sites = {site for reading in (self._whole, *self._readings) for site in reading.denominators}
        return Recipe(self._terms, sites, fitting if has_rest else [], self._tolerance)

    @property
    def _target(self) -> Any:
        return self._whole.sample

    def _denominators(self, site: Site) -> list[float]:
        return [reading.denominators.get(site, 0) for reading in self._readings]

    def _adds_up(self, site: Site) -> bool:
        return bool(np.isclose(sum(self._denominators(site)), self._whole.denominators[site], rtol=self._tolerance))

    def _samples(self, site: Site) -> list[Any]:
        return [self._term(reading, site) for reading in self._readings]

    def _term(self, reading: Reading, site: Site) -> Any:
        return self._terms[site] * reading.mean_samples.get(site, np.zeros_like(self._target))

    @staticmethod
    def _weighted(weights: Any, samples: list[Any]) -> Any:
        return sum(weight * sample for weight, sample in zip(weights, samples, strict=True) if weight)

    def _size(self, difference: Any) -> float:
        """Against the whole's loss or its gradient, whichever makes it the larger."""
        if not np.isfinite(self._target).all():  # these rows can tell nothing
            return 0
        size = max(
            np.linalg.norm(difference[part]) / max(float(np.linalg.norm(self._target[part])), SMALLEST_SCALE)
            for part in (slice(1), slice(1, None))
        )
        return float(size) if np.isfinite(difference).all() else np.inf
