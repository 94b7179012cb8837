"""Memory that grows steadily, told from warm-up, single jumps and sawteeth."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy, headroom_under, tightest
from paddle_trainer.analysis.findings import holders
from paddle_trainer.analysis.findings.remedies import FIND_HOLDER, found
from paddle_trainer.analysis.pauses import Pause
from paddle_trainer.analysis.step_totals import peak_of, step_peak
from paddle_trainer.analysis.wording import count_of, limit_name
from paddle_trainer.units import KIB, MIB, format_bytes

_PIECES = 6
_STEADY = 0.4  # the slowest piece's rate, as a share of the median's
_PAUSES = 3
_LEAST_SHARE = 0.02  # of the level at which the series began
_LEAST_TENSOR_BYTES = 512 * KIB  # the counter is exact
_LEAST_HOST_BYTES = 32 * MIB  # malloc and Python's own caches move by less
_RESIDENT_PER_TENSOR_BYTE = 2  # at worst, with what malloc keeps

_WORDING = {
    "tensors": ("Tensors grew", FIND_HOLDER),
    "process": (
        "The process's memory grew, outside tensors,",
        Remedy(
            id="bound_cache", text="Look for a list or a cache that grows in the data set, the collator or a callback."
        ),
    ),
    "workers": (
        "The loader's workers grew",
        Remedy(
            id="bound_cache",
            text="Each worker has its own copy of what the data set caches: drop the cache or bound it. Keep samples "
            "in numpy or Arrow arrays, since reading Python objects copies their pages.",
        ),
    ),
}


class Trend(NamedTuple):
    rate: float  # bytes a step
    first_step: int
    last_step: int
    pause: str | None = None  # "evaluation" or "save", if it is they that keep it
    each: float = 0  # bytes for each of them
    pauses: int = 0

    @property
    def growth(self) -> float:
        return self.each * self.pauses or self.rate * (self.last_step - self.first_step)


def _find_growth(steps: Sequence[int], values: Sequence[int], *, least: float, points: int) -> Trend | None:
    """Steady growth by `least` bytes or more, over at least `points` values that include the last.

    A leak may begin late, so ever shorter tails are tried. What has once fallen may fall again, as garbage does, so
    growth must be twice the deepest fall.
    """
    if len(values) < points or max(values) - min(values) < least:
        return None
    deepest_fall = max(high - value for high, value in zip(accumulate(values, max), values, strict=True))
    halvings = range((len(values) // points).bit_length())
    for length in (*(len(values) >> times for times in halvings), points):
        trend = _steady_trend(steps[-length:], values[-length:])
        if trend and trend.growth >= max(least, 2 * deepest_fall):
            return trend
    return None


def _steady_trend(steps: Sequence[int], values: Sequence[int]) -> Trend | None:
    pieces = min(_PIECES, len(values))
    edges = [len(values) * piece // pieces for piece in range(pieces + 1)]
    floors = [(steps[start], min(values[start:end])) for start, end in pairwise(edges)]
    rates = [(high - low) / max(late - early, 1) for (early, low), (late, high) in pairwise(floors)]
    rate = median(rates)
    return Trend(rate, steps[0], steps[-1]) if rate > 0 and min(rates) >= _STEADY * rate else None


def _lifetimes(values: Sequence[int]) -> Iterator[slice]:
    """Loader workers start afresh with each epoch, which shows as a fall by a quarter or more."""
    restarts = [index for index, (before, after) in enumerate(pairwise(values), 1) if after < 0.75 * before]
    return (slice(start, end) for start, end in pairwise([0, *restarts, len(values)]))


def memory_growth(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Steady growth in tensors, the process or the loader's workers."""
    tensors = _in_pauses(digest, "tensors", _LEAST_TENSOR_BYTES) or _in_tensors(digest)
    process = _in_pauses(digest, "process", _PAUSES * _LEAST_HOST_BYTES // 2) or _in_process(digest)
    if tensors and process and process.rate <= _RESIDENT_PER_TENSOR_BYTE * tensors.rate:
        process = None
    for memory, trend in (("tensors", tensors), ("process", process), ("workers", _in_workers(digest))):
        if trend:
            yield _finding(digest, memory, trend)


def _least(values: list[int], least_bytes: int) -> float:
    return max(least_bytes, _LEAST_SHARE * values[0] if values else 0)


def _in_pauses(digest: Digest, memory: str, least: int) -> Trend | None:
    """Each of the last three evaluations, or saves, has kept about as much, and the steps between them nothing."""
    trends = (_kept_by(kind, list(pauses), memory, least) for kind, pauses in digest.pauses.by_kind.items())
    # Where both come at the same steps, the one at whose own end it shows.
    return max(filter(None, trends), key=lambda pair: pair[0], default=(0, None))[1]


def _kept_by(kind: str, pauses: list[Pause], memory: str, least: int) -> tuple[bool, Trend] | None:
    if not all(memory in pause.before and memory in (pause.after or pause.at_end) for pause in pauses):
        return None
    # The last may be too recent to show what a callback keeps after it.
    for chosen in (pauses, pauses[:-1] if pauses and pauses[-1].after is None else []):
        levels = [(pause.after or pause.at_end)[memory] for pause in chosen]
        kept = [level - pause.before[memory] for level, pause in zip(levels, chosen, strict=True)]
        count = _count_steady(kept, levels) if len(chosen) >= _PAUSES else 0
        if count >= _PAUSES and sum(kept[-count:]) >= _least(levels, least):
            first, last, each = chosen[-count], chosen[-1], median(kept[-count:])
            at_end = all(2 * (one.at_end.get(memory, 0) - one.before[memory]) > each for one in chosen[-count:])
            gap = (last.step - first.step) / (count - 1)
            if at_end or gap > 1:  # with a pause at every step, what the step keeps looks the same
                is_own = at_end == (kind == "evaluation")
                return is_own, Trend(each / max(gap, 1), first.step, last.step, kind, each, count)
    return None


def _count_steady(kept: list[int], levels: list[int]) -> int:
    """How many, from the last back, kept a like amount that is still there, and is most of the rise."""
    usual, count = median(kept[-_PAUSES:]), 0
    for index in reversed(range(len(kept))):
        if usual <= 0 or not _STEADY * usual <= kept[index]:
            break
        if count and not 0.5 * kept[index + 1] <= levels[index + 1] - levels[index] <= 1.5 * kept[index + 1]:
            break
        count += 1
    return count


def _in_tensors(digest: Digest) -> Trend | None:
    floors = digest.steps.tensor_floors
    trend = _find_growth(floors.steps, floors.values, least=_least(floors.values, _LEAST_TENSOR_BYTES), points=6)
    if trend is None or digest.tensors_kept is None:
        return trend
    was_garbage = 2 * (floors.values[-1] - digest.tensors_kept) > trend.growth
    return None if was_garbage else trend


def _in_process(digest: Digest) -> Trend | None:
    floors = digest.steps.rss_floors
    # On a CPU each larger batch leaves the heap larger.
    more = digest.steps.peak_spread + (digest.steps.last.new_state if digest.steps.last else 0)
    heap = _RESIDENT_PER_TENSOR_BYTE * more if digest.header.device == "cpu" else 0
    return _find_growth(floors.steps, floors.values, least=_least(floors.values, _LEAST_HOST_BYTES) + heap, points=12)


def _in_workers(digest: Digest) -> Trend | None:
    steps, values = digest.worker_floors.steps, digest.worker_floors.values
    trends = (
        _find_growth(steps[life], values[life], least=_least(values[life], _LEAST_HOST_BYTES), points=6)
        for life in _lifetimes(values)
    )
    return next(filter(None, trends), None)


def _finding(digest: Digest, memory: str, trend: Trend) -> Finding:
    subject, remedy = _WORDING[memory]
    message = f"{subject} by {format_bytes(trend.rate)} a step from step {trend.first_step:,} to {trend.last_step:,}."
    if trend.pause:
        message = f"{subject} by {format_bytes(trend.each)} at each of the last {trend.pauses} {trend.pause}s."
    culprits = holders.culprits(digest, memory, trend.rate, trend.growth, in_pauses=bool(trend.pause))
    if culprits:
        where, pace = "In each worker: " * (memory == "workers"), holders.describe_pace(culprits[0].holder)
        message += f" {where or 'The holder is '}{holders.describe_holder(culprits[0])}{pace * (not trend.pause)}."
        remedy = holders.remedy_for(culprits[0])
    elif holders.was_compared(digest, memory) and not trend.pause:
        message, remedy = f"{message} No Python object explains it, so it is native memory.", holders.NATIVE
    left = None
    on_device = memory == "tensors" and digest.header.device != "cpu"
    limit, step = tightest(digest.room.limits, on_device=on_device), digest.steps.last
    own = step and (step_peak(step) if on_device else peak_of(step.rss))
    if limit and step and own:
        left = int(headroom_under(limit, own).free_bytes / trend.rate)
        message += (
            f" At that rate the {format_bytes(limit.bytes)} of {limit_name(limit.kind)} "
            f"would last {count_of(left, 'more step')}"
        )
        planned = digest.schedule.last_step - step.step if digest.schedule else 0
        message += f", with {planned:,} to go." if planned > 0 else "."
    return found(
        "memory_growth",
        "warning",
        message,
        [remedy],
        memory=memory,
        bytes_per_step=round(trend.rate),
        steps_left=left,
        pause=trend.pause,
        holders=[culprit.evidence() for culprit in culprits] or None,
    )
