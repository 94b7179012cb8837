"""Finds memory that grows, and that neither ever larger batches nor a bounded buffer account for."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Headroom, RankSummary, Severity
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.findings.epochs import kept_each_epoch
from paddle_trainer.analysis.findings.holders import Culprit, HolderSearches, advice_for, holder_phrase, pace_phrase
from paddle_trainer.analysis.findings.suspicions import LEAST_BYTES, RESIDENT_PER_TENSOR_BYTE, due_to_inputs, suspicions
from paddle_trainer.analysis.findings.trends import Trend
from paddle_trainer.analysis.headroom import headroom_under, tightest
from paddle_trainer.analysis.step_totals import peak_of, step_peak
from paddle_trainer.analysis.wording import Message

_MEMORIES = ("tensors", "process", "workers")
_UNEVEN_ITEMS = 1.25  # a buffer's full size is estimated from the items that it has so far
# A list that is about to be trimmed looks just like a leak. So a run that goes on is warned only once the growth has
# lasted so long, or has taken so much of the memory that was free.
_PATIENT_STEPS = 256
_PATIENT_SHARE = 0.05
_MOSTLY = 0.5
_FEW_SHAPES = 16
_ABOUT = 0.15
_STEPS_FOR_A_WORKERS_PACE = 8  # for each worker, since they take turns
_ADVICE_WITHOUT_A_HOLDER = {
    "tensors": Advice("find_holder"),
    "process": Advice("bound_cache.process"),
    "workers": Advice("bound_cache.workers"),
}


class _Leak(NamedTuple):
    """Growth that nothing excuses, and the holders that explain it."""

    trend: Trend
    culprits: list[Culprit]


def memory_growth(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find steady growth in tensors, the process or the loader's workers."""
    trends = suspicions(digest)
    leaks = {memory: _find_leak(digest, memory, trend) for memory, trend in trends.items()}
    for memory in ("tensors", "process"):
        leaks[memory] = _by_epoch_if_clearer(digest, memory, leaks.get(memory))
    in_tensors, in_process = leaks["tensors"], leaks["process"]
    if in_tensors and in_process:
        tensors_rate = trends.get("tensors", in_tensors.trend).rate
        is_the_same = trends.get("process", in_process.trend).rate <= RESIDENT_PER_TENSOR_BYTE * tensors_rate
        if is_the_same:
            del leaks["process"]
    for memory in _MEMORIES:
        leak = leaks.get(memory)
        if leak:
            yield _diagnosis(digest, memory, leak, is_running=rank.status == "running")


def _by_epoch_if_clearer(digest: Digest, memory: str, leak: _Leak | None) -> _Leak | None:
    """Prefer what the counts show of each epoch, which is exact, unless the levels show a pause or another holder."""
    kept = kept_each_epoch(digest, memory)
    if kept is None:
        return leak
    if leak and (leak.trend.pause or any(other.holder.path != kept.culprit.holder.path for other in leak.culprits)):
        return leak
    return _Leak(kept.trend, [kept.culprit])


def _find_leak(digest: Digest, memory: str, trend: Trend) -> _Leak | None:
    searches = HolderSearches(digest, memory)
    culprits = searches.culprits(trend)
    if not culprits and _was_garbage(digest, memory, trend):
        return None
    buffers = _harmless_buffers(digest, memory, trend, searches.full_sizes(culprits))
    explained = due_to_inputs(digest, memory, trend) + sum(buffers.values())
    whole = _Leak(trend, [culprit for culprit in culprits if culprit.holder.path not in buffers])
    if not explained:
        return whole
    kept = _kept_in_containers(searches, trend, buffers, LEAST_BYTES[memory])
    if kept:
        explained += kept.trend.growth
    if trend.growth - explained >= LEAST_BYTES[memory]:
        return whole
    return kept


def _kept_in_containers(searches: HolderSearches, trend: Trend, buffers: Container[str], least: int) -> _Leak | None:
    """Find a leak where the levels prove nothing. No batch, however large, adds items to a container."""
    steps = trend.last_step - trend.first_step
    gaining = [culprit for culprit in searches.gaining() if culprit.holder.path not in buffers]
    keepers = [culprit for culprit in gaining if searches.bytes_a_step(culprit) * steps >= least]
    if not keepers:
        return None
    rate = min(sum(map(searches.bytes_a_step, keepers)), trend.rate)
    return _Leak(Trend(rate, trend.first_step, trend.last_step), keepers)


def _was_garbage(digest: Digest, memory: str, trend: Trend) -> bool:
    if memory != "tensors" or trend.pause or digest.tensors_kept is None:
        return False
    return 2 * (digest.steps.tensor_floors.values[-1] - digest.tensors_kept) > trend.growth


def _harmless_buffers(digest: Digest, memory: str, trend: Trend, full_sizes: dict[str, float]) -> dict[str, float]:
    """Return, by path, the most that each bounded holder may add to `memory`, if it will fit when it is full."""
    room = _room(digest, memory)
    margin = _UNEVEN_ITEMS if memory == "tensors" else RESIDENT_PER_TENSOR_BYTE
    return {
        path: margin * size for path, size in full_sizes.items() if not room or size <= room.free_bytes + trend.growth
    }


def _room(digest: Digest, memory: str) -> Headroom | None:
    """Return the headroom at the last step's peak."""
    step = digest.steps.last
    if step is None:
        return None
    if memory == "tensors" and digest.header.device != "cpu":
        return headroom_under(tightest(digest.room.limits, on_device=True), step_peak(step))
    return headroom_under(tightest(digest.room.limits, on_device=False), peak_of(step.rss))


