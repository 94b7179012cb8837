"""Weighs each micro-batch's loss so that the gradients add up to the whole batch's.

A term's weight depends on the denominators of micro-batches that have yet to run. They are predicted from a count in
the batch, and the prediction is verified once all have run. Where no count predicts them, a forward pass measures them.
Only that verification waits for the device.
"""

from collections.abc import Sequence

import paddle

from paddle_trainer.compat.autograd import differentiable_zeros
from paddle_trainer.language import tr
from paddle_trainer.levers.micro_batch.counts import (
    NOTHING,
    Count,
    Numbers,
    RowCounts,
    Shares,
    agree,
    count_by_row,
    most_different_rows,
    normalised,
    shares,
    shares_without_waiting,
)
from paddle_trainer.levers.micro_batch.denominators import Denominator, ExtraPasses, Mean, Site
from paddle_trainer.levers.micro_batch.loss_formula import LossFormula, LossProbe
from paddle_trainer.levers.micro_batch.splitting import RedoError, Rows, Splitter, UnsplittableError
from paddle_trainer.levers.replay.fingerprints import HALF
from paddle_trainer.log import logger
from paddle_trainer.nesting import read_together
from paddle_trainer.protocols import Tensor

_PROBE_ROWS = 4

DenominatorsByPart = list[dict[Site, Denominator]]  # for each part


class BatchWeights:
    """The weights of one batch's parts: for each term of the loss, and for its rest."""

    def __init__(self, formula: LossFormula, parts: Sequence[Rows], rest: Numbers | None) -> None:
        self.formula = formula
        self.parts = parts
        self.terms: dict[Site, Shares] = {}
        self.are_measured = False
        self.has_new_term = False  # a loss was not made up as the formula says
        self._rest = rest

    def set_measured(self, denominators: list[dict[Site, float]]) -> dict[Site, Numbers]:
        """Weight each term by the denominators that the parts really have, and return those weights."""
        terms = {}
        for site in self.formula.slopes:
            terms[site] = normalised([of_part.get(site, 0) for of_part in denominators], self.parts)
        self.terms = dict(terms)
        self.are_measured = True
        return terms

    def apply(self, index: int, loss: Tensor, means: dict[Site, Mean]) -> Tensor:
        """Return the loss of the part at `index`, with each term and the rest at its own weight.

        The whole loss gets one set of weights, and each term that has another gets a correction.
        """
        for site, mean in means.items():
            if site not in self.formula.sites and not mean.tensor.stop_gradient:
                self.has_new_term = True
        common: Shares | None = self._rest
        if common is None:
            common = next(iter(self.terms.values()))
        base = _weight_at(common, index)
        corrections = [
            _in_float32(means[site].tensor) * (_weight_at(weights, index) - base) * self.formula.slopes[site]
            for site, weights in self.terms.items()
            if site in means and weights is not common
        ]
        if not corrections:
            return scaled(loss, base)
        # The loss stays in at any weight, so that backward reaches all that it otherwise would.
        return sum(corrections, _in_float32(loss) * base)


