import collections
import contextlib
import logging
from dataclasses import replace

import numpy as np
import paddle
import pytest

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.fitting import test_backbone as jobs
from tests.planning.changing import ChangingJob
from tests.planning.common import CLAIMED, Stream, branching_trainer, counted_peak, llama_trainer, rows_of_each_pass
from tests.support import device, models, stack
from tests.support.once import once
from tests.support.ranks import run_ranks, start_ranks
from tests.support.training import records

ONLY_ROWS = {"loss_chunk_size": 0, "recompute_layers": 0}
AT_REST = {"learning_rate": 0.0}  # so that each step's gradient can be held against another run's


def train_on_small_device(capacity, rows=None, **arguments):
    device.set_device_capacity(capacity)
    trainer = llama_trainer(rows, **arguments)
    passes = rows_of_each_pass(trainer)
    trainer.train()
    return passes, models.weights(trainer.model)


def test_a_batch_that_does_not_fit_trains_in_the_largest_parts_that_do(on_device, capsys):
    passes, weights = on_device(train_on_small_device, 8 * MIB, memory_budget="100%", **ONLY_ROWS)
    size = max(rows for rows, _ in passes)
    assert f"micro-batches of {size} samples of length 96" in capsys.readouterr().err
    with pytest.raises((MemoryError, OSError), match=r"Out of memory|ResourceExhausted"):
        on_device(train_on_small_device, 8 * MIB, micro_batch_size=int(size / 0.85) + 1)
    np.testing.assert_equal(weights, on_device(train_on_small_device, 64 * MIB, micro_batch_size=size)[1])


