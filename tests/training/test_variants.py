"""Tracing on upstream's other trainers, arguments and kinds of data."""

import pickle
from dataclasses import dataclass, fields

import numpy as np
import paddle
import pytest

import paddle_trainer
from paddle_trainer.trace.records import Layer, Note, Predictions, Step
from tests.support import models, stack
from tests.support.threads import count_our_threads
from tests.support.training import keep_logs, make_trainer, records


def parse(flags, name="TrainingArguments"):
    ours, theirs = getattr(stack.ours(), name), getattr(stack.upstream("trainer"), name)
    (parsed,) = stack.PdArgumentParser(ours).parse_args_into_dataclasses(
        ["--output_dir", "out", "--device", "cpu", *flags]
    )
    assert isinstance(parsed, theirs)
    assert [field.name for field in fields(ours)][: len(fields(theirs))] == [field.name for field in fields(theirs)]
    copied = pickle.loads(pickle.dumps(parsed))
    return copied.skip_memory_metrics, copied.trace_dir, copied.seed, parsed.to_dict().get("trace_dir")


@pytest.mark.parametrize(
    "name", ["TrainingArguments", pytest.param("Seq2SeqTrainingArguments", marks=stack.needs_paddlenlp)]
)
def test_the_arguments_take_upstreams_flags_and_ours(isolated, name):
    base = ["--amp_master_grad", "false"]
    assert isolated(parse, base, name) == (True, None, 42, None)
    flags = [*base, "--skip_memory_metrics", "false", "--trace_dir", "here", "--seed", "7"]
    assert isolated(parse, flags, name) == (False, "here", 7, "here")


def test_a_negative_layer_step_is_refused(isolated, tmp_path):
    with pytest.raises(ValueError, match="trace_layer_step must be"):
        isolated(stack.arguments, tmp_path, trace_layer_step=-1)


def train_with_stock_arguments(output_dir):
    args = stack.stock_arguments(output_dir, skip_memory_metrics=False)
    return stack.Trainer(models.Mlp(), None, args, models.collate, models.mlp_rows()).train().metrics


def test_upstreams_own_arguments_work_with_our_trainer(isolated, tmp_path):
    assert isolated(train_with_stock_arguments, tmp_path)["train_mem_tensor_peak"] > 0
    assert len(records(tmp_path, Step)) == 4


def generate(output_dir, traced):
    transformers, losses = stack.upstream("transformers"), []

    class Watch(paddle_trainer.TrainerCallback):
        def on_compute_loss(self, args, state, control, is_training, **kwargs):
            losses.append(is_training)

    paddle.seed(0)
    size = {"vocab_size": models.VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(bos_token_id=0, **size))
    settings = stack.settings(
        output_dir, skip_memory_metrics=not traced, predict_with_generate=True, generation_max_length=6
    )
    rows = models.causal_rows(8, 6)
    trainer = paddle_trainer.Seq2SeqTrainer(
        model=model,
        args=paddle_trainer.Seq2SeqTrainingArguments(**settings),
        train_dataset=rows,
        data_collator=models.collate,
        compute_metrics=lambda predictions: {},
        callbacks=[Watch()],
    )
    trainer.train()
    predicted = trainer.predict(rows)
    return predicted.predictions, predicted.metrics, losses


@stack.needs_paddlenlp
def test_seq2seq_generates_the_same_tokens_with_tracing_on(isolated, tmp_path):
    tokens, metrics, losses = isolated(generate, tmp_path, traced=True)

    np.testing.assert_equal(tokens, isolated(generate, tmp_path, traced=False)[0])
    assert metrics["test_mem_tensor_peak"] > 0
    assert losses == [True] * 4 + [False] * 2
    assert [pile.rows for pile in records(tmp_path, Predictions)] == [4, 8]


def fine_tune(output_dir, own_arguments):
    import datasets

    trl = stack.upstream("trl")

    class Traced(paddle_trainer.TracingMixin, trl.SFTTrainer):
        pass

    @dataclass
    class Arguments(paddle_trainer.TracingArguments, trl.SFTConfig):
        pass

    (output_dir / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    settings = stack.settings(output_dir, skip_memory_metrics=False, trace_dir=str(output_dir / "elsewhere"))
    rows = [{key: value.tolist() for key, value in row.items()} for row in models.causal_rows().rows]
    trainer = Traced(
        model=models.llama(lora=True),
        args=(Arguments if own_arguments else paddle_trainer.TrainingArguments)(**settings),
        train_dataset=datasets.Dataset.from_list(rows),
        tokenizer=stack.upstream("transformers").BertTokenizer(str(output_dir / "vocab.txt")),
        data_collator=models.collate,
    )
    return trainer.train().metrics


@stack.needs_paddlenlp_3
def test_the_mixin_traces_sft_with_lora(isolated, tmp_path):
    assert isolated(fine_tune, tmp_path, own_arguments=True)["train_mem_tensor_peak"] > 0
    assert [step.merged for step in records(tmp_path / "elsewhere", Step)] == [False] * 4


@stack.needs_paddlenlp_3
def test_arguments_that_sft_would_rebuild_get_a_message_with_the_fix(isolated, tmp_path):
    with pytest.raises(TypeError, match=r"Arguments\(TracingArguments, SFTConfig\)"):
        isolated(fine_tune, tmp_path, own_arguments=False)


class Stream(paddle.io.IterableDataset):
    def __iter__(self):
        yield from models.causal_rows(12).rows


def train_variant(output_dir, variant, **arguments):
    model = models.llama(lora=variant == "lora")
    rows = Stream() if variant == "iterable" else models.causal_rows()
    if variant == "to_static":
        model, rows, arguments = models.Mlp(), models.mlp_rows(), arguments | {"to_static": True}
    trainer = make_trainer(output_dir, model, rows, max_steps=5, **arguments)
    trainer.train()
    return models.weights(trainer.model)


@pytest.mark.parametrize("variant", ["lora", "iterable", "to_static"])
def test_tracing_sees_every_step_and_changes_no_weight(isolated, tmp_path, variant):
    traced = isolated(train_variant, tmp_path, variant)

    np.testing.assert_equal(traced, isolated(train_variant, tmp_path, variant, skip_memory_metrics=True))
    assert [step.step for step in records(tmp_path, Step)] == [1, 2, 3, 4, 5]
    assert (records(tmp_path, Layer) == []) == (records(tmp_path, Note) != []) == (variant == "to_static")


def evaluate_by_an_override(output_dir):
    class Answering(stack.Trainer):
        """As PaddleNLP's trainers for question answering do: its own `evaluate`, which knows of no tracker."""

        def evaluate(self, **_):
            metrics = self.evaluation_loop(self.get_eval_dataloader(), description="Evaluation").metrics
            self.log(metrics)
            return metrics

    logs = []
    return make_trainer(output_dir, trainer_class=Answering, callbacks=[keep_logs(logs)]).evaluate(), logs


def test_an_evaluate_that_never_calls_upstreams_is_measured_too(isolated, tmp_path):
    metrics, (logged,) = isolated(evaluate_by_an_override, tmp_path)
    assert metrics["eval_mem_tensor_peak"] == logged["eval_mem_tensor_peak"] > 0


def trainer_without_a_model(output_dir):

    args = stack.arguments(output_dir, skip_memory_metrics=False, trace_reset_rss_peak=False)
    return stack.Trainer(args=args).model, count_our_threads()


@stack.needs_paddlenlp_3
def test_a_trainer_without_a_model_leaves_nothing_running(isolated, tmp_path):
    assert isolated(trainer_without_a_model, tmp_path) == (None, 0)
