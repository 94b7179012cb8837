"""PaddleOCR's and PaddleX's predictors, unedited under `run`: `python -m benchmarks.inference_toolkits`.

    figures  Names, calls and shapes equal those that a witness saw in an untraced run, and so do the results.
             There is no warning.
    shapes   Lines of many widths fill oneDNN's cache. Each piece of advice that has a setting must halve the growth.
    oom      A huge photo fails under `ulimit -v`. With the first advice the same run must finish.

It exits 1 on a miss. It needs Linux, the right to make a network namespace, and two environments:

    scripts/install .envs/inference -e . paddlepaddle==3.3.1 paddleocr==2.10.0 'paddlex[ocr-core]==3.7.2' setuptools
    scripts/install .envs/inference --reinstall --no-deps opencv-contrib-python==4.10.0.84
    scripts/install .envs/exporter paddlepaddle==2.6.2 paddleocr==2.10.0 'numpy<2' setuptools
    scripts/install .envs/exporter --reinstall --no-deps opencv-python-headless==4.10.0.84

Run it in the first. The second exports the models in the format of the published ones, which Paddle 3.3 cannot write.
PaddleOCR 2.10 cannot load the new format there.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.inference_toolkits import jobs, materials
from benchmarks.inference_toolkits.jobs import Job
from benchmarks.inference_toolkits.runs import Outcome, python, traced
from paddle_trainer.analysis.figures import PredictorFigures

ADDRESS_SPACE = 4096  # MiB


def report(is_met: bool, words: str) -> bool:
    print(f"  {'ok  ' if is_met else 'MISS'} {words}", flush=True)
    return is_met


def results(outcome: Outcome) -> list[str]:
    """What our scripts print, and the texts and scores in PaddleOCR's log."""
    return re.findall(r"(?m)(?:^result: |DEBUG: (?=.*, \d\.\d{3}$))(.*)", outcome.output)


def check_predictor(predictor: PredictorFigures, shapes: list[tuple[int, ...]]) -> bool:
    largest = max(shapes, key=math.prod)
    usual = predictor.usual_shapes[0]
    is_right = (
        (predictor.calls, predictor.distinct_shapes) == (len(shapes), len(set(shapes)))
        and predictor.peak_shapes == [largest] == [shapes[predictor.peak_call - 1]]
        and shapes.count(usual) == max(map(shapes.count, shapes))
    )
    ours = f"{predictor.calls} calls, {predictor.distinct_shapes} shapes, peak at {predictor.peak_shapes[0]}"
    return report(is_right, f"{predictor.name}: {ours}; the witness saw {len(shapes)}, {len(set(shapes))}, {largest}")


def check_figures(job: Job) -> bool:
    plain = python([jobs.HERE / "witness.py", *job.arguments], job.variables).check()
    seen = {name: list(map(tuple, shapes)) for name, shapes in json.loads(Path("inputs.json").read_text()).items()}
    outcome, summary = traced(job.arguments, job.variables)
    names = {predictor.name for predictor in summary.predictors}
    if not report(names == seen.keys() and summary.status == "finished", f"{summary.status}, with {sorted(names)}"):
        return False
    met = [check_predictor(predictor, seen[predictor.name]) for predictor in summary.predictors]
    expected = results(plain)
    met.append(report(bool(expected) and results(outcome) == expected, f"{len(expected)} results equal the untraced"))
    met += [report(finding.severity == "info", finding.message) for finding in summary.findings]
    return all(met)


def check_shape_cache(job: Job) -> bool:
    outcome, summary = traced(job.arguments, job.variables)
    outcome.check()
    # In PaddleOCR the C allocator also keeps much. If that is said, its advice is tried as well.
    causes = {finding.evidence.get("cause", finding.id) for finding in summary.findings} - {"allocator"}
    if not report(causes == {"shape_cache"}, " ".join(finding.message for finding in summary.findings) or "no finding"):
        return False
    widest = Job(job.script, job.options.replace("lines", "widest_line", 1), job.variables)
    floor = python(widest.arguments, job.variables).check().peak
    met = []
    for advice in re.split(r"(?<=\.) ", " ".join(finding.advice for finding in summary.findings)):
        advised = job.following(advice)
        if advised == job:
            print(f"       (no setting) {advice}")
            continue
        peak = python(advised.arguments, advised.variables).check().peak
        figures = f"{outcome.peak} to {peak} MiB, where the widest line alone takes {floor}"
        met.append(report(peak - floor <= (outcome.peak - floor) / 2, f"{figures}: {advice}"))
    return bool(met) and all(met)


def check_oom(job: Job) -> bool:
    outcome, summary = traced(job.arguments, job.variables, ADDRESS_SPACE)
    if not report(summary.status == "out_of_memory", summary.status):
        print(outcome.errors[-1500:], *(f"{finding.message} {finding.advice}" for finding in summary.findings))
        return False
    finding = summary.findings[0]
    blames_the_photo = report("call 9 of v4_det" in finding.message and "4000" in finding.message, finding.message)
    advised = job.following(finding.advice.split(". ")[0])
    outcome, summary = traced(advised.arguments, advised.variables, ADDRESS_SPACE)
    calls = sum(predictor.calls - predictor.failed_calls for predictor in summary.predictors)
    has_finished = outcome.status == 0 and calls == len(materials.PICTURES["photos"])
    return report(has_finished, f"{summary.status} after {calls} photos: {finding.advice}") and blames_the_photo


CHECKS = {
    "figures": (check_figures, jobs.ORDINARY),
    "shapes": (check_shape_cache, jobs.MANY_WIDTHS),
    "oom": (check_oom, jobs.HUGE_PHOTO),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--paddleocr", type=Path, required=True, metavar="CHECKOUT", help="has the architectures")
    parser.add_argument("--exporter", type=Path, default=Path(".envs/exporter/bin/python"), metavar="PYTHON")
    parser.add_argument("--folder", type=Path, help="keep the models and traces there, and use its models again")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--program", default="", help="only those whose names start with this")
    options = parser.parse_args()
    checkout, exporter = options.paddleocr.resolve(), options.exporter.absolute()

    met = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        materials.export_models(checkout, exporter)
        materials.draw_pictures()
        for kind in options.only:
            check, programs = CHECKS[kind]
            for name, job in programs.items():
                if name.startswith(options.program):
                    print(f"{name}, {kind}:", flush=True)
                    met.append(check(job))
    print(f"{sum(met)} of {len(met)} met")
    return int(not met or not all(met))


if __name__ == "__main__":
    sys.exit(main())
