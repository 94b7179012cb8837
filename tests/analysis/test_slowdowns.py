import random

import pytest

from paddle_trainer.trace.records import Phases
from paddle_trainer.units import MILLISECOND
from tests.analysis.helpers import alarms, finding, stepping, summary_of
from tests.report import runs


def run(count, slow, length=lambda share: 128, noise=0.3):
    """`slow` gives factors by phase, from the share of the run that is over. The passes also follow the rows."""
    draw = random.Random(count)

    def change(step):
        size, factors = round(length(step / count)), slow(step / count)
        rows = size / 128 * (1 + size / 128) / 2
        usual = {"data": 2 * size / 128, "forward": 14 * rows, "backward": 26 * rows, "optimizer": 4, "other": 1}
        times = {name: time * factors.get(name, 1) * (1 + draw.expovariate(1 / noise)) for name, time in usual.items()}
        return {
            "times": Phases(**{n: round(t * MILLISECOND) for n, t in times.items()}),
            "shape": (4, size),
            "tokens": 4 * size,
        }

    return stepping(count, change)


@pytest.mark.parametrize("count", [40, 300, 5000])
@pytest.mark.parametrize("timing", [list, runs.timed_late])
def test_a_steady_rise_is_named_with_both_times(tmp_path, count, timing):
    rising = run(count, lambda share: {"backward": 1 + max(share - 0.4, 0) / 0.6 * 7.7}, noise=0.02)
    evidence = finding(summary_of(tmp_path, timing(rising)), "slowdown").evidence
    assert evidence["phase"] == "backward"
    assert (evidence["seconds_before"], evidence["seconds_after"]) == pytest.approx((0.026, 0.226), rel=0.12)
    assert evidence["step"] == pytest.approx(0.42 * count, abs=0.06 * count)


@pytest.mark.parametrize(("phase", "factor"), [("data", 20), ("forward", 3), ("optimizer", 8), ("other", 40)])
def test_a_jump_in_any_phase_is_found_through_noise(tmp_path, phase, factor):
    summary = summary_of(tmp_path, run(200, lambda share: {phase: factor if share > 0.7 else 1}), has_trainer=False)
    found = finding(summary, "slowdown")
    assert found.evidence["phase"] == phase and found.evidence["step"] == pytest.approx(141, abs=12) and found.advice


HEALTHY = {
    "rows sorted by length": (lambda share: {}, lambda share: 32 + 1000 * share),
    "longer rows half way": (lambda share: {}, lambda share: 512 if share > 0.5 else 64),
    "random lengths": (lambda share: {}, lambda share: random.Random(share).randint(16, 512)),
    "a neighbour arrives": (lambda share: dict.fromkeys(("data", "forward", "backward"), 1 + 3 * (share > 0.5)),),
    "it passed": (lambda share: {"backward": 1 + 9 * (0.3 < share < 0.7)},),
    "bursts": (lambda share: {"backward": 1 + 9 * (random.Random(share).random() < 0.15)},),
    "the last step stalls": (lambda share: {"backward": 1 + 999 * (share == 1)},),
    "a short phase doubles": (lambda share: {"other": 1 + 2 * share},),
}


@pytest.mark.parametrize("count", [20, 100, 2000])
@pytest.mark.parametrize("name", HEALTHY)
def test_these_are_no_slowdown(tmp_path, name, count):
    assert "slowdown" not in alarms(summary_of(tmp_path, run(count, *HEALTHY[name])))
