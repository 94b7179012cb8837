"""Paddle's optimizers: their parameters, and the calls that make them and step them."""

from collections.abc import Iterator
from typing import Any

from paddle.optimizer import Optimizer

from paddle_trainer.compat.patching import Subscriber
from paddle_trainer.nesting import tensors_in
from paddle_trainer.protocols import Call


def parameters_of(optimizer: object) -> list[Any]:
    """List an optimizer's parameters, with or without groups. One that is not Paddle's may show none."""
    return list(tensors_in(getattr(optimizer, "_parameter_list", None)))


class OptimizerCalls:
    """Subscribes to `__init__`, `step` and `minimize` in every class of optimizer, since each may have its own."""

    def __init__(self, subscriber: Subscriber, *, making: Call, stepping: Call) -> None:
        self._subscriber = subscriber
        self._hooks = {"__init__": making, "step": stepping, "minimize": stepping}  # AdamW never calls its base's
        self._followed: set[type] = set()
        for kind in _family(Optimizer):
            self.follow(kind)

    def follow(self, kind: type) -> None:
        """Follow a class and its bases. Call it for each new optimizer, whose class may be younger than we are."""
        for base in kind.__mro__:
            if base not in self._followed and issubclass(base, Optimizer):
                self._followed.add(base)
                for name in vars(base).keys() & self._hooks:
                    self._subscriber.subscribe(base, name, self._hooks[name])


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)
