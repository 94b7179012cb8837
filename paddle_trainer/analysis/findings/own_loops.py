"""Advice for a program with no Trainer. It has none of a Trainer's arguments, so all of it is a change of code."""

from collections.abc import Iterator

from msgspec.structs import replace

from paddle_trainer.analysis.digest import Digest, layer_figures
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy, group_layers
from paddle_trainer.analysis.findings.remedies import BATCH_PARTS, SHORTEN_ROWS, largest_part, with_remedies

_WORTH_RECOMPUTING = 0.3  # of the activations
_ABOUT_THE_PEAK = ("out_of_memory", "near_limit", "fragmentation", "dominant_part")
_FOR_A_LEAK = ("find_holder", "bound_cache", "drop_graph", "keep_less", "native_memory")
# These name nothing that only a Trainer has.
_FOR_ANY_PROGRAM = (
    *("read_log", "numpy_batches", "shared_memory", "more_memory", "prepare_rows", *_FOR_A_LEAK),
    *("slow_callback", "slow_storage", "slow_device", "move_layers", "find_growth", "shorten_rows"),
)
_NO_GRAD = Remedy(id="no_grad", text="Evaluate under `with paddle.no_grad():`, so that no activations are kept.")
_SMALLER_MODEL = Remedy(
    id="smaller_model",
    text="It is the weights: build them in half precision, or split them over GPUs.",
)
_FREEZE = Remedy(id="freeze", text="Layers with trainable=False need no gradients and no optimizer state.")
_PLAINER_OPTIMIZER = Remedy(id="less_state", text="Momentum keeps half of Adam's state, and SGD none.")
_FIND_HOLDER = Remedy(
    id="find_holder", text="Look for tensors that the loop keeps; store loss.item() or tensor.detach() instead."
)
_PAD_LESS = Remedy(
    id="pad_to_longest", text="Pad each batch only to its longest sample, and batch similar lengths together."
)


def reworded(finding: Finding, digest: Digest, rank: RankSummary) -> Finding:
    if digest.header.has_trainer:
        return finding
    return with_remedies(finding, {remedy.id: remedy for remedy in _remedies(finding, digest, rank)}.values())


def _remedies(finding: Finding, digest: Digest, rank: RankSummary) -> Iterator[Remedy]:
    is_a_leak = any(remedy.id in _FOR_A_LEAK for remedy in finding.remedies)
    ran_short = finding.id in _ABOUT_THE_PEAK or any(remedy.id == "more_memory" for remedy in finding.remedies)
    if ran_short and not is_a_leak:
        yield from _for_the_peak(digest, rank)
    if finding.id == "padding_waste":
        yield _PAD_LESS
    for remedy in finding.remedies:
        if remedy.id == "dataloader_num_workers":
            yield _workers(remedy)
        elif remedy.id == "find_holder":
            yield _FIND_HOLDER
        elif remedy.id in _FOR_ANY_PROGRAM and remedy != SHORTEN_ROWS:  # which speaks of a Trainer's settings
            yield replace(remedy, text=remedy.text.replace("a callback", "code in the loop"))


def _workers(remedy: Remedy) -> Remedy:
    workers, effect = remedy.settings[remedy.id], remedy.text.partition(" ")[2]
    return Remedy(
        id="num_workers", text=f"num_workers={workers} in the DataLoader {effect}", settings={"num_workers": workers}
    )


def _for_the_peak(digest: Digest, rank: RankSummary) -> Iterator[Remedy]:
    failure = digest.failure if rank.status == "out_of_memory" else None
    stage, phase = (failure.stage, failure.phase) if failure else (rank.peak.stage or rank.last.stage, rank.peak.phase)
    parts, shape = (failure.parts, failure.shape) if failure else (rank.breakdown, rank.peak.batch_shape)
    part = largest_part(parts)[0] if parts else "activations"
    if stage == "init":
        yield from [_SMALLER_MODEL] if phase != "data" else []
    elif phase == "save":
        return
    elif part == "other":
        yield _FIND_HOLDER
    elif stage != "train" and part == "parameters" and not failure:
        yield _SMALLER_MODEL
    elif stage != "train" and (failure or part in BATCH_PARTS):
        yield from [_NO_GRAD] if digest.argument("evaluates_with_gradients") else []
        yield from _fewer_rows(shape, "")
    elif part in BATCH_PARTS or (failure and phase != "optimizer"):
        yield from _fewer_rows(shape, " Call the optimizer after every second batch, and a step keeps its samples.")
        yield from _recompute(digest)
    else:
        yield _FREEZE
        yield from [_PLAINER_OPTIMIZER] if "Adam" in str(digest.header.arguments.get("optimizer")) else []


def _fewer_rows(shape: tuple[int, ...] | None, more: str) -> Iterator[Remedy]:
    if shape and shape[0] > 1:
        text = f"A batch size of {shape[0] // 2} halves the activations.{more}"
        yield Remedy(id="batch_size", text=text, settings={"batch_size": shape[0] // 2})
    else:
        yield Remedy(id="smaller_inputs", text="Smaller inputs need fewer activations.")


def _recompute(digest: Digest) -> Iterator[Remedy]:
    """For the outermost repeated blocks that hold much, and do not run twice already."""
    whole = digest.layers.get("")
    if whole is None or any(layer.reruns for layer in digest.layers.values()):
        return
    for group in group_layers(list(map(layer_figures, digest.layers.values()))):
        is_block = group.count > 2 and 2 * group.own_activation_bytes < group.activation_bytes
        if is_block and group.activation_bytes > _WORTH_RECOMPUTING * whole.activations:
            text = f"Calling each {group.name} through paddle.distributed.fleet.utils.recompute trades time for them."
            yield Remedy(id="recompute", text=text)
            return
