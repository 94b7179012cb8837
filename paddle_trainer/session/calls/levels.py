"""Keeps the process's memory after some of its calls: a few hundred readings, however many calls there are."""

import sys

from msgspec.structs import replace

from paddle_trainer.capture.recorder import Recorder, get_recorder
from paddle_trainer.compat.device import Device
from paddle_trainer.host.heap import open_heap_gauge
from paddle_trainer.host.limits import own_memory
from paddle_trainer.session.calls.predictors import PredictorTotals
from paddle_trainer.trace.records import Level
from paddle_trainer.units import KIB

_MOST_LEVELS = 384
_NOTABLE_RISE = 256 * KIB
_FINEST = 32  # readings for each doubling of the distance from the nearer end


class Levels:
    """The readings lie closest together at both ends: a cache fills in the first calls, and a leak may begin late."""

    def __init__(self, recorder: Recorder) -> None:
        self.all: list[Level] = []
        self.is_rising = False
        self.highest = 0  # of resident memory and tensors together
        self._recorder = recorder
        self._host = get_recorder(Device("cpu"))
        self._heap = open_heap_gauge()
        self._resident = recorder.process.open(may_reset=True)
        self._rss_peak = self._tensor_peak = self._need = 0  # since the last reading
        self._rss = self._call_peak = 0
        self.take_resident()

    def note_call(self, tensor_peak: int, need: int) -> None:
        self._call_peak = tensor_peak
        if tensor_peak > self._tensor_peak:
            self._tensor_peak = tensor_peak
        if need > self._need:
            self._need = need

    def take_resident(self) -> int | None:
        """Read resident memory, and return its peak since the call before."""
        if self._resident is None:
            return None
        self._rss, peak = self._recorder.process.meter.restart(self._resident)
        self._rss_peak = max(self._rss_peak, peak)
        return peak

    def read(self, at: int, predictors: list[PredictorTotals], copies: int) -> None:
        """Add a level, just after `take_resident`."""
        heap = self._heap.level(self._heap.read()) if self._heap else None
        level = Level(
            calls=sum(each.calls for each in predictors),
            at=at,
            rss=self._rss,
            rss_peak=self._rss_peak,
            mapped=own_memory().mapped,
            tensors=self._recorder.live_bytes() or 0,
            tensor_peak=self._tensor_peak,
            need=self._need,
            call_peak=self._call_peak,
            reserved=self._recorder.reserved_bytes(),
            host_tensors=self._host.live_bytes() or 0,
            heap_used=heap.used if heap else None,
            heap_free=heap.free if heap else None,
            python_objects=sys.getallocatedblocks(),
            shapes=sum(each.distinct_shapes for each in predictors),
            kept_by_shapes=sum(each.kept_by_shapes for each in predictors),
            kept_by_repeats=sum(each.kept_by_repeats for each in predictors),
            copies=copies,
        )
        self._rss_peak = self._tensor_peak = self._need = 0
        self.is_rising = level.rss + level.tensors > self.highest + _NOTABLE_RISE
        self.highest = max(self.highest, level.rss + level.tensors)
        levels = [*self.all, level]
        fineness = _FINEST
        while len(levels) > _MOST_LEVELS:
            levels = thin(levels, fineness)
            fineness = fineness * 3 // 4
        self.all = levels

    def close(self) -> None:
        if self._resident:
            self._recorder.process.close(self._resident)
            self._resident = None


def thin(levels: list[Level], fineness: int) -> list[Level]:
    """Drop the readings that lie too close to the one before. The next takes over their peaks."""
    last = levels[-1].calls
    kept = [levels[0]]
    dropped = None
    for level in levels[1:]:
        merged = _with_peaks_of(dropped, level) if dropped else level
        dropped = None
        if fineness * (level.calls - kept[-1].calls) >= min(level.calls, last - level.calls):
            kept.append(merged)
        else:
            dropped = merged
    return kept


def _with_peaks_of(earlier: Level, level: Level) -> Level:
    return replace(
        level,
        rss_peak=max(earlier.rss_peak, level.rss_peak),
        tensor_peak=max(earlier.tensor_peak, level.tensor_peak),
        need=max(earlier.need, level.need),
    )
