"""A run that stands still. However many ranks it has, there is one verdict: who holds the others up, and where."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy, Severity
from paddle_trainer.analysis.findings.remedies import found
from paddle_trainer.analysis.halts import (
    Halt,
    halt_of,
    long_wait,
    short_wait,
    stall_seconds,
    stuck_by_themselves,
    suspects,
)
from paddle_trainer.analysis.stuck import collective_in, describe_line, describe_threads, stuck_line
from paddle_trainer.analysis.wording import count_of, describe_place
from paddle_trainer.trace.records import DEVICE_READ, OWN_CODE, Stall
from paddle_trainer.units import SECOND, format_duration

_LOOK_THERE = Remedy(
    id="stuck_line",
    text="Give what that line waits for a timeout. If it is only slow, raise trace_stall_seconds (Trainer or Tracer).",
)
_EVEN_BATCHES = Remedy(
    id="even_batches", text="Give every rank the same number of batches, and let all ranks decide together to stop."
)
_SAME_COLLECTIVES = Remedy(
    id="same_collectives", text="Every rank must call the same collectives in the same order. If so, check the network."
)
_READ_ITS_LOG = Remedy(id="read_log", text="Stop the job, since the others cannot go on, and read that rank's log.")
_GATHER_TRACES = Remedy(
    id="read_summary", text="`paddle-trainer summary` of all ranks' traces names the one that they wait for."
)
_FATES = {"killed": "died", "out_of_memory": "ran out of memory"}
_ENDINGS = {"killed": "It was killed while stalled.", "running": ""}
_MOST_NAMED = 3
_MOST_STEPS_AHEAD = 2  # of its device, that a host gets before the queue of kernels is full


class Standing(NamedTuple):
    """What a verdict needs of one rank."""

    summary: RankSummary
    halt: Halt | None  # that has not ended, as of now or of the rank's death
    longest_ended: Halt | None
    ended: int
    time_ended: int
    idle: int  # from its last move to its last sign of life
    has_lost_a_peer: bool
    last_batch: int | None  # the step that had a loader's last batch, or will have
    is_at_rest: bool  # it has evaluated, saved or ended an epoch since its last step
    long_wait: int  # which such work is given
    patience: int  # after which it recorded its stall, or would at the soonest
    world_size: int

    @property
    def has_no_more_batches(self) -> bool:
        return self.last_batch is not None and self.last_batch == self.summary.steps.last

    @property
    def silence(self) -> float:
        """Since its last sign of life."""
        return (self.summary.last.seconds_ago or 0) * SECOND - self.idle


def standing_of(digest: Digest, rank: RankSummary, stall: Stall | None) -> Standing:
    noticed, longest = digest.stalls.open, digest.stalls.longest
    seconds = stall_seconds(digest.header)
    return Standing(
        summary=rank,
        halt=halt_of(stall, digest) if stall else None,
        longest_ended=halt_of(longest, digest) if longest else None,
        ended=digest.stalls.count,
        time_ended=digest.stalls.time,
        idle=digest.last_sign_of_life - digest.last_move,
        has_lost_a_peer=_has_lost_a_peer(digest, rank),
        last_batch=digest.exhausted_after or rank.steps.planned_last,
        is_at_rest=_is_at_rest(digest, rank),
        long_wait=long_wait(seconds),
        patience=noticed.at - noticed.since if noticed and not digest.failure else short_wait(seconds),
        world_size=digest.header.world_size,
    )


def _is_at_rest(digest: Digest, rank: RankSummary) -> bool:
    if rank.last.stage != "train" or rank.last.phase in ("save", "load") or rank.steps.last is None:
        return True
    evaluated_after = digest.last_stage.step if digest.last_stage and digest.last_stage.stage != "train" else None
    return rank.steps.last in (evaluated_after, digest.saved_step, digest.exhausted_after)


def _has_lost_a_peer(digest: Digest, rank: RankSummary) -> bool:
    """Inside backward, gloo's exception aborts the process."""
    if digest.failure:
        return digest.failure.cause == "peer_lost"
    uses_gloo = digest.header.device == "cpu" and digest.header.world_size > 1
    has_aborted = digest.stacks is not None and digest.stacks.crash == "Aborted"
    return uses_gloo and has_aborted and collective_in(rank.last.stack) is not None


