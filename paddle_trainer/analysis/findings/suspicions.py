"""Tells which memories grow, whatever the reason, and how much of that ever larger batches account for."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.findings.trends import STEADY, Trend, find_slope, find_stairs
from paddle_trainer.analysis.pauses import Pause
from paddle_trainer.units import KIB, MIB

# The counter of tensors is exact. malloc and Python's own caches move by less than this.
LEAST_BYTES = {"tensors": 512 * KIB, "process": 32 * MIB, "workers": 32 * MIB}
RESIDENT_PER_TENSOR_BYTE = 2  # at worst, with what malloc keeps
_PAUSES = 3
LEAST_IN_JUMPS = {"tensors": LEAST_BYTES["tensors"], "process": _PAUSES * LEAST_BYTES["process"] // 2}
_LEAST_SHARE = 0.02  # of the level at which the series began
_PASSES_LEFT_OVER = 2  # a loop's variables hold one batch's outputs, and perhaps those of the one before
_BATCHES_AHEAD, _BATCHES_A_WORKER = 6, 2
_BYTES_AN_ELEMENT = 8


def suspicions(digest: Digest) -> dict[str, Trend]:
    """Return the growth of each memory that has any: "tensors", "process" or "workers"."""
    trends = {
        "tensors": _in_pauses(digest, "tensors", LEAST_BYTES["tensors"]) or _in_tensors(digest),
        "process": _in_pauses(digest, "process", LEAST_IN_JUMPS["process"]) or _in_process(digest),
        "workers": _in_workers(digest),
    }
    return {memory: trend for memory, trend in trends.items() if trend}


def due_to_inputs(digest: Digest, memory: str, trend: Trend) -> float:
    """Return the most that `memory` may have grown by because the batches did, with nothing kept."""
    elements = digest.steps.input_floors.since(trend.first_step)
    if not _has_risen(elements):
        return 0
    peaks, levels = digest.steps.peak_floors.since(trend.first_step), digest.steps.tensor_floors.since(trend.first_step)
    needs = [peak - level for peak, level in zip(peaks, levels, strict=False)] or [0]
    batches = _BATCHES_AHEAD + _BATCHES_A_WORKER * digest.workers
    in_batches = batches * _bytes_an_element(digest) * (max(elements) - min(elements))
    in_passes = _PASSES_LEFT_OVER * (max(needs) - min(needs))
    if memory == "tensors":
        return in_batches + in_passes
    resident = RESIDENT_PER_TENSOR_BYTE * (in_batches + in_passes)
    if digest.device_has_own_memory:
        return resident
    # A plug-in's device may share the host's memory, and its allocator keeps the blocks of every smaller batch.
    return resident + (digest.reserved_peak or 0)


def _bytes_an_element(digest: Digest) -> float:
    """Return a batch's bytes for each element of its shape, which is that of one array among perhaps many."""
    peak = digest.peak_with_a_batch
    if peak is None or not peak.shape:
        return _BYTES_AN_ELEMENT
    return max(peak.parts.inputs / max(math.prod(peak.shape), 1), _BYTES_AN_ELEMENT)


