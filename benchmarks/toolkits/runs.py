"""Trains by a recipe in a process of its own, under `python` or under a budget."""

import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.toolkits.recipes import Recipe

# PaddleOCR imports albumentations, which would ask the network for a new version. PaddleX would ask for its models.
OFFLINE = {"NO_ALBUMENTATIONS_UPDATE": "1", "PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True"}
ENVIRONMENT = os.environ | OFFLINE | {"OMP_NUM_THREADS": "1"}


class Run(NamedTuple):
    peak: int  # MiB of resident memory, by the kernel's count
    seconds: float  # for each sample
    weights: dict[str, bytes]


def train(recipe: Recipe, batch: int, steps: int, budget: int | None = None) -> Run:
    command: list[object] = [sys.executable]
    if budget:
        command += ["-m", "paddle_trainer", "run", "--memory-budget", f"{budget}MiB"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command += [Path(__file__).with_name("clocked.py"), *recipe.prepare(folder, batch, steps)]
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(list(map(str, command)), cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError((folder / "log").read_text()[-1500:])
        times = json.loads((folder / "clock.json").read_text())
        saved = pickle.loads((folder / recipe.weights).read_bytes())
    weights = {name: value.tobytes() for name, value in saved.items() if isinstance(value, np.ndarray)}
    assert weights
    step = statistics.median(later - earlier for earlier, later in pairwise(times))
    return Run(usage.ru_maxrss // 1024 + 1, step / batch, weights)
