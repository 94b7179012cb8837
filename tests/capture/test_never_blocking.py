"""Tracing makes no blocking copy, and with events it waits for the device no more often in a longer run."""

import contextlib
import time

import numpy as np
import paddle
import pytest

from paddle_trainer import Tracer
from paddle_trainer.capture.tokens import TokenCount
from paddle_trainer.trace.records import Step, Timing
from paddle_trainer.units import SECOND
from tests.support import device, like_cuda, models
from tests.support.training import make_trainer, records

pytestmark = device.needs_plugin


class TakesText(models.Mlp):
    def forward(self, features, labels, **_):
        return super().forward(features, labels)


def with_a_trainer(folder, steps, is_traced):
    rows, extras = models.Rows(like_cuda.padded_rows(4 * steps)), {"data_collator": like_cuda.stack_rows}
    settings = {"max_steps": -1, "num_train_epochs": 1, "logging_steps": 1000, "skip_memory_metrics": not is_traced}
    make_trainer(folder, TakesText(), rows, extras=extras, **settings).train()


def in_a_loop(folder, steps, is_traced):
    rows = models.Rows(like_cuda.padded_rows(4 * steps))
    with Tracer(folder / "trace") if is_traced else contextlib.nullcontext():
        model = TakesText()
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        for batch in paddle.io.DataLoader(rows, batch_size=4, collate_fn=like_cuda.stack_rows):
            model(**batch)[0].backward()
            optimizer.step()
            optimizer.clear_grad()


def count_waits(train, folder, steps, *, is_traced, prepare=None):
    device.make_asynchronous()
    if prepare:
        prepare()
    train(folder, steps, is_traced)
    return device.waits()


def added_waits(on_device, train, folder, steps, prepare=None):
    plain = on_device(count_waits, train, folder / "plain", steps, is_traced=False, prepare=prepare)
    traced = on_device(count_waits, train, folder, steps, is_traced=True, prepare=prepare)
    return device.Waits(*np.subtract(traced, plain))


@pytest.mark.parametrize("prepare", [None, like_cuda.pin_batches], ids=["on the device", "pinned"])
@pytest.mark.parametrize("train", [with_a_trainer, in_a_loop])
def test_tracing_makes_no_blocking_copy_and_still_counts_padding(on_device, tmp_path, train, prepare):
    assert added_waits(on_device, train, tmp_path, 12, prepare).blocking_copies == 0
    paddings = {step.step: step.padding for step in records(tmp_path, Step) if step.padding is not None}
    assert paddings == dict.fromkeys([1, 2, 3, 10], 8)


@pytest.mark.parametrize("train", [with_a_trainer, in_a_loop])
def test_with_events_a_steady_step_never_waits(on_device, tmp_path, train):
    short, long = (
        added_waits(on_device, train, tmp_path / str(steps), steps, like_cuda.time_steps_with_events)
        for steps in (5, 25)
    )
    assert long == short


def count_behind_long_work():
    device.make_asynchronous()
    batch = paddle.utils.map_structure(paddle.to_tensor, like_cuda.stack_rows(like_cuda.padded_rows(4)))
    before = device.waits()
    device.keep_busy(1)
    count, hasty = TokenCount(None), TokenCount(None)
    count.add(batch)
    hasty.add(batch)
    early = hasty.take()  # it is dropped while its copy is under way
    assert device.waits() == before
    paddle.device.synchronize()
    return early[1:], count.take()[1:]


def test_padding_is_known_once_the_device_has_got_to_its_copy(on_device):
    assert on_device(count_behind_long_work) == ((None, 0), (8, 0))


def queue_long_updates(folder):
    """The host is through an update at once, and would charge its time to the next forward pass."""

    class Slow(paddle.optimizer.AdamW):
        def step(self):
            super().step()
            device.keep_busy(0.3)

    device.make_asynchronous()
    like_cuda.time_steps_with_events()
    with Tracer(folder):
        model, features = models.Mlp(), paddle.ones([4, 16])
        optimizer, on_host = Slow(parameters=model.parameters()), []
        for _ in range(4):
            model(features).mean().backward()
            start = time.perf_counter()
            optimizer.step()
            on_host.append(time.perf_counter() - start)
        paddle.device.synchronize()
    return min(on_host)


def test_events_charge_queued_work_to_the_phase_that_queued_it(on_device, tmp_path):
    assert on_device(queue_long_updates, tmp_path) < 0.3
    timings = records(tmp_path, Timing)
    assert [timing.step for timing in timings] == [1, 2, 3, 4]
    assert all(timing.times.optimizer >= 0.3 * SECOND for timing in timings)
    assert min(timing.times.forward for timing in timings[1:]) < 0.15 * SECOND
