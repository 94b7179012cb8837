"""A Trainer inside a `MemoryBudget` takes it as its `memory_budget`."""

import contextlib

import paddle
import pytest

from paddle_trainer import MemoryBudget
from paddle_trainer.units import MIB
from tests.budget import loops
from tests.budget.test_memory_budget import assert_identical
from tests.support import device, stack


class Regression(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = loops.deep()

    def forward(self, rows):
        return (self.body(rows.reshape([-1, loops.WIDTH])).square().mean(),)


def collate(rows):
    return {"rows": paddle.stack([row["rows"] for row in rows])}


def train_and_then_loop(output_dir, budget, is_stock, **arguments):
    kind, make_arguments = (stack.StockTrainer, stack.stock_arguments) if is_stock else (stack.Trainer, stack.arguments)
    with MemoryBudget(budget) if budget else contextlib.nullcontext():
        paddle.seed(0)
        model, rows = Regression(), [{"rows": batch} for batch in loops.batches([loops.ROWS // 2] * 4)]
        args = make_arguments(output_dir, max_steps=2, per_device_train_batch_size=2, **arguments)
        kind(model=model, args=args, train_dataset=rows, data_collator=collate).train()
        return loops.learnt(model) + loops.batch_norm_and_dropout(), device.most_taken()


@pytest.mark.parametrize(
    ("budget", "is_stock", "arguments"),
    [
        ("7MiB", False, {}),
        ("7MiB", True, {}),
        ("7MiB", False, {"memory_budget": "1GiB"}),
    ],
    ids=["ours", "upstream's", "ours with a larger one of its own"],
)
def test_it_holds_for_the_trainer_and_for_the_code_after_it(on_device, tmp_path, budget, is_stock, arguments):
    expected, stock_peak = on_device(train_and_then_loop, tmp_path, None, True)
    found, peak = on_device(train_and_then_loop, tmp_path, budget, is_stock, **arguments)
    assert peak <= 7 * MIB < 0.7 * stock_peak
    assert_identical(found, expected)
