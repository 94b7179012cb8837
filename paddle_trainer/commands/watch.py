"""Follow a run as it goes, and exit with its verdict."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from rich.live import Live
from rich.text import Text

from paddle_trainer.analysis.figures import Summary
from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.commands import RUN_HELP, CommandError
from paddle_trainer.language import tr
from paddle_trainer.report.screen import Screen
from paddle_trainer.report.watch import PlainLines, screen_lines

_REFRESH_SECONDS = 1
_REST_PER_SECOND_OF_WORK = 3  # hundreds of ranks take a while, and the host may be one that trains
_SECONDS_BETWEEN_LINES = 10
_JOB_FAILED, _INTERRUPTED = 1, 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=tr("{place}, which need not exist yet", place=RUN_HELP))


def main(options: argparse.Namespace) -> int:
    screen, run = Screen(), FollowedRun(Path(options.run))
    waiting = screen.safe(tr("Waiting for a run in {path}", path=options.run))
    show = _print
    if screen.console.is_terminal and not screen.console.is_dumb_terminal:
        show = _draw
    try:
        last = show(run, screen, waiting)
    except KeyboardInterrupt:
        return _INTERRUPTED
    if last and last.status == "finished":
        return 0
    return _JOB_FAILED


def _summaries(run: FollowedRun) -> Iterator[Summary | None]:
    """Summarize the run again and again, until it has ended.

    An end counts once it has lasted: evaluation may follow training, and a process may end just after a read.
    """
    earlier: object = None
    while True:
        began = time.monotonic()
        summary = run.refresh()
        work = time.monotonic() - began
        yield summary
        reason = summary and run.why_silent(summary)
        if reason:
            raise CommandError(tr("The trace will not show how the run ends. {reason}", reason=reason))
        ending = None
        if summary and summary.status != "running":
            ending = summary.run, [(rank.status, rank.stages) for rank in summary.ranks]
            if ending == earlier:
                return
        earlier = ending
        time.sleep(max(_REFRESH_SECONDS, min(_REST_PER_SECOND_OF_WORK * work, _SECONDS_BETWEEN_LINES)))


def _draw(run: FollowedRun, screen: Screen, waiting: str) -> Summary | None:
    summary = None
    with Live(Text(waiting), console=screen.console, auto_refresh=False, vertical_overflow="crop") as live:
        live.refresh()
        for summary in _summaries(run):
            if summary:
                live.update(Text("\n", no_wrap=True).join(screen_lines(run, summary, screen)), refresh=True)
    return summary


def _print(run: FollowedRun, screen: Screen, waiting: str) -> Summary | None:
    summary, lines, next_line, is_first = None, PlainLines(), 0.0, True
    for summary in _summaries(run):
        if summary:
            is_due = time.monotonic() >= next_line
            if is_due:
                next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            screen.print(list(lines.news(run, summary, with_progress=is_due or summary.status != "running")))
        elif is_first:
            screen.print([waiting])
        is_first = False
    return summary
