"""Finds time that goes into no training."""

import math
from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import RankSummary
from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, EvidenceByName
from paddle_trainer.analysis.wording import Message
from paddle_trainer.units import MILLISECOND, SECOND

_LEAST_TIMED_STEPS = 4
_LEAST_WAIT = 0.25
_HAND_OVER = 5 * MILLISECOND  # on a busy host even a batch that is ready takes this long to arrive
_LEAST_CALLS, _SLOW_CALL, _LEAST_SHARE_OF_CALLBACK = 3, 20 * MILLISECOND, 0.25
_MOST_NEW_WORKERS = 8
_LEAST_PADDING = 0.6  # samples of evenly spread lengths, padded to each batch's longest, come close to a half
_LEAST_INSPECTED_STEPS = 3
_LEAST_SAVING = 0.1  # of the tokens
_LESS_PADDING = {
    "pad_to_longest": Advice("pad_to_longest", by_setting=Advice("pad_nothing", {"padding_free": True})),
    "group_by_length": Advice("group_by_length", by_setting=Advice("pack", {"packing": True})),
}


def input_bound(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find that training waits for data. Without a loader, nothing tells making a batch from other work."""
    times, workers = digest.steps.steady, digest.workers
    has_loader = digest.header.has_trainer or "num_workers" in digest.header.arguments
    if not has_loader or times.timed_steps < _LEAST_TIMED_STEPS:
        return
    means = times.means()
    wait, step = means["data"], sum(means.values())
    work = step - wait
    usual_wait = (wait * times.timed_steps - times.longest_wait) / (times.timed_steps - 1)
    # Workers deliver in rounds, so only one step in each round need wait. Rarer waits are epochs starting.
    waits_often = 2 * max(workers, 1) * times.waiting_steps >= times.timed_steps
    if not waits_often or usual_wait - _HAND_OVER < _LEAST_WAIT * (usual_wait + work):
        return
    loading = max(workers, 1) * step  # with no worker, Paddle loads in a thread while the step runs
    enough = min(max(math.ceil(loading / max(work, 1)), workers + 1), workers + _MOST_NEW_WORKERS)
    share = wait / step
    sentence = Message("input_bound", share=share, wait=wait, step=step)
    advice = [Advice("more_workers", {"dataloader_num_workers": enough}), Advice("prepare_rows")]
    yield Diagnosis("input_bound", "warning", [sentence], advice, {"share": share, "workers": enough})


def slow_callback(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find a callback that takes much of the time."""
    slowest = max(digest.callbacks.values(), key=lambda callback: callback.seconds, default=None)
    if slowest is None or slowest.calls < _LEAST_CALLS:
        return
    each_call = slowest.seconds * SECOND / slowest.calls
    if each_call < _SLOW_CALL:
        return
    share = slowest.seconds / max(digest.seconds_in_stages, slowest.seconds)
    if share >= _LEAST_SHARE_OF_CALLBACK:
        sentence = Message("slow_callback", name=slowest.name, share=share, each=each_call, calls=slowest.calls)
        evidence: EvidenceByName = {"callback": slowest.name, "share": share}
        yield Diagnosis("slow_callback", "warning", [sentence], [Advice("call_less")], evidence)


def padding_waste(digest: Digest, rank: RankSummary) -> Iterator[Diagnosis]:
    """Find that much of each batch is padding."""
    totals, share = digest.steps, digest.steps.padding_share
    if share is None or share < _LEAST_PADDING or totals.inspected_steps < _LEAST_INSPECTED_STEPS:
        return
    overhang = totals.overhang
    if digest.header.version == (1, 0):  # which does not tell
        overhang = totals.padding // 2
    saved_tokens = {"pad_to_longest": overhang, "group_by_length": totals.padding - overhang}
    best_first = sorted(saved_tokens, key=saved_tokens.__getitem__, reverse=True)
    advice = [_LESS_PADDING[key] for key in best_first if saved_tokens[key] >= _LEAST_SAVING * totals.inspected_tokens]
    if digest.argument("packing"):  # and still the rows are not full
        advice = [_LESS_PADDING["pad_to_longest"]]
    sentence = Message("padding_waste", share=share, padding=totals.padding, tokens=totals.inspected_tokens)
    yield Diagnosis("padding_waste", "warning", [sentence], advice, {"share": share})
