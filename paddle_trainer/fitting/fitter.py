"""Takes each of a trainer's batches through the levers, and runs it again when an attempt fails.

A batch of training goes this way:

1. `Fitter.training_step` looks for the user's code, and lets the budget set the levers (planning/budget.py).
2. `_Attempts.attempt` applies the levers (controller.py) and runs the batch, whole or in parts (micro_batches.py).
3. After an OOM the controller moves to a lighter choice, and `_TrainingAttempts.run` tries again.
4. The ranks average their gradients (ranks.py). Upstream's loop then makes the update.
"""

import abc
import contextlib
import gc
import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from paddle_trainer.arguments import adapting_setting, is_any_set, option
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import has_gradient_hooks
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.parallel import clear_gradients
from paddle_trainer.compat.patching import Role, is_muted, keeping_wrappers
from paddle_trainer.compat.random_state import PaddleRandomState
from paddle_trainer.compat.saved_tensors import outlasting_other_threads
from paddle_trainer.fitting.controller import LeverController
from paddle_trainer.fitting.micro_batches import (
    DECLARE,
    EvaluationMicroBatches,
    MicroBatches,
    Step,
    TrainingMicroBatches,
    Way,
)
from paddle_trainer.fitting.ranks import GradientExchange
from paddle_trainer.fitting.state_offload import StateOffload
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.replacements import is_users_callable
from paddle_trainer.levers.micro_batch.splitting import CommunicationError, RedoError, UnsplittableError, most_rows
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.log import logger
from paddle_trainer.protocols import Batch, Call, PaddleLayer, UpstreamTrainer
from paddle_trainer.refusals import refusing
from paddle_trainer.session.session import Session
from paddle_trainer.spelling import spelled

_MOST_CORRECTIONS = 3  # of one batch's weights
_BETWEEN_BATCHES = ("on_substep_end", "on_load_data_end")  # a redone window would lose what a callback did there


