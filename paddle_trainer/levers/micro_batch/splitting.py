"""Cuts a batch into micro-batches by rows, or names the field that it cannot cut."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.language import tr
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.log import FeatureOffError
from paddle_trainer.nesting import ARRAYS, children, has_rows, leaves, on_host, rebuild, select
from paddle_trainer.protocols import Array, Batch

Rows = Sequence[int]
_Taker = Callable[[Rows], Batch]
POSITIONS = "masked_positions"
# The names of the labels, each with the value that PaddleNLP's losses ignore under that name.
_IGNORED = {"labels": -100, "masked_lm_labels": -1}


class UnsplittableError(ValueError):
    """Splitting would change the result. From inside a pass, the message says why in words that follow "because"."""


class RedoError(UnsplittableError):
    """A batch has shown that it was split wrongly. That has been corrected, and the work must be redone."""


class CommunicationError(UnsplittableError):
    """Work that other ranks may run another number of times was about to communicate with them. It has not yet."""


@contextlib.contextmanager
def errors_as_refusals(why: Callable[[str], str]) -> Iterator[None]:
    """Raise `UnsplittableError` if the model's code fails on a few samples. The whole batch may still work.

    `why` words it, given the name of the error's class.
    """
    try:
        yield
    except (UnsplittableError, FeatureOffError):
        raise
    except Exception as error:
        if is_out_of_memory(error) or is_device_error(error):
            raise
        raise UnsplittableError(why(type(error).__name__)) from error


def count_rows(batch: object) -> int:
    """Count the rows of `input_ids`, or else of the first array that is not shared by all rows. 1 if there is none."""
    if isinstance(batch, Mapping) and has_rows(batch.get("input_ids")):
        return int(batch["input_ids"].shape[0])
    return next((int(leaf.shape[0]) for leaf in leaves(batch) if has_rows(leaf) and leaf.shape[0] != 1), 1)


def most_rows(batch: object) -> int:
    """Count the rows of the field that has most. Passages may have more than their queries."""
    matrices = (leaf for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim > 1 and leaf.shape[-1] > 1)
    return max([count_rows(batch), *(int(matrix.shape[0]) for matrix in matrices)])


def row_width(batch: object) -> int:
    """Count the values in a row, which is a rough measure of the memory that it needs."""
    return sum(int(leaf.size) for leaf in leaves(batch) if has_rows(leaf)) // max(count_rows(batch), 1)


def row_length(batch: object) -> int:
    """Count the tokens in a row, going by the longest matrix."""
    return max((int(leaf.shape[1]) for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim == 2), default=1)


def spans(rows: int, size: int) -> list[range]:
    """Divide so many rows into ranges of `size`. The last may be shorter."""
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


class Splitter:
    """Decides once how each field of a batch is cut. `take(rows)` then gives the micro-batch of some rows."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.rows = count_rows(batch)
        self.arrays: dict[str, Array] = {}  # those with an entry for each row, by their path
        self.positions: MaskedPositions | None = None
        if isinstance(batch, Mapping) and has_rows(batch.get(POSITIONS)):
            self.positions = MaskedPositions(batch, self.rows)
        self.take = self._plan(batch, "")

    def fillers(self, rows: Rows) -> int:
        """Count the masked positions that are made up for these rows."""
        if self.positions is None:
            return 0
        return self.positions.fillers(rows)

    def _plan(self, value: Any, path: str) -> _Taker:
        positions = self.positions
        if positions and path in positions.fields:
            return lambda rows: positions.take(path, rows)
        if isinstance(value, ARRAYS):
            return self._plan_array(value, path)
        pairs = children(value)
        if pairs is None:
            _refuse_hidden_rows(value, path)
            return lambda rows: value
        if path and self._is_list_of_rows(value):
            return lambda rows: type(value)(value[row] for row in rows)
        takers = [self._plan(item, _path_to(key, path)) for key, item in pairs]
        return lambda rows: rebuild(value, [take(rows) for take in takers])

    def _plan_array(self, array: Array, path: str) -> _Taker:
        if array.ndim and array.shape[0] == self.rows:
            self.arrays[path] = array
            return lambda rows: select(array, rows)
        if array.ndim == 0 or array.shape[0] == 1:
            return lambda rows: array
        raise UnsplittableError(
            tr(
                "the field {path!r} cannot be split: its shape is {shape}, and the batch has {rows} samples. Give it a "
                "first axis of {rows}, or of 1 if all samples share it",
                path=path,
                shape=str(list(array.shape)),
                rows=self.rows,
            )
        )

    def _is_list_of_rows(self, value: Any) -> bool:
        """Tell an item for each row from a group of fields, such as start and end positions, that each have all."""
        if isinstance(value, Mapping) or hasattr(value, "_fields") or len(value) != self.rows:
            return False
        first_axes = {tuple(leaf.shape[:1]) for leaf in leaves(value) if isinstance(leaf, ARRAYS)}
        return first_axes != {(self.rows,)}


