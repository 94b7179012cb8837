"""Lists which of Paddle's and upstream's layers treat the samples of a batch independently.

Upstream's are listed by family, and one that is not listed is not split. tests/fitting/test_families.py decides the
list: it runs each family on a batch whole and in parts, and compares the outputs and the gradients.
"""

import functools
import re
from collections.abc import Iterable

from paddle_trainer.compat.layer_state import setting_of, uses_batch_statistics
from paddle_trainer.language import tr
from paddle_trainer.protocols import PaddleLayer

INDEPENDENT = {
    "paddlenlp": (
        "albert", "bart", "bert", "blenderbot", "blenderbot_small", "bloom", "chatglm", "chatglm_v2", "codegen",
        "convbert", "ctrl", "deberta", "deberta_v2", "distilbert", "electra", "ernie", "ernie_code", "ernie_ctm",
        "ernie_gram", "ernie_m", "gemma", "gpt", "gptj", "llama", "mbart", "megatronbert", "mistral", "mobilebert",
        "mpnet", "mt5", "nezha", "opt", "pegasus", "ppminilm", "qwen", "qwen2", "roberta", "roformer", "roformerv2",
        "rw", "skep", "squeezebert", "t5", "tinybert", "xlm_roberta",
    ),
    "paddleformers": ("ernie4_5", "gemma3_text", "llama", "phi3", "qwen2", "qwen3"),
}  # fmt: skip
# What the families and their adapters are built from. Quantised layers are not here: some scale by the whole batch.
_SHARED = re.compile(
    r"peft\.(lora\.lora|lokr\.lokr|vera\.vera|prefix\.prefix)_(layers|model)|"
    r"layers\.linear|nn\.(criterion\.interface|lm_head|mlp|norm)|"
    r"transformers\.(activations|linear_utils|model_utils|modeling_rope_utils|(sequence|tensor)_parallel_utils)"
)
# Routers balance their load over the batch, observers take its range, and ERNIE-Health contrasts its samples.
_MIXING = re.compile(r"moe|expert|spectralnorm|erniehealth|paddle\.(nn\.quant|quantization)\b", re.IGNORECASE)
# Settings that turn a layer to the axis of samples.
_AXES = ("axis", "start_axis")
_SWITCHES = ("time_major", "scale_grad_by_freq", "use_SSTIA")
# These rotary embeddings take their frequencies from the batch's highest position, and these losses compare samples.
_VARIANTS = {"rope_type": re.compile("dynamic|longrope"), "loss_type": re.compile("dpo|kto")}


def mixing_among(layers: Iterable[PaddleLayer], *, training: bool) -> str | None:
    """Name the first of these layers that may let one sample affect another, if there is one."""
    for layer in layers:
        name = type(layer).__name__
        if uses_batch_statistics(layer, training=training):
            return tr("{name} normalises over the samples of the batch", name=name)
        if not _is_independent(type(layer)) or _works_across_samples(layer):
            return tr("{name} is not known to treat samples independently", name=name)
    return None


@functools.cache
def _is_independent(kind: type) -> bool:
    """Tell whether a class of layers is Paddle's, or belongs to a listed family."""
    package, _, module = kind.__module__.partition(".")
    if _MIXING.search(f"{kind.__module__}.{kind.__name__}"):
        return False
    if package not in INDEPENDENT:
        return package == "paddle"
    families = tuple(f"transformers.{family}." for family in INDEPENDENT[package])
    return module.startswith(families) or bool(_SHARED.match(module))


def _works_across_samples(layer: PaddleLayer) -> bool:
    for name in _AXES:
        axis = setting_of(layer, name)
        if isinstance(axis, int) and (axis == 0 or axis < -1):
            return True
    if any(setting_of(layer, name) is True for name in _SWITCHES):
        return True
    settings = vars(layer)
    return any(variant.search(str(settings[name])) for name, variant in _VARIANTS.items() if name in settings)
