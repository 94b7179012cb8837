"""What Windows says of its limits on memory, which psutil does not pass on, and the job object that `run` needs.

Windows promises no more memory than it can hold. So what runs out is committed memory, whether touched or not.
"""

import ctypes
import functools
from typing import Any

_EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
_LIMITS_EACH_PROCESS, _LIMITS_THE_JOB = 0x100, 0x200  # JOB_OBJECT_LIMIT_PROCESS_MEMORY and _JOB_MEMORY
_LEAVES_CHILDREN_OUT, _KILLS_ON_CLOSE = 0x1000, 0x2000  # JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK and _KILL_ON_JOB_CLOSE
_RIGHTS_TO_ASSIGN = 0x101  # PROCESS_SET_QUOTA and PROCESS_TERMINATE


class _MemoryStatus(ctypes.Structure):
    """`MEMORYSTATUSEX`, which calls the commit limit "the page file"."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit_limit", ctypes.c_uint64),
        ("left_to_commit", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


class _JobLimits(ctypes.Structure):
    """`JOBOBJECT_EXTENDED_LIMIT_INFORMATION`."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_sets", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("classes", ctypes.c_uint32 * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("process_bytes", ctypes.c_size_t),
        ("job_bytes", ctypes.c_size_t),
        ("peaks", ctypes.c_size_t * 2),
    )


@functools.cache
def _kernel() -> Any:
    """Load a copy of our own, since the program shares the types of the functions in `ctypes.windll`."""
    kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
    kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
    return kernel


def commit_limit() -> tuple[int, int] | None:
    """Return the bytes that physical memory and the paging files can hold now, and those that are committed."""
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    if not _kernel().GlobalMemoryStatusEx(ctypes.byref(status)):
        return None
    return status.commit_limit, status.commit_limit - status.left_to_commit


def job_limit() -> int | None:
    """Return the bytes that this process's job object lets it commit. Of nested jobs, only the innermost tells."""
    limits = _own_job()
    sizes = {_LIMITS_EACH_PROCESS: limits.process_bytes, _LIMITS_THE_JOB: limits.job_bytes}
    return min((size for flag, size in sizes.items() if limits.flags & flag), default=None)


def _own_job() -> _JobLimits:
    """Outside any job the call fails, and leaves all limits off."""
    limits = _JobLimits()
    _kernel().QueryInformationJobObject(None, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits), None)
    return limits


def end_with_this_process(pid: int) -> None:
    """Have Windows end a child when this process ends, however that happens. The child's own children go on."""
    kernel, outer = _kernel(), _own_job()
    limits = _JobLimits(process_bytes=outer.process_bytes, job_bytes=outer.job_bytes)  # the new job would hide these
    limits.flags = outer.flags & (_LIMITS_EACH_PROCESS | _LIMITS_THE_JOB) | _KILLS_ON_CLOSE | _LEAVES_CHILDREN_OUT
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # it stays open until this process ends
    child = ctypes.c_void_p(kernel.OpenProcess(_RIGHTS_TO_ASSIGN, False, pid))
    if job and child:
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, child)
        kernel.CloseHandle(child)
