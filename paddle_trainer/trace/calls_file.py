"""The file beside a trace that holds its latest `Calls` record. It is replaced whole, so it never grows."""

import contextlib
from pathlib import Path

import msgspec

from paddle_trainer.trace.decoding import decode_calls
from paddle_trainer.trace.records import AnyRecord, Calls
from paddle_trainer.units import MIB

_SUFFIX = ".calls"
_MOST_BYTES = MIB


def write_calls_file(trace: Path, calls: Calls) -> bool:
    """Say whether it worked. Windows refuses while a reader has the file open, so the caller tries again later."""
    draft = trace.with_suffix(f"{_SUFFIX}-draft")
    try:
        draft.write_bytes(msgspec.json.encode(calls))
        draft.replace(trace.with_suffix(_SUFFIX))
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True


def remove_calls_file(trace: Path) -> None:
    with contextlib.suppress(OSError):
        trace.with_suffix(_SUFFIX).unlink()


def read_calls_file(trace: Path) -> list[AnyRecord]:
    """Return its one record, or none."""
    try:
        with trace.with_suffix(_SUFFIX).open("rb") as file:
            return decode_calls(file.read(_MOST_BYTES))
    except OSError:
        return []
