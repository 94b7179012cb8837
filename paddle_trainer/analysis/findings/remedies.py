"""What shrinks a peak. No remedy is offered that the run already uses, would refuse, or would hardly notice."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import asdict, replace

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Evidence, Finding, Parts, RankSummary, Remedy, Severity
from paddle_trainer.analysis.findings.savings import Saving, Savings, logits_bytes
from paddle_trainer.trace.records import Breakdown
from paddle_trainer.units import format_bytes

BATCH_PARTS = ("activations", "temporaries", "inputs")
REDUCE_LOGITS = Remedy(
    id="reduce_logits",
    text="Give the Trainer a preprocess_logits_for_metrics that keeps only what compute_metrics needs, such as "
    "lambda logits, labels: logits.argmax(-1).",
)
FIND_HOLDER = Remedy(
    id="find_holder",
    text="Look for tensors that a callback or the model keeps; store loss.item() or tensor.detach() instead.",
)
SHORTEN_ROWS = Remedy(id="shorten_rows", text="No setting would save much more, so shorten the longest samples.")
LOAD_APART = Remedy(
    id="load_apart",
    text="The checkpoint's tensors are held beside the model's. For the best one, leave out load_best_model_at_end, "
    "and load it in a new process.",
)
_SMALLER_MODEL = Remedy(
    id="smaller_model", text="Little but the model itself is left: only a smaller or quantized one needs less."
)
_OURS = {"micro_batch_size", "auto_micro_batch", "loss_chunk_size", "recompute_layers"}
_WORTH_SAYING = 0.05  # of the peak
_MOST_REMEDIES = 3
_CHUNKS = 8  # more would save little, and take time
_LARGEST_CHUNK = 1024
_READ_THE_FLASH_SWITCH = ("gemma", "gpt", "llama", "mistral", "mixtral", "qwen", "qwen2", "qwen2_moe")

Settings = dict[str, int | str]
Shape = tuple[int, ...] | None
Offer = tuple[float, Remedy]  # with the bytes that it is expected to save, stated or not


def found(
    name: str,
    severity: Severity,
    message: str,
    remedies: Sequence[Remedy],
    rank: int | None = None,
    **evidence: Evidence | None,
) -> Finding:
    known = {key: value for key, value in evidence.items() if value is not None}
    bare = Finding(id=name, severity=severity, message=message, advice="", remedies=[], rank=rank, evidence=known)
    return with_remedies(bare, remedies)


def with_remedies(finding: Finding, remedies: Iterable[Remedy]) -> Finding:
    remedies = list(remedies)
    return replace(finding, remedies=remedies, advice=" ".join(remedy.text for remedy in remedies))


def setting(settings: Settings, effect: str, saves: int | None = None) -> Remedy:
    """Its text is made from its settings, so that what a program applies is what a person reads."""
    first, *rest = (
        f"{name}={json.dumps(value) if isinstance(value, str) else value}" for name, value in settings.items()
    )
    text = f"{first}{' with ' if rest else ''}{' and '.join(rest)} {effect}"
    text += f" and saves {format_bytes(saves)}." if saves else "."
    return Remedy(id=next(iter(settings)), text=text, settings=settings, saves_bytes=saves)


def with_our_arguments(finding: Finding, digest: Digest) -> Finding:
    """Our trainer also runs on upstream's own arguments, which would reject ours."""
    if digest.header.model.has_our_arguments or not any(_OURS & each.settings.keys() for each in finding.remedies):
        return finding
    module = "paddle_trainer.formers" if "paddleformers" in digest.header.software else "paddle_trainer"
    text = f"First import TrainingArguments from {module}, or mix TracingArguments into your own."
    return with_remedies(finding, [*finding.remedies, Remedy(id="our_arguments", text=text)])


def largest_part(parts: Parts | Breakdown) -> tuple[str, int]:
    sizes: dict[str, int] = asdict(parts)
    return max(sizes.items(), key=lambda item: item[1])


def shrink_peak(digest: Digest, rank: RankSummary) -> list[Remedy]:
    peak, parts = rank.peak, rank.breakdown
    if not (parts and peak.stage and peak.tensor_bytes):
        return [least_memory(digest, None) or SHORTEN_ROWS]
    if peak.stage == "train" and (recovered := _recovered_with(digest, peak.step)):
        return [setting(recovered, "starts from what fitted, without the attempts that failed")]
    if peak.phase in ("callback", "load"):
        return [for_callback(digest.peaks[peak.stage].callback) if peak.phase == "callback" else LOAD_APART]
    part = largest_part(parts)[0]
    if peak.stage != "train" and part in (*BATCH_PARTS, "other"):
        return shrink_evaluation(digest, peak.stage, parts, peak.batch_shape)
    if part == "other":
        return [FIND_HOLDER]
    offers = (
        list(_for_the_pass(digest, Savings(digest, peak, parts), peak.batch_shape)) if peak.stage == "train" else []
    )
    if part in BATCH_PARTS:
        return _best(offers, peak.tensor_bytes) or [SHORTEN_ROWS]
    return _best([*offers, *_for_the_state(digest, parts)], peak.tensor_bytes) or [_SMALLER_MODEL]


