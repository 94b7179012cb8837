"""What a batch shows of its size, whatever its form."""

import math
from collections.abc import Mapping
from typing import Any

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
_MAPPINGS = (dict, Mapping)  # the first is the quicker to check


def batch_shape(batch: object) -> Shape | None:
    """The shape of `input_ids`, or else of the largest array with as many rows as the first: an image, not its id."""
    if isinstance(batch, _MAPPINGS):
        batch = batch["input_ids"] if "input_ids" in batch else list(batch.values())
    if isinstance(batch, ARRAYS):
        return tuple(batch.shape) or None
    if not isinstance(batch, list | tuple):
        return None
    shapes = list(filter(None, map(batch_shape, batch[:_MOST_PARTS])))
    return max((shape for shape in shapes if shape[0] == shapes[0][0]), key=math.prod, default=None)


class TokenCount:
    """Adds up the tokens and the padding in one step's batches, without waiting for the device.

    Padding that lies on the device is counted from a copy, if that has reached the host by the step's end.
    """

    def __init__(self, pad_id: int | None) -> None:
        self._pad_id = pad_id
        self._tokens: int | None = None
        self._texts: list[tuple[Signs | HostCopy, Shape]] = []

    def add(self, batch: object, *, counts_padding: bool = True) -> bool:
        """Add a batch, and say whether it has any text."""
        texts = _texts(batch)
        for text in texts:
            shape = tuple(text["input_ids"].shape)
            self._tokens = (self._tokens or 0) + math.prod(shape)  # a tensor's `size` is slow
            if counts_padding:
                self._texts.append((_on_the_way_to_host(_signs(text, shape, self._pad_id)), shape))
        return bool(texts)

    def take(self) -> tuple[int | None, int | None, int]:
        """Give the tokens, the padding among them and its overhang, as a `Step` has them, and start afresh."""
        tokens, texts = self._tokens, self._texts
        self._tokens, self._texts = None, []
        if not texts:
            return tokens, None, 0
        padding = overhang = 0
        for signs, shape in texts:
            arrived = signs.result() if isinstance(signs, HostCopy) else signs
            flags = _padding(arrived or {}, shape, self._pad_id)
            if flags is None:
                return tokens, None, 0
            positions = int(np.count_nonzero(flags))
            padding += positions
            if 2 * positions > flags.size:
                rows = flags.reshape(-1, shape[-1])
                overhang += len(rows) * int(np.count_nonzero(rows.all(axis=0)))
        return tokens, padding, overhang


def _on_the_way_to_host(signs: Signs) -> Signs | HostCopy:
    for array in signs.values():
        if not isinstance(array, np.ndarray):
            return HostCopy(signs)
    return signs


def find_long_row(batch: object, pad_id: int | None) -> LongRow | None:
    """Find a row to whose length all the others are padded. It waits for the device, so is only for a post-mortem."""
    texts = _texts(batch)
    if not texts:
        return None
    text = texts[0]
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


def _texts(batch: object) -> list[Text]:
    """The batch itself or, as for embedding models, its queries and its passages."""
    if not isinstance(batch, _MAPPINGS):
        return []
    if isinstance(batch.get("input_ids"), ARRAYS):
        return [batch]
    return [text for part in batch.values() for text in _texts(part)]


def _signs(text: Text, shape: Shape, pad_id: int | None) -> Signs:
    """Choose the arrays that can show a text's padding, by their shapes alone. Those on the host are copied."""
    positions = math.prod(shape)
    if not shape or not positions:
        return {}
    signs = {}
    for name in _SIGNS_OF_PADDING:
        array = text.get(name)
        if not isinstance(array, ARRAYS):
            continue
        if _is_spread(array):
            return {}
        if len(array.shape) > 2 and name == "attention_mask" and _is_square(array, shape):
            return {name: _copied_if_on_host(_diagonal(view_if_on_host(array), shape))}
        if math.prod(array.shape) == positions:
            signs[name] = _copied_if_on_host(array)
            if name != "position_ids":  # only these may turn out to tell nothing
                return signs
    if pad_id is not None and not _is_spread(text["input_ids"]):
        signs["input_ids"] = _copied_if_on_host(text["input_ids"])
    return signs


def _is_spread(array: Array) -> bool:
    """Whether it is spread over ranks, so that reading it would start a collective."""
    return isinstance(array, paddle.Tensor) and array.is_dist()


def _copied_if_on_host(array: Any) -> Any:
    """The program may write to it before the step ends."""
    if isinstance(array, np.ndarray):
        return array.copy()
    return array.numpy() if is_on_host(array) else array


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
    if mask.dtype.kind == "f" and mask.max() <= 0:  # 0 to keep, a large negative to drop
        return np.asarray(mask != 0)
    return np.asarray(mask == 0)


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
