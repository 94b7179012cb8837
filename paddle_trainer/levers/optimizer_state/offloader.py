"""Keeps the state of any program's optimizers on the host, once it must leave the device.

Paddle's own kernels make each update on the device, so the weights are bit-identical. The state keeps its tensor
objects, of which only the memory moves, so checkpoints are the stock ones.

Between updates the device holds no state, but for counters of one element. During an update it holds the weights, the
gradients, and the larger of these:

- `sizes.PIECES_AT_ONCE` pieces of `sizes.piece_bytes(bytes of the largest parameter)`. That is at most the size of that
  parameter, and at most 96 MiB, but 768 KiB for a model with only small ones.
- All the state of one parameter whose update is not elementwise: with Lamb, ASGD, a sparse gradient, or a subclass that
  reads the state itself. `compat.optimizer_state.is_elementwise` tells.

To that come a kernel's workspace and, with `ClipGradByValue`, `ClipGradByNorm` or a regulariser, up to three copies of
one gradient, where Paddle alone would copy them all. `ClipGradByGlobalNorm` works in place. State is made and loaded
on the host, apart from the master weights that sharding stages 2 and 3 make when they wrap the model.
"""

import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Sequence

from paddle_trainer.compat import optimizer_state as state
from paddle_trainer.compat.device import current_device, is_on_host
from paddle_trainer.compat.optimizers import OptimizerHooks, innermost, parameters_of, state_sizes
from paddle_trainer.compat.patching import Subscriber
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.language import tr
from paddle_trainer.levers.optimizer_state import hosting
from paddle_trainer.levers.optimizer_state.loading import StateLoader
from paddle_trainer.levers.optimizer_state.pieces import move_to_device, traffic
from paddle_trainer.levers.optimizer_state.sizes import ADAM_BYTES
from paddle_trainer.log import logger
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call, Optimizer, Tensor


