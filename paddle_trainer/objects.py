"""Walks Python objects, and lists what they hold without running any of their code.

Nothing here calls a property, `__getattr__`, `__len__`, `__iter__` or a metaclass of the program's. That is why types
are tested with `issubclass(type(value), ...)`: `isinstance` asks the object for its `__class__`.
"""

import contextlib
import gc
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice, starmap
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

Node = TypeVar("Node")

CONTAINERS = (list, dict, deque, set, tuple, frozenset)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_TYPES_OWN_MEMBERS = vars(type)
_MOST_RETRIES = 8


class Member(NamedTuple):
    """An object with the name or the key that it is held under. An item of a list or a set has the name None."""

    name: Any
    value: Any


class Walker:
    """Visits objects breadth first. It visits each only once, in however many walks, and keeps it alive.

    If a node only wraps an object, `object_of` unwraps it. The wrappers are then not kept, which saves memory.
    """

    def __init__(
        self, identity: Callable[[Any], Hashable] = id, object_of: Callable[[Any], object] | None = None
    ) -> None:
        self.objects_taken = 0  # by the last walk, repeats included
        self.was_cut_short = False  # whether the last walk reached `most_objects`
        self._identity = identity
        self._object_of = object_of
        self._visited: dict[Hashable, object] = {}

    def has_visited(self, value: object) -> bool:
        return self._identity(value) in self._visited

    def walk(
        self,
        roots: Iterable[Node],
        children_of: Callable[[Node], Iterable[Node]],
        *,
        most_objects: int = sys.maxsize,
        max_depth: int = sys.maxsize,
    ) -> Iterator[Node]:
        """Yield the roots and all below them, the nearest first. A node is yielded before its children are listed."""
        self.objects_taken = 0
        self.was_cut_short = False
        level = list(roots)
        depth = 0
        while level and not self.was_cut_short:
            room = most_objects - self.objects_taken
            self.was_cut_short = len(level) > room
            del level[room:]
            self.objects_taken += len(level)
            below: list[Node] = []
            level.reverse()
            while level:  # it lets go of each node, since this runs when memory has run out
                node = level.pop()
                held = self._object_of(node) if self._object_of else node
                identity = self._identity(held)
                if identity in self._visited:
                    continue
                self._visited[identity] = held
                yield node
                if depth < max_depth and self.objects_taken + len(below) <= most_objects:
                    below.extend(children_of(node))
            level = below
            depth += 1


def living_objects_of(*kinds: type) -> list[Any]:
    """List all objects of exactly these types.

    Its steps are lazy, and run in one native call. A thread that is building a tuple would fail if it ran while
    the list of all objects exists.
    """
    everything: list[object] = []
    found: list[object] = []
    are_wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, everything)))
    steps = (
        partial(everything.extend, chain.from_iterable(starmap(gc.get_objects, [()]))),
        partial(found.extend, compress(everything, are_wanted)),
        everything.clear,
    )
    list(map(methodcaller("__call__"), steps))
    return found


def class_attribute(kind: type, name: str) -> Any:
    """Read an attribute that every class has, such as `__name__` or `__dict__`, past any metaclass."""
    return _TYPES_OWN_MEMBERS[name].__get__(kind)


def class_name(value: object) -> str:
    name: str = class_attribute(type(value), "__name__")
    return name


def container_base(value: object) -> Any:
    """Return the built-in container that a value is an instance of, or None."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        for base in CONTAINERS:
            if issubclass(kind, base):
                return base
    return None


def length_of(value: object) -> int:
    """Count a container's items. Any other value has none."""
    base = container_base(value)
    if base is None:
        return 0
    return int(base.__len__(value))


def items_of(container: Any, most: int = sys.maxsize) -> list[Member]:
    """List a container's items or, if it has more than `most`, an evenly spread sample of them."""
    base = container_base(container)
    if base is dict:
        return [Member(key, item) for key, item in _sample_of(container, dict.items, most)]
    return [Member(None, item) for item in _sample_of(container, base.__iter__, most)]


def values_of(container: Any, most: int = sys.maxsize) -> list[Any]:
    """List what `items_of` does without the keys, which is several times as fast."""
    base = container_base(container)
    return _sample_of(container, dict.values if base is dict else base.__iter__, most)


def _sample_of(container: object, iterate: Callable[[Any], Iterable[Any]], most: int) -> list[Any]:
    """Copy in one call. Another thread can change the container only if a collection of garbage runs code meanwhile."""
    stride = max(-(-length_of(container) // most), 1)
    for _ in range(_MOST_RETRIES):
        with contextlib.suppress(RuntimeError):  # it has changed
            return list(islice(iterate(container), 0, None, stride))
    return list(islice(iterate(container), 0, None, stride))


def few_values_of(value: Any, most: int) -> list[Any]:
    """List a list's last values, or the first of a dict or a tuple. It takes no longer for a long one."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.values(value), most))
    if issubclass(kind, list):
        return list(islice(list.__reversed__(value), most))
    if issubclass(kind, tuple):
        return list(islice(tuple.__iter__(value), most))
    return []


def attributes_of(value: object) -> list[Member]:
    """List the attributes that an instance keeps in its `__dict__` and in its slots."""
    attributes: list[Member] = []
    for kind in class_attribute(type(value), "__mro__")[:-1]:
        members = class_attribute(kind, "__dict__")
        if issubclass(type(members.get("__dict__")), _DESCRIPTORS):
            own = members["__dict__"].__get__(value)
            if issubclass(type(own), dict):  # a class's is not
                attributes += items_of(own)
        if "__slots__" not in members:
            continue
        for name, member in list(members.items()):
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # the slot is empty
                    attributes.append(Member(name, member.__get__(value)))
    return attributes


def attributes_in_all_threads(value: object) -> list[Member]:
    """List the attributes that each thread has set on a `threading.local`. Any other value has none."""
    if not issubclass(type(value), threading.local):
        return []
    attributes: list[Member] = []
    for held in gc.get_referents(value):  # among them is a dict with a dict for each thread
        if type(held) is dict:
            for key, of_one_thread in items_of(held):
                if type(key) is not str and type(of_one_thread) is dict:
                    attributes += items_of(of_one_thread)
    return attributes


def closure_of(function: types.FunctionType) -> list[Member]:
    """List the variables of enclosing functions that a function uses, as far as they have values."""
    variables: list[Member] = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        variables += [Member(name, value) for value in gc.get_referents(cell)]
    return variables


def defaults_of(function: types.FunctionType) -> list[Member]:
    """List the default values of a function's positional arguments."""
    arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
    return list(map(Member, reversed(arguments), reversed(function.__defaults__ or ())))


def referents_of(value: Any) -> list[Any]:
    """List all that an object holds, without names. A function is not taken to hold its globals."""
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__code__, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    if kind is types.CodeType:
        return list(value.co_consts)
    return gc.get_referents(value)
