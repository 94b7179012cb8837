"""Tells a name that the program's code spells out, as in `self.head`, from one that was made of data as it ran.

It reads the compiled code of this process, and runs none of it. A string literal is not among a code object's names.
"""

import contextlib
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

# By identity and past any metaclass, which could define how classes compare or answer.
_WRAPPERS = set(map(id, (staticmethod, classmethod, property, CellType)))
_members_of = vars(type)["__dict__"].__get__
_base_of = vars(type)["__base__"].__get__
_name_of = vars(type)["__name__"].__get__


class CodeNames:
    """`name in names` searches only as much of the code as it has to."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._wanted: set[str] | None = None  # while a search keeps no others
        self._searches = self._all_searches()  # that have not been made

    def _all_searches(self) -> list[Callable[[], None]]:
        """The quickest first."""
        return [self._search_layers_and_arguments, self._search_everything]

    def expect_new_code(self) -> None:
        """The running code is read at once, since a script's own is gone when it has ended."""
        self._searches = self._all_searches()
        with contextlib.suppress(MemoryError):
            self._read([frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())])

    @contextlib.contextmanager
    def searched_only_for(self, names: set[str]) -> Iterator[None]:
        """Inside, no search is made. To keep every name takes megabytes, which a process out of memory cannot spare."""
        self._wanted = names
        self.expect_new_code()
        with contextlib.suppress(MemoryError):
            while self._searches and not names <= self._names:
                self._searches.pop(0)()
        self._wanted, self._searches = None, []
        try:
            yield
        finally:
            self._searches = self._all_searches()

    def _keep(self, names: Iterable[str]) -> None:
        self._names.update(names if self._wanted is None else self._wanted.intersection(names))

    def __contains__(self, name: str) -> bool:
        with contextlib.suppress(MemoryError):  # a post-mortem is worth more than a name in it
            while name not in self._names and self._searches:
                self._searches.pop(0)()
        return name in self._names

    def _search_layers_and_arguments(self) -> None:
        """Nearly every name is theirs, and they are a small part of the code."""
        for kind in _all_classes():
            self._keep([_name_of(kind)])
            members = _members_of(kind)
            if "forward" in members or "__dataclass_fields__" in members:
                self._read(members.values())

    def _search_everything(self) -> None:
        for kind in _all_classes():
            self._read(_members_of(kind).values())
        for module in list(sys.modules.values()):
            if type(module) is ModuleType:
                self._read(vars(module).values())
                if "__file__" not in vars(module):  # a notebook keeps its variables, but not the code that set them
                    self._keep(list(vars(module)))

    def _read(self, values: Iterable[Any]) -> None:
        waiting, seen = list(values), set()
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if kind is CodeType:
                self._keep(chain(value.co_names, value.co_varnames, value.co_cellvars, [value.co_name]))
                waiting += value.co_consts
            elif kind is FunctionType and id(value) not in seen:
                seen.add(id(value))
                waiting += (value.__code__, *(value.__closure__ or ()))  # a decorator keeps its function in a cell
            elif id(kind) in _WRAPPERS:
                waiting += gc.get_referents(value)


def _all_classes() -> Iterator[type]:
    """Each once, from its first base."""
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        children: list[type] = type.__subclasses__(kind)
        waiting += (child for child in children if _base_of(child) is kind)
        yield kind
