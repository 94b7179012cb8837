"""Show a run's status, peak, time and findings on one screen."""

import argparse

from paddle_trainer.analysis.summary import summarize_traces
from paddle_trainer.commands import RUN_HELP
from paddle_trainer.language import tr
from paddle_trainer.report.screen import Screen, showing_progress
from paddle_trainer.report.terminal import print_summary
from paddle_trainer.trace.reader import find_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=RUN_HELP.say())
    parser.add_argument("--json", action="store_true", help=tr("print every figure, as JSON"))


def main(options: argparse.Namespace) -> int:
    with showing_progress(find_run(options.run)) as traces:
        summary = summarize_traces(traces)
    if options.json:
        Screen().print_json(summary)
    else:
        print_summary(summary, Screen())
    return 0
