"""Follows evaluation and prediction batch by batch."""

import contextlib
import math
from typing import Any

from paddle_trainer.capture.census import tensors_in
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Predictions
from paddle_trainer.training.batches import batch_shape
from paddle_trainer.training.hooks import Call, Hooks
from paddle_trainer.training.pulse import Backoff
from paddle_trainer.training.tracing import OpenStages, Tracing


def _row_bytes(outputs: object) -> int:
    return sum(math.prod(tensor.shape[1:]) * tensor.element_size() for tensor in tensors_in(outputs) if tensor.shape)


class _Pile:
    """The predictions and labels that upstream keeps until the loop ends."""

    def __init__(self, trainer: Any, dataloader: Any, max_batches: int | None) -> None:
        self._args = trainer.args
        self._total_rows = _total_rows(trainer.args, dataloader, max_batches)
        self._due = Backoff()
        self._rows = self._widest_logits = self._widest_labels = self._reported_width = 0

    @harmless
    def add(self, stages: OpenStages, rows: int, logits: object, labels: object) -> None:
        due = self._due.is_due()
        stages.host.report_workers(stages.phases.step, sample_now=self._due.count == 1)
        self._rows += rows * self._args.dataset_world_size  # every rank gathers the rows of all
        self._widest_logits = max(self._widest_logits, _row_bytes(logits))
        self._widest_labels = max(self._widest_labels, _row_bytes(labels))
        width = self._widest_logits + self._widest_labels
        if width and (due or width > self._reported_width):
            self._reported_width = width
            stages.journal.add(self._record(stages, width))

    def _record(self, stages: OpenStages, width: int) -> Predictions:
        return Predictions(
            at=stages.journal.now(),
            stage=stages.phases.stage,
            batches=self._due.count,
            rows=self._rows,
            row_bytes=width,
            total_rows=self._total_rows,
            on_host=self._args.eval_accumulation_steps is not None,
            tensors=stages.recorder.live_bytes(),
            rss=resident_bytes(),
        )


def _total_rows(args: Any, dataloader: Any, max_batches: int | None) -> int | None:
    totals = []
    with contextlib.suppress(AttributeError, TypeError, ValueError, RuntimeError):  # iterable data has no length
        totals.append(len(dataloader.dataset))
    if max_batches and max_batches > 0:
        totals.append(max_batches * args.per_device_eval_batch_size * args.dataset_world_size)
    return min(totals, default=None)


class EvaluationHooks:
    """Makes each prediction step a forward phase. `watch_batches` must come after anything that splits batches."""

    def __init__(self, trainer: Any, hooks: Hooks, tracing: Tracing) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self._tracing = tracing
        self._pile: _Pile | None = None
        self._preprocessed = False
        self._rows = 0
        hooks.around("prediction_step", self._forward)
        hooks.around("evaluation_loop", self._loop)

    def watch_batches(self) -> None:
        self._hooks.around("prediction_step", self._batch)

    def _stages(self) -> OpenStages | None:
        stages = self._tracing.stages
        return stages if stages and stages.phases.stage != "train" else None

    def _forward(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stages = self._stages()
        if stages is None:
            return call(model, inputs, *args, **kwargs)
        _begin_forward(stages, inputs)
        result = call(model, inputs, *args, **kwargs)
        _end_forward(stages)
        return result

    def _loop(self, call: Call, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        preprocess = trainer.preprocess_logits_for_metrics

        def preprocess_and_count(logits: Any, labels: Any) -> Any:
            kept = preprocess(logits, labels)
            self._keep(kept, labels)
            return kept

        self._pile = harmless(_Pile)(trainer, dataloader, kwargs.get("max_eval_iters"))
        self._preprocessed = preprocess is not None
        trainer.preprocess_logits_for_metrics = preprocess and preprocess_and_count
        try:
            return call(dataloader, *args, **kwargs)
        finally:
            trainer.preprocess_logits_for_metrics = preprocess
            self._pile = None

    def _batch(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if stages := self._stages():
            harmless(stages.phases.batch_loaded)(inputs)
        self._rows = (harmless(batch_shape)(inputs) or (0,))[0]
        result = call(model, inputs, *args, **kwargs)
        if isinstance(result, tuple | list) and len(result) == 3 and (result[1] is None or not self._preprocessed):
            self._keep(result[1], result[2])
        return result

    def _keep(self, logits: object, labels: object) -> None:
        if self._pile and (stages := self._stages()):
            self._pile.add(stages, self._rows, logits, labels)


@harmless
def _begin_forward(stages: OpenStages, inputs: object) -> None:
    phases = stages.phases
    phases.move_to(phases.stage, "forward", phases.step)
    phases.begin_pass(inputs)


@harmless
def _end_forward(stages: OpenStages) -> None:
    phases = stages.phases
    phases.move_to(phases.stage, "other", phases.step)  # still in the pass, so that its outputs count as activations
    phases.end_pass()
