"""Micro-batches where the ranks communicate inside a pass, in half precision, and under upstream's other trainers."""

import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.units import MIB
from tests.fitting import cases
from tests.fitting import test_backbone as jobs
from tests.fitting.test_recovery import allocate, limited
from tests.support import device, models, stack, tuning
from tests.support.modes import Mode
from tests.support.ranks import run_ranks, start_ranks
from tests.support.training import keep_logs, step_logs

pytestmark = stack.needs_paddlenlp_3
slow = partial(pytest.param, marks=pytest.mark.slow)
# With so large an epsilon, AdamW's update is in proportion to the gradient.
LIKE_SGD = {"adam_epsilon": 1.0, "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 3, "skip_memory_metrics": True}


def outcome(trainer, evaluates=False):
    """What training adds to this rank's weights, the losses and metrics of its logs, and how it was split."""
    logs, said = [], cases.messages(logging.INFO)
    before = cases.flat(each.astype("float32") for each in trainer.model.parameters() if each.trainable)
    trainer.add_callback(keep_logs(logs))
    trainer.train()
    figures = [value for log in step_logs(logs) for key, value in log.items() if "loss" in key or "/" in key]
    figures += [trainer.evaluate()["eval_loss"]] if evaluates else []
    if hasattr(trainer.model_wrapped, "get_all_parameters"):
        trainer.model_wrapped.get_all_parameters()
    after = cases.flat(each.astype("float32") for each in trainer.model.parameters() if each.trainable)
    return after - before, figures, [line for line in said if "Micro-batches" in line]


def assert_alike(found, expected, way, tolerance=1e-5):
    for (update, figures, said), (true_update, true_figures, _) in zip(found, expected, strict=True):
        assert cases.distance(update, true_update) < tolerance
        assert figures == pytest.approx(true_figures, rel=tolerance, abs=tolerance)
        assert way in said[0]


def with_a_contrastive_term(compute_loss, model, inputs, return_outputs=False):
    loss, outputs = compute_loss(model, inputs, return_outputs=True)
    features = outputs[1].astype("float32").mean(1)
    loss += paddle.nn.functional.cross_entropy(features @ features.T, paddle.arange(len(features)))
    return (loss, outputs) if return_outputs else loss


def collate_unevenly(rows):
    """One rank's batches are shorter."""
    if paddle.distributed.get_rank() == 1:
        rows = rows[:3]
    return models.collate(rows)


def train(output_dir, mode, kind, **arguments):
    rows = cases.uneven_rows(42)
    if kind == "turning uneven":  # the first batch suggests weights that a later one shows to be wrong
        rows = models.Rows([*models.causal_rows(14, cases.LENGTH).rows, *rows.rows[:28]])
    trainer = mode.trainer(output_dir, rows=rows, per_device_train_batch_size=7, **LIKE_SGD | arguments)
    if kind == "turning uneven":
        sampler = partial(paddle.io.DistributedBatchSampler, rows, 7, trainer.args.dataset_world_size)
        trainer._get_train_sampler = lambda: sampler(trainer.args.dataset_rank)
    if kind == "own loss":
        trainer.compute_loss = partial(with_a_contrastive_term, partial(stack.StockTrainer.compute_loss, trainer))
        trainer.compute_loss = lambda *args, own=trainer.compute_loss, **kwargs: own(*args, **kwargs)
    if kind == "fewer rows":
        trainer.data_collator = collate_unevenly
    return outcome(trainer, evaluates=kind in ("plain", "own loss"))


@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("stage2", "turning uneven"),
        ("stage3", "fewer rows"),
        ("stage3", "own loss"),
        ("tensor", "plain"),
        slow("stage2", "own loss"),
        slow("stage2", "fewer rows"),
        slow("stage3", "turning uneven"),
        slow("tensor", "own loss"),
        slow("tensor", "turning uneven"),
        slow("tensor-stage1", "plain"),
        slow("stage1", "own loss"),
        slow("data", "own loss"),
    ],
)
def test_a_split_batch_gives_the_whole_ones_update(start_on_device, tmp_path, layout, kind):
    run = partial(Mode(layout).run, start_on_device, train, tmp_path, kind, gradient_accumulation_steps=1)
    assert_alike(run(micro_batch_size=2), run(), "runs in parts" if kind == "own loss" else "weighted")


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        (Mode("single", "fp16-O1"), "own loss"),
        (Mode("single", "bf16-O2-master-grad"), "own loss"),
        slow(Mode("single", "fp16-O2"), "plain"),
        slow(Mode("stage2", "bf16-O2-master-grad"), "own loss"),
        slow(Mode("stage3", "bf16-O2-master-grad"), "turning uneven"),
    ],
    ids=str,
)
def test_in_half_precision_it_differs_by_rounding(start_on_device, tmp_path, mode, kind):
    run = partial(mode.run, start_on_device, train, tmp_path, kind, scale_loss=128)
    assert_alike(run(micro_batch_size=2), run(), "runs in parts" if kind == "own loss" else "weighted", 3e-2)


