"""The Trainer and its friends, on PaddleFormers."""

from dataclasses import dataclass

from paddle_trainer.installation import explained_imports

with explained_imports("paddleformers"):
    from paddleformers import trainer as upstream

from paddle_trainer.arguments import TracingArguments
from paddle_trainer.training.callbacks import ComputeLossEvent
from paddle_trainer.training.mixin import TracingMixin


@dataclass
class TrainingArguments(TracingArguments, upstream.TrainingArguments):
    """PaddleFormers' arguments, and those of `TracingArguments`."""


class Trainer(TracingMixin, upstream.Trainer):
    """PaddleFormers' Trainer. `skip_memory_metrics=False` turns tracing on."""


class TrainerCallback(ComputeLossEvent, upstream.TrainerCallback):
    """PaddleFormers' callback, with `on_compute_loss`."""
