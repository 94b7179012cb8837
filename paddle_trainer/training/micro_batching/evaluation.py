"""Runs each batch of evaluation or prediction as micro-batches, with the outputs and the loss of the whole."""

import gc
from collections.abc import Callable
from typing import Any

from paddle_trainer.log import logger
from paddle_trainer.microbatch.errors import UnsplittableError, WrongWeightsError
from paddle_trainer.microbatch.joining import join
from paddle_trainer.microbatch.means import Mean, MeanWatch, Site
from paddle_trainer.microbatch.nesting import copied
from paddle_trainer.microbatch.random_state import PaddleRandomState
from paddle_trainer.microbatch.splitting import Splitter
from paddle_trainer.microbatch.weights import Weigher, checked_weight, scaled
from paddle_trainer.training.micro_batching.sizes import Sizes

Step = Callable[[Any], Any]


class SplitEvaluation:
    """One loop. If splitting would change its results, it says so and runs its batches whole."""

    def __init__(self, trainer: Any, sizes: Sizes, weigher: Weigher) -> None:
        self._trainer = trainer
        self._sizes = sizes
        self._weigher = weigher
        self._runs_whole = False

    def run(self, inputs: Any, prediction_step: Step) -> Any:
        random_state = PaddleRandomState()
        while (result := self._attempt(inputs, prediction_step)) is None:
            gc.collect()
            random_state.restore()
        self._sizes.succeeded([inputs])
        return result

    def _attempt(self, inputs: Any, prediction_step: Step) -> Any:
        """None if it is worth another."""
        if self._runs_whole:
            return tuple(prediction_step(inputs))
        try:
            parts = self._sizes.parts(inputs)
            if parts is None:
                return tuple(prediction_step(copied(inputs)))
            return self._run_parts(Splitter(inputs), parts, prediction_step)
        except Exception as error:
            if not self._sizes.shrink(error, inputs):
                raise
            return None

    def _run_parts(self, splitter: Splitter, parts: list[range], prediction_step: Step) -> Any:
        losses, outputs, means = [], [], []
        for rows in parts:
            watch = MeanWatch(splitter.fillers(rows))
            with self._weigher.passes.watching(watch):
                loss, *rest = prediction_step(splitter.take(rows))
            losses.append(loss)
            outputs.append(rest)
            means.append(watch.means)
        try:
            return (self._loss(splitter, parts, losses, means), *join(outputs, splitter, parts))
        except UnsplittableError as error:
            logger.warning("Evaluating whole batches, not micro-batches, because %s.", error)
            self._runs_whole = True
            return None

    def _loss(self, splitter: Splitter, parts: list[range], losses: list[Any], means: list[dict[Site, Mean]]) -> Any:
        if losses[0] is None:
            return None
        if own_weight := getattr(self._trainer, "micro_batch_weight", None):
            weights = [checked_weight(own_weight(splitter.take(rows), splitter.batch)) for rows in parts]
            return sum(map(scaled, losses, weights))
        try:
            return self._found_loss(splitter, parts, losses, means)
        except WrongWeightsError:  # the loss is probed again, on this batch
            return self._found_loss(splitter, parts, losses, means)

    def _found_loss(
        self, splitter: Splitter, parts: list[range], losses: list[Any], means: list[dict[Site, Mean]]
    ) -> Any:
        weigher = self._weigher
        denominators = [weigher.passes.denominators(splitter, *pair) for pair in zip(parts, means, strict=True)]
        weights = weigher.observe(splitter, parts, denominators)
        return sum(weigher.weigh(weights, index, losses[index], means[index]) for index in range(len(parts)))
