"""Runs the checks in a process of their own, because a broken Paddle can crash or hang whatever imports it.

The child appends each result to a file. Before a check it appends that check's failure, which the real result then
replaces, so the file says where a child died.
"""

import importlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from paddle_trainer.diagnosis.results import FAILED, OK, Result
from paddle_trainer.installation import TITLES, BrokenStackError

TIMEOUT_SECONDS = 300
_OUTPUT_LINES = 8
_TRAINER_MODULES = {"paddlenlp": "paddle_trainer.nlp", "paddleformers": "paddle_trainer.formers"}

# Returns a verdict and its evidence.
Check = Callable[[], tuple[str, str]]


def run_probe(device: str | None, trainers: list[str]) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        results_file, output_file = Path(scratch, "results"), Path(scratch, "output")
        results_file.touch()
        status = _run_child([str(results_file), device or "", *trainers], output_file)
        written = (Result(*json.loads(line)) for line in results_file.read_text().splitlines())
        results = {result.name: result for result in written}
        unfinished = [result.name for result in results.values() if not result.detail]
        if unfinished or status != 0:
            name = unfinished[0] if unfinished else "probe"  # It may also die at start-up, or on its way out.
            output = output_file.read_text(errors="replace").strip().splitlines()[-_OUTPUT_LINES:]
            results[name] = Result(name, FAILED, "\n".join([f"the process {_describe(status)}", *output]))
    return list(results.values())


def _run_child(arguments: list[str], output_file: Path) -> int | None:
    """The exit status, or None if it hung."""
    command = [sys.executable, "-m", __name__, *arguments]
    with output_file.open("wb") as output:
        try:
            return subprocess.call(command, stdout=output, stderr=output, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return None


def _describe(status: int | None) -> str:
    if status is None:
        return f"hung, and was ended after {TIMEOUT_SECONDS} s"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


def _in_child(results_file: str, device: str, *trainers: str) -> None:
    with Path(results_file).open("a", buffering=1) as file:
        for result in _results(device, trainers):
            print(json.dumps(result), file=file)


def _results(device: str, trainers: tuple[str, ...]) -> Iterator[Result]:
    for name, check in _checks(device, trainers):
        yield Result(name, FAILED, "")
        result = Result(name, *_attempt(check))
        yield result
        if result.is_bad and name == TITLES["paddle"]:
            return


def _checks(device: str, trainers: tuple[str, ...]) -> Iterator[tuple[str, Check]]:
    yield TITLES["paddle"], partial(_start_paddle, device)
    from paddle_trainer.diagnosis.checks import CHECKS

    yield from CHECKS.items()
    for trainer in trainers:
        yield TITLES[trainer], partial(_import_trainer, trainer)


def _attempt(check: Check) -> tuple[str, str]:
    try:
        return check()
    except BrokenStackError as error:
        return FAILED, str(error)
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {str(error).strip()}"


def _start_paddle(device: str) -> tuple[str, str]:
    from paddle_trainer.diagnosis.checks import use_device

    return OK, use_device(device)


def _import_trainer(trainer: str) -> tuple[str, str]:
    importlib.import_module(_TRAINER_MODULES[trainer])
    return OK, "its Trainer imports"


if __name__ == "__main__":
    _in_child(*sys.argv[1:])
