"""Kills training at random moments: `python benchmarks/kills.py`. Exits 1 if a trace lacks a step that had finished."""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from harness import NearlyEmpty, silence, trainer_with

from paddle_trainer import read_trace
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.records import Step


def train_for_ever(folder: str, finished: Any) -> None:
    """Its steps are so short that many kills land inside our own writes."""
    silence()
    tempfile.tempdir = folder
    with trainer_with(
        "ours", NearlyEmpty(), 10**9, lambda step: setattr(finished, "value", step), output_dir=folder
    ) as trainer:
        trainer.train()


def kill_once(delay: float) -> tuple[bool, str]:
    """Whether the trace is whole, and the phase that it ends in."""
    context = multiprocessing.get_context("fork")
    finished = context.RawValue("q", 0)
    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=train_for_ever, args=(folder, finished))
        child.start()
        while child.is_alive() and not any(Path(folder).glob("trace/*")):
            time.sleep(0.001)
        time.sleep(delay)
        child.kill()
        child.join()
        trace = read_trace(folder)
        steps = [record.step for record in trace if isinstance(record, Step)]
        whole = steps == list(range(1, len(steps) + 1)) and len(steps) - finished.value in (0, 1)
        if trace.header is None:
            return whole, "before the header"
        summary = summarize(folder)
        return whole and summary.status == "killed", summary.last.phase if summary.last else "before the first stage"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    delays = random.Random(0)
    # Cubing favours the first steps, where the most kinds of record are written.
    results = [kill_once(0.3 * delays.random() ** 3) for _ in range(parser.parse_args().kills)]
    whole = sum(is_whole for is_whole, _ in results)
    print(f"{whole} of {len(results)} traces opened, read as killed, and held every finished step.")
    print("Killed in:", dict(Counter(str(phase) for _, phase in results).most_common()))
    return int(whole < len(results))


if __name__ == "__main__":
    sys.exit(main())
