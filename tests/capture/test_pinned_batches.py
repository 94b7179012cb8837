"""A batch that the loader leaves in pinned memory gives the figures of one that it leaves on the device."""

from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_trainer import Tracer
from paddle_trainer.capture.census import allocation_of
from paddle_trainer.compat.device import Device, current_device
from paddle_trainer.trace.records import Layer, Lines, Peak
from paddle_trainer.units import KIB, MIB
from tests.support import device, like_cuda, models
from tests.support.training import make_trainer, records

pytestmark = device.needs_plugin
FEATURES = 65536  # four rows are 1 MiB
SLACK = 32 * KIB


def wide_rows():
    return models.Rows([{"features": np.ones(FEATURES, "float32"), "labels": np.int64(1)}] * 16)


class Widening(paddle.nn.Layer):
    """It keeps 3 MiB of activations."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([1])

    def forward(self, features, labels=None):
        if features.place.is_cpu_place():
            like_cuda.move_in_place(features)
        loss = (features * self.weight).tanh().tanh().tanh().mean()
        return loss, loss.reshape([1])


def with_a_trainer(folder):
    make_trainer(folder, Widening(), wide_rows(), extras={"data_collator": like_cuda.stack_rows}).train()


def evaluating(folder):
    extras = {"data_collator": like_cuda.stack_rows}
    make_trainer(folder, Widening(), wide_rows(), extras=extras, per_device_eval_batch_size=4).evaluate()


def in_a_loop(folder, prepare=lambda features: features):
    with Tracer(folder / "trace"):
        model = Widening()
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        for batch in paddle.io.DataLoader(wide_rows(), batch_size=4, collate_fn=like_cuda.stack_rows):
            model(prepare(batch["features"]))[0].backward()
            optimizer.step()


def in_a_loop_that_copies(folder):
    in_a_loop(folder, paddle.Tensor.cuda)


def pinned(train, folder):
    like_cuda.pin_batches()
    train(folder)


@pytest.mark.parametrize("train", [with_a_trainer, in_a_loop, in_a_loop_that_copies])
def test_the_copy_of_a_pinned_batch_is_inputs(on_device, tmp_path, train):
    on_device(pinned, train, tmp_path)
    peak = records(tmp_path, Peak)[-1]

    assert peak.parts.inputs == pytest.approx(MIB, abs=SLACK)
    assert peak.parts.activations == pytest.approx(3 * MIB, abs=SLACK)
    assert 0 <= peak.parts.other < SLACK
    assert records(tmp_path, Layer)[0].activations == pytest.approx(3 * MIB, abs=SLACK)
    assert not [line for line in records(tmp_path, Lines)[0].lines if "cuda" in repr(line) and line.bytes > SLACK]


def test_in_evaluation_the_copy_is_inputs_too(on_device, tmp_path):
    on_device(pinned, evaluating, tmp_path)
    parts = records(tmp_path, Peak)[-1].parts

    assert parts.inputs == pytest.approx(MIB, abs=SLACK)
    assert min(parts.activations, parts.temporaries, parts.other) >= 0


def weigh_a_pinned_tensor():
    tensor = paddle.zeros([MIB // 4])
    with mock.patch("paddle_trainer.compat.device.is_pinned", return_value=True):
        return [allocation_of(tensor, each)[1] for each in (Device("cpu"), current_device())]


def test_pinned_tensors_that_a_program_keeps_are_host_memory(on_device):
    assert on_device(weigh_a_pinned_tensor) == [MIB, 0]
