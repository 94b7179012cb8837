"""Forecast the memory that training a model needs, without loading it."""

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict
from rich.console import Console
from rich.progress import Progress

from paddle_trainer.analysis.wording import printable
from paddle_trainer.commands._output import BAD_INPUT
from paddle_trainer.estimation.config import ConfigError, ModelConfig, read_config
from paddle_trainer.installation import BrokenStackError
from paddle_trainer.sizes import parse_budget
from paddle_trainer.units import format_bytes

if TYPE_CHECKING:
    from paddle_trainer.estimation.shallow import Estimate, Job

_LARGEST_COUNT = 1 << 24


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _LARGEST_COUNT):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_LARGEST_COUNT}, not {text!r}")
    return int(text)


def _budget(text: str) -> str:
    try:
        parse_budget(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", type=Path, help="a local config.json, or a model's folder")
    add("--batch-size", metavar="N", type=_count, required=True, help="rows in one forward pass")
    add("--seq-len", metavar="N", type=_count, required=True, help="tokens in a row")
    add("--recompute", action="store_true", help="recompute each layer's activations in backward")
    add("--lora", metavar="RANK", type=_count, help="train LoRA adapters of this rank")
    add("--lora-targets", metavar="NAME,...", help="the linear layers to adapt, such as q_proj,v_proj (default: all)")
    add("--optimizer", choices=("adamw", "momentum", "sgd"), default="adamw")
    add("--precision", choices=("float32", "bfloat16", "float16"), default="float32", help="of the weights")
    add("--budget", type=_budget, help="such as 24GiB: say whether it fits, and the largest batch that does")
    add("--architecture", metavar="CLASS", help="the model's class (default: the one that CONFIG names)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def main(options: argparse.Namespace) -> int:
    """0 for an answer, 1 if it does not fit the budget, and 2 if there is no answer."""
    if options.lora_targets and not options.lora:
        return _refuse("--lora-targets needs --lora RANK")
    try:
        config = read_config(options.config.expanduser(), options.architecture)
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(), _progress() as progress:
            warnings.simplefilter("ignore")  # upstream's deprecations are nothing that this user can act on
            answer = _answer(config, options, progress)
    except ConfigError as error:
        return _refuse(f"cannot use {str(options.config)!r}: {error}")
    except (BrokenStackError, RuntimeError) as error:  # PlanningError, which cannot be imported without Paddle
        return _refuse(str(error))
    print(json.dumps(answer, indent=2) if options.json else _as_text(answer))
    return int(answer.get("fits") is False)


def _refuse(message: str) -> int:
    """A broken stack's remedy has a line of its own, which `refuse` would spell out."""
    print("paddle-trainer estimate:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return BAD_INPUT


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, float], object]]:
    """A bar on a terminal, and otherwise a line for each step."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda doing, share: print(f"{share:4.0%} {doing}", file=sys.stderr, flush=True)
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, share: bar.update(task, description=doing, completed=share)


def _answer(config: ModelConfig, options: argparse.Namespace, progress: Callable[[str, float], object]) -> Any:
    progress("Loading Paddle", 0)
    from paddle_trainer.estimation import upstream
    from paddle_trainer.estimation.shallow import Job, estimate

    upstream.quieten()
    job = Job(
        config,
        options.batch_size,
        options.seq_len,
        recompute=options.recompute,
        lora_rank=options.lora,
        lora_targets=[name.strip() for name in (options.lora_targets or "").split(",") if name.strip()],
        optimizer=options.optimizer,
        half_precision=options.precision != "float32",
    )
    return _describe(job, estimate(job, progress), options)


def _describe(job: "Job", estimate: "Estimate", options: argparse.Namespace) -> dict[str, Any]:
    plan, room = estimate.plan, estimate.plan._room
    peak, margin = plan.peak(), plan.margin()
    answer = {
        "architecture": job.config.architecture,
        "layers": job.config.depth,
        "parameters": estimate.parameters,
        **{name: getattr(options, name) for name in ("batch_size", "seq_len", "recompute", "optimizer", "precision")},
        "lora_rank": job.lora_rank,
        "measured": {"device": room.device, "precision": "float32", "layers": job.depths, "error": plan.error},
        "peak_bytes": peak,
        "breakdown": asdict(plan.breakdown()),
        "calculated": ["parameters", "gradients", "optimizer"] if job.half_precision else ["optimizer"],
        "upper_bounds": ["activations", "temporaries"] if job.half_precision else [],
        "margin_bytes": margin,
        "margin": room.describe(margin),
    }
    if options.budget:
        budget = room.resolve(options.budget)
        fits = peak + margin <= budget
        answer |= {"budget_bytes": budget, "fits": fits, "largest_batch_size": plan.largest_batch(budget)}
    return answer


def _as_text(answer: dict[str, Any]) -> str:
    measured = answer["measured"]
    settings = [f"batch size {answer['batch_size']}", f"length {answer['seq_len']}", answer["precision"]]
    settings += [answer["optimizer"], *["recompute"] * answer["recompute"]]
    settings += [f"LoRA of rank {answer['lora_rank']}"] if answer["lora_rank"] else []
    marks = dict.fromkeys(answer["calculated"], "calculated") | dict.fromkeys(answer["upper_bounds"], "as in float32")
    rows = [(f"  {name}", size, marks.get(name, "")) for name, size in answer["breakdown"].items()]
    rows += [("Peak of tensors", answer["peak_bytes"], "an upper bound" if answer["upper_bounds"] else "")]
    rows += [("Margin", answer["margin_bytes"], ""), ("In all", answer["peak_bytes"] + answer["margin_bytes"], "")]
    lines = [
        f"{answer['architecture']}: {answer['parameters']:,} parameters in {answer['layers']} layers",
        f"Training with {', '.join(settings)}",
        "",
        *(f"{name:<16}{format_bytes(size):>12}  {mark}".rstrip() for name, size, mark in rows),
        "",
        f"Measured on {measured['device']} in {measured['precision']}, on copies with "
        f"{' and '.join(map(str, measured['layers']))} layers, and extrapolated. "
        f"It missed its probes by at most {measured['error']:.2%}.",
        f"The margin is {answer['margin']}.",
    ]
    if "fits" in answer:
        largest = answer["largest_batch_size"]
        most = f"The largest batch size that does is {largest}." if largest else "Not even one row does."
        lines.append(
            f"It {'fits' if answer['fits'] else 'does not fit'} in {format_bytes(answer['budget_bytes'])}. {most}"
        )
    return "\n".join(lines)
