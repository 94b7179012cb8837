"""Judges a run that stands still. However many ranks it has, there is one verdict: who holds the others up, where."""

from collections.abc import Iterator, Sequence

from paddle_trainer.analysis.figures import Evidence, Finding, RankSummary, Severity
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, word_finding
from paddle_trainer.analysis.halts import Halt, stuck_by_themselves, suspects
from paddle_trainer.analysis.ranks import RankState
from paddle_trainer.analysis.stuck import busy_workers, other_line_with_gil, stuck_line, waits_for_loader
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.phrases import line_phrase, place_phrase
from paddle_trainer.analysis.wording.programs import ProgramKind
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, Stall
from paddle_trainer.units import SECOND

_MOST_NAMED = 3
_MOST_STEPS_AHEAD = 2  # of its device, that a host gets before the queue of kernels is full


def diagnose_stall(ranks: Sequence[RankState]) -> Diagnosis | None:
    """Judge the stall that goes on or, without one, the longest that has ended. `ranks` are in order of failure."""
    first = ranks[0]
    if first.world_size > 1:
        return _among_ranks(ranks) or _past_stall(ranks)
    if first.halt and first.halt.activity != OWN_CODE:
        return _of_one_rank(first.halt.stall, first.summary)
    return _past_stall(ranks)


def stall_of_one_rank(stall: Stall) -> Finding:
    """Word a stall for the log of the process that stands still. Its advice suits any program."""
    return word_finding(_of_one_rank(stall, None), ProgramKind(settings={}))


def _of_one_rank(stall: Stall, rank: RankSummary | None) -> Diagnosis:
    line = line_phrase(stuck_line(stall), after_comma=True)
    event = Message("stall", duration=_duration(stall, rank), place=_place(stall), line=line)
    return _diagnosis(stall, _severity(rank), [event, *_about_threads(stall), _how_it_ended(rank)], "stuck_line")


def _among_ranks(ranks: Sequence[RankState]) -> Diagnosis | None:
    """Find who holds the others up. A rank that has recorded no pause is at work, and to wait for it is no stall."""
    waiting = [rank for rank in ranks if _is_held_up(rank, ranks)]
    if not waiting:
        return _who_was_lost(ranks)
    verdict = _who_is_gone(ranks, waiting)
    if verdict:
        return verdict
    stuck = stuck_by_themselves(_halts(ranks))
    if stuck:
        return _who_is_stuck(stuck, ranks, waiting)
    at_work = [rank for rank in ranks if not rank.halt and rank.summary.status != "finished"]
    if at_work:
        return _who_is_silent(at_work, waiting)
    if len(ranks) < ranks[0].world_size:
        return _without_all_traces(waiting, ranks[0].world_size - len(ranks))
    return _who_is_hindmost([rank for rank in ranks if rank.halt], waiting)


def _halts(ranks: Sequence[RankState]) -> list[Halt]:
    return [rank.halt for rank in ranks if rank.halt]


def _ranks_of(halts: list[Halt], ranks: Sequence[RankState]) -> list[RankState]:
    by_number = {rank.number: rank for rank in ranks}
    return [by_number[halt.rank] for halt in halts]


def _besides(culprits: Sequence[RankState], ranks: Sequence[RankState]) -> list[RankState]:
    numbers = {rank.number for rank in culprits}
    return [rank for rank in ranks if rank.number not in numbers]


def _is_held_up(rank: RankState, ranks: Sequence[RankState]) -> bool:
    if rank.halt is None:
        return False
    if rank.halt.activity != OWN_CODE:
        return True
    # On a device any line may wait, but only for a rank that has not got as far.
    is_a_step_ahead = any(rank.finished_steps > other.finished_steps for other in ranks)
    is_a_pass_ahead = any(rank.halt.progress > halt.progress for halt in _halts(ranks))
    return rank.halt.is_on_device and (is_a_step_ahead or is_a_pass_ahead)


def _who_is_gone(ranks: Sequence[RankState], waiting: list[RankState]) -> Diagnosis | None:
    died = _that_died(ranks, min(halt.length for halt in _halts(waiting)))
    if died:
        return _blame_death(died[0], waiting)
    left = _that_left(ranks)
    others = _besides(left, waiting)
    if left and others:
        return _blame_leaving(left, others)
    lost = [rank for rank in ranks if rank.has_lost_a_peer and not rank.halt]
    if lost:  # with no other cause in sight
        return _blame_death(lost[0], waiting)
    return None


def _who_was_lost(ranks: Sequence[RankState]) -> Diagnosis | None:
    """Judge backends that raise instead of waiting. After a death, its post-mortem is the verdict."""
    lost = [rank for rank in ranks if rank.has_lost_a_peer]
    if not lost or _that_died(ranks, 0):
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
    dead = [rank for rank in ranks if rank.has_failed and not (rank.halt or rank.has_lost_a_peer)]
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


