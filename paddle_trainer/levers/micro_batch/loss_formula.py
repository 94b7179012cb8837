"""Finds how a loss of Paddle's or upstream's is made up, by running a few rows together and apart.

A loss is a sum of terms and a rest. A term is a mean whose denominators add up over the parts of a batch, so its
weight is its share of them. The rest is weighted by whichever of the batch's counts gives the right gradient. If none
does, the loss is not split.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_trainer.compat.autograd import differentiable_zeros, not_compiled, parameters_aliased
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.layer_state import own_parameters, set_on_all, tree
from paddle_trainer.compat.operators import without_dropout
from paddle_trainer.compat.parallel import is_sharded
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.language import tr
from paddle_trainer.levers.micro_batch.counts import Count, Numbers, RowCounts, normalised, shares
from paddle_trainer.levers.micro_batch.denominators import ExtraPasses, Mean, MeanWatch, Site
from paddle_trainer.levers.micro_batch.splitting import Rows, Splitter, UnsplittableError, errors_as_refusals
from paddle_trainer.levers.replay.fingerprints import HALF, tolerance
from paddle_trainer.nesting import is_tensor
from paddle_trainer.protocols import Call, PaddleLayer, Tensor

_LAST_LAYERS = 4
_NOISE = 1e-5  # of float32, relative
_SMALLEST_SCALE = 1e-2  # a loss or gradient below this is mostly rounding, so errors are taken against this instead


@dataclass
class LossFormula:
    """How a loss is made up."""

    slopes: dict[Site, float]  # of the loss, for each term
    sites: set[Site]  # of all means, terms or not
    rest: list[Count]  # the counts that fit the rest; empty if the terms are the whole loss


@dataclass
class _ProbedLoss:
    """What a probe found on some rows. Each vector is a value, followed by a few entries of its gradient."""

    rows: Rows
    loss: Numbers
    means: dict[Site, Numbers]  # those that the loss depends on
    slopes: dict[Site, float]  # of the loss, for each of those
    denominators: dict[Site, float]


class LossProbe:
    """Takes the loss of a few rows with a little of its gradient, at a fraction of the memory of training on them.

    The layers get frozen aliases of their parameters, so most activations are not kept. Freezing the parameters
    themselves would not do: a fused layer adds to a gradient regardless. The gradient is taken for offsets of zero,
    which are added to the outputs of the last layers to run.
    """

    def __init__(self, passes: ExtraPasses, splitter: Splitter, by_row: RowCounts, candidates: Sequence[Count]) -> None:
        self._passes = passes
        self._splitter = splitter
        self._by_row = by_row
        self._candidates = candidates  # to weight the rest by
        self._parameters = passes.model.parameters()
        self._is_half = any(parameter.dtype in HALF for parameter in self._parameters)
        self._offsets: dict[PaddleLayer, Tensor] = {}

    def find_formula(self, rows: list[int]) -> LossFormula:
        try:
            with errors_as_refusals(lambda error: tr("its loss raised {error} on a few samples", error=error)):
                return self._compare_halves(rows)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        # One row shows the terms, though not how a rest would be weighted.
        with self._prepared(rows[-1:], as_in_evaluation=False):
            probed = self._probe(rows[-1:])
        formula = self._fit(probed, [probed])
        if formula.rest:
            raise UnsplittableError(
                tr("its loss could not be checked, since {rows} samples do not fit in memory", rows=len(rows))
            )
        return formula

    def _compare_halves(self, rows: list[int]) -> LossFormula:
        halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
        for as_in_evaluation in (False, True):  # fused attention drops out by itself, and stops only in evaluation
            with self._prepared(halves[1], as_in_evaluation=as_in_evaluation):
                whole = self._probe(rows)
                parts = [self._probe(half) for half in halves]
                try:
                    return self._fit(whole, parts)
                except UnsplittableError:
                    is_random = self._loss(rows) != self._loss(rows)
                    if not is_random:
                        raise
        raise UnsplittableError(tr("its loss is random even with dropout off"))

    def _fit(self, whole: _ProbedLoss, parts: list[_ProbedLoss]) -> LossFormula:
        """Find the weights under which the parts add up to the whole."""
        limit = tolerance(half=self._is_half)
        rows = [part.rows for part in parts]
        terms = {}
        unexplained = whole.loss.copy()
        rests = [part.loss.copy() for part in parts]
        for site, slope in whole.slopes.items():
            denominators = [part.denominators.get(site, 0) for part in parts]
            if np.isclose(sum(denominators), whole.denominators[site], rtol=limit):
                terms[site] = slope
                values = [slope * part.means.get(site, np.zeros_like(whole.loss)) for part in parts]
                unexplained -= _weighted_sum(normalised(denominators, rows), values)
                rests = [rest - value for rest, value in zip(rests, values, strict=True)]
        errors = {}
        for count in self._candidates:
            weighted_rest = _weighted_sum(shares(self._by_row, count, rows), rests)
            errors[count] = _relative_size(weighted_rest - unexplained, whole.loss)
        least = min(errors.values())
        if least > limit:
            why = tr("the loss of a few samples together is no weighted sum of their losses apart")
            if np.isfinite(least):
                why = tr("{why} (the best weights are {error:.2%} off)", why=why, error=least)
            raise UnsplittableError(why)
        sites = {site for probed in (whole, *parts) for site in probed.denominators}
        if terms and all(_relative_size(rest, whole.loss) <= max(_NOISE, limit / 10) for rest in rests):
            return LossFormula(terms, sites, rest=[])
        return LossFormula(terms, sites, [count for count, error in errors.items() if error <= max(3 * least, _NOISE)])

    @contextlib.contextmanager
    def _prepared(self, rows: Rows, *, as_in_evaluation: bool) -> Iterator[None]:
        """Freeze the model, turn dropout off, and add the offsets."""
        layers = tree(self._passes.model)
        with contextlib.ExitStack() as stack:
            stack.enter_context(preserved_paddle_random_state())
            stack.enter_context(not_compiled())
            stack.enter_context(without_dropout())
            if as_in_evaluation:
                stack.enter_context(set_on_all(layers, "training", False))
            if any(map(is_sharded, self._parameters)):
                # Sharding stage 3 needs the parameters themselves. It gets no offsets either: backward through one of
                # its layers would gather the parameters, and never release them.
                stack.enter_context(set_on_all(self._parameters, "stop_gradient", True))
                layers = []
            else:
                stack.enter_context(parameters_aliased(layers, self._parameters, stop_gradient=True))
            self._choose_offsets(list(filter(own_parameters, layers)), rows)
            stack.enter_context(_after_each(list(self._offsets), self._add_offset))
            yield

    def _choose_offsets(self, layers: list[PaddleLayer], rows: Rows) -> None:
        offsets: dict[PaddleLayer, Tensor] = {}  # the last to run comes last

        def note(layer: PaddleLayer, output: Tensor) -> Tensor:
            if output.is_floating_point():
                self._is_half |= output.dtype in HALF
                offsets.pop(layer, None)
                offsets[layer] = differentiable_zeros(_width_of(output), output.dtype)
            return output

        with _after_each(layers, note):
            self._loss(rows)
        self._offsets = dict(list(offsets.items())[-_LAST_LAYERS:])

    def _add_offset(self, layer: PaddleLayer, output: Tensor) -> Tensor:
        offset = self._offsets[layer]
        if _width_of(output) != offset.shape:
            return output
        return output + offset

    def _loss(self, rows: Rows) -> float:
        with paddle.no_grad():
            return float(self._scalar(self._passes.loss_of(self._splitter.take(rows))))

    def _probe(self, rows: Rows) -> _ProbedLoss:
        zeros: dict[int, Tensor] = {}  # by a mean's id, what is added to it to find the loss's slope

        def add_zero(mean: Mean) -> Tensor:
            if not paddle.is_grad_enabled():  # inside recompute, or in a metric
                return mean.tensor
            zeros[id(mean)] = differentiable_zeros([], mean.tensor.dtype)
            return mean.tensor + zeros[id(mean)]

        batch = self._splitter.take(rows)
        watch = MeanWatch(self._splitter.fillers(rows), add_zero)
        with paddle.set_grad_enabled(True):
            with self._passes.watching(watch):
                loss = self._passes.loss_of(batch)
            loss = self._scalar(loss)
            means = {site: mean for site, mean in watch.means.items() if id(mean) in zeros}
            gradients = _gradients(loss, [zeros[id(mean)] for mean in means.values()])
            slopes = {site: float(slope) for site, slope in zip(means, gradients, strict=True) if slope is not None}
            # Backward must reach all that it does in training: `unstack` crashes if one output gets no gradient.
            vectors = {site: self._with_gradient(means[site].tensor + loss * 0) for site in slopes}
            [denominators] = self._passes.read(self._splitter, [rows], [watch.denominators])
            return _ProbedLoss(rows, self._with_gradient(loss), vectors, slopes, denominators)

    def _scalar(self, loss: Tensor) -> Tensor:
        """Treat a loss for each row as upstream does: `backward` sums it, and evaluation takes its mean."""
        if self._passes.model.training:
            return loss.sum()
        return loss.mean()

    def _with_gradient(self, value: Tensor) -> Numbers:
        offsets = list(self._offsets.values())
        pieces = [np.array([float(value)])]
        for offset, gradient in zip(offsets, _gradients(value, offsets), strict=True):
            if gradient is None:
                pieces.append(np.zeros(offset.shape).ravel())
            else:
                pieces.append(gradient.astype("float32").numpy().ravel())
        return np.concatenate(pieces)


def _width_of(output: Tensor) -> Sequence[int]:
    """Return the last axis as a shape, which is empty if the only axis is the samples'."""
    return output.shape[1:][-1:]


