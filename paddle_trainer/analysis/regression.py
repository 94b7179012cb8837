"""Decides whether run B is a regression from run A. Where it cannot tell, it says so rather than pass."""

from typing import Literal

from msgspec import Struct

from paddle_trainer.analysis.comparison import FEWEST_STEADY_STEPS, ComparedRun, Comparison, FigureChange
from paddle_trainer.analysis.step_totals import WARM_UP_STEPS
from paddle_trainer.units import MIB

Verdict = Literal["ok", "noise", "regression", "unknown"]

# What two runs of the same job may differ by. Tensors need no such allowance, as they are counted to the byte.
_RSS_NOISE_PERCENT = 5
_RSS_NOISE_BYTES = 32 * MIB
_TIME_NOISE_PERCENT = 3

_NAMES = {"tensor_bytes": "The tensor peak", "rss_bytes": "The process peak", "step": "The step time"}


class RegressionCheck(Struct, kw_only=True, frozen=True):
    """The verdict on one figure."""

    figure: str  # a key of a comparison's `peak` or `time`
    limit_percent: float
    verdict: Verdict
    message: str


def check_memory(a: ComparedRun, b: ComparedRun, comparison: Comparison, limit: float) -> list[RegressionCheck]:
    if b.summary.status == "out_of_memory" and a.summary.status == "finished":
        message = "B ran out of memory, and A finished."
        return [RegressionCheck(figure="tensor_bytes", limit_percent=limit, verdict="regression", message=message)]
    obstacle = _obstacle(a, b)
    if obstacle:
        return [_unknown("tensor_bytes", limit, obstacle)]
    # A counter that neither run has is no gap, so long as the other one is there to judge by.
    figures = [figure for figure in ("tensor_bytes", "rss_bytes") if figure in comparison.peak]
    if not figures:
        return [_unknown("tensor_bytes", limit, "neither run has any memory figure")]
    return [_check_peak(figure, a, b, comparison.peak[figure], limit) for figure in figures]


def _check_peak(figure: str, a: ComparedRun, b: ComparedRun, change: FigureChange, limit: float) -> RegressionCheck:
    if not change.b:
        return _unknown(figure, limit, "it was not measured in B")
    if change.a is None or change.percent is None:
        return _unknown(figure, limit, "it was not measured in A")
    if figure == "rss_bytes":
        is_real = change.percent > _RSS_NOISE_PERCENT and change.b - change.a > _RSS_NOISE_BYTES
        return _judge(figure, change.percent, limit, is_real=is_real)
    if a.summary.peak.tensors_exact != b.summary.peak.tensors_exact:
        return _unknown(figure, limit, "it is exact in one run and only a lower bound in the other")
    return _judge(figure, change.percent, limit, is_real=True)


def check_time(a: ComparedRun, b: ComparedRun, comparison: Comparison, limit: float) -> list[RegressionCheck]:
    obstacle = _obstacle(a, b)
    if obstacle:
        return [_unknown("step", limit, obstacle)]
    if a.steps is None or b.steps is None:
        needed = f"it takes {FEWEST_STEADY_STEPS} after the {WARM_UP_STEPS} that warm up"
        return [_unknown("step", limit, f"{'B' if a.steps else 'A'} has too few steps ({needed})")]
    percent = comparison.time["step"].percent or 0
    is_real = percent > _TIME_NOISE_PERCENT and b.steps.is_surely_slower_than(a.steps)
    return [_judge("step", percent, limit, is_real=is_real)]


def _obstacle(a: ComparedRun, b: ComparedRun) -> str | None:
    for name, run in (("A", a), ("B", b)):
        if run.summary.status != "finished":
            return f"{name} did not finish (its status is {run.summary.status})"
        # A missing rank may be the worst one, but to name a file is to ask for that rank alone.
        missing = run.summary.missing_ranks
        if missing and not (a.is_one_file and b.is_one_file):
            others = " and others" if len(missing) > 1 else ""
            return f"{name} lacks the trace of rank {missing[0]}{others}"
    return None


def _unknown(figure: str, limit: float, reason: str) -> RegressionCheck:
    message = f"{_NAMES[figure]} cannot be checked: {reason}."
    return RegressionCheck(figure=figure, limit_percent=limit, verdict="unknown", message=message)


def _judge(figure: str, percent: float, limit: float, *, is_real: bool) -> RegressionCheck:
    verdict: Verdict
    if percent <= limit:
        verdict, relation = "ok", "within"
    elif is_real:
        verdict, relation = "regression", "over"
    else:
        verdict, relation = "noise", "which cannot be told from noise, though it is over"
    message = f"{_NAMES[figure]} changed by {percent:+.2f}%, {relation} the limit of {limit:g}%."
    return RegressionCheck(figure=figure, limit_percent=limit, verdict=verdict, message=message)
