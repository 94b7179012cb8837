"""Tiny models and matching data. The same call always gives the same weights or rows.

| Model                       | Rows                  | Stacks         |
|-----------------------------|-----------------------|----------------|
| `Mlp()`                     | `mlp_rows()`          | all            |
| `llama()`, `llama(lora=True)` | `causal_rows()`     | all            |
| `gpt()`                     | `causal_rows()`       | PaddleNLP only |
| `bert()`                    | `classification_rows()` | PaddleNLP only |

Asking for a model that the stack lacks skips the test. Keywords go to the model's configuration, and dropout is off
unless you pass `dropout`. Give the trainer `data_collator=collate`, which also works in loader workers.
PaddleFormers 1.2 trains a LoRA model, but raises `NameError` when it evaluates one.
"""

import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.

import numpy as np
import paddle
import pytest

from tests.support import stack

VOCABULARY = 128
PAD = 0
IGNORED = -100

_TRANSFORMER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": PAD,
    "use_cache": False,
}


class Mlp(paddle.nn.Layer):
    """A plain two-layer classifier. Returns `(loss, logits)`, or the logits when there are no labels."""

    def __init__(self, features=16, hidden=32, classes=3, dropout=0.0, seed=0):
        super().__init__()
        paddle.seed(seed)
        self.hidden = paddle.nn.Linear(features, hidden)
        self.activation = paddle.nn.ReLU()
        self.dropout = paddle.nn.Dropout(dropout)
        self.head = paddle.nn.Linear(hidden, classes)

    def forward(self, features, labels=None):
        logits = self.head(self.dropout(self.activation(self.hidden(features))))
        return logits if labels is None else (paddle.nn.functional.cross_entropy(logits, labels), logits)


def bert(*, dropout=0.0, seed=0, **config):
    """A `BertForSequenceClassification` with three classes."""
    return _build("Bert", "ForSequenceClassification", seed, {"num_labels": 3} | _dropout(dropout) | config)


def gpt(*, dropout=0.0, seed=0, **config):
    """A `GPTForCausalLM`. Its output layer is tied to its embedding."""
    return _build("GPT", "ForCausalLM", seed, {"ignore_index": IGNORED} | _dropout(dropout) | config)


def llama(*, lora=False, pipeline=False, seed=0, **config):
    """A `LlamaForCausalLM`, or with `lora` a `LoRAModel` of rank 4 on its query and value projections."""
    on_cpu = {"fuse_rms_norm": False} if stack.FORMERS else {}
    model = _build("Llama", "ForCausalLMPipe" if pipeline else "ForCausalLM", seed, on_cpu | config)
    if lora:
        peft = stack.upstream("peft")
        model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=4, lora_alpha=8))
        model.mark_only_lora_as_trainable()
    return model


def sentence_embedder(*, seed=0, **config):
    """A `Qwen2SentenceEmbedding`, for the batches of `tuning.embedding`."""
    own = {"num_key_value_heads": 2, "embedding_negatives_cross_device": False}
    return _build("Qwen2", "SentenceEmbedding", seed, own | config)


def _dropout(rate):
    return {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}


def _build(family, head, seed, config):
    if stack.FORMERS and family != "Llama":
        pytest.skip(f"PaddleFormers has no {family}")
    transformers = stack.upstream("transformers")
    paddle.seed(seed)
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**_TRANSFORMER | config))


class Rows(paddle.io.Dataset):
    """A list of dicts as a data set."""

    def __init__(self, rows):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return dict(self.rows[index])


def mlp_rows(count=32, features=16, classes=3, seed=0):
    values = np.random.default_rng(seed).standard_normal((count, features), dtype=np.float32)
    return Rows({"features": row, "labels": row[:classes].argmax()} for row in values)


def classification_rows(count=32, length=16, *, shortest=None, vocabulary=VOCABULARY, seed=0):
    """Rows of `length` tokens, or of `shortest` to `length`, in three classes."""
    sequences = _sequences(count, shortest or length, length, vocabulary, seed)
    return Rows({"input_ids": tokens, "labels": tokens[0] % 3} for tokens in sequences)


def causal_rows(count=32, length=16, *, shortest=None, vocabulary=VOCABULARY, seed=0):
    """Rows of `length` tokens, or of `shortest` to `length`. The labels are already shifted, as Paddle expects."""
    sequences = _sequences(count, (shortest or length) + 1, length + 1, vocabulary, seed)
    return Rows({"input_ids": tokens[:-1], "labels": tokens[1:]} for tokens in sequences)


def _sequences(count, shortest, longest, vocabulary, seed):
    random = np.random.default_rng(seed)
    return [random.integers(PAD + 1, vocabulary, size) for size in random.integers(shortest, longest + 1, count)]


def collate(rows):
    """Stack rows into numpy arrays, padding labels with -100 and everything else with 0."""
    return {key: _stack([row[key] for row in rows], IGNORED if key == "labels" else PAD) for key in rows[0]}


def _stack(values, padding):
    if np.ndim(values[0]) != 1:
        return np.stack(values)
    longest = max(map(len, values))
    return np.stack([np.pad(value, (0, longest - len(value)), constant_values=padding) for value in values])


def weights(model):
    """The model's state as numpy arrays, to return from a child."""
    return {name: np.array(tensor.numpy()) for name, tensor in model.state_dict().items()}
