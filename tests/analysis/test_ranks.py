"""Merging the files of several ranks."""

import pytest
from msgspec.structs import replace

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace import records
from paddle_trainer.trace.records import Phases
from paddle_trainer.units import MIB, MILLISECOND, SECOND
from tests.analysis.helpers import alarms, finding, stepping
from tests.report import runs

HOUR = 3600 * SECOND


def gather(folder, ranks, world_size=None, **header):
    """One folder for each host, whose clocks are hours apart."""
    for rank, run in enumerate(ranks):
        if run is not None:
            started = 1_700_000_000 * SECOND + (-1) ** rank * rank * HOUR
            size = world_size or len(ranks)
            runs.write(folder / f"host{rank}", run, rank=rank, world_size=size, started=started, **header)
    return summarize(folder)


def spending(data=5, forward=30, backward=60, optimizer=5, other=0, **keywords):
    times = Phases(*(time * MILLISECOND for time in (data, forward, backward, optimizer, other)))
    return stepping(20, lambda step: {"times": times}, **keywords)


def ending(steps, after, cause=None):
    """Raises, or beats for the last time, `after` seconds from the end of its last step."""
    run = runs.unfinished(runs.training((runs.STEP,) * steps), cause)
    at = steps * runs.STEP + round(after * SECOND)
    if cause is None:
        return [records.Pulse(at=at, rss=runs.RSS), *run]
    return [replace(record, at=at) if isinstance(record, records.Failure) else record for record in run]


def test_the_top_level_is_the_rank_with_the_highest_peak_and_a_missing_rank_is_named(tmp_path):
    summary = gather(tmp_path, [runs.training(), None, runs.training(spikes={7: 900 * MIB}), runs.training()])
    assert [rank.rank for rank in summary.ranks] == [0, 2, 3] and summary.missing_ranks == [1]
    assert (summary.peak_rank, summary.peak.tensor_bytes, summary.peak.step) == (2, 900 * MIB, 7)
    imbalance = finding(summary, "rank_imbalance")
    assert (imbalance.rank, imbalance.evidence["part"], imbalance.evidence["others_bytes"]) == (
        2,
        "activations",
        runs.PEAK,
    )


def test_ranks_that_differ_a_little_raise_nothing(tmp_path):
    ranks = [spending(), spending(forward=34, backward=56), spending(spikes={7: 440 * MIB})]
    assert alarms(gather(tmp_path, ranks)) == []


@pytest.mark.parametrize("phase", ["data", "forward", "optimizer", "other"])
def test_the_straggler_is_the_slow_rank_not_those_that_wait_for_it(tmp_path, phase):
    ranks = [spending(backward=160), spending(**{phase: 105}), spending(backward=160)]
    straggler = finding(gather(tmp_path, ranks), "straggler")
    assert (straggler.rank, straggler.evidence["phase"]) == (1, phase)


@pytest.mark.parametrize(
    ("arguments", "waiting"),
    [
        ({"recompute": True}, {"other": 100}),
        ({"micro_batch_size": 2}, {"other": 110}),
        ({"memory_budget": "1GiB"}, {"other": 110}),
        ({"sharding": ["stage1"]}, {"optimizer": 105}),
        ({"tensor_parallel_degree": 2}, {"forward": 130}),
        ({"context_parallel_size": 2}, {"forward": 130}),
        ({"use_expert_parallel": True}, {"forward": 130}),
    ],
)
def test_waiting_is_known_wherever_the_mode_puts_it(tmp_path, arguments, waiting):
    summary = gather(tmp_path, [spending(**waiting), spending(data=105)], arguments=arguments)
    assert finding(summary, "straggler").rank == 1


