"""Finds growth over calls that is no leak: a cache by input shape, or an allocator that keeps what was freed."""

from collections.abc import Iterator
from statistics import median, median_low
from typing import cast

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import RankSummary, Severity
from paddle_trainer.analysis.findings.call_growth import leaks_in_calls
from paddle_trainer.analysis.findings.call_peaks import smaller_input
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.findings.inputs import input_sentence
from paddle_trainer.analysis.wording import Message
from paddle_trainer.trace.records import Calls, Level
from paddle_trainer.units import MIB

_WARM_UP = 3  # levels
_LATEST = 5  # levels. Another thread may be in the middle of a large request at one or two.
_LEAST_LEVELS = 8
_LEAST_SHAPES = 16
_LEAST_SHAPE_CACHE = 16 * MIB
_LEAST_KEPT, _SHARE_OF_PROCESS, _SHARE_OF_RISE = 48 * MIB, 0.1, 0.3
_LEAST_DEVICE_CACHE, _TIMES_A_CALL = 32 * MIB, 3
_RECENT_LEVELS = 16


def cached_memory(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find the caches that hold much. What a leak has taken is not theirs."""
    calls = digest.service
    if calls is None or len(calls.levels) < _LEAST_LEVELS:
        return
    leaks = leaks_in_calls(digest)
    is_on_host = digest.header.device == "cpu"
    held = sum(leak.trend.growth for leak in leaks if leak.culprits and (is_on_host or leak.memory == "process"))
    by_shapes = _cached_by_shapes(calls.levels, held)
    found = []
    if by_shapes >= _LEAST_SHAPE_CACHE and calls.levels[-1].shapes >= _LEAST_SHAPES:
        found.append(_shape_cache(calls, by_shapes))
    if not leaks:
        found += _host_allocator(calls, by_shapes)
    if not leaks and rank.status != "out_of_memory":
        found += [*_kept_buffers(calls), *_device_allocator(calls)]
    yield from sorted(found, key=lambda diagnosis: cast(int, diagnosis.evidence["bytes"]), reverse=True)


def _cached_by_shapes(levels: list[Level], held: float) -> int:
    """Take what calls with a new shape have left behind, if the process still has it."""
    first, last = levels[0], levels[-1]
    in_use = [level.rss if level.heap_used is None else level.heap_used for level in (first, last)]
    still_there = in_use[1] - in_use[0] - max(last.host_tensors - first.host_tensors, held)
    return round(min(last.kept_by_shapes - first.kept_by_shapes, still_there))


def _shape_cache(calls: Calls, size: int) -> Diagnosis:
    first, last = calls.levels[0], calls.levels[-1]
    shapes = sum(predictor.distinct_shapes for predictor in calls.predictors)
    most_varied = max(calls.predictors, key=lambda predictor: predictor.distinct_shapes)
    uses_onednn = any(predictor.uses_onednn for predictor in calls.predictors)
    sentences = [
        Message("shape_cache", before=first.rss, after=last.rss, size=size, shapes=shapes),
        Message("shape_cache.onednn" if uses_onednn else "shape_cache.any", name=most_varied.name),
    ]
    advice = [Advice("round_shapes")]
    if uses_onednn:
        advice = [*advice, Advice("onednn_off", {"onednn": False}), Advice("onednn_capacity")]
    if _kept_free(calls.levels) >= _LEAST_KEPT:  # blocks of ever new sizes leave holes in the heap
        advice.append(Advice("malloc_threshold.too"))
    evidence: EvidenceByName = {
        "memory": "process",
        "cause": "shape_cache",
        "bytes": size,
        "distinct_shapes": shapes,
        "bytes_per_shape": size // last.shapes,
    }
    return Diagnosis("memory_growth", "warning", sentences, advice, evidence)


def _kept_free(levels: list[Level]) -> int:
    """Return how much more malloc keeps than after the warm-up. What it has trimmed is free, but not resident."""
    if levels[0].heap_free is None:
        return 0
    early, late = levels[:_WARM_UP], levels[-_LATEST:]
    free = median_low(level.heap_free or 0 for level in late) - max(level.heap_free or 0 for level in early)
    unused = [[level.rss - (level.heap_used or 0) for level in part] for part in (early, late)]
    return min(free, median_low(unused[1]) - max(unused[0]))


def _host_allocator(calls: Calls, by_shapes: int) -> Iterator[Diagnosis]:
    before, after, size = calls.levels[0].rss, calls.levels[-1].rss, _kept_free(calls.levels)
    if size < max(_LEAST_KEPT, _SHARE_OF_PROCESS * before, _SHARE_OF_RISE * (after - before), by_shapes):
        return
    sentences = [Message("allocator.host", before=before, after=after, size=size)]
    evidence: EvidenceByName = {"memory": "process", "cause": "allocator", "bytes": size}
    severity: Severity = "warning" if size > before else "info"
    yield Diagnosis("memory_growth", severity, sentences, [Advice("malloc_threshold"), Advice("malloc_trim")], evidence)


def _kept_buffers(calls: Calls) -> Iterator[Diagnosis]:
    """Find a predictor that keeps its tensors between calls, as one of Paddle 2's models does."""
    predictor = max(calls.predictors, key=lambda each: each.buffers)
    rise = min(level.tensors for level in calls.levels[-_WARM_UP:]) - calls.levels[0].tensors
    size = min(predictor.buffers, rise)
    if size < max(_LEAST_KEPT, _SHARE_OF_PROCESS * calls.levels[0].rss):
        return
    sentences = [Message("allocator.buffers", name=predictor.name, size=size), input_sentence(predictor.unusual)]
    advice = [Advice("release_cache")]
    if predictor.unusual:
        advice.insert(0, smaller_input(predictor, (), predictor.unusual))
    evidence: EvidenceByName = {"memory": "tensors", "cause": "allocator", "bytes": size}
    yield Diagnosis("memory_growth", "info", sentences, advice, evidence)


def _device_allocator(calls: Calls) -> Iterator[Diagnosis]:
    last = calls.levels[-1]
    usual = median(level.call_peak for level in calls.levels[-_RECENT_LEVELS:])
    if not (last.reserved and usual) or last.reserved < max(_TIMES_A_CALL * usual, usual + _LEAST_DEVICE_CACHE):
        return
    sentences = [Message("allocator.device", reserved=last.reserved, tensors=last.tensors)]
    evidence: EvidenceByName = {
        "memory": "device",
        "cause": "allocator",
        "bytes": last.reserved - last.tensors,
        "reserved_bytes": last.reserved,
        "tensor_bytes": last.tensors,
    }
    largest = max(calls.predictors, key=lambda predictor: (predictor.peak and predictor.peak.bytes) or 0)
    advice = [Advice("release_cache.of_layer" if largest.is_layer else "release_cache")]
    peak = largest.peak
    if peak and peak.shapes and calls.top and calls.top.bytes >= 2 * usual:
        shape = largest.unusual.shape if largest.unusual else peak.shapes[0]
        sentences.append(Message("allocator.call", number=peak.number, name=largest.name, shape=shape, size=peak.bytes))
        evidence = {**evidence, "call": peak.number, "input_shape": shape}
    if largest.unusual:
        advice.append(smaller_input(largest, (), largest.unusual))
    yield Diagnosis("memory_growth", "info", sentences, advice, evidence)
