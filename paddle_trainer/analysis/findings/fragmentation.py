"""The device's allocator holds far more than the tensors need, or had to retry."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.headroom import tightest
from paddle_trainer.analysis.wording import count_of
from paddle_trainer.units import MIB, format_bytes

_FAR_ABOVE = 1.5
_LEAST_EXCESS = 16 * MIB


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    reserved, tensors = rank.peak.reserved_bytes, rank.peak.tensor_bytes
    if not reserved or not tensors:
        return
    # The allocator always retries before it gives up, so that says nothing about fragments.
    ran_out = rank.status == "out_of_memory" or digest.micro_batch is not None
    retries = 0 if ran_out else rank.steps.allocator_retries
    limit = tightest(digest.room.limits, on_device=True)
    crowded = limit is not None and 2 * reserved > limit.bytes - limit.taken  # a cache with room to spare is free
    if not retries and not (crowded and reserved > max(_FAR_ABOVE * tensors, tensors + _LEAST_EXCESS)):
        return
    retried = f" It ran short, released its cache and retried at least {count_of(retries, 'time')}." if retries else ""
    yield Finding(
        id="fragmentation",
        severity="warning",
        message=f"The allocator reserved {format_bytes(reserved)} for at most {format_bytes(tensors)} of tensors."
        + retried,
        advice="Blocks are reused when shapes repeat: pad to a few fixed lengths (the collator's pad_to_multiple_of), "
        "or start with the longest batch. A lower micro_batch_size leaves the allocator more room.",
        evidence={"reserved_bytes": reserved, "tensor_bytes": tensors, "retries": retries},
    )
