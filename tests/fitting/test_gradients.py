"""A split batch has the whole batch's gradient, loss and outputs, whatever the loss divides by."""

import logging

import numpy as np
import paddle
import pytest

from paddle_trainer.nesting import leaves
from tests.fitting import cases
from tests.support import models, stack

# PaddleFormers' Llama counts labels, where PaddleNLP's counts losses above zero.
UNPREDICTABLE = {"question answering", *([] if stack.FORMERS else ["llama with losses of zero"])}


def train_and_predict(output_dir, name, sizes, **arguments):
    results, warned, said = [], cases.messages(), cases.messages(logging.INFO)
    for size in sizes:
        trainer = cases.build(output_dir, cases.CASES[name](), micro_batch_size=size, **arguments)
        results.append(cases.train(trainer) | {"outputs": []})
        if not (stack.FORMERS and "lora" in name):
            trainer.compute_metrics = lambda _: {}  # without it, upstream keeps no outputs
            predicted = trainer.predict(trainer.eval_dataset)
            results[-1]["outputs"] = [*leaves(predicted[:2]), predicted.metrics["test_loss"]]
    return results, warned, said


def assert_same_results(whole, *split):
    for found in split:
        cases.assert_same_training(found, whole)
        for output, expected in zip(found["outputs"], whole["outputs"], strict=True):
            np.testing.assert_allclose(output, expected, atol=1e-5 * np.abs(expected).max())


def measures(said):
    return any("extra forward pass" in line for line in said)


@pytest.mark.parametrize("name", cases.UPSTREAMS)
def test_upstreams_own_losses_are_weighted(isolated, tmp_path, name):
    results, warned, said = isolated(train_and_predict, tmp_path, name, [None, 3, 1])
    assert_same_results(*results)
    assert not warned
    assert {line.rpartition("because ")[2] for line in said if "Micro-batches" in line} == {
        "the loss is upstream's own."
    }
    assert measures(said) == (name in UNPREDICTABLE)
    assert all("modeling.py:" in line for line in said if measures([line]))


@pytest.mark.parametrize("name", cases.USERS)
def test_a_users_loss_runs_whole(isolated, tmp_path, name):
    results, warned, said = isolated(train_and_predict, tmp_path, name, [None, 3])
    assert_same_results(*results)
    assert not warned if name == "pretraining with a criterion" else "batches run whole" in warned[0]
    assert not any("weighted" in line for line in said)


@pytest.mark.parametrize("name", ["llama", "llama with losses of zero"])
def test_with_accumulation(isolated, tmp_path, name):
    (whole, split), _, _ = isolated(train_and_predict, tmp_path, name, [None, 3], gradient_accumulation_steps=2)
    cases.assert_same_training(split, whole)


def train_by_accumulation(output_dir):
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": cases.BATCH}
    rows = models.Rows(row for row in cases.uneven_rows(40).rows if row["labels"][0] >= 0)
    return [
        cases.train(cases.build(output_dir, {"model": models.llama(), "rows": rows}, **each))["gradients"][0]
        for each in ({}, {"micro_batch_size": 1}, arguments)
    ]


def test_accumulating_by_hand_is_wrong_on_the_same_rows(isolated, tmp_path):
    whole, split, accumulated = isolated(train_by_accumulation, tmp_path)
    assert cases.distance(split, whole) < 1e-5
    assert cases.distance(accumulated, whole) > 0.3


def train_on_labels_that_turn_uneven(output_dir, loss_of):
    """In the first batch every count gives the same weights."""
    cases.as_if_upstreams()
    results = []
    for size in (None, 2):
        case = cases.on_mlp(loss_of)
        for row in case["rows"].rows[: cases.BATCH]:
            row["mask"] = np.float32(1)
        results.append(cases.train(cases.build(output_dir, case, micro_batch_size=size)))
    return results


@pytest.mark.parametrize("loss_of", [cases.masked_mean, cases.counted_in_python])
def test_an_even_first_batch_does_not_settle_the_weights(isolated, tmp_path, loss_of):
    whole, split = isolated(train_on_labels_that_turn_uneven, tmp_path, loss_of)
    cases.assert_same_training(split, whole)


def train_with_loss_scaling(output_dir, size):
    cases.as_if_upstreams()
    trainer = cases.build(output_dir, cases.CASES["masked mean"](), micro_batch_size=size)
    # The model stays in float32. The scaler turns itself off on a CPU, and unless it believes in float16.
    paddle.amp.grad_scaler.amp_global_state().amp_dtype = "float16"
    trainer.scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
    trainer.do_grad_scaling, trainer._wrap_model = True, lambda model, training=True: model
    plain = cases.train(cases.build(output_dir, cases.CASES["masked mean"]()))
    return cases.train(trainer), plain | {"gradients": [1024 * gradient for gradient in plain["gradients"]]}


def test_a_scaled_loss_gives_the_scaled_gradient(on_device, tmp_path):
    cases.assert_same_training(*on_device(train_with_loss_scaling, tmp_path, 3))
