"""The lever `recompute_layers`."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.base import Lever, Target, Value
from paddle_trainer.levers.pricing import Effort, Saving, StepMemory, Workload
from paddle_trainer.protocols import UpstreamTrainer
from paddle_trainer.spelling import spelled

_RETRIES = 4  # from no block to all


class RecomputeLever(Lever):
    """Gradient checkpointing for the first so many of a model's repeated blocks."""

    setting = "recompute_layers"
    advice = "{settings} turns on gradient checkpointing{saving}."
    off = 0

    def values(self, work: Workload) -> Sequence[Value]:
        return range(_usable_blocks(work) + 1)

    @contextlib.contextmanager
    def applied(self, value: int, target: Target) -> Iterator[None]:
        from paddle_trainer.levers.recompute.blocks import recomputing

        with recomputing(target.model, value) as recomputation:
            yield
        if recomputation.did_nothing:
            target.warn(
                tr(
                    "recompute_layers did nothing: upstream's recompute has the blocks already, "
                    "or they are not called as `block(...)` with a gradient."
                )
            )

    def saving(self, value: int, work: Workload, memory: StepMemory) -> Saving:
        in_use = work.in_use.get(self.setting, 0)
        share = (value - in_use) / max(len(work.model.blocks) - in_use, 1)
        return memory.saving(lambda moment: moment.fixed + max(moment.growing - share * moment.recomputable, 0))

    def added_effort(self, value: int, work: Workload, plain: Effort) -> Effort:
        """A block's operators take twice as long, since Python's hooks run for each tensor that they save."""
        share = min(value / max(len(work.model.blocks), 1), 1)
        second_forward = work.tokens * sum(work.block_weights[:value])
        return Effort(operators=share * plain.operators, multiplications=second_forward)

    def check(self, value: int, trainer: UpstreamTrainer) -> None:
        from paddle_trainer.levers.recompute.blocks import RecomputeError, recompute_refusal

        needed_blocks = value
        if Layout.of_trainer(trainer).pipeline_degree > 1:
            needed_blocks = 0  # its stages need not have as many blocks each
        reason = recompute_refusal(trainer.model, needed_blocks)
        if reason:
            raise RecomputeError(
                tr("Cannot use {setting}: {reason}.", setting=spelled(self.setting, value), reason=reason)
            )

    def is_refusal(self, error: Exception) -> bool:
        from paddle_trainer.levers.recompute.blocks import RecomputeError

        return isinstance(error, RecomputeError)

    def value_after_oom(self, work: Workload) -> Value:
        blocks = _usable_blocks(work)
        in_use = work.in_use.get(self.setting, 0)
        if in_use >= blocks:
            return None
        return min(in_use + math.ceil(blocks / _RETRIES), blocks)

    def next_value(self, work: Workload) -> Value:
        blocks = _usable_blocks(work)
        if work.recomputes_every_block or work.in_use.get(self.setting, 0) >= blocks:
            return None
        return blocks


def _usable_blocks(work: Workload) -> int:
    if work.trains and work.can_recompute and not work.layout.fleet_model:
        return len(work.model.blocks)
    return 0
