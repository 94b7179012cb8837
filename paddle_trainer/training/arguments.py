"""The arguments that this library adds to upstream's."""

from dataclasses import dataclass, field, fields
from typing import Optional

from paddle_trainer.sizes import parse_budget, whole_number


# PdArgumentParser takes `Optional[X]`, but not `X | None`.
@dataclass
class TracingArguments:
    """Mix into any upstream arguments: `@dataclass class Mine(TracingArguments, SFTConfig)`."""

    skip_memory_metrics: bool = field(
        default=True, metadata={"help": "False turns on all tracing: memory metrics, phase times and the trace file."}
    )
    trace_dir: Optional[str] = field(  # noqa: UP045
        default=None, metadata={"help": "Where runs are recorded. Defaults to <output_dir>/trace."}
    )
    trace_layer_step: int = field(
        default=2, metadata={"help": "Which step of this run measures every layer, counting from 1. 0 for none."}
    )
    trace_reset_rss_peak: bool = field(
        default=True,
        metadata={
            "help": "Reset the kernel's high-water mark to get exact process peaks. False samples them instead, and "
            "leaves intact the peak that /usr/bin/time reports."
        },
    )
    micro_batch_size: Optional[int] = field(  # noqa: UP045
        default=None, metadata={"help": "Rows in one forward pass. The batch and its gradient stay the same."}
    )
    auto_micro_batch: bool = field(
        default=False, metadata={"help": "On running out of memory, shrink the micro-batch and redo the step."}
    )
    memory_budget: Optional[str] = field(  # noqa: UP045
        default=None,
        # argparse reads a percent sign in a help text as a format.
        metadata={"help": "Pick the largest micro-batch that fits: 20GiB, 20GB, 512m or a percentage of the memory."},
    )

    def __post_init__(self) -> None:
        if self.memory_budget is not None:
            parse_budget(self.memory_budget, "memory_budget")
        if self.micro_batch_size is not None:
            whole_number("micro_batch_size", self.micro_batch_size)
        whole_number("trace_layer_step", self.trace_layer_step, least=0)
        if upstream := getattr(super(), "__post_init__", None):
            upstream()


_DEFAULTS = {argument.name: argument.default for argument in fields(TracingArguments)}


def tracing_options(args: object) -> TracingArguments:
    """Our part of any arguments, with defaults where they are upstream's own."""
    return TracingArguments(**{name: getattr(args, name, default) for name, default in _DEFAULTS.items()})  # type: ignore[arg-type]
