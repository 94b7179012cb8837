"""Steady growth in tensors, the process or the loader's workers."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.findings.remedies import FIND_HOLDER
from paddle_trainer.analysis.findings.trend import Trend, find_growth, lifetimes
from paddle_trainer.analysis.headroom import headroom_under, limit_name, tightest
from paddle_trainer.analysis.readings import peak_of, step_peak
from paddle_trainer.analysis.wording import count_of
from paddle_trainer.units import KIB, MIB, format_bytes

_LEAST_SHARE = 0.02  # of the level at which the series began
_LEAST_TENSOR_BYTES = 512 * KIB  # the counter is exact
_LEAST_HOST_BYTES = 32 * MIB  # malloc and Python's own caches move by less
_RESIDENT_PER_TENSOR_BYTE = 2  # at worst, with what malloc keeps

_WORDING = {
    "tensors": ("Tensors grew", FIND_HOLDER),
    "process": (
        "The process's memory grew, outside tensors,",
        "Look for a list or a cache that grows in the data set, the collator or a callback.",
    ),
    "workers": (
        "The loader's workers grew",
        "Each worker has its own copy of what the data set caches: drop the cache or bound it. Keep rows in numpy "
        "or Arrow arrays, since reading Python objects copies their pages. A lower dataloader_num_workers makes "
        "fewer copies.",
    ),
}


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    tensors, process = _in_tensors(digest), _in_process(digest)
    if tensors and process and process.rate <= _RESIDENT_PER_TENSOR_BYTE * tensors.rate:
        process = None
    for memory, trend in (("tensors", tensors), ("process", process), ("workers", _in_workers(digest))):
        if trend:
            yield _finding(digest, memory, trend)


def _least(values: list[int], least_bytes: int) -> float:
    return max(least_bytes, _LEAST_SHARE * values[0] if values else 0)


def _in_tensors(digest: Digest) -> Trend | None:
    floors = digest.steps.tensor_floors
    trend = find_growth(floors.steps, floors.values, least=_least(floors.values, _LEAST_TENSOR_BYTES), points=6)
    if trend is None or digest.tensors_kept is None:
        return trend
    was_garbage = 2 * (floors.values[-1] - digest.tensors_kept) > trend.growth
    return None if was_garbage else trend


def _in_process(digest: Digest) -> Trend | None:
    floors = digest.steps.rss_floors
    # On a CPU each larger batch leaves the heap larger.
    heap = _RESIDENT_PER_TENSOR_BYTE * digest.steps.peak_spread if digest.header.device == "cpu" else 0
    return find_growth(floors.steps, floors.values, least=_least(floors.values, _LEAST_HOST_BYTES) + heap, points=12)


def _in_workers(digest: Digest) -> Trend | None:
    steps, values = digest.worker_floors.steps, digest.worker_floors.values
    trends = (
        find_growth(steps[life], values[life], least=_least(values[life], _LEAST_HOST_BYTES), points=6)
        for life in lifetimes(values)
    )
    return next(filter(None, trends), None)


def _finding(digest: Digest, memory: str, trend: Trend) -> Finding:
    subject, advice = _WORDING[memory]
    message = f"{subject} by {format_bytes(trend.rate)} a step from step {trend.first_step:,} to {trend.last_step:,}."
    evidence: dict[str, int | float | str] = {"memory": memory, "bytes_per_step": round(trend.rate)}
    on_device = memory == "tensors" and digest.header.device != "cpu"
    limit, step = tightest(digest.room.limits, on_device=on_device), digest.steps.last
    own = step and (step_peak(step) if on_device else peak_of(step.rss))
    if limit and step and own:
        evidence["steps_left"] = left = int(headroom_under(limit, own).free_bytes / trend.rate)
        message += (
            f" At that rate the {format_bytes(limit.bytes)} of {limit_name(limit.kind)} "
            f"would last {count_of(left, 'more step')}"
        )
        planned = digest.schedule.last_step - step.step if digest.schedule else 0
        message += f", with {planned:,} to go." if planned > 0 else "."
    return Finding(id="memory_growth", severity="warning", message=message, advice=advice, evidence=evidence)
