"""Saves and restores random state, so that a pass can be added or redone without a trace."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import paddle

from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase

_FEATURE = Phrase("running a pass again with the same random numbers")
# Paddle 2's `set_rng_state` fails if it is given a device.
_CPU_GENERATOR = PrivateName("paddle.base.core:default_cpu_generator", _FEATURE)
_PARALLEL_GENERATORS = PrivateName("paddle.distributed.fleet.meta_parallel:get_rng_state_tracker", _FEATURE)


class PaddleRandomState:
    """The generators of the CPU, of the current device and of tensor parallelism, as they are now.

    While a loader is running, restore only these: its thread draws from Python's and NumPy's for the batches to come.
    """

    def __init__(self) -> None:
        self._cpu = _CPU_GENERATOR().get_state()
        self._device = paddle.get_rng_state()
        self._parallel = {}
        tracker = _PARALLEL_GENERATORS()
        if tracker.states_:
            self._parallel = tracker.get_states_tracker()

    def restore(self) -> None:
        if self._parallel:
            _PARALLEL_GENERATORS().set_states_tracker(dict(self._parallel))  # it writes to what it is given
        _CPU_GENERATOR().set_state(self._cpu)
        paddle.set_rng_state(self._device)


class SharedRandomState:
    """The generators of Python and of NumPy, which a loader's thread uses too, as they are now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def has_advanced(self) -> bool:
        """Tell whether any thread has drawn since."""
        return random.getstate() != self._python or not all(map(np.array_equal, np.random.get_state(), self._numpy))


@contextlib.contextmanager
def preserved_paddle_random_state() -> Iterator[None]:
    """Put Paddle's generators back afterwards."""
    state = PaddleRandomState()
    try:
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def preserved_random_state() -> Iterator[None]:
    """Put the generators of Python, NumPy and Paddle back afterwards."""
    shared = SharedRandomState()
    try:
        with preserved_paddle_random_state():
            yield
    finally:
        shared.restore()
