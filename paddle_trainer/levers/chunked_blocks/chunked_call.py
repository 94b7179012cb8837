"""Runs a function on a few tokens at a time without a graph, and differentiates one chunk after the other in backward.

One PyLayer stands for all chunks, and saves only the function's inputs. It saves them as any PyLayer does, so they can
be offloaded, or dropped by a block that is recomputed.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.autograd import parameters_aliased
from paddle_trainer.compat.backward import BackwardTracker, ErrorRelay
from paddle_trainer.compat.layer_state import set_on_all, tree
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.storage import EmptiedTensor
from paddle_trainer.language import tr
from paddle_trainer.levers.replay.fingerprints import HALF
from paddle_trainer.levers.replay.replay import LayerCall, Replay
from paddle_trainer.protocols import Call, PaddleLayer, Tensor

Tensors = Mapping[str, Tensor]  # by keyword

_TOKENS = 1  # the axis of a result


class BlockChunkError(ValueError):
    """A block cannot run in chunks, or would get another gradient. The message says why."""


class BackwardWatch(NamedTuple):
    """What a pass keeps up, so that a chunked call can tell how it is differentiated, and raise from there."""

    calls: BackwardTracker
    errors: ErrorRelay


@dataclass(frozen=True)
class TokenFunction:
    """A part of `layer` whose result for a token does not depend on which other tokens it is run for.

    `run(tokens, **tensors)` gets a range of tokens. A tensor that has an axis in `axes` is cut to them, and the rest
    are whole. `run` must hold no activation itself.
    """

    layer: PaddleLayer
    run: Call
    axes: Mapping[str, int]
    parameters: Sequence[Tensor] = ()  # those that it uses

    def call_for(self, tokens: range, tensors: Tensors) -> LayerCall:
        """Make the call for some tokens, with inputs that are cut off from the graph."""
        inputs: dict[str, object] = {}
        for name, whole in tensors.items():
            inputs[name] = whole.detach()
            if name in self.axes:
                inputs[name] = paddle.slice(whole.detach(), [self.axes[name]], [tokens.start], [tokens.stop]).detach()
        return LayerCall(lambda _, **given: self.run(tokens, **given), self.layer, (), inputs)


def run_in_chunks(function: TokenFunction, tensors: Tensors, chunks: Sequence[range], watch: BackwardWatch) -> Tensor:
    """Return the function's result for all tokens."""
    call = _ChunkedCall(function, tensors, chunks, watch)
    if not (paddle.is_grad_enabled() and call.needs_gradient):
        with paddle.no_grad():
            return _joined([function.call_for(tokens, tensors).run() for tokens in chunks], _TOKENS)
    # Paddle never frees the arguments of a PyLayer that raised, so the work is done before.
    results = [call.forward(tensors)]
    variables = [*(tensors[name] for name in call.differentiated), *call.trained]
    with _as_written():
        link = paddle.add_n([_Variable.apply(call, index, variable) for index, variable in enumerate(variables)])
    tied = _AllChunks.apply(call, lambda: tensors.values(), results.pop, link)  # noqa: PLW0108
    copy: Tensor = tied.clone()  # Paddle mishandles a hook on a PyLayer's own output
    return copy


