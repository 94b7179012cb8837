"""What a budget adds to the time before the first step. From the repository's root:

    python -m benchmarks.planning_time [tuned] [unseen] [--only TEXT] [--processor]

Each job runs without a budget and then with one, on one thread. The jobs of `tuned` served to make planning quick, and
those of `unseen` did not. It exits with 1 if a budget adds more than 10 s and more than three steps' time.
"""

import contextlib
import logging
import os
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

import paddle

from benchmarks.runners import open_starters, parser_of
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.host.resident import resident_bytes
from paddle_trainer.units import KIB
from tests.support import device, models, stack, tuning
from tests.support.modes import Mode
from tests.support.ranks import run_ranks
from tests.support.training import callback

MOST_SECONDS, MOST_STEPS = 10, 3
STEPS = 3
DEVICE_BYTES = 8 << 30
ROOMY = None


class Stream(paddle.io.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        while True:
            yield from self.rows.rows


@dataclass(frozen=True)
class Job:
    kind: str  # "SFT", "LoRA", "packed", "DPO", "streamed" or "evaluated"
    device: str
    layers: int
    share: float | None  # of what the plain step adds to the memory, that the budget has room for
    width: int = 64
    words: int = 32_000
    batch: int = 4
    length: int = 128
    mode: Mode = Mode()  # noqa: RUF009  it is frozen

    def __str__(self):
        budget = "roomy" if self.share is ROOMY else f"room for {self.share:.0%}"
        model = f"{self.layers} layers of {self.width}, {self.words} words"
        return f"{self.kind} on {self.device} ({self.mode}), {model}, {self.batch} x {self.length}, {budget}"

    def trainer(self, **arguments):
        config = {"vocab_size": self.words, "hidden_size": self.width, "intermediate_size": 3 * self.width}
        config |= {"num_hidden_layers": self.layers, "max_position_embeddings": 2 * self.length}
        arguments |= {"max_steps": STEPS, "per_device_train_batch_size": self.batch, "skip_memory_metrics": True}
        if self.kind == "DPO":
            return tuning.dpo("output", self.mode, length=self.length, config=config, **arguments)
        if self.kind == "packed":
            return tuning.sft(
                "output", self.mode, zero_padding=True, length=self.length // 2, config=config, **arguments
            )
        data = {"train_dataset": models.causal_rows(20_000, self.length, vocabulary=self.words)}
        if self.kind == "streamed":
            data["train_dataset"] = Stream(data["train_dataset"])
        if self.kind == "evaluated":
            data["eval_dataset"] = models.causal_rows(self.batch, self.length, vocabulary=self.words)
            arguments |= {"evaluation_strategy": "steps", "eval_steps": STEPS}
        args = self.mode.arguments("output", **arguments)
        model = self.mode.llama(args, lora=self.kind == "LoRA", **config)
        return stack.Trainer(model=model, args=args, data_collator=models.collate, **data)


TUNED = [
    Job("SFT", "cpu", 32, ROOMY),
    Job("SFT", "cpu", 32, 0.5),
    Job("LoRA", device.NAME, 32, ROOMY),
    Job("SFT", device.NAME, 32, 0.1),
    Job("LoRA", device.NAME, 80, 0.3, batch=1, length=256),
    Job("SFT", device.NAME, 24, 0.1, batch=1, length=640),
    Job("DPO", device.NAME, 24, 0.4, batch=2),
    Job("LoRA", "cpu", 28, 0.3, width=96, words=50_000, batch=2, length=192),
    Job("evaluated", "cpu", 36, 0.6, words=8000, batch=6, length=96),
    Job("streamed", device.NAME, 48, 0.25, words=20_000, batch=3, length=160),
    Job("evaluated", device.NAME, 40, 0.15, width=128, batch=2),
    Job("packed", device.NAME, 28, 0.2, batch=2, length=256),
    Job("DPO", "cpu", 30, 0.5, words=16_000, batch=2, length=192),
    Job("SFT", device.NAME, 61, 0.05, words=4000, batch=2, length=200),
    Job("SFT", device.NAME, 5, 0.2, width=256, words=100_000),
    Job("LoRA", device.NAME, 36, 0.2, batch=1, length=1024),
    Job("SFT", device.NAME, 32, 0.3, mode=Mode(precision="bf16-O2")),
    Job("SFT", device.NAME, 28, 0.3, mode=Mode("tensor")),
    Job("SFT", device.NAME, 28, 0.3, mode=Mode("stage2")),
]
UNSEEN = [
    Job("SFT", "cpu", 24, 0.4, width=128, words=24_000, batch=3, length=144),
    Job("LoRA", "cpu", 42, 0.2, words=60_000, batch=2, length=224),
    Job("packed", "cpu", 18, 0.45, width=96, batch=3, length=192),
    Job("streamed", device.NAME, 26, 0.5, width=96, words=12_000, batch=5, length=112),
    Job("evaluated", device.NAME, 30, 0.35, words=48_000, batch=3),
    Job("DPO", device.NAME, 36, 0.25, words=20_000, batch=3, length=160),
    Job("LoRA", device.NAME, 46, 0.12, width=96, words=10_000, batch=2, length=320),
    Job("SFT", device.NAME, 12, 0.3, width=384, words=16_000, batch=2, length=256),
    Job("LoRA", device.NAME, 28, 0.4, batch=2, length=256, mode=Mode(precision="bf16-O2")),
    Job("SFT", device.NAME, 24, 0.5, batch=3, mode=Mode("stage1")),
]


class Timing(NamedTuple):
    first_step: float  # seconds from the call of `train` to the end of the first step
    step: float  # of a later one
    resting: int  # bytes between steps
    rise: int  # of the tensors in a step
    log: list[str]


def train(job, clock, budget=None):
    if job.device != "cpu":
        device.set_device_capacity(DEVICE_BYTES)
    log = []
    logging.getLogger("paddle_trainer").addFilter(lambda record: log.append(record.getMessage()))
    trainer = job.trainer(memory_budget=budget)
    recorder, ends, resting = get_recorder(), [], []

    def note_step(*_, **__):
        ends.append(clock())
        resting.append((resident_bytes() if job.device == "cpu" else 0, recorder.live_bytes()))

    trainer.add_callback(callback(on_step_end=note_step))
    span = recorder.open()
    start = clock()
    trainer.train()
    span.close()
    return Timing(ends[0] - start, ends[-1] - ends[-2], max(resting[-1]), span.tensors.peak - resting[-1][1], log)


def budget_for(job, plain):
    if job.share is ROOMY:
        return "90%"
    on_top = job.share * plain.rise
    if job.device == "cpu":  # where the margin counts the heap's gaps
        on_top *= 2
    return f"{round((plain.resting + on_top) / KIB)}KiB"


def is_quick(start, job, clock):
    def run(budget=None):
        with open(os.devnull, "w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):  # noqa: PTH123
            return run_ranks(start, train, job, clock, budget, world_size=job.mode.world_size)[0]

    plain = run()
    budgeted = run(budget_for(job, plain))
    added = (budgeted.first_step - budgeted.step) - (plain.first_step - plain.step)
    allowed = max(MOST_SECONDS, MOST_STEPS * plain.step)
    print(f"  {job}\n       {budgeted.log[-1]}")
    print(
        f"       first step after {plain.first_step:.1f} s, and with the budget {budgeted.first_step:.1f} s.", end=" "
    )
    print(f"Steps take {plain.step:.1f} and {budgeted.step:.1f} s. Added: {added:.1f} s, of {allowed:.0f}.", flush=True)
    return added <= allowed


def main():
    parser = parser_of(__doc__, {"tuned": TUNED, "unseen": UNSEEN})
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs whose description has this text")
    parser.add_argument("--processor", action="store_true", help="count the processor's time, where cores are shared")
    options = parser.parse_args()
    clock = time.process_time if options.processor else time.perf_counter
    jobs = [job for part in options.parts for job in part if options.only in str(job)]
    with open_starters() as starters:
        results = [is_quick(starters[job.device], job, clock) for job in jobs]
    print(f"{sum(results)} of {len(results)} are within the target.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import planning_time

    sys.exit(planning_time.main())
