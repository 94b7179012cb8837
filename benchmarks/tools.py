"""No tracing, upstream's tracker, Paddle's profiler and ours, side by side: `python benchmarks/tools.py`."""

import argparse
import contextlib
import gc
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from harness import (
    NearlyEmpty,
    Stopwatch,
    in_fresh_process,
    in_turn,
    minilm,
    ratios,
    small_bert,
    spread,
    trainer_with,
)

# isort: split

import paddle
import psutil
from paddle.profiler import Profiler, ProfilerTarget

from paddle_trainer.units import MIB

TOOLS = ("untraced", "stock", "profiler", "ours")
SPIKE, SPIKES = 256 * MIB, 20


@contextlib.contextmanager
def profiling(tool: str) -> Iterator[Any]:
    if tool != "profiler":
        yield None
        return
    with Profiler(targets=[ProfilerTarget.CPU], profile_memory=True, on_trace_ready=lambda _: None) as profiler:
        yield profiler


def cost(tool: str, model: Callable[[], Any], steps: int) -> tuple[float, float, int]:
    """Wall and processor seconds a step, and the resident bytes afterwards, with the tool's results at hand."""
    stopwatch = Stopwatch(warm_up=3)
    with trainer_with(tool, model(), steps, stopwatch) as trainer, profiling(tool) as profiler:
        trainer.train()
    resident = psutil.Process().memory_info().rss
    del profiler
    return stopwatch.wall, stopwatch.processor, resident


def python_spike() -> None:
    len(b"x" * SPIKE)  # one C call, so it holds the GIL throughout


def tensor_spike() -> None:
    paddle.ones([SPIKE // 4])


def _allocations(node: Any) -> Iterator[int]:
    yield from (event.increase_bytes for event in node.mem_node)
    for child in node.children_node:
        yield from _allocations(child)


def catches(tool: str, spike: Callable[[], None]) -> bool:
    """Whether the tool reports at least 90% of the spike, in a run that has only that one."""
    once = iter([spike])
    model = NearlyEmpty(lambda: [action() for action in once])
    with trainer_with(tool, model, 1, lambda step: None) as trainer, profiling(tool) as profiler:
        seen = trainer.train().metrics.get("train_mem_cpu_peaked_delta", 0)
    if profiler:
        threads = profiler.profiler_result.get_data().values()
        seen = max((size for thread in threads for size in _allocations(thread)), default=0)
    return bool(seen >= 0.9 * SPIKE)


def spikes_caught(tool: str, spike: Callable[[], None]) -> int:
    gc.freeze()  # both trackers collect garbage, which is slow with PaddleNLP loaded
    return sum(catches(tool, spike) for _ in range(SPIKES))


def compare(name: str, model: Callable[[], Any], steps: int, rounds: int) -> None:
    runs = {
        tool: list(zip(*results, strict=True)) for tool, results in in_turn(TOOLS, rounds, cost, model, steps).items()
    }
    wall, processor, resident = runs["untraced"]
    print(f"{name}, {steps} steps of {1000 * statistics.median(wall):.0f} ms: time, CPU time, added MiB")
    for tool in TOOLS[1:]:
        added = [(own - base) / MIB for own, base in zip(runs[tool][2], resident, strict=True)]
        times = spread(ratios(runs[tool][0], wall)), spread(ratios(runs[tool][1], processor))
        print(f"  {tool:8}  {times[0]}  {times[1]}  {spread(added, '.0f')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    compare("Small BERT", small_bert, 50, rounds)
    compare("MiniLM", minilm, 10, rounds)
    print(f"Spikes of {SPIKE // MIB} MiB caught, of {SPIKES}: Python's with the GIL held, tensors")
    for tool in TOOLS[1:]:
        print(
            f"  {tool:8}",
            *(f"{in_fresh_process(spikes_caught, tool, spike):3}" for spike in (python_spike, tensor_spike)),
        )


if __name__ == "__main__":
    main()
