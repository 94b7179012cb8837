"""A call that has ended, and the post-mortem of one that has run out of memory."""

import inspect
from typing import Any

import paddle
from msgspec import Struct

from paddle_trainer.compat import errors
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.session.calls.models import CalledModel
from paddle_trainer.session.calls.predictors import Shapes
from paddle_trainer.session.calls.probe import CallProbe
from paddle_trainer.session.run import TracedRun
from paddle_trainer.trace.frames import frames_of, frames_of_traceback
from paddle_trainer.trace.privacy import redacted
from paddle_trainer.trace.records import FailedCall, Failure, ModelCall

_EXPLAINED = "_paddle_trainer_explained"  # a mark on an exception


class EndedCall(Struct, gc=False):
    model: CalledModel
    number: int
    shapes: Shapes
    probe: CallProbe | None  # None if it failed as its input was copied
    values: list[Any]  # the probe's readings
    rss: int | None
    has_failed: bool
    is_slowed: bool = False


def is_explained(error: BaseException) -> bool:
    return _EXPLAINED in vars(error)


def describe_failure(run: TracedRun, ended: EndedCall, error: BaseException, count: int) -> FailedCall:
    """Describe the `count`th call that has run out of memory."""
    vars(error)[_EXPLAINED] = True
    on_device = errors.ran_out_on_device(error)
    run.recorder.count_error(error)
    model = ended.model.reference() if ended.model.reference else None
    failure = Failure(
        at=run.now(),
        stage="test",
        step=0,
        phase="forward",
        error=type(error).__name__,
        cause="out_of_memory",
        on_device=on_device,
        requested=errors.requested_bytes(error),
        layer=errors.failing_layer(error, model) if isinstance(model, paddle.nn.Layer) else None,
        rss=harmless(resident_bytes)(),
        reserved=run.recorder.reserved_bytes(),
        limits=harmless(run.recorder.limits)() or [],
        stack=frames_of_traceback(error.__traceback__) + frames_of(inspect.currentframe()),
    )
    reading = ended.probe.reading_of(ended.values) if ended.probe else None
    counters = reading.counters if reading else []
    return FailedCall(
        predictor=ended.model.totals.name,
        call=ModelCall(number=ended.number, shapes=ended.shapes, bytes=ended.model.input_bytes(ended.shapes)),
        failure=redacted(failure),
        count=count,
        unusual=ended.model.totals.unusual(ended.shapes),
        tensors=next((each.start for each in counters if each.device == run.recorder.device), None),
        overlaps=reading is not None and not reading.owns_counters,
    )
