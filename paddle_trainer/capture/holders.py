"""Finds which of the program's objects hold memory.

A survey walks from the program's variables to every container and large value, and notes its path and its count.
Of a long container it follows a sample, so its time does not depend on how many objects there are.
"""

import io
import math
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import paddle
from msgspec.structs import replace

from paddle_trainer.capture.census import allocation_of
from paddle_trainer.capture.graphs import GraphLevel, TensorsInSight, bytes_in_graphs
from paddle_trainer.capture.holder_paths import (
    ANY_ITEM,
    CACHED_FUNCTION,
    SHORTEST_TEXT,
    NamedObject,
    is_out_of_reach,
    libraries_containers,
    named_children,
    programs_variables,
)
from paddle_trainer.capture.record_fields import FilledField, filled_fields, records_to_look_at
from paddle_trainer.capture.sizes import HeldMemory, estimate_held_memory
from paddle_trainer.capture.variables import Scope
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.tensors import are_of_one_pass, graph_size, has_graph
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.nesting import is_tensor
from paddle_trainer.objects import Walker, attributes_of, class_name, container_base, items_of, length_of
from paddle_trainer.trace.records import Holder

_MOST_VISITED = 100_000
_MOST_RECORDS = 200_000  # whose fields are looked at, in all containers
_MAX_DEPTH = 12
_ITEMS_FOR_A_ROUGH_SIZE = 4  # of one container
_ITEMS_FOR_A_CLOSE_SIZE = 512
_MOST_OBJECTS_MEASURED = 200_000  # for all the holders of one answer
_LEAST_OBJECTS_MEASURED = 32  # for each of them
_MOST_CANDIDATES = 10
_MOST_GRAPHS = 16
_MOST_GRAPH_EDGES = 20_000
_LEAST_SHARE_IN_GRAPHS = 0.25  # of all tensors, if there is no earlier survey. Less may well be native code's.
_LONGEST_PATH = 200
_GRAPH_SUFFIX = "'s graph"
# By identity, since a metaclass may define how classes compare.
_TEXTS = set(map(id, (str, bytes, bytearray)))
_UNBOUNDED = set(map(id, (list, dict, tuple, set)))
_NAME_OF_CAPACITY = re.compile(r"(\w*__|_)?(capacity|max_?size|maxlen|buffer_size)")  # `max_len` is that of a text

Counts = dict[str, int]  # by path: a container's items, an array's bytes, or the nodes of a tensor's graph


class SurveyTotals(NamedTuple):
    """What may be kept of a survey."""

    counts: Counts
    out_of_sight: int  # the bytes that Paddle counts beyond the tensors that the survey met


