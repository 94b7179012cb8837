"""Python stacks from where no Python code can run: a crash, a fatal signal, native code that keeps the GIL, a worker.

faulthandler writes them all. Its own timer is left alone: a process has only one, and pytest or the user may want it.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from paddle_trainer.host.processes import worker_ids
from paddle_trainer.runtime import signals
from paddle_trainer.runtime.descriptors import Descriptor, moved_up
from paddle_trainer.runtime.threads import OWN_SIGNAL, when_forked
from paddle_trainer.trace.records import Stack
from paddle_trainer.trace.side_file import CRASH, SIGNAL_OFFSETS, WINDOWS_EXCEPTION, parse_dump
from paddle_trainer.units import SECOND

_WORKERS_FILE = "paddle-trainer-stack"
_POLL_SECONDS, _MOST_POLLS = 0.05, 20
_SECONDS_TO_DIE = 10  # Windows reports a crash before it ends the process
_CALL_IN_A_THREAD, _SIGNAL_A_THREAD = 2, 4  # SIGEV_THREAD and SIGEV_THREAD_ID
_WARNING = ctypes.create_string_buffer(
    b"stall: Nothing has moved for far too long, and no Python thread can run. `paddle-trainer summary` shows where."
)


class _DumpFile(Descriptor):
    """A descriptor as faulthandler takes it. faulthandler keeps the object, which shows whether it still uses it."""

    fileno = Descriptor.number

    @property
    def is_in_use(self) -> bool:
        return any(held is self for held in gc.get_referents(faulthandler))


class _SignalDump:
    """Dumps the stack on a signal, for as long as the program does nothing with that signal itself."""

    _faulthandlers: int | None = None  # the address of the native handler behind `faulthandler.register`

    def __init__(self, number: int, file: _DumpFile) -> None:
        self.file = file
        self._number = number
        self._is_listening = False

    def listen(self) -> bool:
        """Start, or give way, as the program's own handlers require. Says whether the signal now dumps here."""
        if self._is_listening and not (self._is_unhandled() and self._reaches_faulthandler() and self.file.is_open):
            self.stop()
        if not self._is_listening and self._is_free():
            is_ours = self._number == OWN_SIGNAL  # any other goes on to do what it would have done
            faulthandler.register(self._number, self.file, all_threads=is_ours, chain=not is_ours)
            self._is_listening = True
            _SignalDump._faulthandlers = self._faulthandlers or signals.native_handler(self._number)
        return self._is_listening

    def _is_unhandled(self) -> bool:
        return signal.getsignal(self._number) == signal.SIG_DFL

    def _reaches_faulthandler(self) -> bool:
        return signals.native_handler(self._number) == self._faulthandlers

    def _is_free(self) -> bool:
        if not self._is_unhandled() or self._reaches_faulthandler():
            return False
        # Paddle has a native handler for SIGTERM, which prints a message and then dies of it.
        return self._number == signal.SIGTERM or not signals.native_handler(self._number)

    def stop(self) -> None:
        self._is_listening = False
        if not self.file.is_in_use:
            return
        if self._reaches_faulthandler():
            faulthandler.unregister(self._number)
        else:
            with signals.native_handler_kept(self._number):
                faulthandler.unregister(self._number)


