"""The one way in which `scaled_dot_product_attention` picks its kernel by length.

Where flash attention cannot run, as in float32, Paddle 3 takes the memory-efficient kernel if the mask's length is a
multiple of 8. Otherwise it multiplies matrices, and keeps the scores of all pairs of tokens.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from paddle_trainer.compat.patching import EntryPoint
from paddle_trainer.language import Phrase
from paddle_trainer.protocols import Call

MASK_ALIGNMENT = 8

# Paddle 2 has none, and goes by the size of a head alone.
_SELECT_KERNEL = EntryPoint(
    "paddle.nn.functional.sdpa:select_sdp_for_sdpa", feature=Phrase("forecasting attention's kernel"), optional=True
)


def choosing_attention(may_be_aligned: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Make attention take the kernel for unaligned lengths, which runs at any length, unless `may_be_aligned`.

    That is asked only where the length makes a difference.
    """

    def choose(select: Call, call: Any) -> object:
        if call.attn_mask_shape is None:
            return select(call)
        try:
            aligned = select(_with_length(call, MASK_ALIGNMENT))
            unaligned = select(_with_length(call, MASK_ALIGNMENT + 1))
        except RuntimeError:  # the program has turned the other kernels off
            return select(call)
        if aligned == unaligned or may_be_aligned():
            return select(call)
        return unaligned

    return _SELECT_KERNEL.subscribed(choose, always=True)


def _with_length(call: Any, length: int) -> object:
    return dataclasses.replace(call, attn_mask_shape=[*call.attn_mask_shape[:-1], length])