def train_with_one_long_row():
    rows = models.causal_rows(80, 24)
    rows.rows[-3] = models.causal_rows(1, 128).rows[0]
    return train_on_small_device(10 * MIB, Stream(rows.rows), memory_budget="90%", max_steps=len(rows) // 16)


def test_a_longer_row_than_any_before_shrinks_the_micro_batch(on_device):
    passes, _ = on_device(train_with_one_long_row)
    assert passes[0] == (16, 24)
    assert 1 < max(rows for rows, length in passes if length == 128) < 16


def refusal(kind):
    device.set_device_capacity(8 * MIB)
    trainer = {
        # Its gradients would not even fit on the device.
        "weights": lambda: llama_trainer(models.mlp_rows(16, 1024), models.Mlp(1024, 1280), memory_budget="8MiB"),
        "row": lambda: llama_trainer(models.causal_rows(16, 500), memory_budget="4MiB"),
    }[kind]()
    with pytest.raises((RuntimeError, MemoryError, OSError)) as refused:
        trainer.train()
    assert trainer.state.global_step == 0
    return str(refused.value)


@pytest.mark.parametrize(
    ("kind", "phrases"),
    [
        ("weights", ["8.0 MiB", "weights 5.0 MiB", "gradients 5.0 MiB", "state on the host", "LoRA"]),
        ("row", ["one sample of length 500", "The least that would", "shorter samples", "operator's own"]),
    ],
)
def test_a_budget_that_cannot_be_met_stops_before_the_first_update(on_device, kind, phrases):
    message = on_device(refusal, kind)
    assert [phrase for phrase in phrases if phrase not in message] == []


def train_branching():
    return branching_trainer(memory_budget="90%").train().global_step


def test_a_job_that_has_no_forecast_is_not_refused(isolated, capsys):
    assert isolated(train_branching) == 2
    assert "There is no forecast, because Branching is your own code" in capsys.readouterr().err


def train_changing(job, *, is_limited, device_is_larger=False):
    model = job.model()
    budget = job.budget(model)
    trainer = job.trainer(model, **AT_REST, **{"memory_budget": f"{budget}B"} if is_limited else {})
    if is_limited and not device_is_larger:
        device.set_device_capacity(budget)
    return cases.train(trainer), device.most_taken() / budget


@pytest.mark.parametrize(
    ("job", "device_is_larger"),
    [
        (ChangingJob("longer labels", "T5", growth=5), False),
        (ChangingJob("second pass", "Llama"), False),
        (ChangingJob("second pass", "own", layers=12), True),
        (ChangingJob("weight average", "Llama", words=4000, room=0.3), False),
        (ChangingJob("unfrozen layers", "own", layers=12, room=0.7), False),
        (ChangingJob("long row in evaluation", "GPT"), True),
        (ChangingJob("longer rows", "BERT"), True),
    ],
    ids=str,
)
@stack.needs_paddlenlp_3
def test_a_job_that_changes_midway_stays_under_its_budget(on_device, job, device_is_larger):
    expected, unlimited = on_device(train_changing, job, is_limited=False)
    found, share = on_device(train_changing, job, is_limited=True, device_is_larger=device_is_larger)
    assert share <= 1 < unlimited
    cases.assert_same_training(found, expected)


def peak_of_train_stage(**arguments):
    from paddle_trainer.trace.records import MicroBatch

    trainer = llama_trainer(models.causal_rows(8, 32), batch=1, skip_memory_metrics=False, **arguments)
    peak = trainer.train().metrics["train_mem_tensor_peak"]
    return peak, [record.reason for record in records("output", MicroBatch)]


@stack.needs_peak_reset
def test_the_trace_has_the_choice_but_not_the_probes(isolated):
    peak, reasons = isolated(peak_of_train_stage, memory_budget="90%")
    assert reasons == ["budget"]
    assert peak == pytest.approx(isolated(peak_of_train_stage)[0], rel=CLAIMED)  # a probe has four times the rows


def parse(*words):
    parser = stack.PdArgumentParser(stack.TrainingArguments)
    assert "--memory_budget" in parser.format_help()
    return parser.parse_args_into_dataclasses(["--output_dir", "output", "--device", "cpu", *words])[0].memory_budget


def test_a_malformed_budget_is_refused_when_the_arguments_are_parsed(isolated):
    with pytest.raises(ValueError, match=r"memory_budget needs a number and its unit.*20GiB"):
        isolated(parse, "--memory_budget", "20")


def train_rank(short_budget):
    """Rank 1's budget is so many bytes more than its process holds now."""
    from paddle_trainer.host.resident import resident_bytes

    # On several ranks PaddleFormers' defaults, and its clipping, need a sharded optimizer.
    on_cpu = {"split_param": False, "max_grad_norm": 0} if stack.FORMERS else {}
    trainer = llama_trainer(models.causal_rows(64, 384), batch=16, memory_budget="90%", **on_cpu)
    plan = trainer.plan_memory()
    if paddle.distributed.get_rank() == 1 and short_budget:
        trainer.args.memory_budget = f"{resident_bytes() + short_budget}B"
    passes = rows_of_each_pass(trainer)
    trainer.train()
    return max(rows for rows, _ in passes), models.weights(trainer.model), plan.peak() / counted_peak()


def test_only_the_rank_that_is_short_splits_and_the_weights_are_the_same(start_child):
    (rows, weights, accuracy), (short_rows, short_weights, _) = run_ranks(start_child, train_rank, 64 * MIB)
    assert short_rows < rows == 16
    assert accuracy == pytest.approx(1, abs=CLAIMED)
    np.testing.assert_equal(short_weights, weights)


def test_all_ranks_stop_if_one_cannot_meet_its_budget(start_child):
    first, second = start_ranks(start_child, train_rank, -100 * MIB)
    with pytest.raises(RuntimeError, match="rank 1 could not fit"):
        first.result()
    with pytest.raises(RuntimeError, match="before any batch"):
        second.result()


def train_with_declared_weights():
    model = models.llama(num_hidden_layers=1, hidden_size=16, vocab_size=4000, tie_word_embeddings=False)
    trainer_class = type("Weighted", (stack.Trainer,), {"micro_batch_weight": lambda *_: 0.5})
    arguments = {"batch": 2, "memory_budget": "100%", "trainer_class": trainer_class} | ONLY_ROWS
    return train_on_small_device(5 * MIB, models.causal_rows(4, 32), model=model, **arguments)


def test_declared_weights_are_halved_with_no_probe(on_device):
    assert on_device(train_with_declared_weights)[0] == [(2, 32), *[(1, 32)] * 4]


def contrastive_trainer(backbone, length=128, **arguments):
    trainer = jobs.build("output", backbone, jobs.contrastive, **arguments)
    trainer.train_dataset, trainer.eval_dataset = models.classification_rows(12 * jobs.BATCH, length), None
    return trainer


def forecast_a_backbone(backbone, length, size):
    trainer = contrastive_trainer(backbone, length, micro_batch_size=size)
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak(), counted_peak()


@stack.needs_peak_reset
def test_the_forecast_of_a_backbone_in_parts(isolated):
    forecast, real = isolated(forecast_a_backbone, "upstream", 128, 5)
    assert forecast == pytest.approx(real, rel=CLAIMED)


def train_contrastive(capacity, **arguments):
    device.set_device_capacity(capacity)
    return jobs.update(contrastive_trainer("upstream", **arguments))


def test_a_budget_splits_the_backbone_of_a_contrastive_loss(on_device, capsys):
    with pytest.raises((MemoryError, OSError), match=r"Out of memory|ResourceExhausted"):
        on_device(train_contrastive, 8 * MIB)
    found = on_device(train_contrastive, 8 * MIB, memory_budget="100%")
    jobs.assert_same_update(found, on_device(train_contrastive, 64 * MIB, stock=True))
    assert "runs in parts and the loss on the whole batch" in capsys.readouterr().err


def train_with_large_logits(capacity, **arguments):
    class Own(stack.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs, return_outputs)

    model = models.llama(num_hidden_layers=1, vocab_size=2000)
    device.set_device_capacity(capacity)
    return cases.train(llama_trainer(models.causal_rows(32, 64), model, trainer_class=Own, **AT_REST, **arguments))


@pytest.mark.parametrize("arguments", [{"memory_budget": "100%"}, {"micro_batch_size": 4}, {"auto_micro_batch": True}])
def test_a_users_loss_whose_logits_do_not_fit_gets_them_in_chunks(on_device, capsys, arguments):
    found = on_device(train_with_large_logits, 14 * MIB, **arguments)
    assert capsys.readouterr().err.count("The logits would not fit") == 1
    cases.assert_same_training(found, once("roomy", lambda: on_device(train_with_large_logits, 128 * MIB)))


def train_with_a_budget_then_without():
    trainer = llama_trainer(memory_budget="90%")
    passes = rows_of_each_pass(trainer)
    trainer.train()
    trainer.args.per_device_train_batch_size = 8
    planned = trainer.plan_memory().micro_batch_size or 8
    trainer.args.memory_budget, trainer.args.micro_batch_size = None, 2
    trainer.train()
    return planned, collections.Counter(rows for rows, _ in passes).most_common(1)[0][0]


def test_a_budgets_pick_does_not_outlive_its_arguments(isolated):
    assert isolated(train_with_a_budget_then_without) == (8, 2)


def step_an_optimizer_without_moments():
    from paddle_trainer.compat.optimizers import has_stepped

    model = paddle.nn.Linear(4, 4).to(dtype="bfloat16")
    optimizer = paddle.optimizer.SGD(parameters=model.parameters(), multi_precision=True)
    before = has_stepped(optimizer)
    model(paddle.ones([2, 4], "bfloat16")).sum().backward()
    optimizer.step()
    return before, has_stepped(optimizer)


@stack.needs_paddlenlp_3
def test_master_weights_alone_show_that_the_state_exists(on_device):
    assert on_device(step_an_optimizer_without_moments) == (False, True)


def release_beside_a_loader():
    """With `paddle.device.empty_cache()` in its place, this corrupts the heap within a few seconds."""

    class Ragged(paddle.io.Dataset):
        def __len__(self):
            return 800

        def __getitem__(self, index):
            return [np.ones(100 + index % 50 * 100, "float32") for _ in range(8)]

    recorder = get_recorder()
    for _ in paddle.io.DataLoader(Ragged(), batch_size=1):
        for _ in range(30):
            paddle.empty([MIB])
            recorder.release_cache()
    return recorder.reserved_bytes(), recorder.retries


@stack.needs_paddlenlp_3
def test_the_cache_can_be_released_while_a_loader_allocates(on_device):
    reserved, retries = on_device(release_beside_a_loader)
    assert reserved < MIB and not retries


def train_inside_budgets(own, *outer):
    from paddle_trainer import MemoryBudget

    said = cases.messages(logging.INFO)
    with contextlib.ExitStack() as blocks:
        for budget in outer:
            blocks.enter_context(MemoryBudget(budget))
        llama_trainer(batch=1, max_steps=1, memory_budget=own).train()
    return "\n".join(said)


@pytest.mark.parametrize("budgets", [("40MiB", "20MiB", "30MiB"), ("20MiB", "30MiB")])
def test_the_least_of_the_trainers_budget_and_those_around_it_holds(on_device, budgets):
    assert "memory_budget of 20.0 MiB: micro-batches" in on_device(train_inside_budgets, *budgets)


def fit_beside_a_host_with(room):
    from paddle_trainer.planning import PlanningError
    from paddle_trainer.planning.planner import Planner

    planner = Planner(llama_trainer(model=models.llama(num_hidden_layers=4), batch=1, **ONLY_ROWS))
    forecast = planner.forecast
    planner.forecast = replace(forecast, room=replace(forecast.room, on_host=room))
    try:
        return dict(planner.fit(int(0.95 * forecast.peak())).choice)
    except PlanningError:
        return {}


def test_activations_are_offloaded_only_to_a_host_that_has_room_for_them(on_device):
    assert "offload_activations" in on_device(fit_beside_a_host_with, 100 * MIB)
    assert "offload_activations" not in on_device(fit_beside_a_host_with, 1000)
