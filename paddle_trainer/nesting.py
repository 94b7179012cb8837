"""Takes apart and rebuilds the nested mappings and sequences that batches and outputs are made of.

Like a model, it goes through their own methods, and meets an array as often as it occurs. `objects.py` is for the
program's other objects.
"""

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
    """List a container's keys with their items, or return None for any other value."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    return None


def rebuild(container: Nested, items: Sequence[object]) -> Nested:
    """Make a container of the same kind and keys, with other items."""
    kind: Callable[..., Nested] = type(container)
    if not isinstance(container, Mapping):
        if hasattr(container, "_fields"):  # a named tuple
            return kind(*items)
        return kind(items)
    pairs = dict(zip(container, items, strict=True))
    try:
        if is_dataclass(container):  # a model's output is both
            return kind(**pairs)
        return kind(pairs)
    except TypeError:  # a defaultdict, for one
        return cast(Nested, pairs)


def leaves(value: object) -> Iterator[Any]:
    """Yield all that is no container, depth first."""
    if isinstance(value, ARRAYS) or not isinstance(value, _CONTAINERS):
        yield value
        return
    items = value if isinstance(value, list | tuple) else value.values()
    for item in items:
        if isinstance(item, ARRAYS):  # most batches are flat, and this runs at every step
            yield item
        else:
            yield from leaves(item)


def leaves_by_path(value: object, path: Path = ()) -> dict[Path, Any]:
    """Collect the leaves, in the order of `leaves`, each under the keys that lead to it."""
    pairs = children(value)
    if pairs is None:
        return {path: value}
    found = {}
    for key, item in pairs:
        found.update(leaves_by_path(item, (*path, key)))
    return found


def is_tensor(value: object) -> bool:
    """Tell whether a value is a real tensor. The chunked loss's lazy logits pass `isinstance`, but have no values."""
    return issubclass(type(value), paddle.Tensor)


def tensors_in(value: object) -> Iterator[Tensor]:
    return filter(is_tensor, leaves(value))


def with_tensors(value: Nested, tensors: Iterable[Array]) -> Nested:
    """Rebuild a value with these tensors in the place of its own."""
    remaining = iter(tensors)
    return map_leaves(lambda leaf: next(remaining) if is_tensor(leaf) else leaf, value)


def map_leaves(function: Call, value: Nested) -> Nested:
    """Rebuild a value with the result of `function` in the place of each leaf."""
    pairs = children(value)
    if pairs is None:
        return cast(Nested, function(value))
    return rebuild(value, [map_leaves(function, item) for _, item in pairs])


def copied(value: Nested) -> Nested:
    """Copy the containers, and share the leaves."""
    return map_leaves(lambda leaf: leaf, value)


def has_rows(value: object) -> bool:
    """Tell whether a value is an array with a first axis."""
    return isinstance(value, ARRAYS) and value.ndim > 0


def on_host(array: Any) -> Any:
    """Convert a tensor to a numpy array. A numpy array is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == paddle.bfloat16:  # numpy has no such type
        array = array.astype("float32")
    return array.numpy()


def read_together(value: object) -> Any:
    """Rebuild a value with each tensor as a float32 array. It waits for the device once, or not at all."""
    tensors = list(tensors_in(value))
    if not tensors:
        return value
    flat = paddle.concat([tensor.detach().astype("float32").reshape([-1]) for tensor in tensors]).numpy()
    pieces = iter(np.split(flat, np.cumsum([math.prod(tensor.shape) for tensor in tensors])))
    return with_tensors(value, (next(pieces).reshape(tensor.shape) for tensor in tensors))


def select(array: Any, indices: Sequence[int] | NDArray[np.intp]) -> Any:
    """Take some entries of an array's first axis."""
    if isinstance(indices, range):
        return array[indices.start : indices.stop]
    if isinstance(array, np.ndarray):
        return array[np.asarray(indices)]
    if array.dtype == paddle.bool:  # not every device can gather these
        return select(array.astype("int32"), indices).astype("bool")
    return paddle.gather(array, paddle.to_tensor(np.asarray(indices, "int64"), place=array.place))
