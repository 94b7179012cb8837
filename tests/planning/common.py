"""What the planning tests share. The functions are for use inside a child."""

import contextlib

import numpy as np
import paddle
import pytest

from paddle_trainer.compat.patching import Role, intercepted, is_muted
from tests.support import models, stack
from tests.support.training import callback, make_trainer

CLAIMED = 0.008  # the README's bound on a forecast's error
_PATCHES = contextlib.ExitStack()  # they last as long as the child

needs_recompute = pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 cannot recompute on a CPU")


def llama_trainer(rows=None, model=None, *, batch=16, evaluates=False, extras=None, **arguments):
    """Untraced, so that nothing resets Paddle's own peak."""
    rows = models.causal_rows(4 * batch, 96) if rows is None else rows
    extras = ({} if evaluates else {"eval_dataset": None}) | (extras or {})
    arguments = {"skip_memory_metrics": True, "max_steps": 2, "per_device_train_batch_size": batch} | arguments
    return make_trainer("output", model or models.llama(num_hidden_layers=1), rows, extras=extras, **arguments)


def counted_peak():
    """Paddle's counter, from its extension module. On a device, read it in a process that has not planned."""
    memory = "host" if paddle.get_device() == "cpu" else "device"
    return getattr(paddle.base.libpaddle, f"{memory}_memory_stat_peak_value")("Allocated", 0)


def rows_of_each_pass(trainer):
    """A list that gets the shape of each real pass. A hook would count as the user's code."""
    seen = []
    embedding = next(layer for layer in trainer.model.sublayers() if isinstance(layer, paddle.nn.Embedding))

    def call(run, layer, /, *args, **kwargs):
        if layer is embedding and not is_muted(Role.TRACING):
            seen.append(tuple(args[0].shape))
        return run(layer, *args, **kwargs)

    _PATCHES.enter_context(intercepted(paddle.nn.Layer, "__call__", call, always=True))
    trainer.add_callback(callback(on_train_begin=lambda *_, **__: seen.clear()))
    return seen


class Stream(paddle.io.IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (dict(row) for row in self.source)


class Branching(models.Mlp):
    """Does far more work for a batch whose first label is 0."""

    def forward(self, features, labels=None):
        if labels[0] == 0:
            features = features + 0 * self.hidden(features).tile([1, 50]).tanh().mean()
        return super().forward(features, labels)


def branching_trainer(**arguments):
    rows = models.Rows(row | {"labels": np.int64(index > 5)} for index, row in enumerate(models.mlp_rows(15).rows))
    return llama_trainer(rows, Branching(), **arguments)
