"""Gives the figures by which two runs' predictors are compared, and says where their calls differ in kind."""

import math
import statistics
from collections.abc import Iterable, Iterator

from paddle_trainer.analysis.figures import PredictorFigures, Summary
from paddle_trainer.analysis.services import read_service
from paddle_trainer.analysis.wording import describe_shape
from paddle_trainer.language import tr, tr_plural
from paddle_trainer.trace.reader import Trace
from paddle_trainer.units import SECOND

FEWEST_CALLS = 8  # with fewer, even times that lie wholly apart could be chance
_OTHER_WORK = 1.25  # times the size of the usual input
_OTHER_LOAD = 0.25  # of a predictor's calls

CallStretches = dict[str, list[int]]  # by predictor: the mean call of each stretch after the warm-up, in nanoseconds


def read_stretches(traces: Iterable[Trace]) -> CallStretches:
    """Take each predictor from the rank on which it is slowest. Its first stretch is its warm-up."""
    slowest: CallStretches = {}
    for service in filter(None, map(read_service, traces)):
        for predictor in service.predictors:
            steady = predictor.stretches[1:]
            if len(predictor.stretches) >= FEWEST_CALLS and min(steady) > 0:
                slowest[predictor.name] = max(slowest.get(predictor.name, steady), steady, key=statistics.median)
    return slowest


def figures_by_predictor(summary: Summary, stretches: CallStretches) -> dict[str, dict[str, float]]:
    by_name = {}
    for predictor in summary.predictors:
        figures: dict[str, float] = {"calls": predictor.calls, "distinct_shapes": predictor.distinct_shapes}
        if predictor.name in stretches:
            figures["typical_seconds"] = statistics.median(stretches[predictor.name]) / SECOND
        if predictor.call_seconds:
            figures["median_seconds"] = predictor.call_seconds.median
            figures["p99_seconds"] = predictor.call_seconds.p99
        if predictor.peak_bytes:
            figures["peak_bytes"] = predictor.peak_bytes
        by_name[predictor.name] = figures
    return by_name


def notes_on_calls(a: Summary, b: Summary) -> Iterator[str]:
    if a.is_of_calls != b.is_of_calls:
        yield tr("Only {run} is a run of predictors, so the two do different work.", run="A" if a.is_of_calls else "B")
    in_b = {predictor.name: predictor for predictor in b.predictors}
    for predictor in a.predictors:
        if predictor.name in in_b:
            yield from _differences(predictor, in_b[predictor.name])


def _differences(a: PredictorFigures, b: PredictorFigures) -> Iterator[str]:
    smaller, larger = sorted(sum(map(math.prod, each.usual_shapes)) for each in (a, b))
    if smaller and larger > _OTHER_WORK * smaller:
        in_a, in_b = (describe_shape(max(each.usual_shapes, key=math.prod)) for each in (a, b))
        yield tr(
            "The usual input of {name} is {a} in A and {b} in B, so a call does not do the same work.",
            name=a.name,
            a=in_a,
            b=in_b,
        )
    share_a, share_b = (each.overlapped_calls / max(each.calls, 1) for each in (a, b))
    if abs(share_a - share_b) > _OTHER_LOAD:
        yield tr(
            "{a:.0%} of the calls of {name} overlapped others in A and {b:.0%} in B, which slows them.",
            name=a.name,
            a=share_a,
            b=share_b,
        )
    if a.failed_calls or b.failed_calls:
        yield tr_plural(
            "1 call of {name} failed in A, and {b:,} in B.",
            "{count:,} calls of {name} failed in A, and {b:,} in B.",
            count=a.failed_calls,
            name=a.name,
            b=b.failed_calls,
        )
    if not (a.distinct_shapes_exact and b.distinct_shapes_exact):
        yield tr("{name} had more shapes than were counted.", name=a.name)
