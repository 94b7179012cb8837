"""Each odd program does under `paddle-trainer run` what it does under `python`, and its trace says how it ended."""

import os
import re
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.log import RAISE_FAULTS
from tests.commands.odd_programs import PROGRAMS, Program
from tests.support.isolation import REPOSITORY, TIMEOUT_SECONDS
from tests.support.programs import run_python

PYTHON = shlex.quote(sys.executable)
PADDLES_TIME_AND_PIDS = re.compile(r"\[(TimeInfo|SignalInfo): .*")  # in its message about SIGTERM
# The others take some seconds each, and are left to the slow tests.
QUICK = ("joins every thread", "closes descriptors and opens four files", "exits after it has caught an OOM")


class Outcome(NamedTuple):
    status: int
    output: str
    files: dict


def run_in(folder, program, python):
    folder.mkdir()
    (folder / "job.py").write_text(program.source)
    settings = {"PYTHONPATH": str(REPOSITORY), "PYTHONDONTWRITEBYTECODE": "1", RAISE_FAULTS: "", "PYTHONUNBUFFERED": ""}
    done = subprocess.run(
        ["env", "--default-signal", "bash", "-c", program.command.format(python=python, bare=PYTHON)],
        cwd=folder,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    return Outcome(done.returncode, PADDLES_TIME_AND_PIDS.sub("", done.stdout), files), done.stderr


def count_tracebacks(errors):
    return sum(line.startswith("Traceback") for line in errors.splitlines())


def traced_into(folder):
    return f"{PYTHON} -m paddle_trainer run --trace-dir {shlex.quote(str(folder))}"


def ending_of(trace):
    summary = summarize(trace)
    facts = (summary.status, summary.error, summary.exit_status, summary.signal)
    return " ".join(str(fact) for fact in facts if fact)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PROGRAMS]
)
def test_a_program_has_the_same_output_status_and_files(tmp_path, name):
    program = PROGRAMS[name]
    plain, plain_errors = run_in(tmp_path / "plain", program, PYTHON)
    if plain_errors.startswith("unshare:"):
        pytest.skip("it takes the right to make a namespace")
    assert (plain.status == 0) == (program.ending == "finished"), plain_errors
    ours, errors = run_in(tmp_path / "ours", program, traced_into(tmp_path / "trace"))

    assert ours == plain, errors
    assert count_tracebacks(errors) == count_tracebacks(plain_errors) and "Tracing failed" not in errors, errors
    assert {ending_of(trace) for trace in (tmp_path / "trace").glob("*.jsonl")} == {program.ending}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "os._exit(0)", "1 / 0"])
def test_the_peak_that_the_parent_is_told_stays_true(tmp_path, ending):
    """`/usr/bin/time` prints what `wait4` tells it."""
    (tmp_path / "job.py").write_text(Program(f"train()\nlen(b'x' * (1 << 30))\ntrain()\n{ending}").source)
    measure = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss << 10)"
    done = run_python("-c", measure, sys.executable, "-m", "paddle_trainer", "run", "job.py", cwd=tmp_path)
    told = int(done.stdout.splitlines()[-1])
    assert told > 1 << 30 and told == pytest.approx(summarize(tmp_path).peak.rss_bytes, abs=16 << 20)
