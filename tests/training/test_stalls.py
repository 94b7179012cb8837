"""Real processes that hang, under both adapters and on several ranks."""

import ctypes
import faulthandler
import itertools
import os
import signal
import threading
import time

import paddle
import pytest

from paddle_trainer import TracingArguments
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.host.dumps import Alarm
from paddle_trainer.trace.reader import TraceError
from tests.analysis.helpers import alarms, finding, logged
from tests.session import loops
from tests.support import models, stack, training
from tests.support.ranks import start_ranks

WAIT = 2


def hang():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def pause():
    time.sleep(2 * WAIT)


def pause_with_the_gil():
    ctypes.PyDLL(None).sleep(2 * WAIT)


def line_of(function):
    return f"`{function.__name__}` (test_stalls.py:{function.__code__.co_firstlineno + 1})"


def on_call(number, action):
    calls = itertools.count(1)
    return lambda *_, **__: action() if next(calls) == number else None


def stall_in(folder, child, containing=""):
    """The summary, once it has such a stall."""
    found = []

    def has_one():
        time.sleep(0.2)
        try:
            found[:] = [summarize(folder)]
        except TraceError:
            return False
        return any(each.id == "stall" and containing in each.message for each in found[0].findings)

    try:
        child.wait_until(has_one, 90)
    except TimeoutError:
        pytest.fail(str(found and found[0].findings))
    return found[0]


def train(folder, phase, action, call=3):
    training.plant(folder, phase, on_call(call, action), max_steps=5, trace_stall_seconds=WAIT).train()


@pytest.mark.parametrize("action", [hang, hold_the_gil])
def test_a_stall_names_its_line_and_a_kill_remembers_it(start_child, tmp_path, action):
    child = start_child(train, tmp_path, "backward", action)
    summary = stall_in(tmp_path, child)
    assert f"at step 3, in backward, in {line_of(action)}" in finding(summary, "stall").message
    assert summary.status == "running" and summary.last.seconds_ago >= WAIT
    assert summary.last.stack[0].function == action.__name__ and summary.time.backward >= WAIT

    child.wait_for_output("stall: Nothing has moved")
    child.kill()
    stall = finding(summarize(tmp_path), "stall")
    assert stall.severity == "error" and "killed while stalled" in stall.message and line_of(action) in stall.message
    assert child.stderr.count("stall: Nothing has moved") == 1


def hold_the_gil_after_a_late_watcher(folder):
    """The watcher's thread works out the long wait of step 1, and only gets to set it in step 3."""
    in_first_step, watcher_waits, in_third_step = threading.Event(), threading.Event(), threading.Event()
    start_timers, training_thread, steps = Alarm._start_timers, threading.get_ident(), itertools.count(1)

    def start_late(alarm, waits):
        if in_first_step.is_set() and threading.get_ident() != training_thread:
            watcher_waits.set()
            in_third_step.wait()
        start_timers(alarm, waits)

    def in_forward():
        step = next(steps)
        if step == 1:
            in_first_step.set()
            watcher_waits.wait()
        elif step == 3:
            in_third_step.set()
            time.sleep(0.1)  # less than the time to the watcher's next check
            hold_the_gil()

    Alarm._start_timers = start_late
    model = training.PlantedMlp(in_forward=in_forward)
    training.make_trainer(folder, model, max_steps=5, trace_stall_seconds=WAIT).train()


def test_a_late_watcher_does_not_put_off_the_alarm(start_child, tmp_path):
    stall_in(tmp_path, start_child(hold_the_gil_after_a_late_watcher, tmp_path), line_of(hold_the_gil))


def test_ctrl_c_is_no_end_of_a_stall(start_child, tmp_path):
    child = start_child(train, tmp_path, "forward", hang)
    stall_in(tmp_path, child)
    child.send_signal(signal.SIGINT)
    child.wait()
    assert "KeyboardInterrupt ended it while stalled" in finding(summarize(tmp_path), "stall").message


