"""Tells whether two runs gave the same tensors, from small random projections that are made on the device.

Two projections are about as far apart, relatively, as the tensors that they are made from.
"""

import functools
import math

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.storage import storage_of
from paddle_trainer.protocols import Tensor

HALF = (paddle.float16, paddle.bfloat16)
_REPLAY_SHARE = 0.2  # of the tolerance: outputs round less than gradients do
_DIRECTIONS = 4
_LENGTH = _DIRECTIONS + 1  # of a fingerprint: a sum for each direction, then the norm
_TYPICAL_WEIGHT = math.sqrt(0.5)  # the root mean square of a sine


def tolerance(*, half: bool) -> float:
    """Return the relative error that rounding may cause."""
    if half:
        return 5e-2
    if paddle.get_device().startswith(("gpu", "xpu")):
        return 5e-3  # cards multiply float32 matrices with ten bits of mantissa, in an order of their own
    return 2e-4


def are_close(found: Tensor, expected: Tensor, *, half: bool = False) -> bool:
    """Tell whether two tensors differ only by rounding. `half` says that half precision went into float32 ones."""
    if found.shape != expected.shape:
        return False
    with muted(Role.FITTING), paddle.amp.auto_cast(enable=False):
        projected = _projection(expected)
        norms = paddle.concat([_norm(_projection(found) - projected), _norm(projected)])
    difference, size = norms.tolist()
    return not difference > tolerance(half=half or expected.dtype in HALF) * size


class Fingerprints:
    """A few numbers for each of a series of tensors, whatever their sizes."""

    def __init__(self) -> None:
        self.shapes: list[object] = []
        self.has_half = False
        self.joined: paddle.Tensor | None = None  # in one tensor, since a device rounds each allocation up

    def add(self, tensor: Tensor) -> None:
        self.shapes.append(tensor.shape)
        self.has_half |= tensor.dtype in HALF
        with muted(Role.FITTING), paddle.amp.auto_cast(enable=False):
            if self.joined is None:
                self.joined = _fingerprint(tensor)
            else:
                self.joined = paddle.concat([self.joined, _fingerprint(tensor)])

    def match(self, expected: "Fingerprints", *, half: bool) -> bool:
        """Tell whether each tensor is its counterpart over again. It waits for the device once."""
        if self.shapes != expected.shapes:
            return False
        if not self.shapes:
            return True
        with paddle.amp.auto_cast(enable=False):
            both = paddle.concat([self.joined, expected.joined]).numpy()
        found, wanted = both.astype(np.float64).reshape(2, -1, _LENGTH)
        limit = _REPLAY_SHARE * tolerance(half=half or expected.has_half)
        distances = np.linalg.norm(found - wanted, axis=1)
        return not (distances > limit * _TYPICAL_WEIGHT * wanted[:, -1]).any()


def _fingerprint(tensor: Tensor) -> paddle.Tensor:
    if not storage_of(tensor):
        return paddle.zeros([_LENGTH], "float32")
    rows = _projection(tensor)
    count = rows.shape[0]
    # The sines of squares are as good as random, and no generator is drawn from.
    weights = paddle.sin(paddle.linspace(1, count, count, "float32").square())
    return paddle.concat([weights @ rows, _norm(rows)])


def _projection(tensor: Tensor) -> paddle.Tensor:
    """Project the last axis on a few directions. Overflows become 0, so they count only if one side has them."""
    width = 1
    if tensor.ndim > 1 and all(tensor.shape):
        width = tensor.shape[-1]
    values = tensor.detach().astype("float32").reshape([-1, width])
    projected = values @ paddle.to_tensor(_directions(width), place=values.place)
    del values  # it may be a copy
    return paddle.where(projected.abs() < 1e15, projected, paddle.zeros_like(projected))


@functools.cache
def _directions(width: int) -> NDArray[np.float32]:
    return np.random.default_rng(width).standard_normal((width, _DIRECTIONS), dtype=np.float32)


def _norm(values: paddle.Tensor) -> paddle.Tensor:
    return paddle.linalg.norm(values.reshape([-1]), 2, axis=0, keepdim=True)
