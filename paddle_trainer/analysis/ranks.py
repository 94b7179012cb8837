"""What is kept of each rank while a run's traces are merged, for the findings that compare ranks."""

from dataclasses import dataclass
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest, StallTotals
from paddle_trainer.analysis.figures import RankSummary
from paddle_trainer.analysis.step_totals import Times
from paddle_trainer.analysis.stuck import collective_in
from paddle_trainer.trace.records import PULSE_SECONDS, Busy
from paddle_trainer.units import SECOND

_BETWEEN_PULSES = round(PULSE_SECONDS * SECOND)


class FailureOrder(NamedTuple):
    """Sorts the rank that failed first before the others.

    No rank runs out of memory because another failed, and none loses a peer that is still there. Beyond that: hosts'
    clocks differ, but ranks end each step together, and survivors get as far as the next exchange.
    """

    may_be_a_consequence: bool
    has_lost_a_peer: bool
    finished_steps: int
    may_have_waited: bool
    time_since_step: int


@dataclass(frozen=True, kw_only=True)
class RankState:
    """One rank's figures, and what tells whether it waits for another. Times are in nanoseconds."""

    summary: RankSummary
    world_size: int
    steady: Times  # of the steps after the warm-up
    busy: list[Busy]
    failure_order: FailureOrder
    stalls: StallTotals
    stall_seconds: float
    idle: int  # from its last move to its last sign of life
    last_batch: int | None  # the step that had a loader's last batch, or will have
    is_at_rest: bool  # it has evaluated, saved or ended an epoch since its last step

    @property
    def number(self) -> int:
        return self.summary.rank

    @property
    def finished_steps(self) -> int:
        return self.failure_order.finished_steps

    @property
    def has_lost_a_peer(self) -> bool:
        return self.failure_order.has_lost_a_peer

    @property
    def has_failed(self) -> bool:
        return self.summary.status not in ("running", "finished")

    @property
    def has_no_more_batches(self) -> bool:
        return self.last_batch is not None and self.last_batch == self.summary.steps.last

    @property
    def silence(self) -> float:
        """The time since its last sign of life."""
        return (self.summary.last.seconds_ago or 0) * SECOND - self.idle


def rank_state(digest: Digest, rank: RankSummary) -> RankState:
    return RankState(
        summary=rank,
        world_size=digest.header.world_size,
        steady=digest.steps.steady,
        busy=list(digest.busy),
        failure_order=_failure_order(digest, rank),
        stalls=digest.stalls,
        stall_seconds=digest.stall_seconds,
        idle=digest.last_sign_of_life - digest.last_move,
        last_batch=digest.exhausted_after or rank.steps.planned_last,
        is_at_rest=_is_at_rest(digest, rank),
    )


def _failure_order(digest: Digest, rank: RankSummary) -> FailureOrder:
    failure, place, finished = digest.failure, rank.last, rank.steps.last or 0
    worked_alone = place.phase in ("data", "forward") or (place.phase == "other" and place.step == finished)
    ended = failure.at if failure else digest.last_sign_of_life + _BETWEEN_PULSES
    if digest.steps.last:
        ended -= digest.steps.last.at
    return FailureOrder(
        may_be_a_consequence=not (failure and (failure.refusal or failure.cause in ("out_of_memory", "worker_died"))),
        has_lost_a_peer=_has_lost_a_peer(digest, rank),
        finished_steps=finished,
        may_have_waited=not worked_alone,
        time_since_step=ended,
    )


def _has_lost_a_peer(digest: Digest, rank: RankSummary) -> bool:
    if digest.failure:
        return digest.failure.cause == "peer_lost"
    # Inside backward, gloo's exception aborts the process.
    uses_gloo = digest.header.device == "cpu" and digest.header.world_size > 1
    has_aborted = digest.stacks is not None and digest.stacks.crash == "Aborted"
    return uses_gloo and has_aborted and collective_in(rank.last.stack) is not None


def _is_at_rest(digest: Digest, rank: RankSummary) -> bool:
    if rank.last.stage != "train" or rank.last.phase in ("save", "load") or rank.steps.last is None:
        return True
    stage = digest.last_stage
    has_evaluated = stage is not None and stage.stage != "train" and stage.step == rank.steps.last
    return has_evaluated or rank.steps.last in (digest.saved_step, digest.exhausted_after)
