"""What fills memory, and how little of it was left."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest, expected_bytes
from paddle_trainer.analysis.figures import (
    DEVICE,
    Finding,
    Headroom,
    RankSummary,
    Remedy,
    ceiling,
    headroom_under,
    is_tight,
    tightest,
)
from paddle_trainer.analysis.findings.remedies import (
    BATCH_PARTS,
    REDUCE_LOGITS,
    Settings,
    can_split,
    found,
    largest_part,
    recompute_all,
    setting,
    shrink_peak,
)
from paddle_trainer.analysis.findings.savings import Savings
from paddle_trainer.analysis.wording import count_of, describe_logits, describe_room, stage_name
from paddle_trainer.trace.records import Limit, Predictions
from paddle_trainer.units import MIB, format_bytes

_PART_NAMES = {"optimizer": "optimizer state", "other": "other tensors that the program holds"}
_FAR_ABOVE, _SHARE_OF_DEVICE = 1.5, 0.3
_VERY_FAR_ABOVE, _LARGE_CACHE = 3, 128 * MIB  # worth a mention even with room to spare
_COPIES_OF_PILE = 2  # each batch is added by copying the whole pile
_LEAST_PILE = 64 * MIB
_MORE_MEMORY = Remedy(id="more_memory", text="Give the job more memory, or keep less data in the process.")


def dominant_part(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """The largest part of the peak, and what would shrink it."""
    peak = rank.peak
    # The peak of a pass that ran out of memory is unfinished, and that finding has the advice.
    if not (rank.breakdown and peak.tensor_bytes and peak.stage) or rank.status == "out_of_memory":
        return
    part, size = largest_part(rank.breakdown)
    name = _PART_NAMES.get(part, part)
    message = f"The largest part of the peak is {name}: {format_bytes(size)}, {size / peak.tensor_bytes:.0%}."
    logits = Savings(digest, peak, rank.breakdown).logits if part in BATCH_PARTS and peak.stage == "train" else 0
    if logits and peak.batch_shape:
        message += f" {describe_logits(peak.batch_shape, digest.header.model.words, logits)}"
    yield found(
        "dominant_part", "info", message, shrink_peak(digest, rank), part=part, bytes=size, logits_bytes=logits or None
    )


def near_limit(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Little headroom on the device or the host."""
    if rank.status == "out_of_memory":
        return
    device = next((room for room in rank.headroom if room.kind == DEVICE), None)
    if device and rank.peak.tensor_bytes:
        # The allocator gives its cache back when it runs short, so only tensors count.
        limit = Limit(kind=DEVICE, bytes=device.limit_bytes, taken=device.taken_bytes)
        if is_tight(room := headroom_under(limit, rank.peak.tensor_bytes)):
            yield _little_room(digest, room, "Tensors", shrink_peak(digest, rank))
    if host := next((room for room in rank.headroom if room.kind != DEVICE and is_tight(room)), None):
        yield _little_room(digest, host, "Resident memory", relieve_host(digest, rank))


def _little_room(digest: Digest, room: Headroom, subject: str, remedies: list[Remedy]) -> Finding:
    recovers = digest.argument("auto_micro_batch") and digest.layout.recovers_from_oom
    intended = room.kind == DEVICE and (recovers or "memory_budget" in digest.header.arguments)
    besides = f" Another {format_bytes(room.taken_bytes)} counted against it." if room.taken_bytes > 0 else ""
    return found(
        "near_limit",
        "info" if intended else "warning",
        f"{subject} reached {format_bytes(room.own_bytes)}, leaving {describe_room(room)}.{besides}",
        remedies,
        memory="device" if room.kind == DEVICE else "host",
        free_bytes=room.free_bytes,
        limit_bytes=room.limit_bytes,
    )


