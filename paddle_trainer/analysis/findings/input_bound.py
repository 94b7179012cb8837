"""Training waits for data."""

import math
from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary
from paddle_trainer.units import MILLISECOND, format_duration

_LEAST_STEPS = 4
_LEAST_SHARE = 0.25
_HAND_OVER = 5 * MILLISECOND  # on a busy host even a batch that is ready takes this long to arrive
_MOST_NEW_WORKERS = 8


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    times, workers = digest.steps.steady, digest.argument("dataloader_num_workers")
    if times.timed_steps < _LEAST_STEPS:
        return
    means = times.means()
    wait, work = means["data"], sum(means.values()) - means["data"]
    usual_wait = (wait * times.timed_steps - times.longest_wait) / (times.timed_steps - 1)
    # Workers deliver in rounds, so only one step in each round need wait. Rarer waits are epochs starting.
    often = 2 * max(workers, 1) * times.waiting_steps >= times.timed_steps
    if not often or usual_wait - _HAND_OVER < _LEAST_SHARE * (usual_wait + work):
        return
    loading = workers * (wait + work) if workers else wait
    enough = min(max(math.ceil(loading / max(work, 1)), workers + 1), workers + _MOST_NEW_WORKERS)
    yield Finding(
        id="input_bound",
        severity="warning",
        message=f"Training waits for data {wait / (wait + work):.0%} of the time: {format_duration(wait)} of each "
        f"{format_duration(wait + work)} step.",
        advice=f"dataloader_num_workers={enough}, with a collator that returns numpy arrays, saves up to that much. "
        "So does preparing the rows before training.",
        evidence={"share": wait / (wait + work), "workers": enough},
    )
