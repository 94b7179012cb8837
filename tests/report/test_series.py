import tracemalloc
from itertools import repeat

from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_trainer.report.chrome import extreme_steps
from paddle_trainer.report.series import Curve, Series
from paddle_trainer.trace.records import Limit, Limits, Pulse, StageEnd, StageStart, Step
from paddle_trainer.units import GIB, MIB
from tests.report import runs
from tests.report.runs import PEAK, STEP


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.integers(-100, 10**6), st.integers(0, 1000), min_size=1, max_size=200), st.integers(2, 20))
def test_thinning_keeps_real_points_with_the_extremes_and_the_latest(sizes, stretches):
    curve = Curve(stretches)
    for at, size in sizes.items():
        curve.add(size, at, step=0)
    kept = {at: size for size, at, _, _ in curve.points()}
    assert kept.items() <= sizes.items() and list(kept) == sorted(kept)
    assert len(kept) <= 2 * stretches + 1
    assert (min(kept.values()), max(kept.values()), max(kept)) == (min(sizes.values()), max(sizes.values()), max(sizes))
    assert kept == sizes or len(sizes) > stretches


def test_every_lone_spike_of_a_long_run_survives_with_its_step():
    spikes = {step: PEAK + step for step in range(777, 20_000, 1111)}
    walls = [9 * STEP if step == 12_345 else STEP for step in range(1, 20_001)]
    series = Series(runs.training(walls, spikes=spikes), stretches=200)
    assert series.curves["tensors_peak"].is_thinned and len(series.curves["tensors_peak"].points()) <= 401
    assert {step: size for size, _, step, _ in series.curves["tensors_peak"].points() if size > PEAK} == spikes
    assert series.highest == (spikes[19_664], sum(walls[:19_664]), 19_664, "train")
    blocks = series.times.values()
    (slow,) = [block for block in blocks if block.slowest > STEP]
    assert slow.slowest == 9 * STEP and slow.first <= 12_345 <= slow.last
    assert sum(block.wall for block in blocks) == sum(sum(block.phases) for block in blocks) == sum(walls)


def test_memory_does_not_grow_with_the_run():
    def peak_for(steps):
        tracemalloc.start()
        Series(runs.training(repeat(STEP, steps), eval_every=5), stretches=64)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_for(4000) < 1.5 * peak_for(500)


def test_phase_times_that_come_late_join_their_step():
    walls = [STEP + step for step in range(10)]
    on_time, late = (Series(run, 100) for run in (runs.training(walls), runs.timed_late(runs.training(walls))))
    assert late.times.values() == on_time.times.values()


def test_stages_have_their_own_peaks_and_init_lies_before_the_start():
    init = [StageStart(at=0, stage="init", step=0), StageEnd(at=0, stage="init", step=0, wall=7)]
    series = Series([*init, *runs.training([STEP] * 3, eval_every=2)], 100)
    spans = [span[:3] for span in series.spans()]
    assert spans == [("init", -7, 0), ("train", 0, 8 * STEP), ("eval", 2 * STEP, 7 * STEP)]
    assert [size for size, *_ in series.curves["tensors_peak"].points()] == [PEAK, PEAK, 250 * MIB, PEAK]


def test_a_killed_run_reaches_to_its_last_pulse():
    position, *body = runs.unfinished(runs.training([STEP] * 3))
    series = Series([position, Pulse(at=9 * STEP, rss=3 * GIB), *body], 100)
    assert series.curves["process"].points()[-1] == (3 * GIB, 9 * STEP, 4, "train")
    assert [(span.name, span.end, span.finished) for span in series.spans()] == [("train", 9 * STEP, False)]


def test_the_ceiling_is_the_tightest_limit_less_what_others_hold():
    limits = [Limit(kind="cgroup", bytes=8, taken=1), Limit(kind="physical", bytes=16, taken=10)]
    series = Series([Limits(at=5, step=1, limits=[*limits, Limit(kind="device", bytes=4, taken=1)])], 100)
    assert (series.curves["process_limit"].points(), series.curves["device_limit"].points()) == (
        [(6, 5, 1, "train")],
        [(3, 5, 1, "train")],
    )


def test_an_unmeasured_counter_has_no_points():
    series = Series(runs.training(peak=None), 100)
    assert (
        series.curves["tensors_peak"].points() == series.curves["tensors_live"].points() == []
        and series.highest is None
    )


def test_extreme_steps_are_the_slowest_and_the_highest_of_each_stride():
    walls = [2 * STEP if step in (4, 23) else STEP for step in range(1, 26)]
    whole = list(runs.training(walls, spikes={7: PEAK + 1, 15: PEAK + 1}))
    kept = list(extreme_steps(whole, stride=10))
    assert [record.step for record in kept if isinstance(record, Step)] == [1, 4, 7, 11, 15, 21, 23]
    assert [r for r in kept if not isinstance(r, Step)] == [r for r in whole if not isinstance(r, Step)]
