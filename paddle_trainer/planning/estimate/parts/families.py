"""What a family's config leaves unsaid: the parts that all its models have, and how its code is written."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any


class NormCode(enum.Enum):
    """Where an RMS norm that is not fused changes between half precision and float32."""

    WIDENS_TWICE = enum.auto()  # once for the variance, and again to scale the input
    WIDENS_ONCE = enum.auto()
    STAYS_WIDE = enum.auto()  # until after its weight


@dataclass(frozen=True)
class Code:
    """How a family is written. Code that computes the same can keep different tensors for backward."""

    library: str = "paddleformers"
    norm: NormCode = NormCode.WIDENS_TWICE
    can_fuse_norm: bool = True
    fuses_qkv: bool = True  # into one projection
    fuses_gate_and_up: bool = True
    fuses_swiglu: bool = False  # into one operator, which does not keep the gate's activation
    rotates_in_float32: bool = False
    checkpoints_positions: bool = False  # each recomputed layer keeps a copy of the rotary angles
    always_masks: bool = False  # and gives flash attention a mask of length squared
    scales_queries: bool = False  # and keeps those, where others scale the scores
    repeats_keys: bool = False  # and values, for each head of their group, even for flash attention
    widens_logits: bool = False  # before the loss, and so keeps none in half precision
    stacks_experts: bool = False  # in one weight, from which a pass copies each expert that it runs
    splits_experts: bool = True  # under tensor parallel
    adapts_experts: bool = True  # upstream's LoRA does, unless it is given targets


FORMERS = Code()
PADDLEFLEET = Code(library="paddlefleet", fuses_swiglu=True, checkpoints_positions=True)
PADDLENLP = Code(library="paddlenlp", fuses_qkv=False, fuses_gate_and_up=False, fuses_swiglu=True, scales_queries=True)
_UNFUSED = replace(FORMERS, fuses_qkv=False, fuses_gate_and_up=False)
_DEEPSEEK = replace(_UNFUSED, splits_experts=False, adapts_experts=False)
_ERNIE = replace(FORMERS, rotates_in_float32=True, splits_experts=False)
_GEMMA = replace(FORMERS, norm=NormCode.STAYS_WIDE, can_fuse_norm=False)
_MIXTRAL = replace(PADDLENLP, norm=NormCode.WIDENS_ONCE, can_fuse_norm=False, fuses_swiglu=False, repeats_keys=True)


@dataclass(frozen=True)
class Family:
    """`defaults` stand in for keys that a config leaves out. Some are keys of ours, which no config has."""

    code: Code
    defaults: Mapping[str, Any] = field(default_factory=dict)
    in_paddlenlp: Code | None = None  # if both libraries have the family

    def code_in(self, library: str) -> Code:
        if library == "paddlenlp" and self.in_paddlenlp:
            return self.in_paddlenlp
        return self.code


_TIED = {"tie_word_embeddings": True}
_QWEN2 = {"qkv_bias": True}
_QWEN3 = {"use_qk_norm": True}
_GLM = {"only_qkv_bias": True, "partial_rotary_factor": 0.5}
_GEMMA2 = _TIED | {"head_dim": 256, "norms_after": True, "hidden_act": "gelu", "sliding_window": 4096}
# The text_config of a Gemma 3 has only the keys that differ from these.
_GEMMA3 = _GEMMA2 | _QWEN3 | {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
_ERNIE_MOE = _TIED | {"routing_bias": True, "moe_layer_start_index": 1, "dense_multi_token_layers": True}
_GPT_OSS = {
    **dict.fromkeys(("attention_bias", "attention_sinks", "mlp_bias", "router_bias"), True),
    "head_dim": 64,
    "swiglu_limit": 7.0,
}

# By `model_type`, or the class's name without its head, in small letters and digits.
FAMILIES = {
    "llama": Family(replace(_UNFUSED, rotates_in_float32=True, checkpoints_positions=True), in_paddlenlp=PADDLENLP),
    "smollm3": Family(_UNFUSED, _TIED),
    "granite": Family(_UNFUSED),
    "mistral": Family(replace(_MIXTRAL, scales_queries=False, always_masks=True, widens_logits=True)),
    "mixtral": Family(_MIXTRAL),
    "phi3": Family(FORMERS),
    "olmo2": Family(_UNFUSED, {"qk_norm_across_heads": True}),
    "olmoe": Family(_UNFUSED, {"qk_norm_across_heads": True}),
    "seedoss": Family(_UNFUSED, {"only_qkv_bias": True}),
    "gemma": Family(replace(_MIXTRAL, can_fuse_norm=True), _TIED | {"head_dim": 256, "hidden_act": "gelu"}),
    "gemma2": Family(_GEMMA, _GEMMA2),
    "gemma3": Family(_GEMMA, _GEMMA3),
    "gptoss": Family(replace(_DEEPSEEK, fuses_gate_and_up=True, stacks_experts=True), _GPT_OSS),
    "qwen2": Family(PADDLEFLEET, _QWEN2, PADDLENLP),
    "qwen2moe": Family(PADDLEFLEET, _QWEN2 | {"shared_expert_gate": True}),
    "qwen2vl": Family(FORMERS, _QWEN2),
    "qwen25vl": Family(FORMERS, _QWEN2),
    "qwen3": Family(PADDLEFLEET, _QWEN3 | {"head_dim": 128}),
    "qwen3moe": Family(PADDLEFLEET, _QWEN3),
    "qwen3vl": Family(PADDLEFLEET, _QWEN3 | {"head_dim": 128}),
    "qwen3vlmoe": Family(PADDLEFLEET, _QWEN3),
    "glm": Family(FORMERS, _GLM),
    "glm4": Family(FORMERS, _GLM | {"norms_after": True}),
    "glm4v": Family(FORMERS, _GLM | {"norms_after": True, "qkv_bias": True}),
    "glm4moe": Family(PADDLEFLEET, _GLM | {"routing_bias": True}),
    "glm4vmoe": Family(FORMERS, _GLM | {"routing_bias": True}),
    "deepseekv2": Family(_DEEPSEEK),
    "deepseekv3": Family(_DEEPSEEK, {"routing_bias": True}),
    "kimik2": Family(PADDLEFLEET, {"routing_bias": True}),
    "ernie45": Family(_ERNIE, _TIED),
    "ernie45moe": Family(_ERNIE, _ERNIE_MOE),
    "ernie45moevl": Family(_ERNIE, _ERNIE_MOE),
    "ernie45vlmoe": Family(_ERNIE, _ERNIE_MOE),
    "paddleocrvl": Family(_ERNIE),
}


def family_name(name: str) -> str:
    """Turn a `model_type` or a class's name into a key of `FAMILIES`, which may not be there."""
    name = name.partition("For")[0].removesuffix("Model")
    return "".join(filter(str.isalnum, name.lower())).removesuffix("text")