def _gradients(value: Tensor, variables: list[Tensor]) -> list[Tensor | None]:
    if value.stop_gradient or not variables:
        return [None] * len(variables)
    return list(paddle.grad(value, variables, retain_graph=True, allow_unused=True))


def _after_each(
    layers: list[PaddleLayer], change: Callable[[PaddleLayer, Tensor], Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Change the outputs of some layers. It sets no hooks, which a copy of the model would take along."""
    chosen = set(map(id, layers))

    def on_layer_call(call_layer: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
        output = call_layer(layer, *args, **kwargs)
        if id(layer) in chosen and is_tensor(output):
            return change(layer, output)
        return output

    return LAYER_CALL.subscribed(on_layer_call)


def _weighted_sum(weights: Numbers, vectors: list[Numbers]) -> Numbers:
    total = np.zeros_like(vectors[0])
    for weight, vector in zip(weights, vectors, strict=True):
        if weight:  # the loss of a part with no label may not be a number
            total += weight * vector
    return total


def _relative_size(difference: Numbers, whole: Numbers) -> float:
    """Measure a difference against the whole's loss or its gradient, whichever makes it the larger."""
    if not np.isfinite(whole).all():  # these rows can tell nothing
        return 0
    if not np.isfinite(difference).all():
        return np.inf
    of_loss = abs(difference[0]) / max(abs(whole[0]), _SMALLEST_SCALE)
    of_gradient = np.linalg.norm(difference[1:]) / max(float(np.linalg.norm(whole[1:])), _SMALLEST_SCALE)
    return float(max(of_loss, of_gradient))
