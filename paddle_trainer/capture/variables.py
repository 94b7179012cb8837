"""Reads the variables of a running frame without changing them or keeping them alive."""

import dis
import functools
import inspect
import sys
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

_FRAMES_COPY_THEIR_LOCALS = sys.version_info < (3, 13)


def reads_own_locals(code: CodeType) -> bool:
    """Tell whether code asks for its own variables. It shares that copy with all who ask, so it is best left alone."""
    names = code.co_names
    return "locals" in names or "exec" in names or ("vars" in names and _calls_vars_without_argument(code))


@functools.lru_cache(maxsize=256)
def _calls_vars_without_argument(code: CodeType) -> bool:
    """Tell `vars()` from the harmless `vars(args)` that many a `main` has."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    return any(first.argval == "vars" and "CALL" in second.opname for first, second in pairwise(instructions))


def _is_of_a_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a function's locals, or else the globals. A class body's locals may be a mapping of the program's."""
    if _is_of_a_function(frame):
        return frame.f_locals
    return frame.f_globals


def copy_of_variables(frame: FrameType) -> dict[str, object]:
    """Copy a frame's variables. The copy is empty where reading them could change the program."""
    if _is_of_a_function(frame) and reads_own_locals(frame.f_code):
        return {}
    variables = {name: value for name, value in list(variables_of(frame).items()) if type(name) is str}
    drop_copied_locals(frame)
    return variables


def drop_copied_locals(frame: FrameType) -> None:
    """Empty the copy of its variables that a frame keeps once it has been asked, and which keeps them alive.

    Never call this from a trace function, after which Python writes the copy back.
    """
    if _FRAMES_COPY_THEIR_LOCALS and _is_of_a_function(frame) and frame.f_trace is None:
        frame.f_locals.clear()
