"""What a check finds."""

from typing import NamedTuple

# Beside these, a verdict may be a source's quality: exact, sampled or unavailable.
OK = "ok"
WRONG = "WRONG"
FAILED = "FAILED"


class Result(NamedTuple):
    name: str
    verdict: str
    detail: str

    @property
    def is_bad(self) -> bool:
        return self.verdict in (WRONG, FAILED)
