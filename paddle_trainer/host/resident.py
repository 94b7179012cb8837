"""Two gauges of this process's resident memory: the kernel's high-water mark, and a sampler for everywhere else."""

import ctypes
import mmap
import os
import sys
import threading
from pathlib import Path

import psutil

from paddle_trainer.host.high_water import erased_peak
from paddle_trainer.host.limits import own_memory
from paddle_trainer.host.processes import Ticker
from paddle_trainer.runtime.descriptors import Descriptor
from paddle_trainer.units import KIB, MIB

# Of so many bytes that come and go, a host may lose as much again: malloc keeps small blocks in a heap that only grows.
HEAP_BYTES = 512 * MIB

_SELF_TEST_BYTES = 6 * MIB
_SAMPLE_SECONDS = 0.005  # Windows may round it up to 0.016
_C_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None
_malloc_trim = getattr(_C_LIBRARY, "malloc_trim", None)
_M_MMAP_THRESHOLD = -3  # from malloc.h
_LARGE_BLOCK = 256 * KIB


def resident_bytes() -> int:
    return own_memory().resident


def trim_heap() -> None:
    """Gives the system back what glibc's malloc has kept of freed blocks. Other C libraries keep little."""
    if _malloc_trim:
        _malloc_trim(0)


def keep_large_blocks_out_of_the_heap() -> None:
    """From now on glibc maps each large block by itself. A hole in its heap would still count against an rlimit."""
    if _C_LIBRARY and _malloc_trim:
        _C_LIBRARY.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)


class KernelResident:
    """Linux keeps the peak in VmHWM, and resets it when "5" is written to clear_refs."""

    resets = True
    earlier_peak = 0

    def __init__(self) -> None:
        self._status = Descriptor(Path("/proc/self/status"), os.O_RDONLY, 0)
        try:
            self._clear_refs = Descriptor(Path("/proc/self/clear_refs"), os.O_WRONLY, 0)
        except OSError:
            self._status.close()
            raise
        erased_peak.guard()

    def take(self) -> tuple[int, int]:
        status = os.pread(self._status.number(), 4 * KIB, 0)
        start = status.index(b"VmHWM:")
        _, peak_text, _, _, current, _ = status[start : start + 96].split(maxsplit=5)
        peak = int(peak_text) * KIB
        erased_peak.note(peak)
        self._reset()
        return int(current) * KIB, peak

    def _reset(self) -> None:
        os.write(self._clear_refs.number(), b"5")

    def works(self) -> bool:
        """Make a spike, and see the mark catch it and then forget it. Sandboxes accept the write and do nothing."""
        self.take()
        self.earlier_peak = erased_peak.bytes
        with mmap.mmap(-1, _SELF_TEST_BYTES) as spike:
            spike[:: mmap.PAGESIZE] = b"x" * (_SELF_TEST_BYTES // mmap.PAGESIZE)
        _, with_spike = self.take()
        _, without = self.take()
        return with_spike - without > _SELF_TEST_BYTES // 2

    def close(self) -> None:
        self._status.close()
        self._clear_refs.close()
        erased_peak.put_back_if_rested()


def lifetime_peak_bytes() -> int:
    """The system's own peak for this process, as `/usr/bin/time` would give it."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


class SampledResident:
    """Misses a short spike, unless that spike is also the highest of the process's life."""

    resets = False

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._peak = 0
        self._lifetime_peak = self.earlier_peak = lifetime_peak_bytes()
        self._ticker = Ticker(_SAMPLE_SECONDS, self._sample)

    def _sample(self) -> int:
        with self._lock:
            current = resident_bytes()
            self._peak = max(self._peak, current)
        return current

    def take(self) -> tuple[int, int]:
        current = self._sample()
        lifetime_peak = lifetime_peak_bytes()
        with self._lock:
            peak, self._peak = self._peak, current
        if lifetime_peak > self._lifetime_peak:
            peak = max(peak, lifetime_peak)
        self._lifetime_peak = lifetime_peak
        return current, peak

    def close(self) -> None:
        self._ticker.stop()


def open_resident_gauge(*, may_reset: bool) -> KernelResident | SampledResident:
    return (may_reset and _working_kernel_gauge()) or SampledResident()


def _working_kernel_gauge() -> KernelResident | None:
    if sys.platform != "linux":
        return None
    try:
        gauge = KernelResident()
    except OSError:
        return None
    try:
        if gauge.works():
            return gauge
    except (OSError, ValueError):
        pass
    gauge.close()
    return None
