"""Paddle's saved-tensor hooks hold for all threads, and a collator that runs a model does so in the loader's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle import nn

from paddle_trainer.compat import saved_tensors
from tests.fitting.jobs import always_nearly_full, assert_identical
from tests.fitting.test_offload import MIDDLES, InnerGraph, both_ways, trained, trainer_of
from tests.support import models, stack


def hooks_are_free():
    with paddle.autograd.saved_tensors_hooks(print, print):
        return not saved_tensors.are_taken_over()


def train_beside_a_teacher(output_dir, **settings):
    teacher = nn.Sequential(*(nn.Linear(64, 64) for _ in range(200)))

    def collate(rows):
        teacher(paddle.ones([64, 64]))
        return models.collate(rows)

    job = {"rows": models.causal_rows(80), "extras": {"data_collator": collate}, "max_steps": 20}
    expected = trained(trainer_of(output_dir, models.llama(), base=stack.StockTrainer, skip_memory_metrics=True, **job))
    always_nearly_full()
    return trained(trainer_of(output_dir, models.llama(), **job, **settings)), expected, hooks_are_free()


@pytest.mark.parametrize("setting", [{"offload_activations": True}, {"recompute_layers": 2}], ids=str)
def test_a_collator_may_run_a_model_with_gradients_on(isolated, tmp_path, setting):
    found, expected, are_free = isolated(train_beside_a_teacher, tmp_path, **setting)
    assert_identical(found, expected)
    assert are_free


def forward_in_a_pool(output_dir):
    def tower(hidden):
        return InnerGraph.apply(hidden.tanh()).sin()

    with ThreadPoolExecutor(1) as pool:
        MIDDLES["in a pool"] = lambda model, hidden: pool.submit(tower, hidden).result()
        return both_ways(output_dir, "in a pool")


def test_a_part_of_forward_may_run_in_another_thread(isolated, tmp_path):
    found, expected, moved = isolated(forward_in_a_pool, tmp_path)
    assert_identical(found, expected)
    assert len(moved) == 3


def come_and_go_beside_a_busy_thread():
    """Gives the gradient of what the thread saved last."""
    values, results, has_begun, is_over = paddle.ones([4]), [None], threading.Event(), threading.Event()
    values.stop_gradient = False

    def keep_saving():
        while not is_over.is_set():
            results[0] = values.square().square().sum()
            has_begun.set()

    thread = threading.Thread(target=keep_saving)
    with saved_tensors.outlasting_other_threads():
        with saved_tensors.taken_over(print, print):
            thread.start()
            has_begun.wait()
        for _ in range(20_000):
            with saved_tensors.taken_over(print, print):
                is_over.wait(1e-5)
        is_over.set()
        thread.join()
    results[0].backward()
    return values.grad.tolist(), hooks_are_free()


def test_hooks_are_not_taken_away_under_a_thread_that_uses_them(isolated):
    assert isolated(come_and_go_beside_a_busy_thread) == ([4] * 4, True)
