"""Forecasts in half precision, on several ranks and under upstream's tuning trainers, against Paddle's own counter."""

import itertools
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from tests.planning.common import CLAIMED
from tests.support import device, models, stack, tuning
from tests.support.modes import Mode
from tests.support.training import callback

pytestmark = stack.needs_paddlenlp_3

# Wide enough for weights, gradients and the optimizer each to be far more than 2% of the peak.
CONFIG = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}


def build(output_dir, mode, kind, **arguments):
    arguments = {"skip_memory_metrics": True, "max_steps": 3, "per_device_train_batch_size": 6} | arguments
    # Paddle fuses tensors only on devices that it knows by name.
    paddle.distributed.fleet.utils.tensor_fusion_helper.alignment.setdefault(device.NAME, 256)
    config = CONFIG | arguments.pop("config", {})
    if kind == "plain":
        return mode.trainer(output_dir, config=config, rows=models.causal_rows(256, 64), **arguments)
    return tuning.BUILDERS[kind](output_dir, mode, config=config, **{"length": 48} | arguments)


def train(output_dir, mode, kind, plans, **arguments):
    """The forecast, the real peak, and the losses and weights that training gave."""
    core, losses, peaks = paddle.base.libpaddle, [], []

    def on_step_end(state, **_):
        peaks.append(core.device_memory_stat_peak_value("Allocated", 0))
        core.device_memory_stat_reset_peak_value("Allocated", 0)

    watcher = callback(on_step_end=on_step_end, on_log=lambda _, logs, **__: losses.append(logs.get("loss")))
    trainer = build(output_dir, mode, kind, callbacks=[watcher], **arguments)
    plan = trainer.plan_memory() if plans else None
    trainer.train()
    shards = (getattr(parameter, "fw_storage", parameter) for parameter in trainer.model.parameters())
    return plan and plan.peak(), max(peaks[1:]), losses, [np.array(shard) for shard in shards]


def case(layout, precision="fp32", kind="plain", *, slow=True, **arguments):
    name = "-".join([layout, precision, kind, *list(arguments)[:1]])
    return pytest.param(Mode(layout, precision), kind, arguments, id=name, marks=[pytest.mark.slow] * slow)


MASTER = "bf16-O2-master-grad"
DPO_LOSS = {"loss_type": "sigmoid", "beta": 0.1, "label_smoothing": 0.0, "pref_loss_ratio": 1.0, "sft_loss_ratio": 0.0}
ROWS = {rows: {"per_device_train_batch_size": rows} for rows in (1, 14, 32)}
WHOLE_EPOCHS = {"length": 16, "max_steps": 6} | ROWS[32]  # so that the longest row is trained on


@pytest.mark.parametrize(
    ("mode", "kind", "arguments"),
    [
        case("single", "fp16-O1"),
        case("single", MASTER),
        case("data", **ROWS[1]),
        case("data", MASTER, **ROWS[1]),
        case("data", micro_batch_size=2),
        case("stage1", "bf16-O2"),
        case("stage1", MASTER, sharding_parallel_config="split_param"),
        case("stage2", slow=False),
        case("stage2", MASTER, **ROWS[1]),
        case("stage2", "fp16-O2", gradient_accumulation_steps=2),
        case("stage3", "bf16-O2"),
        case("stage3", MASTER, gradient_accumulation_steps=2),
        case("stage3", **ROWS[1]),
        case("stage1", "bf16-O2", offload_optimizer_state=True),
        case("stage2", offload_optimizer_state=True),
        case("stage3", "bf16-O2", offload_optimizer_state=True),
        case("tensor"),
        case("pipeline", slow=False),
        case("pipeline", "fp16-O2", gradient_accumulation_steps=4),
        case("mixed", MASTER),
        case("single", kind="sft", **WHOLE_EPOCHS),
        case("single", "bf16-O2", "sft-lora", **WHOLE_EPOCHS),
        case("stage2", kind="sft-packed", **WHOLE_EPOCHS | ROWS[14]),
        case("single", kind="dpo"),
        case("data", "bf16-O2", "dpo"),
        case("pipeline", kind="dpo", config={"dpo_config": SimpleNamespace(**DPO_LOSS)}),
        case("single", kind="embedding", gradient_accumulation_steps=2, slow=False),
    ],
)
def test_each_ranks_forecast_is_its_real_peak_and_leaves_no_mark(
    start_on_device, tmp_path, record_property, mode, kind, arguments
):
    planned, plain = (mode.run(start_on_device, train, tmp_path, kind, plans, **arguments) for plans in (True, False))
    record_property("errors", [f"{ours[0] / real[1] - 1:+.2%}" for ours, real in zip(planned, plain, strict=True)])
    for (forecast, peak, *trained), (_, real, *expected) in zip(planned, plain, strict=True):
        assert forecast == pytest.approx(real, rel=CLAIMED)
        assert peak == pytest.approx(real, rel=CLAIMED)  # planning keeps no memory
        np.testing.assert_equal(trained, expected)


