"""Reads a model's config.json. It needs no Paddle, so a bad file is refused at once."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_trainer.units import MIB, format_bytes

_LARGEST_FILE = 16 * MIB
_MOST_LAYERS = 1000
_DEPTHS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "num_encoder_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
)
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
_POSITIONS = ("max_position_embeddings", "n_positions")
_SIZES = (*_DEPTHS, *_WIDTHS, *_POSITIONS, "vocab_size", "intermediate_size", "num_attention_heads")


class ConfigError(ValueError):
    """The configuration cannot be used. The message names the cause."""


@dataclass(frozen=True)
class ModelConfig:
    values: dict[str, Any]
    architecture: str
    depth: int

    @property
    def most_positions(self) -> int | None:
        return next((self.values[key] for key in _POSITIONS if self.values.get(key)), None)

    def with_depth(self, depth: int) -> dict[str, Any]:
        """For training in float32."""
        values = {key: value for key, value in self.values.items() if key != "torch_dtype"}
        values |= {key: depth for key in _DEPTHS if values.get(key)}
        if isinstance(values.get("layer_types"), list):
            values["layer_types"] = values["layer_types"][:depth]
        if "decoder_start_token_id" in values:  # PaddleNLP's T5 knows it by the other name
            values.setdefault("bos_token_id", values["decoder_start_token_id"])
        return values | {"dtype": "float32", "use_cache": False}


def read_config(path: Path, architecture: str | None = None) -> ModelConfig:
    """`path` is a local file, or a folder with a config.json. It is never looked up anywhere else."""
    values = _load(path / "config.json" if path.is_dir() else path)
    for key in _SIZES:
        if values.get(key) is not None and (type(values[key]) is not int or values[key] < 1):
            raise ConfigError(f'"{key}" must be a whole number of 1 or more, not {values[key]!r:.40}')
    # A library would fill these in from its defaults, and the answer would be for some other model.
    for keys in (_DEPTHS, _WIDTHS, ("vocab_size",)):
        if not any(values.get(key) for key in keys):
            raise ConfigError(f'it has no "{keys[0]}", so it does not describe a text model')
    if _is_quantized(values.get("quantization_config")):
        raise ConfigError('it has a "quantization_config", and quantized weights cannot be probed')
    return ModelConfig(values, architecture or _architecture(values), _depth(values))


def _load(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        hint = ". Give a local config.json, or a folder with one" if isinstance(error, FileNotFoundError) else ""
        raise ConfigError(f"cannot open {str(file)!r}: {error.strerror}{hint}") from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"it is larger than {format_bytes(_LARGEST_FILE)}, so it is no configuration")
    try:
        # Only free text, which has no bearing on memory, can be in some other encoding.
        values = json.loads(content.decode(json.detect_encoding(content), errors="replace"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not JSON ({error})") from None
    if not isinstance(values, dict):
        raise ConfigError("it is JSON, but not an object")
    return values


def _is_quantized(settings: object) -> bool:
    return isinstance(settings, dict) and bool(settings.get("quant_method") or settings.get("weight_quantize_algo"))


def _architecture(values: dict[str, Any]) -> str:
    names = values.get("architectures")
    name = names[0] if isinstance(names, list) and names else names
    if not isinstance(name, str):
        raise ConfigError('it has no "architectures". Name the class with --architecture, such as LlamaForCausalLM')
    return name.strip()


def _depth(values: dict[str, Any]) -> int:
    depths = {key: values[key] for key in _DEPTHS if values.get(key)}
    depth: int = max(depths.values())
    if min(depths.values()) != depth:
        raise ConfigError(f"its stacks differ in depth ({depths}), and only one depth can be extrapolated")
    if depth > _MOST_LAYERS:
        raise ConfigError(f"it has {depth:,} layers, and the limit is {_MOST_LAYERS:,}")
    return depth
