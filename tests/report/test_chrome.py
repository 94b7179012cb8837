import json
from collections import Counter, defaultdict

import pytest

from paddle_trainer.report import chrome
from paddle_trainer.trace.reader import find_run
from paddle_trainer.trace.records import Process, StageStart, Step
from paddle_trainer.units import SECOND
from tests.report import runs
from tests.report.runs import PEAK, STEP
from tests.support.ranks import run_ranks
from tests.trace.test_reader import RECORDS, VERSION_1


def export(path):
    events = json.loads(b"".join(chrome.chrome_trace(find_run(path))))["traceEvents"]
    check_format(events)
    return events


def check_format(events):
    """The Trace Event Format's rules for the kinds of event that we write."""
    tracks = defaultdict(list)
    for event in events:
        assert event["ph"] in ("X", "C", "i", "M") and isinstance(event["name"], str)
        assert all(type(event[key]) is int and event[key] >= 0 for key in ("pid", "tid", "ts")), event
        if event["ph"] == "X":
            assert type(event["dur"]) is int and event["dur"] >= 0
            tracks[event["pid"], event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["ph"] == "C":
            assert event["args"] and all(type(value) is int for value in event["args"].values())
        elif event["ph"] == "i":
            assert event["s"] in ("g", "p", "t")
    assert tracks.keys() <= {(event["pid"], event["tid"]) for event in named(events, "thread_name")}
    for slices in tracks.values():
        open_ends = []
        for start, end in sorted(slices, key=lambda pair: (pair[0], -pair[1])):
            open_ends = [other for other in open_ends if other > start]
            assert all(end <= other for other in open_ends), "slices on a track must nest"
            open_ends.append(end)


def named(events, name):
    return [event for event in events if event["name"] == name]


def test_a_real_trace_gives_every_step_and_stage():
    events = export(VERSION_1)
    slices = Counter(event["name"] for event in events if event["ph"] == "X")
    steps = [record for record in RECORDS if isinstance(record, Step)]
    assert [event["args"]["step"] for event in named(events, "step")] == [step.step for step in steps]
    assert Counter(record.stage for record in RECORDS if isinstance(record, StageStart)) <= slices
    assert slices["checkpoint"] == 1 and slices["backward"] > 0
    assert len(named(events, "out_of_memory")) == 1


@pytest.mark.parametrize("as_written", [list, runs.timed_late])
def test_steps_and_phases_have_their_true_times(tmp_path, as_written):
    events = export(runs.write(tmp_path, as_written(runs.training([STEP, 2 * STEP], spikes={2: PEAK + 1}))))
    assert [(event["ts"], event["dur"]) for event in named(events, "step")] == [(0, 100_000), (100_000, 200_000)]
    backward = [(event["ts"], event["dur"]) for event in named(events, "backward")]
    assert backward == [(50_000, 40_000), (200_000, 80_000)]
    peaks = [(event["ts"], event["args"]["bytes"]) for event in named(events, "tensors_peak")]
    assert peaks == [(0, PEAK), (100_000, PEAK + 1)]


def test_steps_whose_times_overlap_keep_their_lengths(tmp_path):
    steps = [Step(step=number, at=number * STEP, times=runs.phases(STEP + 777)) for number in range(1, 50)]
    assert {event["dur"] for event in named(export(runs.write(tmp_path, steps)), "step")} == {100_000, 100_001}


def test_a_killed_run_shows_where_it_was_last_seen(tmp_path):
    events = export(runs.write(tmp_path, runs.unfinished(runs.training([STEP] * 3))))
    (train,), (last,) = named(events, "train"), named(events, "last seen")
    assert (train["dur"], train["args"]["finished"]) == (400_000, False)
    assert last["args"] == {"stage": "train", "step": 4, "phase": "backward"}


def test_ranks_line_up_by_their_clock_on_one_host_and_by_their_first_step_across_hosts(tmp_path):
    started, elsewhere = runs.header().started, Process(host="other", pid=1, started=1)
    runs.write(tmp_path, runs.training([3 * STEP]), rank=0, world_size=4)
    runs.write(tmp_path, runs.training([STEP]), rank=1, world_size=4, started=started + STEP)
    runs.write(tmp_path, runs.training([STEP]), rank=3, world_size=4, started=started - 99 * SECOND, process=elsewhere)
    events = export(tmp_path)
    names = {event["pid"]: event["args"]["name"] for event in named(events, "process_name")}
    ends = {names[event["pid"]]: event["ts"] + event["dur"] for event in named(events, "step")}
    assert ends == {"Rank 0 (cpu)": 300_000, "Rank 1 (cpu)": 200_000, "Rank 3 (cpu)": 300_000}


def train(folder):
    from tests.support.training import make_trainer

    make_trainer(folder).train()


def test_two_real_ranks_are_two_processes_whose_steps_coincide(start_child, tmp_path):
    run_ranks(start_child, train, tmp_path)
    steps = named(export(tmp_path), "step")
    first, second = ([event for event in steps if event["pid"] == pid] for pid in (1, 2))
    assert len(first) == len(second) == 4
    # Neither rank can finish a step before the other has finished the one before.
    for ahead, behind in ((first, second), (second, first)):
        for later, earlier in zip(ahead[1:], behind, strict=False):
            assert later["ts"] + later["dur"] >= earlier["ts"] + earlier["dur"]


def test_a_long_run_keeps_its_slowest_and_highest_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(chrome, "_BYTES_SHOWN_WHOLE", 20_000)
    walls = [3 * STEP if step == 1234 else STEP for step in range(1, 2001)]
    events = export(runs.write(tmp_path, runs.timed_late(runs.training(walls, spikes={567: 2 * PEAK}))))
    steps = {event["args"]["step"]: event["dur"] for event in named(events, "step")}
    assert len(steps) < 100 and steps[1234] == 300_000 and 567 in steps
    assert max(event["args"]["bytes"] for event in named(events, "tensors_peak")) == 2 * PEAK
    assert len(named(events, "backward")) == len(steps)
