"""Check the installation, and prove the figures on this machine's own hardware.

The checks run in a process of their own, `child.py`, because a broken Paddle can crash or hang whatever imports it.
"""

import argparse
import io
import json
import platform
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from paddle_trainer import __version__
from paddle_trainer.commands.doctor.missing import MISSING_BY_PLATFORM
from paddle_trainer.commands.doctor.results import FAILED, UNFINISHED, CheckResult
from paddle_trainer.installation import installed_trainers, installed_version, known_problems
from paddle_trainer.language import tr
from paddle_trainer.runtime.exits import describe_windows_crash

_LISTED_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "paddleformers", "numpy", "nvidia-ml-py")
_TIMEOUT_SECONDS = 300
_OUTPUT_LINES = 8
_WIDTH = 100
_CLEAN_EXIT = "exited with status 0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=tr("the device to check, such as gpu:1 or cpu (default: Paddle's own choice)"))


def main(options: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file or a pipe may be in GBK, which lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    _print_versions()
    _print_what_is_missing()

    trainers = installed_trainers()
    problems = dict.fromkeys(problem for trainer in trainers or ["paddle"] for problem in known_problems(trainer))
    print("\nKnown problems")
    for problem in problems or ["none"]:
        print(f"  {problem}")

    print("\nChecks", flush=True)
    results = _run_checks(options.device or "")
    for name, result in results.items():
        print(f"  {name:<18}{result.verdict:<13}" + result.detail.replace("\n", "\n    "))
    if not trainers:
        print("  The forecast, the chunked loss, micro-batches and recovery need PaddleNLP or PaddleFormers.")

    failures = [name for name, result in results.items() if result.is_bad]
    if failures:
        print(f"\nNot right here: {', '.join(failures)}.")
        return 1
    if problems:
        print("\nEvery available figure is right. Fix the known problems.")
        return 1
    print("\nEvery available figure is right.")
    return 0


def _print_versions() -> None:
    versions: dict[str, str | None] = {
        "paddle-trainer": __version__,
        "system": platform.platform(),
        "python": f"{platform.python_version()} at {sys.executable}",
    }
    versions |= {name: installed_version(name) for name in _LISTED_PACKAGES}
    print("Versions")
    for name, version in versions.items():
        if version:
            print(f"  {name:<18}{version}")


def _print_what_is_missing() -> None:
    if sys.platform not in MISSING_BY_PLATFORM:
        return
    print("\nMissing on this system")
    for feature, instead in MISSING_BY_PLATFORM[sys.platform].items():
        label = f"  {feature:<21}"
        print(textwrap.fill(instead, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label)))


def _run_checks(device: str) -> dict[str, CheckResult]:
    """Return each check's result by its name. The check in which the child died gets the end of its output."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows removes no open file
        results_file, output_file = Path(scratch, "results"), Path(scratch, "output")
        results_file.touch()
        ending = _run_child(results_file, device, output_file)
        lines = results_file.read_text().splitlines()
        output = output_file.read_text(errors="replace").strip().splitlines()

    results = {name: CheckResult(verdict, detail) for name, verdict, detail in map(json.loads, lines)}
    death = CheckResult(FAILED, "\n".join([f"the process {ending}", *output[-_OUTPUT_LINES:]]))
    unfinished = [name for name, result in results.items() if result == UNFINISHED]
    if unfinished:
        results[unfinished[0]] = death
    elif ending != _CLEAN_EXIT:  # It died at start-up, or on its way out.
        results["probe"] = death
    return results


def _run_child(results_file: Path, device: str, output_file: Path) -> str:
    """Run the checks' process, and say how it ended."""
    command = [sys.executable, "-m", f"{__name__}.child", str(results_file), device]
    with output_file.open("wb") as output:
        try:
            status = subprocess.call(command, stdout=output, stderr=output, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"hung, and was ended after {_TIMEOUT_SECONDS} s"
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    crash = describe_windows_crash(status)
    if crash:
        return f"crashed with {crash}"
    return f"exited with status {status}"
