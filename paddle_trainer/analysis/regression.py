"""Decides whether run B is a regression from run A. Where it cannot tell, it says so rather than pass."""

import statistics
from typing import Literal

from msgspec import Struct

from paddle_trainer.analysis.call_comparison import FEWEST_CALLS
from paddle_trainer.analysis.comparison import (
    FEWEST_STEADY_STEPS,
    ComparedRun,
    Comparison,
    is_surely_slower,
)
from paddle_trainer.analysis.figures import Summary
from paddle_trainer.analysis.step_totals import WARM_UP_STEPS
from paddle_trainer.analysis.wording import printable
from paddle_trainer.language import Phrase, tr
from paddle_trainer.units import MIB

Verdict = Literal["ok", "noise", "regression", "unknown"]

# What two runs of the same job may differ by. Tensors need no such allowance, as they are counted to the byte.
_RSS_NOISE_PERCENT = 5
_RSS_NOISE_BYTES = 32 * MIB
_TIME_NOISE_PERCENT = 3
_HIDDEN_PERCENT = 10  # beyond the limit: a pass must rule out that scatter hides so much
_ENOUGH_OF_THE_CALLS = 0.5  # of A's, for the peak of a B that was stopped

_NAMES = {
    "tensor_bytes": Phrase("The tensor peak"),
    "rss_bytes": Phrase("The process peak"),
    "step": Phrase("The step time"),
    "call": Phrase("The time of a call"),
}


class RegressionCheck(Struct, kw_only=True, frozen=True):
    """The verdict on one figure."""

    figure: str  # a key of a comparison's `peak` or `time`, or "call"
    limit_percent: float
    verdict: Verdict
    message: str
    predictor: str | None = None  # whose call it is


def check_memory(a: ComparedRun, b: ComparedRun, comparison: Comparison, limit: float) -> list[RegressionCheck]:
    if _ran_out(b.summary) and _has_ended_well(a.summary) and not _ran_out(a.summary):
        message = tr("B ran out of memory, and A finished.")
        if a.summary.is_of_calls:
            message = tr("B ran out of memory, and A did not.")
        return [RegressionCheck(figure="tensor_bytes", limit_percent=limit, verdict="regression", message=message)]
    obstacle = _obstacle(a, b)
    if obstacle:
        return [_unknown("tensor_bytes", limit, obstacle)]
    if _ran_out(a.summary) and _ran_out(b.summary):
        reason = tr("calls ran out of memory in both runs, so each needed more than it shows")
        return [_unknown("tensor_bytes", limit, reason)]
    # A counter that neither run has is no gap, so long as the other one is there to judge by.
    figures = [figure for figure in ("tensor_bytes", "rss_bytes") if figure in comparison.peak]
    if not figures:
        return [_unknown("tensor_bytes", limit, tr("neither run has any memory figure"))]
    checks = [_check_peak(figure, a, b, comparison, limit) for figure in figures]
    before, after = a.summary, b.summary
    is_cut_short = after.status != "finished" and after.calls < _ENOUGH_OF_THE_CALLS * before.calls
    if is_cut_short and all(check.verdict != "regression" for check in checks):
        reason = tr("B was stopped after {b:,} calls, and A made {a:,}", a=before.calls, b=after.calls)
        return [_unknown(figures[0], limit, reason)]
    return checks


def _check_peak(figure: str, a: ComparedRun, b: ComparedRun, comparison: Comparison, limit: float) -> RegressionCheck:
    change = comparison.peak[figure]
    if not change.b:
        return _unknown(figure, limit, tr("it was not measured in B"))
    if change.a is None or change.percent is None:
        return _unknown(figure, limit, tr("it was not measured in A"))
    if figure == "rss_bytes":
        is_real = change.percent > _RSS_NOISE_PERCENT and change.b - change.a > _RSS_NOISE_BYTES
        return _judge(figure, change.percent, limit, is_real=is_real)
    if a.summary.peak.tensors_exact != b.summary.peak.tensors_exact:
        return _unknown(figure, limit, tr("it is exact in one run and only a lower bound in the other"))
    frees_late = _frees_late(b.summary)
    if frees_late and change.b - change.a <= _RSS_NOISE_BYTES:
        return _judge(figure, change.percent, limit, is_real=False)
    depends_on_timing = frees_late or b.summary.peak.overlaps
    if change.percent > limit and depends_on_timing and not _needs_more_alone(b, comparison, limit):
        reason = tr(
            "it rose by {percent:.2f}%, but depends on the timing of threads, and no one call needs more",
            percent=change.percent,
        )
        return _unknown(figure, limit, reason)
    return _judge(figure, change.percent, limit, is_real=True)


def _frees_late(summary: Summary) -> bool:
    """On a CPU, Paddle Inference may free a call's tensors after it has returned, so no two runs have the same peak."""
    is_native = any(predictor.kind == "inference" for predictor in summary.predictors)
    return is_native and summary.is_of_calls and summary.settings.device == "cpu"


