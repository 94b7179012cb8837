"""Check the installation, and prove the figures on this machine's own hardware."""

import argparse
import platform
import sys

from paddle_trainer import __version__

_LISTED = ("paddlepaddle", "paddlepaddle-gpu", "paddlenlp", "paddleformers", "numpy", "nvidia-ml-py")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device to check, such as gpu:1 or cpu (default: Paddle's own choice)")


def main(options: argparse.Namespace) -> int:
    from paddle_trainer.diagnosis.probe import run_probe
    from paddle_trainer.installation import installed_trainers, installed_version, known_problems

    print("Versions")
    versions = {"paddle-trainer": __version__, "python": f"{platform.python_version()} at {sys.executable}"}
    for name, version in (versions | {name: installed_version(name) for name in _LISTED}).items():
        if version:
            print(f"  {name:<18}{version}")

    trainers = installed_trainers()
    problems = dict.fromkeys(problem for trainer in trainers or ["paddlenlp"] for problem in known_problems(trainer))
    print("\nKnown problems")
    for problem in problems or ["none"]:
        print(f"  {problem}")

    print("\nChecks", flush=True)
    results = run_probe(options.device, trainers)
    for name, verdict, detail in results:
        print(f"  {name:<18}{verdict:<13}" + detail.replace("\n", "\n    "))

    failures = [result.name for result in results if result.is_bad]
    if failures:
        print(f"\nNot right here: {', '.join(failures)}.")
    else:
        print("\nEvery available figure is right." + (" Mend the known problems." if problems else ""))
    return int(bool(failures or problems))