def _recovered_with(digest: Digest, step: int | None) -> Settings:
    """The sizes that `auto_micro_batch` ended at, if the peak is from before it found them."""
    choice = digest.choices.get("train")
    if not (choice and choice.reason == "out_of_memory" and step and step <= choice.step):
        return {}
    sizes = {
        "micro_batch_size": choice.size if choice.size < digest.argument("per_device_train_batch_size") else 0,
        "loss_chunk_size": choice.loss_chunk_size,
        "recompute_layers": choice.recompute_layers,
    }
    return {name: size for name, size in sizes.items() if size and size != digest.argument(name)}


def for_callback(name: str | None) -> Remedy:
    text = f"If {name or 'the callback'} runs the model, do so under paddle.no_grad(), and on fewer samples at a time."
    return Remedy(id="no_grad", text=text)


def shrink_state(digest: Digest, parts: Parts) -> list[Remedy]:
    return _best(list(_for_the_state(digest, parts)), parts.parameters) or [_SMALLER_MODEL]


def _best(offers: list[Offer], peak: int) -> list[Remedy]:
    ordered = sorted(offers, key=lambda offer: -offer[0])
    return [remedy for saving, remedy in ordered if saving >= _WORTH_SAYING * peak][:_MOST_REMEDIES]


def _offer(settings: Settings, effect: str, saving: Saving) -> Offer:
    return saving.bytes, setting(settings, effect, saving.stated)


