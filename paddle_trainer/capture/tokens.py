"""What a batch shows of its size, whatever its form."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.device import is_on_host
from paddle_trainer.compat.host_copy import HostCopy, view_if_on_host
from paddle_trainer.nesting import ARRAYS, on_host
from paddle_trainer.protocols import Array, Shape
from paddle_trainer.trace.records import LongRow

Text = Mapping[str, Array]  # `input_ids`, and what goes with them
Signs = dict[str, Any]  # the arrays of a text that can show its padding, each with one value a position
Flags = NDArray[np.bool_]
_FAR_LONGER = 2
_MOST_PARTS = 32  # a longer list holds rows


def batch_shape(batch: object) -> Shape | None:
    """That of `input_ids`, or else of the largest array with as many rows as the first: an image, not its id."""
    if isinstance(batch, ARRAYS):
        return tuple(batch.shape) or None
    if isinstance(batch, Mapping):
        if "input_ids" in batch:
            return batch_shape(batch["input_ids"])
        batch = list(batch.values())
    shapes = list(filter(None, map(batch_shape, batch[:_MOST_PARTS]))) if isinstance(batch, list | tuple) else []
    return max((shape for shape in shapes if shape[0] == shapes[0][0]), key=math.prod, default=None)


def count_positions(batch: object) -> int | None:
    """With the padding. None for a batch that has no text."""
    sizes = [math.prod(text["input_ids"].shape) for text in _texts(batch)]  # a tensor's `size` is slow
    return sum(sizes) if sizes else None


class Padding(NamedTuple):
    positions: int
    overhang: int  # what would go if the batch were only as long as its longest row; 0 unless it is mostly padding


class PaddingCount:
    """Counts a batch's padding without waiting: at once if it is on the host, or else once a copy has arrived there."""

    def __init__(self, batch: object, pad_id: int | None) -> None:
        self._pad_id = pad_id
        self._copy: HostCopy | None = None
        self._padding: Padding | None = None
        self._shapes: list[Shape] = []
        signs = []
        for text in _texts(batch):
            self._shapes.append(tuple(text["input_ids"].shape))
            signs.append(_signs(text, self._shapes[-1], pad_id))
        if all(isinstance(array, np.ndarray) for each in signs for array in each.values()):
            self._padding = self._count(signs)
        else:
            self._copy = HostCopy(signs)

    def result(self) -> Padding | None:
        """None if the batch does not show it, or the device has not yet got to the copy."""
        arrived = self._copy.result() if self._copy else None
        if arrived is not None:
            self._copy = None
            self._padding = self._count(arrived)
        return self._padding

    def _count(self, texts: list[Signs]) -> Padding | None:
        by_rows = []
        for signs, shape in zip(texts, self._shapes, strict=True):
            flags = _padding(signs, shape, self._pad_id)
            if flags is None:
                return None
            by_rows.append(flags.reshape(-1, shape[-1]))
        padding = sum(int(np.count_nonzero(rows)) for rows in by_rows)
        if 2 * padding <= sum(rows.size for rows in by_rows):
            return Padding(padding, 0)
        return Padding(padding, sum(len(rows) * int(np.count_nonzero(rows.all(axis=0))) for rows in by_rows))


def find_long_row(batch: object, pad_id: int | None) -> LongRow | None:
    """One to whose length all the others are padded. It waits for the device, so it is only for a post-mortem."""
    text = next(_texts(batch), None)
    if text is None:
        return None
    shape = tuple(text["input_ids"].shape)
    signs = {name: on_host(array) for name, array in _signs(text, shape, pad_id).items()}
    flags = _padding(signs, shape, pad_id)
    if flags is None or flags.ndim != 2 or len(flags) < 2:
        return None
    lengths = np.count_nonzero(~flags, axis=1)
    index = int(lengths.argmax())
    others = np.delete(lengths, index)
    if lengths[index] < _FAR_LONGER * others.max():
        return None
    return LongRow(index=index, length=int(lengths[index]), others=int(np.median(others)))


