"""The installed stack, whichever it is: PaddleNLP 3, PaddleNLP 2.8 or PaddleFormers.

Importing this module imports no Paddle. These attributes do, on first use, so write `stack.Trainer` inside the
function that runs in the child:

| Attribute                                       | What it is                                            |
|-------------------------------------------------|-------------------------------------------------------|
| `Trainer`, `TrainingArguments`                  | Ours, from `ours()`: `paddle_trainer.nlp` or `.formers` |
| `StockTrainer`, `StockTrainingArguments`        | Upstream's                                            |
| `TrainerCallback`, `PdArgumentParser`           | Upstream's                                            |

`needs_paddlenlp`, `needs_paddlenlp_3` and `needs_peak_reset` are marks that skip a test on the other stacks.
"""

import importlib
import importlib.metadata
import importlib.util
import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.

import pytest


def _major_version(*distributions):
    for name in distributions:
        for found in importlib.metadata.distributions(name=name):
            return int(found.version.partition(".")[0])
    return None


FORMERS = importlib.util.find_spec("paddlenlp") is None
UPSTREAM = "paddleformers" if FORMERS else "paddlenlp"
OLD_PADDLE = _major_version("paddlepaddle", "paddlepaddle-gpu") == 2

needs_paddlenlp = pytest.mark.skipif(FORMERS, reason="needs PaddleNLP")
needs_paddlenlp_3 = pytest.mark.skipif(_major_version("paddlenlp") != 3, reason="needs PaddleNLP 3")
needs_peak_reset = pytest.mark.skipif(OLD_PADDLE, reason="Paddle 2 cannot reset its peak counters")


def upstream(module):
    """A module of the installed upstream package, such as `upstream("transformers")`."""
    return importlib.import_module(f"{UPSTREAM}.{module}")


def ours():
    return importlib.import_module("paddle_trainer.formers" if FORMERS else "paddle_trainer.nlp")


def __getattr__(name):
    if name in ("Trainer", "TrainingArguments"):
        return getattr(ours(), name)
    if name in ("StockTrainer", "StockTrainingArguments", "TrainerCallback", "PdArgumentParser"):
        return getattr(upstream("trainer"), name.removeprefix("Stock"))
    raise AttributeError(name)


def settings(output_dir, **overrides):
    """Keywords for any arguments class: four quiet steps of four rows on the current device, saving nothing."""
    import paddle

    defaults = {
        "output_dir": str(output_dir),
        "device": paddle.get_device().partition(":")[0],
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": ["none"],
        "disable_tqdm": True,
    }
    if FORMERS:
        defaults["amp_master_grad"] = False
        if defaults["device"] == "cpu":
            paddle.device.synchronize = lambda *_: None  # It calls this when it accumulates, and a CPU refuses.
    return defaults | overrides


def arguments(output_dir, **overrides):
    """Our `TrainingArguments` with `settings`. Tracing is off unless you pass `skip_memory_metrics=False`."""
    return ours().TrainingArguments(**settings(output_dir, **overrides))


def stock_arguments(output_dir, **overrides):
    """Upstream's `TrainingArguments` with `settings`."""
    return upstream("trainer").TrainingArguments(**settings(output_dir, **overrides))
