"""The memory controller of cgroup v1 and v2, which psutil knows nothing of."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_NO_LIMIT = 1 << 60  # v1 writes "no limit" as a number near 2**63


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except (OSError, ValueError):  # the path may come from a trace, and hold a null byte
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """A kernel file of "name value" lines. Empty if it cannot be read."""
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _first_number(folder: Path, *names: str) -> int | None:
    texts = (_read(folder / name).strip() for name in names)
    return next((int(text) for text in texts if text.isdigit()), None)


@dataclass(frozen=True)
class Cgroup:
    folder: Path

    def limit(self) -> int | None:
        limit = _first_number(self.folder, "memory.max", "memory.limit_in_bytes")
        return limit if limit is not None and limit < _NO_LIMIT else None

    def used(self) -> int | None:
        """Without the file cache, which the kernel drops before it kills anything."""
        charged = _first_number(self.folder, "memory.current", "memory.usage_in_bytes")
        if charged is None:
            return None
        stat = read_counters(self.folder / "memory.stat")
        return charged - sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))

    def oom_kills(self) -> int | None:
        counters = read_counters(self.folder / "memory.events") or read_counters(self.folder / "memory.oom_control")
        return counters.get("oom_kill")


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
