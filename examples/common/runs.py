"""The steps that every example's `main` takes."""

import random
from typing import Any, TypeVar

import paddle

from common.errors import InputError

Row = TypeVar("Row")


def use_device(name: str) -> None:
    """Select the device. Upstream's default is "gpu", even on a machine that has none."""
    if name == "gpu" and paddle.device.cuda.device_count() == 0:
        name = "cpu"
    paddle.set_device(name)


def split_rows(rows: list[Row], held_out: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Shuffle, and return the rows to train on and those held out."""
    count = max(1, round(len(rows) * held_out))
    if not 0 < held_out < 1 or count >= len(rows):
        raise InputError(f"cannot hold out {held_out:.0%} of {len(rows)} rows and train on the rest")
    shuffled = random.Random(seed).sample(rows, len(rows))
    return shuffled[count:], shuffled[:count]


def train_and_evaluate(trainer: Any) -> None:
    if trainer.args.do_train:
        result = trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
        trainer.save_model()
        report(trainer, "train", result.metrics)
    if trainer.args.do_eval:
        report(trainer, "eval", trainer.evaluate())


def report(trainer: Any, stage: str, metrics: dict[str, float]) -> None:
    trainer.log_metrics(stage, metrics)
    trainer.save_metrics(stage, metrics)