class Survey:
    """One walk over the program's objects. It keeps them alive, so drop it soon.

    It weighs graphs with the help of the run's `first` survey, and leaves out the `pass_bytes` of a pass that is open.
    """

    def __init__(
        self,
        device: Device,
        scopes: list[Scope],
        *,
        with_libraries: bool,
        first: SurveyTotals | None = None,
        pass_bytes: int = 0,
    ) -> None:
        self.counts: Counts = defaultdict(int)
        self.is_partial = any(map(is_out_of_reach, scopes))
        self._first = first
        self._fields: defaultdict[str, list[FilledField]] = defaultdict(list)  # by path
        self._field_paths: dict[int, str] = {}  # by the identity of a value in that field
        self._records_left = _MOST_RECORDS
        self._in_sight = TensorsInSight(device)
        self._allocated = _allocated(device)
        self._of_many_passes: set[str] = set()  # the paths of containers whose items have graphs of their own
        self._device = device
        self._found: defaultdict[str, list[Any]] = defaultdict(list)  # by path
        self._capacities: dict[int, int] = {}  # by the identity of a container
        self._rough: dict[int, dict[str, Holder]] = {}  # by the least number of items, and then by path
        self._graphs_counted = 0
        self._ceiling = _all_memory(device, self._allocated)
        self._walker = Walker(object_of=lambda named: named.value)
        for named in self._walk(programs_variables(scopes), _MAX_DEPTH):
            self._count(named)
            self._count_fields(named)
        self.is_partial |= self._walker.was_cut_short
        if with_libraries:
            for named in self._walk(libraries_containers(), max_depth=1):
                self._count(named)
        self.totals = SurveyTotals(self.counts, self._allocated - pass_bytes - round(self._in_sight.bytes))
        del self._walker, self._in_sight  # measuring needs their room, if memory has run out

    def _walk(self, roots: list[NamedObject], max_depth: int) -> Iterator[NamedObject]:
        for named in self._walker.walk(roots, self._children, most_objects=_MOST_VISITED, max_depth=max_depth):
            self._in_sight.add(named)
            yield named

    def _children(self, owner: NamedObject) -> list[NamedObject]:
        children = named_children(owner)
        if container_base(owner.value) is None:
            self._note_capacity(owner.value, [child.value for child in children if container_base(child.value)])
        return [self._named_after_its_field(each) for each in children if not self._walker.has_visited(each.value)]

    def _named_after_its_field(self, named: NamedObject) -> NamedObject:
        """Make a field's value an item of the field, so that it is not named a second time."""
        field = self._field_paths.get(id(named.value))
        return named if field is None else named._replace(path=field + ANY_ITEM)

    def _note_capacity(self, owner: object, containers: list[Any]) -> None:
        """Take the capacity that an object declares to bound each of its containers that is not already longer."""
        if not containers or id(type(owner)) in _UNBOUNDED:
            return
        capacity = _declared_capacity(owner)
        for container in containers:
            if capacity and length_of(container) <= capacity:
                self._capacities[id(container)] = capacity

    def _count_fields(self, container: NamedObject) -> None:
        """Count each field that a container's records have filled, as if it were a list of its values."""
        records = records_to_look_at(container.value)
        if not records or ANY_ITEM in container.path:
            return
        if records > self._records_left:
            self.is_partial = True
            return
        self._records_left -= records
        for field in filled_fields(container.value):
            path = container.path + field.path
            self._fields[path].append(field)
            self._field_paths |= dict.fromkeys(map(id, field.values), path)
            self.counts[path] += field.filled
            self._found[path].append(field.values)
            if id(container.value) in self._capacities:
                self._capacities[id(field.values)] = self._capacities[id(container.value)]

    def _count(self, named: NamedObject) -> None:
        path, value, count = named.path, named.value, 0
        if path in self._fields:  # the records beside the items that are large themselves
            return
        if container_base(value):
            count = length_of(value)
            self._note_capacity(value, [value])
        elif is_tensor(value):
            count = allocation_of(value, self._device).size
            if has_graph(value) and self._graphs_counted < _MOST_GRAPHS and ANY_ITEM not in path:
                self._graphs_counted += 1
                self.counts[path + _GRAPH_SUFFIX] += graph_size(value, _MOST_GRAPH_EDGES)
        elif issubclass(type(value), np.ndarray):
            count = np.ndarray.nbytes.__get__(value)
        elif id(type(value)) in _TEXTS and len(value) >= SHORTEST_TEXT:
            count = len(value)
        elif type(value) is io.BytesIO and not value.closed:
            count = value.tell()  # its buffer grows only now and then
        if count or container_base(value):
            self.counts[path] += count
        if count:
            self._found[path].append(value)

    def rise_since(self, earlier: Counts) -> dict[str, int]:
        """Return the counts that have risen. A new path may be only a variable that was not yet set, so it has not."""
        rises = {}
        for path, count in self.counts.items():
            was_empty = path in self._fields and container_of_field(path) in earlier
            rise = count - earlier.get(path, 0 if was_empty else count)
            if rise > 0:
                rises[path] = rise
        return rises

    def measure_grown(self, rise_per_step: dict[str, float]) -> list[Holder]:
        """Measure the holders whose counts have risen, but none that is an item of another."""
        growing_graphs = {
            path.removesuffix(_GRAPH_SUFFIX): rise
            for path, rise in rise_per_step.items()
            if path.endswith(_GRAPH_SUFFIX)
        }
        rises = {path: rise for path, rise in (growing_graphs | rise_per_step).items() if path in self._found}
        for path in rises.keys() & self._fields.keys():  # its records may have gained a key, which is the same growth
            records = container_of_field(path) + ANY_ITEM
            if records not in self._fields:
                rises.pop(records, None)
        outermost = [path for path in rises if not _is_item_of_any(path, rises)]
        holders = []
        for path, holder in self._measure(outermost, _ITEMS_FOR_A_CLOSE_SIZE).items():
            # A loop's last output has a graph too. It pins no more each step, however large it gets.
            pins_more = holder.has_graph and (holder.count > 0 or path in growing_graphs)
            holders.append(replace(holder, added=rises[path], has_graph=pins_more))
        return holders

    def measure_fields(self) -> list[Holder]:
        """Measure the fields that only some of their records have filled."""
        paths = [path for path in self._fields if self._stands_alone(path)]
        return list(self._measure(paths, _ITEMS_FOR_A_CLOSE_SIZE).values())

    def largest(self, *, in_tensors: bool, least_items: int = 0) -> list[Holder]:
        """Measure all holders roughly, and the largest of them closely."""
        if least_items not in self._rough:
            paths = [path for path in self._found if self._stands_alone(path) and self._item_count(path) >= least_items]
            self._rough[least_items] = self._measure(paths, _ITEMS_FOR_A_ROUGH_SIZE)
        rough = self._rough[least_items]
        candidates: list[str] = []
        sizes = {path: holder.size(in_tensors=in_tensors) for path, holder in rough.items()}
        for path in rough.keys() & self._fields.keys():  # a field says more than its container, if it is most of it
            if 2 * sizes[path] > sizes.get(container_of_field(path), 0):
                sizes.pop(container_of_field(path), None)
        for path in sorted(sizes, key=lambda path: -sizes[path]):
            if len(candidates) < _MOST_CANDIDATES and not _is_item_of_any(path, candidates):
                candidates.append(path)
        return list(self._measure(candidates, _ITEMS_FOR_A_CLOSE_SIZE).values())

    def _stands_alone(self, path: str) -> bool:
        """Tell whether a holder is worth naming apart from its container. A field is, until every record has it."""
        if path in self._fields:
            return any(field.filled < field.records for field in self._fields[path])
        return ANY_ITEM not in path

    def _item_count(self, path: str) -> int:
        if path in self._fields:
            return self.counts[path]
        # Not its entry in `counts`: tensors and lists share a path when they are items of one container.
        return sum(map(length_of, self._found[path]))

    def _measure(self, paths: list[str], most_items: int) -> dict[str, Holder]:
        most_objects = max(_MOST_OBJECTS_MEASURED // max(len(paths), 1), _LEAST_OBJECTS_MEASURED)
        holders = {path: self._measure_one(path, most_items, most_objects) for path in paths}
        return holders | self._charged_with_graphs(holders)

    def _charged_with_graphs(self, holders: dict[str, Holder]) -> dict[str, Holder]:
        """Charge the likeliest holder with the graphs. That is seldom one of losses, whose graphs backward empties."""
        with_graphs = [path for path in holders if path in self._of_many_passes]
        if not with_graphs:
            return {}
        path = max(with_graphs, key=lambda path: (math.prod(holders[path].shape or ()) > 1, holders[path].count))
        holder = holders[path]
        size = self._weigh_graphs(path)
        if size <= 0:
            return {}
        is_shared = len(with_graphs) > 1
        return {
            path: replace(holder, tensor_bytes=holder.tensor_bytes + size, graph_bytes=size, shares_graphs=is_shared)
        }

    def _weigh_graphs(self, path: str) -> int:
        now = GraphLevel(self.counts[path], self.totals.out_of_sight)
        if self._first is None:
            return now.out_of_sight if now.out_of_sight >= _LEAST_SHARE_IN_GRAPHS * self._allocated else 0
        first = GraphLevel(self._first.counts.get(path, 0), self._first.out_of_sight)
        return bytes_in_graphs(first, now) if now.items > first.items else 0

    def _measure_one(self, path: str, most_items: int, most_objects: int) -> Holder:
        values = self._found[path]
        count = self._item_count(path)
        sample = values
        last_item = values[-1]
        if count:
            values = sorted(filter(container_base, values), key=length_of)
            sample = []
            for container in values:
                is_dict = container_base(container) is dict
                for item in items_of(container, max(most_items // len(values), 1)):
                    sample.append(tuple(item) if is_dict else item.value)  # a key takes memory too
                    last_item = item.value
        memory = estimate_held_memory(sample, count or len(values), self._device, most_objects, values if count else ())
        graphs = memory.with_graphs
        if count and len(graphs) > 1 and not are_of_one_pass(graphs[0], graphs[-1], _MOST_GRAPH_EDGES):
            self._of_many_passes.add(path)
        return Holder(
            path=path[:_LONGEST_PATH],
            type=class_name(values[-1]),
            count=count,
            item=class_name(last_item),
            shape=_shape_of(last_item),
            tensor_bytes=min(memory.tensors, self._ceiling.tensors),
            host_bytes=min(memory.host, self._ceiling.host),
            has_graph=bool(graphs),
            capacity=self._capacity_of(values),
            records=sum(field.records for field in self._fields.get(path, ())),
        )

    def _capacity_of(self, containers: list[Any]) -> int | None:
        if all(id(container) in self._capacities for container in containers):
            return sum(self._capacities[id(container)] for container in containers)
        return None


def container_of_field(path: str) -> str:
    return path.partition(ANY_ITEM)[0]


def _is_item_of_any(path: str, others: Iterable[str]) -> bool:
    return any(path.startswith(f"{other}[") for other in others)


def _allocated(device: Device) -> int:
    try:
        return device.allocated().current()
    except (NotImplementedError, ValueError, RuntimeError, OSError):  # this build does not count them
        return 0


def _all_memory(device: Device, allocated: int) -> HeldMemory:
    """Read what the process has. An estimate from a sample may be above it, as may an array that was never written."""
    resident = resident_bytes()
    if device.is_cpu:  # Paddle does not count shared memory, or tensors that are made of arrays
        allocated = max(allocated, resident)
    elif allocated <= 0:
        allocated = sys.maxsize
    return HeldMemory(tensors=allocated, host=resident)


def _declared_capacity(value: Any) -> int | None:
    """Find the most items that a deque takes, or that a queue, a cache or a buffer keeps in its containers."""
    if issubclass(type(value), deque):
        return cast("int | None", deque.maxlen.__get__(value))
    if type(value) is CACHED_FUNCTION:
        return cast("int | None", CACHED_FUNCTION.cache_info(value).maxsize)
    if issubclass(type(value), paddle.io.Dataset | paddle.nn.Layer):  # there it is an image's, or an expert's
        return None
    for name, size in attributes_of(value):
        if type(size) is int and size > 0 and type(name) is str and _NAME_OF_CAPACITY.fullmatch(name):
            return size
    return None


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if issubclass(type(value), np.ndarray):
        return tuple(np.ndarray.shape.__get__(value))
    if is_tensor(value):
        return tuple(value.shape)
    return None
