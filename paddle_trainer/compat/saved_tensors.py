"""Takes over the tensors that operators and PyLayers save for backward.

Paddle has room for one pair of hooks, for all threads. Ours hands each tensor to the innermost pair of a stack.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.compat.storage import HAS_MEMORY, second_handle, storage_of
from paddle_trainer.language import Phrase, tr
from paddle_trainer.log import logger
from paddle_trainer.protocols import Call, Tensor

Pack = Callable[[Any, bool], object]  # takes what is saved, and whether an operator saves it, and not a PyLayer

_FEATURE = Phrase("offloading or recomputing activations")
# The public `saved_tensors_hooks` ends in these two, so they also tell of the program's own hooks.
_REGISTER_PATH = "paddle.base.core:eager.register_saved_tensors_hooks"
_RESET_PATH = "paddle.base.core:eager.reset_saved_tensors_hooks"
_REGISTER = EntryPoint(_REGISTER_PATH, feature=_FEATURE)
_RESET = EntryPoint(_RESET_PATH, feature=_FEATURE)
_PADDLES_REGISTER = PrivateName(_REGISTER_PATH, _FEATURE)
_PADDLES_RESET = PrivateName(_RESET_PATH, _FEATURE)
_SAVE_FOR_PYLAYER = EntryPoint("paddle.autograd:PyLayerContext.save_for_backward", feature=_FEATURE)
_CLEAR_HANDLE = PrivateName("paddle:Tensor._clear", _FEATURE)

_VERSION = (int(paddle.version.major), int(paddle.version.minor))
_EMPTIES_WHAT_IS_UNPACKED = _VERSION < (3, 3)
_LEAKS_WHAT_IS_PACKED = _VERSION < (3, 0)  # for an operator


class SavedTensor:
    """A tensor that is kept as Paddle keeps it. An operator wants its memory back, and a PyLayer the very object."""

    __slots__ = ("by_operator", "tensor", "version")

    def __init__(self, tensor: Any, by_operator: bool) -> None:
        self.tensor: Tensor = tensor
        self.by_operator = by_operator
        self.version = 0
        if not by_operator:
            return
        if tensor.is_dense() and not HAS_MEMORY(tensor):
            # A second derivative may save a mere shape. Paddle expects memory back all the same, but never reads it.
            tensor = paddle.empty(tensor.shape, tensor.dtype)
        # An operator's result holds its graph, which holds this. Python's collector cannot see such a cycle.
        self.tensor = tensor.detach()
        self.version = tensor.inplace_version

    @property
    def is_overwritten(self) -> bool:
        """Whether it has been written in place. Paddle checks that for operators, but only while no hooks are set."""
        return self.by_operator and self.tensor.inplace_version != self.version

    def unpack(self) -> Tensor:
        if self.is_overwritten:
            raise RuntimeError(
                tr(
                    "A tensor of shape {shape} that backward needs has been modified by an inplace operation.",
                    shape=list(self.tensor.shape),
                )
            )
        if self.by_operator and _EMPTIES_WHAT_IS_UNPACKED:
            return alias(self.tensor)
        return self.tensor


@dataclass(frozen=True, eq=False)
class _Hooks:
    pack: Pack
    unpack: Call
    only_store: bool  # they give back what they were given, and run nothing again


class _Packed:
    """What Paddle holds in place of a saved tensor."""

    __slots__ = ("_unpack", "_value")

    def __init__(self, unpack: Call, value: object) -> None:
        self._unpack = unpack
        self._value = value

    def unpack(self) -> object:
        try:
            return self._unpack(self._value)
        except BaseException:
            del self._unpack, self._value  # Paddle keeps the argument of a hook that raises for ever
            raise


def _goes_to_hooks(saved: object) -> bool:
    return saved is None or isinstance(saved, paddle.Tensor)


def _flatten_for_hooks(context: Any, saved: tuple[object, ...]) -> tuple[object, ...]:
    """Return the tensors among what a PyLayer saves, and have its `saved_tensor` put them back in their places.

    Without hooks, Paddle keeps whatever it is given. With hooks it refuses a number, and a list crashes the process.
    PaddleFleet's experts save one list of tensors, numbers and Nones.
    """
    tensors: list[object] = []
    outline = _outline(saved, tensors)
    weak_context = weakref.ref(context)  # a cycle would keep the tensors until the next collection
    saved_tensor = type(context).saved_tensor
    context.saved_tensor = lambda: _filled(outline, iter(saved_tensor(weak_context())))
    return tuple(tensors)


def _outline(saved: Any, tensors: list[object]) -> object:
    """Move the tensors to a list, and return the rest with a None in the place of each."""
    if type(saved) in (list, tuple):
        return type(saved)(_outline(item, tensors) for item in saved)
    if _goes_to_hooks(saved):
        tensors.append(saved)
        return None
    return saved


def _filled(outline: Any, tensors: Iterator[object]) -> object:
    if type(outline) in (list, tuple):
        return type(outline)(_filled(item, tensors) for item in outline)
    if outline is None:
        return next(tensors)
    return outline


class _HookStack:
    """Pairs of hooks, nested. It is registered with Paddle for as long as it is not empty."""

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
            self._thread = threading.get_ident()
            self._has_met_other_threads = False
            self._register()
        place = len(self.hooks)
        while hooks.only_store and place and not self.hooks[place - 1].only_store:  # the program's own keep their say
            place -= 1
        self.hooks.insert(place, hooks)

    def pop(self, hooks: _Hooks | None = None) -> None:
        """Take these hooks off, or else the innermost."""
        if hooks:
            self.hooks.remove(hooks)
        else:
            self.hooks.pop()
        self._release_leaked()
        if self.hooks:
            return
        if self.run and self._has_met_other_threads:
            self.hooks.append(_Hooks(SavedTensor, SavedTensor.unpack, only_store=True))
            self.run.callback(self.pop, self.hooks[0])
            self.run.enter_context(nestable())
        else:
            _PADDLES_RESET()

    def save_for_pylayer(self, save: Call, context: Any, *saved: object) -> None:
        vars(context).pop("saved_tensor", None)  # in case it has saved before
        if self.hooks and not all(map(_goes_to_hooks, saved)):
            saved = _flatten_for_hooks(context, saved)
        try:
            save(context, *saved)
        except ValueError:  # Paddle 2 takes a None only while no hooks are set
            if not self.hooks:
                raise
            _PADDLES_RESET()
            try:
                save(context, *saved)
            finally:
                self._register()
        if self._failure:
            raise self._failure.pop()

    def _register(self) -> None:
        with paddle.set_grad_enabled(True):  # or Paddle ignores them
            _PADDLES_REGISTER(self._pack, _Packed.unpack)

    def _pack(self, saved: Any) -> _Packed | None:
        by_operator = sys._getframe(1).f_code.co_name != "save_for_backward"
        if threading.get_ident() != self._thread:
            self._has_met_other_threads = True
            _warn_of_other_threads()
            return self._handed_over(_Packed(SavedTensor.unpack, SavedTensor(saved, by_operator)), by_operator)
        hooks = self.hooks[-1]
        try:
            return self._handed_over(_Packed(hooks.unpack, hooks.pack(saved, by_operator)), by_operator)
        except BaseException as error:
            # If a hook raises, Paddle keeps its argument for ever, and with that the graph.
            if not by_operator:
                self._failure = [error]
                return None
            _CLEAR_HANDLE(saved)  # an operator passes a handle of its own
            paddle.set_grad_enabled(True)  # or whoever catches this would go on to train nothing
            raise

    def _handed_over(self, packed: _Packed, by_operator: bool) -> _Packed:
        if by_operator and _LEAKS_WHAT_IS_PACKED:
            self._release_leaked()
            self._leaked[threading.get_ident()] = packed
        return packed

    def _release_leaked(self) -> None:
        """Give back the second reference that Paddle 2 takes. A pass without backward would never be freed."""
        leaked = self._leaked.pop(threading.get_ident(), None)
        if leaked is not None:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(leaked))


_stack = _HookStack()


@functools.cache
def _warn_of_other_threads() -> None:
    logger.warning(
        tr(
            "Another thread saves tensors for backward, and those stay where they are. If that thread trains, open the "
            "budget there, with `paddle_trainer.MemoryBudget`."
        )
    )


def are_taken_over() -> bool:
    """Tell whether hooks may run the current code again, as they do inside a block that will be recomputed."""
    return bool(_stack.hooks) and not _stack.hooks[-1].only_store


def are_available() -> bool:
    """Tell whether hooks can be set. They cannot if the program has set its own, outside `nestable`."""
    try:
        with taken_over(SavedTensor, SavedTensor.unpack):
            return True
    except ValueError:
        return False


@contextlib.contextmanager
def taken_over(pack: Pack, unpack: Call, *, only_store: bool = False) -> Iterator[None]:
    """Send what this thread saves to `pack`. What another saves, as a loader's that runs a model, stays in place."""
    hooks = _Hooks(pack, unpack, only_store)
    _stack.push(hooks)
    try:
        yield
    finally:
        _stack.pop(hooks)


