"""Forecasts a step's memory from a few small probes, and holds training to a budget. Its errors are here."""

import textwrap

from paddle_trainer.language import tr
from paddle_trainer.layout import SHARDING_OFFLOAD, Layout


class PlanningError(RuntimeError):
    """No forecast can be made or trusted, or training cannot fit its budget. The message says why."""


class ProbeTooLargeError(PlanningError):
    """Even a probe ran out of memory."""


def unsupported_mode(layout: Layout) -> str | None:
    """Name what rules a forecast out, in words that follow "with"."""
    if layout.upstream_offload == SHARDING_OFFLOAD:
        return tr("an offloaded optimizer that updates on the host")
    if layout.upstream_offload and layout.sharding_stage >= 2:  # whose wrappers keep state that the switch misses
        return tr("{switch} under sharding stage{stage}", switch=layout.upstream_offload, stage=layout.sharding_stage)
    return layout.planning_refusal


def in_brief(error: BaseException) -> str:
    """Describe an error in one line. Paddle's messages run to pages, with the cause after the C++ traceback."""
    cause = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
    return textwrap.shorten(f"{type(error).__name__}: {cause}", 300, placeholder=" ...")
