"""Reads a model's configuration as people save it. It needs no Paddle, so a bad file is refused at once."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paddle_trainer.language import Phrase, tr
from paddle_trainer.planning.estimate.files import ConfigError, must_be
from paddle_trainer.planning.estimate.parts.families import FAMILIES, family_name
from paddle_trainer.planning.estimate.text_model import text_model_of

_MOST_LAYERS = 1000
_LARGEST_SIZE = 1 << 31

# The keys that give a model its shape, by what they mean.
SHAPE_KEYS = {
    "depth": (
        *("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
        *("num_encoder_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"),
    ),
    "width": ("hidden_size", "d_model", "n_embd", "n_embed", "dim"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "heads": (
        *("num_attention_heads", "num_heads", "n_head", "n_heads"),
        *("encoder_attention_heads", "decoder_attention_heads"),
    ),
    "key_value_heads": ("num_key_value_heads", "multi_query_group_num", "num_kv_heads"),
    "head_size": ("head_dim", "d_kv", "kv_channels"),
    "latent_head_size": ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    "inner_width": (
        *("intermediate_size", "n_inner", "d_ff", "ffn_hidden_size", "ffn_dim", "hidden_dim", "inner_hidden_size"),
        *("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "shared_expert_intermediate_size"),
    ),
    "other_width": ("embedding_size", "word_embed_proj_dim", "q_lora_rank", "kv_lora_rank"),
    "positions": ("max_position_embeddings", "n_positions", "seq_length", "max_sequence_length"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "experts_for_a_token": ("num_experts_per_tok", "moe_k"),
}
ROLES = {key: role for role, keys in SHAPE_KEYS.items() for key in keys}
_DERIVED_IF_NULL = ROLES.keys() - {"q_lora_rank", "n_routed_experts"}  # for these two, null means that there are none
_GIVEN_ONCE = {
    "width": Phrase("the width"),
    "heads": Phrase("the heads"),
    "key_value_heads": Phrase("the key-value heads"),
    "head_size": Phrase("the head size"),
}
# How the run that saved the file was laid out, which says nothing about this one.
_OF_THE_SAVED_RUN = (
    *("tensor_parallel_degree", "pipeline_parallel_degree", "sep_parallel_degree", "context_parallel_degree"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pp_degree"),
    *("sequence_parallel", "recompute", "use_recompute"),
)
_OF_NO_USE = ("tensor_parallel_rank", "torch_dtype", "dtype", "id2label", "label2id", "num_classes")


@dataclass(frozen=True, eq=False)
class ModelConfig:
    values: dict[str, Any]
    architecture: str
    notes: tuple[str, ...] = ()
    dtype: str | None = None  # in which the weights were saved
    family: str | None = None  # among `FAMILIES`, if it is a decoder that can be put together from its parts
    vision_parameters: int = 0  # `values` are then those of the text model alone

    @property
    def depth(self) -> int:
        return max(sizes_of(self.values, "depth"))

    def with_notes(self, *notes: str) -> "ModelConfig":
        return replace(self, notes=(*self.notes, *notes))


def sizes_of(values: Mapping[str, Any], role: str) -> list[int]:
    """List the sizes that a config gives for one of the roles in `SHAPE_KEYS`."""
    return [values[key] for key in SHAPE_KEYS[role] if values.get(key)]


def size_of(values: Mapping[str, Any], role: str, default: int = 0) -> int:
    """Return the first of `sizes_of`, or the default."""
    return next(iter(sizes_of(values, role)), default)


def read_config(saved: dict[str, Any], architecture: str | None = None) -> ModelConfig:
    """Check what a config file holds, and bring it into one form."""
    text_model = text_model_of(_flattened(saved))
    values = text_model.values
    values = {key: value for key, value in values.items() if value is not None or key not in _DERIVED_IF_NULL}
    _count_labels(values)
    for key in values.keys() & {*ROLES, "num_labels"}:
        if values[key] is not None:
            values[key] = whole(key, values[key])
    _check(values)
    if "n_embd" in values and not sizes_of(values, "inner_width"):  # GPT-2's rule
        values["n_inner"] = 4 * values["n_embd"]
    if "decoder_start_token_id" in values:  # PaddleNLP's T5 knows it by the other name
        values.setdefault("bos_token_id", values["decoder_start_token_id"])
    dtype = values.get("dtype") or values.get("torch_dtype")
    if not isinstance(dtype, str):
        dtype = None
    kept = {key: value for key, value in values.items() if key not in (*_OF_THE_SAVED_RUN, *_OF_NO_USE)}
    name = architecture or _architecture(values)
    family = _family(name) or (text_model.family if not architecture else None)
    return ModelConfig(kept, name, tuple(_notes(values, architecture)), dtype, family, text_model.vision_parameters)


def whole(key: str, value: object) -> int:
    """Return a key's value as a count, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1 <= value < _LARGEST_SIZE or value % 1:
        raise must_be(key, tr("a whole number of 1 or more"), value)
    return int(value)


