"""Turns the bytes of one trace file into records."""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, get_args

import msgspec

from paddle_trainer.trace.errors import TraceError
from paddle_trainer.trace.records import FORMAT, VERSION, AnyRecord, Header
from paddle_trainer.units import MIB

Advance = Callable[[int], None]  # is told the bytes read, for a progress bar

MAX_LINE = MIB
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
_decoder: msgspec.json.Decoder[AnyRecord] = msgspec.json.Decoder(AnyRecord)


class _Kind(msgspec.Struct):
    kind: str


class _Identity(msgspec.Struct):
    format: str
    version: list[int]


def _error(path: Path, line: int, problem: str) -> TraceError:
    return TraceError(f"{path}, line {line}: {problem}")


def _too_long(path: Path, line: int) -> TraceError:
    return _error(path, line, f"the line is longer than {MAX_LINE // MIB} MiB, so it is not a record of a trace")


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


def read_header(path: Path, file: BinaryIO) -> Header | None:
    """None if the file was cut before the header's end."""
    line = file.readline(MAX_LINE + 1)
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise _error(path, 1, "the file is UTF-16; save it as UTF-8")
    if _OUR_FORMAT.search(line) and b"\r{" in line:
        raise _error(path, 1, "its lines end in CR alone; save it with LF or CRLF")
    if len(line) > MAX_LINE:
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
        return msgspec.json.decode(line, type=Header)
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


def read_body(path: Path, file: BinaryIO, advance: Advance) -> Iterator[list[AnyRecord]]:
    """The records after the header, a chunk at a time. `advance` is told each chunk's size."""
    number = 2
    while chunk := file.read(_CHUNK):
        rest = file.readline(MAX_LINE + 1)
        advance(len(chunk) + len(rest))
        if len(rest) > MAX_LINE:
            raise _too_long(path, number + chunk.count(b"\n"))
        chunk += rest
        whole, _, unfinished = chunk.rpartition(b"\n")
        yield _decode_lines(path, whole, number)
        number += chunk.count(b"\n")
        if unfinished:
            yield _decode_last_line(unfinished)
            return  # what a writer adds from here on starts in the middle of a line


def _decode_lines(path: Path, lines: bytes, first_number: int) -> list[AnyRecord]:
    if not _has_many_digits(lines):
        with contextlib.suppress(*_NOT_A_RECORD):
            return _decoder.decode_lines(lines)
    decoded = (_decode_line(path, line, number) for number, line in enumerate(lines.split(b"\n"), first_number))
    return [record for record in decoded if record is not None]


def _decode_line(path: Path, line: bytes, number: int) -> AnyRecord | None:
    if not line.strip():
        return None
    try:
        return _decode(line)
    except _NOT_A_RECORD as error:
        if _is_of_unknown_kind(line) or (number in _REWRITTEN_LINES and _has_changed(path, line, number)):
            return None
        raise _damaged(path, number, error) from None


def _decode_last_line(line: bytes) -> list[AnyRecord]:
    try:
        return [_decode(line)]
    except _NOT_A_RECORD:
        return []


def _is_of_unknown_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_Kind).kind not in _KINDS
    except _NOT_A_RECORD:
        return False


def _has_changed(path: Path, line: bytes, number: int) -> bool:
    """A live run may rewrite a line while it is being read, which is no damage."""
    with path.open("rb") as file:
        again = [file.readline(MAX_LINE) for _ in range(number)][-1]
    return again.removesuffix(b"\n") != line
