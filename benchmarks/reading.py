"""How `summary` scales with a run's length: `python benchmarks/reading.py`. Exits 1 if a target is missed.

Its time is held against the fastest way of only decoding the JSON that we know (msgspec, in chunks, keeping nothing)
and against the standard library's. Each measurement has a fresh process and counts processor time. No Paddle is needed.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.host.limits import read_counters
from paddle_trainer.trace import records
from paddle_trainer.trace.records import Breakdown, Phases, Usage
from paddle_trainer.units import GIB, KIB, MIB, MILLISECOND

MOST_TIMES_DECODING, MOST_MEMORY, MOST_SUPERLINEAR = 3, 300 * MIB, 1.25
LIMITS = [records.Limit(kind="device", bytes=80 * GIB), records.Limit(kind="cgroup", bytes=200 * GIB, taken=GIB)]


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def header(rank: int = 0, world_size: int = 1) -> records.Header:
    return records.Header(
        format=records.FORMAT,
        version=records.VERSION,
        run="benchmark",
        rank=rank,
        world_size=world_size,
        started=rank // 8 * 1000 * MILLISECOND,
        process=records.Process(host=f"node{rank // 8}", pid=1, started=1),
        software={},
        device=f"gpu:{rank % 8}",
        model=records.Model(name="Net", parameters=GIB, trainable_parameters=GIB, parameter_bytes=4 * GIB),
        arguments={},
        limits=LIMITS,
        sources={"tensors": records.EXACT, "process": records.EXACT},
    )


def run_of(steps: int, seed: int = 0, *, timed_late: bool = False) -> Iterator[records.AnyRecord]:
    """Every field of a step is filled in, and the other records come as often as in a real run."""
    noise, at = Random(seed).randrange, 0
    yield records.StageStart(at=0, stage="train", step=0)
    parts = Breakdown(4 * GIB, 4 * GIB, 8 * GIB, 14 * GIB, 0, 0, 0)
    yield records.Peak(stage="train", step=1, phase="backward", bytes=30 * GIB, parts=parts, shape=(8, 512))
    for number in range(500):
        sizes = {"own_activations": MIB, "activations": MIB, "parameter_bytes": MIB}
        name = f"layers.{number // 10}.part{number % 10}"
        yield records.Layer(step=2, name=name, type="Linear", calls=1, forward_time=MILLISECOND, **sizes)
    for step in range(1, steps + 1):
        times = [share * MILLISECOND + noise(MILLISECOND) for share in (1, 30, 60, 8, 1)]
        at += sum(times)
        yield records.Step(
            step=step,
            at=at,
            times=None if timed_late else Phases(*times),
            wall=sum(times) if timed_late else None,
            peaks=Phases(*(size * GIB + noise(GIB) for size in (16, 28, 29, 17, 16))),
            live=16 * GIB,
            rss=Usage(5 * GIB + noise(MIB), 6 * GIB),
            reserved=Usage(32 * GIB, 32 * GIB),
            shape=(8, 512),
            tokens=4096,
            padding=noise(1000),
        )
        if timed_late:
            yield records.Timing(step=step, times=Phases(*times))
        if step % 128 == 0:
            yield records.Limits(at=at, step=step, limits=LIMITS)
        if step % 50 == 0:
            yield records.Workers(at=at, step=step, bytes=GIB, count=4)
    yield records.StageEnd(at=at, stage="train", step=steps, wall=at)


def write(path: Path, first: records.Header, body: Iterable[records.AnyRecord]) -> None:
    with path.open("wb") as file:
        file.write(msgspec.json.encode(first) + b"\n")
        file.writelines(msgspec.json.encode(record) + b"\n" for record in body)


def decode_with_msgspec(path: Path) -> None:
    decoder = msgspec.json.Decoder()
    with path.open("rb") as file:
        while chunk := file.read(16 * KIB):
            decoder.decode_lines(chunk + file.readline())


def decode_with_json(path: Path) -> None:
    with path.open(encoding="utf-8") as file:
        for line in file:
            json.loads(line)


def _cost(work: Callable[[Path], object], path: Path) -> Cost:
    started = time.process_time()
    work(path)
    return Cost(time.process_time() - started, read_counters(Path("/proc/self/status"))["VmHWM"] * KIB)


def least_costs(jobs: list[tuple[Callable[[Path], object], Path]], rounds: int) -> list[Cost]:
    """The jobs take turns, each in a new interpreter."""

    def measure(work: Callable[[Path], object], path: Path) -> Cost:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_cost, work, path).result()

    return list(map(min, zip(*([measure(*job) for job in jobs] for _ in range(rounds)), strict=True)))


def live_microseconds(steps: int = 50_000) -> float:
    """What the digest costs a step inside the training process, where records come one by one."""
    digest, run = Digest(header()), list(run_of(steps))
    started = time.process_time()
    for record in run:
        digest.add(record)
    return (time.process_time() - started) / steps * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="of the long run; the short one has a tenth")
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), True
    for label, timed_late in (("phase times in each step", False), ("phase times in later records", True)):
        with tempfile.TemporaryDirectory() as folder:
            short, long = Path(folder, "short.jsonl"), Path(folder, "long.jsonl")
            write(short, header(), run_of(options.steps // 10, timed_late=timed_late))
            write(long, header(), run_of(options.steps, timed_late=timed_late))
            jobs = [(summarize, short), (summarize, long), (decode_with_msgspec, long), (decode_with_json, long)]
            tenth, ours, fastest, standard = least_costs(jobs, options.rounds)
        linearity, ratio = ours.seconds / tenth.seconds / 10, ours.seconds / fastest.seconds
        print(f"{options.steps:,} steps, {label}: {ours.seconds:.2f} s, {ours.peak_bytes / MIB:.0f} MiB")
        print(f"  time a step, against a tenth of the steps: {linearity:.2f}x ({tenth.peak_bytes / MIB:.0f} MiB there)")
        print(f"  against decoding alone: {ratio:.2f}x msgspec, {ours.seconds / standard.seconds:.2f}x json")
        met &= linearity <= MOST_SUPERLINEAR and ratio <= MOST_TIMES_DECODING and ours.peak_bytes < MOST_MEMORY
    print(f"Following a live run: {live_microseconds():.1f} microseconds a step")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
