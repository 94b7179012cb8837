"""Describes a traced pass in the terms that levers state their savings in."""

import math
from dataclasses import replace
from itertools import accumulate, takewhile

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.pricing import Moment, StepMemory, Workload, logits_bytes
from paddle_trainer.trace.records import Breakdown, Layer, Peak

_ALIGNMENT = 256  # a device rounds each tensor up to it, so small ones do not shrink


def traced_workload(digest: Digest, shape: tuple[int, ...] | None, stage: str = "train") -> Workload:
    """Describe a pass of this stage on a batch of this shape."""
    model = digest.header.model
    measured_blocks = [digest.layers[name] for name in model.blocks if name in digest.layers]
    return Workload(
        model=model,
        layout=digest.layout,
        trains=stage == "train",
        shape=shape,
        samples=_samples_in_a_pass(digest, shape, stage),
        in_use={lever.setting: digest.lever_value(lever.setting, stage) for lever in LEVERS},
        splitting=_splitting(digest),
        needs_logits=stage == "test" or stage in digest.predictions,
        recomputes_every_block=bool(measured_blocks) and all(block.reruns for block in measured_blocks),
        on_accelerator=digest.header.device != "cpu",
    )


def _samples_in_a_pass(digest: Digest, shape: tuple[int, ...] | None, stage: str) -> int:
    if shape:
        samples = shape[0]
    elif stage == "train":
        samples = digest.argument("per_device_train_batch_size")
    else:
        samples = digest.argument("per_device_eval_batch_size")
    method = digest.splitting.get(stage)
    if method == "whole" or (method == "backbone" and stage != "train"):
        return samples
    return min(samples, digest.lever_value("micro_batch_size", stage) or samples)


def _splitting(digest: Digest) -> str:
    """Return how training's batches were split or, if they never were, how they would be."""
    model = digest.header.model
    if "train" in digest.splitting:
        return digest.splitting["train"]
    if not model.can_split:
        return "whole"
    if model.splits_loss:
        return "weights"
    return "backbone"


def traced_step_memory(digest: Digest, peak: Peak) -> StepMemory:
    """Describe the step that had the peak. Without its layers' figures, it has one moment of unknown accuracy."""
    model, root = digest.header.model, digest.layers.get("")
    parts = peak.parts
    in_pass = parts.activations + parts.temporaries
    logits = logits_bytes(model, math.prod(peak.shape or [0]))
    body = max(parts.activations - logits, 0)
    recomputable = body * (1 - 1 / max(len(model.blocks), 1))
    memory = StepMemory(
        peak=peak.bytes,
        resting=peak.bytes - in_pass,
        moments=[Moment(0, in_pass, recomputable, parts.gradients)],
        logits=logits,
        body=body,
        buckets=bucket_bytes(digest, parts),
        outside_passes=max(digest.steps.phase_peak(phase) for phase in ("data", "optimizer", "other")),
        other_stages=max((other.bytes for other in digest.peaks.values() if other.stage != "train"), default=0),
    )
    is_one_pass = digest.layout.pipeline_degree == 1 and digest.splitting.get("train") != "backbone"
    is_like_measured = peak.stage == "train" and is_one_pass
    rest = digest.rest_before_layers
    if is_like_measured and peak.shape and rest and root and root.shape and root.backward_peak:
        scale = math.prod(peak.shape) / max(math.prod(root.shape), 1)
        memory = _with_layers(memory, digest, parts, scale, rest)
    return replace(memory, unshrinkable=_unshrinkable(digest, parts, memory.head_gradient))


def bucket_bytes(digest: Digest, parts: Breakdown) -> float:
    if not digest.layout.may_shard or digest.splits_batches:
        return 0
    model = digest.header.model
    trained = model.parameter_bytes * model.trainable_parameters / max(model.parameters, 1)
    return max(parts.gradients - trained, 0)


