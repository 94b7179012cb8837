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
        self._end = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(
                self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666
            )
        except OSError as error:
            self._stop(error)
            return
        weakref.finalize(self, os.close, self._descriptor)
        self._append(_padded(line, self._position_offset) + 2 * _padded(b"", _SLOT))

    def append(self, record: Record) -> None:
        self._append(_encode(record) + b"\n")

    def set_position(self, position: Position) -> None:
        self._fill_slot(position, self._position_offset)

    def set_pulse(self, pulse: Pulse) -> None:
        self._fill_slot(pulse, self._pulse_offset)

    def _append(self, data: bytes) -> None:
        self._write(data, self._end)
        self._end += len(data)

    def _fill_slot(self, record: Record, offset: int) -> None:
        line = _encode(record)
        if len(line) < _SLOT:
            self._write(_padded(line, _SLOT), offset)

    def _write(self, data: bytes, offset: int) -> None:
        if self.stopped:
            return
        try:
            while (written := self._write_at(data, offset)) < len(data):
                data, offset = data[written:], offset + written
        except OSError as error:
            self._stop(error)

    def _write_at(self, data: bytes, offset: int) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, data, offset)
        with self._seeking:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, data)

    def _stop(self, error: OSError) -> None:
        self.stopped = True
        logger.warning("Cannot write the trace %s (%s). Training goes on without it.", self.path, error.strerror)
        if self._end > self._pulse_offset:
            # A slot needs no new disk space. Without this note the trace would read as that of a killed run.
            note = Note(topic="trace", message=f"Writing stopped while the run went on: {error.strerror}"[:128])
            with contextlib.suppress(OSError):
                self._write_at(_padded(_encode(note), _SLOT), self._pulse_offset)