def stall_verdict(ranks: Sequence[Standing]) -> Iterator[Finding]:
    """`ranks` are in the order in which they would have failed."""
    verdict = _alone(ranks[0]) if ranks[0].world_size == 1 else _among_ranks(ranks)
    verdict = verdict or _ended(ranks)
    if verdict:
        yield verdict


def stall_of_one_rank(stall: Stall, rank: RankSummary | None = None) -> Finding:
    """Without its `rank`'s summary, it is for the log of the process itself."""
    line = describe_line(stall)
    event = f"Nothing has moved for {_duration(stall, rank)} {_place(stall)}{line and ','}{line}."
    sentences = [event, *describe_threads(stall), _ending(rank)]
    return _found(stall, _severity(rank), sentences, _LOOK_THERE)


def _alone(rank: Standing) -> Finding | None:
    if rank.halt is None or rank.halt.activity == OWN_CODE:
        return None
    return stall_of_one_rank(rank.halt.stall, rank.summary)


def _among_ranks(ranks: Sequence[Standing]) -> Finding | None:
    """A rank judges its own pauses. So while one has recorded none, it is at work, and to wait for it is no stall."""
    waiting = [rank for rank in ranks if _is_held_up(rank, ranks)]
    if not waiting:
        return _who_was_lost(ranks)
    verdict = _who_is_gone(ranks, waiting)
    if verdict:
        return verdict
    stuck = stuck_by_themselves(_halts(ranks))
    if stuck:
        return _who_is_stuck(stuck, waiting)
    at_work = [rank for rank in ranks if not rank.halt and rank.summary.status != "finished"]
    if at_work:
        return _who_is_silent(at_work, waiting)
    if len(ranks) < ranks[0].world_size:
        return _without_all_traces(waiting, ranks[0].world_size - len(ranks))
    return _who_is_hindmost([rank for rank in ranks if rank.halt], waiting)


def _halts(ranks: Sequence[Standing]) -> list[Halt]:
    return [rank.halt for rank in ranks if rank.halt]


def _is_held_up(rank: Standing, ranks: Sequence[Standing]) -> bool:
    """On a device any line may wait, but only for a rank that has not got as far."""
    if rank.halt is None or rank.halt.activity != OWN_CODE:
        return rank.halt is not None
    hindmost = min(other.summary.steps.last or 0 for other in ranks)
    is_ahead = (rank.summary.steps.last or 0) > hindmost
    return rank.halt.is_on_device and (is_ahead or any(rank.halt.passes > halt.passes for halt in _halts(ranks)))


def _who_is_gone(ranks: Sequence[Standing], waiting: list[Standing]) -> Finding | None:
    died = _that_died(ranks, min(halt.length for halt in _halts(waiting)))
    if died:
        return _blame(died[:1], _how_it_died(died[0].summary), waiting, _READ_ITS_LOG)
    left = _that_left(ranks)
    others = _besides(left, waiting)
    if left and others:
        return _blame(left, _how_it_left(left[0]), others, _EVEN_BATCHES)
    lost = [rank for rank in ranks if rank.has_lost_a_peer and not rank.halt]
    if lost:  # with no other cause in sight
        return _blame(lost[:1], _how_it_died(lost[0].summary), waiting, _READ_ITS_LOG)
    return None


def _besides(culprits: Sequence[Standing], ranks: Sequence[Standing]) -> list[Standing]:
    numbers = {rank.summary.rank for rank in culprits}
    return [rank for rank in ranks if rank.summary.rank not in numbers]


