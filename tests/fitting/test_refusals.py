"""What cannot be split is refused or warned of, never trained differently in silence."""

import types

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_trainer.arguments import TracingArguments
from paddle_trainer.fitting.exchange import refuse_unsupported_modes
from paddle_trainer.fitting.splitting import UnsplittableError
from tests.fitting import cases
from tests.fitting.test_recovery import half
from tests.support import models, stack


def in_batch_negatives(logits, inputs, _):
    return functional.cross_entropy(logits @ logits.T, paddle.arange(logits.shape[0]))


def slightly_contrastive(logits, inputs, trainer):
    return cases.each(logits, inputs).mean() + 0.01 * in_batch_negatives(logits, inputs, trainer)


def root_mean_square(logits, inputs, _):
    return (logits**2).mean().sqrt()


def centred_only_in_the_gradient(logits, inputs, _):
    """Its value is a plain mean, so only a check of the gradient finds it out."""
    extra = ((logits - logits.mean(axis=0)) ** 2).sum()
    return cases.each(logits, inputs).mean() + extra - extra.detach()


def contrastive_only_in_training(logits, inputs, trainer):
    return in_batch_negatives(logits, inputs, trainer) if trainer.model.training else logits.mean()


def train(output_dir, loss_of, size):
    cases.without_room(cases.build(output_dir, cases.on_mlp(loss_of), micro_batch_size=size)).train()


@pytest.mark.parametrize(
    ("loss_of", "size"),
    [
        (in_batch_negatives, 1),
        (slightly_contrastive, 4),
        (root_mean_square, 2),
        (centred_only_in_the_gradient, 3),
        (contrastive_only_in_training, 2),
    ],
)
def test_a_loss_whose_rows_affect_each_other_and_that_does_not_fit_is_refused(isolated, tmp_path, loss_of, size):
    with pytest.raises(UnsplittableError, match=r"does not fit in memory.*no weighted sum.*micro_batch_weight"):
        isolated(train, tmp_path, loss_of, size)


class Averaging(models.Mlp):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", paddle.zeros([16]))

    def forward(self, features, labels=None):
        self.centre = 0.9 * self.centre + 0.1 * features.mean(0)
        return super().forward(features, labels)


class Counting(models.Mlp):
    calls = 0

    def forward(self, features, labels=None):
        self.calls += 1
        return super().forward(features * self.calls, labels)


def with_batch_norm():
    model = models.Mlp()
    model.activation = paddle.nn.BatchNorm1D(32)
    return model


def train_model(output_dir, build):
    cases.without_room(cases.build(output_dir, {"model": build()}, micro_batch_size=2)).train()


@pytest.mark.parametrize(
    ("build", "cause"),
    [(with_batch_norm, "BatchNorm1D normalises over the samples"), (Averaging, "the state"), (Counting, "the state")],
)
def test_a_model_with_state_that_does_not_fit_is_refused(isolated, tmp_path, build, cause):
    with pytest.raises(UnsplittableError, match=cause):
        isolated(train_model, tmp_path, build)


def evaluate_with_negatives(output_dir):
    cases.without_room(cases.build(output_dir, cases.on_mlp(in_batch_negatives), micro_batch_size=2)).evaluate()


def test_evaluation_refuses_such_a_loss_too(isolated, tmp_path):
    with pytest.raises(UnsplittableError, match=r"no weighted sum.*per_device_eval_batch_size"):
        isolated(evaluate_with_negatives, tmp_path)


def train_with_noise(output_dir):
    warned = cases.messages()
    train(output_dir, lambda logits, inputs, _: cases.each(logits + paddle.randn(logits.shape), inputs).mean(), 2)
    return warned


def test_a_random_loss_trains_with_a_warning(isolated, tmp_path):
    [warning] = isolated(train_with_noise, tmp_path)
    assert "unproved" in warning and "random" in warning


def train_with_own_weight(output_dir, weight):
    case = cases.on_mlp(in_batch_negatives)
    case["trainer_class"].micro_batch_weight = lambda self, part, batch: (
        weight * len(part["labels"]) / len(batch["labels"])
    )
    own = cases.train(cases.build(output_dir, case, per_device_train_batch_size=6, micro_batch_size=3, max_steps=1))
    halves = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 1}
    return own, cases.train(cases.build(output_dir, cases.on_mlp(in_batch_negatives), **halves))


