"""Tells whether two runs gave the same tensors, from small projections of them that stay on the device."""

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.storage import storage_of
from paddle_trainer.protocols import Tensor

HALF = (paddle.float16, paddle.bfloat16)
REPLAY_SHARE = 0.2  # of the tolerance: outputs round less than gradients do
_DIRECTIONS = 4
_RADIANS = 2.4  # from one row's weight to the next: the golden angle, which never repeats


def sketch(tensor: Tensor) -> Tensor:
    """A random projection of the last axis. Two sketches are about as far apart, relatively, as their tensors."""
    width = tensor.shape[-1] if tensor.ndim > 1 and all(tensor.shape) else 1
    with paddle.amp.auto_cast(enable=False):
        values = tensor.detach().astype("float32").reshape([-1, width])
        projected: Tensor = values @ paddle.to_tensor(_directions(width), place=values.place)
    return projected.reshape([-1])


def fingerprint(tensor: Tensor) -> Tensor:
    """A sketch that is projected along the other axes too, down to a few numbers whatever the tensor's size."""
    if not storage_of(tensor):
        return cast(Tensor, paddle.zeros([_DIRECTIONS], "float32"))
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        rows = _finite(sketch(tensor)).reshape([-1, _DIRECTIONS])
        weights = paddle.sin(paddle.linspace(1, _RADIANS * rows.shape[0], rows.shape[0], "float32"))
        return cast(Tensor, weights @ rows)


@functools.cache
def _directions(width: int) -> NDArray[np.float32]:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), dtype=np.float32)


def gap(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """The relative distance between two lists of sketches, on the device. Overflows count only if one side has them."""
    if [each.shape for each in found] != [each.shape for each in expected]:
        return cast(Tensor, paddle.ones([], "float32"))
    with paddle.amp.auto_cast(enable=False):
        first, second = (_finite(paddle.concat([paddle.zeros([1], "float32"), *each])) for each in (found, expected))
        return cast(Tensor, (first - second).square().sum().sqrt() / (second.square().sum().sqrt() + 1e-12))


def are_small(gaps: Sequence[Tensor], limit: float) -> bool:
    """It waits for the device once."""
    return not gaps or not float(paddle.stack(list(gaps)).max()) > limit


class Fingerprints:
    """Of a series of tensors. They share one tensor, since a device rounds each allocation up."""

    def __init__(self) -> None:
        self._joined: paddle.Tensor | None = None

    def add(self, *tensors: Tensor) -> None:
        for found in map(fingerprint, tensors):
            with paddle.amp.auto_cast(enable=False):
                self._joined = found if self._joined is None else paddle.concat([self._joined, found])

    def are_close_to(self, expected: "Fingerprints", limit: float) -> bool:
        """Whether each is within a relative distance of its counterpart."""
        first, second = self._read(), expected._read()
        if first.shape != second.shape:
            return False
        return not (np.linalg.norm(first - second, axis=1) > limit * np.linalg.norm(second, axis=1)).any()

    def _read(self) -> NDArray[np.float64]:
        return np.array([] if self._joined is None else self._joined.numpy(), np.float64).reshape(-1, _DIRECTIONS)


def _finite(values: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(values.abs() < 1e15, values, paddle.zeros_like(values))


def tolerance(*, half: bool) -> float:
    """What rounding may change. Cards multiply float32 matrices with ten bits of mantissa, in an order of their own."""
    return 5e-2 if half else 5e-3 if paddle.get_device().startswith(("gpu", "xpu")) else 2e-4
