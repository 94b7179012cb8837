"""Each rule on generated series: the shapes of trouble, and the healthy shapes that resemble them."""

import math
from random import Random

import pytest
from msgspec.structs import replace

from paddle_trainer.trace import records
from paddle_trainer.trace.records import Limit, Phases, Usage
from paddle_trainer.units import GIB, MIB, MILLISECOND
from tests.analysis.helpers import alarms, finding, stepping, summary_of
from tests.report import runs

LENGTHS = (20, 100, 3000)
HEALTHY = {
    "warm-up": lambda step, count: 500 * MIB * (1 - math.exp(-step / (count / 20))),
    "one jump": lambda step, count: 500 * MIB * (step > count / 2),
    "a late jump": lambda step, count: 500 * MIB * (step > count - 2),
    "two jumps": lambda step, count: 500 * MIB * ((step > count / 3) + (step > 0.8 * count)),
    "sawtooth": lambda step, count: 500 * MIB * (step % (count // 3 + 1)) / count,
    "noise": lambda step, count: Random(step).randrange(200 * MIB),
    "high water of random batches": lambda step, count: 300 * MIB * (1 - 1 / step),
    "a few bytes a step": lambda step, count: 100 * step,
}
LEAKS = {
    "steady": lambda step: step * MIB,
    "noisy": lambda step: step * MIB + Random(step).randrange(20 * MIB),
    "at each log": lambda step: step // 10 * 10 * MIB,
    "begun late": lambda step: max(step - 800, 0) * MIB,
    "after a warm-up": lambda step: (min(step, 20) * 30 + step) * MIB,
}


def growing(memory, extra):
    def change(step):
        size = GIB + round(extra(step))
        return {"live": size} if memory == "tensors" else {"rss": Usage(size, size)}

    return change


@pytest.mark.parametrize("memory", ["tensors", "process"])
@pytest.mark.parametrize("shape", HEALTHY)
def test_healthy_memory_is_no_growth(tmp_path, memory, shape):
    for count in LENGTHS:
        run = stepping(count, growing(memory, lambda step, count=count: HEALTHY[shape](step, count)))
        assert alarms(summary_of(tmp_path, run)) == [], count


@pytest.mark.parametrize("memory", ["tensors", "process"])
@pytest.mark.parametrize("shape", LEAKS)
def test_a_leak_is_found_with_its_rate(tmp_path, memory, shape):
    evidence = finding(summary_of(tmp_path, stepping(1000, growing(memory, LEAKS[shape]))), "memory_growth").evidence
    assert evidence["memory"] == memory and evidence["bytes_per_step"] == pytest.approx(MIB, rel=0.1)


def test_the_steps_left_count_what_others_hold_of_the_limit(tmp_path):
    summary = summary_of(tmp_path, stepping(1024, growing("process", LEAKS["steady"])))
    assert finding(summary, "memory_growth").evidence["steps_left"] == (16 - 1 - 2) * 1024


def test_tensors_that_the_last_collection_frees_were_garbage(tmp_path):
    *body, end = stepping(100, growing("tensors", LEAKS["steady"]))
    for kept, expected in ((GIB, []), (GIB + 100 * MIB, ["memory_growth"])):
        assert alarms(summary_of(tmp_path, [*body, replace(end, tensors=Usage(kept, 2 * GIB))])) == expected


def test_a_heap_that_follows_ever_longer_batches_is_no_leak(tmp_path):
    def longer(step):
        return growing("process", LEAKS["steady"])(step) | {"peaks": Phases(0, 100 * MIB + step * MIB, 0, 0, 0)}

    assert alarms(summary_of(tmp_path, stepping(200, longer))) == []


def waiting(wait):
    return lambda step: {"times": Phases(wait(step) * MILLISECOND, 30 * MILLISECOND, 60 * MILLISECOND, 0, 0)}


@pytest.mark.parametrize(
    ("wait", "workers", "advised"),
    [
        (lambda step: 180, 0, 3),
        (lambda step: 60, 0, 2),  # one worker is no faster than the thread that it replaces
        (lambda step: 400 * (step % 4 == 0), 4, 9),
        (lambda step: 9000 * (step == 1), 0, None),
        (lambda step: 9000 * (step == 50), 0, None),
        (lambda step: 900 * (step % 20 == 0), 2, None),
        (lambda step: 10, 0, None),
    ],
    ids=["always", "less than the work", "in rounds", "first batch", "one stall", "epochs starting", "a little"],
)
def test_only_regular_waits_for_data_count(tmp_path, wait, workers, advised):
    summary = summary_of(tmp_path, stepping(100, waiting(wait)), arguments={"dataloader_num_workers": workers})
    found = [item.evidence["workers"] for item in summary.findings if item.id == "input_bound"]
    assert found == ([advised] if advised else [])


@pytest.mark.parametrize(
    ("reserved", "capacity", "expected"),
    [
        (420, 430, ["near_limit"]),
        (500, 510, []),
        (900, 8000, []),
        (900, 1000, ["fragmentation"]),
        (1300, 8000, ["fragmentation"]),
    ],
)
def test_the_allocators_cache_is_no_shortage(tmp_path, reserved, capacity, expected):
    run = stepping(10, lambda step: {"reserved": Usage(reserved * MIB, reserved * MIB)})
    summary = summary_of(tmp_path, run, device="gpu:0", limits=[Limit(kind="device", bytes=capacity * MIB)])
    assert alarms(summary) == expected


@pytest.mark.parametrize(("row_bytes", "severities"), [(20, []), (MIB, ["warning"]), (8 * MIB, ["error"])])
def test_predictions_that_cannot_fit_are_an_error(tmp_path, row_bytes, severities):
    pile = records.Predictions(at=1, stage="eval", batches=1, rows=4, row_bytes=row_bytes, total_rows=1000, rss=GIB)
    summary = summary_of(tmp_path, [*runs.training(), pile])
    assert [item.severity for item in summary.findings if item.id == "eval_accumulation"] == severities


def test_advice_leaves_out_what_the_run_already_uses(tmp_path):
    model = replace(runs.header().model, blocks=["blocks.0", "blocks.1"])
    plain, recomputing = (
        finding(summary_of(tmp_path, model=model, arguments={"recompute_layers": count}), "dominant_part").advice
        for count in (None, 2)
    )
    assert "recompute_layers=2" in plain and "recompute" not in recomputing
