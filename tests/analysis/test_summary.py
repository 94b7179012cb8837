"""The digest and the summary, on generated traces whose figures are known."""

import time
import tracemalloc
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, astuple, replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.findings import kills as killed_rule
from paddle_trainer.analysis.layers import group_layers
from paddle_trainer.analysis.step_totals import Floors
from paddle_trainer.analysis.summary import merge, summarize
from paddle_trainer.host.processes import this_process
from paddle_trainer.trace import records
from paddle_trainer.trace.reader import TraceError
from paddle_trainer.trace.records import Limit, Phases, Usage
from paddle_trainer.units import GIB, MIB, MILLISECOND
from tests.analysis.helpers import alarms, finding, stepping, summary_of
from tests.report import runs

TWENTY_STEPS = {"data": 0.2, "forward": 0.6, "backward": 0.8, "optimizer": 0.2, "other": 0.2}


@pytest.mark.parametrize("as_written", [list, runs.timed_late])
def test_time_is_summed_by_phase_with_evaluation_apart(tmp_path, as_written):
    summary = summary_of(tmp_path, as_written(runs.training(eval_every=10)))
    assert asdict(summary.time) == pytest.approx(TWENTY_STEPS)
    assert summary.time_apart.evaluation == pytest.approx(1.0)
    assert (summary.status, summary.steps.count, summary.steps.timed) == ("finished", 20, 20)
    assert summary.steps.seconds_per_step == pytest.approx(0.1)


def test_untimed_steps_are_shared_out_like_steady_ones_not_like_the_warm_up(tmp_path):
    def sampled(step):
        if step <= 3:
            return {"times": Phases(1000 * MILLISECOND, 0, 0, 0, 0)}
        return {"times": None, "wall": runs.STEP} if step % 10 else {}

    summary = summary_of(tmp_path, stepping(23, sampled))
    assert summary.steps.timed == 5
    assert asdict(summary.time) == pytest.approx(TWENTY_STEPS | {"data": 3.2})


def test_a_peak_that_trails_in_a_killed_run_is_caught_up_and_still_adds_up(tmp_path):
    higher = {"peaks": Phases(0, runs.PEAK + MIB, 0, 0, 0), "shape": (4, 129)}
    summary = summary_of(tmp_path, runs.unfinished(stepping(20, lambda step: higher if step == 17 else {})))
    peak = summary.peak
    assert (peak.tensor_bytes, peak.step, peak.phase, peak.batch_shape) == (runs.PEAK + MIB, 17, "forward", (4, 129))
    assert sum(astuple(summary.breakdown)) == peak.tensor_bytes


def test_what_was_not_measured_is_none_and_a_sampled_peak_says_so(tmp_path):
    summary = summary_of(tmp_path, runs.training(peak=None, rss=None), sources={"tensors": "sampled"})
    assert (summary.peak.tensor_bytes, summary.peak.rss_bytes, summary.breakdown) == (None, None, None)
    assert summary.headroom == [] and not summary.peak.tensors_exact


def test_headroom_holds_each_peak_against_the_limit_of_its_time(tmp_path):
    def step(number, rss, taken):
        yield records.Step(step=number, at=number, wall=1, rss=Usage(rss, rss))
        yield records.Limits(at=number, step=number, limits=[Limit(kind="cgroup", bytes=16 * GIB, taken=taken)])

    start, *_, end = runs.training(rss=9 * GIB)
    (room,) = summary_of(tmp_path, [start, *step(1, 9 * GIB, GIB), *step(2, GIB, 8 * GIB), end]).headroom
    assert (room.own_bytes, room.taken_bytes, room.free_bytes) == (9 * GIB, GIB, 6 * GIB)


def test_repeated_blocks_are_grouped(tmp_path):
    groups = {group.name: group for group in group_layers(summary_of(tmp_path).layers)}
    assert list(groups) == ["", "blocks", "blocks.*", "blocks.*.attention", "head"]
    blocks = groups["blocks.*"]
    assert (blocks.count, blocks.own_activation_bytes, blocks.activation_bytes) == (2, 20 * MIB, 80 * MIB)


def test_a_failure_that_the_run_got_past_is_forgotten_but_one_of_training_is_not(tmp_path):
    *body, end = runs.training()
    failure = records.Failure(at=1, stage="eval", step=1, phase="forward", error="MemoryError", cause="out_of_memory")
    assert summary_of(tmp_path, [*body[:3], failure, *body[3:], end]).status == "finished"
    evaluation = [records.StageStart(at=end.at, stage="eval", step=20), replace(end, stage="eval")]
    summary = summary_of(tmp_path, [*runs.unfinished(runs.training(), "error"), *evaluation])
    assert (summary.status, summary.error, summary.last.step) == ("failed", "Error", 21)


