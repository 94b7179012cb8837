"""Takes over the tensors that operators and PyLayers save for backward."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import paddle
from paddle.autograd import PyLayerContext
from paddle.base import core
from paddle.base.framework import EagerParamBase

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.storage import storage_of
from paddle_trainer.protocols import Call


class _Hooks(NamedTuple):
    pack: Call
    unpack: Call
    only_store: bool = False  # they give back what they were given, and run nothing again


_LEAVES_THE_MEMORY = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)  # with what is unpacked
_register: Call = core.eager.register_saved_tensors_hooks
_reset: Call = core.eager.reset_saved_tensors_hooks
_stack: list[_Hooks] = []  # the innermost last


def are_taken_over() -> bool:
    """As they are inside a block that will be recomputed."""
    return bool(_stack) and not _stack[-1].only_store


def are_available() -> bool:
    """False if the program has registered hooks of its own, out of reach of `nestable`."""
    if _stack:
        return True
    try:
        _register(print, print)
    except ValueError:
        return False
    _reset()
    return True


@contextlib.contextmanager
def taken_over(pack: Call, unpack: Call, *, only_store: bool = False) -> Iterator[None]:
    """`pack` must not return a list or a tuple, which a PyLayer would take for several tensors."""

    def pack_or_raise(tensor: object) -> object:
        try:
            return pack(tensor)
        except BaseException:
            # Paddle would leave gradients off, and whoever catches this would go on to train nothing.
            paddle.set_grad_enabled(True)
            raise

    _push(_Hooks(pack_or_raise, unpack, only_store))
    try:
        yield
    finally:
        _pop()


@contextlib.contextmanager
def nestable() -> Iterator[None]:
    """Paddle allows one pair of hooks at a time, and upstream's recompute has a pair too."""
    with (
        intercepted(core.eager, "register_saved_tensors_hooks", lambda _, *pair: _push(_Hooks(*pair)), always=True),
        intercepted(core.eager, "reset_saved_tensors_hooks", lambda _: _pop(), always=True),
    ):
        yield


def _push(hooks: _Hooks) -> None:
    if _stack:
        _reset()
    _register(hooks.pack, hooks.unpack)
    _stack.append(hooks)


def _pop() -> None:
    _stack.pop()
    _reset()
    if _stack:
        _register(_stack[-1].pack, _stack[-1].unpack)


@contextlib.contextmanager
def _unhooked() -> Iterator[None]:
    _reset()
    try:
        yield
    finally:
        _register(_stack[-1].pack, _stack[-1].unpack)


class Autograd:
    """What the hooks must know, and are not told."""

    def __init__(self) -> None:
        self.pylayer_is_saving = False  # it passes its own objects, and expects to get the same ones back
        self.frees_graph = False  # in a backward pass that no other can follow

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with (
            intercepted(PyLayerContext, "save_for_backward", self._save, always=True),
            intercepted(core.eager, "run_backward", self._backward, always=True),
            intercepted(core.eager, "run_partial_grad", self._grad, always=True),
        ):
            yield

    def _save(self, save: Call, *args: object) -> None:
        self.pylayer_is_saving = True
        try:
            save(*args)
        except ValueError:  # Paddle 2 takes a None only while no hooks are set
            with _unhooked():
                save(*args)
        finally:
            self.pylayer_is_saving = False

    def _backward(self, run: Call, *args: object) -> object:
        return self._differentiate(run, args, retain_graph=args[2])

    def _grad(self, run: Call, *args: object) -> object:
        return self._differentiate(run, args, retain_graph=args[3])

    def _differentiate(self, run: Call, args: tuple[object, ...], *, retain_graph: object) -> object:
        outer, self.frees_graph = self.frees_graph, not retain_graph
        try:
            return run(*args)
        finally:
            self.frees_graph = outer


def has_only_a_shape(tensor: paddle.Tensor) -> bool:
    """A second derivative may save such a tensor. Paddle then expects memory back all the same, but never reads it."""
    return bool(not tensor._is_initialized() and tensor.is_dense())


def for_an_operator(tensor: paddle.Tensor) -> paddle.Tensor:
    """What an unpack hook may return. An alias is slow to make, and Paddle 3.3 needs none."""
    return tensor if _LEAVES_THE_MEMORY else alias(tensor)


def alias(tensor: paddle.Tensor) -> paddle.Tensor:
    """The same memory, outside any graph. Paddle 2 takes the memory away from what an unpack hook returns.

    A PyLayer gets back the parameter that it saved, since it may use its attributes.
    """
    if isinstance(tensor, EagerParamBase) or not storage_of(tensor):
        return tensor
    made = paddle.Tensor()
    made.get_tensor()._share_data_with(tensor.get_tensor())
    made.stop_gradient = tensor.stop_gradient
    return made