def _unshrinkable(digest: Digest, parts: Breakdown, head_gradient: float) -> float:
    size = 0.0
    if digest.layout.precision != "float32" and not digest.layout.casts_parameters:
        size += parts.parameters / 2  # AMP O1 keeps a half-precision copy of each weight
    chunk = logits_bytes(digest.header.model, digest.lever_value("loss_chunk_size"))
    if chunk:
        size += chunk + head_gradient
    return size


def _with_layers(memory: StepMemory, digest: Digest, parts: Breakdown, scale: float, rest: int) -> StepMemory:
    """Add a moment for each layer's backward.

    The peak's batch has `scale` times the tokens of the measured one, which began with `rest` bytes alive.
    """
    layers = list(digest.layers.values())
    blocks = [digest.layers[name] for name in digest.header.model.blocks if name in digest.layers]
    block_numbers = {block.name: number for number, block in enumerate(blocks)}
    block_of = {layer.name: _enclosing_block(layer.name, block_numbers) for layer in layers}
    outside = [layer for layer in layers if block_of[layer.name] is None]
    embeddings = set()
    if blocks:
        leading = takewhile(lambda layer: block_of[layer.name] is None, layers)
        embeddings = {layer.name for layer in leading if layer.own_trained_bytes and layer.type.endswith("Embedding")}

    # Attention grows faster than the tokens, so the blocks get whatever the rest leaves of the peak's activations.
    in_blocks = sum(block.activations for block in blocks)
    block_scale = scale
    if in_blocks > 0:
        block_scale = (parts.activations - scale * (digest.layers[""].activations - in_blocks)) / in_blocks
    freed = (max(block_scale * block.activations - scale * block.output_bytes, 0) for block in blocks)
    freed_before = [0, *accumulate(freed)]

    # The first gradient of a tied weight waits for its second.
    tied = sum(layer.own_trained_bytes for layer in layers if layer.own_trained_bytes > layer.parameter_bytes)
    at_the_loss = digest.steps.phase_peak("forward") - memory.resting
    moments = [Moment(0, at_the_loss, freed_before[-1], parts.gradients)]
    for layer, unmade in zip(layers, accumulate(layer.own_trained_bytes for layer in layers), strict=True):
        if not layer.backward_peak:
            continue
        above = layer.backward_peak - rest
        fixed = min(min(layer.own_trained_bytes, layer.parameter_bytes) + tied, above)
        if layer.name in embeddings:  # backward ends here, and data parallelism then fills its last buckets
            fixed = max(fixed, above - layer.activations - 2 * layer.output_bytes)
        block = block_of[layer.name]
        if block is None:
            of_blocks = min(above - fixed, in_blocks)
            growing = block_scale * of_blocks + scale * (above - fixed - of_blocks)
            moments.append(Moment(fixed, growing, freed_before[-1], unmade))
        else:
            moments.append(Moment(fixed, block_scale * (above - fixed), freed_before[block], unmade, in_block=True))

    kept_outside = [scale * layer.own_activations for layer in outside]
    copies_of_logits = [size for size in kept_outside if 3 * size > memory.logits > 0]
    error = abs(max(moment.fixed + moment.growing for moment in moments) - memory.in_pass)
    return replace(
        memory,
        moments=moments,
        body=parts.activations - sum(copies_of_logits),
        head_gradient=max(layer.own_trained_bytes for layer in outside),
        uncertainty=error + _unmodelled_bytes(digest, layers),
    )


def _unmodelled_bytes(digest: Digest, layers: list[Layer]) -> int:
    size = 0
    if digest.header.device != "cpu":
        size += _ALIGNMENT * len(layers)
    # Gradients that are made anew in each backward, and gathered weights, pass for memory that grows with the samples.
    if digest.argument("release_grads") or digest.layout.sharding_stage == 3:
        size += digest.layout.sharding_degree * sum(layer.own_trained_bytes for layer in layers)
    return size


def _enclosing_block(name: str, block_numbers: dict[str, int]) -> int | None:
    while name and name not in block_numbers:
        name = name.rpartition(".")[0]
    return block_numbers.get(name)
