"""The post-mortem of a job that we refused: its budget is too small, or a lever cannot apply."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import RankSummary
from paddle_trainer.analysis.findings.diagnosis import Diagnosis
from paddle_trainer.trace.stored_words import refusal_in_words

_ABOUT_THE_PEAK = ("dominant_part", "fragmentation", "near_limit")


def refused(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Repeat the refusal. It has its own advice, which rests on more than a trace holds."""
    if digest.failure and digest.failure.refusal:
        yield Diagnosis("refused", "error", [refusal_in_words(digest.failure)], [], {})


def without_second_opinions(diagnoses: list[Diagnosis]) -> list[Diagnosis]:
    """A refused job's peak is that of an unfinished step, and advice on it could only contradict the refusal."""
    if not any(diagnosis.id == "refused" for diagnosis in diagnoses):
        return diagnoses
    return [diagnosis for diagnosis in diagnoses if diagnosis.id not in _ABOUT_THE_PEAK]
