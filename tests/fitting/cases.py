"""Models with their data and losses, and a way to see the gradients that a trainer's optimizer is given."""

import logging

import numpy as np
import paddle
import pytest
from paddle.nn import functional

from paddle_trainer.levers.known_code import provenance
from paddle_trainer.training import program
from tests.support import models, stack
from tests.support.training import callback, keep_logs, make_trainer, step_logs

LENGTH = 12
ROWS = 14  # two batches
BATCH = 7


def uneven_rows(count=ROWS, ignored=models.IGNORED):
    """Causal rows with from no counted label to all."""
    rows = models.causal_rows(count, LENGTH).rows
    kept = [0, 0, 0, 12, 1, 7, 0, 3, 11, 0, 0, 2, 9, 0]
    return models.Rows(
        row | {"labels": np.where(np.arange(LENGTH) < kept[index % len(kept)], row["labels"], ignored)}
        for index, row in enumerate(rows)
    )


def bert(head, **config):
    return models._build("Bert", head, 0, models._dropout(0) | config)


def token_classification():
    rows = [row | {"labels": np.where(row["labels"] < 0, -100, row["labels"] % 3)} for row in uneven_rows().rows]
    return {"model": bert("ForTokenClassification", num_labels=3), "rows": models.Rows(rows)}


def question_answering():
    """An answer's start or end may lie past the text, and then does not count."""
    ids = [row["input_ids"] for row in uneven_rows().rows]
    rows = [{"input_ids": row, "start_positions": row[0] % 18, "end_positions": row[1] % 18} for row in ids]
    names = ["start_positions", "end_positions"]
    return {"model": bert("ForQuestionAnswering"), "rows": models.Rows(rows), "label_names": names}


def pretraining_rows():
    return models.Rows(row | {"next_sentence_label": row["input_ids"][0] % 2} for row in uneven_rows().rows)


def collate_flat(rows):
    batch = models.collate(rows)
    positions = np.flatnonzero(batch["labels"] >= 0)
    return batch | {"masked_positions": positions, "labels": batch["labels"].ravel()[positions]}


def collate_padded(rows):
    """As PaddleNLP's pre-training does: positions padded with 0 and labels with -1, and the batch's own count."""
    batch = collate_flat(rows)
    labels = batch.pop("labels")
    return batch | {
        "masked_positions": np.pad(batch["masked_positions"], (0, 3)),
        "masked_lm_labels": np.pad(labels, (0, 3), constant_values=-1)[:, None],
        "masked_lm_scale": np.array([len(labels)], "float32"),
    }


