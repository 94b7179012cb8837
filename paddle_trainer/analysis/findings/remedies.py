"""Advises what shrinks a peak. Nothing is offered that the run already uses, would refuse, or would hardly notice."""

import math
from collections.abc import Iterable, Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import BATCH_PARTS, RankSummary, largest_part
from paddle_trainer.analysis.findings.diagnosis import Advice, SettingValues
from paddle_trainer.analysis.findings.lengths import shorten_rows
from paddle_trainer.analysis.findings.own_loops import shrink_peak_of_loop
from paddle_trainer.analysis.findings.step_memory import bucket_bytes, traced_step_memory, traced_workload
from paddle_trainer.analysis.wording.settings import Value
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.pricing import Saving, StepMemory, Workload
from paddle_trainer.trace.records import Breakdown, Header, Peak

_LEAST_SAVING = 0.05  # of the peak
_MOST_REMEDIES = 3
_FULL_RECOMPUTE: SettingValues = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
_FLASH_ATTENTION_MODELS = ("gemma", "gpt", "llama", "mistral", "mixtral", "qwen", "qwen2", "qwen2_moe")
_FLASH_MASK: SettingValues = {"_attn_implementation": "flashmask", "use_attn_mask_startend_row_indices": True}


def shrink_peak(digest: Digest, rank: RankSummary) -> list[Advice]:
    """Advise how to lower a rank's tensor peak, with what saves most first."""
    if not digest.header.has_trainer:
        return shrink_peak_of_loop(digest, rank)
    peak = digest.highest_peak()
    if peak is None:
        return [least_memory(digest, None) or Advice("shorten_rows")]
    fitted = _settings_that_fitted(digest, peak)
    if fitted:
        return [Advice("what_fitted", fitted)]
    if peak.phase == "callback":
        return [no_grad_in_callback(peak.callback)]
    if peak.phase == "load":
        return [Advice("load_apart")]

    part = largest_part(peak.parts)
    if peak.stage != "train" and part in (*BATCH_PARTS, "other"):
        return _shrink_evaluation(digest, peak)
    if part == "other":
        return [Advice("find_holder")]
    candidates: list[Advice] = []
    if peak.stage == "train":
        candidates += _for_the_pass(digest, traced_workload(digest, peak.shape), traced_step_memory(digest, peak))
    if part in BATCH_PARTS:
        return _best(candidates, peak.bytes) or [shorten_rows(digest, peak.shape)]
    candidates += _for_the_state(digest, peak.parts)
    return _best(candidates, peak.bytes) or [Advice("smaller_model")]


def shrink_state(digest: Digest, parts: Breakdown) -> list[Advice]:
    """Advise how to lower what stays between steps."""
    return _best(_for_the_state(digest, parts), parts.parameters) or [Advice("smaller_model")]


def least_memory(digest: Digest, shape: tuple[int, ...] | None, more: SettingValues | None = None) -> Advice | None:
    """Advise every lever at its lightest, and `more`, for when nothing says how much is too much."""
    work = traced_workload(digest, shape)
    settings: dict[str, Value] = {}
    if _needs_smaller_batches(work) and _share_in_flight(digest, 1) < 1:
        settings |= smaller_batches(digest, 1)
    settings |= lightest_settings(work)
    settings |= more or {}
    if not settings:
        return None
    return Advice("least_memory", settings)


def next_settings(work: Workload) -> dict[str, int]:
    """Return the next value of each lever that has one."""
    values = {lever.setting: lever.next_value(work) for lever in LEVERS}
    return {setting: value for setting, value in values.items() if value is not None}


def lightest_settings(work: Workload) -> dict[str, int]:
    """Return the value that needs least memory, of each lever that has one."""
    values = {lever.setting: lever.lightest_value(work) for lever in LEVERS}
    return {setting: value for setting, value in values.items() if value is not None}


def smaller_batches(digest: Digest, samples: int) -> SettingValues:
    """Return the settings that make the same step of batches of this size. There are none unless it divides."""
    batch_size = digest.argument("per_device_train_batch_size")
    if samples >= batch_size or batch_size % samples or not digest.layout.can_accumulate:
        return {}
    batches = max(digest.argument("gradient_accumulation_steps"), 1) * batch_size // samples
    return {"per_device_train_batch_size": samples, "gradient_accumulation_steps": batches}


