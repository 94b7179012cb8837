"""A progress bar for reading long traces."""

import contextlib
from collections.abc import Iterable, Iterator

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from paddle_trainer.report.terminal_text import open_console
from paddle_trainer.trace.lines import Advance
from paddle_trainer.trace.reader import Trace
from paddle_trainer.units import MIB

_WORTH_A_BAR = 8 * MIB


@contextlib.contextmanager
def reading_progress(traces: Iterable[Trace]) -> Iterator[Advance]:
    """The bar shows only on a terminal, on standard error, and leaves no mark."""
    console, total = open_console(stderr=True), sum(map(_size, traces))
    if total < _WORTH_A_BAR or not console.file.isatty():
        yield lambda size: None
        return
    columns = ("Reading", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda size: progress.advance(task, size)


def _size(trace: Trace) -> int:
    try:
        return trace.path.stat().st_size
    except OSError:  # reading it will say why
        return 0
