"""PaddleFleet's models, as PaddleFormers builds and trains them, on a stand-in for that package."""

import paddle
import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.authorship import Author, author_of_file
from paddle_trainer.levers import LEVERS
from paddle_trainer.trace.records import Layer, Lines, Note, Offload, Peak, Step
from paddle_trainer.units import MIB
from tests.fitting.jobs import always_nearly_full, assert_identical
from tests.formers_cli import jobs
from tests.support import device, fleet, models, stack
from tests.support.once import once
from tests.support.ranks import run_ranks
from tests.support.training import make_trainer, records

pytestmark = [fleet.needs_formers, pytest.mark.device]

SAMPLES, LENGTH, STEPS = 8, 64, 2
HALF = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
ACCUMULATION = {"gradient_accumulation_steps": 2}
DISCARDS = {"recompute_granularity": "selective"}
JOBS = {
    "dense": ({}, {}),
    "tied, with accumulation": ({"tie_word_embeddings": True, "num_hidden_layers": 3}, ACCUMULATION),
    "experts in bfloat16": ({"experts": 2}, HALF),
    "experts under its recompute": ({"experts": 2, "num_hidden_layers": 2} | FULL_RECOMPUTE, {}),
    "results that it discards": (DISCARDS | {"num_hidden_layers": 2}, {}),
    "lora on those": (DISCARDS | {"num_hidden_layers": 2, "lora": True}, {}),
}


def trainer_of(output_dir, job="dense", *, stock=False, **arguments):
    config, own = JOBS[job]
    settings = {"max_steps": STEPS, "per_device_train_batch_size": SAMPLES, "remove_unused_columns": False}
    if stock:
        settings |= {"trainer_class": stack.StockTrainer, "skip_memory_metrics": True}
    rows, extras = models.causal_rows(32, LENGTH), {"eval_dataset": models.causal_rows(16, LENGTH)}
    trainer = make_trainer(output_dir, fleet.qwen(**config), rows, extras=extras, **settings | own | arguments)
    if "gradient_accumulation_steps" in own:  # as PaddleFormers does on several cards, and forgets to on one
        strategy = paddle.distributed.fleet.fleet._user_defined_strategy
        strategy.pipeline_configs = {"accumulate_steps": own["gradient_accumulation_steps"]}
    assert trainer.using_fleet_model
    return trainer


def train(output_dir, job="dense", *, capacity=None, is_nearly_full=False, **arguments):
    """Return the weights with the loss of an evaluation, and the most that the device has handed out."""
    if capacity:
        device.set_device_capacity(capacity)
    if is_nearly_full:
        always_nearly_full()
        device.slow_the_link(1 << 30)
    trainer = trainer_of(output_dir, job, **arguments)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    return models.weights(trainer.model) | {"loss": loss}, device.most_taken()


@pytest.fixture
def start_with_fleet(fork_server, device_environment, tmp_path):
    server = fork_server(device.CARD or device.NAME, "trainer", **device_environment, **fleet.environment())
    with server.children(tmp_path) as start:
        yield start


@pytest.fixture
def with_fleet(start_with_fleet):
    """As `on_device`, with the stand-in on the path."""
    return lambda function, /, *args, **kwargs: start_with_fleet(function, *args, **kwargs).result()


@pytest.fixture
def stock(with_fleet, tmp_path):
    return lambda job="dense": once(("fleet", job), lambda: with_fleet(train, tmp_path / "stock", job, stock=True))


@pytest.mark.parametrize("job", [job for job in JOBS if job != "dense"])
def test_all_that_it_saves_can_leave_and_come_back(with_fleet, stock, tmp_path, job):
    found, _ = with_fleet(train, tmp_path, job, is_nearly_full=True, offload_activations=True)
    assert_identical(found, stock(job)[0])
    assert [each.step for each in records(tmp_path, Offload) if each.activations] == [1, 2]


