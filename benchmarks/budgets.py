"""Checks `memory_budget` on a device that holds just the budget. From the repository's root:

    python -m benchmarks.budgets [holds] [fastest] [--first SEED] [--count N] [--first-timed SEED]

`holds` trains seeded random workloads on devices of random sizes. Seeds below 4000 served to develop the margin, so
those that it runs by default did not. `fastest` times the mixes of all levers that fit ten such workloads, and
compares the best with the pick. Seeds below 8000 served to develop the prices.
"""

import gc
import heapq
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
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.device_errors import CachingOff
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
        sizes |= {
            "num_hidden_layers": self.layers,
            "num_attention_heads": 2,
            "max_position_embeddings": max(self.length, 512),
        }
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


JOBS, JOBS_WITHIN, WITHIN = 10, 9, 1.1
ROUNDS = 3
IN_THE_RUNNING = 1.25  # times the least time of a first try
ROOMY = 1 << 30
LONG_ROW = 576  # every fifth seed's job has one, so that blocks may run in chunks
STEADY = {"is_mixed": False, "accumulation": 1, "evaluation": "none", "has_slow_loader": False, "is_traced": False}


class Timing(NamedTuple):
    passes: float  # seconds of this thread
    update: float
    fits: bool


def time_mix(workload, choice, *, is_cached=True, steps=2):
    """Only offloading needs the small device. Any other mix counts as fitting if its tensors do, whatever its gaps."""
    counters, marks, timings = paddle.base.libpaddle, [], []
    caching_off = CachingOff(get_recorder())

    def begin(state, **_):
        if state.global_step and is_cached:
            caching_off.stop()
        counters.device_memory_stat_reset_peak_value("Allocated", 0)
        marks[:] = [time.thread_time()]

    def end(*_, **__):
        fits = counters.device_memory_stat_peak_value("Allocated", 0) <= workload.capacity
        timings.append(Timing(marks[1] - marks[0], time.thread_time() - marks[1], fits))

    gc.collect()
    device.set_device_capacity(ROOMY)
    caching_off.start()  # so that what the first step makes and keeps leaves no gaps
    trainer = workload.trainer(max_steps=1 + steps, **choice)
    events = {"on_step_begin": begin, "on_optimizer_begin": lambda *_, **__: marks.append(time.thread_time())}
    trainer.add_callback(callback(**events, on_step_end=end))
    if choice.offload_activations:
        device.set_device_capacity(workload.capacity)
    try:
        trainer.train()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        paddle.set_grad_enabled(True)
        return Timing(math.inf, 0, fits=False)
    finally:
        caching_off.stop()
    return min(timings[1:])  # the first has checks of its own


def one_step_further(workload, choice):
    """Yield the mixes that differ from this one by the next value of one lever."""
    rows = choice.micro_batch_size
    tokens = rows * workload.length
    ladders = {
        "micro_batch_size": sorted({math.ceil(workload.batch / n) for n in range(1, workload.batch + 1)}, reverse=True),
        "loss_chunk_size": [size for size in (512, 256, 128, 64, 32, 16) if size < 2 * tokens],
        "recompute_layers": range(1, workload.layers + 1),
        "block_chunk_size": [512, 256, 128, 64, 32] if workload.length == LONG_ROW else [],
        "offload_activations": [True],
    }
    if workload.family == "BERT":
        del ladders["loss_chunk_size"], ladders["block_chunk_size"]
    for lever in LEVERS:
        in_use = lever.lightness(choice.get(lever.setting))
        further = [value for value in ladders.get(lever.setting, ()) if lever.lightness(value) > in_use]
        if further:
            yield choice.with_values(**{lever.setting: further[0]})