def busy(*backwards, stage=0):
    """Every step takes a second, of which backward has the given milliseconds of work."""
    works = [Phases(0, 100 * MILLISECOND, backward * MILLISECOND, 0, 0) for backward in backwards]
    samples = [
        records.Busy(step=step, times=work, waited=SECOND - work.forward - work.backward, pipeline_stage=stage)
        for step, work in enumerate(works, 4)
    ]
    return [*spending(), *samples]


@pytest.mark.parametrize(
    ("ranks", "slow"),
    [
        ([busy(*[200] * 8), busy(*[800] * 8), busy(*[700] * 8), busy(*[210] * 8)], [1]),
        ([busy(*[200] * 8), busy(200, 900, 900, 200, 900, 200, 900, 200)], []),
        ([busy(200, 200), busy(900, 900)], []),
        ([busy(*[400] * 8), busy(*[700] * 8, stage=1)], []),
        ([busy(*[200] * 8), busy(*[800] * 8, stage=1)], [1]),
        ([busy(*[200] * 8), busy(*[200] * 8), busy(*[800] * 8, stage=1), busy(*[800] * 8, stage=1)], []),
        ([busy(*[200] * 8), busy(*[500] * 8), busy(*[800] * 8, stage=1), busy(*[800] * 8, stage=1)], [1]),
    ],
    ids=["two slow", "by luck", "too few steps", "a larger stage", "a far larger one", "like its peer", "unlike it"],
)
def test_a_straggler_nearly_always_works_longer_than_its_peers(tmp_path, ranks, slow):
    assert [each.rank for each in gather(tmp_path, ranks).findings if each.id == "straggler"] == slow


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ((10, 0.1, "out_of_memory"), (10, 3.0), "out_of_memory"),
        ((10, 5.0, "error"), (10, 4.8), "failed"),
        ((10, 0.1), (10, 0.3, "peer_lost"), "killed"),
        ((10, 0.1), (10, 9.0), "killed"),
        ((9, 9.0, "error"), (10, 0.1, "error"), "failed"),
    ],
    ids=["launcher kills the rest", "killed between pulses", "peer lost", "peer hung", "a step behind"],
)
def test_the_first_to_fail_is_found_without_trusting_clocks(tmp_path, first, second, status):
    for culprit in (0, 1):
        ranks = [ending(*first), ending(*second)][:: -1 if culprit else 1]
        summary = gather(tmp_path / str(culprit), ranks, process=runs.dead_process())
        assert (summary.first_failed_rank, summary.status) == (culprit, status)
        assert summary.last == summary.ranks[culprit].last
        assert {item.rank for item in summary.findings if item.id in ("killed", "out_of_memory")} <= {culprit}


def test_of_two_killed_ranks_the_one_that_got_to_the_exchange_died_second(tmp_path):
    stalled = [replace(r, phase="forward") if isinstance(r, records.Position) else r for r in ending(10, 5.2)]
    assert gather(tmp_path, [ending(10, 4.9), stalled], process=runs.dead_process()).first_failed_rank == 1


@pytest.mark.parametrize(("device", "culprit"), [("cpu", 1), ("gpu:0", 0)])
def test_an_abort_in_backward_follows_a_peers_death_only_under_gloo(tmp_path, device, culprit):
    gather(tmp_path, [ending(10, 0.1), ending(10, 0.2)], process=runs.dead_process(), device=device)
    (trace,) = tmp_path.glob("host0/*.jsonl")
    trace.with_suffix(".stacks").write_text(
        "Fatal Python error: Aborted\n\nCurrent thread 0x01 (most recent call first):\n"
        '  File "/site-packages/paddle/base/dygraph/tensor_patch_methods.py", line 370 in backward\n'
    )
    summary = summarize(tmp_path)
    assert summary.first_failed_rank == finding(summary, "killed").rank == culprit


def test_a_finding_that_all_ranks_share_is_given_once(tmp_path):
    summary = gather(tmp_path, [spending(data=200) for _ in range(4)])
    assert alarms(summary) == ["input_bound"] and "3 other ranks" in finding(summary, "input_bound").message