@contextlib.contextmanager
def outlasting_other_threads() -> Iterator[None]:
    """Leave our hooks with Paddle until this block ends, once another thread is seen to save tensors.

    Paddle reads them without a lock, so taking them away under such a thread is a segmentation fault.
    """
    with contextlib.ExitStack() as run:
        outer = _stack.run
        _stack.run = run
        try:
            yield
        finally:
            _stack.run = outer


@contextlib.contextmanager
def nestable() -> Iterator[None]:
    """Put the program's own hooks, and those of upstream's recompute, on the stack with ours."""
    _PADDLES_REGISTER.value, _PADDLES_RESET.value  # noqa: B018  Find them before they are wrapped.

    def register(_: Call, pack: Call, unpack: Call) -> None:
        _stack.push(_Hooks(lambda saved, _: pack(saved), unpack, only_store=False))

    with (
        _REGISTER.subscribed(register, always=True),
        _RESET.subscribed(lambda _: _stack.pop(), always=True),
        _SAVE_FOR_PYLAYER.subscribed(_stack.save_for_pylayer, always=True),
    ):
        yield


def alias(tensor: Tensor) -> Tensor:
    """Give an unpack hook something to return: the same memory, outside any graph, in a handle that Paddle may empty.

    A parameter is returned itself, since a PyLayer that saved it may use its attributes.
    """
    is_parameter = type(tensor) is not paddle.Tensor
    if is_parameter or not storage_of(tensor):
        return tensor
    handle = second_handle(tensor)
    handle.stop_gradient = tensor.stop_gradient
    return handle
