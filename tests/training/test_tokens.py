"""Real tokens in packed rows, as upstream's own data sets and collators make them."""

import types

import numpy as np
import paddle
import pytest

from paddle_trainer.capture.tokens import TokenCount
from paddle_trainer.trace.records import Step
from tests.support import models, stack
from tests.support.training import keep_logs, make_trainer, records, step_logs

LENGTHS = [5, 17, 9, 2, 22, 13, 11, 7, 24, 3]
ROW = 24


def tokenizer_in(folder, **options):
    """Its padding token also ends texts, as in most chat models, so that the ids tell nothing."""
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    return stack.upstream("transformers").BertTokenizer(
        str(folder / "vocab.txt"), eos_token="[PAD]", model_input_names=["input_ids"], **options
    )


def text(length, *signs):
    every = {"position_ids": list(range(length)), "attn_mask_startend_row_indices": [length] * length}
    return {"input_ids": [0] + [5] * (length - 1), "labels": [5] * length} | {sign: every[sign] for sign in signs}


def packed(texts):
    return stack.upstream("datasets").ZeroPaddingMapDataset(texts, tokenizer=None, max_length=ROW)


def seq2seq_collator(tokenizer):
    return stack.upstream("data").DataCollatorForSeq2Seq(
        tokenizer, max_length=ROW + 8, max_label_length=ROW + 8, padding="max_length", return_tensors="np"
    )


def fine_tuning_batch(folder, *signs, side="right"):
    rows = packed([text(length, *signs) for length in LENGTHS])
    return dict(seq2seq_collator(tokenizer_in(folder, padding_side=side))(list(rows.new_data)))


def preference_batch(flash_mask):
    pairs = []
    for length in LENGTHS:
        pair = text(length, "position_ids", *["attn_mask_startend_row_indices"] * flash_mask)
        labels = pair.pop("labels")
        pairs.append(pair | {"response_0_labels": labels, "response_1_labels": labels, "response_indexs": [1, 1, 2, 0]})
    return stack.upstream("trl").preference_collate_fn(packed(pairs).new_data, max_seq_len=ROW + 8)


def embedding_batch(folder):
    texts = [types.SimpleNamespace(token_ids=[5] * length, position_ids=list(range(length))) for length in LENGTHS]
    pairs = [[types.SimpleNamespace(query=texts[at], passages=texts[at + 1 : at + 5])] for at in (0, 5)]
    collator = stack.upstream("data").DataCollatorForEmbedding(
        tokenizer_in(folder), max_query_len=16, max_passage_len=30
    )
    return collator(pairs)


def paddlenlp_batches(folder):
    square = fine_tuning_batch(folder, "position_ids")
    ids, mask = square["input_ids"], square["attention_mask"]
    return {
        "square mask": fine_tuning_batch(folder),
        "left": fine_tuning_batch(folder, side="left"),
        "3-D": {"input_ids": ids, "attention_mask": mask[:, 0].astype(bool)},
        "a mask for each head": {"input_ids": ids, "attention_mask": mask.repeat(2, 1).astype("int64")},
        "additive": {"input_ids": ids, "attention_mask": np.where(mask, 0, -1e4).astype("float16")},
        "positions alone": {"input_ids": ids, "position_ids": square["position_ids"]},
        "FlashMask": fine_tuning_batch(folder, "attn_mask_startend_row_indices"),
        "FlashMask, left": fine_tuning_batch(folder, "attn_mask_startend_row_indices", side="left"),
        "DPO": preference_batch(flash_mask=False),
        "DPO, FlashMask": preference_batch(flash_mask=True),
        "embedding": embedding_batch(folder),
    }


