"""A run that stands still. However many ranks it has, there is one verdict: who holds the others up, and where."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy, Severity
from paddle_trainer.analysis.findings.remedies import found
from paddle_trainer.analysis.stuck import collective_in, collective_of, describe_line, describe_threads, stuck_line
from paddle_trainer.analysis.wording import count_of, describe_place
from paddle_trainer.trace.records import Stall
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
_FATES = {"killed": "died", "out_of_memory": "ran out of memory"}
_ENDINGS = {"killed": "It was killed while stalled.", "running": ""}
_MOST_NAMED = 3


class Standing(NamedTuple):
    """What a verdict needs of one rank."""

    summary: RankSummary
    stall: Stall | None  # that has not ended, as of now or of the rank's death
    longest_ended: Stall | None
    ended: int
    time_ended: int
    idle: int  # from its last move to its last sign of life
    has_lost_a_peer: bool
    has_no_more_batches: bool
    is_one_of_several: bool

    @property
    def collective(self) -> str | None:
        return collective_of(self.stall) if self.stall and self.is_one_of_several else None


def standing_of(digest: Digest, rank: RankSummary, stall: Stall | None) -> Standing:
    last_batch = digest.exhausted_after or rank.steps.planned_last
    return Standing(
        summary=rank,
        stall=stall,
        longest_ended=digest.stalls.longest,
        ended=digest.stalls.count,
        time_ended=digest.stalls.time,
        idle=digest.last_sign_of_life - digest.last_move,
        has_lost_a_peer=_has_lost_a_peer(digest, rank),
        has_no_more_batches=last_batch is not None and last_batch == rank.steps.last,
        is_one_of_several=digest.header.world_size > 1,
    )


def _has_lost_a_peer(digest: Digest, rank: RankSummary) -> bool:
    """Inside backward, gloo's exception aborts the process."""
    if digest.failure:
        return digest.failure.cause == "peer_lost"
    uses_gloo = digest.header.device == "cpu" and digest.header.world_size > 1
    has_aborted = digest.stacks is not None and digest.stacks.crash == "Aborted"
    return uses_gloo and has_aborted and collective_in(rank.last.stack) is not None


def stall_verdict(ranks: Sequence[Standing]) -> Iterator[Finding]:
    """`ranks` are in the order in which they would have failed."""
    if len(ranks) == 1 and (stall := ranks[0].stall):
        yield stall_of_one_rank(stall, ranks[0].collective, ranks[0].summary)
    elif verdict := _among_ranks(ranks) or _ended(ranks):
        yield verdict


def stall_of_one_rank(stall: Stall, collective: str | None, rank: RankSummary | None = None) -> Finding:
    """Without its `rank`'s summary, it is for the log of the process itself."""
    waits = f", waiting for other ranks in {collective}" if collective else ""
    line = describe_line(stall)
    event = f"Nothing has moved for {_duration(stall, rank)} {_place(stall)}{line and ','}{line}{waits}."
    ask = Remedy(
        id="read_summary", text="`paddle-trainer summary` of all ranks' traces names the one that they wait for."
    )
    sentences = [event, *describe_threads(stall), _ending(rank)]
    return _found(stall, _severity(rank), sentences, ask if collective else _LOOK_THERE)


def _among_ranks(ranks: Sequence[Standing]) -> Finding | None:
    stalled = [(rank, rank.stall) for rank in ranks if rank.stall]
    if not stalled:
        return _who_was_lost(ranks)
    waiting = [rank for rank, _ in stalled]
    if died := _that_died(ranks, min(stall.at - stall.since for _, stall in stalled)):
        return _blame(died[:1], _how_it_died(died[0].summary), waiting, _READ_ITS_LOG)
    if (left := _that_left(ranks)) and (others := [rank for rank in waiting if rank not in left]):
        return _blame(left, _how_it_left(left[0]), others, _EVEN_BATCHES)
    if lost := [rank for rank in ranks if rank.has_lost_a_peer and not rank.stall]:  # with no other cause in sight
        return _blame(lost[:1], _how_it_died(lost[0].summary), waiting, _READ_ITS_LOG)
    moving = [rank for rank in ranks if not rank.stall and rank.summary.status == "running"]
    if moving and all(rank.collective for rank in waiting):
        return _behind(moving, waiting)
    return _odd_ones_out(stalled)


def _who_was_lost(ranks: Sequence[Standing]) -> Finding | None:
    """Some backends raise instead of waiting. After a death, its post-mortem is the verdict."""
    lost = [rank for rank in ranks if rank.has_lost_a_peer]
    if not lost or _that_died(ranks, 0):
        return None
    if left := _that_left(ranks):
        return _blame(left, _how_it_left(left[0]), lost, _EVEN_BATCHES)
    silent = [rank for rank in ranks if rank.summary.status_doubt]
    return _behind(silent, lost) if silent else None


def _that_died(ranks: Sequence[Standing], wait: int) -> list[Standing]:
    """Not those that outlived their last move by much of the others' `wait`: they were killed with the job."""
    dead = (rank for rank in ranks if rank.summary.status not in ("running", "finished") and not rank.stall)
    return [
        rank for rank in dead if not rank.has_lost_a_peer and (rank.summary.error or not wait or 2 * rank.idle < wait)
    ]


