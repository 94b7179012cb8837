"""What cannot be split is refused or warned of, never trained differently in silence."""

import types

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_trainer.arguments import TracingArguments
from paddle_trainer.levers.micro_batch.lever import MicroBatchLever
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from tests.fitting import cases
from tests.fitting.test_recovery import half
from tests.support import stack


def in_batch_negatives(logits, inputs, _):
    return functional.cross_entropy(logits @ logits.T, paddle.arange(logits.shape[0]))


def root_mean_square(logits, inputs, _):
    return (logits**2).mean().sqrt()


def centred_only_in_the_gradient(logits, inputs, _):
    """Its value is a plain mean, so only a check of the gradient finds it out."""
    extra = ((logits - logits.mean(axis=0)) ** 2).sum()
    return cases.each(logits, inputs).mean() + extra - extra.detach()


def train_as_upstreams(output_dir, loss_of):
    cases.as_if_upstreams()
    warned = cases.messages()
    return [cases.train(cases.build(output_dir, cases.on_mlp(loss_of), micro_batch_size=n)) for n in (2, None)], warned


@pytest.mark.parametrize("loss_of", [in_batch_negatives, root_mean_square, centred_only_in_the_gradient])
def test_a_librarys_loss_that_is_no_weighted_sum_is_not_split(isolated, tmp_path, loss_of):
    results, [warning] = isolated(train_as_upstreams, tmp_path, loss_of)
    cases.assert_same_training(*results)
    assert "no weighted sum" in warning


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
    loss = model(**inputs)[0]
    loss.backward()
    return loss.detach()


def train_with_own_step(output_dir, step):
    own, warned = type("Own", (stack.Trainer,), {"training_step": step, "micro_batch_weight": half}), cases.messages()
    cases.build(output_dir, {"trainer_class": own}, micro_batch_size=2).train()
    return warned


def test_declared_weights_need_compute_loss(isolated, tmp_path):
    with pytest.raises(UnsplittableError, match="not call compute_loss"):
        isolated(train_with_own_step, tmp_path, bypassing)


def test_declared_weights_warn_of_what_they_miss(isolated, tmp_path):
    [warning] = isolated(train_with_own_step, tmp_path, adding)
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
        MicroBatchLever().check(2, types.SimpleNamespace(args=args))
        assert changes.keys() <= vars(args).keys()
        vars(args).update(changes)
        with pytest.raises(UnsplittableError) as refusal:
            MicroBatchLever().check(2, types.SimpleNamespace(args=args))
        found.append(str(refusal.value))
    with pytest.raises(UnsplittableError):
        cases.build(output_dir, {}, past_index=2, auto_micro_batch=True)
    return found


def test_modes_that_cannot_be_split_are_named(isolated, tmp_path):
    names = ["stage2_overlap", "offloaded", "stage1_overlap", "past_index"]
    for name, message in zip(names, isolated(refusals, tmp_path), strict=True):
        assert name in message
