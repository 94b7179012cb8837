"""`TrainerAdapter`: everything that is hooked on a trainer, and the translation of its loop for the session."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Protocol

from paddle_trainer import ledger
from paddle_trainer.arguments import tracing_options
from paddle_trainer.capture.parameters import get_num_params, model_name, parameter_bytes
from paddle_trainer.compat.entry_points import BACKWARD
from paddle_trainer.compat.parallel import runs_in_stages
from paddle_trainer.compat.patching import Role, intercepted, is_muted
from paddle_trainer.fitting.fitter import Fitter
from paddle_trainer.layout import Layout
from paddle_trainer.log import harmless, logger
from paddle_trainer.planning.budget import MemoryBudget
from paddle_trainer.protocols import Batch, Call, CallbackHandler, Layer, Trainer
from paddle_trainer.runtime.recursion import MoreRecursion
from paddle_trainer.session.session import Session
from paddle_trainer.session.tracer import handed_over, is_listening
from paddle_trainer.session.tracker import SessionTracker
from paddle_trainer.training.callback_clock import CallbackClock
from paddle_trainer.training.callbacks import LossEvents, StepClock
from paddle_trainer.training.evaluation import Predicting
from paddle_trainer.training.hooks import Hooked
from paddle_trainer.training.log_line import printed_short
from paddle_trainer.training.program import TrainerProgram
from paddle_trainer.units import format_bytes

# Each method that may be hooked, with the parts that hook it, from the outermost in. A part is an attribute of the
# adapter. It has a method of the same name, and is left out unless it `is_on`.
HOOKS = {
    "train": ("takeover", "announcement", "budget", "loop", "fitter"),
    "evaluate": ("takeover", "loop"),
    "predict": ("takeover", "loop"),
    "training_step": ("fitter", "passes"),
    "compute_loss": ("fitter", "loss_events", "passes"),
    "evaluation_loop": ("predicting", "fitter"),
    "prediction_step": ("predicting", "fitter", "loss_events", "passes"),
    "preprocess_logits_for_metrics": ("predicting",),
    "_maybe_log_save_evaluate": ("loop",),
    "_save_checkpoint": ("loop",),
    "log": ("predicting", "loop"),
}
_REASONS_TO_PAUSE = ("should_log", "should_evaluate", "should_save", "should_save_hf")
_NOTHING = contextlib.nullcontext()


class Part(Protocol):
    @property
    def is_on(self) -> bool: ...


class TrainerAdapter:
    """One trainer's. It is left out of a copy of the trainer, which makes its own."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.session = Session(TrainerProgram(trainer))
        self._tracker = SessionTracker(self.session)
        self.takeover = _Takeover(trainer)
        self.announcement = _Announcement(trainer)
        self.loop = _Loop(self)
        self.passes = _Passes(self.loop, trainer, self.session)
        self.predicting = Predicting(trainer, self.session, self._tracker)
        self.loss_events = LossEvents(trainer, self.passes.outside_phases)
        self.budget = MemoryBudget(trainer)
        self.fitter = Fitter(trainer, self.session, self.budget)
        self._hooks: dict[str, list[tuple[Part, Call]]] = {
            name: [(part := getattr(self, each), getattr(part, name)) for each in parts]
            for name, parts in HOOKS.items()
        }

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


