"""Decides whether run B is a regression from run A. Where it cannot tell, it says so rather than pass."""

from typing import Literal

from paddle_trainer.analysis.comparison import FEWEST_STEADY_STEPS, Change, Comparison, Run
from paddle_trainer.analysis.figures import Figures
from paddle_trainer.analysis.step_totals import WARM_UP_STEPS
from paddle_trainer.units import MIB

Verdict = Literal["ok", "noise", "regression", "unknown"]

# What two runs of the same job may differ by. Tensors need no such allowance, as they are counted to the byte.
_RSS_NOISE_PERCENT = 5
_RSS_NOISE_BYTES = 32 * MIB
_TIME_NOISE_PERCENT = 3

_NAMES = {"tensor_bytes": "The tensor peak", "rss_bytes": "The process peak", "step": "The step time"}


class Check(Figures, kw_only=True, frozen=True):
    figure: str  # a key of a comparison's `peak` or `time`
    limit_percent: float
    verdict: Verdict
    message: str


def check_memory(a: Run, b: Run, comparison: Comparison, limit: float) -> list[Check]:
    if b.summary.status == "out_of_memory" and a.summary.status == "finished":
        message = "B ran out of memory, and A finished."
        return [Check(figure="tensor_bytes", limit_percent=limit, verdict="regression", message=message)]
    if obstacle := _obstacle(a, b):
        return [_unknown("tensor_bytes", limit, obstacle)]
    # A counter that neither run has is no gap, so long as the other one is there to judge by.
    figures = [figure for figure in ("tensor_bytes", "rss_bytes") if figure in comparison.peak]
    if not figures:
        return [_unknown("tensor_bytes", limit, "neither run has any memory figure")]
    return [_check_peak(figure, a, b, comparison.peak[figure], limit) for figure in figures]


def _check_peak(figure: str, a: Run, b: Run, change: Change, limit: float) -> Check:
    if change.a is None or change.b is None or change.percent is None:
        return _unknown(figure, limit, f"it was not measured in {'A' if change.b else 'B'}")
    if figure == "rss_bytes":
        is_real = change.percent > _RSS_NOISE_PERCENT and change.b - change.a > _RSS_NOISE_BYTES
        return _judge(figure, change.percent, limit, is_real=is_real)
    if a.summary.peak.tensors_exact != b.summary.peak.tensors_exact:
        return _unknown(figure, limit, "it is exact in one run and only a lower bound in the other")
    return _judge(figure, change.percent, limit, is_real=True)


def check_time(a: Run, b: Run, comparison: Comparison, limit: float) -> list[Check]:
    if obstacle := _obstacle(a, b):
        return [_unknown("step", limit, obstacle)]
    if a.steps is None or b.steps is None:
        needed = f"it takes {FEWEST_STEADY_STEPS} after the {WARM_UP_STEPS} that warm up"
        return [_unknown("step", limit, f"{'B' if a.steps else 'A'} has too few steps ({needed})")]
    percent = comparison.time["step"].percent or 0
    is_real = percent > _TIME_NOISE_PERCENT and b.steps.is_surely_slower_than(a.steps)
    return [_judge("step", percent, limit, is_real=is_real)]


def _obstacle(a: Run, b: Run) -> str | None:
    for name, run in (("A", a), ("B", b)):
        if run.summary.status != "finished":
            return f"{name} did not finish (its status is {run.summary.status})"
        # A missing rank may be the worst one, but to name a file is to ask for that rank alone.
        if (missing := run.summary.missing_ranks) and not (a.is_one_file and b.is_one_file):
            return f"{name} lacks the trace of rank {missing[0]}" + (" and others" if missing[1:] else "")
    return None


def _unknown(figure: str, limit: float, reason: str) -> Check:
    message = f"{_NAMES[figure]} cannot be checked: {reason}."
    return Check(figure=figure, limit_percent=limit, verdict="unknown", message=message)


def _judge(figure: str, percent: float, limit: float, *, is_real: bool) -> Check:
    verdict: Verdict = "ok" if percent <= limit else "regression" if is_real else "noise"
    ending = {"ok": "within", "regression": "over", "noise": "which cannot be told from noise, though it is over"}
    message = f"{_NAMES[figure]} changed by {percent:+.2f}%, {ending[verdict]} the limit of {limit:g}%."
    return Check(figure=figure, limit_percent=limit, verdict=verdict, message=message)