def _who_is_stuck(group: list[Halt], ranks: Sequence[RankState], waiting: list[RankState]) -> Diagnosis:
    culprits = _ranks_of(group, ranks)
    others = [rank for rank in _besides(culprits, waiting) if rank.halt and not rank.halt.is_stuck_by_itself]
    return _blame(culprits, _halted(group[0], "stall.stuck"), others, "stuck_line", group[0])


def _who_is_silent(at_work: list[RankState], waiting: list[RankState]) -> Diagnosis | None:
    """Find a rank that records nothing: it is frozen, or its host is gone. One that holds the GIL records late."""
    # Traces from another host may be an old copy, or lie on a slow mount. Then all ranks seem silent.
    usual = min(rank.silence if rank.summary.status_doubt else 0 for rank in waiting)
    patience = min(rank.patience for rank in waiting)
    steps = min(rank.finished_steps for rank in waiting)
    for rank in at_work:
        allowed = rank.long_wait if rank.is_at_rest else 2 * patience
        may_be_awaited = rank.summary.status == "running" and rank.finished_steps <= steps
        if may_be_awaited and rank.silence - usual >= allowed:
            return _blame_silence(rank, waiting)
    return None


def _without_all_traces(waiting: list[RankState], missing: int) -> Diagnosis:
    rank, halt = waiting[0], _halts(waiting)[0]
    sentences = [
        *_about_groups(suspects(_halts(waiting))),
        Message("stall.length", duration=_duration(halt.stall, rank.summary)),
        Message("stall.missing_traces", count=missing),
        _how_it_ended(rank.summary),
    ]
    severity = _severity(rank.summary)
    if rank.summary.status == "running" and halt.length < rank.long_wait:  # it may be harmless
        severity = "info"
    return _diagnosis(halt.stall, severity, sentences, "read_summary")


def _who_is_hindmost(halted: list[RankState], waiting: list[RankState]) -> Diagnosis | None:
    groups = suspects(_halts(halted))
    first = groups[0][0]
    culprits = _ranks_of([halt for group in groups for halt in group], halted)
    others = _besides(culprits, waiting)
    if all(group[0].activity == OWN_CODE for group in groups) and _may_be_on_purpose(culprits, others):
        return None
    if len(groups) > 1 or first.activity == DEVICE_READ or not (others or len(culprits) == 1):
        return _cannot_tell(groups, culprits[0].summary, len(others))
    advice = "same_collectives" if first.collective else "stuck_line"
    return _blame(culprits, _halted(first, "stall.stuck"), others, advice, first)


def _may_be_on_purpose(culprits: list[RankState], others: list[RankState]) -> bool:
    """Give a program's own code the long wait, unless it holds up a step in the middle of an epoch."""
    halts = _halts(culprits)
    holds_up_a_step = any(other.progress > halts[0].progress for other in _halts(others))
    if holds_up_a_step and not all(rank.is_at_rest for rank in culprits):
        return False
    return max(halt.length for halt in halts) < culprits[0].long_wait


def _cannot_tell(groups: list[list[Halt]], witness: RankSummary, further: int) -> Diagnosis:
    first = groups[0][0]
    sentences: list[Message | None] = [Message("stall.cannot_tell"), *_about_groups(groups)]
    if further:
        sentences.append(Message("stall.only_wait", count=further))
    sentences += _about_length(first.stall, witness)
    advice = "same_collectives" if first.is_seen_waiting else "stuck_line"
    return _diagnosis(first.stall, _severity(witness), sentences, advice, waiting_ranks=further)


def _past_stall(ranks: Sequence[RankState]) -> Diagnosis | None:
    past = [rank.longest_past_halt for rank in ranks if rank.longest_past_halt]
    groups = _past_suspects(past, ranks[0].world_size)
    if not groups or any(group[0].activity == OWN_CODE for group in groups):
        return None
    halt = max(groups[0], key=lambda halt: halt.length)
    (rank,) = _ranks_of([halt], ranks)
    event = Message("stall.past")
    if halt.collective:
        event = Message("stall.past_in_collective", collective=halt.collective)
    line = line_phrase(stuck_line(halt.stall), after_comma=True)
    event = event.with_figures(time=halt.length, place=_place(halt.stall), line=line)
    sentences = [event, Message("stall.went_on")]
    # A rank that has more pauses than the others has also waited for their evaluations.
    if rank.past_halts > 1 and all(other.past_halts == rank.past_halts for other in ranks):
        sentences.append(Message("stall.repeated", times=rank.past_halts, time=rank.time_in_past_halts))
    blamed = None
    if len(groups) == 1 and len(groups[0]) < rank.world_size and not halt.is_seen_waiting:
        blamed = halt.rank
    return _diagnosis(halt.stall, "info", [*sentences, *_about_threads(halt.stall)], "stuck_line", blamed)


