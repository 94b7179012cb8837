"""Identifies a process well enough to ask later whether it still runs, and whether the kernel killed anything."""

import os
import socket
from pathlib import Path

import psutil

from paddle_trainer.host.cgroup import Cgroup, own_cgroups, read_counters
from paddle_trainer.trace.records import Process
from paddle_trainer.units import SECOND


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
    )


def is_running(process: Process) -> bool | None:
    """None when that cannot be told from here: on another host, in another container, or hidden from this user."""
    if not _is_visible(process):
        return None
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
    in_cgroup = Cgroup(Path(process.cgroup)).oom_kills() if process.cgroup else None
    return _rise(process.cgroup_oom_kills, in_cgroup), _rise(process.host_oom_kills, _host_oom_kills())


def _rise(before: int | None, now: int | None) -> int | None:
    return None if before is None or now is None else max(now - before, 0)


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
