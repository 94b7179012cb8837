"""What the package makes of Windows: its crashes, errors, paths and shell, and a Trainer under its rules."""

import importlib
import os
import pkgutil
import sys
import time
from pathlib import PureWindowsPath
from types import SimpleNamespace

import pytest

import paddle_trainer
from tests.support import like_windows, stack

# The functions that run under Windows's rules must be the first to import the package. So each test imports its own.

# As CPython 3.11 for Windows writes it, for the user 张三
ACCESS_VIOLATION = r"""Windows fatal exception: access violation

Thread 0x00000108 (most recent call first):
  File "D:\Anaconda3\lib\threading.py", line 331 in wait

Current thread 0x000000e0 (most recent call first):
  File "D:\Anaconda3\lib\site-packages\paddle\nn\layer\common.py", line 185 in forward
  File "D:\Anaconda3\lib\contextlib.py", line 79 in inner
  File "C:\Users\\u5f20\u4e09\ucf101\xception.py", line 12 in \u524d\u5411
"""


def train_under_windows_rules(folder):
    like_windows.impose()
    other_stack = "paddle_trainer.nlp" if stack.FORMERS else "paddle_trainer.formers"
    for module in pkgutil.walk_packages(paddle_trainer.__path__, "paddle_trainer."):
        if module.name not in (other_stack, "paddle_trainer.__main__"):
            importlib.import_module(module.name)
    from paddle_trainer.analysis.summary import summarize
    from paddle_trainer.commands.doctor import measuring, training
    from paddle_trainer.planning import PlanningError
    from tests.support import models
    from tests.support.training import make_trainer

    trainer = make_trainer(folder, models.bert(), models.classification_rows(16), max_steps=2, memory_budget="90%")
    with pytest.raises(PlanningError, match="On Windows, Paddle's profiler has too coarse a clock"):
        trainer.plan_memory()
    trainer.train()
    checks = {str(name): check for name, check in (measuring.CHECKS | training.CHECKS).items()}
    verdicts = {name: checks[name]().verdict for name in ("process peak", "host limit", "forecast", "OOM recovery")}
    return summarize(folder).status, verdicts


def test_every_module_imports_and_a_trainer_keeps_its_budget_with_no_forecast(isolated_before_import, tmp_path, capsys):
    status, verdicts = isolated_before_import(train_under_windows_rules, tmp_path)
    assert status == "finished"
    assert "it makes room as memory fills up. On Windows" in capsys.readouterr().err
    assert list(verdicts.values()) == ["sampled", "ok", "unavailable", "unavailable"]


def unfinished_run(folder, stacks=None, *, platform="win32", free=8 << 30, is_alive=False):
    from paddle_trainer.analysis.summary import summarize
    from paddle_trainer.host.processes import this_process
    from paddle_trainer.trace.records import Limit
    from tests.report import runs

    limits = [Limit(kind="commit", bytes=16 << 30, taken=(16 << 30) - runs.RSS - free)]
    process = this_process() if is_alive else runs.dead_process()
    runs.write(
        folder, runs.unfinished(runs.training()), process=process, software={"platform": platform}, limits=limits
    )
    if stacks:
        (folder / "generated.rank0.stacks").write_text(stacks)
    return summarize(folder)


def test_an_access_violation_has_its_line_and_does_not_rule_memory_out(tmp_path):
    summary = unfinished_run(tmp_path, ACCESS_VIOLATION)
    assert summary.status == "killed" and not summary.stall
    assert summary.last.stack[-1].file == r"C:\Users\张三\ucf101\xception.py"
    message = summary.findings[0].message
    assert "(access violation)" in message and "`前向` (xception.py:12)" in message
    assert "when a request for host memory is refused" in message


def test_an_access_violation_at_the_commit_limit_is_put_down_to_memory(tmp_path):
    [killed, *_] = unfinished_run(tmp_path, ACCESS_VIOLATION, free=1 << 20).findings
    assert "commit limit (memory and paging file). That is close to the limit" in killed.message
    assert "more_memory" in [remedy.id for remedy in killed.remedies]


def test_an_exception_that_the_process_outlives_is_no_crash_and_no_stall(tmp_path):
    summary = unfinished_run(tmp_path, ACCESS_VIOLATION, is_alive=True)
    assert summary.status == "running" and not summary.stall


