"""Forecasts of blocks in chunks and of the mix for long rows, against Paddle's own counter."""

import logging
import re

import pytest

from paddle_trainer.quantities import parse_budget
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.planning import estimates
from tests.planning.common import CLAIMED, counted_peak, llama_trainer
from tests.support import device, models, stack

pytestmark = stack.needs_paddlenlp_3

LENGTH = 640


def long_trainer(family="Llama", batch=1, length=LENGTH, **arguments):
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 1024, "intermediate_size": 160}
    model = models.gpt(dropout=0.1, **sizes) if family == "GPT" else models.llama(**sizes)
    return llama_trainer(models.causal_rows(4 * batch, length), model, batch=batch, learning_rate=0.0, **arguments)


def planned(*args, **arguments):
    return long_trainer(*args, **arguments).plan_memory().peak()


def trained(*args, **arguments):
    long_trainer(*args, **arguments).train()
    return counted_peak()


@pytest.mark.parametrize(
    ("family", "batch", "levers"),
    [
        ("Llama", 1, {"block_chunk_size": 32}),
        ("Llama", 4, {"block_chunk_size": 100, "micro_batch_size": 2, "loss_chunk_size": 64, "recompute_layers": 2}),
        ("GPT", 2, {"block_chunk_size": 256}),
        ("Llama", 1, {"block_chunk_size": 1024}),  # so its rows run whole
    ],
    ids=str,
)
def test_the_peak_of_blocks_in_chunks(on_device, family, batch, levers):
    forecast, real = (on_device(run, family, batch, **levers) for run in (planned, trained))
    assert forecast == pytest.approx(real, rel=CLAIMED)


@pytest.mark.parametrize(
    "levers", [{"block_chunk_size": 64}, {"block_chunk_size": 64, "loss_chunk_size": 32, "recompute_layers": 3}]
)
def test_an_estimate_of_blocks_in_chunks(isolated, on_device, levers):
    config = estimates.SMALL["Llama"] | {"num_hidden_layers": 3, "vocab_size": 1000, "max_position_embeddings": 1024}
    arguments = {"per_device_train_batch_size": 1, "max_length": LENGTH} | levers
    found = isolated(estimates.for_the_test_device, config, arguments)
    assert found["peak_bytes"] == pytest.approx(on_device(estimates.real_peak, config, arguments), rel=CLAIMED)


def train_on(capacity, **arguments):
    said = cases.messages(logging.INFO)
    device.set_device_capacity(capacity)
    try:
        found = cases.train(long_trainer(length=1024, max_steps=1, **arguments))
    except (MemoryError, OSError) as error:
        found = {"error": str(error)}
    return found | {"log": "\n".join(said)}


def test_a_row_that_nothing_can_cure_is_refused_at_once_with_a_budget_that_does(on_device):
    few_probes = {"memory_budget": "100%", "loss_chunk_size": 64, "recompute_layers": 0}
    refused = on_device(train_on, 2 * MIB, **few_probes)
    assert "Trying again" not in refused["log"]
    least = parse_budget(re.search(r"The least that would is ([\d.]+ \w+)", refused["error"])[1]).of(0)
    found = on_device(train_on, least, **few_probes)
    assert re.search(r"block_chunk_size=\d+.*Forecast", found["log"])
    assert "Trying again" not in found["log"]
    cases.assert_same_training(found, on_device(train_on, 64 * MIB))
