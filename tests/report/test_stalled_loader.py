"""The time for which a loader stalled stands under Data, in whichever step it falls, and however steps are timed."""

import time

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.capture.timers import SyncTimer
from paddle_trainer.language import tr
from paddle_trainer.session import steps as session_steps
from paddle_trainer.session.tracer import Tracer
from paddle_trainer.units import format_seconds
from tests.report.browser import start_chromium
from tests.support import models
from tests.support.training import keep_logs, make_trainer, step_logs
from tests.training.test_clock import FakeMachine

STALL, WAIT, FORWARD, STEPS = 8.75, 1 / 64, 1 / 8, 40  # in seconds that binary fractions keep exact


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


def train_on_a_device_without_events(folder, stalled_step):
    """Only every tenth step is timed by phase there. The clock is a fake one, so the times are exact."""
    machine, logs, taken = FakeMachine(), [], []
    session_steps.open_timer = lambda device, **options: machine.timer(SyncTimer)
    iterator = paddle.io.dataloader.dataloader_iter._DataLoaderIterSingleProcess
    take = iterator.__next__

    def take_slowly(self):
        taken.append(take(self))
        machine.now += round(1e9 * (STALL if len(taken) == stalled_step else WAIT))
        return taken[-1]

    def compute(*_):
        machine.now += round(1e9 * FORWARD)

    iterator.__next__ = take_slowly
    model = models.Mlp()
    model.register_forward_pre_hook(compute)
    settings = {"max_steps": STEPS, "logging_steps": STEPS, "per_device_train_batch_size": 1}
    make_trainer(folder, model, models.mlp_rows(2 * STEPS), callbacks=[keep_logs(logs)], **settings).train()
    return step_logs(logs)


@pytest.mark.parametrize("stalled_step", [14, 20], ids=["an untimed step", "a timed step"])
def test_a_stall_counts_once_and_as_data_on_a_device(isolated, tmp_path, open_report, language, stalled_step):
    [log] = isolated(train_on_a_device_without_events, tmp_path / "run", stalled_step)

    waited = STALL + (STEPS - 1) * WAIT
    spent = summarize(tmp_path / "run").time
    lost_from_the_sample = STEPS * WAIT / 4  # the usual wait of one timed step in four, if that one stalled
    assert (spent.data, spent.forward) == pytest.approx((waited, STEPS * FORWARD), abs=lost_from_the_sample)
    assert spent.other == 0
    assert log["data_time"] == pytest.approx(waited / STEPS, rel=0.02)

    page = open_report(tmp_path / "run")
    assert page.texts(".phases tr:first-child > *")[::2] == [tr("Data"), format_seconds(spent.data)]
    bars = page.evaluate(
        "Object.fromEntries(document.getElementById('time-chart').data.map((bar) => [bar.name, bar.y]))"
    )
    stalled = {name: heights[stalled_step - 1] or 0 for name, heights in bars.items()}
    assert stalled[tr("Data")] == pytest.approx(1000 * STALL) and not stalled[tr("Other")]
    assert sum(stalled.values()) == pytest.approx(1000 * (STALL + FORWARD))


SHORT_STALL = 0.5


class Samples(paddle.io.Dataset):
    """Eight samples an epoch. The one that is loaded as number `slow` takes long."""

    def __init__(self, slow):
        self.slow, self.loaded = slow, 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.loaded += 1
        if self.loaded == self.slow:
            time.sleep(SHORT_STALL)
        return np.ones(4, "float32")


def accumulating_without_a_loader(model, optimizer):
    samples = Samples(slow=6)
    for index in range(8):
        model(paddle.to_tensor(samples[index][None])).mean().backward()
        if index % 2:
            optimizer.step()


def evaluating_without_a_loader(model, optimizer):
    loader = paddle.io.DataLoader(Samples(slow=9), batch_size=2)
    for _ in range(2):
        for batch in loader:
            model(batch).mean().backward()
            optimizer.step()
        with paddle.no_grad():
            model(paddle.ones([2, 4]))


def trace_a_loop(folder, loop):
    model = paddle.nn.Linear(4, 1)
    with Tracer(folder):
        loop(model, paddle.optimizer.SGD(parameters=model.parameters()))


@pytest.mark.parametrize("loop", [accumulating_without_a_loader, evaluating_without_a_loader])
def test_a_stall_counts_as_data_in_a_loop_without_a_trainer(isolated, tmp_path, loop):
    isolated(trace_a_loop, tmp_path, loop)
    assert summarize(tmp_path).time.data > SHORT_STALL / 2  # the loader's thread starts a little before the wait
