"""Training after planning is, bit for bit, training without it."""

import collections
import functools
import itertools
import random

import numpy as np
import paddle
import pytest

from paddle_trainer.planning import PlanningError
from tests.planning.common import Stream, llama_trainer
from tests.support import models, stack, tuning
from tests.support.modes import Mode
from tests.support.once import once
from tests.support.training import callback, keep_logs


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


class Jitter:
    def __init__(self, owner):
        self.owner, self.random, self.calls = owner, random.Random(0), 0

    def apply(self, row):
        self.calls += 1
        return row | {"features": row["features"] + np.float32(self.random.random() + self.calls / 100)}


class Augmented(models.Rows):
    """Its state is in helpers, and a copy of it would close the source that they share."""

    def __init__(self, rows):
        super().__init__(rows)
        self.source = collections.UserDict(is_open=True)
        self.stages = {"early": [Jitter(self)], "late": (functools.partial(Jitter.apply, Jitter(self)),)}
        self.last = Jitter(self).apply

    def __getitem__(self, index):
        assert self.source["is_open"]
        return self.last(self.stages["late"][0](self.stages["early"][0].apply(super().__getitem__(index))))

    def __del__(self):
        self.source["is_open"] = False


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
    "helpers": Augmented,
    "chained": lambda rows: paddle.io.ChainDataset([Reshuffling(rows[:48]), Reshuffling(rows[48:])]),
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


def plan_shifting_data_with_workers():
    rows, starts = models.mlp_rows(100).rows, itertools.count()
    methods = {"__iter__": lambda _: iter(rows[next(starts) :])}
    data = type("Shifting", (paddle.io.IterableDataset,), methods)()
    trainer = llama_trainer(data, models.Mlp(), dataloader_num_workers=2)
    trainer.plan_memory()
    return trainer.train_dataset is data


def test_workers_never_inherit_a_pass_that_planning_began(isolated, capsys):
    assert isolated(plan_shifting_data_with_workers)
    assert "other samples each time" in capsys.readouterr().err


def anneal_on_the_arguments():
    class Annealing(stack.Trainer):
        def compute_loss(self, *args, **kwargs):
            self.args.alpha *= 0.9
            return super().compute_loss(*args, **kwargs)

    trainer = llama_trainer(models.mlp_rows(64), models.Mlp(), trainer_class=Annealing)
    trainer.args.alpha = 1.0
    trainer.plan_memory()
    return trainer.args.alpha


def test_what_a_probe_sets_on_the_arguments_is_put_back(isolated):
    assert isolated(anneal_on_the_arguments) == 1


def fit_under_a_tracer():
    from paddle_trainer import Tracer

    trainer = llama_trainer(models.causal_rows(64, 128))
    with Tracer("trace"):
        trainer.plan_memory().fit(1)


def test_a_tracer_does_not_take_later_probes_for_the_program(isolated, tmp_path):
    with pytest.raises(PlanningError, match=r"The least that would is .* with loss_chunk_size"):
        isolated(fit_under_a_tracer)
    assert not list(tmp_path.glob("trace/*.jsonl"))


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


class Slotted:
    __slots__ = ("count",)


class Hoarding(models.Mlp):
    """Keeps state of every kind on itself, and all of it decides the loss."""

    def __init__(self):
        super().__init__()
        self.nested = {"means": [[0.0]], "counts": collections.Counter(), "recent": collections.deque([0.0], 3)}
        self.teacher = paddle.nn.Linear(16, 4096, weight_attr=paddle.ParamAttr(trainable=False))
        self.bank, self.draws, self.ticks, self.slotted = (
            np.zeros(4),
            np.random.default_rng(0),
            itertools.count(),
            Slotted(),
        )
        self.slotted.count, self.seen = 0, []

    def forward(self, features, labels=None):
        mean = float(features.mean())
        self.nested["means"][0].append(mean)
        self.nested["counts"][len(features)] += 1
        self.nested["recent"].append(mean)
        self.bank[len(self.seen) % 4] += mean
        self.slotted.count += 1
        self.seen.append(mean)
        with paddle.no_grad():
            self.teacher.weight.scale_(1.01)
            self.hidden.weight[0] += 0.01
        nested, weight = self.nested, float(self.teacher.weight.std())
        state = [sum(nested["means"][0]), len(nested["counts"]), sum(nested["recent"]), self.bank.sum(), weight]
        state += [self.slotted.count, len(self.seen), next(self.ticks), self.draws.random()]
        return super().forward(features + float(sum(state)) / 100, labels)


