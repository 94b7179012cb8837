"""Tracing in each precision, parallel layout and trainer, on real ranks, against the same job run untraced.

The untraced run gives the weights, Paddle's own peak, and each part by other means than the tracer's: the long-lived
ones by arithmetic on shapes, and the activations from what autograd saves.
"""

import math
import weakref
from collections import Counter, defaultdict

import numpy as np
import paddle
import pytest
from msgspec.structs import asdict, astuple

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.trace.records import Layer, Note, Peak
from tests.support import models, stack
from tests.support.modes import SMALLEST_SHARDED, Mode
from tests.support.training import callback, records_by_rank

slow = pytest.mark.slow

VOCABULARY, HIDDEN, INNER, DEPTH, ROWS, LENGTH = 1024, 128, 512, 2, 4, 64
SIZE = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": DEPTH}
BETWEEN_STAGES = ROWS * LENGTH * HIDDEN * 2  # one hidden state, in half precision
LLAMA = 2 * VOCABULARY * HIDDEN + DEPTH * (4 * HIDDEN * HIDDEN + 3 * HIDDEN * INNER + 2 * HIDDEN) + HIDDEN


def build(output_dir, mode, kind, **keywords):
    from tests.support import tuning

    keywords |= {"config": SIZE | {"num_attention_heads": 4}, "max_steps": 3}
    if kind == "plain":
        return mode.trainer(output_dir, rows=models.causal_rows(64, LENGTH), **keywords)
    trainer = tuning.BUILDERS[kind](output_dir, mode, length=LENGTH // 4 if kind == "embedding" else LENGTH, **keywords)
    if kind == "sft-lora":  # Its state is so small that a long first batch would set the peak before there is any.
        trainer.data_collator.pad_to_multiple_of = LENGTH
    return trainer


def stored(parameter):
    return getattr(parameter, "fw_storage", parameter)


def weights(trainer):
    return {name: np.array(stored(parameter).numpy()) for name, parameter in trainer.model.named_parameters()}


def train_traced(output_dir, mode, kind, **arguments):
    trainer = build(output_dir, mode, kind, **arguments)
    trainer.train()
    return weights(trainer)


def allocated(elements, width):
    """Allocators round up."""
    unit = 256 if paddle.get_device().startswith("gpu") else 512
    return math.ceil(elements * width / unit) * unit


def size_of(tensors):
    return sum(allocated(math.prod(tensor.shape), tensor.element_size()) for tensor in tensors)


def map_tensors(function, batch):
    return {
        key: map_tensors(function, value) if isinstance(value, dict) else function(value)
        for key, value in batch.items()
    }


def flat(batch):
    return [leaf for value in batch.values() for leaf in (flat(value) if isinstance(value, dict) else [value])]


def long_lived_parts(trainer, mode):
    """The optimizer's figure is that of all the ranks which shard it, together."""
    layout, settings = mode.layout, mode.settings
    width = 4 if mode.dtype == "float32" else 2
    trainable = [math.prod(p.shape) for p in trainer.model.parameters() if not p.stop_gradient]
    held = [trainer.model, *filter(None, [getattr(trainer, "ref_model", None)])]
    whole = [parameter for model in held for parameter in model.parameters()]
    parameters = size_of(whole) + size_of(buffer for model in held for buffer in model.buffers())
    state = 8 + (4 if width == 2 else 0)  # two moments, and a master weight
    optimizer = sum(allocated(size, state) + 2 * allocated(1, 4) for size in trainable)
    gradient_width = 4 if settings.get("amp_master_grad") else width
    gradients = sum(allocated(size, gradient_width) for size in trainable)
    if layout == "data" and not settings.get("amp_master_grad") and not paddle.get_device().startswith("gpu"):
        gradients *= 2  # the all-reduce's buckets, which only CUDA frees
    if layout == "stage2":
        buckets = trainer.model_wrapped._grad_storages.values()
        gradients = sum(bucket._max_size * gradient_width for by_rank in buckets for bucket in by_rank.values())
    if layout == "stage3":  # The shards of the gradients are freed after each step.
        parameters -= size_of(p for p in whole if math.prod(p.shape) > SMALLEST_SHARDED) // 2
        unsharded = sum(allocated(size, width) // width for size in trainable if size <= SMALLEST_SHARDED)
        gradients = unsharded * gradient_width
        optimizer += sum(allocated(size, state) for size in trainable if size <= SMALLEST_SHARDED)
    return {"parameters": parameters, "gradients": gradients, "optimizer": optimizer}


class Saved:
    """The most bytes that autograd holds at once, other than weights and inputs."""

    def __init__(self, model, inputs):
        self.most = 0
        self._fixed = [*model.parameters(), *model.buffers(), *inputs]
        self._holders = Counter()

    def pack(self, tensor):
        def holder():
            return tensor

        holder.release = lambda: None
        if tensor._is_initialized() and not tensor.place.is_cpu_place():
            start = tensor.data_ptr() - tensor._offset()
            if start not in {fixed.data_ptr() - fixed._offset() for fixed in self._fixed if fixed._is_initialized()}:
                allocation = start, tensor._holder_size()
                self._holders[allocation] += 1
                holder.release = weakref.finalize(holder, self._holders.subtract, [allocation])
                self.most = max(self.most, sum(size for _, size in +self._holders))
        return holder

    def unpack(self, holder):
        holder.release()  # Without hooks, backward frees what it has used.
        return holder()


def replay(trainer, arrays):
    """The parts that depend on a step's batches."""
    batches = [map_tensors(paddle.to_tensor, batch) for batch in arrays]
    inputs = [tensor for batch in batches for tensor in flat(batch)]
    saved = Saved(trainer.model, inputs)
    with paddle.autograd.saved_tensors_hooks(saved.pack, saved.unpack):
        for index, batch in enumerate(batches):
            trainer.training_step(trainer.model_wrapped, batch, step_control=index)
    return {"activations": saved.most, "inputs": size_of(inputs)}


def train_untraced(output_dir, mode, kind, **arguments):
    batches = defaultdict(list)

    def keep(state, inputs, **_):
        batches[state.global_step + 1].append(map_tensors(lambda tensor: tensor.numpy().copy(), inputs))

    callbacks = [callback(on_load_data_end=keep)]
    trainer = build(output_dir, mode, kind, skip_memory_metrics=True, callbacks=callbacks, **arguments)
    trainer.train()
    truth = {"weights": weights(trainer), "peak": paddle.device.max_memory_allocated()}
    truth["parts"] = long_lived_parts(trainer, mode)
    truth["steps"] = {step: replay(trainer, arrays) for step, arrays in batches.items()}
    truth["own_parameters"] = {
        name: sum(math.prod(stored(p).shape) * p.element_size() for p in layer._parameters.values() if p is not None)
        for name, layer in trainer.model.named_sublayers()
        if not layer.sublayers()
    }
    return truth


def case(layout, precision, kind="plain", marks=(), **arguments):
    if (layout, kind) != ("single", "plain"):
        marks = [stack.needs_paddlenlp_3, *([marks] if marks else [])]
    return pytest.param(
        Mode(layout, precision), kind, arguments, marks=marks, id="-".join([layout, precision, kind, *arguments])
    )


@pytest.mark.parametrize(
    ("mode", "kind", "arguments"),
    [
        case("single", "fp16-O1", "sft"),
        case("single", "bf16-O2", "dpo"),
        case("single", "bf16-O2-master-grad"),
        case("stage3", "bf16-O2-master-grad"),
        case("pipeline", "fp16-O2"),
        case("single", "fp16-O2", "sft-packed", slow),
        case("single", "bf16-O2-master-grad", "sft-lora", slow),
        case("single", "fp32", "embedding", slow),
        case("single", "bf16-O2", "embedding", slow, gradient_accumulation_steps=2),
        case("data", "fp16-O1", marks=slow),
        case("data", "bf16-O2-master-grad", "dpo", slow),
        case("stage1", "bf16-O2", marks=slow),
        case("stage1", "bf16-O2-master-grad", marks=slow, sharding_parallel_config="split_param"),
        case("stage2", "fp32", marks=slow),
        case("stage2", "bf16-O2-master-grad", "sft", slow),
        case("tensor", "bf16-O2", marks=slow),
        case("mixed", "bf16-O2-master-grad", marks=slow),
    ],
)
def test_tracing_is_true_and_changes_nothing(start_on_device, tmp_path, mode, kind, arguments):
    traced = mode.run(start_on_device, train_traced, tmp_path / "traced", kind, **arguments)
    truths = mode.run(start_on_device, train_untraced, tmp_path / "untraced", kind, **arguments)
    peaks = [found[-1] for found in records_by_rank(tmp_path / "traced", Peak)]
    layers_by_rank = records_by_rank(tmp_path / "traced", Layer)
    assert not any(records_by_rank(tmp_path / "traced", Note))

    shares_state, is_pipeline = mode.layout.startswith("stage"), "pipeline_parallel_degree" in mode.settings
    for rank, (trained, truth, peak, layers) in enumerate(zip(traced, truths, peaks, layers_by_rank, strict=True)):
        np.testing.assert_equal(trained, truth["weights"])
        assert sum(astuple(peak.parts)) == peak.bytes == pytest.approx(truth["peak"], rel=0.005)
        parts, expected = asdict(peak.parts), truth["parts"] | truth["steps"][peak.step]
        in_flight = 2 if is_pipeline and rank < mode.world_size / 2 else 1  # micro-batches
        if is_pipeline:  # The first stage holds a gradient that it received. The last, an input and a gradient it sent.
            expected["activations"] += BETWEEN_STAGES * (1 if in_flight == 2 else 2)
        if shares_state:
            parts["optimizer"] = sum(each.parts.optimizer for each in peaks)
        assert {part: parts[part] for part in expected} == pytest.approx(expected, rel=0.02), f"rank {rank}"
        assert 0 <= peak.parts.other < 0.02 * peak.bytes

        root = layers[0]
        saved = truth["steps"][root.step]["activations"] / in_flight + (BETWEEN_STAGES if is_pipeline else 0)
        assert root.activations == sum(layer.own_activations for layer in layers) == pytest.approx(saved, rel=0.02)
        assert min(layer.own_activations for layer in layers) >= 0
        by_name = {layer.name: layer.parameter_bytes for layer in layers}
        assert {name: by_name[name] for name in truth["own_parameters"]} == truth["own_parameters"]

    if kind in ("plain", "sft", "dpo"):
        assert summarize(tmp_path / "traced").settings.model.parameters == LLAMA
