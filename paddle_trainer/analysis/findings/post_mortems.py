"""Why a run ended early."""

import math
import os
import re
from collections.abc import Iterator

from msgspec.structs import asdict, astuple, replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import (
    Finding,
    Headroom,
    Parts,
    RankSummary,
    Remedy,
    headroom_under,
    is_tight,
    tightest,
)
from paddle_trainer.analysis.findings import remedies
from paddle_trainer.analysis.findings.growth import memory_growth
from paddle_trainer.analysis.findings.holders import Culprit, describe_holder, is_possible
from paddle_trainer.analysis.findings.pressure import relieve_host
from paddle_trainer.analysis.findings.remedies import found, setting
from paddle_trainer.analysis.findings.savings import logits_bytes
from paddle_trainer.analysis.wording import describe_logits, describe_place, describe_room, describe_shape, limit_name
from paddle_trainer.host.processes import oom_kills_since_start
from paddle_trainer.trace.frames import describe_frame, scripts_line, users_line
from paddle_trainer.trace.records import Failure, Frame, Limit
from paddle_trainer.units import format_bytes

_NO_BATCH = ("callback", "load", "save")
_WORTH_NAMING = 0.05  # of the memory that ran out
_MOST_HOLDERS = 3
_SHORTEN_THE_ROW = Remedy(id="shorten_rows", text="Truncate or drop the longest samples.")
_ROOM_TO_SAVE = Remedy(
    id="more_memory", text="Saving copies the weights and the optimizer's state to the host: give the job more memory."
)
_RESUME_WITH_ROOM = Remedy(
    id="weights_only",
    text="Resume with more memory, or load only the checkpoint's weights into the model and start a fresh run.",
)
_SAVE_LESS = setting({"ignore_save_lr_and_optim": True}, "saves only the weights, so a resumed run loses its moments")
_STATE_PER_PARAMETER = 8  # Adam's two moments, in float32
_MASTER_WEIGHT = 4
_THE_LOSS = re.compile("criterion|loss")
_WELL_WITHIN = 0.95  # of a device: the driver takes a share that may be unknown
_ROOM_FOR_A_PASS = 2  # times its activations: for backward's temporaries, the allocator's gaps and longer rows
_READ_THE_LOG = Remedy(
    id="read_log",
    text="Look in the job's log for a time limit, a pre-emption, a kill by hand or a crash in native code.",
)
_READ_THE_CRASH = Remedy(
    id="read_log", text="Check what that line passes to native code, and look in the job's log for a last message."
)
_FIND_THE_SENDER = Remedy(
    id="read_log", text="Something sent it that signal: look in the job's log for a time limit or a pre-emption."
)
_FOR_SIGNALS = {
    "SIGHUP": Remedy(id="keep_terminal", text="Its terminal closed. Start the job under nohup, tmux or a scheduler."),
    "SIGXCPU": Remedy(id="more_cpu_time", text="It used up its limit of CPU time: raise `ulimit -t`."),
}
_RECORDS_SIGNALS = (1, 2)  # the first version of the format that does
_FOR_WORKERS = {
    "SIGSEGV": Remedy(
        id="numpy_batches", text="Workers crash when the collator makes Paddle tensors: return numpy arrays from it."
    ),
    "SIGBUS": Remedy(id="shared_memory", text="Workers pass batches through /dev/shm, which may be full: enlarge it."),
}
_WITHOUT_WORKERS = setting(
    {"dataloader_num_workers": 0}, "loads in the main process, where a fault shows its traceback"
)
_RECOVER = setting({"auto_micro_batch": True}, "makes room as memory fills up")


