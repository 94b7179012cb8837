"""The lever `block_chunk_size`."""

import contextlib
from collections.abc import Sequence

from paddle_trainer.levers.base import Context, Lever, Target, Value
from paddle_trainer.levers.pricing import Saving, StepMemory, Workload


class ChunkedBlocksLever(Lever):
    """Runs a block's MLP and attention on a few tokens at a time. It has no mechanism yet, and so offers no value."""

    setting = "block_chunk_size"
    advice = "{settings}{saving}."

    def values(self, work: Workload) -> Sequence[Value]:
        return [None]

    def applied(self, value: int, target: Target) -> Context:
        return contextlib.nullcontext()

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        return Saving(0)
