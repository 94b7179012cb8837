"""The commands and `Tracer`, in real processes that meet Windows's rules. `support/like_windows.py` lists those."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.commands.doctor.missing import MISSING_BY_PLATFORM
from paddle_trainer.units import MIB
from tests.support import like_windows
from tests.support.isolation import REPOSITORY, TIMEOUT_SECONDS
from tests.support.programs import quickly, write_distribution

OURS = ("-m", "paddle_trainer")
LOOP = f"""
{quickly("import hashlib, os, sys, paddle")}
def train(depth=2, rows=8, steps=4, in_step=lambda step: None):
    paddle.seed(0)
    blocks = [paddle.nn.Sequential(paddle.nn.Linear(64, 64), paddle.nn.Tanh()) for _ in range(depth)]
    model = paddle.nn.Sequential(*blocks)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for step in range(1, steps + 1):
        loss = model(paddle.randn([rows, 64])).mean()
        in_step(step)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    return hashlib.sha1(b"".join(each.numpy().tobytes() for each in model.parameters())).hexdigest()
"""


class Windows:
    """Starts Python in the folder of a user with a Chinese name and a space in it. Each command has its own console."""

    def __init__(self, folder):
        self.home = folder / "张 三"
        self.home.mkdir()
        self.environment = like_windows.environment(folder / "rules")
        self.started = []

    def write(self, name, text):
        (self.home / name).write_text(text, encoding="utf-8")

    def start(self, *arguments, **variables):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"cwd": self.home, "env": self.environment | variables, "encoding": "gbk", "start_new_session": True}
        self.started.append(subprocess.Popen([sys.executable, *arguments], **streams, **options))
        return self.started[-1]

    def run(self, *arguments, **variables):
        return finish(self.start(*arguments, **variables))


def finish(process):
    output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


@pytest.fixture
def windows(tmp_path):
    system = Windows(tmp_path)
    yield system
    for process in system.started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def test_a_run_is_traced_watched_summarized_and_reported(windows):
    windows.write("训练.py", LOOP + "train(in_step=lambda step: step == 3 and input('waiting\\n'))")
    job = windows.start(*OURS, "run", "训练.py", **{like_windows.LEFT_TO_COMMIT: str(2048 * MIB)})
    job.stdout.readline()
    watch = windows.start(*OURS, "watch", "trace")
    assert "step 2" in watch.stdout.readline()
    job.stdin.write("\n")
    finished = finish(job)

    assert finished.returncode == 0, finished.stderr
    assert finished.stderr.endswith(f'To read it: paddle-trainer summary "{windows.home / "trace"}"\n')
    assert finish(watch).returncode == 0
    [trace] = (windows.home / "trace").iterdir()
    assert b"\r" not in trace.read_bytes()

    figures = json.loads(windows.run(*OURS, "summary", "--json", "trace").stdout)
    assert (figures["status"], figures["steps"]["count"]) == ("finished", 4)
    assert figures["sources"]["process"] == "sampled"
    room = figures["headroom"][0]
    assert room["kind"] == "commit" and room["free_bytes"] == pytest.approx(2048 * MIB, rel=0.1)
    assert "commit limit" in windows.run(*OURS, "summary", "trace").stdout
    (windows.home / "page.html").touch()
    assert windows.run(*OURS, "report", "trace", "-o", "page.html").returncode == 0
    assert "训练.py" in (windows.home / "page.html").read_text(encoding="utf-8")


TRACER_AND_BUDGET = """
from paddle_trainer import MemoryBudget, Tracer
from paddle_trainer.host.limits import host_limits
expected = train(depth=40, rows=16384, steps=1)  # its activations take 160 MiB
assert host_limits()[0].kind == "job_object"
with Tracer("trace"), MemoryBudget("100%"):
    assert train(depth=40, rows=16384, steps=1) == expected
"""


def test_a_tracer_and_a_budget_keep_to_a_job_objects_limit(windows):
    windows.write("job.py", LOOP + TRACER_AND_BUDGET)
    # Windows's heap gives large blocks back at once.
    finished = windows.run("job.py", MALLOC_MMAP_THRESHOLD_="65536", **{like_windows.LEFT_IN_JOB: str(150 * MIB)})
    assert finished.returncode == 0, finished.stderr
    assert "job object's limit" in finished.stdout + finished.stderr
    summary = summarize(windows.home / "trace")
    assert summary.status == "finished" and summary.offload.activation_bytes > 20 * MIB
    assert summary.headroom[0].kind == "job_object" and summary.headroom[0].free_bytes > 0


SERVICE = """
import multiprocessing, threading, time
from pathlib import Path