class StateOffloader:
    """Follows optimizers, and moves their state to the host when told to.

    `must_leave` is asked before so many bytes of state would be made on the device, or loaded onto it. They include
    the copy of the gradients that the update would make. Once it has said yes, or `move_out` has been called, all state
    lives on the host.
    """

    def __init__(self, must_leave: Callable[[int], bool]) -> None:
        self.is_on = False
        self._must_leave = must_leave
        # Each with the names of the parameters whose state has been asked about.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, set[str]] = weakref.WeakKeyDictionary()
        self._hooks: OptimizerHooks | None = None
        self._has_decided = False  # where the state that is now being made goes
        self._taken = traffic.bytes, traffic.nanoseconds
        self._logged: set[str] = set()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow each optimizer that this thread makes, loads or steps. State that has left stays on the host after."""
        with contextlib.closing(Subscriber(role=None)) as subscriber:
            self._hooks = OptimizerHooks(subscriber, {"__init__": self._on_init, state.MAKE_STATE: self._on_making})
            state.APPLY_GRADIENTS.add(subscriber, self._on_update)
            state.SET_STATE.add(subscriber, self._on_setting)
            StateLoader(subscriber, self.is_leaving_before)
            try:
                yield
            finally:
                self._hooks = None

    def follow(self, optimizer: Optimizer) -> None:
        """Follow one that was made earlier, so that `move_out` knows of it before its first step."""
        for each in (optimizer, innermost(optimizer)):
            if state.is_paddles(each) and each not in self._optimizers:
                self._optimizers[each] = set()
                if self._hooks:
                    self._hooks.follow(type(each))

    def move_out(self) -> bool:
        """Move all state to the host, for good, and return whether any has left the device."""
        if hosting.is_updating() or not state.computes_on_device():
            return False
        self.is_on = True
        return sum(map(self._host, list(self._optimizers))) > 0

    def is_leaving_before(self, size: int) -> bool:
        """Tell whether so many more bytes of state belong on the host. If so, all other state goes there too."""
        if not self.is_on and size and self._must_leave(size):
            self.move_out()
        return self.is_on

    def take_moved(self) -> tuple[int, int]:
        """Return the bytes that have visited the device since the last call, and the nanoseconds of their copies."""
        earlier, self._taken = self._taken, (traffic.bytes, traffic.nanoseconds)
        return self._taken[0] - earlier[0], self._taken[1] - earlier[1]

    # What the program does

    def _on_init(self, call: Call, optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        call(optimizer, *args, **kwargs)
        self.follow(optimizer)
        if self.is_on:  # one with a step all of its own is not heard of again
            self._warn_if_staying(optimizer)

    def _on_update(self, call: Call, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        """Decide before the clip, which may copy every gradient."""
        gradients = state.gradients_in(args, kwargs)
        if isinstance(gradients, dict):  # the other groups will follow
            parameters = parameters_of(optimizer)
        else:
            parameters = [parameter for parameter, _ in state.pairs_in(gradients)]
        with self._deciding(optimizer, parameters, gradients):
            return hosting.apply_gradients(call, optimizer, *args, **kwargs)  # `call` may be older than its hooks

    def _on_making(self, call: Call, optimizer: Optimizer, block: object, parameters: object) -> object:
        """Some loaders of checkpoints make the state themselves."""
        if self._has_decided:
            return call(optimizer, block, parameters)
        with self._deciding(optimizer, list(tensors_in(parameters)), None):
            return call(optimizer, block, parameters)

    def _on_setting(self, call: Call, optimizer: Optimizer, state_dict: dict[str, object]) -> None:
        self.follow(optimizer)
        if self.is_on:
            self._host(optimizer)
        hosting.set_state(call, optimizer, state_dict)
        if self.is_on and state.trains_on_device(optimizer) and not hosting.is_hosted(optimizer):
            for master in state.master_weights(optimizer).values():  # Paddle keeps these where they were loaded to
                move_to_device(master)

    @contextlib.contextmanager
    def _deciding(self, optimizer: Optimizer, parameters: Sequence[Tensor], gradients: object) -> Iterator[None]:
        had_decided, self._has_decided = self._has_decided, True
        try:
            if state.is_paddles(optimizer) and state.computes_on_device() and not hosting.is_hosted(optimizer):
                self._before_state_of(optimizer, parameters, gradients)
            yield
        finally:
            self._has_decided = had_decided

    def _before_state_of(self, optimizer: Optimizer, parameters: Sequence[Tensor], gradients: object) -> None:
        self.follow(optimizer)
        seen = self._optimizers[optimizer]
        new = [parameter for parameter in parameters if parameter.name not in seen and not parameter.stop_gradient]
        seen.update(parameter.name for parameter in new)
        if new and not self.is_on:
            size = bytes_to_come(optimizer, new)
            if state.copies_gradients(optimizer, gradients):
                size += sum(map(bytes_of, new))
            self.is_leaving_before(size)
        if self.is_on:
            self._host(optimizer)

    # Moving

    def _warn_if_staying(self, optimizer: Optimizer) -> bool:
        reason = state.why_state_stays(optimizer)
        if reason:
            message = tr(
                "The state of {name} stays on the device: {reason}.", name=type(optimizer).__name__, reason=reason
            )
            self._log_once(logging.WARNING, message)
        return bool(reason)

    def _host(self, optimizer: Optimizer) -> int:
        if not state.trains_on_device(optimizer) or self._warn_if_staying(optimizer):
            return 0
        self._log_once(
            logging.INFO, tr("The optimizer's state lives on the host, and visits the device in each update.")
        )
        return hosting.host(optimizer)

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.log(level, "%s", message)


def bytes_to_come(optimizer: Optimizer, parameters: Sequence[Tensor], shards: int = 1) -> int:
    """Count the state that these parameters will add to each of `shards` devices. Loaded state only changes hands."""
    parameters = [parameter for parameter in parameters if not state.accumulators_of(optimizer, parameter)]
    if state.makes_state_in_known_code(optimizer):
        size = sum(state_sizes(optimizer, parameters, is_cuda=current_device().is_cuda))
    else:
        size = ADAM_BYTES * sum(math.prod(parameter.shape) for parameter in parameters)
    loaded = sum(bytes_of(tensor) for tensor in state.loaded_state(optimizer) if not is_on_host(tensor))
    return max(size // shards - loaded, 0)
