"""`TracingMixin`: joins all the parts to an upstream trainer."""

from typing import Any

from paddle_trainer.capture.parameters import get_num_params, model_name, parameter_bytes
from paddle_trainer.log import harmless, logger
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.training.arguments import tracing_options
from paddle_trainer.training.clock_hooks import ClockHooks
from paddle_trainer.training.evaluation import EvaluationHooks
from paddle_trainer.training.events import LossEvents
from paddle_trainer.training.hooks import Call, Hooks
from paddle_trainer.training.maxima import log_true_maxima
from paddle_trainer.training.micro_batching.hooks import MicroBatching
from paddle_trainer.training.planning.budget import MemoryBudget
from paddle_trainer.training.planning.planner import Planner
from paddle_trainer.training.stage_hooks import StageHooks
from paddle_trainer.training.tracing import Tracing
from paddle_trainer.training.tracker import TrainerMemoryTracker
from paddle_trainer.units import format_bytes

_REBUILT_ARGUMENTS = (
    "This trainer copies TrainingArguments into a class of its own, which lacks the tracing arguments. Mix them into "
    "that class, and pass it instead: `@dataclass class Arguments(TracingArguments, SFTConfig): pass`"
)


class TracingMixin:
    """Gives any upstream trainer what our Trainer has. It goes first: `class Mine(TracingMixin, SFTTrainer)`."""

    args: Any
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__tracker = TrainerMemoryTracker(skip_memory_metrics=True)
        self.__tracing: Tracing | None = None
        try:
            super().__init__(*args, **kwargs)
        except TypeError as error:
            if "unexpected keyword argument 'trace_dir'" in str(error):
                raise TypeError(_REBUILT_ARGUMENTS) from error
            raise
        finally:
            self.__tracker._stop("init")  # upstream does not, if it raises or has no model
        self.__hooks = Hooks(self)
        if self.model is not None:
            self.__add_hooks()

    @property
    def _memory_tracker(self) -> TrainerMemoryTracker:
        return self.__tracker

    @_memory_tracker.setter
    def _memory_tracker(self, tracker: object) -> None:
        """Upstream assigns its own tracker as soon as `args` is set. It is dropped before its thread can start."""
        options = tracing_options(self.args)
        self.__tracker = TrainerMemoryTracker(options.skip_memory_metrics, reset_rss_peak=options.trace_reset_rss_peak)
        self.__tracing = self.__tracker._listener = None if options.skip_memory_metrics else Tracing(self)

    def __add_hooks(self) -> None:
        """From the innermost to the outermost."""
        hooks, tracing = self.__hooks, self.__tracing
        hooks.around("log", log_true_maxima)
        clock = ClockHooks(self, hooks, tracing)
        LossEvents(self, hooks, clock.outside_phases)
        evaluation = EvaluationHooks(self, hooks, tracing) if tracing else None
        self.__micro_batching = MicroBatching(self, hooks, tracing)
        if tracing and evaluation:
            evaluation.watch_batches()
            StageHooks(hooks, self.__tracker, tracing)
            hooks.around("train", tracing.advisor.sum_up_after)
        clock.time_apart()
        MemoryBudget(self, hooks, self.__micro_batching.set_size)
        hooks.around("train", self.__announce_model)
        for method in ("train", "evaluate", "predict"):
            hooks.around(method, self.__refresh_hooks)

    def __refresh_hooks(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        self.__hooks.refresh()
        return call(*args, **kwargs)

    def __announce_model(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        if self.args.process_index == 0:
            _log_parameter_counts(self.model)
        return call(*args, **kwargs)

    def plan_memory(self) -> MemoryPlan:
        """Forecast training's memory from a few small probes. Training afterwards is as it would have been."""
        return Planner(self, self.__hooks).plan()

    def metrics_format(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Upstream's, but for sizes: it calls MiB "MB", and rounds a fall of one byte down to -1MB."""
        sizes = {key: format_bytes(value) for key, value in metrics.items() if "_mem_" in key}
        return dict(super().metrics_format(metrics)) | sizes  # type: ignore[misc]


@harmless
def _log_parameter_counts(model: Any) -> None:
    total, trainable = (
        f"{get_num_params(model, only_trainable):,} {noun} ({format_bytes(parameter_bytes(model, only_trainable))})"
        for only_trainable, noun in ((False, "parameters"), (True, "trainable"))
    )
    logger.info("%s: %s, %s", model_name(model), total, trainable)
