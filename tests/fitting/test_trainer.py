"""What the rest of the trainer sees of micro-batches."""

import sys

import numpy as np
import paddle
import pytest

from paddle_trainer.trace.records import Step
from tests.fitting import cases
from tests.support import models, stack
from tests.support.training import callback, records


def train_with_a_listener(output_dir):
    model, seen = models.llama(), []

    def note(state, inputs, loss, is_training, **_):
        with paddle.no_grad():
            own = model(**inputs)[0]
        seen.append((is_training, len(inputs["labels"]), float(loss), float(own)))

    case = {"model": model, "rows": models.causal_rows(cases.BATCH, shortest=2)}
    listener = callback(on_compute_loss=note)
    trainer = cases.build(output_dir, case, micro_batch_size=3, skip_memory_metrics=False, callbacks=[listener])
    trainer.train()
    trainer.evaluate()
    return seen, [step.shape for step in records(output_dir, Step)]


def test_the_event_and_the_trace_see_each_micro_batch_and_no_probe(isolated, tmp_path):
    seen, shapes = isolated(train_with_a_listener, tmp_path)
    assert [entry[:2] for entry in seen] == [(mode, rows) for mode in (True, True, False) for rows in (3, 3, 1)]
    assert [entry[2] for entry in seen] == pytest.approx([entry[3] for entry in seen])
    assert [shape[0] for shape in shapes] == [3, 3]


def train_with_dropout(output_dir, **arguments):
    arguments |= {"learning_rate": 0.01, "max_steps": 3, "per_device_train_batch_size": 8}
    case = {"model": models.llama(), "rows": models.causal_rows(8)}
    for layer in case["model"].sublayers():
        if "mlp" in layer._sub_layers:
            layer.mlp = paddle.nn.Sequential(layer.mlp, paddle.nn.Dropout(0.5))
    return cases.train(cases.build(output_dir, case, **arguments))["weights"]


def train_four_ways(output_dir):
    class Weighted(stack.Trainer):
        def micro_batch_weight(self, part, batch):
            return len(part["labels"]) / len(batch["labels"])

    ways = [{}, {"auto_micro_batch": True}, {"micro_batch_size": 2}, {"micro_batch_size": 2, "trainer_class": Weighted}]
    return [train_with_dropout(output_dir, **way) for way in ways]


def test_neither_idle_recovery_nor_a_probe_draws_a_random_number(isolated, tmp_path):
    plain, automatic, probed, unprobed = isolated(train_four_ways, tmp_path)
    np.testing.assert_array_equal(automatic, plain)
    np.testing.assert_array_equal(probed, unprobed)


def peak(output_dir, size):
    case = {"model": models.llama(), "rows": models.causal_rows(16, 64), "per_device_train_batch_size": 16}
    trainer = cases.build(output_dir, case, micro_batch_size=size, skip_memory_metrics=False)
    return trainer.train().metrics["train_mem_tensor_peak"]


@stack.needs_peak_reset
def test_four_micro_batches_at_least_halve_the_peak(isolated, tmp_path):
    assert isolated(peak, tmp_path, 4) < isolated(peak, tmp_path, None) / 2


def generate(output_dir):
    from paddle_trainer import Seq2SeqTrainer, Seq2SeqTrainingArguments

    transformers, results = stack.upstream("transformers"), []
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": models.VOCABULARY}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(bos_token_id=0, **sizes))
    for size in (None, 3):
        settings = stack.settings(output_dir, micro_batch_size=size, predict_with_generate=True)
        args = Seq2SeqTrainingArguments(**settings)
        trainer = Seq2SeqTrainer(model=model, args=args, data_collator=models.collate, compute_metrics=lambda _: {})
        results.append(
            trainer.predict(cases.uneven_rows(8), max_length=4, num_beams=1, decode_strategy="greedy_search")
        )
    return [(result.predictions, result.label_ids, result.metrics["test_loss"]) for result in results]


@stack.needs_paddlenlp
def test_generation_is_split_with_the_same_outputs(isolated, tmp_path):
    for found, expected in zip(*isolated(generate, tmp_path), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def train_with_evaluations(output_dir, size):
    arguments = {"evaluation_strategy": "steps", "eval_steps": 1, "learning_rate": 0.01, "micro_batch_size": size}
    trainer, losses = cases.build(output_dir, cases.CASES["masked mean"](), max_steps=3, **arguments), []
    trainer.add_callback(callback(on_evaluate=lambda state, metrics, **_: losses.append(metrics["eval_loss"])))
    return cases.train(trainer), losses


def test_evaluation_in_the_middle_of_training(isolated, tmp_path):
    (whole, expected), (split, found) = (isolated(train_with_evaluations, tmp_path, size) for size in (None, 3))
    cases.assert_same_training(split, whole)
    assert len(found) == 3 and found == pytest.approx(expected, rel=1e-5)


def count_waits(output_dir, name):
    """Reading a tensor's values waits for a GPU."""
    waits = [0]

    def counting(read):
        def counted(*args, **kwargs):
            waits[-1] += sys._getframe(1).f_globals["__name__"].startswith("paddle_trainer")
            return read(*args, **kwargs)

        return counted

    for method in ("numpy", "item", "tolist", "__float__", "__int__", "__bool__", "__index__", "__array__"):
        setattr(paddle.Tensor, method, counting(getattr(paddle.Tensor, method)))
    callbacks = [callback(on_step_end=lambda *_, **__: waits.append(0))]
    cases.build(output_dir, cases.CASES[name](), micro_batch_size=2, max_steps=4, callbacks=callbacks).train()
    return waits[2:4]


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("name", ["llama", "gpt", "sequence classification", "pretraining"])
def test_weights_wait_for_the_device_at_most_once_a_batch(isolated, tmp_path, name):
    assert max(isolated(count_waits, tmp_path, name)) <= 1
