"""Turns a trainer's stages into a trace."""

from pathlib import Path
from typing import Any

from paddle_trainer.capture.meter import Level
from paddle_trainer.capture.recorder import Recorder, Span, get_recorder
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import AnyRecord, StageEnd, StageStart
from paddle_trainer.training.advisor import Advisor
from paddle_trainer.training.arguments import tracing_options
from paddle_trainer.training.failures import describe_failure
from paddle_trainer.training.header import describe_run
from paddle_trainer.training.journal import Journal
from paddle_trainer.training.peaks import StagePeaks
from paddle_trainer.training.phases import PhaseRecorder
from paddle_trainer.training.pulse import HostWatch
from paddle_trainer.training.retries import RetryWarning
from paddle_trainer.training.step_memory import StepMemory


def _stage_end(at: int, stage: str, step: int, span: Span, workers_peak: int | None = None) -> StageEnd:
    rss, tensors, reserved = (level.usage() if level else None for level in (span.process, span.tensors, span.reserved))
    return StageEnd(
        at=at,
        stage=stage,
        step=step,
        wall=span.wall,
        rss=rss,
        tensors=tensors,
        reserved=reserved,
        workers_peak=workers_peak,
        retries=span.retries,
    )


class OpenStages:
    """All that runs from the start of an outermost stage to its end."""

    def __init__(self, trainer: Any, recorder: Recorder, journal: Journal, peaks: StagePeaks) -> None:
        self.recorder = recorder
        self.journal = journal
        self.host = HostWatch(journal, has_workers=trainer.args.dataloader_num_workers > 0)
        self._peaks = peaks
        self._steps = StepMemory(recorder, journal, self.host)
        layer_step = tracing_options(trainer.args).trace_layer_step
        self.phases = PhaseRecorder(trainer, recorder, journal, self._steps, peaks, layer_step)
        self._workers: dict[str, Level | None] = {}  # by open stage, outermost first

    @property
    def are_closed(self) -> bool:
        return not self._workers

    def start(self, stage: str, step: int) -> None:
        self._workers[stage] = self.host.workers.open() if self.host.workers else None
        self.journal.add(StageStart(at=self.journal.now(), stage=stage, step=step))
        self.phases.move_to(stage, "other", step)

    def leave(self, stage: str) -> None:
        """Close the stage's last phase, before the tracker collects garbage."""
        outer = [name for name in self._workers if name != stage]
        self.phases.end_stage(outer[-1] if outer else stage)
        self._peaks.flush()
        if not outer:
            self.phases.close()
            self._steps.close()

    def end(self, stage: str, step: int, span: Span) -> int | None:
        """Returns the workers' peak, if any was seen."""
        workers = self._workers.pop(stage)
        if self.are_closed:
            self.host.stop()
        if workers and self.host.workers:
            self.host.workers.close(workers)
        workers_peak = (workers and workers.peak) or None
        self.journal.add(_stage_end(self.journal.now(), stage, step, span, workers_peak))
        return workers_peak


class Tracing:
    """Listens to the tracker. A run's file is made when its first stage after init starts, and each further call of
    `train` starts a new run."""

    def __init__(self, trainer: Any) -> None:
        self.journal: Journal | None = None
        self.stages: OpenStages | None = None
        self.advisor = Advisor()
        self._trainer = trainer
        self._peaks: StagePeaks | None = None
        self._init: StageEnd | None = None
        self._has_trained = False
        self._failure_id: int | None = None

    @property
    def phases(self) -> PhaseRecorder | None:
        return self.stages.phases if self.stages else None

    def add(self, record: AnyRecord) -> None:
        if self.journal:
            harmless(self.journal.add)(record)

    @harmless
    def stage_started(self, stage: str) -> None:
        if stage == "init":
            return
        self._failure_id = None
        if self.stages is None:
            recorder = get_recorder()
            if self.journal is None or self._peaks is None or (stage == "train" and self._has_trained):
                self.journal = self._open_journal(recorder)
                self._peaks = StagePeaks(self.journal)
            self.stages = OpenStages(self._trainer, recorder, self.journal, self._peaks)
        self._has_trained |= stage == "train"
        self.stages.start(stage, 0 if stage == "train" else self._trainer.state.global_step)

    def _open_journal(self, recorder: Recorder) -> Journal:
        args = self._trainer.args
        folder = Path(tracing_options(args).trace_dir or Path(args.output_dir, "trace")).expanduser()
        journal = Journal(folder, describe_run(self._trainer, recorder))
        self.advisor.follow(journal)
        if recorder.sees_retries:
            journal.listeners.append(RetryWarning(str(recorder.device)))
        if self._init:
            journal.add(StageStart(at=0, stage="init", step=0))
            journal.add(self._init)
            self._init = None
        return journal

    @harmless
    def stage_ending(self, stage: str) -> None:
        if self.stages:
            self.stages.leave(stage)

    @harmless
    def stage_ended(self, stage: str, span: Span) -> dict[str, int]:
        if stage == "init":
            self._init = _stage_end(0, stage, 0, span)
        stages = self.stages
        if stages is None:
            return {}
        try:
            workers_peak = stages.end(stage, self._trainer.state.global_step, span)
        finally:
            if stages.are_closed:
                self.stages = None
        return {f"{stage}_mem_workers_peak": workers_peak} if workers_peak else {}

    @harmless
    def failed(self, error: BaseException) -> None:
        """Only the innermost stage that an exception leaves records it."""
        stages = self.stages
        if stages is None or self._peaks is None or id(error) == self._failure_id:
            return
        self._failure_id = id(error)
        stages.recorder.count_error(error)
        failure = describe_failure(error, self._trainer, stages.phases, stages.recorder, stages.journal.now())
        self._peaks.flush()
        stages.journal.add(failure)
