"""Sums over steps. Every step of a run passes through here, so each figure is taken from a whole batch at once."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import astuple

from paddle_trainer.trace.records import Phases, Step, Timing, Usage

_MOST_POINTS = 128
PHASES = Phases.__struct_fields__
_FEW_LENGTHS = 2
WARM_UP_STEPS = 3  # they fill caches, make the optimizer's state and measure the layers


def peak_of(usage: Usage | None) -> int | None:
    if usage is None:
        return None
    return usage.peak


def step_wall(step: Step) -> int | None:
    if step.times:
        return sum(astuple(step.times))
    return step.wall


def step_peak(step: Step) -> int | None:
    if step.peaks is None:
        return None
    peak: int = max(astuple(step.peaks))
    return peak


class Floors:
    """The lowest value in each of at most 128 equal windows. A leak lifts the floor; spikes and sawteeth do not."""

    def __init__(self) -> None:
        self.steps: list[int] = []  # where each window begins
        self.values: list[int] = []
        self._width = 1
        self._room = 0  # in the last window

    def extend(self, steps: Sequence[int], values: Sequence[int]) -> None:
        start = 0
        while start < len(values):
            if not self._room:
                self._open_window(steps[start], values[start])
            window = values[start : start + self._room]
            self.values[-1] = min(self.values[-1], *window)
            self._room -= len(window)
            start += len(window)

    def since(self, step: int) -> list[int]:
        """Return the values from the window that has this step on."""
        return self.values[max(bisect_right(self.steps, step) - 1, 0) :]

    def _open_window(self, step: int, value: int) -> None:
        if len(self.values) == _MOST_POINTS:
            self.steps = self.steps[::2]
            self.values = list(map(min, self.values[::2], self.values[1::2]))
            self._width *= 2
        self.steps.append(step)
        self.values.append(value)
        self._room = self._width


def _columns(rows: Sequence[Phases]) -> list[tuple[int, ...]]:
    return list(zip(*map(astuple, rows), strict=True))


class Times:
    """The time of some steps, not all of which need have been timed by phase."""

    def __init__(self) -> None:
        self.steps = self.wall = self.timed_steps = 0
        self.by_phase = [0] * len(PHASES)
        self.longest_wait = 0  # for data
        self.timed_long_waits = self.untimed_long_waits = 0  # for data. They are known for every step.
        self.waiting_steps = 0  # in which data took over a quarter as long as the passes

    def add_steps(self, steps: Sequence[Step]) -> None:
        timed = [step.times for step in steps if step.times is not None]
        self.steps += len(steps)
        self.wall += self.add_times(timed)
        if len(timed) < len(steps):
            self.wall += sum([step.wall or 0 for step in steps if step.times is None])
            self.untimed_long_waits += sum([step.long_wait for step in steps if step.times is None])
        self.timed_long_waits += sum([step.long_wait for step in steps if step.times is not None])

    def add_times(self, times: Sequence[Phases]) -> int:
        """Add the phase times of some steps, and return their sum."""
        if not times:
            return 0
        columns = _columns(times)
        sums = list(map(sum, columns))
        self.by_phase = [before + added for before, added in zip(self.by_phase, sums, strict=True)]
        self.timed_steps += len(times)
        self.longest_wait = max(self.longest_wait, *columns[0])
        self.waiting_steps += len([1 for spent in times if 4 * spent.data > spent.forward + spent.backward])
        return sum(sums)

    def means(self) -> dict[str, float]:
        """Return the nanoseconds in each phase of a timed step."""
        return {phase: spent / max(self.timed_steps, 1) for phase, spent in zip(PHASES, self.by_phase, strict=True)}


@dataclass(slots=True)
class StepBlock:
    """The times of neighbouring steps. On an accelerator, fewer steps may have phase times than have a wall time."""

    first: int
    last: int
    phases: list[int]
    timed: int = 0  # steps that `phases` sums
    steps: int = 0  # that `wall` sums
    wall: int = 0
    slowest: int = 0
    timed_long_waits: int = 0  # for data, as a part of `phases`
    long_waits: int = 0  # of all its steps

    @classmethod
    def of(cls, record: Step | Timing) -> "StepBlock":
        if record.times:
            block = cls(record.step, record.step, list(astuple(record.times)), timed=1)
        else:
            block = cls(record.step, record.step, [0] * len(PHASES))
        wall = step_wall(record) if isinstance(record, Step) else None
        if wall is not None:
            block.steps, block.wall, block.slowest = 1, wall, wall
        if isinstance(record, Step):
            block.long_waits = record.long_wait
            block.timed_long_waits = record.long_wait * block.timed
        return block

    def mean_phases(self) -> list[float]:
        """Return the time in each phase of a mean step. If none was timed by phase, only long waits are known."""
        usual = [self.phases[0] - self.timed_long_waits, *self.phases[1:]]
        means = [spent / max(self.timed, 1) for spent in usual]
        means[0] += self.long_waits / max(self.steps, 1)
        return means

    def absorb(self, other: "StepBlock") -> "StepBlock":
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.steps += other.steps
        self.wall += other.wall
        self.slowest = max(self.slowest, other.slowest)
        self.timed += other.timed
        self.long_waits += other.long_waits
        self.timed_long_waits += other.timed_long_waits
        self.phases = [ours + theirs for ours, theirs in zip(self.phases, other.phases, strict=True)]
        return self


class StepTotals:
    """Sums, peaks and floors over all of a rank's steps."""

    def __init__(self) -> None:
        self.first: Step | None = None
        self.last: Step | None = None
        self.highest: Step | None = None  # the first to reach the highest tensor peak
        self.warm_up, self.steady = Times(), Times()
        self.phase_peaks = [0] * len(PHASES)
        self.tensor_floors, self.rss_floors, self.peak_floors = Floors(), Floors(), Floors()
        self.time_floors = {phase: Floors() for phase in PHASES}
        self.work_floors = Floors()
        self.input_floors = Floors()  # the elements of a step's largest batch
        self.retries = self.samples = 0
        self.tokens = self.inspected_tokens = self.padding = self.overhang = self.inspected_steps = 0
        self.merged = False
        self._lengths: set[int] = set()  # of batches, until it is plain that they vary

    @property
    def count(self) -> int:
        return self.warm_up.steps + self.steady.steps

    @property
    def wall(self) -> int:
        return self.warm_up.wall + self.steady.wall

    @property
    def timed_steps(self) -> int:
        return self.warm_up.timed_steps + self.steady.timed_steps

    @property
    def live(self) -> int | None:
        """The tensors that the last step left."""
        if self.last is None:
            return None
        return self.last.live

    @property
    def padding_share(self) -> float | None:
        if not self.inspected_tokens:
            return None
        return self.padding / self.inspected_tokens

    @property
    def has_many_lengths(self) -> bool:
        return len(self._lengths) > _FEW_LENGTHS

    def phase_peak(self, phase: str) -> int:
        return self.phase_peaks[PHASES.index(phase)]

    def phase_name(self, phase: str) -> str:
        """Return the name to show for a phase. Where `compute_loss` was bypassed, forward holds backward too."""
        if self.merged and phase == "forward":
            return "forward_backward"
        return phase

    def add_steps(self, steps: Sequence[Step]) -> None:
        early = WARM_UP_STEPS - self.warm_up.steps
        self.first, self.last = self.first or steps[0], steps[-1]
        self.warm_up.add_steps(steps[:early])
        self.steady.add_steps(steps[early:])
        self._add_floors(steps[early:])
        self._add_peaks(steps)
        self._add_tokens(steps)
        self.samples += sum([step.samples for step in steps])
        self.retries += sum([step.retries for step in steps])
        self.merged |= steps[-1].merged

    def add_timings(self, timings: Sequence[Timing]) -> None:
        steady_from = (self.first.step if self.first else 1) + WARM_UP_STEPS
        self.warm_up.add_times([timing.times for timing in timings if timing.step < steady_from])
        self.steady.add_times([timing.times for timing in timings if timing.step >= steady_from])
        self._add_time_floors([(timing.step, timing.times) for timing in timings if timing.step >= steady_from])

    def time_by_phase(self) -> dict[str, float] | None:
        """Return the time in each phase. Steps that were not timed by phase are shared out like the steady ones."""
        usual = self.steady if any(self.steady.by_phase) else self.warm_up
        sample = [usual.by_phase[0] - usual.timed_long_waits, *usual.by_phase[1:]]
        if not sum(sample):
            return None
        measured = [early + late for early, late in zip(self.warm_up.by_phase, self.steady.by_phase, strict=True)]
        measured[0] += self.steady.untimed_long_waits
        untimed = 0
        if self.timed_steps < self.count:
            untimed = max(self.wall - sum(measured), 0)
        return {phase: measured[index] + untimed * sample[index] / sum(sample) for index, phase in enumerate(PHASES)}

    def _add_floors(self, steps: Sequence[Step]) -> None:
        numbers = [step.step for step in steps]
        self.tensor_floors.extend(numbers, [step.live - step.new_state for step in steps if step.live is not None])
        self.peak_floors.extend(numbers, [max(astuple(step.peaks)) for step in steps if step.peaks is not None])
        self.rss_floors.extend(numbers, [step.rss.end for step in steps if step.rss is not None])
        self._add_time_floors([(step.step, step.times) for step in steps if step.times is not None])
        # Attention takes time in proportion to the tokens times the length of a row.
        work = [(step.tokens or math.prod(step.shape)) * step.shape[-1] for step in steps if step.shape]
        self.work_floors.extend(numbers, work)
        self.input_floors.extend(numbers, [math.prod(step.shape) for step in steps if step.shape])

    def _add_time_floors(self, timed: list[tuple[int, Phases]]) -> None:
        if timed:
            numbers, times = zip(*timed, strict=True)
            for floors, column in zip(self.time_floors.values(), _columns(times), strict=True):
                floors.extend(numbers, column)

    def _add_peaks(self, steps: Sequence[Step]) -> None:
        peaks = list(map(max, _columns([step.peaks for step in steps if step.peaks is not None])))
        if not peaks:
            return
        if max(peaks) > max(self.phase_peaks):
            self.highest = max(steps, key=lambda step: step_peak(step) or 0)
        self.phase_peaks = list(map(max, self.phase_peaks, peaks))

    def _add_tokens(self, steps: Sequence[Step]) -> None:
        inspected = [step for step in steps if step.padding is not None]
        self.tokens += sum([step.tokens or 0 for step in steps])
        self.inspected_steps += len(inspected)
        self.inspected_tokens += sum([step.tokens or 0 for step in inspected])
        self.padding += sum([step.padding or 0 for step in inspected])
        self.overhang += sum([step.overhang for step in inspected])
        if not self.has_many_lengths:
            self._lengths |= {step.shape[-1] for step in steps if step.tokens and step.shape}
