"""The largest part of the peak, and what would shrink it."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.findings.remedies import largest_part, shrink
from paddle_trainer.units import format_bytes

_NAMES = {"optimizer": "optimizer state", "other": "tensors that nothing explains"}


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    peak = rank.peak
    # The peak of a pass that ran out of memory is unfinished, and that finding has the advice.
    if not (rank.breakdown and peak.tensor_bytes and peak.stage) or rank.status == "out_of_memory":
        return
    part, size = largest_part(rank.breakdown)
    yield Finding(
        id="dominant_part",
        severity="info",
        message=f"The largest part of the peak is {_NAMES.get(part, part)}: {format_bytes(size)}, "
        f"{size / peak.tensor_bytes:.0%}.",
        advice=shrink(digest, part, rank.breakdown, peak.stage, peak.batch_shape),
        evidence={"part": part, "bytes": size},
    )
