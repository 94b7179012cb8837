"""Replaces one of Paddle's functions for a moment."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside, this thread's calls become `around(original, ...)`. A loader's thread is left alone."""
    original, thread = getattr(owner, name), threading.get_ident()

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
