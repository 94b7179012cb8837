"""Where one row does not fit, the levers give the same update: set by hand, or chosen by `auto_micro_batch`."""

import contextlib
import logging
from functools import partial

import numpy as np
import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.levers.choice import Choice
from paddle_trainer.trace.records import Failure, MicroBatch, Offload
from paddle_trainer.training.mixin import adapter_of
from paddle_trainer.units import MIB
from tests.fitting import cases, test_modes
from tests.fitting.test_recovery import limited
from tests.support import models, stack
from tests.support.device import set_device_capacity
from tests.support.modes import Mode
from tests.support.training import records

slow = partial(pytest.param, marks=pytest.mark.slow)
pytestmark = stack.needs_paddlenlp_3


def choices(output_dir):
    return [(each.size, each.loss_chunk_size, each.recompute_layers) for each in records(output_dir, MicroBatch)]


def many_words():
    words = 150_000
    sizes = {"vocab_size": words, "hidden_size": 16, "num_key_value_heads": 2}
    rows = models.causal_rows(2, 256, vocabulary=words)
    return {"model": models._build("Qwen2", "ForCausalLM", 0, sizes), "rows": rows, "per_device_train_batch_size": 1}


def many_blocks(**config):
    """With dropout, which a row must draw as it would have."""
    model = models.gpt(num_hidden_layers=8, dropout=0.1, **config)
    return {"model": model, "rows": models.causal_rows(2, 256), "per_device_train_batch_size": 1}


