"""How close a rank came to each of its limits."""

from collections.abc import Iterable

from paddle_trainer.analysis.figures import Headroom
from paddle_trainer.trace.records import Limit

DEVICE = "device"
_NAMES = {
    DEVICE: "device memory",
    "physical": "physical memory",
    "cgroup": "cgroup limit",
    "rlimit_as": "address space (ulimit -v)",
    "rlimit_data": "data limit (ulimit -d)",
}


def limit_name(kind: str) -> str:
    return _NAMES.get(kind, kind)


def headroom_under(limit: Limit, own: int) -> Headroom:
    free = max(limit.bytes - limit.taken - own, 0)
    return Headroom(kind=limit.kind, limit_bytes=limit.bytes, own_bytes=own, taken_bytes=limit.taken, free_bytes=free)


def tightest(limits: Iterable[Limit], *, on_device: bool) -> Limit | None:
    matching = (limit for limit in limits if (limit.kind == DEVICE) == on_device)
    return min(matching, key=lambda limit: limit.bytes - limit.taken, default=None)


def ceiling(limits: Iterable[Limit], *, on_device: bool) -> int | None:
    """The most that this process could have held under the tightest of the limits."""
    limit = tightest(limits, on_device=on_device)
    return limit.bytes - limit.taken if limit else None


class LeastRoom:
    """What others take of a limit changes, so each peak is held against the limits as they were last read."""

    def __init__(self, limits: list[Limit]) -> None:
        self.limits = limits
        self._least: dict[str, Headroom] = {}

    def observe(self, rss: int | None, reserved: int | None) -> None:
        for limit in self.limits:
            if own := reserved if limit.kind == DEVICE else rss:
                self.observe_under(limit, own)

    def observe_under(self, limit: Limit, own: int) -> None:
        least = self._least.get(limit.kind)
        if least is None or limit.bytes - limit.taken - own < least.free_bytes:
            self._least[limit.kind] = headroom_under(limit, own)

    def headroom(self) -> list[Headroom]:
        return sorted(self._least.values(), key=lambda room: (room.kind != DEVICE, room.free_bytes))
