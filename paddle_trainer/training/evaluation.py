"""Follows evaluation and prediction batch by batch, and reports what they keep for `compute_metrics`."""

import contextlib
import math
from collections.abc import Sized

from paddle_trainer.capture.process import ThinningSchedule
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Arguments, Batch, Call, PaddleLayer, UpstreamTrainer
from paddle_trainer.session.session import Session
from paddle_trainer.session.tracker import SessionTracker
from paddle_trainer.trace.records import Predictions


class PredictionWatch:
    """The hooks on a trainer's evaluation loop."""

    def __init__(self, trainer: UpstreamTrainer, session: Session, tracker: SessionTracker) -> None:
        self._trainer, self._session, self._tracker = trainer, session, tracker
        self._growth: _PredictionGrowth | None = None
        self._evaluated: object = None  # the stage's span, once its loop has ended
        self._rows = 0

    @property
    def is_on(self) -> bool:
        return self._session.stage not in ("", "train")

    def evaluation_loop(self, call: Call, dataloader: object, *args: object, **kwargs: object) -> object:
        self._growth = harmless(_PredictionGrowth)(self._trainer.args, dataloader, kwargs.get("max_eval_iters"))
        try:
            result = call(dataloader, *args, **kwargs)
        finally:
            self._growth = None
        self._evaluated = self._session.stages.get(self._session.stage)
        return result

    def prediction_step(self, call: Call, model: PaddleLayer, inputs: Batch, *args: object, **kwargs: object) -> object:
        self._session.take_batch(inputs)
        shape = self._session.shape
        self._rows = shape[0] if shape else 0
        result = call(model, inputs, *args, **kwargs)
        if isinstance(result, tuple | list) and len(result) == 3:
            _, logits, labels = result
            if logits is None or self._trainer.preprocess_logits_for_metrics is None:
                self._keep(logits, labels)
        return result

    def preprocess_logits_for_metrics(self, call: Call, logits: object, labels: object) -> object:
        kept = call(logits, labels)
        self._keep(kept, labels)
        return kept

    def _keep(self, logits: object, labels: object) -> None:
        if self._growth:
            self._growth.add(self._session, self._rows, logits, labels)

    def log(self, call: Call, logs: dict[str, object], *args: object, **kwargs: object) -> object:
        """Stop the tracker before evaluation's metrics are logged, to get ours in. Upstream stops it afterwards."""
        if self._evaluated and self._evaluated is self._session.stages.get("eval"):
            self._tracker.stop_and_update_metrics(logs, "eval")
        return call(logs, *args, **kwargs)


class _PredictionGrowth:
    """Records the size of the predictions and labels that upstream keeps until the loop ends."""

    def __init__(self, args: Arguments, dataloader: object, max_batches: object) -> None:
        self._args = args
        self._total_rows = _total_rows(args, getattr(dataloader, "dataset", None), max_batches)
        self._due = ThinningSchedule()
        self._rows = self._widest_logits = self._widest_labels = self._reported_width = 0

    @harmless
    def add(self, session: Session, rows: int, logits: object, labels: object) -> None:
        due = self._due.is_due()
        session.sample_workers(now=self._due.count == 1)
        self._rows += rows * self._args.dataset_world_size  # every rank gathers the rows of all
        self._widest_logits = max(self._widest_logits, _row_bytes(logits))
        self._widest_labels = max(self._widest_labels, _row_bytes(labels))
        width = self._widest_logits + self._widest_labels
        if width and (due or width > self._reported_width):
            self._reported_width = width
            session.add(self._record(session, width))

    def _record(self, session: Session, width: int) -> Predictions:
        return Predictions(
            at=session.now(),
            stage=session.stage,
            batches=self._due.count,
            rows=self._rows,
            row_bytes=width,
            total_rows=self._total_rows,
            on_host=self._args.eval_accumulation_steps is not None,
            tensors=get_recorder().live_bytes(),
            rss=resident_bytes(),
        )


def _row_bytes(outputs: object) -> int:
    return sum(math.prod(tensor.shape[1:]) * tensor.element_size() for tensor in tensors_in(outputs) if tensor.shape)


def _total_rows(args: Arguments, dataset: object, max_batches: object) -> int | None:
    totals = []
    if isinstance(dataset, Sized):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # iterable data has no length
            totals.append(len(dataset))
    if isinstance(max_batches, int) and max_batches > 0:
        totals.append(max_batches * args.per_device_eval_batch_size * args.dataset_world_size)
    return min(totals, default=None)
