"""A replay repeats a run, and notices when it has not."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_trainer.levers.micro_batch.backbone import Backbone
from paddle_trainer.levers.micro_batch.splitting import UnsplittableError
from paddle_trainer.levers.replay.fingerprints import Fingerprints, are_close
from paddle_trainer.levers.replay.replay import LayerCall, Replay


def with_one_row_changed(values):
    values = values.copy()
    values[3, 7] += 1
    return values


CHANGES = {
    "scaled": lambda values: values * 1.001,
    "shifted": lambda values: values + 0.001,
    "one row": with_one_row_changed,
    "rows swapped": lambda values: values[::-1].copy(),
    "another shape": lambda values: values.reshape(-1, 32),
    "an overflow": lambda values: np.where(values > 2, np.inf, values),
}


def verdicts():
    """For each change, whether fingerprints and `are_close` take the tensor for the same."""

    def fingerprints(values):
        found = Fingerprints()
        found.add(paddle.ones([3]))
        found.add(paddle.to_tensor(values, "float32"))
        return found

    values = np.random.default_rng(0).standard_normal((8, 64, 32), "float32")
    rounded = values * (1 + 1e-6 * np.random.default_rng(1).standard_normal(values.shape))
    others = {name: change(values) for name, change in CHANGES.items()} | {"rounded": rounded}
    return {
        name: (
            fingerprints(other).match(fingerprints(values), half=False),
            are_close(paddle.to_tensor(other, "float32"), paddle.to_tensor(values)),
        )
        for name, other in others.items()
    }


def test_fingerprints_pass_rounding_and_nothing_else(isolated):
    assert isolated(verdicts) == dict.fromkeys(CHANGES, (False, False)) | {"rounded": (True, True)}


def replay_two_runs():
    """In between, the layer is switched to evaluation, a weight is overwritten, and numbers are drawn."""
    layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    calls = [LayerCall(nn.Layer.__call__, layer, (paddle.randn([4, 8]),), {}) for _ in range(2)]
    replay = Replay(calls[0])
    first = [replay.run_first(call).numpy() for call in calls]
    with replay.overwritten.watching():
        layer[0].weight.set_value(paddle.ones([8, 8]))
    layer.eval()
    paddle.seed(7)
    expected_draw = paddle.rand([4]).tolist()
    paddle.seed(7)
    again = replay.repeat(lambda: [replay.run_again(call).numpy() for call in calls])
    is_left_alone = not layer.training and (layer[0].weight == 1).all() and paddle.rand([4]).tolist() == expected_draw
    return first, again, bool(is_left_alone)


def test_runs_are_repeated_as_they_were_and_leave_no_mark(isolated):
    first, again, is_left_alone = isolated(replay_two_runs)
    np.testing.assert_array_equal(again, first)
    assert is_left_alone


class TwoRows:
    size = 2

    def attempting(self, rows):
        return contextlib.nullcontext()


def overwrite_an_input_before_backward():
    backbone, values = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), paddle.randn([6, 8])
    with Backbone(TwoRows(), keeps_gradients=False).splitting(6):
        loss = backbone(values).sum()
        values.scale_(2)
        loss.backward()


def test_a_backbone_that_gives_another_result_in_backward_is_an_error(isolated):
    with pytest.raises(UnsplittableError, match="Sequential cannot be split: it gave another result in backward"):
        isolated(overwrite_an_input_before_backward)
