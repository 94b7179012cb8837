"""Jobs that are put together from awkward parts, each of which switches on at some step and counts its calls.

A part is a twist, which is what the user's code does to a tensor, in a place, which is how it gets into the job.
"""

import contextlib
import itertools
import random
import sys
import types
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

from paddle_trainer.levers.chunked_loss.head import UnchunkableError
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.levers.offload import cap
from paddle_trainer.levers.recompute.blocks import RecomputeError
from tests.fitting import cases
from tests.support import models, stack
from tests.support.training import callback

BATCH, LENGTH, WIDTH, BATCHES = 6, 20, 32, 4
REFUSALS = UnsplittableError, RecomputeError, UnchunkableError


def always_nearly_full():
    """No headroom is ever enough. So whatever can be offloaded is, and whatever can be split is split to one row."""
    cap.TEMPORARIES = 1 << 40


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not np.array_equal(found[name], expected[name])] == []


class State:
    """What the parts keep, out of the trainer's reach, as a module's globals are."""

    def __init__(self):
        self.calls = Counter()
        self.numbers = itertools.count()
        self.generator = np.random.default_rng(0)
        self.average = np.zeros(300_000, "float32")


class Balancing(paddle.autograd.PyLayer):
    """As a block of experts does it: the loss gets a gradient of 1, without being part of the model's."""

    @staticmethod
    def forward(ctx, hidden, loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, paddle.ones([], gradient.dtype)


def averaging(state, values):
    state.average[:] = 0.5 * state.average + 0.5 * float(values.abs().mean())
    return values * float(1 + state.average[-1])


TWISTS = {
    "watching": lambda state, values: values,
    "counting": lambda state, values: values * (1 + next(state.numbers) / 50),
    "averaging": averaging,
    "python's random": lambda state, values: values * (0.5 if random.random() < 0.4 else 1),
    "its own generator": lambda state, values: values * float(state.generator.uniform(0.5, 1.5)),
    "dropout": lambda state, values: functional.dropout(values, 0.2),
    "centring": lambda state, values: values - values.mean(0),
    "mixing gradients": lambda state, values: values + values.mean(0) - values.mean(0).detach(),
    "balancing": lambda state, values: Balancing.apply(values, values.square().mean()),
}


def inner_layer(trainer):
    """The last linear layer of the first block."""
    block = next(layer for layer in trainer.model.sublayers() if isinstance(layer, nn.LayerList))[0]
    parents = [layer for layer in block.sublayers(include_self=True) for _ in layer.children()]
    found = [
        (parent, name) for parent in parents for name, child in parent.named_children() if hasattr(child, "weight")
    ]
    return [(parent, name) for parent, name in found if getattr(parent, name).weight.ndim == 2][-1]


def as_forward_hook(trainer, twist, patches):
    getattr(*inner_layer(trainer)).register_forward_post_hook(lambda layer, inputs, output: twist(output))


def as_replaced_forward(trainer, twist, patches):
    layer = getattr(*inner_layer(trainer))
    forward = layer.forward
    layer.forward = lambda values: twist(forward(values))


def as_patched_class(trainer, twist, patches):
    kind = type(inner_layer(trainer)[0])
    forward = kind.forward
    patches.enter_context(mock.patch.object(kind, "forward", lambda *args, **kwargs: twist(forward(*args, **kwargs))))


def as_patched_function(trainer, twist, patches):
    module, softmax = sys.modules["paddle.nn.functional"], functional.softmax
    patches.enter_context(mock.patch.object(module, "softmax", lambda *args, **kwargs: twist(softmax(*args, **kwargs))))


def as_sublayer(trainer, twist, patches):
    class Twisted(nn.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, values):
            return twist(self.inner(values))

    parent, name = inner_layer(trainer)
    setattr(parent, name, Twisted(getattr(parent, name)))


def as_gradient_hook(trainer, twist, patches):
    getattr(*inner_layer(trainer)).weight.register_hook(lambda gradient: twist(gradient).clip(-1e-3, 1e-3))


def as_prepare_inputs(trainer, twist, patches):
    prepare = trainer._prepare_inputs

    def swapping(inputs):
        inputs = prepare(inputs)
        ids, cut = inputs["input_ids"], 1 + int(100 * twist(paddle.ones([2])).abs().sum()) % (LENGTH - 1)
        return inputs | {"input_ids": paddle.concat([ids[:, :cut], ids[:, cut:].roll(1, 0)], 1)}

    trainer._prepare_inputs = swapping


def as_second_pass(trainer, twist, patches):
    def compute_loss(self, model, inputs):
        embedding = next(layer for layer in model.sublayers() if isinstance(layer, nn.Embedding))
        again = model(**inputs | {"input_ids": inputs["input_ids"].flip(1)})[0]
        return model(**inputs)[0] * again + twist(embedding(inputs["input_ids"])).square().mean()

    trainer.compute_loss = types.MethodType(compute_loss, trainer)


def between_batches(trainer, twist, patches):
    def scale(*_, **__):
        weight = getattr(*inner_layer(trainer)).weight
        weight.grad.copy_(twist(weight.grad).detach() * 0.5, True)

    trainer.add_callback(callback(on_substep_end=scale))


PLACES = {
    place.__name__: place
    for place in (
        *(as_forward_hook, as_replaced_forward, as_patched_class, as_patched_function, as_sublayer),
        *(as_gradient_hook, as_prepare_inputs, as_second_pass, between_batches),
    )
}


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, hidden):
        return hidden + functional.softmax(self.mix(hidden))


