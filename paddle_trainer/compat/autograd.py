"""Autograd's state, where Paddle has no public way to it: gradients, their hooks, and mixed precision."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase, _dygraph_tracer
from paddle.jit.dy2static.program_translator import ProgramTranslator

from paddle_trainer.protocols import Layer, Tensor

_hooks_counted: dict[int, int] = {}


def accumulate_in_place(parameters: Iterable[Tensor]) -> None:
    """After `clear_grad`, Paddle drops each zeroed gradient for the tensor that backward makes, wherever that lies."""
    for parameter in parameters:
        if (gradient := parameter._grad_ivar()) is not None and gradient.is_dense():
            parameter._unset_fake_empty()


def gradient_of(parameter: Tensor) -> Tensor | None:
    main = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main is None else main


def is_trained(tensor: Tensor) -> bool:
    return bool(tensor.is_leaf and not tensor.stop_gradient)


class SavedGradients:
    """Copies wait in host memory."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._saved = [(parameter, _saved_gradient(parameter)) for parameter in parameters]

    def restore(self) -> None:
        for parameter, saved in self._saved:
            _restore_gradient(parameter, saved)


def _saved_gradient(parameter: Tensor) -> object:
    """None if it has none, and 0 for the zeros that training leaves."""
    gradient = gradient_of(parameter)
    if gradient is None:
        return None
    if not gradient.is_dense():
        return 0
    values = np.array(gradient)
    return values if values.any() else 0


def _restore_gradient(parameter: EagerParamBase, saved: object) -> None:
    gradient: paddle.Tensor = gradient_of(parameter)
    if isinstance(saved, np.ndarray) and gradient is None and not hasattr(parameter, "main_grad"):
        parameter.grad = paddle.to_tensor(saved)
    elif isinstance(saved, np.ndarray) and gradient is not None:
        gradient.copy_(paddle.to_tensor(saved), True)
    elif getattr(parameter, "main_grad", None) is not None:
        parameter.main_grad = None if saved is None else parameter.main_grad.zero_()
    elif gradient is not None:
        parameter.clear_gradient(saved is not None)


@contextlib.contextmanager
def gradients_kept_while_compiling(model: Layer) -> Iterator[None]:
    """Compiling for a new shape, such as that of a short last micro-batch, drops the gradients added up so far."""
    held = [(parameter, parameter.grad.detach()) for parameter in model.parameters() if parameter.grad is not None]
    yield
    for parameter, gradient in held:
        if parameter.grad is None:
            paddle.Tensor._set_grad_ivar(parameter, gradient)


@contextlib.contextmanager
def not_compiled() -> Iterator[None]:
    """Inside, a model made with `to_static` runs its Python."""
    translator = ProgramTranslator()
    before, translator.enable_to_static = translator.enable_to_static, False
    try:
        yield
    finally:
        translator.enable_to_static = before


def parameter_alias(parameter: EagerParamBase) -> Tensor:
    """It shares the parameter's memory and settings, but neither its gradient nor its hooks."""
    made: Tensor = EagerParamBase(parameter.shape, parameter.dtype, name=parameter.name, trainable=parameter.trainable)
    parameter._share_buffer_to(made)
    vars(made).update({name: value for name, value in vars(parameter).items() if name != "main_grad"})
    return made


@contextlib.contextmanager
def standing_in(layers: list[Layer], parameters: list[Tensor], *, stop_gradient: bool) -> Iterator[list[Tensor]]:
    """Inside, the layers have a stand-in for each of these parameters, so nothing can reach its real gradient."""
    stand_ins = {id(parameter): parameter_alias(parameter) for parameter in parameters}
    for each in stand_ins.values():
        each.stop_gradient = stop_gradient
    tables = [layer._parameters for layer in layers]
    slots = [(table, name, held) for table in tables for name, held in table.items() if id(held) in stand_ins]
    try:
        for table, name, parameter in slots:
            table[name] = stand_ins[id(parameter)]
        yield list(stand_ins.values())
    finally:
        for table, name, parameter in slots:
            table[name] = parameter


def has_gradient_hooks(model: Layer) -> bool:
    """Call it before the trainer wraps the model. Paddle lists no hooks, but it numbers them, so one more tells."""
    found = False
    for parameter in model.parameters():
        if not parameter.stop_gradient:
            handle = parameter.register_hook(lambda _: None)
            handle.remove()
            if (ours := _hooks_counted.get(id(parameter))) is None:
                weakref.finalize(parameter, _hooks_counted.pop, id(parameter))
            _hooks_counted[id(parameter)] = (ours or 0) + 1
            found |= handle._hook_id > (ours or 0) + hasattr(parameter, "main_grad")
    return found


class Autocast:
    """Mixed precision as it is set now, to be set again in backward, which runs outside it."""

    def __init__(self) -> None:
        tracer = _dygraph_tracer()
        self.is_on = tracer._amp_level != paddle.base.core.AmpLevel.O0
        self._settings = tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list()

    def __enter__(self) -> None:
        self._outer = Autocast()
        self._apply()

    def __exit__(self, *_: object) -> None:
        self._outer._apply()

    def _apply(self) -> None:
        tracer = _dygraph_tracer()
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote, operators = self._settings
        tracer._set_amp_op_list(*operators)


def differentiable_zeros(shape: Sequence[int], dtype: object) -> Tensor:
    zeros: Tensor = paddle.zeros(shape, dtype)
    zeros.stop_gradient = False
    return zeros


stand_in = parameter_alias
