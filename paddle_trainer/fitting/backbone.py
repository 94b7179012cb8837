"""Runs the layers that treat rows independently a few rows at a time, under recompute, and joins their outputs.

All else, the loss included, runs once on the whole batch. So no loss can be split wrongly, because none is split.

| Layer | First pass, without a graph | Why its rows are independent |
|---|---|---|
| Paddle's or upstream's | In parts | It is known |
| The user's | Whole, so its result and its side effects are the stock trainer's | Each part, replayed, gives the same |

Backward replays the parts one by one, and compares each with the first pass. A layer that cannot be split is run as
it is, and its sublayers get their turn.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import _C_ops
from paddle.base import core

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.random_state import PaddleRandomState
from paddle_trainer.fitting import provenance
from paddle_trainer.fitting.replay import (
    Gradients,
    LayerCall,
    Replay,
    Subject,
    Tensors,
    floats_in,
    refuse_mixing,
    refuse_opaque,
)
from paddle_trainer.fitting.splitting import RedoError, UnsplittableError, spans
from paddle_trainer.log import logger
from paddle_trainer.nesting import with_tensors
from paddle_trainer.protocols import Call, Layer, Tensor

_KEEPS_ITS_GRAPH = "backward is called with retain_graph=True, and a replayed pass can be differentiated only once"


class Backbone:
    """Learns which layers can be split, batch by batch.

    `ranks_agree` tells whether all ranks have so many rows. Sharding keeps gradients in buffers that must stay.
    """

    def __init__(self, ranks_agree: Callable[[int], bool] = lambda rows: True, *, keeps_gradients: bool) -> None:
        self.split: dict[str, None] = {}  # the classes of the layers that the last batch ran in parts
        self.obstacle: str | None = None  # why the first layer that was left whole is so
        self.failed_in_a_part = False
        self._ranks_agree = ranks_agree
        self._keeps_gradients = keeps_gradients
        self._released: Tensors = []
        # By layer and by the form of its call. Not by id, which a later copy of the model may get.
        self._verdicts: WeakKeyDictionary[Layer, dict[object, bool]] = WeakKeyDictionary()
        self._excluded: set[type] = set()
        self._is_off = self._is_inside = self._has_replays = False
        self._redo: RedoError | None = None
        self._asked_for: set[int] | None = None  # inside paddle.grad
        self._size = self._batch_rows = 0

    @contextlib.contextmanager
    def splitting(self, model: Layer, size: int, batch_rows: int) -> Iterator[None]:
        """Raises `RedoError` if a split turns out to be wrong. That layer is then left whole."""
        self._size, self._batch_rows = size, batch_rows
        self.split, self.failed_in_a_part, self._has_replays, self._redo = {}, False, False, None
        if is_static(model):
            self._is_off, self.obstacle = True, "the model is compiled with to_static"
        if self._is_off:
            yield
            return
        try:
            with (
                intercepted(paddle.nn.Layer, "__call__", self._call),
                intercepted(core.eager, "run_backward", self._backward),
                intercepted(core.eager, "run_partial_grad", self._grad),
            ):
                yield
        except Exception:
            if self._redo is None:  # Paddle wraps what is raised in backward
                raise
        finally:
            self._restore_zeros()
        if self._redo:
            raise self._redo

    def parts(self, call: LayerCall) -> list[range]:
        """Inner layers may see each token as a row."""
        is_flattened = call.rows > self._batch_rows and call.inputs[0].is_floating_point()
        return spans(call.rows, self._size * call.rows // self._batch_rows if is_flattened else self._size)

    def replay(self, subject: Subject, parts: list[range]) -> Replay:
        return Replay(subject, parts)

    def _call(self, run: Call, layer: Layer, /, *args: object, **kwargs: object) -> object:
        is_inside = self._is_inside or saved_tensors.are_taken_over()  # a recomputed block must run the same way twice
        if not is_inside and (layer._sub_layers or layer._parameters) and type(layer) not in self._excluded:
            call = LayerCall(layer, run, args, kwargs)
            if (subject := self._subject(call)) and self._ranks_agree(call.rows) and call.rows > self._size:
                with self._inside():
                    if (outputs := self._try(subject)) is not None:
                        return outputs
        return run(layer, *args, **kwargs)

    def _subject(self, call: LayerCall) -> Subject | None:
        """None for a layer that is no use to split, or is known not to."""
        layer = call.layer
        if self._verdicts.get(layer, {}).get(call.form) is False or type(layer).__module__.startswith("paddle.distr"):
            return None
        subject = Subject(call)
        below = subject.layers[1:]
        if any(map(provenance.is_base_model, below)) and not provenance.is_base_model(layer):
            return None  # a head, which may hold a loss, around the bulk of the work
        if subject.is_known:
            return subject if below else None
        # Without a graph, a whole first pass is all that there is. In training, it may be GradCache's first pass.
        return subject if (paddle.is_grad_enabled() or layer.training) and not subject.is_sharded else None

    def _try(self, subject: Subject) -> object:
        """The outputs, or None with everything as it was."""
        call, random_state = subject.call, PaddleRandomState()
        verdicts = self._verdicts.setdefault(call.layer, {})
        try:
            if call.form not in verdicts:
                refuse_opaque(call.arguments, "takes")
                call.refuse_pointers()
                refuse_mixing(subject, self._size)
                verdicts[call.form] = True
            subject.refuse_batch_norm()
            outputs = self._run_in_parts(subject)
        except Exception as error:
            if subject.is_known and is_out_of_memory(error):
                self.failed_in_a_part = True
                raise
            verdicts[call.form] = False
            self._note_obstacle(call.layer, error)
            random_state.restore()
            return None
        self.split[type(call.layer).__name__] = None
        return outputs

    def _run_in_parts(self, subject: Subject) -> object:
        replay = self.replay(subject, self.parts(subject.call))
        form, outputs = replay.first_pass()
        if paddle.is_grad_enabled() and replay.variables and (floats := floats_in(outputs)):
            self._has_replays = True
            joined = _Replayed.apply(floats.copy, partial(self._differentiate, replay), *replay.variables)
            # Copies, because Paddle mishandles a hook on a PyLayer's own output, and a gradient asked for there.
            attached = map(paddle.clone, joined if isinstance(joined, tuple | list) else [joined])
            outputs = [next(attached) if output.is_floating_point() else output for output in outputs]
        return with_tensors(form, outputs)

    def _differentiate(self, replay: Replay, cotangents: Gradients) -> Gradients:
        try:
            self._release_zeros(replay.subject.parameters)
            with self._inside():
                return self._only_those_asked_for(replay.variables, replay.gradients(cotangents))
        except Exception as error:
            if is_out_of_memory(error):
                self.failed_in_a_part = True
                raise
            layer = replay.subject.call.layer
            self._excluded.add(type(layer))
            self._redo = RedoError(self._note_obstacle(layer, error))
            raise

    def are_zero(self, gradients: Tensors) -> bool:
        return not float(paddle.add_n([_C_ops.squared_l2_norm(each).astype("float32") for each in gradients]))

    def _release_zeros(self, parameters: Tensors) -> None:
        """The replay adds up gradients of its own. The zeros that the optimizer left need not be there beside them."""
        held = [(each, found) for each in parameters if (found := each._grad_ivar()) is not None and found.is_dense()]
        if held and not self._keeps_gradients and self.are_zero([gradient for _, gradient in held]):
            for parameter, _ in held:
                self._released.append(parameter)
                parameter.clear_gradient(False)

    def _restore_zeros(self) -> None:
        """An optimizer skips a parameter that has no gradient, but not one whose gradient is zero."""
        while self._released:
            if (parameter := self._released.pop())._grad_ivar() is None:
                parameter.grad = paddle.zeros_like(parameter)

    def _backward(self, run: Call, tensors: Tensors, gradients: Gradients, retain_graph: bool, *more: object) -> object:
        if retain_graph and self._has_replays:
            self._is_off, self.obstacle, self._redo = True, _KEEPS_ITS_GRAPH, RedoError(_KEEPS_ITS_GRAPH)
            raise self._redo
        return run(tensors, gradients, retain_graph, *more)

    def _grad(self, run: Call, outputs: Tensors, inputs: Tensors, *more: object) -> object:
        before, self._asked_for = self._asked_for, set(map(id, inputs))
        try:
            return run(outputs, inputs, *more)
        finally:
            self._asked_for = before

    def _only_those_asked_for(self, variables: Tensors, gradients: Gradients) -> Gradients:
        """`paddle.grad` raises if it gets a gradient that it does not need, and crashes if one is missing."""
        if (asked_for := self._asked_for) is None:
            return gradients
        if not all(variable.is_leaf or id(variable) in asked_for for variable in variables):
            raise UnsplittableError("paddle.grad is taken through it")
        return [
            each if id(variable) in asked_for else None for variable, each in zip(variables, gradients, strict=True)
        ]

    def _note_obstacle(self, layer: Layer, error: Exception) -> str:
        why = error if isinstance(error, UnsplittableError) else f"it raised {type(error).__name__} on some samples"
        obstacle = f"{type(layer).__name__} cannot be split: {why}"
        logger.debug(obstacle, exc_info=error)
        self.obstacle = self.obstacle or obstacle
        return obstacle

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = before


class _Replayed(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Ties outputs that were made without a graph to the variables that they depend on."""

    @staticmethod
    def forward(ctx: Any, outputs: Callable[[], Tensors], differentiate: Call, *variables: Tensor) -> object:
        ctx.differentiate = differentiate
        ctx.set_materialize_grads(False)  # an output that the loss ignores must leave its parameters without one
        return tuple(output.detach() for output in outputs())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> object:
        return tuple(ctx.differentiate(list(cotangents)))
