import random

import pytest

from paddle_trainer.analysis.comparison import sample_steps
from paddle_trainer.trace.records import Step


def noisy_sample(noise, steps, factor=1.0):
    """Steps that vary by 10%, each much like the one before, and one in 50 stalls."""
    drift, records = noise.gauss(0, 0.1), []
    for number in range(1, steps + 1):
        drift = 0.5 * drift + noise.gauss(0, 0.087)
        stall = 5 if noise.random() < 0.02 else 1
        records.append(Step(step=number, at=0, wall=int(1e8 * factor * (1 + drift) * stall)))
    return sample_steps(records, 1, steps)


@pytest.mark.parametrize(("steps", "most"), [(6, 0.1), (20, 0.05), (200, 0.02)])
def test_two_runs_of_one_noisy_job_seldom_differ(steps, most):
    noise = random.Random(steps)
    alarms = sum(noisy_sample(noise, steps).is_surely_slower_than(noisy_sample(noise, steps)) for _ in range(200))
    assert alarms <= most * 200


def test_a_real_slowdown_shows_through_the_same_noise():
    noise = random.Random(0)
    caught = sum(noisy_sample(noise, 200, 1.3).is_surely_slower_than(noisy_sample(noise, 200)) for _ in range(100))
    assert caught >= 90


def test_after_a_resume_the_warm_up_is_the_new_runs():
    records = [Step(step=number, at=0, wall=900 if number < 504 else 100) for number in range(501, 509)]
    sample = sample_steps(records, 501, 8)
    assert (sample.steps, sample.blocks) == (5, [100] * 5)
