"""Builds models with whichever of PaddleNLP and PaddleFormers is installed. Nothing here looks a name up online."""

import difflib
import re
from typing import Any

from paddle_trainer.estimation.config import ConfigError, ModelConfig
from paddle_trainer.installation import TITLES, explained_imports, installed_trainers

_PACKAGE = next(iter(installed_trainers()), "paddlenlp")

with explained_imports(_PACKAGE):
    import paddle

    if _PACKAGE == "paddlenlp":
        from paddlenlp import peft, transformers
        from paddlenlp.transformers.model_utils import PretrainedModel, no_init_weights
        from paddlenlp.utils.log import logger
    else:
        from paddleformers import peft, transformers
        from paddleformers.transformers.model_utils import PretrainedModel, no_init_weights
        from paddleformers.utils.log import logger

_RENAMED = {"GPT2LMHeadModel": "GPTForCausalLM"}
_IN_A_LAYER = re.compile(r"\.\d+\.")


def quieten() -> None:
    logger.set_level("ERROR")


def build_model(config: ModelConfig, depth: int) -> Any:
    """Weights keep their layers' default values, since memory does not depend on them."""
    model_class = _model_class(config.architecture)
    with no_init_weights():
        return model_class(model_class.config_class.from_dict(config.with_depth(depth)))


def _model_class(name: str) -> Any:
    found = getattr(transformers, _RENAMED.get(name, name), None)
    if not (isinstance(found, type) and issubclass(found, PretrainedModel) and getattr(found, "config_class", None)):
        close = difflib.get_close_matches(
            name, [known for known in dir(transformers) if known != name], n=1, cutoff=0.8
        )
        hint = f", such as {close[0]}" if close else ""
        raise ConfigError(f"{TITLES[_PACKAGE]} has no model {name!r}. Name another with --architecture{hint}")
    return found


def add_lora(model: Any, rank: int, targets: list[str] | None) -> Any:
    """On the linear layers whose names hold one of `targets`, or on all within the repeated layers."""
    linear = [name for name, layer in model.named_sublayers() if isinstance(layer, paddle.nn.Linear)]
    for target in targets or ():
        if not any(target in name for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise ConfigError(f"no linear layer's name holds {target!r}. There are: {known}")
    chosen = [name for name in linear if (any(t in name for t in targets) if targets else _IN_A_LAYER.search(name))]
    if not chosen:
        raise ConfigError("it has no linear layers for LoRA to adapt")
    settings = peft.LoRAConfig(target_modules=list(map(re.escape, chosen)), r=rank, dtype="float32")
    adapted = peft.LoRAModel(model, settings)
    adapted.mark_only_lora_as_trainable()
    return adapted