class _Takeover:
    """A `Tracer` follows Paddle's own calls, and would count these a second time."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def is_on(self) -> bool:
        return is_listening(to_untraced_trainers=self._trainer.args.skip_memory_metrics)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._handed_over(for_training=True):
            return call(*args, **kwargs)

    def evaluate(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._handed_over(for_training=False):
            return call(*args, **kwargs)

    predict = evaluate

    def _handed_over(self, *, for_training: bool) -> contextlib.AbstractContextManager[None]:
        if self._trainer.args.skip_memory_metrics:
            ledger.note_reason("the script set skip_memory_metrics=True")
        return handed_over(for_training=for_training)


class _Announcement:
    is_on = True

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        if self._trainer.args.process_index == 0:
            self._log_parameter_counts()
        return call(*args, **kwargs)

    @harmless
    def _log_parameter_counts(self) -> None:
        model, layout = self._trainer.model, Layout.of_trainer(self._trainer)
        where = " on this rank" if layout.tensor_degree * layout.pipeline_degree > 1 else ""
        total, trainable = (
            f"{get_num_params(model, trained):,} {noun} ({format_bytes(parameter_bytes(model, trained))})"
            for trained, noun in ((False, "parameters"), (True, "trainable"))
        )
        logger.info("%s%s: %s, %s", model_name(model), where, total, trainable)


class _Loop:
    """Stages, steps, and what comes between steps."""

    def __init__(self, adapter: TrainerAdapter) -> None:
        self.is_training = self._is_at_epochs_end = False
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
        """The list of callbacks is the user's, so events are heard at the handler, after every callback."""
        for clock in self._clocks():
            clock.is_heard = True
        handler = type(self._trainer.callback_handler)
        with self._session.training(), intercepted(handler, "call_event", self._event, always=True):
            self.is_training = True
            if any(args[:1]) or kwargs.get("resume_from_checkpoint") or self._trainer.args.resume_from_checkpoint:
                self._session.begin_loading()
            try:
                return call(*args, **kwargs)
            finally:
                self.is_training = False

    def _event(self, call: Call, handler: CallbackHandler, event: str, *args: object, **kwargs: object) -> object:
        if handler is not self._trainer.callback_handler or is_muted(Role.TRACING):
            return call(handler, event, *args, **kwargs)
        if self._session.phase == "load":
            self._session.enter("other")
        control = self._callbacks.call_event(call, handler, event, *args, **kwargs)
        if event != "on_step_begin":
            self._translate(event, kwargs.get("inputs"))
        return control

    def _translate(self, event: str, batch: object) -> None:
        session, state = self._session, self._trainer.state
        if event in ("on_epoch_begin", "on_epoch_end"):
            self._is_at_epochs_end = event == "on_epoch_end"
        match event:
            case "on_load_data_end":
                session.batch_loaded(batch, state.global_step + 1)
            case "on_optimizer_begin":
                session.enter("optimizer")
            case "on_optimizer_end":  # the step must be on disk before a callback's `on_step_end` can end the process
                session.end_step()
            case "on_step_end" | "on_substep_end" | "on_epoch_begin":
                session.enter("data", state.global_step + 1)
            case "on_epoch_end":
                session.wait_for_device()  # the last steps' events may still be unread
                session.end_epoch(state.global_step, is_exhausted=False)
                session.enter("other", state.global_step)
            case "on_train_begin":
                session.begin_steps(state.global_step, state.max_steps)

    def _maybe_log_save_evaluate(self, call: Call, *args: object, **kwargs: object) -> object:
        control = vars(self._trainer.control)
        with self._session.apart("log") if any(map(control.get, _REASONS_TO_PAUSE)) else _NOTHING:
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


class _Passes:
    """Forward ends when `compute_loss` returns. A step that never calls it is followed through its own schedule."""

    def __init__(self, loop: _Loop, trainer: Trainer, session: Session) -> None:
        self._loop, self._trainer, self._session = loop, trainer, session
        self._is_split = False  # whether this pass has told forward from backward
        self._uses_compute_loss = self._ever_merged = False

    @property
    def is_on(self) -> bool:
        return self._loop.is_on

    def training_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
        if not self._loop.is_training:
            return call(model, inputs, *args, **kwargs)
        session, held = self._session, vars(self._trainer)
        in_stages = self._is_split = runs_in_stages(model)
        # A pipeline, and `EmbeddingTrainer`, collect a step's batches and run them all in its last pass.
        set_aside = held.get("_pp_data_buffer") or held.get("accum_data")
        phase = "other" if in_stages else "forward_backward" if self._ever_merged else "forward"
        session.begin_pass(phase, inputs, set_aside=set_aside, in_stages=in_stages)
        try:
            with self._own_schedule(model) if in_stages or not self._uses_compute_loss else _NOTHING:
                loss = call(model, inputs, *args, **kwargs)
        except BaseException:
            session.abandon_pass()
            raise
        if not (self._is_split or self._ever_merged):
            self._ever_merged = True
            logger.info(
                "This trainer's training_step bypasses compute_loss, so forward and backward are measured as one."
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

    def prediction_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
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
        """For work in the middle of a pass that is neither forward nor backward."""
        phase = self._session.phase if self._in_training_pass() else None
        if phase:
            self._session.enter("other")
        yield
        if phase:
            self._session.enter(phase)

    @contextlib.contextmanager
    def _own_schedule(self, model: Layer) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            if runs_in_stages(model):  # between its forward and backward steps, a pipeline waits for other stages
                patches.enter_context(intercepted(type(model), "_forward_step", self._stage_forward))
                patches.enter_context(intercepted(type(model), "_backward_step", self._stage_backward))
            elif self._session.layers:
                patches.enter_context(BACKWARD.subscribed(self._own_backward, outermost=True))
            yield

    def _stage_forward(self, call: Call, pipeline: Layer, *args: object, **kwargs: object) -> object:
        given = dict(zip(("input_tensor", "micro_dataset", "chunk_id"), args, strict=False)) | kwargs
        with self._session.stage_of_pipeline("forward", given.get("input_tensor"), given.get("chunk_id")):
            return call(pipeline, *args, **kwargs)

    def _stage_backward(self, call: Call, *args: object, **kwargs: object) -> object:
        with self._session.stage_of_pipeline("backward"):
            return call(*args, **kwargs)

    def _own_backward(self, call: Call, *args: object, **kwargs: object) -> object:
        with _NOTHING if self._uses_compute_loss else self._session.backward_in_place():
            return call(*args, **kwargs)
