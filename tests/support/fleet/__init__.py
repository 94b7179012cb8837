"""PaddleFormers' own Qwen3 classes, built from the stand-in for PaddleFleet in `src/`.

PaddleFormers looks for PaddleFleet as it is imported. So a test needs a fork server with `environment()`.
"""

import os
from pathlib import Path

import paddle
import pytest

from tests.support import models, stack

PATH = Path(__file__).with_name("src")
WIDTH, BLOCKS = 64, 6

needs_formers = pytest.mark.skipif(not stack.FORMERS, reason="needs PaddleFormers")


def environment():
    """The variable that puts the stand-in on a new process's path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(PATH), os.environ.get("PYTHONPATH")]))}


def qwen(*, experts=0, lora=False, **config):
    """A `Qwen3ForCausalLM` or, with experts, a `Qwen3MoeForCausalLM`. Keywords go to its configuration."""
    sizes = {"vocab_size": models.VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    sizes |= {"num_hidden_layers": BLOCKS, "num_attention_heads": 2, "tie_word_embeddings": False}
    family = "Qwen3"
    if experts:
        family = "Qwen3Moe"
        sizes |= {"num_experts": experts, "moe_intermediate_size": WIDTH}
    transformers = stack.upstream("transformers")
    paddle.seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**sizes | config))
    if lora:
        peft = stack.upstream("peft")
        model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=[".*qkv_proj", ".*o_proj"], r=4, lora_alpha=8))
        model.mark_only_lora_as_trainable()
    return model