class Own(nn.Layer):
    """The user's model, with a contrastive loss, on a backbone of upstream's or on blocks of its own."""

    def __init__(self, backbone=None):
        super().__init__()
        self.backbone = backbone
        if backbone is None:
            self.embedding = nn.Embedding(models.VOCABULARY, WIDTH)
            self.blocks = nn.LayerList([Block(), Block()])

    def forward(self, input_ids, labels):
        if self.backbone:
            hidden = self.backbone(input_ids)[0]
        else:
            hidden = self.blocks[1](self.blocks[0](self.embedding(input_ids)))
        queries, keys = hidden[:, :6].mean(1), hidden[:, 6:].mean(1)
        return functional.cross_entropy(queries @ keys.T, paddle.arange(len(keys))), queries


def llamas_backbone():
    return next(layer for layer in models.llama().children() if type(layer).__name__ == "LlamaModel")


MODELS = {"upstream's": models.llama, "around upstream's": lambda: Own(llamas_backbone()), "own": Own}


@dataclass
class Outcome:
    updates: list  # what each step that finished has added to the parameters
    calls: Counter
    average: np.ndarray
    refusal: str | None = None


@dataclass
class Job:
    """`parts` are a place, a twist, and the number of steps after which that switches on."""

    model: str = "upstream's"
    parts: tuple = ()
    accumulation: int = 1

    def run(self, output_dir, *, stock=False, **settings):
        """With plain SGD, so that an update is a gradient, for one epoch, so that no loader reads further."""
        state, updates = State(), []
        trainer = self._trainer(output_dir, state, stack.StockTrainer if stock else stack.Trainer, settings)
        parameters = trainer.model.parameters()
        start = cases.flat(parameters)
        with contextlib.ExitStack() as patches:

            def switch_on(progress, **_):
                for number, (place, twist, step) in enumerate(self.parts):
                    if step == progress.global_step:
                        PLACES[place](trainer, counted(state, number, TWISTS[twist]), patches)

            def note_update(*_, **__):
                updates.append(cases.flat(parameters) - start)

            trainer.add_callback(callback(on_step_begin=switch_on, on_step_end=note_update))
            try:
                trainer.train()
            except REFUSALS as refusal:
                return Outcome(updates, state.calls, state.average, str(refusal))
        return Outcome(updates, state.calls, state.average)

    def _trainer(self, output_dir, state, kind, settings):
        masks = np.random.default_rng(0)
        reads = Counter()

        class Counted(models.Rows):
            def __getitem__(self, index):
                reads["samples"] += 1
                return super().__getitem__(index)

        def collate(rows):
            reads["batches"] += 1
            batch = models.collate(rows)
            return batch | {"labels": np.where(masks.random(batch["labels"].shape) < 0.6, batch["labels"], -100)}

        paddle.seed(1)
        model, schedule = MODELS[self.model](), paddle.optimizer.lr.StepDecay(0.1, 1000)
        optimizers = paddle.optimizer.SGD(schedule, parameters=model.parameters()), schedule
        case = {
            "model": model,
            "rows": Counted(models.causal_rows(BATCHES * BATCH, LENGTH).rows),
            "trainer_class": kind,
            "extras": {"optimizers": optimizers, "data_collator": collate},
            "per_device_train_batch_size": BATCH,
            "gradient_accumulation_steps": self.accumulation,
            "max_steps": BATCHES // self.accumulation,
        }
        trainer = cases.build(output_dir, case, **settings)
        trainer.add_callback(callback(on_train_end=lambda *_, **__: state.calls.update(reads)))
        return trainer


def counted(state, name, twist):
    def call(values):
        state.calls[name] += 1
        return twist(state, values)

    return call


def assert_same_updates(found, expected, *, exactly):
    """For every step that `found` finished."""
    assert found.refusal or len(found.updates) == len(expected.updates)
    for update, truth in zip(found.updates, expected.updates, strict=False):
        assert np.array_equal(update, truth) if exactly else cases.distance(update, truth) < 1e-5


def assert_as_stock(found, expected, *, exactly=False):
    assert found.refusal is None
    assert_same_updates(found, expected, exactly=exactly)
    assert found.calls == expected.calls
    np.testing.assert_allclose(found.average, expected.average, rtol=1e-5)
