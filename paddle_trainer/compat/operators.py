"""The operators whose result can be far larger than what they are given.

None of them draws a random number or writes to an argument, so one that has failed can be called again.
"""

import contextlib
import math
from collections.abc import Iterator

import paddle
from paddle import _C_ops

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.protocols import Call

_PRODUCTS = ("matmul", "bmm", "linear", "linear_v2", "__matmul__")
_OTHERS = (
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "where"),  # they broadcast
    *("__add__", "__sub__", "__mul__", "__truediv__"),
    *("einsum", "concat", "stack", "tile", "expand", "gather", "index_select", "embedding", "one_hot", "full"),
    *("conv2d", "conv3d", "conv2d_transpose", "bilinear_interp", "nearest_interp", "bicubic_interp", "unfold"),
)


@contextlib.contextmanager
def growing_operators_intercepted(around_product: Call, around_other: Call) -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for names, around in ((_PRODUCTS, around_product), (_OTHERS, around_other)):
            for name in names:
                owner = paddle.Tensor if name.startswith("__") else _C_ops
                if hasattr(owner, name):
                    patches.enter_context(intercepted(owner, name, around, always=True))
        # Paddle 3 binds these straight to the operator, where Paddle 2 goes through `_C_ops`.
        for owner in (paddle, paddle.tensor, paddle.Tensor):
            patches.enter_context(intercepted(owner, "matmul", around_product, always=True))
        yield


def product_bytes(args: tuple[object, ...], kwargs: dict[str, object]) -> int:
    """The size of what a product will return, or 0 if its arguments are no matrices."""
    given = dict(zip(("x", "y"), args, strict=False)) | kwargs
    left, right = given.get("x"), given.get("y")
    if not (isinstance(left, paddle.Tensor) and isinstance(right, paddle.Tensor)) or min(left.ndim, right.ndim) < 2:
        return 0
    *left_stack, rows, inner = left.shape
    *right_stack, first, second = right.shape
    # A product's third argument is a bias or this flag. Its fourth always says whether the right side is transposed.
    if (args[2:3] and args[2] is True) or kwargs.get("transpose_x"):
        rows = inner
    columns = first if any(args[3:4]) or kwargs.get("transpose_y") else second
    return int(max(math.prod(left_stack), math.prod(right_stack)) * rows * columns * left.element_size())
