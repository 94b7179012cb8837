"""Builds a narrow, shallow copy of a model, and records its pass on the CPU as a GPU would run it."""

import contextlib
import enum
import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.compat import lazy_weights
from paddle_trainer.compat.checkpointing import recompute_set
from paddle_trainer.compat.half_on_cpu import CpuOnlyCopy, cast_weights
from paddle_trainer.compat.layer_state import own_parameters
from paddle_trainer.compat.profiler import is_kernel
from paddle_trainer.compat.storage import bytes_of, storage_of
from paddle_trainer.language import tr
from paddle_trainer.levers.chunked_blocks.blocks import block_chunking_refusal
from paddle_trainer.levers.chunked_loss.head import chunked_loss, find_head
from paddle_trainer.nesting import tensors_in
from paddle_trainer.planning.allocations import BEFORE_THE_PASS, Allocation, MemoryChange, mark, record
from paddle_trainer.planning.block_chunks import blocks_in_two_parts
from paddle_trainer.planning.estimate.config import sizes_of
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.lazy_model import BlockStacks, WeightName
from paddle_trainer.planning.estimate.models import build
from paddle_trainer.planning.estimate.parts.exchange import Exchange
from paddle_trainer.planning.estimate.preference_loss import preference_loss
from paddle_trainer.planning.estimate.widths import SPECIAL_TOKENS
from paddle_trainer.planning.forecast import BLOCK_CHUNK, CHUNK_POSITIONS
from paddle_trainer.planning.probes import CHUNK, TwoChunks, levers_without_formulas
from paddle_trainer.protocols import PaddleLayer, Tensor


class WeightUse(enum.Enum):
    """The moments at which sharding gathers, frees or reduces a layer's weights, and at which experts get tokens."""

    FORWARD_BEGINS = enum.auto()
    FORWARD_ENDS = enum.auto()
    BACKWARD_BEGINS = enum.auto()
    GRADIENT_IS_READY = enum.auto()
    # Under expert parallel, what is allocated between these two is for the tokens that other GPUs have sent.
    TOKENS_ARRIVE = enum.auto()
    TOKENS_LEAVE = enum.auto()


class WeightMark(NamedTuple):
    use: WeightUse
    weights: tuple[WeightName, ...]


class BlockMark(NamedTuple):
    """Forward enters this block, or backward leaves it."""

    block: int


class SmallModelPass(NamedTuple):
    entries: list[object]  # as a `Recording` has them, with the two marks above
    weights: dict[WeightName, int]  # elements
    buffers: dict[WeightName, int]  # bytes
    has_own_loss: bool


def record_small_model(job: Job, values: Mapping[str, Any], dimensions: Mapping[str, int]) -> SmallModelPass:
    """Build the job's class from the small config `values`, and record one steady pass under the job's levers."""
    model = build(replace(job, lora=dimensions.get("lora_rank", job.lora)), values).model
    stacks = BlockStacks(model, sizes_of(values, "depth"))
    parameters = {stacks.name_of(path): parameter for path, parameter in model.named_parameters()}
    for parameter in parameters.values():
        lazy_weights.fill_at_random(parameter)
    if job.layout.casts_parameters:
        cast_weights(model, job.precision)
    buffers = _buffers(model, stacks)
    batch = _batch(model, values, dimensions["rows"], dimensions["length"])
    one_pass = _MarkedPass(job, model, stacks, parameters, sizes_of(values, "vocabulary"))
    if not job.chunks_mlps:  # only stage 3 and pipelines need these marks
        _mark_uses_of_weights(model, parameters)
    with (
        recompute_set(model, job.recompute),
        levers_without_formulas(job.choice, model),
        contextlib.ExitStack() as stack,
    ):
        if CHUNK in job.choice:
            if not find_head(model):
                raise ConfigError(
                    tr(
                        "{architecture} has no logit for each word, so its loss has no chunks",
                        architecture=job.config.architecture,
                    )
                )
            stack.enter_context(chunked_loss(model, TwoChunks(dimensions[CHUNK])))
        if BLOCK_CHUNK in job.choice:
            refusal = block_chunking_refusal(model)
            if refusal:
                raise ConfigError(refusal)
            stack.enter_context(blocks_in_two_parts(model, lambda _: dimensions[CHUNK_POSITIONS]))
        recording = record(partial(one_pass.run, batch))
    for parameter in parameters.values():  # their hooks keep them alive
        lazy_weights.FREE_MEMORY(parameter)
    entries = [entry for entry in recording.entries if _counts_on(job.device, entry)]
    weights = {name: math.prod(parameter.shape) for name, parameter in parameters.items()}
    return SmallModelPass(list(_without_copies(entries)), weights, buffers, one_pass.has_own_loss)


