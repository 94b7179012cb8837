"""BERT pre-training's `masked_positions`: indices into all of the batch's tokens, with one label each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.microbatch.nesting import has_rows, on_host

POSITIONS = "masked_positions"
# The names of the labels, each with the value that PaddleNLP's losses ignore under that name.
_IGNORED = {"labels": -100, "masked_lm_labels": -1}


class MaskedPositions:
    """A model cannot gather no position at all, so rows that have none get fillers with an ignored label."""

    def __init__(self, batch: Mapping[str, Any], rows: int) -> None:
        self._batch = batch
        tokens = batch.get("input_ids")
        if tokens is None or not has_rows(tokens) or tokens.ndim != 2:
            raise UnsplittableError(f"Cannot split {POSITIONS!r} without 'input_ids' of shape [rows, length].")
        self._length = int(tokens.shape[1])
        positions = on_host(batch[POSITIONS])
        if positions.size != len(positions) or not ((positions >= 0) & (positions < rows * self._length)).all():
            raise UnsplittableError(
                f"Cannot split {POSITIONS!r}: it must be a flat list of indices into the {rows * self._length} tokens."
            )
        self.owners = positions.ravel() // self._length
        self.fields = {
            name: on_host(value)
            for name, value in batch.items()
            if has_rows(value) and value.shape[0] == len(positions) and _follows_positions(name, value, rows)
        }

    def entries(self, rows: Sequence[int]) -> Any:
        """Which positions lie in these rows."""
        return np.flatnonzero(np.isin(self.owners, rows))

    def fillers(self, rows: Sequence[int]) -> int:
        """One more than there are rows, so that an output for each position cannot pass for one for each row."""
        return 0 if len(self.entries(rows)) else len(rows) + 1

    def take(self, name: str, rows: Sequence[int]) -> Any:
        values, entries = self.fields[name], self.entries(rows)
        if not len(entries):
            taken = np.full((self.fillers(rows), *values.shape[1:]), self._filler(name), values.dtype)
        elif name == POSITIONS:
            place = {row: index for index, row in enumerate(rows)}
            moves = [(place[owner] - owner) * self._length for owner in self.owners[entries]]
            taken = (values[entries].ravel() + moves).astype(values.dtype).reshape(-1, *values.shape[1:])
        else:
            taken = values[entries]
        original = self._batch[name]
        return taken if isinstance(original, np.ndarray) else paddle.to_tensor(taken, original.dtype, original.place)

    def _filler(self, name: str) -> int:
        if name not in _IGNORED:
            return 0
        lowest = int(self.fields[name].min(initial=0))
        return lowest if lowest < 0 else _IGNORED[name]


def _follows_positions(name: str, value: Any, rows: int) -> bool:
    """Where there are as many positions as rows, or just one, only the name can tell."""
    named = name in (POSITIONS, *_IGNORED) or (name.startswith("masked_lm_") and name != "masked_lm_scale")
    return named or value.shape[0] not in (1, rows)