def _who_was_lost(ranks: Sequence[Standing]) -> Finding | None:
    """Some backends raise instead of waiting. After a death, its post-mortem is the verdict."""
    lost = [rank for rank in ranks if rank.has_lost_a_peer]
    if not lost or _that_died(ranks, 0):
        return None
    if left := _that_left(ranks):
        return _blame(left, _how_it_left(left[0]), lost, _EVEN_BATCHES)
    silent = [rank for rank in ranks if rank.summary.status_doubt and not rank.is_at_rest]
    return _last_seen(silent[0], lost) if silent else None


def _that_died(ranks: Sequence[Standing], wait: int) -> list[Standing]:
    """Not those that outlived their last move by much of the others' `wait`: they were killed with the job."""
    dead = (rank for rank in ranks if rank.summary.status not in ("running", "finished") and not rank.halt)
    return [
        rank for rank in dead if not rank.has_lost_a_peer and (rank.summary.error or not wait or 2 * rank.idle < wait)
    ]


def _that_left(ranks: Sequence[Standing]) -> list[Standing]:
    """While another rank, whose own batches did not end there, has begun a further step."""
    furthest = max(ranks, key=lambda rank: rank.summary.last.step)
    left = []
    for rank in ranks:
        steps = rank.summary.steps.last or 0
        ran_out = rank.has_no_more_batches and furthest.last_batch != steps
        is_behind = rank is not furthest and steps < furthest.summary.last.step
        if is_behind and (ran_out or rank.summary.status == "finished"):
            left.append(rank)
    return left if furthest.summary.status != "finished" else []


def _how_it_died(rank: RankSummary) -> str:
    return f"{_FATES.get(rank.status, f'raised {rank.error}')} {_last_place(rank)}"


def _how_it_left(rank: Standing) -> str:
    how = "had fewer batches, and left the loop" if rank.has_no_more_batches else "left the loop early,"
    return f"{how} after step {rank.summary.steps.last or 0:,}"


def _who_is_silent(at_work: list[Standing], waiting: list[Standing]) -> Finding | None:
    """A rank that is frozen, or whose host is gone, records nothing. One that holds the GIL does so a little late."""
    # Traces from another host may be an old copy, or lie on a slow mount. Then all ranks seem silent.
    usual = min(rank.silence if rank.summary.status_doubt else 0 for rank in waiting)
    patience = min(rank.patience for rank in waiting)
    steps = min(rank.summary.steps.last or 0 for rank in waiting)
    for rank in at_work:
        allowed = rank.long_wait if rank.is_at_rest else 2 * patience
        may_be_awaited = rank.summary.status == "running" and (rank.summary.steps.last or 0) <= steps
        if may_be_awaited and rank.silence - usual >= allowed:
            return _last_seen(rank, waiting)
    return None


def _last_seen(rank: Standing, waiting: list[Standing]) -> Finding:
    return _blame([rank], f"gave its last sign of life {_last_place(rank.summary)}", waiting, _READ_ITS_LOG)


def _without_all_traces(waiting: list[Standing], missing: int) -> Finding:
    rank, halt = waiting[0], _halts(waiting)[0]
    sentences = [
        f"{_describe_groups(suspects(_halts(waiting)))}.",
        f"Nothing has moved for {_duration(halt.stall, rank.summary)}.",
        f"Cannot tell why without the trace of {count_of(missing, 'more rank')}, which may be evaluating or saving.",
        _ending(rank.summary),
    ]
    may_be_harmless = rank.summary.status == "running" and halt.length < rank.long_wait
    return _found(halt.stall, "info" if may_be_harmless else _severity(rank.summary), sentences, _GATHER_TRACES)


