"""Finds the program's copies of the weights that it trains, and tells a moving average from a teacher or a snapshot."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.capture.holder_paths import (
    NamedObject,
    may_have_programs_objects,
    named_children,
    programs_variables,
)
from paddle_trainer.capture.variables import scopes_of, stack_from
from paddle_trainer.compat.device import is_on_host
from paddle_trainer.compat.host_copy import HostCopy, first_row
from paddle_trainer.compat.tensors import local_part
from paddle_trainer.nesting import is_tensor, map_leaves, tensors_in
from paddle_trainer.objects import Walker, class_name, container_base, few_values_of, items_of
from paddle_trainer.protocols import PaddleLayer, Shape, Tensor

_MOST_OBJECTS = 5000
_MAX_DEPTH = 6
_LEAST_SHARE = 0.9  # of a model's trained elements, that a copy has the shapes of
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NAME_OF_AVERAGE = re.compile(r"\b(ema|swa|polyak|moving average)\b")
_CLASS_OF_AVERAGE = re.compile(r"\b(ema|swa|moving average)$")
_NAME_OF_OTHER_COPY = re.compile(r"\b(grad|teacher|ref|best|backup|momentum|moment)")

_SAMPLED_SHAPES = 2
_SAMPLED_AT_EACH_END = 3  # a copy may also have frozen tensors of the same shape, before or after the trained ones
_SHORTEST_ROW = 16
_NEARLY_ALL_THE_WAY = 0.95
_MOST_NOISE = 0.2  # a slow average moves by little more than a float's rounding

Row = NDArray[np.float64]


class WeightCopy(NamedTuple):
    """A layer, a dict or a list whose tensors have the shapes of a model's trained weights."""

    path: str
    type: str
    is_layer: bool
    tensors: list[Tensor]
    weights: list[Tensor]

    @property
    def is_named_as_average(self) -> bool:
        """Whether its own name says so, or the class that it is or belongs to, as in `ModelEMA.state_dict`."""
        owner, _, name = self.path.rpartition(":")[2].rpartition(".")
        if _NAME_OF_OTHER_COPY.search(_words(f"{owner} {name}")):
            return False
        return bool(_NAME_OF_AVERAGE.search(_words(name))) or any(
            _CLASS_OF_AVERAGE.search(_words(kind)) for kind in (owner, self.type)
        )


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def trained_weights(model: PaddleLayer) -> list[Tensor]:
    return [weight for weight in model.parameters() if not weight.stop_gradient and _is_plain(weight)]


def _is_plain(value: Any) -> bool:
    return is_tensor(value) and value.is_dense() and local_part(value) is not None


def find_weight_copies(models: list[PaddleLayer]) -> Iterator[WeightCopy]:
    """Search from the program's variables for copies of these models. It runs none of the program's code."""
    weights_by_model = [weights for weights in map(trained_weights, models) if weights]
    trained = {id(weight) for weights in weights_by_model for weight in weights}
    roots = set(map(id, models))

    def children(named: NamedObject) -> list[NamedObject]:
        if (_is_layer(named.value) and id(named.value) not in roots) or _holds_tensors(named.value):
            return []
        return list(filter(_is_data, named_children(named)))

    variables = programs_variables(scopes_of(stack_from(inspect.currentframe()), may_have_programs_objects))
    walker = Walker(object_of=lambda named: named.value)
    for named in walker.walk(filter(_is_data, variables), children, most_objects=_MOST_OBJECTS, max_depth=_MAX_DEPTH):
        tensors = _tensors_of(named.value)
        if not tensors or (
            not trained.isdisjoint(map(id, tensors)) and _is_layer(named.value)
        ):  # the model, or a wrapper
            continue
        tensors = [tensor for tensor in tensors if id(tensor) not in trained and _is_plain(tensor)]
        shapes = _shapes(tensors)
        weights = next((weights for weights in weights_by_model if _covers(shapes, _shapes(weights))), None)
        if weights:
            yield WeightCopy(named.path, class_name(named.value), _is_layer(named.value), tensors, weights)


