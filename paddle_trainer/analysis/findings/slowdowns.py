"""Finds a phase that takes much longer than it did, for no reason that the batches or the machine give."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import RankSummary
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.step_totals import Floors
from paddle_trainer.analysis.wording import Message
from paddle_trainer.units import MILLISECOND, SECOND

_LEAST_WINDOWS = 4  # at each end, and as many between
_LEAST_RATIO = 1.5
_LEAST_SHARE = 0.25  # of a step as it was
_LEAST_RISE = 5 * MILLISECOND
_ALIKE = 3  # a busy host hardly delays a phase that is far shorter than another
_COMPUTING = ("forward", "backward", "optimizer")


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


def slowdown(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Name the phase that slowed most. Each window counts by its fastest step, so noise and single stalls drop out."""
    floors = digest.steps.time_floors
    if len(floors["data"].values) < 3 * _LEAST_WINDOWS:
        return
    ends = {phase: _ends(phase_floors) for phase, phase_floors in floors.items()}
    least_rise = max(_LEAST_RISE, _LEAST_SHARE * sum(times.before for times in ends.values()))
    longer_samples = _ends(digest.steps.work_floors).ratio
    rises = {}
    for phase, times in ends.items():
        expected = times.before * _machine_slowdown(phase, ends)
        if phase != "optimizer":
            expected = max(expected, times.before * longer_samples)
        if times.least_after >= max(_LEAST_RATIO * expected, expected + least_rise):
            rises[phase] = times.after - times.before
    if rises:
        phase = max(rises, key=rises.__getitem__)
        yield _slowed(digest.steps.phase_name(phase), ends[phase], floors[phase])


def _machine_slowdown(phase: str, ends: dict[str, _Ends]) -> float:
    """Return how much slower even the least slowed of the other phases got."""
    others = [ends[other] for other in _COMPUTING if other != phase]
    alike = [times for times in others if _ALIKE * times.before >= ends[phase].before] or [max(others)]
    return max(min(times.ratio for times in alike), 1)


def _slowed(phase: str, ends: _Ends, floors: Floors) -> Diagnosis:
    usual = ends.before + (ends.after - ends.before) / 20
    last_usual = max(index for index, value in enumerate(floors.values) if value <= usual)
    step = floors.steps[min(last_usual + 1, len(floors.steps) - 1)]
    sentences = [
        Message("slowdown", phase=phase, before=ends.before, after=ends.after),
        Message("slowdown.start", step=step),
    ]
    before, after = ends.before / SECOND, ends.after / SECOND
    evidence: EvidenceByName = {"phase": phase, "seconds_before": before, "seconds_after": after, "step": step}
    return Diagnosis("slowdown", "warning", sentences, [Advice("find_growth")], evidence)
