"""Operators that communicate inside their kernels, as `SyncBatchNorm`'s does. Only a GPU has those kernels.

The stand-in for one counts its calls. On a GPU, ranks whose counts differ would hang or mix up their statistics.
"""

import logging
import random
import threading

import numpy as np
import paddle
import pytest
from paddle import _C_ops, _legacy_C_ops
from paddle.nn import functional

from paddle_trainer.compat.communication import before_communication, subscribed_to_communication
from paddle_trainer.levers.known_code.families import mixing_among
from paddle_trainer.levers.offload.cap import Cap, Ceiling
from paddle_trainer.levers.recompute.blocks import recomputing
from tests.fitting import cases
from tests.support import models, stack
from tests.support.modes import Mode
from tests.support.ranks import run_ranks, start_ranks


def count_batch_norms():
    """A list that gets the rows of each call that would communicate."""
    calls = []

    def kernel(values, mean, variance, weight, bias, is_test, *_):
        if not is_test:
            calls.append(len(values))
        return values * weight + bias, *[None] * 5

    _C_ops.sync_batch_norm_ = kernel
    return calls


def count_margin_losses():
    calls = []

    def kernel(logits, labels, *_):
        calls.append(len(logits))
        return None, functional.cross_entropy(logits, labels, reduction="none")

    _C_ops.margin_cross_entropy = kernel
    return calls


def is_second_rank():
    return paddle.distributed.get_rank() == 1


class Talking(models.Mlp):
    """Communicates in a layer or in its loss. The second rank runs out of memory once, before or after that."""

    def __init__(self, through, fails=None):
        super().__init__()
        self.norm = paddle.nn.SyncBatchNorm(16) if through == "layer" else None
        self.fails = fails

    def run_out(self, when):
        if self.fails == when and is_second_rank():
            self.fails = None
            raise MemoryError("Out of memory error on CPU")

    def forward(self, features, labels=None):
        self.run_out("before")
        logits = super().forward(self.norm(features) if self.norm else features)
        loss = (functional.cross_entropy if self.norm else functional.margin_cross_entropy)(logits, labels)
        self.run_out("after")
        return loss, logits


def declaring():
    class Declaring(stack.Trainer):
        def micro_batch_weight(self, micro_batch, batch):
            return len(micro_batch["labels"]) / len(batch["labels"])

    return Declaring


def build(output_dir, model, *, declares=True, **arguments):
    if not declares:
        cases.as_if_upstreams()
    case = {"model": model, "rows": models.mlp_rows(28), "trainer_class": declaring() if declares else None}
    return cases.build(output_dir, case, **arguments)


def fail_after_the_kernel(output_dir, through):
    calls = count_batch_norms() if through == "layer" else count_margin_losses()
    try:
        build(output_dir, Talking(through, "after"), auto_micro_batch=True).train()
    except MemoryError:
        return calls


@pytest.mark.parametrize("through", ["layer", "loss"])
def test_a_rank_does_not_redo_a_pass_whose_kernel_has_communicated(start_child, tmp_path, through):
    waiting, short = start_ranks(start_child, fail_after_the_kernel, tmp_path, through)
    assert short.result(timeout=120) == [cases.BATCH]
    assert waiting.wait(timeout=60) == 1


def fail_before_the_kernel(output_dir, declares, size):
    calls = count_margin_losses()
    expected = cases.train(build(output_dir, Talking("loss"), declares=declares, micro_batch_size=size))
    expected_calls = calls.copy()
    calls.clear()
    model = Talking("loss", "before")
    found = cases.train(build(output_dir, model, declares=declares, micro_batch_size=size, auto_micro_batch=True))
    return found, expected, calls, expected_calls


@pytest.mark.parametrize(("declares", "size", "parts"), [(True, None, [7]), (True, 4, [4, 3]), (False, None, [7])])
def test_a_rank_that_has_split_alone_goes_back_before_it_communicates(start_child, tmp_path, declares, size, parts):
    ranks = run_ranks(start_child, fail_before_the_kernel, tmp_path, declares, size)
    for found, expected, calls, expected_calls in ranks:
        assert calls == expected_calls == parts * 2
        cases.assert_same_training(found, expected)


