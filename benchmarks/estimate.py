"""Compares `paddle-trainer estimate` with real runs, and times it. From the repository's root:

    python -m benchmarks.estimate [one-card] [levers] [layouts] [published] [parts] [sizes] [today] [--only WORD]

`parts` takes the families that run on the installed stack, at sizes drawn from `--seeds`.

A real peak is Paddle's counter on the test device, in a steady step of upstream's Trainer on the whole model.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runners import open_starters, parser_of
from paddle_trainer.planning import in_brief
from paddle_trainer.units import format_bytes
from tests.planning import estimates, real_families
from tests.planning.published_models import TODAY
from tests.support import device, stack
from tests.support.modes import PRECISIONS
from tests.support.ranks import run_ranks

COLUMNS = (("Llama", "fp16-O1"), ("Qwen2, tied", "bf16-O2"), ("Llama", "bf16-O2-master-grad"))
LORA, RECOMPUTE = {"lora": True, "lora_rank": 8}, {"recompute": True}
ACCUMULATE = {"gradient_accumulation_steps": 4}
TENSOR = {"tensor_parallel_degree": 2, "tensor_parallel_output": False}  # the test device has no parallel loss
PIPELINE = {"pipeline_parallel_degree": 2} | ACCUMULATE
TIMEOUT_SECONDS = 900
LONG_ROW = "--batch-size 1 --seq-len 4096 --precision bfloat16 --flash-attention --json"
COSTS = "\n| Question (target: 20 s, 1.5 GiB) | Its answer | Seconds | Resident peak |\n|---|---|---|---|"
LEVERS = {
    "recompute": RECOMPUTE,
    "LoRA": LORA,
    "LoRA, recompute": LORA | RECOMPUTE,
    "3 layers recomputed": {"recompute_layers": 3},
    "loss in chunks of 48": {"loss_chunk_size": 48},
    "all three levers": {"recompute_layers": 6, "loss_chunk_size": 80, "micro_batch_size": 2},
}
LAYOUTS = {
    "data parallel": (2, {}),
    "data parallel, recompute": (2, RECOMPUTE),
    "stage 1": (2, {"sharding": "stage1"}),
    "stage 2": (2, {"sharding": "stage2"}),
    "stage 2 on four": (4, {"sharding": "stage2"}),
    "stage 2, recompute": (2, {"sharding": "stage2"} | RECOMPUTE),
    "stage 2, 50,000 words": (2, {"sharding": "stage2", "words": 50_000}),  # larger than a bucket of gradients
    "stage 3": (2, {"sharding": "stage3"}),
    "stage 3, recompute": (2, {"sharding": "stage3"} | RECOMPUTE),
    "stage 3 on four, accumulation": (4, {"sharding": "stage3", "gradient_accumulation_steps": 2}),
    "tensor": (2, TENSOR),
    "tensor, LoRA": (2, TENSOR | LORA),
    "tensor and stage 1": (4, TENSOR | {"sharding": "stage1"}),
    "pipeline": (2, PIPELINE),
    "pipeline, recompute": (2, PIPELINE | RECOMPUTE),
    "tensor and pipeline": (4, TENSOR | PIPELINE),
}


@contextlib.contextmanager
def _silence():
    with Path(os.devnull).open("w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
        yield


class Comparer:
    def __init__(self, on_cpu, on_device, only, seeds):
        self._on_cpu, self._on_device, self._only = on_cpu, on_device, only
        self.seeds = seeds

    def wants(self, label):
        return any(word in label for word in self._only)

    def table(self, title, columns, rows):
        """`rows` has, for each label, the model, precision, arguments and cards of each cell."""
        print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for label, cases in rows.items():
            if self.wants(label):
                cells = [self._cell(model, PRECISIONS[name] | more, cards) for model, name, more, cards in cases]
                print(f"| {label} | {' | '.join(cells)} |", flush=True)

    def _cell(self, model, arguments, cards):
        config = estimates.SMALL[model] | ({"vocab_size": arguments.pop("words")} if "words" in arguments else {})
        with _silence():
            forecast = self._on_cpu(estimates.for_the_test_device, config, arguments, cards).result().get("peak_bytes")
            try:
                real = max(run_ranks(self._on_device, estimates.real_peak, config, arguments, world_size=cards))
            except Exception as error:
                return "no kernel" if "is not registered" in str(error) else f"no real run: {in_brief(error)}"
        return f"{format_bytes(real)}, " + (f"{forecast / real - 1:+.2%}" if forecast else "refused")

    def on_cpu(self, config):
        with _silence():
            answer = self._on_cpu(estimates.answer, config, "--device", "cpu", arguments=estimates.BATCH).result()
            real = self._on_cpu(estimates.real_peak, config, {}).result(TIMEOUT_SECONDS)
        return f"{format_bytes(real)}, {answer['peak_bytes'] / real - 1:+.2%}"

    def by_parts(self, family, seed, recompute):
        def waiting(start):
            return lambda *call: start(*call).result(TIMEOUT_SECONDS)

        runners = waiting(self._on_cpu), waiting(self._on_device)
        with _silence():
            try:
                return f"{real_families.error_by_parts(*runners, family, real_families.sized(seed), recompute):+.2%}"
            except Exception as error:
                return f"failed: {in_brief(error)}"


def one_card(compare):
    precisions = ("fp32", "fp16-O1", "bf16-O2", "bf16-O2-master-grad")
    rows = {model: [(model, name, {}, 1) for name in precisions] for model in estimates.SMALL}
    compare.table("One GPU (target: 2%)", precisions, rows)


def levers(compare):
    rows = {label: [(*column, more, 1) for column in COLUMNS] for label, more in LEVERS.items()}
    compare.table("One GPU (target: 2%)", [", ".join(column) for column in COLUMNS], rows)


def layouts(compare):
    rows = {label: [(*column, more, cards) for column in COLUMNS] for label, (cards, more) in LAYOUTS.items()}
    compare.table("The fullest rank (target: 5%)", [", ".join(column) for column in COLUMNS], rows)


def published(compare):
    """At their full size, which takes 3 GiB."""
    print("\n| On a CPU (target: 2%) | fp32 |\n|---|---|")
    for name in ("BERT-base", "gpt2", "SmolLM2-135M"):
        print(f"| {name} | {compare.on_cpu(estimates.PUBLISHED[name][0])} |", flush=True)


def parts(compare):
    recomputing = (False,) if stack.OLD_PADDLE else (False, True)  # Paddle 2 cannot recompute on a CPU
    cases = [(seed, recompute) for seed in compare.seeds for recompute in recomputing]
    columns = [f"seed {seed}{', recompute' * recompute}" for seed, recompute in cases]
    print(f"\n| By parts, against the class (target: 3%) | {' | '.join(columns)} |\n|{'---|' * (len(cases) + 1)}")
    for family in filter(compare.wants, real_families.RUNNING):
        print(f"| {family} | {' | '.join(compare.by_parts(family, *case) for case in cases)} |", flush=True)


def sizes(compare):
    print(COSTS)
    for name, words in (
        ("Qwen2-0.5B", "--lora 8 --budget 24GB"),
        ("Qwen2-7B", "--cards 8 --sharding stage2 --budget 40GB"),
        ("Qwen2-7B", "--cards 8 --budget 40GB"),
        ("Qwen2-72B", "--budget 80GB"),
        ("Qwen2-72B", "--cards 32 --budget 80GB"),
    ):
        _print_cost(name, *estimates.PUBLISHED[name], words)


def today(compare):
    print(COSTS)
    for name in filter(compare.wants, TODAY):
        for words in ("", "--lora 8 --budget 24GB", "--cards 8 --budget 80GB"):
            _print_cost(name, TODAY[name].config, TODAY[name].parameters, words)


def _print_cost(name, config, parameters, words):
    """Each question is asked in a process of its own, so Paddle's import is included."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        command = [sys.executable, "-m", "paddle_trainer", "estimate", file.name, *f"{LONG_ROW} {words}".split()]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        answer = json.loads(process.stdout.read() or "{}")
        _, _, used = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    outcome = "FAILED"
    if answer.get("peak_bytes") and answer["parameters"] == parameters:
        outcome = format_bytes(answer["peak_bytes"])
    print(f"| {name} {words} | {outcome} | {seconds:.1f} | {format_bytes(used.ru_maxrss * 1024)} |", flush=True)


PARTS = {
    "one-card": one_card,
    "levers": levers,
    "layouts": layouts,
    "published": published,
    "parts": parts,
    "sizes": sizes,
    "today": today,
}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--only", action="append", help="the rows whose labels hold this")
    parser.add_argument("--seeds", nargs="+", type=int, default=[2704, 2705, 2706], metavar="N")
    options = parser.parse_args()
    with open_starters() as starters:
        for part in options.parts:
            part(Comparer(starters["cpu"], starters[device.NAME], options.only or [""], options.seeds))


if __name__ == "__main__":
    main()
