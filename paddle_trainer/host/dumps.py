"""Python stacks from where no Python code can run: a crash, native code that keeps the GIL, and a loader's workers.

faulthandler writes them all. Its own timer is left alone: a process has only one, and pytest or the user may want it.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import BinaryIO

from paddle_trainer.host.processes import worker_ids
from paddle_trainer.trace.records import Stack
from paddle_trainer.trace.side_file import CRASH, parse_dump
from paddle_trainer.units import SECOND

# By default it is ignored, so it cannot end a process that has lost its handler.
_DUMP = signal.SIGURG if sys.platform == "linux" else 0
# In a worker the search for leaks has that one. This one is sent only to a process that is seen to catch it.
_DUMP_WORKER = signal.SIGRTMAX - 5 if sys.platform == "linux" else 0
_WORKERS_FILE = "paddle-trainer-stack"
_POLL_SECONDS, _MOST_POLLS = 0.05, 20
_CALL_IN_A_THREAD, _SIGNAL_A_THREAD = 2, 4  # SIGEV_THREAD and SIGEV_THREAD_ID
_WARNING = ctypes.create_string_buffer(
    b"stall: Nothing has moved for far too long, and no Python thread can run. `paddle-trainer summary` shows where."
)


class SideFile:
    """Holds the stack of a crash in native code, or of an `Alarm`. It is removed if it stays empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        with contextlib.suppress(OSError):  # the trace's writer has said why
            self._file = path.open("ab", buffering=0)
        # There is one handler, and whoever has enabled it keeps it. It passes the signal on to Paddle's.
        if self._file and not faulthandler.is_enabled():
            faulthandler.enable(self._file)
        _open.add(self)

    def listen(self) -> bool:
        """Whether the signal now dumps here."""
        if self._file is None or not _is_free(_DUMP):
            return False
        faulthandler.register(_DUMP, self._file)
        return True

    def take(self) -> str:
        with contextlib.suppress(OSError):
            if self._file and os.fstat(self._file.fileno()).st_size:
                text = self._path.read_text(errors="replace")
                if CRASH not in text:  # another thread may be crashing just now
                    self._file.truncate(0)
                return text
        return ""

    def close(self) -> None:
        if self._file is None:  # as in a forked child, whose parent still needs it
            return
        with contextlib.suppress(OSError):
            self._let_go()
            if not self._path.stat().st_size:
                self._path.unlink()

    def _let_go(self) -> None:
        _open.discard(self)
        file, self._file = self._file, None
        if file:
            if _is_free(_DUMP):
                faulthandler.unregister(_DUMP)
            if any(held is file for held in gc.get_referents(faulthandler)):  # nobody has taken the handler since
                faulthandler.disable()
            file.close()


def _is_free(number: int) -> bool:
    return bool(number) and signal.getsignal(number) == signal.SIG_DFL


class _Event(ctypes.Structure):
    """Linux's `struct sigevent`."""

    class Target(ctypes.Union):
        _fields_ = (("thread", ctypes.c_int), ("function", ctypes.c_void_p), ("padding", ctypes.c_int * 16))

    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("how", ctypes.c_int), ("target", Target))


class Alarm:
    """Unless it is put off in time, it dumps every thread's stack and warns on standard error, without the GIL.

    It needs Linux. The signal goes to `thread`, one of ours, so that it interrupts no system call of the program's.
    """

    def __init__(self, side_file: SideFile, thread: int) -> None:
        self._side_file = side_file
        self._timers: list[ctypes.c_void_p] = []
        if not _DUMP:
            return
        with contextlib.suppress(OSError, AttributeError):
            libc = ctypes.CDLL(None)
            self._library = libc if hasattr(libc, "timer_create") else ctypes.CDLL("librt.so.1")
            warn = _Event.Target(function=ctypes.cast(libc.warnx, ctypes.c_void_p))
            self._add(_Event(signal=_DUMP, how=_SIGNAL_A_THREAD, target=_Event.Target(thread=thread)))
            self._add(_Event(value=ctypes.addressof(_WARNING), how=_CALL_IN_A_THREAD, target=warn))

    def _add(self, event: _Event) -> None:
        timer = ctypes.c_void_p()
        if self._library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)) == 0:
            self._timers.append(timer)

    def set(self, nanoseconds: int) -> None:
        """From now. 0 switches it off."""
        when = (ctypes.c_long * 4)(0, 0, *divmod(nanoseconds if self._side_file.listen() else 0, SECOND))
        for timer in self._timers:
            self._library.timer_settime(timer, 0, when, None)

    def close(self) -> None:
        while self._timers:
            self._library.timer_delete(self._timers.pop())


def worker_stacks() -> list[Stack]:
    """Of the workers that were forked while a side file was open. One that does not answer has no frames."""
    asked = {pid: (file, len(_read(file))) for pid in worker_ids() if (file := _file_of_worker(pid))}
    for pid in asked:
        with contextlib.suppress(OSError):
            os.kill(pid, _DUMP_WORKER)
    answers: dict[int, str] = {}
    for _ in range(_MOST_POLLS if asked else 0):
        time.sleep(_POLL_SECONDS)
        earlier, answers = answers, {pid: _read(file)[start:] for pid, (file, start) in asked.items()}
        if answers == earlier and all(answers.values()):
            break
    dumps = {pid: parse_dump(text) for pid, text in answers.items()}
    return [Stack(name=f"worker {pid}", frames=dump.threads[0].frames if dump else []) for pid, dump in dumps.items()]


def _file_of_worker(pid: int) -> Path | None:
    caught = re.search(r"SigCgt:\s*(\w+)", _read(Path(f"/proc/{pid}/status")))
    if caught and int(caught[1], 16) >> (_DUMP_WORKER - 1) & 1:
        with contextlib.suppress(OSError):
            return next((file for file in Path(f"/proc/{pid}/fd").iterdir() if _WORKERS_FILE in _target(file)), None)
    return None


def _target(link: Path) -> str:
    try:
        return str(link.readlink())
    except OSError:  # it was closed just now
        return ""


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # the worker has ended
        return ""


_open: set[SideFile] = set()


def _after_fork() -> None:
    """A child's stacks must not pass for this rank's. It gets a file in memory, which its parent reads in /proc."""
    if _open:
        with contextlib.suppress(OSError, AttributeError):
            for side_file in list(_open):
                side_file._let_go()
            if _is_free(_DUMP_WORKER):
                faulthandler.register(_DUMP_WORKER, os.memfd_create(_WORKERS_FILE))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
