"""How much of the link's time offloading hides behind compute: `python -m benchmarks.overlap`.

The test device's kernels run on the host, and its link is slowed so that a step's copies take about half as long as
its kernels. That shows that copies overlap. It says nothing of a GPU's speed.
"""

import contextlib
import statistics
import time

import paddle

from benchmarks.runners import open_runners
from paddle_trainer import MemoryBudget
from paddle_trainer.compat import link
from paddle_trainer.units import MIB, format_bytes
from tests.budget import loops
from tests.support import device

WIDTH, STEPS, BUDGET, LINK = 256, 7, "48MiB", 400 * MIB


def block_on_each_copy():
    copy = link.CopyStream.copy

    def blocking_copy(*args):
        transfer = copy(*args)
        transfer.wait()
        return transfer

    link.CopyStream.copy = blocking_copy


def train(budget, *, blocks=False):
    device.slow_the_link(LINK)
    if blocks:
        block_on_each_copy()
    model, seconds = loops.deep(24, WIDTH, paddle.nn.LayerNorm), []
    optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters())
    with MemoryBudget(budget) if budget else contextlib.nullcontext():
        for batch in loops.batches([loops.ROWS] * STEPS, WIDTH):
            started = time.perf_counter()
            loops.update(optimizer, model(batch).square().mean())
            paddle.device.synchronize()
            seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[2:]), device.most_taken()


def main():
    with open_runners([device.NAME]) as runners:
        run = runners[device.NAME]
        roomy, peak = run(train, None)
        print(f"With room: {roomy:.2f} s a step, and a peak of {format_bytes(peak)}")
        for name, blocks in (("Each copy blocks", True), ("Copies overlap", False)):
            seconds, peak = run(train, BUDGET, blocks=blocks)
            print(f"{name}: {seconds / roomy:.2f} times as long, and a peak of {format_bytes(peak)}")


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import overlap

    overlap.main()
