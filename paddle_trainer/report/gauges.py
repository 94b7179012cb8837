"""Shows a live run's memory: its size against the limit in words, and its course as a sparkline."""

from collections.abc import Iterator
from typing import NamedTuple

from paddle_trainer.analysis.figures import DEVICE, Headroom, Summary
from paddle_trainer.analysis.following import FollowedRank
from paddle_trainer.analysis.following_calls import MemoryReading, memory_readings, peaks_in_equal_times
from paddle_trainer.analysis.wording.phrases import limit_name
from paddle_trainer.language import tr
from paddle_trainer.report.screen import Screen
from paddle_trainer.units import format_bytes

_CELLS = 50
_LEVELS, _PLAIN_LEVELS = "▁▂▃▄▅▆▇█", "_.-:=+*#"


class MemoryGauge(NamedTuple):
    """The memory that counts against one limit: reserved on a device, or resident on the host."""

    words: str
    peaks: list[int]  # one for each cell
    full: int | None = None  # the size that fills a cell, if that is not the highest

    def sparkline(self, screen: Screen) -> str:
        if not self.peaks:
            return ""
        levels = _LEVELS
        if not screen.can_draw(_LEVELS):
            levels = _PLAIN_LEVELS
        full = self.full or max(*self.peaks, 1)
        cells = "".join(levels[min(max(size * len(levels) // full, 0), len(levels) - 1)] for size in self.peaks)
        return tr("{sparkline} peak {size:bytes}", sparkline=cells, size=max(self.peaks))


def step_gauges(rank: FollowedRank, summary: Summary) -> list[MemoryGauge]:
    """Show the memory that it trains in. A full cell is the limit."""
    room = _tightest_room(summary, on_device=rank.is_on_device)
    words = _describe(rank.memory_now(), summary, on_device=rank.is_on_device)
    peaks = list(map(max, equal_parts(rank.memory_over_time(), _CELLS)))
    return [MemoryGauge(words, peaks, _ceiling(room) if room else None)]


def call_gauges(rank: FollowedRank, summary: Summary) -> list[MemoryGauge]:
    """Show the device and the host. A full cell is the peak, since growth must show long before the limit is near."""
    calls, pulse = rank.digest.calls, rank.digest.pulse
    if calls is None:
        return []
    gauges = []
    for on_device in (True, False) if rank.is_on_device else (False,):
        readings = memory_readings(calls, on_device=on_device)
        if readings and pulse and pulse.at > readings[-1].at:  # both end now, though only the host is read anew
            size = readings[-1].size if on_device else pulse.rss
            readings.append(MemoryReading(pulse.at, size, size))
        if readings:
            words = _describe(readings[-1].size, summary, on_device=on_device)
            gauges.append(MemoryGauge(words, peaks_in_equal_times(readings, _CELLS)))
    return gauges


def equal_parts(items: list[int], most: int) -> Iterator[list[int]]:
    count = min(len(items), most)
    return (items[part * len(items) // count : (part + 1) * len(items) // count] for part in range(count))


def _tightest_room(summary: Summary, *, on_device: bool) -> Headroom | None:
    return next((room for room in summary.headroom if (room.kind == DEVICE) == on_device), None)


def _ceiling(room: Headroom) -> int:
    return max(room.limit_bytes - room.taken_bytes, 1)


def _describe(size: int | None, summary: Summary, *, on_device: bool) -> str:
    if not size:
        return ""
    if on_device:
        words = tr("{size} reserved", size=format_bytes(size))
    else:
        words = tr("{size} resident", size=format_bytes(size))
    room = _tightest_room(summary, on_device=on_device)
    if room:
        words = tr("{used} of {limit:bytes} ({kind})", used=words, limit=_ceiling(room), kind=limit_name(room.kind))
    if summary.world_size > 1:
        words = tr("{memory}, rank {rank}", memory=words, rank=summary.peak_rank)
    return words
