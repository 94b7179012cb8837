"""The operators that levers subscribe to, and the few that they call themselves."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import paddle

from paddle_trainer.authorship import Author, author_of_frame
from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.compat.private import PrivateName
from paddle_trainer.language import Phrase


def _operators(*names: str) -> list[str]:
    return [f"paddle._C_ops:{name}" for name in names]


MATMUL = EntryPoint(
    *_operators("matmul"),
    "paddle:Tensor.__matmul__",
    # Paddle 3 binds these straight to the operator, where Paddle 2 goes through `_C_ops`.
    *("paddle:matmul", "paddle.tensor:matmul", "paddle:Tensor.matmul"),
    feature=Phrase("following matrix products"),
)
LINEAR = EntryPoint(*_operators("linear", "linear_v2"), feature=Phrase("following matrix products"), optional=True)

# Those that a mean ends in, whatever the model.

_WEIGHTS = Phrase("weighting the losses of micro-batches")
MEAN = EntryPoint(*_operators("mean", "mean_all"), feature=_WEIGHTS)
DIVIDE = EntryPoint(*_operators("divide"), "paddle:Tensor.__truediv__", feature=_WEIGHTS)

# Those that logits meet on their way to a loss.

_CHUNKS = "loss_chunk_size"
_MP_OPS = "paddle.distributed.fleet.layers.mpu.mp_ops"
# By the name of the tensor's method that does the same.
METHOD_FUNCTIONS = {
    name: EntryPoint(f"paddle:{name}", feature=_CHUNKS)
    for name in ("reshape", "flatten", "unsqueeze", "transpose", "gather", "slice", "cast", "take_along_axis")
}
METHOD_FUNCTIONS["log_softmax"] = EntryPoint(
    "paddle.nn.functional:log_softmax", *_operators("log_softmax"), feature=_CHUNKS
)
LIST_OPERATORS = {
    name: EntryPoint(*_operators(name), feature=_CHUNKS) for name in ("concat", "stack", "add_n", "einsum")
}
ADD = EntryPoint(*_operators("add"), feature=_CHUNKS)
CROSS_ENTROPY = EntryPoint(*_operators("cross_entropy_with_softmax"), feature=_CHUNKS)
PARALLEL_CROSS_ENTROPY = EntryPoint(f"{_MP_OPS}:_c_softmax_with_cross_entropy", feature=_CHUNKS)
PARALLEL_CONCAT = EntryPoint(f"{_MP_OPS}:_c_concat", "paddle.distributed.collective:_c_concat", feature=_CHUNKS)
RECOMPUTE = EntryPoint("paddle.distributed.fleet.recompute:recompute", feature=_CHUNKS)
FIND_OUTPUT_TENSORS = EntryPoint("paddle:DataParallel._find_tensor", feature=_CHUNKS)
STAGE_3_PYLAYER = PrivateName(
    "paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3:ForwardPostHooks", _CHUNKS
)
GROUP_OF_ALL_RANKS = PrivateName("paddle.distributed.collective:_get_default_group", _CHUNKS)
_CROSS_ENTROPY = PrivateName("paddle._C_ops:cross_entropy_with_softmax", _CHUNKS)
_CROSS_ENTROPY_IN_PLACE = PrivateName("paddle._C_ops:cross_entropy_with_softmax_", _CHUNKS)
# Hard labels, a softmax, the stable kernel, no label ignored, the last axis.
_CROSS_ENTROPY_SETTINGS = (False, True, True, -1, -1)


def cross_entropy_in_place(logits: paddle.Tensor, labels: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Return the softmax, in the memory of the logits, and each row's loss."""
    softmax, losses = _CROSS_ENTROPY_IN_PLACE(logits, labels, *_CROSS_ENTROPY_SETTINGS)
    return softmax, losses


def cross_entropy_dtype(logits_dtype: object) -> Any:
    """Find the type of the loss of such logits, in which mixed precision has a say."""
    logit = paddle.zeros([1, 1], logits_dtype)
    label = paddle.zeros([1, 1], "int64")
    _, loss = _CROSS_ENTROPY(logit, label, *_CROSS_ENTROPY_SETTINGS)
    return loss.dtype


def matmul_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments of a call of `MATMUL`."""
    return dict(zip(("x", "y", "transpose_x", "transpose_y"), args, strict=False)) | kwargs


class CallSite(NamedTuple):
    file: str
    line: int


def call_site(frames: Iterable[tuple[FrameType, int]] | None = None) -> CallSite:
    """Find the line outside Paddle and this package that has called an operator: now, or in frames, innermost first."""
    if frames is None:
        frames = traceback.walk_stack(inspect.currentframe())
    for frame, line in frames:
        if author_of_frame(frame) not in (Author.PADDLE, Author.OURS):
            return CallSite(frame.f_code.co_filename, line)
    return CallSite("Paddle", 0)


_DROPOUT = EntryPoint("paddle._C_ops:dropout", feature=Phrase("splitting a batch into micro-batches"))


def without_dropout() -> contextlib.AbstractContextManager[None]:
    """Turn dropout off at the operator, where that also catches a function that was imported by name."""

    def kept(dropout: Callable[..., Any], values: Any, seed: Any, rate: Any, is_test: bool, *more: Any) -> Any:
        return dropout(values, seed, rate, True, *more)

    return _DROPOUT.subscribed(kept)
