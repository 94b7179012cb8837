"""What a budget costs a job that fits anyway: `python benchmarks/unneeded_budget.py`. Exits 1 if a target is missed.

The stock Trainer and ours take turns step by step, on one thread, with tracing off.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from harness import EachStep, in_fresh_process, in_lockstep, ours, ratios, small_bert, spread, stock
from micro_batches import BATCH, MODELS, QUIET, VOCABULARY, WARM_UP, collate, make_rows

# isort: split

import paddle
from paddle.nn import functional
from paddlenlp.datasets import MapDataset

MOST_TIME, MOST_SECONDS = 1.03, 5


class Pairs(paddle.nn.Layer):
    """A user's model, with in-batch negatives between the two halves of each row."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Any, labels: Any) -> Any:
        first, second = (functional.normalize(half.mean(1)) for half in self.encoder(input_ids)[0].chunk(2, axis=1))
        return (functional.cross_entropy(20 * first @ second.T, paddle.arange(len(first))),)


class Mixer(paddle.nn.Layer):
    """Many small operators, and nothing of upstream's."""

    def __init__(self, width: int = 128, depth: int = 12) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCABULARY, width)
        self.layers = paddle.nn.LayerList(paddle.nn.Linear(width, width) for _ in range(depth))

    def forward(self, input_ids: Any) -> Any:
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = hidden + functional.gelu(layer(hidden))
        return (hidden,)


JOBS = {
    "Llama, all upstream's": MODELS["Llama"],
    "A user's loss around a small BERT": lambda: Pairs(small_bert().bert),
    "A user's own layers": lambda: Pairs(Mixer()),
}


def train(way: str, each_step: Callable[[int], object], steps: int, job: str) -> float:
    """Returns the seconds from the call of `train` to the end of the first step."""
    paddle.base.core.set_num_threads(1)
    package, arguments = (ours, {"memory_budget": "90%"}) if way == "budget" else (stock, {})
    ends = []
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": steps, "per_device_train_batch_size": BATCH, **QUIET, **arguments}
        trainer = package.Trainer(
            model=JOBS[job](),
            args=package.TrainingArguments(folder, **settings),
            data_collator=collate,
            train_dataset=MapDataset(make_rows(steps * BATCH)),
            callbacks=[EachStep(lambda _: ends.append(time.perf_counter())), EachStep(each_step)],
        )
        started = time.perf_counter()
        trainer.train()
    return ends[0] - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    steps, met = parser.parse_args().steps, True
    for job in JOBS:
        budget, plain = (in_fresh_process(train, way, int, 1, job) for way in ("budget", "stock"))
        times = in_lockstep(["stock", "budget"], steps, WARM_UP, train, job)
        found, milliseconds = ratios(times["budget"], times["stock"]), 1000 * statistics.median(times["stock"])
        print(f"{job}, {milliseconds:.0f} ms a step:")
        print(f"  time, over the stock step: {spread(found, '.3f')} (target {MOST_TIME})")
        print(f"  before the first step: {budget - plain:.1f} s (target {MOST_SECONDS})", flush=True)
        met &= statistics.median(found) <= MOST_TIME and budget - plain <= MOST_SECONDS
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
