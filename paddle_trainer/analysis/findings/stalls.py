"""Judges a run that stands still. However many ranks it has, there is one verdict: who holds the others up, where."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mode
from typing import TypeVar

from paddle_trainer.analysis.figures import Evidence, Finding, RankSummary, Severity
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, word_finding
from paddle_trainer.analysis.halts import StalledRank, long_wait, short_wait, suspects
from paddle_trainer.analysis.ranks import RankState
from paddle_trainer.analysis.stuck import busy_workers, stuck_line, waits_for_loader
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.phrases import line_phrase, place_phrase
from paddle_trainer.analysis.wording.programs import ProgramKind
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, Stall
from paddle_trainer.units import SECOND

_MOST_NAMED = 3
_MOST_STEPS_AHEAD = 2  # of its device, that a host gets before the queue of kernels is full

_Rank = TypeVar("_Rank", bound=RankState)


def diagnose_stall(ranks: Sequence[RankState], past: list[StalledRank]) -> Diagnosis | None:
    """Judge the stall that goes on or, without one, the longest of the `past`. `ranks` are in order of failure."""
    first = ranks[0]
    if first.world_size > 1:
        return _among_ranks(ranks) or _past_stall(past)
    if isinstance(first, StalledRank) and first.activity != OWN_CODE:
        return _of_one_rank(first.stall, first.summary)
    return _past_stall(past)


def stall_of_one_rank(stall: Stall) -> Finding:
    """Word a stall for the log of the process that stands still. Its advice suits any program."""
    return word_finding(_of_one_rank(stall, None), ProgramKind(settings={}))


def _of_one_rank(stall: Stall, rank: RankSummary | None) -> Diagnosis:
    line = line_phrase(stuck_line(stall), after_comma=True)
    event = Message("stall", duration=_duration(stall, rank), place=_place(stall), line=line)
    return _diagnosis(stall, _severity(rank), [event, *_about_threads(stall), _how_it_ended(rank)], "stuck_line")


def _among_ranks(ranks: Sequence[RankState]) -> Diagnosis | None:
    """Find who holds the others up. A rank that has recorded no pause is at work, and to wait for it is no stall."""
    stalled = [rank for rank in ranks if isinstance(rank, StalledRank)]
    moving = _besides(stalled, ranks)
    waiting = [rank for rank in stalled if _is_held_up(rank, stalled, ranks)]
    if not waiting:
        return _who_was_lost(ranks, moving)

    died = _that_died(moving, min(rank.length for rank in waiting))
    if died:
        return _blame_death(died[0], waiting)
    left = _that_left(ranks)
    if left and _besides(left, waiting):
        return _blame_leaving(left, _besides(left, waiting))
    lost = [rank for rank in moving if rank.has_lost_a_peer]
    if lost:  # with no other cause in sight
        return _blame_death(lost[0], waiting)
    stuck = [rank for rank in stalled if rank.is_stuck_by_itself]
    if stuck:
        return _blame_line(suspects(stuck)[0], _besides(stuck, waiting))
    at_work = [rank for rank in moving if rank.summary.status != "finished"]
    if at_work:
        return _who_is_silent(at_work, waiting)
    if len(ranks) < ranks[0].world_size:
        return _without_all_traces(waiting, ranks[0].world_size - len(ranks))
    return _who_is_hindmost(stalled, waiting)


def _besides(some: Sequence[RankState], ranks: Sequence[_Rank]) -> list[_Rank]:
    numbers = {rank.number for rank in some}
    return [rank for rank in ranks if rank.number not in numbers]


def _is_held_up(rank: StalledRank, stalled: list[StalledRank], ranks: Sequence[RankState]) -> bool:
    if rank.activity != OWN_CODE:
        return True
    # On a device any line may wait, but only for a rank that has not got as far.
    is_a_step_ahead = any(rank.finished_steps > other.finished_steps for other in ranks)
    is_a_pass_ahead = any(rank.progress > other.progress for other in stalled)
    return rank.summary.device != "cpu" and (is_a_step_ahead or is_a_pass_ahead)


def _who_was_lost(ranks: Sequence[RankState], moving: list[RankState]) -> Diagnosis | None:
    """Judge backends that raise instead of waiting. After a death, its post-mortem is the verdict."""
    lost = [rank for rank in ranks if rank.has_lost_a_peer]
    if not lost or _that_died(moving, 0):
        return None
    left = _that_left(ranks)
    if left:
        return _blame_leaving(left, lost)
    for rank in ranks:
        if rank.summary.status_doubt and not rank.is_at_rest:
            return _blame_silence(rank, lost)
    return None


def _that_died(ranks: Sequence[RankState], wait: int) -> list[RankState]:
    """Leave out those that outlived their last move by much of the others' `wait`: they were killed with the job."""
    dead = [rank for rank in ranks if rank.has_failed and not rank.has_lost_a_peer]
    return [rank for rank in dead if rank.summary.error or not wait or 2 * rank.idle < wait]


