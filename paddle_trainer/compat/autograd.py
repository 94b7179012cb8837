"""Autograd's state, where Paddle has no public way to it: gradients, their hooks, and mixed precision."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.compat.storage import SHARE_BUFFER
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import PaddleLayer, Tensor

_MICRO_BATCHES = Phrase("splitting a batch into micro-batches")
_REPLAY = Phrase("running a block again in backward")

_KEEP_ZEROED_GRADIENT = PrivateName("paddle:Tensor._unset_fake_empty", "memory_budget")
_SET_GRADIENT = PrivateName("paddle:Tensor._set_grad_ivar", Phrase("splitting the batches of a compiled model"))
_SQUARED_NORM = PrivateName("paddle._C_ops:squared_l2_norm", _MICRO_BATCHES)
_TRANSLATOR = PrivateName("paddle.jit.dy2static.program_translator:ProgramTranslator", _MICRO_BATCHES)
_PARAMETER_TABLE = PrivateAttribute("_parameters", _MICRO_BATCHES)
_HOOK_NUMBER = PrivateAttribute("_hook_id", _MICRO_BATCHES)
_TRACER = PrivateName("paddle.base.framework:_dygraph_tracer", _REPLAY)
_AMP_LEVEL = PrivateAttribute("_amp_level", _REPLAY)
_AMP_SETTINGS = (_AMP_LEVEL, PrivateAttribute("_amp_dtype", _REPLAY), PrivateAttribute("_use_promote", _REPLAY))
_GET_AMP_OPERATORS = PrivateAttribute("_get_amp_op_list", _REPLAY)
_SET_AMP_OPERATORS = PrivateAttribute("_set_amp_op_list", _REPLAY)

_hooks_counted: dict[int, int] = {}  # by a parameter's id, those that `has_gradient_hooks` has added


def differentiable_zeros(shape: Sequence[int], dtype: object) -> Tensor:
    zeros: Tensor = paddle.zeros(shape, dtype)
    zeros.stop_gradient = False
    return zeros


def is_trained(tensor: Tensor) -> bool:
    return bool(tensor.is_leaf and not tensor.stop_gradient)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Return the gradient that the optimizer reads, which is the float32 `main_grad` if there is one."""
    main: Tensor | None = getattr(parameter, "main_grad", None)
    if main is None:
        return parameter.grad
    return main


def are_all_zero(gradients: list[Tensor]) -> bool:
    """Check some dense tensors with one wait for the device, and no temporary of their size."""
    norms = [_SQUARED_NORM(gradient).astype("float32") for gradient in gradients]
    return float(paddle.add_n(norms)) == 0


def accumulate_in_place(parameters: Iterable[Tensor]) -> None:
    """Make backward add to the gradients that `clear_grad` has zeroed.

    Paddle would drop each of them for the tensor that backward makes, wherever in memory that lies.
    """
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is not None and gradient.is_dense():
            _KEEP_ZEROED_GRADIENT(parameter)


class SavedGradients:
    """A copy of some parameters' gradients in host memory. Zeros, which training leaves, take none."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._had_gradient: set[int] = set()
        self._values: dict[int, Any] = {}
        for index, parameter in enumerate(parameters):
            gradient = gradient_of(parameter)
            if gradient is None:
                continue
            self._had_gradient.add(index)
            if gradient.is_dense():
                values = np.array(gradient)
                if values.any():
                    self._values[index] = values

    def restore(self) -> None:
        for index, parameter in enumerate(self._parameters):
            if index in self._values:
                _write_gradient(parameter, paddle.to_tensor(self._values[index]))
            else:
                _clear_gradient(parameter, to_zero=index in self._had_gradient)


def _write_gradient(parameter: Tensor, values: Tensor) -> None:
    gradient = gradient_of(parameter)
    if gradient is not None:
        gradient.copy_(values, True)
    elif not hasattr(parameter, "main_grad"):
        parameter.grad = values


def _clear_gradient(parameter: Any, *, to_zero: bool) -> None:
    if getattr(parameter, "main_grad", None) is None:
        if parameter.grad is not None:
            parameter.clear_gradient(to_zero)
    elif to_zero:
        parameter.main_grad.zero_()
    else:
        parameter.main_grad = None


@contextlib.contextmanager
def gradients_kept_while_compiling(model: PaddleLayer) -> Iterator[None]:
    """Keep the gradients added up so far, which compiling for a new shape, such as a short last part's, drops."""
    held = [(parameter, parameter.grad.detach()) for parameter in model.parameters() if parameter.grad is not None]
    yield
    for parameter, gradient in held:
        if parameter.grad is None:
            _SET_GRADIENT(parameter, gradient)