class _GradientSum:
    """Adds up what the chunks' backward passes leave in a leaf. Half precision would lose the later chunks' digits."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf
        self._in_float32: paddle.Tensor | None = None

    def collect(self) -> None:
        if self.leaf.dtype not in HALF or self.leaf.grad is None:
            return
        gradient = self.leaf.grad.astype("float32")
        self.leaf.clear_gradient(False)
        if self._in_float32 is None:
            self._in_float32 = gradient
        else:
            self._in_float32.add_(gradient)

    def total(self) -> Tensor | None:
        total: Tensor | None = self.leaf.grad
        if self._in_float32 is not None:
            total = self._in_float32.astype(self.leaf.dtype)
        return total


class _ChunkedCall:
    """One call in chunks. It holds no activation.

    The replay runs on aliases of the parameters. So a parameter itself gets one gradient, the sum, as it does from a
    whole row: its hooks fire once, and data parallelism finds it ready once.
    """

    def __init__(
        self, function: TokenFunction, tensors: Tensors, chunks: Sequence[range], watch: BackwardWatch
    ) -> None:
        self.gradients: dict[int, Tensor | None] = {}  # by the place among the variables, until backward takes them
        self._function = function
        self._chunks = chunks
        self._watch = watch
        self._names = list(tensors)
        self.differentiated = [name for name, tensor in tensors.items() if not tensor.stop_gradient]
        self.trained = [parameter for parameter in function.parameters if not parameter.stop_gradient]
        self._frozen = [parameter for parameter in function.parameters if parameter.stop_gradient]
        self._replay: Replay

    @property
    def needs_gradient(self) -> bool:
        return bool(self.differentiated or self.trained)

    def forward(self, tensors: Tensors) -> Tensor:
        self._replay = Replay(self._function.call_for(range(0), {}))
        with paddle.no_grad():
            pieces = [self._replay.run_first(self._function.call_for(tokens, tensors)) for tokens in self._chunks]
        self._replay.keep_present_settings()
        return _joined(pieces, _TOKENS)

    def backward(self, saved: Sequence[Tensor], result_gradient: Tensor) -> None:
        """Find the `gradients` of the variables: the `differentiated` inputs, and then the `trained` parameters."""
        if paddle.is_grad_enabled():
            raise self._error(tr("its gradient is differentiated again"))
        backward = self._watch.calls.current
        if backward and backward.retains_graph:  # Paddle crashes when it comes to a PyLayer for the second time
            raise self._error(tr("the step keeps its graph, and chunks can be differentiated only once"))
        tensors = dict(zip(self._names, saved, strict=True))
        gradients = self._replay.repeat(partial(self._replay_chunks, tensors, result_gradient.detach()))
        if gradients is None:
            raise self._error(tr("it gave another result in backward, so something has changed since forward"))
        self.gradients = dict(enumerate(gradients))

    def _replay_chunks(self, tensors: Tensors, result_gradient: Tensor) -> list[Tensor | None]:
        axes = self._function.axes
        shared = {name: _GradientSum(_leaf(tensors[name])) for name in self.differentiated if name not in axes}
        pieces: dict[str, list[Any]] = {name: [] for name in self.differentiated if name in axes}
        with (
            parameters_aliased(tree(self._function.layer), self.trained, stop_gradient=False) as aliases,
            set_on_all(self._frozen, "stop_gradient", True),
        ):
            of_parameters = list(map(_GradientSum, aliases))
            for tokens in self._chunks:
                call = self._function.call_for(tokens, tensors)
                leaves = {name: _leaf(call.kwargs[name]) for name in pieces}
                call.kwargs.update(leaves, **{name: each.leaf for name, each in shared.items()})
                self._differentiate(call, result_gradient[:, tokens.start : tokens.stop])
                for name, leaf in leaves.items():
                    pieces[name].append(leaf.grad)
                with _as_written():
                    for each in (*shared.values(), *of_parameters):
                        each.collect()
        with _as_written():
            of_inputs = {name: each.total() for name, each in shared.items()}
            of_inputs |= {name: _joined(each, axes[name]) for name, each in pieces.items()}
            return [*(of_inputs[name] for name in self.differentiated), *(each.total() for each in of_parameters)]

    def _differentiate(self, call: LayerCall, gradient: Tensor) -> None:
        result: Any = self._replay.run_again(call)
        if not result.stop_gradient:  # as it is if all that is trained is an adapter, and that is off
            with muted(Role.FITTING), paddle.no_grad(), _as_written():
                paddle.autograd.backward([result], [gradient])

    def _error(self, why: str) -> BlockChunkError:
        name = type(self._function.layer).__name__
        message = tr("Cannot run {name} in chunks: {why}. Set block_chunk_size=0.", name=name, why=why)
        return self._watch.errors.noted(BlockChunkError(message))


def _as_written() -> Any:
    return paddle.amp.auto_cast(enable=False)


def _leaf(tensor: Any) -> Any:
    leaf = tensor.detach()
    leaf.stop_gradient = False
    return leaf


def _joined(pieces: list[Any], axis: int) -> Tensor:
    with _as_written():
        joined: Tensor = paddle.concat(pieces, axis)
    return joined


class _Variable(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Hands one variable its gradient. Its result only makes backward come here after `_AllChunks`.

    Under `paddle.grad`, a PyLayer must return the gradients that are wanted and no others, and is not told which those
    are. One with a single input is run only if that is wanted.
    """

    @staticmethod
    def forward(ctx: Any, call: _ChunkedCall, index: int, _variable: Tensor) -> object:
        ctx.take_gradient = lambda: call.gradients.pop(index)
        return paddle.zeros([1], "float32")

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> object:
        return ctx.take_gradient()


class _AllChunks(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Stands for a chunked call in the graph. It gets tensors from functions, or they would count as its inputs."""

    @staticmethod
    def forward(ctx: Any, call: _ChunkedCall, get_inputs: Call, take_result: Call, _link: Tensor) -> object:
        ctx.call = call
        ctx.save_for_backward(*(tensor.detach() for tensor in get_inputs()))
        return take_result()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> object:
        with contextlib.ExitStack() as on_failure:  # after which Paddle would keep both arguments for ever
            on_failure.callback(ctx.save_for_backward)
            on_failure.callback(EmptiedTensor, gradient)
            ctx.call.backward(ctx.saved_tensor(), gradient)
            on_failure.pop_all()
        return paddle.zeros([1], "float32")
