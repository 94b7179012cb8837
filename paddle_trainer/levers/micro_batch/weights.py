"""Weighs each micro-batch's loss so that the gradients add up to the whole batch's.

A term's weight depends on the denominators of micro-batches that have yet to run. They are predicted from a count in
the batch, and the prediction is verified once all have run. Where no count predicts them, a forward pass measures them.
Only that verification waits for the device.
"""

from collections.abc import Sequence

import paddle

from paddle_trainer.compat.autograd import differentiable_zeros
from paddle_trainer.levers.micro_batch.denominators import (
    NOTHING,
    Counts,
    Denominator,
    Mean,
    Numbers,
    Passes,
    Shares,
    Site,
    agree,
    count_by_row,
    normalised,
    shares,
    shares_without_waiting,
    telling_rows,
)
from paddle_trainer.levers.micro_batch.recipe import Probe, Recipe, find_recipe
from paddle_trainer.levers.micro_batch.splitting import RedoError, Rows, Splitter, UnsplittableError
from paddle_trainer.levers.replay.sketches import HALF
from paddle_trainer.log import logger
from paddle_trainer.nesting import read_together
from paddle_trainer.protocols import Tensor

_PROBE_ROWS = 4

Seen = list[dict[Site, Denominator]]  # for each part


class Weigher:
    """Learns one loss of Paddle's or upstream's, batch by batch."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self._recipe: Recipe | None = None
        self._predictors: dict[Site, list[str]] = {}  # for each term, the counts that have never been found wrong

    def predict(self, splitter: Splitter, parts: Sequence[Rows], *, may_be_wrong: bool) -> "Weights":
        """For training, which needs the weights before the passes."""
        weights = self._prepare(splitter, parts)
        sites = weights.recipe.slopes
        if may_be_wrong and all(map(self._predictors.get, sites)):
            names = {site: self._predictors[site][0] for site in sites}
            found = {name: shares_without_waiting(splitter, name, parts) for name in set(names.values())}
            weights.terms = {site: each for site, name in names.items() if (each := found[name]) is not None}
        if len(weights.terms) < len(sites):
            self._learn(splitter, parts, weights.set_terms(self.passes.measure(splitter, parts)))
        return weights

    def verify(self, splitter: Splitter, weights: "Weights", seen: Seen) -> None:
        """After the passes, with the denominators that they really had."""
        used, seen = read_together((weights.terms, seen))
        self._check_form(weights)
        was_measured = weights.are_measured
        truths = weights.set_terms(self.passes.resolve(splitter, weights.parts, seen))
        if all(agree(used[site], truth) for site, truth in truths.items()):
            return
        if was_measured:
            raise UnsplittableError("what the loss divides by changes from one pass to the next")
        self._learn(splitter, weights.parts, truths)
        raise RedoError("what the loss divides by is not what the batch's labels suggest")

    def add_up(
        self, splitter: Splitter, parts: Sequence[Rows], losses: list[Tensor], means: list[dict[Site, Mean]]
    ) -> Tensor:
        """For evaluation, which can wait until the passes are over."""
        weights = self._prepare(splitter, parts)
        seen = [{site: mean.denominator for site, mean in found.items()} for found in means]
        weights.set_terms(self.passes.resolve(splitter, parts, seen))
        first, *rest = map(weights.apply, range(len(parts)), losses, means)
        self._check_form(weights)
        return sum(rest, first)

    def _check_form(self, weights: "Weights") -> None:
        if weights.has_new_term:
            self._recipe = None
            raise RedoError("the form of the loss changes from one micro-batch to another")

    def _prepare(self, splitter: Splitter, parts: Sequence[Rows]) -> "Weights":
        if self._recipe is None:
            self._recipe = self._probe(splitter, parts, None)
        recipe = self._recipe
        counts = count_by_row(splitter, recipe.rest)
        if recipe.rest and not set(recipe.rest) <= {*counts, NOTHING}:  # this batch has other fields
            recipe, counts = self._probe(splitter, parts, None), count_by_row(splitter)
        while not _give_the_same(recipe.rest, counts, parts):
            earlier = recipe.rest
            recipe = self._probe(splitter, parts, earlier)
            if recipe.rest == earlier:  # the rest does not depend on the rows, as with weight decay
                recipe.rest = earlier[:1]
        self._recipe = recipe
        rest = shares(counts, recipe.rest[0], parts) if recipe.rest else None
        return Weights(recipe, parts, rest)

    def _probe(self, splitter: Splitter, parts: Sequence[Rows], candidates: list[str] | None) -> Recipe:
        counts = count_by_row(splitter)
        candidates = candidates or [*counts, NOTHING]
        rows = telling_rows(counts, candidates, min(max(len(parts[0]), 2), _PROBE_ROWS))
        return find_recipe(Probe(self.passes, splitter), rows, counts, candidates)

    def _learn(self, splitter: Splitter, parts: Sequence[Rows], truths: dict[Site, Numbers]) -> None:
        if all(self._predictors.get(site) == [] for site in truths):
            return
        counts = count_by_row(splitter)
        for site, truth in truths.items():
            earlier = self._predictors.get(site, list(counts))
            fitting = [name for name in earlier if name in counts and agree(shares(counts, name, parts), truth)]
            self._predictors[site] = fitting
            if earlier and not fitting:
                logger.info(
                    "The batch does not tell what the loss at %s:%d divides by. From now on an extra forward pass "
                    "measures it, unless the trainer defines micro_batch_weight.",
                    site.file,
                    site.line,
                )


class Weights:
    """Those of one batch."""

    def __init__(self, recipe: Recipe, parts: Sequence[Rows], rest: Numbers | None) -> None:
        self.recipe = recipe
        self.parts = parts
        self.terms: dict[Site, Shares] = {}
        self.are_measured = False
        self.has_new_term = False  # a loss was not made up as the recipe says
        self._rest = rest

    def set_terms(self, denominators: list[dict[Site, float]]) -> dict[Site, Numbers]:
        terms = {
            site: normalised([found.get(site, 0) for found in denominators], self.parts) for site in self.recipe.slopes
        }
        self.terms, self.are_measured = dict(terms), True
        return terms

    def apply(self, index: int, loss: Tensor, means: dict[Site, Mean]) -> Tensor:
        """The loss of the micro-batch at `index`, with each term and the rest at its own weight."""
        present = {site: means[site].tensor for site in self.terms if site in means}
        slopes, sites = self.recipe.slopes, self.recipe.sites
        self.has_new_term |= any(site not in sites and not mean.tensor.stop_gradient for site, mean in means.items())
        common = next(iter(self.terms.values())) if self._rest is None else self._rest
        base = _entry(common, index)
        corrections = [
            _widened(mean) * (_entry(self.terms[site], index) - base) * slopes[site]
            for site, mean in present.items()
            if self.terms[site] is not common
        ]
        # With corrections the loss stays in at any weight, so that backward reaches all that it otherwise would.
        return sum(corrections, _widened(loss) * base) if corrections else scaled(loss, base)


def _entry(values: Shares, index: int) -> Tensor | float:
    return values[index] if isinstance(values, paddle.Tensor) else float(values[index])


def scaled(loss: Tensor, weight: Tensor | float) -> Tensor:
    """A weight known to be zero cuts the loss off, since that of a micro-batch with no label may not be a number."""
    loss = _widened(loss)
    if isinstance(weight, paddle.Tensor) or weight != 0:
        return loss * weight
    return paddle.zeros_like(loss) if loss.stop_gradient else differentiable_zeros(loss.shape, loss.dtype)


def _widened(loss: Tensor) -> Tensor:
    """Half precision would round the weight."""
    return loss.astype("float32") if loss.dtype in HALF else loss


def _give_the_same(names: list[str], counts: Counts, parts: Sequence[Rows]) -> bool:
    found = [shares(counts, name, parts) for name in names]
    return all(agree(other, found[0]) for other in found[1:])
