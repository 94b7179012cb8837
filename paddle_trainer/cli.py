"""The `paddle-trainer` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from paddle_trainer import __version__
from paddle_trainer.commands import BAD_INPUT, CommandError
from paddle_trainer.trace.reader import TraceError

_COMMANDS = {
    "summary": "Show a run's status, peak, time and findings on one screen.",
    "watch": "Follow a run as it goes, and exit with its verdict.",
    "report": "Write a run as one HTML page, or as a trace for Perfetto.",
    "compare": "Show what changed between two runs, and fail on a regression.",
    "run": "Trace an unchanged Paddle program and its children, and keep them within a budget.",
    "estimate": "Forecast the memory that training a model needs, without loading it.",
    "doctor": "Check the installation, and prove the figures on this hardware.",
}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paddle-trainer", description="See where training's memory and time go.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:  # the others' imports would slow this one's start
            module = import_module(f"paddle_trainer.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:
        from paddle_trainer.commands.run import mark_the_program

        arguments = ["run", *mark_the_program(arguments[1:])]
    options = _parser(next(iter(arguments), None)).parse_args(arguments)
    try:
        status: int = options.main(options)
    except (CommandError, TraceError) as error:
        from paddle_trainer.report.screen import Screen

        Screen(sys.stderr).print([f"paddle-trainer: {error}"])
        return BAD_INPUT
    return status