def _past_suspects(past: list[Halt], world_size: int) -> list[list[Halt]]:
    stuck = stuck_by_themselves(past)
    if stuck:
        return [stuck]
    # Unless all ranks stood still together, those that did had waited for one that evaluated or saved.
    steps = [halt.stall.step for halt in past]
    if len(past) < world_size or max(steps) - min(steps) > _MOST_STEPS_AHEAD:
        return []
    return suspects(past)


def _blame_death(rank: RankState, others: list[RankState]) -> Diagnosis:
    if rank.summary.status == "killed":
        event = Message("stall.died")
    elif rank.summary.status == "out_of_memory":
        event = Message("stall.ran_out")
    else:
        event = Message("stall.raised", error=rank.summary.error)
    return _blame([rank], event.with_figures(place=_last_place(rank)), others, "read_log.of_rank")


def _blame_leaving(left: list[RankState], others: list[RankState]) -> Diagnosis:
    key = "stall.fewer_batches" if left[0].has_no_more_batches else "stall.left_early"
    return _blame(left, Message(key, step=left[0].finished_steps), others, "even_batches")


def _blame_silence(rank: RankState, others: list[RankState]) -> Diagnosis:
    return _blame([rank], Message("stall.silent", place=_last_place(rank)), others, "read_log.of_rank")


def _blame(
    culprits: list[RankState], event: Message, others: list[RankState], advice: str, own: Halt | None = None
) -> Diagnosis:
    """Say that `event` befell the culprits. The length comes from their `own` halt, or else from the others'."""
    witness = culprits[0] if own else others[0]
    stall = None
    numbers = [rank.number for rank in culprits]
    sentences: list[Message | None] = [_about_ranks(numbers, event, _the_others(others, len(culprits)))]
    if witness.halt:
        stall = witness.halt.stall
        sentences += _about_length(stall, witness.summary)
    if own:
        sentences += _about_threads(own.stall)
    blamed = None
    if others or len(culprits) == 1:
        blamed = numbers[0]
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


def _about_ranks(numbers: list[int], event: Message, others: Message | None) -> Message:
    """Give the sentence of an event its subject, and its last clause."""
    named = sorted(numbers)[:_MOST_NAMED]
    ranks = Message("ranks", numbers=named, count=len(named))
    if len(numbers) > len(named):
        ranks = Message("ranks.many", numbers=named, more=len(numbers) - len(named))
    return event.with_figures(ranks=ranks, count=len(numbers), others=others)


def _about_groups(groups: list[list[Halt]]) -> Iterator[Message]:
    named, unnamed = groups[:_MOST_NAMED], sum(map(len, groups[_MOST_NAMED:]))
    for group in named:
        elsewhere = None
        if unnamed and group is named[-1]:
            elsewhere = Message("stall.more_elsewhere", count=unnamed)
        yield _about_ranks([halt.rank for halt in group], _halted(group[0], "stall.standing_still"), elsewhere)


def _halted(halt: Halt, key_if_not_waiting: str) -> Message:
    place = _place(halt.stall)
    line = line_phrase(stuck_line(halt.stall), after_comma=halt.collective is not None)
    if halt.collective:
        return Message("stall.in_collective", collective=halt.collective, line=line, place=place)
    if halt.activity == DEVICE_READ:
        return Message("stall.waiting_for_device", line=line, place=place)
    return Message(key_if_not_waiting, line=line, place=place)


def _the_others(others: list[RankState], culprits: int) -> Message | None:
    if not others:
        return None
    first, whom = others[0], Message("stall.whom", count=culprits)
    if not first.halt:
        return Message("stall.others_lost", count=len(others), rank=first.number, whom=whom, place=_last_place(first))
    where = line_phrase(stuck_line(first.halt.stall), after_comma=False)
    collectives = [halt.collective for halt in _halts(others) if halt.collective]
    if collectives:
        where = Message("stall.where", collective=max(sorted(set(collectives)), key=collectives.count))
    return Message("stall.others_wait", count=len(others), rank=first.number, whom=whom, where=where)


def _about_threads(stall: Stall) -> Iterator[Message]:
    """Say what the stuck line alone does not tell."""
    if stall.workers and waits_for_loader(stall):
        busy = busy_workers(stall)
        if busy:
            yield Message("stall.line_in_worker", worker=busy[0].name)
            yield Message("stall.busy_workers", workers=len(stall.workers), busy=len(busy))
        else:
            yield Message("stall.idle_workers", workers=len(stall.workers))
    if stall.held_gil:
        line = other_line_with_gil(stall)
        if line:
            yield Message("stall.gil_or_other_thread", line=line)
        else:
            yield Message("stall.gil")


def _about_length(stall: Stall, rank: RankSummary) -> list[Message | None]:
    return [Message("stall.length", duration=_duration(stall, rank)), _how_it_ended(rank)]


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
