"""`loss_chunk_size` under the real trainers, in each mode, against the same run without it."""

import logging
from functools import partial

import paddle
import paddle.nn.functional as F  # noqa: N812
import pytest

from paddle_trainer.levers.chunked_loss.head import UnchunkableError, can_chunk
from paddle_trainer.levers.chunked_loss.token_losses import Chunks
from paddle_trainer.trace.records import Layer
from tests.fitting import cases
from tests.fitting.test_modes import LIKE_SGD, outcome
from tests.support import models, stack, tuning
from tests.support.modes import Mode
from tests.support.training import make_trainer, records

slow = partial(pytest.param, marks=pytest.mark.slow)
CHUNK = 10


def chunked_passes():
    """A list that gains, for each loss that is computed in chunks, whether that was in training."""
    passes, counted = [], Chunks.counted
    Chunks.counted = lambda *args: (passes.append(paddle.is_grad_enabled()), counted(*args))[1]
    return passes


def watched(trainer):
    passes = chunked_passes()
    return *outcome(trainer, evaluates=True), set(passes)


def assert_alike(found, expected, tolerance=1e-5):
    """For each rank."""
    for (update, figures, _, passes), (true_update, true_figures, _, none) in zip(found, expected, strict=True):
        assert cases.distance(update, true_update) < tolerance
        assert figures == pytest.approx(true_figures, rel=tolerance, abs=tolerance)
        assert (passes, none) == ({True, False}, set())


class OwnLoss:
    """The loss is taken outside the model, and weighs rows unequally."""

    def compute_loss(self, model, inputs, return_outputs=False):
        outputs = model(input_ids=inputs["input_ids"])
        logits = outputs if isinstance(outputs, paddle.Tensor) else outputs[0]
        losses = F.cross_entropy(logits.astype("float32"), inputs["labels"], reduction="none")
        loss = losses.mean(1).square().mean() / 8
        return (loss, outputs) if return_outputs else loss


def train(output_dir, mode, config=None, own_loss=False, **arguments):
    args = mode.arguments(output_dir, per_device_train_batch_size=4, **LIKE_SGD | arguments)
    kind = type("Own", (OwnLoss, stack.Trainer), {}) if own_loss else stack.Trainer
    rows = cases.uneven_rows(24)
    return watched(kind(mode.llama(args, **config or {}), None, args, models.collate, rows, rows))


TIED = {"config": {"tie_word_embeddings": True}}
OWN = {"own_loss": True}


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("layout", "job"),
    [
        ("stage3", {}),
        ("tensor", {}),
        slow("stage3", TIED | OWN),
        slow("stage3", {"config": {"lora": True}, "gradient_accumulation_steps": 2}),
        slow("stage2", TIED),
        slow("stage1", OWN),
        slow("data", OWN | {"ddp_find_unused_parameters": True}),
        slow("tensor", TIED | OWN),
        slow("tensor-stage1", {}),
    ],
    ids=str,
)
def test_each_rank_gets_the_same_update(start_on_device, tmp_path, layout, job):
    run = partial(Mode(layout).run, start_on_device, train, tmp_path, **job)
    assert_alike(run(loss_chunk_size=CHUNK), run())


def train_with_sizes_by_rank(output_dir, mode):
    config = {"tensor_parallel_output": True}
    return train(output_dir, mode, config, loss_chunk_size=CHUNK + 7 * paddle.distributed.get_rank())


@stack.needs_paddlenlp_3
@pytest.mark.slow
def test_the_parallel_cross_entropy_equals_that_of_gathered_logits(start_on_device, tmp_path):
    run = partial(Mode("tensor").run, start_on_device)
    assert_alike(run(train_with_sizes_by_rank, tmp_path), run(train, tmp_path))


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("mode", "job", "tolerance"),
    [
        (Mode("single", "fp16-O1"), TIED, 2e-3),
        slow(Mode("single", "fp16-O2"), OWN, 1e-2),
        slow(Mode("single", "bf16-O2-master-grad"), {}, 3e-2),
        slow(Mode("stage3", "bf16-O2-master-grad"), {}, 3e-2),
        slow(Mode("tensor", "fp16-O2"), {}, 1e-2),
    ],
    ids=str,
)
def test_in_half_precision_it_differs_by_rounding(start_on_device, tmp_path, mode, job, tolerance):
    run = partial(mode.run, start_on_device, train, tmp_path, scale_loss=1024, **job)
    assert_alike(run(loss_chunk_size=CHUNK), run(), tolerance)


@stack.needs_paddlenlp_3
@pytest.mark.slow
def test_a_loss_scale_that_overflows_skips_the_step_as_it_does_without_chunks(start_on_device, tmp_path):
    run = partial(Mode("single", "fp16-O1").run, start_on_device, train, tmp_path, scale_loss=2.0**40)
    for [(update, *_)] in (run(loss_chunk_size=CHUNK), run()):
        assert not update.any()


