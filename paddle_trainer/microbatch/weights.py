"""Weighs each micro-batch's loss so that the gradients add up to the whole batch's.

A term's weight depends on the denominators of micro-batches that have yet to run. They are predicted from a count in
the batch, and the prediction is verified once all have run. Where no count predicts them, a forward pass measures them.
"""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.nn.layer.norm import _BatchNormBase

from paddle_trainer.log import logger
from paddle_trainer.microbatch.counts import NOTHING, Counts, agree, count_by_row, normalised, shares, telling_rows
from paddle_trainer.microbatch.errors import UnsplittableError, WrongWeightsError
from paddle_trainer.microbatch.means import Mean, Site, differentiable_zeros
from paddle_trainer.microbatch.passes import Passes
from paddle_trainer.microbatch.probe import HALF, Probe
from paddle_trainer.microbatch.recipe import NOISE, SMALLEST_SCALE, Recipe, find_recipe
from paddle_trainer.microbatch.splitting import Rows, Splitter

_PROBE_ROWS = 4
_RECHECK_FACTOR = 8  # the recipe is checked on batches 1, 8, 64 and so on


class Weigher:
    """Learns one loss, batch by batch."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self._recipe: Recipe | None = None
        self._predictors: dict[Site, list[str]] = {}  # for each term, the counts that have never been wrong
        self._batches = 0
        self._next_check = _RECHECK_FACTOR
        self._said: set[str] = set()

    def predict(self, splitter: Splitter, parts: Sequence[Rows]) -> "Weights":
        """For training, which needs the weights before the passes."""
        recipe, counts = self._prepare(splitter, parts)
        predicted = {site: self._predicted_shares(site, counts, parts) for site in recipe.slopes}
        if all(found is not None for found in predicted.values()):
            return Weights(recipe, predicted, counts, parts)
        measured = self.passes.measure(splitter, parts)
        weights = Weights(recipe, _observed_shares(recipe, measured, parts), counts, parts, measured=True)
        self._learn(weights, measured)
        return weights

    def verify(self, weights: "Weights", denominators: list[dict[Site, float]]) -> None:
        """After the passes, with the denominators that they really had."""
        observed = self._learn(weights, denominators)
        if all(agree(weights.terms[site], observed[site]) for site in observed):
            return
        if not weights.measured:
            raise WrongWeightsError("what the loss divides by is not what the batch's labels suggest")
        self.warn("What the loss divides by changes from pass to pass, so micro-batch weights are approximate.")

    def observe(self, splitter: Splitter, parts: Sequence[Rows], denominators: list[dict[Site, float]]) -> "Weights":
        """For evaluation, which can wait until the passes are over."""
        recipe, counts = self._prepare(splitter, parts)
        return Weights(recipe, _observed_shares(recipe, denominators, parts), counts, parts)

    def weigh(self, weights: "Weights", index: int, loss: Any, means: dict[Site, Mean]) -> Any:
        if not weights.fit(loss, means):
            self._recipe = None
            raise WrongWeightsError("the form of the loss changes from one micro-batch to another")
        return weights.apply(index, loss, means)

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def _prepare(self, splitter: Splitter, parts: Sequence[Rows]) -> tuple[Recipe, Counts]:
        self._batches += 1
        counts = count_by_row(splitter, self._wanted_counts())
        if self._recipe is None:
            _refuse_batch_norm(self.passes.model)
            self._recipe = self._probe(splitter, parts, counts, [*counts, NOTHING])
        elif self._batches >= self._next_check:
            self._next_check *= _RECHECK_FACTOR
            self._recipe = self._probe_again(self._recipe, splitter, parts, counts)
        recipe = self._recipe
        if recipe.rest:
            recipe.rest = [name for name in recipe.rest if name in (*counts, NOTHING)] or [*counts, NOTHING]
        while _common_shares(recipe.rest, counts, parts) is None and len(recipe.rest) > 1:
            earlier, recipe = recipe.rest, self._probe_again(recipe, splitter, parts, counts)
            if recipe.rest == earlier:  # the rest does not depend on the rows, as with weight decay
                recipe.rest = earlier[:1]
        self._recipe = recipe
        return recipe, counts

    def _wanted_counts(self) -> set[str] | None:
        recipe = self._recipe
        if recipe is None or self._batches >= self._next_check or not recipe.slopes.keys() <= self._predictors.keys():
            return None
        return {*recipe.rest, *(name for site in recipe.slopes for name in self._predictors[site])}

    def _probe(self, splitter: Splitter, parts: Sequence[Rows], counts: Counts, candidates: list[str]) -> Recipe:
        rows = telling_rows(counts, candidates, min(max(len(parts[0]), 2), _PROBE_ROWS))
        recipe = find_recipe(Probe(self.passes, splitter), rows, counts, candidates)
        if recipe.unchecked_because:
            self.warn(
                f"Could not check that this loss can be split into micro-batches, because {recipe.unchecked_because}. "
                "If its rows affect each other, the result differs from the whole batch's."
            )
        return recipe

    def _probe_again(self, recipe: Recipe, splitter: Splitter, parts: Sequence[Rows], counts: Counts) -> Recipe:
        """A run that is under way is not ended over this."""
        if recipe.unchecked_because:
            return recipe
        known = [name for name in recipe.rest if name in (*counts, NOTHING)]
        try:
            found = self._probe(splitter, parts, counts, known or [*counts, NOTHING])
        except UnsplittableError as error:
            self.warn(f"Micro-batches no longer give the whole batch's result: {error}.")
            return recipe
        return recipe if found.unchecked_because else found

    def _predicted_shares(self, site: Site, counts: Counts, parts: Sequence[Rows]) -> Any:
        names = self._predictors[site] = [name for name in self._predictors.get(site, counts) if name in counts]
        return _common_shares(names, counts, parts)

    def _learn(self, weights: "Weights", denominators: list[dict[Site, float]]) -> dict[Site, Any]:
        counts, parts = weights.counts, weights.parts
        observed = _observed_shares(weights.recipe, denominators, parts)
        for site, truth in observed.items():
            earlier = self._predictors[site]
            self._predictors[site] = [name for name in earlier if agree(shares(counts, name, parts), truth)]
            if earlier and not self._predictors[site]:
                logger.info(
                    "The batch does not tell what the loss at %s:%d divides by. From now on an extra forward pass "
                    "measures it, unless the trainer defines micro_batch_weight.",
                    site.file,
                    site.line,
                )
        return observed


class Weights:
    """Those of one batch."""

    def __init__(
        self, recipe: Recipe, terms: dict[Site, Any], counts: Counts, parts: Sequence[Rows], *, measured: bool = False
    ) -> None:
        self.recipe = recipe
        self.terms = terms
        self.counts = counts
        self.parts = parts
        self.measured = measured
        self._rest = shares(counts, recipe.rest[0], parts) if recipe.rest else next(iter(terms.values()))

    def apply(self, index: int, loss: Any, means: dict[Site, Mean]) -> Any:
        """The loss of the micro-batch at `index`, with each term and the rest at its own weight."""
        base = float(self._rest[index])
        corrections = [
            scaled(mean, extra)
            for site, mean in self._present(means).items()
            if (extra := (float(self.terms[site][index]) - base) * self.recipe.slopes[site])
        ]
        # With corrections the loss stays in at any weight, so that backward reaches all that it otherwise would.
        return sum(corrections, _widened(loss) * base) if corrections else scaled(loss, base)

    def fit(self, loss: Any, means: dict[Site, Mean]) -> bool:
        """Whether this loss is made up as the recipe says."""
        present = self._present(means)
        if self.recipe.rest:
            self._renew_slopes(loss, present)
            return all(site in self.recipe.sites or mean.tensor.stop_gradient for site, mean in means.items())
        if self._gap(loss, present) > NOISE:
            self._renew_slopes(loss, present)
            return not self._gap(loss, present) > self.recipe.tolerance
        return True

    def _present(self, means: dict[Site, Mean]) -> dict[Site, Any]:
        return {site: means[site].tensor for site in self.terms if site in means}

    def _gap(self, loss: Any, present: dict[Site, Any]) -> float:
        """Between the loss and the sum of its terms. NaN passes, to be dealt with as it would be in a whole batch."""
        values = [self.recipe.slopes[site] * float(mean) for site, mean in present.items()]
        return abs(float(loss.sum()) - sum(values)) / max(sum(map(abs, values)), SMALLEST_SCALE)

    def _renew_slopes(self, loss: Any, present: dict[Site, Any]) -> None:
        """A term's coefficient may follow a schedule."""
        live = {site: mean for site, mean in present.items() if not mean.stop_gradient and mean is not loss}
        if live and not loss.stop_gradient:
            slopes = paddle.grad(loss, list(live.values()), retain_graph=True, allow_unused=True)
            for site, slope in zip(live, slopes, strict=True):
                self.recipe.slopes[site] = 0 if slope is None else float(slope)


