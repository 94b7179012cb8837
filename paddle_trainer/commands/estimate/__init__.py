"""Forecast the memory that training a model needs on a GPU, without loading it.

This file has the flags. `question` reads the job from them and from a file, and `printing` shows the answer.
"""

import argparse
import contextlib
import functools
import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console

from paddle_trainer.commands import BAD_INPUT, CommandError
from paddle_trainer.commands.estimate.printing import show
from paddle_trainer.commands.estimate.question import flag_of, read_question
from paddle_trainer.installation import BrokenStackError
from paddle_trainer.language import tr
from paddle_trainer.levers.choice import MOVING
from paddle_trainer.log import FeatureOffError
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import STAGES, Job, forecast_levers
from paddle_trainer.planning.estimate.job_file.meaning import JobFile
from paddle_trainer.quantities import parse_budget
from paddle_trainer.report.screen import Screen

_DOES_NOT_FIT = 1
_LARGEST_COUNT = 1 << 24
_MOST_GPUS = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags. Those that a file of arguments can set have no default here, so that they give way to it."""
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG",
        help=tr("a job's YAML, a name on the hub, a model's folder or config.json, or a JSON of arguments"),
    )
    add("--batch-size", metavar="N", type=_count, help=tr("samples in one forward pass on one GPU"))
    add("--seq-len", metavar="N", type=_count, help=tr("tokens in a sample"))
    add("--budget", type=_budget, help=tr("a GPU's memory, such as 24GiB: say whether it fits, and what does"))
    add("--architecture", metavar="CLASS", help=tr("the model's class (default: the one that CONFIG names)"))
    add("--device", choices=("gpu", "cpu"), help=tr("to forecast for (default: gpu)"))
    add(
        "--by-parts",
        action="store_true",
        help=tr("measure a decoder put together from its parts, not the model's class"),
    )
    add("--json", action="store_true", help=tr("print JSON, with sizes in bytes"))
    add = parser.add_argument_group(tr("training settings")).add_argument
    add("--precision", choices=("float32", "bfloat16", "float16"), help=tr("default: {value}", value="float32"))
    add("--amp-level", choices=("O1", "O2"), help=tr("O1 keeps the weights in float32 (default: O2)"))
    add("--master-grad", action="store_true", help=tr("keep gradients in float32, as amp_master_grad does"))
    add("--flash-attention", action="store_true", help=_as_setting("use_flash_attention"))
    add(
        "--optimizer", choices=("adamw", "momentum", "sgd"), default="adamw", help=tr("default: {value}", value="adamw")
    )
    add("--lora", metavar="RANK", type=_count, help=tr("train LoRA adapters of this rank"))
    add("--lora-targets", metavar="NAME,...", type=_names, help=tr("the linear layers to adapt (default: all)"))
    add("--quantization", metavar="NAME", help=tr("of the weights that LoRA freezes, such as nf4 or weight_only_int8"))
    add("--double-quantization", action="store_true", help=_as_setting("weight_double_quant"))
    add("--dpo", action="store_true", help=tr("train on preferences, with a reference model"))
    add("--reference-free", action="store_true", help=tr("DPO with no reference, as in ORPO and SimPO"))
    add = parser.add_argument_group(tr("ways to save memory")).add_argument
    add("--recompute", action="store_true", help=tr("upstream's gradient checkpointing, of every layer"))
    for lever in forecast_levers():
        add(flag_of(lever.setting), metavar="N", type=_count, help=_as_setting(lever.setting))
    for setting in MOVING:
        add(flag_of(setting), action="store_true", help=_as_setting(setting))
    title = tr("layout (with --budget and --cards alone, it lists those that fit)")
    add = parser.add_argument_group(title).add_argument
    add("--cards", metavar="N", type=_gpu_count, help=tr("in all (default: as few as the layout takes)"))
    add("--sharding", choices=STAGES)
    add("--tensor-parallel", metavar="N", type=_gpu_count)
    add("--sequence-parallel", action="store_true", help=tr("what it saves is left out, so the peak is an upper bound"))
    add("--pipeline-parallel", metavar="N", type=_gpu_count)
    add("--expert-parallel", metavar="N", type=_gpu_count, help=tr("the GPUs that share each layer's experts out"))
    add("--accumulation", metavar="N", type=_count, help=tr("batches in a step (default: one for each pipeline stage)"))


def main(options: argparse.Namespace) -> int:
    """Return 0 for an answer, 1 if it does not fit the budget, and 2 if there is no answer, or only a part of one."""
    try:
        with contextlib.redirect_stdout(sys.stderr):  # some hubs' libraries print
            job, file = read_question(options)
        answer = _estimate(job, file, options.budget)
    except ConfigError as error:
        raise CommandError(tr("cannot use {config!r}: {error}", config=options.config, error=error)) from None
    except (PlanningError, FeatureOffError) as error:
        raise CommandError(str(error)) from None
    except BrokenStackError as error:  # its remedy has a line of its own
        # no message: the name of the command
        print("paddle-trainer estimate:", error, file=sys.stderr)
        return BAD_INPUT
    screen = Screen()
    if options.json:
        screen.print_json(answer)
    else:
        show(screen, job, answer, is_of_a_file=file is not None)
    fits = answer.get("fits", True)
    if fits is False:
        return _DOES_NOT_FIT
    if answer["missing"]:
        raise CommandError(tr("no peak. {why}", why=answer["why_missing"]))
    if fits is None:
        return BAD_INPUT
    return 0


def _as_setting(setting: str) -> str:
    return tr("as {setting} does", setting=setting)


def _count(text: str, most: int = _LARGEST_COUNT) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= most):
        raise argparse.ArgumentTypeError(
            tr("must be a whole number from 1 to {most}, not {text!r}", most=most, text=text)
        )
    return int(text)


def _gpu_count(text: str) -> int:
    return _count(text, _MOST_GPUS)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _budget(text: str) -> str:
    try:
        parse_budget(text, "BUDGET")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _estimate(job: Job, file: JobFile | None, budget: str | None) -> dict[str, Any]:
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(), _progress() as progress:
        warnings.simplefilter("ignore")  # upstream's deprecations are nothing that this user can act on
        progress(tr("Loading Paddle"))
        from paddle_trainer.planning.estimate.answer import estimate
        from paddle_trainer.planning.estimate.job_file.changes import estimate_file

        gc.freeze()  # each full collection would walk all that was just imported
        if file:
            return estimate_file(file, budget, progress)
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
