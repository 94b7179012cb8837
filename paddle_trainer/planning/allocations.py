"""Records every allocation of one pass, with Paddle's profiler."""

import contextlib
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle import profiler

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.levers.device_errors import caching_after_device_error, followed_by
from paddle_trainer.planning import PlanningError

_BACKWARD = profiler.TracerEventType.Backward
_STEP = profiler.TracerEventType.ProfileStep
_CONTEXT = 3
_EARLIER = "allocated before the pass"


class Key(NamedTuple):
    """Names the same allocation in passes of different shapes.

    Kernels choose their scratch space by shape. So allocations are counted within each call of an operator, scratch
    apart from results, and one more or less does not shift all that follow.
    """

    operator: str
    call: int
    is_scratch: bool
    ordinal: int


@dataclass(frozen=True)
class Recording:
    sizes: dict[Key, int]
    events: list[tuple[Key, int]]  # in order: 1 allocates, -1 frees
    turn: int  # how many events came before backward
    counted_rise: int  # the peak above the start, by Paddle's counter; a lower bound where that cannot be reset

    @property
    def peak(self) -> int:
        """Above the start. The counter is asked too, in case the profiler misses allocations."""
        levels = itertools.accumulate(self.sizes[key] * sign for key, sign in self.events)
        return max(self.counted_rise, *levels)


class _Event(NamedTuple):
    at: int
    address: int
    change: int
    operator: str
    call: int
    operator_ends: int


def record(run: Callable[[], object]) -> Recording:
    recorder = get_recorder()
    session = new_profiler()
    collects = gc.isenabled()
    gc.disable()  # a collection would free tensors at a different point in each pass
    session.start()
    span = recorder.open()
    try:
        with followed_by(session.stop), contextlib.closing(span), caching_after_device_error():
            run()
    finally:
        session.profiler = None  # Paddle allows one at a time, and a traceback would keep this one alive
        if collects:
            gc.enable()
    gc.collect(0)
    nodes = _own_nodes(session.profiler_result)
    events = sorted(_events(nodes, f"Place({recorder.device})"), key=lambda event: event.at)
    if not events or span.tensors is None:
        raise PlanningError(f"This Paddle does not report its allocations on {recorder.device}.")
    backward = min((node.start_ns for node, _ in nodes if node.type == _BACKWARD), default=events[-1].at + 1)
    turn = sum(event.at < backward for event in events)
    return Recording(*_name(events), turn, span.tensors.peak - span.tensors.start)


def new_profiler() -> Any:
    session = profiler.Profiler(
        targets=[profiler.ProfilerTarget.CPU], profile_memory=True, on_trace_ready=lambda _: None
    )
    if session.profiler is None:
        raise PlanningError("Paddle allows one profiler at a time. Plan before making a paddle.profiler.Profiler.")
    return session


def _own_nodes(result: Any) -> list[tuple[Any, int]]:
    """The calls of this thread, each with a number that it has in every pass. A loader's thread has a tree of its own.

    A call is known by its caller and by the few calls before it, and counted only among its like. So a loop over the
    rows, as in DPO's criterion, does not shift the calls that come after it.
    """
    roots = [root for root in result.get_data().values() if any(node.type == _STEP for node in root.children_node)]
    nodes = [(root, 0) for root in roots]
    for caller, number in nodes:
        callees = sorted(caller.children_node, key=lambda node: node.start_ns)
        names = ["" if node.type == _STEP else node.name for node in callees]
        seen: Counter[tuple[str, ...]] = Counter()
        for index, node in enumerate(callees):
            context = tuple(names[max(index - _CONTEXT, 0) : index + 1])
            seen[context] += 1
            nodes.append((node, hash((number, context, seen[context]))))
    return nodes


def _events(nodes: list[tuple[Any, int]], place: str) -> Iterator[_Event]:
    for node, call in nodes:
        for event in node.mem_node:
            if event.place == place and not event.type.name.startswith("Reserved"):
                yield _Event(event.timestamp_ns, event.addr, event.increase_bytes, node.name, call, node.end_ns)


def _name(events: list[_Event]) -> tuple[dict[Key, int], list[tuple[Key, int]]]:
    freed_by = _match_frees(events)
    ordinals: Counter[tuple[str, int, bool]] = Counter()
    keys: dict[int, Key] = {}
    for index, event in enumerate(events):
        if index in keys:
            continue
        free = freed_by.get(index)
        is_scratch = free is not None and events[free].at <= event.operator_ends
        group = (event.operator, event.call, is_scratch) if event.change >= 0 else (_EARLIER, 0, False)
        ordinals[group] += 1
        keys[index] = Key(*group, ordinals[group])
        if free is not None:
            keys[free] = keys[index]
    sizes = {keys[index]: abs(event.change) for index, event in enumerate(events)}
    return sizes, [(keys[index], 1 if event.change >= 0 else -1) for index, event in enumerate(events)]


def _match_frees(events: list[_Event]) -> dict[int, int]:
    """From the index of each allocation to the index of its free."""
    alive: dict[int, int] = {}
    freed_by = {}
    for index, event in enumerate(events):
        if event.change > 0:
            alive[event.address] = index
        elif event.address in alive:
            freed_by[alive.pop(event.address)] = index
    return freed_by
