"""No probe holds an index out of range, and batches of unusual forms are forecast rightly."""

import math
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_trainer.units import MIB
from tests.planning.common import CLAIMED, counted_peak, llama_trainer
from tests.support import device, models, stack

LONGEST = 160


def preference_row(tokens, random):
    length = len(tokens)
    start, middle = sorted(random.choice(np.arange(1, length - 2), 2, replace=False))
    positions = np.arange(length)
    return {
        "position_ids": np.where(positions < middle, positions, positions - middle + start),
        "chosen_labels": np.where((positions >= start) & (positions < middle), tokens, 0),
        "rejected_labels": np.where(positions >= middle, tokens, 0),
        "attn_mask_startend_row_indices": np.where((positions >= start) & (positions < middle), middle, length),
        "response_indexs": np.array([[start, middle, length]]),
    }


FIELDS = {
    "positions": lambda tokens, _: {"position_ids": np.arange(len(tokens))},
    "documents": lambda tokens, _: {"position_ids": np.arange(len(tokens)) % 70},
    "answers": lambda tokens, _: {"start_positions": len(tokens) - 2, "end_positions": len(tokens) - 1},
    "embedding": lambda tokens, _: {"embedding_indices": np.array([[len(tokens) - 1]])},
    "masked": lambda tokens, random: {"masked_positions": random.integers(0, len(tokens), len(tokens) // 7)},
    "preference": preference_row,
    "harmless": lambda tokens, random: {"task": random.integers(3), "weights": random.random(len(tokens))},
    "own pointer": lambda tokens, _: {"anchor": len(tokens) - 1},
    "own float": lambda tokens, _: {"anchor": np.float32(len(tokens) - 1)},
    "own heads": lambda tokens, random: {"anchor": random.permutation(len(tokens))},
    "own list": lambda tokens, _: {"anchor": [len(tokens) - 1]},
}


def collate_pointers(rows):
    def taken(name):
        return [row.pop(name) for row in rows]

    length, batch = max(len(row["input_ids"]) for row in rows), {}
    for name in rows[0].keys() & {"response_indexs", "embedding_indices"}:
        batch[name] = np.concatenate([np.insert(entry, 0, row, 1) for row, entry in enumerate(taken(name))])
    if "masked_positions" in rows[0]:
        batch["masked_positions"] = np.concatenate([n * length + at for n, at in enumerate(taken("masked_positions"))])
        batch["masked_lm_labels"] = batch["masked_positions"] % 50
    if isinstance(rows[0].get("anchor"), list):
        batch["anchor"] = [entry[0] for entry in taken("anchor")]
    return batch | models.collate(rows)


class Watching(paddle.nn.Layer):
    """Writes each batch to a file, which planning does not take back. It uses no pointer, so none raises."""

    def __init__(self):
        super().__init__()
        self.embedding = paddle.nn.Embedding(models.VOCABULARY, 64)

    def forward(self, **batch):
        with Path("batches").open("ab") as file:
            pickle.dump({name: np.array(np.asarray(field).tolist()) for name, field in batch.items()}, file)
        return self.embedding(batch["input_ids"]).tanh().mean()


def batches_seen():
    with Path("batches").open("rb") as file:
        return [pickle.load(file) for _ in iter(lambda: file.peek(1), b"")]


def probes_of(kind):
    random = np.random.default_rng(0)
    sequences = [row["input_ids"] for row in models.causal_rows(30, LONGEST, shortest=20).rows]
    rows = models.Rows({"input_ids": tokens} | FIELDS[kind](tokens, random) for tokens in sequences)
    model, extras = Watching(), {"data_collator": collate_pointers}
    plan = llama_trainer(rows, model, extras=extras, remove_unused_columns=False).plan_memory()
    return batches_seen(), plan.is_reliable, plan.notes, max(map(len, sequences))


def assert_valid(batch):
    rows, length = batch["input_ids"].shape
    ends = dict.fromkeys(("position_ids", "start_positions", "end_positions", "anchor"), length)
    ends |= {"masked_positions": rows * length, "attn_mask_startend_row_indices": length + 1}
    ends |= {"embedding_indices": [rows, length], "response_indexs": [rows, length, length, length + 1]}
    for name in ends.keys() & batch.keys():
        assert ((batch[name] >= 0) & (batch[name] < ends[name])).all(), name
    if "response_indexs" in batch:
        assert (np.diff(batch["response_indexs"][:, 1:]) > 0).all()
    if "masked_positions" in batch:
        assert len(batch["masked_positions"]) == len(batch["masked_lm_labels"])


@pytest.mark.parametrize("kind", FIELDS)
def test_every_pointer_of_every_probe_is_in_range(isolated, kind):
    seen, is_reliable, notes, longest = isolated(probes_of, kind)
    for batch in seen:
        assert_valid(batch)
    lengths = {batch["input_ids"].shape[1] for batch in seen}
    assert is_reliable
    if kind.startswith("own"):
        assert lengths == {longest} and "'anchor' may point" in notes[0]
    else:
        assert min(lengths) == 8 and max(lengths) <= longest
    if kind == "positions":
        assert all((batch["position_ids"][-1] <= np.arange(batch["input_ids"].shape[1])).all() for batch in seen)


def probes_of_short_rows():
    llama_trainer(models.causal_rows(30, 6, shortest=2), Watching()).plan_memory()
    return {batch["input_ids"].shape[1] for batch in batches_seen()}


def test_a_row_is_never_stretched(isolated):
    assert isolated(probes_of_short_rows) == {6}


def lookups():
    """Each takes a [3, 5] matrix and one index, of which 4 is the last in range."""
    functional, ones = paddle.nn.functional, paddle.ones

    def assign(matrix, index):
        matrix[..., index] = 1

    return [
        lambda matrix, index: paddle.gather(matrix, index, axis=1),
        lambda matrix, index: matrix.index_select(index, -1),
        lambda matrix, index: paddle.gather_nd(matrix, paddle.stack([0 * index, index], -1)),
        lambda matrix, index: paddle.index_sample(matrix, index.tile([3, 1])),
        lambda matrix, index: paddle.take_along_axis(matrix, index.tile([3, 1]), 1),
        lambda matrix, index: paddle.put_along_axis(matrix, index.tile([3, 1]), 1.0, 1),
        lambda matrix, index: paddle.scatter(matrix.T.clone(), index, ones([1, 3])),
        lambda matrix, index: paddle.scatter_nd_add(matrix.T.clone(), index[None], ones([1, 3])),
        lambda matrix, index: paddle.index_add(matrix, index, 1, ones([3, 1])),
        lambda matrix, index: paddle.index_put(matrix, (0 * index, index), ones([1])),
        lambda matrix, index: functional.embedding(index, matrix.T.clone()),
        lambda matrix, index: functional.one_hot(index, 5),
        lambda matrix, index: functional.cross_entropy(matrix, paddle.concat([index, index, 0 * index - 100])),
        lambda matrix, index: functional.nll_loss(matrix, index.tile([3])),
        lambda matrix, index: matrix[..., index],
        lambda matrix, index: matrix[:, index.tolist()],
        assign,
    ]


def look_up_under_the_check():
    from paddle_trainer.compat.index_checks import OutOfRangeError, indices_checked

    for look_up in lookups():
        with indices_checked():
            look_up(paddle.ones([3, 5]), paddle.to_tensor([4]))
            with pytest.raises(OutOfRangeError, match="index 5, for an axis of 5"):
                look_up(paddle.ones([3, 5]), paddle.to_tensor([5]))
    return len(lookups())


def test_an_index_out_of_range_never_reaches_its_kernel(isolated):
    assert isolated(look_up_under_the_check) > 0


class Sequences(paddle.nn.Layer):
    """A user's own model. `middle` takes the hidden states."""

    def __init__(self, middle=lambda hidden: hidden):
        super().__init__()
        self.embedding, self.head = paddle.nn.Embedding(models.VOCABULARY, 128), paddle.nn.Linear(128, 128)
        self.middle = middle

    def forward(self, input_ids, labels):
        logits = self.head(self.middle(self.embedding(input_ids).tanh()))
        return paddle.nn.functional.cross_entropy(logits, labels)


def plan_with_a_position_of_its_own():
    reached, gather = [], paddle._C_ops.gather

    def kernel(tensor, index, axis):
        reached.append(int(index.max()) < tensor.shape[axis])
        return gather(tensor, index, axis)

    paddle._C_ops.gather = kernel
    model = Sequences(lambda hidden: hidden + paddle.gather(hidden, paddle.to_tensor([90]), 1))
    trainer = llama_trainer(models.causal_rows(256, 96), model)
    plan = trainer.plan_memory()
    trainer.train()
    return reached, plan.notes, plan.peak(), counted_peak()


def test_a_model_that_holds_a_position_is_probed_at_its_own_length(isolated):
    reached, notes, forecast, real = isolated(plan_with_a_position_of_its_own)
    assert reached and all(reached)
    assert "index 90" in notes[0]
    assert forecast == pytest.approx(real, rel=CLAIMED)


def in_blocks(hidden):
    rows, length, _ = hidden.shape
    scratch = paddle.empty([rows, math.ceil(length / 128) * 128, 1024])
    return hidden + 0 * len(scratch)


def plan_in_blocks(planned, trained):
    from paddle_trainer.planning import allocations

    if planned < 128:  # no probe can be longer, so the operator's name is the only sign. A CPU has no flash attention.
        named = allocations._named
        allocations._named = lambda changes: named(
            [change._replace(operator=change.operator.replace("empty", "flash_attn")) for change in changes]
        )
    plan = llama_trainer(models.causal_rows(8, planned), Sequences(in_blocks)).plan_memory()
    llama_trainer(models.causal_rows(256, trained), Sequences(in_blocks)).train()
    return plan.peak(16, trained), counted_peak()


@pytest.mark.parametrize(("planned", "trained"), [(130, 130), (300, 300), (96, 300)])
def test_sizes_that_are_rounded_to_128_tokens(isolated, planned, trained):
    forecast, real = isolated(plan_in_blocks, planned, trained)
    assert forecast == pytest.approx(real, rel=CLAIMED)


def pack(rows):
    positions = np.concatenate([np.arange(len(row["input_ids"])) for row in rows])
    return {name: np.concatenate([row[name] for row in rows])[None] for name in rows[0]} | {
        "position_ids": positions[None]
    }


def pack_with_offsets(rows):
    return pack(rows) | {"offsets": np.cumsum([0, *(len(row["input_ids"]) for row in rows)])}


def pair_up(rows):
    return models.collate(rows + rows)


def plan_collated(collate, length, **arguments):
    class Dropping(stack.Trainer):
        def compute_loss(self, model, inputs):
            return super().compute_loss(model, {name: inputs[name] for name in inputs.keys() - {"offsets"}})

    extras = {"data_collator": collate}
    trainer = llama_trainer(
        models.causal_rows(128, length), batch=8, extras=extras, trainer_class=Dropping, **arguments
    )
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak(), counted_peak()


@pytest.mark.parametrize(
    ("collate", "length", "arguments"),
    [
        (pack, 64, {}),
        (pack, 24, {"micro_batch_size": 2}),
        (pack_with_offsets, 64, {}),
        (pair_up, 128, {}),
    ],
)
def test_collators_that_pack_or_add_rows(isolated, collate, length, arguments):
    forecast, real = isolated(plan_collated, collate, length, **arguments)
    assert forecast == pytest.approx(real, rel=CLAIMED)


def train_packed_on_a_budget(batch):
    device.set_device_capacity(12 * MIB)
    arguments = {"batch": batch, "gradient_accumulation_steps": 16 // batch, "memory_budget": "100%"}
    arguments["block_chunk_size"] = 0  # with which the long row would fit
    return llama_trainer(models.causal_rows(64, 64), extras={"data_collator": pack}, **arguments).train().global_step


def test_a_budget_says_that_it_cannot_split_a_packed_batch_and_its_advice_works(on_device):
    with pytest.raises(
        (MemoryError, OSError), match=r"packs the batch into one row.*Lower per_device_train_batch_size"
    ):
        on_device(train_packed_on_a_budget, 16)
    assert on_device(train_packed_on_a_budget, 4) == 2


def mask_at_random(rows):
    batch = models.collate([{"input_ids": row["input_ids"]} for row in rows])
    tokens = batch["input_ids"].ravel()
    positions = np.sort(np.random.permutation(tokens.size)[: tokens.size * 15 // 100])
    labels = {"labels": tokens[positions], "next_sentence_label": np.zeros(len(rows), "int64")}
    return batch | labels | {"masked_positions": positions}


def plan_pretraining():
    library = stack.upstream("transformers")
    config = library.BertConfig(vocab_size=2000, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    config.intermediate_size = 64
    model = library.BertForPretraining(config)
    trainer = llama_trainer(models.causal_rows(256, 100), model, extras={"data_collator": mask_at_random})
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak(), plan.peak(seq_len=50), counted_peak()


@stack.needs_paddlenlp
def test_masked_positions_on_upstreams_own_model(isolated):
    forecast, shorter, real = isolated(plan_pretraining)
    assert shorter < forecast == pytest.approx(real, rel=CLAIMED)


def pack_in_threes(rows):
    return models.collate(
        [{name: field[0] for name, field in pack(rows[at : at + 3]).items()} for at in range(0, len(rows), 3)]
    )


def test_packing_that_follows_no_rule_is_refused(isolated):
    with pytest.raises(RuntimeError, match="packs 8 samples into 3"):
        isolated(plan_collated, pack_in_threes, 32)
