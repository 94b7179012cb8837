"""Builds models with whichever of PaddleNLP and PaddleFormers is installed. Nothing here looks a name up online."""

import copy
import difflib
import inspect
import re
from collections.abc import Mapping
from typing import Any

from paddle_trainer.installation import TITLES, explained_imports, installed_trainers
from paddle_trainer.language import tr
from paddle_trainer.planning import in_brief
from paddle_trainer.planning.estimate.built import BuiltModel, UnusableClassError
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.protocols import PaddleLayer

_PACKAGE = next(iter(installed_trainers()), "paddlenlp")

with explained_imports(_PACKAGE):
    import paddle
    from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

    from paddle_trainer.compat.lazy_weights import FORMERS_FLASH_ATTENTION, reads_of
    from paddle_trainer.compat.simulated_gpu import posing_as

    if _PACKAGE == "paddlenlp":
        from paddlenlp import peft, transformers
        from paddlenlp.transformers.model_utils import PretrainedModel, no_init_weights
        from paddlenlp.utils.log import logger
    else:
        from paddleformers import peft, transformers
        from paddleformers.transformers.model_utils import PretrainedModel, no_init_weights
        from paddleformers.utils.log import logger

_TENSOR_DEGREE = {"paddlenlp": "tensor_parallel_degree", "paddleformers": "tensor_model_parallel_size"}[_PACKAGE]
_RENAMED = {"GPT2LMHeadModel": "GPTForCausalLM", "GPT2Model": "GPTModel"}
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_LINEAR = (paddle.nn.Linear, ColumnParallelLinear, RowParallelLinear)


def log_only_errors() -> None:
    logger.set_level("ERROR")


def trainable_class(name: str) -> str:
    """Return the class to build. One without a head gets the head that is usual in its family."""
    name = _RENAMED.get(name, name)
    if not _is_model(name):
        advice = tr("Name another with --architecture")
        for close in difflib.get_close_matches(name, set(dir(transformers)) - {name}, n=1, cutoff=0.9):
            advice = tr("Name another with --architecture, such as {close}", close=close)
        raise UnusableClassError(tr("{library} has no model {name!r}", library=TITLES[_PACKAGE], name=name), advice)
    family = name.removesuffix("Model")
    heads = ["ConditionalGeneration", "CausalLM", "SequenceClassification"]
    if _is_model(f"{family}ForMaskedLM"):  # an encoder
        heads = ["SequenceClassification"]
    return next(filter(_is_model, [f"{family}For{head}" for head in heads]), name)


def small_llama(words: int) -> Any:
    """Build a tiny Llama with real weights, which are the same each time."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    paddle.seed(0)
    config = transformers.LlamaConfig(vocab_size=words, use_cache=False, fuse_rms_norm=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def build(job: Job, values: Mapping[str, Any]) -> BuiltModel:
    """Build the job's class from `values`, in place of its own config."""
    model_class = getattr(transformers, job.config.architecture)
    of_the_job = {
        "dtype": job.dtype,
        "use_cache": False,
        "use_flash_attention": job.flash_attention,
        _TENSOR_DEGREE: job.tensor_parallel,
        "tensor_parallel_rank": 0,
    }
    if job.flash_attention and _PACKAGE == "paddleformers":
        of_the_job |= FORMERS_FLASH_ATTENTION
    config = model_class.config_class.from_dict(copy.deepcopy({"use_fast_layer_norm": False, **values, **of_the_job}))
    for name, value in of_the_job.items():  # PaddleNLP 2.8's constructors lose some, so its scripts set them afterwards
        setattr(config, name, value)
    with paddle.LazyGuard(), no_init_weights(), posing_as(job.device, inspect.getmodule(model_class)):
        with reads_of(type(config)) as settings:
            model = model_class(config)
        if job.lora:
            _add_lora(model, job)
    model.train()
    read = {name: value for name, value in settings.items() if name in vars(config)}
    return BuiltModel(model, read, _TENSOR_DEGREE in read, _is_model(f"{job.config.architecture}Pipe"))


def _is_model(name: str) -> bool:
    try:
        found = getattr(transformers, name, None)
    except ImportError as error:  # PaddleFormers imports a model on first use
        raise UnusableClassError(
            tr("{library} cannot import {name} ({cause})", library=TITLES[_PACKAGE], name=name, cause=in_brief(error))
        ) from error
    return isinstance(found, type) and issubclass(found, PretrainedModel) and bool(getattr(found, "config_class", None))


def _add_lora(model: PaddleLayer, job: Job) -> None:
    """Adapt the linear layers whose names hold one of the targets, or else all those in the repeated blocks."""
    linear = [name for name, layer in model.named_sublayers() if isinstance(layer, _LINEAR)]
    for target in job.lora_targets:
        if not any(target in name for name in linear):
            names = {name.rpartition(".")[2] for name in linear}
            raise ConfigError(
                tr(
                    "no linear layer's name holds {target!r}. There are: {names:names}",
                    target=target,
                    names=sorted(names),
                )
            )
    if job.lora_targets:
        chosen = [name for name in linear if any(target in name for target in job.lora_targets)]
    else:
        chosen = list(filter(_IN_A_BLOCK.search, linear))
    if not chosen:
        raise ConfigError(tr("it has no linear layers for LoRA to adapt"))
    settings = peft.LoRAConfig(target_modules=["|".join(map(re.escape, chosen))], r=job.lora, dtype=job.dtype)
    setattr(settings, _TENSOR_DEGREE, job.tensor_parallel)
    peft.LoRAModel(model, settings).mark_only_lora_as_trainable()  # it changes the model in place
