"""A compiled graph gives Python no turn, so nothing in it can move. A budget says so, and checks what it takes."""

import contextlib
import logging
from collections.abc import Iterator

from paddle_trainer.budget.limit import measure_ceiling
from paddle_trainer.budget.reporting import say_once
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.device import in_dynamic_mode
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.protocols import Call
from paddle_trainer.units import format_bytes

_MARGIN = 1.1  # for the allocator's gaps


class CompiledGraphs:
    """Watches a program's static graphs, and its functions that are compiled with `to_static`."""

    def __init__(self) -> None:
        self._ceiling: Ceiling | None = None  # None until one has run

    def run_static_graph(self, call: Call, /, *args: object, **kwargs: object) -> object:
        with self.checking("a static graph"):
            return call(*args, **kwargs)

    def around_backward(self) -> contextlib.AbstractContextManager[None]:
        if self._ceiling is None:
            return contextlib.nullcontext()
        return self.checking("to_static")

    @contextlib.contextmanager
    def checking(self, kind: str) -> Iterator[None]:
        """Raise `MemoryError` after the block, if it has exceeded the budget."""
        message = (
            f"The memory budget cannot help inside {kind}, where no tensor can move. Dynamic mode has no such limit."
        )
        say_once("compiled", logging.WARNING, message)
        if self._ceiling is None:
            with in_dynamic_mode():  # or our own tensors would become a part of the program's graph
                self._ceiling = measure_ceiling()
        span = get_recorder().open()
        try:
            yield
        finally:
            span.close()
        needed = self._ceiling.overhead + (span.tensors.peak if span.tensors else 0)
        if needed > self._ceiling.bytes:
            least = self._ceiling.overhead + _MARGIN * (needed - self._ceiling.overhead)
            raise MemoryError(
                f"Out of memory error on {span.recorder.device}: memory_budget is {format_bytes(self._ceiling.bytes)}, "
                f"and this call took {format_bytes(needed)}. {message} The least that would do is a budget of "
                f"{format_bytes(least)}."
            )
