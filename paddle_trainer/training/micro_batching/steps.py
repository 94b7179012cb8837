"""Runs each training batch as micro-batches, and redoes an optimizer step's batches when an attempt fails."""

import contextlib
import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle

from paddle_trainer.microbatch.errors import UnsplittableError, WrongWeightsError
from paddle_trainer.microbatch.means import Mean, MeanWatch, Site
from paddle_trainer.microbatch.nesting import copied
from paddle_trainer.microbatch.passes import Passes
from paddle_trainer.microbatch.random_state import PaddleRandomState
from paddle_trainer.microbatch.splitting import Splitter
from paddle_trainer.microbatch.weights import Weigher, Weights, checked_weight, scaled
from paddle_trainer.training.micro_batching.ranks import stopping_together, synchronised_once
from paddle_trainer.training.micro_batching.sizes import Sizes

_MOST_CORRECTIONS = 3  # of one batch's weights
_ADVICE = (
    "Train it whole (without micro_batch_size, auto_micro_batch or memory_budget) or, to accept another gradient, "
    "give the trainer a method micro_batch_weight(micro_batch, batch)."
)


@dataclass
class _Batch:
    inputs: Any
    training_step: Callable[[Any], Any]
    loss: Any = 0
    corrections: int = 0


class _MicroBatch:
    """The one that `training_step` is running."""

    def __init__(self, passes: Passes, fillers: int, weigh: Callable[[Any, dict[Site, Mean]], Any]) -> None:
        self.losses: list[Any] = []
        self.means: dict[Site, Mean] = {}
        self._passes = passes
        self._fillers = fillers
        self._weigh = weigh

    def weighted_loss(self, compute_loss: Callable[[], Any]) -> Any:
        watch = MeanWatch(self._fillers)
        with self._passes.watching(watch):
            result = compute_loss()
        self.means = watch.means
        has_outputs = isinstance(result, tuple | list)
        loss = self._weigh(result[0] if has_outputs else result, self.means)
        self.losses.append(loss.detach())
        return (loss, *result[1:]) if has_outputs else loss


class SplitSteps:
    """A failed backward leaves some gradients added and others not. So the batches since the last optimizer step are
    kept, to be run again from cleared gradients. Outside `train` it is not known when that was, so nothing is redone.
    """

    def __init__(self, trainer: Any, sizes: Sizes, weigher: Weigher, *, may_redo: bool) -> None:
        self._trainer = trainer
        self.sizes = sizes
        self._weigher = weigher
        self._may_redo = may_redo
        self._window: list[_Batch] = []
        self._window_step: int | None = None
        self._window_random_state = PaddleRandomState()
        self._micro_batch: _MicroBatch | None = None

    def run(self, model: Any, inputs: Any, training_step: Callable[[Any], Any]) -> Any:
        if self._window_step != self._trainer.state.global_step or not self._may_redo:
            self._open_window()
        self._window.append(_Batch(inputs, training_step))
        together = self.sizes.automatic and self._trainer.args.world_size > 1
        with synchronised_once(model), stopping_together(self.sizes.tracing) if together else contextlib.nullcontext():
            return self._run_until_done()

    def weighted_loss(self, compute_loss: Callable[[], Any]) -> Any:
        return self._micro_batch.weighted_loss(compute_loss) if self._micro_batch else compute_loss()

    def _open_window(self) -> None:
        if self._window:
            self.sizes.succeeded([batch.inputs for batch in self._window])
        self._window, self._window_step = [], self._trainer.state.global_step
        self._window_random_state = PaddleRandomState()

    def _run_until_done(self) -> Any:
        if self._attempt(self._window[-1]):
            return self._window[-1].loss
        reported = sum(batch.loss for batch in self._window)
        self._rewind()
        while not all(map(self._attempt, self._window)):
            self._rewind()
        return sum(batch.loss for batch in self._window) - reported  # upstream has already added up the earlier ones

    def _attempt(self, batch: _Batch) -> bool:
        """Returning ends the `except` block, and with it the exception's hold on the activations."""
        try:
            batch.loss = self._run_batch(batch)
        except WrongWeightsError as error:
            batch.corrections += 1
            if not self._may_redo or batch.corrections > _MOST_CORRECTIONS:
                raise _refusal(error) from None
            return False
        except Exception as error:
            if not (self._may_redo and self.sizes.shrink(error, batch.inputs)):
                raise
            return False
        finally:
            self._micro_batch = None
        return True

    def _rewind(self) -> None:
        paddle.set_grad_enabled(True)  # a failed backward can leave it off
        gc.collect()
        self._trainer.optimizer.clear_grad()
        self._window_random_state.restore()

    def _run_batch(self, batch: _Batch) -> Any:
        parts = self.sizes.parts(batch.inputs)
        if parts is None:
            return batch.training_step(copied(batch.inputs))  # `compute_loss` pops the labels
        splitter, weigher = Splitter(batch.inputs), self._weigher
        if own_weight := getattr(self._trainer, "micro_batch_weight", None):
            weights = [checked_weight(own_weight(splitter.take(rows), batch.inputs)) for rows in parts]
            return self._run_parts(batch, splitter, parts, lambda index, loss, _: scaled(loss, weights[index]))[0]
        found = self._predict(splitter, parts)
        loss, denominators = self._run_parts(batch, splitter, parts, partial(weigher.weigh, found))
        weigher.verify(found, denominators)
        return loss

    def _run_parts(
        self, batch: _Batch, splitter: Splitter, parts: list[range], weigh: Callable[..., Any]
    ) -> tuple[Any, list[dict[Site, float]]]:
        passes, losses, denominators = self._weigher.passes, [], []
        for index, rows in enumerate(parts):
            micro_batch = self._micro_batch = _MicroBatch(passes, splitter.fillers(rows), partial(weigh, index))
            losses.append(batch.training_step(splitter.take(rows)))
            self._check_step(micro_batch, losses[-1], is_first=index == 0)
            denominators.append(passes.denominators(splitter, rows, micro_batch.means))
        return sum(losses[1:], losses[0]), denominators

    def _predict(self, splitter: Splitter, parts: list[range]) -> Weights:
        self._weigher.passes.model.train()
        try:
            return self._weigher.predict(splitter, parts)
        except UnsplittableError as error:
            raise _refusal(error) from error.__cause__

    def _check_step(self, micro_batch: _MicroBatch, returned: Any, *, is_first: bool) -> None:
        """An override of `training_step` may have used a loss that was never weighted."""
        if not micro_batch.losses:
            raise UnsplittableError(
                "Cannot train in micro-batches: this trainer's training_step does not call compute_loss, which is "
                "where a micro-batch gets its weight."
            )
        if is_first and isinstance(returned, paddle.Tensor):
            found, expected = float(returned.sum()), [float(loss.sum()) for loss in micro_batch.losses]
            scales = (1, self._trainer.args.gradient_accumulation_steps)
            if all(abs(found * n - loss) > 1e-4 * abs(loss) for n in scales for loss in (*expected, sum(expected))):
                self._weigher.warn(
                    "training_step does not return the loss of compute_loss. Whatever it adds to that is not weighted, "
                    "and counts once for each micro-batch: move it into compute_loss."
                )


def _refusal(error: UnsplittableError) -> UnsplittableError:
    return UnsplittableError(f"Cannot train this loss in micro-batches: {error}. {_ADVICE}")
