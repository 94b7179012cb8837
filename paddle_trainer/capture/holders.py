"""Finds who holds memory, by a name that the user knows: `LossHistory.values`, `train.py:CACHE`.

A survey walks from the program's variables to every container and large value, and keeps only their paths and counts.
Of a long container it follows a sample, so its time does not depend on how many objects there are.
"""

import functools
import gc
import re
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from msgspec.structs import replace

from paddle_trainer.capture.census import allocation_of
from paddle_trainer.capture.objects import (
    Scales,
    Size,
    attributes_of,
    container_base,
    copy_of_locals,
    is_users,
    items_of,
    of_class,
)
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.tensors import graph_size, has_graph
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.installation import INSTALLED_UNDER, TRAINER_MODULES
from paddle_trainer.nesting import is_tensor
from paddle_trainer.trace.records import Holder

_MOST_VISITED = 100_000
_MOST_FOLLOWED = 128  # items of one container
_MOST_NAMED_KEYS = 16  # a larger dict's keys are more likely data
_MOST_WEIGHED = 512  # items of one container
_MOST_OBJECTS_WEIGHED = 200_000  # in one search
_MOST_GRAPHS, _MOST_NODES = 16, 10_000
_MOST_HOLDERS = 5
_LEAST_TEXT = 4096
_LONGEST_PATH = 200
# By identity, since a metaclass may define how classes compare.
_PLAIN = set(map(id, (int, float, bool, type(None), types.BuiltinFunctionType, types.ModuleType, property)))
_TEXTS = set(map(id, (str, bytes, bytearray)))
_UNBOUNDED = set(map(id, (list, dict, tuple, set)))
_A_CAPACITY = re.compile(r"(\w*__|_)?(capacity|max_?size|maxlen|buffer_size)")  # `max_len` is that of a text
_A_LAYERS_OWN = ("_sub_layers", "_buffers")  # Paddle keeps a layer's attributes in these
_CACHED_FUNCTION = type(functools.cache(int))

_GRAPH = "'s graph"

Counts = dict[str, int]  # by path: a container's items, an array's bytes or, with `_GRAPH`, a tensor's graph's nodes
Named = tuple[str, Any]


