"""Finds how a loss is made up, by comparing a few rows run together with the same rows run apart.

A loss is a sum of terms and a rest. A term is a mean whose denominators add up over the parts of a batch, so its
weight is its share of them. The rest is weighted by whichever of the batch's counts gives the right gradient.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import paddle

from paddle_trainer.compat.autograd import differentiable_zeros, not_compiled, standing_in
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.modes import set_on_all, without_dropout
from paddle_trainer.compat.parallel import is_sharded
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.compat.tensors import tree
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.levers.micro_batch.denominators import (
    Counts,
    Mean,
    MeanWatch,
    Numbers,
    Passes,
    Site,
    normalised,
    shares,
)
from paddle_trainer.levers.micro_batch.splitting import Rows, Splitter, UnsplittableError
from paddle_trainer.levers.replay.sketches import HALF, tolerance
from paddle_trainer.nesting import is_tensor
from paddle_trainer.protocols import Call, Layer, Tensor

_LAST_LAYERS = 4
NOISE = 1e-5  # of float32, relative
_SMALLEST_SCALE = 1e-2  # a loss or gradient below this is mostly rounding, so errors are taken against this instead


@dataclass
class Reading:
    """A sample is a vector: a value, then its gradient."""

    sample: Numbers
    denominators: dict[Site, float]
    slopes: dict[Site, float]  # of the loss, for each mean that it depends on
    mean_samples: dict[Site, Numbers]


class Probe:
    """Takes the loss of a few rows with a sample of its gradient, at a fraction of the memory of training on them.

    The layers get frozen stand-ins for their parameters, so most activations are not kept. Freezing the parameters
    themselves would not do: a fused layer adds to a gradient regardless. The gradient is taken for offsets of zero,
    which are added to the outputs of the last layers to run.
    """

    def __init__(self, passes: Passes, splitter: Splitter) -> None:
        self.splitter = splitter
        self.saw_half_precision = any(parameter.dtype in HALF for parameter in passes.model.parameters())
        self._passes = passes
        # Backward through a layer under sharding stage 3 would gather its parameters, and never release them.
        layers = [] if any(map(is_sharded, passes.model.parameters())) else passes.model.sublayers(include_self=True)
        self._layers = [layer for layer in layers if layer._parameters]
        self._offsets: dict[Layer, Tensor] = {}

    @contextlib.contextmanager
    def prepared(self, rows: Rows, *, as_in_evaluation: bool) -> Iterator[None]:
        """Dropout is off inside. The rest of the model stays in its mode, unless `as_in_evaluation`."""
        model = self._passes.model
        sharded = [] if self._layers else model.parameters()  # stage 3 needs the parameters themselves
        with (
            preserved_paddle_random_state(),
            not_compiled(),
            without_dropout(),
            set_on_all(sharded, "stop_gradient", True),
            standing_in(tree(model), [] if sharded else model.parameters(), stop_gradient=True),
            set_on_all(model.sublayers(include_self=True) if as_in_evaluation else [], "training", False),
            _after_each(self._choose_layers(rows), self._add_offset),
        ):
            yield

    def value(self, rows: Rows) -> float:
        with paddle.no_grad():
            return float(self._scalar(self._passes.loss_of(self.splitter.take(rows))))

    def read(self, rows: Rows) -> Reading:
        taps: dict[int, Tensor] = {}

        def tap(mean: Mean) -> Tensor:
            if not paddle.is_grad_enabled():  # inside recompute, or in a metric
                return mean.tensor
            taps[id(mean)] = differentiable_zeros([], mean.tensor.dtype)
            return mean.tensor + taps[id(mean)]

        batch, watch = self.splitter.take(rows), MeanWatch(self.splitter.fillers(rows), tap)
        with paddle.set_grad_enabled(True):
            with self._passes.watching(watch):
                loss = self._passes.loss_of(batch)
            loss, means = self._scalar(loss), watch.means
            tapped = {site: taps[id(mean)] for site, mean in means.items() if id(mean) in taps}
            found = zip(tapped, _gradients(loss, list(tapped.values())), strict=True)
            slopes = {site: float(slope) for site, slope in found if slope is not None}
            # Backward must reach all that it does in training: `unstack` crashes if one output gets no gradient.
            samples = {site: self._sample(means[site].tensor + loss * 0) for site in slopes}
            [denominators] = self._passes.resolve(self.splitter, [rows], [watch.denominators])
            return Reading(self._sample(loss), denominators, slopes, samples)

    def _scalar(self, loss: Tensor) -> Tensor:
        """As upstream treats a loss for each row: `backward` sums it, and evaluation takes its mean."""
        return loss.sum() if self._passes.model.training else loss.mean()

    def _sample(self, value: Tensor) -> Numbers:
        offsets = list(self._offsets.values())
        gradients = [
            np.zeros(offset.shape) if gradient is None else gradient.astype("float32").numpy()
            for offset, gradient in zip(offsets, _gradients(value, offsets), strict=True)
        ]
        return np.concatenate([[float(value)], *map(np.ravel, gradients)])

    def _choose_layers(self, rows: Rows) -> list[Layer]:
        offsets: dict[Layer, Tensor] = {}

        def note(layer: Layer, output: Tensor) -> Tensor:
            if output.is_floating_point():
                self.saw_half_precision |= output.dtype in HALF
                offsets.pop(layer, None)
                offsets[layer] = differentiable_zeros(output.shape[1:][-1:], output.dtype)
            return output

        with _after_each(self._layers, note):
            self.value(rows)
        self._offsets = dict(list(offsets.items())[-_LAST_LAYERS:])
        return list(self._offsets)

    def _add_offset(self, layer: Layer, output: Tensor) -> Tensor:
        offset = self._offsets[layer]
        return output + offset if output.shape[1:][-1:] == offset.shape else output


def _gradients(value: Tensor, variables: list[Tensor]) -> list[Tensor | None]:
    if value.stop_gradient or not variables:
        return [None] * len(variables)
    return list(paddle.grad(value, variables, retain_graph=True, allow_unused=True))


def _after_each(
    layers: list[Layer], change: Callable[[Layer, Tensor], Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Not by hooks, which a copy of the model would take along."""
    chosen = set(map(id, layers))

    def call(run: Call, layer: Layer, /, *args: object, **kwargs: object) -> object:
        output = run(layer, *args, **kwargs)
        return change(layer, output) if id(layer) in chosen and is_tensor(output) else output

    return LAYER_CALL.subscribed(call)


