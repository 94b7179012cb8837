"""Tiny jobs for `paddleformers-cli train`, and three ways to run one. All of them talk only to 127.0.0.1.

    write_job(tmp_path, fine_tuning="lora", memory_budget="64MiB")
    finished = run_command(tmp_path, "max_steps=2")
    assert finished.returncode == 0, finished.stdout
    losses(finished.stdout), summarize(tmp_path / "out")

| To run                   | What starts                                      | Use it for                        |
|--------------------------|--------------------------------------------------|-----------------------------------|
| `run_command(folder)`    | The command, Paddle's launcher, and its workers  | What only the whole chain shows   |
| `run_worker(folder)`     | One Python, with `cli/launcher.py train`         | What `run` prints around a job    |
| `isolated(work, folder)` | A fork that does the same. Also `on_device`.     | Everything else: it costs least   |

Each is under `paddle-trainer run` unless `traced=False`. For the test device, write the job with `device=device.NAME`.
"""

import importlib.util
import io
import json
import logging
import os
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import device, stack
from tests.support.isolation import REPOSITORY, TIMEOUT_SECONDS

needs_formers = pytest.mark.skipif(not stack.FORMERS, reason="needs PaddleFormers")

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "fuse_rms_norm": False,  # A CPU has no such kernel.
}
KEYS = {
    "stage": "SFT",
    "fine_tuning": "full",
    "model_name_or_path": "./model",
    "train_dataset_type": "messages",
    "train_dataset_path": "./train.jsonl",
    "train_dataset_prob": "1.0",
    "eval_dataset_type": "messages",
    "eval_dataset_path": "./eval.jsonl",
    "eval_dataset_prob": "1.0",
    "template": "default",
    "max_seq_len": 256,
    "_attn_implementation": "eager",
    "use_attn_mask_startend_row_indices": False,
    "device": "cpu",
    "compute_type": "float32",
    "fp16_opt_level": "O1",
    "amp_master_grad": False,
    "do_train": True,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "report_to": "none",
    "output_dir": "./out",
}
BF16 = {"compute_type": "bf16", "fp16_opt_level": "O2", "amp_master_grad": True}  # not on the CPU
EVALUATING = {"do_eval": True, "evaluation_strategy": "steps", "eval_steps": 2}
LOOPBACK = {"POD_IP": "127.0.0.1", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
_WRITERS_INTO_SLICES = (
    "paddle.distributed.flex_checkpoint.dcp.",
    "paddle.distributed.fleet.utils.tensor_fusion_helper",
    "paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer",
    "paddleformers.trainer.trainer",
)
_WORDS = ["tensor", "step", "of", "memory", "a", "gradient", "fits", "the", "batch", "peak", "layer", "in"]


def write_job(folder, config=None, words=(2, 8), **keys):
    """Write job.yaml and all that it names. `config` changes the model, and a message has between so many `words`."""
    import yaml

    keys = KEYS | keys
    write_model(folder / "model", CONFIG | (config or {}))
    for name, count in (("train", 64), ("eval", 6)):
        generator = random.Random(name)
        rows = [_row(keys["stage"], generator, words) for _ in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "job.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))
    return folder


def _row(stage, generator, words):
    def message(role):
        return {"role": role, "content": " ".join(generator.choices(_WORDS, k=generator.randint(*words)))}

    if stage == "PT":
        return {"messages": [message("assistant")]}
    if stage == "DPO":
        answers = {"chosen_response": [message("assistant")], "rejected_response": [message("assistant")]}
        return {"messages": [message("user")]} | answers
    return {"messages": [message("user"), message("assistant")]}


def write_model(folder, config):
    """A Llama with random weights, as the hub would hold it. Its tokenizer has a token for each byte."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(config), folder / "model.safetensors", metadata={"format": "pt"})

    tokens = [*SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | SPECIAL_TOKENS
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _weights(config):
    width, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (words, width), "model.norm": (width,), "lm_head": (words, width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    generator = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        mean = 1 if name.endswith("norm") else 0
        weights[f"{name}.weight"] = generator.normal(mean, 0.05, shape).astype("float32")
    return weights


def run_command(folder, *overrides, ranks=1, traced=True, options=(), **environment):
    """Run `paddle-trainer run OPTIONS paddleformers-cli train job.yaml OVERRIDES`. All its output is in `stdout`."""
    words = [*_prefix(traced, options), "paddleformers-cli", "train", "job.yaml", *overrides]
    return finish(start(words, folder, ranks, **environment))


def run_worker(folder, *overrides, traced=True, options=(), **environment):
    """The same without the two processes that only start the worker."""
    words = [*_prefix(traced, options), sys.executable, _worker_script(), "train", "job.yaml", *overrides]
    return finish(start(words, folder, **environment))


def _prefix(traced, options):
    if traced:
        return [sys.executable, "-m", "paddle_trainer", "run", *options]
    return []


def _worker_script():
    return str(Path(importlib.util.find_spec("paddleformers").origin).with_name("cli") / "launcher.py")


def start(words, folder, ranks=1, **environment):
    """Start any command in `folder`, with what PaddleFormers' needs. For the test device, pass `device_environment`."""
    cards = ",".join(["0"] * ranks)  # Each process has a test device of its own.
    needed = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # It starts "python".
        "PYTHONPATH": str(REPOSITORY),
        "CUDA_VISIBLE_DEVICES": cards,  # The launcher counts ranks by this, even on a CPU.
        "TESTDEV_VISIBLE_DEVICES": cards,
    }
    return subprocess.Popen(
        words,
        cwd=folder,
        env=os.environ | LOOPBACK | needed | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """Wait for what `start` started, and return a `CompletedProcess`."""
    try:
        output, _ = process.communicate(timeout=2 * TIMEOUT_SECONDS)
    except BaseException:
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
        process.kill()
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def work(folder, *overrides, traced=True, budget=None, command="train"):
    """In a child, do what a worker does under `paddle-trainer run --memory-budget BUDGET`. Returns upstream's log."""
    from paddle_trainer import ledger, startup

    os.chdir(folder)
    os.environ.update(LOOPBACK)
    _write_through_slices()
    if budget:
        os.environ[ledger.MEMORY_BUDGET] = budget
    if traced:
        startup.before_paddle()  # Paddle is imported, so its hook runs at once.
    log = io.StringIO()
    stack.upstream("utils.log").logger.logger.addHandler(logging.StreamHandler(log))
    sys.argv = [_worker_script(), command, "job.yaml", *overrides]
    runpy.run_path(sys.argv[0], run_name="__main__")
    return log.getvalue()


def work_within(capacity, folder, *overrides, **options):
    """The same, on a test device that holds `capacity` bytes."""
    device.set_device_capacity(capacity)
    return work(folder, *overrides, **options)


def _write_through_slices():
    """Paddle loads checkpoints, and fills sharded buffers, by `assign` into a slice. The test device's are copies."""
    import paddle

    class PaddleWithViews:
        def __getattr__(self, name):
            return getattr(paddle, name)

        def assign(self, source, output=None):
            if output is None:
                return paddle.assign(source)
            return output.copy_(source, True)

        def slice(self, tensor, axes, starts, ends):
            if list(ends) == tensor.shape and not any(starts):
                return tensor
            if tensor.ndim == 1:
                return tensor._slice(*starts, *ends)
            return paddle.slice(tensor, axes, starts, ends)

    if paddle.get_device().startswith(device.NAME):
        for name, module in list(sys.modules.items()):
            if name.startswith(_WRITERS_INTO_SLICES):
                module.paddle = PaddleWithViews()


def losses(output, name="loss"):
    """The losses in a job's log. Those of evaluation have the name "eval_loss"."""
    return [float(value) for value in re.findall(rf"(?<![\w/]){name}: (-?[\d.e+-]+|nan|inf),", output)]
