"""The count of a vision tower, against published totals and against the classes that PaddleFormers builds."""

import importlib
import math
import re

import pytest

from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.parts.vision import vision_parameters
from tests.planning.published_models import TODAY
from tests.support import stack


def whole(family, tower, **more):
    return {"model_type": family, "vision_config": tower} | more


def changed(name, **tower):
    config = TODAY[name].config
    return config | {"vision_config": config["vision_config"] | tower}


def clip(layers, width, inner, image, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "image_size": image}
    return sizes | {"patch_size": 14} | more


LLAVA = whole("llava", clip(24, 1024, 4096, 336, model_type="clip_vision_model"), vision_feature_layer=-2)
SIGLIP_HEAD = 15_238_352


@pytest.mark.parametrize("name", [name for name, model in TODAY.items() if model.vision])
def test_todays_towers(name):
    config = TODAY[name].config
    assert vision_parameters(config, config.get("text_config", config)["hidden_size"]) == TODAY[name].vision


# Each is the hub's total, less that of the text model which it was made from.
@pytest.mark.parametrize(
    ("config", "width", "count"),
    [
        pytest.param(LLAVA, 4096, 7_063_427_072 - (6_738_415_616 + 2 * 64 * 4096), id="LLaVA-1.5-7B, 64 more words"),
        pytest.param(whole("glm4v", {}), 4096, 10_292_777_472 - 9_400_279_040, id="GLM-4.1V-9B, all defaults"),
        pytest.param(
            whole("paddleocr_vl", clip(27, 1152, 4304, 384, temporal_patch_size=2)),
            1024,
            958_588_736 - (360_748_032 + 103_424 * 1024) - SIGLIP_HEAD,
            id="PaddleOCR-VL, untied",
        ),
        pytest.param(
            whole("qwen2_vl", {"in_chans": 3, "model_type": "qwen2_vl", "spatial_patch_size": 14}),
            3584,
            8_291_375_616 - 7_615_616_512,
            id="Qwen2-VL-7B, saved without its defaults",
        ),
        pytest.param(whole("ernie4_5_vl_moe", {}), 2560, 774_658_560, id="ERNIE-4.5-VL, as Transformers saves it"),
    ],
)
def test_other_published_towers(config, width, count):
    assert vision_parameters(config, width) == count


def test_keys_that_add_a_part():
    assert vision_parameters(changed("Gemma-3-4B", vision_use_head=None), 2560) == 419_816_304 + SIGLIP_HEAD
    biased, plain = whole("glm4v_moe", {"attention_bias": True}), whole("glm4v_moe", {})
    assert vision_parameters(biased, 4096) - vision_parameters(plain, 4096) == 24 * 3 * 1536
    wider = LLAVA | {"vision_feature_layer": [-2, -5], "multimodal_projector_bias": False}
    assert vision_parameters(wider, 4096) - vision_parameters(LLAVA, 4096) == 1024 * 4096 - 2 * 4096


# Sizes that are no class's defaults. The classes of GLM and PaddleOCR need PaddleFleet and Triton to be imported.
QWEN = {"depth": 3, "hidden_size": 48, "intermediate_size": 100, "num_heads": 2, "out_hidden_size": 72}
QWEN |= {"patch_size": 6, "in_channels": 4, "temporal_patch_size": 5, "spatial_merge_size": 3}
QWEN3 = QWEN | {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 1]}
ERNIE = QWEN | {"embed_dim": 48, "mlp_ratio": 2.5}
RESAMPLER = {"pixel_hidden_size": 48, "spatial_conv_size": 3, "temporal_conv_size": 4}
ODD_TOWERS = [
    whole("qwen2_5_vl", QWEN),
    whole("qwen3_vl", QWEN3),
    whole("qwen3_vl", QWEN3 | {"deepstack_visual_indexes": []}),
    whole("ernie4_5_moe_vl", ERNIE, **RESAMPLER),
    whole("ernie4_5_moe_vl", ERNIE, **RESAMPLER, use_temporal_conv=False),
]


def real_layers(values, text_width):
    family = values["model_type"]

    def named(module, name):
        return getattr(importlib.import_module(f"paddleformers.transformers.{family}.{module}"), name)

    if family == "ernie4_5_moe_vl":
        config = named("model.configuration", "Ernie4_5_VLMoeConfig")(**values | {"hidden_size": text_width})
        sizes = (config.vision_config.hidden_size, text_width, config.spatial_conv_size, config.temporal_conv_size)
        resampler = named("model.modeling_moe_vl", "VariableResolutionResamplerModel")(*sizes, config)
        return [named("model.dfnrope.modeling", "DFNRopeVisionTransformerPretrainedModel")(config), resampler]
    config_name, tower_name = {
        "qwen2_5_vl": ("Qwen2_5_VLVisionConfig", "Qwen2_5_VisionTransformerPretrainedModel"),
        "qwen3_vl": ("Qwen3VLVisionConfig", "Qwen3VLVisionModel"),
    }[family]
    return [named("modeling", tower_name)(named("configuration", config_name)(**values["vision_config"]))]


def real_counts(cases):
    import paddle

    counts = []
    for values, text_width in cases:
        with paddle.LazyGuard():
            layers = real_layers(values, text_width)
        counts.append(sum(math.prod(weight.shape) for layer in layers for weight in layer.parameters()))
    return counts


@pytest.mark.skipif(not stack.FORMERS, reason="needs PaddleFormers")
def test_against_the_real_classes(isolated):
    cases = [(config, 72) for config in ODD_TOWERS]
    cases += [(TODAY["Qwen2.5-VL-7B"].config, 3584), (TODAY["ERNIE-4.5-VL-28B-A3B-Paddle"].config, 2560)]
    assert [vision_parameters(*case) for case in cases] == isolated(real_counts, cases)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (whole("mllama", {}), "\"model_type\": 'mllama'"),
        ({"vision_config": {}}, '"model_type": None'),
        (whole(["llava"], {}), '"model_type"'),
        (whole("llava", {"model_type": "pixtral"}), '"vision_config.model_type"'),
        (whole("gemma3", None), '"vision_config"'),
        (whole("gemma3", "siglip"), '"vision_config"'),
        (changed("Gemma-3-4B", patch_size=0), '"vision_config.patch_size"'),
        (changed("Gemma-3-4B", vision_use_head="no"), '"vision_config.vision_use_head"'),
        (changed("Qwen2.5-VL-7B", depth="32"), '"vision_config.depth"'),
        (changed("Qwen2-VL-7B", mlp_ratio=float("nan")), '"vision_config.mlp_ratio"'),
        (changed("Qwen3-VL-8B", deepstack_visual_indexes="8,16"), '"vision_config.deepstack_visual_indexes"'),
        (TODAY["ERNIE-4.5-VL-28B-A3B-PT"].config | {"spatial_conv_size": -2}, '"spatial_conv_size"'),
    ],
)
def test_a_refusal_names_the_key(config, named):
    with pytest.raises(ConfigError, match=re.escape(named)):
        vision_parameters(config, 1024)