@contextlib.contextmanager
def not_compiled() -> Iterator[None]:
    """Make a model that was compiled with `to_static` run its Python."""
    translator = _TRANSLATOR()
    before = translator.enable_to_static
    translator.enable_to_static = False
    try:
        yield
    finally:
        translator.enable_to_static = before


def parameter_alias(parameter: Any) -> Tensor:
    """Make a parameter that shares this one's memory and settings, but neither its gradient nor its hooks."""
    alias: Tensor = type(parameter)(
        parameter.shape, parameter.dtype, name=parameter.name, trainable=parameter.trainable
    )
    SHARE_BUFFER(parameter, alias)
    vars(alias).update({name: value for name, value in vars(parameter).items() if name != "main_grad"})
    return alias


@contextlib.contextmanager
def parameters_aliased(
    layers: list[PaddleLayer], parameters: list[Tensor], *, stop_gradient: bool
) -> Iterator[list[Tensor]]:
    """Give the layers an alias for each of these parameters, so that nothing can reach its real gradient."""
    aliases = {id(parameter): parameter_alias(parameter) for parameter in parameters}
    for alias in aliases.values():
        alias.stop_gradient = stop_gradient
    slots = []
    for layer in layers:
        table = _PARAMETER_TABLE.of(layer)
        slots += [(table, name, parameter) for name, parameter in table.items() if id(parameter) in aliases]
    try:
        for table, name, parameter in slots:
            table[name] = aliases[id(parameter)]
        yield list(aliases.values())
    finally:
        for table, name, parameter in slots:
            table[name] = parameter


def has_gradient_hooks(model: PaddleLayer) -> bool:
    """Tell whether the user has put a hook on a parameter. Call it before the trainer wraps the model.

    Paddle lists no hooks, but it numbers them, so the number of one more tells.
    """
    found = False
    for parameter in model.parameters():
        if parameter.stop_gradient:
            continue
        if id(parameter) not in _hooks_counted:
            _hooks_counted[id(parameter)] = 0
            weakref.finalize(parameter, _hooks_counted.pop, id(parameter))
        not_the_users = _hooks_counted[id(parameter)] + hasattr(parameter, "main_grad")
        handle = parameter.register_hook(lambda _: None)
        handle.remove()
        _hooks_counted[id(parameter)] += 1
        found |= _HOOK_NUMBER.of(handle) > not_the_users
    return found


class Autocast:
    """The settings of mixed precision as they are now, to be set again in backward, which runs outside them."""

    def __init__(self) -> None:
        tracer = _TRACER()
        self.is_on: bool = _AMP_LEVEL.of(tracer).name != "O0"
        self._values = [setting.of(tracer) for setting in _AMP_SETTINGS]
        self._operators = _GET_AMP_OPERATORS.of(tracer)()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        outer = Autocast()
        self._apply()
        try:
            yield
        finally:
            outer._apply()

    def _apply(self) -> None:
        tracer = _TRACER()
        for setting, value in zip(_AMP_SETTINGS, self._values, strict=True):
            setting.set(tracer, value)
        _SET_AMP_OPERATORS.of(tracer)(*self._operators)
