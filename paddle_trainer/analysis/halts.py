"""Tells the rank that is stuck from those that wait for it.

Under gloo a rank waits inside the collective. Under NCCL that returns at once, and the rank stops at some later line.
Either way it has started a collective that the stuck rank has not, so the stuck rank has never got further.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.ranks import RankState
from paddle_trainer.analysis.stuck import activity_of, collective_of, is_in_pipeline, is_making_a_batch, stuck_line
from paddle_trainer.trace.records import DEVICE_READ, WORK, Header, Stall
from paddle_trainer.units import SECOND

_TIMES_FOR_LONG_WORK, _ENOUGH_FOR_LONG_WORK = 60, 1800  # seconds
_LONGEST_WAIT = 10**6  # seconds
# With micro-batches, or several losses, forward and backward take turns. So neither comes before the other.
_IN_A_PASS = ("forward", "backward", "forward_backward")
_DURING_PASS, _AFTER_PASS, _IN_OPTIMIZER = range(3)


def short_wait(seconds: float) -> int:
    """Return the nanoseconds after which a pause in a step is a stall."""
    return round(min(seconds, _LONGEST_WAIT) * SECOND)


def long_wait(seconds: float) -> int:
    """Return the same for the first step, evaluation, checkpoints and the work between epochs."""
    return short_wait(max(seconds, min(_TIMES_FOR_LONG_WORK * seconds, _ENOUGH_FOR_LONG_WORK)))


class _Progress(NamedTuple):
    finished_steps: int
    passes_begun: int  # since the last of those


@dataclass(frozen=True, kw_only=True)
class StalledRank(RankState):
    """A rank that stands still, or once did, in terms that compare with the other ranks'."""

    stall: Stall
    activity: str
    collective: str | None
    is_stuck_by_itself: bool
    progress: _Progress
    is_in_pipeline: bool

    @property
    def length(self) -> int:
        return self.stall.at - self.stall.since

    @property
    def is_seen_waiting(self) -> bool:
        return self.collective is not None or self.activity == DEVICE_READ


def is_stuck_by_itself(stall: Stall, header: Header) -> bool:
    """Tell whether a rank's stacks show that it waits for no other rank. On a device, any operator may be waiting."""
    if header.device != "cpu":
        return is_making_a_batch(stall)
    return activity_of(stall, header) == WORK and collective_of(stall) is None and bool(stall.threads)


def stalled_rank(rank: RankState, stall: Stall, digest: Digest) -> StalledRank:
    return StalledRank(
        **vars(rank),
        stall=stall,
        activity=activity_of(stall, digest.header),
        collective=collective_of(stall) if rank.world_size > 1 else None,
        is_stuck_by_itself=is_stuck_by_itself(stall, digest.header),
        progress=_progress(stall, digest),
        is_in_pipeline=digest.layout.pipeline_degree > 1 or is_in_pipeline(stall),
    )


def _progress(stall: Stall, digest: Digest) -> _Progress:
    if stall.progress:
        return _Progress(*stall.progress)
    if digest.position and digest.position.progress and not stall.has_ended:  # it is still in the side file
        return _Progress(*digest.position.progress)
    finished = stall.step
    if digest.steps.last:
        finished = min(finished, digest.steps.last.step)
    if stall.stage == "train" and stall.phase in (*_IN_A_PASS, "optimizer"):  # all that format 1.1 tells
        return _Progress(min(finished, stall.step - 1), 1)
    return _Progress(finished, 0)


def _place_in_pass(rank: StalledRank) -> int:
    if rank.stall.phase in _IN_A_PASS or not rank.progress.passes_begun:
        return _DURING_PASS
    if rank.stall.phase == "optimizer":
        return _IN_OPTIMIZER
    return _AFTER_PASS


def suspects(ranks: list[StalledRank]) -> list[list[StalledRank]]:
    """Group the hindmost ranks by their line, the smallest group first. More than one group leaves the blame open."""
    places: list[tuple[int, ...]] = [(*rank.progress, rank.stall.step, _place_in_pass(rank)) for rank in ranks]
    if any(rank.is_in_pipeline for rank in ranks):  # within a step, a later stage waits before it has begun
        places = [(rank.progress.finished_steps,) for rank in ranks]
    least = min(places)
    hindmost = [rank for rank, place in zip(ranks, places, strict=True) if place == least]
    not_waiting = [rank for rank in hindmost if not rank.is_seen_waiting]
    groups: defaultdict[object, list[StalledRank]] = defaultdict(list)
    for rank in not_waiting or hindmost:
        groups[rank.collective, stuck_line(rank.stall)].append(rank)
    return sorted(groups.values(), key=len)