def checked_weight(given: Any) -> float:
    weight = float(given)
    if not (math.isfinite(weight) and weight >= 0):
        raise ValueError(f"micro_batch_weight must return a number that is 0 or more, not {weight}")
    return weight


def scaled(loss: Any, weight: float) -> Any:
    """A weight of zero cuts the loss off, since that of a micro-batch with no label may not be a number."""
    loss = _widened(loss)
    if weight != 0:
        return loss * weight
    return paddle.zeros_like(loss) if loss.stop_gradient else differentiable_zeros(loss.shape, loss.dtype)


def _widened(loss: Any) -> Any:
    """Half precision would round the weight."""
    return loss.astype("float32") if loss.dtype in HALF else loss


def _observed_shares(recipe: Recipe, denominators: list[dict[Site, float]], parts: Sequence[Rows]) -> dict[Site, Any]:
    return {site: normalised([found.get(site, 0) for found in denominators], parts) for site in recipe.slopes}


def _common_shares(names: list[str], counts: Counts, parts: Sequence[Rows]) -> Any:
    """None unless there are counts, and all of them give the same."""
    found = [shares(counts, name, parts) for name in names]
    return found[0] if found and all(agree(other, found[0]) for other in found[1:]) else None


def _refuse_batch_norm(model: Any) -> None:
    """Known beforehand, because even a probe would move the running statistics."""
    for name, layer in model.named_sublayers():
        if isinstance(layer, _BatchNormBase | paddle.nn.BatchNorm) and layer.training and not layer._use_global_stats:
            raise UnsplittableError(f"the layer {name!r} normalises over the rows of the batch")
