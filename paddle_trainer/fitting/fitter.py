"""Hooks the levers into a trainer: micro-batches, the chunked loss and recompute.

They are set by the user's arguments, or by a budget through `apply`. Each hook is named after the trainer's method.
"""

import contextlib
from dataclasses import replace
from typing import NamedTuple

from paddle_trainer.arguments import option
from paddle_trainer.compat.autograd import has_gradient_hooks
from paddle_trainer.compat.patching import is_muted
from paddle_trainer.fitting.choice import Choice, premises
from paddle_trainer.fitting.exchange import refuse_unsupported_modes
from paddle_trainer.fitting.levers import Levers, refuse_impossible
from paddle_trainer.fitting.predict_step import Outputs, SplitEvaluation
from paddle_trainer.fitting.provenance import hearing_of_gradient_hooks
from paddle_trainer.fitting.route import Route
from paddle_trainer.fitting.train_step import SplitSteps
from paddle_trainer.layout import Layout
from paddle_trainer.protocols import Batch, Call, Layer, Trainer
from paddle_trainer.session.session import Session

_GRADIENT_HOOK = "a parameter has a hook on its gradient"


class _Pick(NamedTuple):
    choice: Choice
    falls_back: bool
    evaluation_rows: int | None
    premises: tuple[object, ...]


class Fitter:
    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer = trainer
        self._session = session
        self._last_pick: _Pick | None = None
        self._in_train = self._is_pick_unrecorded = self._has_gradient_hooks = False
        self._training: Levers | None = None
        self._evaluating: Levers | None = None
        self._steps: SplitSteps | None = None
        self._evaluation: SplitEvaluation | None = None

    @property
    def choice(self) -> Choice:
        """Where training starts from."""
        return pick.choice if (pick := self._pick) else Choice.of(self._trainer.args)

    @property
    def _pick(self) -> _Pick | None:
        pick = self._last_pick
        return pick if pick and (self._in_train or pick.premises == premises(self._trainer.args)) else None

    def apply(self, choice: Choice, *, falls_back: bool = False, evaluation_rows: int | None = None) -> None:
        """Until the user changes the arguments. `falls_back` if the whole batch's loss would not fit."""
        self._last_pick = _Pick(choice, falls_back, evaluation_rows, premises(self._trainer.args))
        self._evaluation, self._is_pick_unrecorded = None, True
        self.check()
        if self._training:  # its steps hold the batches that a failure in this one would have to redo
            self._training.start_from(choice)

    def check(self) -> None:
        """Raises if the levers are sure not to work on this trainer."""
        if self.choice.micro_batch_size or self._is_automatic:
            refuse_unsupported_modes(self._trainer)
        refuse_impossible(self._trainer, self.choice)

    @property
    def is_on(self) -> bool:
        return self._is_automatic or self.choice != Choice() or option(self._trainer.args, "memory_budget") is not None

    @property
    def _is_automatic(self) -> bool:
        return bool(option(self._trainer.args, "auto_micro_batch"))

    @property
    def _may_split(self) -> bool:
        """A budget may begin to at any batch."""
        if self.choice.micro_batch_size or self._is_automatic:
            return True
        return self._pick is not None and not Layout.of_trainer(self._trainer).micro_batch_refusal

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        self._end_training()
        self.check()
        self._last_pick, self._in_train, may_split = self._pick, True, self._may_split
        self._has_gradient_hooks = may_split and has_gradient_hooks(self._trainer.model)
        try:
            with hearing_of_gradient_hooks(self._note_gradient_hook) if may_split else contextlib.nullcontext():
                return call(*args, **kwargs)
        finally:
            self._in_train = False
            self._end_training()

    def _note_gradient_hook(self) -> None:
        self._has_gradient_hooks = True

    def _end_training(self) -> None:
        steps, self._steps, self._training = self._steps, None, None
        if steps:
            steps.close()

    def training_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
        if self._training is None or (self._steps is None and self._training.start != self.choice):
            self.check()
            self._training = Levers(self._trainer, self._session, self.choice, "training")
        pick = self._pick
        if pick and self._is_pick_unrecorded:  # only now is the trace sure to be open
            self._is_pick_unrecorded = False
            self._training.record("budget", inputs)
        if self._steps is None and self._may_split:
            route = Route(self._trainer, model, "training_step", self._training, is_budgeted=bool(pick))
            self._steps = SplitSteps(self._trainer, route, in_train=self._in_train)
        if self._steps is None:
            with self._training.applied():
                return call(model, inputs, *args, **kwargs)
        if self._has_gradient_hooks:
            self._steps.route.against_weights = _GRADIENT_HOOK
        self._steps.route.has_fallen_back |= bool(pick and pick.falls_back)
        return self._steps.run(model, inputs, lambda batch: call(model, batch, *args, **kwargs))

    def compute_loss(self, call: Call, *args: object, **kwargs: object) -> object:
        if self._steps is None:
            return call(*args, **kwargs)
        return self._steps.parts.weighted_loss(lambda: call(*args, **kwargs))

    def evaluation_loop(self, call: Call, *args: object, **kwargs: object) -> object:
        self._evaluation = None  # the loss is probed anew for each loop, but the choice that was found is kept
        return call(*args, **kwargs)

    def prediction_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
        trainer, pick = self._trainer, self._pick
        rows = (pick.evaluation_rows if pick else None) or self.choice.micro_batch_size
        choice = replace(self.choice, micro_batch_size=rows, recompute_layers=0)
        levers = self._evaluating
        if levers is None or (self._evaluation is None and levers.start != choice):
            self.check()
            levers = self._evaluating = Levers(trainer, self._session, choice, "evaluation")
        levers.automatic = self._is_automatic
        levers.needs_logits = not (args[0] if args else kwargs.get("prediction_loss_only"))

        def step(batch: Batch) -> Outputs:
            outputs: Outputs = (trainer.prediction_step if is_muted() else call)(model, batch, *args, **kwargs)
            return outputs

        if not self._may_split:
            with levers.applied():
                return step(inputs)
        if self._evaluation is None:
            route = Route(trainer, model, "prediction_step", levers, is_budgeted=bool(pick))
            self._evaluation = SplitEvaluation(route, recovers=Layout.of_trainer(trainer).recovers_from_oom)
        return self._evaluation.run(inputs, step)