def relieve_host(digest: Digest, rank: RankSummary) -> list[Remedy]:
    """Tensors and workers get advice only where they hold a fair share, and the larger of the two goes first."""
    tensors = rank.peak.tensor_bytes or 0 if rank.device == "cpu" else 0
    holders = [(tensors, shrink_peak(digest, rank))] if tensors else []
    if workers := digest.workers:
        fewer = setting({"dataloader_num_workers": workers // 2}, "makes fewer copies of the data")
        holders.append((rank.peak.workers_bytes or 0, [fewer]))
    holders.sort(key=lambda holder: -holder[0])
    fair_share = (rank.peak.rss_bytes or 0) / 10
    return [*(remedy for held, remedies in holders if held > fair_share for remedy in remedies), _MORE_MEMORY]


def fragmentation(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """The device's allocator holds far more than the tensors need, or had to retry."""
    reserved, tensors = rank.peak.reserved_bytes, rank.peak.tensor_bytes
    if not reserved or not tensors:
        return
    # A pass that runs out of memory always retries first, and leaves its blocks in the cache.
    if rank.status == "out_of_memory" or digest.choices:
        return
    retries = rank.steps.allocator_retries
    most = ceiling(digest.room.limits, on_device=True)
    cache = reserved - tensors
    crowds = most is not None and reserved > _FAR_ABOVE * tensors and cache > _SHARE_OF_DEVICE * most
    if not (retries or crowds or (reserved > _VERY_FAR_ABOVE * tensors and cache > _LARGE_CACHE)):
        return
    retried = f" It ran short, released its cache and retried at least {count_of(retries, 'time')}." if retries else ""
    yield found(
        "fragmentation",
        "warning" if retries or crowds else "info",
        f"The allocator reserved {format_bytes(reserved)} for at most {format_bytes(tensors)} of tensors.{retried}",
        [*_fewer_lengths(digest, rank), *shrink_peak(digest, rank)[:1]],  # a lesser one leaves the cache as large
        reserved_bytes=reserved,
        tensor_bytes=tensors,
        retries=retries,
    )


def _fewer_lengths(digest: Digest, rank: RankSummary) -> Iterator[Remedy]:
    if digest.steps.has_many_lengths and (shape := rank.peak.batch_shape):
        half = (shape[-1] + 1) // 2
        text = f"pad_to_multiple_of={half} in the collator leaves two lengths, so that blocks are used again."
        yield Remedy(id="pad_to_multiple", text=text)


def eval_accumulation(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Predictions pile up in evaluation."""
    for pile in digest.predictions.values():
        on_device = not pile.on_host and digest.header.device != "cpu"
        peak, room = _COPIES_OF_PILE * expected_bytes(pile), _room_for(digest, pile, on_device=on_device)
        too_small = room if room and peak > room.free_bytes else None
        if peak >= max(_LEAST_PILE, digest.header.model.parameter_bytes / 2) or (too_small and peak >= MIB):
            yield _pile_up(pile, too_small, on_device=on_device)


def _room_for(digest: Digest, pile: Predictions, *, on_device: bool) -> Headroom | None:
    limit, own = tightest(digest.room.limits, on_device=on_device), pile.tensors if on_device else pile.rss
    return headroom_under(limit, max(own - pile.rows * pile.row_bytes, 0)) if limit and own else None


def _pile_up(pile: Predictions, too_small: Headroom | None, *, on_device: bool) -> Finding:
    size, memory = expected_bytes(pile), "device" if on_device else "host"
    rows = count_of(max(pile.total_rows or 0, pile.rows), "sample") + ("" if pile.total_rows else " so far")
    message = (
        f"Predictions pile up in {memory} memory during {stage_name(pile.stage)}: {format_bytes(size)} for {rows}, "
        f"and {format_bytes(_COPIES_OF_PILE * size)} at the peak, or more if later samples are longer."
    )
    if too_small:
        message += f" That does not fit: there is {describe_room(too_small)}."
    if pile.on_host:
        message += " eval_accumulation_steps only moves them there."
    to_host = [setting({"eval_accumulation_steps": 1}, "moves them to host memory instead")] if on_device else []
    return found(
        "eval_accumulation",
        "error" if too_small else "warning",
        message,
        [REDUCE_LOGITS, *to_host],
        memory=memory,
        stage=pile.stage,
        bytes=size,
        peak_bytes=_COPIES_OF_PILE * size,
    )


def idle_switch(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """A setting that should save memory, and did nothing."""
    for switch, reason, instead in _idle_switches(digest):
        remedy = setting(instead, "does work on this model") if instead else Remedy(id="drop", text="Leave it out.")
        yield found("idle_switch", "warning", f"{switch} did nothing: {reason}.", [remedy], switch=switch)


def _idle_switches(digest: Digest) -> Iterator[tuple[str, str, Settings]]:
    """Each with the reason, and the settings that would do its job."""
    config, root = digest.header.model.config, digest.layers.get("")
    granularity = config.get("recompute_granularity")
    asked = (
        granularity
        if "paddleformers" in digest.header.software
        else digest.argument("recompute") or config.get("recompute")
    )
    can_be_seen = root and root.shape and granularity in (None, "full", "full_attn")  # finer ones rerun no whole layer
    if asked and can_be_seen and not any(layer.reruns for layer in digest.layers.values()):
        yield "recompute", "backward ran no layer again", recompute_all(digest)
    size, rows = digest.argument("micro_batch_size"), digest.argument("per_device_train_batch_size")
    evaluated = digest.argument("per_device_eval_batch_size") if digest.peaks.keys() & {"eval", "test"} else 0
    first = digest.steps.first
    if first and first.shape and size > max(rows, evaluated, first.shape[0]) and not digest.choices:
        yield (
            "micro_batch_size",
            f"a batch has only {count_of(rows, 'sample')}",
            {"micro_batch_size": rows // 2} if rows > 1 and can_split(digest) else {},
        )
    if config.get("use_flash_attention") and digest.header.device == "cpu" and digest.steps.count:
        yield "use_flash_attention", "a CPU has no such kernel, and keeps the attention scores", {}
