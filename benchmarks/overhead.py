"""What tracing costs in time: `python benchmarks/overhead.py`. Exits 1 if a target is missed.

Whole runs vary by more than the cost, so that is also taken on a nearly empty model. There every cache is warm, which
flatters it. So it is taken once more with the caches swept in forward and backward, as real kernels sweep them.
Beside it runs the floor: only the calls into Paddle and the kernel that any tracer with these figures must make.
"""

import argparse
import contextlib
import itertools
import operator
import os
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable

from harness import (
    BATCH,
    CORES,
    NearlyEmpty,
    Rows,
    Stopwatch,
    Turn,
    collate,
    in_lockstep,
    in_turn,
    ratios,
    small_bert,
    spread,
    trainer_with,
)

# isort: split

import numpy as np
import paddle
from paddlenlp.trainer import TrainerCallback

from paddle_trainer import Tracer
from paddle_trainer.compat.device import Device
from paddle_trainer.host.resident import KernelResident

MOST_TIMES_THE_FLOOR = 1.5
BASELINES = {"floor": "untraced", "ours": "untraced", "traced loop": "loop"}


class Floor(TrainerCallback):
    """Seven boundaries a step, at the moments of ours. It keeps nothing."""

    def __init__(self) -> None:
        self._counter, self._resident = Device("cpu").allocated(), KernelResident()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def boundary(self, *_: object, **__: object) -> None:
        time.perf_counter_ns(), self._counter.current(), self._counter.peak(), self._counter.reset_peak()
        os.pwrite(self._file.fileno(), b" " * 255, 0)

    on_step_begin = on_optimizer_begin = on_step_end = boundary

    def on_load_data_end(self, *_: object, inputs: dict, **__: object) -> None:
        self.boundary()
        np.count_nonzero(inputs["attention_mask"].numpy())

    def on_optimizer_end(self, *_: object, **__: object) -> None:
        self.boundary()
        self._resident.take()
        self._file.write(b" " * 211)

    def follow(self, trainer: object) -> None:
        trainer.add_callback(self)
        for name in ("compute_loss", "_prepare_inputs"):  # upstream inspects `training_step`, which calls both
            setattr(trainer, name, self._ending_a_phase(getattr(trainer, name)))

    def _ending_a_phase(self, method: Callable) -> Callable:
        return lambda *args: (method(*args), self.boundary())[0]


def bert_step(tool: str, threads: int) -> float:
    stopwatch = Stopwatch(warm_up=5)
    with trainer_with(tool, small_bert(), 35, stopwatch, threads) as trainer:
        trainer.train()
    return stopwatch.wall


def train_in_own_loop(model: NearlyEmpty, steps: int, *, is_traced: bool) -> None:
    paddle.base.core.set_num_threads(1)
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    loader = paddle.io.DataLoader(Rows(), batch_size=BATCH, collate_fn=collate)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    with tempfile.TemporaryDirectory() as folder, Tracer(folder) if is_traced else contextlib.nullcontext():
        for batch in itertools.islice(batches, steps):
            model(**batch).backward()
            optimizer.step()
            optimizer.clear_grad()


def train_nearly_empty(tool: str, turn: Turn, steps: int, sweep: bool) -> None:
    memory = np.zeros(32 << 20, np.uint8)
    step_numbers = itertools.count(1)

    def sweep_caches() -> None:
        started = time.perf_counter()
        np.add(memory, 1, out=memory)
        turn.left_out += time.perf_counter() - started

    model = NearlyEmpty(sweep_caches if sweep else None)
    # A callback that waited for its turn would be recorded as a slow one, at every step.
    model.register_forward_pre_hook(lambda *_: turn(next(step_numbers)))
    if tool.endswith("loop"):
        train_in_own_loop(model, steps, is_traced=tool == "traced loop")
        return
    with trainer_with(tool, model, steps, lambda _: None, threads=1) as trainer:
        if tool == "floor":
            Floor().follow(trainer)
        trainer.train()


def whole_runs(label: str, threads: int, rounds: int) -> float:
    steps = in_turn(("untraced", "stock", "ours"), rounds, bert_step, threads)
    print(f"Small BERT, {label}: {spread([1000 * step for step in steps['untraced']], '.1f')} ms a step untraced")
    for tool in ("stock", "ours"):
        print(f"  {tool:5}  {spread(ratios(steps[tool], steps['untraced']))} times as long")
    return statistics.median(steps["untraced"])


def costs_of_a_step(*, sweep: bool) -> dict[str, list[float]]:
    """Seconds that each tool adds, in each round. The place in the order shifts a figure, so each gets every place."""
    order = deque(("untraced", "loop", *BASELINES))
    costs: dict[str, list[float]] = {tool: [] for tool in BASELINES}
    for _ in range(len(order)):
        steps = in_lockstep(order, 500, 100, train_nearly_empty, sweep)
        for tool, baseline in BASELINES.items():
            costs[tool].append(statistics.median(map(operator.sub, steps[tool], steps[baseline])))
        order.rotate()
    return costs


def meets_target(label: str, bert_seconds: float) -> bool:
    costs = costs_of_a_step(sweep=label == "swept caches")
    medians = {tool: statistics.median(seconds) for tool, seconds in costs.items()}
    for tool, seconds in costs.items():
        print(
            f"{label}, {tool}: {spread([1e6 * each for each in seconds], '.0f')} µs, "
            f"{medians[tool] / medians['floor']:.1f} times the floor, {medians[tool] / bert_seconds:.2%} of that step"
        )
    return max(medians.values()) <= MOST_TIMES_THE_FLOOR * medians["floor"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    fastest = min(
        whole_runs("every core busy", CORES, rounds), whole_runs("a core to spare", max(CORES - 1, 1), rounds)
    )
    met = [meets_target(label, fastest) for label in ("warm caches", "swept caches")]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
