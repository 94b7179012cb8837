"""Takes over the tensors that operators and PyLayers save for backward.

Paddle has room for one pair of hooks, for all threads. Ours hands each tensor to the innermost pair of a stack.
"""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import paddle
from paddle.autograd import PyLayerContext
from paddle.base import core
from paddle.base.framework import EagerParamBase

from paddle_trainer.compat.entry_points import BACKWARD, GRAD
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.storage import storage_of
from paddle_trainer.protocols import Call, Tensor

Pack = Callable[[Any, bool], object]  # takes what is saved, and whether an operator saves it, and not a PyLayer

_LEAVES_THE_MEMORY = (int(paddle.version.major), int(paddle.version.minor)) >= (3, 3)  # with what is unpacked
_LEAKS_WHAT_IS_PACKED = int(paddle.version.major) == 2  # for an operator
_register: Call = core.eager.register_saved_tensors_hooks
_reset: Call = core.eager.reset_saved_tensors_hooks


class Saved:
    """A tensor that is kept as Paddle keeps it. An operator wants its memory back, and a PyLayer the very object."""

    __slots__ = ("by_operator", "tensor", "version")

    def __init__(self, tensor: Any, by_operator: bool) -> None:
        if by_operator and not tensor._is_initialized() and tensor.is_dense():
            # A second derivative may save a mere shape. Paddle expects memory back all the same, but never reads it.
            tensor = paddle.empty(tensor.shape, tensor.dtype)
        # An operator's result holds its graph, which holds this. Python's collector cannot see such a cycle.
        self.tensor: Tensor = tensor.detach() if by_operator else tensor
        self.by_operator = by_operator
        self.version: int = tensor.inplace_version if by_operator else 0

    @property
    def is_overwritten(self) -> bool:
        """Paddle checks this for operators, but only while no hooks are set."""
        return self.by_operator and self.tensor.inplace_version != self.version

    def unpack(self) -> Tensor:
        if self.is_overwritten:
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that backward needs has been modified by an inplace "
                "operation."
            )
        return alias(self.tensor) if self.by_operator and not _LEAVES_THE_MEMORY else self.tensor


class _Hooks(NamedTuple):
    pack: Pack
    unpack: Call
    only_store: bool  # they give back what they were given, and run nothing again


class _Packed:
    __slots__ = ("_unpack", "_value")

    def __init__(self, unpack: Call, value: object) -> None:
        self._unpack, self._value = unpack, value

    def unpack(self) -> object:
        try:
            return self._unpack(self._value)
        except BaseException:
            del self._unpack, self._value  # Paddle keeps the argument of a hook that raises for ever
            raise


class _Stack:
    """Registered with Paddle for as long as it is not empty."""

    def __init__(self) -> None:
        self.hooks: list[_Hooks] = []  # the innermost last
        self.run: contextlib.ExitStack | None = None  # see `outlasting_other_threads`
        self._thread: int | None = None
        self._has_met_other_threads = False
        # What kept a PyLayer from saving. In a list, since a local name for it would make a cycle with its traceback.
        self._failure: list[BaseException] = []
        self._leaked: dict[int, _Packed] = {}  # by thread. By its next turn, Paddle has taken its references.

    def push(self, hooks: _Hooks) -> None:
        if not self.hooks:
            self._thread, self._has_met_other_threads = threading.get_ident(), False
            self._register()
        self.hooks.append(hooks)

    def pop(self) -> None:
        self.hooks.pop()
        self._release_leaked()
        if self.hooks:
            return
        if self.run and self._has_met_other_threads:
            self.hooks.append(_Hooks(Saved, Saved.unpack, only_store=True))
            self.run.callback(self.pop)
            self.run.enter_context(nestable())
        else:
            _reset()

    def save_for_pylayer(self, save: Call, *args: object) -> None:
        try:
            save(*args)
        except ValueError:  # Paddle 2 takes a None only while no hooks are set
            if not self.hooks:
                raise
            with self._unregistered():
                save(*args)
        if self._failure:
            raise self._failure.pop()

    def _register(self) -> None:
        _register(self._pack, _Packed.unpack)

    @contextlib.contextmanager
    def _unregistered(self) -> Iterator[None]:
        _reset()
        try:
            yield
        finally:
            self._register()

    def _pack(self, saved: Any) -> _Packed | None:
        by_operator = sys._getframe(1).f_code.co_name != "save_for_backward"
        if threading.get_ident() != self._thread:
            self._has_met_other_threads = True
            return self._handed_over(_Packed(Saved.unpack, Saved(saved, by_operator)), by_operator)
        hooks = self.hooks[-1]
        try:
            return self._handed_over(_Packed(hooks.unpack, hooks.pack(saved, by_operator)), by_operator)
        except BaseException as error:
            # If a hook raises, Paddle keeps its argument for ever, and with that the graph.
            if not by_operator:
                self._failure = [error]
                return None
            saved._clear()  # an operator passes a handle of its own
            paddle.set_grad_enabled(True)  # or whoever catches this would go on to train nothing
            raise

    def _handed_over(self, packed: _Packed, by_operator: bool) -> _Packed:
        if by_operator and _LEAKS_WHAT_IS_PACKED:
            self._release_leaked()
            self._leaked[threading.get_ident()] = packed
        return packed

    def _release_leaked(self) -> None:
        """Paddle 2 takes two references and gives back one, so a pass without backward would never be freed."""
        leaked = self._leaked.pop(threading.get_ident(), None)
        if leaked is not None:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(leaked))


_stack = _Stack()


def are_taken_over() -> bool:
    """As they are inside a block that will be recomputed."""
    return bool(_stack.hooks) and not _stack.hooks[-1].only_store


def are_available() -> bool:
    """False if the program has registered hooks of its own, out of reach of `nestable`."""
    try:
        with taken_over(Saved, Saved.unpack):
            return True
    except ValueError:
        return False


@contextlib.contextmanager
def taken_over(pack: Pack, unpack: Call, *, only_store: bool = False) -> Iterator[None]:
    """For this thread. What another one saves meanwhile, as a loader's does that runs a model, stays where it is."""
    _stack.push(_Hooks(pack, unpack, only_store))
    try:
        yield
    finally:
        _stack.pop()


@contextlib.contextmanager
def outlasting_other_threads() -> Iterator[None]:
    """Put it around a run. Once another thread is seen to save tensors, Paddle keeps our hooks until the run ends.

    It reads them without a lock, so taking them away under such a thread is a segmentation fault.
    """
    with contextlib.ExitStack() as run:
        outer, _stack.run = _stack.run, run
        try:
            yield
        finally:
            _stack.run = outer


@contextlib.contextmanager
def nestable() -> Iterator[None]:
    """Inside, the program's own hooks go on the stack, as do those of upstream's recompute."""

    def register(_: Call, pack: Call, unpack: Call) -> None:
        _stack.push(_Hooks(lambda saved, _: pack(saved), unpack, only_store=False))

    with (
        intercepted(core.eager, "register_saved_tensors_hooks", register, always=True),
        intercepted(core.eager, "reset_saved_tensors_hooks", lambda _: _stack.pop(), always=True),
        intercepted(PyLayerContext, "save_for_backward", _stack.save_for_pylayer, always=True),
    ):
        yield


class Autograd:
    """What an unpack hook must know, and is not told."""

    def __init__(self) -> None:
        self.frees_graph = False  # in a backward pass that no other can follow

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with (
            BACKWARD.subscribed(self._backward, always=True),
            GRAD.subscribed(self._grad, always=True),
        ):
            yield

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
