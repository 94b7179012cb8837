"""Finds the files that belong to a run, and turns their bytes into records."""

import codecs
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO, get_args

import msgspec

from paddle_trainer.trace.privacy import redacted_on_reading
from paddle_trainer.trace.records import (
    FORMAT,
    VERSION,
    AnyRecord,
    Header,
    Note,
    Position,
    Pulse,
    Stacks,
)
from paddle_trainer.trace.side_file import read_side_file
from paddle_trainer.units import MIB, format_bytes

_RANK_FILE = re.compile(r".+\.rank\d+\.jsonl")

_MAX_LINE = MIB
_CHUNK = MIB // 4
_REWRITTEN_LINES = (2, 3)
_OPENING = b'{"kind":"header","format":"%s"' % FORMAT.encode()
_OUR_FORMAT = re.compile(rb'"format": ?"%s"' % FORMAT.encode())
_KINDS = {record.__struct_config__.tag for record in get_args(AnyRecord)}
_NOT_A_RECORD = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# No counter comes near this, and arithmetic on what stays below it cannot overflow a float.
_MOST_DIGITS = 40
_TOO_MANY_DIGITS = b"0" * (_MOST_DIGITS + 1)
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_ZEROS = re.compile(rb"\0+")
# One level further down holds ranks that were gathered into a folder for each host.
_LEVELS = (("*.jsonl", "trace/*.jsonl"), ("*/*.rank*.jsonl", "trace/*/*.rank*.jsonl"))
_decoder: msgspec.json.Decoder[AnyRecord] = msgspec.json.Decoder(AnyRecord)


class TraceError(ValueError):
    """A trace cannot be found or read. The message is one line, fit to show a user."""


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise TraceError(f"Cannot read {path}: {error.strerror}") from None


def _ignore(size: int) -> None:
    """Unlike a lambda, it lets a trace be pickled."""


@dataclass(frozen=True)
class Trace:
    """One rank's trace. Iterating reads the file afresh, in constant memory, from the header on."""

    path: Path
    header: Header | None  # None if the file was cut inside its first line
    on_read: Callable[[int], object] = field(default=_ignore, repr=False, compare=False)  # is told the bytes read

    @property
    def size(self) -> int:
        with _opened(self.path) as file:
            return file.seek(0, os.SEEK_END)

    def __iter__(self) -> Iterator[AnyRecord]:
        return chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[list[AnyRecord]]:
        """The records, about a thousand at a time."""
        with _opened(self.path) as file:
            if header := _read_header(self.path, file):
                self.on_read(file.tell())
                yield [header]
                for records in _read_body(self.path, file, self.on_read, _Cursor(file.tell())):
                    yield redacted_on_reading(records, header.version)
                if stacks := self.read_side_file():
                    yield [stacks]

    def read_side_file(self) -> Stacks | None:
        return read_side_file(self.path, self.whole_header().process.thread)

    def whole_header(self) -> Header:
        if self.header is None:
            raise _error(self.path, 1, "the file ends inside its header, so it holds nothing of the run")
        return self.header


@dataclass
class _Cursor:
    """At the start of the first line that has not been read whole."""

    offset: int
    line: int = 2
    zeros: int = 0
    is_following: bool = False


class TraceFollower:
    """Reads a growing trace. The file is opened anew each time, which is when NFS looks for changes."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        with _opened(trace.path) as file:
            self._after_header = len(file.readline(_MAX_LINE))
        self._cursor = _Cursor(self._after_header, is_following=True)

    def new_chunks(self) -> Iterator[list[AnyRecord]]:
        """The records that were added since the last call, then the two that are rewritten."""
        with _opened(self._trace.path) as file:
            file.seek(self._cursor.offset)
            for records in _read_body(self._trace.path, file, self._trace.on_read, self._cursor):
                yield redacted_on_reading(records, self._trace.whole_header().version)
            file.seek(self._after_header)
            slots = [record for _ in _REWRITTEN_LINES for record in _decode_if_whole(file.readline(_MAX_LINE))]
            yield [record for record in slots if isinstance(record, Position | Pulse | Note)]


def trace_files(path: Path) -> list[Path]:
    """What `find_run` could find, by name alone."""
    with contextlib.suppress(OSError):
        if path.is_file():
            return [path]
        files = (file for patterns in _LEVELS for pattern in patterns for file in path.glob(pattern))
        return sorted({file for file in files if _RANK_FILE.fullmatch(file.name) and not file.name.startswith("._")})
    return []


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Open a trace file. For an output folder or a trace folder, open the first rank of its latest run."""
    return find_run(path)[0]


