"""A Trainer's status follows how its process ended. tests/commands/test_like_python.py has the bare loops."""

import os
import re
import signal
import sys

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from tests.analysis.helpers import finding
from tests.commands.test_run import FLAGS, RUN, SCRIPT
from tests.support.programs import run_python
from tests.support.training import plant


def exit_at_once():
    os._exit(0)


def exit_at_once_with_3():
    os._exit(3)


def exit_in_good_order():
    sys.exit(0)


def exit_after_an_oom():
    try:
        raise MemoryError
    except MemoryError:
        sys.exit(1)


def hang_up():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    signal.raise_signal(signal.SIGHUP)


def train(folder, action):
    plant(folder, "forward", action).train()


@pytest.mark.parametrize(
    ("action", "shown", "watchs_status"),
    [
        (exit_at_once, "finished", 0),
        (exit_at_once_with_3, "failed (exit status 3)", 1),
        (exit_in_good_order, "finished", 0),
        (exit_after_an_oom, "out of memory (MemoryError)", 1),
        (hang_up, "killed (SIGHUP)", 1),
    ],
)
def test_a_process_that_ends_in_a_step(start_child, tmp_path, capsys, action, shown, watchs_status):
    start_child(train, tmp_path, action).wait()
    capsys.readouterr()
    assert main(["watch", str(tmp_path)]) == watchs_status
    assert capsys.readouterr().out.startswith(shown)
    assert bool(list(tmp_path.glob("trace/*.stacks"))) == (action is hang_up)


@pytest.mark.slow
def test_under_run_a_failure_after_training_counts_and_nothing_goes_to_standard_output(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT + "models.Mlp()\nraise SystemExit(4)")
    flags = (*FLAGS, "--disable_tqdm", "true")
    plain, ours = (run_python(*run, "job.py", *flags, cwd=tmp_path) for run in ((), RUN))
    assert (ours.returncode, ours.stdout) == (4, plain.stdout) and "Tensors at the peak" in ours.stderr
    summary = summarize(tmp_path / "out")
    assert (summary.status, summary.exit_status, summary.steps.count) == ("failed", 4, 2)


LEAK = """
import zlib, paddle
def train(kept):
    model = paddle.nn.Linear(4, 4)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    for _ in range(40):
        model(paddle.ones([1, 4])).mean().backward()
        optimizer.step()
        kept.append(paddle.ones([256, 1024]))
"""


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("history = []; train(history)", r"The holder is `job.py:history`, a list of 40 "),
        ("train([])", r"At step [1-3]?\d the holder was `job.py:train:kept`"),
    ],
    ids=["a global", "gone by the end"],
)
def test_a_holder_is_weighed_as_a_script_ends_or_else_comes_with_its_step(tmp_path, call, words):
    (tmp_path / "job.py").write_text(LEAK + call)
    run_python(*RUN, "job.py", cwd=tmp_path)
    assert re.search(words, finding(summarize(tmp_path / "trace"), "memory_growth").message)
