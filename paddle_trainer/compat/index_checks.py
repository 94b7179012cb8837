"""Checks each index on the host, before its kernel starts.

No field of a batch tells whether a model takes a shorter sample: it may hold positions of its own. A GPU traps on an
index that is out of range, and no `except` recovers from that. Checked here, it is an ordinary error.
"""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple, SupportsInt

import numpy as np
import paddle

from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.language import Phrase, tr
from paddle_trainer.protocols import Array, Call

_FEATURE = Phrase("forecasting memory")
_COUNTS_FROM_THE_END = not paddle.__version__.startswith("2.")


class OutOfRangeError(IndexError):
    pass


class _Lookup(NamedTuple):
    """Indices into one axis."""

    indices: object
    axis_size: int
    may_be_negative: bool = _COUNTS_FROM_THE_END
    ignored: int | None = None


# Each of these takes an operator's arguments, and yields its lookups.


def _along_axis(tensor: Array, index: object, axis: SupportsInt = 0, *_: object) -> Iterator[_Lookup]:
    yield _Lookup(index, tensor.shape[int(axis)])


def _written_along_axis(tensor: Array, index: object, _values: object, axis: int, *_: object) -> Iterator[_Lookup]:
    yield _Lookup(index, tensor.shape[axis])


def _written_rows(tensor: Array, index: object, *_: object) -> Iterator[_Lookup]:
    yield _Lookup(index, tensor.shape[0])


def _sampled_columns(tensor: Array, index: object) -> Iterator[_Lookup]:
    yield _Lookup(index, tensor.shape[1], may_be_negative=False)


def _coordinates(tensor: Array, index: object, *_: object) -> Iterator[_Lookup]:
    coordinates = np.asarray(index)
    for axis in range(coordinates.shape[-1]):
        yield _Lookup(coordinates[..., axis], tensor.shape[axis])


def _embedded(ids: object, table: Array, padding: int, *_: object) -> Iterator[_Lookup]:
    ignored = padding if padding >= 0 else None
    yield _Lookup(ids, table.shape[0], may_be_negative=False, ignored=ignored)


def _one_hot(ids: object, classes: SupportsInt) -> Iterator[_Lookup]:
    if int(classes) > 0:
        yield _Lookup(ids, int(classes), may_be_negative=False)


def _cross_entropy_labels(scores: Array, labels: object, are_soft: bool, *options: int) -> Iterator[_Lookup]:
    *_, ignored, axis = options
    if not are_soft:
        yield _Lookup(labels, scores.shape[axis], may_be_negative=False, ignored=ignored)


def _nll_labels(scores: Array, labels: object, _weight: object, ignored: int, *_: object) -> Iterator[_Lookup]:
    yield _Lookup(labels, scores.shape[1], may_be_negative=False, ignored=ignored)


def _put_subscripts(tensor: Array, indices: Iterable[object], *_: object) -> Iterator[_Lookup]:
    return _subscripts(tensor, tuple(indices))


def _subscripts(tensor: Array, subscripts: object, *_: object) -> Iterator[_Lookup]:
    """Paddle checks plain numbers and slices itself."""
    if not isinstance(subscripts, tuple):
        subscripts = (subscripts,)
    items = list(subscripts)
    for place, item in enumerate(items):
        if isinstance(item, paddle.Tensor | list | range):
            items[place] = np.asarray(item)
    axes_of_ellipsis = tensor.ndim - sum(map(_axes_taken, items))
    axis = 0
    for item in items:
        if isinstance(item, np.ndarray) and item.dtype.kind == "i" and axis < tensor.ndim:
            yield _Lookup(item, tensor.shape[axis], may_be_negative=True)
        if item is Ellipsis:
            axis += axes_of_ellipsis
        axis += _axes_taken(item)


def _axes_taken(subscript: object) -> int:
    if subscript is None or subscript is Ellipsis or isinstance(subscript, bool):
        return 0
    if isinstance(subscript, np.ndarray) and subscript.dtype == bool:
        return subscript.ndim
    return 1


_LOOKUPS: dict[str, Call] = {
    "gather": _along_axis,
    "index_select": _along_axis,
    "take_along_axis": _along_axis,
    "index_sample": _sampled_columns,
    "scatter": _written_rows,
    "index_add": _written_along_axis,
    "put_along_axis": _written_along_axis,
    "gather_nd": _coordinates,
    "scatter_nd_add": _coordinates,
    "index_put": _put_subscripts,
    "embedding": _embedded,
    "one_hot": _one_hot,
    "cross_entropy_with_softmax": _cross_entropy_labels,
    "nll_loss": _nll_labels,
}
_OPERATORS = {  # each with its in-place form, if it has one
    name: EntryPoint(f"paddle._C_ops:{name}", f"paddle._C_ops:{name}_", feature=_FEATURE, optional=True)
    for name in _LOOKUPS
}
_SUBSCRIPTS = EntryPoint("paddle:Tensor.__getitem__", "paddle:Tensor.__setitem__", feature=_FEATURE)


@contextlib.contextmanager
def indices_checked() -> Iterator[None]:
    """Raise `OutOfRangeError` inside, where one of Paddle's gathers, embeddings or losses gets a bad index."""
    with contextlib.ExitStack() as stack:
        for name, operator in _OPERATORS.items():
            stack.enter_context(operator.subscribed(partial(_check_and_call, name, _LOOKUPS[name])))
        stack.enter_context(_SUBSCRIPTS.subscribed(partial(_check_and_call, "a subscript", _subscripts)))
        yield


def _check_and_call(name: str, lookups: Call, call: Call, /, *args: object, **kwargs: object) -> object:
    # In a call of its own, so that its copies are freed before the kernel starts.
    _check(name, lookups(*args, *kwargs.values()))
    return call(*args, **kwargs)


def _check(name: str, lookups: Iterator[_Lookup]) -> None:
    for lookup in lookups:
        indices = np.asarray(lookup.indices)
        lowest = -lookup.axis_size if lookup.may_be_negative else 0
        is_outside = (indices >= lookup.axis_size) | (indices < lowest)
        outside = indices[is_outside & (indices != lookup.ignored)]
        if outside.size:
            raise OutOfRangeError(
                tr(
                    "{name} is given the index {index}, for an axis of {size}",
                    name=name,
                    index=outside[0],
                    size=lookup.axis_size,
                )
            )
