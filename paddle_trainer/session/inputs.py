"""Follows the fields of each pass's batch, and records those that are unusual."""

from collections.abc import Callable
from typing import NamedTuple

from paddle_trainer.analysis.usual_shapes import Shapes, SizeHistogram, UsualShapes
from paddle_trainer.log import harmless
from paddle_trainer.trace.records import AnyRecord, Inputs, UnusualField

_MOST_KINDS = 32
_HIGH = 0.9  # the quantile of a high but ordinary peak
_CLEARLY_HIGHER = 1.1


class KindOfPass(NamedTuple):
    """Passes that may be compared. A detector's photos are not unusual among a recogniser's crops."""

    stage: str
    model: int | None  # the identity of the one that is called first, where a program has several


class _History:
    def __init__(self) -> None:
        self.shapes = UsualShapes()
        self.peaks: SizeHistogram[int] = SizeHistogram()


class _Pass(NamedTuple):
    stage: str
    history: _History
    shapes: Shapes


class InputWatch:
    """Writes an `Inputs` record only when a verdict changes, so ordinary batches add nothing to the trace."""

    def __init__(self, add: Callable[[AnyRecord], object]) -> None:
        self.running: UnusualField | None = None  # in the open pass, if no pass before it had as much
        self._add = add
        self._histories: dict[KindOfPass, _History] = {}
        self._open: _Pass | None = None  # it stays after a failure
        self._highest: dict[str, tuple[int, _Pass]] = {}  # by stage, with its peak
        self._written: dict[str, Inputs] = {}

    def begin_pass(self, kind: KindOfPass, shapes: Shapes) -> None:
        history = self._histories.get(kind)
        if history is None:
            if len(self._histories) == _MOST_KINDS:
                del self._histories[next(iter(self._histories))]
            history = self._histories[kind] = _History()
        self._open = _Pass(kind.stage, history, shapes)
        was_unusual = self.running
        self.running = history.shapes.unusual(shapes) if history.shapes.is_outdone_by(shapes) else None
        if self.running or was_unusual:
            self._write(kind.stage)

    def end_pass(self, peak: int) -> None:
        """Count the open pass, whose tensors reached `peak`. That is 0 if they are not measured."""
        ended, self._open = self._open, None
        if ended is None:
            return
        stage, history, shapes = ended
        history.shapes.add(shapes)
        may_have_changed = self.running is not None
        self.running = None
        if peak:
            history.peaks.add(peak, peak)
            may_have_changed |= history.peaks.count.bit_count() == 1  # twice as much is known of what is usual
            if stage not in self._highest or peak > self._highest[stage][0]:
                self._highest[stage] = peak, ended
                may_have_changed = True
        if may_have_changed:
            self._write(stage)

    @harmless
    def in_failed_pass(self) -> UnusualField | None:
        if self._open is None:
            return None
        return self._open.history.shapes.unusual(self._open.shapes)

    def end_stage(self, stage: str) -> None:
        self._open = self.running = None
        self._write(stage)

    def _write(self, stage: str) -> None:
        record = Inputs(stage=stage, running=self.running)
        at_peak = self._behind_peak(stage)
        if at_peak:
            record = Inputs(stage=stage, running=self.running, at_peak=at_peak, peak=self._highest[stage][0])
        if record != self._written.get(stage, Inputs(stage=stage)):
            self._written[stage] = record
            self._add(record)

    def _behind_peak(self, stage: str) -> UnusualField | None:
        """An unusual field is to blame only if its pass peaked clearly above the others. It may take no memory."""
        if stage not in self._highest:
            return None
        peak, (_, history, shapes) = self._highest[stage]
        if peak < _CLEARLY_HIGHER * history.peaks.quantile(_HIGH):
            return None
        return history.shapes.unusual(shapes)
