"""Dresses the test device in what only CUDA has: events that tell the time, and batches in pinned memory."""

import numpy as np
import paddle

from paddle_trainer.capture import timers
from paddle_trainer.compat.device import Device
from paddle_trainer.session import steps
from tests.support import device


class _WithTimedEvents(Device):
    is_cuda = True


def time_steps_with_events():
    device.time_events()
    steps.open_timer = lambda real, **options: timers.open_timer(_WithTimedEvents(real.kind, real.index), **options)


def pin_batches():
    """A loader leaves its batches on the host, where they pass for pinned, and `cuda()` copies them to the device."""
    if device.CARD:
        return
    place = paddle.empty([1]).place
    paddle.base.libpaddle.Place.is_cuda_pinned_place = paddle.base.libpaddle.Place.is_cpu_place
    paddle.Tensor.cuda = lambda tensor: tensor._copy_to(place, True)
    iterator = paddle.io.dataloader.dataloader_iter._DataLoaderIterSingleProcess
    start = iterator._init_thread

    def start_on_host(self):
        self._places = [paddle.base.libpaddle.Place()]
        self._places[0].set_place(paddle.CPUPlace())
        start(self)

    iterator._init_thread = start_on_host


def move_in_place(tensor):
    """What the first operator that takes a pinned tensor does to it on CUDA."""
    moved = tensor.cuda()
    tensor.get_tensor()._share_data_with(moved.get_tensor())


def padded_rows(count=128):
    """Rows for the MLP, with text beside them of which a quarter is padding."""
    ids = np.array([5] * 6 + [0] * 2)
    row = {"features": np.ones(16, "float32"), "labels": np.int64(1), "input_ids": ids, "attention_mask": ids // 5}
    return [row] * count


def stack_rows(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