def _for_the_pass(digest: Digest, savings: Savings, shape: Shape) -> Iterator[Offer]:
    model, rows = digest.header.model, rows_in_a_pass(digest, shape)
    splits_loss = digest.splitting.get("train", "weights" if model.splits_loss else "backbone") != "backbone"
    if can_split(digest) and rows > 1:
        saving = savings.of_micro_batches(rows // 2 / rows) if splits_loss else savings.of_split_backbone(rows)
        yield _offer({"micro_batch_size": rows // 2}, "runs the same batch in parts", saving)
    if not (can_split(digest) and splits_loss and (rows > 1 or digest.micro_batch_size("train"))):
        yield from _accumulating(digest, savings, shape)
    if recompute := recompute_all(digest):
        yield _offer(recompute, "turns on gradient checkpointing", savings.of_recompute())
    if shape and (chunks := chunk_loss(digest, shape)):
        share = int(chunks["loss_chunk_size"]) / math.prod(shape)
        yield _offer(chunks, "makes the logits a chunk at a time", savings.of_loss_chunks(share))
    yield from _upstreams_own(digest, savings, shape)


def _upstreams_own(digest: Digest, savings: Savings, shape: Shape) -> Iterator[Offer]:
    """These cost no time."""
    header, config = digest.header, digest.header.model.config
    one_backward = digest.argument("gradient_accumulation_steps") <= 1 and not digest.splits_batches
    plain = header.world_size == 1 and not digest.layout.master_gradients
    if header.arguments.get("release_grads") is False and one_backward and plain:
        yield _offer({"release_grads": True}, "frees the gradients between steps", savings.of_releasing_gradients())
    has_kernel = header.device.startswith("gpu") and digest.layout.precision != "float32"
    if has_kernel and config.get("use_flash_attention") is False and config.get("model_type") in _READ_THE_FLASH_SWITCH:
        text = "use_flash_attention=True in the model's configuration keeps no attention scores, on Ampere or later."
        yield _attention_scores(digest, shape), Remedy(id="flash_attention", text=text)


def _attention_scores(digest: Digest, shape: Shape) -> float:
    """In half precision."""
    model = digest.header.model
    heads = model.config.get("num_attention_heads")
    if not (shape and isinstance(heads, int)):
        return 0
    keeping = sum(not (name in digest.layers and digest.layers[name].reruns) for name in model.blocks)
    return 2 * math.prod(shape) * shape[-1] * heads * max(keeping, 1) / digest.layout.tensor_degree


def _accumulating(digest: Digest, savings: Savings, shape: Shape) -> Iterator[Offer]:
    batch = digest.argument("per_device_train_batch_size")
    for rows in range(batch // 2, 0, -1):
        if (settings := smaller_batches(digest, rows)) and (share := _share_in_flight(digest, rows)) < 1:
            saving = savings.of_fewer_rows(share)
            is_whole = shape and shape[0] == batch and not digest.splits_batches  # and not packed into fewer rows
            yield _offer(settings, "keeps the samples of a step", saving if is_whole else Saving(saving.bytes))
            return


def _share_in_flight(digest: Digest, rows: int) -> float:
    """A pipeline's first stage holds one batch for each stage, if a step has that many."""
    batch, stages = digest.argument("per_device_train_batch_size") or 1, digest.layout.pipeline_degree
    batches = max(digest.argument("gradient_accumulation_steps"), 1)
    return rows * min(batches * batch // rows, stages) / (batch * min(batches, stages))


def _for_the_state(digest: Digest, parts: Parts) -> Iterator[Offer]:
    """What these save depends on sizes that a trace lacks, such as LoRA's rank."""
    model, layout = digest.header.model, digest.layout
    if layout.may_shard:
        yield _offer(
            {"sharding": "stage1"},
            "splits the optimizer's state",
            Saving(parts.optimizer * (1 - 1 / layout.data_degree)),
        )
    if 2 * model.trainable_parameters > model.parameters:
        text = "LoRA, or freezing layers, does without most of the gradients and the optimizer's state."
        yield parts.gradients + parts.optimizer, Remedy(id="lora", text=text)
    elif digest.header.device != "cpu" and model.parameter_bytes > 3 * model.parameters and not layout.casts_parameters:
        dtype = "float16" if layout.precision == "float16" else "bfloat16"
        yield (
            parts.parameters / 2,
            Remedy(id="half_precision", text=f'Loading the model with dtype="{dtype}" halves it.'),
        )


def shrink_evaluation(digest: Digest, stage: str, parts: Parts | Breakdown | None, shape: Shape) -> list[Remedy]:
    if predictions_dominate(digest, stage, parts, on_device=True):
        return [REDUCE_LOGITS]
    rows = rows_in_a_pass(digest, shape, stage)
    remedies = (
        [setting({"per_device_eval_batch_size": rows // 2}, "evaluates fewer samples at a time")] if rows > 1 else []
    )
    chunks = chunk_loss(digest, shape, stage) if shape else {}
    if chunks and parts and 3 * logits_bytes(digest.header.model, shape) > parts.activations + parts.temporaries:
        remedies.insert(0, setting(chunks, "makes the logits a chunk at a time"))
    return remedies or [SHORTEN_ROWS]


def predictions_dominate(digest: Digest, stage: str, parts: Parts | Breakdown | None, *, on_device: bool) -> bool:
    """Adding a batch to the pile copies it, and the copy counts among the temporaries."""
    if (pile := digest.predictions.get(stage)) is None:
        return False
    size = pile.rows * pile.row_bytes
    if on_device and pile.on_host and digest.header.device != "cpu":  # all but the latest batches have been moved
        size = min(size, size * digest.argument("eval_accumulation_steps") // max(pile.batches, 1))
    return parts is None or 4 * size > parts.activations + parts.temporaries


def least_memory(digest: Digest, shape: Shape) -> Remedy | None:
    """Every lever at its end, for when nothing says how much is too much."""
    settings: Settings = {}
    splits = can_split(digest) and digest.header.model.splits_loss
    if splits and rows_in_a_pass(digest, shape) > 1:
        settings = {"micro_batch_size": 1}
    elif not (splits and digest.micro_batch_size("train")) and _share_in_flight(digest, 1) < 1:
        settings = smaller_batches(digest, 1)
    settings |= recompute_all(digest) | (chunk_loss(digest, shape[1:]) if shape else {})
    return setting(settings, "needs the least memory") if settings else None


# Each lever gives its settings, or none if the run cannot use it or has nothing left of it.


def rows_in_a_pass(digest: Digest, shape: Shape, stage: str = "train") -> int:
    rows = shape[0] if shape else digest.argument(f"per_device_{'train' if stage == 'train' else 'eval'}_batch_size")
    is_split = stage == "train" or digest.splitting.get(stage) != "backbone"
    return (
        min(rows, digest.micro_batch_size(stage) or rows)
        if is_split and digest.splitting.get(stage) != "whole"
        else rows
    )


def can_split(digest: Digest) -> bool:
    method = digest.splitting.get("train")
    return not digest.layout.micro_batch_refusal and (method != "whole" if method else digest.header.model.can_split)


def smaller_batches(digest: Digest, rows: int) -> Settings:
    batch, batches = digest.argument("per_device_train_batch_size"), digest.argument("gradient_accumulation_steps")
    if rows >= batch or batch % rows:
        return {}
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": max(batches, 1) * batch // rows}


def recompute_all(digest: Digest) -> Settings:
    blocks = digest.header.model.blocks
    reruns = [digest.layers[name].reruns for name in blocks if name in digest.layers]
    is_spent = digest.lever("recompute_layers") >= len(blocks) or (reruns and all(reruns))
    return {} if is_spent else {"recompute_layers": len(blocks)}


def chunk_loss(digest: Digest, shape: tuple[int, ...], stage: str = "train") -> Settings:
    """Evaluation that collects predictions needs the logits."""
    if not digest.header.model.can_chunk or stage in digest.predictions or stage == "test":
        return {}
    in_use = digest.lever("loss_chunk_size", stage)
    size = min(min(in_use or math.inf, math.prod(shape)) // _CHUNKS, _LARGEST_CHUNK)
    return {"loss_chunk_size": 1 << int(size).bit_length() - 1} if size >= 1 else {}
