"""Reads source lines without their string literals and comments."""

import contextlib
import linecache
import re
import tokenize
from collections import defaultdict
from typing import NamedTuple

from paddle_trainer.trace.privacy import LITERAL

_LONGEST_LINE = 160
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class _HiddenColumns(NamedTuple):
    """The columns of one line that a literal or a comment covers."""

    start: int
    end: int
    replacement: str


class Sources:
    """Some source files. A line alone does not show that it lies inside a string, so each file is read whole."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}  # by file

    def line(self, file: str, number: int) -> str:
        """Return a line's code. It is empty if the file has gone, or is not Python as far as that line."""
        if file not in self._lines:
            self._lines[file] = _without_text(linecache.getlines(file))
        lines = self._lines[file]
        if not 0 < number <= len(lines):
            return ""
        text = lines[number - 1][:_LONGEST_LINE]
        if text.count('"') % 2:  # it is cut inside a literal
            return text.rpartition('"')[0]
        return text


def _without_text(lines: list[str]) -> list[str]:
    """Remove the literals and comments from a file's lines. The result ends where the file stops being Python."""
    cuts: defaultdict[int, list[_HiddenColumns]] = defaultdict(list)  # by line number
    open_strings: list[tuple[int, int]] = []  # from Python 3.12 an f-string comes in pieces, and may hold others
    lines_of_python = 0
    in_ascii = (_NOT_ASCII.sub("x", line) for line in lines)  # or else early releases of 3.12 miscount the columns
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(in_ascii.__next__):
            kind = tokenize.tok_name[token.type]
            if kind == "ERRORTOKEN":
                break
            start = token.start
            if kind.endswith("STRING_START"):
                open_strings.append(start)
            elif kind.endswith("STRING_END"):
                start = open_strings.pop()
            if open_strings:
                continue
            if "STRING" in kind:
                _add_cuts(cuts, lines, start, token.end, LITERAL)
            elif kind == "COMMENT":
                _add_cuts(cuts, lines, start, token.end, "")
            elif kind in ("NEWLINE", "NL"):
                lines_of_python = start[0]
    return [_apply_cuts(line, cuts[number]) for number, line in enumerate(lines[:lines_of_python], 1)]


def _add_cuts(
    cuts: dict[int, list[_HiddenColumns]],
    lines: list[str],
    start: tuple[int, int],
    end: tuple[int, int],
    replacement: str,
) -> None:
    """Cover a token, which may span several lines. Its start and its end are each a line and a column."""
    first_line, column = start
    last_line, last_column = end
    for number in range(first_line, last_line):
        cuts[number].append(_HiddenColumns(column, len(lines[number - 1]), replacement))
        column = 0
    cuts[last_line].append(_HiddenColumns(column, last_column, replacement))


def _apply_cuts(line: str, cuts: list[_HiddenColumns]) -> str:
    for cut in reversed(cuts):
        line = line[: cut.start] + cut.replacement + line[cut.end :]
    return line.strip()
