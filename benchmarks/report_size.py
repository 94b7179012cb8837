"""Checks that the report of a million steps is under 10 MB and still holds its peak. From the repository's root:

    python -m benchmarks.report_size [--steps N]

Every figure of the generated steps is noisy and evaluation is frequent, so that thinning has nothing easy to drop.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from paddle_trainer.trace.records import Step, Usage, Workers
from paddle_trainer.units import GIB, MIB
from tests.report import runs

LARGEST_PAGE = 10_000_000
SPIKE = 4 * GIB


def noisy_run(steps, spike_step):
    noise = random.Random(0)
    walls = (runs.STEP + noise.randrange(runs.STEP) for _ in range(steps))
    for record in runs.training(walls, spikes={spike_step: SPIKE}, rss=GIB + 100 * MIB, eval_every=100):
        if not isinstance(record, Step):
            yield record
            continue
        more = noise.randrange(100 * MIB)
        usage = Usage(GIB, GIB + more)
        peaks = replace(record.peaks, forward=record.peaks.forward + 3 * more)
        yield replace(record, peaks=peaks, live=record.live - more, rss=usage, reserved=usage)
        if record.step % 10 == 0:
            yield Workers(at=record.at, step=record.step, bytes=more, count=2)


def report(folder, name):
    """The file, the seconds that it took, and the command's peak resident MiB."""
    output, started = folder / name, time.perf_counter()
    command = [sys.executable, "-m", "paddle_trainer", "report", str(folder), "--format", name, "-o", str(output)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - started, usage.ru_maxrss / 1024


def page_has_spike(page, step):
    charts = json.loads(re.search(r'id="charts">(.*?)</script>', page.read_text(encoding="utf-8"))[1])
    peaks = charts["ranks"][0]["memory"]["panels"]["tensors"]["curves"]["peak"]
    return max(zip(peaks["y"], peaks["step"], strict=True)) == (SPIKE / GIB, step)


def events_have_spike(events, _step):
    with events.open("rb") as lines:
        return any(b'"tensors_peak"' in line and b"%d}" % SPIKE in line for line in lines)


def measure(steps, ranks):
    """Prints a row for each format, and returns whether both met their targets."""
    spike_step, passed = steps * 7 // 9, True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for rank in range(ranks):
            runs.write(folder, noisy_run(steps, spike_step), rank=rank, world_size=ranks)
        for name, has_spike in (("html", page_has_spike), ("chrome", events_have_spike)):
            output, seconds, memory = report(folder, name)
            size, kept = output.stat().st_size, has_spike(output, spike_step)
            figures = f"{size / 1e6:.1f} | {'yes' if kept else 'NO'} | {seconds:.1f} | {memory:.0f}"
            print(f"| {steps:,} | {ranks} | {name} | {figures} |", flush=True)
            passed &= kept and (name != "html" or size < LARGEST_PAGE)
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    print("| Steps | Ranks | Format | MB | Peak kept | Seconds | Resident MiB |\n|---|---|---|---|---|---|---|")
    # Eight ranks use the page's whole budget of points, which one alone does not.
    return not all([measure(steps // 10, 1), measure(steps, 1), measure(steps // 50, 8)])


if __name__ == "__main__":
    sys.exit(main())