def _who_is_hindmost(halted: list[Standing], waiting: list[Standing]) -> Finding | None:
    groups = suspects(_halts(halted))
    first = groups[0][0]
    culprits = _ranks_of([halt for group in groups for halt in group], halted)
    others = _besides(culprits, waiting)
    if all(group[0].activity == OWN_CODE for group in groups) and _may_be_on_purpose(culprits, others):
        return None
    if len(groups) > 1 or first.activity == DEVICE_READ or not (others or len(culprits) == 1):
        return _cannot_tell(groups, culprits[0], len(others))
    remedy = _SAME_COLLECTIVES if first.collective else _LOOK_THERE
    return _blame(culprits, _describe_halt(first, len(culprits)), others, remedy, first)


def _may_be_on_purpose(culprits: list[Standing], others: list[Standing]) -> bool:
    """A program's own code gets the long wait, unless it holds up a step in the middle of an epoch."""
    halts = _halts(culprits)
    holds_up_a_step = any(other.passes > halts[0].passes for other in _halts(others))
    if holds_up_a_step and not all(rank.is_at_rest for rank in culprits):
        return False
    return max(halt.length for halt in halts) < culprits[0].long_wait


def _who_is_stuck(group: list[Halt], waiting: list[Standing]) -> Finding:
    culprits = _ranks_of(group, waiting)
    others = [rank for rank in _besides(culprits, waiting) if rank.halt and not rank.halt.is_stuck_by_itself]
    return _blame(culprits, _describe_halt(group[0], len(group)), others, _LOOK_THERE, group[0])


def _cannot_tell(groups: list[list[Halt]], witness: Standing, further: int) -> Finding:
    stall = groups[0][0].stall
    sentences = [
        "Cannot tell which rank holds the others up.",
        f"{_describe_groups(groups)}.",
        f"{count_of(further, 'other rank')} only wait{'s' * (further == 1)}." if further else "",
        f"Nothing has moved for {_duration(stall, witness.summary)}.",
        _ending(witness.summary),
    ]
    remedy = _SAME_COLLECTIVES if groups[0][0].is_seen_waiting else _LOOK_THERE
    return _found(stall, _severity(witness.summary), sentences, remedy, waiting_ranks=further)


def _ranks_of(halts: list[Halt], ranks: list[Standing]) -> list[Standing]:
    by_number = {rank.summary.rank: rank for rank in ranks}
    return [by_number[halt.rank] for halt in halts]


def _describe_groups(groups: list[list[Halt]]) -> str:
    described = [
        f"{_named([halt.rank for halt in group])} {_describe_halt(group[0], len(group), is_certain=False)}"
        for group in groups[:_MOST_NAMED]
    ]
    rest = sum(map(len, groups[_MOST_NAMED:]))
    return ". ".join(described) + (f", and {rest:,} more elsewhere" if rest else "")


def _describe_halt(halt: Halt, ranks: int, *, is_certain: bool = True) -> str:
    verb, line = "is" if ranks == 1 else "are", describe_line(halt.stall)
    if halt.collective:
        state = f"in {halt.collective}{line and ','}"
    elif halt.activity == DEVICE_READ:
        state = "waiting for the device"
    else:
        state = "stuck" if is_certain else "standing still"
    return f"{verb} {state}{line} {_place(halt.stall)}"


def _blame(
    culprits: list[Standing], what: str, others: list[Standing], remedy: Remedy, own: Halt | None = None
) -> Finding:
    witness = culprits[0] if own else others[0]
    stall = witness.halt.stall if witness.halt else None
    sentences = [f"{_named([rank.summary.rank for rank in culprits])} {what}{_the_others(others, len(culprits))}."]
    if stall:
        sentences += [f"Nothing has moved for {_duration(stall, witness.summary)}.", _ending(witness.summary)]
    if own:
        sentences += describe_threads(own.stall)
    blamed = culprits[0].summary.rank if others or len(culprits) == 1 else None
    return _found(stall, _severity(witness.summary), sentences, remedy, blamed, waiting_ranks=len(others))