def _that_left(ranks: Sequence[RankState]) -> list[RankState]:
    """Return those that left the loop while another, whose own batches did not end there, began a further step."""
    furthest = max(ranks, key=lambda rank: rank.summary.last.step)
    if furthest.summary.status == "finished":
        return []
    left = []
    for rank in ranks:
        ran_out = rank.has_no_more_batches and furthest.last_batch != rank.finished_steps
        is_behind = rank is not furthest and rank.finished_steps < furthest.summary.last.step
        if is_behind and (ran_out or rank.summary.status == "finished"):
            left.append(rank)
    return left


def _who_is_silent(at_work: list[RankState], waiting: list[StalledRank]) -> Diagnosis | None:
    """Find a rank that records nothing: it is frozen, or its host is gone. One that holds the GIL records late."""
    # Traces from another host may be an old copy, or lie on a slow mount. Then all ranks seem silent.
    usual = min(rank.silence if rank.summary.status_doubt else 0 for rank in waiting)
    patience = min(map(_patience, waiting))
    steps = min(rank.finished_steps for rank in waiting)
    for rank in at_work:
        allowed = long_wait(rank.stall_seconds) if rank.is_at_rest else 2 * patience
        may_be_awaited = rank.summary.status == "running" and rank.finished_steps <= steps
        if may_be_awaited and rank.silence - usual >= allowed:
            return _blame_silence(rank, waiting)
    return None


def _patience(rank: StalledRank) -> int:
    """Return after how long a rank recorded its stall, or would have at the soonest."""
    recorded = rank.stalls.open
    if recorded and not rank.summary.error:
        return recorded.at - recorded.since
    return short_wait(rank.stall_seconds)


def _without_all_traces(waiting: list[StalledRank], missing: int) -> Diagnosis:
    verdict = _cannot_tell(Message("stall.missing_traces", count=missing), suspects(waiting), "read_summary")
    first = waiting[0]
    if first.summary.status == "running" and first.length < long_wait(first.stall_seconds):  # it may be harmless
        return replace(verdict, severity="info")
    return verdict


def _who_is_hindmost(stalled: list[StalledRank], waiting: list[StalledRank]) -> Diagnosis | None:
    groups = suspects(stalled)
    culprits = [rank for group in groups for rank in group]
    first, others = culprits[0], _besides(culprits, waiting)
    if all(group[0].activity == OWN_CODE for group in groups) and _may_be_on_purpose(culprits, others):
        return None
    if len(groups) > 1 or first.activity == DEVICE_READ or not (others or len(culprits) == 1):
        advice = "same_collectives" if first.is_seen_waiting else "stuck_line"
        return _cannot_tell(Message("stall.cannot_tell"), groups, advice, len(others))
    return _blame_line(culprits, others)


def _may_be_on_purpose(culprits: list[StalledRank], others: list[StalledRank]) -> bool:
    """Give a program's own code the long wait, unless it holds up a step in the middle of an epoch."""
    holds_up_a_step = any(other.progress > culprits[0].progress for other in others)
    if holds_up_a_step and not all(rank.is_at_rest for rank in culprits):
        return False
    return max(rank.length for rank in culprits) < long_wait(culprits[0].stall_seconds)


