"""Forecast the memory that training a model needs on a GPU, without loading it."""

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Console

from paddle_trainer.commands import BAD_INPUT, CommandError
from paddle_trainer.installation import BrokenStackError
from paddle_trainer.levers.choice import MOVING, Choice
from paddle_trainer.log import FeatureOffError
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.estimate.arguments_file import read_arguments
from paddle_trainer.planning.estimate.config import read_config
from paddle_trainer.planning.estimate.files import ConfigError, load
from paddle_trainer.planning.estimate.job import STAGES, Job, forecast_levers
from paddle_trainer.report.screen import Lines, Screen
from paddle_trainer.units import format_bytes, parse_budget

_Answer = dict[str, Any]  # as `--json` prints it

_DOES_NOT_FIT = 1
_LARGEST_COUNT = 1 << 24
_MOST_GPUS = 1 << 16
_OFFLOADED = {"optimizer": "optimizer state", "activations": "activations, roughly"}
_BESIDE_THE_DECODER = {"multi_token_parameters": "multi-token layers", "vision_parameters": "the vision tower"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags. Those that a file of arguments can set have no default here, so that they give way to it."""
    add = parser.add_argument
    add("config", metavar="CONFIG", type=Path, help="a local config.json, a model's folder, or a JSON of arguments")
    add("--batch-size", metavar="N", type=_count, help="samples in one forward pass on one GPU")
    add("--seq-len", metavar="N", type=_count, help="tokens in a sample")
    add("--budget", type=_budget, help="a GPU's memory, such as 24GiB: say whether it fits, and what does")
    add("--architecture", metavar="CLASS", help="the model's class (default: the one that CONFIG names)")
    add("--device", choices=("gpu", "cpu"), help="to forecast for (default: gpu)")
    add("--by-parts", action="store_true", help="measure a decoder put together from its parts, not the model's class")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    add = parser.add_argument_group("training").add_argument
    add("--precision", choices=("float32", "bfloat16", "float16"), help="default: float32")
    add("--amp-level", choices=("O1", "O2"), help="O1 keeps the weights in float32 (default: O2)")
    add("--master-grad", action="store_true", help="keep gradients in float32, as amp_master_grad does")
    add("--flash-attention", action="store_true", help="as use_flash_attention does")
    add("--optimizer", choices=("adamw", "momentum", "sgd"), default="adamw", help="default: adamw")
    add("--lora", metavar="RANK", type=_count, help="train LoRA adapters of this rank")
    add("--lora-targets", metavar="NAME,...", type=_names, help="the linear layers to adapt (default: all)")
    add("--quantization", metavar="NAME", help="of the weights that LoRA freezes, such as nf4 or weight_only_int8")
    add("--dpo", action="store_true", help="train on preferences, with a reference model")
    add = parser.add_argument_group("ways to save memory").add_argument
    add("--recompute", action="store_true", help="upstream's gradient checkpointing, of every layer")
    for lever in forecast_levers():
        add(_flag(lever.setting), metavar="N", type=_count, help=f"as {lever.setting} does")
    for setting in MOVING:
        add(_flag(setting), action="store_true", help=f"as {setting} does")
    add = parser.add_argument_group("layout (with --budget and --cards alone, it lists those that fit)").add_argument
    add("--cards", metavar="N", type=_gpu_count, help="in all (default: as few as the layout takes)")
    add("--sharding", choices=STAGES)
    add("--tensor-parallel", metavar="N", type=_gpu_count)
    add("--pipeline-parallel", metavar="N", type=_gpu_count)
    add("--expert-parallel", metavar="N", type=_gpu_count, help="the GPUs that share each layer's experts out")
    add("--accumulation", metavar="N", type=_count, help="batches in a step (default: one for each pipeline stage)")


def main(options: argparse.Namespace) -> int:
    """Return 0 for an answer, 1 if it does not fit the budget, and 2 if there is no answer, or only a part of one."""
    try:
        job = _read_job(options)
        answer = _estimate(job, options.budget)
    except ConfigError as error:
        raise CommandError(f"cannot use {str(options.config)!r}: {error}") from None
    except (PlanningError, FeatureOffError) as error:
        raise CommandError(str(error)) from None
    except BrokenStackError as error:  # its remedy has a line of its own
        print("paddle-trainer estimate:", error, file=sys.stderr)
        return BAD_INPUT
    screen = Screen()
    if options.json:
        screen.print_json(answer)
    else:
        _show(screen, job, answer)
    fits = answer.get("fits", True)
    if fits is False:
        return _DOES_NOT_FIT
    if answer["missing"]:
        raise CommandError(f"no peak. {answer['why_missing']}")
    if fits is None:
        return BAD_INPUT
    return 0


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _count(text: str, most: int = _LARGEST_COUNT) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}, not {text!r}")
    return int(text)


def _gpu_count(text: str) -> int:
    return _count(text, _MOST_GPUS)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _budget(text: str) -> str:
    try:
        parse_budget(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _read_job(options: argparse.Namespace) -> Job:
    """Read the job from the flags and the file. Flags win over a file of arguments."""
    lever_settings = [*(lever.setting for lever in forecast_levers()), *MOVING]
    names = {*lever_settings, *(field.name for field in dataclasses.fields(Job))} - {"config"}
    settings = {name: value for name, value in vars(options).items() if name in names and value}
    path = options.config.expanduser()
    values = load(path)
    if "model_name_or_path" in values and not values.keys() & {"architectures", "model_type", "init_class"}:
        file = read_arguments(values, path)
        settings = file.settings | settings
        config = read_config(load(file.model), options.architecture)
        config = dataclasses.replace(config, values=config.values | file.of_the_model).with_notes(*file.notes)
    else:
        config = read_config(values, options.architecture)
    for name in ("batch_size", "seq_len"):
        if name not in settings:
            raise CommandError(f"{_flag(name)} is needed")
    if "lora_targets" in settings and "lora" not in settings:
        raise CommandError("--lora-targets needs --lora RANK")
    stages = settings.get("pipeline_parallel", 1)
    settings.setdefault("accumulation", stages)
    in_a_stage = settings.get("tensor_parallel", 1) * settings.get("shards", 1)
    settings.setdefault("cards", stages * math.lcm(in_a_stage, settings.get("expert_parallel", 1)))
    choice = Choice(**{setting: settings.pop(setting, None) for setting in lever_settings})
    job = Job(config=config, choice=choice, **settings)
    return dataclasses.replace(job, config=config.with_notes(*_notes_on_idle_flags(options, job)))


def _notes_on_idle_flags(options: argparse.Namespace, job: Job) -> Iterator[str]:
    if options.amp_level and not job.is_half:
        yield "--amp-level changes nothing in float32."
    if options.accumulation and job.pipeline_parallel == 1 and job.sharding != "stage3":
        yield "--accumulation changes the peak only in a pipeline and under sharding stage3."
    if (job.choice.micro_batch_size or 0) >= job.batch_size:
        yield "micro_batch_size changes nothing: it holds the whole batch."
    if (job.choice.block_chunk_size or 0) >= (job.choice.micro_batch_size or job.batch_size) * job.seq_len:
        yield "block_chunk_size changes nothing: it holds all the tokens."
    if job.choice.offload_optimizer_state and job.upstream_offload:
        yield f"offload_optimizer_state changes nothing beside {job.upstream_offload}."
    if job.recompute and job.choice.recompute_layers:
        yield "recompute_layers changes nothing: recompute takes every layer."


def _estimate(job: Job, budget: str | None) -> _Answer:
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(), _progress() as progress:
        warnings.simplefilter("ignore")  # upstream's deprecations are nothing that this user can act on
        progress("Loading Paddle")
        from paddle_trainer.planning.estimate.answer import estimate

        gc.freeze()  # each full collection would walk all that was just imported
        return estimate(job, budget, progress)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], object]]:
    """Show a spinner on a terminal, and otherwise one line for each kind of step."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield functools.cache(lambda doing: print(doing, file=sys.stderr, flush=True))
        return
    with console.status("") as status:
        yield status.update


def _show(screen: Screen, job: Job, answer: _Answer) -> None:
    def paragraphs(*texts: str) -> Lines:
        return [line for text in texts for line in screen.paragraph("", text, 0, most_lines=12)]

    screen.print(
        _heading(job, answer),
        screen.table("<16 >12 <2 <1", _rows(answer)),
        paragraphs(*_method(answer), *answer["notes"]),
        _offers("Layouts that fit, simplest first:", *answer.get("layouts", ())),
        paragraphs(*_verdict(answer)),
        _offers("It fits with these arguments of paddle_trainer's:", answer.get("fit")),
    )


def _heading(job: Job, answer: _Answer) -> list[str]:
    precision = job.precision
    if job.is_half:
        precision += f" {job.amp_level}"
    settings = [f"batch size {job.batch_size}", f"length {job.seq_len}", precision, job.optimizer]
    if job.lora:
        settings.append(f"LoRA of rank {job.lora}")
    if job.quantization:
        settings.append(f"weights in {job.quantization}")
    if job.dpo:
        settings.append("DPO")
    if job.expert_parallel > 1:
        settings.append(f"experts shared out among {job.expert_parallel}")
    device = answer["device"].upper()
    place = f"one {device}"
    if job.cards > 1:
        place = f"the fullest of {job.cards} {device}s"
    return [
        f"{answer['architecture']}: {answer['parameters']:,} parameters in {answer['layers']} layers",
        *_other_counts(answer),
        f"On {place}, with {', '.join(settings)}",
        json.dumps(answer["arguments"]),
    ]


def _other_counts(answer: _Answer) -> Iterator[str]:
    if answer.get("active_parameters") not in (None, 0, answer["parameters"]):
        yield f"A token uses {answer['active_parameters']:,} of them"
    beside = {name: answer[key] for key, name in _BESIDE_THE_DECODER.items() if answer.get(key)}
    if beside:
        counts = " and ".join(f"{count:,} in {name}" for name, count in beside.items())
        yield f"With {counts}, {answer['parameters'] + sum(beside.values()):,} in all"


def _rows(answer: _Answer) -> list[tuple[str, str, str, str]]:
    sources = dict.fromkeys(answer["breakdown"], "measured on small models")
    sources |= dict.fromkeys(answer["calculated"], "calculated")
    sources |= dict.fromkeys(answer["upper_bounds"], "an upper bound")
    rows = [(f"  {part}", size, sources[part]) for part, size in answer["breakdown"].items()]
    if answer["missing"]:
        rows.append(("At least", sum(answer["breakdown"].values()), f"without {', '.join(answer['missing'])}"))
    else:
        peak, margin = answer["peak_bytes"], answer["margin_bytes"]
        rows.append(("Peak of tensors", peak, "an upper bound" if answer["upper_bounds"] else ""))
        rows.append(("Margin", margin, ""))
        rows.append(("In all", peak + margin, ""))
    for part, size in answer["offloaded"].items():
        rows.append(("Offloaded", size, f"of {_OFFLOADED[part]}"))
    return [(name, format_bytes(size), "", source) for name, size, source in rows]


def _method(answer: _Answer) -> Iterator[str]:
    measured = answer["measured"]
    if measured:
        if answer.get("why_by_parts"):
            yield answer["why_by_parts"]
        models = f"models of {answer['architecture']}"
        if answer.get("method") == "parts":
            models = f"decoders put together from its parts: {', '.join(answer['parts'])}"
        yield (
            f"Measured on small {models}. They had {' and '.join(map(str, measured['layers']))} layers, and their "
            f"formulas missed one that they had not seen by {measured['error']:.2%}. The margin is {answer['margin']}."
        )
        if answer["cards"] > 1:
            yield "What the layout adds to activations, temporaries and other is calculated."
    if "worst_routing_peak_bytes" in answer:
        worst = format_bytes(answer["worst_routing_peak_bytes"])
        yield f"Tokens are spread evenly over the experts. If all take the same, the peak is {worst}."


def _offers(title: str, *offers: _Answer | None) -> list[str]:
    lines = []
    for offer in filter(None, offers):
        needed = format_bytes(offer["peak_bytes"] + offer["margin_bytes"])
        lines.append(f"{needed:>12}  {json.dumps(offer['arguments'])}")
        if offer["offloaded"]:
            lines.append(f"{format_bytes(sum(offer['offloaded'].values())):>12}  more is offloaded")
    if not lines:
        return []
    return [title, *lines]


def _verdict(answer: _Answer) -> Iterator[str]:
    if "fits" not in answer:
        return
    budget = format_bytes(answer["budget_bytes"])
    if answer["fits"] is None:
        yield f"It may or may not fit in {budget}: the weights and their state do, and the rest is not known exactly."
    elif answer["fits"]:
        yield f"It fits in {budget}. {_largest_batch(answer)}"
    else:
        yield from _hints(answer)
        as_it_is = " as it is" if answer.get("fit") else ""
        yield f"It does not fit in {budget}{as_it_is}. {_largest_batch(answer)}"


def _hints(answer: _Answer) -> Iterator[str]:
    """Say more about a job that does not fit."""
    if not answer["missing"]:
        if answer.get("layouts") == []:
            yield "No layout fits, with or without recompute. The one above has the least weights and state on a GPU."
        if answer["peak_bytes"] <= answer["budget_bytes"]:
            yield "The tensors alone would fit, so the margin decides."
    can_flash = answer["device"] == "gpu" and answer["precision"] != "float32"
    if can_flash and "use_flash_attention" not in answer["arguments"]:
        yield "Attention keeps its matrix of scores here. If you train with use_flash_attention, add --flash-attention."
    if answer["cards"] > 1 and not answer.get("fit") and "layouts" not in answer:
        yield "Leave the layout out to list those that fit."


def _largest_batch(answer: _Answer) -> str:
    largest = answer["largest_batch_size"]
    if largest and answer["upper_bounds"]:
        return f"The largest batch size that does is at least {largest}."
    if largest:
        return f"The largest batch size that does is {largest}."
    if answer.get("fit"):
        return ""
    return "Not even one sample does."
