"""The file of offloaded activations, in a program that closes descriptors."""

import os
from pathlib import Path

import paddle
import pytest


def close_and_reuse(highest):
    from paddle_trainer.levers.offload.stores import FileStore

    store, saved, fetched = FileStore(Path()), paddle.arange(64, dtype="float32"), paddle.zeros([64])
    fetch = store.put(saved).fetch
    number = store._own_file.number
    os.closerange(3, highest)
    own = os.open("own", os.O_RDWR | os.O_CREAT)
    if number < highest:
        os.dup2(own, number)
    store.put(saved)
    fetch(fetched)
    return fetched.tolist()


def test_it_outlives_the_usual_range(isolated, tmp_path):
    assert isolated(close_and_reuse, 64) == list(range(64))
    assert (tmp_path / "own").read_bytes() == b""


def test_if_it_is_closed_the_programs_file_is_left_alone(isolated, tmp_path):
    with pytest.raises(RuntimeError, match="has closed the descriptor"):
        isolated(close_and_reuse, 4096)
    assert (tmp_path / "own").read_bytes() == b""
