"""What each evaluation and each save leaves behind."""

from collections import deque
from dataclasses import dataclass

from paddle_trainer.trace.records import Step, Usage

Levels = dict[str, int]  # "tensors" and "process"
_MOST_PAUSES = 8


def levels_of_step(step: Step) -> Levels:
    tensors = None if step.live is None else step.live - step.new_state
    return _known(tensors, step.rss.end if step.rss else None)


def _known(tensors: int | None, process: int | None) -> Levels:
    return {name: size for name, size in (("tensors", tensors), ("process", process)) if size is not None}


@dataclass
class Pause:
    step: int
    before: Levels
    at_end: Levels
    after: Levels | None = None  # the next step, which shows what the callbacks kept too


class Pauses:
    """The latest of each kind."""

    def __init__(self) -> None:
        self.by_kind: dict[str, deque[Pause]] = {kind: deque(maxlen=_MOST_PAUSES) for kind in ("evaluation", "save")}
        self.epoch_steps: int | None = None  # of the last whole epoch
        self._epoch_ended: int | None = None
        self._last: Step | None = None

    def end_epoch(self, step: int) -> None:
        if self._epoch_ended is not None and step > self._epoch_ended:
            self.epoch_steps = step - self._epoch_ended
        self._epoch_ended = step

    def add_steps(self, first: Step, last: Step) -> None:
        self._last = last
        for pauses in self.by_kind.values():
            if pauses and pauses[-1].after is None:
                pauses[-1].after = levels_of_step(first)

    def add(self, kind: str, step: int, tensors: Usage | None, rss: Usage | None) -> None:
        pauses, state = self.by_kind[kind], self._last.new_state if self._last else 0
        at_end = _known(tensors.end - state if tensors else None, rss.end if rss else None)
        if pauses and pauses[-1].after is None:  # no step has come between
            pauses.append(Pause(step, pauses[-1].at_end, at_end))
        else:
            pauses.append(Pause(step, levels_of_step(self._last) if self._last else at_end, at_end))
