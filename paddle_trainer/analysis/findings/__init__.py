"""What went wrong and what to change. Each rule is one module, and docs/findings.md gives its thresholds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.findings import (
    dominant_part,
    eval_accumulation,
    fragmentation,
    input_bound,
    killed,
    memory_growth,
    near_limit,
    out_of_memory,
    padding_waste,
    rank_imbalance,
    straggler,
)
from paddle_trainer.analysis.ranks import Rank
from paddle_trainer.analysis.wording import count_of

Rule = Callable[[Digest, RankSummary], Iterator[Finding]]

POST_MORTEMS: tuple[Rule, ...] = (out_of_memory.check, killed.check)
URGENT: tuple[Rule, ...] = (memory_growth.check, eval_accumulation.check, near_limit.check)
_ALL = (*POST_MORTEMS, *URGENT, fragmentation.check, input_bound.check, padding_waste.check, dominant_part.check)
_SEVERITIES = ("error", "warning", "info")


def examine_rank(digest: Digest, rank: RankSummary, rules: Iterable[Rule] = _ALL) -> list[Finding]:
    return [finding for rule in rules for finding in rule(digest, rank)]


def kind_of(finding: Finding) -> tuple[object, ...]:
    """Findings of one kind differ only in their figures."""
    return finding.id, finding.evidence.get("memory"), finding.evidence.get("stage")


def examine_run(ranks: list[Rank], digest: Digest, peak_rank: int, ending_rank: int) -> list[Finding]:
    """Each kind of finding once, the gravest first. `digest` is any rank's, for the settings that all share."""
    if digest.header.world_size == 1:
        findings = ranks[0].findings
    else:
        telling_first = sorted(ranks, key=lambda r: (r.summary.rank != ending_rank, r.summary.rank != peak_rank))
        findings = [
            *_once_for_all(telling_first, peak_rank),
            *straggler.check(ranks, digest),
            *rank_imbalance.check(ranks, digest),
        ]
    return sorted(findings, key=_gravity)


def _gravity(finding: Finding) -> int:
    return _SEVERITIES.index(finding.severity)


def _once_for_all(ranks: list[Rank], peak_rank: int) -> Iterator[Finding]:
    kinds: defaultdict[tuple[object, ...], list[Finding]] = defaultdict(list)
    for rank in ranks:
        for finding in rank.findings:
            if not _is_beside_the_point(finding, rank.summary.rank, peak_rank, ranks[0]):
                kinds[kind_of(finding)].append(replace(finding, rank=rank.summary.rank))
    for alike in kinds.values():
        gravest = min(alike, key=_gravity)
        more = f" Likewise on {count_of(len(alike) - 1, 'other rank')}." if len(alike) > 1 else ""
        yield replace(gravest, message=gravest.message + more)


def _is_beside_the_point(finding: Finding, rank: int, peak_rank: int, first_to_end: Rank) -> bool:
    if finding.id == "dominant_part":
        return rank != peak_rank or first_to_end.summary.status == "out_of_memory"
    # Once a rank has raised, the launcher kills the rest.
    return finding.id == "killed" and rank != first_to_end.summary.rank and first_to_end.summary.error is not None