def _path_to(key: object, parent: str) -> str:
    if not parent:
        return str(key)
    return f"{parent}[{key!r}]"


def _refuse_hidden_rows(value: object, path: str) -> None:
    if isinstance(value, str | bytes):
        return
    if isinstance(value, Sized) or any(map(has_rows, leaves(getattr(value, "__dict__", None)))):
        raise UnsplittableError(
            tr(
                "the field {path!r} cannot be split: a {kind} may hold samples. Use dicts, lists, tuples and arrays",
                path=path or "batch",
                kind=type(value).__name__,
            )
        )


class MaskedPositions:
    """BERT pre-training's `masked_positions`: indices into all of the batch's tokens, with one label each.

    A model cannot gather no position at all, so rows that have none get fillers with an ignored label.
    """

    def __init__(self, batch: Mapping[str, Any], rows: int) -> None:
        tokens = batch.get("input_ids")
        if tokens is None or not has_rows(tokens) or tokens.ndim != 2:
            raise UnsplittableError(
                tr("'masked_positions' cannot be split without 'input_ids' of shape [samples, length]")
            )
        self._length = int(tokens.shape[1])
        positions = self._positions = on_host(batch[POSITIONS])
        if positions.size != len(positions) or not ((positions >= 0) & (positions < rows * self._length)).all():
            raise UnsplittableError(
                tr(
                    "'masked_positions' cannot be split: it must be a flat list of indices into the {tokens} tokens",
                    tokens=rows * self._length,
                )
            )
        self.owners = positions.ravel() // self._length
        self.fields = {
            name: value
            for name, value in batch.items()
            if has_rows(value) and value.shape[0] == len(positions) and _follows_positions(name, value, rows)
        }

    def entries(self, rows: Rows) -> NDArray[np.intp]:
        """Find which of the positions lie in these rows."""
        return np.flatnonzero(np.isin(self.owners, rows))

    def fillers(self, rows: Rows) -> int:
        """Count the positions that are made up for these rows."""
        if len(self.entries(rows)):
            return 0
        return len(rows) + 1  # so that an output for each position cannot pass for one for each row

    def take(self, name: str, rows: Rows) -> Any:
        values, entries = self.fields[name], self.entries(rows)
        if not len(entries):
            return self._fill(name, self.fillers(rows))
        if name != POSITIONS:
            return select(values, entries)
        place = {row: index for index, row in enumerate(rows)}
        moves = [(place[owner] - owner) * self._length for owner in self.owners[entries]]
        taken = (self._positions[entries].ravel() + moves).astype(self._positions.dtype).reshape(-1, *values.shape[1:])
        if isinstance(values, np.ndarray):
            return taken
        return paddle.to_tensor(taken, values.dtype, values.place)

    def _fill(self, name: str, count: int) -> Any:
        """Make up a field's values. A label is ignored by the batch's own negative value, if it has one."""
        values = self.fields[name]
        library = np if isinstance(values, np.ndarray) else paddle
        fillers = library.full([count, *values.shape[1:]], _IGNORED.get(name, 0), values.dtype)
        if name not in _IGNORED or not len(self.owners):
            return fillers
        lowest = library.zeros_like(fillers) + values.min()
        return library.where(lowest < 0, lowest, fillers)


def _follows_positions(name: str, value: Array, rows: int) -> bool:
    """Tell whether a field has a value for each position. With one position, or one for each row, its name must."""
    named = name in (POSITIONS, *_IGNORED) or (name.startswith("masked_lm_") and name != "masked_lm_scale")
    return named or value.shape[0] not in (1, rows)