@dataclass
class Recipe:
    slopes: dict[Site, float]  # of the loss, for each term
    sites: set[Site]  # of all means, terms or not
    rest: list[str]  # the counts that fit the rest; empty if the terms are the whole loss


def find_recipe(probe: Probe, rows: list[int], counts: Counts, candidates: Sequence[str]) -> Recipe:
    try:
        return _checked_recipe(probe, rows, counts, candidates)
    except UnsplittableError:
        raise
    except Exception as error:
        if is_device_error(error):
            raise
        if not is_out_of_memory(error):
            raise UnsplittableError(f"the loss of a few samples raised {type(error).__name__}") from error
    # One row shows the terms, though not how a rest would be weighted.
    last = rows[-1:]
    with probe.prepared(last, as_in_evaluation=False):
        reading = probe.read(last)
    recipe = _Comparison(reading, [reading], [last], probe).recipe(counts, candidates)
    if recipe.rest:
        raise UnsplittableError(f"its loss could not be checked, since {len(rows)} samples do not fit in memory")
    return recipe


def _checked_recipe(probe: Probe, rows: list[int], counts: Counts, candidates: Sequence[str]) -> Recipe:
    """Fused attention drops out by itself, and stops only in evaluation mode."""
    parts = [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    for as_in_evaluation in (False, True):
        with probe.prepared(parts[1], as_in_evaluation=as_in_evaluation):
            comparison = _Comparison(probe.read(rows), [probe.read(part) for part in parts], parts, probe)
            try:
                return comparison.recipe(counts, candidates)
            except UnsplittableError:
                if probe.value(rows) == probe.value(rows):
                    raise
    raise UnsplittableError("its loss is random even with dropout off")


class _Comparison:
    def __init__(self, whole: Reading, readings: list[Reading], parts: Sequence[Rows], probe: Probe) -> None:
        self._whole = whole
        self._readings = readings
        self._parts = parts
        self._tolerance = tolerance(half=probe.saw_half_precision)
        self._terms = {site: slope for site, slope in whole.slopes.items() if self._adds_up(site)}

    def recipe(self, counts: Counts, candidates: Sequence[str]) -> Recipe:
        rests = [reading.sample - sum(self._term(reading, site) for site in self._terms) for reading in self._readings]
        terms = sum(
            self._weighted(normalised(self._denominators(site), self._parts), self._samples(site))
            for site in self._terms
        )
        errors = {
            name: self._size(terms + self._weighted(shares(counts, name, self._parts), rests) - self._whole.sample)
            for name in candidates
        }
        least = min(errors.values())
        if least > self._tolerance:
            raise UnsplittableError(
                "the loss of a few samples together is no weighted sum of their losses apart"
                + (f" (the best weights are {least:.2%} off)" if np.isfinite(least) else "")
            )
        has_rest = not self._terms or max(map(self._size, rests)) > max(NOISE, self._tolerance / 10)
        fitting = [name for name, error in errors.items() if error <= max(3 * least, NOISE)]
        sites = {site for reading in (self._whole, *self._readings) for site in reading.denominators}
        return Recipe(self._terms, sites, fitting if has_rest else [])

    def _denominators(self, site: Site) -> list[float]:
        return [reading.denominators.get(site, 0) for reading in self._readings]

    def _adds_up(self, site: Site) -> bool:
        return bool(np.isclose(sum(self._denominators(site)), self._whole.denominators[site], rtol=self._tolerance))

    def _samples(self, site: Site) -> list[Numbers]:
        return [self._term(reading, site) for reading in self._readings]

    def _term(self, reading: Reading, site: Site) -> Numbers:
        return self._terms[site] * reading.mean_samples.get(site, np.zeros_like(self._whole.sample))

    @staticmethod
    def _weighted(weights: Numbers, samples: list[Numbers]) -> Numbers:
        terms = (weight * sample for weight, sample in zip(weights, samples, strict=True) if weight)
        return sum(terms, np.zeros_like(samples[0]))

    def _size(self, difference: Numbers) -> float:
        """Against the whole's loss or its gradient, whichever makes it the larger."""
        if not np.isfinite(self._whole.sample).all():  # these rows can tell nothing
            return 0
        size = max(
            np.linalg.norm(difference[part]) / max(float(np.linalg.norm(self._whole.sample[part])), _SMALLEST_SCALE)
            for part in (slice(1), slice(1, None))
        )
        return float(size) if np.isfinite(difference).all() else np.inf
