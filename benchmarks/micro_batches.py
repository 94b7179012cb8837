"""What micro-batches save and cost: `python benchmarks/micro_batches.py`. Exits 1 if a target is missed.

Peaks are Paddle's own counter, with tracing off. For times, the ways take turns step by step, on one thread.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from harness import EachStep, bert, in_fresh_process, in_lockstep, minilm, ours, ratios, spread, stock

# isort: split

import numpy as np
import paddle
from paddlenlp import transformers
from paddlenlp.datasets import MapDataset

from paddle_trainer.units import format_bytes

BATCH, PARTS, LENGTH, VOCABULARY = 32, 4, 64, 2000
WARM_UP = 2
SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(VOCABULARY, use_cache=False, **SIZES)),
    "BERT pre-training": lambda: transformers.BertForPretraining(
        transformers.BertConfig(VOCABULARY, use_cache=False, **SIZES)
    ),
}
ENCODER_BATCH, BACKBONE_PARTS = 64, 8
ENCODERS = {
    "A small BERT": lambda: bert(layers=2, hidden=128, heads=2).bert,
    "MiniLM's shape": lambda: minilm().bert,
}
QUIET = {"device": "cpu", "logging_steps": 1000, "save_strategy": "no", "report_to": ["none"], "disable_tqdm": True}
WAYS: dict[str, tuple[Any, dict[str, Any]]] = {
    "whole": (stock, {}),
    "automatic": (ours, {"auto_micro_batch": True}),
    "accumulated": (stock, {"per_device_train_batch_size": BATCH // PARTS, "gradient_accumulation_steps": PARTS}),
    "split": (ours, {"micro_batch_size": BATCH // PARTS}),
}


def make_rows(count: int) -> list[dict[str, Any]]:
    """Each row counts a different share of its labels."""
    random = np.random.default_rng(0)
    return [
        {"input_ids": ids, "labels": np.where(random.random(LENGTH) < random.uniform(0.05, 0.3), ids, -100)}
        for ids in random.integers(1, VOCABULARY, (count, LENGTH))
    ]


def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def collate_for_bert(rows: list[dict[str, Any]]) -> dict[str, Any]:
    ids, labels = collate(rows).values()
    positions = np.flatnonzero(labels >= 0)
    heads = {"labels": labels.ravel()[positions], "next_sentence_label": ids[:, 0] % 2}
    return {"input_ids": ids, "masked_positions": positions, **heads}


def train(way: str, each_step: Callable[[int], object], steps: int, model: str) -> int:
    """Returns the peak of tensors."""
    paddle.base.core.set_num_threads(1)
    package, arguments = WAYS[way]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": steps, "per_device_train_batch_size": BATCH, **QUIET, **arguments}
        package.Trainer(
            model=MODELS[model](),
            args=package.TrainingArguments(folder, **settings),
            data_collator=collate if model == "Llama" else collate_for_bert,
            train_dataset=MapDataset(make_rows(steps * BATCH)),
            callbacks=[EachStep(each_step)],
        ).train()
    return counter("peak")


class Contrastive(ours.Trainer):
    """In-batch negatives between the two halves of each row."""

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False) -> Any:
        halves = model(inputs["input_ids"])[0].chunk(2, axis=1)
        first, second = (paddle.nn.functional.normalize(half.mean(1)) for half in halves)
        return paddle.nn.functional.cross_entropy(20 * first @ second.T, paddle.arange(len(first)))


def train_contrastive(way: str, each_step: Callable[[int], object], steps: int, model: str) -> int:
    """Returns how far the last step's tensors rose above what stays between steps."""
    paddle.base.core.set_num_threads(1)
    rises = []

    def after_step(step: int) -> None:
        rises.append(counter("peak") - counter("current"))
        counter("reset_peak")
        each_step(step)

    with tempfile.TemporaryDirectory() as folder:
        size = ENCODER_BATCH // BACKBONE_PARTS if way == "split" else None
        settings = {"max_steps": steps, "per_device_train_batch_size": ENCODER_BATCH, "micro_batch_size": size}
        Contrastive(
            model=ENCODERS[model](),
            args=ours.TrainingArguments(folder, **QUIET, **settings),
            data_collator=collate,
            train_dataset=MapDataset(make_rows(steps * ENCODER_BATCH)),
            callbacks=[EachStep(after_step)],
        ).train()
    return rises[-1]


def counter(name: str) -> int:
    return getattr(paddle.base.core, f"host_memory_stat_{name}_value")("Allocated", 0)


def compare_backbone(model: str, steps: int) -> bool:
    whole, split = (in_fresh_process(train_contrastive, way, int, WARM_UP, model) for way in ("whole", "split"))
    print(f"  activations: {format_bytes(split)} split, {format_bytes(whole)} whole: {split / whole:.2f} (target 0.25)")
    if not steps:
        return split <= whole / 4
    times = in_lockstep(["whole", "split"], steps, WARM_UP, train_contrastive, model)
    found, milliseconds = ratios(times["split"], times["whole"]), 1000 * statistics.median(times["whole"])
    print(f"  time, split over whole ({milliseconds:.0f} ms): {spread(found, '.3f')} (target 1.35)")
    return split <= whole / 4 and statistics.median(found) <= 1.35


def count_waits(way: str, model: str) -> int:
    """How often a steady step reads a tensor's values from this library's code. On a GPU, each such read waits."""
    waits = [0]

    def counting(read: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            waits[-1] += sys._getframe(1).f_globals["__name__"].startswith("paddle_trainer")
            return read(*args, **kwargs)

        return counted

    for name in ("numpy", "item", "tolist", "__float__", "__int__", "__bool__", "__index__", "__array__"):
        setattr(paddle.Tensor, name, counting(getattr(paddle.Tensor, name)))
    train(way, lambda _: waits.append(0), WARM_UP + 2, model)
    return waits[-2]


def compare_peaks(model: str) -> bool:
    whole, split = (in_fresh_process(train, way, int, WARM_UP + 1, model) for way in ("whole", "split"))
    print(f"  peak: {format_bytes(split)} split, {format_bytes(whole)} whole: {split / whole:.2f} (target 0.50)")
    return split <= whole / 2


def compare_times(model: str, steps: int) -> bool:
    times = in_lockstep(list(WAYS), steps, WARM_UP, train, model)
    met = True
    for way, baseline, target in (("split", "accumulated", 1.05), ("automatic", "whole", 1.01)):
        found = ratios(times[way], times[baseline])
        milliseconds = 1000 * statistics.median(times[baseline])
        print(f"  time, {way} over {baseline} ({milliseconds:.0f} ms): {spread(found, '.3f')} (target {target})")
        met &= statistics.median(found) <= target
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="0 measures only the peaks")
    options = parser.parse_args()
    met = True
    for model in MODELS:
        print(f"{model}, {BATCH} rows of {LENGTH} tokens in {PARTS} parts:", flush=True)
        met &= compare_peaks(model)
        waits = in_fresh_process(count_waits, "split", model)
        print(f"  waits for the device in a batch: {waits} (target 1)")
        met &= waits <= 1
        if options.steps:
            met &= compare_times(model, options.steps)
    for model in ENCODERS:
        print(f"{model}, in-batch negatives, {ENCODER_BATCH} rows in {BACKBONE_PARTS} parts:", flush=True)
        met &= compare_backbone(model, options.steps and max(options.steps // 5, 5))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
