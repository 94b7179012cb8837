"""Hears the calls that every Paddle program makes: loading a batch, a model, backward, an optimizer, saving."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from types import MethodType, ModuleType
from typing import Any

import paddle
from paddle.amp.grad_scaler import AmpScaler, GradScaler
from paddle.base import core
from paddle.base.layer_helper_base import LayerHelperBase
from paddle.io.dataloader.dataloader_iter import _DataLoaderIterBase
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.optimizer import Optimizer

from paddle_trainer.compat.patching import replaced
from paddle_trainer.protocols import Call
from paddle_trainer.runtime.recursion import MoreRecursion
from paddle_trainer.runtime.signals import with_handlers_allowed, with_handlers_held_back

# Each call, with the listener's method that goes around it as `method(original, *args, **kwargs)`.
_CALLS = (
    (LayerHelperBase, "create_parameter", "building"),
    (paddle, "load", "building"),
    (paddle, "save", "saving"),
    (paddle.io.DataLoader, "__iter__", "starting_loader"),
    *((iterator, "__next__", "loading") for iterator in _DataLoaderIterBase.__subclasses__()),
    (paddle.nn.Layer, "__call__", "calling_layer"),
    (StaticFunction, "__call__", "calling_compiled"),
    (core.eager, "run_backward", "running_backward"),
)
_SCALERS = ((AmpScaler, "minimize"), (GradScaler, "step"))


class Calls:
    """Only the outermost call is heard, and only from one thread: a layer inside a layer, or in backward, runs bare."""

    def __init__(self, listener: Any, thread: threading.Thread) -> None:
        self.is_deaf = False
        self._listener = listener
        self._thread = thread.ident
        self._patches = contextlib.ExitStack()
        self._optimizers: set[type] = set()
        for owner, name, method in _CALLS:
            self._hear(owner, name, getattr(listener, method))
        for owner, name in _SCALERS:
            self._hear(owner, name, listener.stepping_scaled, hears_within=True)
        for kind in _family(Optimizer):
            self._hear_optimizer(kind)

    def close(self) -> None:
        self.go_deaf()
        self._patches.close()

    def go_deaf(self) -> None:
        self.is_deaf, self._thread = True, None

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        before, self.is_deaf = self.is_deaf, True
        try:
            yield
        finally:
            self.is_deaf = before

    def _making_optimizer(self, call: Call, optimizer: object, /, *args: object, **kwargs: object) -> object:
        for kind in type(optimizer).__mro__:  # its class may be younger than we are
            self._hear_optimizer(kind)
        return self._listener.making_optimizer(call, optimizer, *args, **kwargs)

    def _hear_optimizer(self, kind: type) -> None:
        if kind not in self._optimizers and issubclass(kind, Optimizer):
            self._optimizers.add(kind)
            for name in vars(kind).keys() & {"step", "minimize"}:
                self._hear(kind, name, self._listener.stepping, hears_within=True)  # a closure runs passes
            if "__init__" in vars(kind):  # AdamW never calls its base's
                self._hear(kind, "__init__", self._making_optimizer)

    def _hear(self, owner: object, name: str, hook: Call, *, hears_within: bool = False) -> None:
        original = getattr(owner, name)
        programs_call = functools.partial(with_handlers_allowed, original)

        def listen(args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            self.is_deaf = not hears_within
            try:
                with MoreRecursion():
                    return hook(programs_call, *args, **kwargs)
            finally:
                self.is_deaf = False

        @functools.wraps(original)
        def heard(*args: object, **kwargs: object) -> object:
            # `to_static` compiles this into the program, so it does nothing else first.
            if self.is_deaf or threading.get_ident() != self._thread or not paddle.in_dynamic_mode():
                return original(*args, **kwargs)
            return with_handlers_held_back(listen, args, kwargs)

        patch: Call = heard
        if isinstance(owner, ModuleType):  # pickle looks a function up in the module that it claims
            heard.__module__ = owner.__name__
        elif owner is paddle.nn.Layer:
            patch = _LayersCall(heard, owner, name, self)
        else:
            patch = _Method(heard, owner, name, self)
        self._patches.enter_context(replaced(owner, name, patch))


class _Method:
    """A wrapped method that pickles by its name. dill would copy a function whole, with the session in its closure."""

    def __init__(self, heard: Any, owner: object, name: str, calls: Calls) -> None:
        functools.update_wrapper(self, heard.__wrapped__)
        self._heard, self._original, self._place, self._calls = heard, heard.__wrapped__, (owner, name), calls

    def __get__(self, instance: object, kind: type | None = None) -> Call:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._heard(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, self._place


class _LayersCall(_Method):
    def __get__(self, instance: object, kind: type | None = None) -> Call:
        """A layer inside a layer gets the original, so that it takes no more of the stack."""
        if instance is None:
            return self
        is_inside = self._calls.is_deaf or threading.get_ident() != self._calls._thread
        return MethodType(self._original if is_inside else self, instance)


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
