"""Generated runs whose memory grows for a reason, in jumps or only for a while, and the words that they get."""

from random import Random

import pytest

from paddle_trainer.analysis.findings.holders import Culprit, holder_phrase, pace_phrase
from paddle_trainer.analysis.findings.trends import Trend, find_slope, find_stairs
from paddle_trainer.analysis.wording import say, say_all
from paddle_trainer.trace.records import Holder, Holders, Phases, Usage
from paddle_trainer.units import GIB, MIB, TIB
from tests.analysis.helpers import alarms, finding, stepping, summary_of


def found_in(values):
    steps = range(len(values))
    return find_stairs(steps, values, least=MIB) or find_slope(steps, values, least=MIB, points=6)


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_leak_is_not_taken_to_have_levelled_off(seed):
    random = Random(seed)
    for _ in range(40):
        count, noise = random.randrange(40, 128), random.choice([0, 1, 3]) * MIB
        values = [step * MIB + random.randint(0, noise) for step in range(count)]
        values[-1] -= noise  # the loader has run dry
        assert found_in(values), values


@pytest.mark.parametrize("seed", range(5))
def test_jumps_are_found_through_a_loaders_noise(seed):
    random = Random(seed)
    for _ in range(40):
        gap = random.randrange(6, 30)
        count = random.randrange(4 * gap, 128)
        trend = found_in([step // gap * 8 * MIB + random.randrange(3) * MIB // 2 for step in range(count)])
        assert trend.rate == pytest.approx(8 * MIB / gap, rel=0.15)


@pytest.mark.parametrize(
    "level",
    [
        lambda step: min(step, 100),
        lambda step: min(step // 10, 5) * 8,
        lambda step: 8 * ((step > 10) + (step > 25) + (step > 100)),
    ],
    ids=["full", "jumps that ended", "uneven jumps"],
)
def test_growth_that_has_ended_or_has_no_pace_is_none(level):
    assert found_in([level(step) * MIB for step in range(112)]) is None


def longer_batches(leak):
    def change(step):
        live = GIB + step * (MIB + leak)
        return {"shape": (4, 100 + 10 * step), "live": live, "peaks": Phases(0, live + 2 * step * MIB, 0, 0, 0)}

    return stepping(100, change)


def test_beside_longer_batches_what_exceeds_them_is_a_leak_even_with_no_holder(tmp_path):
    assert alarms(summary_of(tmp_path, longer_batches(0))) == []
    assert alarms(summary_of(tmp_path, longer_batches(8 * MIB))) == ["memory_growth"]


def test_batches_of_random_lengths_excuse_nothing(tmp_path):
    def change(step):
        length, live = Random(step).randrange(10, 500), GIB + step * MIB
        return {"shape": (4, length), "live": live, "peaks": Phases(0, live + length * MIB, 0, 0, 0)}

    assert alarms(summary_of(tmp_path, stepping(100, change))) == ["memory_growth"]


@pytest.mark.parametrize(("steps", "size", "severity"), [(100, 1, "info"), (100, 20, "warning"), (300, 1, "warning")])
def test_a_run_that_goes_on_is_warned_once_growth_has_lasted_or_is_large(tmp_path, steps, size, severity):
    *unfinished, _ = stepping(steps, lambda step: {"live": GIB + step * size * MIB})
    summary = summary_of(tmp_path, unfinished)
    assert (summary.status, finding(summary, "memory_growth").severity) == ("running", severity)


def test_a_size_that_an_earlier_release_got_wrong_is_not_shown(tmp_path):
    wrong = Holder(path="Trainer.loader", type="list", count=9, item="generator", host_bytes=1370 * TIB, added=1)
    run = stepping(40, lambda step: {"rss": Usage(GIB + 4 * MIB * step, GIB + 4 * MIB * step)})
    summary = summary_of(tmp_path, [Holders(step=40, compared=2, grown=[wrong]), *run])
    assert "TiB" not in finding(summary, "memory_growth").message


@pytest.mark.parametrize(
    ("item", "words"), [("bytes", "120 byte strings"), ("Box", "120 Box objects"), ("dict", "120 dicts")]
)
def test_items_have_a_plural(item, words):
    assert f"a list of {words}," in say(holder_phrase(Culprit(Holder(path="x", type="list", count=120, item=item), 1)))


@pytest.mark.parametrize(
    ("added", "compared", "words"),
    [
        (0.5, 2, ""),
        (0.1, 200, ", one more in 10 steps"),
        (0.7, 100, ", 0.7 more each step"),
        (1.5, 100, ", 1.5 more each step"),
        (1, 2, ", one more each step"),
        (32.4, 50, ", 32 more each step"),
    ],
)
def test_a_pace_is_given_only_as_well_as_it_is_known(added, compared, words):
    holder = Holder(path="x", type="list", count=100, item="Tensor", added=added)
    assert say_all([pace_phrase(Culprit(holder, 1, compared=compared), Trend(1, 1, 100))]) == words
