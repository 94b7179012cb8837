"""Describes an exception for the trace. Memory may have run out, so it makes no tensor."""

import re
import signal
import traceback
from typing import Any

from paddle_trainer.capture.oom import is_out_of_memory, ran_out_on_device, requested_bytes
from paddle_trainer.capture.recorder import Recorder
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Failure
from paddle_trainer.training.phases import PhaseRecorder

_SAYS_A_WORKER_DIED = re.compile(r"DataLoader process \(pid \d+\) exited(?: is killed by signal: ([\w -]+))?")
_SAYS_A_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|gloo.*Timed out|NCCL error\([26]\)|ncclRemoteError"
)


def describe_failure(error: BaseException, trainer: Any, phases: PhaseRecorder, recorder: Recorder, at: int) -> Failure:
    worker_died, worker_signal = _dead_worker(error) or (False, None)
    out_of_memory = not worker_died and is_out_of_memory(error)
    return Failure(
        at=at,
        stage=phases.stage,
        step=phases.step,
        phase=phases.phase,
        error=type(error).__name__,
        cause="out_of_memory" if out_of_memory else "worker_died" if worker_died else _other_cause(error),
        on_device=out_of_memory and ran_out_on_device(error),
        requested=requested_bytes(error) if out_of_memory else None,
        layer=_failing_layer(error, trainer.model),
        shape=phases.shape,
        parts=phases.explain_open_phase(),
        rss=harmless(resident_bytes)(),
        reserved=recorder.reserved_bytes(),
        limits=harmless(recorder.limits)() or [],
        signal=worker_signal,
    )


def _other_cause(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "interrupted"
    return "peer_lost" if _SAYS_A_PEER_IS_GONE.search(_message(error)) else "error"


def _message(error: BaseException) -> str:
    """Only of the classes that Paddle's own code raises: any other's `__str__` may fail."""
    return str(error) if isinstance(error, RuntimeError | SystemError | OSError) else ""


@harmless
def _dead_worker(error: BaseException) -> tuple[bool, str | None]:
    """Whether a loader worker died, and of which signal.

    "Blocking queue is killed" proves nothing, since an exception in the data set gives the same words.
    """
    for owner in _owners(error):
        if type(owner).__name__ == "_DataLoaderIterMultiProcess":
            for worker in vars(owner).get("_workers", ()):
                if status := worker.exitcode:
                    return True, signal.Signals(-status).name if status < 0 else None
    said = _SAYS_A_WORKER_DIED.search(_message(error))
    if said is None:
        return False, None
    return True, next((known.name for known in signal.Signals if signal.strsignal(known) == said[1]), None)


def _owners(error: BaseException) -> list[object]:
    """The `self` of each frame, from the innermost outwards."""
    return [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


@harmless
def _failing_layer(error: BaseException, model: Any) -> str | None:
    """The innermost layer in the traceback. Backward runs outside Python, so there it is known only under recompute."""
    names = {id(layer): name for name, layer in model.named_sublayers()}
    return next((names[id(owner)] for owner in _owners(error) if id(owner) in names), None)