def _needs_more_alone(b: ComparedRun, comparison: Comparison, limit: float) -> bool:
    """Say whether the predictor behind B's peak is over the limit even in calls that had the memory to themselves."""
    change = comparison.predictors.get(b.summary.peak.predictor or "", {}).get("peak_bytes")
    return change is not None and (change.percent or 0) > limit


def check_time(a: ComparedRun, b: ComparedRun, comparison: Comparison, limit: float) -> list[RegressionCheck]:
    obstacle = _obstacle(a, b)
    if a.summary.is_of_calls != b.summary.is_of_calls:
        obstacle = obstacle or tr("only {run} is a run of predictors", run="A" if a.summary.is_of_calls else "B")
    if obstacle:
        return [_unknown("call" if a.summary.is_of_calls else "step", limit, obstacle)]
    if b.summary.is_of_calls:
        names = dict.fromkeys(predictor.name for rank in b.summary.ranks for predictor in rank.predictors)
        return [_check_calls(name, a, b, limit) for name in names]
    if a.steps is None or b.steps is None:
        reason = tr(
            "{run} has too few steps (it takes {steady} after the {warm_up} that warm up)",
            run="B" if a.steps else "A",
            steady=FEWEST_STEADY_STEPS,
            warm_up=WARM_UP_STEPS,
        )
        return [_unknown("step", limit, reason)]
    percent = comparison.time["step"].percent or 0
    is_real = percent > _TIME_NOISE_PERCENT and b.steps.is_surely_slower_than(a.steps)
    return [_judge("step", percent, limit, is_real=is_real)]


def _check_calls(name: str, a: ComparedRun, b: ComparedRun, limit: float) -> RegressionCheck:
    """Inputs vary from call to call, so scatter can hide a large change. That is no pass."""
    before, after = a.stretches.get(name), b.stretches.get(name)
    if before is None or after is None:
        reason = tr(
            "{run} has under {count} calls of it that succeeded", run="B" if before else "A", count=FEWEST_CALLS
        )
        return _unknown("call", limit, reason, predictor=name)
    percent = 100 * (statistics.median(after) / statistics.median(before) - 1)
    is_notable = percent > _TIME_NOISE_PERCENT
    if percent > limit and is_notable:
        is_sure = is_surely_slower(after, before)
    else:
        far_over = 1 + (limit + _HIDDEN_PERCENT) / 100
        is_sure = is_surely_slower([far_over * time for time in before], after)
    if not is_sure:
        reason = tr(
            "it changed by {percent:+.2f}%, but scatters too much to tell (make more calls, on an idle machine)",
            percent=percent,
        )
        return _unknown("call", limit, reason, predictor=name)
    return _judge("call", percent, limit, is_real=is_notable, predictor=name)


def _ran_out(summary: Summary) -> bool:
    """A service may catch the error and go on."""
    is_caught = summary.is_of_calls and any(finding.id == "out_of_memory" for finding in summary.findings)
    return summary.status == "out_of_memory" or is_caught


def _has_ended_well(summary: Summary) -> bool:
    """A service has no end of its own, and is told to stop."""
    was_stopped = summary.is_of_calls and summary.cause in ("SIGTERM", "SIGINT", "KeyboardInterrupt")
    return summary.status == "finished" or was_stopped


def _obstacle(a: ComparedRun, b: ComparedRun) -> str | None:
    for name, run in (("A", a), ("B", b)):
        if not _has_ended_well(run.summary):
            return tr("{run} did not finish (its status is {status})", run=name, status=run.summary.status)
        # A missing rank may be the worst one, but to name a file is to ask for that rank alone.
        missing = run.summary.missing_ranks
        if missing and not (a.is_one_file and b.is_one_file):
            if len(missing) > 1:
                return tr("{run} lacks the trace of rank {rank} and others", run=name, rank=missing[0])
            return tr("{run} lacks the trace of rank {rank}", run=name, rank=missing[0])
    return None


def _subject(figure: str, predictor: str | None) -> str:
    if predictor is None:
        return _NAMES[figure].say()
    return tr("The time of a call of {name}", name=printable(predictor))


def _unknown(figure: str, limit: float, reason: str, predictor: str | None = None) -> RegressionCheck:
    message = tr("{figure} cannot be checked: {reason}.", figure=_subject(figure, predictor), reason=reason)
    return RegressionCheck(figure=figure, limit_percent=limit, verdict="unknown", message=message, predictor=predictor)


def _judge(
    figure: str, percent: float, limit: float, *, is_real: bool, predictor: str | None = None
) -> RegressionCheck:
    verdict: Verdict
    figures = {"figure": _subject(figure, predictor), "percent": percent, "limit": limit}
    if percent <= limit:
        verdict = "ok"
        message = tr("{figure} changed by {percent:+.2f}%, within the limit of {limit:g}%.", **figures)
    elif is_real:
        verdict = "regression"
        message = tr("{figure} changed by {percent:+.2f}%, over the limit of {limit:g}%.", **figures)
    else:
        verdict = "noise"
        message = tr(
            "{figure} changed by {percent:+.2f}%, which cannot be told from noise, though it is over the limit of "
            "{limit:g}%.",
            **figures,
        )
    return RegressionCheck(figure=figure, limit_percent=limit, verdict=verdict, message=message, predictor=predictor)
