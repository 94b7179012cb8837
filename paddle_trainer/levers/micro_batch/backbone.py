"""Runs a backbone of Paddle's or upstream's a few rows at a time, inside a step that the user has written.

The backbone runs in parts without a graph, and its outputs are joined. All else, the loss included, runs once on the
whole batch. Backward then replays the parts one by one, and compares each with the first pass. A layer that cannot be
split is run as it is, and its sublayers get their turn.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import paddle
from paddle import _C_ops

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.entry_points import BACKWARD, GRAD, LAYER_CALL
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.random_state import PaddleRandomState
from paddle_trainer.compat.tensors import tree
from paddle_trainer.levers.device_errors import followed_by, is_device_error
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError, spans
from paddle_trainer.levers.replay.passes import (
    Gradients,
    LayerCall,
    Replay,
    Tensors,
    floats_in,
    refuse_opaque,
    refuse_other_axes,
)
from paddle_trainer.log import logger
from paddle_trainer.nesting import with_tensors
from paddle_trainer.protocols import Call, Layer, Tensor

KEEPS_ITS_GRAPH = "the step keeps its graph, and a replayed pass can be differentiated only once"


class Sizes(Protocol):
    """How many rows a part has, and what happens when that is too many."""

    @property
    def size(self) -> int | None: ...

    def attempting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        """Around a call on so many rows, which can be made again."""

    def shrink(self, error: Exception, rows: int) -> bool:
        """After that call has run out of memory. False if the size must stay."""


class Backbone:
    """Learns which layers can be split, batch by batch.

    `ranks_agree` tells whether all ranks have so many rows. Sharding keeps gradients in buffers that must stay.
    """

    def __init__(
        self, sizes: Sizes, ranks_agree: Callable[[int], bool] = lambda rows: True, *, keeps_gradients: bool
    ) -> None:
        self.split: dict[str, None] = {}  # the classes of the layers that the last batch ran in parts
        self.obstacle: str | None = None  # why the first layer that was left whole is so
        self._sizes = sizes
        self._ranks_agree = ranks_agree
        self._keeps_gradients = keeps_gradients
        self._released: Tensors = []
        # By layer and by the form of its call. Not by id, which a later copy of the model may get.
        self._verdicts: WeakKeyDictionary[Layer, dict[object, bool]] = WeakKeyDictionary()
        self._is_inside = self._has_replays = self._keeps_graph = False
        self._failure: str | None = None
        self._asked_for: set[int] | None = None  # inside paddle.grad
        self._watches = contextlib.ExitStack()  # of the weights, from a first pass until its replay
        self._batch_rows = 0

    @contextlib.contextmanager
    def splitting(self, batch_rows: int) -> Iterator[None]:
        """Raises `UnsplittableError` if backward asks for what a replay cannot give."""
        self._batch_rows = batch_rows
        self.split, self._has_replays, self._failure = {}, False, None
        try:
            with (
                followed_by(self._restore_zeros),
                LAYER_CALL.subscribed(self._call),
                BACKWARD.subscribed(self._backward),
                GRAD.subscribed(self._grad),
                self._watches,
            ):
                yield
        except Exception as error:
            if self._failure:  # Paddle wraps what is raised in backward
                raise UnsplittableError(self._failure) from error
            raise

    def parts(self, call: LayerCall, size: int) -> list[range]:
        """Inner layers may see each token as a row."""
        is_flattened = call.rows > self._batch_rows and call.inputs[0].is_floating_point()
        return spans(call.rows, size * call.rows // self._batch_rows if is_flattened else size)

    def replay(self, call: LayerCall, parts: list[range]) -> Replay:
        return Replay(call, parts)

    def _call(self, run: Call, layer: Layer, /, *args: object, **kwargs: object) -> object:
        # A recomputed block must run the same way twice.
        if not self._is_inside and provenance.is_backbone(layer) and not saved_tensors.are_taken_over():
            call = LayerCall(layer, run, args, kwargs)
            if self._may_split(call):
                return self._run_until_it_fits(call)
        return run(layer, *args, **kwargs)

    def _may_split(self, call: LayerCall) -> bool:
        layer = call.layer
        if self._verdicts.get(layer, {}).get(call.form) is False:
            return False
        layers = tree(layer)
        if any(map(provenance.is_base_model, layers[1:])) and not provenance.is_base_model(layer):
            return False  # a head, which may hold a loss, around the bulk of the work
        try:
            if obstacle := provenance.obstacle_among(layers, training=any(each.training for each in layers)):
                raise UnsplittableError(obstacle)
            if any("_all_weights" in vars(each) for each in layers):
                raise UnsplittableError("a recurrent layer reads its weights from a list of its own")
            refuse_opaque(call.arguments, "takes")
            call.refuse_pointers()
        except UnsplittableError as error:
            self._note_obstacle(layer, error)
            return False
        return self._ranks_agree(call.rows)

    def _run_until_it_fits(self, call: LayerCall) -> object:
        """None of the user's code is inside, so the call can be made again, whatever else the step has done."""
        random_state = PaddleRandomState()
        while True:
            try:
                with self._sizes.attempting(call.rows), self._inside():
                    return self._run(call)
            except Exception as error:
                if is_device_error(error):
                    raise
                if not is_out_of_memory(error):
                    self._verdicts.setdefault(call.layer, {})[call.form] = False
                    self._note_obstacle(call.layer, error)
                    break
                if not self._sizes.shrink(error, call.rows):
                    raise
            random_state.restore()
        random_state.restore()
        return call.run(call.inputs)

    def _run(self, call: LayerCall) -> object:
        size = self._sizes.size
        if size is None or call.rows <= size:
            return call.run(call.inputs)
        verdicts = self._verdicts.setdefault(call.layer, {})
        if call.form not in verdicts:
            refuse_other_axes(call)
            verdicts[call.form] = True
        replay = self.replay(call, self.parts(call, size))
        form, outputs = replay.first_pass()
        if paddle.is_grad_enabled() and replay.variables and (floats := floats_in(outputs)):
            self._has_replays = True
            watch = self._watches.enter_context(contextlib.ExitStack())
            watch.enter_context(replay.overwritten.watching())
            joined = _Replayed.apply(floats.copy, partial(self._differentiate, replay, watch), *replay.variables)
            # Copies, because Paddle mishandles a hook on a PyLayer's own output, and a gradient asked for there.
            attached = map(paddle.clone, joined if isinstance(joined, tuple | list) else [joined])
            outputs = [next(attached) if output.is_floating_point() else output for output in outputs]
        self.split[type(call.layer).__name__] = None
        return with_tensors(form, outputs)

    def _differentiate(self, replay: Replay, watch: contextlib.ExitStack, cotangents: Gradients) -> Gradients:
        watch.close()
        try:
            self._release_zeros(replay.trained)
            with self._inside():
                return self._only_those_asked_for(replay.variables, replay.gradients(cotangents))
        except UnsplittableError as error:
            self._failure = f"{type(replay.call.layer).__name__} cannot be split: {error}"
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
            raise UnsplittableError(KEEPS_ITS_GRAPH)
        return run(tensors, gradients, retain_graph, *more)

    def _grad(self, run: Call, outputs: Tensors, inputs: Tensors, *more: object) -> object:
        before, self._asked_for = self._asked_for, set(map(id, inputs))
        self._keeps_graph = bool(more[1])
        try:
            return run(outputs, inputs, *more)
        finally:
            self._asked_for = before

    def _only_those_asked_for(self, variables: Tensors, gradients: Gradients) -> Gradients:
        """`paddle.grad` raises if it gets a gradient that it does not need, and crashes if one is missing."""
        if (asked_for := self._asked_for) is None:
            return gradients
        if self._keeps_graph:
            raise UnsplittableError(KEEPS_ITS_GRAPH)
        if not all(variable.is_leaf or id(variable) in asked_for for variable in variables):
            raise UnsplittableError("paddle.grad is taken through it")
        return [
            each if id(variable) in asked_for else None for variable, each in zip(variables, gradients, strict=True)
        ]

    def _note_obstacle(self, layer: Layer, error: Exception) -> None:
        why = error if isinstance(error, UnsplittableError) else f"it raised {type(error).__name__} on some samples"
        obstacle = f"{type(layer).__name__} cannot be split: {why}"
        logger.debug(obstacle, exc_info=error)
        self.obstacle = self.obstacle or obstacle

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
