"""The vision toolkits, unedited, at 4 times the batch that fits: `python -m benchmarks.toolkits`. Exits 1 on a miss.

Run it in a Python that has the toolkits' requirements. PaddleSeg comes from its wheel, and the others from checkouts.

The limit lies halfway between the stock program's peaks of resident memory at a small batch and at one sample more.
So that batch is the largest that fits. The stock program also trains the large batch, with no limit, for its weights.
For the time, it trains as many samples in small batches while ours runs, each on one core.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.toolkits.recipes import ObjectDetection, Recipe, Segmentation, TextDetection
from benchmarks.toolkits.runs import train

TIMES_THE_BATCH, MOST_TIME = 4, 1.3


def compare(name: str, recipe: Recipe, batch: int, steps: int) -> bool:
    large = TIMES_THE_BATCH * batch
    with ThreadPoolExecutor(2) as pool:
        roomy, fitting, one_more = pool.map(lambda size: train(recipe, size, steps), (large, batch, batch + 1))
        limit = (fitting.peak + one_more.peak) // 2
        beside = pool.submit(train, recipe, batch, TIMES_THE_BATCH * steps)
        ours = train(recipe, large, steps, budget=limit)
    stock_seconds = beside.result().seconds
    is_identical, time = ours.weights == roomy.weights, ours.seconds / stock_seconds
    print(f"{name}, sides of {recipe.side}:")
    print(f"  stock: {fitting.peak} MiB at a batch of {batch}, {one_more.peak} at {batch + 1}, {roomy.peak} at {large}")
    print(f"  ours: {ours.peak} of {limit} MiB at {large}, with {'identical' if is_identical else 'OTHER'} weights")
    print(f"  time for each sample: {time:.2f} times stock's {stock_seconds:.2f} s (target {MOST_TIME})", flush=True)
    return max(ours.peak, fitting.peak) <= limit < one_more.peak and is_identical and time <= MOST_TIME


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
