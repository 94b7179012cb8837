"""A worker's bus error, in a process that has a small /dev/shm of its own."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.session import loops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has loader workers")

NEW_MOUNTS, RECURSIVE_AND_PRIVATE = 0x20000, 0x4000 | 0x40000
ROWS, WORKERS = 4, 2


def mount_shared_memory(size):
    """For this process and its children alone, as `docker run --shm-size` does."""
    libc = ctypes.CDLL(None)
    if libc.unshare(NEW_MOUNTS) or libc.mount(b"none", b"/", None, RECURSIVE_AND_PRIVATE, None):
        pytest.skip("needs the right to make a mount namespace")
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, f"size={size}".encode()) == 0


class Photos(paddle.io.Dataset):
    """Each is 1 MiB."""

    def __init__(self, failing=None):
        self.failing = failing

    def __len__(self):
        return 8 * ROWS

    def __getitem__(self, index):
        if index == self.failing:
            os.kill(os.getpid(), signal.SIGBUS)
        return {"image": np.ones((256, 1024), "float32")}


def train(size, failing=None):
    """Also gives the most that /dev/shm was seen to hold. The steps are slow, so that the workers get ahead."""
    from paddle_trainer import Tracer

    mount_shared_memory(size)
    model, most = paddle.nn.Linear(1024, 1), 0
    optimizer = loops.adam(model)
    with contextlib.suppress(SystemError, RuntimeError), Tracer():
        for batch in paddle.io.DataLoader(Photos(failing), batch_size=ROWS, num_workers=WORKERS):
            loops.update(optimizer, model(batch["image"]).mean())
            time.sleep(0.1)
            most = max(most, shutil.disk_usage("/dev/shm").used)
    return summarize("trace"), most


def test_a_bus_error_gives_what_the_batches_need_and_a_size_that_finishes_the_run(isolated):
    summary, _ = isolated(train, "3m")  # not even the first batch arrives
    found = finding(summary, "killed")
    assert "(/dev/shm) has 3.0 MiB" in found.message and "of 4.0 MiB each" in found.message
    [size] = re.findall(r"--shm-size=(\w+)", found.remedies[0].text)

    after, most = isolated(train, size)
    assert (after.status, after.steps.count) == ("finished", 8)
    # The loop holds one batch more for a moment, as it takes the next.
    assert found.evidence["shm_needed_bytes"] == pytest.approx(most + ROWS * MIB, rel=0.01)


def test_shared_memory_that_has_room_is_not_blamed(isolated):
    summary, _ = isolated(train, "512m", failing=5 * ROWS)
    found = finding(summary, "killed")
    assert "That fits" in found.message and "shm" not in found.advice
