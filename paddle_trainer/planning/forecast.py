"""`Forecast`: what a choice of micro-batch, loss chunk and recompute costs. It does not know where passes come from."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.fitting.choice import Choice
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.margin import Chunks, Requests, Room, largest_of, reserved_by
from paddle_trainer.planning.steady import Steady
from paddle_trainer.trace.records import Breakdown

Floats = NDArray[np.float64]

TOLERANCE = 0.02  # a forecast that misses a probe by more is not trusted
PLAIN = Choice()
_MOST_ROWS = 1 << 40
_LENGTHS = (1, 0.96, 0.9)  # a batch that is a little shorter has other proportions, and can leave larger gaps


class Shape(NamedTuple):
    rows: int  # of the data, from which a collator may make more or fewer
    length: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.length}"


class Timeline(NamedTuple):
    levels: Floats  # bytes above the start: 0, then after each allocation and each free
    turn: int  # the level at which backward begins

    @property
    def peak(self) -> int:
        return int(self.levels.max())

    @property
    def activations(self) -> int:
        return max(int(self.levels[self.turn]), 0)


class Pass(Protocol):
    """Forward and backward, at any shape."""

    @property
    def error(self) -> float:
        """The largest share by which it missed a probe."""

    def timeline(self, shape: Shape) -> Timeline: ...

    def requests(self, shape: Shape) -> Requests: ...


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Sizes are bytes. A question raises `PlanningError` if its answer would not be trusted."""

    shape: Shape  # for a question that gives none
    steady: Steady
    room: Room
    passes: Callable[[Choice], Pass]  # it is given a micro-batch size only if `splits_backbone`
    input_bytes: Callable[[Shape], int]  # of all the batches that are held
    redo_bytes: Callable[[Shape], int] = lambda _: 0  # of a step's earlier batches, kept in case a lever must redo them
    may_split_later: bool = False  # then whole batches are kept and exchanged as split ones are
    inputs_wait_on_host: bool = False  # then a kept batch is on the device only once it has been cut into parts
    can_resize: bool = True  # whether it holds for other lengths
    length_step: int = 1  # it holds only for multiples of this
    # From a batch's rows to the data's, which differ where a collator makes several of one. None if it packs them.
    data_rows: Callable[[int], int | None] = int
    splits_backbone: bool = False  # if not, each micro-batch has a weighted loss and a backward pass of its own
    is_laid_out: bool = False  # the device's cache, as a budget does it
    evaluation: Callable[[Choice], int] | None = None  # the room that it takes, if the margin is to cover that

    def breakdown(self, choice: Choice = PLAIN, shape: Shape | None = None) -> Breakdown:
        """The parts of `peak`, as a trace would give them."""
        steady, shape = self._steady(choice), shape or self.shape
        timeline = self.timeline(choice, shape)
        activations = timeline.activations if timeline.peak >= steady.optimizer_scratch else 0
        temporaries = max(timeline.peak, steady.optimizer_scratch) - activations
        kept = (steady.parameters, steady.gradients, steady.optimizer)
        return Breakdown(*kept, activations, temporaries, self._inputs(choice, shape), steady.other)

    def peak(self, choice: Choice = PLAIN, shape: Shape | None = None) -> int:
        """Tensors at the peak of a steady training step."""
        parts = self.breakdown(choice, shape)
        return self._steady(choice).total + parts.activations + parts.temporaries + parts.inputs

    def margin(self, choice: Choice = PLAIN, shape: Shape | None = None) -> int:
        """What the process or the card needs on top of `peak`."""
        passing = max(self.timeline(choice, shape).peak, self._steady(choice).optimizer_scratch)
        highest = max(passing, self.evaluation(choice) if self.evaluation else 0)

        def gaps() -> int:
            if self.is_laid_out:
                chunks = self.chunks(choice, shape)
                return sum(chunks.small) + chunks.arena - highest
            # Left alone, the cache can lose any one chunk to a small tensor that outlives the step.
            requests = self.requests(choice, shape)
            return reserved_by(requests) + largest_of(requests) - highest

        return highest - passing + self.room.margin(highest, gaps)

    def chunks(self, choice: Choice, shape: Shape | None = None) -> Chunks:
        """How to lay a device's cache out."""
        shape = shape or self.shape
        lengths = dict.fromkeys(max(int(shape.length * share), 1) for share in (_LENGTHS if self.can_resize else [1]))
        passes = [self.requests(choice, shape._replace(length=length)) for length in lengths]
        between_passes = max(self._steady(choice).optimizer_scratch, self.evaluation(choice) if self.evaluation else 0)
        return Chunks.of(passes, self._inputs(choice, shape), between_passes)

    def timeline(self, choice: Choice = PLAIN, shape: Shape | None = None) -> Timeline:
        one_pass, its_shape = self._pass(choice, shape)
        return one_pass.timeline(its_shape)

    def requests(self, choice: Choice = PLAIN, shape: Shape | None = None) -> Requests:
        one_pass, its_shape = self._pass(choice, shape)
        return one_pass.requests(its_shape)

    def largest_batch(
        self, limit: int, choice: Choice = PLAIN, length: int | None = None, *, margin: bool = True
    ) -> int:
        """The most rows that fit, or 0."""

        def needed(rows: int, *, with_margin: bool) -> int:
            shape = Shape(rows, length or self.shape.length)
            return self.peak(choice, shape) + (self.margin(choice, shape) if with_margin else 0)

        most = bisect.bisect(range(1, _MOST_ROWS), limit, key=partial(needed, with_margin=False))
        return bisect.bisect(range(1, most + 1), limit, key=partial(needed, with_margin=margin))

    def batch_rows(self, data_rows: int) -> int:
        """The inverse of `data_rows`."""
        return bisect.bisect(range(1, _MOST_ROWS), data_rows, key=lambda rows: self.data_rows(rows) or rows)

    def splits(self, choice: Choice, shape: Shape | None = None) -> bool:
        """A size that holds the whole batch splits nothing."""
        shape = shape or self.shape
        return self.part(choice, shape) != shape

    def part(self, choice: Choice, shape: Shape | None = None) -> Shape:
        """That of a micro-batch."""
        shape = shape or self.shape
        rows = choice.micro_batch_size and self.data_rows(choice.micro_batch_size)
        return shape._replace(rows=min(rows or shape.rows, shape.rows))

    def _may_split(self, choice: Choice) -> bool:
        return bool(choice.micro_batch_size) or self.may_split_later

    def _steady(self, choice: Choice) -> Steady:
        return self.steady.exchanging_after_backward() if self._may_split(choice) else self.steady

    def _inputs(self, choice: Choice, shape: Shape) -> int:
        keeps_batches = self.splits(choice, shape) if self.inputs_wait_on_host else self._may_split(choice)
        return self.input_bytes(shape) + (self.redo_bytes(shape) if keeps_batches else 0)

    def _pass(self, choice: Choice, shape: Shape | None) -> tuple[Pass, Shape]:
        """The pass in which the step peaks, and the shape that it sees."""
        shape = shape or self.shape
        if not (self.splits_backbone and self.splits(choice, shape)):
            choice, shape = replace(choice, micro_batch_size=None), self.part(choice, shape)
        one_pass = self.passes(choice)
        if one_pass.error > TOLERANCE:
            raise PlanningError(doubt(one_pass.error))
        return one_pass, shape


def doubt(error: float) -> str:
    return (
        f"No forecast: it missed a probe by {error:.1%}, and {TOLERANCE:.0%} is the most that is trusted. "
        "What this model allocates does not follow from the batch's shape alone, as with control flow or routing "
        "that depends on the data. memory_budget and auto_micro_batch need no forecast."
    )
