"""Saves and restores random state, so that a pass can be added or redone without a trace."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker


class PaddleRandomState:
    """The generators of the CPU, of the current device and of tensor parallelism, as they are now.

    While a loader is running, restore only these: its thread draws from Python's and NumPy's for the batches to come.
    """

    def __init__(self) -> None:
        self._cpu = core.default_cpu_generator().get_state()
        self._device = paddle.get_rng_state()
        tracker = get_rng_state_tracker()
        self._tracked = tracker.get_states_tracker() if tracker.states_ else None

    def restore(self) -> None:
        if self._tracked:
            get_rng_state_tracker().set_states_tracker(dict(self._tracked))  # it writes to what it is given
        core.default_cpu_generator().set_state(self._cpu)  # Paddle 2's set_rng_state fails if given a device
        paddle.set_rng_state(self._device)


class SharedRandomState:
    """The generators of Python and of NumPy, which a loader's thread uses too."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def is_past(self) -> bool:
        """Whether any thread has drawn since."""
        return random.getstate() != self._python or not all(map(np.array_equal, np.random.get_state(), self._numpy))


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
    shared = SharedRandomState()
    try:
        with preserved_paddle_random_state():
            yield
    finally:
        shared.restore()
