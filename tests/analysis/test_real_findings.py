"""Each rule on a real run with its fault planted, and on healthy runs. test_proved_advice.py follows the advice."""

import gc
import os
import re
import resource
import sys
import time

import numpy as np
import paddle
import psutil
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.analysis.helpers import alarms, finding, logged
from tests.support import models, stack
from tests.support.device import set_device_capacity
from tests.support.ranks import run_ranks
from tests.support.training import callback, make_trainer, plant, tensor_of

QUIET = {"logging_steps": 1000}
WIDE = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}


def memory_alarms(folder):
    """A step of the MLP is so short that on a busy machine it really does wait for data."""
    return [alarm for alarm in alarms(summarize(folder)) if alarm != "input_bound"]


def train_healthily(folder, workers):
    rows = models.causal_rows(48, 96, shortest=24)
    every = {"eval_steps": 8, "save_steps": 11, "save_strategy": "steps", "evaluation_strategy": "steps"}
    extras = {"eval_dataset": models.causal_rows(4), "compute_metrics": lambda _: {}}
    make_trainer(
        folder,
        models.llama(num_hidden_layers=1),
        rows,
        extras=extras,
        max_steps=24,
        dataloader_num_workers=workers,
        **every,
        **QUIET,
    ).train()


@pytest.mark.parametrize(("where", "workers"), [("isolated", 0), ("isolated", 1), ("on_device", 0)])
def test_varied_lengths_evaluation_and_checkpoints_raise_nothing(request, tmp_path, capsys, where, workers):
    request.getfixturevalue(where)(train_healthily, tmp_path, workers)
    summary = summarize(tmp_path)
    assert alarms(summary) == [] and "Advice:" not in capsys.readouterr().err
    assert summary.time_apart.evaluation > 0 and summary.time_apart.saving > 0


def make_garbage(folder):
    def drop_a_cycle(*_, **__):
        cycle = [tensor_of(1)]
        cycle.append(cycle)

    gc.set_threshold(100_000)
    make_trainer(folder, callbacks=[callback(on_step_end=drop_a_cycle)], max_steps=40, **QUIET).train()


def test_garbage_that_waits_for_the_collector_is_no_leak(isolated, tmp_path, capsys):
    isolated(make_garbage, tmp_path)
    assert summarize(tmp_path).peak.tensor_bytes > 8 * MIB
    assert memory_alarms(tmp_path) == [] and "Advice:" not in capsys.readouterr().err


def keep_losses(folder, as_numbers=False, capacity=None):
    """Keeps a loss whose graph holds two tensors of 1 MiB."""
    kept, weight = [], paddle.ones([1])
    weight.stop_gradient = False

    def keep(*_, **__):
        loss = (tensor_of(1) * weight).exp().mean()
        kept.append(loss.item() if as_numbers else loss)

    if capacity:
        set_device_capacity(capacity)
    make_trainer(folder, callbacks=[callback(on_step_end=keep)], max_steps=100 if capacity else 30, **QUIET).train()