def train_within(output_dir, mode, budget, **arguments):
    if budget and paddle.distributed.get_rank() == 1:
        device.set_device_capacity(budget)
    rows, arguments = models.causal_rows(64, 96), LIKE_SGD | {"max_steps": 2} | arguments
    trainer = mode.trainer(output_dir, rows=rows, per_device_train_batch_size=16, **arguments)
    return outcome(trainer)


@pytest.mark.parametrize("layout", ["stage2", slow("stage3"), slow("tensor")])
def test_all_ranks_follow_the_one_with_the_tightest_budget(start_on_device, tmp_path, layout):
    run = partial(Mode(layout).run, start_on_device, train_within, tmp_path)
    assert_alike(run(8 * MIB, memory_budget="100%"), run(None), "weighted")


def train_under_a_large_budget(output_dir, mode, **arguments):
    said = cases.messages(logging.INFO)
    update = outcome(mode.trainer(output_dir, **LIKE_SGD | {"gradient_accumulation_steps": 2} | arguments))[0]
    return update, any("Forecast:" in line for line in said)


@pytest.mark.parametrize(
    "mode",
    [
        Mode("stage2"),
        Mode(precision="bf16-O2-master-grad"),
        *(slow(Mode(layout)) for layout in ("data", "stage1", "stage3", "tensor", "pipeline")),
        slow(Mode("stage2", "bf16-O2-master-grad")),
        slow(Mode("stage3", "fp16-O2")),
    ],
    ids=str,
)
def test_a_budgets_probes_leave_no_mark_on_the_gradients(start_on_device, tmp_path, mode):
    run = partial(mode.run, start_on_device, train_under_a_large_budget, tmp_path)
    for (update, has_probed), (true_update, _) in zip(run(memory_budget="500MiB"), run(), strict=True):
        np.testing.assert_array_equal(update, true_update)
        assert has_probed == (mode.layout != "pipeline")


def run_out_on_one_rank(output_dir, mode):
    is_short = paddle.distributed.get_rank() == 1
    trainer = mode.trainer(output_dir, auto_micro_batch=True, callbacks=[limited(300)] * is_short)
    trainer.model.llama.layers[1].register_forward_pre_hook(lambda *_: allocate(400 * is_short).shape and None)
    trainer.train()


@pytest.mark.parametrize("layout", ["stage3", slow("stage2"), slow("tensor")])
def test_if_one_rank_runs_out_inside_a_pass_all_stop_with_the_cause(start_on_device, tmp_path, layout):
    waiting, short = Mode(layout).start(start_on_device, run_out_on_one_rank, tmp_path)
    with pytest.raises(MemoryError):
        short.result(timeout=120)
    assert waiting.wait(timeout=30) == 1
    assert "Stopping, because rank 1 ran out of memory" in waiting.stderr


def make_a_pipeline(output_dir, mode):
    with pytest.raises(UnsplittableError, match=r"pipeline parallelism.*gradient_accumulation_steps"):
        mode.trainer(output_dir, micro_batch_size=2)
    return True


