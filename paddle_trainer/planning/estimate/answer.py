"""Answers for a job, as `--json` prints it: the peak on the fullest GPU, whether that fits, and what would."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import paddle

from paddle_trainer.analysis.figures import shown_parts
from paddle_trainer.compat.half_on_cpu import half_precision
from paddle_trainer.compat.simulated_gpu import fused_kernels, recompute_on_cpu
from paddle_trainer.language import Phrase, tr
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocations import mark
from paddle_trainer.planning.estimate.built import UnusableClassError
from paddle_trainer.planning.estimate.config import size_of, sizes_of
from paddle_trainer.planning.estimate.estimator import Estimator, UnknownPassError
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.lazy_model import LazyModel
from paddle_trainer.planning.estimate.method import (
    for_its_class,
    for_its_parts,
    may_go_by_parts,
    why_not_by_class,
    with_unknown_key,
)
from paddle_trainer.planning.estimate.mode_notes import notes_on_modes
from paddle_trainer.planning.estimate.parts.decoder import MULTI_TOKEN
from paddle_trainer.planning.estimate.parts.description import parts_of
from paddle_trainer.planning.estimate.saved_quantization import with_saved_quantization
from paddle_trainer.planning.margin import measure_room, room_on_any_gpu
from paddle_trainer.quantities import parse_budget

Answer = dict[str, Any]

# Switches of a config, and the simulated kernels that they turn on.
_SIMULATED = {
    "use_flash_attention": {"scaled_dot_product_attention", "flash_attention", "flashmask_attention"},
    "use_fused_rms_norm": {"rms_norm_fused"},
    "fuse_rms_norm": {"fused_rms_norm_ext"},
    "use_fused_rope": {"fused_rotary_position_embedding"},
    "apply_rope_fusion": {"fused_rotary_position_embedding"},
}
# The switches of other kernels are turned off. These hold the same tensors either way,
_SAME_UNFUSED = ("use_fused_linear", "fused_linear", "use_fast_layer_norm")
# and these hold fewer when they are on.
_MORE_UNFUSED = (
    *("use_fused_linear_cross_entropy", "use_fused_head_and_loss_fn"),
    *("use_fused_dropout_add", "fused_softmax_with_triangular"),
)
_NO_LOSS = Phrase(
    "The model returns no loss. Your criterion is counted as a cross-entropy on logits for words, or as nothing."
)
_OFFLOADS = Phrase(
    "offload_activations fills whatever room there is. The peak is that of the tensors that cannot leave, and the "
    "margin has the room that it keeps free."
)


def estimate(job: Job, budget: str | None, progress: Callable[[str], object]) -> Answer:
    """Answer by measuring the model's class or, where that cannot be done, a decoder with the same parts."""
    job = with_saved_quantization(job)
    why = why_not_by_class(job)
    if why is None:
        try:
            answer = _answer(for_its_class(job), budget, progress)
        except UnusableClassError as error:
            if not may_go_by_parts(job, error):
                raise with_unknown_key(job, error) from error
            why = tr("{cause}.", cause=error.cause)
        else:
            if not (answer["missing"] and job.config.family):
                return answer | {"method": "class", "parts": [], "why_by_parts": None}
            why = answer["why_missing"]
    job = for_its_parts(job)
    return _answer(job, budget, progress) | {"method": "parts", "parts": parts_of(job).phrases(), "why_by_parts": why}


