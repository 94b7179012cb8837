"""Forecasts where a GPU differs: attention picks its kernel by length, and batches wait in pinned memory."""

import importlib
import sys
import time
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_trainer.compat.device import Device
from paddle_trainer.compat.loaders import keeps_batches_on_host
from paddle_trainer.planning.allocations import prepare_to_record
from paddle_trainer.planning.budget import Pick
from paddle_trainer.planning.planner import Planner
from paddle_trainer.units import GIB, MIB
from tests.fitting import cases
from tests.planning.common import CLAIMED, counted_peak, llama_trainer
from tests.support import models
from tests.support.training import callback


def choose_attention_as_on_a_gpu():
    """Paddle's own rules decide. The memory-efficient kernel is a stand-in that keeps no scores either."""
    rules = sys.modules["paddle.nn.functional.sdpa"]
    rules._config = {"flash_attn": {"support_dtypes": ()}, "mem_efficient_attn": {"support_dtypes": (paddle.float32,)}}
    rules.check_all_tensors_on_device = rules.check_mem_efficient_hardware_support = lambda _: True
    sys.modules["paddle.nn.attention.sdpa"]._backend_enabled[rules.SDPBackend.EFFICIENT_ATTENTION] = True
    rules.minimum_gemm_alignment = lambda *_: 4
    kernels = importlib.import_module("paddle.incubate.nn.memory_efficient_attention")
    kernels.memory_efficient_attention = lambda query, key, value, **_: query * key * value


class Attending(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = paddle.nn.Embedding(models.VOCABULARY, 32), paddle.nn.Linear(32, models.VOCABULARY)

    def forward(self, input_ids, labels):
        rows, length = input_ids.shape
        heads = self.embedding(input_ids).reshape([rows, length, 4, 8])
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, paddle.zeros([rows, 1, 1, length]))
        return functional.cross_entropy(self.head(mixed.flatten(2)), labels)


def attending_trainer(rows, **arguments):
    choose_attention_as_on_a_gpu()
    trainer = llama_trainer(rows, Attending(), **arguments)
    trainer._get_train_sampler = lambda: paddle.io.BatchSampler(rows, batch_size=16)
    return trainer


def padding_to_8(rows):
    batch = models.collate(rows)
    return {name: np.pad(values, ((0, 0), (0, -values.shape[1] % 8))) for name, values in batch.items()}


def plan_attention(lengths, collate=models.collate, asked_length=None):
    rows = models.Rows(row for length in lengths for row in models.causal_rows(160, length).rows)
    trainer = attending_trainer(rows, max_steps=10 * len(lengths), extras={"data_collator": collate})
    plan = trainer.plan_memory()
    # The forecast counts a loader that has read ahead. Steps this short can outrun it, and one batch is 1% of the peak.
    trainer.add_callback(callback(on_step_begin=lambda *_, **__: time.sleep(0.03)))
    trainer.train()
    return plan.peak(), plan.peak(seq_len=asked_length), counted_peak(), " ".join(plan.notes)


@pytest.mark.parametrize("length", [96, 100, 200, 203])
def test_probes_take_the_attention_kernel_of_the_real_length(isolated, length):
    forecast, _, real, _ = isolated(plan_attention, [length])
    assert forecast == pytest.approx(real, rel=CLAIMED)


def test_a_batch_that_is_a_little_shorter_may_need_more_and_the_note_helps(isolated):
    upper_bound, forecast, real, notes = isolated(plan_attention, [200, 199], asked_length=199)
    assert forecast == pytest.approx(real, rel=CLAIMED)
    assert real <= upper_bound <= forecast * (200 / 199) ** 2
    assert "pad_to_multiple_of=8" in notes
    padded_forecast, _, padded, _ = isolated(plan_attention, [200, 199], padding_to_8)
    assert padded_forecast == pytest.approx(padded, rel=CLAIMED)
    assert padded < real / 2


