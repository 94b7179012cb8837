"""Checks each index on the host, before its kernel starts.

No field of a batch tells whether a model takes a shorter row: it may hold positions of its own. A GPU traps on an index
that is out of range, and no `except` recovers from that. Checked here, it is an ordinary error.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, SupportsInt

import numpy as np
import paddle
from paddle import _C_ops

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.protocols import Array, Call

_COUNTS_FROM_THE_END = not paddle.__version__.startswith("2.")


class OutOfRangeError(IndexError):
    pass


class _Index(NamedTuple):
    values: object
    size: int
    may_be_negative: bool = _COUNTS_FROM_THE_END
    ignored: int | None = None


def _along(tensor: Array, index: object, axis: SupportsInt = 0, *_: object) -> Iterator[_Index]:
    yield _Index(index, tensor.shape[int(axis)])


def _written_along(tensor: Array, index: object, _values: object, axis: int, *_: object) -> Iterator[_Index]:
    return _along(tensor, index, axis)


def _coordinates(tensor: Array, index: object, *_: object) -> Iterator[_Index]:
    coordinates = np.asarray(index)
    return (_Index(coordinates[..., axis], tensor.shape[axis]) for axis in range(coordinates.shape[-1]))


def _classes(scores: Array, labels: object, is_soft: bool, *options: int) -> Iterator[_Index]:
    *_, ignored, axis = options
    if not is_soft:
        yield _Index(labels, scores.shape[axis], False, ignored)


def _subscripts(tensor: Array, subscripts: object, *_: object) -> Iterator[_Index]:
    """Paddle checks plain numbers and slices itself."""
    items = subscripts if isinstance(subscripts, tuple) else (subscripts,)
    items = tuple(np.asarray(item) if isinstance(item, paddle.Tensor | list | range) else item for item in items)
    widths = [_axes_taken(item) for item in items]
    axis = 0
    for item, width in zip(items, widths, strict=True):
        if isinstance(item, np.ndarray) and item.dtype.kind == "i" and axis < tensor.ndim:
            yield _Index(item, tensor.shape[axis], True)
        axis += tensor.ndim - sum(widths) if item is Ellipsis else width


def _axes_taken(subscript: object) -> int:
    if subscript is None or subscript is Ellipsis or isinstance(subscript, bool):
        return 0
    return subscript.ndim if isinstance(subscript, np.ndarray) and subscript.dtype == bool else 1


_OPERATORS: dict[str, Call] = {
    "gather": _along,
    "index_select": _along,
    "take_along_axis": _along,
    "index_sample": lambda tensor, index: [_Index(index, tensor.shape[1], False)],
    "scatter": lambda tensor, index, *_: _along(tensor, index),
    "index_add": _written_along,
    "put_along_axis": _written_along,
    "gather_nd": _coordinates,
    "scatter_nd_add": _coordinates,
    "index_put": lambda tensor, indices, *_: _subscripts(tensor, tuple(indices)),
    "embedding": lambda ids, table, padding, *_: [
        _Index(ids, table.shape[0], False, padding if padding >= 0 else None)
    ],
    "one_hot": lambda ids, classes: [_Index(ids, int(classes), False)] if int(classes) > 0 else [],
    "cross_entropy_with_softmax": _classes,
    "nll_loss": lambda scores, labels, _weight, ignored, *_: [_Index(labels, scores.shape[1], False, ignored)],
}


@contextlib.contextmanager
def indices_checked() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for operator, indices in _OPERATORS.items():
            for name in filter(partial(hasattr, _C_ops), (operator, f"{operator}_")):
                stack.enter_context(intercepted(_C_ops, name, partial(_checked, operator, indices)))
        for name in ("__getitem__", "__setitem__"):
            stack.enter_context(intercepted(paddle.Tensor, name, partial(_checked, "a subscript", _subscripts)))
        yield


def _checked(name: str, indices: Call, call: Call, *args: object, **kwargs: object) -> object:
    _check(name, indices(*args, *kwargs.values()))  # a call of its own, so that its copies are freed before the kernel
    return call(*args, **kwargs)


def _check(name: str, indices: Iterator[_Index]) -> None:
    for index in indices:
        values = np.asarray(index.values)
        outside = (values >= index.size) | (values < (-index.size if index.may_be_negative else 0))
        if (found := values[outside & (values != index.ignored)]).size:
            raise OutOfRangeError(f"{name} is given the index {found[0]}, for an axis of {index.size}")
