"""Follows a run from inside its process: warns while there is time to act, and sums up at the end."""

import gc
import logging
from typing import Any

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings import POST_MORTEMS, URGENT, Rule, examine_rank, kind_of
from paddle_trainer.analysis.rank_summary import summarize_rank
from paddle_trainer.analysis.summary import merge
from paddle_trainer.analysis.wording import printable
from paddle_trainer.log import harmless, logger
from paddle_trainer.trace.records import AnyRecord, Failure, Header, Predictions, StageEnd, Step
from paddle_trainer.training.hooks import Call
from paddle_trainer.training.journal import Journal
from paddle_trainer.units import SECOND

_LONGEST_PAUSE = 2 * SECOND  # between looks, each of which takes a fraction of a millisecond
_FIRST_STEPS = 64  # looked at more often: a fast leak, or a bad batch size, shows early
_EARLY_GAP = 4
_STEPS_TO_CONFIRM = 2
_MOST_COLLECTIONS = 10  # each takes some tenths of a second


class Advisor:
    """Listens to each run's journal, so it works even where the trace cannot be written."""

    def __init__(self) -> None:
        self._run: _FollowedRun | None = None

    def follow(self, journal: Journal) -> None:
        self._run = _FollowedRun(journal.header)
        journal.listeners.append(self._run.add)

    def sum_up_after(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        """A hook around `train`."""
        result = call(*args, **kwargs)
        if self._run and not self._run.digest.open_stages:
            self._run.print_table()
        return result


class _FollowedRun:
    def __init__(self, header: Header) -> None:
        self.digest = Digest(header)
        self._speaks = header.rank == 0
        self._said: set[object] = set()
        self._suspected: set[tuple[object, ...]] = set()
        self._steps = self._collections = 0
        self._look_at_step = 1
        self._look_at_time = 0

    @harmless
    def add(self, record: AnyRecord) -> None:
        self.digest.add(record)
        if type(record) is Step:
            self._steps += 1
            if self._steps >= self._look_at_step or record.at >= self._look_at_time:
                self._look_after_step(record)
        elif type(record) is Failure:
            # On any rank: the others cannot know what happened to this one.
            for finding in self._examine(POST_MORTEMS):
                _log(finding)
        elif self._speaks and type(record) in (Predictions, StageEnd) and not self.digest.failure:
            self._warn([finding for finding in self._examine(URGENT) if finding.id != "memory_growth"])

    def _examine(self, rules: tuple[Rule, ...]) -> list[Finding]:
        return examine_rank(self.digest, summarize_rank(self.digest), rules)

    def _look_after_step(self, step: Step) -> None:
        self._look_at_time = step.at + _LONGEST_PAUSE
        self._look_at_step = self._steps + (_EARLY_GAP if self._steps < _FIRST_STEPS else self._steps // 4)
        findings = [finding for finding in self._examine(URGENT) if kind_of(finding) not in self._said]
        growth = {kind_of(finding) for finding in findings if finding.id == "memory_growth"}
        self._suspected, unconfirmed = growth, growth - self._suspected
        if unconfirmed:
            # Until it is collected, garbage looks just like a leak. Its fall then shows in the trace too.
            if gc.isenabled() and self._collections < _MOST_COLLECTIONS:
                self._collections += 1
                gc.collect()
            self._look_at_step = self._steps + _STEPS_TO_CONFIRM
        self._warn([finding for finding in findings if kind_of(finding) not in unconfirmed])

    def _warn(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.severity != "info" and kind_of(finding) not in self._said:
                self._said.add(kind_of(finding))
                if self._speaks:
                    _log(finding)

    @harmless
    def print_table(self) -> None:
        if self._speaks:
            # Not at the top: the metrics are taken by now, and should not count what this import adds.
            from paddle_trainer.report.terminal import print_summary
            from paddle_trainer.report.terminal_text import open_console

            try:
                print_summary(merge([self.digest]), open_console())
            except SystemExit as stop:  # rich's answer to a closed pipe
                raise BrokenPipeError("standard output is closed") from stop


def _log(finding: Finding) -> None:
    level = logging.ERROR if finding.severity == "error" else logging.WARNING
    logger.log(level, "%s: %s\n  Advice: %s", finding.id, printable(finding.message), printable(finding.advice))
