"""Runs a backbone of Paddle's or upstream's a few rows at a time, inside a step that the user has written.

All else, the loss included, runs once on the whole batch. This file decides which layers are split, and `split_call.py`
splits them. A layer that cannot be split is run as it is, and its sublayers get their turn.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import paddle
from paddle import nn

from paddle_trainer.compat import saved_tensors
from paddle_trainer.compat.autograd import are_all_zero
from paddle_trainer.compat.backward import BackwardTracker, ErrorRelay
from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.layer_state import tree
from paddle_trainer.compat.random_state import PaddleRandomState
from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers.device_errors import followed_by
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.micro_batch.split_call import BatchedCall, Gradients, SplitCall
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError, errors_as_refusals, spans
from paddle_trainer.levers.replay.replay import LayerCall
from paddle_trainer.log import logger
from paddle_trainer.protocols import Call, PaddleLayer, Tensor

KEEPS_ITS_GRAPH = Phrase("the step keeps its graph, and a replayed pass can be differentiated only once")


class SliceSize(Protocol):
    """How many rows a slice has, and what happens when that is too many."""

    @property
    def size(self) -> int | None: ...

    def attempting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        """Surround a call on so many rows, which can be made again."""

    def shrink(self, error: Exception, rows: int) -> bool:
        """Lower the size after that call has run out of memory. Return False if it must stay."""


class Backbone:
    """Splits the layers that can be split, and learns batch by batch which those are.

    `ranks_agree` tells whether all ranks have so many rows. Sharding `keeps_gradients` in buffers that must stay.
    """

    def __init__(
        self, sizes: SliceSize, ranks_agree: Callable[[int], bool] = lambda rows: True, *, keeps_gradients: bool
    ) -> None:
        self.split: dict[str, None] = {}  # the classes of the layers that the last batch ran in slices
        self.obstacle: str | None = None  # why the first layer that was left whole is so
        self._sizes = sizes
        self._ranks_agree = ranks_agree
        self._keeps_gradients = keeps_gradients
        # By layer and by the signature of its call. Not by id, which a later copy of the model may get.
        self._can_split: weakref.WeakKeyDictionary[PaddleLayer, dict[object, bool]] = weakref.WeakKeyDictionary()
        self._backward = BackwardTracker()
        self._errors = ErrorRelay()
        self._batch_rows = 0
        self._is_inside = False  # a layer that is being split
        self._until_batch_ends = contextlib.ExitStack()
        self._released: list[Tensor] = []  # parameters whose gradient of zeros has been freed

    @contextlib.contextmanager
    def splitting(self, batch_rows: int) -> Iterator[None]:
        """Split the calls of one batch. It raises `UnsplittableError` if backward asks what a replay cannot give."""
        self._batch_rows = batch_rows
        self.split = {}
        with (
            self._errors.unwrapping(),
            followed_by(self._restore_zeros),
            LAYER_CALL.subscribed(self._on_layer_call),
            self._backward.tracking(),
            self._until_batch_ends,
        ):
            yield

    def split_call(self, call: BatchedCall, slices: list[range]) -> SplitCall:
        return SplitCall(call, slices)

    def are_zero(self, gradients: list[Tensor]) -> bool:
        return are_all_zero(gradients)

    # Forward.

    def _on_layer_call(self, call_layer: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
        # A recomputed block must run the same way twice.
        if not self._is_inside and provenance.is_backbone(layer) and not saved_tensors.are_taken_over():
            call = BatchedCall(LayerCall(call_layer, layer, args, kwargs))
            if self._may_split(call):
                random_state = PaddleRandomState()
                try:
                    return self._run_until_it_fits(call, random_state)
                except UnsplittableError as error:
                    self._refuse(call, error)
                random_state.restore()
        return call_layer(layer, *args, **kwargs)

    def _may_split(self, call: BatchedCall) -> bool:
        if self._can_split.get(call.layer, {}).get(call.signature) is False:
            return False
        layers = tree(call.layer)
        if any(map(provenance.is_base_model, layers[1:])) and not provenance.is_base_model(call.layer):
            return False  # a head, which may hold a loss, around the bulk of the work
        try:
            _check_layers(layers)
            call.check_arguments()
        except UnsplittableError as error:
            self._note_obstacle(call.layer, error)
            return False
        return self._ranks_agree(call.rows)

    def _run_until_it_fits(self, call: BatchedCall, random_state: PaddleRandomState) -> object:
        """Make the call in ever smaller slices. None of the user's code is inside, so it can be made again."""
        while True:
            try:
                with errors_as_refusals(_raised), self._sizes.attempting(call.rows), self._inside():
                    return self._run(call)
            except Exception as error:
                if not (is_out_of_memory(error) and self._sizes.shrink(error, call.rows)):
                    raise
            random_state.restore()

    def _run(self, call: BatchedCall) -> object:
        size = self._sizes.size
        if size is None or call.rows <= size:
            return call.whole.run()
        verdicts = self._can_split.setdefault(call.layer, {})
        if call.signature not in verdicts:
            call.check_first_axis()
            verdicts[call.signature] = True
        is_flattened = call.rows > self._batch_rows and call.inputs[0].is_floating_point()
        if is_flattened:  # an inner layer may see each token as a row
            size = size * call.rows // self._batch_rows
        split_call = self.split_call(call, spans(call.rows, size))
        self._until_batch_ends.push(split_call.watching_weights)
        result = split_call.forward(partial(self._gradients, split_call))
        self.split[type(call.layer).__name__] = None
        return result

    def _refuse(self, call: BatchedCall, error: UnsplittableError) -> None:
        self._can_split.setdefault(call.layer, {})[call.signature] = False
        self._note_obstacle(call.layer, error)

    def _note_obstacle(self, layer: PaddleLayer, error: UnsplittableError) -> None:
        obstacle = _cannot_split(layer, error)
        logger.debug(obstacle, exc_info=error)
        self.obstacle = self.obstacle or obstacle

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        outer = self._is_inside
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = outer

    # Backward.

    def _gradients(self, call: SplitCall, output_gradients: Gradients) -> Gradients:
        try:
            are_wanted = self._wanted(call.variables)
            self._release_zeros(call.trained)
            with self._inside():
                gradients = call.gradients(output_gradients)
        except UnsplittableError as error:
            raise self._errors.noted(UnsplittableError(_cannot_split(call.call.layer, error))) from error
        return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, are_wanted, strict=True)]

    def _wanted(self, variables: list[Tensor]) -> list[bool]:
        """Tell which gradients are wanted. `paddle.grad` raises if it gets any other, and crashes if one is missing."""
        backward = self._backward.current
        if backward and backward.retains_graph:
            raise UnsplittableError(KEEPS_ITS_GRAPH.say())
        if backward is None or backward.inputs is None:
            return [True] * len(variables)
        asked_for = set(map(id, backward.inputs))
        if not all(variable.is_leaf or id(variable) in asked_for for variable in variables):
            raise UnsplittableError(tr("paddle.grad is taken through it"))
        return [id(variable) in asked_for for variable in variables]

    def _release_zeros(self, parameters: list[Tensor]) -> None:
        """Free the zeros that the optimizer left, since the replay adds up gradients of its own beside them."""
        if self._keeps_gradients:
            return
        holders, gradients = [], []
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is not None and gradient.is_dense():
                holders.append(parameter)
                gradients.append(gradient)
        if gradients and self.are_zero(gradients):
            self._released += holders
            for parameter in holders:
                parameter.clear_gradient(False)

    def _restore_zeros(self) -> None:
        """Put back those that backward has not replaced. An optimizer skips a parameter that has no gradient."""
        while self._released:
            parameter = self._released.pop()
            if parameter.grad is None:
                parameter.grad = paddle.zeros_like(parameter)


def _raised(error: str) -> str:
    return tr("it raised {error} on a few samples", error=error)


def _check_layers(layers: list[PaddleLayer]) -> None:
    obstacle = provenance.obstacle_among(layers, training=any(layer.training for layer in layers))
    if obstacle:
        raise UnsplittableError(obstacle)
    if any(isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN) for layer in layers):
        raise UnsplittableError(tr("a recurrent layer reads its weights from a list of its own"))


def _cannot_split(layer: PaddleLayer, error: UnsplittableError) -> str:
    return tr("{name} cannot be split: {reason}", name=type(layer).__name__, reason=error.args[0])
