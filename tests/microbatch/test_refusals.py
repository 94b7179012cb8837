"""What cannot be split is refused or warned of, never trained differently in silence."""

import types

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_trainer.microbatch.errors import UnsplittableError
from paddle_trainer.training.arguments import TracingArguments
from paddle_trainer.training.micro_batching.ranks import refuse_unsupported_modes
from tests.microbatch import cases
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
    cases.build(output_dir, cases.on_mlp(loss_of), micro_batch_size=size).train()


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
def test_a_loss_whose_rows_affect_each_other_is_refused(isolated, tmp_path, loss_of, size):
    with pytest.raises(UnsplittableError, match=r"no weighted sum.*micro_batch_weight"):
        isolated(train, tmp_path, loss_of, size)


def train_with_batch_norm(output_dir):
    model = models.Mlp()
    model.activation = paddle.nn.BatchNorm1D(32)
    cases.build(output_dir, {"model": model}, micro_batch_size=2).train()


def test_batch_norm_is_refused_by_name(isolated, tmp_path):
    with pytest.raises(UnsplittableError, match="'activation' normalises over the rows"):
        isolated(train_with_batch_norm, tmp_path)


def evaluate_with_negatives(output_dir):
    warned = cases.messages()
    trainers = [cases.build(output_dir, cases.on_mlp(in_batch_negatives), micro_batch_size=size) for size in (None, 2)]
    return [trainer.evaluate()["eval_loss"] for trainer in trainers], warned


def test_evaluation_runs_such_a_loss_whole_and_says_so(isolated, tmp_path):
    (whole, split), [warning] = isolated(evaluate_with_negatives, tmp_path)
    assert split == whole
    assert "Evaluating whole batches" in warning


def train_with_noise(output_dir):
    warned = cases.messages()
    train(output_dir, lambda logits, inputs, _: cases.each(logits + paddle.randn(logits.shape), inputs).mean(), 2)
    return warned


def test_a_random_loss_trains_with_a_warning(isolated, tmp_path):
    [warning] = isolated(train_with_noise, tmp_path)
    assert "Could not check" in warning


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


def train_with_own_step(output_dir, uses_compute_loss):
    class Own(stack.Trainer):
        def training_step(self, model, inputs):
            loss = (self.compute_loss(model, inputs) if uses_compute_loss else model(**inputs)[0]) + 1
            loss.backward()
            return loss.detach()

    warned = cases.messages()
    cases.build(output_dir, {"trainer_class": Own}, micro_batch_size=2).train()
    return warned


def test_a_training_step_with_a_loss_of_its_own_is_noticed(isolated, tmp_path):
    [warning] = isolated(train_with_own_step, tmp_path, True)
    assert "move it into compute_loss" in warning
    with pytest.raises(UnsplittableError, match="does not call compute_loss"):
        isolated(train_with_own_step, tmp_path, False)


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
        {"sharding": [option.SHARD_GRAD_OP]},
        {"sharding": [option.FULL_SHARD]},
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
    names = ["stage2", "stage3", "stage1_overlap", "past_index"]
    for name, message in zip(names, isolated(refusals, tmp_path), strict=True):
        assert name in message