def test_a_live_run_is_told_from_a_dead_one_whose_number_was_reused(tmp_path):
    run, process = runs.unfinished(runs.training()), this_process()
    live = summary_of(tmp_path, run, process=process)
    dead = summary_of(tmp_path, run, process=replace(process, started=process.started - 1))
    assert (live.status, live.status_doubt, alarms(live)) == ("running", None, [])
    assert (dead.status, dead.status_doubt, alarms(dead)) == ("killed", None, ["killed"])


def test_a_trace_from_another_host_admits_that_it_cannot_tell(tmp_path):
    run = runs.unfinished(runs.training())
    old, fresh = summary_of(tmp_path, run), summary_of(tmp_path, run, started=time.time_ns())
    assert (old.status, fresh.status) == ("running", "running")  # a stale file is as silent as a killed run
    assert "Cannot tell" in old.status_doubt and "Cannot tell" in fresh.status_doubt
    assert alarms(old) == []


def test_the_steps_that_zeros_hide_are_counted(tmp_path):
    (path,) = runs.write(tmp_path).iterdir()
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([*lines[:-9], bytes(len(b"".join(lines[-9:-4]))), *lines[-4:]]))
    summary = summarize(tmp_path)
    assert (summary.status, summary.steps.count) == ("finished", 15) and "lack 5 steps" in summary.notes["zeros"]


def test_a_full_disk_is_not_taken_for_a_kill(tmp_path):
    note = records.Note(topic="trace", message="Writing stopped while the run went on: No space left on device")
    summary = summary_of(tmp_path, [note, *runs.unfinished(runs.training())])
    assert "No space left" in summary.status_doubt and alarms(summary) == []


@pytest.mark.parametrize(
    ("rss", "kills", "blamed"),
    [
        (GIB, (0, 0), False),
        (15 * GIB, (0, 3), False),
        (GIB, (None, 3), False),
        (15 * GIB, (None, None), False),
        (15 * GIB, (1, 1), True),
        (15 * GIB, (None, 1), True),
    ],
)
def test_the_kernel_is_blamed_only_on_evidence(tmp_path, monkeypatch, rss, kills, blamed):
    monkeypatch.setattr(killed_rule, "oom_kills_since_start", lambda process: kills)
    run = [records.Pulse(at=1, rss=rss), *runs.unfinished(runs.training())]
    summary = summary_of(tmp_path, run, process=runs.dead_process())
    assert ("out-of-memory killer" in finding(summary, "killed").message) == blamed


def test_a_trace_cut_anywhere_gives_a_summary_that_adds_up_or_one_clear_error(tmp_path):
    (path,) = runs.write(tmp_path, runs.training((runs.STEP,) * 4, eval_every=2)).iterdir()
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        if size < whole.index(b"\n"):
            with pytest.raises(TraceError, match="ends inside its header"):
                summarize(tmp_path)
        elif (summary := summarize(tmp_path)).breakdown:
            assert sum(astuple(summary.breakdown)) == summary.peak.tensor_bytes


def test_an_absurd_number_of_ranks_is_refused(tmp_path):
    with pytest.raises(TraceError, match="header is damaged"):
        summary_of(tmp_path, world_size=10**12)


def test_following_a_run_takes_bounded_memory_and_agrees_with_reading_it(tmp_path):
    digest, held = Digest(runs.header()), []
    tracemalloc.start()
    for count, record in enumerate(runs.training((runs.STEP,) * 12_000), 1):
        digest.add(record)
        if count % 256 == 0:
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(held[20:]) < max(held[:20]) + 30_000
    assert merge([digest]) == summary_of(tmp_path, runs.training((runs.STEP,) * 12_000))


def test_the_summary_does_not_depend_on_when_the_digest_was_looked_at(tmp_path):
    noise, run = Random(0).randrange, []
    for record in stepping(300, lambda step: {"rss": Usage(GIB, GIB + noise(GIB)), "live": noise(GIB)}, eval_every=70):
        run.append(record)
        if isinstance(record, records.Step) and record.step % 9 == 0:
            limit = Limit(kind="cgroup", bytes=16 * GIB, taken=noise(8 * GIB))
            run.append(records.Limits(at=record.at, step=record.step, limits=[limit]))
    digest = Digest(runs.header())
    for record in run:
        digest.add(record)
        digest.settle()
    assert merge([digest]) == summary_of(tmp_path, run)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers())
def test_floors_are_the_minima_of_their_windows_however_they_arrive(batches, seed):
    floors, values, random = Floors(), [], Random(seed)
    for size in batches:
        batch = [random.randrange(1000) for _ in range(size)]
        floors.extend(range(len(values), len(values) + size), batch)
        values += batch
    ends = [*floors.steps[1:], len(values)]
    assert floors.values == [min(values[start:end]) for start, end in zip(floors.steps, ends, strict=True)]
    assert floors.steps[0] == 0 and len(floors.values) <= 128
