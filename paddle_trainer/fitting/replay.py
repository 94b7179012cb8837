"""The passes of one layer that is split: the first, the replay in backward, and a check before either."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import _C_ops

from paddle_trainer.compat.autograd import Autocast, differentiable_zeros, stand_in
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.parallel import is_sharded
from paddle_trainer.compat.patching import (
    collectives_intercepted,
    intercepted,
    not_intercepted,
    set_on_all,
    without_dropout,
)
from paddle_trainer.compat.random_state import PaddleRandomState, preserved_paddle_random_state
from paddle_trainer.compat.tensors import tree
from paddle_trainer.fitting import provenance
from paddle_trainer.fitting.changes import Changes
from paddle_trainer.fitting.sketches import HALF, REPLAY_SHARE, are_small, gap, sketch, tolerance
from paddle_trainer.fitting.splitting import UnsplittableError, refusing
from paddle_trainer.nesting import children, leaves, map_leaves, select, tensors_in, with_tensors
from paddle_trainer.protocols import Call, Layer, Tensor

Tensors = list[Tensor]
Gradients = list[Tensor | None]

_PLAIN = (paddle.Tensor, Number, str, type(None), type(paddle.float32))
# Any other integers may point at rows. In a part they would point out of range, and on a GPU that ends the process.
_WITHIN_A_ROW = re.compile(r"(.*_)?(ids|tokens|masks?|labels?|lengths?|lens?|bbox|row_indices)")
_CHECKED_ROWS = 4


def floats_in(value: object) -> Tensors:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def opaque_in(value: object) -> list[object]:
    return [leaf for leaf in leaves(value) if not issubclass(type(leaf), _PLAIN)]


def refuse_opaque(value: object, role: str) -> None:
    if opaque := opaque_in(value):
        raise UnsplittableError(f"it {role} a {type(opaque[0]).__name__}, which may hold samples")


class LayerCall:
    """The rows are those of the first tensor. A tensor with another first axis is shared by all rows."""

    def __init__(self, layer: Layer, run: Call, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.layer = layer
        self.arguments = args, kwargs
        self.inputs = list({id(tensor): tensor for tensor in tensors_in(self.arguments)}.values())
        self.rows = int(self.inputs[0].shape[0]) if self.inputs and self.inputs[0].ndim else 0
        self._run = run

    def has_rows(self, tensor: Tensor) -> bool:
        return bool(tensor.ndim and tensor.shape[0] == self.rows)

    @property
    def form(self) -> tuple[object, ...]:
        """The same for calls that differ only in their sizes and values."""
        fields = (self.has_rows(leaf) if isinstance(leaf, paddle.Tensor) else None for leaf in leaves(self.arguments))
        return (*self.arguments[1], *fields)

    def refuse_pointers(self) -> None:
        args, kwargs = self.arguments
        names = [*inspect.signature(self.layer.forward).parameters, *[""] * len(args)]
        for name, tensor in _named(dict(enumerate(args)) | kwargs, ""):
            name = names[name] if isinstance(name, int) else name  # noqa: PLW2901
            is_ids = tensor is self.inputs[0] and not any(other.is_floating_point() for other in self.inputs)
            if tensor.is_integer() and tensor.ndim and not (is_ids or _WITHIN_A_ROW.fullmatch(name)):
                raise UnsplittableError(f"the integers in its argument {name!r} may point at other samples")

    def share(self, tensor: Tensor, rows: range) -> Tensor:
        """The entries of these rows, in a first axis that has as many for each row, such as one for each token."""
        each = tensor.shape[0] // self.rows
        return tensor[rows.start * each : rows.stop * each]

    def run_with(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        return self._run(self.layer, *args, **kwargs)

    def take(self, rows: range | None = None) -> Tensors:
        """The inputs, or those of some rows, cut off from the graph."""
        taken = [each.detach() for each in self.inputs]
        taken = [select(each, rows).detach() if rows and self.has_rows(each) else each for each in taken]
        for part, whole in zip(taken, self.inputs, strict=True):
            part.stop_gradient = whole.stop_gradient
        return taken

    def run(self, inputs: Tensors) -> object:
        parts = dict(zip(map(id, self.inputs), inputs, strict=True))
        return self.run_with(*map_leaves(lambda leaf: parts.get(id(leaf), leaf), self.arguments))


def _named(value: object, name: int | str) -> Iterator[tuple[int | str, Tensor]]:
    if isinstance(value, paddle.Tensor):
        yield name, value
    for key, item in children(value) or ():
        yield from _named(item, key if isinstance(value, Mapping) else name)


class Differentiation:
    """Adds up the gradients of a call's inputs and parameters, over parts of its rows.

    The parts run on stand-ins that share the parameters' memory. So a parameter itself gets one gradient, the sum, as
    it does from a whole batch: its hooks fire once, and `paddle.grad` leaves no trace in it.
    """

    def __init__(self, call: LayerCall, layers: list[Layer], parameters: Tensors) -> None:
        self._call = call
        self._layers = layers
        self._stand_ins = {id(parameter): stand_in(parameter) for parameter in parameters}
        for each in self._stand_ins.values():
            each.stop_gradient = False  # as in the first pass, even if the parameter has been frozen since
        self._of_inputs: list[Gradients] = []

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        slots = [
            (layer._parameters, name, parameter)
            for layer in self._layers
            for name, parameter in layer._parameters.items()
            if id(parameter) in self._stand_ins
        ]
        try:
            for table, name, parameter in slots:
                table[name] = self._stand_ins[id(parameter)]
            yield
        finally:
            for table, name, parameter in slots:
                table[name] = parameter

    def add(self, rows: range, cotangents_of: Callable[[Tensors], Gradients]) -> None:
        """`cotangents_of` takes the part's floating-point outputs, and gives the gradient of each."""
        with paddle.set_grad_enabled(True):
            inputs = self._call.take(rows)
            outputs = floats_in(self._call.run(inputs))
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            pairs = zip(outputs, cotangents_of([output.detach() for output in outputs]), strict=True)
            wanted = [(each, gradient) for each, gradient in pairs if gradient is not None and not each.stop_gradient]
            with paddle.set_grad_enabled(True):  # new roots, since an output may be there twice, or lead to another
                roots = [(output.unsqueeze(0), cotangent.unsqueeze(0)) for output, cotangent in wanted]
            del outputs, wanted, pairs
            if roots:
                with not_intercepted():
                    paddle.autograd.backward(*map(list, zip(*roots, strict=True)))
            # Not None: Paddle crashes if that reaches an operator.
            self._of_inputs.append([None if part.stop_gradient else _gradient_or_zeros(part) for part in inputs])

    def gradients(self) -> Gradients:
        """Of the inputs that need one, then of the parameters. An unused parameter has None."""
        of_inputs = [
            paddle.concat(list(parts)) if self._call.has_rows(whole) else paddle.add_n(list(parts))
            for whole, *parts in zip(self._call.inputs, *self._of_inputs, strict=True)
            if parts[0] is not None
        ]
        return [*of_inputs, *(each._grad_ivar() for each in self._stand_ins.values())]