def ask_for_other_lengths():
    plan = attending_trainer(models.causal_rows(64, 104)).plan_memory()
    with pytest.raises(RuntimeError, match=r"no forecast for seq_len=100.*multiples of 8"):
        plan.peak(seq_len=100)
    return plan.peak(seq_len=208) > plan.peak(), str(plan)


def test_a_plan_for_multiples_of_8_refuses_other_lengths(isolated):
    grows, text = isolated(ask_for_other_lengths)
    assert grows and "length 208" in text and "length 52" not in text


def promises_by_length():
    def batch(length):
        return {name: paddle.to_tensor(values) for name, values in models.collate(rows(length).rows).items()}

    def rows(length):
        return models.causal_rows(16, length)

    trainer = attending_trainer(rows(96))
    trainer.create_optimizer_and_scheduler(1)
    pick = Pick(trainer, Planner(trainer, batch(96)), 100 * GIB)
    return [bool(pick.promise(batch(length))) for length in (96, 95, 88)]


def test_a_budget_watches_a_batch_that_takes_another_kernel(isolated):
    assert isolated(promises_by_length) == [True, False, True]


def test_a_cuda_loader_keeps_its_batches_in_pinned_memory():
    loader = paddle.io.DataLoader(models.mlp_rows())
    on_a_card = SimpleNamespace(pin_memory=loader.pin_memory, places=["Place(gpu:0)"])
    assert keeps_batches_on_host(on_a_card, Device("gpu"))
    assert not keeps_batches_on_host(on_a_card, Device("npu"))
    assert not keeps_batches_on_host(loader, Device("cpu"))


BATCH_BYTES = 2 * MIB


def trainer_with_pinned_batches(**arguments):
    """Plain host memory stands in for pinned memory, which upstream copies to the device in `_prepare_input`."""
    cases.as_if_upstreams()
    features, device = BATCH_BYTES // 4 // 32, paddle.ones([1]).place
    rows = models.mlp_rows(192, features)
    trainer = llama_trainer(rows, models.Mlp(features, hidden=4), batch=32, **arguments)
    loader = paddle.io.DataLoader(rows, places=paddle.CPUPlace(), batch_size=32, collate_fn=models.collate)
    trainer.get_train_dataloader = lambda: loader

    def placed(values):
        return values._copy_to(device, True) if values.place.is_cpu_place() else values

    trainer._prepare_input = lambda batch: {name: placed(values) for name, values in batch.items()}
    return trainer


def plan_pinned(arguments):
    return trainer_with_pinned_batches(**arguments).plan_memory().peak()


def train_pinned(arguments):
    trained = cases.train(trainer_with_pinned_batches(**arguments))
    return paddle.device.max_memory_allocated(), trained  # `auto_micro_batch` resets the counter beneath this


@pytest.mark.parametrize("arguments", [{}, {"gradient_accumulation_steps": 3, "auto_micro_batch": True}])
def test_only_the_batch_in_use_is_forecast_on_the_device(on_device, arguments):
    real, _ = on_device(train_pinned, arguments)
    assert on_device(plan_pinned, arguments) == pytest.approx(real, rel=CLAIMED)


def test_micro_batches_of_a_batch_on_the_host_give_the_same_gradient(on_device):
    (_, found), (_, expected) = (on_device(train_pinned, {"micro_batch_size": size}) for size in (5, None))
    cases.assert_same_training(found, expected)


def promised_beside_ballast():
    trainer = trainer_with_pinned_batches()
    trainer.create_optimizer_and_scheduler(1)
    prepare_to_record()
    pinned = next(iter(trainer.get_train_dataloader()))
    pick = Pick(trainer, Planner(trainer, pinned), GIB // 2)
    _ballast = paddle.ones([8 * MIB])  # so that the promise rests on what is alive now
    before_the_copy = pick.promise(pinned)
    return before_the_copy, pick.promise(trainer._prepare_input(pinned))


def test_a_budget_counts_a_batch_that_has_yet_to_be_copied(on_device):
    before_the_copy, after = on_device(promised_beside_ballast)
    assert 0 < before_the_copy == pytest.approx(after, abs=BATCH_BYTES / 100)
