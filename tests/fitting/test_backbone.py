"""Any loss and any step give the stock trainer's update, with the backbone in parts."""

import logging

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.nesting import leaves
from paddle_trainer.trace.records import Splitting
from tests.fitting import cases
from tests.support import models, stack
from tests.support.training import records

WIDTH, CLASSES, BATCH, LENGTH = 32, 3, 16, 6


class Block(nn.Layer):
    """A user's own. `twist` may do anything to its output."""

    def __init__(self, twist=None, dropout=0.0):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH), nn.LayerNorm(WIDTH)
        self.register_buffer("centre", paddle.zeros([WIDTH]))
        self.twist, self.dropout, self.calls = twist, dropout, 0

    def forward(self, hidden):
        inner = functional.dropout(functional.gelu(self.up(hidden)), self.dropout, training=self.training)
        hidden = self.norm(hidden + self.down(inner))
        if self.dropout and self.training:  # drop path
            hidden = hidden + inner[..., :WIDTH] * paddle.floor(0.5 + paddle.rand([len(hidden), 1, 1]))
        return self.twist(self, hidden) if self.twist else hidden


class Encoder(nn.Layer):
    def __init__(self, twist=None, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(models.VOCABULARY, WIDTH)
        self.plain, self.block = Block(dropout=dropout), Block(twist)

    def forward(self, input_ids):
        return (self.block(self.plain(self.embedding(input_ids))),)


class Net(nn.Layer):
    """A backbone with two heads. Its loss is `loss_of(net, features, labels)`."""

    def __init__(self, backbone, loss_of):
        super().__init__()
        self.backbone, self.loss_of = backbone, loss_of
        self.heads = nn.LayerList([nn.Linear(WIDTH, CLASSES) for _ in range(2)])
        self.register_buffer("average", paddle.zeros([WIDTH]))
        self.history = []

    def features(self, input_ids):
        return self.backbone(input_ids)[0].mean(1)

    def forward(self, input_ids, labels):
        features = self.features(input_ids)
        return self.loss_of(self, features, labels), features @ features.T, features.T[:5]


def upstreams(dropout=0.0):
    return models.llama().model if stack.FORMERS else models.bert(dropout=dropout).bert


def each(net, features, labels, head=0):
    return functional.cross_entropy(net.heads[head](features), labels, reduction="none").flatten()


def plain(net, features, labels):
    return each(net, features, labels).mean()


def contrastive(net, features, labels):
    features = functional.normalize(features)
    others = 1 - paddle.eye(len(labels))
    alike = (labels.reshape([-1, 1]) == labels.reshape([1, -1])).astype("float32") * others
    scores = functional.log_softmax(features @ features.T / 0.1 - 1e4 * (1 - others))
    return plain(net, features, labels) - ((scores * alike).sum(1) / alike.sum(1).clip(min=1)).mean()


def hardest(net, features, labels):
    return each(net, features, labels).topk(min(4, len(labels)))[0].mean()


def two_heads(net, features, labels):
    loss = 0
    for head in range(2):
        if len(rows := paddle.nonzero(labels.flatten() % 2 == head).flatten()):
            loss += each(net, features.gather(rows), labels.gather(rows), head).mean()
    return loss


def moving_average(net, features, labels):
    net.average = 0.5 * net.average + 0.5 * features.detach().mean(0)
    net.history.append(len(labels))
    return plain(net, (features - net.average) * len(net.history), labels)


def embedding_of(model):
    return next(layer for layer in model.sublayers() if isinstance(layer, nn.Embedding)).weight


def fgm(trainer, step, model, inputs):
    loss, weight = step(model, dict(inputs)), embedding_of(model)
    backup = weight.numpy().copy()
    weight.set_value(weight + weight.grad / weight.grad.norm())
    step(model, inputs)
    weight.set_value(backup)
    return loss


def clipped(trainer, step, model, inputs):
    loss, weight = step(model, inputs), embedding_of(model)
    weight.grad = weight.grad.clip(-1e-3, 1e-3)
    return loss


def restored_before_backward(trainer, step, model, inputs):
    weight = embedding_of(model)
    backup = weight.numpy().copy()
    weight.set_value(backup * 3 + 0.1)
    loss = trainer.compute_loss(model, inputs)
    weight.set_value(backup)
    loss.backward()
    return loss.detach()


def asking_for_a_gradient(trainer, step, model, inputs):
    weight = embedding_of(model)
    if weight.grad is None:  # later, the stock paddle.grad itself differs from backward by up to 1%
        [gradient] = paddle.grad(trainer.compute_loss(model, dict(inputs)), [weight])
        weight.set_value(weight + gradient)
    return step(model, inputs)


def keeping_the_graph(trainer, step, model, inputs):
    loss = trainer.compute_loss(model, inputs)
    loss.backward(retain_graph=True)
    (loss**2).backward()
    return loss.detach()


def averaging(block, hidden):
    block.centre.set_value(0.5 * block.centre + 0.5 * hidden.mean([0, 1]))
    return hidden - block.centre.clone()


def counting(block, hidden):
    block.calls += 1
    return hidden * block.calls


LOSSES = {loss.__name__: loss for loss in (plain, contrastive, hardest, two_heads, moving_average)}
STEPS = {
    step.__name__: step for step in (fgm, clipped, restored_before_backward, asking_for_a_gradient, keeping_the_graph)
}
BACKBONES = {"upstream": upstreams, "own": Encoder}


def with_step(base, step):
    if step is None:
        return base

    class Own(base):
        def training_step(self, model, inputs):
            return step(self, super().training_step, model, inputs)

    return Own


def build(output_dir, backbone="own", loss=plain, step=None, *, stock=False, dropout=0.0, **arguments):
    """With plain SGD, so that an update is a gradient."""

    paddle.seed(1)
    model = Net(BACKBONES[backbone](**({"dropout": dropout} if dropout else {})), loss)
    schedule = paddle.optimizer.lr.StepDecay(0.1, 1000)
    case = {
        "model": model,
        "rows": models.classification_rows(4 * BATCH, LENGTH),
        "trainer_class": with_step(stack.StockTrainer if stock else stack.Trainer, step),
        "extras": {"optimizers": (paddle.optimizer.SGD(schedule, parameters=model.parameters()), schedule)},
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": 8,
    }
    return cases.build(output_dir, case, **arguments)


def update(trainer):
    """What training adds to the parameters, and then all other state."""
    model = trainer.model
    before = cases.flat(model.parameters())
    trainer.train()
    counts = [layer.calls for layer in model.sublayers() if isinstance(layer, Block)]
    buffers = [buffer for name, buffer in model.named_buffers() if name.endswith(("average", "centre"))]
    return cases.flat(model.parameters()) - before, np.concatenate([cases.flat(buffers), counts, model.history])


def assert_same_update(found, expected):
    assert cases.distance(found[0], expected[0]) < 1e-5
    np.testing.assert_allclose(found[1], expected[1], atol=1e-5)


def train_both_ways(output_dir, *job, size=2, **arguments):
    expected = update(build(output_dir, *job, stock=True, **arguments))
    said = cases.messages(logging.INFO)
    found = update(build(output_dir, *job, micro_batch_size=size, **arguments))
    return found, expected, [line for line in said if line.startswith("Micro-batches")]


@pytest.mark.parametrize("backbone", ["upstream", "own"])
@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss_gives_the_stock_update(isolated, tmp_path, backbone, loss):
    found, expected, [said] = isolated(train_both_ways, tmp_path, backbone, LOSSES[loss])
    assert_same_update(found, expected)
    assert ("batches run whole" if backbone == "own" else "Model runs in parts") in said


@pytest.mark.parametrize("step", STEPS)
def test_any_training_step_gives_the_stock_update(isolated, tmp_path, step):
    job = ("upstream", moving_average, STEPS[step])
    found, expected, said = isolated(train_both_ways, tmp_path, *job, size=3, gradient_accumulation_steps=2)
    assert_same_update(found, expected)
    assert ("keeps its graph" if step == "keeping_the_graph" else "runs in parts") in said[-1]


def reversing(model, ids):
    hidden = model.backbone(ids)[0]
    hidden.register_hook(lambda gradient: -gradient)
    return hidden


def frozen_for_a_pass(model, ids):
    parameters = model.backbone.parameters()[1:]
    for parameter in parameters:
        parameter.stop_gradient = True
    hidden = model.backbone(ids)[0]
    for parameter in parameters:
        parameter.stop_gradient = False
    return hidden + model.backbone(ids)[0] ** 2


def with_every_state(model, ids):
    outputs = model.backbone(ids, output_hidden_states=True, return_dict=True)
    return outputs.last_hidden_state + outputs.hidden_states[-1] ** 2 + outputs.hidden_states[1]


def penalised_by_its_slope(model, ids):
    pooled = model.backbone(ids)[1]
    [slope] = paddle.grad((pooled**2).sum(), [pooled], retain_graph=True)
    return (pooled * slope).unsqueeze(1)


def train_on_features(output_dir, backbone, encode):
    Net.features = lambda model, ids: encode(model, ids).mean(1)
    return train_both_ways(output_dir, backbone, contrastive)


@pytest.mark.parametrize(
    ("backbone", "encode", "split"),
    [
        ("upstream", reversing, "Model"),
        ("upstream", frozen_for_a_pass, "Model"),
        pytest.param("upstream", with_every_state, "BertModel", marks=stack.needs_paddlenlp),
        pytest.param("upstream", penalised_by_its_slope, "keeps its graph", marks=stack.needs_paddlenlp),
    ],
)
def test_whatever_the_loss_does_around_the_backbone(isolated, tmp_path, backbone, encode, split):
    found, expected, said = isolated(train_on_features, tmp_path, backbone, encode)
    assert_same_update(found, expected)
    assert split in said[-1]


def train_one_row_at_a_time(output_dir):
    """Paddle's own layer, whose output for one row could pass for a row."""

    def transposed(dropout=0.0):
        encoder = Encoder(lambda block, hidden: hidden + block.cell(hidden)[1].transpose([1, 0, 2]))
        encoder.block.cell = nn.Sequential(nn.Identity(), nn.GRU(WIDTH, WIDTH))
        return encoder

    BACKBONES["transposed"] = transposed
    return train_both_ways(output_dir, "transposed", size=1)[:2]


def test_an_output_with_its_rows_on_another_axis_is_not_joined(isolated, tmp_path):
    assert_same_update(*isolated(train_one_row_at_a_time, tmp_path))


def slope_and_difference(output_dir, backbone):
    """The gradient's own length, and how fast the loss really rises along it, with the same draws."""
    trainer = build(output_dir, backbone, contrastive, dropout=0.3, micro_batch_size=4)
    batch = {key: paddle.to_tensor(value) for key, value in models.collate(trainer.train_dataset.rows[:BATCH]).items()}

    def loss():
        paddle.seed(5)
        return float(trainer.training_step(trainer.model, dict(batch)))

    def move(distance):
        for parameter, gradient in gradients:
            parameter.set_value(parameter.numpy() + np.float32(distance / length) * gradient)
        return loss()

    first = loss()
    gradients = [(each, each.grad.numpy().copy()) for each in trainer.model.parameters() if each.grad is not None]
    length = np.sqrt(sum((gradient**2).sum() for _, gradient in gradients))
    assert float(trainer.training_step(trainer.model, dict(batch))) != first  # dropout is on
    return length, (move(1e-3) - move(-2e-3)) / 2e-3


@stack.needs_paddlenlp
def test_the_replay_draws_the_first_passes_dropout(isolated, tmp_path, capsys):
    slope, difference = isolated(slope_and_difference, tmp_path, "upstream")
    assert slope == pytest.approx(difference, rel=0.01)
    assert "BertModel runs in parts" in capsys.readouterr().err


def unused_parameters(output_dir):
    trainer = build(output_dir, "upstream", micro_batch_size=2, max_steps=1)
    trainer.train()
    return [name for name, parameter in trainer.model.named_parameters() if parameter.grad is None]


@stack.needs_paddlenlp
def test_what_the_loss_does_not_use_gets_no_gradient_and_so_no_weight_decay(isolated, tmp_path):
    assert "backbone.pooler.dense.weight" in isolated(unused_parameters, tmp_path)


def train_with_a_pooler_that_falls_idle(output_dir):
    """Momentum moves a parameter whose gradient is zero."""
    results = []
    for arguments in ({"stock": True}, {"micro_batch_size": 4}):
        trainer = build(output_dir, "upstream", max_steps=3, **arguments)
        model, state = trainer.model, lambda trainer=trainer: trainer.state

        def features(ids, model=model, state=state):
            hidden, pooled = model.backbone(ids)[:2]
            return hidden.mean(1) if state().global_step else pooled

        model.features = features
        trainer.optimizer = paddle.optimizer.Momentum(trainer.lr_scheduler, parameters=model.parameters())
        results.append((update(trainer), model.backbone.pooler.dense.bias.numpy()))
    return results


@stack.needs_paddlenlp
def test_a_parameter_that_falls_idle_keeps_its_gradient_of_zero(isolated, tmp_path):
    (expected, true_bias), (found, bias) = isolated(train_with_a_pooler_that_falls_idle, tmp_path)
    assert_same_update(found, expected)
    assert cases.distance(bias, true_bias) < 1e-5


def keep_the_graph_out_of_sight(output_dir):
    keywords = {"retain_graph": True}

    def step(trainer, _, model, inputs):
        trainer.compute_loss(model, inputs).backward(**keywords)

    build(output_dir, "upstream", plain, step, micro_batch_size=4).train()


def test_a_graph_that_is_kept_unannounced_is_an_error_before_backward(isolated, tmp_path):
    with pytest.raises(UnsplittableError, match=r"keeps its graph.*offload_activations=True"):
        isolated(keep_the_graph_out_of_sight, tmp_path)


def predict(output_dir, backbone, size):
    results = []
    for arguments in ({"stock": True}, {"micro_batch_size": size, "skip_memory_metrics": False}):
        trainer = build(output_dir, backbone, contrastive, **arguments)
        trainer.compute_metrics = lambda _: {}
        predicted = trainer.predict(models.classification_rows(8, LENGTH))
        results.append([*leaves(predicted[:2]), predicted.metrics["test_loss"]])
    return *results, [(record.stage, record.method) for record in records(output_dir, Splitting)]


@pytest.mark.parametrize(("backbone", "size", "method"), [("upstream", 3, "backbone"), ("own", 4, "whole")])
def test_predictions_keep_their_axes(isolated, tmp_path, backbone, size, method):
    expected, found, recorded = isolated(predict, tmp_path, backbone, size)
    assert [np.shape(array) for array in found[:2]] == [(8, 8), (5, 8)]
    for array, truth in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, truth, rtol=1e-5, atol=1e-5)
    assert recorded == [("test", method)]


def predict_with_declared_weights(output_dir):
    trainer = build(output_dir, "upstream", micro_batch_size=4)
    trainer.compute_metrics, trainer.micro_batch_weight = lambda _: {}, lambda *_: 0.5
    trainer.model.forward = lambda input_ids, labels: Net.forward(trainer.model, input_ids, labels)[:2]
    return trainer.predict(models.classification_rows(8, LENGTH)).predictions.shape


def test_declared_weights_do_not_cut_a_similarity_matrix(isolated, tmp_path):
    assert isolated(predict_with_declared_weights, tmp_path) == (8, 8)


def activations(output_dir, backbone, size):
    trainer = build(output_dir, backbone, contrastive, micro_batch_size=size, skip_memory_metrics=False)
    trainer.train_dataset = models.classification_rows(2 * BATCH, 128)
    return trainer.train().metrics["train_mem_tensor_peak"]


@stack.needs_peak_reset
def test_eight_parts_lower_the_peak(isolated, tmp_path):
    assert isolated(activations, tmp_path, "upstream", 2) < 0.3 * isolated(activations, tmp_path, "upstream", None)
