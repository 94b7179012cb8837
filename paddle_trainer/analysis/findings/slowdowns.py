"""A phase that takes much longer than it did, for no reason that the batches or the machine give."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy
from paddle_trainer.analysis.findings.remedies import found
from paddle_trainer.analysis.step_totals import Floors
from paddle_trainer.units import MILLISECOND, SECOND, format_duration

_LEAST_WINDOWS = 4  # at each end, and as many between
_LEAST_RATIO = 1.5
_LEAST_SHARE = 0.25  # of a step as it was
_LEAST_RISE = 5 * MILLISECOND
_ALIKE = 3  # a busy host hardly delays a phase that is far shorter than another
_COMPUTING = ("forward", "backward", "optimizer")
_FIND_GROWTH = Remedy(
    id="find_growth",
    text="Look in that phase for what piles up: hooks added at each step, a list that is walked whole.",
)


class _Ends(NamedTuple):
    """Typical values in the first and the last tenth of a run."""

    before: float
    after: float
    least_after: float

    @property
    def ratio(self) -> float:
        return self.after / max(self.before, 1)


def _ends(floors: Floors) -> _Ends:
    edge = max(len(floors.values) // 10, _LEAST_WINDOWS)
    first, last = floors.values[:edge] or [0], floors.values[-edge:] or [0]
    return _Ends(median(first), median(last), min(last))


def slowdown(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Each window counts by its fastest step, so bursts of noise and single stalls drop out."""
    floors = digest.steps.time_floors
    if len(floors["data"].values) < 3 * _LEAST_WINDOWS:
        return
    ends = {phase: _ends(each) for phase, each in floors.items()}
    least_rise = max(_LEAST_RISE, _LEAST_SHARE * sum(each.before for each in ends.values()))
    rows = max(_ends(digest.steps.work_floors).ratio, 1)
    rises = {}
    for phase, each in ends.items():
        expected = each.before * max(1 if phase == "optimizer" else rows, _machine(phase, ends))
        if each.least_after >= max(_LEAST_RATIO * expected, expected + least_rise):
            rises[phase] = each.after - each.before
    if rises:
        phase = max(rises, key=rises.__getitem__)
        name = "forward_backward" if digest.steps.merged and phase == "forward" else phase
        yield _slowed(name, ends[phase], floors[phase])


def _machine(phase: str, ends: dict[str, _Ends]) -> float:
    """How much slower even the least slowed of the other phases got."""
    others = [ends[other] for other in _COMPUTING if other != phase]
    alike = [each for each in others if _ALIKE * each.before >= ends[phase].before]
    return max(min(each.ratio for each in alike or [max(others)]), 1)


def _slowed(phase: str, ends: _Ends, floors: Floors) -> Finding:
    usual = ends.before + (ends.after - ends.before) / 20
    last_usual = max(index for index, value in enumerate(floors.values) if value <= usual)
    step = floors.steps[min(last_usual + 1, len(floors.steps) - 1)]
    message = (
        f"The phase {phase} slowed from {format_duration(ends.before)} to {format_duration(ends.after)} a step. "
        f"It began at about step {step:,}."
    )
    before, after = ends.before / SECOND, ends.after / SECOND
    return found(
        "slowdown",
        "warning",
        message,
        [_FIND_GROWTH],
        phase=phase,
        seconds_before=before,
        seconds_after=after,
        step=step,
    )
