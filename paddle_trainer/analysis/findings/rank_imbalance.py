"""One rank needs much more memory than the others, and so sets the limit for all."""

from collections.abc import Iterator
from statistics import median

from msgspec.structs import asdict

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.findings.remedies import BATCH_PARTS, FIND_HOLDER
from paddle_trainer.analysis.ranks import Rank
from paddle_trainer.analysis.wording import describe_shape
from paddle_trainer.units import KIB, format_bytes

_LEAST_RATIO = 1.3
_LEAST_EXCESS = 256 * KIB
_LONG_BATCHES = "Cap the rows' length, or spread long rows over the ranks. micro_batch_size lowers every rank's peak."
_UNEVEN_STATE = "The model or its optimizer state is split unevenly: move layers off that rank, or shard them finer."


def check(ranks: list[Rank], digest: Digest) -> Iterator[Finding]:
    # A rank that never finished a step has no optimizer state yet.
    measured = [rank.summary for rank in ranks if rank.summary.breakdown and rank.summary.steps.count]
    if len(measured) < 2:
        return
    *others, worst = sorted(measured, key=lambda rank: rank.peak.tensor_bytes or 0)
    peak, usual = worst.peak.tensor_bytes or 0, round(median(rank.peak.tensor_bytes or 0 for rank in others))
    if worst.breakdown is None or peak < max(_LEAST_RATIO * usual, usual + _LEAST_EXCESS):
        return
    excess = {
        part: size - median(getattr(rank.breakdown, part) for rank in others)
        for part, size in asdict(worst.breakdown).items()
    }
    part = max(excess, key=excess.__getitem__)
    batch = f", with a batch of {describe_shape(worst.peak.batch_shape)}" if worst.peak.batch_shape else ""
    yield Finding(
        id="rank_imbalance",
        severity="warning",
        message=f"Rank {worst.rank} peaked at {format_bytes(peak)}{batch}, and the others at {format_bytes(usual)}. "
        f"It differs most in the part {part}: {format_bytes(excess[part])} more.",
        advice=_LONG_BATCHES if part in BATCH_PARTS else FIND_HOLDER if part == "other" else _UNEVEN_STATE,
        rank=worst.rank,
        evidence={"part": part, "tensor_bytes": peak, "others_bytes": usual},
    )
