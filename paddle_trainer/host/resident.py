"""Two gauges of this process's resident memory: the kernel's high-water mark, and a sampler for everywhere else."""

import ctypes
import functools
import mmap
import os
import sys
import threading
from pathlib import Path

import psutil

from paddle_trainer.host.processes import Ticker
from paddle_trainer.units import KIB, MIB

# Of so many bytes that come and go, a host may lose as much again: malloc keeps small blocks in a heap that only grows.
HEAP_BYTES = 512 * MIB

_SELF_TEST_BYTES = 6 * MIB
_SAMPLE_SECONDS = 0.005
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_process = functools.cache(psutil.Process)


def resident_bytes() -> int:
    return int(_process(os.getpid()).memory_info().rss)


def trim_heap() -> None:
    """Gives the system back what glibc's malloc has kept of freed blocks. Other C libraries keep little."""
    if _malloc_trim:
        _malloc_trim(0)


class KernelResident:
    """Linux keeps the peak in VmHWM, and resets it when "5" is written to clear_refs."""

    resets = True
    earlier_peak = 0

    def __init__(self) -> None:
        self._status = Path("/proc/self/status").open("rb", buffering=0)  # noqa: SIM115 - reopening is slow
        try:
            self._clear_refs = Path("/proc/self/clear_refs").open("wb", buffering=0)  # noqa: SIM115
        except OSError:
            self._status.close()
            raise

    def take(self) -> tuple[int, int]:
        status = os.pread(self._status.fileno(), 4 * KIB, 0)
        start = status.index(b"VmHWM:")
        _, peak, _, _, current, _ = status[start : start + 96].split(maxsplit=5)
        self._clear_refs.write(b"5")
        return int(current) * KIB, int(peak) * KIB

    def works(self) -> bool:
        """Make a spike, and see the mark catch it and then forget it. Sandboxes accept the write and do nothing."""
        _, self.earlier_peak = self.take()
        with mmap.mmap(-1, _SELF_TEST_BYTES) as spike:
            spike[:: mmap.PAGESIZE] = b"x" * (_SELF_TEST_BYTES // mmap.PAGESIZE)
        _, with_spike = self.take()
        _, without = self.take()
        return with_spike - without > _SELF_TEST_BYTES // 2

    def close(self) -> None:
        self._status.close()
        self._clear_refs.close()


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
        self._process = psutil.Process()
        self._lock = threading.Lock()
        self._peak = 0
        self._lifetime_peak = self.earlier_peak = lifetime_peak_bytes()
        self._ticker = Ticker("sampler", _SAMPLE_SECONDS, self._sample)

    def _sample(self) -> int:
        with self._lock:
            current = int(self._process.memory_info().rss)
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
