"""The breakdown and the layers, against sizes that are worked out another way."""

import math
import threading
import time
from unittest import mock

import numpy as np
import paddle
import pytest
from msgspec.structs import astuple

from paddle_trainer.trace.records import Layer, Note, Peak, Step
from paddle_trainer.units import MIB
from tests.support import models, stack
from tests.support.ranks import run_ranks
from tests.support.training import callback, make_trainer, records, records_by_rank, tensor_of

BATCH, LENGTH, HIDDEN = 8, 64, 64
SIZE = {"hidden_size": HIDDEN, "intermediate_size": 4 * HIDDEN, "vocab_size": 512}


def frozen_bert():
    model = models.bert(**SIZE)
    for parameter in (*model.bert.embeddings.parameters(), *model.bert.encoder.layers[0].parameters()):
        parameter.stop_gradient = True
    return model


BUILDERS = {
    "bert": lambda: models.bert(dropout=0.1, **SIZE),
    "frozen bert": frozen_bert,
    "tied gpt": lambda: models.gpt(**SIZE),
    "llama": lambda: models.llama(**SIZE),
    "lora llama": lambda: models.llama(lora=True, **SIZE),
}


def allocated(size):
    """The plug-in device hands out multiples of 512 bytes."""
    return size if paddle.get_device() == "cpu" else math.ceil(size / 512) * 512


def size_of(tensors):
    distinct = {tensor.data_ptr(): tensor for tensor in tensors}.values()
    return sum(allocated(math.prod(tensor.shape) * tensor.element_size()) for tensor in distinct)


def saved_for_backward(model, batch):
    """The allocations that autograd keeps, other than weights and inputs."""
    saved = {}
    known = {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers(), *batch.values())}

    def pack(tensor):
        if tensor._is_initialized() and (address := tensor.data_ptr() - tensor._offset()) not in known:
            saved[address] = tensor._holder_size()
        return tensor

    with paddle.autograd.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**batch)
    return sum(saved.values())


