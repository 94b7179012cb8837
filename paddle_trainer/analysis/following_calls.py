"""Tells a live service's recent pace and its memory over time, from the records of its calls."""

from collections import deque
from typing import NamedTuple

from paddle_trainer.trace.records import Calls
from paddle_trainer.units import SECOND

RECENT_SECONDS = 10
_MOST_COUNTS = 64


class _CallCount(NamedTuple):
    at: int
    calls: int


class MemoryReading(NamedTuple):
    at: int
    size: int
    peak: int  # since the reading before


class CallRate:
    """Counts the calls between records. The levels stand in for the records from before it began to look."""

    def __init__(self) -> None:
        self._seen: deque[_CallCount] = deque(maxlen=_MOST_COUNTS)
        self._levels: list[_CallCount] = []

    def add(self, record: Calls) -> None:
        count = _CallCount(record.at, sum(predictor.calls for predictor in record.predictors))
        if count not in self._seen:
            self._seen.append(count)
        self._levels = [_CallCount(level.at, level.calls) for level in record.levels]

    def per_second(self) -> float | None:
        """Return the rate in the seconds up to the last call or, if calls are rarer, since the count before it."""
        if not self._seen:
            return None
        last = self._seen[-1]
        earlier = [count for count in (*self._levels, *self._seen) if count.calls < last.calls and count.at < last.at]
        if not earlier:
            return None
        recent = (count for count in earlier if last.at - count.at <= RECENT_SECONDS * SECOND)
        first = min(recent, default=max(earlier))
        return (last.calls - first.calls) * SECOND / (last.at - first.at)


def memory_readings(record: Calls, *, on_device: bool) -> list[MemoryReading]:
    """Return the memory that counts against a limit: reserved on the device, or resident on the host."""
    if not on_device:
        return [MemoryReading(level.at, level.rss, level.rss_peak) for level in record.levels if level.rss]
    return [
        MemoryReading(level.at, level.reserved, max(level.reserved, level.tensor_peak))
        for level in record.levels
        if level.reserved is not None
    ]


def peaks_in_equal_times(readings: list[MemoryReading], count: int) -> list[int]:
    """Cut the time into equal parts. One without a reading stays at the size of the last that there was."""
    start, length = readings[0].at, max(readings[-1].at - readings[0].at, 1)
    parts: list[list[MemoryReading]] = [[] for _ in range(count)]
    for reading in readings:
        parts[min(max((reading.at - start) * count // length, 0), count - 1)].append(reading)
    peaks, size = [], 0
    for part in parts:
        peaks.append(max((reading.peak for reading in part), default=size))
        if part:
            size = part[-1].size
    return peaks