def _cannot_tell(
    reason: Message, groups: list[list[StalledRank]], advice: str, waiting: int | None = None
) -> Diagnosis:
    first = groups[0][0]
    lines = [_about_ranks(group, _where(group[0], "stall.standing_still"), None) for group in groups[:_MOST_NAMED]]
    sentences = [reason, *lines, *_about_length(first)]
    return _diagnosis(first.stall, _severity(first.summary), sentences, advice, waiting_ranks=waiting)


def _past_stall(past: list[StalledRank]) -> Diagnosis | None:
    groups = _past_suspects(past)
    if not groups or any(group[0].activity == OWN_CODE for group in groups):
        return None
    rank = max(groups[0], key=lambda rank: rank.length)
    line = line_phrase(stuck_line(rank.stall), after_comma=True)
    sentences = [Message("stall.past", time=rank.length, place=_place(rank.stall), line=line)]
    # A rank that has more pauses than the others has also waited for their evaluations.
    times = rank.stalls.count
    if times > 1 and [other.stalls.count for other in past] == [times] * rank.world_size:
        sentences.append(Message("stall.repeated", times=times, time=rank.stalls.time))
    blamed = None
    if len(groups) == 1 and len(groups[0]) < rank.world_size and not rank.is_seen_waiting:
        blamed = rank.number
    return _diagnosis(rank.stall, "info", [*sentences, *_about_threads(rank.stall)], "stuck_line", blamed)


def _past_suspects(past: list[StalledRank]) -> list[list[StalledRank]]:
    stuck = [rank for rank in past if rank.is_stuck_by_itself]
    if stuck:
        return suspects(stuck)[:1]
    # Unless all ranks stood still together, those that did had waited for one that evaluated or saved.
    steps = [rank.stall.step for rank in past]
    if not past or len(past) < past[0].world_size or max(steps) - min(steps) > _MOST_STEPS_AHEAD:
        return []
    return suspects(past)


def _blame_line(culprits: list[StalledRank], others: list[StalledRank]) -> Diagnosis:
    first = culprits[0]
    advice = "same_collectives" if first.collective else "stuck_line"
    verdict = _blame(culprits, _where(first, "stall.stuck"), others, advice, witness=first)
    return replace(verdict, sentences=[*verdict.sentences, *_about_threads(first.stall)])


def _blame_death(rank: RankState, others: Sequence[RankState]) -> Diagnosis:
    if rank.summary.status == "killed":
        event = Message("stall.died")
    elif rank.summary.status == "out_of_memory":
        event = Message("stall.ran_out")
    else:
        event = Message("stall.raised", error=rank.summary.error)
    return _blame([rank], event.with_figures(place=_last_place(rank)), others, "read_log.of_rank")


def _blame_leaving(left: list[RankState], others: Sequence[RankState]) -> Diagnosis:
    key = "stall.fewer_batches" if left[0].has_no_more_batches else "stall.left_early"
    return _blame(left, Message(key, step=left[0].finished_steps), others, "even_batches")


def _blame_silence(rank: RankState, others: Sequence[RankState]) -> Diagnosis:
    return _blame([rank], Message("stall.silent", place=_last_place(rank)), others, "read_log.of_rank")


def _blame(
    culprits: Sequence[RankState],
    event: Message,
    others: Sequence[RankState],
    advice: str,
    witness: RankState | None = None,
) -> Diagnosis:
    """Say that `event` befell the culprits. The stall is that of the `witness`, who by default is one of the others."""
    witness = witness or others[0]
    stall = None
    sentences: list[Message | None] = [_about_ranks(culprits, event, _the_others(others, len(culprits)))]
    if isinstance(witness, StalledRank):
        stall = witness.stall
        sentences += _about_length(witness)
    blamed = None
    if others or len(culprits) == 1:
        blamed = culprits[0].number
    return _diagnosis(stall, _severity(witness.summary), sentences, advice, blamed, waiting_ranks=len(others))