def find_run(path: str | os.PathLike[str]) -> list[Trace]:
    """The one trace that a file names, or every rank of a folder's latest run, in order of rank."""
    try:
        return _find_run(Path(path))
    except OSError as error:  # such as a folder on the way that may not be entered
        raise TraceError(f"Cannot read {path}: {error.strerror}") from None


def _find_run(path: Path) -> list[Trace]:
    if path.is_file():
        return [_open(path)]
    if not path.is_dir():
        looked_for = "an output folder, a trace folder or a .jsonl trace file"
        raise TraceError(f"No trace at {path}: looked for {looked_for}{_point_to_a_run_in(path.parent)}")
    traces = list(_traces_in(path))
    if not traces:
        hint = _point_to_a_run_in(path) or " (was skip_memory_metrics=False?)"
        raise TraceError(f"No trace in {path}: looked for *.jsonl there and in its folder trace/{hint}")
    return _latest_run(traces)


def _point_to_a_run_in(folder: Path) -> str:
    found = next(folder.glob("*/trace/*.rank*.jsonl"), None)
    return f". There is one in {found.parent.parent}" if found else ""


def _open(path: Path) -> Trace:
    with _opened(path) as file:
        return Trace(path, _read_header(path, file))


def _traces_in(folder: Path) -> Iterator[Trace]:
    for patterns in _LEVELS:
        paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
        found = [trace for trace in map(_open_if_ours, paths) if trace is not None]
        if found:
            yield from found
            return


def _open_if_ours(path: Path) -> Trace | None:
    if path.name.startswith("._"):  # macOS leaves these beside copied files
        return None
    try:
        trace = _open(path)
    except TraceError:
        if _RANK_FILE.fullmatch(path.name) and not _holds_other_json(path):
            raise
        return None  # output folders hold other .jsonl files too
    return trace if trace.header or _RANK_FILE.fullmatch(path.name) else None


def _holds_other_json(path: Path) -> bool:
    """As a script's predictions do. A damaged trace must not pass for such a file, or an older run would be shown."""
    with _opened(path) as file, contextlib.suppress(*_NOT_A_RECORD):
        first = msgspec.json.decode(file.readline(_MAX_LINE))
        return not isinstance(first, dict) or str(first.get("kind")) not in {"header", *_KINDS}
    return False


def _latest_run(traces: list[Trace]) -> list[Trace]:
    runs: defaultdict[str, dict[int, Trace]] = defaultdict(dict)
    started: dict[str, tuple[int, int]] = {}
    for trace in traces:
        if header := trace.header:
            runs[header.run][header.rank] = trace
            # Hosts' clocks differ, so a run is dated by its lowest rank alone.
            started[header.run] = min(
                started.get(header.run, (header.rank, header.started)), (header.rank, header.started)
            )
    if not runs:
        return traces[-1:]
    latest = runs[max(runs, key=lambda run: started[run][1])]
    return [latest[rank] for rank in sorted(latest)]


class _Kind(msgspec.Struct):
    kind: str


class _Identity(msgspec.Struct):
    format: str
    version: list[int]


def _error(path: Path, line: int, problem: str) -> TraceError:
    return TraceError(f"{path}, line {line}: {problem}")


def _too_long(path: Path, line: int) -> TraceError:
    return _error(path, line, f"the line is longer than {_MAX_LINE // MIB} MiB, so it is not a record of a trace")


def _foreign(path: Path) -> TraceError:
    return _error(path, 1, f"this is not a {FORMAT} trace, which has its whole header on the first line")


def _damaged(path: Path, line: int, error: Exception) -> TraceError:
    reason = re.sub(r"[^ -~]", "?", str(error))[:120]
    return _error(path, line, f"the {'header' if line == 1 else 'record'} is damaged ({reason})")


def _has_many_digits(text: bytes) -> bool:
    return _TOO_MANY_DIGITS in text.translate(_DIGITS_TO_ZEROS)


def _check_numbers(line: bytes) -> None:
    """For a line that is valid JSON."""
    if _has_many_digits(line) and _has_many_digits(_STRING.sub(b"", line)):
        raise msgspec.ValidationError(f"a number has over {_MOST_DIGITS} digits")


def _decode(line: bytes) -> AnyRecord:
    record = _decoder.decode(line)
    _check_numbers(line)
    return record


