"""What our code must know when Paddle calls it from backward or from a hook, and is not told."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from paddle.autograd import PyLayer

from paddle_trainer.compat.entry_points import BACKWARD, GRAD, retains_graph
from paddle_trainer.protocols import Call, Tensor

Error = TypeVar("Error", bound=Exception)


class BackwardCall(NamedTuple):
    """The arguments of a running `backward` or `paddle.grad`."""

    retains_graph: bool
    inputs: list[Tensor] | None  # those that `paddle.grad` is asked for


class BackwardTracker:
    """Tells which backward call is running: the innermost, if there are several."""

    def __init__(self) -> None:
        self.current: BackwardCall | None = None

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with BACKWARD.subscribed(self._on_backward, always=True), GRAD.subscribed(self._on_grad, always=True):
            yield

    def _on_backward(self, run: Call, *args: Any) -> object:
        return self._run(run, args, BackwardCall(retains_graph=retains_graph(args), inputs=None))

    def _on_grad(self, run: Call, *args: Any) -> object:
        return self._run(run, args, BackwardCall(retains_graph=bool(args[3]), inputs=args[1]))

    def _run(self, run: Call, args: tuple[object, ...], call: BackwardCall) -> object:
        outer = self.current
        self.current = call
        try:
            return run(*args)
        finally:
            self.current = outer


class ErrorRelay:
    """Carries an error out of a hook or a PyLayer's backward. Paddle raises one of its own, with only the text."""

    def __init__(self) -> None:
        self._error: Exception | None = None

    def noted(self, error: Error) -> Error:
        """Remember an error that is about to be raised, and return it."""
        self._error = copy.copy(error)  # without the traceback, whose frames hold tensors
        return error

    def has_caused(self, error: Exception) -> bool:
        """Tell whether `error` is the noted one, in any form."""
        return self._error is not None and str(self._error) in str(error)

    @contextlib.contextmanager
    def unwrapping(self) -> Iterator[None]:
        """Raise the noted error in place of the one that Paddle has made of it."""
        try:
            yield
        except Exception as error:
            if self._error is not None and self.has_caused(error):
                raise self._error.with_traceback(error.__traceback__) from None
            raise
        finally:
            self._error = None


@contextlib.contextmanager
def pylayers_intercepted(hook: Call) -> Iterator[None]:
    """Turn each `SomePyLayer.apply(...)` into `hook(apply, SomePyLayer, ...)`.

    It is a native class method, which an `EntryPoint` would bind to the base class.
    """
    replaced = vars(PyLayer).get("apply")
    original = inspect.getattr_static(PyLayer, "apply")

    def apply(kind: type, /, *args: object, **kwargs: object) -> object:
        return hook(original.__get__(None, kind), kind, *args, **kwargs)

    PyLayer.apply = classmethod(apply)
    try:
        yield
    finally:
        if replaced is None:
            del PyLayer.apply
        else:
            PyLayer.apply = replaced
