"""The operators whose result can be far larger than their arguments, and what each call is about to allocate.

None draws a random number or writes to an argument, so one that has failed can be called again. A size is worked out
from shapes alone. It is 0 where that takes a tensor's values, or the arguments are not as Paddle's own code gives them.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat import operators
from paddle_trainer.compat.patching import EntryPoint, Subscriber
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Demand(NamedTuple):
    """The bytes that one call allocates."""

    result: int = 0
    workspace: int = 0  # it is freed at once, and the gradient takes it again


DemandOf = Callable[[Args, Kwargs], Demand]
_UNKNOWN = Demand()


def _product(args: Args, kwargs: Kwargs) -> Demand:
    given = operators.matmul_arguments(args, kwargs)
    left, right = given.get("x"), given.get("y")
    if not (isinstance(left, paddle.Tensor) and isinstance(right, paddle.Tensor)) or min(left.ndim, right.ndim) < 2:
        return _UNKNOWN
    *left_stack, rows, inner = left.shape
    *right_stack, right_rows, columns = right.shape
    if given.get("transpose_x") is True:  # a linear layer has its bias there
        rows = inner
    if given.get("transpose_y"):
        columns = right_rows
    matrices = max(math.prod(left_stack), math.prod(right_stack))
    return Demand(matrices * rows * columns * left.element_size())


def _broadcast(args: Args, _: Kwargs) -> Demand:
    match args:
        case (paddle.Tensor() as left, paddle.Tensor() as right, *_):
            axes = itertools.zip_longest(reversed(left.shape), reversed(right.shape), fillvalue=1)
            return Demand(math.prod(map(max, axes)) * left.element_size())
    return _UNKNOWN


def _joined(args: Args, _: Kwargs) -> Demand:
    match args:
        case ([*parts], *_):
            return Demand(sum(bytes_of(part) for part in parts if isinstance(part, paddle.Tensor)))
    return _UNKNOWN


def _looked_up(args: Args, _: Kwargs) -> Demand:
    match args:
        case (paddle.Tensor() as indices, paddle.Tensor(shape=[_, width]) as table, *_):
            return Demand(math.prod(indices.shape) * width * table.element_size())
    return _UNKNOWN


def _repeated(args: Args, _: Kwargs) -> Demand:
    match args:
        case (paddle.Tensor() as values, [*times]) if _are_numbers(times):
            return Demand(int(bytes_of(values) * math.prod(times)))
    return _UNKNOWN


def _convolution(args: Args, _: Kwargs) -> Demand:
    """A CPU unfolds one sample at a time into a matrix, with a row for each entry of a filter."""
    match args:
        case (paddle.Tensor() as image, paddle.Tensor(shape=[filters, *one_filter]), [*strides], *_, str(layout)):
            channels = image.shape[1 if layout.startswith("NC") else -1]
            one_channel = bytes_of(image) // max(channels * math.prod(strides), 1)
            workspace = 0
            if image.place.is_cpu_place():
                workspace = one_channel // max(image.shape[0], 1) * math.prod(one_filter)
            return Demand(one_channel * filters, workspace)
    return _UNKNOWN


def _transposed_convolution(args: Args, _: Kwargs) -> Demand:
    match args:
        case (
            paddle.Tensor() as image,
            paddle.Tensor(shape=[channels, filters, *_]),
            [*strides],
            *_,
            int(groups),
            _,
            _,
        ):
            return Demand(bytes_of(image) // max(channels, 1) * filters * groups * math.prod(strides))
    return _UNKNOWN


def _resized(args: Args, _: Kwargs) -> Demand:
    match args:
        case (paddle.Tensor(ndim=4) as image, _, _, _, str(layout), _, int(height), int(width), [*scales], *_):
            pixels = math.prod(image.shape[2:] if layout.startswith("NC") else image.shape[1:3])
            if min(height, width) > 0:
                return Demand(bytes_of(image) // max(pixels, 1) * height * width)
            if scales and _are_numbers(scales):
                return Demand(int(bytes_of(image) * math.prod(scales)))
    return _UNKNOWN


def _are_numbers(values: list[object]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _unknown(_args: Args, _kwargs: Kwargs) -> Demand:
    return _UNKNOWN


def _named(*names: str, methods: tuple[str, ...] = ()) -> EntryPoint:
    paths = [f"paddle._C_ops:{name}" for name in names] + [f"paddle:Tensor.{name}" for name in methods]
    return EntryPoint(*paths, feature=Phrase("keeping a pass under a memory limit"), optional=True)


_ARITHMETIC = ("__add__", "__sub__", "__mul__", "__truediv__")
GROWING: dict[EntryPoint, DemandOf] = {
    operators.MATMUL: _product,
    operators.LINEAR: _product,
    _named("bmm"): _product,
    _named("add", "subtract", "multiply", "divide", "maximum", "minimum", "where", methods=_ARITHMETIC): _broadcast,
    _named("concat", "stack"): _joined,
    _named("embedding"): _looked_up,
    _named("tile"): _repeated,
    _named("conv2d", "conv3d", "depthwise_conv2d"): _convolution,
    _named("conv2d_transpose", "conv3d_transpose"): _transposed_convolution,
    _named("bilinear_interp", "nearest_interp", "bicubic_interp"): _resized,
    _named("einsum", "expand", "gather", "index_select", "one_hot", "full", "unfold"): _unknown,
}


def watch_operators(hook: Call) -> Subscriber:
    """Turn each call of one into `hook(demand_of, operator, ...)`, until the result is closed."""
    subscriber = Subscriber(role=None)
    for named, demand_of in GROWING.items():
        named.add(subscriber, partial(hook, demand_of))
    return subscriber
