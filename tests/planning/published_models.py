"""The models that people fine-tune today: their configs, with the keys that shape nothing too, and their counts.

The files of GLM and ERNIE were not at hand. Their shapes give the published counts, but their other keys may differ.
"""

# ruff: noqa: C408
# As keywords, the many keys take less room and read as a table.

from typing import NamedTuple


class Published(NamedTuple):
    config: dict
    parameters: int  # with the routers' biases and all that reads images, a tied head once, and no multi-token layer
    vision: int = 0  # of those, the tower and its projector
    multi_token: int = 0  # besides those, and without its copies of the embedding and the head


def kind(architecture, model_type, version=None, **more):
    saved = {"transformers_version": version, "torch_dtype": "bfloat16"} if version else {}
    return {"architectures": [architecture], "model_type": model_type} | saved | more


def shape(layers, width, heads, shared, inner, words, positions, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": shared, "max_position_embeddings": positions}
    return sizes | more


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


_USUAL = dict(attention_dropout=0.0, hidden_act="silu", initializer_range=0.02, rms_norm_eps=1e-6, use_cache=True)
_UNTIED = _USUAL | dict(tie_word_embeddings=False)
_ROUTER_LOSS = dict(output_router_logits=False, router_aux_loss_coef=0.001)

_QWEN = _UNTIED | dict(bos_token_id=151643, eos_token_id=151645, rope_theta=1e6, use_sliding_window=False)
_QWEN3 = _QWEN | dict(attention_bias=False, head_dim=128, rope_scaling=None, sliding_window=None)
_QWEN3_8B = _QWEN3 | shape(36, 4096, 32, 8, 12288, 151936, 40960, max_window_layers=36)
_QWEN3_30B = _QWEN3 | shape(48, 2048, 32, 4, 6144, 151936, 40960, max_window_layers=48, mlp_only_layers=[])
_QWEN3_30B |= dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
_QWEN3_30B |= dict(decoder_sparse_step=1, norm_topk_prob=True)
_QWEN2_MOE = _QWEN | _ROUTER_LOSS | dict(decoder_sparse_step=1, norm_topk_prob=False)
_QWEN_A2 = _QWEN2_MOE | shape(24, 2048, 16, 16, 5632, 151936, 32768, max_window_layers=21, sliding_window=32768)
_QWEN_A2 |= dict(num_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408)
_QWEN_A2 |= dict(shared_expert_intermediate_size=5632)
_QWEN_57B = _QWEN2_MOE | shape(28, 3584, 28, 4, 18944, 151936, 131072, max_window_layers=28, sliding_window=131072)
_QWEN_57B |= dict(num_experts=64, num_experts_per_tok=8, moe_intermediate_size=2560)
_QWEN_57B |= dict(shared_expert_intermediate_size=20480, eos_token_id=151643)

_GLM = _UNTIED | shape(46, 4096, 96, 8, 10944, 151552, 131072, head_dim=128, attention_bias=True, use_qk_norm=False)
_GLM |= dict(n_routed_experts=128, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=1408)
_GLM |= dict(first_k_dense_replace=1, num_nextn_predict_layers=1, rms_norm_eps=1e-5)
_GLM |= dict(n_group=1, topk_group=1, norm_topk_prob=True, routed_scaling_factor=1.0)
_GLM |= dict(partial_rotary_factor=0.5, rope_scaling=None, rope_theta=1e6)
_GLM |= dict(pad_token_id=151329, eos_token_id=[151329, 151336, 151338])

_YARN = dict(beta_fast=32, beta_slow=1, original_max_position_embeddings=4096)
_DEEPSEEK = _UNTIED | shape(61, 7168, 128, 128, 18432, 129280, 163840, attention_bias=False)
_DEEPSEEK |= dict(q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
_DEEPSEEK |= dict(n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048)
_DEEPSEEK |= dict(first_k_dense_replace=3, moe_layer_freq=1, num_nextn_predict_layers=1, ep_size=1)
_DEEPSEEK |= dict(n_group=8, topk_group=4, norm_topk_prob=True, routed_scaling_factor=2.5)
_DEEPSEEK |= dict(scoring_func="sigmoid", topk_method="noaux_tc", bos_token_id=0, eos_token_id=1)
_DEEPSEEK |= dict(rope_theta=10000, rope_scaling=_YARN | dict(type="yarn", factor=40, mscale=1.0, mscale_all_dim=1.0))
_DEEPSEEK["quantization_config"] = dict(
    quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128]
)
_DEEPSEEK["auto_map"] = dict(
    AutoConfig="configuration_deepseek.DeepseekV3Config",
    AutoModel="modeling_deepseek.DeepseekV3Model",
    AutoModelForCausalLM="modeling_deepseek.DeepseekV3ForCausalLM",
)

_ERNIE = shape(28, 2560, 20, 4, 12288, 103424, 131072, tie_word_embeddings=True, use_bias=False, hidden_act="silu")
_ERNIE |= dict(moe_num_experts=64, moe_num_shared_experts=2, moe_k=6, moe_intermediate_size=1536)
_ERNIE |= dict(moe_layer_start_index=1, moe_layer_interval=1, rms_norm_eps=1e-5, rope_theta=500000)
_ERNIE |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
_ERNIE_PT = _ERNIE | _ROUTER_LOSS | dict(moe_layer_end_index=27, moe_norm_min=1e-12, num_nextn_predict_layers=1)
_ERNIE_PT |= dict(initializer_range=0.02, rope_scaling=None, use_cache=True)
_ERNIE_PADDLE = _ERNIE | dict(moe_capacity=[64, 64, 64], moe_gate="topk", moe_use_aux_free=True)
_ERNIE_PADDLE |= dict(use_rmsnorm=True, use_cache=False, dtype="bfloat16")

_GEMMA = shape(26, 1152, 4, 1, 6912, 262144, 32768, head_dim=256, hidden_activation="gelu_pytorch_tanh")
_GEMMA |= without(_USUAL, "hidden_act") | dict(attention_bias=False, query_pre_attn_scalar=256)
_GEMMA |= dict(sliding_window=512, sliding_window_pattern=6, cache_implementation="hybrid")
_GEMMA |= dict(attn_logit_softcapping=None, final_logit_softcapping=None)
_GEMMA |= dict(rope_theta=1e6, rope_local_base_freq=10000, rope_scaling=None)
_GEMMA |= dict(pad_token_id=0, bos_token_id=2, eos_token_id=[1, 106])

_MIXTRAL = _UNTIED | shape(32, 4096, 32, 8, 14336, 32000, 32768, num_local_experts=8, num_experts_per_tok=2)
_MIXTRAL |= dict(output_router_logits=False, router_aux_loss_coef=0.02, rms_norm_eps=1e-5, rope_theta=1e6)
_MIXTRAL |= dict(sliding_window=None, bos_token_id=1, eos_token_id=2)

_GPT_OSS = _UNTIED | shape(24, 2880, 64, 8, 2880, 201088, 131072, head_dim=64, attention_bias=True, swiglu_limit=7.0)
_GPT_OSS |= dict(num_local_experts=32, num_experts_per_tok=4, experts_per_token=4)
_GPT_OSS |= dict(layer_types=["sliding_attention", "full_attention"] * 12, sliding_window=128)
_GPT_OSS |= dict(output_router_logits=False, router_aux_loss_coef=0.9, rms_norm_eps=1e-5, initial_context_length=4096)
_GPT_OSS |= dict(rope_theta=150000, rope_scaling=_YARN | dict(rope_type="yarn", factor=32.0, truncate=False))
_GPT_OSS |= dict(pad_token_id=199999, eos_token_id=200002, transformers_version="4.55.0.dev0")
_GPT_OSS["quantization_config"] = dict(
    quant_method="mxfp4",
    modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"],
)

# This one leaves its heads and its vocabulary to the class's defaults.
_GEMMA_4B = dict(boi_token_index=255999, eoi_token_index=256000, image_token_index=262144, eos_token_id=[1, 106])
_GEMMA_4B |= dict(initializer_range=0.02, mm_tokens_per_image=256)
_GEMMA_4B["text_config"] = dict(num_hidden_layers=34, hidden_size=2560, intermediate_size=10240, sliding_window=1024)
_GEMMA_4B["text_config"] |= dict(model_type="gemma3_text", rope_scaling=dict(rope_type="linear", factor=8.0))
_GEMMA_4B["vision_config"] = dict(num_hidden_layers=27, hidden_size=1152, intermediate_size=4304, image_size=896)
_GEMMA_4B["vision_config"] |= dict(num_attention_heads=16, patch_size=14, vision_use_head=False)
_GEMMA_4B["vision_config"] |= dict(model_type="siglip_vision_model")

_PATCHES = dict(depth=32, num_heads=16, in_chans=3, patch_size=14, spatial_patch_size=14, spatial_merge_size=2)
_QWEN_IMAGES = dict(image_token_id=151655, video_token_id=151656)
_QWEN2_VL = _QWEN | shape(28, 3584, 28, 4, 18944, 152064, 32768, max_window_layers=28, sliding_window=32768)
_QWEN2_VL |= _QWEN_IMAGES | dict(vision_start_token_id=151652, vision_end_token_id=151653, vision_token_id=151654)
_QWEN2_VL["rope_scaling"] = dict(type="mrope", mrope_section=[16, 24, 24])
_QWEN2_VL["vision_config"] = _PATCHES | dict(embed_dim=1280, mlp_ratio=4, hidden_size=3584, temporal_patch_size=2)
_QWEN25_TOWER = _PATCHES | dict(hidden_size=1280, intermediate_size=3420, out_hidden_size=3584, temporal_patch_size=2)
_QWEN25_TOWER |= dict(hidden_act="silu", window_size=112, fullatt_block_indexes=[7, 15, 23, 31], tokens_per_second=2)
_QWEN25_VL = _QWEN2_VL | dict(max_position_embeddings=128000, vision_config=_QWEN25_TOWER)

# A list has one value for the experts that read text, and one for those that read images.
_ERNIE_VL = _ERNIE_PADDLE | kind("Ernie4_5_VLMoeForConditionalGeneration", "ernie4_5_moe_vl")
_ERNIE_VL |= dict(moe_num_experts=[64, 64], moe_intermediate_size=[1536, 512], moe_capacity=[128, 128, 128])
_ERNIE_VL |= dict(moe_layer_start_index=[1, 1], moe_layer_end_index=[29, 28])
_ERNIE_VL |= dict(moe_multimodal_dispatch_use_allgather="v2-alltoall-unpad-text", rope_3d=True, freq_allocation=20)
_ERNIE_VL |= dict(im_patch_id=100295, pixel_hidden_size=1280, spatial_conv_size=2, temporal_conv_size=2)
_ERNIE_TOWER = _PATCHES | dict(embed_dim=1280, hidden_size=1280, mlp_ratio=4, in_channels=3, hidden_act="quick_gelu")
_ERNIE_TOWER |= dict(attn_implementation="eager", attn_sep=True, vit_first_fwd_bsz=128)
_ERNIE_VL_PADDLE = _ERNIE_VL | dict(vision_config=_ERNIE_TOWER | dict(model_type="DFNRope_vision_transformer"))
_ERNIE_VL_PT = without(_ERNIE_VL, "dtype") | dict(vision_config=_ERNIE_TOWER, torch_dtype="bfloat16", use_cache=True)
_ERNIE_VL_PT |= dict(image_start_token_id=101304, image_end_token_id=101305)
_ERNIE_VL_PT |= dict(video_start_token_id=101306, video_end_token_id=101307)
_ERNIE_VL_PT["rope_scaling"] = dict(type="default", mrope_section=[22, 22, 20])
_ERNIE_VL_PT["auto_map"] = dict(
    AutoConfig="configuration_ernie4_5_vl.Ernie4_5_VLMoeConfig",
    AutoModel="modeling_ernie4_5_vl.Ernie4_5_VLMoeForConditionalGeneration",
    AutoModelForCausalLM="modeling_ernie4_5_vl.Ernie4_5_VLMoeForConditionalGeneration",
)


def _qwen3_vl(architecture, model_type, text):
    text = without(text, "max_window_layers", "sliding_window", "use_sliding_window", "rope_scaling")
    text = without(text, "tie_word_embeddings") | dict(model_type=f"{model_type}_text", dtype="bfloat16")
    text |= dict(max_position_embeddings=262144, rope_theta=5e6)
    tower = dict(depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16, out_hidden_size=text["hidden_size"])
    tower |= dict(in_channels=3, patch_size=16, temporal_patch_size=2, spatial_merge_size=2)
    tower |= dict(num_position_embeddings=2304, deepstack_visual_indexes=[8, 16, 24])
    tower |= dict(model_type=model_type, hidden_act="gelu_pytorch_tanh", initializer_range=0.02)
    whole = kind(architecture, model_type, text_config=text, vision_config=tower)
    return whole | _QWEN_IMAGES | dict(tie_word_embeddings=False)


# The counts are the hub's totals, less multi-token layers and the scales of quantized weights.
TODAY = {
    "Qwen3-8B": Published(kind("Qwen3ForCausalLM", "qwen3", "4.51.0") | _QWEN3_8B, 8_190_735_360),
    "Qwen3-30B-A3B": Published(
        kind("Qwen3MoeForCausalLM", "qwen3_moe", "4.51.0") | _QWEN3_30B | _ROUTER_LOSS, 30_532_122_624
    ),
    "GLM-4.5-Air": Published(
        kind("Glm4MoeForCausalLM", "glm4_moe", "4.54.0") | _GLM, 106_852_251_264, multi_token=2_375_059_584
    ),
    "DeepSeek-V3": Published(
        kind("DeepseekV3ForCausalLM", "deepseek_v3", "4.33.1") | _DEEPSEEK, 671_026_419_200, multi_token=11_610_068_224
    ),
    "ERNIE-4.5-21B-A3B-PT": Published(
        kind("Ernie4_5_MoeForCausalLM", "ernie4_5_moe", "4.54.0.dev0") | _ERNIE_PT,
        21_825_437_888,
        multi_token=123_217_920,
    ),
    "ERNIE-4.5-21B-A3B-Paddle": Published(
        kind("Ernie4_5_MoeForCausalLM", "ernie4_5_moe", num_nextn_predict_layers=1) | _ERNIE_PADDLE,
        21_825_437_888,
        multi_token=123_217_920,
    ),
    "Gemma-3-1B": Published(kind("Gemma3ForCausalLM", "gemma3_text", "4.50.0.dev0") | _GEMMA, 999_885_952),
    "Mixtral-8x7B": Published(kind("MixtralForCausalLM", "mixtral", "4.36.0.dev0") | _MIXTRAL, 46_702_792_704),
    "Qwen1.5-MoE-A2.7B": Published(kind("Qwen2MoeForCausalLM", "qwen2_moe", "4.39.0.dev0") | _QWEN_A2, 14_315_784_192),
    "Qwen2-57B-A14B": Published(kind("Qwen2MoeForCausalLM", "qwen2_moe", "4.40.1") | _QWEN_57B, 57_408_658_944),
    "GPT-OSS-20B": Published(kind("GptOssForCausalLM", "gpt_oss") | _GPT_OSS, 20_914_757_184),
    "Gemma-3-4B": Published(
        kind("Gemma3ForConditionalGeneration", "gemma3", "4.50.0.dev0") | _GEMMA_4B, 4_300_079_472, 419_816_304
    ),
    "ERNIE-4.5-VL-28B-A3B-PT": Published(_ERNIE_VL_PT, 29_399_294_336, 774_658_560),
    "ERNIE-4.5-VL-28B-A3B-Paddle": Published(_ERNIE_VL_PADDLE, 29_399_294_336, 774_658_560),
    "Qwen2-VL-7B": Published(
        kind("Qwen2VLForConditionalGeneration", "qwen2_vl", "4.41.2") | _QWEN2_VL, 8_291_375_616, 675_759_104
    ),
    "Qwen2.5-VL-7B": Published(
        kind("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl", "4.41.2") | _QWEN25_VL, 8_292_166_656, 676_550_144
    ),
    "Qwen3-VL-8B": Published(
        _qwen3_vl("Qwen3VLForConditionalGeneration", "qwen3_vl", _QWEN3_8B), 8_767_123_696, 576_388_336
    ),
    "Qwen3-VL-30B-A3B": Published(
        _qwen3_vl("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", _QWEN3_30B), 31_070_754_032, 538_631_408
    ),
}