def _cause(digest: Digest, memory: str, leak: _Leak, searches: HolderSearches) -> str | None:
    """Say why memory grows, if that is known."""
    if leak.culprits or memory == "tensors":
        return "held"
    if memory == "workers" or not digest.free_heap_floors.values:  # a worker also grows by the pages that it copies
        return None
    if _share_kept_by_malloc(digest, leak.trend) >= _MOSTLY:
        return "allocator"
    may_cache_shapes = digest.header.device != "cpu" and len(set(digest.steps.input_floors.values)) > _FEW_SHAPES
    return "native" if searches.could_have_found(leak.trend) and not may_cache_shapes else None


def _share_kept_by_malloc(digest: Digest, trend: Trend) -> float:
    free = digest.free_heap_floors.since(trend.first_step)
    steps = digest.free_heap_floors.steps[-len(free) :]
    return (free[-1] - free[0]) / max(steps[-1] - steps[0], 1) / trend.rate


def _diagnosis(digest: Digest, memory: str, leak: _Leak, *, is_running: bool) -> Diagnosis:
    trend, culprits = leak.trend, leak.culprits
    sentences = [Message(f"growth.{memory}", pace=_growth_phrase(digest, leak))]
    searches = HolderSearches(digest, memory)
    cause = _cause(digest, memory, leak, searches)
    advice = _ADVICE_WITHOUT_A_HOLDER[memory]
    if culprits:
        sentences.append(_holder_sentence(digest, memory, culprits[0], trend))
        advice = advice_for(culprits[0], trains=trend.pause != "evaluation")
    elif cause == "native":
        sentences.append(Message("growth.native"))
        advice = Advice("native_memory")
    elif cause == "allocator":
        sentences.append(Message("growth.allocator"))
        advice = Advice("malloc_threshold")

    room, steps_left = _room(digest, memory), None
    severity: Severity = "warning"
    final_size = None
    if len(culprits) == 1 and culprits[0].holder.records:
        final_size = searches.size_when_filled(culprits[0])
        key = "growth.when_filled_in_workers" if memory == "workers" else "growth.when_filled"
        sentences.append(Message(key, size=final_size))
    if room and (final_size is None or final_size > room.free_bytes + trend.growth):
        steps_left = int(room.free_bytes / trend.rate)
        to_go = _steps_to_go(digest)
        sentences.append(
            Message("growth.steps_left", limit=room.limit_bytes, kind=room.kind, count=steps_left, to_go=to_go)
        )
    if room and is_running and not is_pressing(trend, room, _PATIENT_STEPS):
        severity = "info"
        if final_size is None:
            sentences.append(Message("growth.may_level_off"))
    evidence: EvidenceByName = {
        "memory": memory,
        "bytes_per_step": round(trend.rate),
        "steps_left": steps_left,
        "pause": trend.pause,
        "cause": cause,
        "holders": [culprit.evidence() for culprit in culprits] or None,
    }
    return Diagnosis("memory_growth", severity, sentences, [advice], evidence)


def _holder_sentence(digest: Digest, memory: str, culprit: Culprit, trend: Trend) -> Message:
    holder, pace = holder_phrase(culprit), pace_phrase(culprit, trend)
    if memory != "workers" and culprit.step < trend.last_step:
        return Message("growth.holder_then", step=culprit.step, holder=holder, pace=pace)
    if memory != "workers":
        return Message("growth.holder", holder=holder, pace=pace)
    if culprit.compared < _STEPS_FOR_A_WORKERS_PACE * digest.workers:
        pace = None
    return Message("growth.holder_in_workers", holder=holder, pace=pace)


def is_pressing(trend: Trend, room: Headroom, patience: int) -> bool:
    """Tell whether growth has outlasted `patience`, in steps or calls, or has taken much of what was free."""
    has_lasted = trend.last_step - trend.first_step >= patience
    return has_lasted or trend.growth >= _PATIENT_SHARE * (room.free_bytes + trend.growth)


def _growth_phrase(digest: Digest, leak: _Leak) -> Message:
    trend, epoch = leak.trend, digest.pauses.epoch_steps
    if trend.pause:
        return Message(f"growth.each_{trend.pause}", size=trend.each, times=trend.times)
    item = 0.0
    if leak.culprits and leak.culprits[0].holder.count:
        item = leak.culprits[0].item_bytes
    jump = trend.each or item  # a long run's jumps are too close together to be seen
    steps = jump / trend.rate
    if math.isclose(jump, item, rel_tol=_ABOUT):  # that is exact, while the levels move with the loader's batches
        jump = item
    if epoch and epoch > 1 and math.isclose(steps, epoch, rel_tol=_ABOUT):
        pace = Message("growth.each_epoch", size=jump, steps=epoch)
    elif trend.comes_in_jumps:
        pace = Message("growth.in_jumps", size=jump, steps=round(steps))
    else:
        pace = Message("growth.each_step", size=trend.rate)
    return pace.with_figures(first=trend.first_step, last=trend.last_step)


def _steps_to_go(digest: Digest) -> Message | None:
    schedule, last = digest.schedule, digest.steps.last
    if schedule and last and schedule.last_step > last.step:
        return Message("growth.to_go", steps=schedule.last_step - last.step)
    return None
