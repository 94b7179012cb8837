"""Walks the nested mappings and sequences that batches and outputs are made of."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeVar, cast

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.protocols import Array, Call, Tensor

Nested = TypeVar("Nested")

Path = tuple[object, ...]

ARRAYS = (paddle.Tensor, np.ndarray)
_CONTAINERS = (dict, list, tuple, Mapping)


def children(value: object) -> list[tuple[Any, Any]] | None:
    """Pairs of key and item, or None if `value` is no container."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else None


def rebuild(container: Nested, items: Sequence[object]) -> Nested:
    """A container of the same kind and keys, with other items."""
    kind: Callable[..., Nested] = type(container)
    if not isinstance(container, Mapping):
        return kind(*items) if hasattr(container, "_fields") else kind(items)
    pairs = dict(zip(container, items, strict=True))
    try:
        return kind(**pairs) if is_dataclass(container) else kind(pairs)  # a model's output is both
    except TypeError:  # a defaultdict, for one
        return cast(Nested, pairs)


def leaves(value: object) -> Iterator[Any]:
    if isinstance(value, ARRAYS) or not isinstance(value, _CONTAINERS):
        yield value
        return
    for item in value if isinstance(value, list | tuple) else value.values():
        if isinstance(item, ARRAYS):  # most batches are flat, and this runs at every step
            yield item
        else:
            yield from leaves(item)


def leaves_by_path(value: object, path: Path = ()) -> dict[Path, Any]:
    """In the order of `leaves`, each under the keys that lead to it."""
    if (pairs := children(value)) is None:
        return {path: value}
    return {found: leaf for key, item in pairs for found, leaf in leaves_by_path(item, (*path, key)).items()}


def is_tensor(value: object) -> bool:
    """Withheld logits pass `isinstance` for the user's code, but they have no values to count or to split."""
    return issubclass(type(value), paddle.Tensor)


def tensors_in(value: object) -> Iterator[Tensor]:
    return filter(is_tensor, leaves(value))


def with_tensors(value: Nested, tensors: Iterable[Array]) -> Nested:
    """`value` with these in the place of its own."""
    remaining = iter(tensors)
    return map_leaves(lambda leaf: next(remaining) if is_tensor(leaf) else leaf, value)


def map_leaves(function: Call, value: Nested) -> Nested:
    if (pairs := children(value)) is None:
        return cast(Nested, function(value))
    return rebuild(value, [map_leaves(function, item) for _, item in pairs])


def copied(value: Nested) -> Nested:
    """New containers, with the same leaves."""
    return map_leaves(lambda leaf: leaf, value)


def has_rows(value: object) -> bool:
    return isinstance(value, ARRAYS) and value.ndim > 0


def on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    return (array.astype("float32") if array.dtype == paddle.bfloat16 else array).numpy()


def read_together(value: object) -> Any:
    """The same nesting, with each tensor as a float32 array. It waits for the device once, or not at all."""
    tensors = list(tensors_in(value))
    if not tensors:
        return value
    flat = paddle.concat([tensor.detach().astype("float32").reshape([-1]) for tensor in tensors]).numpy()
    pieces = iter(np.split(flat, np.cumsum([math.prod(tensor.shape) for tensor in tensors])))
    return with_tensors(value, (next(pieces).reshape(tensor.shape) for tensor in tensors))


def select(array: Any, indices: Sequence[int] | NDArray[np.intp]) -> Any:
    """Some entries of the first axis."""
    if isinstance(indices, range):
        return array[indices.start : indices.stop]
    if isinstance(array, np.ndarray):
        return array[np.asarray(indices)]
    if array.dtype == paddle.bool:  # not every device can gather these
        return select(array.astype("int32"), indices).astype("bool")
    return paddle.gather(array, paddle.to_tensor(np.asarray(indices, "int64"), place=array.place))
