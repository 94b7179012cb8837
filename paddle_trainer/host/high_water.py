"""Keeps the process's own peak true, although exact peaks take a reset of the kernel's high-water mark.

`getrusage` and `/usr/bin/time` both read that mark. So it is put back when measuring pauses and when the process ends,
and in between `resource.getrusage` answers with the highest that we have erased.
"""

import atexit
import contextlib
import ctypes
import functools
import io
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path

from paddle_trainer.host.limits import own_memory, read_counters
from paddle_trainer.log import harmless
from paddle_trainer.runtime.exits import before_os_exit, replace_everywhere
from paddle_trainer.runtime.threads import when_forked
from paddle_trainer.units import KIB, MIB

_PIECE = 4 * MIB
_REST_PER_SECOND_OF_WORK = 50  # a GiB takes about 0.1 s, and a service may pause after each of its predictions
_MAP_FAILED = ctypes.c_void_p(-1).value


class _ErasedPeak:
    def __init__(self) -> None:
        self.bytes = 0
        self._mark_put_back = 0  # it may be a little high, which must not add up from one time to the next
        self._is_guarded = False
        self._next_time = 0.0

    def guard(self) -> None:
        """Call it before the first reset. It holds for good."""
        if not self._is_guarded:
            self._is_guarded = True
            self._answer_for_getrusage()
            atexit.register(self.put_back)
            before_os_exit(lambda _: self.put_back())

    def note(self, mark: int) -> None:
        """The mark is about to be reset."""
        if mark > self.bytes and mark != self._mark_put_back:
            self.bytes = mark

    def _answer_for_getrusage(self) -> None:
        import resource

        original = resource.getrusage

        def getrusage(who: int, /) -> resource.struct_rusage:
            usage = original(who)
            if who == resource.RUSAGE_CHILDREN:
                return usage
            user, system, peak, *others = usage
            return resource.struct_rusage((user, system, max(peak, self.bytes // KIB), *others))

        replace_everywhere(original, getrusage)

    def put_back_if_rested(self) -> None:
        began = time.monotonic()
        if began >= self._next_time:
            self.put_back()
            self._next_time = began + (time.monotonic() - began) * _REST_PER_SECOND_OF_WORK

    @harmless
    def put_back(self) -> None:
        if self.bytes and self.bytes > _mark():
            with contextlib.suppress(OSError):
                _seem_resident(self.bytes - own_memory().resident)
            self._mark_put_back = _mark()


def _mark() -> int:
    return read_counters(Path("/proc/self/status")).get("VmHWM", 0) * KIB


def _seem_resident(size: int) -> None:
    """Raise the mark with next to no memory: the kernel counts one small file again for each place that maps it."""
    with io.FileIO(os.memfd_create("paddle-trainer-peak"), "w") as file, contextlib.ExitStack() as mappings:
        file.write(bytes(_PIECE))
        for start in range(0, size, _PIECE):
            mappings.enter_context(_mapped(file.fileno(), min(_PIECE, size - start)))


@contextlib.contextmanager
def _mapped(descriptor: int, size: int) -> Iterator[None]:
    """Python's own `mmap` would take a descriptor for each."""
    libc = _libc()
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, descriptor, 0)
    if address == _MAP_FAILED:
        # no message: it is caught, and never shown
        raise OSError("The process has no more address space")
    try:
        yield
    finally:
        libc.munmap(address, size)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc


erased_peak = _ErasedPeak()


@when_forked
def _start_afresh() -> None:
    """A child's mark starts at its size."""
    erased_peak.bytes = 0
