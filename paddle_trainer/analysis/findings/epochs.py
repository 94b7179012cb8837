"""Finds a container that gains an item or a few in each epoch.

A loader's batches, and the garbage that they leave, move the levels by more than that. So the levels only raise a
suspicion, and the counts of a search decide. It is made in an epoch's first step, when a list for one epoch is empty.
"""

import math
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.findings.holders import Culprit, HolderSearches
from paddle_trainer.analysis.findings.suspicions import LEAST_BYTES, LEAST_IN_JUMPS, least_growth
from paddle_trainer.analysis.findings.trends import Trend
from paddle_trainer.analysis.step_totals import Floors
from paddle_trainer.trace.records import Holder, Holders

LEAST_EPOCH_STEPS = 4  # for each item that an epoch adds. With fewer, the growth is a slope.
_LEAST_EPOCHS = 3
_ABOUT = 0.25


class KeptEachEpoch(NamedTuple):
    trend: Trend
    culprit: Culprit


def _floors(digest: Digest, memory: str) -> Floors:
    return digest.steps.tensor_floors if memory == "tensors" else digest.steps.rss_floors


def has_risen_over_epochs(digest: Digest) -> bool:
    """Tell whether tensors or the process stayed higher through the last whole epoch than they were in the first."""
    ends = list(digest.pauses.epoch_ends)
    if len(ends) < 2:
        return False
    for memory in ("tensors", "process"):
        floors = _floors(digest, memory)
        in_last = [value for step, value in zip(floors.steps, floors.values, strict=True) if step > ends[-2]]
        if in_last and min(in_last) - min(floors.values) >= least_growth(floors.values, LEAST_BYTES[memory]):
            return True
    return False


def kept_each_epoch(digest: Digest, memory: str) -> KeptEachEpoch | None:
    """Find the largest container that has gained as many items in each epoch so far. `memory` is not the workers'."""
    searches = HolderSearches(digest, memory)
    pauses, last = digest.pauses, digest.steps.last
    at_start = next((search for search in searches.with_counts if search.step - 1 in pauses.epoch_ends), None)
    if at_start is None or not pauses.epoch_steps or last is None:
        return None
    later = [search for search in reversed(searches.with_counts) if search.step > at_start.step]
    found = []
    for holder in at_start.grown:
        items = _items_an_epoch(digest, holder, at_start)
        latest = _latest_sighting(digest, holder, items, at_start, later) if items else None
        if latest:
            culprit = searches.charged(latest, at_start)
            each, times = items * culprit.item_bytes, round(latest.count / items)
            trend = Trend(each / pauses.epoch_steps, pauses.first_epoch_end, last.step, each=each, times=times)
            found.append(KeptEachEpoch(trend, culprit))
    least = least_growth(_floors(digest, memory).values, LEAST_IN_JUMPS[memory])
    return max((kept for kept in found if kept.culprit.bytes >= least), key=lambda kept: kept.trend.rate, default=None)


def _items_an_epoch(digest: Digest, holder: Holder, search: Holders) -> int:
    """Count what an unbounded container gains in an epoch. It is 0 unless it has done so from the first on."""
    pauses = digest.pauses
    epochs = pauses.epochs_between(search.step - search.compared, search.step)
    if holder.capacity or holder.records or not (holder.count and holder.added and epochs):
        return 0
    items = holder.added * search.compared / epochs
    is_whole = math.isclose(items, round(items), abs_tol=_ABOUT) and round(items) >= 1
    if not is_whole or items * LEAST_EPOCH_STEPS > (pauses.epoch_steps or 0):
        return 0
    times, so_far = holder.count / items, pauses.epoch_ends[search.step - 1]
    if times < _LEAST_EPOCHS or not math.isclose(times, so_far, rel_tol=_ABOUT, abs_tol=1):
        return 0
    return round(items)


def _latest_sighting(
    digest: Digest, holder: Holder, items: int, search: Holders, later: list[Holders]
) -> Holder | None:
    """Follow a container through the later searches. None if one of them shows that it has stopped growing."""
    latest = holder
    for each in later:
        seen = next((other for other in each.grown if other.path == holder.path), None)
        if seen == latest:  # the last search repeats what it can no longer reach
            continue
        epochs = digest.pauses.epochs_between(search.step, each.step)
        if epochs and (seen is None or seen.count < holder.count + items * epochs):
            return None
        latest = seen or latest
    return latest