def no_grad_in_callback(name: str | None) -> Advice:
    if name:
        return Advice("no_grad.callback", figures={"callback": name})
    return Advice("no_grad.any_callback")


def predictions_dominate(digest: Digest, stage: str, parts: Breakdown | None, *, on_device: bool) -> bool:
    """Tell whether a peak is due to collected predictions. Each batch copies them, which counts as temporaries."""
    collected = digest.predictions.get(stage)
    if collected is None:
        return False
    size = collected.rows * collected.row_bytes
    if on_device and collected.on_host and digest.header.device != "cpu":  # all but the latest batches have been moved
        size = min(size, size * digest.argument("eval_accumulation_steps") // max(collected.batches, 1))
    return parts is None or 4 * size > parts.activations + parts.temporaries


def _settings_that_fitted(digest: Digest, peak: Peak) -> SettingValues:
    """Return the values that `auto_micro_batch` ended at, if the peak is from before it found them."""
    choice = digest.choices.get("train")
    if not (choice and choice.reason == "out_of_memory" and peak.stage == "train" and 0 < peak.step <= choice.step):
        return {}
    chosen = {lever.setting: digest.lever_value(lever.setting) for lever in LEVERS}
    if choice.size >= digest.argument("per_device_train_batch_size"):
        del chosen["micro_batch_size"]
    return {setting: value for setting, value in chosen.items() if value and value != digest.argument(setting)}


def _best(candidates: Iterable[Advice], peak: float) -> list[Advice]:
    worthwhile = [advice for advice in candidates if advice.saving.bytes >= _LEAST_SAVING * peak]
    return sorted(worthwhile, key=lambda advice: -advice.saving.bytes)[:_MOST_REMEDIES]


def _levers(work: Workload, memory: StepMemory) -> Iterator[Advice]:
    for lever in LEVERS:
        value = lever.next_value(work)
        if value is not None:
            yield Advice(f"lever.{lever.setting}", {lever.setting: value}, lever.saving(value, work, memory))


def _for_the_pass(digest: Digest, work: Workload, memory: StepMemory) -> Iterator[Advice]:
    """Yield our levers, and then the settings of upstream's own."""
    yield from _levers(work, memory)
    saved = memory.saving(lambda moment: moment.fixed + moment.growing - moment.recomputable).bytes
    yield from fleets_checkpointing(digest, saved)
    if _needs_smaller_batches(work):
        yield from _accumulation(digest, work, memory)

    header = digest.header
    has_one_backward = digest.argument("gradient_accumulation_steps") <= 1 and not digest.splits_batches
    has_plain_gradients = header.world_size == 1 and not digest.layout.master_gradients
    if header.arguments.get("release_grads") is False and has_one_backward and has_plain_gradients:
        saving = memory.saving(lambda moment: moment.fixed + moment.growing - moment.unmade_gradients)
        yield Advice("release_gradients", {"release_grads": True}, saving)

    has_kernel = header.device.startswith("gpu") and digest.layout.precision != "float32"
    if has_kernel and not digest.layout.fleet_model and _could_fuse_attention(header):  # PaddleFleet always does
        saving = Saving(_attention_score_bytes(digest, work.shape))
        yield Advice("flash_attention", saving=saving, by_setting=Advice("flash_attention.by_setting", _FLASH_MASK))


def fleets_checkpointing(digest: Digest, saved: float = 0) -> list[Advice]:
    """Advise PaddleFleet's own gradient checkpointing, since ours stands aside. What is `saved` is only a guess."""
    if not digest.layout.fleet_model or digest.header.model.config.get("recompute_granularity") == "full":
        return []
    by_setting = Advice("fleets_checkpointing.by_setting", _FULL_RECOMPUTE)
    return [Advice("fleets_checkpointing", saving=Saving(saved), by_setting=by_setting)]


def _could_fuse_attention(header: Header) -> bool:
    config = header.model.config
    if "paddleformers" in header.software:
        return config.get("_attn_implementation") == "eager"
    return config.get("model_type") in _FLASH_ATTENTION_MODELS and config.get("use_flash_attention") is False


def _attention_score_bytes(digest: Digest, shape: tuple[int, ...] | None) -> float:
    """Return what the blocks that are not recomputed keep of attention scores, in half precision."""
    model = digest.header.model
    heads = model.config.get("num_attention_heads")
    if not (shape and isinstance(heads, int)):
        return 0
    keeping = sum(not (name in digest.layers and digest.layers[name].reruns) for name in model.blocks)
    return 2 * math.prod(shape) * shape[-1] * heads * max(keeping, 1) / digest.layout.tensor_degree


def _needs_smaller_batches(work: Workload) -> bool:
    """Tell whether micro-batches cannot do the job of a smaller batch, as with samples packed into one."""
    return not (work.can_split_loss and (work.samples > 1 or work.in_use["micro_batch_size"]))


def _accumulation(digest: Digest, work: Workload, memory: StepMemory) -> Iterator[Advice]:
    batch_size = digest.argument("per_device_train_batch_size")
    for samples in range(batch_size // 2, 0, -1):
        settings, share = smaller_batches(digest, samples), _share_in_flight(digest, samples)
        if settings and share < 1:
            saving = memory.saving_of_fewer_samples(share)
            is_whole = work.shape and work.shape[0] == batch_size and not digest.splits_batches
            if not is_whole:
                saving = Saving(saving.bytes)
            yield Advice("accumulate", settings, saving)
            return


def _share_in_flight(digest: Digest, samples: int) -> float:
    """Return the share of samples still held with batches of this size. A pipeline holds a batch for each stage."""
    batch_size, stages = digest.argument("per_device_train_batch_size") or 1, digest.layout.pipeline_degree
    batches = max(digest.argument("gradient_accumulation_steps"), 1)
    return samples * min(batches * batch_size // samples, stages) / (batch_size * min(batches, stages))


def _for_the_state(digest: Digest, parts: Breakdown) -> Iterator[Advice]:
    """Yield advice whose saving is only a guess, since it depends on sizes that a trace lacks, such as LoRA's rank."""
    model, layout = digest.header.model, digest.layout
    # Without master gradients, PaddleFormers' stage 1 fails as it starts.
    if layout.may_shard and (layout.master_gradients or "paddleformers" not in digest.header.software):
        saved = parts.optimizer * (1 - 1 / layout.data_degree) + bucket_bytes(digest, parts)
        yield Advice("shard", {"sharding": "stage1"}, Saving(saved))
    if 2 * model.trainable_parameters > model.parameters:
        by_setting = Advice("lora.by_setting", {"fine_tuning": "lora"})
        yield Advice("lora", saving=Saving(parts.gradients + parts.optimizer), by_setting=by_setting)
    elif digest.header.device != "cpu" and model.parameter_bytes > 3 * model.parameters and not layout.casts_parameters:
        dtype, compute_type = ("float16", "fp16") if layout.precision == "float16" else ("bfloat16", "bf16")
        by_setting = Advice("half_precision.by_setting", {"compute_type": compute_type, "fp16_opt_level": "O2"})
        yield Advice(
            "half_precision", saving=Saving(parts.parameters / 2), figures={"dtype": dtype}, by_setting=by_setting
        )


def _shrink_evaluation(digest: Digest, peak: Peak) -> list[Advice]:
    if predictions_dominate(digest, peak.stage, peak.parts, on_device=True):
        return [Advice("reduce_logits")]
    work = traced_workload(digest, peak.shape, peak.stage)
    memory = traced_step_memory(digest, peak)
    # A lever goes first, and only where it saves more than half the batch size does.
    advice = [lever for lever in _levers(work, memory) if lever.saving.bytes > memory.in_pass / 2]
    if work.samples > 1:
        advice.append(Advice("evaluate_fewer", {"per_device_eval_batch_size": work.samples // 2}))
    return advice or [shorten_rows(digest, peak.shape)]