def formers_batches(folder):
    collate = stack.upstream("datasets.collate")
    args = types.SimpleNamespace(
        context_parallel_size=1, sequence_parallel=False, fp8=False, num_nextn_predict_layers=0
    )
    batches = {}
    for flash in (False, True):
        texts = [
            types.SimpleNamespace(
                token_ids=[5] * length,
                labels=[5] * length,
                response_labels=[5] * length,
                position_ids=list(range(length)),
                response_index=[1, 1, 2],
                attention_mask=np.tri(length),
                attn_mask_startend_row_indices=[length] * length if flash else None,
            )
            for length in LENGTHS
        ]
        rows, tokenizer = [texts[:5], texts[5:]], types.SimpleNamespace(pad_token_id=0)
        model = types.SimpleNamespace(
            use_attn_mask_startend_row_indices=flash, use_global_causal_attn=False, mtp_attention_flexible=False
        )
        batches[f"SFT {flash}"] = collate.collate_fn(rows, tokenizer, args, model, max_seq_len=64, padding_free=False)
        batches[f"DPO {flash}"] = collate.dpo_collate_fn(rows, tokenizer, args, max_seq_len=64)
    return batches


def count_tokens(batch, pad_id):
    count = TokenCount(pad_id)
    count.add(batch)
    tokens, padding, _ = count.take()
    return tokens, padding


def real_tokens(folder):
    counts = {}
    for name, batch in (formers_batches if stack.FORMERS else paddlenlp_batches)(folder).items():
        tensors = paddle.utils.map_structure(paddle.to_tensor, batch)
        for form, each in (("arrays", batch), ("tensors", tensors)):
            positions, padding = count_tokens(each, None)
            assert padding, name
            counts[name, form] = positions - padding
    return counts


@pytest.mark.skipif(stack.OLD_PADDLE, reason="PaddleNLP 2.8 has none of these collators")
@pytest.mark.parametrize("where", ["isolated", "on_device"])
def test_every_packed_form_has_the_tokens_of_its_texts(request, tmp_path, where):
    counts = request.getfixturevalue(where)(real_tokens, tmp_path)
    assert len(counts) >= 8 and counts == dict.fromkeys(counts, sum(LENGTHS))


@pytest.mark.parametrize(("pad_id", "padding"), [(None, None), (0, 2)])
def test_positions_that_count_on_through_the_padding_tell_nothing(pad_id, padding):
    batch = {"input_ids": np.array([[7, 7, 0, 0]]), "position_ids": np.arange(4)[None]}
    assert count_tokens(batch, pad_id) == (4, padding)


def count_odd_tensors():
    mask = np.array([[1, 1, 1, 0], [1, 0, 0, 0]])
    additive = paddle.to_tensor(np.where(mask, 0, -1e4), "float32").astype("bfloat16")
    wide = paddle.to_tensor(np.pad(mask, ((0, 0), (3, 0)), constant_values=1))
    ids = paddle.ones([2, 4], "int64")
    masks = (additive, wide[:, 3:], paddle.to_tensor(mask.T).T)
    counts = [count_tokens({"input_ids": ids, "attention_mask": each}, None) for each in masks]
    return counts, count_tokens({"input_ids": paddle.zeros([2, 0], "int64")}, 0)


@pytest.mark.parametrize("where", ["isolated", "on_device"])
def test_masks_in_bfloat16_views_and_empty_batches_are_read_rightly(request, where):
    assert request.getfixturevalue(where)(count_odd_tensors) == ([(8, 4)] * 3, (0, None))


def train_packed(output_dir):
    logs, rows = [], packed([text(length, "position_ids") for length in LENGTHS])
    extras = {"data_collator": seq2seq_collator(tokenizer_in(output_dir))}
    settings = {"per_device_train_batch_size": 2, "max_steps": -1, "num_train_epochs": 1}
    make_trainer(output_dir, models.llama(), rows, extras=extras, callbacks=[keep_logs(logs)], **settings).train()
    return sum(entry["tokens_per_second"] * entry["batch_time"] for entry in step_logs(logs))


@stack.needs_paddlenlp_3
def test_tokens_a_second_count_real_tokens_with_zero_padding(isolated, tmp_path):
    assert isolated(train_packed, tmp_path) == pytest.approx(sum(LENGTHS), rel=0.01)
    assert sum(step.tokens - step.padding for step in records(tmp_path, Step)) == sum(LENGTHS)