def _gradient_or_zeros(tensor: Tensor) -> Tensor:
    gradient = tensor._grad_ivar()
    return paddle.zeros_like(tensor) if gradient is None else gradient


class Subject:
    """A call that may be split, with what is known of the code behind it."""

    def __init__(self, call: LayerCall) -> None:
        self.call = call
        self.layers = tree(call.layer)
        # A recurrent layer reads its weights from a list of its own, where they would have no stand-ins.
        self.is_known = all(provenance.is_known(layer) and "_all_weights" not in vars(layer) for layer in self.layers)
        self.hooks = provenance.users_hooks(self.layers)
        found = {id(each): each for layer in self.layers for each in layer._parameters.values() if each is not None}
        self.parameters = [parameter for parameter in found.values() if not parameter.stop_gradient]
        self.frozen = [parameter for parameter in found.values() if parameter.stop_gradient]
        self.is_sharded = any(map(is_sharded, found.values()))

    @property
    def runs_users_code(self) -> bool:
        return not self.is_known or bool(self.hooks)

    def refuse_batch_norm(self) -> None:
        if reason := provenance.batch_norm_among(layer for layer in self.layers if layer.training):
            raise UnsplittableError(reason)

    @contextlib.contextmanager
    def guarded(self, *, keeps_changes: bool = False) -> Iterator[None]:
        """The user's code inside runs more than once, and without a graph. So it may keep no tensor, nor use one that
        belongs to the batch's graph. Whatever else it changes is undone, apart from once."""
        if not self.runs_users_code:
            yield
            return
        hooks = [table[key] for table, key in self.hooks if key in table]
        changes = Changes(hooks) if self.is_known else Changes(self.call.layer, self.call.inputs)
        try:
            with (
                changes,
                provenance.only_observing(self.hooks if self.is_known else []),
                provenance.gradient_hooks_refused(),
                collectives_intercepted(None if self.is_known else refusing("it communicates with other ranks")),
            ):
                self._refuse_outside_tensors(changes.tensors)
                yield
            # A hook on a known layer sees only parts, so even a number that it keeps may be wrong.
            if changes.wrote_a_tensor or changes.kept(paddle.Tensor, *((np.ndarray, float) if self.is_known else ())):
                raise UnsplittableError("it keeps or changes a tensor")
        except BaseException:
            changes.undo()
            raise
        if not keeps_changes:
            changes.undo()

    def _refuse_outside_tensors(self, reachable: Tensors) -> None:
        """A gradient may flow only to the inputs, and to the parameters by way of the layers' own tables."""
        parameters = (parameter for layer in self.layers for parameter in layer._parameters.values())
        own = set(map(id, [*self.call.inputs, *parameters]))
        outside = [tensor for tensor in reachable if not tensor.stop_gradient and id(tensor) not in own]
        if any(not (self.is_known and tensor.is_leaf) for tensor in outside):  # a hook that only watches may see any
            raise UnsplittableError("it reaches a parameter or a result other than through its sublayers and arguments")


