"""Advice never names a setting that the run would refuse, or that cannot help in its mode."""

import pytest
from msgspec.structs import replace

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.layout import SPLIT_MODEL_MODES, Layout
from paddle_trainer.trace import records
from paddle_trainer.trace.records import Breakdown, Usage
from paddle_trainer.units import GIB, MIB
from tests.analysis.helpers import finding, stepping, summary_of
from tests.report import runs
from tests.support.modes import LAYOUTS

MODES = {
    **LAYOUTS,
    **{names[-1]: (2, {names[-1]: 2 if len(names) > 1 else True}) for names in SPLIT_MODEL_MODES.values()},
    "overlap": (2, {"sharding": ["stage1"], "sharding_parallel_config": "enable_stage1_overlap"}),
    "past": (1, {"past_index": 2}),
    "fleet": (1, {"using_fleet_model": True}),
    "sharded fleet": (2, {"using_fleet_model": True, "sharding": ["stage1"]}),
}


def advised(summary):
    return [remedy.settings for remedy in finding(summary, "dominant_part").remedies if remedy.settings]


def troubled_runs():
    state = Breakdown(50 * MIB, 50 * MIB, 290 * MIB, 10 * MIB, 0, 0, 0)
    yield stepping(20, lambda step: {"reserved": Usage(GIB, GIB), "retries": 1}, peak=1000 * MIB)
    yield (replace(r, parts=state) if isinstance(r, records.Peak) else r for r in runs.training())
    yield runs.unfinished(runs.training(), "out_of_memory")


@pytest.mark.parametrize("name", MODES)
def test_every_finding_names_only_what_the_mode_allows(tmp_path, name):
    world_size, arguments = MODES[name]
    arguments = arguments | {"per_device_train_batch_size": 4}
    header = {"device": "gpu:0", "limits": [records.Limit(kind="device", bytes=GIB)], "world_size": world_size}
    findings = []
    for number, run in enumerate(troubled_runs()):
        for rank in range(world_size):
            runs.write(tmp_path / str(number), None if rank else run, rank=rank, arguments=arguments, **header)
        findings += summarize(tmp_path / str(number)).findings
    assert {"near_limit", "fragmentation", "out_of_memory", "dominant_part"} <= {each.id for each in findings}

    layout, advice = Layout.read(arguments, world_size), " ".join(each.advice for each in findings)
    assert ("micro_batch_size" in advice) == (layout.micro_batch_refusal is None)
    assert ("gradient_accumulation_steps" in advice) == (layout.micro_batch_refusal is not None and name != "fleet")
    assert ("auto_micro_batch" in advice) == (name in ("single", "data", "stage1"))
    assert ("sharding=" in advice) == (name in ("data", "use_expert_parallel", "enable_auto_parallel"))


@pytest.mark.parametrize(
    ("arguments", "rows", "expected"),
    [
        ({"micro_batch_size": 2}, 8, {"micro_batch_size": 1}),
        ({"micro_batch_size": 1}, 1, {}),
        ({}, 1, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
        ({"pipeline_parallel_degree": 2}, 8, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
        ({"pipeline_parallel_degree": 8}, 8, {}),
    ],
    ids=["already split", "at one row", "packed into one row", "both halves in flight", "every row in flight"],
)
def test_fewer_rows_are_advised_only_in_a_way_that_helps(tmp_path, arguments, rows, expected):
    run = (replace(r, shape=(rows, 128)) if isinstance(r, records.Peak) else r for r in runs.training())
    summary = summary_of(tmp_path, run, arguments=arguments | {"per_device_train_batch_size": 8})
    assert advised(summary) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("method", "size", "expected"),
    [("whole", 2, []), ("backbone", 1, []), ("backbone", 2, [{"micro_batch_size": 1}])],
)
def test_a_loss_that_sees_the_whole_batch_needs_a_smaller_batch(tmp_path, method, size, expected):
    run = [records.Splitting(stage="train", step=1, method=method, reason=""), *runs.training()]
    summary = summary_of(tmp_path, run, arguments={"per_device_train_batch_size": 4, "micro_batch_size": size})
    accumulate = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert advised(summary) == [*expected, accumulate]
