"""One rank keeps the others waiting."""

from collections.abc import Iterator
from statistics import median

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding
from paddle_trainer.analysis.ranks import Rank
from paddle_trainer.stacks import split_model_modes
from paddle_trainer.units import MILLISECOND, format_duration

_LEAST_STEPS = 3
_LEAST_RATIO = 1.3
_LEAST_SHARE = 0.15  # of a step
_LEAST_DELAY = 5 * MILLISECOND
_ADVICE = {
    "data": "Check that rank's storage and its share of the cores, or raise dataloader_num_workers.",
    "other": "Look for a callback that works on that rank alone.",
}
_SLOW_DEVICE = "Check whether its batches are longer, and whether its device is throttled or shared."


def check(ranks: list[Rank], digest: Digest) -> Iterator[Finding]:
    """Steps take equally long on every rank, so only phases in which none waits for another are compared."""
    timed = {rank.summary.rank: rank.steady.means() for rank in ranks if rank.steady.timed_steps >= _LEAST_STEPS}
    if len(timed) < 2:
        return
    phases = _phases_without_waiting(digest)
    slowest = max(timed, key=lambda rank: sum(timed[rank][phase] for phase in phases))
    own = timed.pop(slowest)
    usual = {phase: median(means[phase] for means in timed.values()) for phase in phases}
    work, usual_work = sum(own[phase] for phase in phases), sum(usual.values())
    delay = work - usual_work
    if work < _LEAST_RATIO * usual_work or delay < max(_LEAST_DELAY, _LEAST_SHARE * sum(own.values())):
        return
    phase = max(phases, key=lambda phase: own[phase] - usual[phase])
    yield Finding(
        id="straggler",
        severity="warning",
        message=f"Rank {slowest} holds the others up by {format_duration(delay)} a step: it spends "
        f"{format_duration(own[phase])} in the phase {phase}, and they {format_duration(usual[phase])}.",
        advice=_ADVICE.get(phase, _SLOW_DEVICE),
        rank=slowest,
        evidence={"phase": phase, "share": delay / sum(own.values())},
    )


def _phases_without_waiting(digest: Digest) -> tuple[str, ...]:
    sharding = digest.header.arguments.get("sharding")
    if "stage3" in str(sharding) or split_model_modes(digest.header.arguments):
        return ("data",)
    forward = () if digest.steps.merged else ("forward",)
    # Plain data parallel exchanges gradients in backward. These settings move that to a later phase.
    later = any(map(digest.argument, ("recompute", "amp_master_grad", "auto_micro_batch")))
    if sharding or later or "paddleformers" in digest.header.software:
        return ("data", *forward)
    return ("data", *forward, "optimizer", "other")
