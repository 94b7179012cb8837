"""Which rank is blamed, from generated traces of ranks on GPUs."""

import time

import pytest
from msgspec.structs import replace

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.host.processes import this_process
from paddle_trainer.session.peers import stall_of_run
from paddle_trainer.trace import records
from paddle_trainer.trace.reader import read_trace
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, WORK, Frame
from paddle_trainer.units import SECOND
from tests.report import runs

PADDLE = "/site-packages/paddle"
ITEM = Frame(file=f"{PADDLE}/base/dygraph/tensor_patch_methods.py", line=1, function="item")
BARRIER = Frame(file=f"{PADDLE}/distributed/communication/group.py", line=1, function="barrier")
MINUTE, HOUR = 60 * SECOND, 3600 * SECOND


def steps(count):
    return list(runs.training((runs.STEP,) * count))[:-1]


def halted(finished, passes, phase, line, inside=None, activity=WORK, before=()):
    """A rank that stands still on that line of its script."""
    step, since = finished + bool(passes or phase == "data"), finished * runs.STEP
    stack = [*filter(None, [inside]), Frame(file="/paddle/train.py", line=line, function="train")]
    stall = records.Stall(
        at=since + 30 * SECOND,
        since=since,
        stage="train",
        step=step,
        phase=phase,
        threads=[records.Stack(name="MainThread", frames=stack)],
        activity=DEVICE_READ if inside is ITEM else activity,
        progress=(finished, passes),
    )
    position = records.Position(at=since, stage="train", step=step, phase=phase, progress=stall.progress)
    return [position, *steps(finished), *before, stall]


def ended(rank):
    return [*rank, replace(rank[-1], has_ended=True)]


def busy(finished, stage, phase, seen_until, before=()):
    """A rank that has recorded no stall."""
    step = finished + (stage == "train" and phase != "save")
    position = records.Position(at=finished * runs.STEP, stage=stage, step=step, phase=phase)
    return [position, records.Pulse(at=seen_until, rss=1), *steps(finished), *before]


def verdict(folder, ranks, age=MINUTE, **header):
    header = {"world_size": len(ranks), "device": "gpu:0", "process": this_process()} | header
    for number, rank in enumerate(ranks):
        runs.write(folder, rank, rank=number, started=time.time_ns() - age, **header)
    return next((finding for finding in summarize(folder).findings if finding.id == "stall"), None)


@pytest.mark.parametrize(
    ("stuck", "waiting"),
    [
        (halted(9, 1, "forward", 1), halted(9, 1, "other", 2)),
        (halted(9, 1, "backward", 1), halted(9, 2, "forward", 2)),
        (halted(9, 3, "other", 1), halted(9, 4, "data", 2)),
        (halted(9, 1, "other", 1), halted(9, 1, "optimizer", 2)),
        (halted(9, 1, "optimizer", 1), halted(10, 1, "forward", 2)),
        (halted(9, 1, "forward", 1), halted(9, 1, "forward", 2, ITEM)),
        (halted(9, 0, "data", 1, activity=OWN_CODE), halted(10, 0, "other", 2, activity=OWN_CODE)),
    ],
    ids=["after backward", "a pass on", "a batch on", "in the optimizer", "a step on", "in a read", "in own code"],
)
def test_the_hindmost_rank_is_blamed_even_if_most_are_with_it(tmp_path, stuck, waiting):
    found = verdict(tmp_path, [waiting, stuck, stuck])
    assert found.message.startswith("Ranks 1, 2 are stuck in `train` (train.py:1)") and found.rank == 1
    assert "; rank 0 waits for them in `train` (train.py:2)" in found.message


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        ([halted(9, 1, "forward", 1), halted(9, 1, "backward", 2)], {}),
        ([halted(9, 0, "log", 1, ITEM), halted(9, 1, "other", 2, ITEM)], {}),
        ([halted(9, 0, "log", 1, ITEM)] * 2, {}),
        ([halted(9, 1, "forward", 1), halted(9, 1, "other", 2)], {"pipeline_parallel_degree": 2}),
    ],
    ids=["in one pass", "the hindmost waits too", "all wait", "stages"],
)
def test_it_says_so_when_it_cannot_tell(tmp_path, ranks, arguments):
    found = verdict(tmp_path, ranks, arguments=arguments)
    assert found.message.startswith("Cannot tell which rank") and "train.py:1" in found.message
    assert (found.rank, found.severity) == (None, "warning")


def test_a_later_stage_of_a_pipeline_waits_though_it_is_behind(tmp_path):
    recv = Frame(file=f"{PADDLE}/distributed/communication/recv.py", line=1, function="recv")
    assert verdict(tmp_path, [halted(9, 1, "forward", 1), halted(9, 0, "data", 2, recv)]).rank == 0


