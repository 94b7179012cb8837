"""Looks into Python objects without running any of their code: no property, `__getattr__`, `__len__` or `__iter__`."""

import array
import dis
import functools
import gc
import inspect
import mmap
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.capture.census import allocation_of
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.tensors import has_graph
from paddle_trainer.nesting import is_tensor
from paddle_trainer.trace.frames import is_plumbing
from paddle_trainer.trace.wrappers import is_wrapper

_COPIES_LOCALS = sys.version_info < (3, 13)
_CONTAINERS = (list, dict, deque, set, tuple, frozenset)
_SIZED_BY_PYTHON = (str, bytes, bytearray, array.array, int, float, *_CONTAINERS)
_SHARED = (type, types.ModuleType, types.CodeType, paddle.nn.Layer, paddle.optimizer.Optimizer, paddle.io.Dataset)
_OF_A_CLASS = {
    name: vars(type)[name].__get__ for name in ("__dict__", "__mro__", "__name__", "__module__", "__basicsize__")
}


def is_users(file: str) -> bool:
    """Or a model's, and not plumbing."""
    return not is_plumbing(file) or "/paddle/vision/models/" in file


def is_blamed(code: types.CodeType) -> bool:
    """Whether its lines are charged with what they allocate. If not, its caller's line is."""
    return is_users(code.co_filename) and not is_wrapper(code)


def reads_own_locals(code: types.CodeType) -> bool:
    """It shares the one copy of its variables with whoever else asks for them, so it is best left alone."""
    names = code.co_names
    return "locals" in names or "exec" in names or ("vars" in names and _calls_vars_bare(code))


@functools.lru_cache(maxsize=256)
def _calls_vars_bare(code: types.CodeType) -> bool:
    """Many a `main` has `vars(args)`, which is harmless."""
    steps = (step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL"))
    return any(step.argval == "vars" and "CALL" in after.opname for step, after in pairwise(steps))


def variables_of(frame: types.FrameType) -> dict[str, Any]:
    """A module's are its globals, and a class body's may be in a mapping of the program's."""
    return frame.f_locals if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_globals


def copy_of_locals(frame: types.FrameType) -> dict[str, object]:
    if reads_own_locals(frame.f_code) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    variables = {name: value for name, value in list(variables_of(frame).items()) if type(name) is str}
    drop_copied_locals(frame)
    return variables


def drop_copied_locals(frame: types.FrameType) -> None:
    """Once asked, a function's frame keeps a copy of its variables, and so keeps them alive. Never call this from a
    trace function, after which Python writes the copy back."""
    if _COPIES_LOCALS and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        frame.f_locals.clear()


def of_class(kind: type, name: str) -> Any:
    """Past any metaclass."""
    return _OF_A_CLASS[name](kind)


def container_base(value: object) -> Any:
    kind = type(value)
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def items_of(container: Any, most: int) -> list[Any]:
    """Evenly spread, and as pairs for a dict. Each copy is one call, which no other thread can interrupt."""
    base = container_base(container)
    stride = -(-base.__len__(container) // most) or 1
    return list(islice(dict.items(container) if base is dict else base.__iter__(container), 0, None, stride))


def attributes_of(value: object) -> Iterator[tuple[str, object]]:
    for kind in of_class(type(value), "__mro__")[:-1]:
        members = of_class(kind, "__dict__")
        if issubclass(type(members.get("__dict__")), types.GetSetDescriptorType | types.MemberDescriptorType):
            own = members["__dict__"].__get__(value)
            if issubclass(type(own), dict):  # a class's is not
                yield from list(dict.items(own))
        for name, member in list(members.items()) if "__slots__" in members else ():
            if type(member) is types.MemberDescriptorType:
                try:
                    yield name, member.__get__(value)
                except AttributeError:  # it is not set
                    continue


class Size(NamedTuple):
    tensors: int  # on the device
    host: int  # all else
    has_graph: bool


class Scales:
    """Weighs objects with all that they hold. What it has weighed once weighs nothing again."""

    def __init__(self, device: Device, most_objects: int) -> None:
        self.was_cut_short = False  # the last weighing
        self._device = device
        self._left = most_objects
        self._seen: set[int] = set()
        self._allocations: set[int] = set()

    def weigh(self, value: object) -> Size:
        """One value may use up only half of what is left, so that another can be held against it."""
        tensors, host, graph = 0, 0, False
        unvisited: list[Any] = [value]
        kept_back = self._left // 2
        self.was_cut_short = False
        while unvisited:
            if self._left <= kept_back:
                self.was_cut_short = True
                break
            value = unvisited.pop()
            self._left -= 1
            if id(value) in self._seen or issubclass(type(value), _SHARED):
                continue
            self._seen.add(id(value))
            if not is_tensor(value):
                host += _own_size(value)
                unvisited += _held_by(value)
            elif not isinstance(value, paddle.base.framework.EagerParamBase):
                tensors += self._new_bytes(value, self._device)
                host += 0 if self._device.is_cpu else self._new_bytes(value, Device("cpu"))
                graph |= has_graph(value)
        return Size(tensors, host, graph)

    def _new_bytes(self, tensor: Any, device: Device) -> int:
        address, size = allocation_of(tensor, device)
        if not size or address in self._allocations:
            return 0
        self._allocations.add(address)
        return size


def _own_size(value: Any) -> int:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return np.ndarray.nbytes.__get__(value) if _stands_for_its_memory(value) else 0
    for base in _SIZED_BY_PYTHON:
        if issubclass(kind, base):
            return sys.getsizeof(value) if kind is base else int(base.__sizeof__(value))
    # Not `object.__sizeof__`: it reads a count of items that generators, coroutines and frames do not have.
    return int(of_class(kind, "__basicsize__"))


def _stands_for_its_memory(values: Any) -> bool:
    """A view may repeat its base any number of times, and a mapped file is on disk. But an array that Paddle made
    keeps its memory in an object that we cannot look into."""
    base = np.ndarray.base.__get__(values)
    return not (issubclass(type(base), np.ndarray | bytes | bytearray | mmap.mmap) or gc.is_tracked(base))


def _held_by(value: Any) -> list[object]:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return [np.ndarray.base.__get__(value)]
    if kind is types.FunctionType:  # not its globals
        return [value.__closure__, value.__defaults__]
    return gc.get_referents(value)
