"""Micro-batches in two real processes."""

import numpy as np
import paddle
import pytest

from paddle_trainer.fitting import ranks
from tests.fitting import cases
from tests.fitting.test_recovery import Hungry, build, limited
from tests.support import models, stack
from tests.support.ranks import run_ranks, start_ranks


def train_whole_and_split(output_dir, **arguments):
    averagings, average = [], ranks.average_gradients
    ranks.average_gradients = lambda *args: averagings.append(average(*args))
    results, synchronising_passes = [], []
    for size in (None, 3):
        model = models.llama()
        case = {"model": model, "rows": cases.uneven_rows(28), "learning_rate": 1e-3, **arguments}
        trainer = cases.build(output_dir, case, micro_batch_size=size, gradient_accumulation_steps=2)
        if size:
            model.register_forward_pre_hook(
                lambda *_, trainer=trainer: synchronising_passes.append(
                    getattr(trainer.model_wrapped, "grad_need_sync", False)
                )
            )
        results.append(cases.train(trainer))
    return *results, len(averagings), any(synchronising_passes)


def test_gradients_are_averaged_once_a_step_and_match_the_unsplit_run(start_child, tmp_path):
    results = run_ranks(start_child, train_whole_and_split, tmp_path)
    for whole, split, averagings, synchronised_in_a_pass in results:
        cases.assert_same_training(split, whole)
        assert cases.distance(split["weights"], whole["weights"]) < 1e-5
        assert (averagings, synchronised_in_a_pass) == (2, False)
    np.testing.assert_array_equal(results[0][1]["weights"], results[1][1]["weights"])


def train_sharded(output_dir, size):
    case = {"model": models.llama(), "rows": cases.uneven_rows(28), "learning_rate": 1e-3}
    case["max_grad_norm"] = 0  # PaddleFormers fails to clip when it shards whole parameters
    degree = {"sharding_parallel_size" if stack.FORMERS else "sharding_parallel_degree": 2}
    return cases.train(cases.build(output_dir, case, micro_batch_size=size, sharding="stage1", **degree))


@pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 cannot shard on a CPU")
def test_sharding_stage_1_matches_the_unsplit_run(start_child, tmp_path):
    whole, split = (run_ranks(start_child, train_sharded, tmp_path, size)[0] for size in (None, 3))
    assert [log["loss"] for log in split["logs"]] == pytest.approx([log["loss"] for log in whole["logs"]], rel=1e-5)
    assert cases.distance(split["weights"], whole["weights"]) < 1e-5


def train_with_a_layer_that_one_rank_skips(output_dir):
    results = []
    for size in (None, 2):
        model = models.Mlp()
        model.extra, model.unused = paddle.nn.Linear(3, 3), paddle.nn.Linear(3, 3)
        if paddle.distributed.get_rank() == 1:
            model.head.register_forward_post_hook(lambda layer, _, logits, model=model: model.extra(logits))
        results.append(cases.train(cases.build(output_dir, {"model": model}, micro_batch_size=size, max_steps=1)))
    return results


@pytest.mark.skipif(stack.OLD_PADDLE, reason="on a CPU, Paddle 2's own DataParallel does not average it")
def test_a_parameter_that_one_rank_does_not_use_is_averaged_too(start_child, tmp_path):
    for whole, split in run_ranks(start_child, train_with_a_layer_that_one_rank_skips, tmp_path):
        cases.assert_same_training(split, whole)


def train_with_one_rank_short(output_dir, need):
    arguments = {"widths": [1] * 4, "gradient_accumulation_steps": 2}
    expected = cases.train(build(output_dir / "whole", Hungry(), **arguments))
    is_short = paddle.distributed.get_rank() == 1
    model, callbacks = (Hungry(backward=need), [limited(300)]) if is_short else (Hungry(), [])
    warned = cases.messages()
    found = cases.train(build(output_dir, model, auto_micro_batch=True, callbacks=callbacks, **arguments))
    return found, expected, warned


def test_one_rank_recovers_alone(start_child, tmp_path):
    first, second = run_ranks(start_child, train_with_one_rank_short, tmp_path, 48)
    for found, expected, _ in (first, second):
        cases.assert_same_training(found, expected)
    np.testing.assert_array_equal(first[0]["weights"], second[0]["weights"])
    assert (first[2], second[2][0]) == ([], "Rank 1: Out of memory. Trying again with a micro-batch size of 4.")


def test_both_ranks_stop_when_one_cannot_fit_a_row(start_child, tmp_path):
    first, second = start_ranks(start_child, train_with_one_rank_short, tmp_path, 400)
    with pytest.raises(RuntimeError, match="rank 1 could not fit its batch"):
        first.result(timeout=120)
    with pytest.raises((MemoryError, OSError), match="ResourceExhausted"):
        second.result(timeout=120)
