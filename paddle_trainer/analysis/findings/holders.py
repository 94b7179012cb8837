"""Tells which of the holders that a search found explain a growth, and what to do about each kind."""

import math
from itertools import chain
from typing import Literal, NamedTuple

from msgspec.structs import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import HolderFigures
from paddle_trainer.analysis.findings.diagnosis import Advice
from paddle_trainer.analysis.findings.trends import Trend
from paddle_trainer.analysis.wording import Message
from paddle_trainer.trace.records import Holder, Holders

_WORTH_NAMING = 0.1  # of the growth, for each holder
_EXPLAINS = 0.3  # for all together. A search sees only a few steps, and a leak may come in bursts.
_LEAST_SIZE, _MOST_SIZE = 0.5, 4  # of the growth that was seen, for a holder that was seen only once
_ROUGHLY = 2  # resident memory may be sampled, and then misses its peak
_ENOUGH_ITEMS = 8
_AS_FAST = 0.7  # a list that is trimmed has slowed by more
_NEARLY = 0.15
_ITEMS_WITH_A_NOUN = ("Tensor", "ndarray", "str", "bytes")
_BUILTIN_ITEMS = ("list", "tuple", "dict", "set", "float", "int")


class Culprit(NamedTuple):
    """A holder, with the bytes that it is charged with."""

    holder: Holder
    bytes: int
    pins_graph: bool = False
    compared: int = 0  # the steps over which its items were counted
    step: int = 0  # of the search that found it. Searches are rare, and it may be gone by the last.

    @property
    def item_bytes(self) -> float:
        return self.bytes / max(self.holder.count, 1)

    def evidence(self) -> HolderFigures:
        return HolderFigures(path=self.holder.path, bytes=self.bytes, count=self.holder.count or 1)


def is_possible(holder: Holder, digest: Digest) -> bool:
    """Tell whether the process was ever as large as a holder. Traces of format 1.1 can weigh one at far more."""
    sizes = [digest.rss_peak, digest.workers_peak]
    if digest.failure:
        sizes.append(digest.failure.rss)
    most = sum(size for size in sizes if size)
    return not most or holder.host_bytes <= _ROUGHLY * most


class HolderSearches:
    """The searches that bear on one memory: "tensors", "process" or "workers"."""

    def __init__(self, digest: Digest, memory: str) -> None:
        self._digest = digest
        self._memory = memory
        self._in_tensors = memory == "tensors"
        self._copies = 1
        if memory == "workers":  # a search sees one of them, and each has the like
            self._copies = max(digest.workers, 1)
        self._latest_first = [
            replace(
                search,
                grown=[holder for holder in search.grown if is_possible(holder, digest)],
                large=[holder for holder in search.large if is_possible(holder, digest)],
            )
            for search in reversed(digest.searches)
            if search.in_worker == (memory == "workers")
        ]
        self.with_counts = [search for search in self._latest_first if search.compared]

    def culprits(self, trend: Trend) -> list[Culprit]:
        """Return the holders of the latest search that explains the trend's rate, or else its size, largest first."""
        by_rate = (self._explain_rate(search, trend) for search in self._latest_first)
        by_size = (self._explain_size(search, trend) for search in self._latest_first)
        culprits: list[Culprit] = next(filter(None, chain(by_rate, by_size)), [])
        most = self._peak()
        if most:  # a graph's size is worked out from the growth, and may come out above all there is
            culprits = [culprit._replace(bytes=min(culprit.bytes, most)) for culprit in culprits]
        return sorted(culprits, key=lambda culprit: -culprit.bytes)

    def gaining(self) -> list[Culprit]:
        """Return the containers that gained items at the latest search, about as fast as ever, largest first."""
        if not self.with_counts:
            return []
        fastest: dict[str, float] = {}
        for search in self.with_counts:
            for holder in search.grown:
                if holder.added and holder.added * search.compared >= _ENOUGH_ITEMS:
                    fastest[holder.path] = max(holder.added, fastest.get(holder.path, 0))
        latest = self.with_counts[0]
        containers = [
            self.charged(holder, latest)
            for holder in latest.grown
            if holder.count and (holder.added or 0) >= _AS_FAST * fastest.get(holder.path, 0)
        ]
        return sorted(containers, key=lambda culprit: -culprit.bytes)

    def bytes_a_step(self, container: Culprit) -> float:
        return (container.holder.added or 0) * container.item_bytes * self._copies

    def size_when_filled(self, field: Culprit) -> float:
        """Return what a field of records will take once every record has it. Workers share that out over an epoch."""
        return field.item_bytes * field.holder.records

    def could_have_found(self, trend: Trend) -> bool:
        """Tell whether a search reached all the program's objects, and compared their counts while memory grew."""
        least_steps = trend.each / trend.rate if trend.comes_in_jumps else 0
        return any(
            not search.is_partial and search.compared > least_steps and search.step > trend.first_step
            for search in self.with_counts
        )

    def full_sizes(self, named: list[Culprit]) -> dict[str, float]:
        """Return, by path, the full size of each bounded holder that is `named` or was seen to grow."""
        latest: dict[str, Culprit] = {}
        for search in reversed(self._latest_first):
            latest |= {holder.path: self.charged(holder, search) for holder in search.grown}
        for culprit in named:
            if culprit.pins_graph or culprit.holder.path not in latest:
                latest[culprit.holder.path] = culprit
        are_tensors_resident = not self._in_tensors and self._digest.header.device == "cpu"
        sizes = {}
        for path, culprit in latest.items():
            holder = culprit.holder
            if holder.capacity and holder.count:
                item = culprit.item_bytes + are_tensors_resident * holder.tensor_bytes / holder.count
                sizes[path] = item * holder.capacity * self._copies
        return sizes

    def _peak(self) -> int | None:
        digest = self._digest
        if self._memory == "workers":
            return digest.workers_peak
        if self._memory == "process":
            return digest.rss_peak
        if digest.service and digest.service.top:
            return digest.service.top.bytes
        return max([*digest.steps.phase_peaks, *(peak.bytes for peak in digest.peaks.values()), digest.steps.live or 0])

    def charged(self, holder: Holder, search: Holders) -> Culprit:
        size = holder.size(in_tensors=self._in_tensors)
        pins_graph = self._in_tensors and _has_heavy_graphs(holder)
        return Culprit(holder, size, pins_graph, search.compared, step=holder.last_seen or search.step)

    def _explain_rate(self, search: Holders, trend: Trend) -> list[Culprit]:
        rate = trend.rate / self._copies
        grown = [self.charged(holder, search) for holder in search.grown]
        named = [culprit for culprit in grown if _own_rate(culprit) >= _WORTH_NAMING * rate]
        unexplained = rate - sum(map(_own_rate, grown))
        # A graph that could not be weighed is charged with what nothing else explains.
        with_graphs = [culprit for culprit in grown if culprit.holder.has_graph]
        are_weighed = any(culprit.pins_graph for culprit in named)
        if with_graphs and not are_weighed and unexplained >= _EXPLAINS * rate:
            graph = max(with_graphs, key=lambda culprit: culprit.holder.count)
            pinned = trend.growth
            if graph.holder.count and graph.holder.added:
                pinned = unexplained * graph.holder.count / graph.holder.added
            others = [culprit for culprit in named if culprit is not graph]
            return [graph._replace(bytes=graph.bytes + round(pinned), pins_graph=True), *others]
        if unexplained > (1 - _EXPLAINS) * rate:
            return []
        return named

    def _explain_size(self, search: Holders, trend: Trend) -> list[Culprit]:
        # If counts were compared, it must be one that grew. But a few steps need not span a jump.
        suspects = list(search.grown)
        if not search.compared or trend.comes_in_jumps:
            suspects += search.large
        for holder in suspects:
            culprit = self.charged(holder, search)
            if _LEAST_SIZE * trend.growth <= culprit.bytes * self._copies <= _MOST_SIZE * trend.growth:
                return [culprit]
        return []


