"""A compiled graph gives Python no turn, so nothing in it can move. A budget says so, and checks what it takes."""

import contextlib
import logging
from collections.abc import Iterator

import paddle

from paddle_trainer.arguments import outer_settings
from paddle_trainer.budget.reporting import say_once
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.device import in_dynamic_mode
from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers.memory_errors import last_word, memory_error
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.planning.margin import measure_ceiling
from paddle_trainer.protocols import Call

_IN_STATIC_GRAPH = Phrase(
    "The memory budget cannot help inside a static graph, where no tensor can move. Dynamic mode has no such limit."
)
_IN_TO_STATIC = Phrase(
    "The memory budget cannot help inside to_static, where no tensor can move. Dynamic mode has no such limit."
)
_MARGIN = 1.25  # for the allocator's gaps, and the state that the first update makes


class CompiledGraphs:
    """Watches a program's static graphs, and its functions that are compiled with `to_static`.

    It raises `MemoryError` after a pass that has exceeded the budget. Only then is it known what would do.
    """

    def __init__(self) -> None:
        self._ceiling: Ceiling | None = None  # None until one has run
        self._why_not = _IN_TO_STATIC
        self._peak = 0  # of tensors, in this pass

    def run_static_graph(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self._begin(_IN_STATIC_GRAPH)
        with self._measuring():
            result = call(*args, **kwargs)
        self._check()
        return result

    def call_compiled(self, call: Call, /, *args: object, **kwargs: object) -> object:
        self._begin(_IN_TO_STATIC)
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

    def _begin(self, why_not: Phrase) -> None:
        self._why_not = why_not
        say_once("compiled", logging.WARNING, why_not)
        if self._ceiling is None:
            with in_dynamic_mode():  # or our own tensors would become a part of the program's graph
                self._ceiling = measure_ceiling(outer_settings.budgets)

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
            why = tr(
                "memory_budget is {limit:bytes}, and this pass took {taken:bytes}. {why_not} The least that would do "
                "is a budget of {least:bytes}.",
                limit=ceiling.bytes,
                taken=ceiling.overhead + peak,
                why_not=self._why_not,
                least=ceiling.overhead + _MARGIN * peak,
            )
            raise memory_error(str(get_recorder().device), last_word(why))
