"""Threads that the program cannot find or wait for, and that take none of its signals."""

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

# The one signal that our threads take. Only our own timer sends it, and only to them.
OWN_SIGNAL = signal.SIGRTMAX - 5 if hasattr(signal, "SIGRTMAX") else 0


def start_hidden_thread(work: Callable[[], object]) -> None:
    """`threading` does not list it. Raises `RuntimeError` if no thread can be started."""
    with _signals_blocked():  # a thread starts with its maker's mask
        _thread.start_new_thread(work, ())


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {OWN_SIGNAL})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def hide_again() -> None:
    """`threading` starts to list a hidden thread that asks for its own name, as each call of a logger does."""
    threading._active.pop(threading.get_ident(), None)  # type: ignore[attr-defined]


def when_forked(function: Callable[[], None]) -> Callable[[], None]:
    """Call it in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function