def both():
    model = models.llama(num_hidden_layers=8, vocab_size=8000)
    rows = models.causal_rows(4, 256, shortest=200, vocabulary=8000)
    return {"model": model, "rows": rows, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


def reading_the_logits():
    def loss_of(trainer, model, inputs):
        loss, logits = model(**inputs)[:2]
        return loss + logits.square().mean(), logits

    return many_blocks() | {"trainer_class": cases.with_loss(loss_of)}


def train(output_dir, case, mebibytes=None, **arguments):
    said = cases.messages(logging.INFO)
    trainer = cases.build(output_dir, case(), skip_memory_metrics=False, **{"max_steps": 1} | arguments)
    if mebibytes:
        paddle.device.empty_cache()
        set_device_capacity(int(mebibytes * MIB))
    return cases.train(trainer) | {"choices": choices(output_dir), "said": "\n".join(said)}


def test_a_row_of_many_words_finishes_where_the_stock_step_fails(on_device, tmp_path):
    with pytest.raises((MemoryError, OSError)):
        on_device(train, tmp_path / "stock", many_words, 400, max_steps=2)
    found = on_device(train, tmp_path / "automatic", many_words, 400, max_steps=2, auto_micro_batch=True)
    cases.assert_same_training(found, on_device(train, tmp_path, many_words, max_steps=2))
    assert found["choices"] == [(1, 64, 0)]
    assert "Trying again with a micro-batch size of 1, loss_chunk_size=64." in found["said"]


def long_rows():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = models.llama(num_hidden_layers=8, vocab_size=2000, max_position_embeddings=512, **sizes)
    rows = models.causal_rows(4, 512, shortest=450, vocabulary=2000)
    return {"model": model, "rows": rows, "per_device_train_batch_size": 4}


# As in ALST. The device is too small for the logits, for one block's scores, and for all blocks' inputs.
MIX = {"loss_chunk_size": 64, "recompute_layers": 8, "block_chunk_size": 256, "offload_activations": True}
MEBIBYTES_FOR_THE_MIX = 11


def test_the_mix_for_long_rows_gets_the_stock_gradient(on_device, tmp_path):
    found = on_device(train, tmp_path / "mixed", long_rows, MEBIBYTES_FOR_THE_MIX, **MIX)
    cases.assert_same_training(found, on_device(train, tmp_path, long_rows))
    assert max(each.activations for each in records(tmp_path / "mixed", Offload)) > 0


@pytest.mark.parametrize("left_out", ["block_chunk_size", slow("loss_chunk_size"), slow("offload_activations")])
def test_the_mix_needs_each_part(on_device, tmp_path, left_out):
    others = {setting: value for setting, value in MIX.items() if setting != left_out}
    with pytest.raises((MemoryError, OSError), match=r"(?i)out of memory|ResourceExhausted"):
        on_device(train, tmp_path, long_rows, MEBIBYTES_FOR_THE_MIX, **others)


def test_blocks_are_recomputed_until_a_row_fits(on_device, tmp_path):
    found = on_device(train, tmp_path / "automatic", many_blocks, 14, auto_micro_batch=True)
    cases.assert_same_training(found, on_device(train, tmp_path, many_blocks))
    assert 0 < found["choices"][-1][2] < 8


@pytest.mark.slow
def test_it_takes_the_levers_in_turn_and_redoes_the_whole_window(on_device, tmp_path):
    found = on_device(train, tmp_path / "automatic", both, 16, auto_micro_batch=True)
    cases.assert_same_training(found, on_device(train, tmp_path, both))
    first, second, *_, last = found["choices"]
    assert (first, second) == ((1, None, 0), (1, 64, 0)) and last[2] > 0


@pytest.mark.slow
def test_the_users_loss_gets_its_logits_and_its_activations_are_offloaded(on_device, tmp_path):
    found = on_device(train, tmp_path / "automatic", reading_the_logits, 14, auto_micro_batch=True)
    cases.assert_same_training(found, on_device(train, tmp_path, reading_the_logits))
    assert "offloaded" in found["said"] and not found["choices"]


def test_what_the_user_set_is_kept_and_the_error_says_so(on_device, tmp_path):
    settings = {"auto_micro_batch": True, "recompute_layers": 1, "loss_chunk_size": 0, "offload_activations": False}
    words = "nothing left to try.*recompute_layers=1. It leaves loss_chunk_size and recompute_layers and offload"
    with pytest.raises(MemoryError, match=words):
        on_device(train, tmp_path, many_blocks, 14, **settings)
    [failure] = records(tmp_path, Failure)
    assert failure.on_device and failure.requested and not choices(tmp_path)
    assert summarize(tmp_path).status == "out_of_memory"


@pytest.mark.slow
def test_it_stops_when_every_lever_is_at_its_end(on_device, tmp_path):
    with pytest.raises((MemoryError, OSError), match=r"nothing left to try.*size=64, offload_activations=True"):
        on_device(train, tmp_path, many_blocks, 4, auto_micro_batch=True)
    # Smaller chunks would be far smaller than a block, and only slow the step down.
    assert {chunk for _, chunk, _ in choices(tmp_path)} == {64}


def meet_one_long_row(output_dir):
    short = models.causal_rows(6, 16).rows
    case = many_blocks() | {"rows": models.Rows([short[0], *models.causal_rows(1, 256).rows, *short[1:]])}
    set_device_capacity(14 * MIB)
    cases.build(output_dir, case, max_steps=7, skip_memory_metrics=False, auto_micro_batch=True).train()
    return choices(output_dir)


@pytest.mark.slow
def test_one_long_row_does_not_slow_the_rest(on_device, tmp_path):
    recorded = on_device(meet_one_long_row, tmp_path)
    assert max(count for _, _, count in recorded) > 0 and recorded[-1] == (1, None, 0)


def evaluate(output_dir, mebibytes, **arguments):
    set_device_capacity(mebibytes * MIB)
    trainer = cases.build(output_dir, many_words(), skip_memory_metrics=False, **arguments)
    return trainer.evaluate()["eval_loss"], choices(output_dir)


@pytest.mark.slow
def test_evaluation_chunks_its_loss_too(on_device, tmp_path):
    loss, recorded = on_device(evaluate, tmp_path / "automatic", 200, auto_micro_batch=True)
    assert loss == pytest.approx(on_device(evaluate, tmp_path, 2000)[0], rel=1e-5)
    assert recorded == [(1, None, 0), (1, 64, 0)]


def predict_with_chunks(output_dir):
    case = {"model": models.llama(), "rows": cases.uneven_rows(), "extras": {"compute_metrics": lambda _: {}}}
    trainers = [cases.build(output_dir, case, loss_chunk_size=size, recompute_layers=1) for size in (5, None)]
    return [trainer.predict(trainer.eval_dataset).predictions for trainer in trainers]


def test_prediction_keeps_its_logits(isolated, tmp_path):
    np.testing.assert_array_equal(*isolated(predict_with_chunks, tmp_path))


def train_short_on_one_rank(output_dir, mode, is_short):
    callbacks = [limited(160)] if is_short and paddle.distributed.get_rank() == 1 else []
    settings = {"auto_micro_batch": True, "per_device_train_batch_size": 1, "callbacks": callbacks}
    rows, config = models.causal_rows(6, 256), {"num_hidden_layers": 8}
    said = cases.messages()
    trainer = mode.trainer(output_dir, rows=rows, config=config, **settings | test_modes.LIKE_SGD)
    return test_modes.outcome(trainer)[0], any("recompute_layers" in line for line in said)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["data", "stage1"])
def test_a_rank_recovers_by_itself(start_on_device, tmp_path, layout):
    run = partial(Mode(layout).run, start_on_device, train_short_on_one_rank, tmp_path)
    found = run(True)
    assert [has_recomputed for _, has_recomputed in found] == [False, True]
    for (update, _), (true_update, _) in zip(found, run(False), strict=True):
        assert cases.distance(update, true_update) < 1e-5


def train_under_unequal_choices(output_dir, mode, applies):
    trainer = mode.trainer(output_dir, **test_modes.LIKE_SGD | {"skip_memory_metrics": False})
    if applies:
        choice = [Choice(recompute_layers=1), Choice(micro_batch_size=2, loss_chunk_size=8)][
            paddle.distributed.get_rank()
        ]
        trainer.args.auto_micro_batch = True
        budget = adapter_of(trainer).budget
        budget.steering = lambda controller, batch: contextlib.nullcontext(controller.start_from(choice))
    return test_modes.outcome(trainer)[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["stage3", "tensor"])
def test_ranks_in_lockstep_take_the_lightest_of_each_lever(start_on_device, tmp_path, layout):
    run = partial(Mode(layout).run, start_on_device, train_under_unequal_choices)
    for update, true_update in zip(run(tmp_path / "applied", True), run(tmp_path, False), strict=True):
        assert cases.distance(update, true_update) < 1e-5
    assert choices(tmp_path / "applied")[-1] == (2, 8, 1)