@pytest.mark.parametrize(("platform", "suspect"), [("win32", "taskkill"), ("darwin", "SIGTERM")])
def test_a_silent_death_names_that_systems_suspects(tmp_path, platform, suspect):
    message = unfinished_run(tmp_path, platform=platform, free=1 << 20).findings[0].message
    assert suspect in message and "kernel" not in message


def test_a_side_file_keeps_an_exception_until_the_process_has_outlived_it(tmp_path, monkeypatch):
    from paddle_trainer.host import dumps

    path, clock = tmp_path / "run.stacks", SimpleNamespace(monotonic=time.monotonic)
    monkeypatch.setattr(dumps, "time", clock)
    side_file = dumps.SideFile(path)
    try:
        path.write_text(ACCESS_VIOLATION)
        assert [side_file.take(), side_file.take(), path.read_text()] == ["", "", ACCESS_VIOLATION]
        clock.monotonic = lambda: time.monotonic() + 60
        assert [side_file.take(), path.read_text()] == ["", ""]
    finally:
        side_file.close()


@pytest.mark.parametrize(
    ("file", "author"),
    [
        (r"D:\Anaconda3\envs\ocr\lib\multiprocessing\spawn.py", "PYTHON"),
        (r"C:\Users\张三\AppData\Local\Programs\Python\Python312\DLLs\_queue.pyd", "PYTHON"),
        (r"d:\Anaconda3\lib\site-packages\paddle\io\reader.py", "PADDLE"),
        (r"D:\project\lib\dataset.py", "USER"),
        (r"D:\Lib\ocr\train.py", "USER"),
    ],
)
def test_a_file_is_judged_by_its_path(file, author):
    from paddle_trainer.authorship import author_of_file

    assert author_of_file(file).name == author


@pytest.mark.parametrize(
    ("error", "is_out_of_memory"),
    [
        (OSError("[WinError 1455] 页面文件太小，无法完成操作。"), True),
        (OSError("[WinError 8] Not enough memory resources are available to process this command"), True),
        (RuntimeError("bad allocation"), True),
        (OSError("[WinError 87] 参数错误。"), False),
        (OSError("[WinError 145] The directory is not empty"), False),
    ],
)
def test_running_out_is_known_in_any_language(error, is_out_of_memory):
    from paddle_trainer.compat import errors

    assert errors.is_out_of_memory(error) == is_out_of_memory


def test_printed_commands_suit_its_shell(monkeypatch):
    from paddle_trainer import installation

    monkeypatch.setattr(sys, "executable", r"C:\Users\张 三\python.exe")
    monkeypatch.setattr(installation, "installed_version", lambda name: None)
    monkeypatch.setattr(installation.shutil, "which", lambda name: None)
    monkeypatch.setattr("paddle_trainer.runtime.shell.sys", SimpleNamespace(platform="win32"))
    assert installation.install_command("pyarrow<21", "aistudio-sdk==0.2.6").split("\n    ") == [
        r'"C:\Users\张 三\python.exe" -m ensurepip',
        r'"C:\Users\张 三\python.exe" -m pip install "pyarrow<21" aistudio-sdk==0.2.6',
    ]


def test_a_negative_exit_status_is_no_signal(monkeypatch):
    from paddle_trainer.runtime import exits

    monkeypatch.setattr(exits, "sys", SimpleNamespace(platform="win32"))
    assert [exits.status_of(SystemExit(code)) for code in (-1, 256)] == [0xFFFFFFFF, 256]


def test_the_output_folder_is_left_out_of_a_path_with_both_slashes(monkeypatch):
    from paddle_trainer.trace import settings

    class OnDriveC(PureWindowsPath):
        def absolute(self):
            return "C:/work" / self

    monkeypatch.setattr(settings, "os", SimpleNamespace(sep="\\", PathLike=os.PathLike))
    monkeypatch.setattr(settings, "Path", OnDriveC)
    paths = {"relative": r"./out/a\runs", "absolute": "C:/work/out/a/runs"}
    assert set(settings.for_trace(paths, "./out/a").values()) == {r"<output_dir>\runs"}
