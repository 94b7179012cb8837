"""Follows a run from inside its process: warns while there is time to act, and sums up at the end."""

import contextlib

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings import POST_MORTEMS, Rule, examine_rank, kind_of
from paddle_trainer.analysis.findings.call_caches import cached_memory
from paddle_trainer.analysis.findings.pressure import eval_accumulation, near_limit
from paddle_trainer.analysis.summary import merge, summarize_rank
from paddle_trainer.capture.monitor import warn_of_retries
from paddle_trainer.capture.process import ThinningSchedule
from paddle_trainer.log import console, harmless
from paddle_trainer.report.screen import Screen
from paddle_trainer.report.terminal import print_summary
from paddle_trainer.session.growth_watch import STEPS_TO_CONFIRM, GrowthWatch
from paddle_trainer.session.leaks import LeakSearch
from paddle_trainer.session.messages import log_finding
from paddle_trainer.trace.records import AnyRecord, Checkpoint, Exhausted, Failure, Header, Predictions, StageEnd, Step
from paddle_trainer.units import SECOND

_LONGEST_PAUSE = 2 * SECOND  # between checks, each of which takes a fraction of a millisecond
_FIRST_STEPS = 64  # checked more often: a fast leak, or a bad batch size, shows early
_EARLY_GAP = 4
_COUNT_RETRIES = (Step, StageEnd)
_ABOUT_LIMITS = (eval_accumulation, near_limit, cached_memory)


class Advisor:
    """Applies the live rules to a run's records. It is a sink of the session's, so it needs no trace file."""

    def __init__(self, header: Header, search: LeakSearch) -> None:
        self.digest = Digest(header)
        self._logs = header.rank == 0
        self._growth = GrowthWatch(self.digest, search, speaks=self._logs)
        self._warned: set[object] = set()
        self._failed_calls = ThinningSchedule()
        self._steps = 0
        self._next_check_step = 1
        self._next_check_time = 0

    def add(self, record: AnyRecord) -> None:
        self.digest.add(record)
        if isinstance(record, _COUNT_RETRIES) and record.retries and "retries" not in self._warned:
            self._warned.add("retries")
            warn_of_retries(self.digest.header.device, record.retries)
        if type(record) is Step:
            self._steps += 1
            if self._steps >= self._next_check_step or record.at >= self._next_check_time:
                self._check_after_step(record)
        elif type(record) is Exhausted and self._growth.end_epoch():
            self._next_check_step = self._steps + 1
        elif type(record) is Failure:
            self._growth.warn_of_all()
            if not self.digest.has_died_in_a_call:  # or else it has been explained
                self._log_post_mortems()  # on any rank: the others cannot know what happened to this one
        elif type(record) in (Predictions, StageEnd, Checkpoint) and not self.digest.failure:
            self._check_after_pause(is_last=type(record) is StageEnd and not self.digest.open_stages)

    def _log_post_mortems(self) -> None:
        for finding in self._examine(POST_MORTEMS):
            log_finding(finding)

    def report_failed_call(self) -> None:
        """Explain a call that has run out of memory. A service may catch that again and again, so it thins out."""
        if self._failed_calls.is_due():
            self._log_post_mortems()

    def warn_of_limits(self) -> None:
        self._warn(self._examine(_ABOUT_LIMITS))

    def _check_after_pause(self, *, is_last: bool) -> None:
        """Check after an evaluation or a save, and again after the next step, when what it has kept shows best."""
        self._next_check_step = min(self._next_check_step, self._steps + 1)
        if is_last:
            self._growth.conclude()
        self.warn_of_limits()

    def _examine(self, rules: tuple[Rule, ...]) -> list[Finding]:
        return examine_rank(self.digest, summarize_rank(self.digest), rules)

    def _check_after_step(self, step: Step) -> None:
        self._next_check_time = step.at + _LONGEST_PAUSE
        self._next_check_step = self._steps + self._steps // 4
        if self._steps < _FIRST_STEPS:
            self._next_check_step = self._steps + _EARLY_GAP
        self._growth.check()
        if self._growth.is_in_doubt:
            self._next_check_step = self._steps + STEPS_TO_CONFIRM
        self.warn_of_limits()

    def _warn(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.severity != "info" and kind_of(finding) not in self._warned:
                self._warned.add(kind_of(finding))
                if self._logs:
                    log_finding(finding)

    @harmless
    def print_summary(self) -> None:
        if self._logs:
            print_run(self.digest)


def print_run(digest: Digest) -> None:
    """Print a run's summary to standard error: standard output is the program's own."""
    stream = console.stream()
    if stream is None:
        return
    with contextlib.suppress(OSError, ValueError):  # it is closed, or nobody reads it
        screen = Screen(stream)
        # rich answers a closed pipe by closing standard output and exiting, so it only renders.
        with screen.console.capture() as table:
            print_summary(merge([digest]), screen)
        stream.write(table.get())
        stream.flush()
