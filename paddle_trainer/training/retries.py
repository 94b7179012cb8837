"""Warns, once a run, that the allocator had to retry."""

from paddle_trainer.capture.monitor import warn_of_retries
from paddle_trainer.trace.records import AnyRecord, StageEnd, Step


class RetryWarning:
    def __init__(self, device: str) -> None:
        self._device = device
        self._given = False

    def __call__(self, record: AnyRecord) -> None:
        if isinstance(record, Step | StageEnd) and record.retries and not self._given:
            self._given = True
            warn_of_retries(self._device, record.retries)