class Warming(paddle.nn.Layer):
    """A criterion with a counter, and a parameter that no optimizer clears."""

    def __init__(self):
        super().__init__()
        self.calls, self.temperature = 0, self.create_parameter([1])

    def forward(self, logits, labels):
        self.calls += 1
        earlier = 0 if self.temperature.grad is None else self.temperature.grad.sum()
        return paddle.nn.functional.cross_entropy(logits * (self.calls + earlier + self.temperature), labels)


def train_hoarding(way):
    arguments = {"memory_budget": "90%"} if way == "budget" else {}
    trainer = llama_trainer(models.mlp_rows(64), Hoarding(), extras={"criterion": Warming()}, **arguments)
    if way == "plan":
        trainer.plan_memory()
    trainer.train()
    return models.weights(trainer.model)


@pytest.mark.parametrize("way", ["plan", "budget"])
def test_state_of_any_kind_is_as_without_planning(isolated, way):
    np.testing.assert_equal(isolated(train_hoarding, way), once(None, lambda: isolated(train_hoarding, None)))


def plan_beside_a_global_model():
    """The loss reaches a second model through a closure. Its statistics and its gradient are the program's own."""
    critic = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.BatchNorm1D(4))
    critic(paddle.ones([2, 3]).cumsum(0)).square().sum().backward()

    def criterion(logits, labels):
        return critic(logits).square().mean()

    def state():
        return models.weights(critic), [each.grad.numpy().copy() for each in critic[0].parameters()]

    before = state()
    llama_trainer(models.mlp_rows(64), models.Mlp(), extras={"criterion": criterion}).plan_memory()
    return state(), before


def test_no_probe_changes_a_model_that_the_trainer_does_not_hold(isolated):
    np.testing.assert_equal(*isolated(plan_beside_a_global_model))


def train_upstreams(output_dir, name, plans):
    logs = []
    trainer = tuning.BUILDERS[name](output_dir, max_steps=2, gradient_accumulation_steps=2, callbacks=[keep_logs(logs)])
    if name == "dpo":
        trainer.dpo_config.ref_model_update_steps = 3
    if plans:
        trainer.plan_memory()
    trainer.train()
    return models.weights(trainer.model), [
        {key: log[key] for key in log if "loss" in key or "/" in key} for log in logs
    ]


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("name", ["dpo", "embedding"])
def test_upstreams_trainers_keep_no_features_or_metrics_of_a_probe(isolated, tmp_path, name):
    np.testing.assert_equal(*(isolated(train_upstreams, tmp_path, name, plans) for plans in (True, False)))


def draw_under_tensor_parallelism(output_dir, mode, plans):
    trainer = mode.trainer(output_dir, max_steps=2)
    tracker = paddle.distributed.fleet.meta_parallel.get_rng_state_tracker()

    def drop_out(layer, inputs):
        with tracker.rng_state("local_seed"):
            return paddle.nn.functional.dropout(inputs[0], 0.5)

    trainer.model.llama.layers[0].mlp.down_proj.register_forward_pre_hook(drop_out)
    if plans:
        trainer.plan_memory()
    trainer.train()
    return models.weights(trainer.model)


@stack.needs_paddlenlp_3
def test_tensor_parallelisms_generators_are_wound_back(start_on_device, tmp_path):
    mode = Mode("tensor")
    np.testing.assert_equal(
        *(mode.run(start_on_device, draw_under_tensor_parallelism, tmp_path, plans=plans) for plans in (True, False))
    )
