"""Keeps what each evaluation and each save leaves behind."""

from collections import deque
from dataclasses import dataclass

from paddle_trainer.trace.records import Checkpoint, StageEnd, Step

Levels = dict[str, int]  # "tensors" and "process"
_MOST_PAUSES = 8
_MOST_EPOCHS = 1024


def _levels_after(step: Step) -> Levels:
    """Return those that are known. State that comes with unfreezing is no growth, and is left out."""
    levels = {}
    if step.live is not None:
        levels["tensors"] = step.live - step.new_state
    if step.rss:
        levels["process"] = step.rss.end
    return levels


@dataclass
class Pause:
    """One evaluation or save."""

    step: int
    before: Levels
    at_end: Levels
    after: Levels | None = None  # the next step, which shows what the callbacks kept too


class Pauses:
    """The latest pauses of each kind, and the ends of the latest epochs."""

    def __init__(self) -> None:
        self.by_kind: dict[str, deque[Pause]] = {kind: deque(maxlen=_MOST_PAUSES) for kind in ("evaluation", "save")}
        self.epoch_steps: int | None = None  # of the last whole epoch
        self.epochs = 0  # that have ended
        self.first_epoch_end = 0
        self.epoch_ends: dict[int, int] = {}  # by its last step, an epoch's number from 1

    def end_epoch(self, step: int) -> None:
        before = next(reversed(self.epoch_ends), None)
        if before is None:
            self.first_epoch_end = step
        elif step > before:
            self.epoch_steps = step - before
        else:
            return
        self.epochs += 1
        self.epoch_ends[step] = self.epochs
        if len(self.epoch_ends) > _MOST_EPOCHS:
            del self.epoch_ends[next(iter(self.epoch_ends))]

    def epochs_between(self, early_step: int, late_step: int) -> int:
        """Count the epochs that ended after the one step had, and before the other did."""
        return sum(early_step <= end < late_step for end in self.epoch_ends)

    def add_step(self, step: Step) -> None:
        for pauses in self.by_kind.values():
            if pauses and pauses[-1].after is None:
                pauses[-1].after = _levels_after(step)

    def add(self, kind: str, record: StageEnd | Checkpoint, last: Step | None) -> None:
        """Add a pause that came after the `last` step."""
        pauses, tensors, rss = self.by_kind[kind], record.tensors, record.rss
        at_end = {name: usage.end for name, usage in (("tensors", tensors), ("process", rss)) if usage}
        if tensors and last:
            at_end["tensors"] -= last.new_state
        if pauses and pauses[-1].after is None:  # no step has come between
            before = pauses[-1].at_end
        elif last:
            before = _levels_after(last)
        else:
            before = at_end
        pauses.append(Pause(record.step, before, at_end))