def test_a_callback_that_keeps_losses_is_found_once(isolated, tmp_path, capsys):
    isolated(keep_losses, tmp_path / "leak")
    summary = summarize(tmp_path / "leak")
    evidence = finding(summary, "memory_growth").evidence
    assert evidence["memory"] == "tensors" and evidence["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.02)
    assert len(logged(capsys.readouterr().err, "memory_growth")) == 1


def test_the_warning_of_growth_comes_early_and_foretells_the_end(start_on_device, tmp_path):
    child = start_on_device(keep_losses, tmp_path, capacity=100 * MIB)
    child.wait()
    (warning,) = logged(child.stderr, "memory_growth")
    step, left = map(int, re.search(r"to (\d+)\..* last (\d+) more steps", warning).groups())
    summary = summarize(tmp_path)
    assert summary.status == "out_of_memory" and step < summary.last.step / 2
    assert step + left == pytest.approx(summary.last.step, abs=2)
    assert "had been growing" in finding(summary, "out_of_memory").message


class Caching(models.Rows):
    def __init__(self, rows, cache):
        super().__init__(rows.rows)
        self.cache = {} if cache else None

    def __getitem__(self, index):
        decoded = np.ones(MIB, np.uint8)
        if self.cache is not None:
            self.cache[index] = decoded
        return super().__getitem__(index)


def cache_rows(folder, workers, cache=True):
    """Steps are slower than the loader, so that its lead stays the same."""
    trainer = plant(folder, "forward", lambda: time.sleep(0.02), max_steps=32, dataloader_num_workers=workers, **QUIET)
    trainer.train_dataset = Caching(models.mlp_rows(200), cache)
    trainer.train()


@pytest.mark.parametrize(("workers", "memory"), [(0, "process"), (2, "workers")])
def test_a_data_set_that_caches_is_found_where_it_runs(isolated, tmp_path, workers, memory):
    isolated(cache_rows, tmp_path / "leak", workers)
    evidence = finding(summarize(tmp_path / "leak"), "memory_growth").evidence
    assert evidence["memory"] == memory and evidence["bytes_per_step"] == pytest.approx(4 * MIB, rel=0.3)


class Slow(models.Rows):
    def __getitem__(self, index):
        time.sleep(0.075)
        return super().__getitem__(index)


def load_slowly(folder, prepared=False, **arguments):
    """A batch takes twice as long as a step, and both take long enough for a busy machine to change little."""
    trainer = plant(folder, "forward", lambda: time.sleep(0.15), max_steps=14, **arguments, **QUIET)
    trainer.train_dataset = (models.Rows if prepared else Slow)(models.mlp_rows(200).rows)
    trainer.train()


def evaluate_logits(folder, reduce=False, capacity=None, **arguments):
    if capacity:
        set_device_capacity(capacity)
    extras = {"compute_metrics": lambda _: {}}
    if reduce:
        extras["preprocess_logits_for_metrics"] = lambda logits, labels: logits.argmax(-1)
    marker = callback(on_prediction_step=lambda *_, **__: print("batch done", file=sys.stderr))
    model, rows = models.llama(vocab_size=4096, num_hidden_layers=1), models.causal_rows(80, 32)
    return make_trainer(folder, model, rows, extras=extras, callbacks=[marker], **arguments).evaluate()


def test_piling_predictions_are_announced_early_with_their_size(on_device, tmp_path, capsys):
    peak = on_device(evaluate_logits, tmp_path / "pile")["eval_mem_tensor_peak"]
    output = capsys.readouterr().err
    assert len(logged(output, "eval_accumulation")) == 1
    assert output.partition("eval_accumulation:")[0].count("batch done") <= 3
    evidence = finding(summarize(tmp_path / "pile"), "eval_accumulation").evidence
    assert evidence["memory"] == "device" and evidence["peak_bytes"] == pytest.approx(peak, rel=0.05)


def test_accumulation_steps_only_move_the_pile_to_the_host(on_device, tmp_path):
    metrics = on_device(evaluate_logits, tmp_path, eval_accumulation_steps=1)
    evidence = finding(summarize(tmp_path), "eval_accumulation").evidence
    assert evidence["memory"] == "host" and metrics["eval_mem_tensor_peak"] < evidence["bytes"] / 4
    assert metrics["eval_mem_cpu_peaked_delta"] + metrics["eval_mem_cpu_alloc_delta"] > 0.9 * evidence["peak_bytes"]


def train_llama(folder, capacity=None, lora=False, length=64, **arguments):
    if capacity:
        set_device_capacity(capacity)
    arguments = {"per_device_train_batch_size": 8, "max_steps": 3} | arguments
    model = models.llama(lora=lora, **WIDE, **arguments.pop("config", {}))
    make_trainer(folder, model, models.causal_rows(32, length), **arguments, **QUIET).train()


def fill_device(folder, fragmented=False, **arguments):
    set_device_capacity(68 * MIB)
    if not fragmented:
        tensor_of(1)  # small tensors then take this block, and leave the large one whole
    model = models.Mlp()
    model.activation.register_forward_post_hook(lambda _, inputs, __: _spike(16 * len(inputs[0])))
    make_trainer(folder, model, **arguments, **QUIET).train()


def _spike(mebibytes):
    tensor_of(mebibytes)


def test_a_nearly_full_device_is_announced_once(on_device, tmp_path, capsys):
    on_device(fill_device, tmp_path / "full")
    assert len(logged(capsys.readouterr().err, "near_limit")) == 1
    found = finding(summarize(tmp_path / "full"), "near_limit")
    assert found.evidence["memory"] == "device" and found.evidence["free_bytes"] == pytest.approx(4 * MIB, rel=0.05)
    assert "micro_batch_size" not in found.advice  # this model has no block to split


def train_under_an_rlimit(folder):
    make_trainer(folder / "warm-up").train()
    limit = round(psutil.Process().memory_info().vms * 1.08)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    make_trainer(folder).train()
    return limit


def test_a_near_rlimit_is_found(isolated, tmp_path):
    limit = isolated(train_under_an_rlimit, tmp_path)
    evidence = finding(summarize(tmp_path), "near_limit").evidence
    assert (evidence["memory"], evidence["limit_bytes"]) == ("host", limit)


def ask_for_blocks(folder, sizes):
    set_device_capacity(128 * MIB)
    sizes = iter(sizes)
    plant(folder, "forward", lambda: tensor_of(next(sizes)), max_steps=8, **QUIET).train()


def test_ever_larger_shapes_fragment_the_device_and_the_longest_first_does_not(on_device, tmp_path):
    sizes = list(range(16, 48, 4))
    on_device(ask_for_blocks, tmp_path / "rising", sizes)
    evidence = finding(summarize(tmp_path / "rising"), "fragmentation").evidence
    assert evidence["retries"] >= 1 and evidence["reserved_bytes"] > 2 * evidence["tensor_bytes"]
    on_device(ask_for_blocks, tmp_path / "falling", sizes[::-1])
    assert memory_alarms(tmp_path / "falling") == []


def train_padded(folder, length):
    def collate(rows):
        batch = models.collate(rows)
        extra = ((0, 0), (0, max(length - batch["input_ids"].shape[1], 0)))
        ids = np.pad(batch["input_ids"], extra)
        labels = np.pad(batch["labels"], extra, constant_values=models.IGNORED)
        return {"input_ids": ids, "labels": labels, "attention_mask": (ids != models.PAD).astype("int64")}

    rows = models.causal_rows(16, 24, shortest=8)
    make_trainer(folder, models.llama(), rows, extras={"data_collator": collate}, **QUIET).train()
    return sum(len(row["input_ids"]) for row in rows.rows)


def test_padding_to_a_fixed_length_is_found(isolated, tmp_path):
    tokens = isolated(train_padded, tmp_path / "fixed", 96)
    assert finding(summarize(tmp_path / "fixed"), "padding_waste").evidence["share"] == pytest.approx(
        1 - tokens / (16 * 96)
    )


def slow_down_rank_1(folder, phase):
    def work():
        if os.environ["PADDLE_TRAINER_ID"] == "1":
            time.sleep(0.08)

    plant(folder, phase, work, max_steps=10).train()


@stack.needs_paddlenlp
@pytest.mark.parametrize("phase", ["forward", "optimizer"])
def test_of_two_real_ranks_the_slow_one_is_the_straggler(start_child, tmp_path, phase):
    run_ranks(start_child, slow_down_rank_1, tmp_path, phase)
    found = finding(summarize(tmp_path), "straggler")
    assert (found.rank, found.evidence["phase"]) == (1, phase)