def test_a_pipeline_points_to_its_own_accumulation(start_on_device, tmp_path):
    assert all(Mode("pipeline").run(start_on_device, make_a_pipeline, tmp_path))


def kto(output_dir, **arguments):
    """On DPO's rows, each of which is given as desirable or not."""
    dpo, trl = tuning.dpo(output_dir, **arguments), stack.upstream("trl")
    rows = [dict(row) for row in dpo.train_dataset]
    for number, row in enumerate(rows):
        row["response_indexs"] = [[*index[:3], number % 2] for index in row["response_indexs"]]
    weights = {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0}
    return tuning._traced("KTOTrainer")(
        model=dpo.model,
        ref_model=dpo.ref_model,
        kto_config=SimpleNamespace(lora=False, **weights),
        args=dpo.args,
        train_dataset=models.Rows(rows),
        eval_dataset=models.Rows(rows),
        data_collator=partial(trl.preference_collate_fn, max_seq_len=32, data_type="pointwise"),
    )


def tune(output_dir, name, **arguments):
    builder = kto if name == "kto" else tuning.BUILDERS[name]
    trainer = builder(output_dir, per_device_train_batch_size=6, **LIKE_SGD | arguments)
    return [outcome(trainer, evaluates=name != "embedding")]


@pytest.mark.parametrize(
    ("name", "accumulation", "way"),
    [
        ("dpo", 1, "LlamaModel runs in parts"),
        ("kto", 1, "LlamaModel runs in parts"),
        ("embedding", 1, "Qwen2Model runs in parts"),
        ("embedding", 2, "Qwen2Model runs in parts"),
        ("sft-lora", 1, "weighted"),
        ("sft-packed", 2, "weighted"),
    ],
)
def test_upstreams_trainers_are_exact(isolated, tmp_path, name, accumulation, way):
    run = partial(isolated, tune, tmp_path, name, gradient_accumulation_steps=accumulation)
    assert_alike(run(micro_batch_size=2), run(), way)


def pack_into_one_row(output_dir):
    def collate(rows):
        return {key: values.reshape(1, -1) for key, values in models.collate(rows).items()}

    case = {"model": models.llama(), "rows": models.causal_rows(), "extras": {"data_collator": collate}}
    warned = cases.messages()
    cases.build(output_dir, case, micro_batch_size=2).train()
    return warned


def test_a_batch_that_is_packed_into_one_row_is_said_not_to_split(isolated, tmp_path):
    [warning] = isolated(pack_into_one_row, tmp_path)
    assert "save nothing" in warning and "packs 7 samples into 1" in warning


def with_all_ranks_negatives(net, features, labels):
    gathered = []
    paddle.distributed.all_gather(gathered, features.detach())
    return jobs.plain(net, features, labels) + (features @ paddle.concat(gathered).T).logsumexp(1).mean() / 100


def train_on_two_ranks(output_dir, *job):
    return jobs.train_both_ways(output_dir, *job, size=3)[:2]


@pytest.mark.parametrize("job", [("upstream", jobs.contrastive, jobs.fgm), ("own", with_all_ranks_negatives)])
def test_a_step_or_a_loss_that_needs_the_other_ranks_gives_the_stock_update(start_child, tmp_path, job):
    for found, expected in run_ranks(start_child, train_on_two_ranks, tmp_path, *job):
        jobs.assert_same_update(found, expected)


def run_out_after_gathering(output_dir):
    def loss(*job):
        found = with_all_ranks_negatives(*job)
        if paddle.distributed.get_rank() == 1:
            raise MemoryError
        return found + with_all_ranks_negatives(*job)

    jobs.build(output_dir, "own", loss, auto_micro_batch=True).train()


def test_a_rank_does_not_redo_a_loss_that_the_others_took_part_in(start_on_device, tmp_path):
    waiting, short = start_ranks(start_on_device, run_out_after_gathering, tmp_path)
    with pytest.raises(MemoryError):
        short.result(timeout=120)
    assert waiting.wait(timeout=30) == 1
    assert "rank 1 ran out of memory" in waiting.stderr
