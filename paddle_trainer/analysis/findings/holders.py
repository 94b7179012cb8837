"""Which of the holders that a search found explain a growth, and what to do about each kind."""

from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Held, Remedy
from paddle_trainer.analysis.wording import describe_shape
from paddle_trainer.trace.records import Holder, Holders
from paddle_trainer.units import format_bytes

_WORTH_NAMING = 0.1  # of the growth, for each holder
_EXPLAINS = 0.3  # for all together. A search sees only a few steps, and a leak may come in bursts.
_ABOUT_THE_SIZE = (0.5, 4)  # of the growth that was seen, for a holder that was seen only once
_ITEMS = {"Tensor": "tensor", "ndarray": "array", "str": "string"}
NATIVE = Remedy(
    id="native_memory",
    text="Look at native code that runs in each step, such as a custom operator, a decoder or a tokenizer.",
)


class Culprit(NamedTuple):
    holder: Holder
    bytes: int
    pins_graph: bool = False

    def evidence(self) -> Held:
        return Held(path=self.holder.path, bytes=self.bytes, count=self.holder.count or 1)


def was_compared(digest: Digest, memory: str) -> bool:
    return any(search.compared for search in _searches(digest, memory))


def _searches(digest: Digest, memory: str) -> list[Holders]:
    return [search for search in reversed(digest.searches) if search.in_worker == (memory == "workers")]


def culprits(digest: Digest, memory: str, rate: float, growth: float, *, in_pauses: bool) -> list[Culprit]:
    """From the latest search that explains `rate` bytes a step, or else `growth` bytes in all. The largest first."""
    in_tensors, searches = memory == "tensors", _searches(digest, memory)
    share = 1 / max(digest.workers, 1) if memory == "workers" else 1
    found = (
        *(_by_rate(search, rate * share, growth, in_tensors=in_tensors) for search in searches),
        *(_by_size(search, growth, in_tensors=in_tensors, in_pauses=in_pauses) for search in searches),
    )
    return sorted(next(filter(None, found), []), key=lambda culprit: -culprit.bytes)


def _by_rate(search: Holders, rate: float, growth: float, *, in_tensors: bool) -> list[Culprit]:
    rates = [(_rate_of(holder, in_tensors=in_tensors), holder) for holder in search.grown]
    named = [Culprit(each, each.size(in_tensors=in_tensors)) for own, each in rates if own >= _WORTH_NAMING * rate]
    unexplained = rate - sum(own for own, _ in rates)
    # No count of Python's sees into a graph, so it is charged with what nothing else explains.
    graph = max((each for each in search.grown if each.has_graph), key=lambda each: each.count, default=None)
    if graph and unexplained >= _EXPLAINS * rate:
        pinned = unexplained * graph.count / graph.added if graph.count and graph.added else growth
        others = [culprit for culprit in named if culprit.holder is not graph]
        return [Culprit(graph, graph.size(in_tensors=in_tensors) + round(pinned), pins_graph=True), *others]
    return named if unexplained <= (1 - _EXPLAINS) * rate else []


def _rate_of(holder: Holder, *, in_tensors: bool) -> float:
    size = holder.size(in_tensors=in_tensors)
    return (holder.added or 0) * size / holder.count if holder.count else min(holder.added or 0, size)


def _by_size(search: Holders, growth: float, *, in_tensors: bool, in_pauses: bool) -> list[Culprit]:
    """If counts were compared, it must be one that grew. But a few steps need not span an evaluation or a save."""
    low, high = _ABOUT_THE_SIZE
    suspects = search.grown if search.compared and not in_pauses else [*search.grown, *search.large]
    sized = [Culprit(each, each.size(in_tensors=in_tensors)) for each in suspects]
    return [culprit for culprit in sized if low * growth <= culprit.bytes <= high * growth][:1]


def describe_holder(culprit: Culprit) -> str:
    """As in "`LossHistory.values`, a list of 412 tensors of 256 x 256, 103.0 MiB"."""
    holder = culprit.holder
    item, shape = _ITEMS.get(holder.item, holder.item), f" of {describe_shape(holder.shape)}" if holder.shape else ""
    items = f"{holder.count:,} {item}{'s' if holder.count != 1 else ''}"
    what = f"{holder.type} of {items}{shape}" if holder.count else f"{item}{shape}"
    graphs = f" with the graph{'s that they pin' if holder.count > 1 else ' that it pins'}" * culprit.pins_graph
    return f"`{holder.path}`, {'an' if what[0] in 'aeiouAEIOU' else 'a'} {what}, {format_bytes(culprit.bytes)}{graphs}"


def describe_pace(holder: Holder) -> str:
    if not (holder.count and holder.added):
        return ""
    if holder.added < 0.75:
        return f", one more in {1 / holder.added:.0f} steps"
    return f", {'one' if round(holder.added) == 1 else f'{holder.added:,.0f}'} more each step"


def remedy_for(culprit: Culprit) -> Remedy:
    holder, name = culprit.holder, f"`{culprit.holder.path}`"
    if culprit.pins_graph:
        text = f"Store loss.item() or tensor.detach() in {name}: a tensor with a graph keeps its pass's activations."
        return Remedy(id="drop_graph", text=text)
    if holder.path.endswith("'s cache"):
        return Remedy(id="bound_cache", text=f"Give {name} a maxsize.")
    if holder.count and holder.item != "Tensor" and "dict" in holder.type.lower():
        return Remedy(id="bound_cache", text=f"Drop the cache {name}, or bound it as functools.lru_cache does.")
    text = f"Keep less in {name}: only the last few, as in a deque with maxlen, or a number, or write them to disk."
    return Remedy(id="keep_less", text=text)