def _buffers(model: PaddleLayer, stacks: BlockStacks) -> dict[WeightName, int]:
    """Weigh the tensors that are no parameters. Rotary tables are often plain attributes, and views of one another."""
    sizes = {}
    addresses = set()
    for path, layer in model.named_sublayers(include_self=True):
        registered = dict(paddle.nn.Layer.named_buffers(layer, include_sublayers=False))
        for name, value in (vars(layer) | registered).items():
            is_buffer = isinstance(value, paddle.Tensor) and not hasattr(value, "trainable") and storage_of(value)
            if is_buffer and value.data_ptr() not in addresses:
                addresses.add(value.data_ptr())
                sizes[stacks.name_of(f"{path}.{name}")] = bytes_of(value)
    return sizes


def _batch(model: PaddleLayer, values: Mapping[str, Any], rows: int, length: int) -> dict[str, Tensor]:
    """Make `input_ids`, and whichever labels the model takes."""
    tokens = np.random.default_rng(0).integers(SPECIAL_TOKENS, min(sizes_of(values, "vocabulary")), (rows, length))
    if values.get("eos_token_id"):  # BART's classifier looks for it
        tokens[:, -1] = values["eos_token_id"]
    classes = np.zeros(rows, "int64")
    label_count = values.get("num_labels", 2)
    has_scores = label_count == 1 or values.get("problem_type") in ("regression", "multi_label_classification")
    head = type(model).__name__
    targets: dict[str, Any]
    if head.endswith("QuestionAnswering"):
        targets = {"start_positions": classes, "end_positions": classes}
    elif head.endswith("TokenClassification"):
        targets = {"labels": np.zeros_like(tokens)}
    elif head.endswith("SequenceClassification") and has_scores:
        targets = {"labels": np.zeros((rows, label_count), "float32")}
    elif head.endswith("SequenceClassification"):
        targets = {"labels": classes}
    else:
        targets = {"labels": tokens}
    targets["next_sentence_label"] = classes
    taken = inspect.signature(model.forward).parameters
    batch = {"input_ids": tokens} | {key: value for key, value in targets.items() if key in taken}
    return {key: paddle.to_tensor(value) for key, value in batch.items()}


class _MarkedPass:
    """Runs forward and backward as in a trainer's steady step, and marks each block and each gradient."""

    def __init__(
        self,
        job: Job,
        model: PaddleLayer,
        stacks: BlockStacks,
        parameters: Mapping[WeightName, Tensor],
        vocabularies: Sequence[int],
    ) -> None:
        self.has_own_loss = True
        self._job = job
        self._model = model
        self._vocabularies = vocabularies
        self._is_in_forward = True
        for number, block in enumerate(stacks.blocks):
            block.register_forward_pre_hook(partial(self._mark_block, number))
        for name, parameter in parameters.items():
            if not parameter.stop_gradient:
                lazy_weights.AFTER_GRADIENT(parameter, partial(_mark_and_free_gradient, name, parameter))

    def run(self, batch: dict[str, Tensor]) -> None:
        with contextlib.ExitStack() as stack:
            if self._job.is_half:  # T5 takes any autocast for half precision, even one that is not enabled
                stack.enter_context(paddle.amp.auto_cast())
            self._kept_loss = self._loss(batch)  # with its graph, whose last tensors are freed after the pass
        self._is_in_forward = False
        self._kept_loss.backward()

    def _loss(self, batch: dict[str, Tensor]) -> Tensor:
        """Run forward, in a method of its own so that the other outputs are freed before backward."""
        if self._job.dpo and not self._job.fused_loss:  # which is the same for DPO
            return preference_loss(self._model, batch["input_ids"], self._vocabularies, self._job.tensor_parallel)
        outputs = list(tensors_in(self._model(**batch)))
        self.has_own_loss = len(batch) > 1 and outputs[0].size == 1
        if self.has_own_loss:
            return outputs[0]
        losses = [self._criterion(output, batch["input_ids"]) for output in outputs if not output.stop_gradient]
        return sum(losses[1:], losses[0])

    def _criterion(self, output: Tensor, tokens: Tensor) -> Tensor:
        """Take the place of the user's criterion. Only one on logits for words holds much."""
        if output.ndim == 3 and output.shape[-1] in self._vocabularies:
            loss: Tensor = paddle.nn.functional.cross_entropy(output, tokens)
            return loss
        return output.astype("float32").mean()

    def _mark_block(self, number: int, _: PaddleLayer, inputs: object) -> None:
        if self._is_in_forward:  # and not in a checkpointed block's second run
            mark(BlockMark(number))
            _mark_at_gradient_of(inputs, BlockMark(number))


