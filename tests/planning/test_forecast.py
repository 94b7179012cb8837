"""Forecasts against Paddle's own counter over real training."""

import re

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.planning.common import (
    CLAIMED,
    Stream,
    branching_trainer,
    counted_peak,
    llama_trainer,
    needs_recompute,
    rows_of_each_pass,
)
from tests.support import device, models, stack
from tests.support.ranks import run_ranks


def model_and_rows(kind):
    if kind == "bert":
        return models.bert(dropout=0.1), models.classification_rows
    return models.llama(lora=kind == "lora"), models.causal_rows


def forecast_larger(kind):
    model, rows = model_and_rows(kind)
    return llama_trainer(rows(8, 32), model, batch=2).plan_memory().peak(16, 128, recompute=kind == "recompute")


def train_larger(kind):
    from paddle_trainer.compat.checkpointing import recompute_set

    model, rows = model_and_rows(kind)
    with recompute_set(model, kind == "recompute"):
        llama_trainer(rows(256, 128), model).train()
    return counted_peak()


@pytest.mark.parametrize("kind", ["llama", "bert", "lora", pytest.param("recompute", marks=needs_recompute)])
def test_the_peak_at_a_larger_batch_and_length(isolated, kind):
    assert isolated(forecast_larger, kind) == pytest.approx(isolated(train_larger, kind), rel=CLAIMED)


def test_the_peak_on_a_device(on_device):
    assert on_device(forecast_larger, "llama") == pytest.approx(on_device(train_larger, "llama"), rel=CLAIMED)


def plan_micro_batches(size):
    trainer = llama_trainer(models.causal_rows(256, 128), micro_batch_size=size)
    plan = trainer.plan_memory()
    trainer.train()
    parts = plan.breakdown()
    assert sum(getattr(parts, name) for name in parts.__struct_fields__) == plan.peak()
    return plan.peak(), counted_peak(), plan.peak(16), plan.margin() < plan.margin(16), str(plan)


def test_a_plan_gives_the_peak_of_the_trainers_own_micro_batches(isolated):
    forecast, real, whole, has_less_margin, text = isolated(plan_micro_batches, 5)
    assert forecast == pytest.approx(real, rel=CLAIMED)
    assert has_less_margin and "batch size 16 in micro-batches of 5" in text and "runs whole" in text
    forecast, real, _, has_less_margin, text = isolated(plan_micro_batches, 16)
    assert forecast == whole == pytest.approx(real, rel=CLAIMED)
    assert not has_less_margin and "micro-batches" not in text


def plan_or_train(case, *, plans):
    if case == "gradient hook":  # so the loss runs on the whole batch
        trainer = llama_trainer(models.causal_rows(256, 128), models.llama(vocab_size=4000), micro_batch_size=2)
        trainer.model.parameters()[0].register_hook(lambda gradient: None)
    else:  # inputs that outweigh all else
        settings = {"auto_micro_batch": case == "batches kept", "recompute_layers": int(case == "batches not kept")}
        blocks = paddle.nn.Sequential(*(paddle.nn.Sequential(paddle.nn.Linear(64, 64)) for _ in range(2)))
        model, rows = models.Mlp(features=16384, hidden=64), models.mlp_rows(1024, features=16384)
        model.activation = blocks
        trainer = llama_trainer(rows, model, gradient_accumulation_steps=16, **settings)
    if plans:
        return trainer.plan_memory().peak()
    trainer.args.skip_memory_metrics = False  # Paddle's own peak misses large batches, which another thread allocates
    trainer.train()
    return summarize("output").peak.tensor_bytes


@stack.needs_peak_reset
@pytest.mark.parametrize("case", ["gradient hook", "batches kept", "batches not kept"])
def test_a_plan_is_of_the_way_that_training_takes(on_device, case):
    forecast, real = (on_device(plan_or_train, case, plans=plans) for plans in (True, False))
    assert forecast == pytest.approx(real, rel=CLAIMED)


def plan_under_a_budget():
    trainer = llama_trainer(models.causal_rows(64, 128), recompute_layers=0)  # whose probes are slow
    trainer.args.memory_budget = "11MiB"
    plan, passes = trainer.plan_memory(), rows_of_each_pass(trainer)
    trainer.train()
    return plan.micro_batch_size, max(rows for rows, _ in passes), plan.peak()


def train_in_parts_of(size):
    llama_trainer(models.causal_rows(64, 128), micro_batch_size=size).train()
    return counted_peak()


