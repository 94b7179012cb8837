"""The families whose real classes run here, to hold the decoder by parts against.

`TUNED` are the sizes that the decoder was built on. `sized` draws others from a seed.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.planning import estimates
from tests.support import stack
from tests.support.modes import PRECISIONS

RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class Sizes(NamedTuple):
    layers: int
    heads: int
    key_heads: int
    head: int
    inner: int
    words: int
    experts: int
    for_a_token: int
    rows: int
    length: int


TUNED = Sizes(6, 6, 2, 32, 512, 4000, 12, 2, 4, 96)


def sized(seed):
    pick = np.random.default_rng(seed).choice
    key_heads, group = pick([1, 2, 4]), pick([2, 3, 4])
    drawn = [pick([4, 5, 7, 8]), key_heads * group, key_heads, pick([16, 48, 64]), pick([320, 704, 1152])]
    drawn += [pick([1500, 6000, 20000]), pick([8, 10, 32]), pick([2, 3, 4, 8]), pick([2, 3, 5]), pick([72, 160, 248])]
    return Sizes(*map(int, drawn))


def config_of(family, sizes):
    """The config of a family, by the name of its class."""
    width, narrow = sizes.heads * sizes.head, sizes.inner // 4
    routing = {"num_experts_per_tok": sizes.for_a_token}
    qwen_experts = routing | {"num_experts": sizes.experts, "moe_intermediate_size": narrow}
    shared = routing | {"n_routed_experts": sizes.experts, "moe_intermediate_size": narrow, "n_shared_experts": 1}
    shared |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    windows = {"sliding_window": 32, "head_dim": sizes.head + 16}
    in_turn = (["sliding_attention", "full_attention"] * sizes.layers)[: sizes.layers]
    latent = {"q_lora_rank": 3 * sizes.head, "kv_lora_rank": 2 * sizes.head, "num_key_value_heads": sizes.heads}
    latent |= {"qk_nope_head_dim": sizes.head, "qk_rope_head_dim": sizes.head // 2, "v_head_dim": sizes.head}
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 1}
    more = {
        "Gemma": {"head_dim": sizes.head, "tie_word_embeddings": True},
        "Gemma3": windows | {"tie_word_embeddings": True, "layer_types": in_turn},
        "Ernie4_5": {"head_dim": sizes.head + 16, "tie_word_embeddings": True},
        "Mixtral": routing | {"num_local_experts": sizes.experts},
        "GptOss": windows | routing | {"num_local_experts": sizes.experts, "layer_types": in_turn},
        "Qwen3": {"head_dim": sizes.head + 16},
        "Qwen3Moe": qwen_experts | {"head_dim": sizes.head + 16},
        "Qwen2Moe": qwen_experts | {"shared_expert_intermediate_size": sizes.inner},
        "Glm4Moe": shared | {"head_dim": sizes.head + 16, "attention_bias": True, "partial_rotary_factor": 0.5},
        "DeepseekV3": shared | latent | {"num_nextn_predict_layers": 0, "rope_scaling": yarn},
    }
    usual = (sizes.layers, width, sizes.heads, sizes.key_heads, sizes.inner, sizes.words, 256)
    return estimates.decoder(family, *usual, fuse_rms_norm=False) | more.get(family, {})


# PaddleFormers trains these with PaddleFleet. It still has their classes in plain Paddle, which have the same parts.
IN_PLAIN_PADDLE = ("Qwen2", "Qwen3", "Qwen2Moe", "Qwen3Moe", "Glm4Moe")
if stack.FORMERS:
    RUNNING = ("Llama", "Ernie4_5", "Gemma3", "Phi3", "GptOss", "DeepseekV3", *IN_PLAIN_PADDLE)
elif stack.OLD_PADDLE:
    RUNNING = ("Mixtral",)
else:
    RUNNING = ("Llama", "Qwen2", "Mistral", "Gemma")
# The test device lacks a kernel that each of these needs.
ONLY_ON_A_CPU = ("Phi3", "GptOss", "Gemma", "DeepseekV3", "Glm4Moe", "Qwen2Moe", "Qwen3Moe", "Mixtral")


def error_by_parts(on_cpu, on_device, family, sizes, recompute=False):
    """By what share the estimate misses the real class's peak. The first two run a function in a fresh process."""
    if family in ONLY_ON_A_CPU:
        case = family, sizes, "fp32", recompute
        return on_cpu(by_parts, *case, "--device", "cpu") / on_cpu(real_peak, *case) - 1
    case = family, sizes, "bf16-O2-master-grad", recompute
    return on_cpu(by_parts, *case) / on_device(real_peak, *case) - 1


def by_parts(family, sizes, precision, recompute, *words):
    """The estimate's peak, for the test device unless `words` say otherwise."""
    import paddle

    from paddle_trainer.planning.estimate.parts import families

    if stack.FORMERS and family in IN_PLAIN_PADDLE:
        name = families.family_name(family)
        families.FAMILIES[name] = replace(families.FAMILIES[name], code=families.FORMERS)
    if "cpu" not in words:
        paddle.set_flags({"FLAGS_use_stride_kernel": False})
    arguments = _arguments(sizes, precision) | {"recompute": recompute}
    found = estimates.answer(config_of(family, sizes), "--by-parts", *words, arguments=arguments)
    assert found["method"] == "parts"
    return found["peak_bytes"]


def on_a_gpu(family, sizes, *words):
    """The method and the peak of an estimate with a GPU's kernels, which the test device does not have."""
    config = config_of(family, sizes) | {"fuse_rms_norm": True, "max_position_embeddings": 4096}
    shape = ("--batch-size", sizes.rows, "--seq-len", 2048, "--precision", "bfloat16", "--flash-attention")
    found = estimates.answer(config, *shape, *words)
    return found["method"], found["peak_bytes"]


def real_peak(family, sizes, precision, recompute):
    """Paddle's counter in a steady step of the real class."""
    config, arguments = config_of(family, sizes), _arguments(sizes, precision)
    if not stack.FORMERS:
        return estimates.real_peak(config, arguments | {"recompute": recompute}, _use_every_expert)
    _import_without_paddlefleet(family)
    return estimates.real_peak(config | (RECOMPUTED if recompute else {}), arguments, _use_every_expert)


def _use_every_expert(model):
    """An untrained router leaves some idle for two steps. In a real job, each soon has gradients and state."""
    for name, weight in model.named_parameters():
        if ".experts." in name and not weight.stop_gradient:
            (weight * 0).sum().backward()


def _arguments(sizes, precision):
    return PRECISIONS[precision] | {"per_device_train_batch_size": sizes.rows, "max_length": sizes.length}


def _import_without_paddlefleet(family):
    """These modules import PaddleFleet for other classes than the one that is wanted."""
    sys.modules["paddlefleet_ops"] = SimpleNamespace(is_deep_ep_available=lambda: False)
    sys.modules["paddleformers.transformers.gpt_provider"] = SimpleNamespace(
        GPTModelProvider=type("Provider", (), {"transform_rules": {}})
    )
    if family in IN_PLAIN_PADDLE:
        modeling = stack.upstream(f"transformers.{family.lower().replace('moe', '_moe')}.modeling")
        name = f"{family}ForCausalLM"
        setattr(stack.upstream("transformers"), name, getattr(modeling, f"{name}Deprecated"))
