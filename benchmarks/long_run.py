"""Our own memory over a long run: `python benchmarks/long_run.py`. Exits 1 if it reaches 10 MiB or keeps growing."""

import argparse
import sys
from typing import Any
from unittest import mock

from harness import NearlyEmpty, in_new_python, trainer_with

# isort: split

import numpy as np
import psutil

from paddle_trainer import read_trace
from paddle_trainer.host.heap import open_heap_gauge
from paddle_trainer.units import MIB

READINGS = 10
LIMIT, GROWTH_LIMIT = 10 * MIB, MIB


def heap_in_use() -> int:
    """Unlike resident memory, this does not depend on which free pages the allocator happens to reuse."""
    heap = open_heap_gauge()
    return heap.level(heap.read()).used


def export_nothing(name: bytes, value: bytes) -> None:
    """Upstream exports each step's number, and glibc keeps every value that a variable has had: 80 bytes a step. How
    much of that lands on fresh pages differs from run to run, and would pass for growth of ours."""


def memory_over_time(tool: str, steps: int) -> tuple[Any, int]:
    """Also the size of the trace. The last reading comes after the summary has been printed."""
    process, readings = psutil.Process(), []

    def read(step: int) -> None:
        if step % (steps // READINGS) == 0:
            readings.append((process.memory_info().rss, heap_in_use(), sys.getallocatedblocks()))

    with trainer_with(tool, NearlyEmpty(), steps, read) as trainer, mock.patch("os.putenv", export_nothing):
        trainer.train()
        read(0)
        return np.array(readings), read_trace(trainer.args.output_dir).path.stat().st_size if tool == "ours" else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    (untraced, _), (traced, trace_size) = (
        in_new_python(memory_over_time, tool, steps) for tool in ("untraced", "ours")
    )
    resident, heap, objects = (traced - untraced).T
    print(f"Above an untraced run, every {steps // READINGS:,} steps and at the end:")
    for label, values in (
        ("resident MiB", resident / MIB),
        ("heap in use, MiB", heap / MIB),
        ("1000 objects", objects / 1000),
    ):
        print(f"  {label:17}", *(f"{value:5.1f}" for value in values))
    print(f"The trace takes {trace_size / steps:.0f} bytes a step.")
    return int(max(resident) >= LIMIT or resident[READINGS - 1] - resident[0] > GROWTH_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
