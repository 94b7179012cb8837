"""Show a run's status, peak, time and findings on one screen."""

import argparse
import json

import msgspec

from paddle_trainer.analysis.summary import summarize_traces
from paddle_trainer.report.terminal import print_summary
from paddle_trainer.report.terminal_progress import reading_progress
from paddle_trainer.report.terminal_text import Typesetter, open_console
from paddle_trainer.trace.errors import TraceError
from paddle_trainer.trace.reader import find_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="an output folder, a trace folder or one trace file")
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")


def main(options: argparse.Namespace) -> int:
    try:
        traces = find_run(options.run)
        with reading_progress(traces) as advance:
            summary = summarize_traces(traces, advance)
    except TraceError as error:
        console = open_console(stderr=True)
        console.out(Typesetter(console).safe(f"paddle-trainer: {error}"))
        return 2
    if options.json:
        # The standard library's encoder writes ASCII, which every terminal and pipe carries.
        open_console().out(json.dumps(msgspec.to_builtins(summary), indent=2))
    else:
        print_summary(summary, open_console())
    return 0
