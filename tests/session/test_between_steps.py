"""What a bare loop does between its steps, and at the end of each epoch."""

import time

import pytest

from paddle_trainer.units import MIB
from tests.analysis.helpers import alarms, finding
from tests.session.test_growth import mebibytes, train
from tests.support import stack

pytestmark = stack.needs_peak_reset


class Engine:
    def __init__(self):
        self.snapshots = []
        self.waiting = [(step for step in range(3)) for _ in range(4)]

    def after_step(self, step, at):
        if step == at:
            self.snapshots.append(mebibytes(8))


def keep_one_each_epoch(at, epochs, workers, steps=20):
    engine = Engine()
    return train(lambda step: engine.after_step(step, at), steps, workers=workers, epochs=epochs)


@pytest.mark.parametrize(("at", "epochs", "workers", "steps"), [(19, 4, 0, 20), (0, 5, 2, 20), (1, 30, 0, 3)])
def test_one_tensor_an_epoch_is_named_with_its_size(isolated, at, epochs, workers, steps):
    found = finding(isolated(keep_one_each_epoch, at, epochs, workers, steps), "memory_growth")
    assert f"8.0 MiB an epoch of {steps} steps" in found.message
    holder = found.evidence["holders"][0]
    assert (holder.path, holder.bytes) == ("Engine.snapshots", epochs * 8 * MIB)


def test_one_tensor_in_ten_steps_is_said_to_be_that(isolated):
    found = finding(isolated(keep_one_each_epoch, 4, 6, None, 10), "memory_growth")
    assert "8.0 MiB every 10 steps" in found.message and "one more" not in found.message


def sleep_between_steps():
    return train(lambda _: time.sleep(0.03), 12)


def test_a_sleep_with_no_loader_is_no_wait_for_data(isolated):
    assert "input_bound" not in alarms(isolated(sleep_between_steps))
