"""Fresh processes that do not pay for importing Paddle: the tests' side of `fork_server.py`.

Use them through the fixtures in `tests/conftest.py`. To test a sudden death:

    child = start_child(train_for_ever, tmp_path)
    child.wait_for_output("step 3")
    child.send_signal(signal.SIGKILL)
    assert child.wait() == -signal.SIGKILL
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pipe
from pathlib import Path

import pytest

from tests.support.device import set_device_capacity

__all__ = ["REPOSITORY", "Child", "ChildError", "ForkServer", "set_device_capacity"]

REPOSITORY = Path(__file__).parents[2]
TIMEOUT_SECONDS = 180
POLL_SECONDS = 0.01


class ChildError(Exception):
    """A child died, or raised. As the cause of the child's own exception, it holds the child's traceback."""


class Child:
    """A running function. When it ends, so does everything that it started, loader workers included."""

    def __init__(self, server, pid, folder):
        self.pid = pid
        self._server = server
        self._folder = folder
        self._status = None
        self._status_file = str(folder / "status")

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    def poll(self):
        """The exit status as `subprocess` gives it (minus the number of a fatal signal), or None while running."""
        if self._status is None and os.access(self._status_file, os.F_OK):
            self._status = int(Path(self._status_file).read_text())
        if self._status is None:
            self._server.check_alive()
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # It has ended since.
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.wait()

    def wait(self, timeout=TIMEOUT_SECONDS):
        """Wait for the end, and return the exit status."""
        self.wait_until(lambda: self.poll() is not None, timeout)
        return self._status

    def wait_for_output(self, text, timeout=TIMEOUT_SECONDS):
        self.wait_until(lambda: text in self.output, timeout)

    def wait_until(self, condition, timeout=TIMEOUT_SECONDS):
        """Wait for `condition()`. Fails if the child ends first; kills it and fails if the time runs out."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.poll() is not None and not condition():
                raise ChildError(f"the child ended early, with status {self._status}:\n{self.output}")
            if time.monotonic() > deadline:
                self.send_signal(signal.SIGKILL)
                raise TimeoutError(f"the child was killed after {timeout} s:\n{self.output}")
            time.sleep(POLL_SECONDS)

    def result(self, timeout=TIMEOUT_SECONDS):
        """Wait for the end, pass the output on, and return what the function returned or raise what it raised."""
        __tracebackhide__ = True
        status = self.wait(timeout)
        sys.stdout.write(self.stdout)
        sys.stderr.write(self.stderr)
        outcome = self._folder / "outcome"
        if not outcome.exists():
            raise ChildError(f"the child died with status {status}:\n{self.stderr[-4000:]}")
        kind, value, trace = pickle.loads(outcome.read_bytes())
        if kind == "returned":
            return value
        if kind == "skipped":
            pytest.skip(value)
        if value is None:
            raise ChildError(f"\n{trace}")
        raise value from ChildError(f"\n{trace}")


class ForkServer:
    """A process that has imported the stack and computed nothing. It forks a `Child` for each function.

    `imports` is a key of `fork_server.IMPORTS`.
    """

    def __init__(self, folder, device, environment=None, imports="trainer"):
        self._folder = folder
        self._environment = environment or {}
        self._connection, theirs = Pipe()
        with theirs, (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.fork_server", str(theirs.fileno()), device, imports],
                cwd=REPOSITORY,
                env=os.environ | self._environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()
        self._process.wait()

    def check_alive(self):
        if self._process.poll() is not None:
            raise self._death()

    def _death(self):
        return ChildError(f"the fork server died:\n{(self._folder / 'log').read_text()}")

    def _fork(self, *request):
        try:
            self._connection.send(request)
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None

    @contextlib.contextmanager
    def children(self, working_dir):
        """Give a function `start(fn, *args, **kwargs) -> Child`, and afterwards end every child that it started."""
        with contextlib.ExitStack() as cleanup:

            def start(function, /, *args, **kwargs):
                folder = Path(tempfile.mkdtemp(dir=self._folder))
                (folder / "call").write_bytes(pickle.dumps((function, args, kwargs)))
                (folder / "stdout").touch()
                (folder / "stderr").touch()
                child = Child(self, self._fork(folder, working_dir, os.environ | self._environment), folder)
                cleanup.callback(child.kill)
                return child

            yield start
