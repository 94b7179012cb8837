"""Advises what shrinks the peak of a program with no Trainer: a smaller batch or image, a budget, a change of code."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec.structs import astuple

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import BATCH_PARTS, RankSummary, largest_part
from paddle_trainer.analysis.findings import safe_sizes
from paddle_trainer.analysis.findings.diagnosis import Advice, SettingValues
from paddle_trainer.analysis.layers import group_layers, layer_figures
from paddle_trainer.analysis.wording.toolkits import toolkit_in_charge
from paddle_trainer.trace.frames import is_plumbing
from paddle_trainer.trace.records import Failure, Peak

_WORTH_RECOMPUTING = 0.3  # of the activations
_PHASES_OF_A_PASS = ("forward", "backward")
_MAKERS_OF_WEIGHTS = ("create_parameter", "load", "set_state_dict", "set_value")  # functions of Paddle's
_WEIGHTS_TO_BLAME = 0.25  # of the memory in use. On the host, that includes Python and its libraries.
_EVALUATED_FOR_ONE_TRAINED = 4  # samples that fit in the same room, as evaluation keeps no activations
_LEAST_WITH_A_SAMPLER = 2  # its largest scale gets a whole sample, which may have twice the pixels of the first
_TRAIN_BATCH, _EVAL_BATCH = "per_device_train_batch_size", "per_device_eval_batch_size"
_BUDGET = {"memory_budget": "90%"}


def shrink_peak_of_loop(digest: Digest, rank: RankSummary) -> list[Advice]:
    """Advise on the pass that ran out of memory or, if none did, on the peak."""
    changes = _changes(digest, rank)
    if not _would_finish_under_a_budget(digest, rank):
        return changes
    first = next(iter(changes), None)
    if not (toolkit_in_charge(digest.header.software) and first and _TRAIN_BATCH in first.settings):
        return [Advice("run_under_budget", _BUDGET), *changes]
    if first.kind == "least_batch":
        return [replace(first, also_set=_BUDGET), *changes[1:]]
    return [first, Advice("run_under_budget.to_keep_batch", _BUDGET), *changes[1:]]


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
    return can_leave > max(safe_sizes.ROOM_FOR_AN_OPERATOR * (failure.requested or 0), failure.parts.other)


def _changes(digest: Digest, rank: RankSummary) -> list[Advice]:
    failure = digest.failure if rank.status == "out_of_memory" else None
    moment: Failure | Peak | None = failure or digest.highest_peak()
    stage, phase, shape, part = rank.last.stage, None, None, "activations"  # the likeliest, if none was measured
    if moment:
        stage, phase, shape = moment.stage, moment.phase, moment.shape
    if moment and moment.parts:
        part = largest_part(moment.parts)

    if phase == "save" or (stage == "init" and phase == "data"):
        return []
    if stage == "init" or (stage != "train" and part == "parameters" and not failure):
        return _for_the_weights(digest, failure)
    if part == "other" and not (failure and _may_be_due_to_batch(digest, failure)):
        return [Advice("find_holder")]
    if stage != "train" and (part in BATCH_PARTS or failure):
        return _for_evaluation(digest, failure, shape)
    if part in BATCH_PARTS or (failure and phase != "optimizer"):
        return [_for_training(digest, rank, failure, shape), *_recompute(digest)]
    if failure and toolkit_in_charge(digest.header.software):
        return [Advice("smaller_model")]
    if "Adam" in str(digest.header.arguments.get("optimizer")):
        return [Advice("freeze"), Advice("less_state")]
    return [Advice("freeze")]


def _may_be_due_to_batch(digest: Digest, failure: Failure) -> bool:
    """A toolkit's other tensors are mostly the batches that its loader has made ahead."""
    is_request_larger = failure.parts is not None and (failure.requested or 0) > failure.parts.other
    return is_request_larger or toolkit_in_charge(digest.header.software) is not None


