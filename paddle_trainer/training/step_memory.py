"""The figures that are read once a step, not once a phase: resident and reserved bytes, workers and limits."""

from paddle_trainer.capture.meter import Level, Meter
from paddle_trainer.capture.recorder import Recorder, Span
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import Checkpoint, Limits, Usage
from paddle_trainer.training.journal import Journal
from paddle_trainer.training.pulse import Backoff, HostWatch

_LONGEST_GAP_BETWEEN_LIMITS = 128


class _PerStep:
    """One meter's usage in each step, leaving out the times when it is suspended."""

    def __init__(self, meter: Meter | None) -> None:
        self._meter = meter
        self._level: Level | None = None
        self._peak_so_far = 0

    @harmless
    def resume(self) -> None:
        if self._meter and self._level is None:
            self._level = self._meter.open()

    @harmless
    def suspend(self) -> None:
        level, self._level = self._level, None
        if self._meter and level:
            self._meter.close(level)
            self._peak_so_far = max(self._peak_so_far, level.peak)

    @harmless
    def end_step(self) -> Usage | None:
        level = self._level
        if self._meter is None or level is None:
            return None
        self._level = self._meter.switch(level)
        peak, self._peak_so_far = max(level.peak, self._peak_so_far), 0
        return Usage(level.end, peak)


class StepMemory:
    def __init__(self, recorder: Recorder, journal: Journal, host: HostWatch) -> None:
        self._recorder = recorder
        self._journal = journal
        self._host = host
        self._rss = _PerStep(None if recorder.process.meter.is_idle else recorder.process.meter)
        self._reserved = _PerStep(recorder.reserved)
        self._saving: Span | None = None
        self._apart = False
        self._retries = recorder.retries
        self._worker_samples = Backoff()
        self._limit_readings = Backoff(_LONGEST_GAP_BETWEEN_LIMITS)

    def begin(self) -> None:
        self._rss.resume()
        self._reserved.resume()

    def follow(self, phase: str, step: int) -> None:
        """Evaluation and checkpoints are no part of a step."""
        apart = phase in ("eval", "save")
        if apart or self._apart:
            self._end_saving(step)
            if apart:
                self.close()
            else:
                self.begin()
            self._apart = apart
            if phase == "save":
                self._saving = self._recorder.open(process=True)

    def _end_saving(self, step: int) -> None:
        span, self._saving = self._saving, None
        if span:
            span.close()
            rss, tensors = (level.usage() if level else None for level in (span.process, span.tensors))
            self._journal.add(Checkpoint(at=self._journal.now(), step=step, wall=span.wall, rss=rss, tensors=tensors))

    def end_step(self) -> tuple[Usage | None, Usage | None, int]:
        """Resident bytes, reserved bytes, and the allocator's retries."""
        rss, reserved = self._rss.end_step(), self._reserved.end_step()
        earlier, self._retries = self._retries, self._recorder.retries
        return rss, reserved, self._retries - earlier

    @harmless
    def after_step(self, step: int) -> None:
        self._host.report_workers(step, sample_now=self._worker_samples.is_due())
        if self._limit_readings.is_due():
            self._journal.add(Limits(at=self._journal.now(), step=step, limits=self._recorder.limits()))

    def close(self) -> None:
        self._rss.suspend()
        self._reserved.suspend()
        span, self._saving = self._saving, None
        if span:
            span.close()
