"""Decides when a program whose unit is a call is checked for leaks."""

from collections.abc import Iterable

from paddle_trainer.analysis.findings.call_growth import growth_in_calls, piling_predictors, suspicions_in_calls
from paddle_trainer.language import Phrase, tr
from paddle_trainer.session.growth_watch import STEPS_TO_CONFIRM, GrowthWatch
from paddle_trainer.units import KIB

_LEAST_GAP = 4  # calls between checks, each of which takes a fraction of a millisecond
_LEAST_RISE = 64 * KIB
_MOST_CALLS_TO_CONFIRM = 32  # a leak may come with only one request in ten


class CallGrowthWatch(GrowthWatch):
    _rule = staticmethod(growth_in_calls)
    _checked_call = _checked_high = 0

    def is_due(self, calls: int, highest: int) -> bool:
        if self.is_in_doubt:
            is_due = calls >= self._checked_call + STEPS_TO_CONFIRM
        else:
            is_due = calls >= self._checked_call + _LEAST_GAP and highest > self._checked_high + _LEAST_RISE
        if is_due:
            self._checked_call, self._checked_high = calls, highest
        return is_due

    @property
    def calls_to_confirm(self) -> int | None:
        """After how many calls it wants to check again, if it is in doubt."""
        return _MOST_CALLS_TO_CONFIRM if self.is_in_doubt else None

    def _suspicions(self) -> Iterable[str]:
        suspects = set(suspicions_in_calls(self._digest))
        piling = piling_predictors(self._digest)
        return suspects | {piling.memory} if piling else suspects

    def _step(self) -> int:
        return self._digest.call_count

    _count = _step

    def _why_withdrawn(self, memory: Phrase) -> str:
        return tr("by call {call:,} the growth of {memory} proved no leak", call=self._step(), memory=memory)
