"""Two real processes over gloo."""

import os
import signal

import numpy as np
import paddle
import pytest

from paddle_trainer.trace.reader import find_run
from paddle_trainer.trace.records import Peak, Step
from tests.support import models, stack
from tests.support.ranks import run_ranks, start_ranks
from tests.support.training import callback, make_trainer

pytestmark = stack.needs_paddlenlp


def train(output_dir, **arguments):
    trainer = make_trainer(output_dir, **arguments)
    trainer.train()
    return models.weights(trainer.model)


def test_each_rank_traces_itself_under_one_run_name_and_only_the_first_prints(start_child, tmp_path):
    children = start_ranks(start_child, train, tmp_path)
    traced = [child.result() for child in children]
    untraced, _ = run_ranks(start_child, train, tmp_path / "off", skip_memory_metrics=True)

    traces = find_run(tmp_path / "trace")
    assert [(trace.header.rank, trace.header.world_size) for trace in traces] == [(0, 2), (1, 2)]
    assert all([record.step for record in trace if isinstance(record, Step)] == [1, 2, 3, 4] for trace in traces)
    assert ["643 trainable" in child.output for child in children] == [True, False]
    for weights in traced:
        np.testing.assert_equal(weights, untraced)


def train_sharded(output_dir):
    model = models.Mlp(features=512, hidden=512, classes=256)
    rows = models.mlp_rows(features=512)
    trainer = make_trainer(output_dir, model, rows, sharding="stage1", sharding_parallel_degree=2)
    trainer.train()
    owned = trainer.optimizer._inner_opt._rank2params[paddle.distributed.get_rank()]
    return sum(int(parameter.size) * 4 for parameter in owned)


def test_under_sharding_each_rank_counts_the_optimizer_state_that_it_owns(start_child, tmp_path):
    owned = run_ranks(start_child, train_sharded, tmp_path)

    weights = 4 * (512 * 512 + 512 + 512 * 256 + 256)
    assert sum(owned) == weights
    for trace, own in zip(find_run(tmp_path), owned, strict=True):
        peak = [record for record in trace if isinstance(record, Peak)][-1]
        assert peak.parts.parameters == peak.parts.gradients == weights
        assert peak.parts.optimizer == pytest.approx(2 * own, rel=0.01)
        assert abs(peak.parts.other) < 0.01 * peak.bytes


def die_on_second_rank(output_dir):
    def die(state, **_):
        if state.global_step == 2 and paddle.distributed.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    train(output_dir, callbacks=[callback(on_step_begin=die)])


def test_a_dead_rank_leaves_no_other_hanging(start_child, tmp_path):
    survivor, victim = start_ranks(start_child, die_on_second_rank, tmp_path)

    assert victim.wait() == -signal.SIGKILL
    assert survivor.wait(timeout=60) != 0