class Survey:
    """Holds the objects that it found, so it is dropped once it has answered. Its `counts` may be kept."""

    def __init__(self, device: Device, frames: Iterable[types.FrameType], *, with_libraries: bool) -> None:
        self.counts: Counts = defaultdict(int)
        self._device = device
        self._found: defaultdict[str, list[Any]] = defaultdict(list)
        self._seen: dict[int, object] = {}
        self._capacities: dict[int, int] = {}  # by the identity of a container
        self._graphs = 0
        self._most = _all_memory(device)
        self._walk([*_globals_of(_modules(installed=False)), *_variables_of(frames)])
        if with_libraries:
            self._walk([pair for pair in _globals_of(_modules(installed=True)) if _may_grow(pair[1])], deepest=1)

    def _walk(self, roots: list[Named], deepest: int = 12) -> None:
        """Breadth first, so that each object gets its shortest path."""
        level, left = list(filter(_may_hold, roots)), _MOST_VISITED
        for _ in range(deepest + 1):
            below: list[Named] = []
            for path, value in level[:left]:
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._count(path, value)
                    if len(below) < left:
                        children = list(filter(_may_hold, _children(path, value)))
                        self._note_capacity(value, children)
                        below += children
            level, left = below, max(left - len(level), 0)

    def _note_capacity(self, owner: object, children: list[Named]) -> None:
        """What an object declares is taken to bound its containers, unless one of them shows that it does not."""
        containers = [owner]
        if container_base(owner) is None:
            containers = [child for _, child in children if container_base(child)]
        if not containers or id(type(owner)) in _UNBOUNDED:
            return
        capacity = _declared_capacity(owner)
        for container in containers:
            if capacity and container_base(container).__len__(container) <= capacity:
                self._capacities[id(container)] = capacity

    def _capacity(self, containers: list[Any]) -> int | None:
        if all(id(each) in self._capacities for each in containers):
            return sum(self._capacities[id(each)] for each in containers)
        return None

    def _count(self, path: str, value: Any) -> None:
        if base := container_base(value):
            count = base.__len__(value)
        elif is_tensor(value):
            count = allocation_of(value, self._device)[1]
            if has_graph(value) and self._graphs < _MOST_GRAPHS and "[*]" not in path:
                self._graphs += 1
                self.counts[path + _GRAPH] += graph_size(value, _MOST_NODES)
        elif issubclass(type(value), np.ndarray):
            count = np.ndarray.nbytes.__get__(value)
        else:
            count = len(value) if id(type(value)) in _TEXTS and len(value) >= _LEAST_TEXT else 0
        if count:
            self.counts[path] += count
            self._found[path].append(value)

    def weigh_grown(self, added: dict[str, float]) -> list[Holder]:
        """`added` gives the rise of some paths' counts in each step."""
        graphs = {path.removesuffix(_GRAPH): pace for path, pace in added.items() if path.endswith(_GRAPH)}
        paces = {path: pace for path, pace in (graphs | added).items() if path in self._found}
        outermost = [path for path in paces if not any(path.startswith(f"{other}[") for other in paces)]
        # A loop's last output has a graph too. It pins no more each step, however large it gets.
        return [
            holder if holder.count or path in graphs else replace(holder, has_graph=False)
            for path, holder in zip(outermost, self._weigh(outermost, paces, _MOST_WEIGHED), strict=True)
        ]

    def largest(self, *, in_tensors: bool, least_items: int = 0) -> list[Holder]:
        """A quick weighing of all picks those that are worth a close one."""
        paths = [path for path in self._found if "[*]" not in path and self._items(path) >= least_items]
        rough = sorted(self._weigh(paths, {}, 4), key=lambda holder: -holder.size(in_tensors=in_tensors))
        chosen: list[str] = []
        for holder in rough:
            if len(chosen) < 2 * _MOST_HOLDERS and not any(holder.path.startswith(f"{one}[") for one in chosen):
                chosen.append(holder.path)
        return self._weigh([path for path in chosen if path in self._found], {}, _MOST_WEIGHED)

    def _items(self, path: str) -> int:
        """Not its count: among the items of one container, tensors and lists share a path."""
        return sum(base.__len__(each) for each in self._found[path] if (base := container_base(each)))

    def _weigh(self, paths: list[str], added: dict[str, float], most_items: int) -> list[Holder]:
        share = max(_MOST_OBJECTS_WEIGHED // max(len(paths), 1), 32)
        return [self._holder(path, added.get(path), Scales(self._device, share), most_items) for path in paths]

    def _holder(self, path: str, added: float | None, scales: Scales, most_items: int) -> Holder:
        values, count = self._found[path], self._items(path)
        sample = values
        if count:
            values = sorted(filter(container_base, values), key=lambda each: container_base(each).__len__(each))
            sample = [item for each in values for item in items_of(each, max(most_items // len(values), 1))]
        size = _extrapolated(sample, count or len(values), scales)
        first = sample[-1][1] if container_base(values[-1]) is dict and sample else (sample or values)[-1]
        return Holder(
            path=path[:_LONGEST_PATH],
            type=of_class(type(values[-1]), "__name__"),
            count=count,
            item=of_class(type(first), "__name__"),
            shape=_shape_of(first),
            tensor_bytes=min(size.tensors, self._most.tensors),
            host_bytes=min(size.host, self._most.host),
            has_graph=size.has_graph,
            added=added,
            capacity=self._capacity(values),
        )


def _extrapolated(sample: list[Any], count: int, scales: Scales) -> Size:
    """The size of `count` items, of which `sample` are some."""
    sizes: list[Size] = []
    for item in sample:
        size = scales.weigh(item)
        if scales.was_cut_short and len(sizes) >= 2:
            break
        sizes.append(size)
    tensors = _total([size.tensors for size in sizes], count)
    host = _total([size.host for size in sizes], count)
    return Size(tensors, host, any(size.has_graph for size in sizes))


def _total(sizes: list[int], count: int) -> int:
    """The largest may be one of a kind, so it does not stand for the items that were not weighed."""
    if len(sizes) < 2:
        return sum(sizes)
    if len(sizes) > 2:  # the first has been charged for all that the items share
        sizes = [min(sizes[0], max(sizes[1:])), *sizes[1:]]
    usual = (sum(sizes) - max(sizes)) / (len(sizes) - 1)
    return sum(sizes) + round(usual * (count - len(sizes)))


def _all_memory(device: Device) -> Size:
    """What the process has. A size from a sample may be above it, and so may an array that was never written to."""
    resident = resident_bytes()
    try:
        allocated = device.allocated().current()
    except (NotImplementedError, ValueError, RuntimeError, OSError):  # this build does not count them
        allocated = 0
    if device.is_cpu:  # Paddle does not count shared memory, or tensors that are made of arrays
        return Size(max(allocated, resident), resident, False)
    return Size(allocated if allocated > 0 else sys.maxsize, resident, False)


def _declared_capacity(value: object) -> int | None:
    """The most items that a deque takes, or that a queue, a cache or a buffer keeps in its containers."""
    if issubclass(type(value), deque):
        return deque.maxlen.__get__(value)  # type: ignore[no-any-return]
    if type(value) is _CACHED_FUNCTION:
        return _CACHED_FUNCTION.cache_info(value).maxsize
    if issubclass(type(value), paddle.io.Dataset | paddle.nn.Layer):  # there it is an image's, or an expert's
        return None
    for name, size in attributes_of(value):
        if type(size) is int and size > 0 and type(name) is str and _A_CAPACITY.fullmatch(name):
            return size
    return None


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if issubclass(type(value), np.ndarray):
        return tuple(np.ndarray.shape.__get__(value))
    return tuple(value.shape) if is_tensor(value) else None


def _may_hold(named: Named) -> bool:
    value = named[1]
    if type(value) is str:
        return len(value) >= _LEAST_TEXT
    if type(value) is types.FunctionType:
        return bool(value.__closure__ or value.__defaults__ or vars(value))
    base = container_base(value)
    is_empty = (type(value) is base or type(value) is OrderedDict) and not base.__len__(value)
    return not (is_empty or id(type(value)) in _PLAIN)


def _may_grow(value: object) -> bool:
    return issubclass(type(value), list | dict | deque | set) or type(value) is _CACHED_FUNCTION


def _modules(*, installed: bool) -> Iterator[dict[str, Any]]:
    """The globals of the program's own, or of all the others."""
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is types.ModuleType else {}
        name, file = str(names.get("__name__")), str(names.get("__file__") or "")
        is_own = name == "__main__" or (bool(file) and not file.startswith(INSTALLED_UNDER) and is_users(file))
        if is_own != installed and (file or is_own) and not name.startswith("paddle_trainer"):
            yield names


def _globals_of(modules: Iterable[dict[str, Any]]) -> Iterator[Named]:
    for names in modules:
        file = Path(str(names.get("__file__") or "__main__"))
        home = f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name
        yield from ((f"{home}:{name}", value) for name, value in list(names.items()) if not str(name).startswith("__"))


def _variables_of(frames: Iterable[types.FrameType]) -> Iterator[Named]:
    for frame in frames:
        code = frame.f_code
        if is_users(code.co_filename):
            home = Path(code.co_filename).name + (":" if code.co_name == "<module>" else f":{code.co_name}:")
            yield from ((home + name, value) for name, value in copy_of_locals(frame).items() if name[:2] != "__")
        elif code.co_name in ("_worker_loop", "fit", "evaluate", "predict") or "self" in code.co_varnames[:1]:
            # Where Paddle's or our own loop runs the program's objects.
            yield from ((name, value) for name, value in copy_of_locals(frame).items() if _is_a_way_in(name, value))


def _is_a_way_in(name: str, value: object) -> bool:
    """`_Loop` is the trainer adapter's, whose `_trainer` leads on. `Model` is Paddle's high-level one."""
    trainer = name == "self" and of_class(type(value), "__name__") in ("_Loop", "Model")
    return trainer or name in ("dataset", "collate_fn", "callbacks")


def _children(path: str, value: Any) -> Iterable[Named]:
    kind = type(value)
    if base := container_base(value):
        return [*_items(path, value, base), *(_attributes(path, value) if kind is not base else ())]
    if kind is types.FunctionType:
        return _of_function(value) if is_users(value.__code__.co_filename) else ()
    if kind is _CACHED_FUNCTION:
        return [(f"{path}'s cache", _results_in(value))]
    if issubclass(kind, types.MethodType | functools.partial | staticmethod | classmethod):
        return [(path, each) for each in gc.get_referents(value)]
    if issubclass(kind, type):
        members = list(of_class(value, "__dict__").items()) if _is_users_class(value) else ()
        return [(f"{of_class(value, '__name__')}.{name}", each) for name, each in members if name[:2] != "__"]
    is_known = is_tensor(value) or issubclass(kind, np.ndarray | paddle.optimizer.Optimizer | types.ModuleType)
    return () if is_known else _attributes(path, value)


def _results_in(function: Any) -> dict[Any, Any]:
    """A bounded cache keeps them in links that hide them, so they come in a dict of our own."""
    held = gc.get_referents(function)
    own = vars(function)
    place = max(index for index, each in enumerate(held) if type(each) is dict and each is not own)
    if _declared_capacity(function) is None:
        return held[place]  # type: ignore[no-any-return]
    keys_and_results = [each for each in held[:place] if not _is_part_of_functools(each)]
    return dict(enumerate(keys_and_results[1::2]))


def _is_part_of_functools(value: object) -> bool:
    return type(value) is type and of_class(value, "__module__") == "functools"


def _items(path: str, container: Any, base: type) -> Iterator[Named]:
    items = items_of(container, _MOST_FOLLOWED)
    if base is not dict:
        return ((f"{path}[*]", item) for item in items)
    names = len(items) <= _MOST_NAMED_KEYS
    return (
        (f'{path}["{key}"]' if names and type(key) is str and key.isidentifier() else f"{path}[*]", item)
        for key, item in items
    )


def _attributes(path: str, value: object) -> Iterator[Named]:
    kind = type(value)
    module = str(of_class(kind, "__module__"))
    if module.partition(".")[0] == "paddle_trainer" and module not in TRAINER_MODULES.values():
        yield from ((path, each) for name, each in attributes_of(value) if name == "_trainer")
        return
    if _is_users_class(kind) or module.startswith("paddle_trainer"):
        path = of_class(kind, "__name__")
        yield path, kind
    is_layer = issubclass(kind, paddle.nn.Layer)
    for name, each in attributes_of(value):
        if is_layer and name in _A_LAYERS_OWN:
            yield from ((f"{path}.{key}", item) for key, item in items_of(each, 8 * _MOST_FOLLOWED))
        elif not (is_layer and name == "_parameters"):
            yield f"{path}.{name}", each


def _of_function(function: types.FunctionType) -> Iterator[Named]:
    home = f"{Path(function.__code__.co_filename).name}:{function.__qualname__.split('.<locals>')[0]}"
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((f"{home}:{name}", value) for name, cell in cells for value in gc.get_referents(cell))
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False)
    yield from ((f"{home}:{name}", value) for name, value in defaults)
    yield from ((f"{home}.{name}", value) for name, value in list(vars(function).items()))


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(of_class(kind, "__module__")))
    names = vars(module) if type(module) is types.ModuleType else {}
    return names.get("__name__") == "__main__" or (bool(names.get("__file__")) and is_users(names["__file__"]))