def train_beside_a_timer(folder, action):
    with (folder / "theirs").open("w") as file:
        faulthandler.dump_traceback_later(WAIT, file=file)
        train(folder, "optimizer", action)


@pytest.mark.parametrize("action", [pause, pause_with_the_gil])
def test_a_stall_that_ends_is_a_note_and_its_time_counts(isolated, tmp_path, action):
    isolated(train_beside_a_timer, tmp_path, action)
    summary = summarize(tmp_path)
    stall = finding(summary, "stall")
    assert (summary.status, stall.severity, summary.last.stack) == ("finished", "info", [])
    assert line_of(action) in stall.message and summary.time.optimizer >= stall.evidence["seconds"] - 0.1 > WAIT
    assert "Timeout" in (tmp_path / "theirs").read_text()  # the program's own timer was left alone
    assert len(list((tmp_path / "trace").iterdir())) == 1


def train_with_long_work(folder):
    class SlowSaver(stack.Trainer):
        def save_model(self, *args, **kwargs):
            ctypes.PyDLL(None).sleep(WAIT + 2)
            super().save_model(*args, **kwargs)

    slow = on_call(1, lambda: time.sleep(WAIT + 1))
    model = training.PlantedMlp(in_forward=slow)
    extras = {"compute_metrics": lambda predictions: time.sleep(WAIT + 1) or {}}
    every = {"evaluation_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    options = {"trainer_class": SlowSaver, "extras": extras, "max_steps": 4, "trace_stall_seconds": WAIT}
    training.make_trainer(folder, model, **options, **every).train()


@pytest.mark.slow
def test_a_long_first_step_evaluation_or_save_is_none(isolated, tmp_path, capsys):
    isolated(train_with_long_work, tmp_path)
    summary = summarize(tmp_path)
    assert summary.time_apart.saving > WAIT and summary.time_apart.evaluation > WAIT
    assert "stall" not in alarms(summary) and "stall:" not in capsys.readouterr().err


class Blocking(loops.Images):
    def __getitem__(self, index):
        if index == 5 * loops.ROWS:
            hang()
        return super().__getitem__(index)


def own_loop(folder, rows, workers=0, *, trouble=None, seconds=WAIT):
    from paddle_trainer import Tracer

    model = loops.Net()
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.init_parallel_env()
        model = paddle.DataParallel(model)
    with Tracer(folder, trace_stall_seconds=seconds):
        optimizer = loops.adam(model)
        for step, (image, _) in enumerate(paddle.io.DataLoader(rows, batch_size=loops.ROWS, num_workers=workers), 1):
            if trouble and step == 4 and trouble():
                break
            loops.update(optimizer, model(image).mean())


@pytest.mark.parametrize("workers", [0, 2])
def test_a_data_set_that_blocks_is_found_in_its_thread_or_worker(start_child, tmp_path, workers):
    child = start_child(own_loop, tmp_path, Blocking(80), workers)
    summary = stall_in(tmp_path, child)
    message = finding(summary, "stall").message
    assert f"at step 6, while loading data, in {line_of(hang)}" in message
    assert ("Of 2 loader workers, 1 had a batch in hand" in message) == bool(workers)
    assert [frame.function for frame in summary.last.stack[:2]] == ["hang", "__getitem__"]
    assert len(logged(child.stderr, "stall")) == 1


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "60", True])
def test_a_bad_wait_is_refused(seconds):
    with pytest.raises(ValueError, match="trace_stall_seconds must be a number above 0"):
        TracingArguments(trace_stall_seconds=seconds)


def is_rank_1():
    return os.environ["PADDLE_TRAINER_ID"] == "1"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out():
    paddle.zeros([1 << 42])


def leave():
    return True