def test_a_plan_gives_the_peak_of_the_micro_batches_that_a_budget_set_later_will_pick(on_device):
    planned, picked, forecast = on_device(plan_under_a_budget)
    assert planned == picked < 16
    assert forecast == pytest.approx(on_device(train_in_parts_of, picked), rel=CLAIMED)


def wide_mlp(optimizer_name):
    model = models.Mlp(features=512, hidden=2048)
    schedule = paddle.optimizer.lr.StepDecay(0.01, 1000)
    optimizer = getattr(paddle.optimizer, optimizer_name)(schedule, parameters=model.parameters())
    trainer = llama_trainer(models.mlp_rows(64, 512), model, extras={"optimizers": (optimizer, schedule)})
    before = trainer.plan_memory()
    trainer.train()
    return before.breakdown().optimizer, trainer.plan_memory().breakdown().optimizer


@pytest.mark.parametrize("optimizer", ["AdamW", "Momentum", "RMSProp"])
def test_the_calculated_optimizer_state_is_what_training_makes(isolated, optimizer):
    calculated, measured = isolated(wide_mlp, optimizer)
    assert measured > 4 * MIB
    assert calculated == pytest.approx(measured, abs=64)


class HalfWeights(paddle.nn.Layer):
    """Keeps bfloat16 weights, and computes in float32, for which a CPU has kernels."""

    def __init__(self):
        super().__init__()
        self.layers = paddle.nn.LayerList(paddle.nn.Linear(512, 512) for _ in range(16)).to(dtype="bfloat16")

    def forward(self, features, labels):
        return sum((features * layer.weight[0].astype("float32")).mean() for layer in self.layers)


