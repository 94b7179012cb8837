"""Gives any number of overlapping stretches of time their own peak, from a counter that keeps only one."""

import threading
from typing import Protocol

from paddle_trainer.trace.records import Usage


class Gauge(Protocol):
    def take(self) -> tuple[int, int]:
        """The bytes now, and their peak since the call before."""


class Level:
    """One counter over one stretch of time. `end` and `peak` are final once the meter has closed it."""

    __slots__ = ("end", "peak", "start")

    def __init__(self, start: int) -> None:
        self.start = self.end = self.peak = start

    def usage(self) -> Usage:
        return Usage(self.end, self.peak)


class Meter:
    """A stack of open levels.

    Each reading goes to the newest level, and a level that closes hands its peak to the one below. So a level's
    peak is the highest of itself and all above it, and levels may close in any order.
    """

    def __init__(self, gauge: Gauge, earlier_peak: int = 0) -> None:
        self.gauge = gauge
        self.lifetime = Level(earlier_peak)
        self._open = [self.lifetime]
        self._lock = threading.RLock()

    @property
    def is_idle(self) -> bool:
        return len(self._open) == 1

    @property
    def peak_so_far(self) -> int:
        """The lifetime peak up to the last reading."""
        return max(level.peak for level in self._open)

    def open(self) -> Level:
        with self._lock:
            level = Level(self._read())
            self._open.append(level)
            return level

    def refresh(self, level: Level) -> Level:
        """Bring an open level up to now."""
        with self._lock:
            level.end = self._read()
            level.peak = max(above.peak for above in self._open[self._open.index(level) :])
            return level

    def close(self, level: Level) -> None:
        with self._lock:
            try:
                self.refresh(level)
            finally:
                index = self._open.index(level)
                below = self._open[index - 1]
                below.peak = max(below.peak, level.peak)
                del self._open[index]

    def switch(self, level: Level) -> Level:
        """Close a level and open the next on one reading."""
        with self._lock:
            stack = self._open
            if stack[-1] is not level:
                self.close(level)
                stack.append(Level(level.end))
                return stack[-1]
            level.end, peak = self.gauge.take()
            if peak > level.peak:
                level.peak = peak
            if level.peak > stack[-2].peak:
                stack[-2].peak = level.peak
            following = stack[-1] = Level(level.end)
            return following

    def poll(self) -> None:
        with self._lock:
            self._read()

    def _read(self) -> int:
        current, peak = self.gauge.take()
        newest = self._open[-1]
        if peak > newest.peak:
            newest.peak = peak
        return current
