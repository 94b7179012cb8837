"""What a lever needs to know of a job, to name its next value and to say what that saves.

Lowering a peak only uncovers the next highest moment of the step. So a pass is described as a list of moments: the end
of forward, and each layer's backward. A lever lowers each of them, and the highest is the new peak.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_trainer.layout import Layout
from paddle_trainer.trace.records import Model
from paddle_trainer.units import FLOAT32_BYTES

_MOST_UNCERTAINTY = 0.05  # of a saving that is stated
_BLOCK_WIDTHS = 16  # about how many tensors as wide as the model a block keeps for each token
LOGIT_COPIES = 3  # a cross-entropy holds the logits, their softmax and their gradient


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One pass of training or evaluation, and the levers that it already runs under."""

    model: Model
    layout: Layout
    trains: bool
    shape: tuple[int, ...] | None  # of the batch
    samples: int  # in one pass, so after any split
    in_use: Mapping[str, int]  # each lever's value, by its setting. 0 if it is off.
    splitting: str  # what micro-batches split, or would: "weights" (all of the pass), "backbone" or "whole" (nothing)
    needs_logits: bool  # as evaluation does when it collects predictions
    recomputes_every_block: bool  # whoever turned that on
    on_accelerator: bool = False  # and so has a host to offload to
    # A trace does not tell these, and advice does not need them.
    can_recompute: bool = True  # False if the blocks hold the user's code, which must not run twice unasked
    width: int = 1  # of the hidden states
    trains_head: bool = True
    block_weights: Sequence[int] = ()  # how many matrix entries each repeated block has

    def of_batch(self, samples: int, length: int) -> "Workload":
        """Return the same job at a pass of another size."""
        return replace(self, samples=samples, shape=(samples, length))

    @property
    def tokens(self) -> int:
        """Those of one pass, or 0 if the batch's shape is unknown."""
        if not self.shape:
            return 0
        return self.samples * math.prod(self.shape[1:])

    @property
    def can_split(self) -> bool:
        return self.splitting != "whole" and not self.layout.micro_batch_refusal

    @property
    def can_split_loss(self) -> bool:
        return self.can_split and self.splitting != "backbone"


def logits_bytes(model: Model, tokens: int) -> int:
    """Return the size of one copy of the logits, which the loss takes in float32. It is 0 without a head for words."""
    return tokens * model.words * FLOAT32_BYTES


class Saving(NamedTuple):
    """The bytes that a setting takes off the peak. With no known uncertainty it is a guess, fit only for sorting."""

    bytes: float
    uncertainty: float = math.inf

    @property
    def stated(self) -> int | None:
        """The figure to show, if it is certain enough."""
        if self.uncertainty < _MOST_UNCERTAINTY * self.bytes:
            return round(self.bytes)
        return None


class Effort(NamedTuple):
    """What a pass takes time for. Each part has a rate on the device."""

    operators: float = 0
    bytes_written: float = 0
    multiplications: float = 0
    bytes_moved: float = 0  # off the device and back

    def times(self, count: float) -> "Effort":
        return Effort(*(part * count for part in self))

    def plus(self, other: "Effort") -> "Effort":
        return Effort(*(own + added for own, added in zip(self, other, strict=True)))


class Moment(NamedTuple):
    """What a pass holds at one moment, in bytes above those that stay between steps."""

    fixed: float  # weights' gradients on their way to their buffers
    growing: float  # all that grows with the samples
    recomputable: float  # of that, what the repeated blocks keep, apart from the one in hand
    unmade_gradients: float  # those that backward has not reached
    in_block: bool = False


@dataclass(frozen=True, kw_only=True)
class StepMemory:
    """The tensors of one step, in bytes."""

    peak: float
    resting: float  # what stays between steps
    moments: Sequence[Moment]
    logits: float  # one copy, for the whole pass
    body: float  # the activations that are not logits
    head_gradient: float = 0  # the largest gradient outside the repeated blocks
    buckets: float = 0  # data parallelism's copy of the gradients, which micro-batches do without
    unshrinkable: float = 0  # what passes for `growing`, and stays however few the samples are
    outside_passes: float = 0  # the peak of the step's other phases
    other_stages: float = 0  # the peak of evaluation, which may hold the new peak or shrink too
    uncertainty: float = math.inf  # of the moments. Infinite unless the layers were measured.

    @classmethod
    def counted(cls, work: Workload) -> "StepMemory":
        """Guess a pass's memory from the model's sizes alone, for when nothing has measured it."""
        block = work.tokens * work.width * _BLOCK_WIDTHS * FLOAT32_BYTES
        keeping = len(work.model.blocks) - work.in_use.get("recompute_layers", 0)
        body = (keeping + 1) * block  # a recomputed block has its activations too, while it is in hand
        logits = logits_bytes(work.model, work.tokens)
        peak = body + LOGIT_COPIES * logits
        moment = Moment(fixed=0, growing=peak, recomputable=keeping * block, unmade_gradients=0)
        return cls(peak=peak, resting=0, moments=[moment], logits=logits, body=body)

    @property
    def in_pass(self) -> float:
        """What the pass adds at its peak."""
        return self.peak - self.resting

    def saving(self, level: Callable[[Moment], float], uncertainty: float = 0) -> Saving:
        """Return what is saved if each moment falls to its `level`."""
        after = max(self.resting + max(map(level, self.moments)), self.outside_passes)
        hidden = max(self.other_stages - after, 0)
        return Saving(self.peak - after, self.uncertainty + uncertainty + hidden)

    def saving_of_fewer_samples(self, share: float) -> Saving:
        """Return what is saved if a pass has only this share of its samples."""
        return self.saving(lambda moment: moment.fixed + share * moment.growing, self.unshrinkable * (1 - share))
