"""Reads a text file as an editor or a spreadsheet saved it."""

import unicodedata
from pathlib import Path

from common.errors import InputError

LARGEST_FILE_MIB = 256  # The examples hold all their rows in memory.

_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with plain line ends. It is UTF-8 unless `encoding` names another."""
    data = _read_bytes(path)
    encoding = encoding or "utf-8"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not an encoding that Python knows") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not {encoding} text. Save it as UTF-8, or pass --encoding (such as gbk, "
            "utf-16 or cp1252)."
        ) from None
    text = text.replace("\ufeff", "").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.rstrip("\x00\x1a")
    if "\x00" in text:
        raise InputError(f"{path} holds zero bytes. If it is UTF-16 text, pass --encoding utf-16-le or utf-16-be.")
    return unicodedata.normalize("NFC", text)


def _read_bytes(path: Path) -> bytes:
    limit = LARGEST_FILE_MIB << 20
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than the {LARGEST_FILE_MIB} MiB that this example reads")
    if data.startswith(_PACKED):
        raise InputError(f"{path} is a workbook, an archive or a Parquet file. Unpack it, or save it as CSV.")
    return data
