"""Check the installation, and prove the figures on this machine's own hardware.

The checks run in a process of their own, `child.py`, because a broken Paddle can crash or hang whatever imports it.
"""

import argparse
import io
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from paddle_trainer import __version__
from paddle_trainer.commands.doctor.missing import MISSING_BY_PLATFORM
from paddle_trainer.commands.doctor.results import FAILED, UNFINISHED, VERDICT_NAMES, CheckResult
from paddle_trainer.installation import installed_trainers, installed_version, known_problems
from paddle_trainer.language import VARIABLE, current_language, joined, tr
from paddle_trainer.report.wrapping import padded, wrap
from paddle_trainer.runtime.exits import describe_windows_crash

_LISTED_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "paddleformers", "numpy", "nvidia-ml-py")
_TIMEOUT_SECONDS = 300
_OUTPUT_LINES = 8
_WIDTH = 100
_NAME, _VERDICT, _FEATURE = 18, 13, 21  # the widths of columns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=tr("the device to check, such as gpu:1 or cpu (default: Paddle's own choice)"))


def main(options: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or a pipe may be in GBK, which lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    _print_versions()
    _print_what_is_missing()

    trainers = installed_trainers()
    problems = dict.fromkeys(problem for trainer in trainers or ["paddle"] for problem in known_problems(trainer))
    print("", tr("Known problems"), sep="\n")
    for problem in problems or [tr("none")]:
        print(f"  {problem}")

    print("", tr("Checks"), sep="\n", flush=True)
    results = _run_checks(options.device or "")
    for name, result in results.items():
        verdict = VERDICT_NAMES[result.verdict].say()
        print(f"  {padded(name, _NAME)}{padded(verdict, _VERDICT)}" + result.detail.replace("\n", "\n    "))
    if not trainers:
        print(" ", tr("The forecast, the chunked loss, micro-batches and recovery need PaddleNLP or PaddleFormers."))

    print()
    failures = [name for name, result in results.items() if result.is_bad]
    if failures:
        print(tr("Not right here: {checks:names}.", checks=failures))
        return 1
    if problems:
        print(tr("Every available figure is right. Fix the known problems."))
        return 1
    print(tr("Every available figure is right."))
    return 0


def _print_versions() -> None:
    versions: dict[str, str | None] = {
        "paddle-trainer": __version__,
        tr("system"): platform.platform(),
        "python": tr("{version} at {path}", version=platform.python_version(), path=sys.executable),
    }
    versions |= {name: installed_version(name) for name in _LISTED_PACKAGES}
    print(tr("Versions"))
    for name, version in versions.items():
        if version:
            print(f"  {padded(name, _NAME)}{version}")


def _print_what_is_missing() -> None:
    if sys.platform not in MISSING_BY_PLATFORM:
        return
    print("", tr("Missing on this system"), sep="\n")
    for feature, instead in MISSING_BY_PLATFORM[sys.platform].items():
        label = feature.say()
        for line in wrap(instead.say(), _WIDTH - _FEATURE - 2):
            print(f"  {padded(label, _FEATURE)}{line}")
            label = ""


def _run_checks(device: str) -> dict[str, CheckResult]:
    """Return each check's result by its name. The check in which the child died gets the end of its output."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows removes no open file
        results_file, output_file = Path(scratch, "results"), Path(scratch, "output")
        results_file.touch()
        status = _run_child(results_file, device, output_file)
        lines = results_file.read_text().splitlines()
        output = output_file.read_text(errors="replace").strip().splitlines()

    results = {name: CheckResult(verdict, detail) for name, verdict, detail in map(json.loads, lines)}
    death = CheckResult(FAILED, joined([_describe_exit(status), *output[-_OUTPUT_LINES:]], "lines"))
    unfinished = [name for name, result in results.items() if result == UNFINISHED]
    if unfinished:
        results[unfinished[0]] = death
    elif status != 0:  # It died at start-up, or on its way out.
        results[tr("probe")] = death
    return results


def _run_child(results_file: Path, device: str, output_file: Path) -> int | None:
    """Run the checks' process, and return its exit status, or None if it hung."""
    command = [sys.executable, "-m", f"{__name__}.child", str(results_file), device]
    environment = os.environ | {VARIABLE: current_language()}
    with output_file.open("wb") as output:
        try:
            return subprocess.call(command, stdout=output, stderr=output, env=environment, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return None


def _describe_exit(status: int | None) -> str:
    if status is None:
        return tr("the process hung, and was ended after {seconds} s", seconds=_TIMEOUT_SECONDS)
    if status < 0:
        return tr("the process was killed by signal {number} ({name})", number=-status, name=signal.strsignal(-status))
    crash = describe_windows_crash(status)
    if crash:
        return tr("the process crashed with {crash}", crash=crash)
    return tr("the process exited with status {status}", status=status)