def evaluate_in_parts(output_dir):
    calls = count_margin_losses()
    whole = build(output_dir, Talking("loss")).evaluate()["eval_loss"]
    calls.clear()
    return build(output_dir, Talking("loss"), micro_batch_size=2).evaluate()["eval_loss"], whole, calls


def test_evaluation_adds_no_pass_that_communicates(start_child, tmp_path):
    for loss, whole, calls in run_ranks(start_child, evaluate_in_parts, tmp_path):
        assert calls == [cases.BATCH] * 2
        assert loss == pytest.approx(whole)


def train_on_unequal_batches(output_dir):
    def collate(rows):
        return models.collate(rows[:2] if is_second_rank() else rows)

    calls = count_batch_norms()
    build(output_dir, Talking("layer"), micro_batch_size=2, extras={"data_collator": collate}).train()
    return calls


def test_ranks_with_different_numbers_of_parts_run_their_batches_whole(start_child, tmp_path):
    assert run_ranks(start_child, train_on_unequal_batches, tmp_path) == [[7, 7], [2, 2]]


class Sequences(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = paddle.nn.Embedding(models.VOCABULARY, 16), paddle.nn.SyncBatchNorm(16)

    def forward(self, input_ids, labels):
        return self.norm(self.embedding(input_ids).tanh()).square().mean()


def plan_on_different_lengths(output_dir):
    calls = count_batch_norms()
    rows = models.causal_rows(28, 160 if is_second_rank() else 64)  # the longer would take one more probe
    cases.build(output_dir, {"model": Sequences(), "rows": rows, "extras": {"eval_dataset": None}}).plan_memory()
    return calls


def test_ranks_run_the_same_probes(start_child, tmp_path):
    first, second = run_ranks(start_child, plan_on_different_lengths, tmp_path)
    assert first == second != []


def fail_in_a_probe(output_dir):
    calls = count_margin_losses()
    with pytest.raises(RuntimeError, match="ran out of memory"):
        build(output_dir, Talking("loss", "before")).plan_memory()
    paddle.distributed.barrier()  # the first rank holds the store
    return calls


def test_no_rank_enters_a_kernel_that_a_failed_probe_will_not_reach(start_child, tmp_path):
    assert run_ranks(start_child, fail_in_a_probe, tmp_path) == [[], []]


class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = paddle.nn.Linear(16, 16), paddle.nn.SyncBatchNorm(16)

    def forward(self, values):
        if is_second_rank():  # as its loader's thread may, just then
            thread = threading.Thread(target=random.random)
            thread.start()
            thread.join()
        return self.norm(self.linear(values)).tanh()


def recompute_beside_a_loader():
    paddle.distributed.init_parallel_env()
    calls, model = count_batch_norms(), paddle.nn.Sequential(Block(), Block())
    with recomputing(model, 2):
        model(paddle.ones([4, 16])).sum().backward()
    paddle.distributed.barrier()
    return len(calls)


def test_a_block_that_communicates_is_replayed_as_often_on_every_rank(start_child):
    assert run_ranks(start_child, recompute_beside_a_loader) == [4, 4]


def train_gathering_weights_in_forward(output_dir, mode):
    said = cases.messages(logging.INFO)
    logging.getLogger("paddle_trainer").setLevel(logging.INFO)
    overlapping = {"sharding_parallel_config": "split_param enable_stage1_allgather_overlap", "logging_steps": 2}
    # The optimizer's step gathers the first bucket, and forward the others.
    several_buckets = {"sharding_comm_buffer_size_MB": 1, "config": {"intermediate_size": 4096}}
    mode.trainer(output_dir, max_steps=2, micro_batch_size=2, **overlapping, **several_buckets).train()
    return [line for line in said if "Micro-batches" in line]


@stack.needs_paddlenlp_3
def test_weights_that_sharding_gathers_once_a_step_do_not_count(start_on_device, tmp_path):
    mode = Mode("stage1", "bf16-O2-master-grad")
    for [way] in mode.run(start_on_device, train_gathering_weights_in_forward, tmp_path):
        assert "each part has a weighted loss" in way


def test_freezing_a_synchronised_batch_norm_does_not_make_it_splittable():
    layer = paddle.nn.SyncBatchNorm(4)
    layer._use_global_stats = True
    assert "normalises over the samples" in mixing_among([layer], training=True)
    assert mixing_among([layer], training=False) is None


def hear_each_way():
    """Through Paddle's public functions, which lay the arguments out."""
    from paddle.distributed.fleet.layers.mpu import mp_ops
    from paddle.distributed.utils import moe_utils
    from paddle.incubate.nn.functional import fused_feedforward

    paddle.distributed.init_parallel_env()
    group = paddle.distributed.new_group([0, 1])
    values, labels, counts = paddle.ones([2, 2]), paddle.to_tensor([[0], [1]]), paddle.to_tensor([1, 1])
    norm, resting = paddle.nn.SyncBatchNorm(2), paddle.nn.SyncBatchNorm(2)
    resting.eval()
    kernels = {
        "batch norm": lambda: norm(values),
        "margin loss": lambda: functional.margin_cross_entropy(values, labels, group=group),
        "class centres": lambda: functional.class_center_sample(counts, 4, 2),
        "parallel loss": lambda: mp_ops._c_softmax_with_cross_entropy(values, labels, group),
        "concat": lambda: mp_ops._c_concat(values, group),
        "to experts": lambda: moe_utils.global_scatter(values, counts, counts),
        "from experts": lambda: moe_utils.global_gather(values, counts, counts, group),
        "fused": lambda: fused_feedforward(values.unsqueeze(0), values, values, ring_id=group.id),
    }
    methods = {
        "all-reduce": lambda: paddle.distributed.all_reduce(values),
        "a group's own": lambda: group.process_group.all_reduce(values, paddle.base.core.ReduceOp.SUM, True),
        "barrier": paddle.distributed.barrier,
    }
    alone = {
        "batch norm in evaluation": lambda: resting(values),
        "margin loss alone": lambda: functional.margin_cross_entropy(values, labels, group=False),
        "fused alone": lambda: fused_feedforward(values.unsqueeze(0), values, values),
    }
    for module in (_C_ops, _legacy_C_ops):
        for name in ("sync_batch_norm_", "margin_cross_entropy", "fused_feedforward"):
            setattr(module, name, lambda *_: stop("ran"))

    def stop(word):
        raise InterruptedError(word)

    def outcome(hearing, call):
        with pytest.raises(InterruptedError) as caught, hearing:
            call()
        return str(caught.value)

    heard = {name: outcome(before_communication(lambda: stop("heard")), call) for name, call in methods.items()}
    for name, call in (kernels | alone).items():
        heard[name] = outcome(subscribed_to_communication(lambda kernel: stop(list(kernel.ranks))), call)
    paddle.distributed.barrier()
    return heard, dict.fromkeys(methods, "heard") | dict.fromkeys(kernels, "[0, 1]") | dict.fromkeys(alone, "ran")


def test_each_way_to_communicate_is_heard_before_it_starts(start_child):
    for found, expected in run_ranks(start_child, hear_each_way):
        assert found == expected


def attempts_at_an_operator(output_dir, is_distributed):
    attempts = []

    def concat(*_):
        attempts.append(None)
        raise MemoryError("Out of memory error on CPU")

    _C_ops.concat = concat
    values = paddle.to_tensor(np.ones((64, 64), "float32"), stop_gradient=False)
    argument = paddle.ones([2])
    if is_distributed:
        mesh = paddle.distributed.ProcessMesh([0], dim_names=["x"])
        argument = paddle.distributed.shard_tensor(argument, mesh, [paddle.distributed.Replicate()])
    cap = Cap(models.Mlp(), Ceiling(float("inf"), 0, is_budget=False), folder=output_dir)
    with cap.holding(offloads=True, trains=True):
        _graph = values.tanh().sum()  # something to offload
        with pytest.raises(MemoryError):
            _C_ops.concat([argument, argument], 0)
    return len(attempts)


@pytest.mark.skipif(stack.OLD_PADDLE, reason="its auto parallel is for static graphs")
@pytest.mark.parametrize(("is_distributed", "attempts"), [(False, 2), (True, 1)])
def test_offloading_does_not_retry_an_operator_on_distributed_tensors(isolated, tmp_path, is_distributed, attempts):
    assert isolated(attempts_at_an_operator, tmp_path, is_distributed) == attempts
