"""Jobs put together at random train as under the stock Trainer, and their code runs as often, under any settings."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.fitting import jobs
from tests.support import stack

PARTS = st.tuples(st.sampled_from(list(jobs.PLACES)), st.sampled_from(list(jobs.TWISTS)), st.integers(0, 2))
JOBS = st.builds(
    jobs.Job,
    model=st.sampled_from(list(jobs.MODELS)),
    parts=st.lists(PARTS, min_size=1, max_size=3, unique_by=lambda part: part[0]).map(tuple),
    accumulation=st.integers(1, 2),
)
UNASKED = {
    "micro_batch_size": st.sampled_from([None, 1, 4]),
    "offload_activations": st.sampled_from([None, True, False]),
    "auto_micro_batch": st.booleans(),
    "memory_budget": st.sampled_from([None, "90%"]),
}


def seeded(examples):
    """The jobs hardly depend on the stack, so the other two draw only the first of them."""
    if stack.FORMERS or stack.OLD_PADDLE:
        examples //= 3
    fixture = [HealthCheck.function_scoped_fixture]
    return settings(
        derandomize=True, deadline=None, max_examples=examples, suppress_health_check=fixture, phases=[Phase.generate]
    )


def both_ways(output_dir, job, is_full, arguments):
    expected = job.run(output_dir, stock=True)
    if is_full:
        jobs.always_nearly_full()
    try:
        return job.run(output_dir, **arguments), expected
    except jobs.REFUSALS as refusal:  # before training
        return jobs.Outcome([], {}, None, str(refusal)), expected


def may_split(arguments, is_full):
    adapts = arguments["auto_micro_batch"] or arguments["memory_budget"]
    return arguments["micro_batch_size"] or (is_full and adapts)


@pytest.mark.timeout(900)
@seeded(40)
@given(job=JOBS, is_full=st.booleans(), arguments=st.fixed_dictionaries(UNASKED))
def test_the_users_code_runs_as_often_and_gives_the_stock_update(isolated, tmp_path, job, is_full, arguments):
    found, expected = isolated(both_ways, tmp_path, job, is_full, arguments)
    jobs.assert_as_stock(found, expected, exactly=not may_split(arguments, is_full))


@pytest.mark.timeout(900)
@seeded(25)
@given(
    job=JOBS,
    is_full=st.booleans(),
    arguments=st.fixed_dictionaries(
        UNASKED | {"recompute_layers": st.integers(1, 2), "loss_chunk_size": st.sampled_from([None, None, 16])}
    ),
)
def test_what_they_ask_to_recompute_gives_the_stock_update_or_an_error(isolated, tmp_path, job, is_full, arguments):
    found, expected = isolated(both_ways, tmp_path, job, is_full, arguments)
    is_rearranged = may_split(arguments, is_full) or arguments["loss_chunk_size"]
    jobs.assert_same_updates(found, expected, exactly=not is_rearranged)
    assert found.refusal is None or found.refusal.startswith(("Cannot recompute", "Cannot chunk"))


@pytest.mark.parametrize("place", jobs.PLACES)
def test_code_that_is_added_in_any_place_ends_the_splitting(isolated, tmp_path, place):
    job = jobs.Job(parts=((place, "counting", 1),), accumulation=2)
    found, expected = isolated(both_ways, tmp_path, job, False, {"micro_batch_size": 2})
    assert expected.calls[0] > 0
    jobs.assert_as_stock(found, expected)


def test_a_backbone_that_runs_out_while_saving_a_tensor_still_gets_its_gradient(isolated, tmp_path):
    job = jobs.Job("own", (("as_second_pass", "watching", 0),))
    found, expected = isolated(both_ways, tmp_path, job, True, {"auto_micro_batch": True, "recompute_layers": 1})
    jobs.assert_as_stock(found, expected)
