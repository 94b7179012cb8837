"""Write a run as one HTML page, or as a trace for Perfetto."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from paddle_trainer.analysis.summary import summarize_in_each_language
from paddle_trainer.commands import RUN_HELP, CommandError
from paddle_trainer.language import current_language, speaking, tr
from paddle_trainer.language.streams import language_for
from paddle_trainer.report.chrome import chrome_trace
from paddle_trainer.report.page import charted, render_page
from paddle_trainer.report.screen import Screen, showing_progress
from paddle_trainer.trace.reader import Trace, find_run


def _html(traces: list[Trace]) -> Iterator[bytes]:
    with showing_progress(traces) as watched:
        summaries = summarize_in_each_language(watched)
    with showing_progress(charted(summaries[current_language()], traces)) as watched:
        yield render_page(summaries, watched).encode()


def _chrome(traces: list[Trace]) -> Iterator[bytes]:
    with showing_progress(traces) as watched:
        yield from chrome_trace(watched)


_FORMATS = {"html": (_html, "paddle-trainer-report.html"), "chrome": (_chrome, "paddle-trainer-trace.json")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP.say())
    where = tr("where to write (default: {names:or})", names=[name for _, name in _FORMATS.values()])
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help=where)
    parser.add_argument("--format", choices=list(_FORMATS), default="html", help=tr("a page, or a trace for Perfetto"))


def main(options: argparse.Namespace) -> int:
    render, default_name = _FORMATS[options.format]
    output: Path = options.output or Path(default_name)
    try:
        traces = find_run(options.run)
        if output.is_dir():
            output /= default_name
        if output.exists() and (output.suffix == ".jsonl" or any(output.samefile(trace.path) for trace in traces)):
            raise CommandError(
                tr("Will not write over {path}, which may be a trace: give -o another name", path=output)
            )
        _write(output, render(traces))
    except OSError as error:
        raise CommandError(tr("Cannot write {path}: {reason}", path=output, reason=error.strerror)) from None
    if output.is_file():
        with speaking(language_for(sys.stdout)):
            Screen().print([tr("Wrote {path}", path=output)])
    return 0


def _write(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a file, so that an earlier one is replaced only by a whole new one."""
    if path.exists() and not path.is_file():  # a pipe or a device, which a rename would take away
        with path.open("wb") as stream:
            stream.writelines(pieces)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".paddle-trainer-{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
