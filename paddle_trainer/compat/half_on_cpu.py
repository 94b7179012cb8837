"""Runs a model in half precision on a CPU, which has neither autocast nor most of the kernels.

Tensors have their true types, so the model takes the branches that it takes on a card. Autocast is redone here, from
Paddle's own lists. An operator without a half kernel gets float32 copies, which are reported, to be left out.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple
from unittest.mock import patch

import paddle
from paddle.base import core, framework

from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.nesting import map_leaves, tensors_in
from paddle_trainer.protocols import Call, Layer, Tensor

_C_ops: Any = paddle._C_ops
_AMP = importlib.import_module("paddle.amp.auto_cast")  # a function hides the module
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
# A CPU has these in most types, and some give views, which a copy would spoil.
_MOVES = (
    "reshape",
    "transpose",
    "squeeze",
    "unsqueeze",
    "flatten",
    "slice",
    "split",
    "split_with_num",
    "full_like",
    "assign",
    "assign_out",
    "shape",
    "shape64",
    "numel",
)
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)
_MADE_WIDE = ("arange", "uniform", "gaussian", "linspace")  # these are told their type
# What the trainers add to Paddle's lists.
_TRAINERS_BLACK_LIST = {"reduce_sum", "c_softmax_with_cross_entropy"}
_TRAINERS_WHITE_LIST = {"O1": set(), "O2": {"lookup_table", "lookup_table_v2"}}


class Copy(NamedTuple):
    """A card would not have made this copy, so it and its source are one tensor."""

    source: int  # addresses
    copy: int
    halves: bool


Report = Callable[[Copy], object]


@contextlib.contextmanager
def half_precision(dtype: str, level: str, report: Report) -> Iterator[None]:
    """Inside, `paddle.amp.auto_cast` works as it does under a trainer with these settings."""
    operators = _Operators(dtype, level, report)
    with contextlib.ExitStack() as patches:
        patches.enter_context(patch.object(_AMP, "amp_guard", partial(_autocast, dtype, level)))
        for owner, name, operator in _places_of_operators():
            # Not `intercepted`: this stands in for the device, and so holds for our own code too.
            patches.enter_context(patch.object(owner, name, operators.replacing(operator, getattr(owner, name))))
        yield


def decorate(model: Layer, dtype: str) -> None:
    """What a trainer does at level O2, and Paddle skips on a CPU. It halves buffers too, such as rotary tables."""
    _AMP.amp_initialize([model], dtype, None)


def _places_of_operators() -> list[tuple[object, str, str]]:
    """Paddle's modules import many of them by name."""
    operators = {
        id(value): name
        for name, value in vars(_C_ops).items()
        if isinstance(value, BuiltinFunctionType) and name != "cast"
    }
    modules = [module for name, module in sys.modules.items() if name.startswith("paddle") and "libpaddle" not in name]
    places = [
        (module, name, operators[id(value)])
        for module in modules
        if module and module.__name__ != "paddle._pir_ops"
        for name, value in vars(module).items()
        if id(value) in operators
    ]
    return [*places, *((paddle.Tensor, method, operator) for method, operator in _METHODS.items())]


@contextlib.contextmanager
def _autocast(dtype: str, level: str, enable: bool = True, *_: object, **__: object) -> Iterator[None]:
    """The setting is kept where Paddle keeps it, since recompute and some models read it there."""
    tracer = framework._dygraph_tracer()
    before = tracer._amp_level, tracer._amp_dtype
    tracer._amp_level, tracer._amp_dtype = getattr(core.AmpLevel, level if enable else "O0"), dtype
    try:
        with patch.object(_AMP, "_g_amp_state_", {"enable": enable, "dtype": dtype, "level": level}):
            yield
    finally:
        tracer._amp_level, tracer._amp_dtype = before


