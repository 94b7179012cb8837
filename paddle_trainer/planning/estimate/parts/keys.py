"""Hands out a config's values to the description of a decoder, and refuses a key that nothing has asked for.

A key that adds a part would make the answer one for another model. Nothing tells such a key from the others, so every
key must be read, be off, or be known to change no tensor's size.
"""

import re
from collections.abc import Mapping
from typing import Any

from paddle_trainer.language import tr
from paddle_trainer.planning.estimate.files import ConfigError, must_be, with_advice

_HARMLESS_PATTERNS = (
    # What the file is, who saved it, and how the model generates.
    r"_.*|architectures|model_type|auto_map|name_or_path|.*_version|.*\.js_config|unsloth_.*|is_llama_config|.*_class",
    r"use_cache|cache_implementation|return_dict|max_length|do_sample|temperature|top_[kp]|save_to_hf|prefix",
    r".*_(token|patch)_(id|ids|index)|ignored?_index|fd_fallback|perform_initialization|pretraining_tp|ep_size",
    # Numbers that values are multiplied by, or added to.
    r".*(eps|epsilon|_coef|_coeff|_alpha|_lambda|_multiplier|_scalar|_scale|_scaling|scaling_factor|_rate|_min)",
    r".*initializer.*|.*init_(method|std).*|.*_(loss|loss_factor)|seq_aux",
    # Positions, and which of them attention sees.
    r"rope_.*|initial_context_length|.*_rope_(layers?|layer_interval|theta)|.*position_embeddings|max_seq(uence)?_length|seq_length",
    r"max_window_layers|sliding_window_pattern|freq_allocation|use_3d_rope|compression_ratio|use_global_causal_attn",
    # How a router chooses.
    r"n_group|topk_(group|method)|norm_topk_prob|scoring_func|sinkhorn_.*|moe_(gate|gate_act|group|world_size|rank)",
    r"moe_(router|token|use_fusion|deep|deepep|ep|shared_expert_overlap|multimodal|group_|all_to_all|reverse).*",
    r"moe_(use_hard_gate|dense_experts_token_type_id|capacity|expert_capacity_factor|fuse_experts)|experts_per_token",
    # How the run that saved the file was laid out, and kernels that keep the same tensors.
    r".*_parallel_(size|degree|output|rank)|(pp|cp)_.*|recompute_.*|.*_recompute.*|fp8_wgrad|fa_version",
    r"use_(sparse_)?flash_att.*|attn_implementation|use_rmsnorm|use_fast_ln|fuse_(ln|linear|attn_ffn|gate_detach_matmul|softmax_mask)",
    r"dsa_indexer_loss_coeff|mtp_loss_.*|(embd|attn)_pdrop|fuse_rope|weight_share_add_bias|(token_balance|loss_subbatch)_.*|fp32_residual_connection|using_.*",
)
_HARMLESS = re.compile("|".join(_HARMLESS_PATTERNS))
# Upstream writes these into the configs that it saves. Any other value is another model.
_USUAL = {
    "gated_linear_unit": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "softmax_type": "vanilla",
    "num_labels": 2,
}


class UnknownKeyError(ConfigError):
    """No part accounts for a key, which may change the model's shape."""

    def __init__(self, name: str, value: Any) -> None:
        self.cause = tr(
            "its key {name!r:.60}, set to {value!r:.60}, is not understood and may change the model's shape",
            name=name,
            value=value,
        )
        super().__init__(with_advice(self.cause, tr("If it does not, take it out of a copy of the config")))


class Keys:
    """A config over its family's defaults. Where a method takes several names, they are synonyms."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values = {**defaults, **values}
        self._passed_over: set[str] = set()
        self.read: dict[str, Any] = {}

    def value(self, *names: str) -> Any:
        """Return the first value that is given, or None."""
        given = {name: self._values[name] for name in names if self._values.get(name) is not None}
        self.read |= given
        return next(iter(given.values()), None)

    def count(self, *names: str, default: int = 0) -> int:
        return int(self._checked(names, int, tr("a whole number"), default))

    def size(self, *names: str) -> int:
        """Return a count that must be there."""
        size = self.count(*names)
        if size < 1:
            raise ConfigError(tr('it has no "{key}"', key=names[0]))
        return size

    def number(self, *names: str, default: float = 0) -> float:
        return float(self._checked(names, int | float, tr("a number"), default))

    def switch(self, *names: str, default: bool = False) -> bool:
        return bool(self._checked(names, int, tr("true or false"), default))

    def listed(self, name: str) -> list[Any]:
        return list(self._checked((name,), list, tr("a list"), []))

    def pass_over(self, *names: str) -> None:
        """Accept keys that change nothing in this model."""
        self._passed_over.update(names)

    def refuse_unread(self) -> None:
        for name, value in self._values.items():
            is_off = not value or value == -1 or value == _USUAL.get(name)
            if not (is_off or name in self.read or name in self._passed_over or _HARMLESS.fullmatch(name)):
                raise UnknownKeyError(name, value)

    def _checked(self, names: tuple[str, ...], kind: Any, wanted: str, default: Any) -> Any:
        value = self.value(*names)
        if value is None:
            return default
        if not isinstance(value, kind):
            name = next(name for name in names if name in self.read)
            raise must_be(name, wanted, value)
        return value
