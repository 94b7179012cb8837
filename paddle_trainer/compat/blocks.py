"""Stands in for the functions with which upstream's blocks attend, and with which its models make their masks.

A layer looks such a function up by name each time. It is replaced for just one call of that layer, since upstream's
recompute keeps the function that it was given, and runs it again in backward.
"""

import contextlib
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

from paddle_trainer.compat.private import PrivateAttribute, PrivateName
from paddle_trainer.protocols import Call, PaddleLayer

Wrap = Callable[[Call], Call]  # takes upstream's function, and returns its stand-in

_FEATURE = "block_chunk_size"
_MAKE_MASK = PrivateAttribute("_prepare_decoder_attention_mask", _FEATURE)
_GPT_ATTENTION = PrivateAttribute("_core_attention", _FEATURE)
_IMPLEMENTATION = PrivateAttribute("_attn_implementation", _FEATURE)
MASK_OF_PACKED_SAMPLES = PrivateName("paddleformers.utils.masking_utils:_gen_from_sparse_attn_mask_indices", _FEATURE)


def has_fused_attention(layer: PaddleLayer) -> bool:
    """Go by the setting that the layer's own package reads."""
    config = vars(layer)["config"]
    if type(layer).__module__.startswith("paddleformers."):
        return bool(_IMPLEMENTATION.of(config) != "eager")
    return bool(config.use_flash_attention)


def makes_masks(layer: PaddleLayer) -> bool:
    return hasattr(type(layer), _MAKE_MASK.path)


def wrapping_mask_maker(model: PaddleLayer, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    return _replaced(vars(model), _MAKE_MASK.path, wrap(_MAKE_MASK.of(model)))


def wrapping_llama_attention(layer: PaddleLayer, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    """PaddleNLP 3's Llama and Qwen2 hold the function in an attribute. The others find it in their module."""
    owner, name = vars(layer), "attn_func"
    if name not in owner:
        owner, name = _globals_of(layer), "scaled_dot_product_attention"
    return _replaced(owner, name, wrap(owner[name]))


def wrapping_gpt_attention(layer: PaddleLayer, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    return _replaced(vars(layer), _GPT_ATTENTION.path, wrap(_GPT_ATTENTION.of(layer)))


def wrapping_eager_attention(layer: PaddleLayer, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    """PaddleFormers' layers take the function from a registry, which is left as it is."""
    owner, name = _globals_of(layer), "ALL_ATTENTION_FUNCTIONS"
    return _replaced(owner, name, ChainMap({"eager": wrap(owner[name]["eager"])}, owner[name]))


def _globals_of(layer: PaddleLayer) -> dict[str, Any]:
    return vars(sys.modules[type(layer).__module__])


@contextlib.contextmanager
def _replaced(owner: dict[str, Any], name: str, value: object) -> Iterator[None]:
    before = {key: owner[key] for key in owner.keys() & {name}}
    owner[name] = value
    try:
        yield
    finally:
        if before:
            owner.update(before)
        else:
            del owner[name]