def train_and_work_out(output_dir, name, **arguments):
    model = BUILDERS[name]()
    rows = (models.classification_rows if "bert" in name else models.causal_rows)(64, LENGTH)
    trainer = make_trainer(output_dir, model, rows, per_device_train_batch_size=BATCH, max_steps=3, **arguments)
    peak = trainer.train().metrics["train_mem_tensor_peak"]
    batch = {key: paddle.to_tensor(value) for key, value in models.collate(rows.rows[:BATCH]).items()}
    trainable = [parameter for parameter in model.parameters() if not parameter.stop_gradient]
    expected = {
        "parameters": size_of((*model.parameters(), *model.buffers())),
        "gradients": size_of(trainable),
        "optimizer": 2 * size_of(trainable) + (2 * len(trainable) + 1) * allocated(4),  # moments, powers, rate
        "inputs": size_of(batch.values()),
    }
    if arguments.get("recompute"):
        return peak, expected
    return peak, expected | {"activations": saved_for_backward(model, batch)}


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("where", ["isolated", "on_device"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [*((name, {}) for name in BUILDERS), ("llama", {"recompute": True}), ("bert", {"gradient_accumulation_steps": 2})],
    ids=str,
)
def test_the_breakdown_adds_up_and_matches_independent_sizes(request, tmp_path, where, name, arguments):
    true_peak, expected = request.getfixturevalue(where)(train_and_work_out, tmp_path, name, **arguments)
    peak = records(tmp_path, Peak)[-1]

    assert sum(astuple(peak.parts)) == peak.bytes == true_peak
    assert {part: getattr(peak.parts, part) for part in expected} == pytest.approx(expected, rel=0.01)
    assert 0 <= peak.parts.other < 0.01 * peak.bytes
    layers = records(tmp_path, Layer)
    assert layers[0].activations == sum(layer.own_activations for layer in layers)
    assert layers[0].activations == pytest.approx(peak.parts.activations, rel=0.01)
    assert min(layer.own_activations for layer in layers) > -0.01 * peak.parts.activations


def train_wide(output_dir, on_step_end=lambda model, step: None, frozen=False, rows=64, **arguments):
    """The first weight is 1 MiB. The activations, 4 MiB, are the ReLU's output. Prefetched batches are tiny."""
    model = models.Mlp(features=16, hidden=16384)
    model.hidden.weight.stop_gradient = frozen
    planted = callback(on_step_end=lambda state, **_: on_step_end(model, state.global_step))
    data = models.mlp_rows(32 * rows)  # more than is read: Paddle 2's counter falls when the loader's thread ends
    make_trainer(output_dir, model, data, callbacks=[planted], per_device_train_batch_size=rows, **arguments).train()


def hold_a_tensor(model, step, held=[]):  # noqa: B006
    if step == 3:
        held.append(tensor_of(16))


def unfreeze(model, step):
    if step == 4:
        model.hidden.weight.stop_gradient = False
        model.hidden.weight.trainable = True


def test_a_tensor_that_the_user_holds_is_other(isolated, tmp_path):
    isolated(train_wide, tmp_path, hold_a_tensor)
    parts = records(tmp_path, Peak)[-1].parts
    assert (parts.other, parts.activations) == pytest.approx((16 * MIB, 4 * MIB), rel=0.01)


def test_the_breakdown_follows_a_layer_that_is_unfrozen_late(isolated, tmp_path):
    isolated(train_wide, tmp_path, unfreeze, frozen=True, max_steps=7)
    parts = records(tmp_path, Peak)[-1].parts
    assert parts.gradients == parts.parameters
    assert 0 <= parts.other < 0.1 * MIB


@stack.needs_paddlenlp_3
def test_released_gradients_are_not_counted_where_they_do_not_exist(isolated, tmp_path):
    isolated(train_wide, tmp_path, release_grads=True)
    for peak in records(tmp_path, Peak):
        assert 0 <= peak.parts.other < 0.1 * MIB
    assert (peak.phase, peak.parts.gradients) == ("backward", 0)


def count_master_weights():
    from paddle_trainer.capture.census import take_census
    from paddle_trainer.compat.device import Device

    layer = paddle.nn.Linear(256, 256, bias_attr=False)
    layer.to(dtype="float16")
    optimizer = paddle.optimizer.AdamW(parameters=layer.parameters(), multi_precision=True)
    optimizer.helper = paddle.base.layer_helper.LayerHelper("adamw")
    optimizer._create_accumulators(paddle.static.default_main_program().global_block(), layer.parameters())
    return take_census(layer, optimizer, Device("cpu"))


def test_master_weights_are_optimizer_state(isolated):
    assert isolated(count_master_weights) == pytest.approx((2 * 256 * 256, 0, 3 * 4 * 256 * 256), rel=0.001)


def train_with_one_long_row(output_dir):
    rows = models.causal_rows(24, 16).rows + models.causal_rows(1, 200).rows
    shapes = []
    watch = callback(on_load_data_end=lambda state, inputs, **_: shapes.append(tuple(inputs["input_ids"].shape)))
    make_trainer(
        output_dir, models.llama(), models.Rows(rows), callbacks=[watch], per_device_train_batch_size=5, max_steps=5
    ).train()
    return shapes


def test_the_peak_is_traced_to_the_batch_with_the_long_row(isolated, tmp_path):
    shapes = isolated(train_with_one_long_row, tmp_path)

    assert [step.shape for step in records(tmp_path, Step)] == shapes
    peak = records(tmp_path, Peak)[-1]
    assert (peak.step, peak.shape) == (shapes.index((5, 200)) + 1, (5, 200))


class Block(paddle.nn.Layer):
    """Of its three tensors, backward needs the Tanh's output and the final one. The Linear's is freed."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.tanh = paddle.nn.Linear(width, width), paddle.nn.Tanh()

    def forward(self, values):
        return paddle.exp(self.tanh(self.linear(values)))


class Tower(paddle.nn.Layer):
    """With 1,024 rows, each tensor is 1 MiB. The backward pass of `last` makes a spike of 64 MiB."""

    def __init__(self, recompute):
        super().__init__()
        self.first, self.twice, self.last = Block(256), Block(256), Block(256)
        self.recompute = recompute
        self.last.linear.weight.register_hook(lambda _: tensor_of(64).clear_gradient())

    def forward(self, features, labels):
        values = self.first(features)
        for _ in range(2):
            values = (
                paddle.distributed.fleet.utils.recompute(self.twice, values, preserve_rng_state=False)
                if self.recompute
                else self.twice(values)
            )
        return self.last(values).mean()


def count_hooks(model):
    return sum(len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) for layer in model.sublayers(True))


def train_tower(output_dir, recompute=False, **arguments):
    model = Tower(recompute)
    make_trainer(
        output_dir, model, models.mlp_rows(1024, features=256), per_device_train_batch_size=1024, **arguments
    ).train()
    return count_hooks(model)


@stack.needs_peak_reset
@pytest.mark.parametrize("recompute", [False, True])
def test_layers_hold_what_was_worked_out_by_hand(isolated, tmp_path, recompute):
    assert isolated(train_tower, tmp_path, recompute) == 0
    layers = {layer.name: layer for layer in records(tmp_path, Layer)}

    def held(name):
        return (
            layers[name].calls,
            round(layers[name].own_activations / MIB, 1),
            round(layers[name].activations / MIB, 1),
        )

    assert held("") == (1, 0, 6 if recompute else 8)
    assert held("twice") == ((2, 2, 2) if recompute else (2, 2, 4))
    assert held("twice.tanh") == ((2, 0, 0) if recompute else (2, 2, 2))
    assert held("first") == (1, 1, 2)
    assert held("first.linear") == (1, 0, 0)
    assert layers["twice"].parameter_bytes == 4 * (256 * 256 + 256)
    assert layers[""].forward_time >= layers["twice"].forward_time >= layers["twice.linear"].forward_time > 0
    assert [name for name, layer in layers.items() if layer.backward_peak > 64 * MIB] == ["", "last", "last.linear"]


def wait_for_the_loader(state, **_):
    """Paddle 2's counter falls when the loader's thread ends, which must not happen in the middle of the pass."""
    for thread in threading.enumerate():
        if "_thread_loop" in thread.name:
            thread.join()
    time.sleep(0.1)  # `join` returns just before the thread's C++ state is destroyed


def train_tower_with_a_counter_below_zero(output_dir):
    held = []
    thread = threading.Thread(target=lambda: held.append(tensor_of(6)))
    thread.start()
    thread.join()
    held.clear()
    train_tower(output_dir, callbacks=[callback(on_step_begin=wait_for_the_loader)], max_steps=2)


@pytest.mark.skipif(not stack.OLD_PADDLE, reason="only Paddle 2 lacks the reset")
def test_paddle_2_gives_blocks_totals_but_no_backward_peaks(isolated, tmp_path):
    isolated(train_tower_with_a_counter_below_zero, tmp_path)
    layers = {layer.name: layer for layer in records(tmp_path, Layer)}

    assert [round(layers[name].activations / MIB) for name in ("", "first", "twice")] == [8, 2, 4]
    assert {layer.backward_peak for layer in layers.values()} == {None}


@stack.needs_paddlenlp_3
def test_measuring_layers_does_not_raise_the_peak(isolated, tmp_path):
    isolated(train_and_work_out, tmp_path, "llama", recompute=True)
    _, measured, plain = records(tmp_path, Step)
    np.testing.assert_allclose(astuple(measured.peaks), astuple(plain.peaks), rtol=0.005, atol=32768)


@pytest.mark.parametrize(("arguments", "steps"), [({"trace_layer_step": 0}, set()), ({"max_steps": 1}, {1}), ({}, {2})])
def test_layers_are_measured_on_the_chosen_step(isolated, tmp_path, arguments, steps):
    isolated(train_wide, tmp_path, rows=4, **arguments)
    assert {layer.step for layer in records(tmp_path, Layer)} == steps


def train_static(output_dir):
    make_trainer(output_dir, paddle.jit.to_static(models.Mlp(), full_graph=True)).train()


def test_under_to_static_layers_step_aside_and_say_so(isolated, tmp_path):
    isolated(train_static, tmp_path)

    assert records(tmp_path, Layer) == []
    assert ["to_static" in note.message for note in records(tmp_path, Note)] == [True]
    assert len(records(tmp_path, Step)) == 4


def count_shards():
    """Frees the weight and keeps its shards as sharding stage 3 does, which itself refuses a CPU."""
    from paddle_trainer.capture.census import take_census
    from paddle_trainer.compat.device import Device

    layer = paddle.nn.Linear(1024, 1024, bias_attr=False)
    optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
    layer.weight.fw_storage, layer.weight.bw_storage = tensor_of(2), tensor_of(1)
    layer.weight._clear_data()
    optimizer._parameter_list = [layer.weight.fw_storage]
    return take_census(layer, optimizer, Device("cpu"))


def test_stage_3_shards_are_parameters_and_gradients(isolated):
    assert isolated(count_shards) == (2 * MIB, MIB, 0)


def look_at_auto_parallel_tensors():
    from paddle_trainer.capture.census import Tally
    from paddle_trainer.compat.device import Device
    from tests.training.test_tokens import count_tokens

    mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
    spread = paddle.Tensor(paddle.ones([64, 64]), process_mesh=mesh, placements=[paddle.distributed.Replicate()])
    batches = {"input_ids": spread}, {"input_ids": spread, "attention_mask": spread}
    counts = [count_tokens(batch, 0) for batch in batches]
    return Tally(Device("cpu")).add([spread, spread]), counts


def test_auto_parallel_tensors_are_counted_but_never_gathered(isolated):
    assert isolated(look_at_auto_parallel_tensors) == (4 * 64 * 64, [(64 * 64, None)] * 2)


def obstacle_on_meshes(ranks):
    from paddle_trainer.capture.layers import obstacle_to_hooks

    model, distributed = paddle.nn.Linear(4, 4), paddle.distributed
    for name, rank in zip(("weight", "bias"), ranks, strict=True):
        mesh = distributed.ProcessMesh([rank], dim_names=["x"])
        setattr(model, name, distributed.shard_tensor(getattr(model, name), mesh, [distributed.Replicate()]))
    return obstacle_to_hooks(model)


def test_parameters_on_several_meshes_are_a_pipeline(isolated):
    assert isolated(obstacle_on_meshes, (0, 0)) is None
    assert "pipeline" in isolated(obstacle_on_meshes, (0, 1)).say()


def with_a_pipeline(model):
    from paddle_trainer.compat import pipelines

    def on_two_ranks(model, find=pipelines.pipeline_of):
        with mock.patch("paddle.distributed.get_world_size", return_value=2):
            return find(model)

    pipelines.pipeline_of = on_two_ranks
    pipeline = paddle.distributed.fleet.meta_parallel.PipelineLayer
    model.stages = type(
        "Unbuilt", (pipeline,), {"__init__": paddle.nn.Layer.__init__, "_num_stages": 2, "_stage_id": 0}
    )()


def with_a_fault(model):
    from paddle_trainer.capture import layers

    layers.open_accounts = None


def with_a_templates_parameters(model):
    model.head.parameters = lambda: [model.head.weight]  # takes no keywords


def train_altered(output_dir, alter):
    model = models.Mlp()
    alter(model)
    make_trainer(output_dir, model).train()
    return count_hooks(model)


def test_layers_step_aside_in_a_pipeline_whose_schedule_is_unknown(isolated, tmp_path):
    isolated(train_altered, tmp_path, with_a_pipeline)

    assert records(tmp_path, Layer) == []
    assert ["pipeline parallel" in note.message for note in records(tmp_path, Note)] == [True]


@pytest.mark.parametrize(("alter", "measured"), [(with_a_fault, False), (with_a_templates_parameters, True)])
def test_an_odd_layer_leaves_no_hook_behind(request, isolated, tmp_path, alter, measured):
    if not measured:
        request.getfixturevalue("faults_only_warn")
    assert isolated(train_altered, tmp_path, alter) == 0
    assert bool(records(tmp_path, Layer)) == measured


def train_without_the_layers(output_dir):
    trainer = make_trainer(output_dir)
    trainer.compute_loss = lambda model, inputs: model.head.weight.sum()
    trainer.train()


def test_layers_that_never_ran_are_not_reported_as_empty(isolated, tmp_path):
    isolated(train_without_the_layers, tmp_path)

    assert records(tmp_path, Layer) == []
    assert ["called none" in note.message for note in records(tmp_path, Note)] == [True]


def train_with_teachers(output_dir):
    model = models.Mlp(hidden=16384)
    trainer = make_trainer(output_dir, model, models.mlp_rows(1024))
    trainer.teacher, trainer.judges = models.Mlp(hidden=32768), {"strict": models.Mlp(hidden=8192), "same": model}
    trainer.train()


def test_every_model_that_the_trainer_holds_is_parameters(isolated, tmp_path):
    isolated(train_with_teachers, tmp_path)
    parts = records(tmp_path, Peak)[-1].parts
    assert parts.parameters == pytest.approx(4 * 20 * (16384 + 32768 + 8192), rel=0.001)
    assert abs(parts.other) < 0.1 * MIB


class SparseBag(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = paddle.nn.Embedding(20_000, 256, sparse=True)

    def forward(self, input_ids, labels):
        return self.embedding(input_ids).mean()


def train_sparse(output_dir):
    model = SparseBag()
    schedule = paddle.optimizer.lr.StepDecay(0.01, step_size=1000)
    optimizer = paddle.optimizer.SGD(schedule, parameters=model.parameters())
    update = optimizer.step
    optimizer.step = lambda: (tensor_of(64), update())  # puts the peak where the gradient is whole
    make_trainer(output_dir, model, models.causal_rows(256, 512), extras={"optimizers": (optimizer, schedule)}).train()


@stack.needs_paddlenlp
def test_sparse_gradients_are_gradients(isolated, tmp_path):
    isolated(train_sparse, tmp_path)
    peak = records(tmp_path, Peak)[-1]
    assert (peak.phase, peak.parts.gradients) == ("optimizer", 4 * 512 * 256 * 4)
    assert abs(peak.parts.other) < 0.01 * peak.bytes


def train_as_ranks_and_leak(output_dir, leak, held=[]):  # noqa: B006
    leaking = callback(on_step_end=lambda state, **_: held.append(tensor_of(leak)) if state.global_step == 2 else None)
    make_trainer(output_dir, models.Mlp(hidden=65536), models.mlp_rows(1024), callbacks=[leaking]).train()


@stack.needs_paddlenlp_3
def test_data_parallels_buckets_are_gradients_and_hide_no_leak(start_child, tmp_path):
    run_ranks(start_child, train_as_ranks_and_leak, tmp_path, 3)
    for peaks in records_by_rank(tmp_path, Peak):
        parts = peaks[-1].parts
        assert (parts.gradients, parts.other) == pytest.approx((2 * parts.parameters, 3 * MIB), rel=0.02)


def train_as_a_fleet_model(output_dir):
    """PaddleFleet's models are pipelines of one stage. The package needs CUDA, so this one is built here."""
    from paddle.distributed import fleet
    from paddle.distributed.fleet.base import topology

    shape = topology.CommunicateTopology(["data", "pipe", "sharding", "sep", "model"], [1] * 5)
    fleet.init(is_collective=True)
    paddle.distributed.ParallelEnv.device_id = 0  # A CPU has none.
    blocks = [Block(256), Block(256)]
    model = fleet.meta_parallel.PipelineLayer(blocks, topology=shape, loss_fn=lambda values, _: values.mean())
    model._prepare_pipeline_inputs_func = lambda batches: [[batch[key] for batch in batches] for key in batches[0]]
    fleet.fleet._user_defined_strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 1024}
    rows = models.mlp_rows(1024, features=256).rows * 2
    settings = {"per_device_train_batch_size": 1024, "gradient_accumulation_steps": 2, "max_steps": 2}
    trainer = make_trainer(output_dir, model, models.Rows(rows), remove_unused_columns=False, **settings)
    trainer.using_fleet_model = True
    stack.upstream("trainer.trainer").is_paddlefleet_available = lambda: True
    trainer.train()


@pytest.mark.skipif(not stack.FORMERS, reason="needs PaddleFormers")
def test_a_fleet_model_has_its_activations_and_layers(isolated, tmp_path):
    isolated(train_as_a_fleet_model, tmp_path)

    assert not any(step.merged for step in records(tmp_path, Step)) and records(tmp_path, Note) == []
    assert records(tmp_path, Peak)[-1].parts.activations == pytest.approx(4 * MIB, rel=0.02)
    blocks = [
        (layer.calls, round(layer.activations / MIB)) for layer in records(tmp_path, Layer) if layer.type == "Block"
    ]
    assert blocks == [(1, 2), (1, 2)]