def _is_data(named: NamedObject) -> bool:
    """A toolkit's modules have thousands of classes and functions, which would use up the search."""
    if type(named.value) is FunctionType:
        return named.value.__closure__ is not None
    return not issubclass(type(named.value), type)


def _is_layer(value: object) -> bool:
    return issubclass(type(value), paddle.nn.Layer)


def _holds_tensors(value: object) -> bool:
    first = few_values_of(value, 2)
    return bool(first) and all(map(is_tensor, first))


def _tensors_of(value: Any) -> list[Any]:
    if _is_layer(value):
        if "training" not in vars(value):  # it is still being built
            return []
        return [*paddle.nn.Layer.parameters(value), *paddle.nn.Layer.buffers(value)]
    if container_base(value) and _holds_tensors(value):
        return [item for _, item in items_of(value, _MOST_OBJECTS)]
    return []


def _shapes(tensors: list[Tensor]) -> Counter[Shape]:
    return Counter(tuple(tensor.shape) for tensor in tensors)


def _covers(copy: Counter[Shape], weights: Counter[Shape]) -> bool:
    return _elements(copy & weights) >= _LEAST_SHARE * _elements(weights)


def _elements(shapes: Counter[Shape]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())


class CopySample:
    """The first rows of a few matrices of a copy, and of the weights that they may follow, at the end of one step.

    Rows on a device reach the host behind its queued work. Until then the sample shows nothing.
    """

    def __init__(self, copy: WeightCopy, step: int) -> None:
        self.step = step
        shapes = [shape for shape in _shapes(copy.weights) if math.prod(shape[1:]) >= _SHORTEST_ROW and shape[0]]
        rows = [
            (_first_rows(copy.tensors, shape, _SAMPLED_AT_EACH_END), _first_rows(copy.weights, shape, 1))
            for shape in sorted(shapes, key=math.prod)[:_SAMPLED_SHAPES]
        ]
        self._on_the_way: HostCopy | None = None
        self._rows: list[tuple[list[Row], list[Row]]] = []  # for each shape: of the copy, and of the weights
        if all(map(is_on_host, tensors_in(rows))):
            self._rows = map_leaves(lambda row: _as_floats(row.numpy()), rows)
        else:
            self._on_the_way = HostCopy(rows)

    def rows(self) -> list[tuple[list[Row], list[Row]]]:
        if self._on_the_way:
            return map_leaves(_as_floats, self._on_the_way.result() or [])
        return self._rows


def shows_averaging(earlier: CopySample, later: CopySample) -> bool:
    """Tell whether in one step a copy has moved part of the way to the weights, as they were before or after it."""
    if later.step != earlier.step + 1:
        return False
    for (starts, old_weights), (ends, new_weights) in zip(earlier.rows(), later.rows(), strict=False):
        for start, end in zip(starts, ends, strict=False):
            shares = [_share_of_the_way(start, end, weight) for weight in (*old_weights, *new_weights)]
            if 0 < max(shares) < _NEARLY_ALL_THE_WAY:  # a snapshot goes all the way
                return True
    return False


def _first_rows(tensors: list[Tensor], shape: Shape, at_each_end: int) -> list[Any]:
    alike = [tensor for tensor in tensors if tuple(tensor.shape) == shape]
    chosen = alike[:at_each_end] + alike[at_each_end:][-at_each_end:]
    return list(map(first_row, chosen))


def _as_floats(row: NDArray[Any]) -> Row:
    if row.dtype == np.uint16:  # bfloat16, which is the upper half of a float32
        row = (row.astype(np.uint32) << 16).view(np.float32)
    return row.astype(np.float64).flatten()


def _share_of_the_way(start: Row, end: Row, target: Row) -> float:
    """Return how much of the way from `start` to `target` has been gone, or 0 if `end` does not lie on it."""
    if not start.shape == end.shape == target.shape or not np.isfinite([start, end, target]).all():
        return 0
    way, moved = target - start, end - start
    if not way.any():
        return 0
    share = float(moved @ way / (way @ way))
    if np.linalg.norm(moved - share * way) > _MOST_NOISE * np.linalg.norm(moved):
        return 0
    return share
