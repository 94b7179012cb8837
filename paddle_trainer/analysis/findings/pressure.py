"""Finds what fills memory, and how little of it was left."""

from collections.abc import Iterator
from dataclasses import replace

from paddle_trainer.analysis.digest import Digest, expected_bytes
from paddle_trainer.analysis.figures import BATCH_PARTS, DEVICE, Headroom, RankSummary, Severity, largest_part
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName, SettingValues
from paddle_trainer.analysis.findings.inputs import input_at_peak, input_evidence, input_sentence, with_input_advice
from paddle_trainer.analysis.findings.remedies import next_settings, shrink_peak
from paddle_trainer.analysis.findings.step_memory import traced_step_memory, traced_workload
from paddle_trainer.analysis.headroom import ceiling, headroom_under, tightest
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.phrases import room_phrase
from paddle_trainer.trace.records import Limit, Peak, Predictions
from paddle_trainer.units import MIB

_FAR_ABOVE, _SHARE_OF_DEVICE = 1.5, 0.3
_VERY_FAR_ABOVE, _LARGE_CACHE = 3, 128 * MIB  # worth a mention even with room to spare
_COPIES_OF_LOGITS = 2  # with their softmax, or that with its gradient
_COPIES_OF_PREDICTIONS = 2  # each batch is added by copying them all
_LEAST_PREDICTIONS = 64 * MIB
_FAIR_SHARE = 0.1  # of resident memory
_WITH_FULL_RECOMPUTE: SettingValues = {"recompute_method": "uniform", "recompute_num_layers": 1}  # in PaddleFormers