class LossWeighting:
    """Learns one loss of Paddle's or upstream's, batch by batch."""

    def __init__(self, passes: ExtraPasses) -> None:
        self._passes = passes
        self._formula: LossFormula | None = None
        self._predictors: dict[Site, list[Count]] = {}  # for each term, the counts that have never been found wrong

    def predict(self, splitter: Splitter, parts: Sequence[Rows], *, may_be_wrong: bool) -> BatchWeights:
        """Find the weights before the passes, as training needs them. Unless they `may_be_wrong`, measure them."""
        weights = self._weights_of_rest(splitter, parts)
        sites = weights.formula.slopes
        if may_be_wrong and all(map(self._predictors.get, sites)):
            counts = {site: self._predictors[site][0] for site in sites}
            predicted = {count: shares_without_waiting(splitter, count, parts) for count in set(counts.values())}
            for site, count in counts.items():
                of_parts = predicted[count]
                if of_parts is not None:
                    weights.terms[site] = of_parts
        if len(weights.terms) < len(sites):
            measured = weights.set_measured(self._passes.measure(splitter, parts))
            self._learn_predictors(splitter, parts, measured)
        return weights

    def verify(self, splitter: Splitter, weights: BatchWeights, seen: DenominatorsByPart) -> None:
        """Check the weights after the passes, against the denominators that those really had."""
        used, seen = read_together((weights.terms, seen))
        self._check_formula(weights)
        were_measured = weights.are_measured
        measured = weights.set_measured(self._passes.read(splitter, weights.parts, seen))
        if all(agree(used[site], measured[site]) for site in measured):
            return
        if were_measured:
            raise UnsplittableError(tr("what the loss divides by changes from one pass to the next"))
        self._learn_predictors(splitter, weights.parts, measured)
        raise RedoError(tr("what the loss divides by is not what the batch's labels suggest"))

    def add_up(
        self, splitter: Splitter, parts: Sequence[Rows], losses: list[Tensor], means: list[dict[Site, Mean]]
    ) -> Tensor:
        """Weight and add the parts' losses after the passes, as evaluation can."""
        weights = self._weights_of_rest(splitter, parts)
        seen = [{site: mean.denominator for site, mean in of_part.items()} for of_part in means]
        weights.set_measured(self._passes.read(splitter, parts, seen))
        first, *others = map(weights.apply, range(len(parts)), losses, means)
        self._check_formula(weights)
        return sum(others, first)

    def _check_formula(self, weights: BatchWeights) -> None:
        if weights.has_new_term:
            self._formula = None
            raise RedoError(tr("the form of the loss changes from one micro-batch to another"))

    def _weights_of_rest(self, splitter: Splitter, parts: Sequence[Rows]) -> BatchWeights:
        """Weight the rest of the loss. That takes a probe whenever the counts that have fitted it so far disagree."""
        if self._formula is None:
            self._formula = self._probe(splitter, parts)
        formula = self._formula
        by_row = count_by_row(splitter, formula.rest)
        if not set(formula.rest) <= {*by_row, NOTHING}:  # this batch has other fields
            formula = self._probe(splitter, parts)
            by_row = count_by_row(splitter)
        while not _give_the_same_shares(by_row, formula.rest, parts):
            candidates = formula.rest
            formula = self._probe(splitter, parts, candidates)
            if formula.rest == candidates:  # the rest does not depend on the rows, as with weight decay
                formula.rest = candidates[:1]
        self._formula = formula
        if not formula.rest:
            return BatchWeights(formula, parts, rest=None)
        return BatchWeights(formula, parts, shares(by_row, formula.rest[0], parts))

    def _probe(self, splitter: Splitter, parts: Sequence[Rows], candidates: Sequence[Count] = ()) -> LossFormula:
        by_row = count_by_row(splitter)
        candidates = candidates or [*by_row, NOTHING]
        rows = most_different_rows(by_row, candidates, wanted=min(max(len(parts[0]), 2), _PROBE_ROWS))
        return LossProbe(self._passes, splitter, by_row, candidates).find_formula(rows)

    def _learn_predictors(self, splitter: Splitter, parts: Sequence[Rows], measured: dict[Site, Numbers]) -> None:
        if all(self._predictors.get(site) == [] for site in measured):
            return
        by_row = count_by_row(splitter)
        for site, weights in measured.items():
            earlier = self._predictors.get(site, list(by_row))
            fitting = [count for count in earlier if count in by_row and agree(shares(by_row, count, parts), weights)]
            self._predictors[site] = fitting
            if earlier and not fitting:
                logger.info(
                    tr(
                        "The batch does not tell what the loss at {file}:{line} divides by. From now on an extra "
                        "forward pass measures it, unless the trainer defines micro_batch_weight.",
                        file=site.file,
                        line=site.line,
                    )
                )


def scaled(loss: Tensor, weight: Tensor | float) -> Tensor:
    """Weight a loss. A weight known to be zero cuts it off, since that of a part with no label may not be a number."""
    loss = _in_float32(loss)
    if isinstance(weight, paddle.Tensor) or weight != 0:
        return loss * weight
    zeros = differentiable_zeros(loss.shape, loss.dtype)
    zeros.stop_gradient = loss.stop_gradient
    return zeros


def _weight_at(weights: Shares, index: int) -> Tensor | float:
    if isinstance(weights, paddle.Tensor):
        on_device: Tensor = weights[index]
        return on_device
    return float(weights[index])


def _in_float32(loss: Tensor) -> Tensor:
    if loss.dtype in HALF:  # it would round the weight
        return loss.astype("float32")
    return loss


def _give_the_same_shares(by_row: RowCounts, counts: list[Count], parts: Sequence[Rows]) -> bool:
    found = [shares(by_row, count, parts) for count in counts]
    return all(agree(other, found[0]) for other in found[1:])
