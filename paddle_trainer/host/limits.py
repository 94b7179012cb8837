"""The limits on this process's host memory."""

import functools
import sys

import psutil

from paddle_trainer.host.cgroup import Cgroup, own_cgroups
from paddle_trainer.trace.records import Limit


def host_limits() -> list[Limit]:
    """Every limit that applies, the one with the least room first."""
    own = psutil.Process().memory_info()
    machine = psutil.virtual_memory()
    found = [("physical", machine.total, machine.total - machine.available)]
    for cgroup in _limited_cgroups():
        if limit := cgroup.limit():
            found.append(("cgroup", limit, cgroup.used() or 0))
    if sys.platform == "linux":  # elsewhere these are absent or not enforced
        import resource

        for kind, name, used in (
            ("rlimit_as", resource.RLIMIT_AS, own.vms),
            ("rlimit_data", resource.RLIMIT_DATA, own.data),
        ):
            if (limit := resource.getrlimit(name)[0]) != resource.RLIM_INFINITY:
                found.append((kind, limit, used))
    # `taken` is negative where resident pages do not count against a limit, as shared libraries do not.
    limits = [Limit(kind=kind, bytes=size, taken=used - own.rss) for kind, size, used in found]
    return sorted(limits, key=lambda limit: limit.bytes - limit.taken)


@functools.cache
def _limited_cgroups() -> list[Cgroup]:
    return [cgroup for cgroup in own_cgroups() if cgroup.limit()]
