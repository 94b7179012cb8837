"""The choice among the three levers, and that a budget which accepts it holds."""

import itertools
import logging
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_trainer.quantities import parse_budget
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.fitting.test_past_one_row import many_words
from tests.planning.common import CLAIMED, counted_peak, llama_trainer, rows_of_each_pass
from tests.support import device, models, stack
from tests.support.training import callback, records

BLOCKS = 6
NOT_OFFLOADED = {"offload_activations": False}


@dataclass
class Staircase:
    """A pass that keeps each block's activations, and then makes the logits."""

    choice: object
    block: int
    words: int
    error = 0

    def requests(self, shape):
        tokens, count = shape.rows * shape.length, self.choice.recompute_layers
        logits = min(self.choice.loss_chunk_size or tokens, tokens) * self.words
        made = [(0, tokens * self.block * (BLOCKS - count) + tokens * count), (1, logits)]
        return [*made, *((tensor, -size) for tensor, size in made)]

    def timeline(self, shape, offloads):
        from paddle_trainer.planning.forecast import Timeline

        return Timeline(np.cumsum([0, *(size for _, size in self.requests(shape))], dtype=float), 1)

    def peak(self, shape, offloads):
        return self.timeline(shape, offloads).peak


def staircase_job(rows, block, words, per_part, per_chunk, per_block):
    """Return its forecast, its pace, and the set that gets each choice that is probed."""
    from paddle_trainer.planning.forecast import Forecast, Shape
    from paddle_trainer.planning.margin import Room
    from paddle_trainer.planning.steady import Steady

    probed = set()

    def probe(choice):
        probed.add(choice)
        return Staircase(choice, block, words)

    def time(_, choice, limit=None):
        parts = -(-rows // (choice.micro_batch_size or rows))
        chunks = choice.loss_chunk_size and 1024 // choice.loss_chunk_size
        return 5000 + parts * (per_part + per_block * choice.recompute_layers) + per_chunk * (chunks or 0)

    def least_for_recompute(_, choice, share, limit):
        return time(None, choice.with_values(recompute_layers=int(share * BLOCKS))) - time(None, choice)

    forecast = Forecast(
        shape=Shape(rows, 200),
        steady=Steady(0, 0, 0, 0, 0),
        room=Room("cpu", None, None, 0, ""),
        passes=probe,
        input_bytes=lambda _: 0,
    )
    return forecast, SimpleNamespace(nanoseconds=time, least_for_recompute=least_for_recompute), probed


def search_and_try_all(seed):
    from paddle_trainer.levers.choice import Choice, candidates_for
    from paddle_trainer.levers.workloads import workload_of
    from paddle_trainer.planning.chooser import Chooser

    draw = random.Random(seed)
    rows, block, words = draw.choice([1, 3, 8, 12]), draw.randrange(10, 300), draw.randrange(50, 9000)
    forecast, pace, _ = staircase_job(rows, block, words, *(draw.randrange(1, 500) for _ in range(3)))
    time = pace.nanoseconds
    work = workload_of(models.llama(num_hidden_layers=BLOCKS))
    candidates = candidates_for(work, {}) | {"micro_batch_size": range(1, rows + 1)}
    assert [len(values) for values in candidates.values()] == [rows, 9, BLOCKS + 1, 1]
    every = (Choice(**dict(zip(candidates, values, strict=True))) for values in itertools.product(*candidates.values()))
    needs = {choice: forecast.peak(choice) + forecast.margin(choice) for choice in every}
    chooser, least = Chooser(forecast, pace, work, NOT_OFFLOADED), min(needs.values())
    assert (chooser.least()[0], chooser.fastest(least - 1)) == (least, None)
    for limit in draw.sample(sorted(needs.values()), 5):
        picked = chooser.fastest(limit).choice
        assert needs[picked] <= limit
        yield time(None, picked), min(time(None, choice) for choice, need in needs.items() if need <= limit)


def searches():
    return [pair for seed in range(20) for pair in search_and_try_all(seed)]


def test_the_search_finds_what_trying_all_choices_finds(isolated):
    picked, fastest = zip(*isolated(searches), strict=True)
    assert picked == fastest


def pick_and_probes(per_block):
    from paddle_trainer.levers.workloads import workload_of
    from paddle_trainer.planning.chooser import Chooser

    forecast, pace, probed = staircase_job(8, 300, 50, per_part=100, per_chunk=100, per_block=per_block)
    work = workload_of(models.llama(num_hidden_layers=BLOCKS))
    fit = Chooser(forecast, pace, work, NOT_OFFLOADED).fastest((forecast.peak() + forecast.margin()) // 2)
    return bool(fit.recompute_layers), any(choice.recompute_layers for choice in probed)


def test_recompute_is_probed_only_if_it_may_be_the_fastest(isolated):
    assert isolated(pick_and_probes, per_block=1) == (True, True)
    assert isolated(pick_and_probes, per_block=1000) == (False, False)


def long_row(**arguments):
    model = models.llama(num_hidden_layers=3, vocab_size=2000)
    return llama_trainer(models.causal_rows(6, 200, vocabulary=2000), model, **{"batch": 1} | arguments)


def train(capacity, **arguments):
    said = cases.messages(logging.INFO)
    device.set_device_capacity(capacity)
    trained = cases.train(long_row(learning_rate=0.0, **arguments))
    return trained, [line for line in said if "memory_budget" in line], counted_peak()


def fit(budget, **arguments):
    from paddle_trainer.planning import PlanningError

    try:
        return long_row(**arguments).plan_memory().fit(budget)
    except PlanningError as refusal:
        return str(refusal)


@stack.needs_paddlenlp_3
def test_a_row_that_needs_both_other_levers_gets_them_and_the_same_gradients(on_device):
    found = on_device(fit, 5 * MIB)
    chunk, count = found.loss_chunk_size, found.recompute_layers
    assert chunk
    assert count
    assert found.peak + found.margin <= 5 * MIB
    assert found.slowdown > 1
    *_, real = on_device(train, 64 * MIB, loss_chunk_size=chunk, recompute_layers=count)
    assert found.peak == pytest.approx(real, rel=CLAIMED)
    trained, [line], _ = on_device(train, 5 * MIB, memory_budget="100%")
    assert re.search(r"with loss_chunk_size=\d+, recompute_layers=\d. Forecast: .* times the time", line)
    cases.assert_same_training(trained, on_device(train, 64 * MIB)[0])


@stack.needs_paddlenlp_3
def test_sizes_that_the_user_set_are_kept(on_device):
    sizes = {"micro_batch_size": 2, "loss_chunk_size": 24}
    found = on_device(fit, 9 * MIB, batch=4, **sizes, **NOT_OFFLOADED)
    assert sizes.items() <= found.choice.items()
    assert found.recompute_layers  # though one row at a time would fit without
    assert "recompute_layers=0 is left as you set it" in on_device(fit, 4 * MIB, recompute_layers=0, **NOT_OFFLOADED)


@pytest.mark.slow
@stack.needs_paddlenlp_3
@pytest.mark.parametrize("offloads", [None, False])
def test_the_least_budget_that_a_refusal_gives_finishes_the_run(on_device, offloads):
    refusal = on_device(fit, 3 * MIB, offload_optimizer_state=offloads)
    assert re.search(r"at most \d+ tokens.*LoRA.* up to [\d.]+ .iB", refusal)
    assert bool(re.search(r"state=True frees.*sharding.* up to [\d.]+ .iB", refusal)) == (offloads is False)
    least = parse_budget(re.search(r"The least that would is ([\d.]+ \w+)", refusal)[1]).of(0)
    [line] = on_device(train, least, memory_budget="100%", offload_optimizer_state=offloads)[1]
    assert "Forecast:" in line  # the probes that did not fit have left room for one that does


def train_many_words(**arguments):
    from paddle_trainer.trace.records import MicroBatch

    trainer = cases.build("output", many_words(), max_steps=3, skip_memory_metrics=False, **arguments)
    paddle.device.empty_cache()
    device.set_device_capacity(500 * MIB)
    return trainer.train().global_step, [each.loss_chunk_size for each in records("output", MicroBatch)]


@pytest.mark.slow
@stack.needs_paddlenlp_3
def test_a_run_with_a_few_large_tensors_that_finishes_without_a_budget_finishes_under_one(on_device):
    assert on_device(train_many_words, memory_budget="500MiB") == (3, [None])


def watch_the_cache():
    """What is reserved after each step on rows of mixed lengths, and where the gradients lie."""
    from paddle_trainer.capture.recorder import get_recorder

    def look(*_, **__):
        places = [each.grad.data_ptr() for each in trainer.model.parameters()]
        seen.append((get_recorder().reserved_bytes(), places))

    seen, rows = [], models.causal_rows(24, 96, shortest=8)
    trainer = llama_trainer(rows, batch=4, max_steps=6, memory_budget="3MiB")
    trainer.add_callback(callback(on_step_end=look))
    trainer.train()
    paddle.empty([MIB], "float32")
    return seen, get_recorder().reserved_bytes()


def test_on_a_larger_device_the_cache_stays_within_the_budget_and_gradients_stay_put(on_device):
    (first, *later), afterwards = on_device(watch_the_cache)
    assert all(reserved <= 3 * MIB and places == first[1] for reserved, places in later)
    assert afterwards > 4 * MIB  # the allocator caches again


def train_and_evaluate(capacity):
    """Evaluation's rows are four times as long as training's."""
    device.set_device_capacity(capacity)
    arguments = {"evaluation_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8, "max_steps": 3}
    extras = {"eval_dataset": models.causal_rows(8, 256)}
    trainer = llama_trainer(models.causal_rows(24, 64), batch=8, extras=extras, memory_budget="100%", **arguments)
    passes = rows_of_each_pass(trainer)
    trainer.train()
    return {length: rows for rows, length in passes}  # the last of each


def test_evaluation_takes_smaller_parts_of_its_own(on_device):
    rows = on_device(train_and_evaluate, 8 * MIB)
    assert rows[256] < rows[64] == 8
