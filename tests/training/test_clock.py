import time
from itertools import count
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_trainer import StepClock
from paddle_trainer.capture.timers import EventTimer, HostTimer, SyncTimer
from paddle_trainer.session import steps as session_steps
from paddle_trainer.trace.records import Peak, Step
from paddle_trainer.units import MIB, MILLISECOND, SECOND
from tests.support import models, stack
from tests.support.training import (
    PlantedMlp,
    callback,
    keep_logs,
    make_trainer,
    plant,
    planted_optimizer,
    records,
    step_logs,
    tensor_of,
)

TIMES = ("data_time", "forward_time", "backward_time", "optimizer_time", "batch_time")


class FakeMachine:
    """A host clock that moves only when told to, and a device that works through its queue behind the host."""

    def __init__(self):
        self.now = self.busy_until = self.waits = 0

    def sleep(self, seconds):
        self.now += seconds * SECOND

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.now) + seconds * SECOND

    def synchronize(self):
        self.waits += 1
        self.now = max(self.now, self.busy_until)

    def timer(self, kind):
        machine = self

        class Event:
            def record(self):
                self.at = max(machine.now, machine.busy_until)

            def query(self):
                return self.at <= machine.now

            def elapsed_time(self, end):
                assert self.query() and end.query()
                return (end.at - self.at) / MILLISECOND

        arguments = {HostTimer: (), SyncTimer: (self.synchronize,), EventTimer: (Event, self.synchronize)}[kind]
        return kind(*arguments, lambda: self.now)


def train_on_a_fake_clock(output_dir, timer=HostTimer, resume=None, trainer_class=None, data=1, **arguments):
    """A batch: data 1 s, forward 2 s, backward 4 s. A step: optimizer 8 s, a callback 16 s. All else: hours."""
    machine, logs = FakeMachine(), []
    work = machine.sleep if timer is HostTimer else machine.launch
    session_steps.open_timer = lambda device, **options: machine.timer(timer)
    # The loader's own thread runs ahead of the loop, so the wait is planted where the loop takes a batch.
    iterator = paddle.io.dataloader.dataloader_iter._DataLoaderIterSingleProcess
    take = iterator.__next__
    iterator.__next__ = lambda self: (take(self), machine.sleep(data))[0]

    def hours(*_, **__):
        machine.sleep(10_000)

    model = PlantedMlp(lambda: work(2), lambda: work(4))
    slow = callback(on_log=hours, on_evaluate=hours, on_save=hours, on_step_begin=lambda *_, **__: work(16))
    extras = {"optimizers": planted_optimizer(model, lambda: work(8))}
    extras["eval_dataset"] = {"a": models.mlp_rows(4), "b": models.mlp_rows(4)}
    callbacks = [StepClock(), slow, keep_logs(logs)]
    trainer = make_trainer(
        output_dir,
        model,
        extras=extras,
        callbacks=callbacks,
        trainer_class=trainer_class and trainer_class(),
        **arguments,
    )
    trainer.train(resume_from_checkpoint=resume)
    return step_logs(logs), machine.waits


def times(logs, keys=TIMES):
    return [tuple(entry.get(key) for key in keys) for entry in logs]


