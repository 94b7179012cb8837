"""Whether the right holder or line is named first: `python benchmarks/blame.py`. Exits 1 if a target is missed.

The tests run the same jobs on seed 0. A survey's time is taken on a heap of a million objects.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from harness import in_fresh_process

sys.path.insert(0, str(Path(__file__).parents[1]))

from paddle_trainer.session.leaks import LeakSearch
from tests.support import planted

LEAST_SHARE, MOST_SECONDS = 19 / 20, 2


def is_right(case: str, seed: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        expected, summary = planted.run(case, seed, folder)
    if case in planted.HEALTHY:
        return all(finding.id != "memory_growth" for finding in summary.findings)
    return planted.named_first(case, summary).startswith(expected)


def seconds_to_search() -> float:
    heap = [[{"id": [row]} for row in range(500)] for _ in range(1000)]
    search, longest = LeakSearch(lambda record: None), 0.0
    for step in (1, 2):
        heap.append([])
        started = time.process_time()
        search.search(step, in_workers=False)
        longest = max(longest, time.process_time() - started)
    return longest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    faulty = [(case, seed) for case in planted.LEAKS | planted.PEAKS]
    healthy = [(case, each) for case in planted.HEALTHY for each in (seed, seed + 1)]
    missed, alarms = ([job for job in jobs if not in_fresh_process(is_right, *job)] for jobs in (faulty, healthy))
    seconds = in_fresh_process(seconds_to_search)
    print(f"Named first in {len(faulty) - len(missed)} of {len(faulty)} planted leaks and peaks. Missed: {missed}")
    print(f"Alarms in {len(alarms)} of {len(healthy)} healthy runs: {alarms}")
    print(f"A search among a million objects: {seconds:.2f} s")
    return int(len(missed) > (1 - LEAST_SHARE) * len(faulty) or bool(alarms) or seconds > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
