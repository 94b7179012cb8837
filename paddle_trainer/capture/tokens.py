"""What a batch shows of its size, whatever its form."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.nesting import ARRAYS, on_host
from paddle_trainer.protocols import Array, Shape
from paddle_trainer.trace.records import LongRow

Text = Mapping[str, Array]  # `input_ids`, and what goes with them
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


def count_tokens(batch: object, pad_id: int | None, *, may_read: bool) -> tuple[int | None, int | None]:
    """All positions, and those that are padding. Reading values waits for the device, so it needs `may_read`."""
    texts = list(_texts(batch))
    if not texts:
        return None, None
    positions = sum(math.prod(text["input_ids"].shape) for text in texts)  # a tensor's `size` is slow
    paddings = [_padding(text, pad_id) if may_read else None for text in texts]
    if any(flags is None for flags in paddings):
        return positions, None
    return positions, sum(int(np.count_nonzero(flags)) for flags in paddings if flags is not None)


def count_overhang(batch: object, pad_id: int | None) -> int:
    """The padding that would go if the batch were only as long as its longest row."""
    paddings = ((_padding(text, pad_id), text["input_ids"].shape[-1]) for text in _texts(batch))
    by_rows = (flags.reshape(-1, length) for flags, length in paddings if flags is not None)
    return sum(len(rows) * int(np.count_nonzero(rows.all(axis=0))) for rows in by_rows)


def find_long_row(batch: object, pad_id: int | None) -> LongRow | None:
    """One to whose length all the others are padded."""
    flags = next((_padding(text, pad_id) for text in _texts(batch)), None)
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


def _padding(text: Text, pad_id: int | None) -> Flags | None:
    """From the surest sign that the batch has."""
    ids = text["input_ids"]
    if any(isinstance(array, paddle.Tensor) and array.is_dist() for array in text.values()):
        return None  # reading a tensor that is spread over ranks would start a collective
    for name, find in _SIGNS_OF_PADDING.items():
        array = text.get(name)
        if isinstance(array, ARRAYS) and (found := find(array, tuple(ids.shape))) is not None:
            return found
    return None if pad_id is None else np.asarray(on_host(ids) == pad_id)


def _masked(mask: Array, shape: Shape) -> Flags | None:
    """In the square mask of packed rows a real token sees itself, so only the diagonal is read."""
    if len(mask.shape) > len(shape) == 2 and (mask.shape[0], *mask.shape[-2:]) == (*shape, shape[1]):
        rows, length = shape
        mask = mask.reshape([rows, -1])[:, : length * length : length + 1]
    elif math.prod(mask.shape) != math.prod(shape):
        return None
    values = on_host(mask)
    additive = values.dtype.kind == "f" and values.max() <= 0  # 0 to keep, a large negative to drop
    return np.asarray(values != 0 if additive else values == 0)


def _hidden_from_itself(first_masked_rows: Array, shape: Shape) -> Flags | None:
    """FlashMask gives, for each token, the first row that may not see it."""
    values = _like_ids(first_masked_rows, shape)
    return None if values is None else np.less_equal(values, np.arange(shape[-1]))


def _starts_nothing(position_ids: Array, shape: Shape) -> Flags | None:
    """Padding has the position 0, and so has each text's first token, but that is followed by 1."""
    values = _like_ids(position_ids, shape)
    if values is None or not values.any() or values[..., 1:].all():  # they may just count on through the padding
        return None
    return np.asarray((values == 0) & (np.roll(values, -1, axis=-1) != 1))


def _like_ids(array: Array, shape: Shape) -> NDArray[Any] | None:
    return on_host(array).reshape(shape) if math.prod(array.shape) == math.prod(shape) else None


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
