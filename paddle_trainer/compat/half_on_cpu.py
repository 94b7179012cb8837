"""Runs a model in half precision on a CPU, which has neither autocast nor most of the kernels.

Tensors have their true types, so the model takes the branches that it takes on a GPU. Autocast is redone here, from
Paddle's own lists. An operator without a half kernel gets float32 copies, which are reported, to be left out.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat.patching import EntryPoint, Role, Subscriber, muted
from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.compat.simulated_gpu import OPERATORS, attributes_set
from paddle_trainer.language import Phrase
from paddle_trainer.nesting import map_leaves, tensors_in
from paddle_trainer.protocols import Call, PaddleLayer, Tensor

_FEATURE = Phrase("estimating half precision")
_AUTOCAST_MODULE = PrivateName("paddle.amp.auto_cast:", _FEATURE)
_CAST_MODELS = PrivateName("paddle.amp.auto_cast:amp_initialize", _FEATURE)
_AUTOCAST = EntryPoint("paddle.amp.auto_cast:amp_guard", feature=_FEATURE)
_TRACER = PrivateName("paddle.base.framework:_dygraph_tracer", _FEATURE)
_LEVELS = PrivateName("paddle.base.core:AmpLevel", _FEATURE)
_KERNEL_NAME = PrivateName("paddle.base.libpaddle:_get_phi_kernel_name", _FEATURE)
_LEVEL = PrivateAttribute("_amp_level", _FEATURE)
_DTYPE = PrivateAttribute("_amp_dtype", _FEATURE)

# Methods that reach an operator without passing through Python.
_METHODS = {
    **dict.fromkeys(("__add__", "__radd__"), "add"),
    **dict.fromkeys(("__sub__", "__rsub__"), "subtract"),
    **dict.fromkeys(("__mul__", "__rmul__"), "multiply"),
    **dict.fromkeys(("__truediv__", "__rtruediv__"), "divide"),
    **dict.fromkeys(("__pow__", "__rpow__"), "pow"),
    **dict.fromkeys(("__gt__", "__ge__", "__lt__", "__le__", "__eq__", "__ne__"), "compare"),
    "__matmul__": "matmul",
    "__getitem__": "subscript",
    "__setitem__": "subscript_",
    "clone": "assign",
}
# These only move values. A CPU has them in most types, and some give views, which a copy would spoil.
_MOVES = {
    *("reshape", "transpose", "squeeze", "unsqueeze", "flatten", "slice", "split", "split_with_num"),
    *("full_like", "assign", "assign_out", "shape", "shape64", "numel"),
}
_GIVEN_A_DTYPE = ("arange", "uniform", "gaussian", "linspace")
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)
# What the trainers add to Paddle's lists.
_TRAINERS_BLACK_LIST = {"reduce_sum", "c_softmax_with_cross_entropy"}
_TRAINERS_WHITE_LIST = {"O1": set(), "O2": {"lookup_table", "lookup_table_v2"}}


class CpuOnlyCopy(NamedTuple):
    """A GPU would not have made this copy, so it and its source are one tensor."""

    source: int  # the address, as is the next
    copy: int
    halves: bool  # the source is a float32 result, which a GPU would have made in half precision


Report = Callable[[CpuOnlyCopy], object]


@contextlib.contextmanager
def half_precision(dtype: str, level: str, report: Report) -> Iterator[None]:
    """Make `paddle.amp.auto_cast` work inside as it does on a GPU, under a trainer with these settings."""
    operators = _HalfOperators(dtype, level, report)
    device = Subscriber(role=None)  # it takes the device's place, so it holds for a lever's own work too
    with contextlib.closing(device):
        _AUTOCAST.add(device, partial(_autocast, dtype, level))
        for module, name, operator in _imported_operators():
            device.subscribe(module, name, partial(operators.run, operator))
        for method, operator in _METHODS.items():
            device.subscribe(paddle.Tensor, method, partial(operators.run, operator))
        yield


def cast_weights(model: PaddleLayer, dtype: str) -> None:
    """Do what a trainer does at level O2, and Paddle skips on a CPU. It halves buffers too, such as rotary tables."""
    _CAST_MODELS([model], dtype, None)


def _imported_operators() -> list[tuple[object, str, str]]:
    """List each module that has an operator, with the name that it has there and its own. Many are imported by name."""
    operators = {}
    for name, value in vars(OPERATORS.value).items():
        if isinstance(value, BuiltinFunctionType) and name != "cast":
            operators[id(value)] = name
    found: list[tuple[object, str, str]] = []
    for path, module in list(sys.modules.items()):
        if module and path.startswith("paddle") and "libpaddle" not in path and path != "paddle._pir_ops":
            names = vars(module).items()
            found += [(module, name, operators[id(value)]) for name, value in names if id(value) in operators]
    return found


@contextlib.contextmanager
def _autocast(dtype: str, level: str, _: Call, /, enable: bool = True, *__: object, **___: object) -> Iterator[None]:
    """Keep the setting where Paddle keeps it, since gradient checkpointing and some models read it there."""
    tracer = _TRACER()
    level_before, dtype_before = _LEVEL.of(tracer), _DTYPE.of(tracer)
    _LEVEL.set(tracer, getattr(_LEVELS.value, level if enable else "O0"))
    _DTYPE.set(tracer, dtype)
    try:
        with attributes_set(_AUTOCAST_MODULE.value, _g_amp_state_={"enable": enable, "dtype": dtype, "level": level}):
            yield
    finally:
        _LEVEL.set(tracer, level_before)
        _DTYPE.set(tracer, dtype_before)


class _HalfOperators:
    """Gives each operator the types that it would have on a GPU."""

    def __init__(self, dtype: str, level: str, report: Report) -> None:
        self._half = getattr(paddle, dtype)
        self._widen = partial(_copy_for_cpu, report, self._half, paddle.float32)
        self._narrow = partial(_copy_for_cpu, report, paddle.float32, self._half)
        white = paddle.amp.white_list()[dtype][level] | _TRAINERS_WHITE_LIST[level]
        black = (paddle.amp.black_list()[dtype][level] | _TRAINERS_BLACK_LIST) - white
        self._white_list = {*white, *map(_KERNEL_NAME, white)}
        self._black_list = {*black, *map(_KERNEL_NAME, black)}

    def run(self, operator: str, call: Call, /, *args: Any, **kwargs: Any) -> object:
        if operator == "linear":
            return _linear(*args, **kwargs)
        tracer, off = _TRACER(), _LEVELS.value.O0
        level = _LEVEL.of(tracer)
        _LEVEL.set(tracer, off)  # on a CPU, Paddle would cast everything to float32
        try:
            with muted(Role.FITTING):
                return self._run(operator, call, args, kwargs, autocasts=level != off)
        finally:
            _LEVEL.set(tracer, level)

    def _run(self, operator: str, call: Call, args: Any, kwargs: Any, *, autocasts: bool) -> Any:
        if operator in _GIVEN_A_DTYPE and any(map(self._is_half_dtype, args)):
            wide_args = [paddle.float32 if self._is_half_dtype(each) else each for each in args]
            return self._narrow(call(*_map_tensors(partial(_cast, paddle.float32), wide_args), **kwargs))
        floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.dtype in _FLOATS]
        if not floats:
            return call(*args, **kwargs)
        dtype = self._dtype_of(operator, floats, autocasts=autocasts)
        cast_args, kwargs = _map_tensors(partial(_cast, dtype), (args, kwargs))
        if dtype != self._half:
            return call(*cast_args, **kwargs)
        if _only_moves(operator, cast_args):
            with contextlib.suppress(RuntimeError):  # this Paddle lacks the kernel
                return call(*cast_args, **kwargs)
        cast_args, kwargs = _map_tensors(self._widen, (cast_args, kwargs))
        result = call(*cast_args, **kwargs)
        if _is_in_place(operator):
            return OPERATORS.value.assign_out_(self._narrow(cast_args[0]), args[0])
        return _map_tensors(self._narrow, result)

    def _is_half_dtype(self, value: object) -> bool:
        return isinstance(value, type(self._half)) and value == self._half

    def _dtype_of(self, operator: str, floats: list[Tensor], *, autocasts: bool) -> object:
        if _is_in_place(operator):
            return floats[0].dtype
        if autocasts and operator in self._white_list:
            return self._half
        if autocasts and operator in self._black_list:
            return paddle.float32
        if operator == "layer_norm":  # its weights may have either type
            return floats[0].dtype
        if autocasts:  # T5 has tensors of the other half type, which are cast too
            is_half = all(tensor.dtype != paddle.float32 for tensor in floats)
        else:  # a single number takes the type of the others
            deciding = [tensor for tensor in floats if tensor.ndim] or floats
            is_half = all(tensor.dtype == self._half for tensor in deciding)
        return self._half if is_half else paddle.float32


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> object:
    """Run it as two operators, each of which is autocast on its own."""
    product = OPERATORS.value.matmul(values, weight, False, False)
    if bias is None:
        return product
    return OPERATORS.value.add(product, bias)


def _is_in_place(operator: str) -> bool:
    return operator.endswith("_")


def _only_moves(operator: str, args: tuple[object, ...]) -> bool:
    if operator.startswith("subscript"):
        return not list(tensors_in(args[1]))
    return operator.removesuffix("_") in _MOVES


def _map_tensors(function: Call, value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, paddle.Tensor) else leaf, value)


def _cast(dtype: object, tensor: Tensor) -> object:
    """Cast as autocast does on a GPU, so that the copy counts."""
    if tensor.dtype == dtype or tensor.dtype not in _FLOATS:
        return tensor
    return OPERATORS.value.cast(tensor, dtype)


def _copy_for_cpu(report: Report, old: object, new: object, tensor: Tensor) -> object:
    """Cast a tensor of the `old` type to the `new`, in a copy that does not count."""
    if tensor.dtype != old:
        return tensor
    tensor = tensor.contiguous()  # as a kernel on a GPU would make it
    if tensor.stop_gradient:
        return _reported_cast(tensor, new, report)
    return _ReportedCast.apply(tensor, new, report)


def _reported_cast(tensor: Tensor, dtype: object, report: Report) -> Tensor:
    copy: Tensor = OPERATORS.value.cast(tensor, dtype)
    if copy.size:
        report(CpuOnlyCopy(tensor.data_ptr(), copy.data_ptr(), halves=dtype != paddle.float32))
    return copy


class _ReportedCast(paddle.autograd.PyLayer):  # type: ignore[misc]
    """A cast whose gradient's copy is reported too."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, dtype: object, report: Report) -> Tensor:
        context.dtype = tensor.dtype
        context.report = report
        return _reported_cast(tensor, dtype, report)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _reported_cast(gradient, context.dtype, context.report)
