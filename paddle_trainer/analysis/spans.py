"""When each stage and checkpoint began and ended."""

from typing import NamedTuple

from paddle_trainer.trace.records import Checkpoint, StageEnd, StageStart, Usage

CHECKPOINT = "checkpoint"  # shown like a stage
_DEEPEST_NESTING = 16


class Span(NamedTuple):
    """A stage or a checkpoint."""

    name: str
    start: int
    end: int
    step: int
    tensors: Usage | None = None
    rss: Usage | None = None
    finished: bool = True


class Spans:
    """Pairs each stage's start with its end."""

    def __init__(self) -> None:
        self._open: dict[str, StageStart] = {}

    def follow(self, record: StageStart | StageEnd | Checkpoint) -> Span | None:
        if isinstance(record, StageStart):
            if len(self._open) < _DEEPEST_NESTING:
                self._open[record.stage] = record
            return None
        name = record.stage if isinstance(record, StageEnd) else CHECKPOINT
        opened = self._open.pop(name, None)
        # The trace's clock starts after "init", so that stage has a length but no time of its own.
        start = opened.at if opened and name != "init" else record.at - record.wall
        return Span(name, start, record.at, record.step, record.tensors, record.rss)

    def unfinished(self, now: int) -> list[Span]:
        return [Span(name, start.at, now, start.step, finished=False) for name, start in self._open.items()]
