"""The device's allocator holds far more than the tensors need, or had to retry."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.headroom import ceiling
from paddle_trainer.analysis.wording import count_of
from paddle_trainer.units import MIB, format_bytes

_FAR_ABOVE, _SHARE_OF_DEVICE = 1.5, 0.3
_VERY_FAR_ABOVE, _LARGE_CACHE = 3, 128 * MIB  # worth a mention even with room to spare


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    reserved, tensors = rank.peak.reserved_bytes, rank.peak.tensor_bytes
    if not reserved or not tensors:
        return
    # A pass that runs out of memory always retries first, and leaves its blocks in the cache.
    if rank.status == "out_of_memory" or digest.micro_batches:
        return
    retries = rank.steps.allocator_retries
    most = ceiling(digest.room.limits, on_device=True)
    cache = reserved - tensors
    crowds = most is not None and reserved > _FAR_ABOVE * tensors and cache > _SHARE_OF_DEVICE * most
    if not (retries or crowds or (reserved > _VERY_FAR_ABOVE * tensors and cache > _LARGE_CACHE)):
        return
    retried = f" It ran short, released its cache and retried at least {count_of(retries, 'time')}." if retries else ""
    yield Finding(
        id="fragmentation",
        severity="warning" if retries or crowds else "info",
        message=f"The allocator reserved {format_bytes(reserved)} for at most {format_bytes(tensors)} of tensors."
        + retried,
        advice="Blocks are reused when shapes repeat: pad to a few fixed lengths (the collator's pad_to_multiple_of), "
        "or start with the longest batch. A lower micro_batch_size leaves the allocator more room.",
        evidence={"reserved_bytes": reserved, "tensor_bytes": tensors, "retries": retries},
    )
