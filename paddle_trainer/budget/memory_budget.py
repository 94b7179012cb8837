"""`MemoryBudget`, and the one that `paddle-trainer run --memory-budget` keeps open for a whole process."""

import atexit
import contextlib
import threading
from collections.abc import Iterator
from functools import cached_property

from paddle_trainer.arguments import outer_settings
from paddle_trainer.budget.keeper import BudgetKeeper
from paddle_trainer.compat.backward import BackwardTracker
from paddle_trainer.compat.saved_tensors import outlasting_other_threads
from paddle_trainer.language import tr
from paddle_trainer.quantities import parse_budget, whole_number
from paddle_trainer.runtime.threads import when_forked


class MemoryBudget:
    """`with MemoryBudget("90%"):` keeps the Paddle code in the block within that memory, with bit-identical results.

    When memory is nearly full, the tensors that are saved for backward leave it, and then the optimizer's state.
    `recompute_layers` also asks for gradient checkpointing of so many of each model's repeated blocks.
    """

    def __init__(self, budget: str = "90%", recompute_layers: int | None = None) -> None:
        parse_budget(budget)
        if recompute_layers is not None:
            recompute_layers = whole_number("recompute_layers", recompute_layers, least=0)
        self.budget = budget
        self.recompute_layers = recompute_layers

    def __enter__(self) -> "MemoryBudget":
        if self in _open.budgets:
            raise RuntimeError(tr("This MemoryBudget is already open"))
        if _open.keeper and _open.keeper.is_at_work and not _open.keeper.follows_this_thread:
            raise RuntimeError(tr("A MemoryBudget is at work in another thread. It follows one thread of a process."))
        _open.change_to([*_open.budgets, self])
        return self

    def __exit__(self, *_: object) -> None:
        _open.change_to([budget for budget in _open.budgets if budget is not self])


class _OpenBudgets:
    """The blocks that the program is inside. One keeper holds to the tightest."""

    def __init__(self) -> None:
        self.budgets: list[MemoryBudget] = []
        self.keeper: BudgetKeeper | None = None  # None while a Trainer does its job
        self.trainers_at_work = 0
        self._keeping = contextlib.ExitStack()
        self._trackers: dict[int, BackwardTracker] = {}  # by thread

    def change_to(self, budgets: list[MemoryBudget]) -> None:
        earlier = self.budgets
        self._publish(budgets)
        try:
            self.follow_changes()
        except Exception:
            self._publish(earlier)
            raise

    def _publish(self, budgets: list[MemoryBudget]) -> None:
        self.budgets = budgets
        asked = [budget.recompute_layers for budget in budgets if budget.recompute_layers is not None]
        outer_settings.budgets = [budget.budget for budget in budgets]
        outer_settings.recompute_layers = next(reversed(asked), None)

    def follow_changes(self) -> None:
        is_needed = self.budgets and not self.trainers_at_work
        if is_needed and self.keeper and self.keeper.follows_this_thread:
            self.keeper.start_anew()
            return
        self.keeper = None
        self._keeping.close()
        if is_needed:
            self.keeper = self._keeping.enter_context(BudgetKeeper(self._lasting_tracker()).keeping())

    def _lasting_tracker(self) -> BackwardTracker:
        """A graph may outlast its block, and must still be freed as backward reads it."""
        thread = threading.get_ident()
        if thread not in self._trackers:
            self._trackers[thread] = BackwardTracker()
            self._until_exit.enter_context(self._trackers[thread].tracking())
        return self._trackers[thread]

    @cached_property
    def _until_exit(self) -> contextlib.ExitStack:
        """Paddle must not be left with hooks of Python's when the interpreter ends."""
        stack = contextlib.ExitStack()
        stack.enter_context(outlasting_other_threads())
        stack.callback(self.change_to, [])
        atexit.register(stack.close)
        return stack


_open = _OpenBudgets()


@contextlib.contextmanager
def left_to_a_trainer() -> Iterator[None]:
    """Stand aside for a Trainer, which takes the open budgets as its `memory_budget`."""
    _open.trainers_at_work += 1
    try:
        _open.follow_changes()
        yield
    finally:
        _open.trainers_at_work -= 1
        _open.follow_changes()


@when_forked
def _after_fork() -> None:
    if _open.keeper:
        _open.keeper.leave_to_the_parent()