def plan_master_gradients():
    add = paddle.Tensor.add_
    paddle.Tensor.add_ = lambda total, more: add(total, more.astype(total.dtype))  # on a CPU, Paddle 2 cannot mix them
    model, schedule = HalfWeights(), paddle.optimizer.lr.StepDecay(0.01, 1000)
    only_clipping = type("OnlyClipping", (paddle.optimizer.SGD,), {"_append_optimize_op": lambda *_: None})
    optimizer = only_clipping(schedule, parameters=model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    extras = {"optimizers": (optimizer, schedule)}
    trainer = llama_trainer(models.mlp_rows(64, 512), model, batch=2, extras=extras, bf16=True, amp_master_grad=True)
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak(), counted_peak()


@stack.needs_paddlenlp
def test_clipping_copies_master_gradients_where_paddle_does(isolated):
    forecast, real = isolated(plan_master_gradients)
    assert forecast == pytest.approx(real, rel=CLAIMED)


def evaluate(shortest, argmax):
    extras = {"compute_metrics": lambda _: {}}
    if argmax:
        extras["preprocess_logits_for_metrics"] = lambda logits, _: logits.argmax(-1)
    rows = models.causal_rows(96, 48, shortest=shortest)
    rows.rows[-5] = models.causal_rows(1, 96 if shortest else 48).rows[0]
    extras["eval_dataset"] = rows
    trainer = llama_trainer(models.causal_rows(8, 8), batch=2, extras=extras, per_device_eval_batch_size=16)
    plan = trainer.plan_memory()
    trainer.train()
    trainer.evaluate()
    return plan.evaluation_peak, counted_peak()


@pytest.mark.parametrize(("shortest", "argmax"), [(None, False), (8, False), (8, True)])
def test_evaluations_peak_counts_predictions_and_one_late_long_batch(isolated, shortest, argmax):
    forecast, real = isolated(evaluate, shortest, argmax)
    assert forecast == pytest.approx(real, rel=CLAIMED)


def ask_the_plan():
    device.set_device_capacity(48 * MIB)
    plan = llama_trainer(evaluates=True).plan_memory()
    tight = plan.peak(12, 200)
    parts = plan.breakdown(12, 200)
    return {
        "text": str(plan),
        "sum": (sum(getattr(parts, name) for name in parts.__struct_fields__), tight),
        "inverse": [plan.largest_batch(size, 200, margin=False) for size in (tight, tight - 1, 1)],
        "with margin": [plan.largest_batch(tight + plan.margin(12, 200) - less, 200) for less in (0, 1)],
        "forms": [plan.largest_batch(budget) for budget in ("24MiB", "50%", 24 * MIB)],
    }


def test_a_plan_inverts_adds_up_and_prints(on_device):
    answers = on_device(ask_the_plan)
    assert answers["sum"][0] == answers["sum"][1]
    assert answers["inverse"] == [12, 11, 0]
    assert answers["with margin"] == [12, 11]
    assert len(set(answers["forms"])) == 1 and answers["forms"][0] > 16
    text = answers["text"]
    assert "Without recompute" in text and "With recompute" in text and "Evaluation" in text
    assert re.search(r"batch size 16 .* MiB \+ .* MiB \+ .* MiB -\n", text)
    assert len(text.splitlines()) < 25


def plan_branching():
    from paddle_trainer.planning import PlanningError

    plan = branching_trainer().plan_memory()
    with pytest.raises(PlanningError, match="missed a probe by"):
        plan.peak(batch_size=64)
    return plan.is_reliable, plan.error, str(plan)


def test_control_flow_that_depends_on_the_data_gives_the_error_and_no_figure(isolated):
    is_reliable, error, text = isolated(plan_branching)
    assert not is_reliable and error > 0.2
    assert f"{error:.1%}" in text and "iB" not in text


class FixedLength(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = paddle.nn.Embedding(models.VOCABULARY, 64), paddle.nn.Linear(64 * 200, 3)

    def forward(self, input_ids, labels):
        return paddle.nn.functional.cross_entropy(self.head(self.embedding(input_ids).tanh().flatten(1)), labels)


def plan_fixed_length():
    from paddle_trainer.planning import PlanningError

    trainer = llama_trainer(models.classification_rows(256, 200), FixedLength(), batch=64)
    plan = trainer.plan_memory()
    with pytest.raises(PlanningError, match="only its data's length of 200"):
        plan.peak(seq_len=100)
    with pytest.raises(ValueError, match="batch_size must be"):
        plan.peak(batch_size=0)
    trainer.train()
    return plan.peak(), plan.breakdown().inputs, counted_peak()


@pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 miscounts what the loader's thread allocates")
def test_a_model_of_fixed_length_is_forecast_at_that_length_only(isolated):
    forecast, inputs, real = isolated(plan_fixed_length)
    assert forecast - inputs <= real <= forecast * 1.001  # how far the loader has read ahead varies


def plan_t5():
    library = stack.upstream("transformers")
    config = library.T5Config(vocab_size=128, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, bos_token_id=0)
    config.decoder_start_token_id = 0
    rows = models.Rows(
        {"input_ids": row["input_ids"], "labels": row["labels"][:24]} for row in models.causal_rows(64, 128)
    )
    trainer = llama_trainer(rows, library.T5ForConditionalGeneration(config))
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak(), counted_peak()


@stack.needs_paddlenlp
def test_targets_keep_their_own_length(isolated):
    forecast, real = isolated(plan_t5)
    assert forecast == pytest.approx(real, rel=CLAIMED)


def refusal(change):
    from paddle_trainer.planning import PlanningError

    trainer = llama_trainer()
    profiler = paddle.profiler.Profiler() if change == "profiler" else None
    if change == "no data":
        trainer.train_dataset = None
    if change == "workers":
        trainer.train_dataset, trainer.args.dataloader_num_workers = Stream(row for row in models.causal_rows().rows), 1
    if change == "compiled":
        trainer.model = paddle.jit.to_static(models.Mlp())
    if change == "fleet":
        trainer.using_fleet_model = True
    if change == "no backward":
        trainer.training_step = lambda model, inputs: paddle.zeros([])
    with pytest.raises(PlanningError) as refused:
        trainer.plan_memory()
    del profiler
    return str(refused.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("profiler", "one profiler"),
        ("no data", "no train_dataset"),
        ("fleet", "PaddleFleet"),
        ("no backward", "made no gradient"),
        ("compiled", "to_static"),
        ("workers", "only once"),
    ],
)
def test_what_cannot_be_forecast_is_refused_with_its_cause(isolated, change, cause):
    assert cause in isolated(refusal, change)


def plan_sharded():
    model = models.llama(hidden_size=128, intermediate_size=256)
    trainer = llama_trainer(models.causal_rows(32, 32), model, batch=4, sharding="stage1", sharding_parallel_degree=2)
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak() / counted_peak()


@stack.needs_paddlenlp_3
def test_under_sharding_stage_1_the_forecast_holds_on_the_cpu(start_child):
    assert run_ranks(start_child, plan_sharded) == pytest.approx([1, 1], abs=CLAIMED)