class Replay:
    def __init__(self, subject: Subject, parts: list[range]) -> None:
        self.subject = subject
        self._call = subject.call
        self._parts = parts
        self._autocast = Autocast()
        self._random_states: list[PaddleRandomState] = []  # at the start of each part
        self._streams: list[PaddleRandomState] = []  # as far as each has drawn in a whole first pass
        self._sketches: list[Tensors] = []  # for each part, of each output
        self._is_half = self._autocast.is_on
        self._state = Changes(*[] if subject.is_known else [subject.call.layer])
        # Sharding stage 3 gathers and reduces by hooks on the parameters themselves, so they can have no stand-ins.
        self._parameters = [] if subject.is_sharded else subject.parameters
        self._anchor = [differentiable_zeros([], "float32")] if subject.is_sharded and subject.parameters else []
        self.variables = [*(each for each in self._call.inputs if not each.stop_gradient), *self._parameters]
        self.variables += self._anchor

    def first_pass(self) -> tuple[object, Tensors]:
        """The form of what the layer returns, and the whole batch's tensors that belong in it."""
        will_replay = paddle.is_grad_enabled() and bool(self.variables)
        with paddle.no_grad(), self.subject.guarded(keeps_changes=True):
            result, outputs = self._run_in_parts() if self.subject.is_known else self._run_whole()
            refuse_opaque(result, "returns")
            if not outputs or any(not each.ndim or each.shape[0] % self._call.rows for each in outputs):
                raise UnsplittableError("it returns something that has no axis of samples")
            floats = floats_in(outputs)
            self._is_half |= any(output.dtype in HALF for output in floats)
            if will_replay:
                self._sketches = [[sketch(self._call.share(each, rows)) for each in floats] for rows in self._parts]
        self._state.take_snapshot()
        return result, outputs

    def _run_in_parts(self) -> tuple[object, Tensors]:
        pieces = []
        for rows in self._parts:
            self._random_states.append(PaddleRandomState())
            result = self._call.run(self._call.take(rows))
            pieces.append(list(tensors_in(result)))
            result = with_tensors(result, [paddle.empty([0])] * len(pieces[-1]))
        # One output at a time, so that only one is ever there twice.
        return result, [self._join([piece.pop(0) for piece in pieces]) for _ in range(len(pieces[0]))]

    def _join(self, pieces: Tensors) -> Tensor:
        with paddle.amp.auto_cast(enable=False):
            joined: Tensor = paddle.concat(pieces)
        return joined

    def _run_whole(self) -> tuple[object, Tensors]:
        self._random_states = [PaddleRandomState()] * len(self._parts)
        with intercepted(_C_ops, "dropout", self._dropout), intercepted(_C_ops, "uniform", self._uniform):
            result = self._call.run_with(*self._call.arguments)
        return result, list(tensors_in(result))

    def _dropout(self, dropout: Call, values: Tensor, *args: object) -> object:
        _, _, is_test, *_ = args
        if is_test or not values.ndim or values.shape[0] % self._call.rows:
            return dropout(values, *args)
        pieces = self._draw(lambda rows: dropout(self._call.share(values, rows), *args))
        if isinstance(pieces[0], paddle.Tensor):
            return self._join(pieces)
        return self._join([piece[0] for piece in pieces]), None  # Paddle 2 returns the mask too

    def _uniform(self, uniform: Call, shape: Sequence[int], *args: object, **kwargs: object) -> object:
        """As drop path draws it, for each row."""
        if isinstance(shape, paddle.Tensor) or not len(shape) or shape[0] != self._call.rows:
            return uniform(shape, *args, **kwargs)
        return self._join(self._draw(lambda rows: uniform([len(rows), *list(shape)[1:]], *args, **kwargs)))

    def _draw(self, for_rows: Callable[[range], Any]) -> list[Any]:
        """Each part draws from a generator of its own, which its replay can start again."""
        seeds = [] if self._streams else paddle.randint(1 << 30, shape=[len(self._parts)]).tolist()
        pieces = []
        with preserved_paddle_random_state():
            for index, seed in enumerate(seeds):
                paddle.seed(seed)
                self._random_states[index] = PaddleRandomState()
            self._streams = self._streams or list(self._random_states)
            for index, rows in enumerate(self._parts):
                self._streams[index].restore()
                pieces.append(for_rows(rows))
                self._streams[index] = PaddleRandomState()
        return pieces

    def gradients(self, cotangents: Gradients) -> Gradients:
        """Of `variables`."""
        if paddle.is_grad_enabled():
            raise UnsplittableError("its gradient is differentiated again")
        if self._state.differs_from_snapshot():  # a setting may change the gradient and leave the outputs alone
            raise UnsplittableError("its attributes change between forward and backward")
        differentiation = Differentiation(self._call, self.subject.layers, self._parameters)
        replayed: list[Tensors] = []

        def cotangents_of(rows: range, outputs: Tensors) -> Gradients:
            replayed.append(self._sketches_of_replay(outputs))
            return [None if each is None else self._call.share(each, rows) for each in cotangents]

        with (
            differentiation.standing_in(),
            set_on_all(self.subject.frozen, "stop_gradient", True),
            preserved_paddle_random_state(),
            self._autocast,
            self.subject.guarded(),
        ):
            for rows, random_state in zip(self._parts, self._random_states, strict=True):
                random_state.restore()
                differentiation.add(rows, partial(cotangents_of, rows))
        self._verify(replayed)
        return [*differentiation.gradients(), *map(paddle.zeros_like, self._anchor)]

    def _sketches_of_replay(self, outputs: Tensors) -> Tensors:
        return list(map(sketch, outputs))

    def _verify(self, replayed: list[Tensors]) -> None:
        by_output = zip(zip(*replayed, strict=True), zip(*self._sketches, strict=True), strict=True)
        if not are_small([gap(*pair) for pair in by_output], REPLAY_SHARE * tolerance(half=self._is_half)):
            raise UnsplittableError("some samples, run again, gave another result than they did in the batch")