def plan_with_a_reference(output_dir):
    trainer = tuning.dpo(output_dir, length=16)
    weights = [*trainer.model.parameters(), *trainer.ref_model.parameters()]
    plan = trainer.plan_memory()
    return plan.breakdown(), plan.peak(), sum(4 * int(weight.size) for weight in weights)


def test_a_reference_model_is_parameters(isolated, tmp_path):
    parts, peak, weights = isolated(plan_with_a_reference, tmp_path)
    assert parts.parameters >= weights and parts.other < 0.02 * peak


def plan_while_one_rank_fails(output_dir, mode, error, failing_pass):
    """The processes stay alive, so only planning itself can end the other rank's wait."""
    trainer, passes = mode.trainer(output_dir, skip_memory_metrics=True, max_steps=2), itertools.count(1)

    def fail(*_):
        if paddle.distributed.get_rank() == 1 and next(passes) >= failing_pass:
            raise error

    last_mlp = [layer for layer in trainer.model.sublayers() if type(layer).__name__ == "LlamaMLP"][-1]
    hook = last_mlp.register_forward_pre_hook(fail)
    with pytest.raises(Exception, match="planted") as raised:
        trainer.plan_memory()
    hook.remove()
    return type(raised.value).__name__, str(raised.value), trainer.train().training_loss


@pytest.mark.parametrize(
    ("layout", "error", "failing_pass"),
    [
        ("stage3", MemoryError("planted"), 2),
        pytest.param("tensor", ValueError("planted"), 1, marks=pytest.mark.slow),
        pytest.param("pipeline", MemoryError("planted"), 4, marks=pytest.mark.slow),
    ],
)
def test_if_one_rank_fails_all_stop_with_its_error_and_can_still_train(
    start_on_device, tmp_path, layout, error, failing_pass
):
    first, second = Mode(layout).run(start_on_device, plan_while_one_rank_fails, tmp_path, error, failing_pass)
    assert "rank 1" in first[1]
    if isinstance(error, MemoryError):
        assert first[0] == second[0] == "ProbeTooLargeError"
    assert np.isfinite([first[2], second[2]]).all()


def plan_on_rows_of_its_own(output_dir, mode):
    arguments = mode.arguments(output_dir)  # joins the ranks
    rows = models.causal_rows(16, (40, 140)[arguments.process_index])
    trainer = stack.Trainer(mode.llama(arguments), args=arguments, train_dataset=rows, data_collator=models.collate)
    plan = trainer.plan_memory()
    return plan.seq_len, plan.peak(4, 140)


@pytest.mark.slow
def test_ranks_with_different_rows_run_the_same_probes(start_on_device, tmp_path):
    (short, first), (long, second) = Mode("stage3").run(start_on_device, plan_on_rows_of_its_own, tmp_path)
    assert (short, long) == (40, 140)
    assert first == pytest.approx(second, rel=CLAIMED)


def plan_on_the_first_rank(output_dir, mode):
    trainer = mode.trainer(output_dir, max_steps=1)
    is_reliable = trainer.plan_memory().is_reliable if trainer.args.process_index == 0 else None
    trainer.train()
    return is_reliable


def test_where_probes_do_not_communicate_one_rank_can_plan_alone(start_child, tmp_path):
    assert Mode("data").run(start_child, plan_on_the_first_rank, tmp_path) == [True, None]


def plan_before_and_after(output_dir, mode):
    trainer = build(output_dir, mode, "plain", max_steps=2)
    before = trainer.plan_memory().peak()
    trainer.train()
    try:
        return trainer.plan_memory().peak() / before
    except RuntimeError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [Mode("single", MASTER), Mode("pipeline"), Mode("stage2")], ids=str)
def test_a_plan_after_training_agrees_or_is_refused(start_on_device, tmp_path, mode):
    for result in mode.run(start_on_device, plan_before_and_after, tmp_path):
        assert "plan before" in result if mode.layout == "stage2" else result == pytest.approx(1, abs=CLAIMED)
