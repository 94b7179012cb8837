"""Gives a service's memory over time, from the levels in its record of calls."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from paddle_trainer.language import tr
from paddle_trainer.report.sentences import describe_call
from paddle_trainer.report.series import Series
from paddle_trainer.trace.reader import Trace
from paddle_trainer.trace.records import Calls, FailedCall, Pulse, TopCall

_FROM_LEVELS = ("tensors_peak", "tensors_live", "reserved", "process")


class CallMoment(NamedTuple):
    """The counters after a call, by their names in Perfetto. One that was not measured is None."""

    at: int
    calls: int  # so far, of all predictors
    peaks: dict[str, int | None]  # since the moment before
    sizes: dict[str, int | None]


def call_moments(record: Calls) -> Iterator[CallMoment]:
    highest = count = 0
    for level in record.levels:
        highest, count = max(highest, level.tensor_peak), level.calls
        tensors = level.tensors if highest else None
        peaks = {"tensors_peak": level.tensor_peak or None, "process": level.rss_peak or None}
        sizes = {"tensors_live": tensors, "reserved": level.reserved, "process_live": level.rss or None}
        yield CallMoment(level.at, level.calls, peaks, sizes)
    calls = sum(predictor.calls for predictor in record.predictors)
    if calls > count:  # the calls since the last level, which may have the peak
        peak = record.top.bytes if record.top and record.top.bytes > highest else None
        yield CallMoment(record.at, calls, {"tensors_peak": peak}, {})


def call_series(trace: Trace, service: Calls, stretches: int) -> Series:
    """Draw the curves from the levels alone, since a stage's record has its peak but not when that was.

    A point's step is the number of calls so far.
    """
    series = Series(trace, stretches, of_calls=True)
    for name in _FROM_LEVELS:
        series.curves.pop(name, None)
    for moment in call_moments(service):
        series.end = max(series.end, moment.at)
        for name, size in (moment.peaks | moment.sizes).items():
            series.curves[name].add(size, moment.at, moment.calls)
    pulse = next((record for record in trace if isinstance(record, Pulse)), None)
    if pulse and pulse.at > service.at:  # after a kill, it is all that shows of the last call
        calls = sum(predictor.calls for predictor in service.predictors)
        series.curves["process_live"].add(pulse.rss, pulse.at, calls)
    series.highest = max(series.curves["tensors_peak"].points(), key=lambda point: point.bytes, default=None)
    _mark_calls(series, service)
    return series


def _mark_calls(series: Series, service: Calls) -> None:
    """Name two calls by their own predictor's count, as the findings do."""
    top, highest, failed = service.top, series.highest, service.out_of_memory
    if top and highest and top.bytes == highest.bytes:
        series.mark("peak", highest.at, highest.at, partial(_describe_peak, top))
    if failed:
        at = failed.failure.at
        series.end = max(series.end, at)
        series.mark("failure", at, at, partial(_describe_failure, failed))


def _describe_peak(top: TopCall) -> str:
    return tr("The tensors peaked {place}", place=describe_call(top.predictor, top.call.number))


def _describe_failure(failed: FailedCall) -> str:
    return tr("Out of memory {place}", place=describe_call(failed.predictor, failed.call.number))
