"""Runs one call of a layer in slices of its rows, without a graph, and replays each slice in backward.

The slices are not checkpointed into the step's own graph. Paddle's backward goes breadth first, so it would replay them
all at once. Instead one PyLayer stands for the whole call, and differentiates one slice after the other.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import paddle

from paddle_trainer.compat.autograd import Autocast, differentiable_zeros, parameters_aliased
from paddle_trainer.compat.layer_state import set_on_all, tree
from paddle_trainer.compat.parallel import is_sharded
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.levers.replay.fingerprints import HALF, are_close
from paddle_trainer.levers.replay.replay import LayerCall, Replay, floats_in, objects_in
from paddle_trainer.nesting import children, leaves, select, tensors_in, with_tensors
from paddle_trainer.protocols import Tensor

Gradients = list[Tensor | None]

# Any other integers may point at rows. In a slice they would point out of range, and on a GPU that ends the process.
_WITHIN_A_ROW = re.compile(r"(.*_)?(ids|tokens|masks?|labels?|lengths?|lens?|bbox|row_indices)")
_NO_AXIS = Phrase("it returns something that has no axis of samples")


class BatchedCall:
    """A call whose rows are those of its first tensor. A tensor with another first axis is shared by all rows."""

    def __init__(self, call: LayerCall) -> None:
        self.layer = call.layer
        self.whole = call.replacing(paddle.Tensor, lambda tensor: tensor)  # the caller may reuse its containers
        self.inputs = call.inputs
        self.rows = 0
        if self.inputs and self.inputs[0].ndim:
            self.rows = int(self.inputs[0].shape[0])

    @property
    def signature(self) -> tuple[object, ...]:
        """A value that is the same for calls that differ only in their sizes and values."""
        fields = enumerate(leaves(self.whole.arguments))
        tensors = [(index, self.has_rows(leaf)) for index, leaf in fields if isinstance(leaf, paddle.Tensor)]
        return (*self.whole.kwargs, *tensors)

    def has_rows(self, tensor: Tensor) -> bool:
        return bool(tensor.ndim and tensor.shape[0] == self.rows)

    def take(self, rows: range) -> LayerCall:
        """Make the call for some rows, with inputs that are cut off from the graph."""

        def take_input(whole: Tensor) -> Tensor:
            part = whole.detach()
            if self.has_rows(whole):
                part = select(part, rows).detach()
            part.stop_gradient = whole.stop_gradient
            return part

        return self.whole.replacing(paddle.Tensor, take_input)

    def share_of(self, output: Tensor, rows: range) -> Tensor:
        """Take the entries of some rows from an output that has as many for each row, such as one for each token."""
        per_row = output.shape[0] // self.rows
        return output[rows.start * per_row : rows.stop * per_row]

    def check_arguments(self) -> None:
        """Refuse arguments that may hold samples or point at them."""
        _refuse_objects(self.whole.arguments, lambda kind: tr("it takes a {kind}, which may hold samples", kind=kind))
        names = list(inspect.signature(self.layer.forward).parameters)
        names += [""] * len(self.whole.args)
        has_only_integers = not floats_in(self.inputs)
        for argument, value in [*zip(names, self.whole.args, strict=False), *self.whole.kwargs.items()]:
            for name, tensor in _named_tensors(argument, value):
                is_token_ids = has_only_integers and tensor is self.inputs[0]
                if tensor.is_integer() and tensor.ndim and not (is_token_ids or _WITHIN_A_ROW.fullmatch(name)):
                    raise UnsplittableError(
                        tr("the integers in its argument {name!r} may point at other samples", name=name)
                    )

    def check_first_axis(self) -> None:
        """Run two rows together and apart, to see that the first axis of the inputs and outputs is the samples'."""
        with paddle.no_grad(), preserved_paddle_random_state(), set_on_all(tree(self.layer), "training", False):
            together, *apart = (floats_in(self.take(rows).run()) for rows in (range(2), range(1), range(1, 2)))
            if any(not output.ndim for output in together):
                raise UnsplittableError(_NO_AXIS.say())
            joined = [paddle.concat(list(pieces)) for pieces in zip(*apart, strict=True)]
        if [output.shape for output in joined] != [output.shape for output in together]:
            raise UnsplittableError(tr("the first axis of what it returns is not that of the samples"))
        half = Autocast().is_on or any(output.dtype in HALF for output in together)
        if not all(map(partial(are_close, half=half), joined, together)):
            raise UnsplittableError(tr("its samples affect each other"))


