"""Saves and restores random state, so that a pass can be added or redone without a trace."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import paddle
from paddle.base import core


class PaddleRandomState:
    """The generators of the CPU and of the current device, as they are now.

    While a loader is running, restore only these: its thread draws from Python's and NumPy's for the batches to come.
    """

    def __init__(self) -> None:
        self._cpu = core.default_cpu_generator().get_state()
        self._device = paddle.get_rng_state()

    def restore(self) -> None:
        core.default_cpu_generator().set_state(self._cpu)  # Paddle 2's set_rng_state fails if given a device
        paddle.set_rng_state(self._device)


@contextlib.contextmanager
def preserved_paddle_random_state() -> Iterator[None]:
    state = PaddleRandomState()
    try:
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    """Whatever is drawn inside, from Python, NumPy or Paddle, is drawn again afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with preserved_paddle_random_state():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
