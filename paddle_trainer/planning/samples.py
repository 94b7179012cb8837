"""Makes the probes' batches from a user's own rows: as the collator made them, or shortened where that is safe."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.attention import MASK_ALIGNMENT
from paddle_trainer.nesting import ARRAYS, Path, leaves_by_path, map_leaves
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.forecast import Shape
from paddle_trainer.protocols import Batch

Collate = Callable[[list[Any]], Batch]
_Sizes = dict[tuple[Path, int], int]  # by field and axis

_SHORTEST_RESIZED = 8
_MASKED = ("masked_positions", "masked_lm_labels", "masked_lm_weights", "labels")
Array = NDArray[Any]

# Their values say nothing about a position. The first kind can have a prefix, such as "decoder_" or "query_".
_TOKEN_VALUES = ("input_ids", "token_type_ids", "task_type_ids", "segment_ids", "attention_mask")
_LABELS = (
    *("labels", "label", "label_ids", "masked_lm_labels"),
    *("chosen_labels", "rejected_labels", "response_labels", "response_kl_labels"),
)
_IGNORED = -100
_SHORTEST_PAIR = 4  # a prompt, two responses, and the end-of-text token that a criterion may skip


class _Axis(NamedTuple):
    size: int  # at its longest, and for one row if it adds up
    is_sequence: bool  # it is as long as the tokens in every batch
    adds_up: bool  # over the rows, as the first axis usually does

    def at(self, shape: Shape) -> int:
        return (shape.length if self.is_sequence else self.size) * (shape.rows if self.adds_up else 1)


def _arrays(batch: object) -> dict[Path, Any]:
    return {path: field for path, field in leaves_by_path(batch).items() if isinstance(field, ARRAYS)}


def _tokens(arrays: Mapping[Path, Any]) -> Path | None:
    """`input_ids`, or else the first matrix of integers."""
    matrices = [path for path, array in arrays.items() if array.ndim > 1 and "int" in str(array.dtype).lower()]
    named = [path for path in matrices if path and str(path[-1]).endswith("input_ids")]
    return ("input_ids",) if ("input_ids",) in named else next(iter(named or matrices), None)


def sequence_length(batch: object) -> int | None:
    arrays = _arrays(batch)
    tokens = _tokens(arrays)
    return None if tokens is None else int(arrays[tokens].shape[-1])


class _Collated(NamedTuple):
    sizes: _Sizes
    length: int

    @classmethod
    def of(cls, batch: object) -> "_Collated":
        sizes = {(path, axis): size for path, array in _arrays(batch).items() for axis, size in enumerate(array.shape)}
        return cls(sizes, sequence_length(batch) or 0)


class Samples:
    """Learns how each axis grows by collating each row alone, and then a whole batch of the longest."""

    def __init__(
        self,
        rows: Sequence[object],
        collate: Collate,
        batch_size: int = 2,
        *,
        all_rows: Iterable[object] = (),
        wait_on_host: bool = False,
    ) -> None:
        """`all_rows` are read only if their lengths turn out to matter. The loader's batches may `wait_on_host`."""
        self._collate, self.batch_size, self.wait_on_host = collate, batch_size, wait_on_host
        self._all_rows = itertools.chain(rows, all_rows)
        self.is_attention_aligned: bool | None = None  # None unless the length decides which kernel it takes
        self.least_rows = 1  # in a probe
        alone = [_Collated.of(collate([row])) for row in rows]
        longest = max(range(len(rows)), key=lambda index: (alone[index].length, sum(alone[index].sizes.values())))
        count = max(batch_size, 2)
        batch = collate([rows[longest]] * count)
        whole, arrays = _Collated.of(batch), _arrays(batch)
        adding = {key for key, size in whole.sizes.items() if size > alone[longest].sizes.get(key, size)}
        # Axes that add up must be the same in each row, for a probe's sizes to follow from its shape.
        self._rows = [
            (row, seen.sizes)
            for row, seen in zip(rows, alone, strict=True)
            if all(seen.sizes.get(key) == alone[longest].sizes[key] for key in adding)
        ]
        self._next = itertools.cycle(range(len(self._rows)))
        self._padded = {key: max(sizes.get(key, 0) for _, sizes in self._rows) for key in whole.sizes.keys() - adding}
        self._anchors = self._covering([])
        self._axes = {
            key: _Axis(
                math.ceil(size / count) if key in adding else self._padded[key],
                key[1] > 0 and all(seen.sizes.get(key, seen.length) == seen.length for seen in (*alone, whole)),
                key in adding,
            )
            for key, size in whole.sizes.items()
        }
        self._item_bytes = {path: item_bytes(array) for path, array in arrays.items()}
        self.are_tensors = any(isinstance(array, paddle.Tensor) for array in arrays.values())
        self._tokens = _tokens(arrays)
        first = self._tokens or next((path for path, array in arrays.items() if array.ndim), ())
        self._first_axis = self._axes.get((first, 0), _Axis(1, False, True))
        self._token_axis = None if self._tokens is None else self._axes[first, arrays[first].ndim - 1]
        if self._first_axis.adds_up and whole.sizes.get((first, 0), 0) % count:
            raise PlanningError(
                f"The collator packs {count} samples into {whole.sizes[first, 0]}, so a batch's shape does not follow "
                "from its size. Pack the samples in the data set, as zero_padding does."
            )
        self.length = self._token_axis.size if self._token_axis else None  # of the longest row
        self.longest_probe = self.length if self.length and self.length >= _SHORTEST_RESIZED else 0  # 0 if not resized
        self.why_not_resized = "its samples are too short to shorten"

    @property
    def can_resize(self) -> bool:
        return self.longest_probe > 0

    @property
    def packs(self) -> bool:
        """Whether the collator joins the rows into one."""
        return not self._first_axis.adds_up

    @property
    def fewest_rows(self) -> int:
        """That make a batch as long as the longest, in every field."""
        return max(len(self._anchors), self.least_rows)

    def rows_in(self, batch_rows: int) -> int | None:
        """How many of the data's rows make so many of a batch's, rounded up. None if the collator packs them."""
        return None if self.packs else math.ceil(batch_rows / self._first_axis.size)

    def shape_of(self, batch: object, rows: int) -> Shape:
        joined = rows if self._token_axis and self._token_axis.adds_up else 1
        return Shape(rows, math.ceil((sequence_length(batch) or 1) / joined))

    def keep_length(self, reason: str) -> None:
        self.longest_probe, self.why_not_resized = 0, reason

    def probe_up_to(self, length: int) -> None:
        """For ranks with different rows to run the same probes."""
        self.longest_probe = min(self.longest_probe, length)

    def align_attention(self, probes: Iterable[Shape]) -> bool:
        """Whether attention may take its kernel for multiples of 8, since all batches and all these probes do."""
        if self.is_attention_aligned is None:
            of_rows = (sequence_length(self._collate([row])) or 0 for row in self._all_rows)
            lengths = itertools.chain((shape.length for shape in probes), of_rows)
            self.is_attention_aligned = not any(length % MASK_ALIGNMENT for length in lengths)
        return self.is_attention_aligned

    def bytes_of(self, shape: Shape) -> int:
        sizes = dict(self._item_bytes)
        for (path, _), axis in self._axes.items():
            sizes[path] *= axis.at(shape)
        return sum(sizes.values())

    def batch(self, shape: Shape) -> Any:
        """On the device. Each call takes the next rows, so that probes differ in content as real batches do."""
        chosen = list(itertools.islice(self._next, shape.rows))
        if self._covering(chosen):
            chosen[-len(self._anchors) :] = self._anchors
        batch = self._collate([self._rows[index][0] for index in chosen])
        fields = leaves_by_path(batch)
        if self.can_resize:
            fields = self._shortened(fields, shape)
        placed = (paddle.to_tensor(field) if isinstance(field, ARRAYS) else field for field in fields.values())
        return map_leaves(lambda _: next(placed), batch)

    def _covering(self, chosen: list[int]) -> list[int]:
        """The rows to add, for each padded axis to reach its longest."""
        added: list[int] = []
        for key, size in sorted(self._padded.items(), key=str):
            reaching = [index for index, (_, sizes) in enumerate(self._rows) if sizes.get(key, 0) == size]
            if not set(reaching) & {*chosen, *added}:
                added.append(reaching[0])
        return added

    def _shortened(self, fields: dict[Path, Any], shape: Shape) -> dict[Path, Any]:
        assert self._tokens is not None and self._token_axis is not None
        fields = fields | {path: np.asarray(field) for path, field in fields.items() if isinstance(field, ARRAYS)}
        shortening = _Shortening(fields, self._tokens, self._token_axis.at(shape))
        sequence_axes = [key for key, axis in self._axes.items() if axis.is_sequence]
        fields = {path: shortening.apply(path, [axis for of, axis in sequence_axes if of == path]) for path in fields}
        if (masked := self._axes.get((("masked_positions",), 0))) and (found := len(fields["masked_positions",])):
            # Masking is random. Each probe gets as many positions as a batch of the longest rows has.
            entries = np.linspace(0, found - 1, masked.at(shape)).round().astype(int)
            for path in ((name,) for name in _MASKED):
                if np.ndim(fields.get(path, 0)) and len(fields[path]) == found and (path, 1) not in sequence_axes:
                    fields[path] = fields[path][entries]
        return fields


