"""The limits on this process's host memory, with those of cgroups and of Windows, which psutil knows nothing of."""

import functools
import mmap
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from paddle_trainer.host import windows
from paddle_trainer.runtime.descriptors import kernel_files
from paddle_trainer.trace.records import Limit
from paddle_trainer.units import KIB

_CACHES = ("active_file", "inactive_file", "slab_reclaimable")
_STATM, _MEMINFO = Path("/proc/self/statm"), Path("/proc/meminfo")
_NO_LIMIT = 1 << 60  # v1 writes "no limit" as a number near 2**63


class OwnMemory(NamedTuple):
    resident: int
    mapped: int  # on Windows, committed
    data: int

    def against(self, rlimit: str) -> int:
        """Return what counts against one of `rlimits`."""
        return self.mapped if rlimit == "rlimit_as" else self.data


def own_memory() -> OwnMemory:
    """This process's bytes now."""
    if sys.platform != "linux":
        memory = psutil.Process().memory_info()
        return OwnMemory(memory.rss, memory.vms, 0)
    pages = kernel_files.read(_STATM).split()
    mapped, resident, _, _, _, data, _ = (int(count) * mmap.PAGESIZE for count in pages)
    return OwnMemory(resident, mapped, data)


def _physical_memory() -> tuple[int, int]:
    """The machine's bytes, and those of them that are in use."""
    counters = _counters(kernel_files.read(_MEMINFO)) if sys.platform == "linux" else {}
    if counters.get("MemAvailable"):
        return counters["MemTotal"] * KIB, max(counters["MemTotal"] - counters["MemAvailable"], 0) * KIB
    machine = psutil.virtual_memory()
    return machine.total, machine.total - machine.available


def rlimits() -> dict[str, int]:
    """The limits that `ulimit -v` and `ulimit -d` have set, by kind. Only Linux enforces them."""
    if sys.platform != "linux":
        return {}
    import resource

    names = {"rlimit_as": resource.RLIMIT_AS, "rlimit_data": resource.RLIMIT_DATA}
    limits = {kind: resource.getrlimit(name)[0] for kind, name in names.items()}
    return {kind: limit for kind, limit in limits.items() if limit != resource.RLIM_INFINITY}


def host_limits() -> list[Limit]:
    """Every limit that applies, the one with the least room first."""
    own = own_memory()
    found = [("physical", *_physical_memory())]
    for cgroup in _limited_cgroups():
        limit = cgroup.limit()
        if limit:
            found.append(("cgroup", limit, cgroup.used() or 0))
    found += [(kind, limit, own.against(kind)) for kind, limit in rlimits().items()]
    if sys.platform == "win32":
        found += _windows_limits(own)
    # `taken` is negative where resident pages do not count against a limit, as shared libraries do not.
    limits = [Limit(kind=kind, bytes=size, taken=used - own.resident) for kind, size, used in found]
    return sorted(limits, key=lambda limit: limit.bytes - limit.taken)


def _windows_limits(own: OwnMemory) -> list[tuple[str, int, int]]:
    found = []
    commit, job = windows.commit_limit(), windows.job_limit()
    if commit:
        found.append(("commit", *commit))
    if job:
        found.append(("job_object", job, own.mapped))  # Windows does not tell what the job's other processes hold
    return found


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except (OSError, ValueError):  # the path may come from a trace, and hold a null byte
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """A kernel file of "name value" lines. Empty if it cannot be read."""
    return _counters(_read(path))


def _counters(text: str) -> dict[str, int]:
    rows = (line.split() for line in text.splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _first_number(folder: Path, *names: str) -> int | None:
    texts = (kernel_files.read(folder / name).strip() for name in names)
    return next((int(text) for text in texts if text.isdigit()), None)


@dataclass(frozen=True)
class Cgroup:
    folder: Path

    def limit(self) -> int | None:
        """Past `memory.high` a job crawls. v1 tells of limits on ancestors, which a container cannot see."""
        limits = [_first_number(self.folder, name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits.append(self._stat().get("hierarchical_memory_limit"))
        return min((limit for limit in limits if limit is not None and limit < _NO_LIMIT), default=None)

    def used(self) -> int | None:
        """Without the kernel's caches, which it drops before it kills anything."""
        charged = _first_number(self.folder, "memory.current", "memory.usage_in_bytes")
        if charged is None:
            return None
        stat = self._stat()
        return charged - sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in _CACHES)

    def _stat(self) -> dict[str, int]:
        return _counters(kernel_files.read(self.folder / "memory.stat"))

    def oom_kills(self) -> int | None:
        counters = read_counters(self.folder / "memory.events") or read_counters(self.folder / "memory.oom_control")
        return counters.get("oom_kill")


@functools.cache
def _limited_cgroups() -> list[Cgroup]:
    return [cgroup for cgroup in own_cgroups() if cgroup.limit()]


def own_cgroups(proc: Path = Path("/proc/self")) -> list[Cgroup]:
    """This process's memory cgroup, then each visible ancestor: a limit on any of them applies."""
    paths = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    filesystem = "cgroup" if "cgroup" in paths else "cgroup2"  # on a hybrid system, memory stays with v1
    mount = _find_mount(proc, filesystem)
    if mount is None or filesystem not in paths:
        return []
    root, mount_point = mount
    own = paths[filesystem]
    # A container sees its own group at the mount point, whatever the host calls it.
    inside = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else PurePosixPath()
    return [Cgroup(mount_point / part) for part in (inside, *inside.parents)]


def _find_mount(proc: Path, filesystem: str) -> tuple[str, Path] | None:
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind == filesystem and (kind == "cgroup2" or "memory" in options.split(",")):
            root, mount_point = (field.replace("\\040", " ") for field in mount.split()[3:5])
            return root, Path(mount_point)
    return None
