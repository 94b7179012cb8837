"""Sums over steps. Every step of a run passes through here, so each figure is taken from a whole batch at once."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import astuple

from paddle_trainer.trace.records import Phases, Step, Timing, Usage

_MOST_POINTS = 128
PHASES = Phases.__struct_fields__
_FORWARD = PHASES.index("forward")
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
        self.waiting_steps = 0  # in which data took over a quarter as long as the passes

    def add_steps(self, steps: Sequence[Step]) -> None:
        timed = [step.times for step in steps if step.times is not None]
        self.steps += len(steps)
        self.wall += self.add_times(timed)
        if len(timed) < len(steps):
            self.wall += sum([step.wall or 0 for step in steps if step.times is None])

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


class StepTotals:
    """Sums, peaks and floors over all of a rank's steps."""

    def __init__(self) -> None:
        self.first: Step | None = None
        self.last: Step | None = None
        self.highest: Step | None = None  # the first to reach the highest tensor peak
        self.warm_up, self.steady = Times(), Times()
        self.phase_peaks = [0] * len(PHASES)
        self.tensor_floors, self.rss_floors = Floors(), Floors()
        self.time_floors = {phase: Floors() for phase in PHASES}
        self.work_floors = Floors()
        self.input_floors = Floors()  # the elements of a step's largest batch
        self.need_floors = Floors()  # tensors at a step's peak, above what the step before left
        self.log = self.retries = self.samples = 0
        self.tokens = self.inspected_tokens = self.padding = self.overhang = self.inspected_steps = 0
        self.merged = False
        self._lengths: set[int] = set()  # of batches, until it is plain that they vary
        self._lowest_forward_peak = 0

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

    @property
    def peak_spread(self) -> int:
        """How much more the largest steady step needed than the smallest."""
        return self.phase_peak("forward") - self._lowest_forward_peak

    def phase_peak(self, phase: str) -> int:
        return self.phase_peaks[PHASES.index(phase)]

    def phase_name(self, phase: str) -> str:
        """Return the name to show for a phase. Where `compute_loss` was bypassed, forward holds backward too."""
        if self.merged and phase == "forward":
            return "forward_backward"
        return phase

    def add_steps(self, steps: Sequence[Step]) -> None:
        early = WARM_UP_STEPS - self.warm_up.steps
        self._add_needs([self.last, *steps][early:])
        self.first, self.last = self.first or steps[0], steps[-1]
        self.warm_up.add_steps(steps[:early])
        self.steady.add_steps(steps[early:])
        self._add_floors(steps[early:])
        self._add_peaks(steps[:early], steady=False)
        self._add_peaks(steps[early:], steady=True)
        self._add_tokens(steps)
        self.log += sum([step.log for step in steps])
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
        sample = self.steady.by_phase if any(self.steady.by_phase) else self.warm_up.by_phase
        if not sum(sample):
            return None
        measured = [early + late for early, late in zip(self.warm_up.by_phase, self.steady.by_phase, strict=True)]
        untimed = 0
        if self.timed_steps < self.count:
            untimed = max(self.wall - sum(measured), 0)
        return {phase: measured[index] + untimed * sample[index] / sum(sample) for index, phase in enumerate(PHASES)}

    def _add_floors(self, steps: Sequence[Step]) -> None:
        numbers = [step.step for step in steps]
        self.tensor_floors.extend(numbers, [step.live - step.new_state for step in steps if step.live is not None])
        self.rss_floors.extend(numbers, [step.rss.end for step in steps if step.rss is not None])
        self._add_time_floors([(step.step, step.times) for step in steps if step.times is not None])
        # Attention takes time in proportion to the tokens times the length of a row.
        work = [(step.tokens or math.prod(step.shape)) * step.shape[-1] for step in steps if step.shape]
        self.work_floors.extend(numbers, work)
        self.input_floors.extend(numbers, [math.prod(step.shape) for step in steps if step.shape])

    def _add_needs(self, steps: Sequence[Step | None]) -> None:
        """Add what each step needed above what the one before left. The first is there only for that."""
        numbers, needs = [], []
        for before, step in pairwise(steps):
            if before and step and step.peaks and before.live is not None:
                numbers.append(step.step)
                needs.append(max(astuple(step.peaks)) - before.live)
        self.need_floors.extend(numbers, needs)

    def _add_time_floors(self, timed: list[tuple[int, Phases]]) -> None:
        if timed:
            numbers, times = zip(*timed, strict=True)
            for floors, column in zip(self.time_floors.values(), _columns(times), strict=True):
                floors.extend(numbers, column)

    def _add_peaks(self, steps: Sequence[Step], *, steady: bool) -> None:
        columns = _columns([step.peaks for step in steps if step.peaks is not None])
        if not columns:
            return
        peaks = list(map(max, columns))
        if steady:
            lowest = min(columns[_FORWARD])
            self._lowest_forward_peak = min(self._lowest_forward_peak or lowest, lowest)
        highest = max(peaks)
        if highest > max(self.phase_peaks):
            self.highest = next(step for step in steps if step.peaks is not None and highest in astuple(step.peaks))
        self.phase_peaks = list(map(max, self.phase_peaks, peaks))

    def _add_tokens(self, steps: Sequence[Step]) -> None:
        tokens = sum([step.tokens or 0 for step in steps])
        padding = [step.padding for step in steps if step.padding is not None]
        self.tokens += tokens
        if tokens and len(self._lengths) <= _FEW_LENGTHS:
            self._lengths |= {step.shape[-1] for step in steps if step.shape}
        if len(padding) < len(steps):
            tokens = sum([step.tokens or 0 for step in steps if step.padding is not None])
        self.inspected_tokens += tokens
        self.inspected_steps += len(padding)
        self.padding += sum(padding)
        self.overhang += sum([step.overhang for step in steps])
