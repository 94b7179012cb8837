"""Times and counts the steps of one training, and sums them up for the training log."""

import contextlib
import math
from collections.abc import Callable, Iterator
from operator import add

from msgspec.structs import astuple

from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.capture.busy import open_busy_clock
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.capture.timers import SLOTS, open_timer
from paddle_trainer.capture.tokens import PaddingCount, count_positions
from paddle_trainer.compat.device import current_device
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Shape
from paddle_trainer.session.program import Program
from paddle_trainer.trace.records import SAMPLED, AnyRecord, Phases, Step
from paddle_trainer.units import MIB, SECOND


class Steps:
    """A step runs from the end of one optimizer step to the end of the next."""

    def __init__(self, program: Program, add: Callable[[AnyRecord], object], *, is_traced: bool) -> None:
        device, stage = current_device(), program.pipeline_stage
        self.is_merged = False
        self._program = program
        self._add = add
        self._pad_id = program.pad_id
        self._timer = open_timer(device, in_pipeline=stage is not None)
        self._busy = open_busy_clock(device, stage or 0) if is_traced else None
        self._is_paused = self._batch_is_unused = False
        self._shape: Shape | None = None
        self._tokens: int | None = None
        self._paddings: list[PaddingCount] = []
        self._samples = 0
        self._window = _LogWindow()
        self._padding_share: float | None = None

    def enter(self, phase: str) -> None:
        if not self._is_paused:
            self._timer.mark(SLOTS[phase])
            if self._busy:
                self._busy.enter(phase)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        harmless(self.enter)("eval")
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def restart(self, phase: str) -> None:
        self._timer.restart(SLOTS[phase])
        self._tokens, self._samples, self._paddings = None, 0, []

    def forget_unused_batch(self) -> None:
        """A loop skips some after a resume."""
        if self._batch_is_unused:
            self.restart("data")

    def count_batch(self, batch: object, shape: Shape | None) -> None:
        self._batch_is_unused = True
        tokens = count_positions(batch)
        if tokens is not None:
            self._tokens = (self._tokens or 0) + tokens
            if self._timer.is_sampled:
                self._paddings.append(PaddingCount(batch, self._pad_id))
        elif shape:
            self._samples += shape[0]

    def _sum_padding(self) -> tuple[int | None, int]:
        """The step's padding and overhang. They are known only if they are for each of its batches."""
        positions = overhang = 0
        for count in self._paddings:
            padding = count.result()
            if padding is None:
                return None, 0
            positions += padding.positions
            overhang += padding.overhang
        return (positions if self._paddings else None), overhang

    def count_pass(self, shape: Shape | None, *, in_stages: bool) -> None:
        self._batch_is_unused, self._window.in_stages = False, in_stages
        if shape and (self._shape is None or math.prod(shape) > math.prod(self._shape)):
            self._shape = shape

    def end(self, number: int) -> Step:
        """It ends at the last boundary."""
        wall, log, times = self._timer.end_step(number)
        padding, overhang = self._sum_padding()
        step = Step(
            step=number,
            at=0,
            times=times,
            wall=None if times else wall,
            log=log,
            shape=self._shape,
            tokens=self._tokens,
            samples=self._samples,
            padding=padding,
            overhang=overhang,
            merged=self.is_merged,
        )
        self._shape = self._tokens = None
        self._samples, self._paddings = 0, []
        self.is_merged = False
        return step

    def add_to_logs(self, step: Step) -> None:
        """Once the step has all its figures, and is on disk."""
        self._window.add(step, is_timed_later=self._timer.reports_late)
        if self._busy:
            for sample in self._busy.end_step(step.step, self._program.wrapper) or ():
                self._add(sample)
        if self._timer.reports_late:
            self._read_late_timings()

    def wait_for_device(self) -> None:
        self._timer.wait()
        self._read_late_timings()

    def _read_late_timings(self) -> None:
        for timing in self._timer.late_timings():
            self._window.add_times(timing.times)
            self._add(timing)

    def take_logs(self) -> dict[str, float]:
        window, self._window = self._window, _LogWindow()
        if window.padding_share is not None:
            self._padding_share = window.padding_share
        logs = window.logs(self._padding_share)
        if "optimizer_peak_mib" in logs and get_recorder().tensor_quality == SAMPLED:
            logs["phase_peaks_exact"] = 0
        return logs

    @harmless
    def close(self) -> None:
        if self._busy:
            self._busy.stop()
        self._read_late_timings()


def _seconds(nanoseconds: float) -> float:
    return float(f"{nanoseconds / SECOND:.4g}")


class _LogWindow:
    """Sums over the steps since the last log."""

    def __init__(self) -> None:
        self.in_stages = False  # a pipeline logs forward and backward both apart and together
        self._steps = self._wall = self._timed_steps = 0
        self._times = [0] * len(PHASES)
        self._peaks: list[int] = []
        self._tokens = self._inspected_tokens = self._padding = 0
        self._merged = False

    def add(self, step: Step, *, is_timed_later: bool) -> None:
        self._steps += 1
        self._merged |= step.merged
        if step.times:
            self.add_times(step.times)
        elif step.wall and not is_timed_later:
            self._wall += step.wall
        if step.peaks:
            self._peaks = list(map(max, astuple(step.peaks), self._peaks or astuple(step.peaks)))
        if step.tokens:
            self._tokens += step.tokens
            if step.padding is not None:
                self._inspected_tokens += step.tokens
                self._padding += step.padding

    def add_times(self, times: Phases) -> None:
        spent = astuple(times)
        self._timed_steps += 1
        self._wall += sum(spent)
        self._times = list(map(add, self._times, spent))

    def logs(self, latest_padding_share: float | None) -> dict[str, float]:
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
            logs["tokens_per_second"] = round(self._tokens * (1 - (latest_padding_share or 0)) * SECOND / self._wall, 1)
        if self.padding_share is not None:
            logs["padding_share"] = round(self.padding_share, 3)
        return logs

    @property
    def padding_share(self) -> float | None:
        return self._padding / self._inspected_tokens if self._inspected_tokens else None

    def _by_phase(self, values: list[int], combine: Callable[[list[int]], int]) -> dict[str, int]:
        data, forward, backward, optimizer, _ = values
        passes = {} if self._merged else {"forward": forward, "backward": backward}
        if self._merged or self.in_stages:
            passes["forward_backward"] = combine([forward, backward])
        return {"data": data, **passes, "optimizer": optimizer}