def _named(ranks: list[int]) -> str:
    numbers = sorted(ranks)
    more = f" and {len(numbers) - _MOST_NAMED:,} more" if len(numbers) > _MOST_NAMED else ""
    return f"Rank{'s' if numbers[1:] else ''} {', '.join(map(str, numbers[:_MOST_NAMED]))}{more}"


def _the_others(others: list[Standing], culprits: int) -> str:
    if not others:
        return ""
    who = f"rank {others[0].summary.rank}" if len(others) == 1 else f"the other {len(others):,}"
    whom = "it" if culprits == 1 else "them"
    if not others[0].halt:
        return f"; {who} lost {whom} {_last_place(others[0].summary)}"
    places = [halt.collective for halt in _halts(others) if halt.collective]
    where = f" in {max(sorted(set(places)), key=places.count)}" if places else describe_line(others[0].halt.stall)
    return f"; {who} wait{'s' if len(others) == 1 else ''} for {whom}{where}"


def _ended(ranks: Sequence[Standing]) -> Finding | None:
    past = [rank.longest_ended for rank in ranks if rank.longest_ended]
    groups = _suspects_of_the_past(past, ranks[0].world_size)
    if not groups or any(group[0].activity == OWN_CODE for group in groups):
        return None
    halt = max(groups[0], key=lambda halt: halt.length)
    (rank,) = _ranks_of([halt], list(ranks))
    line, waited = describe_line(halt.stall), f", waiting in {halt.collective}" if halt.collective else ""
    # A rank that has more pauses than the others has also waited for their evaluations.
    can_count = rank.ended > 1 and all(other.ended == rank.ended for other in ranks)
    sentences = [
        f"Nothing moved for {format_duration(halt.length)} {_place(halt.stall)}{line and ','}{line}{waited}.",
        "The run then went on, and its times include the wait.",
        f"It stalled {count_of(rank.ended, 'time')}, for {format_duration(rank.time_ended)}." if can_count else "",
    ]
    is_to_blame = len(groups) == 1 and len(groups[0]) < rank.world_size and not halt.is_seen_waiting
    blamed = halt.rank if is_to_blame else None
    return _found(halt.stall, "info", [*sentences, *describe_threads(halt.stall)], _LOOK_THERE, blamed)


def _suspects_of_the_past(past: list[Halt], world_size: int) -> list[list[Halt]]:
    """Unless all ranks stood still together, those that did had waited for one that evaluated or saved."""
    stuck = stuck_by_themselves(past)
    if stuck:
        return [stuck]
    steps = [halt.stall.step for halt in past]
    if len(past) < world_size or max(steps) - min(steps) > _MOST_STEPS_AHEAD:
        return []
    return suspects(past)


def _place(stall: Stall) -> str:
    return describe_place(stall.stage, stall.step, stall.phase)


def _last_place(rank: RankSummary) -> str:
    return describe_place(rank.last.stage, rank.last.step, rank.last.phase)


def _duration(stall: Stall, rank: RankSummary | None) -> str:
    is_known = rank is None or (rank.status == "running" and not rank.status_doubt) or rank.error
    return f"{'' if is_known else 'at least '}{format_duration(stall.at - stall.since)}"


def _ending(rank: RankSummary | None) -> str:
    return _ENDINGS.get(rank.status, f"{rank.error} ended it while stalled.") if rank else ""


def _severity(rank: RankSummary | None) -> Severity:
    return "warning" if rank is None or rank.status == "running" else "error"


def _found(
    stall: Stall | None, severity: Severity, sentences: list[str], remedy: Remedy, rank: int | None = None, **more: int
) -> Finding:
    line = stuck_line(stall) if stall else None
    return found(
        "stall",
        severity,
        " ".join(filter(None, sentences)),
        [remedy],
        rank,
        seconds=(stall.at - stall.since) / SECOND if stall else None,
        step=stall.step if stall else None,
        phase=stall.phase if stall else None,
        file=line.file if line else None,
        line=line.line if line else None,
        function=line.function if line else None,
        **more,
    )
