"""Holds memory in use against the limits."""

from collections.abc import Iterable

from paddle_trainer.analysis.figures import DEVICE, Headroom
from paddle_trainer.trace.records import Limit


def tightest(limits: Iterable[Limit], *, on_device: bool) -> Limit | None:
    """Return the limit that leaves this process least, of the device's or of the host's."""
    matching = (limit for limit in limits if (limit.kind == DEVICE) == on_device)
    return min(matching, key=lambda limit: limit.bytes - limit.taken, default=None)


def ceiling(limits: Iterable[Limit], *, on_device: bool) -> int | None:
    """Return the most that this process could have held under the tightest of the limits."""
    limit = tightest(limits, on_device=on_device)
    if limit is None:
        return None
    return limit.bytes - limit.taken


def headroom_under(limit: Limit | None, own: int | None) -> Headroom | None:
    """Return what is free while this process holds `own` bytes, if both figures are known."""
    if limit is None or own is None:
        return None
    free = max(limit.bytes - limit.taken - own, 0)
    return Headroom(kind=limit.kind, limit_bytes=limit.bytes, own_bytes=own, taken_bytes=limit.taken, free_bytes=free)


class LeastRoom:
    """Keeps the least headroom under each limit. What others take changes, so a peak meets the limits of its time."""

    def __init__(self, limits: list[Limit]) -> None:
        self.limits = limits
        self._least: dict[str, Headroom] = {}

    def observe(self, rss: int | None, reserved: int | None) -> None:
        for limit in self.limits:
            self.observe_under(limit, reserved if limit.kind == DEVICE else rss)

    def observe_under(self, limit: Limit, own: int | None) -> None:
        room, least = headroom_under(limit, own or None), self._least.get(limit.kind)
        if room and (least is None or limit.bytes - limit.taken - room.own_bytes < least.free_bytes):
            self._least[limit.kind] = room

    def headroom(self) -> list[Headroom]:
        return sorted(self._least.values(), key=lambda room: (room.kind != DEVICE, room.free_bytes))
