"""The passes of one backbone that is split: the first, the replay in backward, and a check before either."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Number

import paddle

from paddle_trainer.compat.autograd import Autocast, differentiable_zeros, standing_in
from paddle_trainer.compat.modes import set_on_all
from paddle_trainer.compat.parallel import is_sharded
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import PaddleRandomState, preserved_paddle_random_state
from paddle_trainer.compat.tensors import tree
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.levers.replay.sketches import HALF, REPLAY_SHARE, are_small, gap, sketch, tolerance
from paddle_trainer.levers.replay.snapshots import Overwritten, settings_of
from paddle_trainer.nesting import children, copied, leaves, map_leaves, select, tensors_in, with_tensors
from paddle_trainer.protocols import Call, Layer, Tensor

Tensors = list[Tensor]
Gradients = list[Tensor | None]

_PLAIN = (paddle.Tensor, Number, str, type(None), type(paddle.float32))
# Any other integers may point at rows. In a part they would point out of range, and on a GPU that ends the process.
_WITHIN_A_ROW = re.compile(r"(.*_)?(ids|tokens|masks?|labels?|lengths?|lens?|bbox|row_indices)")
_NO_AXIS = "it returns something that has no axis of samples"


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
        self.arguments = copied(args), copied(kwargs)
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

    def take(self, rows: range) -> Tensors:
        """The inputs of some rows, cut off from the graph."""
        taken = [each.detach() for each in self.inputs]
        taken = [select(each, rows).detach() if self.has_rows(each) else each for each in taken]
        for part, whole in zip(taken, self.inputs, strict=True):
            part.stop_gradient = whole.stop_gradient
        return taken

    def run(self, inputs: Tensors) -> object:
        parts = dict(zip(map(id, self.inputs), inputs, strict=True))
        args, kwargs = map_leaves(lambda leaf: parts.get(id(leaf), leaf), self.arguments)
        return self._run(self.layer, *args, **kwargs)


def _named(value: object, name: int | str) -> Iterator[tuple[int | str, Tensor]]:
    if isinstance(value, paddle.Tensor):
        yield name, value
    for key, item in children(value) or ():
        yield from _named(item, key if isinstance(value, Mapping) else name)


class Replay:
    """Runs a call in parts without a graph, and later each part again with one.

    The parts run on stand-ins that share the parameters' memory. So a parameter itself gets one gradient, the sum, as
    it does from a whole batch: its hooks fire once, and `paddle.grad` leaves no trace in it.
    """

    def __init__(self, call: LayerCall, parts: list[range]) -> None:
        self.call = call
        self._parts = parts
        self._layers = tree(call.layer)
        self._settings = settings_of(self._layers)  # the caller may switch an adapter before backward
        self._autocast = Autocast()
        self._random_states: list[PaddleRandomState] = []  # at the start of each part
        self._sketches: list[Tensors] = []  # for each part, of each output
        self._is_half = self._autocast.is_on
        found = {id(each): each for layer in self._layers for each in layer._parameters.values() if each is not None}
        self.trained = [parameter for parameter in found.values() if not parameter.stop_gradient]
        self.overwritten = Overwritten(found.values())  # between the first pass and backward
        self._frozen = [parameter for parameter in found.values() if parameter.stop_gradient]
        # Sharding stage 3 gathers and reduces by hooks on the parameters themselves, so they can have no stand-ins.
        are_sharded = any(map(is_sharded, found.values()))
        self._parameters = [] if are_sharded else self.trained
        self._anchor = [differentiable_zeros([], "float32")] if are_sharded and self.trained else []
        self.variables = [*(each for each in call.inputs if not each.stop_gradient), *self._parameters, *self._anchor]

    def first_pass(self) -> tuple[object, Tensors]:
        """The form of what the layer returns, and the whole batch's tensors that belong in it."""
        will_replay = paddle.is_grad_enabled() and bool(self.variables)
        with paddle.no_grad():
            result, outputs = self._run_in_parts()
            if not outputs or any(each.shape[0] % self.call.rows for each in outputs):
                raise UnsplittableError(_NO_AXIS)
            floats = floats_in(outputs)
            self._is_half |= any(output.dtype in HALF for output in floats)
            if will_replay:
                self._sketches = [[sketch(self.call.share(each, rows)) for each in floats] for rows in self._parts]
        return result, outputs

    def _run_in_parts(self) -> tuple[object, Tensors]:
        pieces = []
        for rows in self._parts:
            self._random_states.append(PaddleRandomState())
            result = self.call.run(self.call.take(rows))
            refuse_opaque(result, "returns")
            pieces.append(list(tensors_in(result)))
            if any(not each.ndim for each in pieces[-1]):
                raise UnsplittableError(_NO_AXIS)
            result = with_tensors(result, [paddle.empty([0])] * len(pieces[-1]))
        # One output at a time, so that only one is ever there twice.
        return result, [self._join([piece.pop(0) for piece in pieces]) for _ in range(len(pieces[0]))]

    def _join(self, pieces: Tensors) -> Tensor:
        with paddle.amp.auto_cast(enable=False):
            joined: Tensor = paddle.concat(pieces)
        return joined

    def gradients(self, cotangents: Gradients) -> Gradients:
        """Of `variables`. An unused parameter has None."""
        if paddle.is_grad_enabled():
            raise UnsplittableError("its gradient is differentiated again")
        replayed: list[Tensors] = []
        of_parts = []

        def cotangents_of(rows: range, outputs: Tensors) -> Gradients:
            replayed.append(self._sketches_of_replay(outputs))
            return [None if each is None else self.call.share(each, rows) for each in cotangents]

        with self._as_at_first() as stand_ins:
            for rows, random_state in zip(self._parts, self._random_states, strict=True):
                random_state.restore()
                of_parts.append(self._differentiate(rows, partial(cotangents_of, rows)))
        self._verify(replayed)
        of_inputs = [
            paddle.concat(list(parts)) if self.call.has_rows(whole) else paddle.add_n(list(parts))
            for whole, *parts in zip(self.call.inputs, *of_parts, strict=True)
            if parts[0] is not None
        ]
        return [*of_inputs, *(each._grad_ivar() for each in stand_ins), *map(paddle.zeros_like, self._anchor)]

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[Tensors]:
        with (
            self._settings.in_place(),
            standing_in(self._layers, self._parameters, stop_gradient=False) as stand_ins,
            set_on_all(self._frozen, "stop_gradient", True),
            preserved_paddle_random_state(),
            self._autocast,
        ):
            yield stand_ins

    def _differentiate(self, rows: range, cotangents_of: Callable[[Tensors], Gradients]) -> Gradients:
        """Adds one part's gradient to the parameters, and gives that of its inputs."""
        # As in a whole batch, backward reads the weights as they are by then.
        with paddle.set_grad_enabled(True), self.overwritten.taken_back():
            inputs = self.call.take(rows)
            outputs = floats_in(self.call.run(inputs))
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            pairs = zip(outputs, cotangents_of([output.detach() for output in outputs]), strict=True)
            wanted = [(each, gradient) for each, gradient in pairs if gradient is not None and not each.stop_gradient]
            with paddle.set_grad_enabled(True):  # new roots, since an output may be there twice, or lead to another
                roots = [(output.unsqueeze(0), cotangent.unsqueeze(0)) for output, cotangent in wanted]
            del outputs, wanted, pairs
            if roots:
                with muted(Role.FITTING):
                    paddle.autograd.backward(*map(list, zip(*roots, strict=True)))
            # Not None: Paddle crashes if that reaches an operator.
            return [None if part.stop_gradient else _gradient_or_zeros(part) for part in inputs]

    def _sketches_of_replay(self, outputs: Tensors) -> Tensors:
        return list(map(sketch, outputs))

    def _verify(self, replayed: list[Tensors]) -> None:
        by_output = zip(zip(*replayed, strict=True), zip(*self._sketches, strict=True), strict=True)
        if not are_small([gap(*pair) for pair in by_output], REPLAY_SHARE * tolerance(half=self._is_half)):
            raise UnsplittableError("it gave another result in backward, so something has changed since forward")


def _gradient_or_zeros(tensor: Tensor) -> Tensor:
    gradient = tensor._grad_ivar()
    return paddle.zeros_like(tensor) if gradient is None else gradient


def refuse_other_axes(call: LayerCall) -> None:
    """Runs two rows together and apart, to see that the first axis of the arguments and the outputs is the samples'."""
    with paddle.no_grad(), preserved_paddle_random_state(), set_on_all(tree(call.layer), "training", False):
        together, *apart = (floats_in(call.run(call.take(rows))) for rows in (range(2), range(1), range(1, 2)))
        if any(not output.ndim for output in together):
            raise UnsplittableError(_NO_AXIS)
        joined = [paddle.concat(list(pieces)) for pieces in zip(*apart, strict=True)]
    if [each.shape for each in joined] != [each.shape for each in together]:
        raise UnsplittableError("the first axis of what it returns is not that of the samples")
    gaps = [gap([sketch(found)], [sketch(expected)]) for found, expected in zip(joined, together, strict=True)]
    if not are_small(gaps, tolerance(half=Autocast().is_on or any(output.dtype in HALF for output in together))):
        raise UnsplittableError("its samples affect each other")