def _diagnosis(
    stall: Stall | None,
    severity: Severity,
    sentences: Sequence[Message | None],
    advice: str,
    rank: int | None = None,
    *,
    waiting_ranks: int | None = None,
) -> Diagnosis:
    evidence: dict[str, Evidence | None] = {}
    if stall:
        evidence |= {"seconds": (stall.at - stall.since) / SECOND, "step": stall.step, "phase": stall.phase}
        line = stuck_line(stall)
        if line:
            evidence |= {"file": line.file, "line": line.line, "function": line.function}
    evidence["waiting_ranks"] = waiting_ranks
    return Diagnosis("stall", severity, sentences, [Advice(advice)], evidence, rank)


def _severity(rank: RankSummary | None) -> Severity:
    if rank is None or rank.status == "running":
        return "warning"
    return "error"


def _about_ranks(ranks: Sequence[RankState], event: Message, others: Message | None) -> Message:
    """Give the sentence of an event its subject, and its last clause."""
    named = sorted(rank.number for rank in ranks)[:_MOST_NAMED]
    subject = Message("ranks", numbers=named, count=len(named))
    if len(ranks) > len(named):
        subject = Message("ranks.many", numbers=named, more=len(ranks) - len(named))
    return event.with_figures(ranks=subject, count=len(ranks), others=others)


def _where(rank: StalledRank, key_if_not_waiting: str) -> Message:
    place = _place(rank.stall)
    line = line_phrase(stuck_line(rank.stall), after_comma=rank.collective is not None)
    if rank.collective:
        return Message("stall.in_collective", collective=rank.collective, line=line, place=place)
    if rank.activity == DEVICE_READ:
        return Message("stall.waiting_for_device", line=line, place=place)
    return Message(key_if_not_waiting, line=line, place=place)


def _the_others(others: Sequence[RankState], culprits: int) -> Message | None:
    if not others:
        return None
    first, whom = others[0], Message("stall.whom", count=culprits)
    if not isinstance(first, StalledRank):
        if len(others) == 1:
            return Message("stall.other_lost", rank=first.number, whom=whom, place=_last_place(first))
        return Message("stall.others_lost", count=len(others), whom=whom, place=_last_place(first))
    where = line_phrase(stuck_line(first.stall), after_comma=False)
    collectives = [rank.collective for rank in others if isinstance(rank, StalledRank) and rank.collective]
    if collectives:
        where = Message("stall.where", collective=mode(collectives))
    if len(others) == 1:
        return Message("stall.other_waits", rank=first.number, whom=whom, where=where)
    return Message("stall.others_wait", count=len(others), whom=whom, where=where)


def _about_threads(stall: Stall) -> Iterator[Message]:
    """Say what the stuck line alone does not tell."""
    if stall.workers and waits_for_loader(stall):
        yield Message("stall.busy_workers", workers=len(stall.workers), busy=len(busy_workers(stall)))
    if stall.held_gil:
        yield Message("stall.gil")


def _about_length(rank: StalledRank) -> list[Message | None]:
    return [Message("stall.length", duration=_duration(rank.stall, rank.summary)), _how_it_ended(rank.summary)]


def _how_it_ended(rank: RankSummary | None) -> Message | None:
    if rank is None or rank.status == "running":
        return None
    if rank.status == "killed":
        return Message("stall.then_killed")
    return Message("stall.then_raised", error=rank.error)


def _duration(stall: Stall, rank: RankSummary | None) -> Message:
    if rank is None or (rank.status == "running" and not rank.status_doubt) or rank.error:
        return Message("duration", time=stall.at - stall.since)
    return Message("duration.at_least", time=stall.at - stall.since)


def _place(stall: Stall) -> Message:
    return place_phrase(stall.stage, stall.step, stall.phase)


def _last_place(rank: RankState) -> Message:
    last = rank.summary.last
    return place_phrase(last.stage, last.step, last.phase)
