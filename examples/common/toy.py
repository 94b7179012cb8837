"""A small BERT and random texts, for the examples whose point is not the model."""

from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers import BertConfig, BertForSequenceClassification

VOCABULARY = 1000


def small_bert() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


class RandomTexts(paddle.io.Dataset):  # type: ignore[misc]
    """16 to 256 tokens each, labelled by whether the first is odd."""

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> Any:
        random = np.random.default_rng(index)
        return random.integers(1, VOCABULARY, random.integers(16, 257))


def pad(texts: list[Any]) -> dict[str, Any]:
    longest = max(map(len, texts))
    ids = np.stack([np.pad(text, (0, longest - len(text))) for text in texts])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "labels": ids[:, 0] % 2}
