"""Which of the holders that a search found explain a growth, and what to do about each kind."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Held, Remedy
from paddle_trainer.analysis.findings.trends import Trend
from paddle_trainer.analysis.wording import count_of, describe_shape
from paddle_trainer.trace.records import Holder, Holders
from paddle_trainer.units import format_bytes

_WORTH_NAMING = 0.1  # of the growth, for each holder
_EXPLAINS = 0.3  # for all together. A search sees only a few steps, and a leak may come in bursts.
_ABOUT_THE_SIZE = (0.5, 4)  # of the growth that was seen, for a holder that was seen only once
_ROUGHLY = 2  # resident memory may be sampled, and then misses its peak
_ENOUGH_ITEMS = 8
_AS_FAST = 0.7  # a list that is trimmed has slowed by more
_NEARLY = 0.15
_ITEMS = {"Tensor": "tensor", "ndarray": "array", "str": "string", "bytes": "byte string"}
_ITEMS |= {name: name for name in ("list", "tuple", "dict", "set", "float", "int")}
NATIVE = Remedy(
    id="native_memory",
    text="Look at native code that runs in each step, such as a custom operator, a decoder or a tokenizer.",
)


class Culprit(NamedTuple):
    holder: Holder
    bytes: int
    pins_graph: bool = False
    compared: int = 0  # the steps over which its items were counted

    @property
    def item_bytes(self) -> float:
        return self.bytes / max(self.holder.count, 1)

    def evidence(self) -> Held:
        return Held(path=self.holder.path, bytes=self.bytes, count=self.holder.count or 1)


def is_possible(holder: Holder, digest: Digest) -> bool:
    """Earlier releases could weigh a holder at far more than the process had."""
    seen = [digest.rss_peak, digest.workers_peak, digest.failure and digest.failure.rss]
    most = sum(size for size in seen if size)
    return not most or holder.host_bytes <= _ROUGHLY * most


def was_compared(digest: Digest, memory: str) -> bool:
    return any(search.compared for search in _searches(digest, memory))


def _searches(digest: Digest, memory: str) -> list[Holders]:
    """The latest first."""
    return [
        replace(
            search,
            grown=[holder for holder in search.grown if is_possible(holder, digest)],
            large=[holder for holder in search.large if is_possible(holder, digest)],
        )
        for search in reversed(digest.searches)
        if search.in_worker == (memory == "workers")
    ]


def _copies(digest: Digest, memory: str) -> int:
    """A search sees one worker, and each of them has the like."""
    return max(digest.workers, 1) if memory == "workers" else 1


def culprits(digest: Digest, memory: str, trend: Trend) -> list[Culprit]:
    """From the latest search that explains the trend's rate, or else its growth in all. The largest first."""
    in_tensors, searches = memory == "tensors", _searches(digest, memory)
    rate = trend.rate / _copies(digest, memory)
    found = (
        *(_by_rate(search, rate, trend.growth, in_tensors=in_tensors) for search in searches),
        *(_by_size(search, trend, in_tensors=in_tensors) for search in searches),
    )
    most = _all_there_is(digest, memory)
    named = [
        culprit._replace(bytes=min(culprit.bytes, most or culprit.bytes)) for culprit in next(filter(None, found), [])
    ]
    return sorted(named, key=lambda culprit: -culprit.bytes)


def _all_there_is(digest: Digest, memory: str) -> int | None:
    """A graph's size is worked out from the growth, and may come out above it."""
    if memory == "tensors":
        left = digest.steps.last.live if digest.steps.last else None
        return max([*digest.steps.phase_peaks, *(peak.bytes for peak in digest.peaks.values()), left or 0])
    return digest.workers_peak if memory == "workers" else digest.rss_peak


def gaining(digest: Digest, memory: str) -> list[Culprit]:
    """The containers that gained items at the latest search, and about as fast as ever. The largest first."""
    searches = [search for search in _searches(digest, memory) if search.compared]
    if not searches:
        return []
    fastest: dict[str, float] = {}
    for search in searches:
        for holder in search.grown:
            if holder.added and holder.added * search.compared >= _ENOUGH_ITEMS:
                fastest[holder.path] = max(holder.added, fastest.get(holder.path, 0))
    containers = [
        _sized(holder, searches[0], in_tensors=memory == "tensors")
        for holder in searches[0].grown
        if holder.count and (holder.added or 0) >= _AS_FAST * fastest.get(holder.path, 0)
    ]
    return sorted(containers, key=lambda culprit: -culprit.bytes)


def rate_of(container: Culprit, digest: Digest, memory: str) -> float:
    """Bytes a step."""
    return (container.holder.added or 0) * container.item_bytes * _copies(digest, memory)


