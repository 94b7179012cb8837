"""Shortens the samples of a batch, if it knows what every field means.

A field can point into the sequence. Left as it was it would point past the end of a shorter sample, and a GPU traps on
that. So each field is rewritten by a rule for its name, or holds only values that are in range whatever they mean.
"""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.language import tr
from paddle_trainer.nesting import Path

_Array = NDArray[Any]

# Their values say nothing about a position. The first kind can have a prefix, such as "decoder_" or "query_".
_TOKEN_VALUES = ("input_ids", "token_type_ids", "task_type_ids", "segment_ids", "attention_mask")
_LABELS = (
    *("labels", "label", "label_ids", "masked_lm_labels"),
    *("chosen_labels", "rejected_labels", "response_labels", "response_kl_labels"),
)
_IGNORED = -100
_SHORTEST_PAIR = 4  # a prompt, two responses, and the end-of-text token that a criterion may skip


class CannotShortenError(ValueError):
    """The message says why, in words that follow "because"."""


class Shortening:
    """Keeps `length` evenly spaced tokens, and so a sample's proportions: its first few might be all prompt.

    `fields` are the batch's leaves, and `tokens` is the path of the one that gives its length.
    """

    def __init__(self, fields: Mapping[Path, Any], tokens: Path, length: int) -> None:
        self._fields = fields
        self._tokens = tokens
        self._old = fields[tokens].shape[-1]
        self._new = length
        if length > self._old:
            raise CannotShortenError(tr("its collator made a sample of only {length} tokens", length=self._old))
        self._kept = evenly_spaced(length, among=self._old)

    def apply(self, path: Path, sequence_axes: list[int]) -> Any:
        """Return one field, shortened along these axes."""
        value = original = self._fields[path]
        for axis in sequence_axes:
            value = value.take(self._kept, axis)
        name = str(path[-1]) if path else ""
        is_plain = path == self._tokens or name.endswith(_TOKEN_VALUES) or name in _LABELS
        if is_plain or self._is_of_another_sequence(path, name):
            return value
        rule = self._rule_for(name, value, sequence_axes)
        if rule is not None:
            return rule(value).astype(original.dtype)
        if not _is_in_range(value, self._new):
            field = ".".join(key for key in path if isinstance(key, str)) or name
            raise CannotShortenError(tr("the field {field!r} may point into the sequence", field=field))
        return value

    def _is_of_another_sequence(self, path: Path, name: str) -> bool:
        """Tell whether a field points into tokens that keep their length, such as a passage's beside a query."""
        tokens_name = name.removesuffix("position_ids") + "input_ids"
        if name == "embedding_indices":
            tokens_name = "input_ids"
        tokens = self._fields.get((*path[:-1], tokens_name))
        return isinstance(tokens, np.ndarray) and tokens.shape[-1] != self._old

    def _rule_for(self, name: str, value: object, sequence_axes: list[int]) -> Callable[[_Array], _Array] | None:
        if not (isinstance(value, np.ndarray) and value.dtype.kind == "i"):
            return None
        if sequence_axes:
            if name.endswith("position_ids") and sequence_axes == [value.ndim - 1]:
                return self._positions
            if name.startswith("attn_mask_start"):
                return self._boundaries
            return None
        columns = 1
        if value.ndim > 1:
            columns = value.shape[-1]
        rules = {
            ("start_positions", 1): self._pointers,
            ("end_positions", 1): self._pointers,
            ("embedding_indices", 1): self._pointers,
            ("embedding_indices", 2): self._rows_and_pointers,
            ("masked_positions", 1): self._flat_pointers,
            ("response_indexs", 4): self._responses,
            ("response_indexs", 5): self._responses,
        }
        return rules.get((name, columns))

    def _boundaries(self, values: _Array) -> _Array:
        """Turn each value into the number of tokens that are kept before it."""
        return np.asarray(np.searchsorted(self._kept, values))

    def _pointers(self, values: _Array) -> _Array:
        """Point at the next token that is kept. A negative value, which points at none, stays negative."""
        return np.where(values < 0, -1, np.minimum(self._boundaries(values), self._new - 1))

    def _positions(self, values: _Array) -> _Array:
        """Count up from the start of each packed document."""
        return np.asarray(np.maximum(np.arange(self._new) - self._boundaries(self._kept - values), 0))

    def _rows_and_pointers(self, values: _Array) -> _Array:
        return np.stack([values[..., 0], self._pointers(values[..., 1])], axis=-1)

    def _flat_pointers(self, values: _Array) -> _Array:
        """Move pointers into all of the batch's tokens, laid end to end."""
        rows, positions = np.divmod(values, self._old)
        return np.asarray(rows * self._new + self._pointers(positions))

    def _responses(self, values: _Array) -> _Array:
        """Move DPO's and KTO's entries: a row, two responses' starts, and an end. Neither may become empty."""
        pairs = values.reshape(-1, values.shape[-1]).copy()
        if self._new < _SHORTEST_PAIR or not self._are_labelled(pairs[:, 0], pairs[:, 1]):
            raise CannotShortenError(tr("'response_indexs' cannot be moved to a shorter sample"))
        start, middle, end = self._boundaries(pairs[:, 1:4]).T
        start = np.minimum(start, self._new - 3)
        middle = np.clip(middle, start + 1, self._new - 2)
        end = np.clip(end, middle + 2, self._new)
        pairs[:, 1:4] = np.stack([start, middle, end], axis=-1)
        return pairs.reshape(values.shape)

    def _are_labelled(self, rows: _Array, starts: _Array) -> bool:
        """Tell whether labels begin at these starts. For a sparse head, the starts count only labelled tokens."""
        labels = self._fields.get(("chosen_labels",), self._fields.get(("response_labels",)))
        if labels is None or (rows >= len(labels)).any() or (starts >= self._old).any():
            return False
        return all(labels[row, start : start + 2].any() for row, start in zip(rows, starts, strict=True))


def evenly_spaced(count: int, *, among: int) -> NDArray[np.int64]:
    """Return so many indices, from the first to the last."""
    return np.asarray(np.linspace(0, among - 1, count).round(), np.int64)


def _is_in_range(value: object, length: int) -> bool:
    """Tell whether a field would be harmless even if it were a pointer."""
    if value is None or isinstance(value, str | bytes):
        return True
    if not isinstance(value, np.ndarray | np.generic | Real):
        return False
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf":
        return False
    if numbers.dtype.kind == "f" and (numbers != numbers.round()).any():
        return True
    is_in_range = (numbers >= -1) & (numbers < length)
    return bool((is_in_range | (numbers == _IGNORED)).all())