@pytest.mark.parametrize(("job", "way"), [({}, "weighted"), (OWN, "runs in parts")], ids=str)
def test_it_works_with_micro_batches_and_recompute(isolated, tmp_path, job, way):
    run = partial(isolated, train, tmp_path, Mode(), **job)
    found = run(loss_chunk_size=CHUNK, micro_batch_size=3, recompute_layers=1)
    assert_alike([found], [run()])
    assert way in found[2][0]


def tune(output_dir, name, **arguments):
    return watched(tuning.BUILDERS[name](output_dir, per_device_train_batch_size=8, **LIKE_SGD | arguments))


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("name", ["dpo", "sft-lora", slow("sft"), slow("sft-packed")])
def test_upstreams_trainers_are_exact(isolated, tmp_path, name):
    run = partial(isolated, tune, tmp_path, name)
    assert_alike([run(loss_chunk_size=50)], [run()])


def evaluate(output_dir):
    rows, passes = models.causal_rows(8), chunked_passes()
    extras = {"compute_metrics": lambda found: {"words": found.predictions.shape[-1]}}
    trainer = make_trainer(output_dir, models.llama(), rows, extras=extras, loss_chunk_size=CHUNK)
    return trainer.evaluate()["eval_words"], trainer.predict(rows).predictions.shape, passes


def test_evaluation_that_wants_the_logits_gets_them(isolated, tmp_path):
    assert isolated(evaluate, tmp_path) == (models.VOCABULARY, (8, 16, models.VOCABULARY), [])


def trace_layers(output_dir, **arguments):
    said = cases.messages(logging.WARNING)
    make_trainer(output_dir, models.llama(vocab_size=4000), models.causal_rows(), **arguments).train()
    kept = {layer.name: layer.activations for layer in records(output_dir, Layer)}
    return kept["lm_head"] + kept["criterion"], said


def test_the_trace_shows_what_the_head_and_the_loss_keep(isolated, tmp_path):
    whole, _ = isolated(trace_layers, tmp_path / "whole")
    chunked, said = isolated(trace_layers, tmp_path / "chunked", loss_chunk_size=CHUNK)
    logits, gradient = 4 * 16 * 4000 * 4, 32 * 4000 * 4
    assert whole > logits
    assert gradient < chunked < gradient + logits / 10
    assert not said


class WithAccuracy:
    def compute_loss(self, model, inputs, return_outputs=False):
        loss, logits, *_ = model(**inputs)
        self.accuracy = (logits.argmax(-1) == inputs["labels"]).astype("float32").mean()
        return loss


def refused(output_dir):
    rows = models.causal_rows()
    make = partial(make_trainer, output_dir, rows=rows)
    own = type("Own", (WithAccuracy, stack.Trainer), {})
    with pytest.raises(UnchunkableError, match=r"test_chunked_trainers\.py:\d+ needs them for `argmax`"):
        make(models.llama(), trainer_class=own, loss_chunk_size=CHUNK).train()
    with pytest.raises(UnchunkableError, match="BertForSequenceClassification has no head"):
        make(models.bert(), loss_chunk_size=CHUNK)
    fused = models.llama()
    fused.config.use_fused_linear_cross_entropy = True
    with pytest.raises(UnchunkableError, match="use_fused_linear_cross_entropy already takes"):
        make(fused, loss_chunk_size=CHUNK)
    trainers = make(models.llama()), make(models.llama(lora=True)), make(models.llama(), trainer_class=own)
    smoothed = make(models.llama(), extras={"criterion": paddle.nn.CrossEntropyLoss(label_smoothing=0.1)})
    hooked = make(models.llama())
    hooked.model.lm_head.register_forward_post_hook(lambda layer, inputs, logits: logits.tanh())
    return [can_chunk(trainer) for trainer in (*trainers, make(models.bert()), make(models.Mlp()), smoothed, hooked)]


@stack.needs_paddlenlp
def test_it_is_refused_where_it_cannot_work_and_chosen_only_where_it_will(isolated, tmp_path):
    assert isolated(refused, tmp_path) == [True, True, *[False] * 5]


def make_a_pipeline(output_dir, mode):
    with pytest.raises(UnchunkableError, match="pipeline parallelism"):
        mode.trainer(output_dir, loss_chunk_size=CHUNK)
    return True


@stack.needs_paddlenlp_3
@pytest.mark.slow
def test_a_pipeline_is_refused(start_on_device, tmp_path):
    assert all(Mode("pipeline").run(start_on_device, make_a_pipeline, tmp_path))
