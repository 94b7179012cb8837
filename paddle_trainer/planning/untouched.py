"""Undoes what passes do to a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from paddle_trainer.planning.steady import gradient_of


@contextlib.contextmanager
def attributes_kept(*owners: object) -> Iterator[None]:
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        _refill(saved)


@contextlib.contextmanager
def model_untouched(model: paddle.nn.Layer) -> Iterator[None]:
    """Restores modes, counters, buffers, running statistics and gradients. Copies wait in host memory."""
    layers = model.sublayers(include_self=True)
    buffers = [(layer._buffers, dict(layer._buffers)) for layer in layers]
    # Batch normalisation keeps its statistics as frozen parameters. Frozen matrices are weights, and too large to copy.
    statistics = [parameter for parameter in model.parameters() if parameter.stop_gradient and parameter.ndim <= 1]
    values = [(tensor, np.array(tensor)) for tensor in (*model.buffers(), *statistics) if tensor._is_initialized()]
    gradients = [(parameter, _saved_gradient(parameter)) for parameter in model.parameters()]
    had_gradients_on = paddle.is_grad_enabled()
    try:
        with attributes_kept(*layers):
            yield
    finally:
        paddle.set_grad_enabled(had_gradients_on)  # a failed backward can leave it off
        _refill(buffers)
        for parameter, saved in gradients:
            _restore_gradient(parameter, saved)
        for tensor, value in values:
            if not np.array_equal(np.asarray(tensor), value):
                tensor.set_value(value)


def _refill(saved: list[tuple[Any, dict[str, Any]]]) -> None:
    for mapping, contents in saved:
        mapping.clear()
        mapping.update(contents)


def _saved_gradient(parameter: paddle.Tensor) -> Any:
    """None if it has none, and 0 for the zeros that training leaves."""
    gradient = gradient_of(parameter)
    if gradient is None:
        return None
    if not gradient.is_dense():
        return 0
    values = np.array(gradient)
    return values if values.any() else 0


def _restore_gradient(parameter: paddle.Tensor, saved: Any) -> None:
    gradient = gradient_of(parameter)
    if isinstance(saved, np.ndarray) and gradient is not None:
        gradient.copy_(paddle.to_tensor(saved), True)
    elif getattr(parameter, "main_grad", None) is not None:
        parameter.main_grad = None if saved is None else parameter.main_grad.zero_()
    elif gradient is not None:
        parameter.clear_gradient(saved is not None)