def item_bytes(array: Any) -> int:
    return int(array.itemsize if isinstance(array, np.ndarray) else array.element_size())


class CannotShortenError(ValueError):
    """The message says why, in words that follow "because"."""


class _Shortening:
    """Shortens the rows of a batch, if it knows what every field means.

    A field can point into the sequence. Left as it was it would point past the end of a shorter row, and a GPU traps on
    that. So each field is rewritten by a rule for its name, or holds only values that are in range whatever they mean.
    Evenly spaced tokens keep a row's proportions: its first few might be all prompt.
    """

    def __init__(self, fields: Mapping[Path, Any], tokens: Path, length: int) -> None:
        self._fields, self._tokens = fields, tokens
        self._old, self._new = fields[tokens].shape[-1], length
        if length > self._old:
            raise CannotShortenError(f"its collator made a sample of only {self._old} tokens")
        self._kept = np.linspace(0, self._old - 1, length).round().astype(int)

    def apply(self, path: Path, sequence_axes: list[int]) -> Any:
        value = original = self._fields[path]
        for axis in sequence_axes:
            value = value.take(self._kept, axis)
        name = str(path[-1]) if path else ""
        is_plain = path == self._tokens or name.endswith(_TOKEN_VALUES) or name in _LABELS
        if is_plain or self._is_of_another_sequence(path, name):
            return value
        rule = self._rule(name, value, sequence_axes)
        if rule is not None:
            return rule(value).astype(original.dtype)
        if not _is_in_range(value, self._new):
            field = ".".join(key for key in path if isinstance(key, str)) or name
            raise CannotShortenError(f"the field {field!r} may point into the sequence")
        return value

    def _is_of_another_sequence(self, path: Path, name: str) -> bool:
        """Such as a passage's, beside a query. That keeps its length, and so its pointers stay as they are."""
        tokens = self._fields.get((*path[:-1], name.removesuffix("position_ids") + "input_ids"))
        if name == "embedding_indices":
            tokens = self._fields.get((*path[:-1], "input_ids"))
        return isinstance(tokens, np.ndarray) and tokens.shape[-1] != self._old

    def _rule(self, name: str, value: object, sequence_axes: list[int]) -> Callable[[Array], Array] | None:
        if not (isinstance(value, np.ndarray) and value.dtype.kind == "i"):
            return None
        if sequence_axes:
            if name.endswith("position_ids") and sequence_axes == [value.ndim - 1]:
                return self._positions
            return self._boundaries if name.startswith("attn_mask_start") else None
        columns = value.shape[-1] if value.ndim > 1 else 1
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

    def _boundaries(self, values: Array) -> Array:
        """Each becomes the number of tokens that are kept before it."""
        return np.asarray(np.searchsorted(self._kept, values))

    def _pointers(self, values: Array) -> Array:
        return np.where(values < 0, np.maximum(values, -1), np.minimum(self._boundaries(values), self._new - 1))

    def _positions(self, values: Array) -> Array:
        """They count up from the start of each packed document."""
        return np.asarray(np.maximum(np.arange(self._new) - self._boundaries(self._kept - values), 0))

    def _rows_and_pointers(self, values: Array) -> Array:
        return np.stack([values[..., 0], self._pointers(values[..., 1])], axis=-1)

    def _flat_pointers(self, values: Array) -> Array:
        """Into all of the batch's tokens."""
        return np.asarray(values // self._old * self._new + self._pointers(values % self._old))

    def _responses(self, values: Array) -> Array:
        """DPO's and KTO's: a row, where two responses start, and where the second ends. Neither may become empty."""
        pairs = values.reshape(-1, values.shape[-1]).copy()
        if self._new < _SHORTEST_PAIR or not self._are_labelled(pairs[:, 0], pairs[:, 1]):
            raise CannotShortenError("'response_indexs' cannot be moved to a shorter sample")
        start, middle, end = self._boundaries(pairs[:, 1:4]).T
        start = np.minimum(start, self._new - 3)
        middle = np.clip(middle, start + 1, self._new - 2)
        pairs[:, 1:4] = np.stack([start, middle, np.clip(end, middle + 2, self._new)], axis=-1)
        return pairs.reshape(values.shape)

    def _are_labelled(self, rows: Array, starts: Array) -> bool:
        """If not, they count only the labelled tokens, as they do for a sparse head."""
        labels = self._fields.get(("chosen_labels",), self._fields.get(("response_labels",)))
        if labels is None or (rows >= len(labels)).any() or (starts >= self._old).any():
            return False
        return all(labels[row, start : start + 2].any() for row, start in zip(rows, starts, strict=True))


def _is_in_range(value: object, length: int) -> bool:
    """Even if it is a pointer."""
    if value is None or isinstance(value, str | bytes):
        return True
    if not isinstance(value, np.ndarray | np.generic | Real) or (numbers := np.asarray(value)).dtype.kind not in "biuf":
        return False
    if numbers.dtype.kind == "f" and (numbers != numbers.round()).any():
        return True
    return bool((((numbers >= -1) & (numbers < length)) | (numbers == _IGNORED)).all())
