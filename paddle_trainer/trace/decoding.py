"""Turns the bytes of one trace file into records. The file may be cut short, damaged, or still being written."""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, get_args

import msgspec

from paddle_trainer.language import tr
from paddle_trainer.trace.privacy import redacted_on_reading
from paddle_trainer.trace.records import FORMAT, VERSION, AnyRecord, Calls, Header, Note, Position, Pulse
from paddle_trainer.trace.stored_words import note_of_zeros
from paddle_trainer.units import MIB

_LONGEST_LINE = MIB
_CHUNK = MIB // 4
_REWRITTEN_LINES = (2, 3)
_OPENING = f'{{"kind":"header","format":"{FORMAT}"'
_OUR_FORMAT = re.compile(f'"format": ?"{FORMAT}"')
_KINDS = {record.__struct_config__.tag for record in get_args(AnyRecord)}
_NOT_A_RECORD = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# No counter comes near this, and arithmetic on what stays below it cannot overflow a float.
_MOST_DIGITS = 40
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_ZERO_BYTES = re.compile(rb"\0+")
_json: msgspec.json.Decoder[AnyRecord] = msgspec.json.Decoder(AnyRecord)


class TraceError(ValueError):
    """A trace cannot be found or read. The message is one line, fit to show a user."""


class _KindOnly(msgspec.Struct):
    kind: str


class _FormatOnly(msgspec.Struct):
    """The part of a header that every version of the format has."""

    format: str
    version: list[int]


def error_at(path: Path, line: int, problem: str) -> TraceError:
    return TraceError(tr("{path}, line {line}: {problem}", path=path, line=line, problem=problem))


