"""Walks the nested mappings and sequences that batches and outputs are made of."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

ARRAYS = (paddle.Tensor, np.ndarray)


def children(value: object) -> list[tuple[Any, Any]] | None:
    """Pairs of key and item, or None if `value` is no container."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else None


def rebuild(container: Any, items: list[Any]) -> Any:
    """A container of the same kind and keys, with other items."""
    kind = type(container)
    if not isinstance(container, Mapping):
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    pairs = dict(zip(container, items, strict=True))
    try:
        return kind(pairs)
    except TypeError:  # a defaultdict, for one
        return pairs


def leaves(value: object) -> Iterator[Any]:
    if (pairs := children(value)) is None:
        yield value
    for _, item in pairs or ():
        yield from leaves(item)


def copied(value: Any) -> Any:
    """A new outermost container, with the same items."""
    pairs = children(value)
    return value if pairs is None else rebuild(value, [item for _, item in pairs])


def has_rows(value: Any) -> bool:
    return isinstance(value, ARRAYS) and value.ndim > 0


def on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    return (array.astype("float32") if array.dtype == paddle.bfloat16 else array).numpy()


def select(array: Any, indices: Any) -> Any:
    """Some entries of the first axis."""
    if isinstance(indices, range):
        return array[indices.start : indices.stop]
    if isinstance(array, np.ndarray):
        return array[np.asarray(indices)]
    if array.dtype == paddle.bool:  # not every device can gather these
        return select(array.astype("int32"), indices).astype("bool")
    return paddle.gather(array, paddle.to_tensor(np.asarray(indices, "int64"), place=array.place))
