"""Forecast the memory that training a model needs on a card, without loading it."""

import argparse
import contextlib
import functools
import gc
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from paddle_trainer.commands import BAD_INPUT, CommandError
from paddle_trainer.installation import BrokenStackError
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.estimate.config import ConfigError, load, read_config
from paddle_trainer.planning.estimate.job import STAGES, Job, read_arguments
from paddle_trainer.report.screen import Lines, Screen
from paddle_trainer.units import format_bytes, parse_budget

if TYPE_CHECKING:
    from paddle_trainer.planning.estimate.estimate import Answer

_LARGEST_COUNT = 1 << 24
_MOST_CARDS = 1 << 16
_LAYOUT = ("sharding", "tensor_parallel", "pipeline_parallel")


class _Default(str):
    """Unlike the same word when it is typed, it gives way to a file of arguments."""


def _count(text: str, most: int = _LARGEST_COUNT) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}, not {text!r}")
    return int(text)


def _cards(text: str) -> int:
    return _count(text, _MOST_CARDS)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _budget(text: str) -> str:
    try:
        parse_budget(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", type=Path, help="a local config.json, a model's folder, or a JSON of arguments")
    add("--batch-size", metavar="N", type=_count, help="samples in one forward pass on one GPU")
    add("--seq-len", metavar="N", type=_count, help="tokens in a sample")
    add("--budget", type=_budget, help="a GPU's memory, such as 24GiB: say whether it fits, and what does")
    add("--architecture", metavar="CLASS", help="the model's class (default: the one that CONFIG names)")
    add("--device", choices=("gpu", "cpu"), help="to forecast for (default: gpu)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    add = parser.add_argument_group("training").add_argument
    add("--precision", choices=("float32", "bfloat16", "float16"), default=_Default("float32"), help="default: float32")
    add("--amp-level", choices=("O1", "O2"), help="O1 keeps the weights in float32 (default: O2)")
    add("--master-grad", action="store_true", help="keep gradients in float32, as amp_master_grad does")
    add("--flash-attention", action="store_true", help="as use_flash_attention does")
    add("--optimizer", choices=("adamw", "momentum", "sgd"), default="adamw", help="default: adamw")
    add("--lora", metavar="RANK", type=_count, help="train LoRA adapters of this rank")
    add("--lora-targets", metavar="NAME,...", type=_names, help="the linear layers to adapt (default: all)")
    add = parser.add_argument_group("ways to save memory").add_argument
    add(
        "--recompute",
        action="store_true",
        help="recompute each layer's activations in backward (gradient checkpointing)",
    )
    add("--recompute-layers", metavar="N", type=_count, help="recompute only so many layers")
    add("--loss-chunk-size", metavar="N", type=_count, help="tokens whose logits exist at one time")
    add("--micro-batch-size", metavar="N", type=_count, help="run the batch in parts of so many samples")
    add = parser.add_argument_group("layout (with --budget and --cards alone, it lists those that fit)").add_argument
    add("--cards", metavar="N", type=_cards, help="in all (default: as few as the layout takes)")
    add("--sharding", choices=STAGES)
    add("--tensor-parallel", metavar="N", type=_cards)
    add("--pipeline-parallel", metavar="N", type=_cards)
    add("--accumulation", metavar="N", type=_count, help="batches in a step (default: one for each pipeline stage)")


def main(options: argparse.Namespace) -> int:
    """0 for an answer, 1 if it does not fit the budget, and 2 if there is no answer, or only a part of one."""
    try:
        job, finds_layout = _read_job(options)
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(), _progress() as progress:
            warnings.simplefilter("ignore")  # upstream's deprecations are nothing that this user can act on
            progress("Loading Paddle")
            from paddle_trainer.planning.estimate.estimate import estimate

            gc.freeze()  # each full collection would walk all that was just imported
            answer = estimate(job, options.budget, progress, finds_layout=finds_layout)
    except ConfigError as error:
        raise CommandError(f"cannot use {str(options.config)!r}: {error}") from None
    except PlanningError as error:
        raise CommandError(str(error)) from None
    except BrokenStackError as error:  # its remedy has a line of its own
        print("paddle-trainer estimate:", error, file=sys.stderr)
        return BAD_INPUT
    screen = Screen()
    if options.json:
        screen.print_json(answer)
    else:
        _show(screen, job, answer)
    if answer.get("fits") is False:
        return 1
    if answer["missing"]:
        raise CommandError(f"no peak. {answer['why_missing']}")
    return 0 if answer.get("fits", True) else BAD_INPUT


def _read_job(options: argparse.Namespace) -> tuple[Job, bool]:
    """Flags win over a file of arguments. Also says whether a layout is to be found."""
    path = options.config.expanduser()
    flags = ((field.name, getattr(options, field.name, None)) for field in fields(Job) if field.name != "config")
    given: dict[str, Any] = {name: value for name, value in flags if value and not isinstance(value, _Default)}
    values = load(path)
    if "model_name_or_path" in values and not values.keys() & {"architectures", "model_type", "init_class"}:
        file = read_arguments(values, path)
        config, given = read_config(file.model, options.architecture), file.fields | given
        config = replace(config, values=config.values | file.of_the_model, notes=(*config.notes, *file.notes))
    else:
        config = read_config(path, options.architecture)
    for name in ("batch_size", "seq_len"):
        if name not in given:
            raise CommandError(f"--{name.replace('_', '-')} is needed")
    if "lora_targets" in given and "lora" not in given:
        raise CommandError("--lora-targets needs --lora RANK")
    config = replace(config, notes=(*config.notes, *_idle_flags(options, given)))
    stages, has_layout = given.get("pipeline_parallel", 1), any(given.get(name, 1) != 1 for name in _LAYOUT)
    fewest = stages * given.get("tensor_parallel", 1) * given.get("shards", 1)
    job = Job(config=config, **{"cards": fewest, "accumulation": stages} | given)
    return job, bool(options.budget and job.cards > 1 and not has_layout)


def _idle_flags(options: argparse.Namespace, given: dict[str, Any]) -> Iterator[str]:
    if options.amp_level and given.get("precision", "float32") == "float32":
        yield "--amp-level changes nothing in float32."
    if options.accumulation and given.get("pipeline_parallel", 1) == 1 and given.get("sharding") != "stage3":
        yield "--accumulation changes the peak only in a pipeline and under sharding stage3."
    if given.get("micro_batch_size", 0) >= given["batch_size"]:
        yield "micro_batch_size changes nothing: it holds the whole batch."
    if given.get("recompute") and given.get("recompute_layers"):
        yield "recompute_layers changes nothing: recompute takes every layer."


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], object]]:
    """A spinner on a terminal, and otherwise one line for each kind of step."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield functools.cache(lambda doing: print(doing, file=sys.stderr, flush=True))
        return
    with console.status("") as status:
        yield status.update


def _show(screen: Screen, job: Job, answer: "Answer") -> None:
    def paragraphs(*texts: str) -> Lines:
        return [line for text in texts for line in screen.paragraph("", text, 0, most_lines=12)]

    settings = [f"batch size {job.batch_size}", f"length {job.seq_len}"]
    settings += [f"{job.precision} {job.amp_level}" if job.is_half else job.precision, job.optimizer]
    settings += [f"LoRA of rank {job.lora}"] if job.lora else []
    device = answer["device"].upper()
    place = f"one {device}" if job.cards == 1 else f"the fullest of {job.cards} {device}s"
    screen.print(
        [
            f"{answer['architecture']}: {answer['parameters']:,} parameters in {answer['layers']} layers",
            f"On {place}, with {', '.join(settings)}",
            json.dumps(answer["arguments"]),
        ],
        screen.table("<16 >12 <2 <1", _rows(answer)),
        paragraphs(*_method(answer), *answer["notes"]),
        _offers("Layouts that fit, simplest first:", answer.get("layouts", [])),
        paragraphs(*_verdict(answer)),
        _offers("It fits with these arguments of paddle_trainer's:", [answer["fit"]] if answer.get("fit") else []),
    )


def _rows(answer: "Answer") -> list[tuple[str, str, str, str]]:
    marks = dict.fromkeys(answer["calculated"], "calculated") | dict.fromkeys(answer["upper_bounds"], "an upper bound")
    rows = [(f"  {name}", size, marks.get(name, "measured on twins")) for name, size in answer["breakdown"].items()]
    if answer["missing"]:
        rows += [("At least", sum(answer["breakdown"].values()), f"without {', '.join(answer['missing'])}")]
    else:
        peak, margin = answer["peak_bytes"], answer["margin_bytes"]
        rows += [("Peak of tensors", peak, "an upper bound" if answer["upper_bounds"] else "")]
        rows += [("Margin", margin, ""), ("In all", peak + margin, "")]
    return [(name, format_bytes(size), "", mark) for name, size, mark in rows]


def _method(answer: "Answer") -> Iterator[str]:
    if measured := answer["measured"]:
        yield (
            f"Measured on narrow twins with {' and '.join(map(str, measured['layers']))} layers. Their formulas "
            f"missed a twin that they had not seen by {measured['error']:.2%}. The margin is {answer['margin']}."
        )
        if answer["cards"] > 1:
            yield "What the layout adds to activations, temporaries and other is calculated."
    if worst := answer.get("worst_routing_peak_bytes"):
        yield f"Tokens are spread evenly over the experts. If all take the same, the peak is {format_bytes(worst)}."


def _offers(title: str, offers: list["Answer"]) -> list[str]:
    lines = [
        f"{format_bytes(each['peak_bytes'] + each['margin_bytes']):>12}  {json.dumps(each['arguments'])}"
        for each in offers
    ]
    return [title, *lines] if lines else []


def _may_flash(answer: "Answer") -> bool:
    is_on_a_card_in_half = answer["device"] == "gpu" and answer["precision"] != "float32"
    return is_on_a_card_in_half and "use_flash_attention" not in answer["arguments"]


def _verdict(answer: "Answer") -> Iterator[str]:
    if "fits" not in answer:
        return
    budget, largest = format_bytes(answer["budget_bytes"]), answer["largest_batch_size"]
    if answer["fits"] is None:
        yield f"It may or may not fit in {budget}: the weights and their state do, and the rest is not known exactly."
        return
    if answer.get("layouts") == [] and not answer["missing"]:
        yield "No layout fits, with or without recompute. The one above has the least weights and state on a GPU."
    if not answer["fits"] and not answer["missing"] and answer["peak_bytes"] <= answer["budget_bytes"]:
        yield "The tensors alone would fit, so the margin decides."
    if not answer["fits"] and _may_flash(answer):
        yield "Attention keeps its matrix of scores here. If you train with use_flash_attention, add --flash-attention."
    if not (answer["fits"] or answer.get("fit") or "layouts" in answer) and answer["cards"] > 1:
        yield "Leave the layout out to list those that fit."
    most = f"The largest batch size that does is {'at least ' * bool(answer['upper_bounds'])}{largest}."
    most = most if largest else "" if answer.get("fit") else "Not even one sample does."
    as_it_is = " as it is" if answer.get("fit") else ""
    yield f"It {'fits' if answer['fits'] else 'does not fit'} in {budget}{as_it_is}. {most}"
