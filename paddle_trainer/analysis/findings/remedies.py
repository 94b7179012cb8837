"""What shrinks each part of a peak. No remedy is offered that the run already uses or cannot use."""

from msgspec.structs import asdict

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Parts
from paddle_trainer.analysis.layers import group_layers, layer_figures
from paddle_trainer.trace.records import Breakdown
from paddle_trainer.units import format_bytes

BATCH_PARTS = ("activations", "temporaries", "inputs")
REDUCE_LOGITS = (
    "Give the Trainer a preprocess_logits_for_metrics that keeps only what compute_metrics needs, such as "
    "lambda logits, labels: logits.argmax(-1)."
)
FIND_HOLDER = "Look for tensors that a callback or the model keeps; store loss.item() or tensor.detach() instead."

Shape = tuple[int, ...] | None


def largest_part(parts: Parts | Breakdown) -> tuple[str, int]:
    sizes: dict[str, int] = asdict(parts)
    return max(sizes.items(), key=lambda item: item[1])


def shrink(digest: Digest, part: str, parts: Parts | Breakdown, stage: str, shape: Shape) -> str:
    if stage != "train" and part in (*BATCH_PARTS, "other"):
        return shrink_evaluation(digest, stage, parts, shape)
    if part in BATCH_PARTS:
        return shrink_batch(digest, parts, shape)
    return FIND_HOLDER if part == "other" else shrink_state(digest, parts)


def shrink_evaluation(digest: Digest, stage: str, parts: Parts | Breakdown | None, shape: Shape) -> str:
    pile = digest.predictions.get(stage)
    # Adding a batch to the pile copies it, and the copy counts among the temporaries.
    if pile and (parts is None or 4 * pile.rows * pile.row_bytes > parts.activations + parts.temporaries):
        return REDUCE_LOGITS
    rows = shape[0] if shape else digest.argument("per_device_eval_batch_size")
    return f"Set per_device_eval_batch_size={rows // 2}." if rows > 1 else "Evaluate on shorter rows."


def shrink_batch(digest: Digest, parts: Parts | Breakdown | None, shape: Shape) -> str:
    """Without `parts` no saving is named."""
    rows = shape[0] if shape else digest.argument("per_device_train_batch_size")
    remedies = []
    if rows > 1:
        saving = (parts.activations + parts.temporaries) * (1 - rows // 2 / rows) if parts else 0
        remedies.append(f"micro_batch_size={rows // 2} runs the same batch in parts{_and_saves(saving)}.")
    if setting := _recompute_setting(digest):
        saving = parts.activations * _recomputable_share(digest) if parts else 0
        remedies.append(f"{setting} trades time for activations{_and_saves(saving, 'about')}.")
    return " ".join(remedies) or "A pass already holds one row, so shorten the longest rows."


def shrink_state(digest: Digest, parts: Parts | Breakdown) -> str:
    model, ranks = digest.header.model, digest.header.world_size
    remedies = []
    if ranks > 1 and parts.optimizer and not digest.header.arguments.get("sharding"):
        remedies.append(f'sharding="stage1" splits the optimizer{_and_saves(parts.optimizer * (1 - 1 / ranks))}.')
    if 2 * model.trainable_parameters > model.parameters:
        saving = parts.gradients + parts.optimizer
        remedies.append(
            f"LoRA, or freezing layers, needs fewer gradients and less optimizer state{_and_saves(saving)}."
        )
    elif digest.header.device != "cpu" and model.parameter_bytes > 3 * model.parameters:
        remedies.append(f'Loading the model with dtype="bfloat16" halves it{_and_saves(parts.parameters / 2)}.')
    return " ".join(remedies) or "Little but the model itself is left: only a smaller or quantized one needs less."


def _and_saves(size: float, bound: str = "up to") -> str:
    return f" and saves {bound} {format_bytes(size)}" if size > 0 else ""


def _recompute_setting(digest: Digest) -> str | None:
    header, config = digest.header, digest.header.model.config
    if not header.model.can_recompute:
        return None
    if "paddleformers" in header.software:  # it has no `recompute`, and its models read only their configuration
        setting = 'recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1'
        return None if config.get("recompute_granularity") else f"A model configuration with {setting}"
    return None if digest.argument("recompute") or config.get("recompute") else "recompute=True"


def _recomputable_share(digest: Digest) -> float:
    """Recompute drops the activations of all repeated blocks but the one in hand."""
    layers = group_layers(map(layer_figures, digest.layers.values()))
    total = next((layer.activation_bytes for layer in layers if not layer.name), 0)
    blocks = [layer.activation_bytes * (1 - 1 / layer.count) for layer in layers if layer.name.endswith("*")]
    return min(max(blocks, default=0) / total, 1) if total > 0 else 0
