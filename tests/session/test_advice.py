"""Each piece of advice for a program with no Trainer, followed."""

import dataclasses
import re

import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_trainer.analysis.summary import summarize
from tests.session import loops
from tests.support import stack

pytestmark = stack.needs_peak_reset


class Deep(loops.Net):
    def __init__(self, width, is_recomputed):
        super().__init__(width)
        block = lambda: paddle.nn.Sequential(paddle.nn.Linear(width, width), *[paddle.nn.Tanh()] * 4)  # noqa: E731
        self.blocks = paddle.nn.LayerList(block() for _ in range(6))
        self.is_recomputed = is_recomputed

    def forward(self, image):
        hidden = self.stem(image.flatten(1))
        for block in self.blocks:
            hidden = recompute(block, hidden) if self.is_recomputed else block(hidden)
        return self.head(hidden)


def job(batch_size=512, width=128, steps=3, num_workers=0, delay=0, evaluated=0, **changes):
    from paddle_trainer import Tracer

    model, kept = Deep(width, changes.get("recompute")), []
    for parameter in model.blocks.parameters():
        parameter.trainable = not changes.get("freeze")
    kind = paddle.optimizer.SGD if changes.get("less_state") else paddle.optimizer.Adam
    optimizer = kind(parameters=model.parameters())
    with Tracer():
        for image, _ in loops.loader(batch_size, num_workers, count=steps * batch_size, delay=delay):
            outputs = model(image)
            loops.update(optimizer, outputs.mean())
            if changes.get("leaks"):
                loss = model(image).mean()
                kept.append(loss.item() if changes.get("drop_graph") else loss)
        if evaluated:
            loops.evaluate(model, evaluated, has_gradients=not changes.get("no_grad"))
    summary = summarize("trace")
    names = "|".join(field.name for field in dataclasses.fields(stack.TrainingArguments) if "_" in field.name)
    assert not [each for each in summary.findings if re.search(rf"\b({names}|Trainer|callback)\b", each.advice)]
    return summary


def peak(summary):
    return summary.peak.tensor_bytes


@pytest.mark.parametrize(
    ("finding", "remedy", "options", "figure"),
    [
        ("dominant_part", "batch_size", {}, peak),
        ("dominant_part", "recompute", {}, peak),
        ("dominant_part", "freeze", {"batch_size": 2, "width": 512}, peak),
        ("dominant_part", "less_state", {"batch_size": 2, "width": 512}, peak),
        ("dominant_part", "no_grad", {"batch_size": 8, "evaluated": 2048}, peak),
        ("memory_growth", "drop_graph", {"batch_size": 64, "steps": 16, "leaks": True}, peak),
        ("input_bound", "num_workers", {"batch_size": 4, "steps": 16, "delay": 0.03}, lambda run: run.time.data),
    ],
)
def test_following_the_advice_helps(isolated, finding, remedy, options, figure):
    before = isolated(job, **options)
    [advice] = [one for each in before.findings if each.id == finding for one in each.remedies if one.id == remedy]
    after = isolated(job, **options | (advice.settings or {remedy: True}))
    assert figure(after) < 0.75 * figure(before)