def _answer(job: Job, budget: str | None, progress: Callable[[str], object]) -> Answer:
    """Given a budget and no layout, take the simplest that fits, or the nearest miss."""
    room = room_on_any_gpu()
    if job.device == "cpu" or (budget and parse_budget(budget).is_share):
        room = measure_room()
    if room.device == "cpu":
        job = replace(job, device="cpu")
    limit = room.resolve(budget) if budget else None
    is_upper_bound = job.is_upper_bound or any(map(job.config.values.get, _MORE_UNFUSED))
    job = _without_unsimulated_kernels(job)
    refusal = job.refusal()
    if refusal:
        raise PlanningError(refusal)

    estimator = Estimator(room, progress)
    with _simulating_its_device(job) as kernels_used:
        whole_model = estimator.whole_model(job)
        _check_length(job, whole_model.sizes)
        layouts = {}
        is_laid_out = job.is_laid_out or job.sharding or job.layout.split_model_modes
        if limit is not None and job.cards > 1 and not is_laid_out:
            possible = list(filter(estimator.can_be_split, job.layouts()))
            fitting = estimator.first_that_fit(possible, limit)
            job = fitting[0] if fitting else min(possible, key=estimator.least)
            layouts["layouts"] = [_offer(estimator, each, limit) for each in fitting]
        answer = _question(job, whole_model, is_upper_bound=is_upper_bound)
        answer |= _memory(estimator, job, limit)
        if limit is not None:
            answer |= _verdict(estimator, job, limit, answer)

    notes = list(job.config.notes)
    if job.config.dtype in ("float16", "bfloat16") and not job.is_half:
        notes.append(
            tr("The weights were saved in {dtype}. To train in that, add --precision {dtype}.", dtype=job.config.dtype)
        )
    if not (answer["missing"] or job.by_parts):
        notes += _notes_on_kernels(job, kernels_used)
    answer["notes"] = [*notes, *notes_on_modes(job), *whole_model.notes, *answer["notes"], *estimator.notes]
    return answer | layouts


def _without_unsimulated_kernels(job: Job) -> Job:
    """Turn off the config's kernels that cannot run in a probe, each with a note."""
    values = dict(job.config.values)
    notes = []
    for key in (*_SIMULATED, *_SAME_UNFUSED, *_MORE_UNFUSED):
        why = _why_turned_off(job, key)
        if why and values.get(key):
            notes.append(why)
            values[key] = False
    if job.device == "cpu":  # PaddleFormers has some on by default
        values |= dict.fromkeys(_SIMULATED, False)
    config = replace(job.config, values=values).with_notes(*notes)
    return replace(job, config=config, flash_attention=job.flash_attention or bool(values.get("use_flash_attention")))


def _why_turned_off(job: Job, key: str) -> str | None:
    if key in _SAME_UNFUSED:
        return tr('"{key}" is left out, which keeps the peak.', key=key)
    if key in _MORE_UNFUSED:
        return tr('"{key}" is left out, which overstates the peak.', key=key)
    if job.device == "cpu":
        return tr('"{key}" changes nothing on a CPU.', key=key)
    if key == "use_flash_attention" and not job.is_half:
        return tr('"{key}" changes nothing in float32.', key=key)
    return None


def _notes_on_kernels(job: Job, used: set[str]) -> Iterator[str]:
    switches = job.config.values | {"use_flash_attention": job.flash_attention}
    for key, kernels in _SIMULATED.items():
        if switches.get(key) and not kernels & used:
            yield tr('"{key}" changes nothing in {architecture}.', key=key, architecture=job.config.architecture)
    if used:
        yield tr("The tensors of these GPU kernels are calculated: {kernels:names}.", kernels=sorted(used))


@contextlib.contextmanager
def _simulating_its_device(job: Job) -> Iterator[set[str]]:
    """Run on the CPU, whatever this machine has. It yields a set that gets the name of each fused kernel called."""
    kernels_used: set[str] = set()
    with contextlib.ExitStack() as stack:
        stack.callback(paddle.set_device, paddle.get_device())
        paddle.set_device("cpu")
        if job.device != "cpu":
            stack.enter_context(fused_kernels(kernels_used))
            stack.enter_context(recompute_on_cpu())
        if job.is_half:
            stack.enter_context(half_precision(job.precision, job.amp_level, report=mark))
        yield kernels_used


def _check_length(job: Job, sizes: dict[str, int]) -> None:
    known = sizes | job.config.values
    most = known.get("max_position_embeddings") or known.get("n_positions")
    if most and job.seq_len > most and not known.get("rope_scaling"):
        raise ConfigError(
            tr("it allows {most:,} positions, and the length is {seq_len:,}", most=most, seq_len=job.seq_len)
        )


