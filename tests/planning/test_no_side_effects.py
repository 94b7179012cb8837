"""Training after planning is, bit for bit, training without it."""

import random

import numpy as np
import paddle
import pytest

from tests.planning.common import Stream, llama_trainer
from tests.support import models, stack
from tests.support.training import callback


class Stateful(models.Mlp):
    """Draws random numbers, and keeps running statistics, a buffer and a plain counter."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.norm = paddle.nn.BatchNorm1D(16)
        self.register_buffer("passes", paddle.zeros([1]))
        self.calls = 0

    def forward(self, features, labels=None):
        self.calls += 1
        self.passes = self.passes + 1
        return super().forward(self.norm(features) + self.calls * self.passes * random.random() / 100, labels)


class Noisy(models.Rows):
    def __init__(self, rows):
        super().__init__(rows)
        self.random = np.random.default_rng(0)

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"features": row["features"] + np.float32(self.random.random() + np.random.rand())}


class Reshuffling(paddle.io.IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.rows)
        return (self.rows[index] for index in np.random.permutation(len(self.rows)))


def closing_over(source):
    return type("Closed", (paddle.io.IterableDataset,), {"__iter__": lambda _: (row for row in source)})()


def doubling_collate(rows):
    for row in rows:
        row["features"] *= 2
    return models.collate(rows)


DATA = {
    "map": Noisy,
    "iterable": Reshuffling,
    "generator": lambda rows: Stream(row for row in rows),
    "closure": lambda rows: closing_over(iter(rows)),
}


def train(kind, plans):
    events = []
    names = [name for name in dir(stack.TrainerCallback) if name.startswith("on_")] + ["on_compute_loss"]
    watcher = callback(**{name: lambda *_, name=name, **__: events.append(name) for name in names})
    extras = {"eval_dataset": models.mlp_rows(8), "data_collator": doubling_collate}
    data = DATA[kind](models.mlp_rows(96).rows)
    trainer = llama_trainer(data, Stateful(), batch=8, max_steps=10, callbacks=[watcher], extras=extras)
    if plans:
        assert trainer.plan_memory().evaluation_peak
        assert trainer.optimizer is None and all(p.grad is None for p in trainer.model.parameters())
    trainer.train()
    return models.weights(trainer.model), events


@pytest.mark.parametrize("kind", DATA)
def test_weights_and_callbacks_are_as_without_planning(isolated, kind):
    (weights, events), (expected_weights, expected_events) = (isolated(train, kind, plans) for plans in (True, False))
    np.testing.assert_equal(weights, expected_weights)
    assert events == expected_events


def train_planning_midway(plans):
    class Stepping(stack.Trainer):
        def training_step(self, model, inputs):
            loss = super().training_step(model, inputs)
            self.optimizer.step()
            return loss

    def plan(state, **_):
        if plans:
            trainer.plan_memory()

    trainer = llama_trainer(
        models.mlp_rows(64),
        batch=8,
        model=models.Mlp(dropout=0.3),
        trainer_class=Stepping,
        gradient_accumulation_steps=2,
        callbacks=[callback(on_substep_end=plan)],
    )
    trainer.train()
    return models.weights(trainer.model)


def test_pending_gradients_survive_and_no_optimizer_steps(isolated):
    np.testing.assert_equal(isolated(train_planning_midway, True), isolated(train_planning_midway, False))
