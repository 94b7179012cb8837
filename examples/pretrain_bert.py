"""Pre-train a small BERT on masked words and next sentences, with a batch too large for its memory.

    python examples/pretrain_bert.py
    python examples/pretrain_bert.py --micro_batch_size 256    # the same batch whole, at many times the peak

This is a plain Paddle loop on `MicroBatchLoader`. It reads the standard library's docstrings. For your own text, pass
`--train_file`, with a blank line between documents.
"""

import argparse
import random
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from paddle_trainer import GPUMemoryMonitor, MicroBatchLoader

# isort: split

import numpy as np
import paddle
from paddle.nn.functional import cross_entropy
from paddlenlp.transformers import BertConfig, BertForPretraining

from common.docstrings import read_docstrings
from common.errors import InputError, exit_on_input_error
from common.runs import use_device
from common.text_files import read_text

SPECIAL = PAD, UNKNOWN, START, SEPARATOR, MASK = range(5)
MOST_WORDS = 4000
LONGEST_SENTENCE = 30
MASKED_SHARE = 0.15

Sentence = list[int]


@dataclass
class Sample:
    tokens: list[int]
    first_length: int
    masked: dict[int, int]  # the true token, by position
    is_random: bool


class SentencePairs(paddle.io.Dataset):  # type: ignore[misc]
    """Each sentence with the next one or, half the time, any other. Every reading masks it anew."""

    def __init__(self, documents: list[list[Sentence]], vocabulary: int, seed: int) -> None:
        self._pairs = [pair for document in documents for pair in pairwise(document)]
        self._vocabulary = vocabulary
        self._random = random.Random(seed)
        if len(self._pairs) < 2:
            raise InputError("the text needs at least two sentences that are followed by another in their document")

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Sample:
        first, following = self._pairs[index]
        second = following
        if self._random.random() < 0.5:
            _, second = self._random.choice(self._pairs)
        tokens = [START, *first, SEPARATOR, *second, SEPARATOR]
        words = [position for position, token in enumerate(tokens) if token not in (START, SEPARATOR)]
        chosen = self._random.sample(words, max(1, round(MASKED_SHARE * len(words))))
        masked = {position: tokens[position] for position in sorted(chosen)}
        for position, token in masked.items():
            other = self._random.randrange(len(SPECIAL), self._vocabulary)
            [tokens[position]] = self._random.choices([MASK, other, token], weights=[8, 1, 1])
        return Sample(tokens, len(first) + 2, masked, is_random=second is not following)


def collate(samples: list[Sample]) -> dict[str, Any]:
    """Make one micro-batch, which is padded only to its own longest row."""
    width = max(len(sample.tokens) for sample in samples)
    return {
        "input_ids": np.array([sample.tokens + [PAD] * (width - len(sample.tokens)) for sample in samples]),
        "token_type_ids": np.array([np.arange(width) >= sample.first_length for sample in samples], "int64"),
        "masked_positions": np.array([row * width + at for row, sample in enumerate(samples) for at in sample.masked]),
        "words": np.array([token for sample in samples for token in sample.masked.values()]),
        "is_random": np.array([sample.is_random for sample in samples], "int64"),
    }


def split_into_sentences(text: str) -> list[list[str]]:
    sentences = [re.findall(r"\w+|[^\w\s]", part) for part in re.split(r"(?<=[.!?:])\s", text.lower())]
    return [words for words in sentences if words]


def encode(texts: list[str]) -> tuple[list[list[Sentence]], int]:
    """Return the documents as sentences of word numbers, and the size of the vocabulary."""
    documents = [split_into_sentences(text) for text in texts]
    counts = Counter(word for document in documents for sentence in document for word in sentence)
    numbers = {word: number for number, (word, _) in enumerate(counts.most_common(MOST_WORDS), len(SPECIAL))}
    encoded = [
        [[numbers.get(word, UNKNOWN) for word in sentence[:LONGEST_SENTENCE]] for sentence in document]
        for document in documents
    ]
    return encoded, len(SPECIAL) + len(numbers)


def accumulate_gradient(model: Any, batch: Any) -> tuple[float, float]:
    """Run a batch's micro-batches. Each head's loss is divided by the whole batch's count of masked words or rows."""
    masked_words = sum(len(sample.masked) for samples in batch.samples for sample in samples)
    word_loss = sentence_loss = 0.0
    for inputs in batch:
        words, is_random = inputs.pop("words"), inputs.pop("is_random")
        word_scores, sentence_scores = model(**inputs)
        word_part = cross_entropy(word_scores, words, reduction="sum") / masked_words
        sentence_part = cross_entropy(sentence_scores, is_random, reduction="sum") / batch.size
        (word_part + sentence_part).backward()
        word_loss += float(word_part)
        sentence_loss += float(sentence_part)
    return word_loss, sentence_loss


def train(model: Any, loader: MicroBatchLoader, steps: int, learning_rate: float) -> None:
    optimizer = paddle.optimizer.AdamW(learning_rate, parameters=model.parameters())
    batches = (batch for _ in range(steps) for batch in loader)
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        word_loss, sentence_loss = accumulate_gradient(model, batch)
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step}: masked words {word_loss:.4f}, next sentence {sentence_loss:.4f}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train_file", type=Path, help="plain text; defaults to the standard library's docstrings")
    parser.add_argument("--encoding", help="the encoding of train_file, if not UTF-8")
    parser.add_argument("--output_dir", help="where to save the model")
    parser.add_argument("--global_batch_size", type=positive, default=256)
    parser.add_argument("--micro_batch_size", type=positive, default=16)
    parser.add_argument("--max_steps", type=positive, default=20)
    parser.add_argument("--learning_rate", type=float, default=2e-3)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--seed", type=positive, default=42)
    parser.add_argument("--device", default="gpu", help="gpu falls back to cpu on a machine that has none")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    use_device(options.device)
    paddle.seed(options.seed)

    if options.train_file:
        texts = re.split(r"\n\s*\n", read_text(options.train_file, options.encoding))
    else:
        texts = [example.text for example in read_docstrings()]
    documents, vocabulary = encode(texts)
    pairs = SentencePairs(documents, vocabulary, options.seed)
    loader = MicroBatchLoader(
        pairs, options.global_batch_size, options.micro_batch_size, collate, shuffle=True, seed=options.seed
    )

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": options.dropout, "attention_probs_dropout_prob": options.dropout}
    model = BertForPretraining(BertConfig(vocabulary, pad_token_id=PAD, use_cache=False, **sizes, **dropout))
    with GPUMemoryMonitor() as monitor:
        train(model, loader, options.max_steps, options.learning_rate)
    print(monitor.get_peak_stats_str())
    if options.output_dir:
        model.save_pretrained(options.output_dir)


if __name__ == "__main__":
    with exit_on_input_error():
        main()
