"""Source lines without their string literals and comments."""

import contextlib
import linecache
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator

from paddle_trainer.trace.privacy import LITERAL

Span = tuple[tuple[int, int], tuple[int, int], str]  # a start and an end, as line and column, and what stands in for it
_LONGEST = 160
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Sources:
    """A line alone does not show that it lies inside a string, so each file is read from its start, once."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def line(self, file: str, number: int) -> str:
        """Empty if the file has gone, or is not Python as far as that line."""
        if file not in self._files:
            self._files[file] = _File(linecache.getlines(file))
        text = self._files[file].line(number)[:_LONGEST]
        is_cut_in_a_literal = text.count('"') % 2
        return text.rpartition('"')[0] if is_cut_in_a_literal else text


class _File:
    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._spans = _spans(lines)
        self._read_to = 0  # the line in which the latest span begins
        self._cuts: defaultdict[int, list[tuple[int, int | None, str]]] = defaultdict(list)  # by line

    def line(self, number: int) -> str:
        self._read_past(number)
        if not 0 < number < self._read_to or number > len(self._lines):
            return ""
        text = self._lines[number - 1]
        for start, end, stand_in in reversed(self._cuts[number]):
            text = text[:start] + stand_in + (text[end:] if end else "")
        return text.strip()

    def _read_past(self, number: int) -> None:
        if self._read_to > number:
            return
        for (first, start), (last, end), stand_in in self._spans:
            self._read_to = first
            for line in range(first, last + 1) if (first, start) != (last, end) else ():
                self._cuts[line].append((start if line == first else 0, end if line == last else None, stand_in))
            if first > number:
                return


def _spans(lines: list[str]) -> Iterator[Span]:
    """Literals and comments, and an empty span after each line of code. They stop where the text is not Python."""
    opened: list[tuple[int, int]] = []  # from Python 3.12 an f-string comes in pieces, and may hold others
    in_ascii = (_NOT_ASCII.sub("x", line) for line in lines)  # or else early releases of 3.12 miscount the columns
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        for token in tokenize.generate_tokens(in_ascii.__next__):
            kind = tokenize.tok_name[token.type]
            if kind == "ERRORTOKEN":
                return
            if kind.endswith("STRING_START"):
                opened.append(token.start)
                continue
            start = opened.pop() if kind.endswith("STRING_END") else token.start
            if opened:
                continue
            if "STRING" in kind:
                yield start, token.end, LITERAL
            elif kind == "COMMENT":
                yield start, token.end, ""
            elif kind in ("NEWLINE", "NL"):
                yield (start[0] + 1, 0), (start[0] + 1, 0), ""
