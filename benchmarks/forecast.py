"""Compares forecasts with real runs. From the repository's root:

    python -m benchmarks.forecast [accuracy] [evaluation] [margin] [time]

Every run has a fresh process, and the real peaks are Paddle's own counter under upstream's Trainer.
"""

import logging
import sys
import time

from benchmarks.runners import open_runners, parser_of
from paddle_trainer.host.resident import lifetime_peak_bytes
from paddle_trainer.units import format_bytes
from tests.planning.common import counted_peak
from tests.support import models, stack
from tests.support.training import callback

# The largest probe is 4 x 32.
BATCH, LENGTH = 32, 128
VOCABULARY = 1000
CASES = ("BERT", "ERNIE", "GPT", "Llama", "Qwen2", "T5", "Llama, recompute", "Llama, LoRA", "Llama, LoRA, recompute")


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


PARTS = {
    "accuracy": accuracy,
    "evaluation": evaluation,
    "margin": margin,
    "time": timing,
}


def main():
    options = parser_of(__doc__, PARTS).parse_args()
    with open_runners() as runners:
        for part in options.parts:
            part(runners)


if __name__ == "__main__":
    # The children find their functions by module, so these must not be `__main__`'s.
    from benchmarks import forecast

    sys.exit(forecast.main())