def _has_heavy_graphs(holder: Holder) -> bool:
    return holder.graph_bytes > _WORTH_NAMING * holder.tensor_bytes


def _own_rate(culprit: Culprit) -> float:
    added = culprit.holder.added or 0
    if culprit.holder.count:
        return added * culprit.item_bytes
    return min(added, culprit.bytes)


def holder_phrase(culprit: Culprit) -> Message:
    """Describe a holder, as in "`LossHistory.values`, a list of 412 tensors of 256 x 256, 103.0 MiB"."""
    holder, count = culprit.holder, culprit.holder.count or 1
    if holder.item in _ITEMS_WITH_A_NOUN:
        what = Message(f"item.{holder.item}", count=count)
    elif holder.item in _BUILTIN_ITEMS:
        what = Message("item.builtin", type=holder.item, count=count)
    else:
        what = Message("item", type=holder.item, count=count)
    if holder.count and not holder.records:
        what = Message("holder.container", type=holder.type, count=count, item=what)
    if holder.shape:
        what = Message("holder.shaped", what=what, shape=holder.shape)
    if holder.records:
        return Message(
            "holder.field", path=holder.path, what=what, count=count, records=holder.records, size=culprit.bytes
        )
    are_weighed = _has_heavy_graphs(holder) and culprit.bytes >= holder.graph_bytes  # not if it is the host's bytes
    if are_weighed and holder.shares_graphs:
        return Message("holder.with_shared_graphs", path=holder.path, what=what, size=culprit.bytes)
    if are_weighed or culprit.pins_graph:
        return Message("holder.with_graphs", path=holder.path, what=what, size=culprit.bytes, count=count)
    return Message("holder", path=holder.path, what=what, size=culprit.bytes)


def pace_phrase(culprit: Culprit, trend: Trend, unit: Literal["step", "call"] = "step") -> Message | None:
    """Say how fast a container gains items, if enough were counted. One in two steps may have been the one in ten."""
    added = culprit.holder.added
    if not (culprit.holder.count and added) or culprit.holder.records or trend.comes_in_jumps:
        return None
    if added != round(added) and added * culprit.compared < _ENOUGH_ITEMS:
        return None
    if math.isclose(added, round(added), rel_tol=_NEARLY):
        return Message(f"pace.each_{unit}", count=round(added))
    if math.isclose(1 / added, round(1 / added), rel_tol=_NEARLY):
        return Message(f"pace.in_{unit}s", count=round(1 / added))
    return Message(f"pace.uneven_{unit}s", added=added)


def advice_for(culprit: Culprit, *, trains: bool = True) -> Advice:
    """Advise on a holder. `trains` is whether a backward follows the passes that fill it. None does in prediction."""
    holder, figures = culprit.holder, {"path": culprit.holder.path}
    if culprit.pins_graph or _has_heavy_graphs(holder):
        return Advice("drop_graph" if trains else "no_grad.kept_outputs", figures=figures)
    if holder.capacity:
        return Advice("keep_less.bounded", figures={"path": holder.path, "count": holder.capacity})
    if holder.records:
        return Advice("keep_less.in_records", figures=figures)
    if holder.path.endswith("'s cache"):
        return Advice("bound_cache.function", figures=figures)
    if holder.count and holder.item != "Tensor" and "dict" in holder.type.lower():
        return Advice("bound_cache.dict", figures=figures)
    return Advice("keep_less", figures=figures)
