"""Runs each batch of evaluation or prediction as micro-batches, with the outputs and the loss of the whole."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_trainer.compat.random_state import PaddleRandomState, preserved_paddle_random_state
from paddle_trainer.fitting.route import Route, Way
from paddle_trainer.levers.micro_batch.denominators import Mean, MeanWatch, Site
from paddle_trainer.levers.micro_batch.splitting import MaskedPositions, RedoError, Rows, Splitter, UnsplittableError
from paddle_trainer.levers.micro_batch.weights import scaled
from paddle_trainer.levers.replay.sketches import HALF, gap, sketch, tolerance
from paddle_trainer.nesting import children, copied, has_rows, rebuild, select, tensors_in
from paddle_trainer.protocols import Array, Batch, Call, Tensor

Outputs = Sequence[Any]  # the loss, the logits and the labels, each of any form
Step = Callable[[Batch], Outputs]

_PADDING = -100  # as upstream pads the outputs of batches


class SplitEvaluation:
    """One loop. Where weights would change its results, it splits only the backbone."""

    def __init__(self, route: Route, *, recovers: bool) -> None:
        self._route = route
        self._recovers = recovers
        self._has_checked: set[Way] = set()

    def run(self, inputs: Batch, prediction_step: Step) -> Outputs:
        random_state = PaddleRandomState()
        while (result := self._attempt(inputs, prediction_step)) is None:
            gc.collect()
            random_state.restore()
        self._route.levers.succeeded([inputs])
        return result

    def _may_redo(self) -> bool:
        """Declared weights ask for the user's forward to be run in parts, and so allow that."""
        route = self._route
        may_run_again = route.way is Way.DECLARED or not route.levers.unknown_code
        return self._recovers and may_run_again and not route.independence.is_lost

    def _attempt(self, inputs: Batch, prediction_step: Step) -> Outputs | None:
        """None if it is worth another."""
        route = self._route
        is_split = route.splits(inputs)
        has_lighter_choice = self._may_redo() and route.lighter(inputs) is not None

        def can_retreat() -> bool:
            return has_lighter_choice and self._may_redo()

        try:
            with route.independence.watching(), route.levers.applied(can_retreat, can_redo_any=True):
                result = self._run(inputs, prediction_step, is_split=is_split)
        except UnsplittableError as error:
            if route.way is Way.BACKBONE:
                raise
            route.against_weights = str(error)
            return None
        except Exception as error:
            if not (self._may_redo() and route.make_room(error, inputs)):
                raise
            return None
        route.announce(is_split=is_split)
        return tuple(result)

    def _run(self, inputs: Batch, prediction_step: Step, *, is_split: bool) -> Outputs:
        route = self._route
        if route.way is Way.BACKBONE:
            with route.splitting_backbone(inputs):
                return prediction_step(copied(inputs))
        if not is_split:
            return prediction_step(copied(inputs))
        splitter = route.splitter(inputs)
        with route.agreement.deciding(), route.in_weighted_parts():
            return self._run_parts(splitter, route.levers.parts(inputs), prediction_step)

    def _run_parts(self, splitter: Splitter, parts: list[range], prediction_step: Step) -> Outputs:
        route = self._route

        def unseen_outputs(batch: Batch) -> Outputs:
            route.agreement.before_forward_pass()
            with route.unseen(), route.passes.watching(MeanWatch()):  # two rows may have no label
                return list(prediction_step(batch)[1:])

        if route.way not in self._has_checked and splitter.rows > 1:
            refuse_unjoinable(unseen_outputs, splitter)
            self._has_checked.add(route.way)
        losses, outputs, means = [], [], []
        for rows in parts:
            watch = MeanWatch(splitter.fillers(rows))
            route.agreement.before_forward_pass()
            with route.passes.watching(watch):
                loss, *rest = prediction_step(splitter.take(rows))
            losses.append(loss)
            outputs.append(rest)
            means.append(watch.means)
        loss = None if losses[0] is None else self._loss(splitter, parts, losses, means)
        return (loss, *join(outputs, splitter, parts))

    def _loss(
        self, splitter: Splitter, parts: list[range], losses: list[Tensor], means: list[dict[Site, Mean]]
    ) -> object:
        if self._route.way is Way.DECLARED:
            return sum(map(scaled, losses, self._route.declared_weights(splitter, parts)))
        with contextlib.suppress(RedoError):  # the loss is then probed again, on this batch
            return self._route.weigher.add_up(splitter, parts, losses, means)
        return self._route.weigher.add_up(splitter, parts, losses, means)


