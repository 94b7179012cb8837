"""One update of an optimizer whose state lives on the host."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from paddle_trainer.compat import optimizer_state as state
from paddle_trainer.compat.optimizers import parameters_of
from paddle_trainer.compat.storage import COPY_TO, bytes_of, second_handle
from paddle_trainer.levers.optimizer_state.pieces import Conveyor, Piece, move_to_host, stretches
from paddle_trainer.levers.optimizer_state.sizes import piece_bytes
from paddle_trainer.nesting import map_leaves, tensors_in
from paddle_trainer.protocols import Call, Optimizer, Tensor

Pair = tuple[Tensor, Tensor]  # a parameter and its gradient


def piece_bytes_of(optimizer: Optimizer) -> int:
    return piece_bytes(max(map(bytes_of, parameters_of(optimizer)), default=0))


class Update:
    """Brings each parameter's state to the device for Paddle's own code to update, and takes it back.

    The state of a large parameter comes in several pieces, if the kernel is elementwise. That then runs once for each.
    """

    def __init__(self, optimizer: Optimizer, gradients: object) -> None:
        """`gradients` is a list of pairs, or a group's dict with one in it."""
        self.optimizer = optimizer
        self.pairs = state.pairs_in(gradients)  # a clip may replace them, until the first parameter is updated
        self._piece_bytes = piece_bytes_of(optimizer)
        self._conveyor = Conveyor(self._piece_bytes)
        self._copying_clip = state.copying_clip(optimizer, gradients)
        self._put_off: list[Call] = []  # each takes a list of pairs, and returns it with other gradients
        self._is_in_a_parameter = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """When it ends no copy is unfinished, so anyone may read the state."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._conveyor.finish)
            stack.enter_context(state.MULTI_TENSOR_KERNELS.subscribed(self._run_for_each_parameter, always=True))
            parameters = [parameter for parameter, _ in self.pairs]
            is_each_once = len({parameter.name for parameter in parameters}) == len(parameters)
            if is_each_once and state.treats_gradients_apart(self.optimizer, parameters):
                stack.enter_context(state.COPY_GRADIENTS.subscribed(self._put_off_copies, always=True))
            yield

    def update_parameter(self, call: Call, block: object, argument: object) -> object:
        if self._is_in_a_parameter:  # a subclass calls its base
            return call(self.optimizer, block, argument)
        self._is_in_a_parameter = True
        try:
            pair = state.pair_in(argument)
            for adjust in self._put_off:
                (pair,) = adjust([pair])
            with self._with_state(*pair):
                return call(self.optimizer, block, state.with_pair(argument, pair))
        finally:
            self._is_in_a_parameter = False

    def _put_off_copies(self, call: Call, owner: object, pairs: list[Pair], *args: object, **kwargs: object) -> object:
        """Leave a clip or a regulariser for each parameter's own update, so that one copy exists at a time."""
        if self._is_in_a_parameter or not (owner is self.optimizer or owner is self._copying_clip):
            return call(owner, pairs, *args, **kwargs)
        self._put_off.append(lambda one: call(owner, one, *args, **kwargs))
        return pairs

    def _run_for_each_parameter(self, kernel: Call, parameters: list[Tensor], *args: object) -> object:
        """Stand in for a kernel that takes a list of each argument."""
        result = None
        for index, parameter in enumerate(parameters):
            own = [_only(index, argument, len(parameters)) for argument in (parameters, *args)]
            if len(self._pieces[parameter.name]) > 1:
                result = self._run_in_pieces(kernel, parameter, own)
            else:
                with self._whole_on_device(parameter):
                    result = kernel(*own)
        return result

    @cached_property
    def _pieces(self) -> dict[str, list[Piece]]:
        """By parameter. Paddle has made all the state before it updates the first."""
        pieces = {parameter.name: self._cut(parameter, gradient) for parameter, gradient in self.pairs}
        for piece, following in itertools.pairwise(itertools.chain(*pieces.values())):
            piece.next = following
        return pieces

    def _cut(self, parameter: Tensor, gradient: Tensor) -> list[Piece]:
        tensors = self._movable_state(parameter)
        if not tensors:
            return []
        is_flat = state.is_flat(parameter) and state.is_flat(gradient)
        is_alike = all(tensor.shape == parameter.shape for tensor in (gradient, *tensors))
        cuts = stretches(tensors, self._piece_bytes)
        if len(cuts) > 1 and is_flat and is_alike and state.is_elementwise(self.optimizer):
            return [Piece([state.elements_of(tensor, elements) for tensor in tensors], elements) for elements in cuts]
        return [Piece(list(map(second_handle, tensors)))]

    def _movable_state(self, parameter: Tensor) -> list[Tensor]:
        tensors = list(filter(state.can_move, state.state_of(self.optimizer, parameter)))
        for tensor in tensors:
            move_to_host(tensor)
        return tensors

    def _with_state(self, parameter: Tensor, gradient: Tensor) -> contextlib.AbstractContextManager[None]:
        if parameter.name not in self._pieces:
            self._pieces[parameter.name] = self._cut(parameter, gradient)
        if len(self._pieces[parameter.name]) <= 1:
            return self._whole_on_device(parameter)
        return state.ELEMENTWISE_KERNELS.subscribed(
            lambda kernel, *args: self._run_in_pieces(kernel, parameter, args), always=True
        )

    @contextlib.contextmanager
    def _whole_on_device(self, parameter: Tensor) -> Iterator[None]:
        tensors = self._movable_state(parameter)
        if not self._pieces[parameter.name]:
            yield
            return
        (piece,) = self._pieces[parameter.name]
        with self._conveyor.visiting(piece) as copies:
            for tensor, copy in zip(tensors, copies, strict=True):
                state.swap_memory(tensor, copy)
            try:
                yield
            finally:
                copies[:] = map(second_handle, tensors)  # a kernel may have given them new memory
                for tensor, home in zip(tensors, piece.homes, strict=True):
                    state.swap_memory(tensor, home)
        self._movable_state(parameter)  # an optimizer may have put new tensors in their place

    def _run_in_pieces(self, kernel: Call, parameter: Tensor, args: Sequence[object]) -> object:
        tensors = self._movable_state(parameter)
        counters = [tensor for tensor in state.state_of(self.optimizer, parameter) if not state.can_move(tensor)]
        pieces = self._pieces[parameter.name]

        def run_on(piece: Piece) -> object:
            with self._conveyor.visiting(piece) as copies:
                parts = dict(zip(map(id, tensors), copies, strict=True))
                if piece is not pieces[-1]:  # the kernel advances them, and each piece must see them as they were
                    parts |= {id(counter): COPY_TO(counter, counter.place, False) for counter in counters}
                return _run_on_elements(kernel, args, parts, parameter, piece.elements)

        for piece in pieces[:-1]:
            run_on(piece)
        return run_on(pieces[-1])


def _run_on_elements(
    kernel: Call, args: Sequence[object], parts: dict[int, Tensor], parameter: Tensor, elements: Any
) -> object:
    """Call a kernel on a stretch of the parameter and its gradient. `parts` stand in for the state, by its ids."""
    alike = [tensor for tensor in tensors_in(args) if tensor.shape == parameter.shape and id(tensor) not in parts]
    views = {id(tensor): state.elements_of(tensor, elements) for tensor in alike}
    stand_ins = parts | views
    result = kernel(*map_leaves(lambda leaf: stand_ins.get(id(leaf), leaf), args))
    target, updated = state.elements_of(parameter, elements), views[id(parameter)]
    if updated.data_ptr() != target.data_ptr():  # a kernel that falls back to the CPU gives its result new memory
        target.copy_(updated, False)
    return result


def _only(index: int, argument: object, count: int) -> object:
    """Keep one parameter's entry of an argument that has one for each."""
    if isinstance(argument, list) and len(argument) == count:
        return argument[index : index + 1]
    return argument
