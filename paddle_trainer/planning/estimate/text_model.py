"""Takes the text model out of the config of a vision-language model, and counts the parameters that are left."""

from typing import Any, NamedTuple

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.parts.families import FAMILIES, family_name
from paddle_trainer.planning.estimate.parts.keys import Keys
from paddle_trainer.planning.estimate.parts.vision import VISION_KEYS, vision_parameters

_NESTED = ("text_config", "llm_config")
_KNOWN_CONFIGS = (*_NESTED, "vision_config", "quantization_config", "dpo_config")
_OF_THE_WHOLE = ("architectures", "quantization_config", "dtype", "torch_dtype")
# ERNIE has experts for text and experts for images, and gives each of these for both.
_FOR_EACH_MODALITY = ("moe_num_experts", "moe_intermediate_size", "moe_layer_start_index", "moe_layer_end_index")


class TextModel(NamedTuple):
    values: dict[str, Any]
    family: str | None = None
    vision_parameters: int = 0


def text_model_of(values: dict[str, Any]) -> TextModel:
    """Return the values as they are if they are of a model for text alone."""
    nested = [values[key] for key in _NESTED if isinstance(values.get(key), dict)]
    if not (nested or values.get("vision_config")):
        return TextModel(values)
    for key, value in values.items():
        if key.endswith("_config") and isinstance(value, dict) and key not in _KNOWN_CONFIGS and key.isidentifier():
            raise ConfigError(tr("it has a part that is not understood, {key!r:.60}", key=key))
    if nested:
        text = _nested_text(values, nested[0])
    else:
        text = {key: value for key, value in values.items() if key not in VISION_KEYS}
    family = _family(values, text)
    # A library saves only the keys of a nested config that differ from its family's defaults.
    text = {key: size for key, size in FAMILIES[family].defaults.items() if type(size) is int} | text
    for_images = _take_image_experts(text)
    if values.get("vision_config"):
        for_images += vision_parameters(values, Keys(text, {}).size("hidden_size"))
    return TextModel(text, family, for_images)


def _nested_text(whole: dict[str, Any], text: dict[str, Any]) -> dict[str, Any]:
    tying = {key: value for key, value in whole.items() if key == "tie_word_embeddings" and value is not None}
    return tying | text | {key: whole[key] for key in _OF_THE_WHOLE if whole.get(key)}


def _family(whole: dict[str, Any], text: dict[str, Any]) -> str:
    for values in (whole, text):
        name = family_name(str(values.get("model_type")))
        if name in FAMILIES:
            return name
    raise ConfigError(
        tr(
            'its text model has the "model_type" {model_type!r:.40}, whose parts are not known',
            model_type=text.get("model_type"),
        )
    )


def _take_image_experts(text: dict[str, Any]) -> int:
    """Leave only the text's experts in the config, and return the parameters of the others."""
    if not isinstance(text.get("moe_num_experts"), list):
        return 0
    of_images = dict(text)
    for key in _FOR_EACH_MODALITY:
        if isinstance(text.get(key), list):
            if len(text[key]) != 2:
                raise ConfigError(
                    tr(
                        '"{key}" must have one value for text and one for images, not {value!r:.40}',
                        key=key,
                        value=text[key],
                    )
                )
            text[key], of_images[key] = text[key]
    keys = Keys(of_images, {})
    depth, width = keys.size("num_hidden_layers"), keys.size("hidden_size")
    layers = range(
        keys.count("moe_layer_start_index"), min(keys.count("moe_layer_end_index", default=depth) + 1, depth)
    )
    one_expert = 3 * width * keys.size("moe_intermediate_size") + width + 1  # with its column and bias in the router
    return len(layers) * keys.size("moe_num_experts") * one_expert
