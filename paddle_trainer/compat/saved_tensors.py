"""Takes over the tensors that operators save for backward."""

import contextlib
from collections.abc import Iterator

import paddle
from paddle.base import core
from paddle.base.framework import EagerParamBase

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.protocols import Call

_register: Call = core.eager.register_saved_tensors_hooks
_reset: Call = core.eager.reset_saved_tensors_hooks
_pairs: list[tuple[Call, Call]] = []  # of pack and unpack hooks, the innermost last


def are_taken_over() -> bool:
    return bool(_pairs)


@contextlib.contextmanager
def taken_over(pack: Call, unpack: Call) -> Iterator[None]:
    _push(pack, unpack)
    try:
        yield
    finally:
        _pop()


@contextlib.contextmanager
def nestable() -> Iterator[None]:
    """Paddle allows one pair of hooks at a time, and upstream's recompute has a pair too."""
    with (
        intercepted(core.eager, "register_saved_tensors_hooks", lambda _, pack, unpack: _push(pack, unpack)),
        intercepted(core.eager, "reset_saved_tensors_hooks", lambda _: _pop()),
    ):
        yield


def _push(pack: Call, unpack: Call) -> None:
    if _pairs:
        _reset()
    _register(pack, unpack)
    _pairs.append((pack, unpack))


def _pop() -> None:
    _pairs.pop()
    _reset()
    if _pairs:
        _register(*_pairs[-1])


def alias(tensor: paddle.Tensor) -> paddle.Tensor:
    """The same memory, outside any graph. Paddle 2 takes the memory away from what an unpack hook returns.

    A PyLayer gets back the parameter that it saved, since it may use its attributes.
    """
    if isinstance(tensor, EagerParamBase):
        return tensor
    made = paddle.Tensor()
    made.get_tensor()._share_data_with(tensor.get_tensor())
    made.stop_gradient = tensor.stop_gradient
    return made
