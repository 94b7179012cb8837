"""Reads what a summary leaves out of a run whose unit is a call."""

from collections.abc import Iterable

from paddle_trainer.trace.records import AnyRecord, Calls, StageStart


def read_service(trace: Iterable[AnyRecord]) -> Calls | None:
    """Return the latest record of calls, or None for a run that trains. That shows early, so little of it is read."""
    latest = None
    for record in trace:
        if isinstance(record, StageStart) and record.stage == "train":
            return None
        if isinstance(record, Calls):
            latest = record
    if latest and latest.predictors:
        return latest
    return None
