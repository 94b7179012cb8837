"""Decides how long a run may stand still before that is a stall, from the pace that it has kept so far."""

import enum

from paddle_trainer.analysis.halts import long_wait, short_wait
from paddle_trainer.trace.records import STALL_SECONDS, Position

CHECKPOINT_PHASES = frozenset(("save", "load"))
_PHASES_OF_A_STEP = frozenset(("data", "forward", "backward", "forward_backward", "optimizer"))
_TIMES_THE_LONGEST_PAUSE = 10


class WorkKind(enum.Enum):
    """The kinds of work that each have a pace of their own."""

    FIRST_STEP = enum.auto()
    LATER_STEP = enum.auto()
    OUTSIDE_STEPS = enum.auto()  # evaluation, checkpoints, and the work between epochs


class StallPace:
    """Knows a run's longest harmless pauses. The training thread writes to it, and any thread may read it."""

    def __init__(self, fixed_seconds: float | None) -> None:
        self.short_wait = short_wait(fixed_seconds or STALL_SECONDS)
        self.long_wait = long_wait(fixed_seconds or STALL_SECONDS)
        self.first_step: int | None = None
        self.rests_after_step: int | None = None
        self._is_fixed = fixed_seconds is not None
        self._longest_pause = dict.fromkeys(WorkKind, 0)

    def kind_of(self, position: Position) -> WorkKind:
        if position.stage != "train" or self.first_step is None or position.phase in CHECKPOINT_PHASES:
            return WorkKind.OUTSIDE_STEPS
        if position.step == self.rests_after_step and position.phase not in _PHASES_OF_A_STEP:
            return WorkKind.OUTSIDE_STEPS
        if position.step > self.first_step:
            return WorkKind.LATER_STEP
        return WorkKind.FIRST_STEP

    def timeout(self, position: Position, kind: WorkKind) -> int:
        """Return the nanoseconds at this position that make a stall."""
        least = self.short_wait
        longest_pause = self._longest_pause[kind]
        if kind is not WorkKind.LATER_STEP:
            least = self.long_wait
        elif position.step - 1 == self.first_step:  # it has only the first step to go by
            longest_pause = max(longest_pause, self._longest_pause[WorkKind.FIRST_STEP])
        if self._is_fixed:
            return least
        return max(least, _TIMES_THE_LONGEST_PAUSE * longest_pause)

    def note_harmless_pause(self, kind: WorkKind, duration: int) -> None:
        self._longest_pause[kind] = max(self._longest_pause[kind], duration)
