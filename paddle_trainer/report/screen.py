"""Renders for terminals: tables, paragraphs, bars and progress, safe and tidy whatever the text."""

import contextlib
import io
import json
import locale
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TextIO

import msgspec
from rich.cells import cell_len, set_cell_size
from rich.console import Console, JustifyMethod
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from paddle_trainer.analysis.wording import printable
from paddle_trainer.language import tr
from paddle_trainer.report.wrapping import wrap
from paddle_trainer.trace.reader import Trace
from paddle_trainer.units import MIB

WIDTH = 80
_ANY_WIDTH = 1000  # rich would cut figures short to fit a narrow terminal
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_WORTH_A_BAR = 8 * MIB
_ALIGNMENTS: dict[str, JustifyMethod] = {"<": "left", ">": "right"}

Lines = list[Text]
Row = Sequence[str | Text]


class Screen:
    """A terminal or a pipe. Every string stays text, so a name can carry no style, link or escape sequence."""

    def __init__(self, file: TextIO | None = None) -> None:
        """Write to `file`, or else to standard output."""
        self.console = Console(file=file, markup=False, highlight=False, emoji=False, force_jupyter=False)

    def can_draw(self, blocks: str) -> bool:
        """Tell whether block characters show here, one cell each. In GBK they take two bytes, and as many cells."""
        encodings = [self.console.encoding]
        if sys.platform == "win32":  # Python calls every console UTF-8, but its font follows the code page
            encodings.append(locale.getpreferredencoding(False))
        is_wide = any(len(_EIGHTHS[-1].encode(encoding, "replace")) == 2 for encoding in encodings)
        return self.safe(blocks) == blocks and not is_wide

    def safe(self, text: str) -> str:
        """Spell out control characters, and those that the output's encoding lacks."""
        encoding = self.console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)

    def name(self, text: str, width: int) -> str:
        """Cut a name to `width` columns. The end of a dotted name says the most, so the start gives way."""
        text = self.safe(text)
        if cell_len(text) <= width:
            return text
        text = text[-(width - 3) :]
        while cell_len(text) > width - 3:
            text = text[1:]
        return "..." + text

    def start_of(self, text: str, width: int) -> str:
        text = self.safe(text)
        if cell_len(text) <= width:
            return text
        return set_cell_size(text, width - 3) + "..."

    def title(self, text: str) -> Text:
        return Text(self.safe(text), "bold")

    def table(self, columns: str, rows: Iterable[Row], header: Sequence[str] = ()) -> Lines:
        """Lay out rows, and cut no cell. `columns` gives each one's alignment and least width, as in "<20 >12"."""
        grid = Table.grid(
            *(
                Column(justify=_ALIGNMENTS[column[0]], min_width=int(column[1:]), no_wrap=True)
                for column in columns.split()
            )
        )
        if header:
            grid.add_row(*map(self.title, header))
        for row in rows:
            grid.add_row(*map(self._as_text, row))
        lines = self.console.render_lines(grid, self.console.options.update(width=_ANY_WIDTH), pad=False)
        return [Text.assemble(*((piece.text, piece.style or "") for piece in line)) for line in lines]

    def paragraph(self, label: str, text: str, indent: int, style: str = "bold", most_lines: int = 6) -> Lines:
        """Wrap `text` in a column of its own, with `label` to the left of its first line."""
        lines = wrap(self.safe(text), WIDTH - indent)
        if len(lines) > most_lines:
            lines[most_lines - 1 :] = [set_cell_size(lines[most_lines - 1], WIDTH - indent - 3).rstrip() + "..."]
        labelled = [Text.assemble((set_cell_size(self.safe(label), indent), style), line) for line in lines[:1]]
        return labelled + [Text(" " * indent + line) for line in lines[1:]]

    def bar(self, share: float, width: int) -> str:
        length = min(max(share, 0), 1) * width
        if not self.can_draw(_EIGHTHS):
            return "#" * round(length)
        whole, eighths = divmod(round(length * 8), 8)
        return _EIGHTHS[-1] * whole + _EIGHTHS[eighths].strip()

    def print(self, *blocks: Sequence[str | Text]) -> None:
        """Print blocks of lines, with an empty line between those that have any."""
        for line in self._joined(blocks):
            self.console.print(line, soft_wrap=True)

    def text(self, *blocks: Sequence[str | Text]) -> str:
        """Return what `print` would show, without colour."""
        return "\n".join(line.plain for line in self._joined(blocks))

    def html(self, *blocks: Sequence[str | Text]) -> str:
        """Return what `print` would show, as HTML for a notebook."""
        console = Console(file=io.StringIO(), record=True, force_jupyter=False)
        for line in self._joined(blocks):
            console.print(line, soft_wrap=True)
        # no message: markup
        return console.export_html(inline_styles=True, code_format='<pre style="line-height: 1.25">{code}</pre>')

    def _as_text(self, text: str | Text) -> Text:
        if isinstance(text, Text):
            return text
        return Text(self.safe(text))

    def _joined(self, blocks: Iterable[Sequence[str | Text]]) -> Lines:
        lines = [line for block in blocks if block for line in ("", *block)][1:]
        texts = list(map(self._as_text, lines))
        for text in texts:
            text.rstrip()
        return texts

    def print_json(self, figures: object) -> None:
        """Print JSON through the standard library's encoder. It writes ASCII, which every terminal and pipe carries."""
        self.console.out(json.dumps(msgspec.to_builtins(figures, enc_hook=str), indent=2))


@contextlib.contextmanager
def showing_progress(traces: list[Trace], read_twice: Sequence[Trace] = ()) -> Iterator[list[Trace]]:
    """Yield the same traces, which move a bar as they are read. It shows only on a terminal, and leaves no mark."""
    console, total = Console(stderr=True, force_jupyter=False), sum(trace.size for trace in (*traces, *read_twice))
    if total < _WORTH_A_BAR or not console.file.isatty():
        yield traces
        return
    columns = (tr("Reading"), BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("", total=total)
        yield [replace(trace, on_read=lambda size: progress.advance(task, size)) for trace in traces]
