"""Show what changed between two runs, and fail on a regression."""

import argparse
import math
from pathlib import Path

from msgspec.structs import asdict

from paddle_trainer.analysis.comparison import ComparedRun, compare, read_run
from paddle_trainer.analysis.regression import RegressionCheck, check_memory, check_time
from paddle_trainer.commands import RUN_HELP, CommandError
from paddle_trainer.language import joined, tr
from paddle_trainer.report.changes import print_comparison
from paddle_trainer.report.screen import Screen, showing_progress
from paddle_trainer.trace.reader import find_run

_REGRESSION = 1


def _percentage(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(tr("{text!r} is not a percentage of 0 or more, such as 5 or 2.5%", text=text))
    return percent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help=tr("the run before: {place}", place=RUN_HELP))
    parser.add_argument("b", metavar="B", help=tr("the run after"))
    parser.add_argument("--json", action="store_true", help=tr("print every figure, as JSON"))
    limits = {
        "--max-memory-increase": tr("exit 1 if B's tensor peak or process peak is over PCT percent above A's"),
        "--max-time-increase": tr("exit 1 if B's time for a step or a call is over PCT percent above A's"),
    }
    for flag, explanation in limits.items():
        parser.add_argument(flag, metavar="PCT", type=_percentage, help=explanation)


def _read(path: str) -> ComparedRun:
    found = find_run(path)
    with showing_progress(found, read_twice=found[:1]) as traces:
        return read_run(traces, is_one_file=Path(path).is_file())


def main(options: argparse.Namespace) -> int:
    a, b = _read(options.a), _read(options.b)
    comparison = compare(a, b)
    checks: list[RegressionCheck] = []
    for check, limit in ((check_memory, options.max_memory_increase), (check_time, options.max_time_increase)):
        if limit is not None:
            checks += check(a, b, comparison, limit)
    if options.json:
        Screen().print_json(asdict(comparison) | {"checks": checks})
    else:
        print_comparison(comparison, checks, Screen())
    if any(check.verdict == "regression" for check in checks):
        return _REGRESSION
    unknown = [check.message for check in checks if check.verdict == "unknown"]
    if unknown:
        raise CommandError(joined(unknown, "sentences"))
    return 0
