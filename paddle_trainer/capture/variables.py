"""Reads the variables of a running frame without changing them or keeping them alive."""

import dis
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from itertools import pairwise
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from paddle_trainer.objects import living_objects_of

_FRAMES_COPY_THEIR_LOCALS = sys.version_info < (3, 13)
_ARGUMENTS_OF_A_HOOK = {"frame", "event"}
_FRAMES_BY_KIND = {GeneratorType: "gi_frame", CoroutineType: "cr_frame", AsyncGeneratorType: "ag_frame"}
_MOST_PAUSED = 1024
_MOST_READINGS = 3  # of a frame that is running


class Scope(NamedTuple):
    """A running function or module, with a copy of its variables."""

    code: CodeType
    variables: dict[str, object] | None  # None if reading them could change the program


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


def stack_from(innermost: FrameType | None) -> list[FrameType]:
    if innermost is None:
        return []
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def scopes_of(frames: Iterable[FrameType], is_wanted: Callable[[CodeType], bool]) -> list[Scope]:
    """Copy the variables of frames that are this thread's, or have ended."""
    scopes = []
    for frame in frames:
        if is_wanted(frame.f_code):
            scopes.append(Scope(frame.f_code, _copy_from_this_thread(frame)))
    return scopes


def scopes_of_all_threads(is_wanted: Callable[[CodeType], bool]) -> list[Scope]:
    """Copy the variables of every thread, in an order that does not depend on who asks: the oldest thread's first."""
    stacks = {thread: stack_from(frame) for thread, frame in sys._current_frames().items()}
    known = [thread.ident for thread in threading.enumerate() if thread.ident in stacks]
    scopes = []
    for thread in dict.fromkeys([*known, *stacks]):
        if thread == threading.get_ident():
            scopes += scopes_of(stacks[thread], is_wanted)
        else:
            wanted = [frame for frame in stacks[thread] if is_wanted(frame.f_code)]
            scopes += [Scope(frame.f_code, _copy_from_other_thread(frame, [thread])) for frame in wanted]
    stacks.clear()  # it has this frame, and the cycle would keep every frame's variables alive
    return scopes


def scopes_of_waiting_generators(is_wanted: Callable[[CodeType], bool]) -> list[Scope]:
    """Copy the variables of generators and coroutines that wait to go on. To find them takes some MiB."""
    frames = [getattr(each, _FRAMES_BY_KIND[type(each)]) for each in living_objects_of(*_FRAMES_BY_KIND)]
    waiting = [frame for frame in frames if frame is not None and frame.f_back is None and is_wanted(frame.f_code)]
    threads = list(sys._current_frames())
    return [Scope(frame.f_code, _copy_from_other_thread(frame, threads)) for frame in waiting[:_MOST_PAUSED]]


def _copy_from_this_thread(frame: FrameType) -> dict[str, object] | None:
    if _is_of_a_function(frame) and reads_own_locals(frame.f_code):
        return None
    variables = {name: value for name, value in variables_of(frame).copy().items() if type(name) is str}
    drop_copied_locals(frame)
    return variables


def _copy_from_other_thread(frame: FrameType, threads: list[int]) -> dict[str, object] | None:
    """Copy the variables of a frame that may be running, unless a debugger or a profiler is looking at it.

    When their hook returns, Python writes the frame's own copy back. So that is emptied only if no hook can have begun.
    """
    keeps_a_copy = _FRAMES_COPY_THEIR_LOCALS and _is_of_a_function(frame)
    if not keeps_a_copy or reads_own_locals(frame.f_code):
        return _copy_from_this_thread(frame)
    variables = None
    for _ in range(_MOST_READINGS):
        position = frame.f_lasti
        if frame.f_trace is not None or any(map(_is_in_a_hook, threads)):
            break
        frames_copy = frame.f_locals
        variables = frames_copy.copy()
        if frame.f_lasti == position:  # Python switches threads only at calls and loops, so not before the next line
            frames_copy.clear()
            break
    return variables


def _is_in_a_hook(thread: int) -> bool:
    """Tell whether a thread is running a function that was given to `sys.settrace` or `sys.setprofile`."""
    codes = [frame.f_code for frame in stack_from(sys._current_frames().get(thread))]
    return any(_ARGUMENTS_OF_A_HOOK.issubset(code.co_varnames[: code.co_argcount]) for code in codes)


def drop_copied_locals(frame: FrameType) -> None:
    """Empty the copy of its variables that a frame keeps once it has been asked, and which keeps them alive.

    Never call this from a trace function, after which Python writes the copy back.
    """
    if _FRAMES_COPY_THEIR_LOCALS and _is_of_a_function(frame) and frame.f_trace is None:
        frame.f_locals.clear()
