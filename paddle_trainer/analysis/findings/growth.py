"""Memory that grows, and that neither ever larger batches nor a bounded buffer account for."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, Headroom, RankSummary, Remedy, headroom_under, tightest
from paddle_trainer.analysis.findings import holders
from paddle_trainer.analysis.findings.holders import Culprit
from paddle_trainer.analysis.findings.remedies import FIND_HOLDER, found
from paddle_trainer.analysis.findings.suspicions import LEAST_BYTES, RESIDENT_PER_TENSOR_BYTE, due_to_inputs, suspicions
from paddle_trainer.analysis.findings.trends import Trend
from paddle_trainer.analysis.step_totals import peak_of, step_peak
from paddle_trainer.analysis.wording import count_of, limit_name
from paddle_trainer.units import format_bytes

_UNEVEN_ITEMS = 1.25  # a buffer's full size is estimated from the items that it has so far
# A list that is about to be trimmed looks just like a leak. So a run that goes on is warned only once the growth has
# lasted so long, or has taken so much of the memory that was free.
_PATIENT_STEPS = 256
_PATIENT_SHARE = 0.05
_ABOUT = 0.15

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


class _Leak(NamedTuple):
    trend: Trend
    culprits: list[Culprit]


def memory_growth(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Steady growth in tensors, the process or the loader's workers."""
    trends = suspicions(digest)
    leaks = {memory: _leak(digest, memory, trend) for memory, trend in trends.items()}
    if leaks.get("tensors") and "process" in trends:
        is_the_same = trends["process"].rate <= RESIDENT_PER_TENSOR_BYTE * trends["tensors"].rate
        if is_the_same:
            del leaks["process"]
    for memory, leak in leaks.items():
        if leak:
            yield _finding(digest, memory, leak, is_running=rank.status == "running")


def _leak(digest: Digest, memory: str, trend: Trend) -> _Leak | None:
    culprits = holders.culprits(digest, memory, trend)
    if not culprits and _was_garbage(digest, memory, trend):
        return None
    buffers = _harmless_buffers(digest, memory, trend, culprits)
    innocent = due_to_inputs(digest, memory, trend) + sum(buffers.values())
    whole = _Leak(trend, [culprit for culprit in culprits if culprit.holder.path not in buffers])
    if not innocent:
        return whole
    kept, unaccounted = _kept_in_containers(digest, memory, trend, buffers), trend.growth - innocent
    if unaccounted >= LEAST_BYTES[memory] + (kept.trend.growth if kept else 0):
        return whole
    return kept


def _kept_in_containers(digest: Digest, memory: str, trend: Trend, buffers: Container[str]) -> _Leak | None:
    """For when the levels prove nothing. No batch, however large, adds items to a container."""
    gaining = [culprit for culprit in holders.gaining(digest, memory) if culprit.holder.path not in buffers]
    rates = {culprit: holders.rate_of(culprit, digest, memory) for culprit in gaining}
    steps = trend.last_step - trend.first_step
    keepers = [culprit for culprit, rate in rates.items() if rate * steps >= LEAST_BYTES[memory]]
    if not keepers:
        return None
    rate = min(sum(rates[culprit] for culprit in keepers), trend.rate)
    return _Leak(Trend(rate, trend.first_step, trend.last_step), keepers)


def _was_garbage(digest: Digest, memory: str, trend: Trend) -> bool:
    if memory != "tensors" or trend.pause or digest.tensors_kept is None:
        return False
    return 2 * (digest.steps.tensor_floors.values[-1] - digest.tensors_kept) > trend.growth


def _harmless_buffers(digest: Digest, memory: str, trend: Trend, culprits: list[Culprit]) -> dict[str, float]:
    """By path, the most that each may add to `memory`, of the bounded holders that will fit when they are full."""
    room = _room(digest, memory)
    most = room.free_bytes + trend.growth if room else math.inf
    margin = _UNEVEN_ITEMS if memory == "tensors" else RESIDENT_PER_TENSOR_BYTE
    sizes = holders.full_sizes(digest, memory, culprits)
    return {path: margin * size for path, size in sizes.items() if size <= most}


def _room(digest: Digest, memory: str) -> Headroom | None:
    """At the last step's peak."""
    on_device = memory == "tensors" and digest.header.device != "cpu"
    limit, step = tightest(digest.room.limits, on_device=on_device), digest.steps.last
    if limit is None or step is None:
        return None
    own = step_peak(step) if on_device else peak_of(step.rss)
    return headroom_under(limit, own) if own else None


def _finding(digest: Digest, memory: str, leak: _Leak, *, is_running: bool) -> Finding:
    trend, culprits = leak
    subject, remedy = _WORDING[memory]
    sentences = [f"{subject} by {_describe_growth(digest, leak)}."]
    if culprits:
        where = "In each worker:" if memory == "workers" else "The holder is"
        pace = holders.describe_pace(culprits[0], trend)
        sentences.append(f"{where} {holders.describe_holder(culprits[0])}{pace}.")
        remedy = holders.remedy_for(culprits[0])
    elif holders.was_compared(digest, memory) and not trend.comes_in_jumps:
        sentences.append("No Python object explains it, so it is native memory.")
        remedy = holders.NATIVE
    room, left = _room(digest, memory), None
    if room:
        left = int(room.free_bytes / trend.rate)
        sentences.append(_describe_end(digest, room, left))
    can_wait = is_running and room is not None and not _is_pressing(trend, room)
    if can_wait:
        sentences.append("It may yet level off.")
    return found(
        "memory_growth",
        "info" if can_wait else "warning",
        " ".join(sentences),
        [remedy],
        memory=memory,
        bytes_per_step=round(trend.rate),
        steps_left=left,
        pause=trend.pause,
        holders=[culprit.evidence() for culprit in culprits] or None,
    )


def _is_pressing(trend: Trend, room: Headroom) -> bool:
    has_lasted = trend.last_step - trend.first_step >= _PATIENT_STEPS
    return has_lasted or trend.growth >= _PATIENT_SHARE * (room.free_bytes + trend.growth)


def _describe_growth(digest: Digest, leak: _Leak) -> str:
    trend, epoch = leak.trend, digest.pauses.epoch_steps
    if trend.pause:
        return f"{format_bytes(trend.each)} at each of the last {count_of(trend.times, trend.pause)}"
    span = f"from step {trend.first_step:,} to {trend.last_step:,}"
    item = leak.culprits[0].item_bytes if leak.culprits and leak.culprits[0].holder.count else 0
    each = trend.each or item  # a long run's jumps are too close together to be seen
    steps = each / trend.rate
    if math.isclose(each, item, rel_tol=_ABOUT / 3):  # that is exact, while the levels move with the loader's batches
        each = item
    if epoch and epoch > 1 and math.isclose(steps, epoch, rel_tol=_ABOUT):
        return f"{format_bytes(each)} an epoch of {count_of(epoch, 'step')}, {span}"
    if trend.comes_in_jumps:
        return f"{format_bytes(each)} every {count_of(round(steps), 'step')}, {span}"
    return f"{format_bytes(trend.rate)} a step {span}"


def _describe_end(digest: Digest, room: Headroom, steps_left: int) -> str:
    limit = f"{format_bytes(room.limit_bytes)} of {limit_name(room.kind)}"
    last = digest.steps.last
    planned = digest.schedule.last_step - last.step if digest.schedule and last else 0
    to_go = f", with {planned:,} to go" if planned > 0 else ""
    return f"At that rate the {limit} would last {count_of(steps_left, 'more step')}{to_go}."
