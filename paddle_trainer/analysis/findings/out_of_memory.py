"""The post-mortem of an exception that said that memory had run out."""

from collections.abc import Iterator

from msgspec.structs import astuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.analysis.findings import memory_growth, remedies
from paddle_trainer.analysis.headroom import limit_name, tightest
from paddle_trainer.analysis.wording import describe_place, describe_shape
from paddle_trainer.trace.records import Failure, Limit
from paddle_trainer.units import format_bytes

_STATE_PER_PARAMETER = 8  # Adam's two moments, in float32
_WELL_WITHIN = 0.95  # of a device: the driver takes a share that may be unknown


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    failure = digest.failure
    if failure is None or failure.cause != "out_of_memory":
        return
    limit = tightest(digest.room.limits, on_device=failure.on_device)
    evidence = {
        "layer": failure.layer,
        "requested_bytes": failure.requested,
        "tensor_bytes": sum(astuple(failure.parts)) if failure.parts else None,
        "rss_bytes": failure.rss,
        "limit_bytes": limit.bytes if limit else None,
    }
    yield Finding(
        id="out_of_memory",
        severity="error",
        message=" ".join([_what_happened(digest, failure), *_what_was_held(failure, limit)]),
        advice=_advice(digest, rank, failure, limit),
        evidence={name: value for name, value in evidence.items() if value is not None},
    )


def _what_happened(digest: Digest, failure: Failure) -> str:
    where = digest.header.device if failure.on_device else "the host"
    facts = [
        f"Ran out of memory on {where} {describe_place(failure.stage, failure.step, failure.phase)}",
        failure.layer and f"in the layer {failure.layer}",
        failure.shape and f"with a batch of {describe_shape(failure.shape)}",
        failure.requested and f"asking for {format_bytes(failure.requested)}",
    ]
    return ", ".join(str(fact) for fact in facts if fact) + "."


def _what_was_held(failure: Failure, limit: Limit | None) -> Iterator[str]:
    if failure.parts:
        part, size = remedies.largest_part(failure.parts)
        yield f"Tensors had reached {format_bytes(sum(astuple(failure.parts)))} ({part} {format_bytes(size)})."
    if limit:
        own = failure.reserved if failure.on_device else failure.rss
        used = f", with {format_bytes(own + limit.taken)} in use" if own else ""
        yield f"The limit is {format_bytes(limit.bytes)} of {limit_name(limit.kind)}{used}."
    if _was_fragmented(failure, limit):
        yield "Enough was free, but only in pieces."


def _was_fragmented(failure: Failure, limit: Limit | None) -> bool:
    if not (failure.on_device and limit and failure.parts and failure.requested and failure.reserved):
        return False
    tensors = sum(astuple(failure.parts))
    mostly_cached = 2 * (failure.reserved - tensors) > failure.requested
    return mostly_cached and tensors + failure.requested < _WELL_WITHIN * (limit.bytes - limit.taken)


def _advice(digest: Digest, rank: RankSummary, failure: Failure, limit: Limit | None) -> str:
    if growth := next(memory_growth.check(digest, rank), None):
        return f"Memory had been growing, so a smaller batch would only put this off. {growth.advice}"
    shape = _smallest_tried(digest, failure)
    if failure.stage != "train":
        return remedies.shrink_evaluation(digest, failure.stage, failure.parts, shape)
    if failure.phase == "data":
        return "Lower per_device_train_batch_size or dataloader_num_workers, or load less at a time."
    if failure.parts and (failure.phase in ("optimizer", "save") or _state_alone_is_too_large(digest, limit)):
        return f"Smaller batches will not help. {remedies.shrink_state(digest, failure.parts)}"
    if failure.parts and remedies.largest_part(failure.parts)[0] == "other":
        return remedies.FIND_HOLDER
    # The pass did not finish, so its parts understate any saving.
    advice = remedies.shrink_batch(digest, None, shape)
    if "micro_batch_size" in advice and not digest.argument("auto_micro_batch"):
        return f"auto_micro_batch=True finds a size that fits and redoes the step. Or by hand: {advice}"
    return advice


def _smallest_tried(digest: Digest, failure: Failure) -> remedies.Shape:
    """A failure before the first micro-batch, as in the check of the loss, has the whole batch's shape."""
    size = digest.micro_batches.get(failure.stage) or digest.argument("micro_batch_size")
    return (min(failure.shape[0], size), *failure.shape[1:]) if failure.shape and size else failure.shape


def _state_alone_is_too_large(digest: Digest, limit: Limit | None) -> bool:
    """Before the first step ends, the gradients and the optimizer's state are still to come."""
    model, arguments = digest.header.model, digest.header.arguments
    if limit is None or digest.steps.count or arguments.get("sharding") or arguments.get("offload_optim"):
        return False
    gradients = model.parameter_bytes * model.trainable_parameters // max(model.parameters, 1)
    return model.parameter_bytes + gradients + _STATE_PER_PARAMETER * model.trainable_parameters > limit.bytes