def _question(job: Job, model: LazyModel, *, is_upper_bound: bool) -> Answer:
    routed = model.count(lambda name, weight: weight.is_routed and name.block is not None)
    idle_share = 1 - size_of(model.sizes, "experts_for_a_token", 1) / size_of(model.sizes, "experts", 1)
    return {
        "architecture": job.config.architecture,
        "layers": job.config.depth,
        "parameters": model.parameters,
        "active_parameters": model.parameters - job.config.vision_parameters - round(routed * idle_share),
        "multi_token_parameters": model.count(lambda name, _: name.name.startswith(MULTI_TOKEN)),
        "vision_parameters": job.config.vision_parameters,
        "batch_size": job.batch_size,
        "seq_len": job.seq_len,
        "recompute": job.recompute,
        "optimizer": job.optimizer,
        "precision": job.precision,
        "lora_rank": job.lora,
        "device": job.device,
        "cards": job.cards,
        "arguments": job.arguments,
        "calculated": ["parameters", "gradients", "optimizer", "inputs"],
        "upper_bounds": ["activations", "temporaries"] if is_upper_bound else [],
    }


def _memory(estimator: Estimator, job: Job, limit: int | None) -> Answer:
    """Give the peak and its parts or, if no small model tells them, only the weights and their state."""
    steady = estimator.least_steady(job)
    try:
        return _peak(estimator, job) | {"offloaded": estimator.offloaded(job, limit)}
    except UnknownPassError as error:
        return {
            **dict.fromkeys(("measured", "peak_bytes", "margin_bytes", "margin")),
            "breakdown": {part: getattr(steady, part) for part in ("parameters", "gradients", "optimizer")},
            "offloaded": {"optimizer": steady.state_on_host} if steady.state_on_host else {},
            "missing": ["activations", "temporaries", "inputs", "other"],
            "why_missing": str(error),
            "notes": [],
        }


def _peak(estimator: Estimator, job: Job) -> Answer:
    formulas = estimator.formulas(job)
    rank, forecast = estimator.ranks(job)[0]
    peak = forecast.peak(job.choice)
    margin = forecast.margin(job.choice)
    breakdown = forecast.breakdown(job.choice)
    notes = []
    if not formulas.has_own_loss:
        notes.append(_NO_LOSS.say())
    if job.choice.offload_activations:
        notes.append(_OFFLOADS.say())
    if job.choice.offload_optimizer_state and job.device == "cpu":
        notes.append(tr("offload_optimizer_state changes nothing on a CPU."))
    if job.pipeline_parallel > 1:
        notes.append(tr("The fullest GPU has stage {stage} of the pipeline.", stage=rank.stage))
    if job.sharding == "stage3" and peak <= rank.unsharded_bytes + breakdown.inputs + breakdown.other:
        notes.append(tr("The peak comes before training: each GPU builds the whole model, and then shards it."))
    answer = {
        "measured": {"device": "cpu", "precision": job.precision, "layers": formulas.depths, "error": formulas.error},
        "peak_bytes": peak,
        "breakdown": shown_parts(breakdown),
        "margin_bytes": margin,
        "margin": estimator.room.describe(margin),
        "missing": [],
        "notes": notes,
    }
    if sizes_of(estimator.lazy_model(job).sizes, "experts"):
        answer["worst_routing_peak_bytes"] = max(peak, estimator.peak(job, routes_evenly=False))
    return answer


def _verdict(estimator: Estimator, job: Job, limit: int, answer: Answer) -> Answer:
    """Say whether the job fits. `fits` is None where only a bound is known, and that does not decide it."""
    verdict: Answer = {"budget_bytes": limit, "fits": None, "largest_batch_size": None}
    if estimator.least(job) > limit:
        verdict["fits"] = False
    if answer["missing"]:
        return verdict
    whole_batches = job.choice.in_whole_batches()
    verdict["largest_batch_size"] = min(each.largest_batch(limit, whole_batches) for _, each in estimator.ranks(job))
    verdict["fit"] = None
    if estimator.needed(job) <= limit:
        verdict["fits"] = True
        return verdict
    if not answer["upper_bounds"]:
        verdict["fits"] = False
    fitted = estimator.with_levers_that_fit(job, limit)
    if fitted:
        verdict["fit"] = _offer(estimator, fitted, limit)
    return verdict


def _offer(estimator: Estimator, job: Job, limit: int) -> Answer:
    peak = estimator.peak(job)
    return {
        "arguments": job.arguments,
        "peak_bytes": peak,
        "margin_bytes": estimator.needed(job) - peak,
        "offloaded": estimator.offloaded(job, limit),
    }