def _too_long(path: Path, line: int) -> TraceError:
    problem = tr("the line is longer than {limit} MiB, so it is not a record of a trace", limit=_LONGEST_LINE // MIB)
    return error_at(path, line, problem)


def _foreign(path: Path) -> TraceError:
    return error_at(path, 1, tr("this is not a paddle-trainer trace, which has its whole header on the first line"))


def _damaged(path: Path, line: int, error: Exception) -> TraceError:
    reason = re.sub(r"[^ -~]", "?", str(error))[:120]
    if line == 1:
        return error_at(path, line, tr("the header is damaged ({reason})", reason=reason))
    return error_at(path, line, tr("the record is damaged ({reason})", reason=reason))


def read_header(path: Path, file: BinaryIO) -> Header | None:
    """Read the first line. The result is None if the file was cut before the header's end."""
    line = file.readline(_LONGEST_LINE + 1)
    if len(line) > _LONGEST_LINE:
        raise _too_long(path, 1)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(line)  # it takes a cut inside a character
    except UnicodeDecodeError:
        raise error_at(path, 1, tr("this is not a paddle-trainer trace, or it has not been saved as UTF-8")) from None
    try:
        _check_format(path, msgspec.json.decode(text, type=_FormatOnly))
        _check_numbers(line)
        header = msgspec.json.decode(text, type=Header)
    except _NOT_A_RECORD as error:
        if _is_start_of_a_header(text, error):
            return None
        if _OUR_FORMAT.search(text):
            raise _damaged(path, 1, error) from None
        raise _foreign(path) from None
    return redacted_on_reading([header], header.version)[0]


def _is_start_of_a_header(text: str, error: Exception) -> bool:
    is_whole = isinstance(error, msgspec.ValidationError) or "\n" in text or "\r" in text
    return not is_whole and _OPENING.startswith(text[: len(_OPENING)])


def _check_format(path: Path, found: _FormatOnly) -> None:
    if found.format != FORMAT or not found.version:
        raise _foreign(path)
    major = found.version[0]
    if major > VERSION[0]:
        problem = tr(
            "format version {major} is newer than this release reads ({known}); upgrade paddle-trainer",
            major=major,
            known=VERSION[0],
        )
        raise error_at(path, 1, problem)


def holds_other_json(file: BinaryIO) -> bool:
    """Tell whether a file begins with a line of JSON that is no record, as a script's predictions do."""
    try:
        first = msgspec.json.decode(file.readline(_LONGEST_LINE))
    except _NOT_A_RECORD:
        return False
    return not isinstance(first, dict) or str(first.get("kind")) not in _KINDS


class BodyReader:
    """Reads the records that follow the header. It keeps its place, so it can go on when the file has grown."""

    def __init__(self, path: Path, header: Header, start: int) -> None:
        """`start` is the offset of the second line."""
        self._path = path
        self._version = header.version
        self._start = start
        # These three describe the file up to the first line that has not been read whole.
        self._offset = start
        self._line_number = 2
        self._zero_bytes = 0

    def read_chunks(
        self, file: BinaryIO, on_read: Callable[[int], object], *, may_grow: bool
    ) -> Iterator[list[AnyRecord]]:
        """Yield the unread records, a chunk at a time. If the file `may_grow`, a last line with no end waits."""
        file.seek(self._offset)
        unfinished = b""
        unfinished_zeros = 0
        while True:
            chunk = file.read(_CHUNK)
            on_read(len(chunk))
            lines, newline, rest = chunk.rpartition(b"\n")
            if newline:
                records = self._decode_lines(unfinished + lines, unfinished_zeros + lines.count(b"\0"))
                self._offset = file.tell() - len(rest)
                unfinished, unfinished_zeros = b"", 0
                yield redacted_on_reading(records, self._version)
            unfinished_zeros += rest.count(b"\0")
            unfinished = _ZERO_BYTES.sub(b"\0", unfinished + rest)  # a range of them may be longer than any line
            if len(unfinished) > _LONGEST_LINE:
                raise _too_long(self._path, self._line_number)
            if len(chunk) < _CHUNK:
                break
        if unfinished and not may_grow:  # on NFS, even zeros may stand for what is still on its way
            records = _whole_records_in(unfinished) + self._note_zeros(unfinished_zeros)
            yield redacted_on_reading(records, self._version)

    def read_rewritten_lines(self, file: BinaryIO) -> list[AnyRecord]:
        """Read the two lines that a running job rewrites in place."""
        file.seek(self._start)
        records = []
        for _ in _REWRITTEN_LINES:
            records += _whole_records_in(file.readline(_LONGEST_LINE))
        return [record for record in records if isinstance(record, Position | Pulse | Note)]

    def _decode_lines(self, lines: bytes, zero_bytes: int) -> list[AnyRecord]:
        if zero_bytes:
            lines = _ZERO_BYTES.sub(b"\0", lines)
        if len(lines.partition(b"\n")[0]) > _LONGEST_LINE:  # the others lie inside one chunk
            raise _too_long(self._path, self._line_number)
        records = _decode_undamaged(lines)
        if records is None:
            records = []
            for number, line in enumerate(lines.split(b"\n"), self._line_number):
                records += self._decode_line(line, number)
        self._line_number += lines.count(b"\n") + 1
        return records + self._note_zeros(zero_bytes)

    def _decode_line(self, line: bytes, number: int) -> list[AnyRecord]:
        if b"\0" in line or not line.strip():
            return _whole_records_in(line)
        try:
            return [_decode(line)]
        except _NOT_A_RECORD as error:
            if _is_of_unknown_kind(line) or self._is_being_rewritten(line, number):
                return []
            raise _damaged(self._path, number, error) from None

    def _is_being_rewritten(self, line: bytes, number: int) -> bool:
        """Tell whether a running job has changed a line since it was read, which is no damage."""
        if number not in _REWRITTEN_LINES:
            return False
        with self._path.open("rb") as file:
            first_lines = [file.readline(_LONGEST_LINE) for _ in range(number)]
        return first_lines[-1].removesuffix(b"\n") != line

    def _note_zeros(self, count: int) -> list[AnyRecord]:
        if not count:
            return []
        self._zero_bytes += count
        return [note_of_zeros(self._zero_bytes)]


def _decode_undamaged(lines: bytes) -> list[AnyRecord] | None:
    """Decode many lines in one call, or return None if one of them needs a closer reading."""
    if _has_too_many_digits(lines):
        return None
    try:
        return _json.decode_lines(lines)
    except _NOT_A_RECORD:
        return None


def _decode(line: bytes) -> AnyRecord:
    record = _json.decode(line)
    _check_numbers(line)
    return record


def decode_calls(line: bytes) -> list[AnyRecord]:
    """Decode the file beside a trace. A crash of the host may have left it empty."""
    return [record for record in _whole_records_in(line) if isinstance(record, Calls)]


def _whole_records_in(line: bytes) -> list[AnyRecord]:
    """Decode what is whole of a line that may be cut short, or that zero bytes cut into pieces."""
    records = []
    for piece in line.split(b"\0"):
        with contextlib.suppress(*_NOT_A_RECORD):
            records.append(_decode(piece))
    return records


def _has_too_many_digits(text: bytes) -> bool:
    return b"0" * (_MOST_DIGITS + 1) in text.translate(_DIGITS_TO_ZEROS)


def _check_numbers(valid_json: bytes) -> None:
    if _has_too_many_digits(valid_json) and _has_too_many_digits(_STRING.sub(b"", valid_json)):
        # no message: it stands among msgspec's own reasons
        raise msgspec.ValidationError(f"a number has over {_MOST_DIGITS} digits")


def _is_of_unknown_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_KindOnly).kind not in _KINDS
    except _NOT_A_RECORD:
        return False
