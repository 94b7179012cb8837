"""Compares forecasts with real runs. From the repository's root:

    python -m benchmarks.forecast [accuracy] [evaluation] [budget] [margin] [time] [estimate]

With no names it runs all but `estimate`, which fetches two configurations from huggingface.co and needs 8 GiB. Every
run has a fresh process, and the real peaks are Paddle's own counter under upstream's Trainer.
"""

import argparse
import contextlib
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import paddle

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.host.resident import lifetime_peak_bytes
from paddle_trainer.units import MIB, format_bytes
from tests.planning.common import counted_peak, rows_of_each_pass
from tests.support import device, models, stack
from tests.support.isolation import ForkServer
from tests.support.training import callback

# The largest probe is 4 x 32.
BATCH, LENGTH = 32, 128
VOCABULARY = 1000
CASES = ("BERT", "ERNIE", "GPT", "Llama", "Qwen2", "T5", "Llama, recompute", "Llama, LoRA", "Llama, LoRA, recompute")
BUDGET_CASES = ("Llama", "Llama, recompute", "Llama, mixed lengths", "BERT")
BUDGETS = (24 * MIB, 36 * MIB, 50 * MIB)
PRETRAINED = ("HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased")
TIMEOUT_SECONDS = 1800


def build(case, width=64, layers=2):
    library, family = stack.upstream("transformers"), case.partition(",")[0]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": 4 * width}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 4}
    if family == "T5":
        sizes = {"d_model": width, "d_kv": width // 4, "d_ff": 4 * width, "num_layers": layers, "num_heads": 4}
        config = library.T5Config(vocab_size=VOCABULARY, bos_token_id=0, decoder_start_token_id=0, **sizes)
        return library.T5ForConditionalGeneration(config)
    return {
        "BERT": lambda: models.bert(dropout=0.1, **sizes),
        "ERNIE": lambda: library.ErnieForSequenceClassification(library.ErnieConfig(num_labels=3, **sizes)),
        "GPT": lambda: models.gpt(dropout=0.1, **sizes),
        "Llama": lambda: models.llama(lora="LoRA" in case, **sizes),
        "Qwen2": lambda: library.Qwen2ForCausalLM(library.Qwen2Config(num_key_value_heads=2, **sizes)),
    }[family]()


def make_trainer(case, *, ours, model=None, batch=BATCH, length=LENGTH, shortest=None, extras=None, **arguments):
    logging.getLogger("paddle_trainer").setLevel("ERROR")
    rows = models.classification_rows if case.startswith(("BERT", "ERNIE")) else models.causal_rows
    data = rows(6 * batch, length, shortest=shortest, vocabulary=VOCABULARY)
    sizes = {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch}
    arguments = {"max_steps": 3, "recompute": "recompute" in case} | sizes | arguments
    return (stack.Trainer if ours else stack.StockTrainer)(
        model=model or build(case),
        args=(stack.arguments if ours else stack.stock_arguments)("output", **arguments),
        train_dataset=data,
        data_collator=models.collate,
        **({"eval_dataset": data} | extras if extras else {}),
    )


def forecast_peak(case):
    return make_trainer(case, ours=True).plan_memory().peak()


def real_peak(case, **keywords):
    make_trainer(case, ours=False, **keywords).train()
    return counted_peak()


def error(forecast, real):
    return f"{forecast / real - 1:+.2%}"


def accuracy(runners):
    print(f"\nPeak at {BATCH} x {LENGTH}, from probes of at most 4 x 32. Target: within 2%.")
    for case in CASES:
        cells = []
        for name, run in runners.items():
            forecast, real = run(forecast_peak, case), run(real_peak, case)
            cells.append(f"{name} {format_bytes(real):>10} {error(forecast, real)}")
        print(f"  {case:<24}{'    '.join(cells)}", flush=True)


def evaluation_peak(ours, shortest):
    extras = {"compute_metrics": lambda _: {}}
    trainer = make_trainer("Llama", ours=ours, batch=8, shortest=shortest, extras=extras)
    if ours:
        return trainer.plan_memory().evaluation_peak
    trainer.train()
    trainer.evaluate()
    return counted_peak()


def evaluation(runners):
    print("\nEvaluation of Llama with compute_metrics, after training.")
    for label, shortest in (("equal lengths", None), ("mixed lengths", 8)):
        cells = [
            f"{name} {error(run(evaluation_peak, True, shortest), run(evaluation_peak, False, shortest))}"
            for name, run in runners.items()
        ]
        print(f"  {label:<24}{'    '.join(cells)}", flush=True)


def train_within(case, capacity, size=None):
    """The rows of the largest pass, or None if memory ran out. `size` overrules the budget's choice."""
    from paddle_trainer.planning.plan import MemoryPlan

    if size:
        MemoryPlan.largest_batch = lambda *_: size
    device.set_device_capacity(capacity)
    trainer = make_trainer(case, ours=True, batch=64, length=64, memory_budget="100%")
    if "mixed" in case:  # longer with each step, which is the worst order for the allocator
        steps = (models.causal_rows(64, length, shortest=16, vocabulary=VOCABULARY) for length in (32, 48, 64))
        trainer.train_dataset = rows = models.Rows(row for step in steps for row in step.rows)
        trainer._get_train_sampler = lambda: paddle.io.BatchSampler(rows, batch_size=64)
    passes = rows_of_each_pass(trainer)
    try:
        trainer.train()
    except Exception as failure:
        if not is_out_of_memory(failure):
            raise
        return None
    return max(rows for rows, _ in passes)


def budget(runners):
    run = runners[device.NAME]
    print("\nmemory_budget on a device of just that size. Target: never out of memory, at least 85% of the largest.")
    for case in BUDGET_CASES:
        for capacity in BUDGETS:
            chosen = largest = run(train_within, case, capacity)
            while largest and largest < 64 and run(train_within, case, capacity, largest + 1):
                largest += 1
            outcome = f"{chosen} of {largest} rows, {chosen / largest:.0%}" if chosen else "OUT OF MEMORY"
            print(f"  {case:<24}{format_bytes(capacity):>10}  {outcome}", flush=True)


def resident_peak(case, width, shortest):
    trainer = make_trainer(case, ours=True, model=build(case, width), shortest=shortest, max_steps=4)
    plan = trainer.plan_memory()
    trainer.train()
    return plan.peak() + plan.margin(), lifetime_peak_bytes()


def margin(runners):
    print("\nPeak and margin on the CPU, against the resident peak. It should not be below.")
    for case, width, shortest in (("Llama", 64, None), ("BERT", 128, 8), ("Llama, recompute", 128, 8)):
        forecast, real = runners["cpu"](resident_peak, case, width, shortest)
        print(f"  {case:<24}{format_bytes(real):>10} {error(forecast, real)}", flush=True)


def planning_in_steps(case):
    trainer = make_trainer(case, ours=True, model=build(case, width=256, layers=4), max_steps=2)
    started = time.perf_counter()
    trainer.plan_memory()
    planning = time.perf_counter() - started
    ends = []
    trainer.add_callback(callback(on_step_end=lambda *_, **__: ends.append(time.perf_counter())))
    trainer.train()
    return planning, ends[1] - ends[0]


def timing(runners):
    print("\nplan_memory on the CPU, with and without recompute, at width 256 and 4 layers. Target: under 3 steps.")
    for case in ("BERT", "Llama"):
        planning, step = runners["cpu"](planning_in_steps, case)
        print(f"  {case:<24}{planning:.1f} s, {planning / step:.2f} steps", flush=True)


def estimated_peak(config, batch, length):
    from paddle_trainer import cli

    with Path("answer.json").open("w") as answer, contextlib.redirect_stdout(answer):
        cli.main(["estimate", config, "--batch-size", str(batch), "--seq-len", str(length), "--json"])
    answer = json.loads(Path("answer.json").read_text())
    return answer["peak_bytes"], answer["peak_bytes"] + answer["margin_bytes"]


def real_peak_of(config, batch, length):
    library = stack.upstream("transformers")
    model_class = getattr(library, json.loads(Path(config).read_text())["architectures"][0])
    settings = model_class.config_class.from_pretrained(str(Path(config).parent), dtype="float32", use_cache=False)
    return real_peak(
        "Llama", model=model_class(settings), batch=batch, length=length, max_steps=2
    ), lifetime_peak_bytes()


def estimate(runners):
    from huggingface_hub import hf_hub_download

    print("\nestimate at 4 x 128 on the CPU, against training the whole model. Target: within 3%.")
    for name in PRETRAINED:
        config = hf_hub_download(name, "config.json")
        forecast, real = (runners["cpu"](function, config, 4, 128) for function in (estimated_peak, real_peak_of))
        tensors, resident = (f"{format_bytes(r)} {error(f, r)}" for f, r in zip(forecast, real, strict=True))
        print(f"  {name:<40}tensors {tensors}    with the margin, against resident memory {resident}", flush=True)


PARTS = {
    "accuracy": accuracy,
    "evaluation": evaluation,
    "budget": budget,
    "margin": margin,
    "time": timing,
    "estimate": estimate,
}


@contextlib.contextmanager
def open_runners(folder):
    """For each device, a function that calls its argument in a fresh process."""

    def runner(start):
        def run(function, /, *args, **kwargs):
            with Path(os.devnull).open("w") as null, contextlib.redirect_stdout(null), contextlib.redirect_stderr(null):
                return start(function, *args, **kwargs).result(TIMEOUT_SECONDS)

        return run

    with contextlib.ExitStack() as servers:
        runners = {}
        for name, environment in (("cpu", None), (device.NAME, device.build(device.find_compiler(), folder))):
            (folder / name).mkdir()
            server = servers.enter_context(ForkServer(folder / name, name, environment))
            runners[name] = runner(servers.enter_context(server.children(folder)))
        yield runners


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parts = parser.parse_args().parts or [name for name in PARTS if name != "estimate"]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder, open_runners(Path(folder)) as runners:
        for part in parts:
            PARTS[part](runners)


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import forecast

    sys.exit(forecast.main())
