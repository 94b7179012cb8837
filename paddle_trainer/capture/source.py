"""Reads source lines without their string literals and comments."""

import contextlib
import linecache
import re
import sys
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from paddle_trainer.trace.privacy import LITERAL

_LONGEST_LINE = 160
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class _HiddenColumns(NamedTuple):
    """The columns of one line that a literal or a comment covers."""

    start: int
    end: int
    replacement: str


_Cuts = dict[int, list[_HiddenColumns]]  # by line number


def code_of_lines(file: str, numbers: set[int]) -> dict[int, str]:
    """Give the code of some lines of a file. It is empty if the file has gone, or is not Python as far as that line.

    A line alone does not show that it lies inside a string, so the file is read from its start. Only these lines are
    kept, since memory may have run out.
    """
    wanted: dict[int, str] = {}

    def read() -> Iterator[str]:
        for number, line in enumerate(_lines_of(file), 1):
            if number in numbers:
                wanted[number] = line
            yield _NOT_ASCII.sub("x", line)  # or else early releases of 3.12 miscount the columns

    cuts, lines_of_python = _find_text(read(), numbers)
    code = dict.fromkeys(numbers, "")
    for number, line in wanted.items():
        if number <= lines_of_python:
            code[number] = _shortened(_apply_cuts(line, cuts[number]))
    return code


def _lines_of(file: str) -> Iterator[str]:
    if file in linecache.cache or not Path(file).is_file():  # as a notebook's cell is not
        yield from linecache.getlines(file)
        return
    with tokenize.open(file) as lines:
        for line in lines:
            yield line if line.endswith("\n") else f"{line}\n"


def _shortened(code: str) -> str:
    code = code[:_LONGEST_LINE]
    if code.count('"') % 2:  # it is cut inside a literal
        return code.rpartition('"')[0]
    return code


def _find_text(lines: Iterator[str], numbers: set[int]) -> tuple[_Cuts, int]:
    """Find the literals and comments in the lines with these numbers, and how far the file is known to be Python."""
    cuts: _Cuts = {number: [] for number in numbers}
    open_strings: list[tuple[int, int]] = []  # from Python 3.12 an f-string comes in pieces, and may hold others
    lines_of_python, last = 0, max(numbers, default=0)
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError, OSError):
        for token in tokenize.generate_tokens(lines.__next__):
            kind = tokenize.tok_name[token.type]
            if kind == "ERRORTOKEN" or lines_of_python >= last:
                break
            start = token.start
            if kind.endswith("STRING_START"):
                open_strings.append(start)
            elif kind.endswith("STRING_END"):
                start = open_strings.pop()
            if open_strings:
                continue
            if "STRING" in kind:
                _add_cuts(cuts, start, token.end, LITERAL)
            elif kind == "COMMENT":
                _add_cuts(cuts, start, token.end, "")
            elif kind in ("NEWLINE", "NL"):
                lines_of_python = start[0]
    return cuts, lines_of_python


def _add_cuts(cuts: _Cuts, start: tuple[int, int], end: tuple[int, int], replacement: str) -> None:
    """Cover a token, which may span several lines. Its start and its end are each a line and a column."""
    first_line, column = start
    last_line, last_column = end
    for number in range(first_line, last_line + 1):
        if number in cuts:
            cuts[number].append(
                _HiddenColumns(column, last_column if number == last_line else sys.maxsize, replacement)
            )
        column = 0


def _apply_cuts(line: str, cuts: list[_HiddenColumns]) -> str:
    for cut in reversed(cuts):
        line = line[: cut.start] + cut.replacement + line[cut.end :]
    return line.strip()
