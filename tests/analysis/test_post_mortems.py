"""Real failures, and what the log and the summary say of them."""

import os
import re
import resource
import signal
import threading
import time
import tracemalloc

import psutil
import pytest
from msgspec.structs import astuple

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import GIB, MIB
from tests.analysis.helpers import alarms, finding, logged
from tests.analysis.test_real_findings import evaluate_logits, fill_device, train_llama
from tests.support import models, stack
from tests.support.ranks import start_ranks
from tests.support.training import make_trainer, plant, tensor_of


def on_call(number, action):
    calls = iter(range(1, 1000))
    return lambda: next(calls) == number and action()


def test_running_out_on_a_device_gets_a_post_mortem_and_the_exception_goes_on(on_device, tmp_path, capsys):
    with pytest.raises(MemoryError):
        on_device(train_llama, tmp_path, capacity=20 * MIB)
    summary = summarize(tmp_path)
    found = finding(summary, "out_of_memory")
    assert (summary.status, *astuple(summary.last)[:3]) == (
        "out_of_memory",
        "train",
        summary.steps.count + 1,
        "forward",
    )
    assert alarms(summary) == ["out_of_memory"] and "batch of 8 x 64" in found.message
    assert ".layers." in found.evidence["layer"] and found.evidence["limit_bytes"] == 20 * MIB
    assert sum(astuple(summary.breakdown)) == summary.peak.tensor_bytes <= 20 * MIB
    assert [found.message in line for line in logged(capsys.readouterr().err, "out_of_memory")] == [True]


def test_a_model_whose_state_cannot_fit_is_not_told_to_split_its_batch(on_device, tmp_path):
    with pytest.raises((MemoryError, OSError)):
        on_device(train_llama, tmp_path, capacity=3 * MIB)
    advice = finding(summarize(tmp_path), "out_of_memory").advice
    assert "LoRA" in advice and "micro_batch_size" not in advice


def test_memory_that_is_free_only_in_pieces_is_called_that(on_device, tmp_path):
    with pytest.raises(MemoryError):
        on_device(fill_device, tmp_path, fragmented=True)
    assert "in pieces" in finding(summarize(tmp_path), "out_of_memory").message


def test_running_out_in_evaluation_was_foretold_and_blames_the_predictions(start_on_device, tmp_path):
    child = start_on_device(evaluate_logits, tmp_path, capacity=40 * MIB)
    child.wait()
    assert child.stderr.index("That does not fit") < child.stderr.index("Ran out of memory")
    summary = summarize(tmp_path)
    assert summary.last.stage == "eval" and "preprocess_logits" in finding(summary, "out_of_memory").advice


def exceed_an_rlimit(folder, phase):
    limit = psutil.Process().memory_info().vms + GIB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    plant(folder, phase, on_call(3, lambda: tensor_of(2048))).train()


@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
def test_running_out_under_an_rlimit_names_the_step_the_phase_and_the_request(isolated, tmp_path, phase):
    with pytest.raises((MemoryError, OSError)):
        isolated(exceed_an_rlimit, tmp_path, phase)
    summary = summarize(tmp_path)
    found = finding(summary, "out_of_memory")
    assert (summary.status, summary.last.step, summary.last.phase) == ("out_of_memory", 3, phase)
    assert found.evidence["requested_bytes"] == pytest.approx(2 * GIB, rel=0.001) and "ulimit -v" in found.message


def measure_the_handler(folder):
    from paddle_trainer.capture.recorder import get_recorder
    from paddle_trainer.session.session import Session

    handle, used = Session.fail, []

    def measured(self, error):
        tensors = get_recorder().live_bytes()
        tracemalloc.start()
        handle(self, error)
        used.extend([tracemalloc.get_traced_memory()[1], get_recorder().live_bytes() - tensors])

    Session.fail = measured
    with pytest.raises(MemoryError):
        train_llama(folder, capacity=20 * MIB)
    return used