def out_of_memory(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """The post-mortem of an exception that said that memory had run out."""
    failure = digest.failure
    if failure is None or failure.cause != "out_of_memory":
        return
    limit = tightest(digest.room.limits, on_device=failure.on_device)
    logits = _logits_asked_for(digest, failure)
    words = digest.header.model.words
    named = [describe_logits(failure.shape, words, logits)] if logits and failure.shape else []
    growth = next(memory_growth(digest, rank), None)
    grew = ["Memory had been growing, so a smaller batch would only put this off."] if growth else []
    held = _largest_holders(digest, failure)
    line = _line_of(failure)
    yield found(
        "out_of_memory",
        "error",
        " ".join(
            [
                _what_happened(digest, failure),
                *named,
                *_what_was_odd(digest, failure),
                *_what_was_held(failure, limit),
                *_who_held_it(held),
                *grew,
            ]
        ),
        growth.remedies if growth else _ways_to_finish(digest, failure, limit),
        memory="device" if failure.on_device and digest.header.device != "cpu" else "host",
        layer=failure.layer,
        requested_bytes=failure.requested,
        tensor_bytes=sum(astuple(failure.parts)) if failure.parts else None,
        rss_bytes=failure.rss,
        limit_bytes=limit.bytes if limit else None,
        logits_bytes=logits or None,
        line=f"{line.file}:{line.line}" if line else None,
        callback=failure.callback,
        holders=[culprit.evidence() for culprit in held] or None,
    )


def _logits_asked_for(digest: Digest, failure: Failure) -> int:
    """Their bytes, if the request was for something of their size, in single or in half precision."""
    whole = logits_bytes(digest.header.model, failure.shape)
    sizes = (whole, whole // 2) if digest.layout.precision != "float32" else (whole,)
    return next((size for size in sizes if math.isclose(size, failure.requested or -1, rel_tol=0.02)), 0)


def _what_happened(digest: Digest, failure: Failure) -> str:
    where = digest.header.device if failure.on_device else "the host"
    line = _line_of(failure)
    facts = [
        f"Ran out of memory (OOM) on {where} {describe_place(failure.stage, failure.step, failure.phase)}",
        failure.callback,
        failure.layer and f"in the layer {failure.layer}",
        line and f"in {describe_frame(line)}",
        failure.phase not in _NO_BATCH and failure.shape and f"with a batch of {describe_shape(failure.shape)}",
        failure.requested and f"asking for {format_bytes(failure.requested)}",
    ]
    return ", ".join(str(fact) for fact in facts if fact) + "."


def _line_of(failure: Failure) -> Frame | None:
    return scripts_line(failure.stack) if failure.callback else users_line(failure.stack)


def _what_was_odd(digest: Digest, failure: Failure) -> Iterator[str]:
    earlier = digest.steps.last and digest.steps.last.shape
    if failure.phase in _NO_BATCH:
        return
    if row := failure.long_row:
        yield f"Sample {row.index} of the batch has {row.length:,} tokens, and the others about {row.others:,}."
    elif earlier and failure.shape and failure.stage == "train" and failure.shape[-1] >= 2 * earlier[-1]:
        yield f"The batch is far longer than the one before, of {describe_shape(earlier)}."
    if _is_resuming(digest, failure):
        yield "The run was resumed, and needs more than a fresh one: its first step copies the loaded optimizer state."


def _is_resuming(digest: Digest, failure: Failure) -> bool:
    return failure.is_resumed and failure.stage == "train" and digest.steps.count <= 1


def _largest_holders(digest: Digest, failure: Failure) -> list[Culprit]:
    holders = [each for each in failure.holders if is_possible(each, digest)]
    sizes = (Culprit(each, each.tensor_bytes + each.host_bytes * (not failure.on_device)) for each in holders)
    tensors = sum(astuple(failure.parts)) if failure.parts else 0
    least = _WORTH_NAMING * (tensors if failure.on_device else max(tensors, (failure.rss or 0) / 2))
    return sorted((each for each in sizes if each.bytes > least), key=lambda each: -each.bytes)[:_MOST_HOLDERS]


def _who_held_it(held: list[Culprit]) -> Iterator[str]:
    if held:
        yield f"Held by {'; '.join(map(describe_holder, held[:2]))}."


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


def _ways_to_finish(digest: Digest, failure: Failure, limit: Limit | None) -> list[Remedy]:
    """The pass did not end, so nothing says how much is too much. The first remedy is one that need not know."""
    recover = [_RECOVER] if digest.layout.recovers_from_oom and not digest.argument("auto_micro_batch") else []
    if failure.phase == "callback":
        return [remedies.for_callback(failure.callback)]
    if failure.phase == "save" and not failure.on_device:
        return [_ROOM_TO_SAVE, *([] if digest.argument("ignore_save_lr_and_optim") else [_SAVE_LESS])]
    if failure.phase == "load" and failure.step:
        return [remedies.LOAD_APART]
    if failure.phase == "load" or (failure.phase == "optimizer" and _is_resuming(digest, failure)):
        return [_RESUME_WITH_ROOM]
    return [*_ways_to_run_the_pass(digest, failure, limit, recover), *[_SHORTEN_THE_ROW] * bool(failure.long_row)]


def _ways_to_run_the_pass(digest: Digest, failure: Failure, limit: Limit | None, recover: list[Remedy]) -> list[Remedy]:
    if failure.stage != "train":
        return _ways_to_evaluate(digest, failure, recover)
    if failure.phase == "data":
        one_row = remedies.smaller_batches(digest, 1)
        return [setting(one_row, "loads less at a time") if one_row else remedies.SHORTEN_ROWS]
    state = _whole_state(digest, failure)
    is_unsharded = not (digest.layout.sharding_stage or digest.layout.offloads_optimizer)
    room = limit.bytes - limit.taken - sum(astuple(state)) if limit else math.inf
    if failure.phase in ("optimizer", "save"):
        return remedies.shrink_state(digest, state)
    if room < 0 and is_unsharded and not digest.steps.count:  # whether the pass would then fit is unknown
        first, *others = remedies.shrink_state(digest, state)
        return [
            replace(first, text=f"{first.text} Add auto_micro_batch=True.", settings=first.settings | _RECOVER.settings)
            if recover
            else first,
            *others,
        ]
    if failure.parts and remedies.largest_part(failure.parts)[0] == "other":
        return [remedies.FIND_HOLDER]
    by_hand = remedies.least_memory(digest, failure.shape)
    ways = [*recover, by_hand] if by_hand else [remedies.SHORTEN_ROWS]
    if chunks := _chunks_that_are_enough(digest, failure, room):
        return [chunks, *ways[:1]]
    return ways


def _ways_to_evaluate(digest: Digest, failure: Failure, recover: list[Remedy]) -> list[Remedy]:
    if remedies.predictions_dominate(digest, failure.stage, failure.parts, on_device=failure.on_device):
        return [remedies.REDUCE_LOGITS]
    rows = remedies.rows_in_a_pass(digest, failure.shape, failure.stage)
    least: remedies.Settings = {"per_device_eval_batch_size": 1} if rows > 1 else {}
    if failure.shape and _logits_asked_for(digest, failure):
        least |= remedies.chunk_loss(digest, failure.shape[1:], failure.stage)
    return (
        [setting(least, "needs the least memory"), *(recover if rows > 1 else [])] if least else [remedies.SHORTEN_ROWS]
    )


def _whole_state(digest: Digest, failure: Failure) -> Parts:
    """What stays between steps. Before the first has ended, the gradients and Adam's state are still to come."""
    model = digest.header.model
    if failure.parts and digest.steps.count:
        return Parts(**asdict(failure.parts) | dict.fromkeys(remedies.BATCH_PARTS, 0))
    gradients = model.parameter_bytes * model.trainable_parameters // max(model.parameters, 1)
    optimizer = (_STATE_PER_PARAMETER + _MASTER_WEIGHT * digest.layout.casts_parameters) * model.trainable_parameters
    return Parts(
        parameters=model.parameter_bytes,
        gradients=gradients,
        optimizer=optimizer,
        activations=0,
        temporaries=0,
        inputs=0,
        other=0,
    )


def _chunks_that_are_enough(digest: Digest, failure: Failure, room: float) -> Remedy | None:
    """If it was the logits that did not fit, the rest of the pass has shown its size."""
    logits, parts = _logits_asked_for(digest, failure), failure.parts
    if not (logits and parts and failure.shape and (chunks := remedies.chunk_loss(digest, failure.shape))):
        return None
    held = parts.activations + parts.temporaries
    is_past_the_head = failure.phase == "backward" or _THE_LOSS.search(failure.layer or "")
    chunk = logits_bytes(digest.header.model, (int(chunks["loss_chunk_size"]),))
    # On the host, the process needs room besides its tensors.
    besides = 0 if failure.on_device else max((failure.rss or 0) - sum(astuple(parts)), 0)
    needed = (
        _ROOM_FOR_A_PASS * (max(held - logits, 0) if is_past_the_head else held)
        + 2 * chunk
        + digest.header.model.parameter_bytes
    )
    return setting(chunks, "makes the logits a chunk at a time") if needed + besides < room < math.inf else None


def killed(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """The post-mortem of a process, or a loader worker, that died without an exception."""
    worker = digest.failure if digest.failure and digest.failure.cause == "worker_died" else None
    if not worker and rank.status != "killed":
        return
    place = describe_place(rank.last.stage, rank.last.step, rank.last.phase)
    crash = digest.stacks.crash if digest.stacks else None
    if worker:
        event = f"A loader worker died{f' of {worker.signal}' if worker.signal else ''} {place}."
        advice = [*filter(None, [_FOR_WORKERS.get(worker.signal or "")]), _WITHOUT_WORKERS]
    elif crash:
        line = users_line(rank.last.stack)
        event = f"The process crashed in native code ({crash}) {place}{f', in {describe_frame(line)}' if line else ''}."
        advice = [_READ_THE_CRASH]
    elif rank.signal:
        event = f"The process was stopped by {rank.signal} {place}."
        advice = [_FOR_SIGNALS.get(rank.signal, _FIND_THE_SENDER)]
    else:
        event = f"The process died {place}, with no exception."
        if digest.header.version >= _RECORDS_SIGNALS:
            event += " That leaves SIGKILL, or an exit in native code."
        advice = [_READ_THE_LOG]
    room = _last_room(digest)
    could_be_the_kernel = worker.signal in (None, "SIGKILL") if worker else not (crash or rank.signal)
    suspicion = None
    if could_be_the_kernel or (not worker and rank.signal == "SIGTERM" and room and is_tight(room)):
        suspicion = _suspicion(digest, room)  # earlyoom and some schedulers send SIGTERM first
    elif crash and not worker:
        suspicion = _near_a_ulimit(room)
    yield found(
        "killed",
        "error",
        " ".join([event, *_last_memory(digest, room), suspicion or "Nothing points to a lack of memory."]),
        [*(relieve_host(digest, rank) if suspicion else advice), *_resume(digest)],
        rss_bytes=room.own_bytes if room else None,
        limit_bytes=room.limit_bytes if room else None,
        signal=worker.signal if worker else rank.signal,
    )


def _resume(digest: Digest) -> Iterator[Remedy]:
    """By its path: PaddleNLP 3.0 raises a TypeError for True."""
    if not digest.saved_step:
        return
    name = f"checkpoint-{digest.saved_step}"
    checkpoint = digest.folder.parent / name if digest.folder else None  # a trace lies in the output folder by default
    if checkpoint and os.path.isdir(checkpoint):  # noqa: PTH112  Path raises for a folder that may not be entered
        yield setting({"resume_from_checkpoint": str(checkpoint)}, "in the call of train() goes on from there")
    elif digest.header.has_trainer:
        text = f"To go on, pass the path of {name}, in the job's output folder, to train() as resume_from_checkpoint."
        yield Remedy(id="resume_from_checkpoint", text=text)


def _last_room(digest: Digest) -> Headroom | None:
    step = digest.steps.last
    latest = digest.failure or digest.pulse
    rss = latest.rss if latest else step.rss.end if step and step.rss else None
    pulse_limit = digest.pulse.limit if digest.pulse and not digest.failure else None
    limit = pulse_limit or tightest(digest.room.limits, on_device=False)
    return headroom_under(limit, rss) if limit and rss else None


def _last_memory(digest: Digest, room: Headroom | None) -> Iterator[str]:
    if room:
        yield f"Last seen: {format_bytes(room.own_bytes)} resident, {describe_room(room)}."
    device = tightest(digest.room.limits, on_device=True)
    if device and digest.position and digest.position.tensors and not digest.failure:
        yield f"Tensors took {format_bytes(digest.position.tensors)} of the device's {format_bytes(device.bytes)}."


def _suspicion(digest: Digest, room: Headroom | None) -> str | None:
    """The kernel counts its kills but does not name the victims, and its counters go on after the run."""
    in_cgroup, on_host = oom_kills_since_start(digest.header.process)
    tight = room is not None and is_tight(room)
    if in_cgroup or (on_host and tight and in_cgroup is None):
        scope = "in its cgroup" if in_cgroup else "on this host"
        verdict = "the likely cause" if tight else "memory rose suddenly, or the victim was another process"
        return f"The kernel's out-of-memory killer has struck {scope} since the run began: {verdict}."
    if not tight:
        return None
    count = "is out of reach" if in_cgroup is None and on_host is None else "does not confirm it"
    return _near_a_ulimit(room) or f"That is close to the limit, but the kernel's count of kills {count}."


def _near_a_ulimit(room: Headroom | None) -> str | None:
    is_near = room and is_tight(room) and room.kind.startswith("rlimit")
    return "That is close to the limit, and native code aborts when an allocation fails." if is_near else None
