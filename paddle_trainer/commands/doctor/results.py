"""What a check of `doctor` finds."""

from typing import NamedTuple

from paddle_trainer.language import Phrase
from paddle_trainer.trace.records import EXACT, SAMPLED, UNAVAILABLE

# Beside these, a verdict may be a source's quality: exact, sampled or unavailable.
OK = "ok"
WRONG = "WRONG"
FAILED = "FAILED"
VERDICT_NAMES = {
    OK: Phrase("ok"),
    WRONG: Phrase("WRONG"),
    FAILED: Phrase("FAILED"),
    EXACT: Phrase("exact"),
    SAMPLED: Phrase("sampled"),
    UNAVAILABLE: Phrase("unavailable"),
}


class CheckResult(NamedTuple):
    verdict: str
    detail: str

    @property
    def is_bad(self) -> bool:
        return self.verdict in (WRONG, FAILED)


def judged(is_right: bool, detail: str, verdict_if_right: str = OK) -> CheckResult:
    """Make the result of a check that ran to its end."""
    if is_right:
        return CheckResult(verdict_if_right, detail)
    return CheckResult(WRONG, detail)


# Written before each check, and replaced by its result. If it stays, the process died in that check.
UNFINISHED = CheckResult(FAILED, "")
