"""Subscribes to the calls that every Paddle program makes: loading a batch, a model, backward, an optimizer, saving."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.optimizer import Optimizer

from paddle_trainer.compat import entry_points
from paddle_trainer.compat.patching import Role, Subscriber
from paddle_trainer.log import harmless
from paddle_trainer.protocols import Call
from paddle_trainer.runtime.recursion import MoreRecursion
from paddle_trainer.runtime.signals import with_handlers_allowed, with_handlers_held_back

# Each entry point, with the listener's method that goes around it as `method(call, *args, **kwargs)`.
_METHODS = (
    (entry_points.CREATE_PARAMETER, "building"),
    (entry_points.LOAD, "building"),
    (entry_points.SAVE, "saving"),
    (entry_points.LOADER_START, "starting_loader"),
    (entry_points.LOADER_NEXT, "loading"),
    (entry_points.LAYER_CALL, "calling_layer"),
    (entry_points.COMPILED_CALL, "calling_compiled"),
    (entry_points.BACKWARD, "running_backward"),
)


class Calls(Subscriber):
    """Follows the outermost calls of one thread: a layer inside a layer, or in backward, runs bare."""

    def __init__(self, listener: Any, thread: threading.Thread) -> None:
        super().__init__(Role.TRACING, thread)
        self._listener = listener
        self._optimizers: set[type] = set()
        for entry_point, method in _METHODS:
            harmless(entry_point.add)(self, self._hook(getattr(listener, method)))
        entry_points.SCALED_STEP.add(self, self._hook(listener.stepping_scaled, follows_inner_calls=True))
        for kind in _family(Optimizer):
            self._follow_optimizer(kind)

    @contextlib.contextmanager
    def as_one_call(self) -> Iterator[None]:
        """Miss all the calls that the block makes."""
        before = self.is_in_a_call
        self.is_in_a_call = True
        try:
            yield
        finally:
            self.is_in_a_call = before

    def _making_optimizer(self, call: Call, optimizer: object, /, *args: object, **kwargs: object) -> object:
        for kind in type(optimizer).__mro__:  # its class may be younger than we are
            self._follow_optimizer(kind)
        return self._listener.making_optimizer(call, optimizer, *args, **kwargs)

    def _follow_optimizer(self, kind: type) -> None:
        if kind in self._optimizers or not issubclass(kind, Optimizer):
            return
        self._optimizers.add(kind)
        for name in vars(kind).keys() & {"step", "minimize"}:
            self.subscribe(kind, name, self._hook(self._listener.stepping, follows_inner_calls=True))  # as a closure's
        if "__init__" in vars(kind):  # AdamW never calls its base's
            self.subscribe(kind, "__init__", self._hook(self._making_optimizer))

    def _hook(self, method: Call, *, follows_inner_calls: bool = False) -> Call:
        def listen(call: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            self.is_in_a_call = not follows_inner_calls
            try:
                with MoreRecursion():
                    return method(functools.partial(with_handlers_allowed, call), *args, **kwargs)
            finally:
                self.is_in_a_call = False

        def hook(call: Call, /, *args: object, **kwargs: object) -> object:
            if not paddle.in_dynamic_mode():  # `to_static` compiles this into the program
                return call(*args, **kwargs)
            return with_handlers_held_back(listen, call, args, kwargs)

        return hook


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
