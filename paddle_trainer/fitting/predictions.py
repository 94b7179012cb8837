"""Joins the outputs of a batch's parts into those of the whole batch, in evaluation and prediction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.language import tr
from paddle_trainer.levers.micro_batch.splitting import MaskedPositions, Rows, Splitter, UnsplittableError
from paddle_trainer.levers.replay.fingerprints import are_close
from paddle_trainer.nesting import children, copied, has_rows, rebuild, select, tensors_in
from paddle_trainer.protocols import Array, Batch

Outputs = Sequence[Any]  # the loss, the logits and the labels, each of any form

_PADDING = -100  # as upstream pads the outputs of batches


def join(outputs: Sequence[Any], splitter: Splitter, parts: Sequence[Rows]) -> Any:
    """Join one output of each part. Containers are joined member by member."""
    first = outputs[0]
    if first is None:
        return None
    members = children(first)
    if members is not None:
        return rebuild(first, [join([output[key] for output in outputs], splitter, parts) for key, _ in members])
    if not has_rows(first):
        raise UnsplittableError(tr("one of the outputs (a {kind}) has no axis of samples", kind=type(first).__name__))
    positions = splitter.positions
    lengths = [output.shape[0] for output in outputs]
    if positions and lengths == [len(positions.entries(rows)) + positions.fillers(rows) for rows in parts]:
        return _join_by_position(outputs, positions, parts)
    if any(length * len(parts[0]) != lengths[0] * len(rows) for length, rows in zip(lengths, parts, strict=True)):
        raise UnsplittableError(tr("the first axis of one of the outputs is not that of the samples"))
    return _concatenate(outputs)


def refuse_unjoinable(run: Callable[[Batch], Outputs], splitter: Splitter) -> None:
    """Raise unless two samples together give what they give apart. A similarity matrix or time-major output fails."""
    apart = [range(1), range(1, 2)]
    with preserved_paddle_random_state():
        pair = Splitter(splitter.take(range(2)))
        together = run(copied(pair.batch))
        joined = join([run(pair.take(rows)) for rows in apart], pair, apart)
    for found, expected in zip(tensors_in(joined), tensors_in(together), strict=True):
        # Generated tokens may be drawn at random, so only floats are compared.
        if expected.is_floating_point() and not are_close(found, expected):
            raise UnsplittableError(tr("the outputs of two samples together are not their outputs apart"))


def _join_by_position(outputs: Sequence[Array], positions: MaskedPositions, parts: Sequence[Rows]) -> object:
    """Drop the fillers, and put the positions back in their order."""
    entries = [positions.entries(rows) for rows in parts]
    real = [output for output, found in zip(outputs, entries, strict=True) if len(found)]
    order = np.argsort(np.concatenate(entries))
    joined = outputs[0][:0]
    if real:
        joined = _concatenate(real)
    if (order == np.arange(len(order))).all():
        return joined
    if all(len(found) == len(rows) for found, rows in zip(entries, parts, strict=True)):
        raise UnsplittableError(
            tr("an output for each of the unsorted masked_positions looks like one for each sample")
        )
    return select(joined, order)


def _concatenate(arrays: Sequence[Array]) -> Array:
    if arrays[0].ndim > 1:  # generated texts differ in length
        width = max(array.shape[1] for array in arrays)
        arrays = [_widened(array, width) for array in arrays]
    return _concatenate_along(arrays, 0)


def _widened(array: Array, width: int) -> Array:
    if array.shape[1] == width:
        return array
    library: Any = np if isinstance(array, np.ndarray) else paddle
    padding = library.full([array.shape[0], width - array.shape[1], *array.shape[2:]], _PADDING, array.dtype)
    return _concatenate_along([array, padding], 1)


def _concatenate_along(arrays: Sequence[Array], axis: int) -> Array:
    concatenate: Callable[..., Array] = paddle.concat
    if isinstance(arrays[0], np.ndarray):
        concatenate = np.concatenate
    return concatenate(list(arrays), axis)
