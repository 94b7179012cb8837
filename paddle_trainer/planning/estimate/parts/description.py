"""Reads a decoder's config into its parts and their sizes. It needs no Paddle."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.config import ROLES, SHAPE_KEYS
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.families import FAMILIES, Code
from paddle_trainer.planning.estimate.parts.keys import Keys, UnknownKeyError

_LAYER_TYPES = ("full_attention", "sliding_attention")
_GATED_ACTIVATIONS = ("silu", "swish", "swiglu", "gelu", "gelu_new", "gelu_pytorch_tanh")
# The job reads the first two. The dense layers' width is idle in a model that has none.
_READ_ELSEWHERE = ("use_flash_attention", "moe_expert_fusion", "intermediate_size", *SHAPE_KEYS["positions"])


@dataclass(frozen=True, kw_only=True)
class LatentSizes:
    """Latent attention makes its keys and values, and maybe its queries, from narrow projections."""

    query_rank: int  # 0 if the queries are projected directly
    key_value_rank: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class AttentionParts:
    heads: int
    key_value_heads: int
    head_size: int  # of a query or a key
    rotary_size: int  # the channels of a head that take the position
    latent: LatentSizes | None
    has_qkv_bias: bool
    has_output_bias: bool
    has_head_norms: bool  # on each head's query and key
    has_wide_norms: bool  # on the queries and keys of all heads together
    has_sinks: bool
    has_window: bool  # in some layers
    tabled_positions: int  # for which each layer has a table of rotary angles, as in PaddleNLP. Elsewhere 0.
    fuses_rotation: bool
    dropout: float


@dataclass(frozen=True, kw_only=True)
class MlpParts:
    inner_width: int
    has_bias: bool
    activation: str
    is_clamped: bool


@dataclass(frozen=True, kw_only=True)
class ExpertParts:
    count: int
    for_a_token: int
    routed: MlpParts
    shared: MlpParts | None
    has_shared_gate: bool
    has_router_bias: bool
    has_routing_bias: bool  # which evens out the load, and has no gradient
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class DecoderParts:
    code: Code
    depth: int
    width: int
    vocabulary: int
    attention: AttentionParts
    mlp: MlpParts | None  # None if every layer has experts
    experts: ExpertParts | None
    has_norms_after: bool  # attention and the MLP, beside those before them
    fuses_norms: bool
    hidden_dropout: float
    ties_head: bool
    caps_logits: bool
    splits_logits: bool  # under tensor parallel
    multi_token_layers: int
    has_dense_multi_token_layers: bool  # or else they are like the last layer
    sizes: Mapping[str, int]  # the shape keys that it was read from

    def phrases(self) -> list[str]:
        """List the parts in words."""
        return [*self._attention_phrases(), *self._feed_forward_phrases(), *self._other_phrases()]

    def _attention_phrases(self) -> Iterator[str]:
        attention = self.attention
        if attention.latent:
            yield tr("latent attention")
        elif attention.key_value_heads < attention.heads:
            yield tr("grouped attention")
        else:
            yield tr("multi-head attention")
        if attention.has_head_norms or attention.has_wide_norms:
            yield tr("query and key norms")
        if attention.has_window:
            yield tr("sliding windows")
        if attention.has_sinks:
            yield tr("attention sinks")

    def _feed_forward_phrases(self) -> Iterator[str]:
        if self.mlp:
            yield tr("dense MLPs")
        experts = self.experts
        if experts:
            yield tr(
                "{for_a_token} of {count} routed experts in {layers} layers",
                for_a_token=experts.for_a_token,
                count=experts.count,
                layers=len(experts.layers),
            )
            if experts.shared:
                yield tr("shared experts")

    def _other_phrases(self) -> Iterator[str]:
        if self.has_norms_after:
            yield tr("four norms in a layer")
        if self.ties_head:
            yield tr("a tied head")
        if self.multi_token_layers:
            yield tr("multi-token heads")


def parts_of(job: Job, values: Mapping[str, Any] | None = None) -> DecoderParts:
    """Read the job's config, or these values in its place. Refuse one that is not understood."""
    code = job.code
    keys = Keys(values or job.config.values, FAMILIES[str(job.config.family)].defaults)
    code = _with_switches(code, keys)
    depth = keys.size("num_hidden_layers")
    width = keys.size("hidden_size")
    experts = _experts(keys, depth)
    mlp = None
    if not experts or len(experts.layers) < depth:
        mlp = _mlp(keys, keys.size("intermediate_size"))
    parts = DecoderParts(
        code=code,
        depth=depth,
        width=width,
        vocabulary=keys.size("vocab_size"),
        attention=_attention(keys, width, code),
        mlp=mlp,
        experts=experts,
        has_norms_after=keys.switch("norms_after"),
        fuses_norms=_fuses_norms(keys, code),
        hidden_dropout=keys.number("hidden_dropout_prob", "resid_pdrop"),
        ties_head=keys.switch("tie_word_embeddings"),
        caps_logits=bool(keys.number("final_logit_softcapping")),
        splits_logits=keys.switch("tensor_parallel_output", default=True),
        multi_token_layers=keys.count("num_nextn_predict_layers"),
        has_dense_multi_token_layers=keys.switch("dense_multi_token_layers"),
        sizes={},
    )
    keys.pass_over(*_READ_ELSEWHERE)
    keys.refuse_unread()
    return replace(parts, sizes={key: value for key, value in keys.read.items() if key in ROLES})


def _with_switches(code: Code, keys: Keys) -> Code:
    return replace(
        code,
        fuses_qkv=keys.switch("fuse_attention_qkv") or code.fuses_qkv,
        fuses_gate_and_up=keys.switch("fuse_attention_ffn") or code.fuses_gate_and_up,
        fuses_swiglu=keys.switch("fuse_swiglu") or code.fuses_swiglu,
    )


