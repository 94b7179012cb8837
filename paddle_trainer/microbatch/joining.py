"""Joins the outputs of micro-batches into what the whole batch would have given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.microbatch.masked_positions import MaskedPositions
from paddle_trainer.microbatch.nesting import children, has_rows, rebuild, select
from paddle_trainer.microbatch.splitting import Rows, Splitter

_PADDING = -100  # as upstream pads the outputs of batches


def join(outputs: Sequence[Any], splitter: Splitter, parts: Sequence[Rows]) -> Any:
    first = outputs[0]
    if first is None:
        return None
    if (pairs := children(first)) is not None:
        return rebuild(first, [join([output[key] for output in outputs], splitter, parts) for key, _ in pairs])
    if not has_rows(first):
        raise UnsplittableError(f"one of the outputs (a {type(first).__name__}) has no axis of rows")
    positions = splitter.positions
    lengths = [output.shape[0] for output in outputs]
    if positions and lengths == [len(positions.entries(rows)) + positions.fillers(rows) for rows in parts]:
        return _join_by_position(outputs, positions, parts)
    return _concatenate(outputs)


def _join_by_position(outputs: Sequence[Any], positions: MaskedPositions, parts: Sequence[Rows]) -> Any:
    """Drops the fillers, and puts the positions back in their order."""
    entries = [positions.entries(rows) for rows in parts]
    real = [output for output, found in zip(outputs, entries, strict=True) if len(found)]
    order = np.argsort(np.concatenate(entries))
    joined = _concatenate(real) if real else outputs[0][:0]
    if (order == np.arange(len(order))).all():
        return joined
    if all(len(found) == len(rows) for found, rows in zip(entries, parts, strict=True)):
        raise UnsplittableError("an output for each of the unsorted masked_positions looks like one for each row")
    return select(joined, order)


def _concatenate(arrays: Sequence[Any]) -> Any:
    if arrays[0].ndim > 1:  # generated texts differ in length
        width = max(array.shape[1] for array in arrays)
        arrays = [_widened(array, width) for array in arrays]
    return _concatenate_along(arrays, 0)


def _widened(array: Any, width: int) -> Any:
    if array.shape[1] == width:
        return array
    full = np.full if isinstance(array, np.ndarray) else paddle.full
    padding = full([array.shape[0], width - array.shape[1], *array.shape[2:]], _PADDING, array.dtype)
    return _concatenate_along([array, padding], 1)


def _concatenate_along(arrays: Sequence[Any], axis: int) -> Any:
    return np.concatenate(arrays, axis) if isinstance(arrays[0], np.ndarray) else paddle.concat(list(arrays), axis)
