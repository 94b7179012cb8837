"""What a real run leaves on disk."""

import os
import resource
import signal
from itertools import count

import numpy as np
import psutil
import pytest

from paddle_trainer import read_trace
from paddle_trainer.trace.records import Checkpoint, Position, Schedule, StageEnd, Step, Workers
from paddle_trainer.units import MIB
from tests.support import models, stack
from tests.support.threads import count_our_threads
from tests.support.training import make_trainer, plant, records


def train(output_dir, times=1, **arguments):
    trainer = make_trainer(output_dir, **arguments)
    for _ in range(times):
        metrics = trainer.train().metrics
    trainer.evaluate()
    return metrics, models.weights(trainer.model)


def test_the_header_describes_the_run_and_holds_no_secret(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret-token")
    folder = tmp_path / "训练 runs"
    isolated(
        train, tmp_path / "secret-folder", trace_dir=str(folder), run_name="secret-name", eval_accumulation_steps=7
    )

    trace = read_trace(folder)
    assert "secret" not in trace.path.read_text()
    header = trace.header
    assert (header.version, header.device, header.model.name, header.model.parameters) == ((1, 2), "cpu", "Mlp", 643)
    assert {"paddle", stack.UPSTREAM, "python", "paddle-trainer", "platform"} == set(header.software)
    assert (header.arguments["eval_accumulation_steps"], header.arguments["per_device_train_batch_size"]) == (7, 4)
    assert psutil.virtual_memory().total in [limit.bytes for limit in header.limits]
    tensors = "sampled" if stack.OLD_PADDLE else "exact"
    assert [header.sources[name] for name in ("process", "tensors", "reserved")] == ["exact", tensors, "unavailable"]


def test_each_call_of_train_is_a_run_with_a_file_of_its_own(isolated, tmp_path):
    isolated(train, tmp_path, times=2, save_strategy="steps", save_steps=3)

    first, second = sorted(map(read_trace, (tmp_path / "trace").iterdir()), key=lambda trace: trace.header.started)
    assert read_trace(tmp_path) == second
    assert [end.stage for end in records(first.path, StageEnd)] == ["init", "train"]
    assert [end.stage for end in records(second.path, StageEnd)] == ["train", "eval"]
    assert records(second.path, Schedule) == [Schedule(first_step=1, last_step=4)]
    assert [checkpoint.step for checkpoint in records(second.path, Checkpoint)] == [3]


@pytest.mark.parametrize("where", ["isolated", "on_device"])
def test_a_step_costs_at_most_400_bytes(request, tmp_path, where):
    sizes = []
    for steps in (10, 60):
        request.getfixturevalue(where)(train_llama, tmp_path / str(steps), steps)
        sizes.append(read_trace(tmp_path / str(steps)).path.stat().st_size)
    assert 0 < (sizes[1] - sizes[0]) / 50 <= 400


def train_llama(output_dir, steps):
    make_trainer(output_dir, models.llama(), models.causal_rows(shortest=4), max_steps=steps).train()


def die_in(output_dir, phase):
    calls = count(1)

    def die():
        if next(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    plant(output_dir, phase, die).train()


@pytest.mark.parametrize(("phase", "finished"), [("forward", 2), ("backward", 2), ("optimizer", 2), ("other", 3)])
def test_after_sigkill_the_finished_steps_and_the_phase_in_progress_are_on_disk(start_child, tmp_path, phase, finished):
    assert start_child(die_in, tmp_path, phase).wait() == -signal.SIGKILL

    assert [step.step for step in records(tmp_path, Step)] == list(range(1, finished + 1))
    (position,) = records(tmp_path, Position)
    assert (position.stage, position.step, position.phase, position.shape) == ("train", 3, phase, (4, 16))


def train_until_the_disk_is_full(output_dir):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
    warnings = []
    from paddle_trainer.log import logger

    logger.warning = lambda message, *values: warnings.append(
        message % values
    )  # the limit holds for the log's file too
    try:
        return train(output_dir, logging_steps=100)[1], warnings
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def test_a_full_disk_costs_one_warning_and_nothing_of_the_training(isolated, tmp_path):
    weights, warnings = isolated(train_until_the_disk_is_full, tmp_path / "full")

    assert ["Cannot write the trace" in warning for warning in warnings] == [True]
    np.testing.assert_equal(weights, isolated(train, tmp_path, skip_memory_metrics=True)[1])


def test_a_folder_that_cannot_be_made_costs_one_warning_and_no_metric(isolated, tmp_path, capsys):
    (tmp_path / "file").touch()
    metrics, _ = isolated(train, tmp_path, trace_dir=str(tmp_path / "file" / "trace"))

    assert capsys.readouterr().err.count("Cannot write the trace") == 1
    assert metrics["train_mem_tensor_peak"] > 0


class Hoarding(models.Rows):
    """Each process that reads a row keeps 100 MiB of its own."""

    hoard = None

    def __getitem__(self, index):
        self.hoard = self.hoard or b"x" * (100 * MIB)
        return super().__getitem__(index)


def train_with_workers(output_dir, rows):
    shared = b"x" * (300 * MIB)
    trainer = make_trainer(output_dir, rows=rows(models.mlp_rows(64).rows), dataloader_num_workers=2, max_steps=9)
    metrics = trainer.train().metrics
    del shared
    assert count_our_threads() == 0
    return metrics["train_mem_workers_peak"]


def test_workers_count_what_they_add_and_not_what_they_share(isolated, tmp_path):
    plain = isolated(train_with_workers, tmp_path / "plain", models.Rows)
    hoarding = isolated(train_with_workers, tmp_path, Hoarding)

    assert 0 < plain < 150 * MIB
    assert hoarding - plain == pytest.approx(200 * MIB, rel=0.05)
    series = records(tmp_path, Workers)
    assert len(series) >= 6
    assert {sample.count for sample in series} == {2}
