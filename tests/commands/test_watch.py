"""`paddle-trainer watch`, on traces that the tests write as it looks on."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from paddle_trainer.analysis.following import FollowedRun
from paddle_trainer.analysis.summary import summarize
from paddle_trainer.host.processes import this_process
from paddle_trainer.report.screen import Screen
from paddle_trainer.report.watch import screen_lines
from paddle_trainer.trace import records
from paddle_trainer.trace.writer import TraceWriter
from paddle_trainer.units import GIB, MIB
from tests.analysis.helpers import stepping
from tests.report import runs
from tests.support.isolation import REPOSITORY

# Importing Paddle would fail.
WATCH = "import sys; sys.modules['paddle'] = None; from paddle_trainer.cli import main; sys.exit(main())"
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


@contextlib.contextmanager
def watching(folder, **streams):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "TERM": "xterm", "PYTHONUTF8": "1"}
    for name in ("COLUMNS", "LINES", "FORCE_COLOR"):
        environment.pop(name, None)
    with subprocess.Popen([sys.executable, "-c", WATCH, "watch", folder], env=environment, **streams) as child:
        try:
            yield child
        finally:
            child.kill()


class Terminal:
    def __init__(self):
        self.ours, self.theirs = pty.openpty()
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        self._read = b""

    def frame_with(self, text):
        """The lines of the first whole frame that has it."""
        while True:
            *frames, _ = re.split(r"\r\x1b\[2K|\x1b\[\?25h", self._read.decode(errors="replace"))
            for frame in frames:
                if text in frame:
                    return ESCAPE.sub("", frame).rstrip().split("\r\n")
            self._read += os.read(self.ours, 65536)


@pytest.fixture
def terminal():
    made = Terminal()
    yield made
    os.close(made.ours)
    os.close(made.theirs)


def begin(folder, steps=10, **header):
    """A live run of 20 steps, and the records that it has yet to write."""
    writer = TraceWriter(folder, runs.header(process=this_process(), **header))
    rest = iter([records.Schedule(first_step=1, last_step=20), *runs.training()])
    for record in rest:
        writer.append(record)
        if isinstance(record, records.Step) and record.step == steps:
            return writer, rest
    raise AssertionError


def test_in_a_terminal_it_waits_follows_and_exits_with_the_verdict(tmp_path, terminal):
    with watching(tmp_path / "output", **terminal.streams) as child:
        terminal.frame_with("Waiting for a run")
        writer, rest = begin(tmp_path / "output" / "trace")
        writer.set_pulse(records.Pulse(at=1, rss=2 * GIB, utilisation=87))
        frame = "\n".join(terminal.frame_with("87% busy"))
        for text in (
            "step 10 of 20, 100.0 ms each, 1.0 s left",
            "2.00 GiB resident of 15.00 GiB",
            "backward 40%",
            "▁" * 10,
        ):
            assert text in frame
        for record in rest:
            writer.append(record)
        terminal.frame_with("finished")
        assert child.wait(120) == 0


def test_512_ranks_fit_the_terminal_and_the_one_that_failed_shows(tmp_path, terminal):
    model = records.Model(name="\x1b[2J" + "模型" * 90, parameters=1, trainable_parameters=1, parameter_bytes=4)
    for rank in range(511):
        slow = {"times": records.Phases(10**9, 10**7, 10**7, 10**7, 0), "tokens": 100, "padding": 90}
        run = stepping(
            8, lambda step, slow=slow: slow, layers={}, peak=runs.PEAK * (1 + (rank == 77)), rss=15 * GIB - MIB
        )
        run = runs.unfinished(run, "out_of_memory" if rank == 300 else None)
        runs.write(tmp_path, run, rank=rank, world_size=512, model=model, process=this_process())
    with watching(tmp_path, **terminal.streams) as child:
        frame = terminal.frame_with("out_of_memory, rank 300")
        assert child.wait(120) == 1
    text = "\n".join(frame)
    assert len(frame) < 24 and frame[-1].startswith("More") and "…" not in text
    assert "1 out of memory (M), 1 no trace (?), 510 running (.)" in text and "300   out of memory, step 9" in text


def test_a_pipe_gets_plain_lines_and_each_finding_once(tmp_path):
    writer, rest = begin(tmp_path)
    with watching(tmp_path, stdout=subprocess.PIPE, text=True) as child:
        assert "step 10 of 20" in child.stdout.readline()
        for record in runs.unfinished(rest, "out_of_memory"):
            writer.append(record)
        output = child.stdout.read()
        assert child.wait(120) == 1
    assert "\x1b" not in output and output.count("Error: out_of_memory") == 1


def test_it_gives_up_on_a_trace_that_is_no_longer_written(tmp_path):
    runs.write(tmp_path, [*runs.unfinished(runs.training()), records.Note(topic="trace", message="The disk is full")])
    with watching(tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        assert child.wait(60) == 2 and "The disk is full" in child.stderr.read()


def test_it_waits_again_if_the_folder_is_cleared(tmp_path):
    writer, _ = begin(tmp_path, run="first")
    run = FollowedRun(tmp_path)
    assert run.refresh().run == "first"
    writer.remove(keeps_folder=True)
    assert run.refresh() is None
    begin(tmp_path, run="second")
    assert run.refresh().run == "second"


def test_ctrl_c_leaves_no_traceback(tmp_path):
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with watching(tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **restore) as child:
        assert child.stdout.readline().startswith("Waiting")
        child.send_signal(signal.SIGINT)
        assert (child.wait(120), child.stderr.read()) == (130, "")


def test_following_a_file_cut_anywhere_gives_what_reading_it_whole_does(tmp_path):
    (source,) = runs.write(tmp_path / "whole", runs.training(eval_every=5)).iterdir()
    content, run = source.read_bytes(), FollowedRun(tmp_path)
    expected = summarize(source)
    source.unlink()
    with (tmp_path / source.name).open("wb", buffering=0) as file:
        for start in range(0, len(content), 97):
            run.refresh()
            file.write(content[start : start + 97])
    assert run.refresh() == expected


def test_it_moves_on_to_a_later_run_and_finds_ranks_as_they_appear(tmp_path):
    run = FollowedRun(tmp_path)
    begin(tmp_path, run="first")
    assert run.refresh().run == "first"
    for rank in range(2):
        begin(tmp_path, 3, run="second", rank=rank, world_size=2, started=runs.header().started + 1)
        summary = run.refresh()
        assert (summary.run, len(summary.ranks), summary.steps.count) == ("second", rank + 1, 3)
    assert "2 running" in Screen().text(screen_lines(run, summary, Screen()))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's count of bytes read")
def test_a_refresh_reads_only_what_is_new(tmp_path):
    (path,) = runs.write(tmp_path, runs.unfinished(runs.training((runs.STEP,) * 20_000))).iterdir()
    run = FollowedRun(tmp_path)
    run.refresh()
    with path.open("a") as file:
        file.write('{"kind":"step","step":20001,"at":1}\n')
    before = psutil.Process().io_counters().read_chars
    assert run.refresh().steps.count == 20_001
    assert psutil.Process().io_counters().read_chars - before < 32_000 < path.stat().st_size / 100
