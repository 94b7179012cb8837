"""Time that goes into no training."""

import math
from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary, Remedy
from paddle_trainer.analysis.findings.remedies import found, setting
from paddle_trainer.units import MILLISECOND, SECOND, format_duration

_LEAST_TIMED_STEPS = 4
_LEAST_WAIT = 0.25
_HAND_OVER = 5 * MILLISECOND  # on a busy host even a batch that is ready takes this long to arrive
_LEAST_CALLS, _SLOW_CALL, _LEAST_SHARE_OF_CALLBACK = 3, 20 * MILLISECOND, 0.25
_MOST_NEW_WORKERS = 8
_LEAST_PADDING = 0.6  # rows of evenly spread lengths, padded to each batch's longest, come close to a half
_LEAST_INSPECTED_STEPS = 3
_WORTH_SAYING = 0.1  # of the tokens
_PREPARE_ROWS = Remedy(id="prepare_rows", text="So does preparing the samples before training.")
_PAD_TO_LONGEST = Remedy(
    id="pad_to_longest",
    text='Pad each batch only to its longest sample: padding="longest" in the collator, and none before.',
)
_GROUP_ROWS = Remedy(
    id="group_by_length",
    text="Batch samples of similar length together, or pack them with upstream's ZeroPaddingMapDataset.",
)


def input_bound(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Training waits for data. Without a loader, nothing tells making a batch from any other work between steps."""
    times, workers = digest.steps.steady, digest.workers
    has_loader = digest.header.has_trainer or "num_workers" in digest.header.arguments
    if not has_loader or times.timed_steps < _LEAST_TIMED_STEPS:
        return
    means = times.means()
    wait, work = means["data"], sum(means.values()) - means["data"]
    usual_wait = (wait * times.timed_steps - times.longest_wait) / (times.timed_steps - 1)
    # Workers deliver in rounds, so only one step in each round need wait. Rarer waits are epochs starting.
    often = 2 * max(workers, 1) * times.waiting_steps >= times.timed_steps
    if not often or usual_wait - _HAND_OVER < _LEAST_WAIT * (usual_wait + work):
        return
    loading = max(workers, 1) * (wait + work)  # with no worker, Paddle loads in a thread while the step runs
    enough = min(max(math.ceil(loading / max(work, 1)), workers + 1), workers + _MOST_NEW_WORKERS)
    share = wait / (wait + work)
    more = setting({"dataloader_num_workers": enough}, "shortens the wait, if the collator returns numpy arrays")
    message = f"Training waits for data {share:.0%} of the time: "
    message += f"{format_duration(wait)} of each {format_duration(wait + work)} step."
    yield found("input_bound", "warning", message, [more, _PREPARE_ROWS], share=share, workers=enough)


def slow_callback(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """A callback takes much of the time."""
    slowest = max(digest.callbacks.values(), key=lambda callback: callback.seconds, default=None)
    if slowest is None or slowest.calls < _LEAST_CALLS or slowest.seconds * SECOND < slowest.calls * _SLOW_CALL:
        return
    share = slowest.seconds / max(digest.seconds_in_stages, slowest.seconds)
    if share >= _LEAST_SHARE_OF_CALLBACK:
        each = format_duration(slowest.seconds * SECOND / slowest.calls)
        message = f"{slowest.name} takes {share:.0%} of the time: {each} in each of {slowest.calls:,} calls."
        remedy = Remedy(id="call_less", text="Let it work only on every tenth step, say, or hand the work to a thread.")
        yield found("slow_callback", "warning", message, [remedy], callback=slowest.name, share=share)


def padding_waste(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    """Much of each batch is padding."""
    totals, share = digest.steps, digest.steps.padding_share
    if share is None or share < _LEAST_PADDING or totals.inspected_steps < _LEAST_INSPECTED_STEPS:
        return
    overhang = totals.overhang if digest.header.version > (1, 0) else totals.padding // 2  # 1.0 does not tell
    savings = [(overhang, _PAD_TO_LONGEST), (totals.padding - overhang, _GROUP_ROWS)]
    savings.sort(key=lambda saving: -saving[0])
    remedies = [remedy for tokens, remedy in savings if tokens >= _WORTH_SAYING * totals.inspected_tokens]
    message = f"{share:.0%} of the tokens are padding: {totals.padding:,} of {totals.inspected_tokens:,}."
    yield found("padding_waste", "warning", message, remedies, share=share)
