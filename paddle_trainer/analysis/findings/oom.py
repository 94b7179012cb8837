"""The post-mortem of an exception that said that memory had run out."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from msgspec.structs import asdict, astuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import BATCH_PARTS, RankSummary, largest_part
from paddle_trainer.analysis.findings import remedies
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.findings.growth import memory_growth
from paddle_trainer.analysis.findings.holders import Culprit, holder_phrase, is_possible
from paddle_trainer.analysis.findings.inputs import input_evidence, input_sentence, with_input_advice
from paddle_trainer.analysis.findings.lengths import shorten_rows
from paddle_trainer.analysis.findings.step_memory import traced_workload
from paddle_trainer.analysis.headroom import tightest
from paddle_trainer.analysis.wording import Message
from paddle_trainer.analysis.wording.phrases import place_phrase
from paddle_trainer.levers.optimizer_state.sizes import adam_bytes
from paddle_trainer.levers.pricing import logits_bytes
from paddle_trainer.trace.frames import scripts_line, users_line
from paddle_trainer.trace.records import Breakdown, Failure, Frame, Limit

_PHASES_WITHOUT_A_BATCH = ("callback", "load", "save")
_WORTH_NAMING = 0.05  # of the memory that ran out
_MOST_HOLDERS = 3
_MOST_HOLDERS_IN_WORDS = 2
_LOSS_LAYER = re.compile("criterion|loss")
_WELL_WITHIN = 0.95  # of a device: the driver takes a share that may be unknown
_ROOM_FOR_A_PASS = 2  # times its activations: for backward's temporaries, the allocator's gaps and longer samples
_STATE = "offload_optimizer_state"
_RECOVER = Advice("recover", {"auto_micro_batch": True})
_WEIGHTS_ONLY = Advice("weights_only", by_setting=Advice("weights_only.by_setting", {"ignore_load_lr_and_optim": True}))


def out_of_memory(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Say where memory ran out, what held it, and what would let the run finish."""
    failure = digest.failure
    if failure is None or failure.cause != "out_of_memory" or failure.refusal:
        return
    limit = tightest(digest.room.limits, on_device=failure.on_device)
    logits = _logits_asked_for(digest, failure)
    line = _line_of(failure)
    holders = _largest_holders(digest, failure)
    growth = next(memory_growth(digest, rank), None)

    sentences = [_what_happened(digest, failure, line), input_sentence(failure.unusual)]
    if logits:
        sentences.append(Message("logits", shape=failure.shape, words=digest.header.model.words, size=logits))
    sentences += _what_was_unusual(digest, failure)
    sentences += _what_was_in_use(failure, limit)
    if holders:
        sentences.append(Message("oom.holders", holders=list(map(holder_phrase, holders[:_MOST_HOLDERS_IN_WORDS]))))
    if growth and not failure.unusual:
        sentences.append(Message("oom.growing"))
        advice = growth.advice
    else:
        advice = with_input_advice(digest, failure.unusual, _ways_to_finish(digest, rank, failure, limit))

    is_on_device = failure.on_device and digest.header.device != "cpu"
    evidence: EvidenceByName = {
        "memory": "device" if is_on_device else "host",
        "layer": failure.layer,
        "requested_bytes": failure.requested,
        "tensor_bytes": _tensor_bytes(failure) or None,
        "rss_bytes": failure.rss,
        "limit_bytes": limit.bytes if limit else None,
        "logits_bytes": logits,
        "line": f"{line.file}:{line.line}" if line else None,
        "callback": failure.callback,
        "holders": [culprit.evidence() for culprit in holders] or None,
        **input_evidence(failure.unusual),
    }
    yield Diagnosis("out_of_memory", "error", sentences, advice, evidence)


def _tensor_bytes(failure: Failure) -> int:
    if failure.parts is None:
        return 0
    return sum(astuple(failure.parts))


