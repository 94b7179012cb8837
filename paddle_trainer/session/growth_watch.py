"""Decides when growth is searched for, when it is warned of, and when that warning is withdrawn."""

import gc

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings import examine_rank
from paddle_trainer.analysis.findings.growth import memory_growth
from paddle_trainer.analysis.findings.suspicions import suspicions
from paddle_trainer.analysis.summary import summarize_rank
from paddle_trainer.session.leaks import LeakSearch
from paddle_trainer.session.messages import log_finding, log_withdrawal

STEPS_TO_CONFIRM = 2
_MOST_EXTRA_SEARCHES = 10  # each takes some tenths of a second, as does a collection
_MOST_COLLECTIONS = 10
_LEAST_QUIET_STEPS = 8
_NAMES = {"tensors": "tensors", "process": "the process's memory", "workers": "the loader's workers"}


def _still_holds(memory: str, findings: dict[str, Finding]) -> bool:
    """Tensors that grow in the process's memory are one finding, whichever of the two was seen first."""
    return memory in findings or (memory == "process" and "tensors" in findings)


class GrowthWatch:
    """A finding is in doubt until two searches have looked at it and, if they name no holder, garbage was collected."""

    def __init__(self, digest: Digest, search: LeakSearch, *, speaks: bool) -> None:
        self.is_in_doubt = False  # so it should look again after `STEPS_TO_CONFIRM`
        self._digest, self._search, self._speaks = digest, search, speaks
        self._search_at: dict[bool, int] = {}  # the next step, by whether it is in the workers
        self._looks: dict[tuple[str, str], int] = {}  # in a row that had a finding, by its memory and severity
        self._warned: dict[str, int] = {}  # by memory, the last step at which the finding still held
        self._extra_searches = self._collections = 0

    def look(self) -> None:
        """After a step."""
        self.is_in_doubt = False
        self._digest.settle()
        suspects = set(suspicions(self._digest))
        findings = self._findings() if suspects else {}
        if self._search_if_due(suspects, findings):
            findings = self._findings()
        kinds = [(memory, finding.severity) for memory, finding in findings.items()]
        self._looks = {kind: self._looks.get(kind, 0) + 1 for kind in kinds}
        for memory, finding in findings.items():
            if memory in self._warned:
                self._warned[memory] = self._step()
            elif not self._is_confirmed(finding, self._looks[memory, finding.severity]):
                self.is_in_doubt = True
            elif finding.severity != "info":
                self._warn(memory, finding)
        # A leak in a noisy series may drop out of sight for a few steps.
        for memory, step in list(self._warned.items()):
            if self._step() - step >= max(step // 4, _LEAST_QUIET_STEPS) and not _still_holds(memory, findings):
                self._withdraw(memory)

    def conclude(self) -> None:
        """As the last stage ends. From then on the log says what the summary does."""
        self._digest.settle()
        for in_workers in {memory == "workers" for memory in suspicions(self._digest)}:
            self._search.look(self._step(), in_workers=in_workers, is_last=True)
        self.warn_of_all()

    def warn_of_all(self) -> None:
        """Without a further search, for which a run that has failed may have no memory."""
        findings = self._findings()
        for memory in list(self._warned):
            if not _still_holds(memory, findings):
                self._withdraw(memory)
        for memory, finding in findings.items():
            if memory not in self._warned:
                self._warn(memory, finding)

    def _step(self) -> int:
        return self._digest.steps.last.step if self._digest.steps.last else 0

    def _findings(self) -> dict[str, Finding]:
        findings = examine_rank(self._digest, summarize_rank(self._digest), (memory_growth,))
        return {str(finding.evidence["memory"]): finding for finding in findings}

    def _search_if_due(self, suspects: set[str], findings: dict[str, Finding]) -> bool:
        """Twice at first, then whenever the run is twice as long, and for a finding that needs it."""
        step = self._step()
        places = {memory == "workers" for memory in suspects}
        due = {place for place in places if step >= self._search_at.get(place, 0)}
        wanted = {memory == "workers" for memory, finding in findings.items() if self._needs_search(memory, finding)}
        if wanted - due and self._extra_searches < _MOST_EXTRA_SEARCHES:
            self._extra_searches += 1
            due |= wanted
        for in_workers in due:
            self._search.look(step, in_workers=in_workers)
            if in_workers in self._search_at:
                self._search_at[in_workers] = step + self._digest.steps.count
            else:
                self._search_at[in_workers] = step + STEPS_TO_CONFIRM
                self.is_in_doubt = True
        return bool(due)

    def _needs_search(self, memory: str, finding: Finding) -> bool:
        if memory in self._warned or self._looks.get((memory, finding.severity), 0) >= 2:
            return False
        return finding.severity != "info" or "holders" not in finding.evidence

    def _is_confirmed(self, finding: Finding, looks: int) -> bool:
        if looks != 2 or "holders" in finding.evidence or finding.evidence["memory"] == "workers":
            return looks >= 2
        if not gc.isenabled() or self._collections >= _MOST_COLLECTIONS:
            return True
        # Until it is collected, garbage looks just like a leak that nothing holds. Its fall then shows in the trace.
        self._collections += 1
        gc.collect()
        return False

    def _warn(self, memory: str, finding: Finding) -> None:
        self._warned[memory] = self._step()
        if self._speaks:
            log_finding(finding)

    def _withdraw(self, memory: str) -> None:
        del self._warned[memory]
        if self._speaks:
            log_withdrawal("memory_growth", f"by step {self._step():,} the growth of {_NAMES[memory]} proved no leak")
