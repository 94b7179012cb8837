"""Replaces one of Paddle's functions for a moment."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

_suspended = ContextVar("suspended", default=False)


@contextlib.contextmanager
def not_intercepted() -> Iterator[None]:
    """For what runs in the middle of a loss and is no part of it, such as a callback."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


@contextlib.contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread's calls become `around(original, ...)`. A loader's thread is left alone."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or _suspended.get():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
