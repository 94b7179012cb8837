"""Wraps a trainer's methods on the instance, so that overrides in any subclass are wrapped too."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

Call = Callable[..., Any]


class Hooks:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._arounds: dict[str, list[Call]] = {}
        self._methods: dict[str, Call] = {}
        self._wrappers: dict[str, Call] = {}
        self._muted = False

    def around(self, name: str, around: Call) -> None:
        """Route the method through `around(call, *args, **kwargs)`. One added later lies further out."""
        self._arounds.setdefault(name, []).append(around)
        self._install(name, self._methods.get(name) or getattr(self._trainer, name))

    def refresh(self) -> None:
        """Wrap again each method that has since been replaced on the instance."""
        for name, wrapper in list(self._wrappers.items()):
            if (method := getattr(self._trainer, name)) is not wrapper:
                self._install(name, method)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Inside, the trainer's methods run bare: no clock, trace, event or splitting sees them."""
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def _install(self, name: str, method: Call) -> None:
        hooked = method
        for around in self._arounds[name]:
            hooked = functools.partial(around, hooked)

        @functools.wraps(method)  # upstream inspects the signature of `training_step`
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A replacement may call the wrapper that it replaced, which must not fire a second time.
            bare = self._muted or self._wrappers[name] is not wrapper
            return (method if bare else hooked)(*args, **kwargs)

        self._methods[name], self._wrappers[name] = method, wrapper
        setattr(self._trainer, name, wrapper)