def _that_left(ranks: Sequence[Standing]) -> list[Standing]:
    """While another rank has begun a further step."""
    furthest = max(rank.summary.last.step for rank in ranks)
    done = [rank for rank in ranks if rank.summary.status == "finished" or rank.has_no_more_batches]
    goes_on = any(rank not in done and rank.summary.last.step == furthest for rank in ranks) if done else False
    return [rank for rank in done if goes_on and (rank.summary.steps.last or 0) < furthest]


def _how_it_died(rank: RankSummary) -> str:
    return f"{_FATES.get(rank.status, f'raised {rank.error}')} {_last_place(rank)}"


def _how_it_left(rank: Standing) -> str:
    how = "had fewer batches, and left the loop" if rank.has_no_more_batches else "left the loop early,"
    return f"{how} after step {rank.summary.steps.last or 0:,}"


def _behind(moving: list[Standing], waiting: list[Standing]) -> Finding | None:
    """To wait for a rank that evaluates or saves is no stall. If that one hangs, it says so itself in time."""
    rank = moving[0].summary
    if rank.last.stage != "train" or rank.last.phase == "save" or moving[0].has_no_more_batches:
        return None
    seen = "gave its last sign of life" if rank.status_doubt else "was last seen"
    return _blame(moving[:1], f"{seen} {_last_place(rank)}", waiting, _READ_ITS_LOG)


def _odd_ones_out(stalled: list[tuple[Standing, Stall]]) -> Finding:
    """On a GPU a collective returns at once, and the wait shows on some later line. So the hindmost is blamed."""
    groups: defaultdict[object, list[tuple[Standing, Stall]]] = defaultdict(list)
    for rank, stall in stalled:
        groups[rank.collective, stuck_line(stall), stall.step].append((rank, stall))

    def blame_first(group: list[tuple[Standing, Stall]]) -> tuple[int, ...]:
        rank, stall = group[0]
        return rank.collective is not None, stall.step, stall.phase != "data", len(group)

    group = min(groups.values(), key=blame_first)
    (first, stall), odd = group[0], [rank for rank, _ in group]
    numbers = {rank.summary.rank for rank in odd}
    others = [rank for rank, _ in stalled if rank.summary.rank not in numbers]
    verb, line = "is" if len(odd) == 1 else "are", describe_line(stall)
    if first.collective:
        what = f"{verb} in {first.collective}{line and ','}{line} {_place(stall)}"
        return _blame(odd, what, others, _SAME_COLLECTIVES, stall)
    return _blame(odd, f"{verb} stuck{line} {_place(stall)}", others, _LOOK_THERE, stall)


def _blame(
    culprits: list[Standing], what: str, others: list[Standing], remedy: Remedy, own: Stall | None = None
) -> Finding:
    witness = culprits[0] if own else others[0]
    stall = witness.stall
    sentences = [f"{_named(culprits)} {what}{_the_others(others, len(culprits))}."]
    if stall:
        sentences += [f"Nothing has moved for {_duration(stall, witness.summary)}.", _ending(witness.summary)]
    if own:
        sentences += describe_threads(own)
    blamed = culprits[0].summary.rank if others or len(culprits) == 1 else None
    return _found(stall, _severity(witness.summary), sentences, remedy, blamed, waiting_ranks=len(others))


def _named(ranks: list[Standing]) -> str:
    numbers = sorted(rank.summary.rank for rank in ranks)
    more = f" and {len(numbers) - _MOST_NAMED:,} more" if len(numbers) > _MOST_NAMED else ""
    return f"Rank{'s' if numbers[1:] else ''} {', '.join(map(str, numbers[:_MOST_NAMED]))}{more}"


def _the_others(others: list[Standing], culprits: int) -> str:
    if not others:
        return ""
    who = f"rank {others[0].summary.rank}" if len(others) == 1 else f"the other {len(others):,}"
    whom = "it" if culprits == 1 else "them"
    if not others[0].stall:
        return f"; {who} lost {whom} {_last_place(others[0].summary)}"
    places = [rank.collective for rank in others if rank.collective]
    where = f" in {max(sorted(set(places)), key=places.count)}" if places else describe_line(others[0].stall)
    return f"; {who} wait{'s' if len(others) == 1 else ''} for {whom}{where}"


def _ended(ranks: Sequence[Standing]) -> Finding | None:
    """Ranks that only waited, for one that had no stall, waited for its evaluation or its save."""
    past = [(rank, rank.longest_ended) for rank in ranks if rank.longest_ended]
    stuck = [(rank, stall) for rank, stall in past if not (rank.is_one_of_several and collective_of(stall))]
    if not stuck and len(past) < len(ranks):
        return None
    rank, stall = max(stuck or past, key=lambda each: each[1].at - each[1].since)
    line, waited = describe_line(stall), "" if stuck else f", waiting in {collective_of(stall)}"
    sentences = [
        f"Nothing moved for {format_duration(stall.at - stall.since)} {_place(stall)}{line and ','}{line}{waited}.",
        "The run then went on, and its times include the wait.",
        f"It stalled {count_of(rank.ended, 'time')}, for {format_duration(rank.time_ended)}." if rank.ended > 1 else "",
    ]
    blamed = rank.summary.rank if rank.is_one_of_several and stuck else None
    return _found(stall, "info", [*sentences, *describe_threads(stall)], _LOOK_THERE, blamed)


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
