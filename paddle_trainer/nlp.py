"""The Trainer and its friends, on PaddleNLP."""

from dataclasses import dataclass

from paddle_trainer.installation import explained_imports

with explained_imports("paddlenlp"):
    from paddlenlp import trainer as upstream

from paddle_trainer.arguments import TracingArguments
from paddle_trainer.training.callbacks import ComputeLossEvent
from paddle_trainer.training.mixin import TracingMixin


@dataclass
class TrainingArguments(TracingArguments, upstream.TrainingArguments):
    """PaddleNLP's arguments, and those of `TracingArguments`."""


@dataclass
class Seq2SeqTrainingArguments(TracingArguments, upstream.Seq2SeqTrainingArguments):
    """PaddleNLP's arguments for generation, and those of `TracingArguments`."""


class Trainer(TracingMixin, upstream.Trainer):
    """PaddleNLP's Trainer. `skip_memory_metrics=False` turns tracing on."""


class Seq2SeqTrainer(TracingMixin, upstream.Seq2SeqTrainer):
    """PaddleNLP's Seq2SeqTrainer. `skip_memory_metrics=False` turns tracing on."""


class TrainerCallback(ComputeLossEvent, upstream.TrainerCallback):
    """PaddleNLP's callback, with `on_compute_loss`."""
