"""Builds models with whichever of PaddleNLP and PaddleFormers is installed. Nothing here looks a name up online."""

import contextlib
import copy
import difflib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

from paddle_trainer.installation import TITLES, explained_imports, installed_trainers
from paddle_trainer.planning import in_brief
from paddle_trainer.planning.estimate.config import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.protocols import Layer

_PACKAGE = next(iter(installed_trainers()), "paddlenlp")

with explained_imports(_PACKAGE):
    import paddle
    from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

    from paddle_trainer.compat.stand_ins import posing_as

    if _PACKAGE == "paddlenlp":
        from paddlenlp import peft, transformers
        from paddlenlp.transformers.model_utils import PretrainedModel, no_init_weights
        from paddlenlp.utils.log import logger
    else:
        from paddleformers import peft, transformers
        from paddleformers.transformers.model_utils import PretrainedModel, no_init_weights
        from paddleformers.utils.log import logger

_RENAMED = {"GPT2LMHeadModel": "GPTForCausalLM", "GPT2Model": "GPTModel"}
_IN_A_LAYER = r".*\.\d+\..*"
_LINEAR = (paddle.nn.Linear, ColumnParallelLinear, RowParallelLinear)
TENSOR_DEGREE = "tensor_parallel_degree" if _PACKAGE == "paddlenlp" else "tensor_model_parallel_size"


class Built(NamedTuple):
    model: Layer  # with its adapters, and no memory for its parameters
    settings: dict[str, Any]  # those that the class read from its config, with their values


def quieten() -> None:
    logger.set_level("ERROR")


def trainable_class(name: str) -> str:
    """A class without a head gets the one that is usual in its family."""
    name = _RENAMED.get(name, name)
    if not _is_model(name):
        close = difflib.get_close_matches(name, [known for known in dir(transformers) if known != name], 1, 0.8)
        hint = f", such as {close[0]}" if close else ""
        raise ConfigError(f"{TITLES[_PACKAGE]} has no model {name!r}. Name another with --architecture{hint}")
    family = name.removesuffix("Model")
    is_encoder = _is_model(f"{family}ForMaskedLM")
    heads = (
        ("SequenceClassification",) if is_encoder else ("ConditionalGeneration", "CausalLM", "SequenceClassification")
    )
    return next((f"{family}For{head}" for head in heads if _is_model(f"{family}For{head}")), name)


def has_pipeline_class(name: str) -> bool:
    return _is_model(f"{name}Pipe")


def _is_model(name: str) -> bool:
    try:
        found = getattr(transformers, name, None)
    except ImportError as error:  # PaddleFormers imports a model on first use
        raise ConfigError(f"{TITLES[_PACKAGE]} cannot import {name} ({in_brief(error)})") from error
    return isinstance(found, type) and issubclass(found, PretrainedModel) and bool(getattr(found, "config_class", None))


def small_llama(words: int) -> Any:
    """Always the same one, with real weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    paddle.seed(0)
    config = transformers.LlamaConfig(vocab_size=words, use_cache=False, fuse_rms_norm=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def build(job: Job, values: Mapping[str, Any]) -> Built:
    """`values` stand in for the job's own config."""
    model_class = getattr(transformers, job.config.architecture)
    own = {"dtype": job.dtype, "use_cache": False, "use_flash_attention": job.flash_attention}
    own |= {TENSOR_DEGREE: job.tensor_parallel, "tensor_parallel_rank": 0}
    own |= {"_attn_implementation": "sdpa"} if job.flash_attention and _PACKAGE == "paddleformers" else {}
    config = model_class.config_class.from_dict(copy.deepcopy({"use_fast_layer_norm": False, **values, **own}))
    for name, value in own.items():  # PaddleNLP 2.8's constructors lose some, so its scripts set them afterwards
        setattr(config, name, value)
    with (
        paddle.LazyGuard(),
        no_init_weights(),
        posing_as(job.device, inspect.getmodule(model_class)),
    ):
        with _reads_of(type(config)) as settings:
            model = model_class(config)
        if job.lora:
            model = _with_lora(model, job)
    model.train()
    return Built(model, {name: value for name, value in settings.items() if name in vars(config)})


@contextlib.contextmanager
def _reads_of(config_class: type) -> Iterator[dict[str, Any]]:
    """A config keeps any key that it is given, so only the reads tell which ones count."""
    original: Any = config_class.__getattribute__
    renamed = getattr(config_class, "attribute_map", {})
    reads: dict[str, Any] = {}

    def read(config: object, name: str) -> object:
        value = original(config, name)
        reads.setdefault(renamed.get(name, name), value)  # T5 goes on to change a copy for its decoder
        return value

    with patch.object(config_class, "__getattribute__", read):
        yield reads


def _with_lora(model: Layer, job: Job) -> Layer:
    """On the linear layers whose names hold one of the targets, or on all within the repeated layers."""
    linear = [name for name, layer in model.named_sublayers() if isinstance(layer, _LINEAR)]
    for target in job.lora_targets:
        if not any(target in name for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise ConfigError(f"no linear layer's name holds {target!r}. There are: {known}")
    wanted = "|".join(f".*{re.escape(target)}.*" for target in job.lora_targets) or _IN_A_LAYER
    chosen = [name for name in linear if re.fullmatch(wanted, name)]
    if not chosen:
        raise ConfigError("it has no linear layers for LoRA to adapt")
    settings = peft.LoRAConfig(target_modules=["|".join(map(re.escape, chosen))], r=job.lora, dtype=job.dtype)
    setattr(settings, TENSOR_DEGREE, job.tensor_parallel)
    peft.LoRAModel(model, settings).mark_only_lora_as_trainable()  # it changes the model in place
    return model
