"""What a refresh of `watch` costs on a long run and on a short one. Exits 1 if the first takes over twice as long."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1]))

from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.report.screen import Screen
from paddle_trainer.report.watch import screen_lines
from paddle_trainer.trace.records import Step
from tests.report import runs

SHORT, LONG, ROUNDS = 100, 1_000_000, 20


class Watched:
    def __init__(self, folder: Path, steps: int) -> None:
        self._records = runs.training((runs.STEP,) * (steps + ROUNDS))
        (self._path,) = runs.write(folder, []).iterdir()
        self._run, self._screen = FollowedRun(folder), Screen()
        self.refresh(steps)

    def refresh(self, steps: int = 1) -> float:
        """CPU seconds, after that many further steps."""
        with self._path.open("ab") as file:
            while steps:
                record = next(self._records)
                steps -= isinstance(record, Step)
                file.write(msgspec.json.encode(record) + b"\n")
        began = time.process_time()
        summary = self._run.refresh()
        assert summary
        screen_lines(self._run, summary, self._screen)
        return time.process_time() - began


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        both = [Watched(Path(folder, str(steps)), steps) for steps in (SHORT, LONG)]
        short, long = map(median, zip(*([each.refresh() for each in both] for _ in range(ROUNDS)), strict=True))
    print(
        f"A refresh takes {short * 1000:.2f} ms after {SHORT} steps, and {long / short:.2f} times that after {LONG:,}."
    )
    return int(long > 2 * short)


if __name__ == "__main__":
    sys.exit(main())
