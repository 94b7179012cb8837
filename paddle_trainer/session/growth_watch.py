"""Decides when growth is searched for, when it is warned of, and when that warning is withdrawn."""

import gc
from collections.abc import Iterable

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings import examine_rank
from paddle_trainer.analysis.findings.epochs import LEAST_EPOCH_STEPS, has_risen_over_epochs
from paddle_trainer.analysis.findings.growth import memory_growth
from paddle_trainer.analysis.findings.suspicions import suspicions
from paddle_trainer.analysis.summary import summarize_rank
from paddle_trainer.language import Phrase, tr
from paddle_trainer.session.leaks import LeakSearch
from paddle_trainer.session.messages import log_finding, log_withdrawal

STEPS_TO_CONFIRM = 2
_CHECKS_TO_CONFIRM = 2
_MOST_EXTRA_SEARCHES = 10  # each takes some tenths of a second, as does a collection
_MOST_COLLECTIONS = 10
_LEAST_QUIET_STEPS = 8
_NAMES = {
    "tensors": Phrase("tensors"),
    "process": Phrase("the process's memory"),
    "workers": Phrase("the loader's workers"),
}

Findings = dict[str, Finding]  # by the memory that grows


class GrowthWatch:
    """Warns of leaks while a run goes on.

    A finding is in doubt until two checks in a row have made it and, if no holder is named, garbage was collected.
    """

    _rule = staticmethod(memory_growth)

    def __init__(self, digest: Digest, search: LeakSearch, *, speaks: bool) -> None:
        self.is_in_doubt = False  # so it should check again after `STEPS_TO_CONFIRM`
        self._digest = digest
        self._search = search
        self._speaks = speaks
        self._next_search: dict[bool, int] = {}  # its step, by whether it is in the workers
        self._checks_in_a_row: dict[tuple[str, str], int] = {}  # that made a finding, by its memory and severity
        self._warned: dict[str, int] = {}  # by memory, the last step at which the finding still held
        self._extra_searches = 0
        self._collections = 0
        self._first_searched_epoch: int | None = None
        self._next_epoch = 0  # once so many have ended, the next may begin with a search
        self._is_due_for_epoch = False

    def end_epoch(self) -> bool:
        """Tell whether the next step needs a check, to search for what each epoch keeps."""
        pauses = self._digest.pauses
        if pauses.epochs < self._next_epoch or (pauses.epoch_steps or 0) < LEAST_EPOCH_STEPS:
            return False
        self._digest.settle()
        if not has_risen_over_epochs(self._digest):
            return False
        self._first_searched_epoch = self._first_searched_epoch or pauses.epochs
        self._next_epoch = pauses.epochs + max(pauses.epochs - self._first_searched_epoch, 1)
        self._is_due_for_epoch = True
        return True

    def check(self) -> None:
        """Check for growth, after a step."""
        self.is_in_doubt = False
        self._digest.settle()
        suspects = set(self._suspicions())
        findings: Findings = {}
        if suspects or self._first_searched_epoch:
            findings = self._findings()
        if self._search_if_due(suspects, findings):
            findings = self._findings()
        kinds = [(memory, finding.severity) for memory, finding in findings.items()]
        self._checks_in_a_row = {kind: self._checks_in_a_row.get(kind, 0) + 1 for kind in kinds}
        for memory, finding in findings.items():
            if memory in self._warned:
                self._warned[memory] = self._step()
            elif not self._confirm(memory, finding):
                self.is_in_doubt = True
            elif finding.severity != "info":
                self._warn(memory, finding)
        for memory, step in list(self._warned.items()):
            quiet_steps = max(step // 4, _LEAST_QUIET_STEPS)  # a leak in a noisy series may drop out of sight for a few
            if self._step() - step >= quiet_steps and not _still_holds(memory, findings):
                self._withdraw(memory)

    def conclude(self) -> None:
        """Search once more as the last stage ends. From then on the log says what the summary does."""
        self.search_last()
        self.warn_of_all()

    def search_last(self) -> None:
        self._digest.settle()
        places = {memory == "workers" for memory in self._suspicions()}
        if self._first_searched_epoch:
            places.add(False)
        for in_workers in places:
            self._search.search(self._step(), in_workers=in_workers, is_last=True)

    def warn_of_all(self) -> None:
        """Bring the log up to date without a further search, for which a run that has failed may have no memory."""
        findings = self._findings()
        for memory in list(self._warned):
            if not _still_holds(memory, findings):
                self._withdraw(memory)
        for memory, finding in findings.items():
            if memory not in self._warned:
                self._warn(memory, finding)

    def _suspicions(self) -> Iterable[str]:
        return suspicions(self._digest)

    def _count(self) -> int:
        return self._digest.steps.count

    def _step(self) -> int:
        last = self._digest.steps.last
        return last.step if last else 0

    def _findings(self) -> Findings:
        findings = examine_rank(self._digest, summarize_rank(self._digest), (self._rule,))
        return {str(finding.evidence["memory"]): finding for finding in findings}

    def _search_if_due(self, suspects: set[str], findings: Findings) -> bool:
        """Search twice at first, then as the run doubles, for a finding that needs it, and as some epochs begin."""
        step = self._step()
        places = {memory == "workers" for memory in suspects}
        due = {in_workers for in_workers in places if step >= self._next_search.get(in_workers, 0)}
        wanted = {memory == "workers" for memory, finding in findings.items() if self._needs_search(memory, finding)}
        if wanted - due and self._extra_searches < _MOST_EXTRA_SEARCHES:
            self._extra_searches += 1
            due |= wanted
        searched = due | {False} if self._is_due_for_epoch else due
        self._is_due_for_epoch = False
        for in_workers in searched:
            self._search.search(step, in_workers=in_workers)
        for in_workers in due:
            if in_workers in self._next_search:
                self._next_search[in_workers] = step + self._count()
            else:
                self._next_search[in_workers] = step + STEPS_TO_CONFIRM
                self.is_in_doubt = True
        return bool(searched)

    def _needs_search(self, memory: str, finding: Finding) -> bool:
        if memory in self._warned or self._checks_in_a_row.get((memory, finding.severity), 0) >= _CHECKS_TO_CONFIRM:
            return False
        return finding.severity != "info" or "holders" not in finding.evidence

    def _confirm(self, memory: str, finding: Finding) -> bool:
        """Tell whether a finding is beyond doubt. If garbage could explain it, collect that and leave it in doubt."""
        checks = self._checks_in_a_row[memory, finding.severity]
        may_be_garbage = "holders" not in finding.evidence and memory != "workers" and gc.isenabled()
        if checks == _CHECKS_TO_CONFIRM and may_be_garbage and self._collections < _MOST_COLLECTIONS:
            self._collections += 1
            gc.collect()  # the fall, if there is one, then shows in the trace
            return False
        return checks >= _CHECKS_TO_CONFIRM

    def _warn(self, memory: str, finding: Finding) -> None:
        self._warned[memory] = self._step()
        if self._speaks:
            log_finding(finding)

    def _withdraw(self, memory: str) -> None:
        del self._warned[memory]
        if self._speaks:
            log_withdrawal("memory_growth", self._why_withdrawn(_NAMES[memory]))

    def _why_withdrawn(self, memory: Phrase) -> str:
        return tr("by step {step:,} the growth of {memory} proved no leak", step=self._step(), memory=memory)


def _still_holds(memory: str, findings: Findings) -> bool:
    # Tensors that grow in the process's memory are one finding, whichever of the two was seen first.
    return memory in findings or (memory == "process" and "tensors" in findings)
