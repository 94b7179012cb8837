"""Where one run's records go: its trace file, and whoever follows the run from inside the process."""

import time
from collections.abc import Callable
from pathlib import Path

from paddle_trainer.trace.records import AnyRecord, Header
from paddle_trainer.trace.writer import TraceWriter


class Journal:
    def __init__(self, folder: Path, header: Header) -> None:
        self.header = header
        self.writer = TraceWriter(folder, header)
        self.listeners: list[Callable[[AnyRecord], object]] = []
        self._origin = time.perf_counter_ns()

    def now(self) -> int:
        return time.perf_counter_ns() - self._origin

    def add(self, record: AnyRecord) -> None:
        self.writer.append(record)
        for listener in self.listeners:
            listener(record)
