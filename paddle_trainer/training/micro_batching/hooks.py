"""Hooks micro-batching into a trainer. While it is off, every hook passes straight through."""

import contextlib
from collections.abc import Iterator
from typing import Any

from paddle_trainer.microbatch.passes import Passes
from paddle_trainer.microbatch.weights import Weigher
from paddle_trainer.training.hooks import Call, Hooks
from paddle_trainer.training.micro_batching.evaluation import SplitEvaluation
from paddle_trainer.training.micro_batching.ranks import refuse_unsupported_modes, without_synchronising
from paddle_trainer.training.micro_batching.sizes import Sizes
from paddle_trainer.training.micro_batching.steps import SplitSteps
from paddle_trainer.training.tracing import Tracing


class MicroBatching:
    def __init__(self, trainer: Any, hooks: Hooks, tracing: Tracing | None) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self._tracing = tracing
        self._chosen_size: int | None = None
        self._unrecorded_reason: str | None = None
        self._in_train = False
        self._steps: SplitSteps | None = None
        self._evaluation: SplitEvaluation | None = None
        self._evaluation_sizes: Sizes | None = None
        if self._is_on:
            refuse_unsupported_modes(trainer)
        hooks.around("train", self._train)
        hooks.around("training_step", self._training_step)
        hooks.around("compute_loss", self._compute_loss)
        hooks.around("evaluation_loop", self._evaluation_loop)
        hooks.around("prediction_step", self._prediction_step)

    def set_size(self, size: int, reason: str) -> None:
        """Split at `size` from now on, whatever the arguments say."""
        refuse_unsupported_modes(self._trainer)
        self._chosen_size, self._unrecorded_reason = size, reason
        self._evaluation = None
        if self._steps:  # it holds the batches that a failure in this step would have to redo
            self._steps.sizes = self._new_sizes()

    @property
    def _size(self) -> int | None:
        return self._chosen_size or getattr(self._trainer.args, "micro_batch_size", None)

    @property
    def _is_automatic(self) -> bool:
        return getattr(self._trainer.args, "auto_micro_batch", False)

    @property
    def _is_on(self) -> bool:
        return self._size is not None or self._is_automatic

    def _new_sizes(self) -> Sizes:
        refuse_unsupported_modes(self._trainer)
        return Sizes(self._trainer, self._tracing, self._size, automatic=self._is_automatic)

    def _train(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        self._steps, self._in_train = None, True
        try:
            return call(*args, **kwargs)
        finally:
            self._steps, self._in_train = None, False

    def _training_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return call(model, inputs, *args, **kwargs)
        if self._steps is None:
            self._steps = SplitSteps(self._trainer, self._new_sizes(), self._weigher(model), may_redo=self._in_train)
        if reason := self._unrecorded_reason:  # only now is the trace sure to be open
            self._unrecorded_reason = None
            self._steps.sizes.record(reason)
        return self._steps.run(model, inputs, lambda batch: call(model, batch, *args, **kwargs))

    def _compute_loss(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        if self._steps is None:
            return call(*args, **kwargs)
        return self._steps.weighted_loss(lambda: call(*args, **kwargs))

    def _evaluation_loop(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        self._evaluation = None  # the loss is probed anew for each loop, but the size that was found is kept
        return call(*args, **kwargs)

    def _prediction_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return call(model, inputs, *args, **kwargs)
        if self._evaluation is None:
            sizes = self._evaluation_sizes
            if sizes is None or (sizes.largest, sizes.automatic) != (self._size, self._is_automatic):
                sizes = self._evaluation_sizes = self._new_sizes()
            self._evaluation = SplitEvaluation(self._trainer, sizes, self._weigher(model))
        return self._evaluation.run(inputs, lambda batch: call(model, batch, *args, **kwargs))

    def _weigher(self, model: Any) -> Weigher:
        trainer = self._trainer

        def loss_of(batch: Any) -> Any:
            with self._unseen(model), trainer.autocast_smart_context_manager():
                result = trainer.compute_loss(model, trainer._prepare_inputs(batch))
            return result[0] if isinstance(result, tuple | list) else result

        return Weigher(Passes(model, loss_of))

    @contextlib.contextmanager
    def _unseen(self, model: Any) -> Iterator[None]:
        with self._hooks.muted(), without_synchronising(model):
            yield
