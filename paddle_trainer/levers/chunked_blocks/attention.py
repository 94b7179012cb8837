"""Calls upstream's attention on a few queries at a time, each with all keys and with its own rows of the mask."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from paddle_trainer.compat.blocks import MASK_OF_PACKED_SAMPLES
from paddle_trainer.levers.chunked_blocks.chunked_call import BackwardWatch, TokenFunction, run_in_chunks
from paddle_trainer.levers.chunked_blocks.masks import LazyMask, causal_rows
from paddle_trainer.levers.chunked_blocks.parts import AttentionStyle
from paddle_trainer.nesting import is_tensor
from paddle_trainer.protocols import Call, PaddleLayer, Tensor

_MASK = "attention_mask"
_QUERIES_OF_A_MASK = 2  # its axes are samples, heads, queries and keys


def by_keyword(function: Call, args: Sequence[object], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs


class ChunkedAttention:
    """Stands in for a layer's function `attend`. `divide` takes the samples and their length, and gives the chunks."""

    def __init__(
        self,
        layer: PaddleLayer,
        style: AttentionStyle,
        divide: Callable[[int, int], Sequence[range]],
        watch: BackwardWatch,
        attend: Call,
    ) -> None:
        self._layer = layer
        self._style = style
        self._divide = divide
        self._watch = watch
        self._attend = attend

    def __call__(self, *args: object, **kwargs: object) -> object:
        style = self._style
        arguments = by_keyword(self._attend, args, kwargs)
        query = arguments[style.query]
        length = query.shape[style.tokens_axis]
        chunks = self._divide(query.shape[0], length)
        if len(chunks) < 2 or not _has_rows(arguments.get(_MASK), length):
            return self._attend(*args, **kwargs)
        indices = arguments.get("attn_mask_startend_row_indices")
        if not style.is_causal_by_default and arguments.get(_MASK) is None and indices is not None:
            arguments[_MASK] = MASK_OF_PACKED_SAMPLES(indices, query.dtype, arguments.get("is_causal"))
        tensors = {name: value for name, value in arguments.items() if is_tensor(value)}
        others = {name: value for name, value in arguments.items() if name not in tensors}

        def run(queries: range, **cut: Tensor) -> object:
            return self._attend_for(queries, others | cut)

        function = TokenFunction(self._layer, run, {style.query: style.tokens_axis, _MASK: _QUERIES_OF_A_MASK})
        result = run_in_chunks(function, tensors, chunks, self._watch)
        if style.returns_weights:
            return result, None
        return result

    def _attend_for(self, queries: range, arguments: dict[str, Any]) -> object:
        mask = arguments.get(_MASK)
        if isinstance(mask, LazyMask):
            arguments[_MASK] = mask.rows(queries)
        elif mask is None and self._style.is_causal_by_default:
            query = arguments[self._style.query]
            keys = arguments[self._style.key].shape[self._style.tokens_axis]
            arguments[_MASK] = causal_rows(queries, query.shape[0], keys, query.dtype)
        result = self._attend(**arguments)
        if self._style.returns_weights:
            return result[0]
        return result


def _has_rows(mask: Any, queries: int) -> bool:
    """Tell whether a mask can be cut by queries. Upstream would reshape or broadcast any other."""
    return not is_tensor(mask) or (mask.ndim == 4 and mask.shape[_QUERIES_OF_A_MASK] == queries)
