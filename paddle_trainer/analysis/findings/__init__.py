"""Finds what went wrong and what to change. Each rule is one function, and docs/findings.md gives its thresholds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.findings.between_ranks import rank_imbalance, straggler
from paddle_trainer.analysis.findings.call_caches import cached_memory
from paddle_trainer.analysis.findings.call_growth import growth_in_calls
from paddle_trainer.analysis.findings.call_peaks import in_terms_of_calls, out_of_memory_in_a_call, unusual_call
from paddle_trainer.analysis.findings.diagnosis import Diagnosis, word_finding
from paddle_trainer.analysis.findings.growth import memory_growth
from paddle_trainer.analysis.findings.kills import killed
from paddle_trainer.analysis.findings.oom import out_of_memory
from paddle_trainer.analysis.findings.pressure import (
    dominant_part,
    eval_accumulation,
    fragmentation,
    idle_switch,
    near_limit,
)
from paddle_trainer.analysis.findings.refusals import refused
from paddle_trainer.analysis.findings.slowdowns import slowdown
from paddle_trainer.analysis.findings.waste import input_bound, padding_waste, slow_callback
from paddle_trainer.analysis.ranks import RankState
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.programs import kind_of_program

Rule = Callable[[Digest, RankSummary], Iterator[Diagnosis]]

POST_MORTEMS: tuple[Rule, ...] = (out_of_memory, out_of_memory_in_a_call, killed)
_RULES = (
    refused,  # the log has it already, as the error itself
    *POST_MORTEMS,
    memory_growth,
    growth_in_calls,
    cached_memory,
    unusual_call,
    eval_accumulation,
    near_limit,
    slowdown,
    idle_switch,
    fragmentation,
    input_bound,
    slow_callback,
    padding_waste,
    dominant_part,
)
_DRASTIC_ADVICE = ("find_holder", "smaller_model")
_SEVERITIES = ("error", "warning", "info")


def diagnose_rank(digest: Digest, rank: RankSummary, rules: Iterable[Rule] = _RULES) -> list[Diagnosis]:
    """Apply the rules to one rank."""
    diagnoses = [diagnosis for rule in rules for diagnosis in rule(digest, rank)]
    if digest.service:
        diagnoses = in_terms_of_calls(digest, rank, diagnoses)
    if any(diagnosis.id == "memory_growth" for diagnosis in diagnoses):
        return diagnoses
    return [_in_proportion(diagnosis) for diagnosis in diagnoses]


def examine_rank(digest: Digest, rank: RankSummary, rules: Iterable[Rule]) -> list[Finding]:
    """Apply some rules to one rank, and put what they find into words."""
    diagnoses = diagnose_rank(digest, rank, rules)
    return [word_finding(diagnosis, kind_of_program(digest.header)) for diagnosis in diagnoses]


def _in_proportion(diagnosis: Diagnosis) -> Diagnosis:
    """Drop drastic advice from a mere note. Every run has a largest part, which is no reason to hunt for a leak."""
    if diagnosis.severity != "info":
        return diagnosis
    return replace(diagnosis, advice=[advice for advice in diagnosis.advice if advice.kind not in _DRASTIC_ADVICE])


def kind_of(finding: Finding | Diagnosis) -> tuple[object, ...]:
    """Return what is the same in findings that differ only in their figures."""
    is_cache = finding.evidence.get("cause") in ("shape_cache", "allocator")
    return (
        finding.id,
        is_cache and finding.evidence["cause"],
        *map(finding.evidence.get, ("memory", "stage", "switch", "predictor")),
    )


def gravity(diagnosis: Diagnosis) -> int:
    """Return a key that sorts the gravest first."""
    return _SEVERITIES.index(diagnosis.severity)


def diagnose_run(
    ranks: list[RankState], by_rank: dict[int, list[Diagnosis]], digest: Digest, ending_rank: int
) -> list[Diagnosis]:
    """Give each kind of diagnosis once for all ranks, and add what shows only between them.

    `digest` is that of the rank with the highest peak. The run's status is that of `ending_rank`.
    """
    peak_rank = digest.header.rank
    if digest.header.world_size == 1:
        return by_rank[peak_rank]
    ordered = sorted(ranks, key=lambda rank: (rank.number != ending_rank, rank.number != peak_rank))
    ending = ordered[0]
    kinds: defaultdict[tuple[object, ...], list[Diagnosis]] = defaultdict(list)
    for rank in ordered:
        for diagnosis in by_rank[rank.number]:
            if _concerns_the_run(diagnosis, rank, ending, peak_rank):
                kinds[kind_of(diagnosis)].append(replace(diagnosis, rank=rank.number))
    shared = [_once_for_all(alike, ranks, ending) for alike in kinds.values()]
    return [*shared, *straggler(ranks, digest), *rank_imbalance(ranks, digest)]


def _concerns_the_run(diagnosis: Diagnosis, rank: RankState, ending: RankState, peak_rank: int) -> bool:
    if diagnosis.id == "dominant_part":
        return rank.number == peak_rank and ending.summary.status != "out_of_memory"
    if diagnosis.id == "killed" and rank is not ending:
        # Once a rank has raised, the launcher kills the rest.
        return not rank.has_lost_a_peer and ending.summary.error is None
    return True


def _once_for_all(alike: list[Diagnosis], ranks: list[RankState], ending: RankState) -> Diagnosis:
    gravest = min(alike, key=gravity)
    sentences = list(gravest.sentences)
    if len(alike) > 1:
        sentences.append(Message("likewise", count=len(alike) - 1))
    lost = [rank for rank in ranks if rank.has_lost_a_peer and rank.number != gravest.rank]
    if lost and gravest.id in ("killed", "out_of_memory") and not ending.has_lost_a_peer:
        sentences.append(Message("peers_lost_it", count=len(lost)))
    return replace(gravest, sentences=sentences)
