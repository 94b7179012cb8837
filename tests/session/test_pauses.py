"""What a program with its own loop does on purpose is no stall. A hang in its loop is one."""

import ctypes
import getpass
import os
import queue
import subprocess
import sys
import threading
import time

import numpy as np
import paddle
import pytest

from paddle_trainer import Tracer
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.reader import read_trace
from paddle_trainer.trace.records import Stall
from tests.analysis.helpers import alarms, finding, logged
from tests.session import loops
from tests.training.test_stalls import hang, line_of, on_call, stall_in

WAIT = 1
PAUSE = 2.2 * WAIT


def batch():
    return paddle.to_tensor(np.stack([loops.Images(1)[0][0]] * 2))


def typed_slowly(read):
    ours, theirs = os.pipe()
    os.dup2(ours, 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    threading.Timer(PAUSE, os.write, (theirs, b"yes\n")).start()
    read()


def prompt(model):
    typed_slowly(input)


def password(model):
    typed_slowly(getpass.fallback_getpass)


def sleep(model):
    time.sleep(PAUSE)


def wait_for_a_child(model):
    subprocess.run([sys.executable, "-S", "-c", f"import time; time.sleep({PAUSE})"], check=True)


def requests():
    with pytest.raises(queue.Empty):
        yield queue.Queue().get(timeout=PAUSE)


@paddle.no_grad()
def serve(model):
    for request in requests():
        model(request)


def post_process(model):
    scores, end = paddle.ones([64, 64]), time.monotonic() + PAUSE
    while time.monotonic() < end:
        (scores @ scores).mean().item()


def look_at_an_output(model):
    model(batch())  # a pass that no backward ends
    time.sleep(PAUSE)


def train_then(folder, action, has_loader):
    model = loops.Net()
    with Tracer(folder, trace_stall_seconds=WAIT):
        optimizer = loops.adam(model)
        batches = paddle.io.DataLoader(loops.Images(80), batch_size=loops.ROWS) if has_loader else [[batch()]] * 9
        for step, (image, *_) in enumerate(batches, 1):
            loops.update(optimizer, model(image).mean())
            if step == 3 and action is sleep:
                action(model)
            if step == 5:
                break
        action(model)
        return alarms(summarize(folder))  # as `watch` sees it


@pytest.mark.parametrize(
    ("action", "has_loader"),
    [
        (prompt, True),
        (sleep, False),
        pytest.param(sleep, True, marks=pytest.mark.slow),
        pytest.param(password, False, marks=pytest.mark.slow),
        pytest.param(wait_for_a_child, True, marks=pytest.mark.slow),
        (serve, False),
        (post_process, False),
        (look_at_an_output, False),
    ],
)
def test_a_programs_own_business_is_no_stall(start_child, tmp_path, action, has_loader):
    child = start_child(train_then, tmp_path, action, has_loader)
    assert "stall" not in child.result() + alarms(summarize(tmp_path))
    assert "stall:" not in child.output and not any(isinstance(record, Stall) for record in read_trace(tmp_path))


def test_nor_is_post_processing_on_a_device(start_on_device, tmp_path):
    child = start_on_device(train_then, tmp_path, post_process, False)
    assert "stall" not in child.result() and "stall:" not in child.output


def compute_with_the_gil(model):
    ctypes.PyDLL(None).sleep(600)


def test_nor_is_native_code_of_its_own_that_holds_the_gil(start_child, tmp_path):
    child = start_child(train_then, tmp_path, compute_with_the_gil, False)
    child.wait_until(lambda: any("compute_with" in file.read_text() for file in tmp_path.glob("*.stacks")))
    assert "stall" not in alarms(summarize(tmp_path))
    child.kill()
    assert "stall" not in alarms(summarize(tmp_path))


class Rows:
    def __init__(self, trouble):
        self.trouble = trouble

    def __getitem__(self, index):
        self.trouble()
        return batch()


def generated(trouble):
    while True:
        trouble()
        yield batch()


def hang_in(folder, place):
    model, trouble = loops.Net(), on_call(4, hang)
    if place == "forward":
        model.register_forward_post_hook(trouble)
    elif place == "backward":
        model.parameters()[0].register_hook(trouble)
    batches = {"generator": generated(trouble), "data set": Rows(trouble)}.get(place, [batch()] * 9)
    with Tracer(folder, trace_stall_seconds=WAIT):
        optimizer = loops.adam(model)
        for image in batches:
            loops.update(optimizer, model(image).mean())


@pytest.mark.parametrize("place", ["generator", "data set", "forward", "backward"])
def test_a_hang_in_a_loop_with_no_loader_is_found(start_child, tmp_path, place):
    child = start_child(hang_in, tmp_path, place)
    message = finding(stall_in(tmp_path, child), "stall").message
    assert "at step 4" in message and line_of(hang) in message
    assert len(logged(child.stderr, "stall")) == 1
