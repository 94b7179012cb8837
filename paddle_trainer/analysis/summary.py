"""`summarize`: all that is known of a run, merged from its ranks' traces."""

import os
from collections.abc import Iterable
from typing import Any

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import (
    Figures,
    Finding,
    Headroom,
    HighestPeak,
    LayerFigures,
    Parts,
    PhaseSeconds,
    Place,
    RankSummary,
    SecondsApart,
    Stage,
    Status,
    Steps,
)
from paddle_trainer.analysis.findings import examine_rank, examine_run
from paddle_trainer.analysis.layers import layer_figures
from paddle_trainer.analysis.rank_summary import summarize_rank
from paddle_trainer.analysis.ranks import Rank, failure_order, first_to_fail
from paddle_trainer.trace.errors import TraceError
from paddle_trainer.trace.lines import Advance
from paddle_trainer.trace.reader import Trace, find_run, read_chunks
from paddle_trainer.trace.records import Model

_MOST_RANKS = 1_000_000


class Settings(Figures, kw_only=True, frozen=True):
    started_ns: int  # since the epoch
    device: str
    device_name: str | None
    software: dict[str, str]
    model: Model
    arguments: dict[str, Any]


class Summary(Figures, kw_only=True, frozen=True):
    """From `status` to `last` it describes the rank that failed first, and from `peak` on the one with the highest."""

    run: str
    status: Status
    status_doubt: str | None
    error: str | None
    last: Place
    peak: HighestPeak
    breakdown: Parts | None
    time: PhaseSeconds | None
    time_apart: SecondsApart
    steps: Steps
    stages: dict[str, Stage]
    headroom: list[Headroom]
    settings: Settings
    sources: dict[str, str]
    notes: dict[str, str]  # why figures are missing, by topic
    layer_step: int | None
    layers: list[LayerFigures]  # in the model's order
    findings: list[Finding]  # the gravest first
    world_size: int
    peak_rank: int
    first_failed_rank: int | None
    missing_ranks: list[int]
    ranks: list[RankSummary]


def summarize(path: str | os.PathLike[str]) -> Summary:
    """Summarize one trace file, or every rank of a folder's latest run. Raises `TraceError`."""
    return summarize_traces(find_run(path))


def summarize_traces(traces: Iterable[Trace], advance: Advance = lambda size: None) -> Summary:
    """`advance` is told the bytes read, for a progress bar."""
    return merge(read_digest(trace, advance) for trace in traces)


def read_digest(trace: Trace, advance: Advance = lambda size: None) -> Digest:
    if trace.header is None:
        raise TraceError(f"{trace.path}, line 1: the file ends inside its header, so it holds nothing of the run")
    if trace.header.world_size > _MOST_RANKS:
        raise TraceError(f"{trace.path}, line 1: the header is damaged (it claims over {_MOST_RANKS:,} ranks)")
    digest = Digest(trace.header)
    for chunk in read_chunks(trace, advance):
        digest.extend(chunk)
    digest.settle()
    return digest


def merge(digests: Iterable[Digest]) -> Summary:
    """Only two digests are alive at a time: the one being read, and that of the highest peak so far."""
    ranks: list[Rank] = []
    worst: tuple[RankSummary, Digest] | None = None
    for digest in digests:
        figures = summarize_rank(digest)
        ranks.append(Rank(figures, examine_rank(digest, figures), digest.steps.steady, failure_order(digest)))
        if worst is None or _height(figures) > _height(worst[0]):
            worst = figures, digest
    if worst is None:
        raise TraceError("There is no trace to summarize")
    return _assemble(ranks, *worst)


def _height(rank: RankSummary) -> tuple[int, int]:
    return rank.peak.tensor_bytes or 0, 0 if rank.peak.tensor_bytes else rank.peak.rss_bytes or 0


def _assemble(ranks: list[Rank], worst: RankSummary, digest: Digest) -> Summary:
    header, failed = digest.header, first_to_fail(ranks)
    summaries = [rank.summary for rank in ranks]
    ending = failed.summary if failed else next((rank for rank in summaries if rank.status == "running"), worst)
    return Summary(
        run=header.run,
        status=ending.status,
        status_doubt=ending.status_doubt,
        error=ending.error,
        last=ending.last,
        peak=worst.peak,
        breakdown=worst.breakdown,
        time=worst.time,
        time_apart=worst.time_apart,
        steps=worst.steps,
        stages=worst.stages,
        headroom=worst.headroom,
        settings=Settings(
            started_ns=header.started,
            device=header.device,
            device_name=header.device_name,
            software=header.software,
            model=header.model,
            arguments=header.arguments,
        ),
        sources=header.sources,
        notes=dict(digest.notes),
        layer_step=next((layer.step for layer in digest.layers.values()), None),
        layers=list(map(layer_figures, digest.layers.values())),
        findings=examine_run(ranks, digest, worst.rank, ending.rank),
        world_size=header.world_size,
        peak_rank=worst.rank,
        first_failed_rank=failed.summary.rank if failed else None,
        missing_ranks=sorted(set(range(header.world_size)) - {rank.rank for rank in summaries}),
        ranks=summaries,
    )
