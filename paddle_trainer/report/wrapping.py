"""Wraps and pads text by the cells that it takes in a terminal. Chinese takes two a character, and has few spaces."""

import re

from rich.cells import cell_len

_HAN = "\u3400-\u9fff"
_OPENING = "（【《「“"
_CLOSING = "，。、：；！？）】》」”"
_UNIT = rf"([KMGT]iB|B|ms|s)\b|[{_HAN}]"
_BREAKS = re.compile(
    rf"(?<=[ {_HAN}{_CLOSING}])(?=[{_HAN}{_OPENING}])|(?<=[ ，。、：；！？）])(?=[^ {_CLOSING}])",
)
_NO_BREAK = re.compile(rf"(?<=\d )(?={_UNIT})|(?<=第 )(?=\d)")  # within "8 MiB" or "第 7 步"


def wrap(text: str, width: int) -> list[str]:
    """Fill lines of `width` cells. A word of Latin letters is cut only if it is longer than a whole line."""
    lines = [""]
    for piece in _unbreakable_pieces(text):
        word = piece.rstrip(" ")
        if cell_len(lines[-1] + word) <= width or not word:
            lines[-1] += piece
            continue
        if not lines[-1]:
            lines.pop()
        lines += _folded(word, width)
        lines[-1] += piece[len(word) :]
    return [line.rstrip(" ") for line in lines]


def padded(text: str, width: int) -> str:
    """Like `str.ljust`, in cells."""
    return text + " " * (width - cell_len(text))


def _folded(word: str, width: int) -> list[str]:
    """rich has `chop_cells`, but in its early releases that returns the text backwards."""
    lines = [""]
    for character in word:
        if cell_len(lines[-1] + character) > width:
            lines.append("")
        lines[-1] += character
    return lines


def _unbreakable_pieces(text: str) -> list[str]:
    starts = [found.start() for found in _BREAKS.finditer(text) if not _NO_BREAK.match(text, found.start())]
    return [text[start:end] for start, end in zip([0, *starts], [*starts, None], strict=True)]