class SideFile:
    """Holds the stack of a crash, of a fatal signal or of an `Alarm`. It is removed if it stays empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: _DumpFile | None = None
        self._dumps: list[_SignalDump] = []
        self._exception, self._exception_seen = "", 0.0
        with contextlib.suppress(OSError):  # the trace's writer has said why
            self._file = _DumpFile(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
            # There is one handler, and whoever has enabled it keeps it. It passes the signal on to Paddle's.
            if not faulthandler.is_enabled():
                faulthandler.enable(self._file)
            self._open_dumps()
        _open.add(self)
        signals.on_change.add(self.listen)
        self.listen()

    def _open_dumps(self) -> None:
        """Ours comes first, which shows `_SignalDump` what a dump that the program has registered looks like."""
        if OWN_SIGNAL:
            self._dumps.append(_SignalDump(OWN_SIGNAL, _DumpFile(self._path, os.O_WRONLY | os.O_APPEND)))
        if OWN_SIGNAL and os.getpid() != 1:  # which none of these ends
            for name, offset in SIGNAL_OFFSETS.items():
                self._dumps.append(_SignalDump(signal.Signals[name], _DumpFile(self._path, os.O_WRONLY, offset)))

    def listen(self) -> bool:
        """Catch up with what the program has done to handlers and descriptors. Says whether an alarm can dump here."""
        with contextlib.suppress(OSError):
            if self._file and not self._file.is_open and self._file.is_in_use:
                faulthandler.enable(self._file)
            listening = [dump.listen() for dump in self._dumps]
            return any(listening[:1])
        return False

    def take(self) -> str:
        """Empty the file of what the process has survived, and give it."""
        with contextlib.suppress(OSError):
            self.listen()
            if self._file and os.fstat(self._file.number()).st_size:
                text = self._path.read_text(errors="replace")
                if not self._may_be_dying(text):
                    os.ftruncate(self._file.number(), 0)
                if WINDOWS_EXCEPTION not in text:
                    return text
        return ""

    def _may_be_dying(self, text: str) -> bool:
        """On Windows, faulthandler also writes of exceptions that native code goes on to handle. Only time tells."""
        if CRASH in text or "\0" in text:
            return True
        if WINDOWS_EXCEPTION not in text:
            return False
        if text != self._exception:
            self._exception, self._exception_seen = text, time.monotonic()
        return time.monotonic() - self._exception_seen < _SECONDS_TO_DIE

    def close(self) -> None:
        if self._file is None:  # as in a forked child, whose parent still needs it
            return
        with contextlib.suppress(OSError):
            self.let_go()
            if CRASH not in self._path.read_text(errors="replace"):
                self._path.unlink()

    def let_go(self) -> None:
        _open.discard(self)
        signals.on_change.discard(self.listen)
        file, self._file = self._file, None
        dumps, self._dumps = self._dumps, []
        for dump in dumps:
            dump.stop()
            dump.file.close()
        if file:
            if file.is_in_use:
                faulthandler.disable()
            file.close()


class _SignalEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    class Recipient(ctypes.Union):
        _fields_ = (("thread", ctypes.c_int), ("function", ctypes.c_void_p), ("padding", ctypes.c_int * 16))

    _fields_ = (("value", ctypes.c_void_p), ("signal", ctypes.c_int), ("how", ctypes.c_int), ("target", Recipient))


class Alarm:
    """Unless it is put off in time, it dumps every thread's stack and warns on standard error, without the GIL.

    It needs Linux. The signal goes to `thread`, one of ours, so that it interrupts no system call of the program's.
    """

    def __init__(self, side_file: SideFile, thread: int) -> None:
        self._side_file = side_file
        self._process = os.getpid()
        self._timers: list[ctypes.c_void_p] = []
        if not OWN_SIGNAL:
            return
        with contextlib.suppress(OSError, AttributeError):
            libc = ctypes.PyDLL(None)  # its calls keep the GIL, which `set` relies on
            self._library = libc if hasattr(libc, "timer_create") else ctypes.PyDLL("librt.so.1")
            warn = _SignalEvent.Recipient(function=ctypes.cast(libc.warnx, ctypes.c_void_p))
            self._add(
                _SignalEvent(signal=OWN_SIGNAL, how=_SIGNAL_A_THREAD, target=_SignalEvent.Recipient(thread=thread))
            )
            self._add(_SignalEvent(value=ctypes.addressof(_WARNING), how=_CALL_IN_A_THREAD, target=warn))

    def _add(self, event: _SignalEvent) -> None:
        timer = ctypes.c_void_p()
        if self._library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)) == 0:
            self._timers.append(timer)

    def set(self, waits: Callable[[], tuple[int, int]]) -> None:
        """Dump, and warn, after as many nanoseconds as `waits` gives. 0 switches it off.

        Two threads call this without a lock. So it asks again afterwards, and an outdated answer never stays set.
        """
        if not self._side_file.listen():
            self._start_timers((0, 0))
            return
        started = None
        while started != waits():
            started = waits()
            self._start_timers(started)

    def _start_timers(self, waits: tuple[int, int]) -> None:
        for timer, wait in zip(self._timers, waits, strict=False):
            self._library.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, *divmod(wait, SECOND)), None)

    def close(self) -> None:
        while self._timers and os.getpid() == self._process:  # a forked child has none, and may have made its own
            self._library.timer_delete(self._timers.pop())


def worker_stacks() -> list[Stack]:
    """Get the stacks of the workers that were forked while a side file was open. A silent one has no frames."""
    files = {pid: _file_of_worker(pid) for pid in worker_ids()}
    asked = {pid: (file, len(_read(file))) for pid, file in files.items() if file}
    for pid in asked:
        with contextlib.suppress(OSError):
            os.kill(pid, OWN_SIGNAL)
    answers: dict[int, str] = {}
    for _ in range(_MOST_POLLS if asked else 0):
        time.sleep(_POLL_SECONDS)
        earlier, answers = answers, {pid: _read(file)[start:] for pid, (file, start) in asked.items()}
        if answers == earlier and all(answers.values()):
            break
    dumps = {pid: parse_dump(text) for pid, text in answers.items()}
    # no message: a name in the trace
    return [Stack(name=f"worker {pid}", frames=dump.threads[0].frames if dump else []) for pid, dump in dumps.items()]


def _file_of_worker(pid: int) -> Path | None:
    caught = re.search(r"SigCgt:\s*(\w+)", _read(Path(f"/proc/{pid}/status")))
    if caught and int(caught[1], 16) >> (OWN_SIGNAL - 1) & 1:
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


def close_side_files() -> None:
    for side_file in list(_open):
        side_file.close()


@when_forked
def _after_fork() -> None:
    """A child's stacks must not pass for this rank's. It gets a file in memory, which its parent reads in /proc."""
    if _open:
        with contextlib.suppress(OSError, AttributeError):
            for side_file in list(_open):
                side_file.let_go()
            if OWN_SIGNAL and not signals.native_handler(OWN_SIGNAL):
                faulthandler.register(OWN_SIGNAL, moved_up(os.memfd_create(_WORKERS_FILE)))
