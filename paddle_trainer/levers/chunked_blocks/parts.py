"""Lists the parts of upstream's blocks that can run in chunks. tests/fitting/test_chunked_blocks.py proves each."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from paddle_trainer.compat import blocks
from paddle_trainer.compat.layer_state import forward_hooks_of, tree
from paddle_trainer.language import tr
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.protocols import PaddleLayer


class AttentionStyle(NamedTuple):
    """How a family calls its function from queries, keys and values to the result. All name the mask alike."""

    wrapping: Callable[[PaddleLayer, blocks.Wrap], AbstractContextManager[None]]
    query: str  # the argument's name
    key: str
    tokens_axis: int  # of both
    is_causal_by_default: bool = True
    returns_weights: bool = False  # even if nobody has asked for them
    takes_lazy_mask: bool = True  # its model hands the mask on without looking at it


_LLAMA = AttentionStyle(blocks.wrapping_llama_attention, "query_states", "key_states", 1)
_GPT = AttentionStyle(blocks.wrapping_gpt_attention, "q", "k", 1, takes_lazy_mask=False)
_EAGER = AttentionStyle(
    blocks.wrapping_eager_attention, "query", "key", 2, is_causal_by_default=False, returns_weights=True
)

_ATTENTIONS = {
    "paddlenlp.transformers.gemma.modeling.GemmaAttention": _LLAMA,
    "paddlenlp.transformers.gpt.modeling.MultiHeadAttention": _GPT,
    "paddlenlp.transformers.llama.modeling.LlamaAttention": _LLAMA,
    "paddlenlp.transformers.qwen2.modeling.Qwen2Attention": _LLAMA,
    "paddleformers.transformers.ernie4_5.modeling.Ernie4_5Attention": _EAGER,
    "paddleformers.transformers.gemma3_text.modeling.Gemma3Attention": _EAGER,
    "paddleformers.transformers.llama.modeling.LLamaAttention": _EAGER,
    "paddleformers.transformers.phi3.modeling.Phi3Attention": _EAGER,
    "paddleformers.transformers.qwen2.modeling.Qwen2Attention": _EAGER,
    "paddleformers.transformers.qwen3.modeling.Qwen3Attention": _EAGER,
}
_MLPS = {
    "paddlenlp.transformers.gemma.modeling.GemmaMLP",
    "paddlenlp.transformers.llama.modeling.LlamaMLP",
    "paddlenlp.transformers.mistral.modeling.MistralMLP",
    "paddlenlp.transformers.qwen.modeling.QWenMLP",
    "paddlenlp.transformers.qwen2.modeling.Qwen2MLP",
    "paddleformers.nn.mlp.MLP",
    "paddleformers.transformers.gemma3_text.modeling.Gemma3MLP",
}
_TOKEN_WISE = re.compile(r".*(Linear|Activation|GELU|GELUTanh|ReLU|Silu|Dropout)")  # what an MLP may be made of
_ACROSS_RANKS = ("sep_parallel_degree", "context_parallel_degree", "sep_parallel_size", "context_parallel_size")


def is_mlp(layer: PaddleLayer) -> bool:
    return _class_path(layer) in _MLPS


def attention_style(layer: PaddleLayer) -> AttentionStyle | None:
    """Return None unless the layer is a listed attention that makes the matrix of scores. A fused kernel makes none."""
    style = _ATTENTIONS.get(_class_path(layer))
    if style is None or blocks.has_fused_attention(layer):
        return None
    return style


def obstacle_in(part: PaddleLayer) -> str | None:
    """Say what keeps an MLP or an attention whole, if anything. Code can be added at any time, so ask for each call."""
    config = vars(part).get("config")
    if getattr(config, "sequence_parallel", False) or any(getattr(config, name, 1) > 1 for name in _ACROSS_RANKS):
        return tr("the ranks share a sample's tokens")
    if not is_mlp(part):
        return provenance.users_code_in([part])  # its projections run once, on all tokens
    layers = tree(part)
    obstacle = provenance.obstacle_among(layers, training=True)
    if obstacle:
        return obstacle
    for layer in layers:
        if forward_hooks_of(layer):  # each chunk would gather the weights, and ranks need not have as many chunks
            return tr("its weights are sharded, or have a hook of upstream's")
        if layer is not part and not _TOKEN_WISE.fullmatch(type(layer).__name__):
            return tr("{name} is not known to treat tokens independently", name=type(layer).__name__)
    return None


def _class_path(layer: PaddleLayer) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"
