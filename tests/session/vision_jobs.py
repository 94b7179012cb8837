"""Small vision jobs, and stand-ins that run them from modules with the toolkits' names."""

import contextlib
import sys
import types

import numpy as np
import paddle
from paddle import nn

from paddle_trainer.analysis.summary import summarize
from tests.support import device

LOOPS = {
    "ppocr": "tools.program",
    "ppdet": "ppdet.engine.trainer",
    "paddleseg": "paddleseg.core.train",
    "ppcls": "ppcls.engine.engine",
}


def install(name, source="", **attributes):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(attributes)
    exec(source, vars(module))
    return module


def inside(toolkit, work):
    """Call `work` as the toolkit's own loop would."""
    if toolkit is None:
        return work()
    install(toolkit)
    return install(LOOPS[toolkit], "def train(work): return work()").train(work)


def block(before, after, stride=1):
    return nn.Sequential(nn.Conv2D(before, after, 1, stride=stride), nn.Tanh())


class Segmenter(nn.Layer):
    """Its head is defined first and runs last, at the image's full size."""

    def __init__(self, classes=2, depth=16):
        super().__init__()
        self.decoder = nn.Sequential(block(16, 8), block(8, 8))
        self.backbone = nn.Sequential(block(3, 16, stride=2), *(block(16, 16) for _ in range(depth)))
        self.classifier = nn.Conv2D(8, classes, 1)

    def forward(self, images):
        features = nn.functional.interpolate(self.backbone(images), scale_factor=2)
        return self.classifier(self.decoder(features))


class Pictures(paddle.io.Dataset):
    def __init__(self, count, size):
        self.count, self.size = count, size

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        size = index if isinstance(index, tuple) else self.size
        return np.ones((3, *size), np.float32)


class RandomResize:
    """As PaddleDetection's reader keeps it. The first batch gets the smallest side."""

    def __init__(self, sides):
        self.transforms_cls = [types.SimpleNamespace(target_size=sides, random_size=True)]
        self.sides = iter(sides)

    def __call__(self, samples):
        side = next(self.sides)
        return np.ones((len(samples), 3, side, side), np.float32)


class MultiScaleSampler:
    """As PaddleOCR's, with `fix_bs`: only `first_bs` counts."""

    def __init__(self, sides, first_bs):
        self.img_batch_pairs = [(side, side, first_bs) for side in sides]

    def __len__(self):
        return len(self.img_batch_pairs)

    def __iter__(self):
        return ([(height, width)] * samples for width, height, samples in self.img_batch_pairs)


def loader_for(batch, sides, first_bs):
    pictures = Pictures(len(sides) * batch, (sides[0], sides[0]))
    if first_bs:
        return paddle.io.DataLoader(pictures, batch_sampler=MultiScaleSampler(sides, first_bs))
    resize = RandomResize(sides) if len(set(sides)) > 1 else None
    return paddle.io.DataLoader(pictures, batch_size=batch, collate_fn=resize)


def train(toolkit, capacity, batch, sides=(64,) * 3, first_bs=None, eval_size=None, eval_batch=1, **model_options):
    """Train for a step on each side, and perhaps evaluate, on a device of `capacity` bytes. Return the summary."""
    from paddle_trainer import Tracer

    def work():
        model = Segmenter(**model_options)
        optimizer = paddle.optimizer.Adam(parameters=model.parameters())
        loader = loader_for(batch, sides, first_bs)
        for images in loader:
            nn.functional.softmax(model(images), axis=1).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        if eval_size:
            model.eval()
            with paddle.no_grad():
                model(paddle.ones([eval_batch, 3, *eval_size]))

    device.set_device_capacity(capacity)
    with contextlib.suppress(MemoryError, OSError), Tracer():
        inside(toolkit, work)
    return summarize("trace")
