"""Is each service's cause of growth named, with no false alarm? `python -m benchmarks.services`. Exits 1 on a miss.

Each service runs under `paddle-trainer run`. A sick one must get its cause and no other, and its holder's name. A
healthy one must get no finding of growth and no warning, in its summary or while it runs.

The truth comes from experiments on an untraced run, which serves the same requests twice:

    held         it grows in the second round too, and emptying a Python container gives that back
    native       it grows in the second round too, and nothing gives that back
    allocator    `malloc_trim` or `empty_cache` gives much back
    shape_cache  it grows in the first round only, and far less with oneDNN's cache off
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.services import models
from benchmarks.services.serve import SERVICES
from paddle_trainer.analysis.summary import summarize
from tests.support import device

REPOSITORY = Path(__file__).resolve().parents[2]
MUCH = 40  # MiB. Every sick service is built to grow by more.
HEALTHY = "healthy"


class Verdict(NamedTuple):
    answer: str
    is_right: bool
    words: list[str]


def python(name: str, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"} | variables
    if SERVICES[name].is_on_device:
        environment |= device.build(device.find_compiler(), Path.cwd())
        del environment["GLIBC_TUNABLES"]  # The tests' setting, with which `malloc` keeps all that is freed.
    command = [sys.executable, *arguments, name]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise RuntimeError(f"{name} failed:\n{finished.stderr[-3000:]}")
    return finished


def experiment(name: str, **variables: str) -> dict[str, float]:
    return json.loads(python(name, "-m", "benchmarks.services.witness", **variables).stdout.splitlines()[-1])


def true_cause(name: str, changes: dict[str, float]) -> str:
    if changes["second_round"] > MUCH / 2:
        return "held" if changes["forgotten"] > changes["second_round"] else "native"
    if changes["trimmed"] > MUCH:
        return "allocator"
    if changes["first_round"] > MUCH:
        without_cache = experiment(name, ONEDNN_PRIMITIVE_CACHE_CAPACITY="0")
        if changes["first_round"] - without_cache["first_round"] > MUCH:
            return "shape_cache"
    return HEALTHY


def check_truth(name: str) -> bool:
    changes = experiment(name)
    cause = true_cause(name, changes)
    is_as_designed = cause == (SERVICES[name].cause or HEALTHY)
    figures = "".join(f"{change:14.0f}" for change in changes.values())
    print(f"{name:18}{cause:13}{figures}  {'' if is_as_designed else 'NOT AS DESIGNED'}", flush=True)
    return is_as_designed


def judge(name: str, traces: Path) -> Verdict:
    service, trace = SERVICES[name], traces / name
    finished = python(name, "-m", "paddle_trainer", "run", "--trace-dir", str(trace), "-m", "benchmarks.services.serve")
    summary = summarize(trace)
    if not summary.predictors:
        return Verdict("no calls", False, [])
    alarms = [finding for finding in summary.findings if finding.id == "memory_growth" or finding.severity != "info"]
    answers = {finding.evidence.get("cause", finding.id) for finding in alarms}
    live = re.findall(r"\[ *(?:WARNING|ERROR|CRITICAL)\] - .*", finished.stderr)
    if service.cause:
        is_right = answers == {service.cause} and any(service.holder in finding.message for finding in alarms)
    else:
        is_right = not answers and not live
    answer = ", ".join(sorted(answers)) or ("live warning" if live else HEALTHY)
    return Verdict(answer, is_right, [f"{finding.message} {finding.advice}" for finding in alarms] + live)


def score(names: list[str], traces: Path, is_verbose: bool) -> int:
    print(f"{'Service':18}{'Truth':13}Answer")
    right = 0
    for name in names:
        verdict = judge(name, traces)
        right += verdict.is_right
        truth = SERVICES[name].cause or HEALTHY
        print(f"{name:18}{truth:13}{verdict.answer:13}{'' if verdict.is_right else 'WRONG'}", flush=True)
        if is_verbose or not verdict.is_right:
            print("".join(f"    {words}\n" for words in verdict.words), end="")
    print(f"{right} of {len(names)} right")
    return right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="SERVICE", help=f"by default all: {', '.join(SERVICES)}")
    parser.add_argument("--only", choices=["truth", "score"])
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="keep the traces there")
    parser.add_argument("--verbose", action="store_true", help="print the findings of right answers too")
    options = parser.parse_args()
    names = options.names or list(SERVICES)
    if not set(names) <= SERVICES.keys():
        parser.error(f"the services are {', '.join(SERVICES)}")

    met = []
    with tempfile.TemporaryDirectory() as folder:
        traces = (options.traces or Path(folder, "traces")).resolve()
        os.chdir(folder)
        models.export_all()
        if options.only != "score":
            print(f"{'Service':18}{'Truth':13}   First round  Second round       Trimmed     Forgotten  (MiB)")
            met += [check_truth(name) for name in names]
        if options.only != "truth":
            met.append(score(names, traces, options.verbose) == len(names))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
