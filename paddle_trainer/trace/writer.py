"""Writes one rank's trace, unbuffered, so that it survives SIGKILL."""

import contextlib
import os
import threading
import weakref
from pathlib import Path

import msgspec

from paddle_trainer.log import logger
from paddle_trainer.trace.records import Header, Note, Position, Pulse, Record

# Lines 2 and 3 are rewritten in place. A slot never straddles a page, so SIGKILL cannot cut a write to it in two.
# They are not mapped into memory, because a truncated file or a full disk would then end training with SIGBUS.
_SLOT = 256
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_encode = msgspec.json.Encoder().encode


def _padded(line: bytes, width: int) -> bytes:
    return line.ljust(width - 1) + b"\n"


class TraceWriter:
    """After a failure to write it warns once, and does nothing more."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.path = folder / f"{header.run}.rank{header.rank}.jsonl"
        self.stopped = False
        self._seeking = threading.Lock()
        self._descriptor = -1
        line = _encode(header)
        self._position_offset = (len(line) // _SLOT + 1) * _SLOT
        self._pulse_offset = self._position_offset + _SLOT
        self._has_slots = False
        self._write_at = getattr(os, "pwrite", self._seek_and_write)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self.path, _NEW_FILE, 0o666)
        except OSError as error:
            self._stop(error)
            return
        weakref.finalize(self, os.close, self._descriptor)
        self._append(_padded(line, self._position_offset) + 2 * _padded(b"", _SLOT))
        self._has_slots = not self.stopped

    def append(self, record: Record) -> None:
        self._append(_encode(record) + b"\n")

    def set_position(self, position: Position) -> None:
        self._fill_slot(position, self._position_offset)

    def set_pulse(self, pulse: Pulse) -> None:
        self._fill_slot(pulse, self._pulse_offset)

    def _append(self, data: bytes) -> None:
        # The kernel keeps the offset. One of our own would go stale if Ctrl-C came just after a write.
        try:
            with self._seeking:
                while data and not self.stopped:
                    data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self._stop(error)

    def _fill_slot(self, record: Record, offset: int) -> None:
        line = _encode(record)
        if len(line) < _SLOT and not self.stopped:
            try:
                self._write_at(self._descriptor, line.ljust(_SLOT - 1), offset)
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
        logger.warning("Cannot write the trace %s (%s). Training goes on without it.", self.path, error.strerror)
        if self._has_slots:
            # A slot needs no new disk space. Without this note the trace would read as that of a killed run.
            note = Note(topic="trace", message=f"Writing stopped while the run went on: {error.strerror}"[:128])
            with contextlib.suppress(OSError):
                self._write_at(self._descriptor, _padded(_encode(note), _SLOT), self._pulse_offset)
