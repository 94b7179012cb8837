"""Keeps each stage's highest tensor peak, with its breakdown."""

from collections import defaultdict

from paddle_trainer.trace.records import Peak
from paddle_trainer.training.journal import Journal

_WORTH_A_RECORD = 1.005  # so that slow growth costs neither a census nor a line at every step


class StagePeaks:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.highest: defaultdict[str, int] = defaultdict(int)
        self._written: defaultdict[str, int] = defaultdict(int)
        self._unwritten: dict[str, Peak] = {}

    def is_notable(self, stage: str, size: int) -> bool:
        return size > self._written[stage] * _WORTH_A_RECORD

    def add(self, peak: Peak) -> None:
        self.highest[peak.stage] = peak.bytes
        self._unwritten[peak.stage] = peak
        if self.is_notable(peak.stage, peak.bytes):
            self.flush()

    def flush(self) -> None:
        while self._unwritten:
            stage, peak = self._unwritten.popitem()
            self._written[stage] = peak.bytes
            self._journal.add(peak)
