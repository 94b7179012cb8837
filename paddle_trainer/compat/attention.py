"""The one way in which `scaled_dot_product_attention` picks its kernel by length.

Where flash attention cannot run, as in float32, Paddle 3 takes the memory-efficient kernel if the mask's length is a
multiple of 8. Otherwise it multiplies matrices, and keeps the scores of all pairs of tokens.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from paddle_trainer.compat.patching import intercepted
from paddle_trainer.protocols import Call

MASK_ALIGNMENT = 8


def choosing_attention(may_be_aligned: Callable[[], bool]) -> contextlib.AbstractContextManager[None]:
    """Inside, attention takes the kernel for unaligned lengths, which runs at any length, unless `may_be_aligned`.

    That is asked only where the length makes a difference.
    """
    module = sys.modules.get("paddle.nn.functional.sdpa")
    if not hasattr(module, "select_sdp_for_sdpa"):  # Paddle 2 goes by the size of a head alone
        return contextlib.nullcontext()

    def choose(select: Call, call: Any) -> object:
        if call.attn_mask_shape is None:
            return select(call)
        try:
            aligned, unaligned = (select(_with_length(call, MASK_ALIGNMENT + extra)) for extra in (0, 1))
        except RuntimeError:  # the program has turned the other kernels off
            return select(call)
        return select(call) if aligned == unaligned or may_be_aligned() else unaligned

    return intercepted(module, "select_sdp_for_sdpa", choose, always=True)


def _with_length(call: Any, length: int) -> object:
    return dataclasses.replace(call, attn_mask_shape=[*call.attn_mask_shape[:-1], length])
