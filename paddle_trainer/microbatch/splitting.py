"""Cuts a batch of any form into micro-batches, or names the field that it cannot cut."""

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.microbatch.masked_positions import POSITIONS, MaskedPositions
from paddle_trainer.microbatch.nesting import ARRAYS, children, has_rows, leaves, rebuild, select

Rows = Sequence[int]
_Taker = Callable[[Rows], Any]


def count_rows(batch: object) -> int:
    """The length of `input_ids`, or else of the first array that is not shared by all rows. 1 if there is none."""
    if isinstance(batch, Mapping) and has_rows(batch.get("input_ids")):
        return int(batch["input_ids"].shape[0])
    return next((int(leaf.shape[0]) for leaf in leaves(batch) if has_rows(leaf) and leaf.shape[0] != 1), 1)


def row_width(batch: object) -> int:
    """How many values a row has: a rough measure of the memory that it needs."""
    return sum(int(leaf.size) for leaf in leaves(batch) if has_rows(leaf)) // max(count_rows(batch), 1)


def take_rows(batch: Any, rows: Rows) -> Any:
    """A batch of the same form with only these rows, such as `range(2)` or `[5, 0]`."""
    return Splitter(batch).take(rows)


def spans(rows: int, size: int) -> list[range]:
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


class Splitter:
    """Decides once how each field of a batch is cut."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.rows = count_rows(batch)
        self.arrays: dict[str, Any] = {}  # those with an entry for each row, by their path
        has_positions = isinstance(batch, Mapping) and has_rows(batch.get(POSITIONS))
        self.positions = MaskedPositions(batch, self.rows) if has_positions else None
        self.take = self._plan(batch, "")

    def fillers(self, rows: Rows) -> int:
        return self.positions.fillers(rows) if self.positions else 0

    def _plan(self, value: Any, path: str) -> _Taker:
        if (positions := self.positions) and path in positions.fields:
            return lambda rows: positions.take(path, rows)
        if isinstance(value, ARRAYS):
            return self._plan_array(value, path)
        pairs = children(value)
        if pairs is None:
            _refuse_hidden_rows(value, path)
            return lambda rows: value
        if path and self._is_list_of_rows(value):
            return lambda rows: type(value)(value[row] for row in rows)
        takers = [self._plan(item, f"{path}[{key!r}]" if path else str(key)) for key, item in pairs]
        return lambda rows: rebuild(value, [take(rows) for take in takers])

    def _plan_array(self, array: Any, path: str) -> _Taker:
        if array.ndim and array.shape[0] == self.rows:
            self.arrays[path] = array
            return lambda rows: select(array, rows)
        if array.ndim == 0 or array.shape[0] == 1:
            return lambda rows: array
        raise UnsplittableError(
            f"Cannot split the field {path!r}: its shape is {list(array.shape)}, and the batch has {self.rows} rows. "
            f"Give it a first axis of {self.rows}, or of 1 if all rows share it."
        )

    def _is_list_of_rows(self, value: Any) -> bool:
        """As opposed to a group of fields, such as start and end positions, each of which has all rows."""
        if isinstance(value, Mapping) or hasattr(value, "_fields") or len(value) != self.rows:
            return False
        lengths = {leaf.shape[0] if leaf.ndim else 0 for leaf in leaves(value) if isinstance(leaf, ARRAYS)}
        return lengths != {self.rows}


def _refuse_hidden_rows(value: object, path: str) -> None:
    if isinstance(value, str | bytes):
        return
    if isinstance(value, Sized) or any(map(has_rows, leaves(getattr(value, "__dict__", None)))):
        raise UnsplittableError(
            f"Cannot split the field {path or 'batch'!r}: a {type(value).__name__} may hold rows. "
            "Use dicts, lists, tuples and arrays."
        )
