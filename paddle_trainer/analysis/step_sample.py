"""A run's step time without its warm-up, and whether two runs' times really differ."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from paddle_trainer.analysis.step_totals import PHASES, WARM_UP_STEPS
from paddle_trainer.analysis.thinning import Buckets, StepBlock
from paddle_trainer.trace.records import AnyRecord, Layer, Step, Timing

FEWEST_STEADY_STEPS = 3
# Neighbouring steps share their noise, so a run counts as this many observations however long it is.
_BLOCKS = 10
_STRETCHES = 1000
_WARM_UP_SHARE = 10  # a long run's whole first tenth is left out
_SURE = 2.576  # standard deviations, which chance exceeds once in 200 times


@dataclass(frozen=True)
class StepSample:
    steps: int
    blocks: list[float]  # the mean step of each, in nanoseconds
    phases: dict[str, float]  # the median block's mean for each phase

    @property
    def typical(self) -> float:
        return statistics.median(self.blocks)

    def is_surely_slower_than(self, other: "StepSample") -> bool:
        """By the Mann-Whitney test or, as a few steps can never pass it, by a gap wider than both runs' spread."""
        pairs = len(self.blocks) * len(other.blocks)
        slower = sum((ours > theirs) + (ours == theirs) / 2 for ours in self.blocks for theirs in other.blocks)
        deviation = math.sqrt(pairs * (len(self.blocks) + len(other.blocks) + 1) / 12)
        spread = sum(max(blocks) - min(blocks) for blocks in (self.blocks, other.blocks))
        return slower - pairs / 2 > _SURE * deviation or min(self.blocks) - max(other.blocks) > spread


def sample_steps(records: Iterable[AnyRecord], first_step: int, count: int) -> StepSample | None:
    """None if too few steps are left after the warm-up and the step on which layers were measured."""
    steady_from = first_step + max(WARM_UP_STEPS, count // _WARM_UP_SHARE)
    stretches = Buckets(_STRETCHES, StepBlock.absorb)
    layer_step = None
    for record in records:
        if isinstance(record, Step | Timing):
            if record.step >= steady_from and record.step != layer_step:
                stretches.add(record.step, StepBlock.of(record))
        elif isinstance(record, Layer):
            layer_step = record.step
    blocks = _join([stretch for stretch in stretches.values() if stretch.steps and stretch.wall > 0])
    if len(blocks) < FEWEST_STEADY_STEPS:
        return None
    timed = [block for block in blocks if block.timed]
    phases = {
        phase: statistics.median(block.phases[index] / block.timed for block in timed)
        for index, phase in enumerate(PHASES if timed else ())
    }
    return StepSample(sum(block.steps for block in blocks), [block.wall / block.steps for block in blocks], phases)


def _join(stretches: list[StepBlock]) -> list[StepBlock]:
    size, count = len(stretches), min(len(stretches), _BLOCKS)
    return [reduce(StepBlock.absorb, stretches[size * n // count : size * (n + 1) // count]) for n in range(count)]
