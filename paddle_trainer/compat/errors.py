"""Reads Paddle's exceptions: the many forms in which it runs out of memory, and loses a worker or a peer."""

import multiprocessing.connection
import re
import signal
import traceback
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

from paddle_trainer.compat.device import current_device
from paddle_trainer.log import harmless
from paddle_trainer.protocols import PaddleLayer
from paddle_trainer.units import GIB, KIB, MIB, TIB

_CUDA_RAN_OUT = r"CUDA error\(2\)|_STATUS_ALLOC_FAILED|Failed, (cuda|hip) error \S+ 'out of memory'"
# Forward raises MemoryError. Backward and some operators wrap the same failure in an OSError or a RuntimeError.
_WRAPPED = re.compile(
    rf"ResourceExhausted|Out of memory error on|{_CUDA_RAN_OUT}|std::bad_alloc"
    r"|failed to map segment from shared object|[Cc]annot allocate memory"
    # Windows words its errors in the user's language. 1455 is "the paging file is too small".
    r"|\[WinError (8|14|1455)\]|bad allocation"
)
# NCCL_CHECK writes "NCCL error FILE:LINE 'TEXT'", and PADDLE_ENFORCE_GPU_SUCCESS "NCCL error(CODE), TEXT".
_NCCL = r"NCCL error(\(\d+\), | \S+ ')"
_CUDA_FAILED_IN_NCCL = re.compile(rf"{_NCCL}unhandled cuda error")
_ROOM_FOR_NCCL = 2 * GIB  # its buffers and the CUDA context, which Paddle's counters leave out
_ON_DEVICE = re.compile(rf"Out of memory error on (?!CPU|cpu)|{_CUDA_RAN_OUT}|{_CUDA_FAILED_IN_NCCL.pattern}")
_REQUEST = re.compile(r"(?:Cannot allocate|Unable to allocate|Fail to alloc memory of) ([\d.]+) ?([kKMGT]?)")
_WORKER_DIED = re.compile(r"DataLoader process \(pid .*?\) exited(?: is killed by signal: ([\w -]+))?", re.DOTALL)
_READER_FAILED = "Blocking queue is killed"
_SECONDS_TO_DIE = 2.0
_SHARED_MEMORY_IS_FULL = "insufficient shared storage space"  # after a SIGBUS this stands where the pid should
_PEER_IS_GONE = re.compile(
    r"gloo.*(Connection (closed|reset) by peer|Timed out|TIMEOUT|Broken pipe)"
    # Before NCCL 2.13 a closed socket is a system error. So is a full /dev/shm, of which Paddle adds the detail.
    rf"|{_NCCL}(remote process exited|unhandled system error(?!.*No space left on device))"
    r"|TCP (send error|receive error|connection reset by peer)\. Details"  # the store, which rank 0 serves
)
_UNITS = {"": 1, "K": KIB, "M": MIB, "G": GIB, "T": TIB}  # Paddle writes "MB" and means MiB


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, OSError | RuntimeError | SystemError) and _WRAPPED.search(str(error)) is not None


def root_cause(error: BaseException) -> BaseException:
    """The OOM that an error was raised from, or while handling, if there was one. Otherwise the error itself."""
    if not isinstance(error, Exception):
        return error
    chain: list[BaseException] = [error]
    for each in chain:
        behind = each.__cause__
        if behind is None and not each.__suppress_context__:
            behind = each.__context__
        if behind is not None and all(behind is not known for known in chain):
            chain.append(behind)
    return next(filter(is_out_of_memory, reversed(chain)), error)


def ran_out_on_device(error: BaseException) -> bool:
    return _ON_DEVICE.search(str(error)) is not None


def requested_bytes(error: BaseException) -> int | None:
    match = _REQUEST.search(str(error))
    return round(float(match[1].rstrip(".")) * _UNITS[match[2].upper()]) if match else None


def cause_of(error: BaseException) -> tuple[str, str | None]:
    """Name an error's cause as a `Failure` does, with the signal that ended a worker."""
    worker_died, worker_signal = _dead_worker(error) or (False, None)
    if worker_died:
        return "worker_died", worker_signal
    if is_out_of_memory(error) or _has_nccl_run_out(error):
        return "out_of_memory", None
    if not isinstance(error, Exception):
        return "interrupted", None
    if _PEER_IS_GONE.search(_message(error)):
        return "peer_lost", None
    return "error", None


@harmless
def _has_nccl_run_out(error: BaseException) -> bool:
    """NCCL has one text for every failure of CUDA, so the card must be full too. No step can be redone after it."""
    if not _CUDA_FAILED_IN_NCCL.search(_message(error)):
        return False
    device = current_device()
    capacity = device.capacity()
    return capacity is not None and capacity - device.reserved().current() < min(_ROOM_FOR_NCCL, capacity // 4)


def _message(error: BaseException) -> str:
    """Only of the classes that Paddle's own code raises: any other's `__str__` may fail."""
    is_paddles = isinstance(error, RuntimeError | SystemError | OSError) or type(error) is ValueError
    return str(error) if is_paddles else ""


@harmless
def _dead_worker(error: BaseException) -> tuple[bool, str | None]:
    """The words "Blocking queue is killed" prove nothing, since an exception in the data set gives them too."""
    for owner in _owners(error):
        if type(owner).__name__ == "_DataLoaderIterMultiProcess":
            workers = vars(owner).get("_workers", ())
            if _READER_FAILED in _message(error):
                _wait_for_a_death(workers)
            for worker in workers:
                status = worker.exitcode
                if status and status < 0:
                    return True, signal.Signals(-status).name
                if status:
                    return True, None
    said = _WORKER_DIED.search(_message(error))
    if said is None:
        return False, None
    if _SHARED_MEMORY_IS_FULL in said.string:
        return True, "SIGBUS"
    return True, next((known.name for known in signal.Signals if signal.strsignal(known) == said[1]), None)


def _wait_for_a_death(workers: Sequence[BaseProcess]) -> None:
    """A worker that crashes first deletes its batches from shared memory, so the loader can fail before it is dead."""
    ended = multiprocessing.connection.wait([worker.sentinel for worker in workers], _SECONDS_TO_DIE)
    for worker in workers:
        if worker.sentinel in ended:
            worker.join(_SECONDS_TO_DIE)


def _owners(error: BaseException) -> list[object]:
    """The `self` of each frame, from the innermost outwards."""
    return [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


@harmless
def failing_layer(error: BaseException, model: PaddleLayer) -> str | None:
    """The innermost layer in the traceback. Backward runs outside Python, so there it is known only under recompute."""
    names = {id(layer): name for name, layer in model.named_sublayers()}
    return next((names[id(owner)] for owner in _owners(error) if id(owner) in names), None)
