"""Recognises the many forms in which Paddle runs out of memory."""

import re

from paddle_trainer.units import GIB, KIB, MIB, TIB

# Forward raises MemoryError. Backward and some operators wrap the same failure in an OSError or a RuntimeError.
_WRAPPED = re.compile(
    r"ResourceExhausted|Out of memory error on|CUDA error\(2\)|_STATUS_ALLOC_FAILED|std::bad_alloc"
    r"|failed to map segment from shared object|[Cc]annot allocate memory"
)
_ON_DEVICE = re.compile(r"Out of memory error on (?!CPU|cpu)|CUDA error\(2\)|_STATUS_ALLOC_FAILED")
_REQUEST = re.compile(r"(?:Cannot allocate|Unable to allocate|Fail to alloc memory of) ([\d.]+) ?([kKMGT]?)")
_UNITS = {"": 1, "K": KIB, "M": MIB, "G": GIB, "T": TIB}  # Paddle writes "MB" and means MiB


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, OSError | RuntimeError | SystemError) and _WRAPPED.search(str(error)) is not None


def ran_out_on_device(error: BaseException) -> bool:
    return _ON_DEVICE.search(str(error)) is not None


def requested_bytes(error: BaseException) -> int | None:
    match = _REQUEST.search(str(error))
    return round(float(match[1].rstrip(".")) * _UNITS[match[2].upper()]) if match else None
