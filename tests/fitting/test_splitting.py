"""Cutting batches, on arrays: no process is needed."""

import types
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_trainer.fitting.predictions import join
from paddle_trainer.levers.micro_batch.splitting import Splitter, UnsplittableError, count_rows, spans

Span = namedtuple("Span", "start end")
IDS = np.arange(12).reshape(3, 4)


def test_nested_fields_and_plain_values():
    batch = {
        "scale": np.ones(1),
        "text": {"ids": IDS, "spans": Span(IDS[:, 0], IDS[:, 1]), "triple": [IDS, IDS + 1, IDS + 2]},
        "names": ["a", "b", "c"],
        "ragged": [np.ones(1), np.ones(2), np.ones(5)],
        "layers": [1, 2],
        "task": "abc",
        "cache": None,
    }
    taken = Splitter(batch).take([2, 0])
    ids = IDS[[2, 0]]
    assert count_rows(batch) == 3
    assert type(taken["text"]["spans"]) is Span
    np.testing.assert_equal(
        taken,
        batch
        | {
            "text": {"ids": ids, "spans": (ids[:, 0], ids[:, 1]), "triple": [ids, ids + 1, ids + 2]},
            "names": ["c", "a"],
            "ragged": [np.ones(5), np.ones(1)],
        },
    )


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"extra": {"offsets": np.arange(5)}}, r"extra\['offsets'\]"),
        ({"graph": types.SimpleNamespace(edges=IDS)}, "'graph'"),
        ({"tags": {"a", "b", "c"}}, "'tags'"),
        ({"masked_positions": np.array([0, 12])}, "'masked_positions'"),
        ({"masked_positions": IDS[:, :2]}, "'masked_positions'"),
    ],
)
def test_a_field_that_cannot_be_cut_is_named(fields, name):
    with pytest.raises(UnsplittableError, match=name):
        Splitter({"input_ids": IDS} | fields)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(positions=st.lists(st.integers(0, 11), min_size=1, max_size=6), size=st.integers(1, 2))
def test_masked_positions_still_point_at_their_tokens(positions, size):
    labels = IDS.ravel()[positions]
    splitter = Splitter({"input_ids": IDS, "masked_positions": np.array(positions), "labels": labels})
    parts, outputs = spans(3, size), []
    for part in map(splitter.take, parts):
        gathered = part["input_ids"].ravel()[part["masked_positions"]]
        assert (part["labels"] == gathered).all() or (part["labels"] == -100).all()
        outputs.append((gathered, part["input_ids"][:, 0]))
    try:
        by_position, by_row = join(outputs, splitter, parts)
    except UnsplittableError:
        assert len(positions) == 3 and positions != sorted(positions)
    else:
        np.testing.assert_equal((by_position, by_row), (labels, IDS[:, 0]))


def test_outputs_of_different_lengths_are_padded_as_upstream_pads_them():
    joined = join([np.ones((2, 1), int), np.ones((1, 2), int)], Splitter({"input_ids": IDS}), spans(3, 2))
    assert joined.tolist() == [[1, -100], [1, -100], [1, 1]]