def test_a_users_weights_are_taken_unchecked(isolated, tmp_path):
    cases.assert_same_training(*isolated(train_with_own_weight, tmp_path, 1))
    with pytest.raises(ValueError, match="micro_batch_weight must return a number"):
        isolated(train_with_own_weight, tmp_path, np.nan)


def adding(trainer, model, inputs):
    loss = trainer.compute_loss(model, inputs) + 1
    loss.backward()
    return loss.detach()


def bypassing(trainer, model, inputs):
    if len(inputs["labels"]) > 4:
        raise MemoryError
    loss = model(**inputs)[0]
    loss.backward()
    return loss.detach()


def clipping(trainer, model, inputs):
    loss = stack.Trainer.training_step(trainer, model, inputs)
    model.head.weight.grad = model.head.weight.grad.clip(-1e-3, 1e-3)
    return loss


def twice(trainer, model, inputs):
    stack.Trainer.training_step(trainer, model, dict(inputs))
    return stack.Trainer.training_step(trainer, model, inputs)


def train_with_own_step(output_dir, step, **methods):
    own, warned = type("Own", (stack.Trainer,), {"training_step": step, **methods}), cases.messages()
    cases.without_room(cases.build(output_dir, {"trainer_class": own}, micro_batch_size=2)).train()
    return warned


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (adding, "adds to the loss"),
        (bypassing, "not call compute_loss"),
        (clipping, "edits"),
        (twice, "more than once"),
    ],
)
def test_a_training_step_that_weights_would_change_is_refused(isolated, tmp_path, step, cause):
    with pytest.raises(UnsplittableError, match=cause):
        isolated(train_with_own_step, tmp_path, step)


def test_declared_weights_warn_of_what_they_miss(isolated, tmp_path):
    [warning] = isolated(train_with_own_step, tmp_path, adding, micro_batch_weight=half)
    assert "move it into compute_loss" in warning


@pytest.mark.parametrize("size", [0, -1, 2.5, True, "4"])
def test_a_size_that_is_no_number_of_rows_is_refused(size):
    with pytest.raises(ValueError, match="micro_batch_size must be a whole number"):
        TracingArguments(micro_batch_size=size)


def parse(*flags):
    parser = stack.PdArgumentParser(stack.TrainingArguments)
    parser.set_defaults(amp_master_grad=False)
    [args] = parser.parse_args_into_dataclasses(["--output_dir", "out", "--device", "cpu", *flags])
    return args.micro_batch_size, args.auto_micro_batch


def test_the_arguments_parse(isolated):
    assert isolated(parse, "--micro_batch_size", "3", "--auto_micro_batch") == (3, True)
    with pytest.raises(ValueError, match="micro_batch_size"):
        isolated(parse, "--micro_batch_size", "0")


def refusals(output_dir):
    """These modes cannot start on a CPU, so they are set on real arguments afterwards."""
    option = stack.upstream("trainer.trainer_utils").ShardingOption
    found = []
    for changes in (
        {"sharding": [option.SHARD_GRAD_OP], "sharding_parallel_config": "enable_stage2_overlap"},
        {"sharding": [option.FULL_SHARD, option.OFFLOAD]},
        {"sharding": [option.SHARD_OP], "sharding_parallel_config": "enable_stage1_overlap"},
        {"past_index": 2},
    ):
        args = stack.arguments(output_dir)
        refuse_unsupported_modes(types.SimpleNamespace(args=args))
        assert changes.keys() <= vars(args).keys()
        vars(args).update(changes)
        with pytest.raises(UnsplittableError) as refusal:
            refuse_unsupported_modes(types.SimpleNamespace(args=args))
        found.append(str(refusal.value))
    with pytest.raises(UnsplittableError):
        cases.build(output_dir, {}, past_index=2, auto_micro_batch=True)
    return found


def test_modes_that_cannot_be_split_are_named(isolated, tmp_path):
    names = ["stage2_overlap", "offloaded", "stage1_overlap", "past_index"]
    for name, message in zip(names, isolated(refusals, tmp_path), strict=True):
        assert name in message