def _fuses_norms(keys: Keys, code: Code) -> bool:
    in_paddlenlp, in_paddleformers = keys.switch("use_fused_rms_norm"), keys.switch("fuse_rms_norm", default=True)
    if code.library == "paddlenlp":
        return code.can_fuse_norm and in_paddlenlp
    return code.library == "paddlefleet" or (code.can_fuse_norm and in_paddleformers)


def _attention(keys: Keys, width: int, code: Code) -> AttentionParts:
    heads = keys.size("num_attention_heads")
    key_value_heads = keys.count("num_key_value_heads", default=heads)
    if heads % key_value_heads:
        raise ConfigError(
            tr(
                "a width of {width} does not split into {heads} heads that share {key_value_heads} of keys",
                width=width,
                heads=heads,
                key_value_heads=key_value_heads,
            )
        )
    latent = None
    if keys.count("kv_lora_rank"):
        latent = LatentSizes(
            query_rank=keys.count("q_lora_rank"),
            key_value_rank=keys.size("kv_lora_rank"),
            value_size=keys.size("v_head_dim"),
        )
        rotary_size = keys.size("qk_rope_head_dim")
        head_size = keys.size("qk_nope_head_dim") + rotary_size
        keys.pass_over("head_dim", "qk_head_dim", "multi_latent_attention")  # these follow from the others
    else:
        head_size = keys.count("head_dim", default=width // heads)
        # In quarters, which a small model's head can be cut into too.
        rotary_size = head_size * round(4 * keys.number("partial_rotary_factor", default=1)) // 4
    has_bias = keys.switch("attention_bias", "use_bias")
    is_only_on_qkv = keys.switch("only_qkv_bias")
    return AttentionParts(
        heads=heads,
        key_value_heads=key_value_heads,
        head_size=head_size,
        rotary_size=rotary_size,
        latent=latent,
        has_qkv_bias=keys.switch("qkv_bias") or has_bias,
        has_output_bias=keys.switch("attention_out_bias", default=has_bias and not is_only_on_qkv),
        has_head_norms=keys.switch("use_qk_norm"),
        has_wide_norms=keys.switch("qk_norm_across_heads"),
        has_sinks=keys.switch("attention_sinks"),
        has_window=_has_window(keys),
        tabled_positions=keys.count("max_position_embeddings") if code.library == "paddlenlp" else 0,
        fuses_rotation=any([keys.switch("apply_rope_fusion"), keys.switch("use_fused_rope")]),
        dropout=keys.number("attention_dropout", "attention_probs_dropout_prob", "attention_dropout_prob"),
    )


def _has_window(keys: Keys) -> bool:
    layer_types = keys.listed("layer_types")
    if not all(kind in _LAYER_TYPES for kind in layer_types):
        raise UnknownKeyError("layer_types", layer_types)
    keys.pass_over("attn_logit_softcapping")  # flash attention caps its scores inside the kernel
    is_on = keys.switch("use_sliding_window", default=True)
    has_length = bool(keys.count("sliding_window", "sliding_window_size"))
    if layer_types:
        return "sliding_attention" in layer_types
    return is_on and has_length


def _mlp(keys: Keys, inner_width: int) -> MlpParts:
    activation = keys.value("hidden_activation", "hidden_act") or "silu"
    if activation not in _GATED_ACTIVATIONS:
        raise ConfigError(
            tr(
                'its "hidden_act", {activation!r:.40}, is none of {known:names}',
                activation=activation,
                known=_GATED_ACTIVATIONS,
            )
        )
    return MlpParts(
        inner_width=inner_width,
        has_bias=keys.switch("mlp_bias", "use_bias"),
        activation="gelu" if activation.startswith("gelu") else "silu",
        is_clamped=bool(keys.number("swiglu_limit")),
    )


def _experts(keys: Keys, depth: int) -> ExpertParts | None:
    count = keys.count(*SHAPE_KEYS["experts"])
    if not count:
        return None
    for_a_token = keys.size(*SHAPE_KEYS["experts_for_a_token"])
    if for_a_token > count:
        raise ConfigError(
            tr("a token cannot take {for_a_token} of its {count} experts", for_a_token=for_a_token, count=count)
        )
    inner_width = keys.count("moe_intermediate_size") or keys.size("intermediate_size")
    shared_experts = keys.count("n_shared_experts", "moe_num_shared_experts")
    shared_width = keys.count("shared_expert_intermediate_size") or shared_experts * inner_width
    return ExpertParts(
        count=count,
        for_a_token=for_a_token,
        routed=_mlp(keys, inner_width),
        shared=_mlp(keys, shared_width) if shared_width else None,
        has_shared_gate=keys.switch("shared_expert_gate"),
        has_router_bias=keys.switch("router_bias"),
        has_routing_bias=keys.switch("moe_use_aux_free", "routing_bias"),
        layers=_layers_with_experts(keys, depth),
    )


def _layers_with_experts(keys: Keys, depth: int) -> frozenset[int]:
    """Qwen and ERNIE count their interval from 1, and DeepSeek from 0."""
    first = keys.count("first_k_dense_replace", "moe_layer_start_index")
    last = keys.count("moe_layer_end_index", default=-1)
    if last < 0:
        last = depth - 1
    from_one = keys.count("decoder_sparse_step", "moe_layer_interval") or 1
    from_zero = keys.count("moe_layer_freq") or 1
    dense = keys.listed("mlp_only_layers")
    layers = range(first, min(last + 1, depth))
    return frozenset(n for n in layers if (n + 1) % from_one == 0 and n % from_zero == 0 and n not in dense)
