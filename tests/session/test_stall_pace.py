"""How long a pause must be, on a fake clock."""

import pytest

from paddle_trainer.session.stalls import StallWatch
from paddle_trainer.trace.records import Position
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import SECOND
from tests.report import runs


class Run:
    def __init__(self, folder, seconds):
        self.writer, self.time, self.warnings = TraceWriter(folder, runs.header()), 0, []
        self.add = self.writer.append
        self.watch = StallWatch(self, seconds, self.warnings.append)
        self.watch.begin_steps(1)

    def now(self):
        return round(self.time * SECOND)

    def spend(self, seconds, step, phase="forward", stage="train"):
        self.watch.moved(Position(at=self.now(), stage=stage, step=step, phase=phase))
        self.time += seconds
        self.watch.look()


@pytest.mark.parametrize(
    ("seconds", "earlier", "place", "wait"),
    [
        (None, [0.016] * 10, (11,), 30),
        (None, [100] * 10, (11,), 1000),
        (None, [500, 0.016], (3,), 30),
        (None, [500], (2,), 5000),
        (None, [], (1,), 1800),
        (None, [1, 1], (2, "save"), 1800),
        (None, [1, 1], (2, "forward", "eval"), 1800),
        (5, [4] * 10, (11,), 5),
        (5, [], (1,), 300),
        (7200, [], (1,), 7200),
    ],
)
def test_the_wait_follows_from_the_pace(tmp_path, seconds, earlier, place, wait):
    run = Run(tmp_path, seconds)
    for step, length in enumerate(earlier, 1):
        run.spend(length, step)
    run.spend(0.99 * wait, *place)
    assert not run.warnings
    run.time += 0.02 * wait
    run.watch.look()
    run.watch.close()
    (stall,) = run.warnings
    assert stall.step == place[0] and "test_the_wait_follows_from_the_pace" in str(stall.threads[0].frames)
