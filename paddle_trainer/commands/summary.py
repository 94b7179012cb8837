"""Show a run's status, peak, time and findings on one screen."""

import argparse

from paddle_trainer.analysis.summary import summarize_traces
from paddle_trainer.commands._output import RUN_HELP, print_json, refuse
from paddle_trainer.report.terminal import print_summary
from paddle_trainer.report.terminal_progress import reading_progress
from paddle_trainer.report.terminal_text import open_console
from paddle_trainer.trace.errors import TraceError
from paddle_trainer.trace.reader import find_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")


def main(options: argparse.Namespace) -> int:
    try:
        traces = find_run(options.run)
        with reading_progress(traces) as advance:
            summary = summarize_traces(traces, advance)
    except TraceError as error:
        return refuse(error)
    if options.json:
        print_json(summary)
    else:
        print_summary(summary, open_console())
    return 0
