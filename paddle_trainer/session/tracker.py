"""`TrainerMemoryTracker`: the memory metrics of the stages init, train, eval and test."""

import contextlib
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from paddle_trainer.capture.meter import MeterSpan
from paddle_trainer.capture.recorder import CounterSpan
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.language import tr
from paddle_trainer.log import harmless
from paddle_trainer.session.session import Session
from paddle_trainer.trace.records import EXACT

_STAGE_OF_CALLER = {
    "__init__": "init",
    "train": "train",
    "_inner_training_loop": "train",
    "evaluate": "eval",
    "predict": "test",
}


class TrainerMemoryTracker:
    """Takes the place of upstream's tracker. Stages may nest, and each gets its own peak.

    Name the stage in `start` and `stop_and_update_metrics`, or call them from a function that upstream knows by
    name. As a context manager it measures `stage`. Either way, `metrics` holds all that it has measured.
    """

    def __init__(self, skip_memory_metrics: bool = False, *, stage: str = "train", reset_rss_peak: bool = True) -> None:
        self.skip_memory_metrics = skip_memory_metrics
        self.metrics: dict[str, int] = {}
        self._stage = stage
        self._reset_rss_peak = reset_rss_peak
        self._session = Session()
        self._held: list[str] = []
        self._unreported_init: dict[str, int] = {}
        self._last_rss_peak = 0

    def __enter__(self) -> "TrainerMemoryTracker":
        self.start(self._stage)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stop(self._stage)

    def start(self, stage: str | None = None) -> None:
        if self.skip_memory_metrics:
            return
        caller = sys._getframe(1).f_code.co_name
        stage = stage or _STAGE_OF_CALLER.get(caller)
        if stage is None:
            raise ValueError(
                tr(
                    "start() was called from {caller}(), which names no stage: call it from one of {callers:names}, "
                    'or name the stage, as in start("train")',
                    caller=caller,
                    callers=list(_STAGE_OF_CALLER),
                )
            )
        if stage in self._open and stage not in self._held:
            self._stop(stage)  # an exception left it open
        if stage not in self._open:
            self._start(stage)

    def stop_and_update_metrics(self, metrics: dict[str, Any] | None = None, stage: str | None = None) -> None:
        """Without a stage, and from a function that names none, it stops the stage that was started last."""
        if self.skip_memory_metrics:
            return
        stage = stage or _STAGE_OF_CALLER.get(sys._getframe(1).f_code.co_name) or next(reversed(self._open), "")
        if not stage:
            raise RuntimeError(tr("The stage to stop is not running: call start() first"))
        if stage not in self._open and stage not in self._held:
            raise RuntimeError(tr("The stage {stage} is not running: call start() first", stage=stage))
        self._stop(stage, metrics)

    def cpu_mem_used(self) -> int:
        """Resident bytes now."""
        return harmless(resident_bytes)() or 0

    @property
    def cpu_mem_used_peak(self) -> int:
        """The resident peak of the running stage so far, or else of the last one."""
        return self._running_rss_peak() or self._last_rss_peak

    @harmless
    def _running_rss_peak(self) -> int:
        levels = (span.refresh().process for span in self._open.values())
        return next((level.peak for level in levels if level), 0)

    @property
    def _open(self) -> dict[str, CounterSpan]:
        return self._session.stages

    @harmless
    def _start(self, stage: str) -> None:
        self._session.begin_stage(stage, may_reset_rss_peak=self._reset_rss_peak)

    @harmless
    def _stop(self, stage: str, metrics: dict[str, Any] | None = None) -> None:
        if stage not in self._open:
            return
        span, workers_peak = self._session.end_stage(stage)
        if span.process:
            self._last_rss_peak = span.process.peak
        figures = _process_metrics(stage, span) | _tensor_metrics(stage, span)
        figures |= {f"{stage}_mem_workers_peak": workers_peak} if workers_peak else {}
        self.metrics.update(figures)
        if stage == "init" and metrics is None:
            self._unreported_init = figures
        if metrics is not None:
            if not self._open:
                figures, self._unreported_init = self._unreported_init | figures, {}
            metrics.update(figures)


class SessionTracker(TrainerMemoryTracker):
    """The one that a trainer gets. Its stages are those of the trainer's session."""

    def __init__(self, session: Session) -> None:
        super().__init__(skip_memory_metrics=True)
        self._session = session

    def follow(self, *, skip_memory_metrics: bool, reset_rss_peak: bool) -> None:
        """The arguments may change between stages."""
        if not (self._open or self._held):
            self.skip_memory_metrics, self._reset_rss_peak = skip_memory_metrics, reset_rss_peak

    @contextlib.contextmanager
    def holding(self, stage: str) -> Iterator[None]:
        """Keep a stage running for a block, however it ends. Upstream's own calls inside it cannot restart it."""
        self._held.append(stage)
        try:
            self.start(stage)
            yield
        finally:
            self._held.pop()
            if stage not in self._held:
                self._stop(stage)

    def stop_if_running(self, stage: str) -> None:
        self._stop(stage)


def _deltas(prefix: str, level: MeterSpan) -> dict[str, int]:
    return {f"{prefix}_alloc_delta": level.end - level.start, f"{prefix}_peaked_delta": level.peak - level.end}


def _process_metrics(stage: str, span: CounterSpan) -> dict[str, int]:
    recorder = span.recorder
    if span.process is None:
        return {}
    figures = _deltas(f"{stage}_mem_cpu", span.process)
    figures[f"{stage}_mem_cpu_peak"] = span.process.peak
    # Upstream prints every key with "_mem_" as a size, so a flag's name must go without.
    figures[f"{stage}_cpu_peak_exact"] = int(recorder.process.quality == EXACT)
    if stage == "init":
        figures["before_init_mem_cpu"] = span.process.start
    else:
        figures["cpu_mem_lifetime_peak"] = recorder.process.meter.peak_so_far
    return figures


def _tensor_metrics(stage: str, span: CounterSpan) -> dict[str, int]:
    recorder = span.recorder
    if span.tensors is None:
        return {}
    figures = {f"{stage}_mem_tensor_peak": span.tensors.peak}
    if recorder.tensor_quality != EXACT:
        figures[f"{stage}_tensor_peak_exact"] = int(span.tensor_peak_is_exact)
    if recorder.device.is_cpu:
        return figures
    figures |= _deltas(f"{stage}_mem_gpu", span.tensors)
    if span.reserved:
        figures[f"{stage}_mem_reserved_peak"] = span.reserved.peak
    if stage == "init":
        figures["before_init_mem_gpu"] = span.tensors.start
    for name, peak in zip(("allocated", "reserved"), recorder.lifetime_peaks(), strict=True):
        if peak is not None:
            figures[f"gpu_mem_max_memory_{name}"] = peak
    return figures
