"""`TracingMixin`: sends each lookup of a trainer's hooked methods through its adapter."""

from typing import TYPE_CHECKING, Any, cast

from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.language import Phrase
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.protocols import UpstreamTrainer
from paddle_trainer.session.tracker import TrainerMemoryTracker
from paddle_trainer.training.adapter import HOOKS, TrainerAdapter
from paddle_trainer.training.early_refusal import check_arguments
from paddle_trainer.units import format_bytes

_REBUILT_ARGUMENTS = Phrase(
    "This trainer copies TrainingArguments into a class of its own, which lacks the tracing arguments. Mix them into "
    "that class, and pass it instead: `@dataclass class Arguments(TracingArguments, SFTConfig): pass`"
)
_ADAPTER = "_paddle_trainer_adapter"
_look_up = object.__getattribute__


def adapter_of(trainer: object) -> TrainerAdapter:
    held = _look_up(trainer, "__dict__")
    adapter: TrainerAdapter | None = held.get(_ADAPTER)
    if adapter is None or adapter.trainer is not trainer:  # a shallow copy has the original's
        adapter = held[_ADAPTER] = TrainerAdapter(cast(UpstreamTrainer, trainer))
    return adapter


class TracingMixin:
    """Gives any upstream trainer what our Trainer has. It goes first: `class Mine(TracingMixin, SFTTrainer)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().__init__(*args, **kwargs)
        except TypeError as error:
            # no message: Python's own
            if "unexpected keyword argument 'trace_dir'" in str(error):
                raise TypeError(_REBUILT_ARGUMENTS.say()) from error
            raise
        finally:
            if "args" in vars(self):
                adapter_of(self).tracker.stop_if_running("init")  # upstream does not, if it raises or has no model
        check_arguments(adapter_of(self))

    if not TYPE_CHECKING:  # which would take every attribute to exist

        def __getattribute__(self, name):
            """Put the hooks around whatever the name means just now: an override, or a patch."""
            if name not in HOOKS:
                return _look_up(self, name)
            found = _look_up(self, name)
            if found is not None and "callback_handler" in _look_up(self, "__dict__"):
                return adapter_of(self).hooked(name, found)
            return found

    @property
    def _memory_tracker(self) -> TrainerMemoryTracker:
        return adapter_of(self).tracker

    @_memory_tracker.setter
    def _memory_tracker(self, tracker: object) -> None:
        """Upstream assigns its own, which is dropped before its thread can start."""

    def plan_memory(self) -> MemoryPlan:
        """Forecast training's memory from a few small probes. Training afterwards is as it would have been."""
        with muted(Role.TRACING):
            return adapter_of(self).budget.plan()

    def metrics_format(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Upstream's, but for sizes: it calls MiB "MB", and rounds a fall of one byte down to -1MB."""
        sizes = {key: format_bytes(value) for key, value in metrics.items() if "_mem_" in key}
        return dict(super().metrics_format(metrics)) | sizes  # type: ignore[misc]
