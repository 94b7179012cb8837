"""What the loader's workers add to this process's memory. Summing their RSS would count shared pages many times."""

import contextlib
import multiprocessing.process
from pathlib import Path

import psutil

from paddle_trainer.host.cgroup import read_counters
from paddle_trainer.units import KIB


def measure_workers() -> tuple[int, int] | None:
    """The bytes that they add, and their number. None if there are no workers now."""
    parent = psutil.Process()
    workers = _forks_of(parent)
    if not workers:
        return None
    own = _rollup(parent)
    if "Pss_Anon" not in own:
        return _private_bytes(workers), len(workers)
    rollups = [rollup for rollup in map(_rollup, workers) if rollup]
    if len(rollups) < len(workers):  # one left while we read, and the others' shares moved
        return None
    # The family's anonymous pages, each counted once, less those that this process's RSS already holds.
    added = own["Pss_Anon"] - own["Anonymous"] + sum(rollup["Pss_Anon"] + rollup["Pss_Shmem"] for rollup in rollups)
    # That reads low if this process is itself a fork, and shares pages with its own parent.
    private = sum(rollup["Private_Dirty"] for rollup in rollups)
    return max(added, private) * KIB, len(workers)


def _forks_of(parent: psutil.Process) -> list[psutil.Process]:
    """Paddle forks its workers, so they keep our command line. Programs that the script started do not."""
    command = parent.cmdline()
    forks = []
    for pid in _started_by_multiprocessing():
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
            if child.cmdline() == command and child.ppid() == parent.pid:
                forks.append(child)
    return forks


def _started_by_multiprocessing() -> list[int]:
    """psutil's `children` reads every process of the host, and fails where /proc hides one. `active_children` would
    reap a dead worker before Paddle has seen why it died."""
    return [child.pid for child in tuple(multiprocessing.process._children)]  # type: ignore[attr-defined]


def _rollup(process: psutil.Process) -> dict[str, int]:
    return read_counters(Path(f"/proc/{process.pid}/smaps_rollup"))


def _private_bytes(workers: list[psutil.Process]) -> int:
    """For kernels before 5.3. It misses pages that only the workers share."""
    total = 0
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            total += worker.memory_full_info().uss
    return total
