"""Hooks the levers into a trainer: micro-batches, the chunked loss, recompute and offloading.

They are set by the user's arguments, or by a budget. Each hook is named after the trainer's method.
"""

import contextlib
from dataclasses import replace
from typing import Protocol

from paddle_trainer.arguments import option
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import has_gradient_hooks
from paddle_trainer.compat.patching import Role, is_muted
from paddle_trainer.compat.saved_tensors import outlasting_other_threads
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.fitting.exchange import refuse_unsupported_modes
from paddle_trainer.fitting.levers import Levers, adapting_setting, refuse_impossible
from paddle_trainer.fitting.predict_step import Outputs, SplitEvaluation
from paddle_trainer.fitting.route import Route
from paddle_trainer.fitting.train_step import SplitSteps
from paddle_trainer.layout import Layout
from paddle_trainer.levers.known_code.provenance import hearing_of_gradient_hooks
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.protocols import Batch, Call, Layer, Trainer
from paddle_trainer.session.session import Session


class Budget(Protocol):
    def ceiling(self) -> Ceiling:
        """Measures what the passes must stay under."""

    def steering(self, levers: Levers, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Around each batch of training. It may set the levers."""


class Fitter:
    def __init__(self, trainer: Trainer, session: Session, budget: Budget) -> None:
        self._trainer = trainer
        self._session = session
        self._budget = budget
        self._in_train = self._has_gradient_hooks = False
        self._training: Levers | None = None
        self._evaluating: Levers | None = None
        self._steps: SplitSteps | None = None
        self._evaluation: SplitEvaluation | None = None

    def _training_levers(self) -> Levers:
        """They start from the user's arguments, and follow a change of those until batches are split."""
        choice = Choice.of(self._trainer.args)
        is_outdated = self._training and not (self._steps or self._training.adapts) and self._training.start != choice
        if self._training is None or is_outdated:
            self._end_training()
            self.check()
            self._training = Levers(self._trainer, self._session, choice, "training_step", self._budget.ceiling)
        return self._training

    def check(self) -> None:
        """Raises if the levers are sure not to work on this trainer."""
        asked = Choice.of(self._trainer.args)
        if asked.micro_batch_size or option(self._trainer.args, "auto_micro_batch"):
            refuse_unsupported_modes(self._trainer)
        refuse_impossible(self._trainer, asked)

    @property
    def is_on(self) -> bool:
        args = self._trainer.args
        return bool(adapting_setting(args) or option(args, "offload_activations")) or Choice.of(args) != Choice()

    @property
    def _may_split(self) -> bool:
        """A budget may begin to at any batch."""
        args = self._trainer.args
        if option(args, "micro_batch_size") or option(args, "auto_micro_batch"):
            return True
        return bool(adapting_setting(args)) and not Layout.of_trainer(self._trainer).micro_batch_refusal

    @property
    def _may_rearrange(self) -> bool:
        """If so, each batch must first look whose code it is about to run."""
        args = self._trainer.args
        return bool(option(args, "micro_batch_size") or adapting_setting(args))

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        self._end_training()
        self.check()
        listens = self._may_rearrange
        self._in_train, self._has_gradient_hooks = True, listens and has_gradient_hooks(self._trainer.model)
        try:
            with (
                hearing_of_gradient_hooks(self._note_gradient_hook) if listens else contextlib.nullcontext(),
                outlasting_other_threads(),
            ):
                return call(*args, **kwargs)
        finally:
            self._in_train = False
            self._end_training()

    def _note_gradient_hook(self) -> None:
        self._has_gradient_hooks = True

    def _end_training(self) -> None:
        steps, levers = self._steps, self._training
        self._steps = self._training = None
        if steps:
            steps.close()
        if levers:
            levers.close()

    def training_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
        levers = self._training_levers()
        if self._may_rearrange:
            levers.look(model, has_gradient_hooks=self._has_gradient_hooks)
        if self._steps is None and self._may_split:
            self._steps = SplitSteps(self._trainer, Route(self._trainer, model, levers), in_train=self._in_train)
        try:
            with self._budget.steering(levers, inputs):
                if self._steps:
                    return self._steps.run(model, inputs, lambda batch: call(model, batch, *args, **kwargs))
                with levers.applied():
                    return call(model, inputs, *args, **kwargs)
        finally:
            if not self._in_train:
                levers.close()

    def compute_loss(self, call: Call, *args: object, **kwargs: object) -> object:
        if self._steps is None:
            return call(*args, **kwargs)
        return self._steps.parts.weighted_loss(lambda: call(*args, **kwargs))

    def evaluation_loop(self, call: Call, *args: object, **kwargs: object) -> object:
        self._evaluation = None  # the loss is probed anew for each loop, but the choice that was found is kept
        if option(self._trainer.args, "memory_budget") is not None:
            get_recorder().release_cache()  # or the loader's first batches would pin training's chunks
        try:
            return call(*args, **kwargs)
        finally:
            if self._evaluating:
                self._evaluating.close()

    def prediction_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
        trainer = self._trainer
        start = self._training.start if self._training else Choice.of(trainer.args)
        choice = replace(start, recompute_layers=0)
        levers = self._evaluating
        if levers is None or (self._evaluation is None and levers.start != choice):
            self.check()
            levers = self._evaluating = Levers(trainer, self._session, choice, "prediction_step", self._budget.ceiling)
        levers.needs_logits = not (args[0] if args else kwargs.get("prediction_loss_only"))
        if self._may_rearrange:
            levers.look(model)

        def step(batch: Batch) -> Outputs:
            outputs: Outputs = (trainer.prediction_step if is_muted(Role.TRACING) else call)(
                model, batch, *args, **kwargs
            )
            return outputs

        if not self._may_split:
            with levers.applied():
                return step(inputs)
        if self._evaluation is None:
            recovers = Layout.of_trainer(trainer).recovers_from_oom
            self._evaluation = SplitEvaluation(Route(trainer, model, levers), recovers=recovers)
        return self._evaluation.run(inputs, step)
