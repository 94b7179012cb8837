"""Tells the functions that only pass a call on. What they allocate is charged to the line that called them."""

import dis
import functools
import gc
import inspect
import re
import sys
import types
from collections.abc import Iterator

_LIBRARY = re.compile(r"[/\\]((site|dist)-packages|paddlenlp|paddleformers)[/\\]")  # the last two may be checkouts
_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_OWN_WORK = ("STORE_", "BINARY_", "INPLACE_")  # instructions that assign or compute
_OPERATOR_MODULES = ("paddle", "paddle.nn.functional", "paddle.incubate.nn.functional", "paddle.linalg")


def is_wrapper(code: types.CodeType) -> bool:
    """Whether it stands in for an operator of Paddle's, is a decorator's, or is a library's and does no work itself."""
    return _is_wrapper(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _is_wrapper(code: types.CodeType, file: str) -> bool:
    """The file is part of the cache's key, since equal code may be in two files."""
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module, or a class's body
        return False
    if _LIBRARY.search(file) and _only_calls(code):
        return True
    return _is_a_decorators(code) or any(code is operator.__code__ for operator in _operators())


def _only_calls(code: types.CodeType) -> bool:
    return not any(instruction.opname.startswith(_OWN_WORK) for instruction in dis.get_instructions(code))


def _is_a_decorators(code: types.CodeType) -> bool:
    """A closure of the form `wrapper(*args, **kwargs)`, perhaps with `self`."""
    is_closure = any(name != "__class__" for name in code.co_freevars)  # which `super()` needs
    takes_anything = code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING and code.co_argcount <= 1
    return is_closure and takes_anything and code.co_name != "forward"


def _operators() -> set[types.FunctionType]:
    """Whatever is in their place now, and what that has displaced. Paddle is not imported for it."""
    homes = [sys.modules.get(name) for name in _OPERATOR_MODULES]
    homes.append(getattr(sys.modules.get("paddle"), "Tensor", None))
    unvisited = [value for home in homes for value in list(getattr(home, "__dict__", {}).values())]
    found = set()
    while unvisited:
        function = unvisited.pop()
        if type(function) is types.FunctionType and function not in found:
            found.add(function)
            unvisited += _displaced_by(function)
    return found


def _displaced_by(function: types.FunctionType) -> Iterator[types.FunctionType]:
    """A patch keeps the original under another name, and calls a helper by its own."""
    if str(function.__globals__.get("__name__")).startswith("paddle."):
        return
    code = function.__code__
    named = [(name, function.__globals__.get(name)) for name in code.co_names]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        named += [(name, value) for value in gc.get_referents(cell)]
    for name, value in named:
        if type(value) is types.FunctionType and value.__name__ != name:
            yield value
