"""Our own memory over a long run: `python benchmarks/long_run.py`. Exits 1 if it reaches 10 MiB or keeps growing."""

import argparse
import sys

from harness import NearlyEmpty, in_fresh_process, trainer_with

# isort: split

import psutil

from paddle_trainer import read_trace
from paddle_trainer.units import MIB

READINGS = 10
LIMIT, GROWTH_LIMIT = 10 * MIB, MIB


def resident_over_time(tool: str, steps: int) -> tuple[list[int], int]:
    """Also the size of the trace. The last reading comes after the summary has been printed."""
    process, readings = psutil.Process(), []

    def read(step: int) -> None:
        if step % (steps // READINGS) == 0:
            readings.append(process.memory_info().rss)

    with trainer_with(tool, NearlyEmpty(), steps, read) as trainer:
        trainer.train()
        readings.append(process.memory_info().rss)
        return readings, read_trace(trainer.args.output_dir).path.stat().st_size if tool == "ours" else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    (untraced, _), (traced, trace_size) = (
        in_fresh_process(resident_over_time, tool, steps) for tool in ("untraced", "ours")
    )
    added = [ours - theirs for ours, theirs in zip(traced, untraced, strict=True)]
    print(f"MiB above an untraced run, every {steps // READINGS:,} steps and at the end:")
    print("  " + "  ".join(f"{size / MIB:.1f}" for size in added))
    print(f"The trace takes {trace_size / steps:.0f} bytes a step.")
    return int(max(added) >= LIMIT or added[READINGS - 1] - added[0] > GROWTH_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
