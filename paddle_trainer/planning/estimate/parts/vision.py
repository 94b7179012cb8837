"""Counts the parameters of a vision tower and of its projector from a config. It needs no Paddle."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.files import ConfigError, must_be

# The keys of a whole config that are the tower's business, and so are not the decoder's.
VISION_KEYS = (
    *("vision_config", "vision_feature_layer", "vision_feature_select_strategy", "multimodal_projector_bias"),
    *("pixel_hidden_size", "spatial_conv_size", "temporal_conv_size", "use_temporal_conv", "resampler_fuse_rms_norm"),
    *("mm_tokens_per_image", "image_seq_length", "projector_hidden_act"),
)
_LARGEST_RATIO = 1000


@dataclass(frozen=True)
class _ConfigLevel:
    """One level of a config. Saved files leave out what equals the class's default, so every read names one."""

    values: Mapping[str, Any]
    prefix: str = ""

    def get(self, key: str, default: Any) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.refusal(key, tr("a whole number of 1 or more"))
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.refusal(key, tr("true or false"))
        return value

    def ratio(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < _LARGEST_RATIO:
            raise self.refusal(key, tr("a number between 0 and {most}", most=_LARGEST_RATIO))
        return value

    def count_of_layers(self, key: str, default: int) -> int:
        """Return how many layers a key names by their numbers."""
        value = self.values.get(key)
        if value is None:
            return default
        numbers = value if isinstance(value, list) else [value]
        if any(type(number) is not int for number in numbers):
            raise self.refusal(key, tr("the numbers of layers"))
        return len(numbers)

    def refusal(self, key: str, wanted: str) -> ConfigError:
        return must_be(self.prefix + key, wanted, self.values.get(key))


@dataclass(frozen=True)
class _Tower:
    """A vision transformer. In the table, a size is the class's default, and 0 means that there is no such part."""

    projector: Callable[
        ["_Tower", _ConfigLevel, _ConfigLevel], int
    ]  # given the whole config's keys, and its vision_config's
    depth: int
    width: int
    inner: int  # if 0, it is given as a ratio
    patch: int = 14
    channels: int = 3
    frames: int = 0  # of a video, in one patch
    image: int = 0  # the side of the picture for whose patches it has learned positions
    positions: int = 0  # learned positions, where their number is given instead
    fixed_vectors: int = 0  # those that no key tells of, such as a class token and its position
    merge: int = 0  # the side of the square of patches that become one token
    output: int = 0  # the width of those tokens
    outer_norms: int = 1  # before and after the blocks
    patch_bias: bool = True
    block_bias: bool = True
    qkv_bias: bool = True  # where it is off, "attention_bias" can turn it on
    norm_bias: bool = True
    gated: bool = False
    kind: str = ""  # where a config could name another tower, the "model_type" of this one
    keys: tuple[tuple[str, str], ...] = ()  # for the sizes whose keys are not those of _SIZE_KEYS

    @property
    def merged_width(self) -> int:
        return self.width * self.merge**2


def vision_parameters(values: Mapping[str, Any], text_width: int) -> int:
    """Count the tower and the projector of a whole config. Experts that read images are the decoder's."""
    config = _ConfigLevel(values)
    family = values.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ConfigError(
            tr('its "vision_config" is of a tower that is not known ("model_type": {family!r:.40})', family=family)
        )
    if not isinstance(values.get("vision_config"), Mapping):
        raise config.refusal("vision_config", tr("an object"))
    vision = _ConfigLevel(values["vision_config"], "vision_config.")
    tower = _with_sizes(replace(_FAMILIES[family], output=text_width), vision)
    body = _embedding(tower) + tower.depth * _block(tower) + tower.outer_norms * _norm(tower.width, tower.norm_bias)
    return body + tower.projector(tower, config, vision)


def _with_sizes(usual: _Tower, vision: _ConfigLevel) -> _Tower:
    if usual.kind and vision.get("model_type", usual.kind) != usual.kind:
        raise vision.refusal("model_type", repr(usual.kind))
    sizes: dict[str, Any] = {}
    for name, key in (_SIZE_KEYS | dict(usual.keys)).items():
        if getattr(usual, name):
            sizes[name] = vision.size(key, getattr(usual, name))
    if not usual.inner:
        sizes["inner"] = int(vision.size("embed_dim", usual.width) * vision.ratio("mlp_ratio", 4))
    return replace(usual, **sizes, qkv_bias=usual.qkv_bias or vision.flag("attention_bias", False))


def _linear(inputs: int, outputs: int, bias: bool = True) -> int:
    return inputs * outputs + (outputs if bias else 0)


def _norm(width: int, bias: bool = True) -> int:
    return 2 * width if bias else width


def _mlp(inputs: int, inner: int, outputs: int, bias: bool = True, gated: bool = False) -> int:
    return (2 if gated else 1) * _linear(inputs, inner, bias) + _linear(inner, outputs, bias)


def _embedding(tower: _Tower) -> int:
    pixels = tower.channels * max(tower.frames, 1) * tower.patch**2
    vectors = (tower.image // tower.patch) ** 2 + tower.positions + tower.fixed_vectors
    return _linear(pixels, tower.width, tower.patch_bias) + vectors * tower.width


def _block(tower: _Tower) -> int:
    width = tower.width
    attention = _linear(width, 3 * width, tower.qkv_bias) + _linear(width, width, tower.block_bias)
    mlp = _mlp(width, tower.inner, width, tower.block_bias, tower.gated)
    return attention + mlp + 2 * _norm(width, tower.norm_bias)


def _merger(tower: _Tower, config: _ConfigLevel, vision: _ConfigLevel) -> int:
    """A norm of each patch, and an MLP over each square of them."""
    return _norm(tower.width, tower.norm_bias) + _mlp(tower.merged_width, tower.merged_width, tower.output)


def _stacked_mergers(tower: _Tower, config: _ConfigLevel, vision: _ConfigLevel) -> int:
    """Some blocks on the way have mergers too, whose norm is of the whole square."""
    each = _norm(tower.merged_width) + _mlp(tower.merged_width, tower.merged_width, tower.output)
    return _merger(tower, config, vision) + vision.count_of_layers("deepstack_visual_indexes", 3) * each


def _gated_merger(tower: _Tower, config: _ConfigLevel, vision: _ConfigLevel) -> int:
    """A convolution over each square, then a projection and a gated MLP at the text's width."""
    width, inner = tower.output, vision.size("intermediate_size", 13696)
    projection = _linear(width, width, bias=False) + _norm(width)
    return _linear(tower.merged_width, width) + projection + _mlp(width, inner, width, bias=False, gated=True)


def _resampler(tower: _Tower, config: _ConfigLevel, vision: _ConfigLevel) -> int:
    """An MLP over each square of patches, one over the squares of neighbouring frames, and a projection."""
    width = tower.width * config.size("spatial_conv_size", tower.merge or 2) ** 2
    count = _mlp(width, width, width) + _norm(width)
    if config.flag("use_temporal_conv", True):
        frames = config.size("temporal_conv_size", vision.size("temporal_merge_size", 2))
        count += _mlp(frames * width, width, width) + _norm(width)
    return count + _linear(width, tower.output) + _norm(tower.output, bias=False)


def _normed_projection(tower: _Tower, config: _ConfigLevel, vision: _ConfigLevel) -> int:
    """A norm and a matrix. Unless it is told not to, SigLIP also builds its pooling head, which nothing calls."""
    count = _norm(tower.width, bias=False) + _linear(tower.width, tower.output, bias=False)
    if vision.flag("vision_use_head", True):
        count += tower.width + _block(tower) - _norm(tower.width)  # a query, and a block with one norm
    return count


def _feature_mlp(tower: _Tower, config: _ConfigLevel, vision: _ConfigLevel) -> int:
    """An MLP over the outputs of the chosen blocks, side by side."""
    inputs = tower.width * config.count_of_layers("vision_feature_layer", 1)
    return _mlp(inputs, tower.output, tower.output, config.flag("multimodal_projector_bias", True))


_SIZE_KEYS = {
    "depth": "depth",
    "width": "hidden_size",
    "inner": "intermediate_size",
    "patch": "patch_size",
    "channels": "in_channels",
    "frames": "temporal_patch_size",
    "image": "image_size",
    "positions": "num_position_embeddings",
    "merge": "spatial_merge_size",
    "output": "out_hidden_size",  # the text's width, if it is not given
}
_CLIP_KEYS = (("depth", "num_hidden_layers"), ("channels", "num_channels"))
_QWEN2_KEYS = (("width", "embed_dim"), ("output", "hidden_size"))
_GLM_KEYS = (("inner", "out_hidden_size"),)  # its "intermediate_size" is the merger's

_CLIP = _Tower(_feature_mlp, 12, 768, 3072, image=224, keys=_CLIP_KEYS)
_QWEN = _Tower(_merger, 32, 1280, 0, frames=2, merge=2, outer_norms=0, patch_bias=False)
_QWEN3 = _Tower(_stacked_mergers, 27, 1152, 4304, patch=16, frames=2, positions=2304, merge=2, outer_norms=0)
_GLM = _Tower(_gated_merger, 24, 1536, 4096, frames=2, image=336, merge=2, outer_norms=2, keys=_GLM_KEYS)
_GLM = replace(_GLM, gated=True, block_bias=False, qkv_bias=False, norm_bias=False)

# By the whole config's "model_type".
_FAMILIES = {
    "gemma3": replace(_CLIP, projector=_normed_projection, patch=16, kind="siglip_vision_model"),
    "llava": replace(_CLIP, patch=32, fixed_vectors=2, outer_norms=2, patch_bias=False, kind="clip_vision_model"),
    # Its published file also holds SigLIP's pooling head, which PaddleFormers does not build.
    "paddleocr_vl": replace(_CLIP, projector=_merger, merge=2, fixed_vectors=32768),
    "qwen2_vl": replace(_QWEN, keys=_QWEN2_KEYS),
    "qwen2_5_vl": replace(_QWEN, width=3584, inner=3420, gated=True, norm_bias=False),
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "ernie4_5_moe_vl": _Tower(_resampler, 32, 1280, 0, patch_bias=False),
    "ernie4_5_vl_moe": _Tower(_resampler, 32, 1280, 5120, merge=2, patch_bias=False),  # as Transformers saves it
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
}