def time_all(workload, picked):
    """Return the time of the pick and of each rival that fits, as multiples of the plain step's.

    No forecast has a part in finding the rivals. A lever only adds work, so a mix is taken further unless it fits, or
    is already slower than one that does. Those that come close then take turns with the pick.
    """
    gc.freeze()
    plain = Choice(micro_batch_size=workload.batch)
    plain_update = time_mix(workload, plain).update

    def seconds(choice, timing):
        if choice.offload_optimizer_state:
            return timing.passes + max(timing.update - plain_update, 0)
        return timing.passes

    def time_pick():
        return seconds(picked.choice, time_mix(workload, picked.choice, is_cached=picked.is_cached))

    best, fitting, seen = time_pick(), {}, {plain}
    queue = [(0, 0, plain)]
    if picked.offload_optimizer_state:  # which is a last resort, and so no rival of the other levers
        queue.append((0, -1, plain.with_values(offload_optimizer_state=True)))
    while queue and queue[0][0] < best:
        choice = heapq.heappop(queue)[-1]
        timing = time_mix(workload, choice, steps=1 + bool(choice.offload_activations))
        taken = seconds(choice, timing)
        if timing.fits:
            fitting[choice], best = taken, min(best, taken)
        elif not choice.offload_activations:
            for further in set(one_step_further(workload, choice)) - seen:
                seen.add(further)
                heapq.heappush(queue, (taken, len(seen), further))
    finalists = sorted((each for each in fitting if fitting[each] <= IN_THE_RUNNING * best), key=fitting.get)[:4]
    rounds = []
    for _ in range(ROUNDS):
        timings = {choice: time_mix(workload, choice) for choice in (plain, *finalists)}
        rounds.append({choice: seconds(choice, timing) for choice, timing in timings.items()} | {None: time_pick()})
    least = {choice: min(each[choice] for each in rounds) for choice in rounds[0]}
    plain_time = least.pop(plain)
    return least.pop(None) / plain_time, {choice: taken / plain_time for choice, taken in least.items()}, len(seen)


def jobs_that_need_a_lever(run, first_seed):
    """Yield each with its pick, which has finished a run on the small device."""
    for seed in itertools.count(first_seed):
        workload = replace(Workload.draw(seed), only_rows=False, **STEADY)
        if seed % 5 == 0:
            workload = replace(workload, batch=1, length=LONG_ROW)
        if not run(time_mix, workload, Choice(), steps=1).fits:
            yield seed, workload, run(train_on_budget, workload)


def fastest(run, options):
    print(f"\nThe pick against the mixes that fit, in times of the plain step. Target: {JOBS_WITHIN} within 10%.")
    within = 0
    for seed, workload, outcome in itertools.islice(jobs_that_need_a_lever(run, options.first_timed), JOBS):
        print(f"  {seed} {workload} on {format_bytes(workload.capacity)}")
        if isinstance(outcome, str) or not (outcome.has_finished and outcome.fit):
            print(f"       NO PICK THAT FINISHED: {outcome}")
            continue
        fit = outcome.fit
        taken, rivals, count = run(time_all, workload, fit)
        best = min(rivals, key=rivals.get, default=fit.choice)
        behind = taken / min(rivals.get(best, taken), taken)
        within += behind <= WITHIN
        cache = "" if fit.is_cached else ", no cache"
        print(f"       {behind - 1:+.1%} picked {fit.choice}{cache}: forecast {fit.slowdown:.2f}, measured {taken:.2f}")
        print(f"       fastest of {count}: {best}, {rivals.get(best, taken):.2f}", flush=True)
    print(f"{within} of {JOBS} are within 10%.")
    return within >= JOBS_WITHIN


PARTS = {"holds": holds, "fastest": fastest}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--first", type=int, default=4000, metavar="SEED")
    parser.add_argument("--count", type=int, default=50, metavar="N", help="of workloads that the budget accepts")
    parser.add_argument("--first-timed", type=int, default=8000, metavar="SEED")
    options = parser.parse_args()
    with open_runners([device.NAME]) as runners:
        results = [part(runners[device.NAME], options) for part in options.parts]
    return 0 if all(results) else 1


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import budgets

    sys.exit(budgets.main())
