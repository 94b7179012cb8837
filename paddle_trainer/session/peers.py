"""Reads the other ranks' traces from inside a rank that stands still, to learn whether the run has stalled."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.summary import merge
from paddle_trainer.trace.reader import TraceError, read_trace
from paddle_trainer.trace.records import AnyRecord, Header, StageStart, Stall
from paddle_trainer.units import KIB, MIB

_FIRST_LINES = 8  # the position, the pulse and the schedule
_LAST_LINES = 16
_TAILS = (32 * KIB, 2 * MIB)  # the line of a stall can be long
_decoder: msgspec.json.Decoder[AnyRecord] = msgspec.json.Decoder(AnyRecord)


def stall_of_run(own_trace: Path, header: Header, stall: Stall) -> Finding | None:
    """Return the alarm that `summary` would give, if any, from the traces in this rank's folder."""
    own = _read_ends(own_trace) or Digest(header)
    own.add(stall)  # in case the trace cannot be written
    return merge(_digests(own_trace, own)).stall


def _digests(own_trace: Path, own: Digest) -> Iterator[Digest]:
    header = own.header
    for rank in range(header.world_size):
        if rank == header.rank:
            yield own
            continue
        digest = _read_ends(own_trace.with_name(f"{header.run}.rank{rank}.jsonl"))
        if digest:
            yield digest


def _read_ends(path: Path) -> Digest | None:
    """Digest a trace, if it is there. Every rank reads every trace, so the middle of a long one is skipped."""
    try:
        if not path.is_file():
            return None
        trace = read_trace(path)
        if trace.header is None:
            return None
        digest = Digest(trace.header)
        digest.extend(_records_at_ends(path))
    except (TraceError, OSError):
        return None
    digest.stacks = trace.read_side_file()
    return digest


def _records_at_ends(path: Path) -> Iterator[AnyRecord]:
    with path.open("rb") as file:
        file.readline()
        yield from _decode([file.readline() for _ in range(_FIRST_LINES)])
        middle, end = file.tell(), file.seek(0, os.SEEK_END)
        for size in _TAILS:
            start = file.seek(max(middle, end - size))
            lines = file.readlines()
            if len(lines) > _LAST_LINES:
                break
    if start > middle:
        yield StageStart(at=0, stage="train", step=0)  # or else the end of an evaluation would pass for the run's
    yield from _decode(lines)


def _decode(lines: list[bytes]) -> Iterator[AnyRecord]:
    """Decode lines, leaving out one that is cut or is being written."""
    for line in lines:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield _decoder.decode(line)