def _has_risen(values: list[int]) -> bool:
    """Tell whether most of the last third are above most of the first. Batches of random lengths are not."""
    third = len(values) // 3
    if not third:
        return False
    early, late = sorted(values[:third], reverse=True), sorted(values[-third:])
    return late[third // 4] > early[third // 4]


def least_growth(values: list[int], least_bytes: int) -> float:
    """Return the least growth of a series that counts."""
    return max(least_bytes, _LEAST_SHARE * next(iter(values), 0))


class _KeptByPauses(NamedTuple):
    trend: Trend
    shows_as_expected: bool  # an evaluation's at its own end, and a save's only after it


def _in_pauses(digest: Digest, memory: str, least: int) -> Trend | None:
    """Find that each of the last three evaluations, or saves, has kept about as much, and the steps nothing."""
    by_kind = []
    for kind, pauses in digest.pauses.by_kind.items():
        kept = _kept_by(kind, list(pauses), memory, least)
        if kept is None and pauses and pauses[-1].after is None:
            # The last is too recent to show what a callback keeps after it.
            kept = _kept_by(kind, list(pauses)[:-1], memory, least)
        by_kind.append(kept)
    # Both kinds may come at the same steps.
    likeliest = max(filter(None, by_kind), key=lambda kept: kept.shows_as_expected, default=None)
    if likeliest is None:
        return None
    return likeliest.trend


def _kept_by(kind: str, pauses: list[Pause], memory: str, least: int) -> _KeptByPauses | None:
    if len(pauses) < _PAUSES:
        return None
    if not all(memory in pause.before and memory in (pause.after or pause.at_end) for pause in pauses):
        return None
    levels = [(pause.after or pause.at_end)[memory] for pause in pauses]
    kept = [level - pause.before[memory] for level, pause in zip(levels, pauses, strict=True)]
    count = _count_steady(kept, levels)
    if count >= _PAUSES and sum(kept[-count:]) >= least_growth(levels, least):
        steady, each = pauses[-count:], median(kept[-count:])
        shows_at_end = all(2 * (pause.at_end.get(memory, 0) - pause.before[memory]) > each for pause in steady)
        gap = (steady[-1].step - steady[0].step) / (count - 1)
        if shows_at_end or gap > 1:  # with a pause at every step, what the step keeps looks the same
            trend = Trend(each / max(gap, 1), steady[0].step, steady[-1].step, kind, each, count)
            return _KeptByPauses(trend, shows_at_end == (kind == "evaluation"))
    return None


def _count_steady(kept: list[int], levels: list[int]) -> int:
    """Count the pauses, from the last back, that kept a like amount that is still there, and is most of the rise."""
    usual, count = median(kept[-_PAUSES:]), 0
    for index in reversed(range(len(kept))):
        if usual <= 0 or not STEADY * usual <= kept[index]:
            break
        if count and not 0.5 * kept[index + 1] <= levels[index + 1] - levels[index] <= 1.5 * kept[index + 1]:
            break
        count += 1
    return count


def _in_tensors(digest: Digest) -> Trend | None:
    steps, values = digest.steps.tensor_floors.steps, digest.steps.tensor_floors.values
    least = least_growth(values, LEAST_BYTES["tensors"])
    return find_stairs(steps, values, least=least) or find_slope(steps, values, least=least, points=6)


def _in_process(digest: Digest) -> Trend | None:
    steps, values = digest.steps.rss_floors.steps, digest.steps.rss_floors.values
    heap = 0
    if digest.header.device == "cpu" and digest.steps.last:  # each larger batch leaves the heap larger
        spread = max(digest.steps.phase_peaks) - min(digest.steps.peak_floors.values, default=0)
        heap = RESIDENT_PER_TENSOR_BYTE * (spread + digest.steps.last.new_state)
    stairs = find_stairs(steps, values, least=least_growth(values, LEAST_IN_JUMPS["process"]) + heap)
    return stairs or find_slope(steps, values, least=least_growth(values, LEAST_BYTES["process"]) + heap, points=12)


def _in_workers(digest: Digest) -> Trend | None:
    steps, values = digest.worker_floors.steps, digest.worker_floors.values
    trends = (
        find_slope(steps[life], values[life], least=least_growth(values[life], LEAST_BYTES["workers"]), points=6)
        for life in _lifetimes(values)
    )
    return next(filter(None, trends), None)


def _lifetimes(values: Sequence[int]) -> Iterator[slice]:
    """Cut a series where loader workers start afresh with an epoch, which shows as a fall by a quarter or more."""
    restarts = [index for index, (before, after) in enumerate(pairwise(values), 1) if after < 0.75 * before]
    return (slice(start, end) for start, end in pairwise([0, *restarts, len(values)]))
