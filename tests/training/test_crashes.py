"""A crash in native code leaves its Python stack."""

import ctypes
import faulthandler
import os
import resource
import signal

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.cli import main
from tests.analysis.helpers import finding
from tests.support import training
from tests.support.programs import run_python


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def train(folder, action, *, own_handler=None):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(own_handler.open("w")) if own_handler else faulthandler.disable()
    training.plant(folder, "backward", action, max_steps=2).train()
    return faulthandler.is_enabled()


@pytest.mark.parametrize(("action", "number"), [(segfault, signal.SIGSEGV), (abort, signal.SIGABRT)])
def test_a_crash_names_its_line(start_child, tmp_path, capsys, action, number):
    child = start_child(train, tmp_path, action)
    assert child.wait() == -number

    summary = summarize(tmp_path)
    line = action.__code__.co_firstlineno + 1
    assert summary.status == "killed"
    assert f"in backward, in `{action.__name__}` (test_crashes.py:{line})" in finding(summary, "killed").message
    main(["summary", str(tmp_path)])
    assert f"test_crashes.py:{line} in {action.__name__}" in capsys.readouterr().out


def test_a_handler_of_the_users_stays_theirs(start_child, tmp_path):
    start_child(train, tmp_path, abort, own_handler=tmp_path / "theirs").wait()
    assert "in abort" in (tmp_path / "theirs").read_text()


@pytest.mark.slow
def test_paddles_own_handler_still_runs(tmp_path):
    """The trainers switch it off as they are imported, so this takes a process with none."""
    program = "import zlib, paddle, ctypes, pathlib; from paddle_trainer.host.dumps import SideFile\n"
    program += "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    done = run_python("-c", program + "SideFile(pathlib.Path('side')); ctypes.string_at(0)", cwd=tmp_path)
    assert "C++ Traceback" in done.stdout + done.stderr and "Segmentation fault" in (tmp_path / "side").read_text()


def crash_in_a_fork():
    if not (child := os.fork()):
        abort()
    os.waitpid(child, 0)


def test_a_clean_run_leaves_nothing_behind_even_if_its_child_crashed(isolated, tmp_path):
    assert not isolated(train, tmp_path, crash_in_a_fork)
    assert [path.suffix for path in (tmp_path / "trace").iterdir()] == [".jsonl"]
