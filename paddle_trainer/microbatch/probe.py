"""Takes the loss of a few rows with a sample of its gradient, at a fraction of the memory of training on them.

The parameters are frozen, so their gradients are never touched and most activations are not kept. The gradient is
taken for offsets of zero, which are added to the outputs of the last layers to run.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_trainer.microbatch.means import Mean, MeanWatch, Site, differentiable_zeros
from paddle_trainer.microbatch.passes import Passes
from paddle_trainer.microbatch.patching import intercepted
from paddle_trainer.microbatch.random_state import preserved_paddle_random_state
from paddle_trainer.microbatch.splitting import Rows, Splitter

_LAST_LAYERS = 4
HALF = (paddle.float16, paddle.bfloat16)


@dataclass
class Reading:
    """A sample is a vector: a value, then its gradient."""

    sample: Any
    denominators: dict[Site, float]
    slopes: dict[Site, float]  # of the loss, for each mean that it depends on
    mean_samples: dict[Site, Any]


class Probe:
    def __init__(self, passes: Passes, splitter: Splitter) -> None:
        self.splitter = splitter
        self.saw_half_precision = False
        self._passes = passes
        self._layers = [layer for layer in passes.model.sublayers(include_self=True) if layer._parameters]
        self._offsets: dict[int, Any] = {}

    @contextlib.contextmanager
    def prepared(self, rows: Rows, *, as_in_evaluation: bool) -> Iterator[None]:
        """Dropout is off inside. The rest of the model stays in its mode, unless `as_in_evaluation`."""
        model = self._passes.model
        with (
            preserved_paddle_random_state(),
            self._passes.eager(),
            intercepted(paddle.nn.functional, "dropout", lambda _, x, *args, **kwargs: x),
            _set_on_all(model.parameters(), "stop_gradient", True),
            _set_on_all(model.sublayers(include_self=True) if as_in_evaluation else [], "training", False),
            _hooked(self._choose_layers(rows), self._add_offset),
        ):
            yield

    def value(self, rows: Rows) -> float:
        with paddle.no_grad():
            return float(self._loss(self.splitter.take(rows)))

    def read(self, rows: Rows) -> Reading:
        taps: dict[int, Any] = {}

        def tap(mean: Mean) -> Any:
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
            samples = {site: self._sample(means[site].tensor + 0 * loss) for site in slopes}
            return Reading(self._sample(loss), self._passes.denominators(self.splitter, rows, means), slopes, samples)

    def _loss(self, batch: Any) -> Any:
        return self._scalar(self._passes.loss_of(batch))

    def _scalar(self, loss: Any) -> Any:
        """As upstream treats a loss for each row: `backward` sums it, and evaluation takes its mean."""
        return loss.sum() if self._passes.model.training else loss.mean()

    def _sample(self, value: Any) -> Any:
        offsets = list(self._offsets.values())
        gradients = [
            np.zeros(offset.shape) if gradient is None else gradient.astype("float32").numpy()
            for offset, gradient in zip(offsets, _gradients(value, offsets), strict=True)
        ]
        return np.concatenate([[float(value)], *map(np.ravel, gradients)])

    def _choose_layers(self, rows: Rows) -> list[Any]:
        outputs: dict[int, tuple[Any, Any]] = {}

        def note(layer: Any, inputs: Any, output: Any) -> None:
            if isinstance(output, paddle.Tensor) and output.is_floating_point():
                self.saw_half_precision |= output.dtype in HALF
                outputs.pop(id(layer), None)
                outputs[id(layer)] = layer, differentiable_zeros(output.shape[1:][-1:], output.dtype)

        with _hooked(self._layers, note):
            self.value(rows)
        last = list(outputs.values())[-_LAST_LAYERS:]
        self._offsets = {id(layer): offset for layer, offset in last}
        return [layer for layer, _ in last]

    def _add_offset(self, layer: Any, inputs: Any, output: Any) -> Any:
        offset = self._offsets[id(layer)]
        fits = isinstance(output, paddle.Tensor) and output.shape[1:][-1:] == offset.shape
        return output + offset if fits else output


def _gradients(value: Any, variables: list[Any]) -> list[Any]:
    if value.stop_gradient or not variables:
        return [None] * len(variables)
    return list(paddle.grad(value, variables, retain_graph=True, allow_unused=True))


@contextlib.contextmanager
def _set_on_all(owners: list[Any], name: str, value: bool) -> Iterator[None]:
    changed = [owner for owner in owners if getattr(owner, name) != value]
    try:
        for owner in changed:
            setattr(owner, name, value)
        yield
    finally:
        for owner in changed:
            setattr(owner, name, not value)


@contextlib.contextmanager
def _hooked(layers: list[Any], hook: Any) -> Iterator[None]:
    with contextlib.ExitStack() as cleanup:
        for layer in layers:
            cleanup.callback(layer.register_forward_post_hook(hook).remove)
        yield
