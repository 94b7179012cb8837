"""Bare loops whose data sets fill their own records, or whose engines keep something each epoch, and their cures."""

import copy
import dataclasses
import time

import numpy as np
import paddle
from PIL import Image

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.units import MIB
from tests.support import device

SIDE = 256
IMAGE_BYTES = SIDE * SIDE * 3


def decode():
    return np.ones((SIDE, SIDE, 3), np.uint8)


class Annotation:
    def __init__(self, index):
        self.file = f"{index}.jpg"


@dataclasses.dataclass(slots=True)
class Sample:
    file: str
    image: object = None


def roidb(index):
    """As PaddleDetection's data sets have them."""
    boxes = 1 + index % 7
    return {
        "im_file": f"{index}.jpg",
        "im_id": np.array([index]),
        "h": 256.0,
        "w": 256.0,
        "is_crowd": np.zeros((boxes, 1), np.int32),
        "gt_class": np.zeros((boxes, 1), np.int32),
        "gt_bbox": np.zeros((boxes, 4), np.float32),
        "gt_poly": [[[1.0] * 8]] * boxes,
    }


# How to make a record and how to fill it, and the path that should be named
RECORDS = {
    "dict": (lambda index: {"file": f"{index}.jpg"}, lambda record: record.update(image=decode()), '[*]["image"]'),
    "roidb": (roidb, lambda record: record.update(image=decode()), '[*]["image"]'),
    "object": (Annotation, lambda record: setattr(record, "pixels", decode()), "[*].pixels"),
    "dataclass": (lambda index: Sample(f"{index}.jpg"), lambda record: setattr(record, "image", decode()), "[*].image"),
    "list": (lambda index: [f"{index}.jpg", 0, None], lambda record: record.__setitem__(2, decode()), "[*][2]"),
    "nested": (
        lambda index: {"file": f"{index}.jpg", "cache": None},
        lambda record: record.update(cache={"size": SIDE, "image": decode()}),
        '[*]["cache"]',
    ),
    "pillow": (
        lambda index: {"file": f"{index}.jpg"},
        lambda record: record.update(image=Image.new("RGB", (SIDE, SIDE * 3 // 4), "white")),
        '[*]["image"]',
    ),
    "private key": (lambda index: {"file": ""}, lambda record: record.update(alice_smith=decode()), "[*][*]"),
}


class Photos(paddle.io.Dataset):
    def __init__(self, kind, count, *, copies=False):
        make, self.fill, _ = RECORDS[kind]
        self.records = [make(index) for index in range(count)]
        self.copies = copies

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        if self.copies:
            record = copy.copy(record)
        self.fill(record)
        return np.ones(16, np.float32)


class Slots(Photos):
    """Its list has a place for each image from the start."""

    def __init__(self, count):
        self.records = [None] * count

    def __getitem__(self, index):
        self.records[index] = decode()
        return np.ones(16, np.float32)


def train(rows, *, epochs=1, steps=None, after_epoch=None, batch_size=8, **loading):
    from paddle_trainer import Tracer

    device.return_freed_memory()
    np.random.seed(0)
    model = paddle.nn.Linear(16, 1)
    optimizer = paddle.optimizer.SGD(0.001, parameters=model.parameters())
    loader = paddle.io.DataLoader(rows, batch_size=batch_size, shuffle=True, **loading)
    with Tracer():
        for _ in range(epochs):
            for step, batch in enumerate(loader, 1):
                model(batch).mean().backward()
                optimizer.step()
                optimizer.clear_grad()
                time.sleep(0.002)  # so that the loader is ahead, as it usually is
                if step == steps:
                    break
            if after_epoch:
                after_epoch()
    return summarize("trace")


def train_on_photos(kind, count, options, copies=False):
    rows = Slots(count) if kind == "slots" else Photos(kind, count, copies=copies)
    return train(rows, **options)


class Noise(paddle.io.Dataset):
    """Batches of one sample, whose sizes are random between two bounds."""

    def __init__(self, steps, least_bytes, most_bytes):
        self.steps, self.rows = steps, (least_bytes // 64, most_bytes // 64 + 1)

    def __len__(self):
        return self.steps

    def __getitem__(self, _):
        return np.ones([np.random.randint(*self.rows), 16], np.float32)


class Engine:
    def __init__(self, make, most):
        self.snapshots, self.make, self.most = [], make, most

    def end_epoch(self):
        self.snapshots.append(self.make())
        if self.most:
            del self.snapshots[: -self.most]


def train_an_engine(in_arrays, batch_bytes, options, size=8 * MIB, most=None, steps=20):
    engine = Engine(lambda: (np if in_arrays else paddle).ones([size // 4], "float32"), most)
    return train(Noise(steps, *batch_bytes), after_epoch=engine.end_epoch, batch_size=1, **options)
