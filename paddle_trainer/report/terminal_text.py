"""Makes any text safe and tidy on any terminal."""

import re

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from paddle_trainer.analysis.wording import printable

WIDTH = 80
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=([KMGT]iB|B|ms|s)\b)")
_GLUE = "\ue000"  # stands for a space at which no line may break; `printable` lets none through


def open_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, force_jupyter=False)


class Typesetter:
    """Everything that it sets is text: names from a model or a path can carry no style, link or escape sequence."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._has_blocks = self.safe(_EIGHTHS) == _EIGHTHS and cell_len(_EIGHTHS) == len(_EIGHTHS)

    def safe(self, text: str) -> str:
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)

    def cell(self, text: str, width: int) -> str:
        """Exactly `width` columns. The end of a dotted name says the most, so the start gives way."""
        text = self.safe(text)
        if cell_len(text) > width:
            text = text[-(width - 3) :]
            while cell_len(text) > width - 3:
                text = text[1:]
            text = "..." + text
        return set_cell_size(text, width)

    def paragraph(self, label: str, text: str, indent: int, style: str = "bold", most_lines: int = 6) -> list[Text]:
        """`text` in a column of its own, with `label` to the left of its first line."""
        glued = Text(_BEFORE_A_UNIT.sub(_GLUE, self.safe(text)))
        lines = [line.plain.replace(_GLUE, " ").rstrip() for line in glued.wrap(self._console, WIDTH - indent)]
        if len(lines) > most_lines:
            lines[most_lines - 1 :] = [set_cell_size(lines[most_lines - 1], WIDTH - indent - 3).rstrip() + "..."]
        return [
            Text.assemble((label.ljust(indent), style) if number == 0 else " " * indent, line)
            for number, line in enumerate(lines)
        ]

    def bar(self, share: float, width: int) -> str:
        length = min(max(share, 0), 1) * width
        if not self._has_blocks:
            return ("#" * round(length)).ljust(width)
        whole, eighths = divmod(round(length * 8), 8)
        return (_EIGHTHS[-1] * whole + _EIGHTHS[eighths].strip()).ljust(width)
