"""Little headroom on the device or the host."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, Headroom, RankSummary
from paddle_trainer.analysis.findings.remedies import largest_part, shrink
from paddle_trainer.analysis.headroom import DEVICE, headroom_under
from paddle_trainer.analysis.wording import describe_room
from paddle_trainer.trace.records import Limit
from paddle_trainer.units import format_bytes

_LITTLE = 0.1


def is_tight(room: Headroom) -> bool:
    return room.free_bytes < _LITTLE * room.limit_bytes


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    if rank.status == "out_of_memory":
        return
    device = next((room for room in rank.headroom if room.kind == DEVICE), None)
    if device and rank.peak.tensor_bytes:
        # The allocator gives its cache back when it runs short, so only tensors count.
        limit = Limit(kind=DEVICE, bytes=device.limit_bytes, taken=device.taken_bytes)
        if is_tight(room := headroom_under(limit, rank.peak.tensor_bytes)):
            yield _finding(digest, room, "Tensors", _shrink_peak(digest, rank))
    if host := next((room for room in rank.headroom if room.kind != DEVICE and is_tight(room)), None):
        yield _finding(digest, host, "Resident memory", relieve_host(digest, rank))


def _finding(digest: Digest, room: Headroom, subject: str, advice: str) -> Finding:
    intended = room.kind == DEVICE and (
        digest.argument("auto_micro_batch") or "memory_budget" in digest.header.arguments
    )
    besides = f" Another {format_bytes(room.taken_bytes)} counted against it." if room.taken_bytes > 0 else ""
    return Finding(
        id="near_limit",
        severity="info" if intended else "warning",
        message=f"{subject} reached {format_bytes(room.own_bytes)}, leaving {describe_room(room)}.{besides}",
        advice=advice,
        evidence={
            "memory": "device" if room.kind == DEVICE else "host",
            "free_bytes": room.free_bytes,
            "limit_bytes": room.limit_bytes,
        },
    )


def _shrink_peak(digest: Digest, rank: RankSummary) -> str:
    if not (rank.breakdown and rank.peak.stage):
        return "Lower micro_batch_size or per_device_train_batch_size."
    return shrink(digest, largest_part(rank.breakdown)[0], rank.breakdown, rank.peak.stage, rank.peak.batch_shape)


def relieve_host(digest: Digest, rank: RankSummary) -> str:
    """Tensors and workers get advice only where they hold a fair share."""
    advice = ["Give the job more memory, or keep less data in the process."]
    fair_share = (rank.peak.rss_bytes or 0) / 10
    workers = digest.argument("dataloader_num_workers")
    if workers and (added := rank.peak.workers_bytes or 0) > fair_share:
        saving = format_bytes(added * (1 - workers // 2 / workers))
        advice.append(f"dataloader_num_workers={workers // 2} saves up to {saving}.")
    if rank.device == "cpu" and (rank.peak.tensor_bytes or 0) > fair_share:
        advice.append(_shrink_peak(digest, rank))
    return " ".join(advice)