def join(outputs: Sequence[Any], splitter: Splitter, parts: Sequence[Rows]) -> Any:
    first = outputs[0]
    if first is None:
        return None
    if (pairs := children(first)) is not None:
        return rebuild(first, [join([output[key] for output in outputs], splitter, parts) for key, _ in pairs])
    if not has_rows(first):
        raise UnsplittableError(f"one of the outputs (a {type(first).__name__}) has no axis of samples")
    positions = splitter.positions
    lengths = [output.shape[0] for output in outputs]
    if positions and lengths == [len(positions.entries(rows)) + positions.fillers(rows) for rows in parts]:
        return _join_by_position(outputs, positions, parts)
    if any(length * len(parts[0]) != lengths[0] * len(rows) for length, rows in zip(lengths, parts, strict=True)):
        raise UnsplittableError("the first axis of one of the outputs is not that of the samples")
    return _concatenate(outputs)


def refuse_unjoinable(run: Step, splitter: Splitter) -> None:
    """Two rows together must give what they give apart. A similarity matrix or a time-major output does not."""
    apart = [range(1), range(1, 2)]
    with preserved_paddle_random_state():
        pair = Splitter(splitter.take(range(2)))
        together = run(copied(pair.batch))
        joined = join([run(pair.take(rows)) for rows in apart], pair, apart)
    for found, expected in zip(tensors_in(joined), tensors_in(together), strict=True):
        if expected.is_floating_point():  # generated tokens may be drawn at random
            distance = float(gap([sketch(found)], [sketch(expected)])) if found.shape == expected.shape else 1
            if distance > tolerance(half=expected.dtype in HALF):
                raise UnsplittableError("the outputs of two samples together are not their outputs apart")


def _join_by_position(outputs: Sequence[Array], positions: MaskedPositions, parts: Sequence[Rows]) -> object:
    """Drops the fillers, and puts the positions back in their order."""
    entries = [positions.entries(rows) for rows in parts]
    real = [output for output, found in zip(outputs, entries, strict=True) if len(found)]
    order = np.argsort(np.concatenate(entries))
    joined = _concatenate(real) if real else outputs[0][:0]
    if (order == np.arange(len(order))).all():
        return joined
    if all(len(found) == len(rows) for found, rows in zip(entries, parts, strict=True)):
        raise UnsplittableError("an output for each of the unsorted masked_positions looks like one for each sample")
    return select(joined, order)


def _concatenate(arrays: Sequence[Array]) -> Array:
    if arrays[0].ndim > 1:  # generated texts differ in length
        width = max(array.shape[1] for array in arrays)
        arrays = [_widened(array, width) for array in arrays]
    return _concatenate_along(arrays, 0)


def _widened(array: Array, width: int) -> Array:
    if array.shape[1] == width:
        return array
    full: Call = np.full if isinstance(array, np.ndarray) else paddle.full
    padding = full([array.shape[0], width - array.shape[1], *array.shape[2:]], _PADDING, array.dtype)
    return _concatenate_along([array, padding], 1)


def _concatenate_along(arrays: Sequence[Array], axis: int) -> Array:
    concatenate: Callable[..., Array] = np.concatenate if isinstance(arrays[0], np.ndarray) else paddle.concat
    return concatenate(list(arrays), axis)