def _read_header(path: Path, file: BinaryIO) -> Header | None:
    """None if the file was cut before the header's end."""
    line = file.readline(_MAX_LINE + 1)
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _error(path, 1, "the file is UTF-16; save it as UTF-8")
    if _OUR_FORMAT.search(line) and b"\r{" in line:
        raise _error(path, 1, "its lines end in CR alone; save it with LF or CRLF")
    if len(line) > _MAX_LINE:
        raise _too_long(path, 1)
    if codecs.BOM_UTF8.startswith(line):
        return None
    line = line.removeprefix(codecs.BOM_UTF8)
    try:
        identity = msgspec.json.decode(line, type=_Identity)
    except _NOT_A_RECORD as error:
        if _OPENING.startswith(line[: len(_OPENING)]) and not line.endswith(b"\n"):
            return None
        raise (_damaged(path, 1, error) if _OUR_FORMAT.search(line) else _foreign(path)) from None
    _check_identity(path, identity)
    try:
        _check_numbers(line)
        header = msgspec.json.decode(line, type=Header)
        return redacted_on_reading([header], header.version)[0]
    except _NOT_A_RECORD as error:
        raise _damaged(path, 1, error) from None


def _check_identity(path: Path, identity: _Identity) -> None:
    if identity.format != FORMAT or not identity.version:
        raise _foreign(path)
    if identity.version[0] > VERSION[0]:
        problem = (
            f"format version {identity.version[0]} is newer than this release reads ({VERSION[0]}); upgrade {FORMAT}"
        )
        raise _error(path, 1, problem)


def _read_body(
    path: Path, file: BinaryIO, on_read: Callable[[int], object], cursor: _Cursor
) -> Iterator[list[AnyRecord]]:
    """The records after the cursor, a chunk at a time."""
    while chunk := file.read(_CHUNK):
        chunk, zeros = _with_rest_of_line(path, file, chunk, cursor.line)
        on_read(file.tell() - cursor.offset)
        whole, _, unfinished = chunk.rpartition(b"\n")
        if zeros and cursor.is_following and b"\0" in unfinished:
            return  # on NFS they may stand for what is still on its way
        records = _decode_lines(path, whole, cursor.line)
        if zeros:
            cursor.zeros += zeros
            records.append(_note_on_zeros(cursor.zeros))
        cursor.line += chunk.count(b"\n")
        cursor.offset = file.tell() - len(unfinished)
        yield records
        if unfinished:
            yield [] if cursor.is_following else _decode_if_whole(unfinished)
            return  # what a writer adds from here on starts in the middle of a line


def _with_rest_of_line(path: Path, file: BinaryIO, chunk: bytes, first_number: int) -> tuple[bytes, int]:
    """Each range of zero bytes, however long, is cut down to one. Also gives how many there were."""
    zeros = 0
    while True:
        rest = file.readline(_MAX_LINE + 1)
        is_cut = len(rest) > _MAX_LINE and not rest.endswith(b"\n")
        if len(rest) > _MAX_LINE and b"\0" not in rest:
            raise _too_long(path, first_number + chunk.count(b"\n"))
        chunk += rest
        if b"\0" in chunk:
            zeros += (rest if zeros else chunk).count(b"\0")
            chunk = _ZEROS.sub(b"\0", chunk)
        if not is_cut:
            return chunk, zeros
        if len(chunk) > _CHUNK + _MAX_LINE:
            raise _too_long(path, first_number + chunk.count(b"\n"))


def _note_on_zeros(count: int) -> Note:
    message = f"{format_bytes(count)} of the trace are zeros, as after a crash on NFS. Their records are missing."
    return Note(topic="zeros", message=message)


def _decode_lines(path: Path, lines: bytes, first_number: int) -> list[AnyRecord]:
    if not _has_many_digits(lines):
        with contextlib.suppress(*_NOT_A_RECORD):
            return _decoder.decode_lines(lines)
    records: list[AnyRecord] = []
    for number, line in enumerate(lines.split(b"\n"), first_number):
        if b"\0" in line:
            records += _decode_if_whole(line)
        elif record := _decode_line(path, line, number):
            records.append(record)
    return records


def _decode_line(path: Path, line: bytes, number: int) -> AnyRecord | None:
    if not line.strip():
        return None
    try:
        return _decode(line)
    except _NOT_A_RECORD as error:
        if _is_of_unknown_kind(line) or (number in _REWRITTEN_LINES and _has_changed(path, line, number)):
            return None
        raise _damaged(path, number, error) from None


def _decode_if_whole(line: bytes) -> list[AnyRecord]:
    """For a line that may be cut short, or that zeros cut into pieces."""
    records = []
    for piece in line.split(b"\0"):
        with contextlib.suppress(*_NOT_A_RECORD):
            records.append(_decode(piece))
    return records


def _is_of_unknown_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_Kind).kind not in _KINDS
    except _NOT_A_RECORD:
        return False


def _has_changed(path: Path, line: bytes, number: int) -> bool:
    """A live run may rewrite a line while it is being read, which is no damage."""
    with path.open("rb") as file:
        again = [file.readline(_MAX_LINE) for _ in range(number)][-1]
    return again.removesuffix(b"\n") != line