def _refuse_objects(value: object, why: Callable[[str], str]) -> None:
    objects = objects_in(value)
    if objects:
        raise UnsplittableError(why(type(objects[0]).__name__))


def _named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Give each tensor with its key in the innermost mapping, or else with the argument's name."""
    if isinstance(value, paddle.Tensor):
        yield name, value
    for key, item in children(value) or ():
        yield from _named_tensors(str(key) if isinstance(value, Mapping) else name, item)


class SplitCall:
    """A call in slices. `variables` are the inputs and the parameters that get a gradient from it.

    The replay runs on aliases of the parameters. So a parameter itself gets one gradient, the sum, as it does from a
    whole batch: its hooks fire once, and `paddle.grad` leaves no trace in it.
    """

    def __init__(self, call: BatchedCall, slices: list[range]) -> None:
        self.call = call
        self.slices = slices
        parameters = call.layer.parameters()
        self.trained = [parameter for parameter in parameters if not parameter.stop_gradient]
        self._frozen = [parameter for parameter in parameters if parameter.stop_gradient]
        self._aliased = self.trained
        self._anchors: list[Tensor] = []
        if self.trained and any(map(is_sharded, parameters)):
            # Sharding stage 3 gathers and reduces by hooks on the parameters themselves, so they can have no aliases.
            # Something else must then make backward come here.
            self._aliased = []
            self._anchors = [differentiable_zeros([], "float32")]
        self.differentiated_inputs = [tensor for tensor in call.inputs if not tensor.stop_gradient]
        self.variables = [*self.differentiated_inputs, *self._aliased, *self._anchors]
        self._replay = Replay(call.whole)
        self.watching_weights = contextlib.ExitStack()  # from forward until the replay. Close it if none comes.

    def forward(self, backward: Callable[[Gradients], Gradients]) -> object:
        """Return the whole batch's result. Paddle calls `backward` with its gradients, for those of `variables`."""
        needs_graph = paddle.is_grad_enabled() and bool(self.variables)
        with paddle.no_grad():
            nesting, outputs = self._run_slices(self._replay.run_first if needs_graph else LayerCall.run)
        if not outputs or any(output.shape[0] % self.call.rows for output in outputs):
            raise UnsplittableError(_NO_AXIS.say())
        if needs_graph and floats_in(outputs):
            self.watching_weights.enter_context(self._replay.overwritten.watching())
            outputs = _attach(outputs, backward, self.variables)
        return with_tensors(nesting, outputs)

    def _run_slices(self, run: Callable[[LayerCall], object]) -> tuple[object, list[Tensor]]:
        """Return how the layer nests its outputs, and the whole batch's tensors that belong there."""
        pieces = []
        for rows in self.slices:
            result = run(self.call.take(rows))
            _refuse_objects(result, lambda kind: tr("it returns a {kind}, which may hold samples", kind=kind))
            pieces.append(list(tensors_in(result)))
            if any(not piece.ndim for piece in pieces[-1]):
                raise UnsplittableError(_NO_AXIS.say())
            result = with_tensors(result, [paddle.empty([0])] * len(pieces[-1]))
        # One output at a time, so that only one is ever there twice.
        return result, [self.join([of_slice.pop(0) for of_slice in pieces]) for _ in range(len(pieces[0]))]

    def join(self, pieces: list[Tensor]) -> Tensor:
        with paddle.amp.auto_cast(enable=False):
            joined: Tensor = paddle.concat(pieces)
        return joined

    def gradients(self, output_gradients: Gradients) -> Gradients:
        """Replay the slices, and return the gradients of `variables`. An unused parameter has None."""
        self.watching_weights.close()
        if paddle.is_grad_enabled():
            raise UnsplittableError(tr("its gradient is differentiated again"))
        gradients = self._replay.repeat(partial(self._replay_slices, output_gradients))
        if gradients is None:
            raise UnsplittableError(tr("it gave another result in backward, so something has changed since forward"))
        return gradients

    def _replay_slices(self, output_gradients: Gradients) -> Gradients:
        with (
            parameters_aliased(tree(self.call.layer), self._aliased, stop_gradient=False) as aliases,
            set_on_all(self._frozen, "stop_gradient", True),
        ):
            by_slice = [self._replay_slice(rows, output_gradients) for rows in self.slices]
        gradients: Gradients = []
        for whole, *pieces in zip(self.differentiated_inputs, *by_slice, strict=True):
            if self.call.has_rows(whole):
                gradients.append(paddle.concat(pieces))
            else:
                gradients.append(paddle.add_n(pieces))
        return [*gradients, *(alias.grad for alias in aliases), *map(paddle.zeros_like, self._anchors)]

    def _replay_slice(self, rows: range, output_gradients: Gradients) -> list[Tensor]:
        """Add one slice's gradient to the parameters, and return that of each input that needs one."""
        call = self.call.take(rows)
        roots, root_gradients = self._roots(self._replay.run_again(call), rows, output_gradients)
        if roots:
            with muted(Role.FITTING), paddle.no_grad(), paddle.amp.auto_cast(enable=False):
                paddle.autograd.backward(roots, root_gradients)
        return [_gradient_or_zeros(tensor) for tensor in call.inputs if not tensor.stop_gradient]

    def _roots(self, result: object, rows: range, output_gradients: Gradients) -> tuple[list[Tensor], list[Tensor]]:
        """Make a new root for each output that backward needs, since one may be there twice, or lead to another."""
        roots, root_gradients = [], []
        with paddle.set_grad_enabled(True), paddle.amp.auto_cast(enable=False):
            for output, gradient in zip(floats_in(result), output_gradients, strict=True):
                if gradient is not None and not output.stop_gradient:
                    roots.append(output.unsqueeze(0))
                    root_gradients.append(self.call.share_of(gradient.detach(), rows).unsqueeze(0))
        return roots, root_gradients


def _gradient_or_zeros(tensor: Tensor) -> Tensor:
    gradient = tensor.grad
    if gradient is None:  # Paddle crashes if a None reaches an operator
        gradient = paddle.zeros_like(tensor)
    return gradient


def _attach(outputs: list[Tensor], backward: Callable[[Gradients], Gradients], variables: list[Tensor]) -> list[Tensor]:
    """Tie outputs that were made without a graph to the variables that they depend on."""
    tied = _WholeCall.apply(floats_in(outputs).copy, backward, *variables)
    # Copies, because Paddle mishandles a hook on a PyLayer's own output, and a gradient asked for there.
    copies = map(paddle.clone, tensors_in(tied))
    return [next(copies) if output.is_floating_point() else output for output in outputs]


class _WholeCall(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Stands for a split call in the graph. It gets its outputs from a function, or they would count as inputs."""

    @staticmethod
    def forward(ctx: Any, get_outputs: Callable[[], list[Tensor]], backward: object, *variables: Tensor) -> object:
        ctx.run_backward = backward
        ctx.set_materialize_grads(False)  # an output that the loss ignores must leave its parameters without one
        return tuple(output.detach() for output in get_outputs())

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> object:
        return tuple(ctx.run_backward(list(output_gradients)))
