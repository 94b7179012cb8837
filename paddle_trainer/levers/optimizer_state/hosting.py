"""Runs the optimizers whose state lives on the host.

Such an optimizer needs these hooks for as long as it lives, in any thread. So they are set when the first state
leaves, and stay. They pass any other optimizer by.
"""

import functools
import math
from contextvars import ContextVar
from typing import Any

from paddle_trainer.compat import optimizer_state as state
from paddle_trainer.compat.device import is_on_host
from paddle_trainer.compat.optimizers import OptimizerHooks
from paddle_trainer.compat.patching import EveryThreadSubscriber
from paddle_trainer.compat.storage import bytes_of, second_handle
from paddle_trainer.levers.optimizer_state.pieces import check_host_room, float32_on_host, move_to_device, move_to_host
from paddle_trainer.levers.optimizer_state.update import Update, piece_bytes_of
from paddle_trainer.protocols import Call, Optimizer, Tensor

_MARK = "keeps_state_on_host"  # an attribute, so that a copy of the optimizer has it too
_running: ContextVar[Update | None] = ContextVar("running", default=None)


def is_hosted(optimizer: Optimizer) -> bool:
    return _MARK in vars(optimizer)


def host(optimizer: Optimizer) -> int:
    """Keep this optimizer's state on the host from now on. Return the bytes that have just left the device."""
    set_hooks().follow(type(optimizer))
    vars(optimizer)[_MARK] = True
    tensors = filter(state.can_move, state.made_state(optimizer) + state.loaded_state(optimizer))
    leaving = [tensor for tensor in tensors if not is_on_host(tensor)]
    for tensor in leaving:
        move_to_host(tensor)
    return sum(map(bytes_of, leaving))


def is_updating() -> bool:
    return _running.get() is not None


@functools.cache
def set_hooks() -> OptimizerHooks:
    subscriber = EveryThreadSubscriber(role=None)
    state.ADD_ACCUMULATOR.add(subscriber, _add_accumulator)
    state.ADD_MASTER_WEIGHT.add(subscriber, _add_master_weight)
    state.SET_STATE.add(subscriber, set_state)
    state.APPLY_GRADIENTS.add(subscriber, apply_gradients)
    state.UPDATE_PARAMETERS.add(subscriber, _update_parameters)
    state.SYNCHRONISE_STATE.add(subscriber, _synchronise_state)
    return OptimizerHooks(subscriber, {state.UPDATE_PARAMETER: _update_parameter})


def _needs_us(optimizer: Optimizer) -> bool:
    return is_hosted(optimizer) and state.computes_on_device()


# Making and loading the state


def _add_accumulator(call: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> object:
    arguments = state.accumulator_arguments(args, kwargs)
    count = math.prod(arguments.get("shape") or arguments["param"].shape)
    if not _needs_us(optimizer) or count <= 1 or not arguments["param"].is_dense():
        return call(optimizer, *args, **kwargs)
    check_host_room(4 * count)
    tensor = call(optimizer, **arguments | {"device": "cpu"})
    move_to_host(tensor)
    return tensor


def _add_master_weight(call: Call, optimizer: Optimizer, parameter: Tensor) -> object:
    if _needs_us(optimizer) and parameter.name not in state.master_weights(optimizer) and state.can_move(parameter):
        state.set_master_weight(optimizer, parameter, float32_on_host(parameter, piece_bytes_of(optimizer)))
    return call(optimizer, parameter)


def set_state(call: Call, optimizer: Optimizer, state_dict: dict[str, object]) -> None:
    if _needs_us(optimizer):
        _set_hosted_state(call, optimizer, state_dict)
    else:
        call(optimizer, state_dict)


def _set_hosted_state(call: Call, optimizer: Optimizer, state_dict: dict[str, object]) -> None:
    """Paddle writes an array to wherever new tensors go."""
    made = state.made_state(optimizer)
    counters = [tensor for tensor in made if not (state.can_move(tensor) or is_on_host(tensor))]
    with state.tensors_made_on_host():
        call(optimizer, state_dict)
    for tensor in counters:
        move_to_device(tensor)
    host(optimizer)


# Updates


def apply_gradients(call: Call, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
    return _in_update(optimizer, state.gradients_in(args, kwargs), lambda: call(optimizer, *args, **kwargs))


def _update_parameters(call: Call, optimizer: Optimizer, gradients: object, *args: object, **kwargs: object) -> object:
    update = _update_of(optimizer)
    if update:
        update.pairs = state.pairs_in(gradients)
    return _in_update(optimizer, gradients, lambda: call(optimizer, gradients, *args, **kwargs))


def _update_parameter(call: Call, optimizer: Optimizer, block: object, param_and_grad: object) -> object:
    def run() -> object:
        update = _update_of(optimizer)
        if update:
            return update.update_parameter(call, block, param_and_grad)
        return call(optimizer, block, param_and_grad)

    return _in_update(optimizer, [state.pair_in(param_and_grad)], run)


def _update_of(optimizer: Optimizer) -> Update | None:
    update = _running.get()
    if update and update.optimizer is optimizer:
        return update
    return None


def _in_update(optimizer: Optimizer, gradients: object, run: Call) -> object:
    """Open an update, unless an outer call has. A program may enter at any depth."""
    if _update_of(optimizer) or not _needs_us(optimizer):
        return run()
    update = Update(optimizer, gradients)
    token = _running.set(update)
    try:
        with update.running():
            return run()
    finally:
        _running.reset(token)


def _synchronise_state(call: Call, wrapper: object, tensor: Tensor, *args: object, **kwargs: object) -> None:
    """A collective takes only what is on the device."""
    if not (is_on_host(tensor) and state.computes_on_device()):
        call(wrapper, tensor, *args, **kwargs)
        return
    copy = second_handle(tensor)
    move_to_device(copy)
    call(wrapper, copy, *args, **kwargs)
    second_handle(tensor).copy_(copy, True)