def _flattened(values: dict[str, Any]) -> dict[str, Any]:
    """PaddleNLP's older files have the body's settings in `init_args`, and the class in `init_class`."""
    flat = {key: value for key, value in values.items() if key not in ("init_args", "init_class")}
    if "init_class" in values:
        flat.setdefault("architectures", [values["init_class"]])
    if isinstance(values.get("init_args"), list):
        for inner in values["init_args"]:
            if isinstance(inner, dict):
                flat = _flattened(inner) | flat
    return flat


def _count_labels(values: dict[str, Any]) -> None:
    count = values.pop("num_labels", None) or values.get("num_classes")
    if not count and isinstance(values.get("id2label"), dict):
        count = len(values["id2label"])
    if count:
        values["num_labels"] = count


def _check(values: dict[str, Any]) -> None:
    # A library would fill these in from its defaults, and the answer would be for some other model.
    for role in ("depth", "width", "vocabulary"):
        if not sizes_of(values, role):
            raise ConfigError(tr('it has no "{key}", so it does not describe a text model', key=SHAPE_KEYS[role][0]))
    for role, name in _GIVEN_ONCE.items():
        if len(set(sizes_of(values, role))) > 1:
            given = ", ".join(f'"{key}": {values[key]}' for key in SHAPE_KEYS[role] if key in values)
            raise ConfigError(tr("it gives {name} in more than one way ({given})", name=name, given=given))
    depth = max(sizes_of(values, "depth"))
    if depth > _MOST_LAYERS:
        raise ConfigError(
            tr("it has {depth:,} layers, and the limit is {most_layers:,}", depth=depth, most_layers=_MOST_LAYERS)
        )
    if values.get("tie_word_embeddings") not in (None, True, False):
        raise must_be("tie_word_embeddings", tr("true or false"), values["tie_word_embeddings"])


def _architecture(values: dict[str, Any]) -> str:
    name = values.get("architectures")
    if isinstance(name, list) and name:
        name = name[0]
    if not isinstance(name, str):
        raise ConfigError(tr('it has no "architectures". Name the class with --architecture, such as LlamaForCausalLM'))
    if name == "ChatGLMModel" and "padded_vocab_size" in values:  # the second generation kept the first one's name
        return "ChatGLMv2ForCausalLM"
    return name.strip().removesuffix("Pipe")


def _family(architecture: str) -> str | None:
    is_language_model = architecture.endswith(("ForCausalLM", "ForConditionalGeneration", "Model"))
    if is_language_model and family_name(architecture) in FAMILIES:
        return family_name(architecture)
    return None


def _notes(values: Mapping[str, Any], architecture: str | None) -> Iterator[str]:
    for key in _OF_THE_SAVED_RUN:
        value = values.get(key)
        if value is True or value not in (None, 0, 1, -1):
            yield tr(
                '"{key}": {value:.20} is of the run that saved the config, and changes nothing here.',
                key=key,
                value=json.dumps(value),
            )
    family = values.get("model_type")
    if architecture and isinstance(family, str):  # two families can differ in layers that no key tells of
        prefix = _letters_and_digits(family).replace("gpt2", "gpt")
        if not _letters_and_digits(architecture).startswith(prefix):
            yield tr(
                "The config is of a {family!r:.40} model. The layers counted are {architecture}'s, which may differ.",
                family=family,
                architecture=architecture,
            )


def _letters_and_digits(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