def test_the_handler_allocates_next_to_nothing(on_device, tmp_path, capsys):
    python_bytes, tensor_bytes = on_device(measure_the_handler, tmp_path)
    assert logged(capsys.readouterr().err, "out_of_memory")
    assert python_bytes < MIB / 4 and tensor_bytes <= 0


def stall_in_backward(folder):
    def stall():
        held = tensor_of(200)
        print(f"stalled at {psutil.Process().memory_info().rss} bytes", flush=True)
        time.sleep(60)
        return held

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    plant(folder, "backward", on_call(3, stall)).train()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGABRT])
def test_a_killed_run_gives_its_place_and_last_memory_and_a_live_one_is_running(start_child, tmp_path, number):
    child = start_child(stall_in_backward, tmp_path)
    child.wait_for_output("bytes")
    rss = int(re.search(r"stalled at (\d+)", child.stdout)[1])
    child.wait_until(lambda: summarize(tmp_path).peak.rss_bytes > rss - 5 * MIB, timeout=20)
    assert summarize(tmp_path).status == "running"
    child.send_signal(number)
    child.wait()
    summary = summarize(tmp_path)
    assert (summary.status, summary.status_doubt) == ("killed", None)
    assert astuple(summary.last)[:3] == ("train", 3, "backward")
    found = finding(summary, "killed")
    assert summary.signal == (None if number == signal.SIGKILL else number.name)
    assert number.name in found.message or "Aborted" in found.message
    assert found.evidence["rss_bytes"] == pytest.approx(rss, rel=0.05) and "killer" not in found.message


class Failing(models.Rows):
    def __init__(self, fault):
        super().__init__(models.mlp_rows(400).rows)
        self.fault, self.read = fault, 0

    def __getitem__(self, index):
        self.read += 1
        if self.read == 40:
            if self.fault == "exception":
                raise ValueError("a bad row")
            os.kill(os.getpid(), signal.Signals[self.fault])
        return super().__getitem__(index)


def fail_in_a_worker(folder, fault):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    make_trainer(folder, rows=Failing(fault), dataloader_num_workers=1, max_steps=50).train()


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSEGV", "exception"])
def test_a_killed_worker_is_told_from_an_exception_in_the_data_set(start_child, tmp_path, fault):
    child = start_child(fail_in_a_worker, tmp_path, fault)
    child.wait()
    summary = summarize(tmp_path)
    assert summary.status == "failed" and 1 <= summary.last.step <= 10
    if fault == "exception":
        assert "killed" not in alarms(summary) and not logged(child.stderr, "killed")
    else:
        assert f"worker died of {fault}" in finding(summary, "killed").message and logged(child.stderr, "killed")


class Unreadable:
    """Fails in the loader's thread, as a batch does that a crashing worker has deleted from shared memory."""

    def __reduce__(self):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGSEGV)).start()
        return int, ("no such batch",)


def fail_before_the_worker_is_dead(folder):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    extras = {"data_collator": lambda rows: models.collate(rows) | {"note": Unreadable()}}
    make_trainer(folder, extras=extras, dataloader_num_workers=1).train()


def test_a_worker_is_blamed_though_the_loader_fails_before_it_is_dead(start_child, tmp_path):
    start_child(fail_before_the_worker_is_dead, tmp_path).wait()
    assert "worker died of SIGSEGV" in finding(summarize(tmp_path), "killed").message


def lose_rank_1(folder):
    def die():
        if os.environ["PADDLE_TRAINER_ID"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    plant(folder, "forward", on_call(3, die)).train()


@stack.needs_paddlenlp
def test_the_rank_that_was_killed_failed_first_not_the_one_that_raised_for_it(start_child, tmp_path):
    for child in start_ranks(start_child, lose_rank_1, tmp_path):
        child.wait(90)
    summary = summarize(tmp_path)
    assert (summary.status, summary.first_failed_rank, summary.last.phase) == ("killed", 1, "forward")
