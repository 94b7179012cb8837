"""This process and what it starts: whether it still runs, what its loader's workers hold, and background threads."""

import contextlib
import multiprocessing.process
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from paddle_trainer.host.limits import Cgroup, own_cgroups, read_counters
from paddle_trainer.log import harmless
from paddle_trainer.runtime.descriptors import kernel_files
from paddle_trainer.runtime.threads import hide_again, start_hidden_thread
from paddle_trainer.trace.records import Process
from paddle_trainer.units import KIB, SECOND

_SECONDS_TO_START = 10


def this_process() -> Process:
    cgroups = own_cgroups()
    return Process(
        host=socket.gethostname(),
        pid=os.getpid(),
        started=_start_time(os.getpid()),
        boot=_boot_id(),
        pid_namespace=_pid_namespace(),
        cgroup=str(cgroups[0].folder) if cgroups else None,
        cgroup_oom_kills=cgroups[0].oom_kills() if cgroups else None,
        host_oom_kills=_host_oom_kills(),
        namespace_started=_namespace_start(),
        cgroup_inode=_inode(cgroups[0].folder) if cgroups else None,
        thread=threading.get_ident(),
    )


def is_running(process: Process) -> bool | None:
    """None when that cannot be told from here: on another host, in another container, or hidden from this user."""
    if not _is_visible(process):
        return None
    if _has_restarted(process):  # a namespace's number is reused only once all its processes are gone
        return False
    try:
        return (
            psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE and _start_time(process.pid) == process.started
        )
    except psutil.AccessDenied:
        return None
    except psutil.NoSuchProcess:
        return None if _is_hidden(process.pid) else False
    except (FileNotFoundError, ProcessLookupError, ValueError, OverflowError):
        return False


def _is_hidden(pid: int) -> bool:
    """Clusters mount /proc with `hidepid`, and psutil then takes other users' processes for ended."""
    if not psutil.LINUX or pid <= 0:
        return False
    try:
        os.kill(pid, 0)  # sends nothing
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True


def oom_kills_since_start(process: Process) -> tuple[int | None, int | None]:
    """Kills by the kernel in the process's cgroup, and on its whole host. The victim may have been another process."""
    if not _is_visible(process):
        return None, None
    folder = Path(process.cgroup) if process.cgroup and not _has_restarted(process) else None
    in_cgroup = Cgroup(folder).oom_kills() if folder and process.cgroup_inode in (None, _inode(folder)) else None
    return _rise(process.cgroup_oom_kills, in_cgroup), _rise(process.host_oom_kills, _host_oom_kills())


def _rise(before: int | None, now: int | None) -> int | None:
    """A counter that fell is another one."""
    return None if before is None or now is None or now < before else now - before


def _has_restarted(process: Process) -> bool:
    now = _namespace_start()
    return None not in (now, process.namespace_started) and now != process.namespace_started


def _namespace_start() -> int | None:
    try:
        return _start_time(1) if psutil.LINUX else None
    except OSError:
        return None


def _inode(folder: Path) -> int | None:
    try:
        return folder.stat().st_ino
    except (OSError, ValueError):
        return None


def _is_visible(process: Process) -> bool:
    return (process.host, process.boot, process.pid_namespace) == (socket.gethostname(), _boot_id(), _pid_namespace())


def _start_time(pid: int) -> int:
    if not psutil.LINUX:
        return round(psutil.Process(pid).create_time() * SECOND)
    # psutil adds the boot time, which moves whenever the clock is set.
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[19]) * SECOND // os.sysconf("SC_CLK_TCK")


def _boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def _pid_namespace() -> str | None:
    try:
        return str(Path("/proc/self/ns/pid").readlink())
    except OSError:
        return None


def _host_oom_kills() -> int | None:
    return read_counters(Path("/proc/vmstat")).get("oom_kill")


def measure_workers() -> tuple[int, int] | None:
    """The bytes that they add, and their number. None if there are no workers now."""
    workers = _forks()
    if not workers:
        return None
    own = _rollup(psutil.Process())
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


def worker_ids() -> list[int]:
    return [worker.pid for worker in _forks()]


def _forks() -> list[psutil.Process]:
    """Paddle forks its workers, so they keep our command line. Programs that the script started do not."""
    forks = []
    for pid in _started_by_multiprocessing():
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
            if child.cmdline() == psutil.Process().cmdline() and child.ppid() == os.getpid():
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


class Ticker:
    """Calls `tick` every so many seconds, in a hidden thread."""

    def __init__(self, seconds: float, tick: Callable[[], object]) -> None:
        self.native_id = 0
        self._seconds, self._tick, self._process = seconds, harmless(tick), os.getpid()
        self._started, self._stopping, self._stopped = threading.Event(), threading.Event(), threading.Event()
        start_hidden_thread(self._run)
        kernel_files.keep_open_for(self)
        self._started.wait(_SECONDS_TO_START)  # it never does if memory has run out

    def _run(self) -> None:
        self.native_id = threading.get_native_id()
        self._started.set()
        try:
            while not self._stopping.wait(self._seconds):
                self._tick()
                hide_again()
        finally:
            hide_again()
            self._stopped.set()

    def stop(self) -> None:
        if os.getpid() != self._process:  # a forked child has no such thread
            return
        self._stopping.set()
        if self.native_id not in (0, threading.get_native_id()):
            self._stopped.wait()
        kernel_files.release(self)