def dominant_part(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Name the largest part of the peak, and what would shrink it."""
    peak = digest.highest_peak()
    # The peak of a pass that ran out of memory is unfinished, and that finding has the advice.
    if not (peak and peak.bytes) or rank.status == "out_of_memory":
        return
    part = largest_part(peak.parts)
    size = getattr(peak.parts, part)
    unusual = input_at_peak(digest)
    sentences = [Message("dominant_part", part=part, size=size, share=size / peak.bytes), input_sentence(unusual)]
    logits = None
    if part in BATCH_PARTS and peak.stage == "train" and not digest.lever_value("loss_chunk_size"):
        logits = _dominant_logits(digest, peak)
    if logits:
        sentences.append(Message("logits", shape=peak.shape, words=digest.header.model.words, size=logits))
    evidence: EvidenceByName = {"part": part, "bytes": size, "logits_bytes": logits, **input_evidence(unusual)}
    advice = with_input_advice(digest, unusual, shrink_peak(digest, rank))
    yield Diagnosis("dominant_part", "info", sentences, advice, evidence)


def _dominant_logits(digest: Digest, peak: Peak) -> int | None:
    """Return the size of the logits, if they and their softmax are most of what the pass holds."""
    memory = traced_step_memory(digest, peak)
    are_kept = memory.body < peak.parts.activations
    if are_kept and memory.in_pass / 2 < _COPIES_OF_LOGITS * memory.logits < 2 * memory.in_pass:
        return round(memory.logits)
    return None


def near_limit(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find little headroom on the device or the host."""
    if rank.status == "out_of_memory":
        return
    device = next((room for room in rank.headroom if room.kind == DEVICE), None)
    if device:
        # The allocator gives its cache back when it runs short, so only tensors count.
        limit = Limit(kind=DEVICE, bytes=device.limit_bytes, taken=device.taken_bytes)
        room = headroom_under(limit, rank.peak.tensor_bytes)
        if room and room.is_tight:
            recovers = digest.argument("auto_micro_batch") and digest.layout.recovers_from_oom
            is_intended = recovers or "memory_budget" in digest.header.arguments
            advice = with_input_advice(digest, input_at_peak(digest), shrink_peak(digest, rank))
            yield _little_room("device", room, "info" if is_intended else "warning", advice)
    host = next((room for room in rank.headroom if room.kind != DEVICE and room.is_tight), None)
    if host:
        yield _little_room("host", host, "warning", relieve_host(digest, rank))


def _little_room(memory: str, room: Headroom, severity: Severity, advice: list[Advice]) -> Diagnosis:
    sentences = [Message(f"near_limit.{memory}", size=room.own_bytes, room=room_phrase(room))]
    if room.taken_bytes > 0:
        sentences.append(Message("near_limit.taken", size=room.taken_bytes))
    evidence: EvidenceByName = {"memory": memory, "free_bytes": room.free_bytes, "limit_bytes": room.limit_bytes}
    return Diagnosis("near_limit", severity, sentences, advice, evidence)


def relieve_host(digest: Digest, rank: RankSummary) -> list[Advice]:
    """Advise on tensors and on workers where they hold a fair share of resident memory, the larger first."""
    fair_share = _FAIR_SHARE * (rank.peak.rss_bytes or 0)
    tensors, workers = rank.peak.tensor_bytes or 0, rank.peak.workers_bytes or 0
    if rank.device != "cpu":
        tensors = 0
    advice = []
    # A loop that is killed in its first step has no peak on record.
    if tensors > fair_share or not digest.header.has_trainer:
        advice += shrink_peak(digest, rank)
    if digest.workers and workers > fair_share:
        position = 0 if workers > tensors else len(advice)
        advice.insert(position, Advice("fewer_workers", {"dataloader_num_workers": digest.workers // 2}))
    return [*advice, Advice("more_memory")]


def fragmentation(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find an allocator that holds far more than the tensors need, or had to retry."""
    reserved, tensors = rank.peak.reserved_bytes, rank.peak.tensor_bytes
    if not reserved or not tensors:
        return
    # A pass that runs out of memory always retries first, and leaves its blocks in the cache.
    if rank.status == "out_of_memory" or digest.choices:
        return
    retries, cache = rank.steps.allocator_retries, reserved - tensors
    most = ceiling(digest.room.limits, on_device=True)
    is_crowding = most is not None and reserved > _FAR_ABOVE * tensors and cache > _SHARE_OF_DEVICE * most
    severity: Severity
    if retries or is_crowding:
        severity = "warning"
    elif reserved > _VERY_FAR_ABOVE * tensors and cache > _LARGE_CACHE:
        severity = "info"
    else:
        return
    sentences = [Message("fragmentation", reserved=reserved, tensors=tensors)]
    if retries:
        sentences.append(Message("fragmentation.retries", count=retries))
    advice = shrink_peak(digest, rank)[:1]  # a lesser one leaves the cache as large
    if digest.steps.has_many_lengths and rank.peak.batch_shape:
        advice.insert(0, Advice("pad_to_multiple", figures={"length": (rank.peak.batch_shape[-1] + 1) // 2}))
    evidence: EvidenceByName = {"reserved_bytes": reserved, "tensor_bytes": tensors, "retries": retries}
    yield Diagnosis("fragmentation", severity, sentences, advice, evidence)


def eval_accumulation(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find predictions that pile up in evaluation."""
    for collected in digest.predictions.values():
        on_device = not collected.on_host and digest.header.device != "cpu"
        peak = _COPIES_OF_PREDICTIONS * expected_bytes(collected)
        too_little = _room_without(collected, digest, on_device=on_device)
        if too_little and peak <= too_little.free_bytes:
            too_little = None
        if peak >= max(_LEAST_PREDICTIONS, digest.header.model.parameter_bytes / 2) or (too_little and peak >= MIB):
            yield _accumulation_diagnosis(collected, too_little, on_device=on_device)


def _room_without(collected: Predictions, digest: Digest, *, on_device: bool) -> Headroom | None:
    own = collected.tensors if on_device else collected.rss
    if not own:
        return None
    return headroom_under(
        tightest(digest.room.limits, on_device=on_device), max(own - collected.rows * collected.row_bytes, 0)
    )


def _accumulation_diagnosis(collected: Predictions, too_little: Headroom | None, *, on_device: bool) -> Diagnosis:
    size = expected_bytes(collected)
    peak = _COPIES_OF_PREDICTIONS * size
    memory, advice = "host", [Advice("reduce_logits")]
    if on_device:
        memory = "device"
        advice.append(Advice("predictions_to_host", {"eval_accumulation_steps": 1}))
    samples = Message("predictions.samples_so_far", count=collected.rows)
    if collected.total_rows:
        samples = Message("predictions.samples", count=max(collected.total_rows, collected.rows))
    sentences = [Message("predictions", memory=memory, stage=collected.stage, size=size, samples=samples, peak=peak)]
    severity: Severity = "warning"
    if too_little:
        severity = "error"
        sentences.append(Message("predictions.do_not_fit", room=room_phrase(too_little)))
    if collected.on_host:
        sentences.append(Message("predictions.moved"))
    evidence: EvidenceByName = {"memory": memory, "stage": collected.stage, "bytes": size, "peak_bytes": peak}
    return Diagnosis("eval_accumulation", severity, sentences, advice, evidence)


def idle_switch(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find settings that should save memory, and did nothing."""
    config = digest.header.model.config
    yield from _idle_recompute(digest)

    first, batch_size = digest.steps.first, digest.argument("per_device_train_batch_size")
    if first and first.shape and not digest.choices:
        largest = max(batch_size, first.shape[0])
        if digest.peaks.keys() & {"eval", "test"}:
            largest = max(largest, digest.argument("per_device_eval_batch_size"))
        if digest.argument("micro_batch_size") > largest:
            reason = Message("idle.micro_batch_size", count=batch_size)
            yield _idle("micro_batch_size", reason, _use_instead(digest, "micro_batch_size"))

    if config.get("use_flash_attention") and digest.header.device == "cpu" and digest.steps.count:
        yield _idle("use_flash_attention", Message("idle.use_flash_attention"), Advice("drop"))


def _idle_recompute(digest: Digest) -> Iterator[Diagnosis]:
    config, root = digest.header.model.config, digest.layers.get("")
    granularity = config.get("recompute_granularity")
    switch, is_on = "recompute", digest.argument("recompute") or config.get("recompute")
    if "paddleformers" in digest.header.software:
        switch, is_on = "recompute_granularity", granularity
    would_show = root and root.shape and granularity in (None, "full", "full_attn")  # finer ones rerun no whole layer
    # PaddleFormers' criterion runs its loss again whatever the switch says.
    has_rerun = any(layer.reruns and "criterion" not in layer.name for layer in digest.layers.values())
    if has_rerun or not (is_on and would_show):
        return
    advice = _use_instead(digest, "recompute_layers")
    if granularity == "full" and not _WITH_FULL_RECOMPUTE.items() <= digest.header.arguments.items():
        advice = replace(advice, by_setting=Advice("complete_recompute", _WITH_FULL_RECOMPUTE))
    yield _idle("recompute", Message("idle.recompute", switch=switch), advice)


def _use_instead(digest: Digest, setting: str) -> Advice:
    value = next_settings(traced_workload(digest, None)).get(setting)
    if value is None:
        return Advice("drop")
    return Advice("works_here", {setting: value})


def _idle(switch: str, reason: Message, advice: Advice) -> Diagnosis:
    return Diagnosis("idle_switch", "warning", [reason], [advice], {"switch": switch})
