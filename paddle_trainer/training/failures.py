"""Describes an exception for the trace. Memory may have run out, so it makes no tensor."""

import traceback
from typing import Any

from paddle_trainer.capture.oom import is_out_of_memory, ran_out_on_device, requested_bytes
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Failure
from paddle_trainer.training.phases import PhaseRecorder

_SIGNS_OF_A_DEAD_WORKER = ("Blocking queue is killed", "workers exit unexpectedly", "DataLoader process")


def describe_failure(error: BaseException, trainer: Any, phases: PhaseRecorder, recorder: Recorder, at: int) -> Failure:
    out_of_memory = is_out_of_memory(error)
    return Failure(
        at=at,
        stage=phases.stage,
        step=phases.step,
        phase=phases.phase,
        error=type(error).__name__,
        cause="out_of_memory" if out_of_memory else _other_cause(error, trainer.args.dataloader_num_workers),
        on_device=out_of_memory and ran_out_on_device(error),
        requested=requested_bytes(error) if out_of_memory else None,
        layer=_failing_layer(error, trainer.model),
        shape=phases.shape,
        parts=phases.explain_open_phase(),
        rss=harmless(resident_bytes)(),
        reserved=recorder.reserved_bytes(),
        limits=harmless(recorder.limits)() or [],
    )


def _other_cause(error: BaseException, workers: int) -> str:
    if not isinstance(error, Exception):
        return "interrupted"
    from_loader = isinstance(error, RuntimeError | SystemError | OSError)
    if workers and from_loader and any(sign in str(error) for sign in _SIGNS_OF_A_DEAD_WORKER):
        return "worker_died"
    return "error"


@harmless
def _failing_layer(error: BaseException, model: Any) -> str | None:
    """The innermost layer in the traceback. Backward runs outside Python, so there it is known only under recompute."""
    names = {id(layer): name for name, layer in model.named_sublayers()}
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((names[id(owner)] for owner in reversed(owners) if id(owner) in names), None)
