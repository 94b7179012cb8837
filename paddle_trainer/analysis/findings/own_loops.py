"""Advises what shrinks the peak of a program with no Trainer: a budget, or else a change of its code."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import BATCH_PARTS, RankSummary, largest_part
from paddle_trainer.analysis.findings.diagnosis import Advice
from paddle_trainer.analysis.layers import group_layers, layer_figures
from paddle_trainer.trace.records import Failure, Peak

_WORTH_RECOMPUTING = 0.3  # of the activations
_PHASES_OF_A_PASS = ("forward", "backward")
_ROOM_FOR_AN_OPERATOR = 4  # times the request that failed: its argument, its result and the gradients of both


def shrink_peak_of_loop(digest: Digest, rank: RankSummary) -> list[Advice]:
    """Advise on the pass that ran out of memory or, if none did, on the peak."""
    changes = _changes_of_code(digest, rank)
    if _would_finish_under_a_budget(digest, rank):
        return [Advice("run_under_budget", {"memory_budget": "90%"}), *changes]
    return changes


def _would_finish_under_a_budget(digest: Digest, rank: RankSummary) -> bool:
    """Tell whether a run has died for want of the room that offloading makes."""
    arguments, failure = digest.header.arguments, digest.failure
    is_cpu = digest.header.device == "cpu"
    has_graph = rank.last.stage == "train" or digest.argument("evaluates_with_gradients")
    if arguments.get("memory_budget") or arguments.get("to_static") or not has_graph:
        return False
    if rank.status == "killed":
        return is_cpu and rank.last.phase in _PHASES_OF_A_PASS
    if failure is None or rank.status != "out_of_memory" or not (is_cpu or failure.on_device):
        return False
    if failure.phase == "optimizer":
        return not is_cpu
    if failure.phase not in _PHASES_OF_A_PASS:
        return False
    if failure.parts is None:
        return True
    can_leave = failure.parts.activations + failure.parts.temporaries
    if not is_cpu:
        can_leave += failure.parts.optimizer
    return can_leave > max(_ROOM_FOR_AN_OPERATOR * (failure.requested or 0), failure.parts.other)


def _changes_of_code(digest: Digest, rank: RankSummary) -> list[Advice]:
    has_run_out = digest.failure is not None and rank.status == "out_of_memory"
    moment: Failure | Peak | None = digest.failure if has_run_out else digest.highest_peak()
    stage, phase, shape, part = rank.last.stage, None, None, "activations"  # the likeliest, if none was measured
    if moment:
        stage, phase, shape = moment.stage, moment.phase, moment.shape
    if moment and moment.parts:
        part = largest_part(moment.parts)
    is_due_to_batch = part in BATCH_PARTS

    if phase == "save" or (stage == "init" and phase == "data"):
        return []
    if stage == "init" or (stage != "train" and part == "parameters" and not has_run_out):
        return [Advice("smaller_model.weights")]
    if part == "other":
        return [Advice("find_holder")]
    if stage != "train" and (is_due_to_batch or has_run_out):
        smaller = _smaller_batch("halve_batch", "per_device_eval_batch_size", shape)
        if digest.argument("evaluates_with_gradients"):
            return [Advice("no_grad"), smaller]
        return [smaller]
    if is_due_to_batch or (has_run_out and phase != "optimizer"):
        return [_smaller_batch("halve_batch.accumulate", "per_device_train_batch_size", shape), *_recompute(digest)]
    if "Adam" in str(digest.header.arguments.get("optimizer")):
        return [Advice("freeze"), Advice("less_state")]
    return [Advice("freeze")]


def _smaller_batch(key: str, setting: str, shape: tuple[int, ...] | None) -> Advice:
    if shape and shape[0] > 1:
        return Advice(key, {setting: shape[0] // 2})
    return Advice("smaller_inputs")


def _recompute(digest: Digest) -> Iterator[Advice]:
    """Advise gradient checkpointing of the outermost repeated blocks that hold much, unless it is in use."""
    whole = digest.layers.get("")
    if whole is None or any(layer.reruns for layer in digest.layers.values()):
        return
    for group in group_layers(map(layer_figures, digest.layers.values())):
        is_block = group.count > 2 and 2 * group.own_activation_bytes < group.activation_bytes
        if is_block and group.activation_bytes > _WORTH_RECOMPUTING * whole.activations:
            yield Advice("recompute", figures={"block": group.name})
            return
