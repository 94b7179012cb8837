"""Each kernel that tracing, the levers or a plan add to a job must exist for a GPU, in the type that it is given.

`gpu_kernels.txt` is the registry of paddlepaddle-gpu 2.6.2, the last GPU build on PyPI.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_trainer.levers.chunked_loss.head import chunked_loss
from paddle_trainer.levers.offload.cap import Cap
from tests.fitting import cases
from tests.support import models, stack
from tests.support.modes import Mode

# Under FLAGS_cudnn_deterministic, a GPU runs each of these on one thread.
SINGLE_THREADED = {"index_add", "index_add_grad", "index_select_grad"}
_LOGGERS = ("api", "api_custom_impl", "backward_api", "backward_api_base")

pytestmark = pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 cannot turn its log on while it runs")


def registry():
    _, *groups = Path(__file__).with_name("gpu_kernels.txt").read_text().split("\n\n")
    pairs = (group.split(":") for group in groups)
    return {(kernel, dtype) for dtypes, kernels in pairs for kernel in kernels.split() for dtype in dtypes.split()}


@contextlib.contextmanager
def kernels_called():
    """A set that gets each kernel's name and type. Only Paddle's log shows those that C++ calls, as in backward."""
    called, stderr = set(), os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        paddle.base.core.set_vlog_level(dict.fromkeys(_LOGGERS, 6))
        try:
            yield called
        finally:
            paddle.base.core.set_vlog_level(dict.fromkeys(_LOGGERS, 0))
            os.dup2(stderr, 2)
        log.seek(0)
        called.update(re.findall(r"(\w+) API kernel key: \[.*, (\w+)\]", log.read().decode(errors="replace")))


def with_masks(rows):
    batch = models.collate(rows)
    return batch | {"attention_mask": batch["input_ids"] > 0}


def language_model(mode, output_dir, rows=None, **arguments):
    arguments = mode.arguments(output_dir, max_steps=1, **arguments)
    rows = rows or models.Rows(cases.uneven_rows().rows[2:6])
    model = mode.llama(arguments, num_hidden_layers=1)
    return stack.Trainer(model=model, args=arguments, train_dataset=rows, eval_dataset=rows, data_collator=with_masks)


def language_model_with_a_hook(mode, output_dir, **arguments):
    """The user's code, so that the backbone is split."""
    trainer = language_model(mode, output_dir, **arguments)
    trainer.model.lm_head.register_forward_pre_hook(lambda *_: None)
    return trainer


def run(trainer):
    trainer.train()
    trainer.evaluate()


def kernels_added(output_dir, mode):
    def offloading(trainer):
        Cap.make_room = lambda cap, coming=0: cap._offload(np.inf)
        run(trainer)

    levers = {"micro_batch_size": 2, "loss_chunk_size": 8, "recompute_layers": 1}
    with kernels_called() as stock:
        run(language_model(mode, output_dir, skip_memory_metrics=True))
    with kernels_called() as ours:
        run(language_model(mode, output_dir, **levers))
        run(language_model_with_a_hook(mode, output_dir, **levers))
        if mode.precision == "bf16-O2":  # probes are slow under the log, and this type has the fewest kernels
            run(language_model(mode, output_dir, models.causal_rows(4, 32), memory_budget="500MiB"))
        offloading(language_model(mode, output_dir, offload_activations=True))
    return ours - stock


@stack.needs_paddlenlp
@pytest.mark.parametrize("precision", ["fp32", "fp16-O1", "fp16-O2", "bf16-O2"])
def test_a_gpu_has_each_kernel_that_we_add(on_device, tmp_path, precision):
    added = on_device(kernels_added, tmp_path, Mode(precision=precision))
    assert ("index_put", "float32") in added  # the chunked loss's, so the log was read
    assert added - registry() == set()
    assert not SINGLE_THREADED & {kernel for kernel, _ in added}


def kernels_added_to_pretraining(output_dir):
    """Its batches have positions to renumber and labels to fill in."""

    def trainer(**arguments):
        return cases.build(output_dir, cases.pretraining(cases.collate_flat), max_steps=1, **arguments)

    with kernels_called() as stock:
        run(trainer())
    with kernels_called() as ours:
        run(trainer(micro_batch_size=2))
    return ours - stock


@stack.needs_paddlenlp
def test_a_gpu_has_the_kernels_that_cut_a_batch_of_integers(isolated, tmp_path):
    added = isolated(kernels_added_to_pretraining, tmp_path)
    assert any(dtype == "int64" for _, dtype in added)
    assert added - registry() == set()


def test_the_registry_tells_types_apart():
    assert ("cross_entropy_with_softmax", "float16") in registry()
    assert ("cross_entropy_with_softmax", "bfloat16") not in registry()


def kernels_of_a_weighted_loss(is_tied):
    """Tokens of different weights make backward add to the head's gradient, some words at a time."""
    model = models.llama(tie_word_embeddings=is_tied)
    tokens = paddle.arange(1, 25).reshape([2, 12])
    with kernels_called() as called, chunked_loss(model, 4):
        logits = model(tokens)[0]
        losses = paddle.nn.functional.cross_entropy(logits, tokens, reduction="none")
        (losses.flatten() * paddle.arange(24.0)).sum().backward()
    return {kernel for kernel, _ in called}


@pytest.mark.parametrize("is_tied", [False, True])
def test_with_strided_kernels_the_chunked_loss_needs_no_single_thread(isolated, is_tied):
    called = isolated(kernels_of_a_weighted_loss, is_tied)
    assert "exp" in called and not called & SINGLE_THREADED