def _texts(batch: object) -> Iterator[Text]:
    """The batch itself or, as for embedding models, its queries and its passages."""
    if isinstance(batch, Mapping):
        if isinstance(batch.get("input_ids"), ARRAYS):
            yield batch
        else:
            for part in batch.values():
                yield from _texts(part)


def _signs(text: Text, shape: Shape, pad_id: int | None) -> Signs:
    """Chosen by their shapes alone. Those that lie on the host are arrays."""
    if not shape or not math.prod(shape):
        return {}
    if any(isinstance(array, paddle.Tensor) and array.is_dist() for array in text.values()):
        return {}  # reading a tensor that is spread over ranks would start a collective
    mask = text.get("attention_mask")
    if isinstance(mask, ARRAYS) and _is_square(mask, shape):
        return {"attention_mask": _diagonal(view_if_on_host(mask), shape)}
    signs = {}
    for name in _SIGNS_OF_PADDING:
        array = text.get(name)
        if isinstance(array, ARRAYS) and math.prod(array.shape) == math.prod(shape):
            signs[name] = _read_if_on_host(array)
            if name != "position_ids":  # only these may turn out to tell nothing
                return signs
    if pad_id is not None:
        signs["input_ids"] = _read_if_on_host(text["input_ids"])
    return signs


def _read_if_on_host(array: Any) -> Any:
    return array.numpy() if isinstance(array, paddle.Tensor) and is_on_host(array) else array


def _is_square(mask: Array, shape: Shape) -> bool:
    return len(mask.shape) > len(shape) == 2 and (mask.shape[0], *mask.shape[-2:]) == (*shape, shape[1])


def _diagonal(mask: Array, shape: Shape) -> Array:
    """In the square mask of packed rows a real token sees itself, so only this is read."""
    rows, length = shape
    return mask.reshape([rows, -1])[:, : length * length : length + 1]


def _padding(signs: Signs, shape: Shape, pad_id: int | None) -> Flags | None:
    """From the surest sign that the text has."""
    for name, find in _SIGNS_OF_PADDING.items():
        if name in signs:
            flags = find(signs[name].reshape(shape))
            if flags is not None:
                return flags
    if "input_ids" in signs:
        return np.asarray(signs["input_ids"] == pad_id)
    return None


def _masked(mask: NDArray[Any]) -> Flags | None:
    if mask.dtype == np.uint16:  # bfloat16, which is the upper half of a float32
        mask = (mask.astype(np.uint32) << 16).view(np.float32)
    additive = mask.dtype.kind == "f" and mask.max() <= 0  # 0 to keep, a large negative to drop
    return np.asarray(mask != 0 if additive else mask == 0)


def _hidden_from_itself(first_masked_rows: NDArray[Any]) -> Flags | None:
    """FlashMask gives, for each token, the first row that may not see it."""
    return np.less_equal(first_masked_rows, np.arange(first_masked_rows.shape[-1]))


def _starts_nothing(position_ids: NDArray[Any]) -> Flags | None:
    """Padding has the position 0, and so has each text's first token, but that is followed by 1."""
    if not position_ids.any() or position_ids[..., 1:].all():  # they may just count on through the padding
        return None
    return np.asarray((position_ids == 0) & (np.roll(position_ids, -1, axis=-1) != 1))


_SIGNS_OF_PADDING = {
    "attention_mask": _masked,
    "attn_mask_startend_row_indices": _hidden_from_itself,
    "attn_mask_start_row_indices": _hidden_from_itself,
    "position_ids": _starts_nothing,
}


def unambiguous_pad_id(*tokenizers: object) -> int | None:
    """None where the padding token also ends a text, because the two could not be told apart."""
    for tokenizer in tokenizers:
        pad_id = getattr(tokenizer, "pad_token_id", None) if getattr(tokenizer, "_pad_token", True) else None
        if isinstance(pad_id, int):
            has_eos = getattr(tokenizer, "_eos_token", True)  # asking for one that is not set logs an error
            return None if has_eos and pad_id == getattr(tokenizer, "eos_token_id", None) else pad_id
    return None