def with_loss(loss_of):
    """A trainer class whose loss and outputs are `loss_of(trainer, model, inputs)`."""

    class Custom(stack.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            outputs = loss_of(self, model, inputs)
            return (outputs[0], outputs) if return_outputs else outputs[0]

    return Custom


def pretraining(collate, **keywords):
    extras = {"data_collator": collate}
    names = ["labels", "next_sentence_label"]
    return {
        "model": bert("ForPretraining"),
        "rows": pretraining_rows(),
        "extras": extras,
        "label_names": names,
    } | keywords


def pretraining_with_criterion():
    case = pretraining(collate_padded, label_names=["masked_lm_labels", "next_sentence_label"])
    criterion = stack.upstream("transformers").BertPretrainingCriterion(models.VOCABULARY)

    def loss_of(trainer, model, inputs):
        scores = model(inputs["input_ids"], masked_positions=inputs["masked_positions"])
        labels = inputs["masked_lm_labels"], inputs["next_sentence_label"], inputs["masked_lm_scale"]
        return criterion(*scores, *labels), *scores

    return case | {"trainer_class": with_loss(loss_of)}


def on_mlp(loss_of):
    """The MLP with the loss `loss_of(logits, inputs, trainer)`. A row's `mask` is 0, 1 or 2."""
    rows = [row | {"mask": np.float32(index % 3)} for index, row in enumerate(models.mlp_rows(ROWS).rows)]

    def outputs(trainer, model, inputs):
        logits = model(inputs["features"])
        return loss_of(logits, inputs, trainer), logits

    return {"rows": models.Rows(rows), "trainer_class": with_loss(outputs), "label_names": ["labels"]}


def each(logits, inputs):
    return functional.cross_entropy(logits, inputs["labels"], reduction="none").flatten()


def masked_mean(logits, inputs, _):
    return (each(logits, inputs) * inputs["mask"]).sum() / inputs["mask"].sum().clip(min=1)


def counted_in_python(logits, inputs, _):
    return (each(logits, inputs) * inputs["mask"]).sum() / max(float(inputs["mask"].sum()), 1)


def confident_llama():
    """So sure of some labels that their loss is exactly 0, which takes them out of Llama's denominator."""
    model, rows = models.llama(), uneven_rows()
    model.lm_head.weight.set_value(model.lm_head.weight * 2000)
    for row in rows.rows[8::4]:
        row["labels"] = model(paddle.to_tensor(row["input_ids"][None]))[0].reshape([LENGTH, -1]).argmax(-1).numpy()
    return {"model": model, "rows": rows}


def recomputed_llama():
    if stack.OLD_PADDLE:
        pytest.skip("Paddle 2 cannot recompute on a CPU")
    if stack.FORMERS:
        options = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
        return {"model": models.llama(**options), "rows": uneven_rows(), **options}
    return {"model": models.llama(recompute=True), "rows": uneven_rows(), "recompute": True}


def static_mlp():
    return {"model": paddle.jit.to_static(models.Mlp(), full_graph=True), "rows": models.mlp_rows(ROWS)}


UPSTREAMS = {
    "sequence classification": lambda: {"model": models.bert(), "rows": models.classification_rows(ROWS, shortest=4)},
    "token classification": token_classification,
    "question answering": question_answering,
    "llama": lambda: {"model": models.llama(), "rows": uneven_rows()},
    "llama with lora": lambda: {"model": models.llama(lora=True), "rows": uneven_rows()},
    "llama with recompute": recomputed_llama,
    "llama with losses of zero": confident_llama,
    "gpt": lambda: {"model": models.gpt(), "rows": uneven_rows()},
    "pretraining": lambda: pretraining(models.collate),
    "pretraining with flat positions": lambda: pretraining(collate_flat),
}
USERS = {
    "pretraining with a criterion": pretraining_with_criterion,
    "static": static_mlp,
    "masked mean": lambda: on_mlp(masked_mean),
}
CASES = UPSTREAMS | USERS


def build(output_dir, case, **arguments):
    """An untraced trainer that goes through the rows in order."""
    arguments = {
        "skip_memory_metrics": True,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "max_steps": 2,
        "learning_rate": 0,
        "remove_unused_columns": False,
        **case,
        **arguments,
    }
    if stack.FORMERS:
        arguments = {"sharding": "", "split_param": False} | arguments  # its defaults need mixed precision
    trainer = make_trainer(output_dir, **arguments)
    if trainer.args.world_size == 1:
        trainer._get_train_sampler = lambda: paddle.io.BatchSampler(
            trainer.train_dataset, batch_size=trainer.args.per_device_train_batch_size
        )
    return trainer


def as_if_upstreams():
    """For the rest of the child, a test's own code is run again and in parts, as upstream's is."""
    provenance.unknown_code = program.unknown_code = lambda *_: None


def messages(level=logging.WARNING):
    """A list that fills with what the library logs."""
    handler, lines = logging.Handler(level), []
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("paddle_trainer").addHandler(handler)
    return lines


def flat(tensors):
    return np.concatenate([np.array(tensor.numpy()).ravel() for tensor in tensors if tensor is not None])


def train(trainer):
    """Each step's gradient as one vector, and each step's log."""
    gradients, logs = [], []
    parameters = trainer.model.parameters()
    trainer.add_callback(
        callback(on_optimizer_begin=lambda *_, **__: gradients.append(flat(p.grad for p in parameters)))
    )
    trainer.add_callback(keep_logs(logs))
    trainer.train()
    return {"gradients": gradients, "logs": step_logs(logs), "weights": flat(parameters)}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_same_training(found, expected):
    assert len(found["gradients"]) == len(expected["gradients"]) > 0
    assert max(map(distance, found["gradients"], expected["gradients"])) < 1e-5
    for key in ("loss", "learning_rate", "global_step"):
        assert [log[key] for log in found["logs"]] == pytest.approx([log[key] for log in expected["logs"]], rel=1e-5)