def refuse_mixing(subject: Subject, size: int) -> None:
    """Runs a few rows together and apart. That can only refute, but it does so before a step's work is lost, and it
    finds rows that affect each other in the gradient alone, as they do behind a gate that starts at zero."""
    subject.refuse_batch_norm()
    count = min(max(size, 2), _CHECKED_ROWS, subject.call.rows)
    in_evaluation = [layer for layer in subject.layers if provenance.is_known(layer)]  # fused attention drops out
    try:
        with (
            preserved_paddle_random_state(),
            without_dropout(),
            intercepted(_C_ops, "uniform", _middle_of_the_range),
            set_on_all(in_evaluation, "training", False),
        ):
            together = _sample(subject, [range(count)])
            apart = _sample(subject, [range(count // 2), range(count // 2, count)])
    except Exception as error:
        if subject.is_known and is_out_of_memory(error):
            return
        raise
    if apart.shapes != together.shapes:
        raise UnsplittableError("the first axis of what it returns is not that of the samples")
    gaps = [gap([found], [expected]) for found, expected in zip(apart.sketches, together.sketches, strict=True)]
    if not are_small(gaps, tolerance(half=together.is_half)):
        raise UnsplittableError("its samples affect each other")


def _middle_of_the_range(
    uniform: Call, shape: object, dtype: object, low: float, high: float, *args: object, **kwargs: object
) -> object:
    return paddle.full_like(uniform(shape, dtype, low, high, *args, **kwargs), (low + high) / 2)


class _Sample(NamedTuple):
    shapes: list[list[int]]
    sketches: Tensors  # of each output and then, for the user's code, of the gradients
    is_half: bool


def _sample(subject: Subject, parts: list[range]) -> _Sample:
    call = subject.call
    pieces: list[Tensors] = []

    def note(outputs: Tensors) -> Gradients:
        if any(not output.ndim for output in outputs):
            raise UnsplittableError("it returns something that has no axis of samples")
        pieces.append(outputs)
        return [(paddle.tanh(output.astype("float32")) + 0.5).astype(output.dtype) for output in outputs]

    gradients = []
    if subject.runs_users_code and not subject.is_sharded:
        differentiation = Differentiation(call, subject.layers, subject.parameters)
        with differentiation.standing_in(), subject.guarded():
            for rows in parts:
                differentiation.add(rows, note)
        gradients = [sketch(each) for each in differentiation.gradients() if each is not None and each.is_dense()]
    else:
        with paddle.no_grad(), subject.guarded():
            for rows in parts:
                note(floats_in(call.run(call.take(rows))))
    outputs = [paddle.concat(list(each)) for each in zip(*pieces, strict=True)]
    half = Autocast().is_on or any(output.dtype in HALF for output in outputs)
    sketches = [*map(sketch, outputs), paddle.concat([paddle.zeros([1], "float32"), *gradients])]
    return _Sample([list(output.shape) for output in outputs], sketches, half)