@pytest.mark.parametrize("job", ["dense", "experts in bfloat16"])
def test_a_budget_holds_where_the_stock_trainer_needs_more(with_fleet, stock, tmp_path, job):
    expected, needed = stock(job)
    budget = needed * 6 // 10 // MIB
    found, taken = with_fleet(train, tmp_path, job, memory_budget=f"{budget}MiB")
    assert_identical(found, expected)
    assert taken <= budget * MIB


@pytest.mark.parametrize(
    "asked",
    [
        {"auto_micro_batch": True},
        {"micro_batch_size": 2, "loss_chunk_size": 16, "recompute_layers": 99, "block_chunk_size": 16},
    ],
    ids=["auto", "by hand"],
)
def test_the_other_levers_stand_aside_for_offloading(with_fleet, stock, tmp_path, capsys, asked):
    expected, needed = stock()
    found, _ = with_fleet(train, tmp_path, capacity=needed * 7 // 10, **asked)
    assert_identical(found, expected)

    output = "".join(capsys.readouterr())
    line = "Going on without micro_batch_size and loss_chunk_size and recompute_layers and block_chunk_size, since"
    assert output.count(line) == output.count("Going on") == ("micro_batch_size" in asked)
    advised = {name for each in summarize(tmp_path).findings for remedy in each.remedies for name in remedy.settings}
    assert not advised & {lever.setting for lever in LEVERS if lever.setting != "offload_optimizer_state"}


def test_the_optimizers_state_can_live_on_the_host(with_fleet, stock, tmp_path):
    expected, needed = stock("experts in bfloat16")
    found, taken = with_fleet(train, tmp_path, "experts in bfloat16", offload_optimizer_state=True)
    assert_identical(found, expected)
    moved = summarize(tmp_path).offload.optimizer_bytes
    assert moved > 3 * MIB and taken < needed - 0.8 * moved


def test_the_first_advice_after_an_oom_finishes_the_run(with_fleet, stock, tmp_path):
    expected, needed = stock()
    capacity = needed * 6 // 10
    with pytest.raises(MemoryError):
        with_fleet(train, tmp_path / "failed", capacity=capacity)
    [finding] = [each for each in summarize(tmp_path / "failed").findings if each.id == "out_of_memory"]
    assert records(tmp_path / "failed", Peak)[-1].parts.inputs == 2 * SAMPLES * LENGTH * 8
    found, _ = with_fleet(train, tmp_path, capacity=capacity, **finding.remedies[0].settings)
    assert_identical(found, expected)


def trace_and_measure(output_dir, job):
    """Return the weights, and what one forward pass keeps by Paddle's own counter."""
    trainer = trainer_of(output_dir, job)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    batch = {
        name: paddle.to_tensor(array) for name, array in models.collate(trainer.eval_dataset.rows[:SAMPLES]).items()
    }
    before = paddle.device.memory_allocated()
    logits = trainer.model.forward(batch)
    held = trainer.model._loss_fn[0](logits, batch["labels"])
    assert not held.stop_gradient
    return models.weights(trainer.model) | {"loss": loss}, paddle.device.memory_allocated() - before


def test_a_trace_has_phases_tokens_layers_and_lines(with_fleet, stock, tmp_path):
    job = "tied, with accumulation"
    found, kept = with_fleet(trace_and_measure, tmp_path, job)
    assert_identical(found, stock(job)[0])

    steps = records(tmp_path, Step)
    assert [(step.step, step.tokens, step.merged) for step in steps] == [(1, 1024, False), (2, 1024, False)]
    assert all(step.times.forward and step.peaks.backward > step.peaks.forward > step.peaks.optimizer for step in steps)
    assert records(tmp_path, Note) == []
    peak = [each for each in records(tmp_path, Peak) if each.stage == "train"][-1]
    assert peak.phase == "backward" and peak.parts.activations == pytest.approx(kept, rel=0.03)

    root, *layers = [layer for layer in records(tmp_path, Layer) if layer.shape in (None, (SAMPLES, LENGTH))]
    assert root.activations == pytest.approx(kept, rel=0.01)
    gates = [layer.activations for layer in layers if layer.name.endswith("up_gate_proj")]
    assert gates[:3] == [SAMPLES * LENGTH * 4 * fleet.WIDTH * 4] * 3
    files = {line.file for line in records(tmp_path, Lines)[0].lines[:5]}
    assert {author_of_file(file) for file in files} == {Author.UPSTREAM}


class Around(paddle.nn.Layer):
    """A model that only has PaddleFleet's inside it, as a vision-language model does, and takes the usual step."""

    def __init__(self):
        super().__init__()
        self.language_model = fleet.qwen(experts=2, num_hidden_layers=2)

    def forward(self, input_ids, labels):
        return paddle.nn.functional.cross_entropy(self.language_model({"input_ids": input_ids}), labels)


def train_around(output_dir, **arguments):
    trainer = make_trainer(output_dir, Around(), models.causal_rows(8, LENGTH), max_steps=2, **arguments)
    assert not trainer.using_fleet_model
    trainer.train()
    return models.weights(trainer.model)


def test_they_stand_aside_too_for_a_model_that_has_one_inside(with_fleet, tmp_path, capsys):
    expected = with_fleet(train_around, tmp_path, trainer_class=stack.StockTrainer, skip_memory_metrics=True)
    assert_identical(with_fleet(train_around, tmp_path, recompute_layers=2, loss_chunk_size=8), expected)
    assert "Going on without loss_chunk_size and recompute_layers" in "".join(capsys.readouterr())


def train_sharded(output_dir, **arguments):
    sharded = {"sharding": "stage1", "sharding_parallel_size": 2} | ACCUMULATION | HALF
    stack.arguments(output_dir, **sharded)  # joins the ranks
    return train(output_dir, "dense", **sharded, **arguments)


def test_ranks_that_shard_the_state_each_keep_to_the_budget(start_with_fleet, tmp_path):
    stock = run_ranks(start_with_fleet, train_sharded, tmp_path / "stock", stock=True)
    budget = stock[0][1] * 6 // 10 // MIB
    ours = run_ranks(start_with_fleet, train_sharded, tmp_path, memory_budget=f"{budget}MiB")
    for (found, taken), (expected, _) in zip(ours, stock, strict=True):
        assert_identical(found, expected)
        assert taken <= budget * MIB


def work_and_measure(folder, **options):
    stack.StockTrainer.save_model = lambda *_, **__: None  # the stand-in lacks the names that an export needs
    return jobs.losses(jobs.work(folder, **options)), device.most_taken()


def test_paddleformers_command_takes_a_budget_and_our_advice(with_fleet, tmp_path):
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 6, "hidden_size": 64}
    keys = {"device": device.CARD or device.NAME, "continue_training": False, "max_steps": 2, "max_seq_len": 128}
    for name in ("stock", "ours"):
        jobs.write_job(tmp_path / name, config, **keys)
    expected, needed = with_fleet(work_and_measure, tmp_path / "stock", traced=False)
    budget = needed * 7 // 10 // MIB
    found, taken = with_fleet(work_and_measure, tmp_path / "ours", budget=f"{budget}MiB")

    assert found == expected and len(found) == 2
    assert taken <= budget * MIB
    summary = summarize(tmp_path / "ours" / "out")
    assert summary.offload.activation_bytes > MIB

    [finding] = [each for each in summary.findings if each.id == "dominant_part"]
    assert finding.remedies[0].settings == FULL_RECOMPUTE
    jobs.write_job(tmp_path / "advised", config, **keys | finding.remedies[0].settings)
    found, taken = with_fleet(work_and_measure, tmp_path / "advised")
    assert found == pytest.approx(expected, rel=1e-5) and taken < 0.7 * needed
    advised = summarize(tmp_path / "advised" / "out")
    assert "recompute" not in " ".join(each.message + each.advice for each in advised.findings)
