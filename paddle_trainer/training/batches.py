"""What a batch shows of its size, whatever its form."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from paddle_trainer.microbatch.nesting import ARRAYS, on_host


def batch_shape(batch: object) -> tuple[int, ...] | None:
    """That of `input_ids`, or else of the first array with rows."""
    if isinstance(batch, ARRAYS):
        return tuple(batch.shape) or None
    if isinstance(batch, Mapping):
        batch = [batch["input_ids"]] if "input_ids" in batch else list(batch.values())
    if isinstance(batch, list | tuple):
        return next(filter(None, map(batch_shape, batch)), None)
    return None


def count_tokens(batch: object, pad_id: int | None, *, may_read: bool) -> tuple[int | None, int | None]:
    """All positions, and those that are padding. Reading values waits for the device, so it needs `may_read`."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(batch, Mapping) or not isinstance(ids, ARRAYS):
        return None, None
    positions = math.prod(ids.shape)  # a tensor's `size` is slow
    if not may_read:
        return positions, None
    mask = batch.get("attention_mask")
    if isinstance(mask, ARRAYS) and math.prod(mask.shape) == positions:
        values = _values(mask)
        if values is None:
            return positions, None
        marked = int(np.count_nonzero(values))
        additive = values.dtype.kind == "f" and values.max() <= 0  # 0 to keep, a large negative to drop
        return positions, marked if additive else positions - marked
    values = None if pad_id is None else _values(ids)
    return positions, None if values is None else int(np.count_nonzero(values == pad_id))


def _values(array: Any) -> Any:
    """None for a tensor that is spread over ranks: reading it would start a collective."""
    return None if isinstance(array, paddle.Tensor) and array.is_dist() else on_host(array)


def unambiguous_pad_id(*tokenizers: object) -> int | None:
    """None where the padding token also ends a text, because the two could not be told apart."""
    for tokenizer in tokenizers:
        pad_id = getattr(tokenizer, "pad_token_id", None) if getattr(tokenizer, "_pad_token", True) else None
        if isinstance(pad_id, int):
            has_eos = getattr(tokenizer, "_eos_token", True)  # asking for one that is not set logs an error
            return None if has_eos and pad_id == getattr(tokenizer, "eos_token_id", None) else pad_id
    return None
