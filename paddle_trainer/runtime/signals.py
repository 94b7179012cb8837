"""Keeps the program's signal handlers from running in the middle of our code.

Python runs a handler between any two bytecodes of the main thread. Inside our code, an exception from it would pass for
a fault of ours, and a call to Paddle would find our state half changed. So a handler waits until our code returns, just
as it waits for a call into native code.
"""

import _signal  # type: ignore[import-not-found]  # `signal` looks its functions up here at each call
import contextlib
import ctypes
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
Handler = Callable[[int, FrameType | None], object]

_SIGACTION_BYTES = 256  # more than `struct sigaction` takes on any system
_libc = ctypes.CDLL(None) if os.name == "posix" else None
_set_handler, _get_handler = _signal.signal, _signal.getsignal
_callbacks: set[CodeType] = set()

on_change: set[Callable[[], object]] = set()  # called after the program has set a handler


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_in_our_code = False
        self.waiting: dict[int, Handler] = {}


this_thread = _ThreadState()


def run_waiting_handlers() -> None:
    """Run the handlers that were held back, unless the caller could not pass their exceptions on."""
    caller = sys._getframe(1)
    if not this_thread.waiting or _is_in_callback(caller):
        return
    try:
        number, handler = this_thread.waiting.popitem()
    except KeyError:  # a further signal has come in just now, and its handler's calls of ours have run them
        return
    try:
        handler(number, caller)
    finally:
        run_waiting_handlers()


def with_handlers_held_back(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a function of ours. Handlers run when it has returned, or when it calls `with_handlers_allowed`."""
    is_nested = this_thread.is_in_our_code
    try:
        this_thread.is_in_our_code = True
        return function(*args, **kwargs)
    finally:
        this_thread.is_in_our_code = is_nested
        if this_thread.waiting and not is_nested:
            run_waiting_handlers()


def with_handlers_allowed(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Make the program's call, from inside a wrapper of ours. To the wrapper, a handler's exception is that call's."""
    before = this_thread.is_in_our_code
    try:
        this_thread.is_in_our_code = False
        if this_thread.waiting:
            run_waiting_handlers()
        return function(*args, **kwargs)
    finally:
        this_thread.is_in_our_code = before


def native_callback(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a finalizer or a gradient hook. Its caller would lose an exception, so no handler runs inside it."""

    @functools.wraps(function)
    def callback(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    _callbacks.add(callback.__code__)  # type: ignore[attr-defined]
    return callback


def _is_in_callback(innermost: FrameType | None) -> bool:
    return innermost is not None and any(frame.f_code in _callbacks for frame, _ in traceback.walk_stack(innermost))


class _Relay:
    """Stands in Python's table of handlers for one of the program's."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == _signal.SIGINT and this_thread.waiting.pop(number, None) is not None
        if (this_thread.is_in_our_code or _is_in_callback(frame)) and not is_second_ctrl_c:
            this_thread.waiting[number] = self.handler
            return
        try:
            self.handler(number, frame)
        except BaseException as error:
            # Drop this frame, or each Ctrl-C would seem to have come in here.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise


def _programs_own(handler: object) -> object:
    return handler.handler if type(handler) is _Relay else handler


def _set_relayed(number: int, handler: Any, /) -> object:
    earlier = _set_handler(number, _Relay(handler) if callable(handler) else handler)
    for listener in list(on_change):
        with_handlers_held_back(listener)
    return _programs_own(earlier)


def _get_relayed(number: int, /) -> object:
    return _programs_own(_get_handler(number))


def relay_handlers() -> None:
    """From now on, for the handlers that are set and those to come. The program still sees only its own."""
    if _signal.signal is _set_relayed or threading.get_ident() != threading.main_thread().ident:
        return
    _signal.signal, _signal.getsignal = _set_relayed, _get_relayed
    for number in _signal.valid_signals():
        handler = _get_handler(number)
        if callable(handler):
            with native_handler_kept(number):  # Paddle may have set its own over it, or asyncio its flags
                _set_handler(number, _Relay(handler))


def _read_action(number: int) -> "ctypes.Array[ctypes.c_char]":
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    if _libc:
        _libc.sigaction(number, None, action)
    return action


def native_handler(number: int) -> int:
    """The address of what the kernel calls for a signal. It is 0 for the default action."""
    return ctypes.c_size_t.from_buffer(_read_action(number)).value


@contextlib.contextmanager
def native_handler_kept(number: int) -> Iterator[None]:
    """Whatever the block does, the kernel treats the signal afterwards as it did before."""
    action = _read_action(number)
    try:
        yield
    finally:
        if _libc:
            _libc.sigaction(number, action, None)
