"""Replaces Paddle's functions and flags for a moment."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import paddle
from paddle.base import core
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_trainer.protocols import Call

_suspended = ContextVar("suspended", default=False)
_muted = ContextVar("muted", default=False)
is_muted = _muted.get


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Inside, a trainer's methods run bare: no clock, trace, event or splitting sees them."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


@contextlib.contextmanager
def not_intercepted() -> Iterator[None]:
    """For what runs in the middle of a step and is no part of it, such as a callback, or work of our own."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


@contextlib.contextmanager
def intercepted(owner: object, name: str, around: Call, *, always: bool = False) -> Iterator[None]:
    """Inside, this thread's calls become `around(original, ...)`. A loader's thread is left alone.

    Patch a class rather than its instance: a copy of the instance would take the patch along. A measurement is
    `always` made, even where others are `not_intercepted`.
    """
    original = getattr(owner, name)
    thread: int | None = threading.get_ident()

    @functools.wraps(original)
    def replacement(*args: object, **kwargs: object) -> object:
        if threading.get_ident() != thread or (not always and _suspended.get()):
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    try:
        with replaced(owner, name, replacement):
            yield
    finally:
        thread = None


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: Call) -> Iterator[None]:
    """If someone has patched over it by the end, it stays there, and must from then on do nothing."""
    own = vars(owner).get(name)
    patch = staticmethod(replacement) if isinstance(own, staticmethod) else replacement
    setattr(owner, name, patch)
    try:
        yield
    finally:
        if vars(owner).get(name) is patch:
            delattr(owner, name) if own is None else setattr(owner, name, own)


def backward_intercepted(around: Call) -> contextlib.AbstractContextManager[None]:
    """Every way of starting backward ends here. One that recompute starts inside another is left alone."""
    is_running = False

    def outermost(run: Call, *args: object, **kwargs: object) -> object:
        nonlocal is_running
        if is_running:
            return run(*args, **kwargs)
        is_running = True
        try:
            return around(run, *args, **kwargs)
        finally:
            is_running = False

    return intercepted(core.eager, "run_backward", outermost)


def derivatives_intercepted(around: Call) -> contextlib.AbstractContextManager[None]:
    """`paddle.grad` with `create_graph`, as in a gradient penalty. It runs like backward, but is a part of forward."""

    def if_kept(run: Call, *args: object, **kwargs: object) -> object:
        creates_graph = any(args[4:5])
        return around(run, *args, **kwargs) if creates_graph else run(*args, **kwargs)

    return intercepted(core.eager, "run_partial_grad", if_kept, always=True)


def compiled_calls_intercepted(around: Call) -> contextlib.AbstractContextManager[None]:
    return intercepted(StaticFunction, "__call__", around, always=True)


def without_dropout() -> contextlib.AbstractContextManager[None]:
    """At the operator, where it also catches a function that was imported by name."""

    def kept(dropout: Callable[..., Any], values: Any, seed: Any, rate: Any, is_test: bool, *more: Any) -> Any:
        return dropout(values, seed, rate, True, *more)

    return intercepted(paddle._C_ops, "dropout", kept)


@contextlib.contextmanager
def set_on_all(owners: list[Any], name: str, value: bool) -> Iterator[None]:
    changed = [owner for owner in owners if getattr(owner, name) != value]
    try:
        for owner in changed:
            setattr(owner, name, value)
        yield
    finally:
        for owner in changed:
            setattr(owner, name, not value)
