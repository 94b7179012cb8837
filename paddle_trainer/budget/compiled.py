"""A compiled graph gives Python no turn, so nothing in it can move. A budget says so, and checks what it takes."""

import contextlib
import logging
from collections.abc import Iterator

import paddle

from paddle_trainer.arguments import outer_settings
from paddle_trainer.budget.limit import CANNOT_HELP
from paddle_trainer.budget.reporting import say_once
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.device import in_dynamic_mode
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.planning.margin import measure_ceiling
from paddle_trainer.protocols import Call
from paddle_trainer.units import format_bytes

_MARGIN = 1.25  # for the allocator's gaps, and the state that the first update makes


class CompiledGraphs:
    """Watches a program's static graphs, and its functions that are compiled with `to_static`.

    It raises `MemoryError` after a pass that has exceeded the budget. Only then is it known what would do.
    """

    def __init__(self) -> None:
        self._ceiling: Ceiling | None = None  # None until one has run
        self._kind = ""
        self._peak = 0  # of tensors, in this pass

    def run_static_graph(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self._begin("a static graph")
        with self._measuring():
            result = call(*args, **kwargs)
        self._check()
        return result

    def call_compiled(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self._begin("to_static")
        self._check()  # the last call's backward may never have come
        with self._measuring():
            result = call(*args, **kwargs)
        if not paddle.is_grad_enabled():
            self._check()
        return result

    @contextlib.contextmanager
    def around_backward(self) -> Iterator[None]:
        if self._peak:
            with self._measuring():
                yield
            self._check()
            self._peak = 0
        else:
            yield

    def _begin(self, kind: str) -> None:
        self._kind = kind
        say_once("compiled", logging.WARNING, self._why_not())
        if self._ceiling is None:
            with in_dynamic_mode():  # or our own tensors would become a part of the program's graph
                self._ceiling = measure_ceiling(outer_settings.budgets)

    def _why_not(self) -> str:
        return f"{CANNOT_HELP} inside {self._kind}, where no tensor can move. Dynamic mode has no such limit."

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        span = get_recorder().open()
        try:
            yield
        finally:
            span.close()
        if span.tensors:
            self._peak = max(self._peak, span.tensors.peak)

    def _check(self) -> None:
        ceiling, peak = self._ceiling, self._peak
        if ceiling and ceiling.overhead + peak > ceiling.bytes:
            self._peak = 0
            raise MemoryError(
                f"Out of memory error on {get_recorder().device}: memory_budget is {format_bytes(ceiling.bytes)}, and "
                f"this pass took {format_bytes(ceiling.overhead + peak)}. {self._why_not()} The least that would do "
                f"is a budget of {format_bytes(ceiling.overhead + _MARGIN * peak)}."
            )
