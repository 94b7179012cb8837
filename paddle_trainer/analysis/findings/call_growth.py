"""Finds a leak in a program whose unit is a call: memory that is held in Python, or else native memory."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Headroom, RankSummary, Severity
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.findings.growth import is_pressing
from paddle_trainer.analysis.findings.holders import Culprit, HolderSearches, advice_for, holder_phrase, pace_phrase
from paddle_trainer.analysis.findings.suspicions import LEAST_BYTES, RESIDENT_PER_TENSOR_BYTE
from paddle_trainer.analysis.findings.trends import Trend, beyond_falls, find_slope
from paddle_trainer.analysis.headroom import headroom_under, tightest
from paddle_trainer.analysis.wording import Message
from paddle_trainer.trace.records import Level

_POINTS = {"tensors": 6, "process": 12}
_BUCKETS = 48
_LEAST_CALLS_WITHOUT_A_HOLDER = 32  # each thread's first calls set things up
_INPUTS_LEFT_OVER = 2  # times what a call needs: a loop's variables and a predictor's buffers hold the last call's
_BUFFER_MARGIN = 1.25
_LEAST_COPIES = 32  # fewer may be one for each thread of a pool
_BYTES_OF_AN_OBJECT = 64
_MOSTLY = 0.5
_PATIENT_CALLS = 1000  # a table of sessions that is trimmed looks like a leak until it is full


class CallLeak(NamedTuple):
    """Growth that nothing excuses, from its first level to its last."""

    memory: str
    trend: Trend
    first: Level
    last: Level
    culprits: list[Culprit]
    was_searched: bool
    is_of_predictors: bool = False  # they pile up

    def rise(self, figure: Callable[[Level], int | None]) -> int:
        return (figure(self.last) or 0) - (figure(self.first) or 0)

    def is_mostly(self, size: float) -> bool:
        return size >= _MOSTLY * self.trend.growth


def suspicions_in_calls(digest: Digest) -> dict[str, Trend]:
    """Return the growth of "tensors" and of the "process", beyond what malloc keeps free and shapes have cached."""
    levels = digest.service.levels if digest.service else []
    series = {
        "tensors": [level.tensors for level in levels],
        "process": [level.rss - (level.heap_free or 0) - level.kept_by_shapes for level in levels],
    }
    calls = [level.calls for level in levels]
    trends = {memory: _find_trend(calls, values, memory) for memory, values in series.items()}
    return {memory: trend for memory, trend in trends.items() if trend}


def _find_trend(calls: list[int], values: list[int], memory: str) -> Trend | None:
    """Try the whole run, then its last half, and so on. The readings are not evenly spaced, and a slope needs that."""
    if len(values) < _POINTS[memory] or max(values) - min(values) < LEAST_BYTES[memory]:
        return None
    least = beyond_falls(values, LEAST_BYTES[memory])
    span = calls[-1] - calls[0]
    while True:
        floors = _floors(calls, values, calls[-1] - span, span)
        if len(floors) < _POINTS[memory]:
            return None
        lows, at = zip(*floors, strict=True)
        evenly = np.linspace(at[0], at[-1], len(floors)).round()
        even_lows = np.interp(evenly, at, lows)
        trend = find_slope(list(map(int, evenly)), list(map(int, even_lows)), least=least, points=_POINTS[memory])
        if trend:
            return trend
        span //= 2


def _floors(calls: list[int], values: list[int], start: int, span: int) -> list[tuple[int, int]]:
    """Return the lowest value in each of some equal stretches, with its call."""
    points = [(value, call) for call, value in zip(calls, values, strict=True) if call >= start]
    return [min(group) for _, group in groupby(points, lambda point: (point[1] - start) * _BUCKETS // (span + 1))]


def leaks_in_calls(digest: Digest) -> list[CallLeak]:
    trends = suspicions_in_calls(digest)
    leaks = {memory: _find_leak(digest, memory, trend) for memory, trend in trends.items()}
    tensors, process = leaks.get("tensors"), leaks.get("process")
    if tensors and process and not digest.device_has_own_memory:
        is_the_same = process.trend.rate <= RESIDENT_PER_TENSOR_BYTE * tensors.trend.rate
        if is_the_same:
            del leaks["process"]
    found = [leak for leak in leaks.values() if leak]
    piling = piling_predictors(digest)
    return [piling] if piling and not any(leak.culprits for leak in found) else found


def piling_predictors(digest: Digest) -> CallLeak | None:
    """Find that the number of living predictors has risen in each quarter of the run. That is exact, unlike bytes."""
    levels = digest.service.levels if digest.service else []
    if not levels or levels[-1].copies < _LEAST_COPIES:
        return None
    first, last = levels[0], levels[-1]
    counts = [next(each.copies for each in levels if 4 * each.calls >= quarter * last.calls) for quarter in range(5)]
    memory, rise = "process", last.rss - first.rss
    if digest.header.device != "cpu":
        memory, rise = "tensors", last.tensors - first.tensors
    if rise <= 0 or any(after <= before for before, after in pairwise(counts)):
        return None
    trend = Trend(rise / (last.calls - first.calls), first.calls, last.calls)
    return CallLeak(memory, trend, first, last, [], was_searched=False, is_of_predictors=True)


def _find_leak(digest: Digest, memory: str, trend: Trend) -> CallLeak | None:
    assert digest.service
    levels = [level for level in digest.service.levels if level.calls >= trend.first_step]
    searches = HolderSearches(digest, memory)
    culprits = searches.culprits(trend)
    if not culprits and memory == "tensors" and digest.header.device == "cpu":
        searches = HolderSearches(digest, "process")  # Paddle counts the arrays that it has made as tensors
        culprits = searches.culprits(trend)
    room = _room(digest, memory, levels[-1])
    buffers = {
        path: size
        for path, size in searches.full_sizes(culprits).items()
        if not room or size <= room.free_bytes + trend.growth
    }
    culprits = [culprit for culprit in culprits if culprit.holder.path not in buffers]
    excused = _BUFFER_MARGIN * sum(buffers.values()) + _due_to_inputs(digest, memory, levels)
    if trend.growth - excused < LEAST_BYTES[memory]:  # no input, however large, adds items to a container
        culprits = [culprit for culprit in culprits if culprit.holder.count and culprit.bytes >= LEAST_BYTES[memory]]
        if not culprits:
            return None
    leak = CallLeak(memory, trend, levels[0], levels[-1], culprits, was_searched=searches.could_have_found(trend))
    is_long = trend.last_step - trend.first_step >= _LEAST_CALLS_WITHOUT_A_HOLDER
    return leak if culprits or (is_long and _asks_for_more(leak)) else None


def _asks_for_more(leak: CallLeak) -> bool:
    """Tell a leak from the first use of memory that was there all along, as of a ring buffer or a mapped file."""
    asked_for = max(leak.rise(lambda level: level.mapped), leak.rise(lambda level: level.heap_used))
    return leak.memory == "tensors" or leak.is_mostly(asked_for)


def _due_to_inputs(digest: Digest, memory: str, levels: Sequence[Level]) -> float:
    """Return the most that `memory` may have grown by because the inputs were ever larger, or ever new."""
    first, last = levels[0], levels[-1]
    third = max(len(levels) // 3, 1)
    early, late = (max(level.need for level in part) for part in (levels[:third], levels[-third:]))
    size = 1.5 * _INPUTS_LEFT_OVER * max(late - early, 0)  # the first third has risen too
    if memory == "tensors":
        return size
    size += max(last.kept_by_shapes - first.kept_by_shapes, 0)  # compiled kernels, which lie outside the heap
    if not digest.device_has_own_memory:
        size += max((last.reserved or 0) - (first.reserved or 0), 0)
    return size


def _room(digest: Digest, memory: str, level: Level) -> Headroom | None:
    if memory == "tensors" and digest.header.device != "cpu":
        return headroom_under(tightest(digest.room.limits, on_device=True), max(level.tensor_peak, level.tensors))
    return headroom_under(tightest(digest.room.limits, on_device=False), level.rss_peak)


def growth_in_calls(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find steady growth that no cache explains, and say why it grows."""
    for leak in leaks_in_calls(digest):
        trend = leak.trend
        pace = Message("call_growth.pace", size=trend.rate, first=trend.first_step, last=trend.last_step)
        cause, explanation, advice = _explain(digest, leak)
        sentences = [Message(f"call_growth.{leak.memory}", pace=pace), *explanation]
        room, calls_left = _room(digest, leak.memory, leak.last), None
        severity: Severity = "warning"
        if room:
            calls_left = int(room.free_bytes / trend.rate)
            sentences.append(Message("call_growth.left", limit=room.limit_bytes, kind=room.kind, count=calls_left))
            if rank.status == "running" and not is_pressing(trend, room, _PATIENT_CALLS):
                severity = "info"
                sentences.append(Message("growth.may_level_off"))
        evidence: EvidenceByName = {
            "memory": leak.memory,
            "cause": cause,
            "bytes_per_call": round(trend.rate),
            "calls_left": calls_left,
            "holders": [culprit.evidence() for culprit in leak.culprits] or None,
        }
        yield Diagnosis("memory_growth", severity, sentences, advice, evidence)


