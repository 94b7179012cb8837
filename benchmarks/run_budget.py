"""What `run --memory-budget` costs a program that fits anyway: `python benchmarks/run_budget.py`. Exits 1 on a miss.

The same script runs under `python`, `run` and `run --memory-budget 90%`. They take turns step by step, on one thread.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import paddle
from paddle import nn
from paddle.vision import models

MOST_TIME, WARM_UP = 1.02, 4
RUN = ["-m", "paddle_trainer", "run"]
WAYS = {"stock": [], "traced": RUN, "budget": [*RUN, "--memory-budget", "90%"]}


def transformer() -> Any:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024), 4)


JOBS = {  # the model, and the shape of a batch
    "ResNet-18": (lambda: models.resnet18(num_classes=10), [4, 3, 96, 96]),
    "MobileNetV3": (lambda: models.mobilenet_v3_small(num_classes=10), [8, 3, 128, 128]),
    "A transformer": (transformer, [8, 64, 256]),
    "MobileNetV3 on tiny images": (lambda: models.mobilenet_v3_small(num_classes=10), [4, 3, 32, 32]),
}


def train_on_demand(job: str) -> None:
    """Take a step for each line of input, and print its seconds."""
    make, shape = JOBS[job]
    model, batch = make(), paddle.randn(shape)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    for _ in sys.stdin:
        started = time.process_time()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        print(time.process_time() - started, flush=True)


def time_steps(job: str, steps: int, folder: str) -> dict[str, list[float]]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    programs = {
        way: subprocess.Popen(
            [sys.executable, *prefix, __file__, "--train", job], cwd=folder, env=environment, text=True, **pipes
        )
        for way, prefix in WAYS.items()
    }
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    for _ in range(WARM_UP + steps):
        for way, program in programs.items():
            print(file=program.stdin, flush=True)
            times[way].append(float(program.stdout.readline()))
    for program in programs.values():
        program.communicate()
    return {way: seconds[WARM_UP:] for way, seconds in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train_on_demand(options.train)
        return 0
    met = True
    for job in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            times = time_steps(job, options.steps, folder)
        traced, budget = (
            statistics.median(ours / stock for ours, stock in zip(times[way], times["stock"], strict=True))
            for way in ("traced", "budget")
        )
        print(f"{job}, {1000 * statistics.median(times['stock']):.0f} ms a step:")
        print(f"  run: {traced:.3f}; with a budget: {budget:.3f} (target {MOST_TIME})", flush=True)
        met &= budget <= MOST_TIME
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