def _logits_asked_for(digest: Digest, failure: Failure) -> int | None:
    """Return the size of the logits if the request was for as much, in single or in half precision."""
    if not (failure.shape and failure.requested):
        return None
    sizes = [logits_bytes(digest.header.model, math.prod(failure.shape))]
    if digest.layout.precision != "float32":
        sizes.append(sizes[0] // 2)
    return next((size for size in sizes if math.isclose(size, failure.requested, rel_tol=0.02)), None)


def _line_of(failure: Failure) -> Frame | None:
    if failure.callback:
        return scripts_line(failure.stack)
    return users_line(failure.stack)


def _what_happened(digest: Digest, failure: Failure, line: Frame | None) -> Message:
    facts: list[Message | str] = [place_phrase(failure.stage, failure.step, failure.phase)]
    if failure.callback:
        facts.append(failure.callback)
    if failure.layer:
        facts.append(Message("oom.layer", layer=failure.layer))
    if line:
        facts.append(Message("oom.line", line=line))
    if failure.shape and failure.phase not in _PHASES_WITHOUT_A_BATCH:
        facts.append(Message("oom.batch", shape=failure.shape))
    if failure.requested:
        facts.append(Message("oom.request", size=failure.requested))
    if failure.on_device:
        return Message("oom.device", device=digest.header.device, facts=facts)
    return Message("oom.host", facts=facts)


def _what_was_unusual(digest: Digest, failure: Failure) -> Iterator[Message]:
    if failure.phase in _PHASES_WITHOUT_A_BATCH:
        return
    sample = failure.long_row
    if sample:
        yield Message("oom.long_sample", index=sample.index, length=sample.length, others=sample.others)
    if _is_resuming(digest, failure):
        yield Message("oom.resumed")


def _is_resuming(digest: Digest, failure: Failure) -> bool:
    return failure.is_resumed and failure.stage == "train" and digest.steps.count <= 1


def _what_was_in_use(failure: Failure, limit: Limit | None) -> Iterator[Message]:
    if failure.parts:
        part = largest_part(failure.parts)
        yield Message("oom.tensors", total=_tensor_bytes(failure), part=part, size=getattr(failure.parts, part))
    if limit is None:
        return
    own = failure.reserved if failure.on_device else failure.rss
    if own:
        yield Message("oom.limit_and_use", limit=limit.bytes, kind=limit.kind, used=own + limit.taken)
    else:
        yield Message("oom.limit", limit=limit.bytes, kind=limit.kind)
    if _was_fragmented(failure, limit):
        yield Message("oom.fragmented")


def _was_fragmented(failure: Failure, limit: Limit) -> bool:
    if not (failure.on_device and failure.parts and failure.requested and failure.reserved):
        return False
    tensors = _tensor_bytes(failure)
    is_mostly_cached = 2 * (failure.reserved - tensors) > failure.requested
    return is_mostly_cached and tensors + failure.requested < _WELL_WITHIN * (limit.bytes - limit.taken)


def _largest_holders(digest: Digest, failure: Failure) -> list[Culprit]:
    holders = [holder for holder in failure.holders if is_possible(holder, digest)]
    if failure.on_device:
        culprits = [Culprit(holder, holder.tensor_bytes) for holder in holders]
        least = _WORTH_NAMING * _tensor_bytes(failure)
    else:
        culprits = [Culprit(holder, holder.tensor_bytes + holder.host_bytes) for holder in holders]
        least = _WORTH_NAMING * max(_tensor_bytes(failure), (failure.rss or 0) / 2)
    large = [culprit for culprit in culprits if culprit.bytes > least]
    return sorted(large, key=lambda culprit: -culprit.bytes)[:_MOST_HOLDERS]


def _ways_to_finish(digest: Digest, rank: RankSummary, failure: Failure, limit: Limit | None) -> list[Advice]:
    """Advise the surest way first. The pass did not end, so nothing says how much is too much."""
    if failure.phase == "save" and not failure.on_device:
        if digest.argument("ignore_save_lr_and_optim"):
            return [Advice("more_memory.to_save")]
        return [Advice("more_memory.to_save"), Advice("save_less", {"ignore_save_lr_and_optim": True})]
    if not digest.header.has_trainer:
        advice = remedies.shrink_peak(digest, rank)
    elif failure.phase == "callback":
        return [remedies.no_grad_in_callback(failure.callback)]
    elif failure.phase == "load" and failure.step:
        return [Advice("load_apart")]
    elif failure.phase == "load" or (failure.phase == "optimizer" and _is_resuming(digest, failure)):
        return [*_state_to_host(digest, failure, limit), _WEIGHTS_ONLY]
    elif failure.stage == "train":
        advice = _ways_to_train(digest, failure, limit)
    else:
        advice = _ways_to_evaluate(digest, failure)
    if failure.long_row:
        advice.append(shorten_rows(digest, failure.shape, "shorten_rows.outlier"))
    return advice


def _could_recover(digest: Digest) -> bool:
    has_tried = digest.argument("auto_micro_batch") or "memory_budget" in digest.header.arguments
    return digest.layout.recovers_from_oom and not has_tried


def _ways_to_train(digest: Digest, failure: Failure, limit: Limit | None) -> list[Advice]:
    if failure.phase == "data":
        one_sample = remedies.smaller_batches(digest, 1)
        if one_sample:
            return [Advice("load_less", one_sample)]
        return [shorten_rows(digest, failure.shape)]
    state = _whole_state(digest, failure)
    to_host = _state_to_host(digest, failure, limit)
    if failure.phase in ("optimizer", "save"):
        return [*to_host, *remedies.shrink_state(digest, state)]
    room = None
    if limit:
        room = limit.bytes - limit.taken - sum(astuple(state))
    is_unsharded = not (digest.layout.sharding_stage or digest.layout.offloads_optimizer)
    if room and room < 0 and is_unsharded and not digest.steps.count:
        advice = [*to_host, *remedies.shrink_state(digest, state)]
        if _could_recover(digest):  # whether the pass would then fit is unknown
            advice[0] = replace(advice[0], also_set=_RECOVER.settings)
        return advice
    if failure.parts and largest_part(failure.parts) == "other":
        return [Advice("find_holder")]
    return _ways_to_fit_the_pass(digest, failure, room, moves_state=bool(to_host))


def _state_to_host(digest: Digest, failure: Failure, limit: Limit | None) -> list[Advice]:
    """Advise offloading the optimizer's state, if that is worth it and leaves room for the weights and gradients."""
    if not (failure.on_device and remedies.next_settings(traced_workload(digest, failure.shape)).get(_STATE)):
        return []
    state = _whole_state(digest, failure)
    staying = sum(astuple(state)) - state.optimizer
    room = limit.bytes - limit.taken if limit else math.inf
    if state.optimizer < _WORTH_NAMING * max(staying, _tensor_bytes(failure)) or staying > _WELL_WITHIN * room:
        return []
    also_set = _RECOVER.settings if _could_recover(digest) else {}  # later passes also have the gradients beside them
    return [Advice(f"lever.{_STATE}", {_STATE: True}, also_set=also_set)]


def _ways_to_fit_the_pass(digest: Digest, failure: Failure, room: int | None, *, moves_state: bool) -> list[Advice]:
    least = remedies.least_memory(digest, failure.shape, {_STATE: True} if moves_state else None)
    if least is None:
        advice = [*remedies.fleets_checkpointing(digest), shorten_rows(digest, failure.shape)]
    elif _could_recover(digest):
        advice = [_RECOVER, least]
    else:
        advice = [least, *remedies.fleets_checkpointing(digest)]
    chunk = remedies.next_settings(traced_workload(digest, failure.shape)).get("loss_chunk_size")
    if chunk and room and _is_chunking_enough(digest, failure, chunk, room):
        return [Advice("lever.loss_chunk_size", {"loss_chunk_size": chunk}), advice[0]]
    return advice


def _ways_to_evaluate(digest: Digest, failure: Failure) -> list[Advice]:
    if remedies.predictions_dominate(digest, failure.stage, failure.parts, on_device=failure.on_device):
        return [Advice("reduce_logits")]
    work = traced_workload(digest, failure.shape, failure.stage)
    settings: dict[str, int] = {}
    if work.samples > 1:
        settings["per_device_eval_batch_size"] = 1
    if _logits_asked_for(digest, failure):
        settings |= remedies.lightest_settings(work)
    if not settings:
        return [shorten_rows(digest, failure.shape)]
    if work.samples > 1 and _could_recover(digest):
        return [Advice("least_memory", settings), _RECOVER]
    return [Advice("least_memory", settings)]


def _whole_state(digest: Digest, failure: Failure) -> Breakdown:
    """Return what stays between steps. Before the first has ended, the gradients and Adam's state are still to come."""
    no_batch = dict.fromkeys(BATCH_PARTS, 0)
    if failure.parts and digest.steps.count:
        return Breakdown(**asdict(failure.parts) | no_batch)
    model = digest.header.model
    gradients = model.parameter_bytes * model.trainable_parameters // max(model.parameters, 1)
    optimizer = 0 if _may_make_state_on_host(digest) else adam_bytes(model, digest.layout)
    return Breakdown(parameters=model.parameter_bytes, gradients=gradients, optimizer=optimizer, other=0, **no_batch)


def _may_make_state_on_host(digest: Digest) -> bool:
    arguments = digest.header.arguments
    if digest.header.device == "cpu" or arguments.get(_STATE) is False:
        return False
    return any(map(arguments.get, (_STATE, "auto_micro_batch", "memory_budget")))


def _is_chunking_enough(digest: Digest, failure: Failure, chunk: int, room: int) -> bool:
    """Tell whether a chunked loss surely fits. If the logits did not, the rest of the pass has shown its size."""
    logits, model = _logits_asked_for(digest, failure), digest.header.model
    if not (logits and failure.parts):
        return False
    held = failure.parts.activations + failure.parts.temporaries
    if failure.phase == "backward" or _LOSS_LAYER.search(failure.layer or ""):  # one copy had been made
        held = max(held - logits, 0)
    needed = _ROOM_FOR_A_PASS * held + 2 * logits_bytes(model, chunk) + model.parameter_bytes
    if not failure.on_device:  # the process needs room besides its tensors
        needed += max((failure.rss or 0) - _tensor_bytes(failure), 0)
    return needed < room