class _Explanation(NamedTuple):
    cause: str | None
    sentences: list[Message]
    advice: list[Advice]


def _explain(digest: Digest, leak: CallLeak) -> _Explanation:
    if leak.is_of_predictors:
        return _Explanation("held", [Message("call_growth.copies", count=leak.last.copies)], [Advice("one_predictor")])
    if leak.culprits:
        culprit = leak.culprits[0]
        return _Explanation("held", [_holder_sentence(leak, culprit)], [advice_for(culprit, trains=False)])
    if not leak.was_searched:
        return _Explanation(None, [], [Advice("find_holder.in_service")])
    objects = leak.rise(lambda level: level.python_objects)
    if leak.memory == "tensors" or leak.is_mostly(objects * _BYTES_OF_AN_OBJECT):
        is_python = leak.memory != "tensors" or (digest.service and digest.service.predictors[0].is_layer)
        cause = "held" if is_python else None
        return _Explanation(cause, [Message("call_growth.out_of_sight")], [Advice("find_holder.in_service")])
    if leak.last.heap_free is None:
        return _Explanation(None, [Message("call_growth.no_heap")], [Advice("native_memory.in_service")])
    return _explain_native(leak)


def _holder_sentence(leak: CallLeak, culprit: Culprit) -> Message:
    holder, pace = holder_phrase(culprit), pace_phrase(culprit, leak.trend, "call")
    if culprit.step < leak.trend.last_step:
        return Message("call_growth.holder_then", call=culprit.step, holder=holder, pace=pace)
    return Message("growth.holder", holder=holder, pace=pace)


def _explain_native(leak: CallLeak) -> _Explanation:
    sentences = [Message("call_growth.native")]
    if leak.is_mostly(leak.rise(lambda level: level.kept_by_repeats)):
        return _Explanation("native", [*sentences, Message("call_growth.inside")], [Advice("native_memory.in_model")])
    if leak.is_mostly(leak.rise(lambda level: level.heap_used)):
        sentences.append(Message("call_growth.outside"))
    return _Explanation("native", sentences, [Advice("native_memory.in_service")])
