"""The arguments that this library adds to upstream's."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Optional

from paddle_trainer.language import tr
from paddle_trainer.quantities import parse_budget, positive_number, whole_number


# PdArgumentParser takes `Optional[X]`, but not `X | None`.
@dataclass
class TracingArguments:
    """Adds our arguments to any of upstream's: `@dataclass class Mine(TracingArguments, SFTConfig)`."""

    skip_memory_metrics: bool = field(
        default=True,
        metadata={"help": tr("False turns on all tracing: memory metrics, phase times and the trace file.")},
    )
    trace_dir: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": tr("Where runs are recorded. Defaults to <output_dir>/trace.")}
    )
    trace_layer_step: int = field(
        default=2, metadata={"help": tr("Which step of this run measures every layer, counting from 1. 0 for none.")}
    )
    trace_reset_rss_peak: bool = field(
        default=True,
        metadata={
            "help": tr(
                "Reset the kernel's high-water mark to get exact process peaks. False samples them instead, and "
                "leaves intact the peak that /usr/bin/time reports."
            )
        },
    )
    micro_batch_size: Optional[int] = field(  # noqa: UP045
        default=None, metadata={"help": tr("Samples in one forward pass. The batch and its gradient stay the same.")}
    )
    auto_micro_batch: bool = field(
        default=False, metadata={"help": tr("Keep within the device's memory, by whatever means keeps the gradient.")}
    )
    memory_budget: Optional[str] = field(  # noqa: UP045
        default=None,
        # argparse reads a percent sign in a help text as a format.
        metadata={"help": tr("Train in the fastest way that fits: 20GiB, 20GB, 512m or a percentage of the memory.")},
    )
    loss_chunk_size: Optional[int] = field(  # noqa: UP045
        default=None,
        metadata={"help": tr("Tokens whose logits exist at one time. 0 never chunks, even under a budget.")},
    )
    recompute_layers: Optional[int] = field(  # noqa: UP045
        default=None,
        metadata={
            "help": tr("How many of the repeated blocks are recomputed. 0 recomputes none, even under a budget.")
        },
    )
    block_chunk_size: Optional[int] = field(  # noqa: UP045
        default=None,
        metadata={"help": tr("Tokens that go through a block's MLP or attention at one time. 0 forbids a budget to.")},
    )
    offload_activations: Optional[bool] = field(  # noqa: UP045
        default=None,
        metadata={"help": tr("Move saved tensors off the device when it is nearly full. False forbids a budget to.")},
    )
    offload_optimizer_state: Optional[bool] = field(  # noqa: UP045
        default=None,
        metadata={"help": tr("Keep the optimizer's state in host memory. False forbids a budget to.")},
    )
    trace_stall_seconds: Optional[float] = field(  # noqa: UP045
        default=None,
        metadata={"help": tr("How long without progress is a stall. By default the run's own pace tells.")},
    )

    def __post_init__(self) -> None:
        _check(self)
        upstreams_post_init = getattr(super(), "__post_init__", None)
        if upstreams_post_init:
            upstreams_post_init()
        if _holds_only_traces(getattr(self, "output_dir", None)):
            # Scripts refuse a folder that is not empty. Without us it would be, and no trace is ever overwritten.
            self.overwrite_output_dir = True


def _check(args: TracingArguments) -> None:
    seconds = option(args, "trace_stall_seconds")
    if seconds is not None:
        positive_number("trace_stall_seconds", seconds)
    budget = option(args, "memory_budget")
    if budget is not None:
        parse_budget(budget, "memory_budget")
    for name, least in (
        ("micro_batch_size", 1),
        ("loss_chunk_size", 0),
        ("recompute_layers", 0),
        ("block_chunk_size", 0),
    ):
        if option(args, name) is not None:
            whole_number(name, option(args, name), least=least)
    for name in ("offload_activations", "offload_optimizer_state", "auto_micro_batch", "trace_reset_rss_peak"):
        if option(args, name) not in (None, True, False):  # a file's "false", in quotes, would count as True
            raise ValueError(
                tr("{name} must be True, False or None, not {value!r}", name=name, value=option(args, name))
            )
    if not isinstance(option(args, "trace_dir"), str | os.PathLike | None):
        raise ValueError(tr("trace_dir must be a path, not {value!r}", value=option(args, "trace_dir")))
    whole_number("trace_layer_step", option(args, "trace_layer_step"), least=0)


def _holds_only_traces(output_dir: str | None) -> bool:
    """Tell whether a folder has nothing else but `runs`, where upstream's loggers write and which its scripts allow."""
    if not output_dir:
        return False
    names = {path.name for path in Path(output_dir).glob("*")} - {"runs"}
    return names == {"trace"} and any(Path(output_dir, "trace").glob("*.rank*.jsonl"))


_DEFAULTS = {argument.name: argument.default for argument in fields(TracingArguments)}


def scripts_names(args: object) -> frozenset[str]:
    """Return those of our names that mean something else to a script under `paddle-trainer run`."""
    return frozenset(getattr(args, "_scripts_names", ()))


@dataclass
class OuterSettings:
    """What the open `MemoryBudget`s ask for. A trainer takes it where its own arguments say nothing."""

    budgets: list[str] = field(default_factory=list)  # the innermost last. All of them hold.
    recompute_layers: int | None = None

    def as_arguments(self) -> dict[str, object]:
        if not self.budgets:
            return {}
        return {"memory_budget": self.budgets[-1], "recompute_layers": self.recompute_layers}


outer_settings = OuterSettings()


def option(args: object, name: str) -> Any:
    """Read one of our arguments from any class of arguments. It is at its default where they lack it."""
    value = _DEFAULTS.get(name)
    if name not in getattr(args, "_scripts_names", ()):
        value = getattr(args, name, value)
    if value is None:
        return outer_settings.as_arguments().get(name)
    return value


def is_any_set(args: object, names: Iterable[str]) -> bool:
    """Tell whether one of these arguments of ours is on. It is quick where none is, since each step asks."""
    for name in names:  # noqa: SIM110  A generator takes twice as long.
        if (getattr(args, name, None) or outer_settings.budgets) and option(args, name):
            return True
    return False


def adapting_setting(args: object) -> str | None:
    """Return the argument that lets the levers be chosen for the user, if one is set."""
    if option(args, "memory_budget") is not None:
        return "memory_budget"
    if option(args, "auto_micro_batch"):
        return "auto_micro_batch"
    return None


def tracing_options(args: object) -> TracingArguments:
    """Read all of our arguments, and check them."""
    return TracingArguments(**{name: option(args, name) for name in _DEFAULTS})
