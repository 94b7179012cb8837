"""Writes one rank's trace, unbuffered, so that it survives SIGKILL."""

import contextlib
import errno
import os
import sys
import threading
import time
from pathlib import Path

import msgspec

from paddle_trainer.language import tr
from paddle_trainer.log import logger
from paddle_trainer.runtime.descriptors import Descriptor
from paddle_trainer.runtime.threads import start_hidden_thread, when_forked
from paddle_trainer.trace.records import Header, Position, Pulse, Record
from paddle_trainer.trace.stored_words import note_that_writing_stopped

# Lines 2 and 3 are rewritten in place. A slot never straddles a page, so SIGKILL cannot cut a write to it in two.
# They are not mapped into memory, because a truncated file or a full disk would then end training with SIGBUS.
_SLOT = 256
_SECONDS_BETWEEN_SYNCS = 10
_REST_PER_SECOND_OF_SYNC = 20  # some mounts upload the whole file each time
_SECONDS_BETWEEN_APPENDED_PULSES = 5
_encode = msgspec.json.Encoder().encode


def _padded(line: bytes, width: int) -> bytes:
    return line.ljust(width - 1) + b"\n"


class _ClosedFile:
    def number(self) -> int:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))

    def close(self) -> None:
        pass


class TraceWriter:
    """Appends records to a trace, and keeps its position and pulse fresh.

    After a failure to write it warns once, and does nothing more.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.path = folder.absolute() / f"{header.run}.rank{header.rank}.jsonl"
        self.stopped = False
        self._seeking = threading.RLock()
        self._file: Descriptor | _ClosedFile = _ClosedFile()
        line = _encode(header)
        self._position_offset = (len(line) // _SLOT + 1) * _SLOT
        self._pulse_offset = self._position_offset + _SLOT
        self._has_slots = False
        self._write_at = getattr(os, "pwrite", self._seek_and_write)
        self._can_rewrite = True
        self._position: Position | None = None  # the latest, to append where the file cannot be rewritten
        self._next_delivery = time.monotonic() + _SECONDS_BETWEEN_SYNCS
        self._new_folders = [each for each in self.path.parents if not os.path.lexists(each)]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._open(os.O_CREAT | os.O_EXCL)
            self._try_rewriting()
        except OSError as error:
            self._stop(error)
        self._append(_padded(line, self._position_offset) + 2 * _padded(b"", _SLOT))
        self._has_slots = self._can_rewrite and not self.stopped

    def _try_rewriting(self) -> None:
        """On a file of its own: an object store's mount drops the whole file at the first write out of order."""
        probe = self.path.with_suffix(".probe")
        with contextlib.suppress(OSError), probe.open("xb", buffering=0) as file:
            file.write(b"  ")
            self._can_rewrite = False
            self._write_at(file.fileno(), b" ", 0)
            self._can_rewrite = True
        with contextlib.suppress(OSError):
            probe.unlink()
        if not self._can_rewrite:
            self._next_delivery = 0
            logger.warning(
                tr(
                    "{folder} takes only sequential writes, so the trace may not show until the run ends. To follow "
                    "the run, or to explain a kill, set trace_dir to a local folder.",
                    folder=self.path.parent,
                )
            )

    def _open(self, flags: int = 0) -> None:
        self._file = Descriptor(self.path, os.O_WRONLY | flags)
        open_writers.add(self)

    def close(self) -> None:
        file, self._file = self._file, _ClosedFile()
        open_writers.discard(self)
        try:
            file.close()
        except OSError as error:  # NFS reports a failed write only now
            self._stop(error)

    def leave_to_parent(self) -> None:
        """Stop, in a forked child. A thread that did not come along may have held the lock."""
        self.stopped = True
        self._seeking = threading.RLock()

    def remove(self, *, keeps_folder: bool) -> None:
        with contextlib.suppress(OSError):  # another rank's trace may be in the folder
            self.path.unlink()
            for folder in () if keeps_folder else self._new_folders:
                folder.rmdir()

    def reopen(self) -> bool:
        """For a later stage of the same run. False if the file has gone, or is an object that was closed for good."""
        if not self._can_rewrite:
            return False
        try:
            if not self.stopped:
                self._open()
        except OSError:
            return False
        return True

    def append(self, record: Record) -> None:
        self._append(_encode(record) + b"\n")

    def set_position(self, position: Position) -> None:
        self._position = position
        self._fill_slot(position, self._position_offset)

    def set_pulse(self, pulse: Pulse) -> None:
        """Now and then it also makes sure that other hosts get to see the run."""
        self._fill_slot(pulse, self._pulse_offset)
        if self.stopped or time.monotonic() < self._next_delivery:
            return
        if self._can_rewrite:
            self._next_delivery = float("inf")
            if sys.platform != "win32":  # there writes wait for a sync, and a reader of a share needs none
                with contextlib.suppress(RuntimeError):  # no thread can be started
                    start_hidden_thread(self._sync)
        else:  # a sync would close the object
            self._next_delivery = time.monotonic() + _SECONDS_BETWEEN_APPENDED_PULSES
            self._append(b"".join(_encode(record) + b"\n" for record in (self._position, pulse) if record))

    def _sync(self) -> None:
        """In a thread of its own, since it may take long. A failure to write shows in the next write, or at close."""
        began = time.monotonic()
        with contextlib.suppress(OSError):
            os.fsync(self._file.number())
        rest = _REST_PER_SECOND_OF_SYNC * (time.monotonic() - began)
        self._next_delivery = time.monotonic() + max(_SECONDS_BETWEEN_SYNCS, rest)

    def _append(self, data: bytes) -> None:
        # The kernel keeps the offset. One of our own would go stale if Ctrl-C came just after a write.
        try:
            with self._seeking:
                while data and not self.stopped:
                    data = data[os.write(self._file.number(), data) :]
        except OSError as error:
            self._stop(error)

    def _fill_slot(self, record: Record, offset: int) -> None:
        line = _encode(record)
        if self._can_rewrite and len(line) < _SLOT and not self.stopped:
            try:
                self._write_at(self._file.number(), line.ljust(_SLOT - 1), offset)
            except OSError as error:
                self._stop(error)

    def _seek_and_write(self, descriptor: int, data: bytes, offset: int) -> None:
        """For Windows, which has no `pwrite`."""
        with self._seeking:
            try:
                os.lseek(descriptor, offset, os.SEEK_SET)
                os.write(descriptor, data)
            finally:
                os.lseek(descriptor, 0, os.SEEK_END)

    def _stop(self, error: OSError) -> None:
        self.stopped = True
        logger.warning(
            tr(
                "Cannot write the trace {path} ({reason}): set trace_dir to a local folder with room. Training goes on "
                "without it.",
                path=self.path,
                reason=error.strerror,
            )
        )
        if self._has_slots:
            # A slot needs no new disk space. Without this note the trace would read as that of a killed run.
            note = note_that_writing_stopped(error.strerror)
            with contextlib.suppress(OSError):
                self._write_at(self._file.number(), _padded(_encode(note), _SLOT), self._pulse_offset)


open_writers: set[TraceWriter] = set()


@when_forked
def _leave_traces_to_the_parent() -> None:
    while open_writers:
        open_writers.pop().leave_to_parent()