def ranks_in_a_loop(folder, trouble, stays):
    """A rank that `stays` keeps its connections open, as it does while a script goes on to other work."""
    rows = loops.Images(24 if is_rank_1() and not trouble else 80)
    try:
        own_loop(folder, rows, trouble=trouble if is_rank_1() else None)
    finally:
        if stays:
            hang()


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("start", "trouble", "verdict"),
    [
        ("start_child", hang, f"Rank 1 is stuck in {line_of(hang)} at step 4, between phases"),
        ("start_child", None, "Rank 1 had fewer batches, and left the loop after step 3"),
        pytest.param("start_child", hold_the_gil, f"Rank 1 is stuck in {line_of(hold_the_gil)}", marks=slow),
        pytest.param("start_child", leave, "Rank 1 left the loop early, after step 3", marks=slow),
        pytest.param("start_child", run_out, "Rank 1 ran out of memory at step 4", marks=slow),
        pytest.param("start_on_device", die, "Rank 1 died at step 4", marks=slow),
    ],
)
def test_ranks_get_one_verdict(request, tmp_path, start, trouble, verdict):
    children = start_ranks(request.getfixturevalue(start), ranks_in_a_loop, tmp_path, trouble, True, world_size=3)
    stall = finding(stall_in(tmp_path, children[0], "; the other 2 wait for it in backward's all-reduce"), "stall")
    if trouble in (hang, hold_the_gil):  # it may notice a moment after they do
        stall = finding(stall_in(tmp_path, children[0], "stuck"), "stall")
    assert stall.message.startswith(verdict) and stall.rank == 1


@slow
@pytest.mark.parametrize(
    ("trouble", "name", "verdict"),
    [
        (None, "stall", "Rank 1 had fewer batches, and left the loop after step 3; rank 0 lost it"),
        (die, "killed", "1 other rank then lost it"),
    ],
)
def test_so_do_ranks_that_raise_instead_of_waiting(start_child, tmp_path, trouble, name, verdict):
    for child in start_ranks(start_child, ranks_in_a_loop, tmp_path, trouble, False):
        child.wait()
    found = finding(summarize(tmp_path), name)
    assert verdict in found.message and found.rank == 1


def trainers_of_unlike_lengths(folder):
    steps = 3 if is_rank_1() else 6
    training.make_trainer(folder, rows=models.mlp_rows(), max_steps=steps, trace_stall_seconds=WAIT).train()
    hang()


def one_trainer_stuck(folder):
    train(folder, "forward", hang if is_rank_1() else time.time)


@stack.needs_paddlenlp
@pytest.mark.parametrize(
    ("job", "verdict"),
    [
        (one_trainer_stuck, f"Rank 1 is stuck in {line_of(hang)} at step 3, in forward; rank 0 waits for it in"),
        pytest.param(
            trainers_of_unlike_lengths, "Rank 1 had fewer batches, and left the loop after step 3", marks=slow
        ),
    ],
)
def test_a_trainers_ranks_get_one_too(start_child, tmp_path, job, verdict):
    children = start_ranks(start_child, job, tmp_path)
    assert finding(stall_in(tmp_path, children[0], verdict), "stall").rank == 1


def train_ever_slower(folder, piles_up):
    hooks = []

    def in_backward():
        hooks[:] = [*hooks, 0.004] if piles_up else [0.004]
        time.sleep(sum(hooks))

    training.plant(folder, "backward", in_backward, max_steps=40).train()


def test_what_piles_up_in_backward_is_a_slowdown(isolated, tmp_path):
    isolated(train_ever_slower, tmp_path, piles_up=True)
    assert [each.evidence["phase"] for each in summarize(tmp_path).findings if each.id == "slowdown"] == ["backward"]


def logs_of_a_run(folder):
    logs = []
    training.make_trainer(folder, callbacks=[training.keep_logs(logs)], max_steps=2, logging_steps=1).train()
    return training.step_logs(logs)[-1]


def test_the_printed_log_is_short_and_callbacks_get_every_key(start_child, tmp_path):
    child = start_child(logs_of_a_run, tmp_path)
    assert {"data_time", "batch_time", "backward_peak_mib"} <= set(child.result())
    line = next(line for line in child.output.splitlines() if "global_step: 2" in line)
    assert "loss: " in line and ", step: " in line and "(data " in line
    assert not any(key in child.output for key in ("data_time", "_peak_mib", "train_mem_cpu_alloc_delta: "))
