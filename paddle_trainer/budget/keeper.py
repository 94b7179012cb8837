"""Holds a program with no Trainer under a cap, and finds its passes from the calls that it makes.

A pass ends with backward or, in a program that only predicts, when a model is called again. Nothing touches the device
until the program does: a launcher imports Paddle too, and a script may choose its device later.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_trainer.budget.compiled import CompiledGraphs
from paddle_trainer.budget.limit import ProgramCap
from paddle_trainer.budget.recomputing import ModelRecomputation
from paddle_trainer.budget.reporting import BudgetLog
from paddle_trainer.compat import entry_points, saved_tensors
from paddle_trainer.compat.backward import BackwardTracker
from paddle_trainer.compat.device import current_device
from paddle_trainer.compat.layer_state import has_parameters, tree
from paddle_trainer.compat.patching import Role, Subscriber, muted
from paddle_trainer.language import tr
from paddle_trainer.levers.offload.offloader import Offloader
from paddle_trainer.levers.optimizer_state.offloader import StateOffloader
from paddle_trainer.levers.replay.snapshots import tensors_of
from paddle_trainer.protocols import Call, PaddleLayer, Tensor


class BudgetKeeper:
    """Keeps the thread that opens it within the budgets in `outer_settings`."""

    def __init__(self, backward: BackwardTracker) -> None:
        self._models: weakref.WeakSet[PaddleLayer] = weakref.WeakSet()  # the outermost layers that have been called
        self._predicted: set[int] = set()  # those among them that have run without a graph in this pass
        self._offloader = Offloader(self._lasting_tensors, self._note_saved, self._make_room, backward)
        self._state = StateOffloader(lambda size: not self._capped().cap.has_room_for(size))
        self._recomputation = ModelRecomputation()
        self._compiled = CompiledGraphs()
        self._log = BudgetLog()
        self._limit: ProgramCap | None = None
        self._layers = Subscriber(role=None)
        self._holding = contextlib.ExitStack()
        self._is_holding = False
        self._thread = threading.get_ident()

    @property
    def follows_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    @property
    def is_at_work(self) -> bool:
        """Whether its thread has run a model."""
        return self._limit is not None

    @contextlib.contextmanager
    def keeping(self) -> Iterator["BudgetKeeper"]:
        if not saved_tensors.are_available():
            raise RuntimeError(tr("A MemoryBudget cannot begin inside saved_tensors_hooks. Put it around them."))
        with (
            saved_tensors.nestable(),
            self._holding,
            self._state.following(),
            contextlib.closing(self._recomputation),
            contextlib.closing(self._layers),
            contextlib.closing(Subscriber(role=None)) as graphs,
        ):
            entry_points.LAYER_CALL.add(self._layers, self._on_layer_call)
            entry_points.BACKWARD.add(graphs, self._on_backward)
            entry_points.COMPILED_CALL.add(graphs, self._on_compiled_call)
            entry_points.STATIC_RUN.add(graphs, self._compiled.run_static_graph)
            self._hold_saved_tensors(True)
            try:
                yield self
            finally:
                self.start_anew()

    def start_anew(self) -> None:
        """Measure the limit again when it is next needed."""
        limit, self._limit = self._limit, None
        if limit:
            self._report(limit)
            limit.close()
            self._hold_saved_tensors(True)

    def leave_to_the_parent(self) -> None:
        """Call it in a forked child. One that goes on to run a model measures a limit of its own."""
        limit, self._limit = self._limit, None
        if limit:
            limit.stop_watching()
            self._hold_saved_tensors(True)
        self._layers.is_in_a_call = False

    def _capped(self) -> ProgramCap:
        if self._limit is None:
            self._limit = ProgramCap(self._offloader, self._state, self._models, self._hold_saved_tensors)
            self._log.begin(self._limit)
        return self._limit

    def _hold_saved_tensors(self, holds: bool) -> None:
        if holds and not self._is_holding:
            self._holding.enter_context(self._offloader.holding_saved_tensors())
        elif not holds:
            self._holding.close()
        self._is_holding = holds

    def _lasting_tensors(self) -> list[Tensor]:
        return [tensor for model in self._models for tensor in tensors_of(tree(model))]

    # What the program does

    def _note_saved(self, size: int) -> None:
        if self._limit or not _is_loader_worker():
            self._capped().cap.note_saved(size)

    def _make_room(self, coming: int) -> float:
        return self._limit.cap.make_room(coming) if self._limit else 0

    def _on_layer_call(self, call: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
        self._layers.is_in_a_call = True
        try:
            if not (paddle.in_dynamic_mode() and self._is_model(layer)):
                return call(layer, *args, **kwargs)
            with self._before_model(layer).explaining():
                return self._recomputation.call_model(call, layer, args, kwargs)
        finally:
            self._layers.is_in_a_call = False

    def _is_model(self, layer: PaddleLayer) -> bool:
        """A criterion or a transform is none."""
        if layer in self._models:
            return True
        if _is_loader_worker() or not has_parameters(layer):
            return False
        self._models.add(layer)
        if self._limit:
            self._limit.cap.note_parameters_of(layer)
        return True

    def _before_model(self, model: PaddleLayer) -> ProgramCap:
        if self._limit and self._limit.device != current_device():
            self.start_anew()
        limit = self._capped()
        if not paddle.is_grad_enabled():
            if id(model) in self._predicted:
                self._next_pass(limit)
            self._predicted.add(id(model))
        limit.before_model()
        return limit

    def _on_backward(self, call: Call, *args: Any) -> object:
        limit = self._limit
        if limit is None or self._offloader.is_in_backward:
            return call(*args)
        recomputing = self._recomputation.around_backward(retains_graph=entry_points.retains_graph(args))
        with limit.explaining(), recomputing, self._compiled.around_backward():
            result = call(*args)
        self._next_pass(limit)
        limit.rest_if_small()
        return result

    def _on_compiled_call(self, call: Call, /, *args: object, **kwargs: object) -> object:
        """Step aside, since the compiler would follow our hooks into the graph."""
        if not paddle.in_dynamic_mode():
            return call(*args, **kwargs)
        was_in_a_call, self._layers.is_in_a_call = self._layers.is_in_a_call, True
        try:
            with self._capped().not_watching(), muted(Role.FITTING):
                return self._compiled.call_compiled(call, *args, **kwargs)
        finally:
            self._layers.is_in_a_call = was_in_a_call

    def _next_pass(self, limit: ProgramCap) -> None:
        self._report(limit)
        self._predicted.clear()
        limit.next_pass()

    def _report(self, limit: ProgramCap) -> None:
        self._log.end_pass(limit, self._offloader, self._state)


def _is_loader_worker() -> bool:
    """It shares its pages with the process that trains, and has nothing to move."""
    return paddle.io.get_worker_info() is not None
