"""Sums up the steps since the last line of the training log."""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import add

from msgspec.structs import astuple

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.capture.timers import IN_STEP, SLOTS
from paddle_trainer.trace.records import SAMPLED, Phases, Step
from paddle_trainer.units import MIB, SECOND

_MOST_WAITING = 256


@dataclass
class _Sums:
    steps: int = 0
    timed_steps: int = 0  # those whose phases were timed
    wall: int = 0
    long_wait: int = 0  # for data. It is known for all steps, and so is no part of `times`.
    times: list[int] = field(default_factory=lambda: [0] * IN_STEP)
    peaks: list[int] = field(default_factory=list)
    tokens: int = 0
    inspected_tokens: int = 0  # of the steps whose padding was counted
    padding: int = 0
    is_merged: bool = False


class StepLogs:
    """Keeps the steps' records, and adds them up only when a line is due or many have gathered.

    Where a step `is_timed_later`, from the device's events, its time comes through `add_times`.
    """

    def __init__(self, *, is_timed_later: bool) -> None:
        self.in_stages = False  # a pipeline logs forward and backward both apart and together
        self._is_timed_later = is_timed_later
        self._waiting: list[Step] = []
        self._sums = _Sums()
        self._padding_share = 0.0  # the latest that is known

    def add(self, step: Step) -> None:
        self._waiting.append(step)
        if len(self._waiting) >= _MOST_WAITING:
            self._add_up()

    def add_times(self, times: Phases) -> None:
        spent = astuple(times)
        self._sums.timed_steps += 1
        self._sums.wall += sum(spent)
        self._sums.times = list(map(add, self._sums.times, spent))

    def _add_up(self) -> None:
        sums = self._sums
        steps, self._waiting = self._waiting, []
        for step in steps:
            sums.steps += 1
            sums.long_wait += step.long_wait
            sums.is_merged |= step.merged
            if step.times:
                self.add_times(step.times)
                sums.times[SLOTS["data"]] -= step.long_wait
            elif step.wall and not self._is_timed_later:
                sums.wall += step.wall
            if step.peaks:
                peaks = astuple(step.peaks)
                sums.peaks = list(map(max, peaks, sums.peaks or peaks))
            sums.tokens += step.tokens or 0
            if step.tokens and step.padding is not None:
                sums.inspected_tokens += step.tokens
                sums.padding += step.padding

    def take(self) -> dict[str, float]:
        """Give the figures for one line of the log, and start afresh."""
        self._add_up()
        sums, self._sums = self._sums, _Sums()
        if not sums.steps:
            return {}
        logs: dict[str, float] = {}
        if sums.timed_steps:
            sums.times[SLOTS["data"]] += sums.long_wait * sums.timed_steps // sums.steps
            for phase, spent in self._by_phase(sums, sums.times, sum).items():
                logs[f"{phase}_time"] = _seconds(spent / sums.timed_steps)
        logs["batch_time"] = _seconds(sums.wall / sums.steps)
        if sums.peaks:
            for phase, peak in self._by_phase(sums, sums.peaks, max).items():
                if phase != "data":
                    logs[f"{phase}_peak_mib"] = round(peak / MIB, 1)
        logs |= self._token_figures(sums)
        if sums.peaks and get_recorder().tensor_quality == SAMPLED:
            logs["phase_peaks_exact"] = 0
        return logs

    def _token_figures(self, sums: _Sums) -> dict[str, float]:
        figures = {}
        if sums.inspected_tokens:
            self._padding_share = sums.padding / sums.inspected_tokens
        if sums.tokens and sums.wall:
            figures["tokens_per_second"] = round(sums.tokens * (1 - self._padding_share) * SECOND / sums.wall, 1)
        if sums.inspected_tokens:
            figures["padding_share"] = round(self._padding_share, 3)
        return figures

    def _by_phase(self, sums: _Sums, values: list[int], combine: Callable[[list[int]], int]) -> dict[str, int]:
        data, forward, backward, optimizer, _ = values
        figures = {"data": data}
        if not sums.is_merged:
            figures |= {"forward": forward, "backward": backward}
        if sums.is_merged or self.in_stages:
            figures["forward_backward"] = combine([forward, backward])
        figures["optimizer"] = optimizer
        return figures


def _seconds(nanoseconds: float) -> float:
    return float(f"{nanoseconds / SECOND:.4g}")
