"""The worst routing under expert parallel: all GPUs' tokens take the same experts, and one GPU has those."""

from collections.abc import Sequence

from paddle_trainer.planning.allocations import Allocation
from paddle_trainer.planning.estimate.config import size_of
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.segments import Segment, SegmentChange
from paddle_trainer.planning.estimate.small_model import WeightMark, WeightUse
from paddle_trainer.planning.formula import Formula

Entries = list[SegmentChange | WeightMark]


def with_crowded_experts(job: Job, segments: Sequence[Segment]) -> list[Segment]:
    """Return the segments of even routing, with as many tokens arriving as can."""
    for_a_token = size_of(job.config.values, "experts_for_a_token")
    own_experts = job.experts // job.expert_ranks
    factor = Formula.of(job.expert_ranks * min(for_a_token, own_experts) / for_a_token)
    products: dict[Formula, Formula] = {}

    def scaled(entries: Entries, allocations: set[Allocation]) -> Entries:
        result = list(entries)
        for index, entry in enumerate(entries):
            if isinstance(entry, SegmentChange) and entry.allocation in allocations:
                if entry.size not in products:
                    products[entry.size] = entry.size * factor
                result[index] = entry._replace(size=products[entry.size])
        return result

    crowded = []
    for forward, backward, buffers in segments:
        allocations = _for_arrived_tokens(forward + backward)
        crowded.append(Segment(scaled(forward, allocations), scaled(backward, allocations), buffers))
    return crowded


def _for_arrived_tokens(entries: Entries) -> set[Allocation]:
    allocations = set()
    have_arrived = False
    for entry in entries:
        if isinstance(entry, WeightMark):
            if entry.use in (WeightUse.TOKENS_ARRIVE, WeightUse.TOKENS_LEAVE):
                have_arrived = entry.use is WeightUse.TOKENS_ARRIVE
        elif have_arrived and entry.sign > 0 and any("rows" in term.dimensions for term in entry.size.terms):
            allocations.add(entry.allocation)
    return allocations
