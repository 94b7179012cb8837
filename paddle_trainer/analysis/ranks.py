"""What is kept of each rank while a run's files are merged, and the order in which ranks failed."""

from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.ending import last_place, last_sign_of_life
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.step_totals import Times
from paddle_trainer.units import SECOND

_BETWEEN_PULSES = SECOND // 2
_ORDER_OF_CAUSES = {"out_of_memory": 0, "worker_died": 0, "peer_lost": 2}


class Rank(NamedTuple):
    summary: RankSummary
    findings: list[Finding]
    steady: Times  # of the steps after the warm-up
    failure_order: tuple[int, ...]


def failure_order(digest: Digest) -> tuple[int, ...]:
    """Lowest for the rank that failed first.

    No rank runs out of memory because another failed, and none loses a peer that is still there. Beyond that: hosts'
    clocks differ, but ranks end each step together, and survivors get as far as the next exchange. So the order is by
    steps finished, then by whether the rank may have been waiting, then by the time since its last step.
    """
    failure, step, place = digest.failure, digest.steps.last, last_place(digest)
    finished, since = (step.step, step.at) if step else (0, 0)
    cause = _ORDER_OF_CAUSES.get(failure.cause, 1) if failure else 1
    worked_alone = place.phase in ("data", "forward") or (place.phase, place.step) == ("other", finished)
    ended = failure.at if failure else last_sign_of_life(digest) + _BETWEEN_PULSES
    return cause, finished, not worked_alone, ended - since


def first_to_fail(ranks: list[Rank]) -> Rank | None:
    failed = (rank for rank in ranks if rank.summary.status not in ("running", "finished"))
    return min(failed, key=lambda rank: rank.failure_order, default=None)
