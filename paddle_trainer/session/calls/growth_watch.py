"""Decides when a program whose unit is a call is checked for leaks."""

from collections.abc import Iterable

from paddle_trainer.analysis.findings.call_growth import growth_in_calls, suspicions_in_calls
from paddle_trainer.session.growth_watch import STEPS_TO_CONFIRM, GrowthWatch
from paddle_trainer.units import SECOND

_FIRST_CALLS = 64
_EARLY_GAP = 4
_LONGEST_PAUSE = 30 * SECOND  # between checks, each of which takes a millisecond or two


class CallGrowthWatch(GrowthWatch):
    _unit = "call"
    _rule = staticmethod(growth_in_calls)
    _next_call = _EARLY_GAP
    _checked_call = 0
    _next_time = _LONGEST_PAUSE

    def is_due(self, calls: int, now: int) -> bool:
        is_settled = not (self.is_in_doubt and calls >= self._checked_call + STEPS_TO_CONFIRM)
        if is_settled and calls < self._next_call and now < self._next_time:
            return False
        self._checked_call, self._next_time = calls, now + _LONGEST_PAUSE
        self._next_call = calls + (_EARLY_GAP if calls < _FIRST_CALLS else calls // 4)
        return True

    def _suspicions(self) -> Iterable[str]:
        return suspicions_in_calls(self._digest)

    def _step(self) -> int:
        return self._digest.call_count

    _count = _step