EVALUATING = [records.StageStart(at=0, stage="eval", step=9)]
SPENT = [records.Exhausted(step=9)]
SAVED = [records.Checkpoint(at=0, step=9, wall=1)]


@pytest.mark.parametrize(
    "first",
    [
        busy(9, "eval", "forward", MINUTE, SPENT + EVALUATING),
        busy(9, "train", "save", SECOND, SPENT),
        busy(9, "train", "data", MINUTE, SPENT),
        halted(9, 0, "other", 1, activity=OWN_CODE, before=SPENT),
    ],
    ids=["evaluates", "saves with the GIL", "has just gone on", "plots"],
)
def test_to_wait_for_a_busy_rank_is_no_stall(tmp_path, first):
    assert verdict(tmp_path, [first, halted(10, 0, "log", 2, ITEM, before=SPENT)]) is None


@pytest.mark.parametrize(
    ("ranks", "said"),
    [
        ([busy(9, "train", "save", SECOND), halted(10, 0, "log", 2, ITEM)], "gave its last sign of life"),
        ([halted(9, 0, "data", 1, activity=OWN_CODE, before=SAVED), halted(10, 0, "log", 2, ITEM)], "is stuck"),
        ([halted(9, 0, "other", 1, activity=OWN_CODE), halted(9, 0, "other", 2, BARRIER)], "is stuck"),
    ],
    ids=["in a save", "after a save", "before a barrier"],
)
def test_but_not_for_ever(tmp_path, ranks, said):
    assert verdict(tmp_path, ranks) is None
    assert verdict(tmp_path, ranks, age=HOUR).message.startswith(f"Rank 0 {said}")


def test_ranks_that_all_serve_after_training_never_stall(tmp_path):
    assert verdict(tmp_path, [halted(9, 0, "data", line, activity=OWN_CODE) for line in (1, 2)], age=HOUR) is None


def test_a_silent_rank_is_blamed_once_it_has_had_time_to_dump_its_stacks(tmp_path):
    ranks = [halted(10, 0, "log", 2, ITEM), busy(9, "train", "forward", SECOND)]
    assert verdict(tmp_path, ranks, 32 * SECOND) is None
    found = verdict(tmp_path, ranks, 2 * MINUTE)
    assert found.message.startswith("Rank 1 gave its last sign of life at step 10, in forward; rank 0 waits")


def test_a_rank_with_fewer_batches_is_found_though_the_other_has_run_on_to_its_own_last(tmp_path):
    further = halted(10, 0, "other", 2, ITEM, before=[records.Exhausted(step=10)])
    found = verdict(tmp_path, [further, busy(9, "eval", "forward", MINUTE, SPENT + EVALUATING)])
    assert found.message.startswith("Rank 1 had fewer batches")


@pytest.mark.parametrize(("age", "severity"), [(MINUTE, "info"), (HOUR, "warning")])
def test_without_every_trace_no_rank_is_blamed(tmp_path, age, severity):
    found = verdict(tmp_path, [halted(9, 1, "forward", 1), halted(10, 0, "log", 2, ITEM)], age, world_size=4)
    assert (found.rank, found.severity) == (None, severity) and "the trace of 2 more ranks" in found.message


def test_of_a_pause_that_is_over_only_a_common_one_is_told(tmp_path):
    stuck, waiting = ended(halted(9, 1, "forward", 1)), ended(halted(10, 0, "log", 2, ITEM))
    found = verdict(tmp_path, [waiting, stuck])
    assert (found.rank, found.severity, found.evidence["line"]) == (1, "info", 1)
    assert verdict(tmp_path, [steps(20), stuck]) is None
    assert verdict(tmp_path, [ended(halted(19, 1, "forward", 2)), stuck]) is None  # each waited for the other's save


@pytest.mark.parametrize("finished", [9, 3000])
def test_a_rank_gets_the_same_verdict_from_the_ends_of_the_traces(tmp_path, finished):
    stuck, waiting = halted(finished, 1, "forward", 1), halted(finished + 1, 0, "log", 2, ITEM)
    evaluated = [records.StageEnd(at=0, stage="eval", step=finished, wall=1)]
    for other, blamed in ((stuck, 1), (busy(finished, "train", "data", HOUR, evaluated), None)):
        whole = verdict(tmp_path, [waiting, other], HOUR)
        own = read_trace(tmp_path)
        live = stall_of_run(own.path, own.header, waiting[-1])
        assert (whole and whole.rank, live and live.rank) == (blamed, blamed)
