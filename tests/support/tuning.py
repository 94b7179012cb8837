"""Upstream's fine-tuning trainers with our mixin, on their own collators. PaddleNLP 3 only; for use inside a child.

    def train(output_dir, mode):
        return tuning.BUILDERS["dpo"](output_dir, mode, max_steps=2).train().metrics

Each builder takes a `Mode` (one rank in float32 unless given), `config` for the model, `length` for the longest
sample, and `callbacks`. Other keywords go to the arguments, where tracing is on. The samples differ in length.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle

import paddle_trainer
from tests.support import models, stack
from tests.support.modes import Mode

SAMPLES = 96
_PLAIN = Mode()
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = [f"w{number}" for number in range(len(_SPECIAL), models.VOCABULARY)]


def tokenizer(folder):
    """Gives the word "w17" the id 17, and pads with 0."""
    vocabulary = Path(folder, f"vocab{paddle.distributed.get_rank()}.txt")
    vocabulary.parent.mkdir(parents=True, exist_ok=True)
    vocabulary.write_text("\n".join(_SPECIAL + _WORDS))
    return stack.upstream("transformers").BertTokenizer(
        str(vocabulary), model_input_names=["input_ids", "attention_mask"], eos_token="[SEP]"
    )


def texts(count, longest, seed=0):
    """Texts of a quarter of `longest` words, up to `longest`."""
    random = np.random.default_rng(seed)
    return [" ".join(random.choice(_WORDS, size)) for size in random.integers(max(longest // 4, 1), longest + 1, count)]


def _traced(name):
    return type(name, (paddle_trainer.TracingMixin, getattr(stack.upstream("trl"), name)), {})


def _packed(rows, words, length):
    return stack.upstream("datasets").ZeroPaddingMapDataset(rows, tokenizer=words, max_length=length)


def sft(output_dir, mode=_PLAIN, *, lora=False, zero_padding=False, length=32, config=None, callbacks=(), **overrides):
    """`SFTTrainer`. With `zero_padding`, samples are packed into rows of up to twice `length`, under a block mask."""

    @dataclass
    class Arguments(paddle_trainer.TracingArguments, stack.upstream("trl").SFTConfig):
        pass

    settings = {"skip_memory_metrics": False, "max_seq_length": length * (2 if zero_padding else 1)}
    arguments = Arguments(**stack.settings(output_dir, **settings | mode.settings | overrides))
    words = tokenizer(output_dir)
    sequences = [words(text)["input_ids"] for text in texts(SAMPLES, length - 1)]
    rows = [{"input_ids": ids[:-1], "labels": ids[1:], "attention_mask": [1] * (len(ids) - 1)} for ids in sequences]
    if zero_padding:
        rows = [{"input_ids": ids[:-1], "labels": ids[1:], "position_ids": range(len(ids) - 1)} for ids in sequences]
        data = _packed([{key: list(value) for key, value in row.items()} for row in rows], words, 2 * length)
    else:
        data = models.Rows(rows)
    return _traced("SFTTrainer")(
        model=mode.llama(arguments, lora=lora, **config or {}),
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        tokenizer=words,
        data_collator=stack.upstream("data").DataCollatorForSeq2Seq(words, return_tensors="np"),
        callbacks=list(callbacks),
    )


def dpo(output_dir, mode=_PLAIN, *, length=32, config=None, callbacks=(), **overrides):
    """`DPOTrainer` with a reference model. A row packs prompts with their two answers, and is padded to `length`."""
    trl = stack.upstream("trl")
    arguments = mode.arguments(output_dir, **{"remove_unused_columns": False} | overrides)
    if mode.world_size == 1:  # It gives the reference model to Fleet, which on one rank of Paddle 3.3 wants a pipeline.
        paddle.distributed.fleet.distributed_model = lambda model: model
    elif not arguments.use_hybrid_parallel:
        paddle.distributed.fleet.init(is_collective=True)
    words = tokenizer(output_dir)
    limits, masks = SimpleNamespace(max_seq_len=length, max_prompt_len=length // 2), SimpleNamespace(flash_mask=False)
    triples = zip(*(texts(SAMPLES, length // 4, seed) for seed in range(3)), strict=True)
    pairs = [{"src": prompt, "tgt": [], "response": answers, "sort": [1, 0]} for prompt, *answers in triples]
    data = _packed([trl.preprocess_preference_data(pair, words, limits, masks) for pair in pairs], words, length)
    loss = {"loss_type": "sigmoid", "beta": 0.1, "label_smoothing": 0.0, "pref_loss_ratio": 1.0, "sft_loss_ratio": 0.0}
    return _traced("DPOTrainer")(
        model=mode.llama(arguments, **config or {}),
        ref_model=mode.llama(arguments, **config or {}),
        dpo_config=SimpleNamespace(reference_free=False, lora=False, ref_model_update_steps=-1, **loss),
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        tokenizer=words,
        data_collator=partial(trl.preference_collate_fn, max_seq_len=length),
        callbacks=list(callbacks),
    )


def embedding(output_dir, mode=_PLAIN, *, length=16, config=None, callbacks=(), **overrides):
    """`EmbeddingTrainer` on a Qwen2, with two passages a query. With accumulation it runs each batch twice."""
    kinds = stack.upstream("datasets.embedding_dataset")
    arguments = mode.arguments(output_dir, **{"remove_unused_columns": False} | overrides)
    words = tokenizer(output_dir)

    def sequence(text):
        ids = words(text)["input_ids"]
        return kinds.Sequence(ids, list(range(len(ids))))

    triples = zip(*(map(sequence, texts(SAMPLES, length - 2, seed)) for seed in range(3)), strict=True)
    data = stack.upstream("datasets").MapDataset([[kinds.Pair(query, passages)] for query, *passages in triples])
    paddle.set_default_dtype(mode.dtype)
    loss = {"loss_type": "contrastive", "embedding_temperature": 0.05, "embedding_matryoshka_dims": None}
    collator = stack.upstream("data").DataCollatorForEmbedding
    return _traced("EmbeddingTrainer")(
        model=models.sentence_embedder(**{"dtype": mode.dtype} | (config or {})),
        model_args=SimpleNamespace(embedding_negatives_cross_device=False, **loss),
        args=arguments,
        train_dataset=data,
        tokenizer=words,
        data_collator=collator(words, max_query_len=length, max_passage_len=length),
        callbacks=list(callbacks),
    )


BUILDERS = {
    "sft": sft,
    "sft-lora": partial(sft, lora=True),
    "sft-packed": partial(sft, zero_padding=True),
    "dpo": dpo,
    "embedding": embedding,
}
