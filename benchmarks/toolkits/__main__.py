"""The vision toolkits, unedited, at 4 times the batch that fits: `python benchmarks/toolkits`. Exits 1 on a miss.

Run it in the Python that has the toolkits' requirements. PaddleSeg comes from its wheel, and the others from checkouts.

The limit is the peak resident memory of the stock program at a small batch, so that this batch is the largest that
fits, with nothing to spare. The stock program also trains the large batch, with no limit, for its weights.
"""

import argparse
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
from recipes import ObjectDetection, Recipe, Segmentation, TextDetection

TIMES_THE_BATCH, MOST_TIME = 4, 1.3
OFFLINE = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}  # or PaddleOCR's import of it looks for a new version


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
            process = subprocess.Popen(list(map(str, command)), cwd=folder, env=OFFLINE, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError((folder / "log").read_text()[-1500:])
        times = json.loads((folder / "clock.json").read_text())
        saved = pickle.loads((folder / recipe.weights).read_bytes())
    weights = {name: value.tobytes() for name, value in saved.items() if isinstance(value, np.ndarray)}
    assert weights
    step = statistics.median(later - earlier for earlier, later in pairwise(times))
    return Run(usage.ru_maxrss // 1024 + 1, step / batch, weights)


def compare(name: str, recipe: Recipe, batch: int, steps: int) -> bool:
    large = TIMES_THE_BATCH * batch
    fitting, one_more, roomy = (train(recipe, size, steps) for size in (batch, batch + 1, large))
    print(f"{name}, sides of {recipe.side}:")
    print(f"  stock: {fitting.peak} MiB at a batch of {batch}, {one_more.peak} at {batch + 1}, {roomy.peak} at {large}")
    try:
        ours = train(recipe, large, steps, budget=fitting.peak)
    except RuntimeError as error:
        print(f"  ours failed at {large}: {error}", flush=True)
        return False
    is_identical, time = ours.weights == roomy.weights, ours.seconds / fitting.seconds
    print(f"  ours: {ours.peak} MiB at {large}, with {'identical' if is_identical else 'OTHER'} weights")
    print(f"  time for each sample: {time:.2f} times stock's {fitting.seconds:.3f} s at {batch} (target {MOST_TIME}),")
    print(f"  and {ours.seconds / roomy.seconds:.2f} times stock's at {large}", flush=True)
    return ours.peak <= fitting.peak < one_more.peak and is_identical and time <= MOST_TIME


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paddleseg", nargs="*", default=["PP-LiteSeg"], metavar="MODEL")
    parser.add_argument("--paddleocr", type=Path, metavar="CHECKOUT")
    parser.add_argument("--paddledetection", type=Path, metavar="CHECKOUT")
    parser.add_argument("--side", type=int, default=320)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    recipes: dict[str, Recipe] = {f"PaddleSeg's {name}": Segmentation(name, options.side) for name in options.paddleseg}
    if options.paddleocr:
        recipes["PaddleOCR's detector"] = TextDetection(options.paddleocr.resolve(), options.side)
    if options.paddledetection:
        recipes["PP-YOLOE+"] = ObjectDetection(options.paddledetection.resolve(), options.side)
    met = [compare(name, recipe, options.batch, options.steps) for name, recipe in recipes.items()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
