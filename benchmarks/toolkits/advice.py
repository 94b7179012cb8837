"""Follows the first advice after an OOM in each toolkit: `python -m benchmarks.toolkits.advice`. Exits 1 on a miss.

Each job runs unedited under `paddle-trainer run`, on test devices that are too small for it. Then it runs again on the
same device, with the advice's own words added to its command, or its keys set in its config.
"""

import argparse
import dataclasses
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.toolkits import recipes
from benchmarks.toolkits.runs import ENVIRONMENT
from paddle_trainer.analysis.figures import Remedy, Summary
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.support import device

REPOSITORY = Path(__file__).parents[2]


class Job(NamedTuple):
    recipe: recipes.AnyRecipe
    batch: int
    capacities: tuple[int, ...]  # MiB
    on_cpu: bool = False  # then they are limits of `ulimit -d`
    steps: int = 1  # at that batch. A smaller one takes more.


def list_jobs(options: argparse.Namespace) -> dict[str, Job]:
    ocr, detection = options.paddleocr, options.paddledetection
    jobs = {
        "PP-LiteSeg": Job(recipes.Segmentation("PP-LiteSeg", 128), 32, (150, 250, 330)),
        "PP-LiteSeg-19": Job(recipes.Segmentation("PP-LiteSeg", 128, classes=19), 32, (400, 700)),
        "UNet": Job(recipes.Segmentation("UNet", 32), 64, (220, 350)),
        "ResNet-18": Job(recipes.Classification("resnet18", 128), 48, (230, 330)),
        "MobileNetV2": Job(recipes.Classification("mobilenet_v2", 96), 32, (150, 300)),
    }
    if ocr:
        jobs["DB"] = Job(recipes.TextDetection(ocr, 160), 16, (80, 130, 180, 260, 380))
        jobs["DB-64"] = Job(recipes.TextDetection(ocr, 96), 64, (230, 290, 350))  # it dies near its costly head
        jobs["DB-cpu"] = Job(recipes.TextDetection(ocr, 256), 16, (800, 900, 1200), on_cpu=True)
        jobs["DB-evaluation"] = Job(recipes.TextDetection(ocr, 96, eval_size=(736, 1280)), 2, (70,), steps=3)
        jobs["PP-OCRv4"] = Job(recipes.TextRecognition(ocr), 16, (300, 450, 650))
    if detection:
        jobs["PP-YOLOE"] = Job(recipes.ObjectDetection(detection, 192, (128, 160)), 32, (300, 400, 600))
        jobs["PP-YOLOE-cpu"] = Job(recipes.ObjectDetection(detection, 256, (192,)), 24, (1200,), on_cpu=True)
        evaluating = recipes.ObjectDetection(detection, 128, eval_size=(1024, 2048))
        jobs["PP-YOLOE-evaluation"] = Job(evaluating, 2, (300,), steps=3)
    if options.paddleclas:
        jobs["PP-LCNet"] = Job(recipes.ImageClassification(options.paddleclas, 96), 64, (120, 220))
    if options.paddlex and ocr:
        jobs["PaddleX"] = Job(recipes.LaunchedByPaddleX(recipes.TextDetection(ocr, 256)), 16, (1000,), on_cpu=True)
    return jobs


def run(python: str, job: Job, capacity: int, remedy: Remedy | None = None) -> Summary:
    recipe, before, after = job.recipe, [], []
    if remedy:
        recipe, before, after = follow(remedy, recipe)
    command: list[object] = [python, "-m", "paddle_trainer", "run", *before]
    environment = ENVIRONMENT | {"PYTHONPATH": str(REPOSITORY)}
    with tempfile.TemporaryDirectory() as folder:
        if job.on_cpu:
            command = ["prlimit", f"--data={capacity}", *command]
        else:
            command.append(Path(__file__).with_name("on_test_device.py"))
            environment |= device.build(device.find_compiler(), folder) | {"TESTDEV_CAPACITY": str(capacity)}
        words = list(map(str, [*command, *recipe.prepare(Path(folder), job.batch, job.steps), *after]))
        ended = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if ended.returncode and "Ran out of memory" not in ended.stdout + ended.stderr:
            raise RuntimeError(ended.stderr[-1500:])
        return summarize(folder)


def follow(remedy: Remedy, recipe: recipes.AnyRecipe) -> tuple[recipes.AnyRecipe, list[str], list[str]]:
    """Return the recipe, and the words to put before and after its command."""
    before = re.findall(r"paddle-trainer run (\S+ \"[^\"]+\")", remedy.text)
    after = re.findall(r"^(-.*?) (?:should fit|is the smallest)", remedy.text)
    if remedy.id == "batch_size":
        after = [f"--batch_size {remedy.settings['batch_size']}"]
    value = remedy.settings[remedy.id]
    if isinstance(value, list):
        recipe = dataclasses.replace(recipe, eval_size=value)  # type: ignore[call-arg,arg-type]
    return recipe, shlex.split("".join(before)), shlex.split("".join(after))


def check(python: str, job: Job, mebibytes: int) -> bool:
    first = run(python, job, mebibytes * MIB)
    if first.status != "out_of_memory":
        print(f"  {mebibytes} MiB: it fits as it is, so nothing is checked")
        return False
    [finding] = [each for each in first.findings if each.id == "out_of_memory"]
    # A bare loop is first advised a budget, which other benchmarks check.
    remedy = next(each for each in finding.remedies if each.id != "memory_budget")
    second = run(python, job, mebibytes * MIB, remedy)
    ending = second.status
    if not job.on_cpu:
        ending += f" with tensors at {(second.peak.tensor_bytes or 0) / (mebibytes * MIB):.0%}"
    print(f"  {mebibytes} MiB, {first.settings.model.name}: {remedy.settings}, {ending}", flush=True)
    return second.status == "finished"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="default: all")
    parser.add_argument("--python", default=sys.executable, help="one that has the toolkits' requirements")
    for toolkit in ("--paddleocr", "--paddledetection", "--paddleclas"):
        parser.add_argument(toolkit, type=lambda path: Path(path).resolve(), metavar="CHECKOUT")
    parser.add_argument("--paddlex", action="store_true", help="that Python has it, with its PaddleOCR plug-in")
    parser.add_argument("--capacities", type=int, nargs="+", metavar="MIB", help="in place of each job's own")
    options = parser.parse_args()
    jobs = list_jobs(options)
    met = []
    for name in options.jobs or jobs:
        print(f"{name}, at a batch of {jobs[name].batch}:", flush=True)
        met += [check(options.python, jobs[name], size) for size in options.capacities or jobs[name].capacities]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