class _Operators:
    def __init__(self, dtype: str, level: str, report: Report) -> None:
        self._half = getattr(paddle, dtype)
        self._widen = partial(_stand_in, report, self._half, paddle.float32)
        self._narrow = partial(_stand_in, report, paddle.float32, self._half)
        white = paddle.amp.white_list()[dtype][level] | _TRAINERS_WHITE_LIST[level]
        black = (paddle.amp.black_list()[dtype][level] | _TRAINERS_BLACK_LIST) - white
        self._white, self._black = (
            {*names, *map(paddle.base.libpaddle._get_phi_kernel_name, names)} for names in (white, black)
        )

    def replacing(self, operator: str, call: Call) -> Call:
        if operator == "linear":
            return _linear

        def run(*args: object, **kwargs: object) -> object:
            tracer = framework._dygraph_tracer()
            level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0  # on a CPU, Paddle casts all to float32
            try:
                with muted(Role.FITTING):
                    return self._run(operator, level != core.AmpLevel.O0, call, (args, kwargs))
            finally:
                tracer._amp_level = level

        return run

    def _run(self, operator: str, autocasts: bool, call: Call, inputs: Any) -> Any:
        floats = [tensor for tensor in tensors_in(inputs) if tensor.dtype in _FLOATS]
        if operator in _MADE_WIDE and any(
            isinstance(each, type(self._half)) and each == self._half for each in inputs[0]
        ):
            args = [paddle.float32 if isinstance(each, type(self._half)) else each for each in inputs[0]]
            wide = call(*_map_tensors(partial(self._cast, paddle.float32), args), **inputs[1])
            return self._narrow(wide)
        if not floats:
            return call(*inputs[0], **inputs[1])
        dtype, target = self._dtype(operator, autocasts, floats), inputs[0][0] if inputs[0] else None
        args, kwargs = _map_tensors(partial(self._cast, dtype), inputs)
        if dtype != self._half:
            return call(*args, **kwargs)
        if _only_moves(operator, args):
            with contextlib.suppress(RuntimeError):  # this Paddle lacks the kernel
                return call(*args, **kwargs)
        args, kwargs = _map_tensors(self._widen, (args, kwargs))
        result = call(*args, **kwargs)
        if operator.endswith("_"):
            return _C_ops.assign_out_(self._narrow(args[0]), target)
        return _map_tensors(self._narrow, result)

    def _dtype(self, operator: str, autocasts: bool, floats: list[Tensor]) -> object:
        if operator.endswith("_"):  # in place
            return floats[0].dtype
        if autocasts and operator in self._white:
            return self._half
        if autocasts and operator in self._black:
            return paddle.float32
        if operator == "layer_norm":  # its weights may have either type
            return floats[0].dtype
        if autocasts:  # T5 has tensors of the other half type, which are cast too
            return paddle.float32 if any(tensor.dtype == paddle.float32 for tensor in floats) else self._half
        deciding = [tensor for tensor in floats if tensor.ndim] or floats
        return self._half if all(tensor.dtype == self._half for tensor in deciding) else paddle.float32

    def _cast(self, dtype: object, tensor: Tensor) -> Tensor:
        is_other = tensor.dtype != dtype and tensor.dtype in _FLOATS
        return _C_ops.cast(tensor, dtype) if is_other else tensor


def _linear(values: Tensor, weight: Tensor, bias: Tensor | None) -> object:
    """Two operators in one call, each of which is autocast on its own."""
    product = _C_ops.matmul(values, weight, False, False)
    return product if bias is None else _C_ops.add(product, bias)


def _map_tensors(function: Call, value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, paddle.Tensor) else leaf, value)


def _only_moves(operator: str, args: tuple[object, ...]) -> bool:
    if operator.startswith("subscript"):
        return not any(True for _ in tensors_in(args[1]))
    return operator.removesuffix("_") in _MOVES


def _stand_in(report: Report, old: object, new: object, tensor: Tensor) -> Tensor:
    if tensor.dtype != old:
        return tensor
    tensor = tensor.contiguous()  # as a kernel on a card would make it
    return _copy(tensor, new, report) if tensor.stop_gradient else _Uncounted.apply(tensor, new, report)


def _copy(tensor: Tensor, dtype: object, report: Report) -> Tensor:
    copy: Tensor = _C_ops.cast(tensor, dtype)
    if copy.size:
        report(Copy(tensor.data_ptr(), copy.data_ptr(), halves=dtype != paddle.float32))
    return copy


class _Uncounted(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Tensor, dtype: object, report: Report) -> Tensor:
        context.dtype, context.report = tensor.dtype, report
        return _copy(tensor, dtype, report)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _copy(gradient, context.dtype, context.report)
