"""What tracing costs in time: `python benchmarks/overhead.py`. Exits 1 if it is over 1% of the small BERT's step.

Whole runs vary by more than the cost, so that is also taken on a nearly empty model. There every cache is warm, which
flatters it. So it is taken once more with the caches swept in forward and backward, as real kernels sweep them.
"""

import argparse
import statistics
import sys
import time

from harness import CORES, NearlyEmpty, Stopwatch, Turn, in_lockstep, in_turn, ratios, small_bert, spread, trainer_with

# isort: split

import numpy as np

LIMIT_PERCENT = 1.0


def bert_step(tool: str, threads: int) -> float:
    stopwatch = Stopwatch(warm_up=5)
    with trainer_with(tool, small_bert(), 35, stopwatch, threads) as trainer:
        trainer.train()
    return stopwatch.wall


def train_nearly_empty(tool: str, turn: Turn, steps: int, sweep: bool) -> None:
    memory = np.zeros(32 << 20, np.uint8)

    def sweep_caches() -> None:
        started = time.perf_counter()
        np.add(memory, 1, out=memory)
        turn.left_out += time.perf_counter() - started

    with trainer_with(tool, NearlyEmpty(sweep_caches if sweep else None), steps, turn, threads=1) as trainer:
        trainer.train()


def whole_runs(label: str, threads: int, rounds: int) -> float:
    steps = in_turn(("untraced", "stock", "ours"), rounds, bert_step, threads)
    print(f"Small BERT, {label}: {spread([1000 * step for step in steps['untraced']], '.1f')} ms a step untraced")
    for tool in ("stock", "ours"):
        print(f"  {tool:5}  {spread(ratios(steps[tool], steps['untraced']))} times as long")
    return statistics.median(steps["untraced"])


def cost_per_step(label: str, sweep: bool, bert_seconds: float) -> float:
    steps = in_lockstep(("untraced", "ours"), 1500, 100, train_nearly_empty, sweep)
    costs = [traced - untraced for traced, untraced in zip(steps["ours"], steps["untraced"], strict=True)]
    percents = [100 * cost / bert_seconds for cost in costs]
    print(f"Our cost, {label}: {spread([1e6 * cost for cost in costs], '.0f')} µs, {spread(percents)}% of that step")
    return statistics.median(percents)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    fastest = min(
        whole_runs("every core busy", CORES, rounds), whole_runs("a core to spare", max(CORES - 1, 1), rounds)
    )
    costs = cost_per_step("warm caches", False, fastest), cost_per_step("swept caches", True, fastest)
    return int(max(costs) > LIMIT_PERCENT)


if __name__ == "__main__":
    sys.exit(main())
