"""Runs a layer again in backward, exactly as it ran in forward, and checks that it gave the same.

Gradient checkpointing replays a block to get back the tensors that it saved. A split backbone is replayed one slice of
rows at a time, to get each slice's graph.
"""

import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import TypeVar

import paddle

from paddle_trainer.compat.autograd import Autocast
from paddle_trainer.compat.communication import before_communication
from paddle_trainer.compat.layer_state import tree
from paddle_trainer.compat.random_state import PaddleRandomState, SharedRandomState, preserved_paddle_random_state
from paddle_trainer.levers.replay.fingerprints import Fingerprints
from paddle_trainer.levers.replay.snapshots import OverwrittenValues, settings_of, tensors_of, writes_undone
from paddle_trainer.nesting import leaves, map_leaves, tensors_in
from paddle_trainer.protocols import Call, PaddleLayer, Tensor

Result = TypeVar("Result")

_PLAIN_VALUES = (paddle.Tensor, Number, str, type(None), type(paddle.float32))


def floats_in(value: object) -> list[Tensor]:
    """List the floating-point tensors in nested arguments or outputs."""
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def objects_in(value: object) -> list[object]:
    """List what is neither a tensor nor a plain value in nested arguments or outputs, such as a cache."""
    return [leaf for leaf in leaves(value) if not issubclass(type(leaf), _PLAIN_VALUES)]


@dataclass(frozen=True, eq=False)
class LayerCall:
    """A layer with the arguments of one call. `call_layer` is the rest of `Layer.__call__`."""

    call_layer: Call
    layer: PaddleLayer
    args: tuple[object, ...]
    kwargs: dict[str, object]

    @property
    def arguments(self) -> tuple[tuple[object, ...], dict[str, object]]:
        return self.args, self.kwargs

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors among the arguments, each once."""
        return list({id(tensor): tensor for tensor in tensors_in(self.arguments)}.values())

    def run(self) -> object:
        return self.call_layer(self.layer, *self.args, **self.kwargs)

    def replacing(self, kind: type, change: Call) -> "LayerCall":
        """Make the same call in new containers, with `change(value)` for each value of a kind, called once for each."""
        changed: dict[int, object] = {}

        def replace(leaf: object) -> object:
            if not issubclass(type(leaf), kind):
                return leaf
            if id(leaf) not in changed:
                changed[id(leaf)] = change(leaf)
            return changed[id(leaf)]

        args, kwargs = map_leaves(replace, self.arguments)
        return LayerCall(self.call_layer, self.layer, args, kwargs)


class Replay:
    """Runs a layer of Paddle's or upstream's one or more times, and later repeats those runs in their order.

    A repeated run has the attributes, the mixed precision and the random state that the first had. It also has the same
    weights and buffers, as far as they were written while `overwritten` was watching.
    """

    def __init__(self, call: LayerCall) -> None:
        layers = tree(call.layer)
        self._tensors = tensors_of(layers)
        self.overwritten = OverwrittenValues(self._tensors)
        self._copy_settings = partial(settings_of, layers, *objects_in(call.arguments))
        self._settings = self._copy_settings()  # an adapter may be switched before backward
        self._autocast = Autocast()
        self._context = contextvars.copy_context()  # backward may run muted
        self._random_states: list[PaddleRandomState] = []  # at the start of each run
        self._states_to_come: Iterator[PaddleRandomState] = iter(())
        self._first_fingerprints = Fingerprints()
        self._fingerprints = self._first_fingerprints

    def check(self, tensor: Tensor) -> None:
        """Require a tensor to be the same when the current run is repeated. The outputs always are."""
        self._fingerprints.add(tensor)

    def keep_present_settings(self) -> None:
        """Repeat with the attributes as they are now. PiSSA sets itself up in its first run, and only then."""
        self._settings = self._copy_settings()

    def run_first(self, call: LayerCall) -> object:
        self._random_states.append(PaddleRandomState())
        return self._run(call)

    def repeat(self, run_all: Callable[[], Result | None]) -> Result | None:
        """Call `run_all`, which calls `run_again` once for each first run. Return None if any gave another result."""
        self._states_to_come = iter(self._random_states)
        self._fingerprints = Fingerprints()
        with self._settings.in_place(), preserved_paddle_random_state():
            result = self._context.run(run_all)
        if not self._fingerprints.match(self._first_fingerprints, half=self._autocast.is_on):
            return None
        return result

    def run_again(self, call: LayerCall) -> object:
        """Repeat the next run, with a graph. As without a replay, its backward reads the weights as they are now."""
        next(self._states_to_come).restore()
        with paddle.set_grad_enabled(True), self._autocast.restored(), self.overwritten.taken_back():
            return self._run(call)

    def _run(self, call: LayerCall) -> object:
        result = call.run()
        for output in floats_in(result):
            self.check(output)
        return result


class GuardedReplay(Replay):
    """Replays one run of a layer that may write to its tensors, or draw from Python's or NumPy's generators."""

    def __init__(self, call: LayerCall) -> None:
        super().__init__(call)
        self._shared_random_state = SharedRandomState()
        self._may_draw = False
        self._communicates = False

    def run_first(self, call: LayerCall) -> object:
        with self.overwritten.watching(), before_communication(self._note_communication):
            result = super().run_first(call)
        self._may_draw = self._shared_random_state.has_advanced()
        return result

    def repeat(self, run_all: Callable[[], Result | None]) -> Result | None:
        """Repeat the run, and undo what it writes and draws.

        A loader's thread uses the shared generators too, so they are wound back only if the layer does draw. Finding
        that out takes a run of its own. Other ranks would not match that run, so a layer that communicates gets none.
        """
        now = SharedRandomState()
        if not (self._may_draw and self._communicates):
            result = self._repeat_and_undo_writes(run_all)
            if not (self._may_draw and now.has_advanced()):
                return result
            del result
        self._shared_random_state.restore()
        try:
            return self._repeat_and_undo_writes(run_all)
        finally:
            now.restore()

    def _repeat_and_undo_writes(self, run_all: Callable[[], Result | None]) -> Result | None:
        with writes_undone(self._tensors):
            return super().repeat(run_all)

    def _note_communication(self) -> None:
        self._communicates = True