def serve():
    import numpy as np, paddle
    from paddle_trainer.analysis.summary import summarize
    suffix = "pdmodel" if paddle.__version__ < "3" else "json"
    paddle.jit.save(paddle.nn.Linear(4, 2), "det/inference", [paddle.static.InputSpec([None, 4], name="rows")])
    predictor = paddle.inference.create_predictor(
        paddle.inference.Config(f"det/inference.{suffix}", "det/inference.pdiparams")
    )

    def predict(rows):
        predictor.get_input_handle("rows").copy_from_cpu(np.ones((rows, 4), "float32"))
        predictor.run()

    def wait_for(calls):
        while summarize("trace").calls < calls:
            time.sleep(0.05)

    predict(1)
    wait_for(1)
    with next(Path("trace").glob("*.calls")).open():  # as a reader does, so that it cannot be replaced
        thread = threading.Thread(target=predict, args=[9])
        thread.start()
        thread.join()
        time.sleep(1)
        assert summarize("trace").calls == 1
    wait_for(2)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=serve)
    worker.start()
    worker.join()
    raise SystemExit(worker.exitcode)
"""


def test_a_spawned_service_is_read_while_it_runs(windows):
    windows.write("service.py", SERVICE)
    finished = windows.run(*OURS, "run", "service.py")
    assert finished.returncode == 0, finished.stderr
    summary = summarize(windows.home / "trace")
    [predictor] = summary.predictors
    assert (summary.status, predictor.name, predictor.calls, predictor.distinct_shapes) == ("finished", "det", 2, 2)


def test_a_crash_is_named_and_its_status_fits_sys_exit(windows):
    windows.write("job.py", "import ctypes; ctypes.string_at(0)")
    finished = windows.run("-c", "from paddle_trainer.cli import main; print(main(['run', 'job.py']))")
    assert "the program crashed with 0xC0000005 (access violation)" in finished.stderr
    assert finished.stdout == "-1073741819\n"


SAVES_AFTER_CTRL_C = """
import sys, time
try:
    print(flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.6)  # `subprocess.call` would wait for 0.25 s
    print("saved")
    sys.exit(7)
"""


def test_after_ctrl_c_the_program_takes_its_time(windows):
    windows.write("job.py", SAVES_AFTER_CTRL_C)
    job = windows.start(*OURS, "run", "job.py")
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGINT)  # a console tells all of its processes
    finished = finish(job)
    assert (finished.returncode, finished.stdout) == (7, "saved\n")
    assert "Traceback" not in finished.stderr


def test_to_kill_run_is_to_kill_the_program(windows):
    windows.write(
        "job.py", "import os, time; time.sleep(0.3); print(os.getpid(), flush=True); time.sleep(20); print(1)"
    )
    job = windows.start(*OURS, "run", "job.py")
    assert psutil.Process(int(job.stdout.readline())).ppid() == job.pid
    job.kill()
    assert finish(job).stdout == ""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train", "#!/no/such/python\nprint('ran')"),
        ("train.sh", "#!/no/such/bash\necho ran"),
        ("train.BAT", "#!/bin/sh\necho ran"),  # Windows would hand it to cmd.exe
    ],
)
def test_a_script_is_known_by_its_suffix(windows, name, text):
    windows.write(name, text)
    (windows.home / name).chmod(0o755)
    assert windows.run(*OURS, "run", name).stdout == "ran\n"


def test_a_program_that_does_not_start_gets_a_line_and_leaves_nothing(windows, tmp_path):
    windows.write("broken.exe", "MZ")
    (tmp_path / "temporary").mkdir()
    finished = windows.run(*OURS, "run", "broken.exe", TMPDIR=str(tmp_path / "temporary"))
    assert finished.returncode == 2 and "cannot open 'broken.exe'" in finished.stderr
    assert not list((tmp_path / "temporary").iterdir())


def test_only_the_outermost_run_speaks_and_a_torn_ledger_does_not_stop_it(windows):
    notes = 'ason", "torn"]\n["reason", "whole"]\n'
    windows.write("note.py", f"import os; open(os.environ['PADDLE_TRAINER_LEDGER'], 'a').write({notes!r})")
    inner = [sys.executable, *OURS, "run", "note.py"]
    windows.write("job.py", f"import subprocess, sys; subprocess.run({inner}); print('last', file=sys.stderr)")
    assert windows.run(*OURS, "run", "job.py").stderr == "last\npaddle-trainer: nothing was traced: whole.\n"


def test_doctor_says_what_is_missing_and_explains_a_crash(windows, tmp_path):
    crash = r"import os; os.write(2, '😀'.encode() + b'\xff'); os.kill(os.getpid(), 4)"
    write_distribution(tmp_path / "rules", "paddlepaddle", "3.3.1", paddle=crash)
    finished = windows.run(*OURS, "doctor")
    assert finished.returncode == 1 and not finished.stderr
    missing = finished.stdout.partition("Missing on this system\n")[2].partition("\n\n")[0]
    assert re.findall(r"^  (\S.*?)  ", missing, re.MULTILINE) == list(map(str, MISSING_BY_PLATFORM["win32"]))
    assert "the process crashed with 0xC000001D (illegal instruction)" in finished.stdout


@pytest.mark.parametrize("platform", MISSING_BY_PLATFORM)
def test_the_manual_lists_what_doctor_does(platform):
    manual = (REPOSITORY / "docs/install.md").read_text(encoding="utf-8").lower()
    assert [
        feature for feature in map(str, MISSING_BY_PLATFORM[platform]) if f"| {feature.lower()} |" not in manual
    ] == []