def _mark_uses_of_weights(model: PaddleLayer, parameters: Mapping[WeightName, Tensor]) -> None:
    names = {id(parameter): name for name, parameter in parameters.items()}
    for layer in model.sublayers(include_self=True):
        own = tuple(names[id(parameter)] for parameter in own_parameters(layer))
        if own:
            layer.register_forward_pre_hook(partial(_mark_before_layer, own))
            layer.register_forward_post_hook(partial(_mark_after_layer, own))
        if isinstance(layer, Exchange):
            _mark_all_to_all(layer.send, forward=WeightUse.TOKENS_ARRIVE, backward=WeightUse.TOKENS_LEAVE)
            _mark_all_to_all(layer.send_back, forward=WeightUse.TOKENS_LEAVE, backward=WeightUse.TOKENS_ARRIVE)


def _mark_all_to_all(layer: PaddleLayer, *, forward: WeightUse, backward: WeightUse) -> None:
    layer.register_forward_pre_hook(lambda *_: mark(WeightMark(forward, ())))
    layer.register_forward_post_hook(lambda _, __, output: _mark_at_gradient_of(output, WeightMark(backward, ())))


def _mark_before_layer(weights: tuple[WeightName, ...], _: PaddleLayer, inputs: object) -> None:
    mark(WeightMark(WeightUse.FORWARD_BEGINS, weights))


def _mark_after_layer(weights: tuple[WeightName, ...], _: PaddleLayer, inputs: object, outputs: object) -> None:
    mark(WeightMark(WeightUse.FORWARD_ENDS, weights))
    _mark_at_gradient_of(outputs, WeightMark(WeightUse.BACKWARD_BEGINS, weights))


def _mark_and_free_gradient(name: WeightName, parameter: Tensor) -> None:
    """In a steady step, a new gradient is added to the one that the parameter has, and freed."""
    mark(WeightMark(WeightUse.GRADIENT_IS_READY, (name,)))
    parameter.clear_gradient(False)


def _mark_at_gradient_of(tensors: object, what: object) -> None:
    first = next(tensors_in(tensors), None)
    if first is not None and not first.stop_gradient:
        first.register_hook(lambda _: mark(what))


def _counts_on(device: str, entry: object) -> bool:
    """A GPU's kernel does not take the scratch space that the CPU's does."""
    if not isinstance(entry, MemoryChange):
        return True
    allocation = entry.allocation
    if allocation.operator == BEFORE_THE_PASS:
        return False
    return device == "cpu" or not (allocation.is_scratch and is_kernel(allocation.operator))


def _without_copies(entries: list[object]) -> Iterator[object]:
    """Merge each `CpuOnlyCopy` into its source, which is then freed with the last of its copies."""
    originals, sizes = _originals_of_copies(entries)
    copies_left = Counter(originals.values())
    for entry in entries:
        if isinstance(entry, MemoryChange):
            original = originals[entry.allocation]
            if original is None:
                continue
            if entry.size < 0:
                copies_left[original] -= 1
                if not copies_left[original]:
                    yield entry._replace(allocation=original, size=-sizes[original])
            elif original == entry.allocation:
                yield entry._replace(size=sizes[original])
        elif not isinstance(entry, CpuOnlyCopy):
            yield entry


def _originals_of_copies(entries: list[object]) -> tuple[dict[Allocation, Allocation | None], dict[Allocation, int]]:
    """Return what each allocation counts as, and its size on a GPU. A copy of a weight counts as None."""
    originals: dict[Allocation, Allocation | None] = {}
    sizes = {}
    alive: dict[int, MemoryChange] = {}  # by address
    for entry in entries:
        if isinstance(entry, MemoryChange) and entry.size > 0:
            alive[entry.address] = entry
            originals[entry.allocation] = entry.allocation
            sizes[entry.allocation] = entry.size
        elif isinstance(entry, MemoryChange):
            del alive[entry.address]
        elif isinstance(entry, CpuOnlyCopy) and entry.copy in alive:
            copy = alive[entry.copy].allocation
            originals[copy] = None
            for source in reversed(alive.values()):
                if source.address <= entry.source < source.address + source.size:  # it may be a view
                    originals[copy] = originals[source.allocation]
                    if entry.halves:
                        sizes[source.allocation] = source.size // 2
                    break
    return originals, sizes
