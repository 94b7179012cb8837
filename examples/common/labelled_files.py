"""Reads labelled text from CSV, TSV, JSON or JSON Lines. The content decides the format, not the file's name."""

import csv
import io
import itertools
import json
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from common.errors import InputError
from common.text_files import read_text

HEADER_WITHIN_LINES = 50
_DELIMITERS = ",\t;|"
_COMMENT_LINE = re.compile(r"^[ \t]*(#|//|```).*", re.MULTILINE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_RECORD_START = re.compile(r"[^\s,\[\]]")


class Example(NamedTuple):
    text: str
    label: str


class _Row(NamedTuple):
    line: int  # in the file
    text: object
    label: object


class _RowError(Exception):
    """A row cannot be used. The arguments are its line and what is wrong with it."""


def read_examples(
    path: Path, text_column: str = "text", label_column: str = "label", encoding: str | None = None
) -> list[Example]:
    content = read_text(path, encoding)
    columns = _fold(text_column), _fold(label_column)
    as_json = _COMMENT_LINE.sub("", content)
    if _JSON_START.match(as_json):
        rows = _json_rows(as_json, *columns)
    else:
        rows = _table_rows(content, *columns)
    try:
        examples = list(_examples(rows))
    except _RowError as error:
        line, complaint = error.args
        raise InputError(f"{path}, line {line}: {complaint}") from None
    counts = Counter(example.label for example in examples)
    if len(counts) < 2:
        raise InputError(f"{path} has {len(examples)} rows and fewer than two labels, so there is nothing to learn")
    rare = [label for label, count in counts.items() if count == 1]
    if rare:
        print(f"warning: {path}: only one row has each of {rare[:10]}. A typo, or a row of totals?", file=sys.stderr)
    return examples


def _examples(rows: Iterator[_Row]) -> Iterator[Example]:
    spellings: dict[str, str] = {}
    for line, *values in rows:
        text, label = map(_as_text, values)
        for column, value in (("text", text), ("label", label)):
            if not value:
                raise _RowError(line, f"the {column} is missing. Fill it in, or remove the row.")
        label = unicodedata.normalize("NFKC", label)
        label = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)  # Spreadsheets and pandas write 1 as 1.0.
        other = spellings.setdefault(label.casefold().rstrip("."), label)
        if other != label:
            raise _RowError(line, f"the label {label!r} was spelled {other!r} earlier. Use one spelling.")
        yield Example(text, label)


def _as_text(value: object) -> str:
    if value is None or value != value:  # pandas writes NaN.
        return ""
    return " ".join(str(value).split())


def _fold(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def _json_rows(content: str, *columns: str) -> Iterator[_Row]:
    for line, record in _json_records(content):
        fields = {_fold(name): value for name, value in record.items()}
        for column in columns:
            if column not in fields:
                raise _RowError(line, f"no {column!r} among {list(record)}. See --text_column and --label_column.")
            if isinstance(fields[column], list | dict):
                raise _RowError(line, f"{column!r} must be one string or number")
        yield _Row(line, fields[columns[0]], fields[columns[1]])


def _json_records(content: str) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield each object with its line, whether in an array, a line each, or indented over several lines."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while True:
        next_record = _RECORD_START.search(content, end)
        if next_record is None:
            break
        line += content.count("\n", start, next_record.start())
        start = next_record.start()
        try:
            record, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise _RowError(error.lineno, f"not valid JSON ({error.msg})") from None
        if not isinstance(record, dict):
            raise _RowError(line, "expected a JSON object")
        yield line, record
    if content.lstrip().startswith("[") and not content.rstrip().endswith("]"):
        raise _RowError(line, "the array is not closed. Was the file cut short?")


def _table_rows(content: str, *columns: str) -> Iterator[_Row]:
    csv.field_size_limit(max(len(content), csv.field_size_limit()))
    lines = io.StringIO(content)
    header_line, delimiter, header = _find_header(lines, columns)
    for line, cells in _cells(lines, delimiter, header_line):
        if not cells or list(map(_fold, cells)) == header:  # Joined files repeat their header.
            continue
        if len(cells) > len(header):
            raise _RowError(line, f"more cells than the header has. Put quotes around text that holds {delimiter!r}.")
        row = dict(zip(header, cells, strict=False))
        yield _Row(line, row.get(columns[0]), row.get(columns[1]))


def _find_header(lines: Iterator[str], columns: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """Find the first line that names the columns, whatever its delimiter. Titles and comments may come before it."""
    for number, line in enumerate(itertools.islice(lines, HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = list(map(_fold, _without_trailing_blanks(cells)))
            counts = [header.count(column) for column in columns]
            if min(counts) and max(counts) > 1:
                raise _RowError(number, "the header names the same column twice")
            if min(counts):
                return number, delimiter, header
    raise _RowError(
        1, f"no header names {columns[0]!r} and {columns[1]!r}. Add one, or pass --text_column and --label_column."
    )


def _cells(lines: Iterator[str], delimiter: str, lines_before: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = lines_before + 1
    try:
        for cells in reader:
            yield line, _without_trailing_blanks(cells)
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise _RowError(line, f'the quotes do not pair up ({error}). Inside quoted text, write " as "".') from None


def _without_trailing_blanks(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
