"""A budget probes a few of a deep model's blocks, and forecasts what probes of all of them would."""

import logging
from collections import Counter

import paddle
import pytest

from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.planning.allocator import arena_for
from paddle_trainer.planning.forecast import Shape
from paddle_trainer.planning.prober import Prober
from tests.planning.common import needs_recompute
from tests.support import device, models, stack
from tests.support.modes import Mode
from tests.support.training import make_trainer

DEPTH = 7
LARGE = Shape(6, 400)


def llama_with_a_frozen_half():
    model = models.llama(num_hidden_layers=DEPTH + 1)
    for block in list(repeated_blocks(model).values())[:4]:
        for weight in block.parameters():
            weight.stop_gradient = True
    return model


def llama_under_upstreams_recompute(**config):
    if stack.FORMERS:
        config |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    model = models.llama(num_hidden_layers=DEPTH, recompute=True, **config)
    if not stack.FORMERS:
        model.recompute_enable()
    return model


MODELS = {
    "llama": lambda: models.llama(num_hidden_layers=DEPTH),
    "lora": lambda: models.llama(num_hidden_layers=DEPTH, lora=True),
    "cache": lambda: models.llama(num_hidden_layers=DEPTH, use_cache=True),
    "gpt": lambda: models.gpt(num_hidden_layers=DEPTH, dropout=0.1),
    "frozen": llama_with_a_frozen_half,
    "recompute": llama_under_upstreams_recompute,
    "recompute-by-place": lambda: llama_under_upstreams_recompute(no_recompute_layers=[4, 5, 6]),
}


def forecast_both_ways(folder, name, choice, precision):
    """Return the blocks that ran and the figures: from probes of a few blocks, and from those of all."""
    model = MODELS[name]()
    trainer = make_trainer(folder, model, skip_memory_metrics=True, **Mode(precision=precision).settings)
    blocks = repeated_blocks(model)
    found = []
    for leaves_out in (True, False):
        prober = Prober(trainer, in_train=True)
        with prober.probing():
            prober.read_samples(models.collate(models.causal_rows(4, 32).rows))
            if leaves_out:
                prober.find_like_blocks()
            calls = Counter()
            with counting_calls(calls):
                one_pass = prober.training_pass(Choice(**choice))
        timeline = one_pass.timeline(LARGE)
        figures = {"peak": timeline.peak, "activations": timeline.activations, "changes": len(timeline.levels)}
        figures |= {"offloaded": one_pass.peak(LARGE, offloads=True), "arena": arena_for(one_pass.requests(LARGE))}
        found.append((len(calls.keys() & blocks.values()), figures))
    assert repeated_blocks(model) == blocks
    return found


def counting_calls(calls):
    def count(call, layer, /, *args, **kwargs):
        calls[layer] += 1
        return call(layer, *args, **kwargs)

    return LAYER_CALL.subscribed(count)


def check(found, blocks_run):
    (few, figures), (_, truth) = found
    assert few == blocks_run
    assert figures == pytest.approx(truth, rel=0.002)


@pytest.mark.parametrize(
    ("name", "choice", "blocks_run"),
    [
        ("llama", {"loss_chunk_size": 16, "block_chunk_size": 64}, 3),
        ("lora", {}, 3),
        ("cache", {}, 3),
        ("gpt", {}, 3),
        ("frozen", {}, 4),
        pytest.param("recompute", {}, 3, marks=needs_recompute),
        pytest.param("recompute-by-place", {}, DEPTH, marks=stack.needs_paddlenlp_3),
    ],
)
def test_a_few_blocks_give_the_forecast_of_all(isolated, tmp_path, name, choice, blocks_run):
    check(isolated(forecast_both_ways, tmp_path, name, choice, "fp32"), blocks_run)


def test_so_they_do_in_half_precision_with_some_blocks_recomputed(on_device, tmp_path):
    check(on_device(forecast_both_ways, tmp_path, "llama", {"recompute_layers": 3}, "fp16-O1"), 4)


def test_so_they_do_where_a_block_keeps_only_a_cast_of_its_input(on_device, tmp_path):
    check(on_device(forecast_both_ways, tmp_path, "llama", {}, "bf16-O2"), 3)


def train_deep(folder, mode, budget, depth):
    """Return the calls of blocks before the first update, the log and the losses."""
    log, calls = [], Counter()
    logging.getLogger("paddle_trainer").addFilter(lambda record: log.append(record.getMessage()))
    device.set_device_capacity(1 << 30)
    config = {"num_hidden_layers": depth}
    trainer = mode.trainer(folder, config=config, memory_budget=budget, max_steps=1, skip_memory_metrics=True)
    with counting_calls(calls):
        trainer.train()
    by_block = [calls[block] for block in repeated_blocks(trainer.model).values()]
    return by_block, "\n".join(log), float(paddle.add_n([weight.abs().sum() for weight in trainer.model.parameters()]))


@pytest.mark.parametrize("layout", ["single", "tensor"])
def test_a_budget_runs_most_blocks_only_twice_more_and_changes_no_weight(start_on_device, tmp_path, layout):
    plain = Mode(layout).run(start_on_device, train_deep, tmp_path, None, DEPTH)
    budgeted = Mode(layout).run(start_on_device, train_deep, tmp_path, "90%", DEPTH)
    for (plain_calls, _, plain_weights), (calls, log, weights) in zip(plain, budgeted, strict=True):
        assert "Forecast:" in log
        assert plain_calls == [1] * DEPTH
        assert calls[2:-1] == [3] * (DEPTH - 3)
        assert weights == plain_weights