def _for_the_weights(digest: Digest, failure: Failure | None) -> list[Advice]:
    """Blame the weights if they are a fair share of the memory, with any that were being made or loaded."""
    weights = digest.header.model.parameter_bytes
    in_use = (digest.rss_peak if digest.header.device == "cpu" else digest.reserved_peak) or 0
    if failure:
        tensors = sum(astuple(failure.parts)) if failure.parts else 0
        in_use = (tensors if failure.on_device else failure.rss or tensors) + (failure.requested or 0)
        if any(frame.function in _MAKERS_OF_WEIGHTS and is_plumbing(frame.file) for frame in failure.stack):
            weights = max(weights, tensors) + (failure.requested or 0)
    if weights > _WEIGHTS_TO_BLAME * in_use:
        return [Advice("smaller_model.weights")]
    return [Advice("not_the_weights")] if failure else []


def _for_training(digest: Digest, rank: RankSummary, failure: Failure | None, shape: tuple[int, ...] | None) -> Advice:
    is_killed_in_a_pass = rank.status == "killed" and rank.last.phase in _PHASES_OF_A_PASS
    if is_killed_in_a_pass and digest.position:
        shape = digest.position.shape or shape
    samples = digest.argument("first_bs") or (shape[0] if shape else digest.argument("batch_size"))
    if samples <= 1:
        return Advice("smaller_inputs")
    if failure and failure.phase in _PHASES_OF_A_PASS:
        fitting = safe_sizes.samples_that_train(digest, failure)
    elif is_killed_in_a_pass and shape and (digest.steps.count or rank.last.phase == "backward"):
        fitting = samples / 2 / safe_sizes.growth_to_come(digest, shape)  # a whole forward pass had fitted
    elif is_killed_in_a_pass:
        fitting = 0
    else:
        return Advice("halve_batch.accumulate", {_TRAIN_BATCH: samples // 2})
    least = _LEAST_WITH_A_SAMPLER if digest.argument("first_bs") else 1
    if fitting < least:
        return Advice("least_batch", _batch_sizes(digest, 1))
    return Advice("fitting_batch.accumulate", _batch_sizes(digest, min(int(fitting), samples - 1)))


def _batch_sizes(digest: Digest, samples: int) -> SettingValues:
    """Return the size for training and, if evaluation would then run out instead, the size for that too."""
    evaluated = _EVALUATED_FOR_ONE_TRAINED * samples
    is_set_apart = toolkit_in_charge(digest.header.software) and "paddlex" not in digest.header.software
    if is_set_apart and digest.argument("eval_batch_size") > evaluated:
        return {_TRAIN_BATCH: samples, _EVAL_BATCH: evaluated}
    return {_TRAIN_BATCH: samples}


def _for_evaluation(digest: Digest, failure: Failure | None, shape: tuple[int, ...] | None) -> list[Advice]:
    if failure and failure.shape and failure.phase != "data":
        advice = _fitting_evaluation(safe_sizes.samples_that_evaluate(digest, failure), failure.shape)
    elif shape and shape[0] > 1:
        advice = [Advice("halve_batch", {_EVAL_BATCH: shape[0] // 2})]
    else:
        advice = [Advice("smaller_inputs")]
    if digest.argument("evaluates_with_gradients"):
        return [Advice("no_grad"), *advice]
    return advice


def _fitting_evaluation(fitting: float, shape: tuple[int, ...]) -> list[Advice]:
    """Advise fewer samples if one surely fits, since a smaller image changes the result."""
    if fitting >= 1:
        return [Advice("fitting_batch", {_EVAL_BATCH: int(fitting)})]
    advice, size = [], safe_sizes.image_size(shape)
    one_sample = {_EVAL_BATCH: 1} if shape[0] > 1 else {}
    smaller_size = safe_sizes.scaled_size(size, fitting) if size else None
    if smaller_size:
        advice.append(Advice("fitting_size", {"eval_size": smaller_size}, also_set=one_sample))
    if one_sample:
        advice.append(Advice("least_batch.same_size", one_sample))
    return advice or [Advice("smaller_inputs")]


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
