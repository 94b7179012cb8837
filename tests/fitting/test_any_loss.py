"""Losses and steps put together at random give the stock update, or a refusal before any weight changes."""

from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddle_trainer.fitting.splitting import UnsplittableError
from tests.fitting import cases
from tests.fitting import test_backbone as jobs


def summed(net, features, labels):
    return jobs.each(net, features, labels).sum() / 10


def of_one_class(net, features, labels):
    mask = (labels.flatten() == 1).astype("float32")
    return (jobs.each(net, features, labels, 1) * mask).sum() / mask.sum().clip(min=1)


def spread(net, features, labels):
    return ((features - features.mean(0)) ** 2).mean()


def root(net, features, labels):
    return (features**2).mean().sqrt()


def neighbours(net, features, labels):
    return (features * paddle.roll(features, 1, 0)).mean()


ROW_BY_ROW = (jobs.plain, summed, of_one_class)
ACROSS_ROWS = (jobs.contrastive, jobs.hardest, jobs.two_heads, jobs.moving_average, spread, root, neighbours)


@dataclass
class Loss:
    """Each term is a piece, its coefficient, and the pass from which it counts."""

    terms: list

    def __call__(self, net, features, labels):
        net.passes = getattr(net, "passes", 0) + 1
        late = (factor * piece(net, features, labels) for piece, factor, start in self.terms if net.passes > start)
        return sum(late, jobs.plain(net, features, labels) / 100)


def terms(pieces, starts):
    return st.lists(st.tuples(st.sampled_from(pieces), st.sampled_from([0.02, 1.0]), starts), min_size=1, max_size=3)


def train(output_dir, job, size, accumulation, has_room):
    arguments = {"gradient_accumulation_steps": accumulation, "max_steps": 4 // accumulation}
    expected = jobs.update(jobs.build(output_dir, *job, stock=True, **arguments))
    trainer, warned = jobs.build(output_dir, *job, micro_batch_size=size, **arguments), cases.messages()
    before = cases.flat(trainer.model.parameters())
    try:
        return jobs.update(trainer if has_room else cases.without_room(trainer)), expected, warned
    except UnsplittableError as refusal:
        assert np.array_equal(cases.flat(trainer.model.parameters()), before)
        return str(refusal), expected, warned


def seeded(examples):
    fixture = [HealthCheck.function_scoped_fixture]
    return settings(derandomize=True, deadline=None, max_examples=examples, suppress_health_check=fixture)


@pytest.mark.timeout(900)
@seeded(30)
@given(
    backbone=st.sampled_from(["upstream", "own"]) | st.sampled_from(list(jobs.BACKBONES)),
    loss=terms(ROW_BY_ROW + ACROSS_ROWS, st.integers(0, 3)).map(Loss),
    step=st.none() | st.sampled_from(list(jobs.STEPS.values())),
    size=st.integers(1, 9),
    accumulation=st.integers(1, 2),
)
def test_a_loss_that_fits_gives_the_stock_update(isolated, tmp_path, backbone, loss, step, size, accumulation):
    found, expected, _ = isolated(train, tmp_path, (backbone, loss, step), size, accumulation, True)
    jobs.assert_same_update(found, expected)


@pytest.mark.timeout(900)
@seeded(20)
@given(
    loss=(terms(ROW_BY_ROW, st.just(0)) | terms(ROW_BY_ROW + ACROSS_ROWS, st.just(0))).map(Loss),
    step=st.none() | st.sampled_from([jobs.fgm, jobs.clipped]),
    size=st.integers(1, 4),
)
def test_a_loss_that_does_not_fit_is_refused_or_said_to_be_unproved(isolated, tmp_path, loss, step, size):
    found, expected, warned = isolated(train, tmp_path, ("own", loss, step), size, 1, False)
    adds_up = step is None and all(piece in ROW_BY_ROW for piece, _, _ in loss.terms)
    if isinstance(found, str):
        assert "does not fit in memory" in found
        assert not adds_up or len({piece for piece, _, _ in loss.terms} & {summed}) > 0
    else:
        assert any("unproved" in line for line in warned)
        assert step is None
        if adds_up:
            jobs.assert_same_update(found, expected)
