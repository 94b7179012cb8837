"""Makes batches of any shape from a user's own rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_trainer.microbatch.nesting import ARRAYS, children, rebuild
from paddle_trainer.planning.growth import Shape

Path = tuple[object, ...]
Collate = Callable[[list[Any]], Any]

# Fields whose values point into the sequence. Out of range, they would end the process on a GPU.
_POINTERS = ("positions", "indices")


def _arrays(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, ARRAYS):
        yield path, value
    for key, item in children(value) or ():
        yield from _arrays(item, (*path, key))


def _replace_arrays(value: object, arrays: Mapping[Path, object], path: Path = ()) -> Any:
    if (pairs := children(value)) is None:
        return arrays.get(path, value)
    return rebuild(value, [_replace_arrays(item, arrays, (*path, key)) for key, item in pairs])


def sequence_length(batch: object) -> int | None:
    """The last axis of `input_ids`, or else of the first matrix of integers."""
    matrices = {path: array for path, array in _arrays(batch) if array.ndim > 1 and "int" in str(array.dtype).lower()}
    tokens = matrices.get(("input_ids",), next(iter(matrices.values()), None))
    return None if tokens is None else int(tokens.shape[-1])


class Samples:
    """An axis is a sequence axis if it is as long as the tokens in every row. Other axes stay at their longest."""

    def __init__(self, rows: Sequence[Any], collate: Collate) -> None:
        self._rows = itertools.cycle(rows)
        self._collate = collate
        self._longest: dict[Path, tuple[int, ...]] = {}
        self._follows_length: dict[Path, tuple[bool, ...]] = {}
        self._item_bytes: dict[Path, int] = {}
        self.length: int | None = None
        for row in rows:
            self._study(collate([row]))
        self.can_resize = self.length is not None

    def _study(self, batch: object) -> None:
        length = sequence_length(batch)
        self.length = max(self.length or 0, length or 0) or None
        for path, array in _arrays(batch):
            follows = tuple(axis > 0 and size == length for axis, size in enumerate(array.shape))
            self._follows_length[path] = tuple(map(min, follows, self._follows_length.get(path, follows)))
            self._longest[path] = tuple(map(max, array.shape, self._longest.get(path, array.shape)))
            self._item_bytes[path] = array.itemsize if isinstance(array, np.ndarray) else array.element_size()

    def _row_shape(self, path: Path, length: int) -> list[int]:
        axes = zip(self._longest.get(path, ()), self._follows_length.get(path, ()), strict=True)
        return [length if follows else size for size, follows in axes]

    def bytes_of(self, shape: Shape) -> int:
        row = sum(math.prod(self._row_shape(path, shape.length)) * size for path, size in self._item_bytes.items())
        return shape.rows * row

    def batch(self, shape: Shape) -> Any:
        """On the device. Each call takes the next rows, so that probes differ in content as real batches do."""
        batch = self._collate(list(itertools.islice(self._rows, shape.rows)))
        length = sequence_length(batch)
        tensors = {}
        for path, array in _arrays(batch):
            values = _stretch(np.asarray(array), self._row_shape(path, shape.length))
            if length and path and str(path[-1]).endswith(_POINTERS) and values.dtype.kind == "i":
                values = np.where(values < 0, values, values * shape.length // length)
            tensors[path] = paddle.to_tensor(values)
        return _replace_arrays(batch, tensors)


def _stretch(values: Any, row_shape: list[int]) -> Any:
    """Evenly spaced positions keep a row's proportions. Its first few might be all prompt or all padding."""
    for axis, size in enumerate(row_shape[1:], start=1):
        if values.shape[axis] not in (0, size):
            values = values.take(np.linspace(0, values.shape[axis] - 1, size).round().astype(int), axis)
    return values
