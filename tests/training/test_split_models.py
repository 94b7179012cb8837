"""Layers, phases and counts where ranks split the model, against the same model on one rank."""

import itertools
import time

import pytest

from paddle_trainer.analysis.summary import summarize, summarize_traces
from paddle_trainer.trace.reader import find_run
from paddle_trainer.trace.records import Failure, Layer, Peak, Step
from paddle_trainer.units import SECOND
from tests.support import models, stack
from tests.support.modes import Mode
from tests.support.ranks import run_ranks
from tests.support.training import keep_logs, records, records_by_rank, step_logs, tensor_of

pytestmark = stack.needs_paddlenlp_3
slow = pytest.mark.slow

SIZE = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
PAUSE = 0.2


def train(output_dir, mode, config=None, **arguments):
    rows = models.causal_rows(128, 32)
    mode.trainer(output_dir, config=SIZE | (config or {}), rows=rows, max_steps=2, **arguments).train()


def activations(layers, kind):
    return [layer.activations for layer in layers if layer.type == kind]


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [("stage2", {}), pytest.param("stage3", {}, marks=slow), pytest.param("stage3", {"recompute": True}, marks=slow)],
    ids=str,
)
def test_sharding_leaves_each_layer_its_own_activations(start_on_device, tmp_path, layout, arguments):
    Mode().run(start_on_device, train, tmp_path / "one", **arguments)
    Mode(layout).run(start_on_device, train, tmp_path / "two", **arguments)
    alone = {layer.name: layer for layer in records(tmp_path / "one", Layer)}

    share = 0.5 if layout == "stage3" else 1
    for layers in records_by_rank(tmp_path / "two", Layer):
        sharded = {layer.name: layer for layer in layers}
        assert sharded.keys() == alone.keys()
        for name, layer in sharded.items():
            assert layer.own_activations == pytest.approx(alone[name].own_activations, rel=0.02, abs=2048), name
        assert sharded["llama.layers.1.mlp"].parameter_bytes == share * 3 * 64 * 256 * 4


@pytest.mark.parametrize(
    ("depth", "chunks", "arguments"),
    [
        (2, 1, {"gradient_accumulation_steps": 3}),
        pytest.param(3, 2, {"gradient_accumulation_steps": 6}, marks=slow),
        pytest.param(3, 2, {"gradient_accumulation_steps": 3, "release_grads": True}, marks=slow),
    ],
    ids=["in turn", "interleaved", "all forward first"],
)
def test_a_pipeline_follows_one_micro_batch_through_its_layers(start_on_device, tmp_path, depth, chunks, arguments):
    config = {"num_hidden_layers": 2 * depth, "virtual_pp_degree": chunks}
    Mode().run(start_on_device, train, tmp_path / "one", config)
    arguments = arguments | {"pipeline_parallel_degree": depth, "world_size": depth}
    run_ranks(start_on_device, train, tmp_path / "two", Mode("pipeline"), config, **arguments)
    alone = records(tmp_path / "one", Layer)

    stages = records_by_rank(tmp_path / "two", Layer)
    for kind in ("LlamaMLP", "LlamaRMSNorm"):
        found = [size for layers in stages for size in activations(layers, kind)]
        assert found == pytest.approx(activations(alone, kind), rel=0.02)
    for layers, peaks in zip(stages, records_by_rank(tmp_path / "two", Peak), strict=True):
        blocks = [layer for layer in layers if layer.type == "LlamaMLP"]
        assert [block.calls for block in blocks] == [1, 1]
        assert all(0 < block.backward_peak <= peaks[-1].bytes for block in blocks)
        assert 0 <= peaks[-1].parts.other < 0.02 * peaks[-1].bytes


def train_with_a_slow_backward_on_the_last_stage(output_dir, mode):
    logs = []
    trainer = mode.trainer(output_dir, callbacks=[keep_logs(logs)], max_steps=2)
    if trainer.args.pipeline_parallel_rank == 1:
        trainer.model.parameters()[0].register_hook(lambda _: time.sleep(PAUSE))
    trainer.train()
    return step_logs(logs)[-1]


def test_a_pipeline_tells_its_own_backward_from_waiting_for_another_stage(start_on_device, tmp_path):
    _, log = Mode("pipeline").run(start_on_device, train_with_a_slow_backward_on_the_last_stage, tmp_path)
    first, last = (steps[-1] for steps in records_by_rank(tmp_path, Step))

    assert not first.merged and not last.merged
    assert last.times.backward >= 2 * PAUSE * SECOND
    assert first.times.other >= PAUSE * SECOND and first.times.backward > 0 and first.times.forward > 0
    assert log["forward_backward_time"] == pytest.approx(log["forward_time"] + log["backward_time"], rel=0.01)
    assert log["forward_backward_peak_mib"] == max(log["forward_peak_mib"], log["backward_peak_mib"])


def run_out_of_memory_in_the_second_micro_batch(output_dir, mode):
    trainer = mode.trainer(output_dir, config=SIZE, rows=models.causal_rows(128, 32))
    calls = itertools.count(1)
    if trainer.args.pipeline_parallel_rank == 0:
        last = [layer for layer in trainer.model.sublayers() if type(layer).__name__ == "LlamaMLP"][-1]
        last.register_forward_post_hook(lambda *_: tensor_of(1 << 20) if next(calls) == 4 else None)
    trainer.train()


@slow
def test_a_stage_that_runs_out_of_memory_says_in_which_phase_and_with_what_alive(start_on_device, tmp_path):
    first, _ = Mode("pipeline").start(start_on_device, run_out_of_memory_in_the_second_micro_batch, tmp_path)
    with pytest.raises(MemoryError):
        first.result()
    (failure,), peaks = records_by_rank(tmp_path, Failure)[0], records_by_rank(tmp_path, Peak)[0]

    assert (failure.cause, failure.step, failure.phase) == ("out_of_memory", 2, "forward")
    first_step = [peak for peak in peaks if peak.step == 1 and peak.phase != "optimizer"][-1]
    assert failure.parts.activations == pytest.approx(first_step.parts.activations, rel=0.1)


@slow
def test_a_weight_that_stages_share_counts_once_and_a_missing_stage_is_not_guessed(start_on_device, tmp_path):
    Mode("pipeline").run(start_on_device, train, tmp_path, {"tie_word_embeddings": True})
    block = 4 * 64 * 64 + 3 * 64 * 256 + 2 * 64

    whole = summarize(tmp_path).settings.model
    assert (whole.parameters, whole.part) == (256 * 64 + 4 * block + 64, None)
    assert whole.parameter_bytes == 4 * whole.parameters == 4 * whole.trainable_parameters
    first = summarize_traces(trace for trace in find_run(tmp_path) if trace.header.rank == 0).settings.model
    assert (first.parameters, first.part.stages) == (256 * 64 + 2 * block, 2)
