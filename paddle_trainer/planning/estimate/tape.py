"""Records a twin's pass: each allocation and each free, in order, among marks that say where the pass was."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paddle import profiler

from paddle_trainer.compat.half_on_cpu import Copy
from paddle_trainer.planning.allocations import new_profiler

_MARK = "paddle_trainer mark"
_marks: list[object] | None = None  # of the pass that is being recorded


class Change(NamedTuple):
    tensor: int
    size: int  # negative when it is freed


class _Event(NamedTuple):
    address: int
    size: int
    kernel: int | None  # the call in which it happened


def mark(what: object) -> None:
    if _marks is not None:
        _marks.append(what)
        with profiler.RecordEvent(_MARK):
            pass


def record(run: Callable[[], object], *, scratch: bool) -> list[object]:
    """`Change`s and marks. Without `scratch`, it leaves out what a CPU's kernel takes and gives back in one call."""
    global _marks
    session, collects = new_profiler(), gc.isenabled()
    gc.disable()  # a collection would free tensors at a different point in each twin
    marks = _marks = []
    session.start()
    try:
        run()
    finally:
        _marks = None
        session.stop()
        session.profiler = None
        if collects:
            gc.enable()
    unread = iter(marks)
    timed = sorted(_timed(session.profiler_result), key=lambda pair: pair[0])
    return _changes([event or next(unread) for _, event in timed], scratch)


def _timed(result: Any) -> Iterator[tuple[int, _Event | None]]:
    """None stands for the next mark."""
    nodes = list(result.get_data().values())
    for number, node in enumerate(nodes):
        nodes += node.children_node
        if node.name == _MARK:
            yield node.start_ns, None
        kernel = number if node.name.endswith(" compute") else None
        for event in node.mem_node:
            if event.increase_bytes and not event.type.name.startswith("Reserved"):
                yield event.timestamp_ns, _Event(event.addr, event.increase_bytes, kernel)


def _changes(entries: list[object], scratch: bool) -> list[object]:
    alive: dict[int, tuple[int, _Event]] = {}  # by address. An allocation's number is its place among the entries.
    freed: dict[int, int] = {}  # from the place of a free to the allocation
    owners: dict[int, int | None] = {}  # the allocation that each one counts as. None if it does not count.
    sizes: dict[int, int] = {}
    for place, entry in enumerate(entries):
        if isinstance(entry, Copy) and entry.copy in alive:
            found = (pair for start, pair in reversed(alive.items()) if start <= entry.source < start + pair[1].size)
            source, event = next(found, (None, None))
            owners[alive[entry.copy][0]] = None if source is None else owners[source]
            if entry.halves and source is not None and event is not None:
                sizes[source] = event.size // 2
        elif isinstance(entry, _Event) and entry.size > 0:
            alive[entry.address], owners[place], sizes[place] = (place, entry), place, entry.size
        elif isinstance(entry, _Event) and entry.address in alive:
            freed[place], event = alive.pop(entry.address)
            if not scratch and event.kernel is not None and event.kernel == entry.kernel:
                owners[freed[place]] = None
    return list(_merged(entries, freed, owners, sizes))


def _merged(
    entries: list[object], freed: dict[int, int], owners: dict[int, int | None], sizes: dict[int, int]
) -> Iterator[object]:
    """A tensor is freed with the last of its copies."""
    copies = Counter(owners.values())
    for place, entry in enumerate(entries):
        if not isinstance(entry, _Event | Copy):
            yield entry
        elif owners.get(place) == place:
            yield Change(place, sizes[place])
        elif place in freed and (owner := owners[freed[place]]) is not None:
            copies[owner] -= 1
            if not copies[owner]:
                yield Change(owner, -sizes[owner])
