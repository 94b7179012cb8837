"""The process in which the checks run. It appends a line of JSON to a file before and after each."""

import importlib
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

from paddle_trainer.commands.doctor.results import FAILED, OK, UNFINISHED, CheckResult
from paddle_trainer.installation import TITLES, TRAINER_MODULES, BrokenStackError, installed_trainers
from paddle_trainer.language import tr


def run_checks(results: TextIO, device: str) -> None:
    """Run every check whose imports work."""
    if _run(results, TITLES["paddle"], partial(_start_paddle, device)).is_bad:
        return
    from paddle_trainer.commands.doctor import measuring

    for name, check in measuring.CHECKS.items():
        _run(results, name.say(), check)

    trainers = installed_trainers()
    imports = {name: _run(results, TITLES[name], partial(_import_trainer, name)) for name in reversed(trainers)}
    if not trainers or imports[trainers[0]].is_bad:  # The first is the one that trains.
        return
    from paddle_trainer.commands.doctor import training

    for name, check in training.CHECKS.items():
        _run(results, name.say(), check)


def _run(results: TextIO, name: str, check: Callable[[], CheckResult]) -> CheckResult:
    print(json.dumps([name, *UNFINISHED]), file=results, flush=True)
    try:
        result = check()
    except BrokenStackError as error:
        result = CheckResult(FAILED, str(error))
    except Exception as error:  # To report whatever a broken stack raises is the command's job.
        result = CheckResult(FAILED, f"{type(error).__name__}: {str(error).strip()}")
    print(json.dumps([name, *result]), file=results, flush=True)
    return result


def _start_paddle(device: str) -> CheckResult:
    from paddle_trainer.commands.doctor.measuring import use_device

    return CheckResult(OK, use_device(device))


def _import_trainer(trainer: str) -> CheckResult:
    importlib.import_module(TRAINER_MODULES[trainer])
    return CheckResult(OK, tr("its Trainer imports"))


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a") as file:
        run_checks(file, device=sys.argv[2])
