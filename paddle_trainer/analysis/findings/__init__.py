"""What went wrong and what to change. Each rule is one function, and docs/findings.md gives its thresholds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.findings.between_ranks import Rank, rank_imbalance, straggler
from paddle_trainer.analysis.findings.growth import memory_growth
from paddle_trainer.analysis.findings.own_loops import reworded
from paddle_trainer.analysis.findings.post_mortems import killed, out_of_memory
from paddle_trainer.analysis.findings.pressure import (
    dominant_part,
    eval_accumulation,
    fragmentation,
    idle_switch,
    near_limit,
)
from paddle_trainer.analysis.findings.remedies import with_our_arguments, with_remedies
from paddle_trainer.analysis.findings.slowdowns import slowdown
from paddle_trainer.analysis.findings.waste import input_bound, padding_waste, slow_callback
from paddle_trainer.analysis.wording import count_of

Rule = Callable[[Digest, RankSummary], Iterator[Finding]]

POST_MORTEMS: tuple[Rule, ...] = (out_of_memory, killed)
_ALL = (
    *POST_MORTEMS,
    memory_growth,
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
_ONLY_IF_SHORT = ("find_holder", "smaller_model")
_SEVERITIES = ("error", "warning", "info")


def examine_rank(digest: Digest, rank: RankSummary, rules: Iterable[Rule] = _ALL) -> list[Finding]:
    findings = [reworded(finding, digest, rank) for rule in rules for finding in rule(digest, rank)]
    if not any(finding.id == "memory_growth" for finding in findings):
        findings = list(map(_in_proportion, findings))
    return [with_our_arguments(finding, digest) for finding in findings]


def _in_proportion(finding: Finding) -> Finding:
    """Every run has a largest part. That is no reason to hunt for a leak, or to give up the model."""
    if finding.severity != "info":
        return finding
    return with_remedies(finding, (remedy for remedy in finding.remedies if remedy.id not in _ONLY_IF_SHORT))


def kind_of(finding: Finding) -> tuple[object, ...]:
    """Findings of one kind differ only in their figures."""
    return finding.id, *map(finding.evidence.get, ("memory", "stage", "switch"))


def examine_run(
    ranks: list[Rank], digest: Digest, peak_rank: int, ending_rank: int, stall: list[Finding]
) -> list[Finding]:
    """Each kind of finding once, the gravest first. `digest` is any rank's, for the settings that all share."""
    if digest.header.world_size == 1:
        findings = ranks[0].findings
    else:
        telling_first = sorted(ranks, key=lambda r: (r.summary.rank != ending_rank, r.summary.rank != peak_rank))
        between = (*straggler(ranks, digest), *rank_imbalance(ranks, digest))
        findings = [
            *_once_for_all(telling_first, peak_rank),
            *(reworded(finding, digest, ranks[0].summary) for finding in between),
        ]
    return sorted([*stall, *findings], key=_gravity)


def _gravity(finding: Finding) -> int:
    return _SEVERITIES.index(finding.severity)


def _once_for_all(ranks: list[Rank], peak_rank: int) -> Iterator[Finding]:
    kinds: defaultdict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for rank in ranks:
        for finding in rank.findings:
            is_a_consequence = finding.id == "killed" and rank.standing.has_lost_a_peer and rank is not ranks[0]
            if not (is_a_consequence or _is_beside_the_point(finding, rank.summary.rank, peak_rank, ranks[0])):
                kinds[kind_of(finding)].append(replace(finding, rank=rank.summary.rank))
    for alike in kinds.values():
        gravest = min(alike, key=_gravity)
        more = f" Likewise on {count_of(len(alike) - 1, 'other rank')}." if len(alike) > 1 else ""
        lost = [rank for rank in ranks if rank.standing.has_lost_a_peer and rank.summary.rank != gravest.rank]
        if lost and gravest.id in ("killed", "out_of_memory") and not ranks[0].standing.has_lost_a_peer:
            more += f" {count_of(len(lost), 'other rank')} then lost it in a collective."
        yield replace(gravest, message=gravest.message + more)


def _is_beside_the_point(finding: Finding, rank: int, peak_rank: int, first_to_end: Rank) -> bool:
    if finding.id == "dominant_part":
        return rank != peak_rank or first_to_end.summary.status == "out_of_memory"
    # Once a rank has raised, the launcher kills the rest.
    return finding.id == "killed" and rank != first_to_end.summary.rank and first_to_end.summary.error is not None
