"""A drop-in PaddleNLP Trainer that shows where every byte and second goes."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_trainer.arguments import TracingArguments as TracingArguments
    from paddle_trainer.budget.memory_budget import MemoryBudget as MemoryBudget
    from paddle_trainer.capture.monitor import GPUMemoryMonitor as GPUMemoryMonitor
    from paddle_trainer.capture.parameters import get_num_params as get_num_params
    from paddle_trainer.fitting.loader import MicroBatchLoader as MicroBatchLoader
    from paddle_trainer.nlp import Seq2SeqTrainer as Seq2SeqTrainer
    from paddle_trainer.nlp import Seq2SeqTrainingArguments as Seq2SeqTrainingArguments
    from paddle_trainer.nlp import Trainer as Trainer
    from paddle_trainer.nlp import TrainerCallback as TrainerCallback
    from paddle_trainer.nlp import TrainingArguments as TrainingArguments
    from paddle_trainer.session.tracer import Tracer as Tracer
    from paddle_trainer.session.tracker import TrainerMemoryTracker as TrainerMemoryTracker
    from paddle_trainer.trace.reader import read_trace as read_trace
    from paddle_trainer.training.callbacks import StepClock as StepClock
    from paddle_trainer.training.mixin import TracingMixin as TracingMixin

__version__ = "0.1.0"

# Names load on first use, so that a trace opens at once on a machine without Paddle.
_HOMES = {
    "GPUMemoryMonitor": "capture.monitor",
    "MemoryBudget": "budget.memory_budget",
    "MicroBatchLoader": "fitting.loader",
    "Seq2SeqTrainer": "nlp",
    "Seq2SeqTrainingArguments": "nlp",
    "StepClock": "training.callbacks",
    "Tracer": "session.tracer",
    "TracingArguments": "arguments",
    "TracingMixin": "training.mixin",
    "Trainer": "nlp",
    "TrainerCallback": "nlp",
    "TrainerMemoryTracker": "session.tracker",
    "TrainingArguments": "nlp",
    "get_num_params": "capture.parameters",
    "read_trace": "trace.reader",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        # no message: Python's own
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
