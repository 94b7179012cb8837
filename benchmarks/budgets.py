"""Checks `memory_budget` on a device that holds just the budget. From the repository's root:

    python -m benchmarks.budgets [holds] [fastest] [--first SEED] [--count N]

`holds` trains seeded random workloads on devices of random sizes. Seeds below 4000 served to develop the margin, so
those that it runs by default did not. `fastest` times every choice that fits, and compares the best with the pick.
"""

import itertools
import logging
import math
import random
import statistics
import sys
import time
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import paddle

from benchmarks.runners import open_runners, parser_of
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.levers.choice import Choice
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.chooser import Fit
from paddle_trainer.planning.planner import Planner
from paddle_trainer.units import KIB, format_bytes
from tests.support import device, models, stack
from tests.support.training import callback

STEPS = 4
PRECISIONS = {
    "float32": {},
    "fp16 O1": {"fp16": True, "fp16_opt_level": "O1"},
    "bf16 O2": {"bf16": True, "fp16_opt_level": "O2"},
    "bf16 O2, master gradients": {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True},
}
LEAST_SHARE = 0.85


@dataclass(frozen=True)
class Workload:
    family: str = "Llama"
    width: int = 32
    layers: int = 2
    words: int = 500
    batch: int = 8
    length: int = 96
    share: float = 0.5  # of the plain step's activations that the device has room for, by a rough count
    is_mixed: bool = False
    precision: str = "float32"
    accumulation: int = 1
    evaluation: str = "none"  # or "loss", "argmax", "logits"
    has_slow_loader: bool = False  # which puts batches on the device in the middle of a pass
    is_traced: bool = False
    only_rows: bool = False  # the user has turned the other levers off

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        words = draw.choice([300, 1000, 4000, 8000])
        tokens, batch = draw.randrange(300, 700 if words > 2000 else 1100), draw.choice([1, 2, 4, 8, 12, 16, 24])
        return cls(
            family=draw.choice(["Llama", "Llama", "Qwen2", "GPT", "LoRA", "BERT"]),
            width=draw.choice([16, 32] if words > 2000 else [32, 48, 64]),
            layers=draw.choice([2, 3]),
            words=words,
            batch=batch,
            length=min(max(tokens // batch, 40), 320),
            share=draw.uniform(0.25, 1.1),
            is_mixed=draw.random() < 0.6,
            precision=draw.choice(["float32", "float32", *PRECISIONS]),
            accumulation=draw.choice([1, 1, 1, 2]),
            evaluation=draw.choice(["none", "none", "loss", "loss", "argmax", "logits"]),
            has_slow_loader=draw.random() < 0.5,
            is_traced=draw.random() < 0.25,
            only_rows=batch > 2 and draw.random() < 0.3,
        )

    @property
    def capacity(self):
        has_head = self.family != "BERT"
        weights = self.width * (self.words * (1 + has_head) + 12 * self.width * self.layers + 512)
        per_token = self.layers * (30 * self.width + 6 * self.length) + 2.5 * self.words * has_head
        size = (
            4 * weights * (1.5 if self.family == "LoRA" else 5.5)
            + self.share * 4 * per_token * self.batch * self.length
        )
        return math.ceil(size / KIB) * KIB

    def __str__(self):
        notes = [self.precision, f"evaluation of {self.evaluation}"][: 1 + (self.evaluation != "none")]
        notes += [name for name, value in asdict(self).items() if value is True]
        return f"{self.family} {self.batch} x {self.length}, {self.words} words, {', '.join(notes)}"

    def model(self):
        sizes = {"vocab_size": self.words, "hidden_size": self.width, "intermediate_size": 3 * self.width}
        sizes |= {"num_hidden_layers": self.layers, "num_attention_heads": 2, "max_position_embeddings": 512}
        library = stack.upstream("transformers")
        return {
            "BERT": lambda: models.bert(dropout=0.1, **sizes),
            "GPT": lambda: models.gpt(dropout=0.1, **sizes),
            "Llama": lambda: models.llama(**sizes),
            "LoRA": lambda: models.llama(lora=True, **sizes),
            "Qwen2": lambda: library.Qwen2ForCausalLM(library.Qwen2Config(num_key_value_heads=1, **sizes)),
        }[self.family]()

    def rows(self, count, seed):
        make = models.classification_rows if self.family == "BERT" else models.causal_rows
        return make(count, self.length, shortest=self.length // 4 * self.is_mixed, vocabulary=self.words, seed=seed)

    def trainer(self, **arguments):
        logging.getLogger("paddle_trainer").setLevel("ERROR")
        delays, extras = random.Random(0), {}

        def collate(rows):
            time.sleep(delays.uniform(0, 0.04) * (self.has_slow_loader and trainer.is_in_train))
            return models.collate(rows)

        defaults = {"max_steps": STEPS, "gradient_accumulation_steps": self.accumulation} | PRECISIONS[self.precision]
        defaults |= {"per_device_train_batch_size": self.batch, "per_device_eval_batch_size": math.ceil(self.batch / 4)}
        defaults |= {"skip_memory_metrics": not self.is_traced}
        if self.only_rows:
            defaults |= {"loss_chunk_size": 0, "recompute_layers": 0}
        if self.evaluation != "none":
            defaults |= {"evaluation_strategy": "steps", "eval_steps": 2}
            extras["eval_dataset"] = self.rows(3 * math.ceil(self.batch / 4), seed=1)
        if self.evaluation in ("argmax", "logits"):
            extras["compute_metrics"] = lambda _: {}
        if self.evaluation == "argmax":
            extras["preprocess_logits_for_metrics"] = lambda logits, _: logits.astype("float32").argmax(-1)
        trainer = stack.Trainer(
            model=self.model(),
            args=stack.arguments("output", **defaults | arguments),
            train_dataset=self.rows(STEPS * self.accumulation * self.batch, seed=0),
            data_collator=collate,
            **extras,
        )
        return trainer


def finishes(workload, **arguments):
    trainer = workload.trainer(**arguments)
    paddle.device.empty_cache()
    device.set_device_capacity(workload.capacity)
    try:
        trainer.train()
    except Exception as error:
        if isinstance(error, PlanningError) or not is_out_of_memory(error):
            raise
        if "the predictions so far" in str(error):  # no setting shrinks the logits that evaluation must return
            raise PlanningError(str(error).rpartition("\n")[2]) from error
        return False
    return True


class Outcome(NamedTuple):
    has_finished: bool
    fit: Fit | None  # None if there was no forecast, or nothing fitted by it
    most_rows: int  # whose tensors alone would fit, with the same other levers


def train_on_budget(workload, choice=None):
    """`choice` overrules the budget's, but gets its cache. A refusal gives its text."""
    made, choose = [], Planner.fit

    def fit(planner, limit):
        found = choose(planner, limit)
        if choice is not None:
            found = replace(found, choice=choice)
        peaks = (planner.forecast.peak(found.choice.with_values(micro_batch_size=n + 1)) for n in range(workload.batch))
        made.append((found, sum(peak <= limit for peak in peaks)))
        return found

    Planner.fit = fit
    try:
        return Outcome(finishes(workload, memory_budget="100%"), *(made or [(None, 0)])[0])
    except PlanningError as refusal:
        return str(refusal)


def share_of_rows(run, workload, outcome):
    """Of the most that finish with the same other levers, under a budget's cache or with none."""
    choice = outcome.fit.choice
    for size in range(outcome.most_rows, choice.micro_batch_size, -1):
        larger = choice.with_values(micro_batch_size=size)
        if run(finishes, workload, **larger) or run(train_on_budget, workload, larger).has_finished:
            return choice.micro_batch_size / size
    return 1.0


def holds(run, options):
    print(f"\nA budget of the whole device. Target: never out of memory, and {LEAST_SHARE:.0%} of the rows that fit.")
    failures, refusals, unplanned, shares, uses = 0, 0, 0, [], []
    for seed in itertools.count(options.first):
        if len(uses) + failures + unplanned == options.count:
            break
        workload = Workload.draw(seed)
        outcome = run(train_on_budget, workload)
        if isinstance(outcome, str):
            refusals, text = refusals + 1, f"refused: {outcome[:200]}"
        elif not outcome.has_finished:
            failures, text = failures + 1, f"OUT OF MEMORY: {outcome.fit}"
        elif not outcome.fit:
            unplanned, text = unplanned + 1, "finished with no pick"
        else:
            fit = outcome.fit
            uses.append(fit.peak / (fit.peak + fit.margin))
            text = f"{fit.choice}. Tensors are {uses[-1]:.0%} of peak and margin."
            if fit.micro_batch_size < workload.batch:
                shares.append(share_of_rows(run, workload, outcome))
                text += f" It has {shares[-1]:.0%} of the rows that fit."
        print(f"  {seed} {workload} on {format_bytes(workload.capacity)}\n       {text}", flush=True)
    print(f"{options.count} accepted, {failures} of them failed and {unplanned} had no pick; {refusals} refused.")
    for name, values in (("Share of the rows that fit", shares), ("Tensors' share of peak and margin", uses)):
        if values:
            below = f"{sum(value < LEAST_SHARE for value in values)} of {len(values)} below {LEAST_SHARE:.0%}"
            print(f"{name}: least {min(values):.0%}, median {statistics.median(values):.0%}, {below}.")
    return not failures and min(shares, default=1) >= LEAST_SHARE


TIMED = (
    Workload(width=48, layers=3, words=300, batch=4, length=96, share=0.45),
    Workload(width=16, layers=2, words=4000, batch=4, length=96, share=0.4),
    Workload(width=32, layers=3, words=2000, batch=1, length=256, share=0.5),
    Workload(family="BERT", width=48, layers=3, batch=8, length=48, share=0.3),
    Workload(family="GPT", width=32, layers=2, words=2000, batch=2, length=160, share=0.35),
)
ROUNDS = 3
IN_THE_RUNNING = 1.4  # times the least time of a first try


def pick(workload):
    device.set_device_capacity(workload.capacity)
    return workload.trainer().plan_memory().fit("100%")


def time_all(workload, picked):
    """Each choice whose tensors fit the device, with the least CPU time of its forward and backward.

    That leaves no room for gaps, so it takes in every choice that could fit. They take turns in one process.
    """
    counters = paddle.base.libpaddle
    first = workload.trainer(max_steps=1)
    first.train()  # which makes the gradients and the optimizer's state

    def measure(choice):
        """Inside `train`: elsewhere a step cannot be redone, so its micro-batches take an extra forward pass."""
        started, steps = [], []

        def begin(*_, **__):
            counters.device_memory_stat_reset_peak_value("Allocated", 0)
            started.append(time.thread_time())

        def end(*_, **__):
            steps.append((time.thread_time() - started[-1], counters.device_memory_stat_peak_value("Allocated", 0)))

        stack.Trainer(
            model=first.model,
            args=stack.arguments("output", per_device_train_batch_size=workload.batch, **choice),
            train_dataset=first.train_dataset,
            data_collator=models.collate,
            optimizers=(first.optimizer, first.lr_scheduler),
            callbacks=[callback(on_step_begin=begin, on_optimizer_begin=end)],
        ).train()
        return min(steps[1:])  # the first has checks of its own

    sizes = sorted({math.ceil(workload.batch / parts) for parts in range(1, workload.batch + 1)}, reverse=True)
    chunks = [None] if workload.family == "BERT" else [None, 16, 32, 64, 128, 256, 512]
    plain, seconds = Choice(micro_batch_size=workload.batch), {}
    for size, chunk in itertools.product(sizes, chunks):
        if chunk and chunk >= 2 * size * workload.length:  # the one before it held all tokens already
            continue
        for count in range(workload.layers + 1):
            choice = Choice(micro_batch_size=size, loss_chunk_size=chunk, recompute_layers=count)
            taken, peak = measure(choice)
            if peak <= workload.capacity:
                seconds[choice] = taken
                break  # to recompute more only adds work
    close = [choice for choice, taken in seconds.items() if taken <= IN_THE_RUNNING * min(seconds.values())]
    finalists = dict.fromkeys((plain, picked, *close))
    rounds = [{choice: measure(choice)[0] for choice in finalists} for _ in range(ROUNDS)]
    least = {choice: min(each[choice] for each in rounds) for choice in finalists}
    return {choice: least.get(choice, seconds.get(choice)) / least[plain] for choice in (picked, *seconds)}


def fastest(run, _options):
    print("\nThe pick against every choice that fits, in times of the plain step. Target: within 10% of the fastest.")
    worst = 0
    for workload in TIMED:
        fit = run(pick, workload)
        times = run(time_all, workload, fit.choice)
        best = min(times, key=times.get)
        worst = max(worst, times[fit.choice] / times[best] - 1)
        print(f"  {workload} on {format_bytes(workload.capacity)}: {times[fit.choice] / times[best] - 1:+.1%}")
        print(f"       picked {fit.choice}: forecast {fit.slowdown:.2f}, measured {times[fit.choice]:.2f}")
        print(f"       fastest of {len(times)}: {best}, {times[best]:.2f}", flush=True)
    return worst <= 0.1


PARTS = {"holds": holds, "fastest": fastest}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--first", type=int, default=4000, metavar="SEED")
    parser.add_argument("--count", type=int, default=50, metavar="N", help="of workloads that the budget accepts")
    options = parser.parse_args()
    with open_runners([device.NAME]) as runners:
        results = [part(runners[device.NAME], options) for part in options.parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import budgets

    sys.exit(budgets.main())
