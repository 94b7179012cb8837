"""`TrainerAdapter`: everything that is hooked on a trainer, and the translation of its loop for the session."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Protocol

from paddle_trainer import ledger
from paddle_trainer.arguments import outer_settings, tracing_options
from paddle_trainer.capture.parameters import get_num_params, model_name, parameter_bytes
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.flex_checkpoints import FlexResume
from paddle_trainer.compat.pipelines import around_pipeline_steps, runs_as_one_stage, runs_in_stages
from paddle_trainer.compat.trainers import around_callback_events, batches_set_aside
from paddle_trainer.fitting.fitter import Fitter
from paddle_trainer.fitting.state_offload import StateOffload
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.log import harmless, logger
from paddle_trainer.planning.budget import TrainerBudget
from paddle_trainer.protocols import Batch, Call, CallbackHandler, PaddleLayer, UpstreamTrainer
from paddle_trainer.runtime.recursion import MoreRecursion
from paddle_trainer.session.session import Session
from paddle_trainer.session.tracer import must_stand_aside, standing_aside
from paddle_trainer.session.tracker import SessionTracker
from paddle_trainer.training.callback_clock import CallbackClock
from paddle_trainer.training.callbacks import LossEvents, StepClock
from paddle_trainer.training.evaluation import PredictionWatch
from paddle_trainer.training.hooks import Hooked
from paddle_trainer.training.log_line import printed_short
from paddle_trainer.training.program import TrainerProgram

# Each method that may be hooked, with the parts that hook it, from the outermost in. A part is an attribute of the
# adapter. It has a method of the same name, and is left out unless it `is_on`.
HOOKS = {
    "train": ("open_budget", "takeover", "announcement", "budget", "loop", "state_offload", "fitter"),
    "evaluate": ("open_budget", "takeover", "loop"),
    "predict": ("open_budget", "takeover", "loop"),
    "training_step": ("fitter", "passes"),
    "compute_loss": ("fitter", "loss_events", "passes"),
    "evaluation_loop": ("predictions", "fitter"),
    "prediction_step": ("predictions", "fitter", "loss_events", "passes"),
    "preprocess_logits_for_metrics": ("predictions",),
    "_maybe_log_save_evaluate": ("state_offload", "loop"),
    "_load_optimizer_and_scheduler": ("state_offload",),
    "_load_flex_checkpoint": ("flex_resume",),
    "_save_checkpoint": ("loop", "state_offload"),
    "log": ("predictions", "loop"),
}
_REASONS_TO_PAUSE = ("should_log", "should_evaluate", "should_save", "should_save_hf")


class AdapterPart(Protocol):
    @property
    def is_on(self) -> bool: ...


class TrainerAdapter:
    """Holds the hooks on one trainer. It is left out of a copy of the trainer, which makes its own."""

    def __init__(self, trainer: UpstreamTrainer) -> None:
        self.trainer = trainer
        self.session = Session(TrainerProgram(trainer))
        self._tracker = SessionTracker(self.session)
        self.open_budget = _OpenBudget()
        self.takeover = _Takeover(trainer)
        self.announcement = _Announcement(trainer)
        self.flex_resume = FlexResume(trainer)
        self.loop = _TrainerLoop(self)
        self.passes = _TrainerPasses(self.loop, trainer, self.session)
        self.predictions = PredictionWatch(trainer, self.session, self._tracker)
        self.loss_events = LossEvents(trainer, self.passes.outside_phases)
        self.budget = TrainerBudget(trainer)
        self.state_offload = StateOffload(trainer, self.session, self.budget.ceiling)
        self.fitter = Fitter(trainer, self.session, self.budget, self.state_offload)
        self._hooks: dict[str, list[tuple[AdapterPart, Call]]] = {}
        for name, attributes in HOOKS.items():
            parts = [getattr(self, attribute) for attribute in attributes]
            self._hooks[name] = [(part, getattr(part, name)) for part in parts]

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()

    @property
    def tracker(self) -> SessionTracker:
        if not self.session.stages:
            options = tracing_options(self.trainer.args)
            self._tracker.follow(
                skip_memory_metrics=options.skip_memory_metrics, reset_rss_peak=options.trace_reset_rss_peak
            )
        return self._tracker

    def hooked(self, name: str, method: Call) -> Call:
        hooks = [hook for part, hook in self._hooks[name] if part.is_on]
        return Hooked(self.trainer, name, method, hooks) if hooks else method


class _OpenBudget:
    """Makes an open `MemoryBudget` stand aside. The trainer takes it as its `memory_budget`."""

    @property
    def is_on(self) -> bool:
        return bool(outer_settings.budgets)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        from paddle_trainer.budget.memory_budget import left_to_a_trainer  # only a program with a budget needs it

        with left_to_a_trainer():
            return call(*args, **kwargs)

    evaluate = predict = train


class _Takeover:
    """Makes an open `Tracer` stand aside. It follows Paddle's own calls, and would count these a second time."""

    def __init__(self, trainer: UpstreamTrainer) -> None:
        self._trainer = trainer

    @property
    def is_on(self) -> bool:
        return must_stand_aside(trainer_is_traced=not self._trainer.args.skip_memory_metrics)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._handed_over(for_training=True):
            return call(*args, **kwargs)

    def evaluate(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._handed_over(for_training=False):
            return call(*args, **kwargs)

    predict = evaluate

    def _handed_over(self, *, for_training: bool) -> contextlib.AbstractContextManager[None]:
        if self._trainer.args.skip_memory_metrics:
            ledger.note_reason(tr("the script set skip_memory_metrics=True"))
        return standing_aside(for_training=for_training)


class _Announcement:
    """Logs the model's size as training begins."""

    is_on = True

    def __init__(self, trainer: UpstreamTrainer) -> None:
        self._trainer = trainer

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        if self._trainer.args.process_index == 0:
            self._log_parameter_counts()
        return call(*args, **kwargs)

    @harmless
    def _log_parameter_counts(self) -> None:
        model, layout = self._trainer.model, Layout.of_trainer(self._trainer)
        name = model_name(model)
        if layout.tensor_degree * layout.pipeline_degree > 1:
            name = tr("{model} on this rank", model=name)
        logger.info(
            tr(
                "{model}: {total:,} parameters ({size:bytes}), {trainable:,} trainable ({trainable_size:bytes})",
                model=name,
                total=get_num_params(model),
                size=parameter_bytes(model),
                trainable=get_num_params(model, True),
                trainable_size=parameter_bytes(model, True),
            )
        )


class _TrainerLoop:
    """Tells the session of stages, of steps, and of what comes between steps."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.is_training = False
        self._is_at_epochs_end = False
        self._callbacks = CallbackClock(adapter.session)
        self._adapter, self._trainer, self._session = adapter, adapter.trainer, adapter.session

    @property
    def is_on(self) -> bool:
        return self.is_training or not self._trainer.args.skip_memory_metrics or any(self._clocks())

    def _clocks(self) -> Iterator[StepClock]:
        return (each for each in self._trainer.callback_handler.callbacks if isinstance(each, StepClock))

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        result = self._stage("train", functools.partial(self._follow_steps, call), *args, **kwargs)
        if not self._trainer.args.skip_memory_metrics:
            self._session.print_summary()
        return result

    def evaluate(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._session.apart("eval"):
            return self._stage("eval", call, *args, **kwargs)

    def predict(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._session.apart("eval"):
            return self._stage("test", call, *args, **kwargs)

    def _stage(self, stage: str, call: Call, /, *args: object, **kwargs: object) -> object:
        tracker = self._adapter.tracker
        with tracker.holding(stage), MoreRecursion():
            try:
                result = call(*args, **kwargs)
            except BaseException as error:
                self._session.fail(error)
                raise
            # An override that never calls upstream's method has not stopped the stage.
            metrics = getattr(result, "metrics", result)
            tracker.stop_and_update_metrics(metrics if isinstance(metrics, dict) else None, stage)
            return result

    def _follow_steps(self, call: Call, /, *args: object, **kwargs: object) -> object:
        """Train, and follow the events at the handler, after every callback: the list of callbacks is the user's."""
        for clock in self._clocks():
            clock.is_followed = True
        with self._session.training(), around_callback_events(self._trainer, self._event):
            self.is_training = True
            if any(args[:1]) or kwargs.get("resume_from_checkpoint") or self._trainer.args.resume_from_checkpoint:
                self._session.begin_loading()
            try:
                return call(*args, **kwargs)
            finally:
                self.is_training = False

    def _event(self, call: Call, handler: CallbackHandler, event: str, *args: object, **kwargs: object) -> object:
        if handler is not self._trainer.callback_handler:
            return call(handler, event, *args, **kwargs)
        if self._session.phase == "load":
            self._session.enter("other")
        control = self._callbacks.call_event(call, handler, event, args, kwargs)
        if event != "on_step_begin":
            self._tell_session(event, kwargs.get("inputs"))
        return control

    def _tell_session(self, event: str, batch: object) -> None:
        session, state = self._session, self._trainer.state
        match event:
            case "on_load_data_end":
                session.batch_loaded(batch, state.global_step + 1)
            case "on_optimizer_begin":
                session.enter("optimizer")
            case "on_optimizer_end":  # the step must be on disk before a callback's `on_step_end` can end the process
                session.end_step()
            case "on_step_end" | "on_substep_end":
                session.enter("data", state.global_step + 1)
            case "on_epoch_begin":
                self._is_at_epochs_end = False
                session.enter("data", state.global_step + 1)
            case "on_epoch_end":
                self._is_at_epochs_end = True
                session.wait_for_device()  # the last steps' events may still be unread
                session.end_epoch(state.global_step, is_exhausted=False)
                session.enter("other", state.global_step)
            case "on_train_begin":
                session.begin_steps(state.global_step, state.max_steps)

    def _maybe_log_save_evaluate(self, call: Call, *args: object, **kwargs: object) -> object:
        control = vars(self._trainer.control)
        if any(map(control.get, _REASONS_TO_PAUSE)):
            with self._session.apart("log"):
                result = call(*args, **kwargs)
        else:
            result = call(*args, **kwargs)
        # Upstream loads the best checkpoint in the middle of `train`, right after this.
        if self._is_at_epochs_end and control["should_training_stop"] and self._trainer.args.load_best_model_at_end:
            self._session.begin_loading()
        return result

    def _save_checkpoint(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._session.apart("save"):
            return call(*args, **kwargs)

    def log(self, call: Call, logs: dict[str, object], *args: object, **kwargs: object) -> object:
        if "loss" in logs and "learning_rate" in logs:
            for key, value in (self._session.take_logs() or {}).items():
                logs.setdefault(key, value)
        with printed_short(logs):
            return call(logs, *args, **kwargs)


class _TrainerPasses:
    """Tells the session of forward and backward.

    Forward ends when `compute_loss` returns. A step that never calls it is followed through its own schedule.
    """

    def __init__(self, loop: _TrainerLoop, trainer: UpstreamTrainer, session: Session) -> None:
        self._loop, self._trainer, self._session = loop, trainer, session
        self._is_split = False  # whether this pass has told forward from backward
        self._uses_compute_loss = False
        self._ever_merged = False

    @property
    def is_on(self) -> bool:
        return self._loop.is_on

    def training_step(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        if not self._loop.is_training:
            return call(model, inputs, *args, **kwargs)
        session = self._session
        in_stages = runs_in_stages(model)
        self._is_split = in_stages or runs_as_one_stage(model)
        phase = "forward"
        if in_stages:
            phase = "other"  # between its forward and backward steps, a pipeline waits for other stages
        elif self._ever_merged:
            phase = "forward_backward"
        set_aside = batches_set_aside(self._trainer)
        if self._is_split:  # these schedules empty a batch's dict, even if they have set none aside
            set_aside = set_aside or []
        session.begin_pass(phase, inputs, set_aside=set_aside, in_stages=in_stages)
        try:
            if self._uses_compute_loss and not in_stages:
                loss = call(model, inputs, *args, **kwargs)
            else:
                with contextlib.ExitStack() as subscriptions:
                    self._follow_own_schedule(model, subscriptions)
                    loss = call(model, inputs, *args, **kwargs)
        except BaseException:
            session.abandon_pass()
            raise
        if not (self._is_split or self._ever_merged):
            self._ever_merged = True
            logger.info(
                tr("This trainer's training_step bypasses compute_loss, so forward and backward are measured as one.")
            )
        session.end_pass(merged=not self._is_split)
        return loss

    def compute_loss(self, call: Call, *args: object, **kwargs: object) -> object:
        if not self._in_training_pass():
            return call(*args, **kwargs)
        if self._is_split:  # a training step may compute several
            self._session.enter("forward")
        result = call(*args, **kwargs)
        self._is_split = self._uses_compute_loss = True
        self._session.enter("backward")
        return result

    def prediction_step(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        if self._session.stage in ("", "train"):
            return call(model, inputs, *args, **kwargs)
        self._session.begin_prediction(inputs)
        result = call(model, inputs, *args, **kwargs)
        self._session.end_prediction()
        return result

    def _in_training_pass(self) -> bool:
        return self._session.in_pass and self._session.stage in ("", "train")

    @contextlib.contextmanager
    def outside_phases(self) -> Iterator[None]:
        """Charge work in the middle of a pass to neither forward nor backward."""
        if not self._in_training_pass():
            yield
            return
        phase = self._session.phase
        self._session.enter("other")
        yield
        self._session.enter(phase)

    @harmless
    def _follow_own_schedule(self, model: PaddleLayer, subscriptions: contextlib.ExitStack) -> None:
        if runs_in_stages(model):
            steps = around_pipeline_steps(model, forward=self._stage_forward, backward=self._stage_backward)
            subscriptions.enter_context(steps)
        elif runs_as_one_stage(model):
            subscriptions.enter_context(BACKWARD.subscribed(self._backward_between_forwards, outermost=True))
        elif self._session.run:
            subscriptions.enter_context(BACKWARD.subscribed(self._own_backward, outermost=True))

    def _stage_forward(self, call: Call, pipeline: PaddleLayer, *args: object, **kwargs: object) -> object:
        given = dict(zip(("input_tensor", "micro_dataset", "chunk_id"), args, strict=False)) | kwargs
        with self._session.stage_of_pipeline("forward", given.get("input_tensor"), given.get("chunk_id")):
            return call(pipeline, *args, **kwargs)

    def _stage_backward(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._session.stage_of_pipeline("backward"):
            return call(*args, **kwargs)

    def _backward_between_forwards(self, call: Call, *args: object, **kwargs: object) -> object:
        self._session.enter("backward")
        result = self._own_backward(call, *args, **kwargs)
        self._session.enter("forward")
        return result

    def _own_backward(self, call: Call, *args: object, **kwargs: object) -> object:
        if self._uses_compute_loss:
            return call(*args, **kwargs)
        with self._session.backward_in_place():
            return call(*args, **kwargs)