class BudgetSteering(Protocol):
    def ceiling(self) -> Ceiling:
        """Measure what the passes must stay under."""

    def steering(self, controller: LeverController, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Return a context for one batch of training. It may set the levers."""


class Fitter:
    """Hooks the levers into a trainer. Each hook is named after the trainer's method."""

    def __init__(self, trainer: UpstreamTrainer, session: Session, budget: BudgetSteering, state: StateOffload) -> None:
        self._trainer = trainer
        self._session = session
        self._budget = budget
        self._state = state
        self._settings = ("memory_budget", "auto_micro_batch", *(lever.setting for lever in LEVERS))
        self._in_train = False
        self._has_gradient_hooks = False
        self._has_told_of_fleet = False
        self._training: LeverController | None = None
        self._training_attempts: _TrainingAttempts | None = None  # only where batches may be split
        self._evaluation: LeverController | None = None
        self._evaluation_attempts: _EvaluationAttempts | None = None

    @property
    def is_on(self) -> bool:
        return is_any_set(self._trainer.args, self._settings)

    def check(self) -> None:
        """Raise if a lever that the user has asked for is sure not to work on this trainer."""
        asked = self._asked_choice()
        if option(self._trainer.args, "auto_micro_batch") and not self._only_offloads:
            asked = asked.with_values(micro_batch_size=1)  # it may come to that
        for lever in asked.levers():
            with refusing():
                lever.check(asked[lever.setting], self._trainer)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        self._end_training()
        self.check()
        self._in_train = True
        self._has_gradient_hooks = self._may_rearrange and has_gradient_hooks(self._trainer.model)
        try:
            with contextlib.ExitStack() as contexts:
                if self._may_rearrange:
                    contexts.enter_context(provenance.on_users_gradient_hook(self._note_gradient_hook))
                contexts.enter_context(keeping_wrappers())
                contexts.enter_context(outlasting_other_threads())
                return call(*args, **kwargs)
        finally:
            self._in_train = False
            self._end_training()

    def training_step(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        controller = self._training_controller()
        if self._may_rearrange:
            controller.find_user_code(model, has_gradient_hooks=self._has_gradient_hooks)
        if self._training_attempts is None and self._may_split:
            self._training_attempts = _TrainingAttempts(self._trainer, model, controller, in_train=self._in_train)
        attempts = self._training_attempts
        try:
            with self._budget.steering(controller, inputs):
                if attempts:
                    return attempts.run(model, _Batch(inputs, lambda batch: call(model, batch, *args, **kwargs)))
                with controller.applied():
                    return call(model, inputs, *args, **kwargs)
        finally:
            if not self._in_train:  # nothing will tell us of the last batch
                controller.close()

    def compute_loss(self, call: Call, *args: object, **kwargs: object) -> object:
        if self._training_attempts is None:
            return call(*args, **kwargs)
        return self._training_attempts.micro_batches.weighted_loss(partial(call, *args, **kwargs))

    def evaluation_loop(self, call: Call, *args: object, **kwargs: object) -> object:
        self._evaluation_attempts = None  # the loss is probed anew for each loop, but the choice that was found is kept
        if option(self._trainer.args, "memory_budget") is not None:
            get_recorder().release_cache()  # or the loader's first batches would pin training's chunks
        try:
            with keeping_wrappers():
                return call(*args, **kwargs)
        finally:
            if self._evaluation:
                self._evaluation.close()

    def prediction_step(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        controller = self._evaluation_controller()
        loss_only = args[0] if args else kwargs.get("prediction_loss_only")
        controller.needs_logits = not loss_only
        if self._may_rearrange:
            controller.find_user_code(model)
        if self._evaluation_attempts is None and self._may_split:
            self._evaluation_attempts = _EvaluationAttempts(self._trainer, model, controller)

        def step(batch: Batch) -> object:
            if is_muted(Role.TRACING):  # a probe goes past the tracer's hooks, which `call` has in it
                return self._trainer.prediction_step(model, batch, *args, **kwargs)
            return call(model, batch, *args, **kwargs)

        if self._evaluation_attempts:
            return self._evaluation_attempts.run(_Batch(inputs, step))
        with controller.applied():
            return step(inputs)

    @property
    def _only_offloads(self) -> bool:
        return Layout.of_trainer(self._trainer).fleet_model

    def _settings_that_stand_aside(self) -> list[str]:
        """List those of the user's settings whose place offloading takes."""
        layout = Layout.of_trainer(self._trainer)
        return [lever.setting for lever in Choice.of(self._trainer.args).levers() if lever.stands_aside(layout)]

    def _asked_choice(self) -> Choice:
        args = self._trainer.args
        idle = self._settings_that_stand_aside()
        if not idle:
            return Choice.of(args)
        may_offload = option(args, "offload_activations") is not False
        return Choice.of(args).with_values(**dict.fromkeys(idle), offload_activations=may_offload)

    def _tell_what_stands_aside(self) -> None:
        args = self._trainer.args
        idle = self._settings_that_stand_aside()
        if self._has_told_of_fleet or not idle or args.process_index != 0:
            return
        self._has_told_of_fleet = True
        instead = tr("Activations are offloaded instead, when memory is nearly full.")
        if option(args, "offload_activations") is False:
            instead = tr("Offloading would take its place, but offload_activations is False.")
        logger.warning(
            tr(
                "Going on without {settings:and}, since the model is PaddleFleet's. {instead}",
                settings=idle,
                instead=instead,
            )
        )

    @property
    def _may_split(self) -> bool:
        """Whether batches may run in parts. A budget may begin with that at any batch."""
        args = self._trainer.args
        if self._only_offloads:
            return False
        if option(args, "micro_batch_size") or option(args, "auto_micro_batch"):
            return True
        return bool(adapting_setting(args)) and not Layout.of_trainer(self._trainer).micro_batch_refusal

    @property
    def _may_rearrange(self) -> bool:
        """Whether each batch must first find out whose code it is about to run."""
        args = self._trainer.args
        return bool(option(args, "micro_batch_size") or adapting_setting(args)) and not self._only_offloads

    def _training_controller(self) -> LeverController:
        """It starts from the user's arguments, and follows a change of those until batches are split."""
        asked = self._asked_choice()
        controller = self._training
        if controller is None or not (controller.start == asked or controller.adapts or self._training_attempts):
            self._end_training()
            self.check()
            controller = self._new_controller(asked, trains=True)
            self._training = controller
        return controller

    def _evaluation_controller(self) -> LeverController:
        """It starts from training's choice, and follows a change of that between loops."""
        start = self._training.start if self._training else self._asked_choice()
        idle = [lever.setting for lever in start.levers() if not lever.has_effect(trains=False, needs_logits=False)]
        start = start.with_values(**dict.fromkeys(idle))
        controller = self._evaluation
        if controller is None or not (controller.start == start or self._evaluation_attempts):
            self.check()
            controller = self._new_controller(start, trains=False)
            self._evaluation = controller
        return controller

    def _new_controller(self, choice: Choice, *, trains: bool) -> LeverController:
        self._tell_what_stands_aside()
        return LeverController(self._trainer, self._session, choice, self._budget.ceiling, self._state, trains=trains)

    def _note_gradient_hook(self) -> None:
        self._has_gradient_hooks = True

    def _end_training(self) -> None:
        controller, attempts = self._training, self._training_attempts
        self._training = self._training_attempts = None
        if attempts:
            attempts.exchange.close()
        if controller:
            controller.close()


@dataclass
class _Batch:
    """One batch, and what its attempts have come to."""

    inputs: Batch
    step: Step
    random_state: PaddleRandomState = field(default_factory=PaddleRandomState)  # before it first ran
    result: Any = 0  # whatever the step returns. In training that is the loss.
    corrections: int = 0
    is_split: bool = False
    has_begun_backward: bool = False

    def rewind(self) -> None:
        gc.collect()  # a failed pass may have left its tensors in a cycle
        self.random_state.restore()


class _Attempts(abc.ABC):
    """Runs a batch under the present choice, and changes that choice if the batch fails and may be run again."""

    micro_batches: MicroBatches

    def __init__(self, controller: LeverController, *, can_redo_any: bool) -> None:
        self._controller = controller
        self._can_redo_any = can_redo_any  # wherever in a batch memory runs out

    def attempt(self, batch: _Batch) -> bool:
        """Return True if the batch has run, and False if another attempt would do better. Otherwise raise.

        The caller tries again, because an exception holds the activations until its `except` block has ended.
        """
        controller = self._controller
        batch.is_split = self.micro_batches.prepare(batch.inputs)
        batch.has_begun_backward = False
        has_lighter_choice = self._may_redo(batch) and controller.lighter_choice(batch.inputs) is not None
        runs_whole = batch.is_split and self.micro_batches.way is Way.BACKBONE

        def can_retreat() -> bool:
            return has_lighter_choice and self._may_redo(batch)

        try:
            with controller.applied(can_retreat, can_redo_any=self._can_redo_any, runs_whole=runs_whole):
                batch.result = self._run_once(batch)
        except UnsplittableError as error:
            self._change_way(error, batch)
            return False
        except Exception as error:
            if self._may_redo(batch) and controller.recover(error, batch.inputs):
                return False
            raise
        return True

    @abc.abstractmethod
    def _run_once(self, batch: _Batch) -> object:
        """Run the batch, whole or in parts."""

    @abc.abstractmethod
    def _may_redo(self, batch: _Batch) -> bool:
        """Tell whether this rank may run the batch again by itself, from where it now is."""

    @abc.abstractmethod
    def _change_way(self, error: UnsplittableError, batch: _Batch) -> None:
        """Have the next attempt split in another way, or raise if there is none."""


class _TrainingAttempts(_Attempts):
    """The attempts of one run of training.

    A failed backward leaves some gradients added and others not. So the batches since the last optimizer step, the
    window, are kept to be run again from cleared gradients. That needs code that is all Paddle's or upstream's, and
    `train` to tell where the window began.
    """

    micro_batches: TrainingMicroBatches

    def __init__(
        self, trainer: UpstreamTrainer, model: PaddleLayer, controller: LeverController, *, in_train: bool
    ) -> None:
        super().__init__(controller, can_redo_any=False)
        self.micro_batches = TrainingMicroBatches(trainer, model, controller)
        self.exchange = GradientExchange(
            Layout.of_trainer(trainer), controller.record_failure, self.micro_batches.watch, adapts=controller.adapts
        )
        self._trainer = trainer
        self._in_train = in_train
        self._window: list[_Batch] = []
        self._window_step: int | None = None

    def run(self, model: PaddleLayer, batch: _Batch) -> object:
        self._add_to_window(batch)
        with self.exchange.around_batch(model):
            loss = self._run_until_done(batch)
        self.micro_batches.report(is_split=batch.is_split)
        return loss

    def _run_until_done(self, batch: _Batch) -> object:
        while not self.attempt(batch):
            if batch.has_begun_backward or self.micro_batches.ranks.together:
                return self._redo_window()
            batch.rewind()
        return batch.result

    def _redo_window(self) -> object:
        reported = sum(batch.result for batch in self._window)  # upstream has already added up these losses
        while True:
            self._window[0].rewind()
            clear_gradients(self._trainer)
            if all(self.attempt(batch) for batch in self._window):
                return sum(batch.result for batch in self._window) - reported

    def _run_once(self, batch: _Batch) -> object:
        micro_batches = self.micro_batches

        def note_backward(backward: Call, *args: object) -> object:
            batch.has_begun_backward = True
            return backward(*args)

        with BACKWARD.subscribed(note_backward, outermost=True):
            if batch.is_split and micro_batches.way is not Way.BACKBONE:
                loss = micro_batches.run_in_parts(batch.inputs, batch.step, may_redo=self._can_redo_any)
                if loss is not None:
                    return loss
            if micro_batches.way is not Way.DECLARED and not provenance.is_plain(self._trainer, "training_step"):
                return micro_batches.run_step_once(batch.inputs, partial(self._run_users_step, batch.step))
            return micro_batches.run_step_once(batch.inputs, batch.step)

    def _run_users_step(self, step: Step, inputs: Batch) -> object:
        with self.exchange.averaging_after_each_backward():
            return step(inputs)

    def _may_redo(self, batch: _Batch) -> bool:
        micro_batches = self.micro_batches
        if micro_batches.ranks.together or micro_batches.watch.communicates or self.exchange.has_averaged:
            return False
        if self._can_redo_any:
            return True
        # Until backward begins no gradient has changed. Declared weights ask for the user's forward to run again.
        is_declared = micro_batches.way is Way.DECLARED and provenance.is_plain(self._trainer, "training_step")
        return (is_declared or not self._controller.user_code) and not batch.has_begun_backward

    def _change_way(self, error: UnsplittableError, batch: _Batch) -> None:
        micro_batches, ranks = self.micro_batches, self.micro_batches.ranks
        if isinstance(error, CommunicationError) and self._may_redo(batch):
            micro_batches.watch.communicates = True
            return
        batch.corrections += 1
        all_ranks_redo = self._can_redo_any and ranks.together and error is ranks.shared_error
        ranks.shared_error = None
        if micro_batches.way is not Way.KNOWN or not (all_ranks_redo or self._may_redo(batch)):
            message = tr(
                "Cannot train in micro-batches. {reason:capital}. Set {setting} in place of micro_batch_size or, if "
                "the loss adds up over samples, {declare}.",
                reason=error.args[0],
                setting=spelled("offload_activations", True),
                declare=DECLARE,
            )
            raise UnsplittableError(message) from error.__cause__
        if not isinstance(error, RedoError) or batch.corrections > _MOST_CORRECTIONS:
            micro_batches.why_not_weighted = error.args[0]

    def _add_to_window(self, batch: _Batch) -> None:
        trainer = self._trainer
        if self._window_step is None:
            self._warn_of_packing(batch.inputs)
        if self._window_step != trainer.state.global_step or not self._in_train:
            if self._window:
                self._controller.note_success([earlier.inputs for earlier in self._window])
            self._window = []
            self._window_step = trainer.state.global_step
            self._can_redo_any = self._in_train
            self.exchange.has_averaged = False
        events = ["on_compute_loss"]
        if self._window:
            events += _BETWEEN_BATCHES
        is_cleared_by_user = is_users_callable(getattr(trainer.optimizer, "clear_grad", None))
        if self._controller.user_code or is_cleared_by_user or provenance.has_listener(trainer, *events):
            self._can_redo_any = False
        self._window.append(batch)

    def _warn_of_packing(self, inputs: Batch) -> None:
        rows = most_rows(inputs)
        samples = self._trainer.args.per_device_train_batch_size
        if rows <= (self._controller.choice.micro_batch_size or 1) < samples:
            self._controller.log_once(
                logging.WARNING,
                tr(
                    "Micro-batches save nothing here. They split a batch by rows, and the collator packs {samples} "
                    "samples into {rows}. Lower per_device_train_batch_size instead, or pack into shorter rows.",
                    samples=samples,
                    rows=rows,
                ),
            )


class _EvaluationAttempts(_Attempts):
    """The attempts of one loop of evaluation. A batch leaves no gradient, so each can be run again by itself."""

    micro_batches: EvaluationMicroBatches

    def __init__(self, trainer: UpstreamTrainer, model: PaddleLayer, controller: LeverController) -> None:
        super().__init__(controller, can_redo_any=True)
        self.micro_batches = EvaluationMicroBatches(trainer, model, controller)
        self._recovers = Layout.of_trainer(trainer).recovers_from_oom

    def run(self, batch: _Batch) -> object:
        while not self.attempt(batch):
            batch.rewind()
        self.micro_batches.report(is_split=batch.is_split)
        self._controller.note_success([batch.inputs])
        return tuple(batch.result)

    def _run_once(self, batch: _Batch) -> object:
        micro_batches = self.micro_batches
        with micro_batches.watch.watching():
            if batch.is_split and micro_batches.way is not Way.BACKBONE:
                return micro_batches.run_in_parts(batch.inputs, batch.step)
            return micro_batches.run_step_once(batch.inputs, batch.step)

    def _may_redo(self, batch: _Batch) -> bool:
        may_run_again = self.micro_batches.way is Way.DECLARED or not self._controller.user_code
        return self._recovers and may_run_again and not self.micro_batches.watch.communicates

    def _change_way(self, error: UnsplittableError, batch: _Batch) -> None:
        if self.micro_batches.way is Way.BACKBONE:
            raise error
        self.micro_batches.why_not_weighted = error.args[0]
