"""Recognises the functions that only pass a call on. What they allocate is charged to the line that called them."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

from paddle_trainer.authorship import Author, author_of_file, author_of_module
from paddle_trainer.objects import Member, Walker, closure_of

_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_OWN_WORK = ("STORE_", "BINARY_", "INPLACE_")  # instructions that assign or compute
_OPERATOR_MODULES = ("paddle", "paddle.nn.functional", "paddle.incubate.nn.functional", "paddle.linalg")


def is_wrapper(code: CodeType) -> bool:
    """Tell whether code replaces an operator of Paddle's, is a decorator's, or is a library's and does no work."""
    return _is_wrapper(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _is_wrapper(code: CodeType, file: str) -> bool:
    # The file is part of the cache's key, since equal code may be in two files.
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a module, or a class's body
        return False
    if author_of_file(file) is not Author.USER and _only_calls(code):
        return True
    return _is_a_decorators(code) or any(code is operator.__code__ for operator in _operators())


def _only_calls(code: CodeType) -> bool:
    return not any(instruction.opname.startswith(_OWN_WORK) for instruction in dis.get_instructions(code))


def _is_a_decorators(code: CodeType) -> bool:
    """Tell whether code is a closure of the form `wrapper(*args, **kwargs)`, perhaps with `self`."""
    is_closure = any(name != "__class__" for name in code.co_freevars)  # which `super()` needs
    takes_anything = code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING and code.co_argcount <= 1
    return is_closure and takes_anything and code.co_name != "forward"


def _operators() -> Iterator[FunctionType]:
    """Yield the functions that are in the place of Paddle's operators, and those that they have displaced."""
    owners: list[object] = [sys.modules.get(name) for name in _OPERATOR_MODULES]  # Paddle is not imported for this
    owners.append(getattr(sys.modules.get("paddle"), "Tensor", None))
    functions = []
    for owner in owners:
        members = list(getattr(owner, "__dict__", {}).values())
        functions += [member for member in members if type(member) is FunctionType]
    return Walker().walk(functions, _displaced_by)


def _displaced_by(function: FunctionType) -> list[FunctionType]:
    """List the functions that a patch keeps under another name. A helper is called by its own."""
    if author_of_module(str(function.__globals__.get("__name__"))) is Author.PADDLE:
        return []
    used = [Member(name, function.__globals__.get(name)) for name in function.__code__.co_names]
    used += closure_of(function)
    return [value for name, value in used if type(value) is FunctionType and value.__name__ != name]
