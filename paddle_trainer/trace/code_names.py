"""Tells a name that the program's code spells out, as in `self.head`, from one that was made of data as it ran.

It reads the compiled code of this process, and runs none of it. A string literal is not among a code object's names.
"""

import contextlib
import gc
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from paddle_trainer.objects import Walker, class_attribute

# By identity, since a metaclass may define how classes compare. A decorator keeps its function in a cell.
_LEAD_TO_CODE = set(map(id, (FunctionType, CellType, staticmethod, classmethod, property)))


class CodeNames:
    """The names in this process's code. `name in names` searches only as much of the code as it has to."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._searches_left = list(_SEARCHES)

    def expect_new_code(self) -> None:
        """Search again for names that are not yet known."""
        self._searches_left = list(_SEARCHES)
        with contextlib.suppress(MemoryError):
            self._names.update(_names_on_the_stack())  # at once, since a script's own code is gone when it has ended

    def search_only_for(self, wanted: set[str]) -> None:
        """Search for these names, and for no others until `expect_new_code`.

        To keep every name takes megabytes, which a process that is out of memory cannot spare.
        """
        self._searches_left = []
        with contextlib.suppress(MemoryError):
            for search in (_names_on_the_stack, *_SEARCHES):
                if not wanted <= self._names:
                    self._names.update(filter(wanted.__contains__, search()))

    def __contains__(self, name: str) -> bool:
        with contextlib.suppress(MemoryError):  # a post-mortem is worth more than a name in it
            while name not in self._names and self._searches_left:
                search = self._searches_left.pop(0)
                self._names.update(search())
        return name in self._names


def _names_on_the_stack() -> Iterator[str]:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield from _names_of(frame.f_code)


def _names_in_layers_and_arguments() -> Iterator[str]:
    """Yield the names of all classes, and those in layers and dataclasses. Nearly every name in a trace is one."""
    for kind in _all_classes():
        yield class_attribute(kind, "__name__")
        members = class_attribute(kind, "__dict__")
        if "forward" in members or "__dataclass_fields__" in members:
            yield from _names_in(members.values())


def _names_in_all_code() -> Iterator[str]:
    for kind in _all_classes():
        yield from _names_in(class_attribute(kind, "__dict__").values())
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            yield from _names_in(vars(module).values())
            if "__file__" not in vars(module):  # a notebook keeps its variables, but not the code that set them
                yield from list(vars(module))


_SEARCHES = (_names_in_layers_and_arguments, _names_in_all_code)  # the quickest first


def _names_in(values: Iterable[Any]) -> Iterator[str]:
    """Yield the names in the code that these values lead to. It keeps none, since memory may have run out."""
    for value in _leading_to_code(list(values)):
        reached: Iterable[Any] = [value]
        if type(value) is not FunctionType or value.__closure__:
            reached = Walker().walk([value], _inside)
        for each in reached:
            if type(each) is FunctionType:
                yield from _names_of(each.__code__)


def _inside(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return list(value.__closure__ or ())
    return _leading_to_code(gc.get_referents(value))


def _leading_to_code(values: list[Any]) -> list[Any]:
    return [value for value in values if id(type(value)) in _LEAD_TO_CODE]


def _names_of(code: CodeType) -> list[str]:
    """List the names in a function's or a module's code, and in the functions that it defines."""
    names = [*code.co_names, *code.co_varnames, *code.co_cellvars, code.co_name]
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names += _names_of(constant)
    return names


def _all_classes() -> Iterator[type]:
    """Yield each class once, from its first base. That needs no set of those seen, for which memory may be lacking."""
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        subclasses: list[type] = type.__subclasses__(kind)
        waiting += [subclass for subclass in subclasses if class_attribute(subclass, "__base__") is kind]
        yield kind
