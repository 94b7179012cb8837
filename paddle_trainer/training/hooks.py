"""A trainer's method with hooks around it. It is made at each lookup and stored nowhere, so it cannot go stale."""

import functools
import operator
from collections.abc import Sequence

from paddle_trainer.compat.patching import Role, is_muted
from paddle_trainer.protocols import Call


class Hooked:
    """Each hook is called as `hook(call, *args, **kwargs)`, the first one outermost."""

    __slots__ = ("__wrapped__", "_hooks", "_name", "_trainer")

    def __init__(self, trainer: object, name: str, method: Call, hooks: Sequence[Call]) -> None:
        self.__wrapped__ = method  # upstream inspects the signature of `training_step`
        self._trainer, self._name, self._hooks = trainer, name, hooks

    def __call__(self, *args: object, **kwargs: object) -> object:
        call = self.__wrapped__
        # A replacement may call the method that it replaced, which must not fire a second time.
        if not is_muted(Role.TRACING) and object.__getattribute__(self._trainer, self._name) == call:
            for hook in reversed(self._hooks):
                call = functools.partial(hook, call)
        return call(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hooked) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is of the bare method."""
        return operator.getitem, ([self.__wrapped__], 0)