BUSY = {"evaluation_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 2}
if stack.FORMERS:  # one process cannot load its default format
    BUSY |= {"save_checkpoint_format": "sharding_io", "load_checkpoint_format": "sharding_io"}
ACCUMULATING = {"gradient_accumulation_steps": 2, "max_steps": 10}  # four steps an epoch


@pytest.mark.parametrize("skip_memory_metrics", [False, True], ids=["traced", "timing alone"])
@pytest.mark.parametrize("logging_steps", [1, 5])
def test_delays_land_in_their_phase_under_accumulation_and_across_epochs(
    isolated, tmp_path, skip_memory_metrics, logging_steps
):
    settings = BUSY | ACCUMULATING | {"logging_steps": logging_steps, "skip_memory_metrics": skip_memory_metrics}
    logs, _ = isolated(train_on_a_fake_clock, tmp_path, **settings)

    assert times(logs) == [(2, 4, 8, 8, 38)] * (10 // logging_steps)
    assert ("forward_peak_mib" in logs[0]) == (tmp_path / "trace").exists() == (not skip_memory_metrics)


def test_after_a_resume_in_a_new_process_only_new_steps_count_and_the_old_trace_stays(isolated, tmp_path):
    isolated(train_on_a_fake_clock, tmp_path, **BUSY, **ACCUMULATING)
    (earlier,) = (tmp_path / "trace").iterdir()
    content = earlier.read_bytes()
    logs, _ = isolated(train_on_a_fake_clock, tmp_path, resume=str(tmp_path / "checkpoint-6"), **BUSY, **ACCUMULATING)

    assert times(logs) == [(2, 4, 8, 8, 38)] * 4
    assert [step.step for step in records(tmp_path, Step)] == [7, 8, 9, 10]
    assert earlier.read_bytes() == content


def bypassing_trainer():
    class Bypassing(stack.Trainer):
        def training_step(self, model, inputs):
            loss, _ = model(**inputs)
            loss.backward()
            return loss.detach()

    return Bypassing


def test_where_compute_loss_is_bypassed_forward_and_backward_are_one(isolated, tmp_path, capsys):
    logs, _ = isolated(train_on_a_fake_clock, tmp_path, trainer_class=bypassing_trainer)

    assert times(logs, ("forward_time", "backward_time", "forward_backward_time")) == [(None, None, 6)] * 4
    assert "forward_backward_peak_mib" in logs[0]
    assert capsys.readouterr().err.count("bypasses compute_loss") == 1


def test_events_time_a_device_without_waiting_for_it_inside_a_step(isolated, tmp_path):
    logs, waits = isolated(train_on_a_fake_clock, tmp_path, EventTimer, data=0, max_steps=8, logging_steps=4)

    assert times(logs) == [(0, 2, 4, 8, 30)] * 2
    assert waits == 3  # before each log, which waits anyway, and at the epoch's end


def test_without_events_only_an_occasional_step_waits_for_the_device(isolated, tmp_path):
    settings = {"data": 0, "max_steps": 60, "logging_steps": 20, "per_device_train_batch_size": 1}
    logs, waits = isolated(train_on_a_fake_clock, tmp_path, SyncTimer, **settings)

    assert times(logs) == [(0, 2, 4, 8, 30)] * 3
    assert [step.step for step in records(tmp_path, Step) if step.times] == [1, 2, 3, 10, 20, 30, 40, 50, 60]
    assert waits < 2 * 60


def train_with_real_delays(output_dir):
    class Slow(models.Rows):
        def __getitem__(self, index):
            time.sleep(0.25)
            return super().__getitem__(index)

    logs = []
    model = PlantedMlp(lambda: time.sleep(0.05), lambda: time.sleep(0.1))
    extras = {"optimizers": planted_optimizer(model, lambda: time.sleep(0.15))}
    make_trainer(
        output_dir,
        model,
        Slow(models.mlp_rows().rows),
        extras=extras,
        callbacks=[keep_logs(logs)],
        max_steps=2,
        logging_steps=2,
    ).train()
    return step_logs(logs)[0]


def test_real_delays_land_in_their_phase(isolated, tmp_path):
    logs = isolated(train_with_real_delays, tmp_path)

    for key, planted in zip(TIMES, (0.3, 0.05, 0.1, 0.15, 0.9), strict=True):
        assert logs[key] >= planted, key
    assert sum(logs[key] for key in TIMES[:-1]) <= logs["batch_time"] * 1.001


def plant_a_tensor(output_dir, phase):
    logs, steps = [], count(1)
    plant(output_dir, phase, lambda: tensor_of(32 if next(steps) == 3 else 1), callbacks=[keep_logs(logs)]).train()
    return step_logs(logs)


@stack.needs_peak_reset
@pytest.mark.parametrize("where", ["isolated", "on_device"])
@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_a_short_lived_tensor_shows_in_its_phases_peak_and_that_phase_is_named(request, tmp_path, where, phase):
    logs = request.getfixturevalue(where)(plant_a_tensor, tmp_path, phase)

    for name in ("forward", "backward", "optimizer"):
        assert [entry[f"{name}_peak_mib"] for entry in logs] == ([1, 1, 32, 1] if name == phase else [0] * 4)
    peak = records(tmp_path, Peak)[-1]
    assert (peak.step, peak.phase) == (3, phase)
    assert peak.parts.temporaries == pytest.approx(32 * MIB, rel=0.001)


@pytest.mark.skipif(not stack.OLD_PADDLE, reason="only Paddle 2 lacks the reset")
def test_without_a_reset_the_log_says_that_phase_peaks_are_not_exact(isolated, tmp_path):
    assert {entry["phase_peaks_exact"] for entry in isolated(plant_a_tensor, tmp_path, "forward")} == {0}


def train_on_padded_rows(output_dir, mask):
    class Ignoring(models.Mlp):
        def forward(self, features, labels, **_):
            machine.sleep(2)
            return super().forward(features, labels)

    def collate(rows):
        ids = np.array([[5] * 10, [5] * 10, [5] * 5 + [0] * 5, [5] * 5 + [0] * 5])
        masks = {"ones": ids // 5, "additive": np.where(ids, 0, -1e4).astype("float32")[:, None, None]}
        return models.collate(rows) | {"input_ids": ids} | ({"attention_mask": masks[mask]} if mask in masks else {})

    machine, logs = FakeMachine(), []
    session_steps.open_timer = lambda device, **options: machine.timer(HostTimer)
    collate.tokenizer = type("Tokenizer", (), {"pad_token_id": 0, "eos_token_id": 1 if mask == "pad id" else 0})
    make_trainer(
        output_dir, Ignoring(), extras={"data_collator": collate}, callbacks=[keep_logs(logs)], logging_steps=2
    ).train()
    return times(step_logs(logs), ("tokens_per_second", "padding_share"))


@pytest.mark.parametrize("mask", ["ones", "additive", "pad id", "pad id that also ends texts"])
def test_tokens_and_padding_are_counted_where_the_batch_shows_them(isolated, tmp_path, mask):
    assert isolated(train_on_padded_rows, tmp_path, mask) == [(20, None) if "ends" in mask else (15, 0.25)] * 2


def log_to_dashboards(output_dir):
    from tensorboardX.proto.event_pb2 import Event
    from visualdl import LogReader

    logs, folder = [], Path(output_dir, "logs")
    settings = {"report_to": ["visualdl", "tensorboard"], "logging_dir": str(folder)}
    plant(output_dir, "forward", lambda: tensor_of(8), callbacks=[keep_logs(logs)], **settings).train()

    (visualdl_file,), (tensorboard_file,) = folder.glob("vdlrecords*"), folder.glob("events.out*")
    reader, data, events = LogReader(file_path=str(visualdl_file)), tensorboard_file.read_bytes(), []
    while data:  # each record is a length, a checksum, the event and another checksum
        length = int.from_bytes(data[:8], "little")
        events += Event.FromString(data[12 : 12 + length]).summary.value
        data = data[16 + length :]
    return {
        key: (
            [entry[key] for entry in step_logs(logs)],
            [point.value for point in reader.get_data("scalar", f"train/{key}")],
            [event.simple_value for event in events if event.tag == f"train/{key}"],
        )
        for key in (*TIMES, "forward_peak_mib")
    }


@stack.needs_paddlenlp_3
def test_the_figures_reach_visualdl_and_tensorboard(isolated, tmp_path):
    for logged, in_visualdl, in_tensorboard in isolated(log_to_dashboards, tmp_path).values():
        assert len(logged) == 4
        assert in_visualdl == in_tensorboard == pytest.approx(logged)


def clock_on_the_stock_trainer(output_dir):
    trainer = make_trainer(
        output_dir, trainer_class=stack.StockTrainer, callbacks=[StepClock()], skip_memory_metrics=True
    )
    return trainer.train().global_step


def test_on_the_stock_trainer_the_clock_says_what_it_needs(isolated, tmp_path, capsys):
    assert isolated(clock_on_the_stock_trainer, tmp_path) == 4
    assert "it needs paddle_trainer's Trainer" in capsys.readouterr().err
