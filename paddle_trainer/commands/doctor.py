"""Check the installation, and prove the figures on this machine's own hardware.

The checks run in a process of their own, because a broken Paddle can crash or hang whatever imports it. The child
appends each result to a file. Before a check it appends that check's failure, which the real result then replaces, so
the file says where a child died.
"""

import argparse
import importlib
import json
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from paddle_trainer import __version__
from paddle_trainer.installation import (
    TITLES,
    TRAINER_MODULES,
    BrokenStackError,
    installed_trainers,
    installed_version,
    known_problems,
)

# Beside these, a verdict may be a source's quality: exact, sampled or unavailable.
OK = "ok"
WRONG = "WRONG"
FAILED = "FAILED"

_LISTED = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "paddleformers", "numpy", "nvidia-ml-py")
_TIMEOUT_SECONDS = 300
_OUTPUT_LINES = 8

# Returns a verdict and its evidence.
Check = Callable[[], tuple[str, str]]


class Result(NamedTuple):
    name: str
    verdict: str
    detail: str

    @property
    def is_bad(self) -> bool:
        return self.verdict in (WRONG, FAILED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device to check, such as gpu:1 or cpu (default: Paddle's own choice)")


def main(options: argparse.Namespace) -> int:
    print("Versions")
    python = f"{platform.python_version()} at {sys.executable}"
    versions = {"paddle-trainer": __version__, "system": platform.platform(), "python": python}
    for name, version in (versions | {name: installed_version(name) for name in _LISTED}).items():
        if version:
            print(f"  {name:<18}{version}")

    trainers = installed_trainers()
    problems = dict.fromkeys(problem for trainer in trainers or ["paddle"] for problem in known_problems(trainer))
    print("\nKnown problems")
    for problem in problems or ["none"]:
        print(f"  {problem}")

    print("\nChecks", flush=True)
    results = _run_checks(options.device, trainers)
    for name, verdict, detail in results:
        print(f"  {name:<18}{verdict:<13}" + detail.replace("\n", "\n    "))

    if not trainers:
        print("  The forecast, the chunked loss, micro-batches and recovery need PaddleNLP or PaddleFormers.")

    failures = [result.name for result in results if result.is_bad]
    if failures:
        print(f"\nNot right here: {', '.join(failures)}.")
    else:
        print("\nEvery available figure is right." + (" Fix the known problems." if problems else ""))
    return int(bool(failures or problems))


def _run_checks(device: str | None, trainers: list[str]) -> list[Result]:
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
            return subprocess.call(command, stdout=output, stderr=output, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return None


def _describe(status: int | None) -> str:
    if status is None:
        return f"hung, and was ended after {_TIMEOUT_SECONDS} s"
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
        if result.is_bad and name in (TITLES["paddle"], *(TITLES[trainer] for trainer in trainers[:1])):
            return


def _checks(device: str, trainers: tuple[str, ...]) -> Iterator[tuple[str, Check]]:
    yield TITLES["paddle"], partial(_start_paddle, device)
    from paddle_trainer.commands.doctor_checks import CHECKS

    yield from CHECKS.items()
    for trainer in reversed(trainers):  # the first is the one that trains, so nothing follows its failure
        yield TITLES[trainer], partial(_import_trainer, trainer)
    if trainers:
        from paddle_trainer.commands import doctor_training

        yield from doctor_training.CHECKS.items()


def _attempt(check: Check) -> tuple[str, str]:
    try:
        return check()
    except BrokenStackError as error:
        return FAILED, str(error)
    except Exception as error:
        return FAILED, f"{type(error).__name__}: {str(error).strip()}"


def _start_paddle(device: str) -> tuple[str, str]:
    from paddle_trainer.commands.doctor_checks import use_device

    return OK, use_device(device)


def _import_trainer(trainer: str) -> tuple[str, str]:
    importlib.import_module(TRAINER_MODULES[trainer])
    return OK, "its Trainer imports"


if __name__ == "__main__":
    _in_child(*sys.argv[1:])
