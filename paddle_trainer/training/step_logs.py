"""The keys that the clock adds to the training log."""

from collections.abc import Callable
from operator import add

from msgspec.structs import astuple

from paddle_trainer.trace.records import Phases, Step
from paddle_trainer.units import MIB, SECOND

_PHASES = Phases.__struct_fields__


def _seconds(nanoseconds: float) -> float:
    return float(f"{nanoseconds / SECOND:.4g}")


class LogWindow:
    """Sums over the steps since the last log."""

    def __init__(self) -> None:
        self._steps = self._wall = self._timed_steps = 0
        self._times = [0] * len(_PHASES)
        self._peaks: list[int] = []
        self._tokens = self._inspected_tokens = self._padding = 0
        self._merged = False

    def add(self, step: Step, wall: int) -> None:
        self._steps += 1
        self._wall += wall
        self._merged |= step.merged
        if step.times:
            self._add_times(step.times)
        if step.peaks:
            self._peaks = list(map(max, astuple(step.peaks), self._peaks or astuple(step.peaks)))
        if step.tokens:
            self._tokens += step.tokens
            if step.padding is not None:
                self._inspected_tokens += step.tokens
                self._padding += step.padding

    def add_late(self, times: Phases) -> None:
        """For a step that was added with no wall time."""
        self._wall += sum(astuple(times))
        self._add_times(times)

    def _add_times(self, times: Phases) -> None:
        self._timed_steps += 1
        self._times = list(map(add, self._times, astuple(times)))

    def logs(self, earlier_padding_share: float | None) -> dict[str, float]:
        if not self._steps:
            return {}
        logs: dict[str, float] = {}
        if self._timed_steps:
            times = self._by_phase(self._times, sum)
            logs |= {f"{phase}_time": _seconds(spent / self._timed_steps) for phase, spent in times.items()}
        logs["batch_time"] = _seconds(self._wall / self._steps)
        if self._peaks:
            peaks = self._by_phase(self._peaks, max)
            logs |= {f"{phase}_peak_mib": round(peak / MIB, 1) for phase, peak in peaks.items() if phase != "data"}
        if self._tokens and self._wall:
            share = earlier_padding_share if self.padding_share is None else self.padding_share
            logs["tokens_per_second"] = round(self._tokens * (1 - (share or 0)) * SECOND / self._wall, 1)
        if self.padding_share is not None:
            logs["padding_share"] = round(self.padding_share, 3)
        return logs

    @property
    def padding_share(self) -> float | None:
        return self._padding / self._inspected_tokens if self._inspected_tokens else None

    def _by_phase(self, values: list[int], combine: Callable[[list[int]], int]) -> dict[str, int]:
        data, forward, backward, optimizer, _ = values
        passes = (
            {"forward_backward": combine([forward, backward])}
            if self._merged
            else {"forward": forward, "backward": backward}
        )
        return {"data": data, **passes, "optimizer": optimizer}