def full_sizes(digest: Digest, memory: str, named: list[Culprit]) -> dict[str, float]:
    """By path, what each bounded holder takes when it is full, of those that are `named` or were seen to grow."""
    latest: dict[str, Culprit] = {}
    for search in reversed(_searches(digest, memory)):
        latest |= {holder.path: _sized(holder, search, in_tensors=memory == "tensors") for holder in search.grown}
    latest |= {each.holder.path: each for each in named if each.pins_graph or each.holder.path not in latest}
    sizes = {}
    for path, culprit in latest.items():
        holder = culprit.holder
        if holder.capacity and holder.count:
            is_resident = memory != "tensors" and digest.header.device == "cpu"
            item = culprit.item_bytes + is_resident * holder.tensor_bytes / holder.count
            sizes[path] = item * holder.capacity * _copies(digest, memory)
    return sizes


def _sized(holder: Holder, search: Holders, *, in_tensors: bool) -> Culprit:
    return Culprit(holder, holder.size(in_tensors=in_tensors), compared=search.compared)


def _by_rate(search: Holders, rate: float, growth: float, *, in_tensors: bool) -> list[Culprit]:
    rates = [(_rate_of(holder, in_tensors=in_tensors), holder) for holder in search.grown]
    named = [_sized(each, search, in_tensors=in_tensors) for own, each in rates if own >= _WORTH_NAMING * rate]
    unexplained = rate - sum(own for own, _ in rates)
    # No count of Python's sees into a graph, so it is charged with what nothing else explains.
    graph = max((each for each in search.grown if each.has_graph), key=lambda each: each.count, default=None)
    if graph and unexplained >= _EXPLAINS * rate:
        pinned = unexplained * graph.count / graph.added if graph.count and graph.added else growth
        size = graph.size(in_tensors=in_tensors) + round(pinned)
        others = [culprit for culprit in named if culprit.holder is not graph]
        return [Culprit(graph, size, pins_graph=True, compared=search.compared), *others]
    return named if unexplained <= (1 - _EXPLAINS) * rate else []


def _rate_of(holder: Holder, *, in_tensors: bool) -> float:
    size = holder.size(in_tensors=in_tensors)
    return (holder.added or 0) * size / holder.count if holder.count else min(holder.added or 0, size)


def _by_size(search: Holders, trend: Trend, *, in_tensors: bool) -> list[Culprit]:
    """If counts were compared, it must be one that grew. But a few steps need not span a jump."""
    low, high = _ABOUT_THE_SIZE
    suspects = search.grown if search.compared and not trend.comes_in_jumps else [*search.grown, *search.large]
    sized = [_sized(each, search, in_tensors=in_tensors) for each in suspects]
    return [culprit for culprit in sized if low * trend.growth <= culprit.bytes <= high * trend.growth][:1]


def describe_holder(culprit: Culprit) -> str:
    """As in "`LossHistory.values`, a list of 412 tensors of 256 x 256, 103.0 MiB"."""
    holder = culprit.holder
    item = _ITEMS.get(holder.item, f"{holder.item} object")  # no rule makes a plural of every class's name
    shape = f" of {describe_shape(holder.shape)}" if holder.shape else ""
    what = f"{holder.type} of {count_of(holder.count, item)}{shape}" if holder.count else f"{item}{shape}"
    graphs = f" with the graph{'s that they pin' if holder.count > 1 else ' that it pins'}" * culprit.pins_graph
    return f"`{holder.path}`, {'an' if what[0] in 'aeiouAEIOU' else 'a'} {what}, {format_bytes(culprit.bytes)}{graphs}"


def describe_pace(culprit: Culprit, trend: Trend) -> str:
    """Nothing, unless enough items were counted to tell. One in two steps may have been the one in ten."""
    added = culprit.holder.added
    if not (culprit.holder.count and added) or trend.comes_in_jumps:
        return ""
    is_exact = added == round(added)
    if not is_exact and added * culprit.compared < _ENOUGH_ITEMS:
        return ""
    if math.isclose(added, round(added), rel_tol=_NEARLY):
        return f", {'one' if round(added) == 1 else f'{added:,.0f}'} more each step"
    if math.isclose(1 / added, round(1 / added), rel_tol=_NEARLY):
        return f", one more in {count_of(round(1 / added), 'step')}"
    return f", {added:.1f} more each step"


def remedy_for(culprit: Culprit) -> Remedy:
    holder, name = culprit.holder, f"`{culprit.holder.path}`"
    if culprit.pins_graph:
        text = f"Store loss.item() or tensor.detach() in {name}: a tensor with a graph keeps its pass's activations."
        return Remedy(id="drop_graph", text=text)
    if holder.capacity:
        text = f"Let {name} take fewer than {count_of(holder.capacity, 'item')}: so many will not fit."
        return Remedy(id="keep_less", text=text)
    if holder.path.endswith("'s cache"):
        return Remedy(id="bound_cache", text=f"Give {name} a maxsize.")
    if holder.count and holder.item != "Tensor" and "dict" in holder.type.lower():
        return Remedy(id="bound_cache", text=f"Drop the cache {name}, or bound it as functools.lru_cache does.")
    text = f"Keep less in {name}: only the last few, as in a deque with maxlen, or a number, or write them to disk."
    return Remedy(id="keep_less", text=text)
