"""The forecast of a step's peak, for `plan_memory`, budgets and `estimate` alike.

A small probe peaks at another moment than the real step does, so its peak cannot be extrapolated. Each allocation can.
`PassForecast` replays a pass's allocations in their recorded order, at the sizes that their formulas give. `Forecast`
adds the memory that stays between steps, the inputs and a margin. Neither knows where the formulas come from.
"""

import bisect
import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddle_trainer.language import tr
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.offload.lever import BESIDE_A_CACHE, SPARE, TEMPORARIES
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocator import CacheLayout, LayoutMaker, Requests, aligned, largest_of, reserved_by
from paddle_trainer.planning.formula import Dimensions, Formula
from paddle_trainer.planning.margin import Room
from paddle_trainer.planning.steady import Steady
from paddle_trainer.trace.records import Breakdown

TOLERANCE = 0.02  # formulas that miss a probe by a larger share are not trusted
TILE = 128  # flash attention rounds lengths up to a multiple of this
PLAIN = Choice()
BLOCK_CHUNK = "block_chunk_size"
# Dimensions of a pass whose blocks run in chunks. A collator may make several rows of one sample.
# no message: identifiers
CHUNK_POSITIONS, CHUNK_SHARE, ROWS_OF_A_SAMPLE = "chunk's positions", "chunk's share", "rows of a sample"
_MOST_ROWS = 1 << 40
_SHORTER_LENGTHS = (0.96, 0.9)  # a batch that is a little shorter has other proportions, and can leave larger gaps


class Shape(NamedTuple):
    rows: int  # samples of the data, from which a collator may make more or fewer
    length: int

    @property
    def dimensions(self) -> Dimensions:
        """What a batch's tensors may grow with."""
        # no message: identifiers
        return {
            "rows": self.rows,
            "length": self.length,
            "tiles": math.ceil(self.length / TILE),
            "packed tiles": math.ceil(self.rows * self.length / TILE),  # with all samples joined into one
        }

    def __str__(self) -> str:
        return f"{self.rows} x {self.length}"


class Timeline(NamedTuple):
    levels: NDArray[np.float64]  # bytes above the start: 0, then after each allocation and each free
    turn: int  # the index of the level at which backward begins

    @property
    def peak(self) -> int:
        return int(self.levels.max())

    @property
    def activations(self) -> int:
        return max(int(self.levels[self.turn]), 0)


class MovedActivations(NamedTuple):
    """What leaves the device and comes back."""

    tensors: int = 0
    bytes: int = 0


class SizedChange(NamedTuple):
    """An allocation or a free, at any size."""

    tensor: Hashable
    sign: int  # 1 allocates, and -1 frees
    size: Formula
    operator: str = ""  # that allocates it, as the profiler names it
    mark: object = None  # the last one that the recording has before it


class PassForecast:
    """Forward and backward, at any shape of batch.

    Besides the batch's, its formulas may use the `dimensions` given here, such as a model's widths. A lever whose value
    sizes tensors is a dimension too, named after its setting. `limits` give the most that such a one can come to: a
    chunk of the loss has no more tokens than the pass.
    """

    def __init__(
        self,
        changes: Sequence[SizedChange],
        turn: int,
        *,
        error: float = 0,
        alignment: int = 1,
        dimensions: Dimensions | None = None,
        limits: Mapping[str, Formula] | None = None,
    ) -> None:
        self.changes = changes
        self.error = error  # the largest share by which the formulas missed a probe
        self.alignment = alignment  # the allocator rounds each size up to a multiple of this
        self.dimensions = dimensions or {}
        self.limits = limits or {}
        # Thousands of allocations share a few formulas, and a budget's search replays them hundreds of times.
        tensors: dict[Hashable, int] = {}
        formulas: dict[Formula, int] = {}
        tensor_numbers = np.array([tensors.setdefault(change.tensor, len(tensors)) for change in changes])
        self._formula_numbers = np.array([formulas.setdefault(change.size, len(formulas)) for change in changes])
        self._formulas = list(formulas)
        self._signs = np.array([change.sign for change in changes])
        self._set_tensors(tensor_numbers, turn)

    def _set_tensors(self, numbers: NDArray[np.int_], turn: int) -> None:
        self.turn = turn  # how many changes come before backward
        self._tensor_numbers = numbers
        in_forward = np.arange(len(numbers)) < turn
        grows = np.array(list(map(_grows_with_the_batch, self._formulas)))[self._formula_numbers]
        self._is_activation = grows & (self._signs > 0) & in_forward
        is_saved = np.zeros(numbers.max() + 1, bool)
        is_saved[numbers[self._is_activation]] = True
        is_saved[numbers[in_forward & (self._signs < 0)]] = False
        self._is_saved = is_saved[numbers]
        self._peaks: dict[tuple[bytes, bool], int] = {}  # by the formulas' sizes, and whether it offloads

    def rearranged(self, indices: NDArray[np.int_], tensors: NDArray[np.int_], turn: int) -> "PassForecast":
        """Return the pass that makes the `changes` at these indices, to the tensors with these numbers."""
        other = copy.copy(self)
        other.changes = ()  # they would be too many to list
        other._formula_numbers = self._formula_numbers[indices]
        other._signs = self._signs[indices]
        other._set_tensors(tensors, turn)
        return other

    def under(self, lever_values: Dimensions) -> "PassForecast":
        """Return the same pass at other values of the levers that size its tensors."""
        other = copy.copy(self)
        other.dimensions = {**self.dimensions, **lever_values}
        return other

    def with_changes(self, changes: Sequence[SizedChange], more_dimensions: Dimensions) -> "PassForecast":
        """Return the same pass with other formulas."""
        dimensions = {**self.dimensions, **more_dimensions}
        return PassForecast(
            changes, self.turn, error=self.error, alignment=self.alignment, dimensions=dimensions, limits=self.limits
        )

    def timeline(self, shape: Shape, *, offloads: bool = False) -> Timeline:
        """If it `offloads`, what forward makes of the batch and keeps is there only as it is made and freed."""
        sizes = self._replay(shape)
        levels = sizes.cumsum()
        if offloads:
            levels = np.where(self._is_saved, 0, sizes).cumsum() + np.where(self._is_saved, np.abs(sizes), 0)
        return Timeline(np.concatenate([[0], levels]), self.turn)

    def peak(self, shape: Shape, *, offloads: bool = False) -> int:
        """Return the timeline's peak. A budget's search asks for each many times."""
        key = self._sizes_of_formulas(shape).tobytes(), offloads
        if key not in self._peaks:
            self._peaks[key] = self.timeline(shape, offloads=offloads).peak
        return self._peaks[key]

    def chunk_positions(self, shape: Shape) -> int:
        """Count the positions of a row that a block takes at a time."""
        if BLOCK_CHUNK not in self.dimensions:
            return shape.length
        rows = shape.rows * self.dimensions.get(ROWS_OF_A_SAMPLE, 1)
        rows = min(rows, self.dimensions.get("micro_batch_size", rows))
        return min(max(int(self.dimensions[BLOCK_CHUNK] // rows), 1), shape.length)

    def allocated(self, shape: Shape) -> NDArray[np.float64]:
        """Return the size of each allocation."""
        sizes = self._replay(shape)
        return np.asarray(sizes[sizes > 0])

    def saved(self, shape: Shape) -> NDArray[np.float64]:
        """Return the size of each tensor that can be offloaded, the oldest first."""
        return np.asarray(self._replay(shape)[self._is_saved & self._is_activation])

    def largest_activation(self, shape: Shape) -> int:
        return int(self._replay(shape)[self._is_activation].max(initial=0))

    def requests(self, shape: Shape) -> Requests:
        return list(zip(self._tensor_numbers.tolist(), self._replay(shape).astype(int).tolist(), strict=True))

    def _replay(self, shape: Shape) -> NDArray[np.float64]:
        """Return the bytes that each change adds."""
        return np.asarray(self._sizes_of_formulas(shape)[self._formula_numbers] * self._signs)

    def _sizes_of_formulas(self, shape: Shape) -> NDArray[np.float64]:
        positions = self.chunk_positions(shape)
        dimensions = {**self.dimensions, **shape.dimensions}
        dimensions |= {CHUNK_POSITIONS: positions, CHUNK_SHARE: positions / shape.length}
        for name, limit in self.limits.items():
            dimensions[name] = min(dimensions[name], limit.at(dimensions))
        return np.array([aligned(formula.at(dimensions), self.alignment) for formula in self._formulas], float)


def _grows_with_the_batch(size: Formula) -> bool:
    """A chunk counts as a batch of its own. A weight's copy or gradient does not grow."""
    of_a_batch = {*Shape(1, 1).dimensions, CHUNK_POSITIONS, *(lever.setting for lever in LEVERS)}
    return any(of_a_batch.intersection(term.dimensions) for term in size.terms)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The memory of a training step under any choice of levers.

    Sizes are bytes. A question raises `PlanningError` if its answer would not be trusted. `offload_activations` fills
    whatever room there is, so with it the peak is that of the tensors that cannot leave.
    """

    shape: Shape  # for a question that gives none
    steady: Steady
    steady_offloaded: Steady | None = None  # with `offload_optimizer_state`, if the state can leave
    room: Room
    passes: Callable[[Choice], PassForecast]  # it is given a micro-batch size only if `splits_backbone`
    input_bytes: Callable[[Shape], int]  # of all the batches that are held
    redo_bytes: Callable[[Shape], int] = lambda _: 0  # of a step's earlier batches, kept in case a lever must redo them
    may_split_later: bool = False  # then whole batches are kept and all-reduced as split ones are
    inputs_wait_on_host: bool = False  # then a kept batch is on the device only once it has been cut into parts
    can_resize: bool = True  # whether it holds for other lengths
    length_step: int = 1  # it holds only for multiples of this
    # From a batch's rows to the data's, which differ where a collator makes several of one. None if it packs them.
    data_rows: Callable[[int], int | None] = int
    splits_backbone: bool = False  # if not, each micro-batch has a weighted loss and a backward pass of its own
    is_laid_out: bool = False  # the device's cache, as a budget does it
    is_cached: bool = True  # if not, each tensor goes back to the device as it is freed, which leaves no gaps
    evaluation: Callable[[Choice], int] | None = None  # the room that it takes, if the margin is to cover that
    layouts: LayoutMaker = field(default_factory=LayoutMaker)  # which the forecasts that derive from this one share

    def peak(self, choice: Choice = PLAIN, shape: Shape | None = None) -> int:
        """Return the bytes of tensors at the peak of a steady training step."""
        shape = shape or self.shape
        return self._resting(choice, shape) + self._rise(choice, shape)

    def breakdown(self, choice: Choice = PLAIN, shape: Shape | None = None) -> Breakdown:
        """Return the parts of `peak`, as a trace would give them."""
        shape = shape or self.shape
        steady = self.steady_under(choice)
        timeline = self.timeline(choice, shape)
        activations = timeline.activations
        if timeline.peak < steady.optimizer_scratch:  # the peak is in the optimizer's step
            activations = 0
        return Breakdown(
            parameters=steady.parameters,
            gradients=steady.gradients,
            optimizer=steady.optimizer,
            activations=activations,
            temporaries=self._rise(choice, shape) - activations,
            inputs=self._inputs(choice, shape),
            other=steady.other,
        )

    def margin(self, choice: Choice = PLAIN, shape: Shape | None = None, *, with_gaps: bool = True) -> int:
        """Return what the process or the GPU needs on top of `peak`."""
        shape = shape or self.shape
        in_training = self._rise(choice, shape)
        highest = max(in_training, self._evaluation_rise(choice))
        gaps = 0
        if choice.offload_activations:
            in_pass = self._pass_peak(choice, shape) + self._kept_free(choice, shape)
            resting = self._resting(choice, shape)
            highest = max(highest, math.ceil((resting + in_pass) / (1 - SPARE)) - resting)
        elif self.room.device != "cpu" and self.is_cached and with_gaps:
            gaps = max(self._reserved(choice, shape) - highest, 0)
        return highest - in_training + self.room.margin(highest, gaps)

    def offloaded(self, choice: Choice, limit: int, shape: Shape | None = None) -> MovedActivations:
        """Return roughly which activations leave in the fullest pass, to stay under `limit`."""
        shape = shape or self.shape
        one_pass, its_shape = self.highest_pass(choice, shape)
        nearly_full = (limit - self.room.overhead - self.room.stranded) * (1 - SPARE)
        level = self._resting(choice, shape) + one_pass.timeline(its_shape).activations
        totals = one_pass.saved(its_shape).cumsum()
        count = int(np.searchsorted(totals, level + self._kept_free(choice, shape) - nearly_full))
        return MovedActivations(count, int(totals[: count + 1].max(initial=0)))

    def excess_on_host(self, choice: Choice, limit: int) -> int:
        """Return by how much the activations that must leave exceed the host's room, or 0."""
        if not choice.offload_activations or self.room.on_host is None:
            return 0
        return max(self.offloaded(choice, limit).bytes + self.steady_under(choice).state_on_host - self.room.on_host, 0)

    def largest_batch(
        self, limit: int, choice: Choice = PLAIN, length: int | None = None, *, margin: bool = True
    ) -> int:
        """Return the most samples that fit in `limit`, or 0."""
        shape_of = partial(Shape, length=length or self.shape.length)

        def peak(rows: int) -> int:
            return self.peak(choice, shape_of(rows))

        def peak_and_margin(rows: int) -> int:
            return peak(rows) + self.margin(choice, shape_of(rows))

        most = bisect.bisect(range(1, _MOST_ROWS), limit, key=peak)
        if margin:  # which is slow to work out, so the tensors narrow the search first
            most = bisect.bisect(range(1, most + 1), limit, key=peak_and_margin)
        return most

    def chunks(self, choice: Choice, shape: Shape | None = None) -> CacheLayout:
        """Return the chunks that a budget reserves in a device's cache."""
        shape = shape or self.shape
        lengths = [shape.length]
        if self.can_resize:
            lengths += [max(int(shape.length * share), 1) for share in _SHORTER_LENGTHS]
        passes = [self.requests(choice, Shape(shape.rows, length)) for length in dict.fromkeys(lengths)]
        between_passes = max(self.steady_under(choice).optimizer_scratch, self._evaluation_rise(choice))
        return self.layouts.make(passes, self._inputs(choice, shape), between_passes)

    def timeline(self, choice: Choice = PLAIN, shape: Shape | None = None) -> Timeline:
        one_pass, its_shape = self.highest_pass(choice, shape or self.shape)
        return one_pass.timeline(its_shape, offloads=bool(choice.offload_activations))

    def requests(self, choice: Choice = PLAIN, shape: Shape | None = None) -> Requests:
        one_pass, its_shape = self.highest_pass(choice, shape or self.shape)
        return one_pass.requests(its_shape)

    def batch_rows(self, data_rows: int) -> int:
        """Return the inverse of `data_rows`."""
        return bisect.bisect(range(1, _MOST_ROWS), data_rows, key=lambda rows: self.data_rows(rows) or rows)

    def part(self, choice: Choice, shape: Shape | None = None) -> Shape:
        """Return the shape of a micro-batch."""
        return micro_batch_shape(shape or self.shape, choice, self.data_rows)

    def splits(self, choice: Choice, shape: Shape | None = None) -> bool:
        """Tell whether the batch runs in parts. A size that holds the whole batch splits nothing."""
        shape = shape or self.shape
        return self.part(choice, shape) != shape

    def steady_under(self, choice: Choice) -> Steady:
        steady = self.steady
        if choice.offload_optimizer_state and self.steady_offloaded:
            steady = self.steady_offloaded
        if self._may_split(choice):
            return steady.reducing_after_backward()
        return steady

    def highest_pass(self, choice: Choice, shape: Shape) -> tuple[PassForecast, Shape]:
        """Return the pass in which the step peaks, and the shape that it sees."""
        if not (self.splits_backbone and self.splits(choice, shape)):
            shape = self.part(choice, shape)
            choice = choice.in_whole_batches()
        one_pass = self.passes(choice)
        if BLOCK_CHUNK in choice and one_pass.chunk_positions(shape) == shape.length:  # such rows run whole
            one_pass = self.passes(choice.with_values(block_chunk_size=None))
        if one_pass.error > TOLERANCE:
            raise PlanningError(doubt(one_pass.error))
        return one_pass, shape

    def _resting(self, choice: Choice, shape: Shape) -> int:
        return self.steady_under(choice).total + self._inputs(choice, shape)

    def _kept_free(self, choice: Choice, shape: Shape) -> int:
        """Return the room that the cap keeps while it offloads."""
        one_pass, its_shape = self.highest_pass(choice, shape)
        room = TEMPORARIES * one_pass.largest_activation(its_shape) + self.steady.largest_parameter
        if self.room.device != "cpu" and self.is_cached:
            return BESIDE_A_CACHE * room
        return room

    def _rise(self, choice: Choice, shape: Shape) -> int:
        """Return the most that a pass, or the optimizer's step, adds to the steady memory."""
        return max(self._pass_peak(choice, shape), self.steady_under(choice).optimizer_scratch)

    def _pass_peak(self, choice: Choice, shape: Shape) -> int:
        one_pass, its_shape = self.highest_pass(choice, shape)
        return one_pass.peak(its_shape, offloads=bool(choice.offload_activations))

    def _evaluation_rise(self, choice: Choice) -> int:
        if self.evaluation is None:
            return 0
        return self.evaluation(choice)

    def _reserved(self, choice: Choice, shape: Shape) -> int:
        """Return what a device's allocator reserves for the tensors that come and go."""
        if self.is_laid_out:
            layout = self.chunks(choice, shape)
            return sum(layout.small) + layout.arena
        # Left alone, the cache can lose any one chunk to a small tensor that outlives the step.
        requests = self.requests(choice, shape)
        return reserved_by(requests) + largest_of(requests)

    def _inputs(self, choice: Choice, shape: Shape) -> int:
        keeps_batches = self._may_split(choice)
        if self.inputs_wait_on_host:
            keeps_batches = self.splits(choice, shape)
        if keeps_batches:
            return self.input_bytes(shape) + self.redo_bytes(shape)
        return self.input_bytes(shape)

    def _may_split(self, choice: Choice) -> bool:
        return bool(choice.micro_batch_size) or self.may_split_later


def micro_batch_shape(shape: Shape, choice: Choice, data_rows: Callable[[int], int | None]) -> Shape:
    """Return the shape of a batch's first part. `data_rows` is as in `Forecast`."""
    if not choice.micro_batch_size:
        return shape
    rows = data_rows(choice.micro_batch_size) or shape.rows
    return Shape(min(rows, shape.rows), shape.length)


def doubt(error: float) -> str:
    """Explain why a forecast that missed a probe by this share gives no figure."""
    return tr(
        "No forecast: it missed a probe by {error:.1%}, and {tolerance:.0%} is the most that is trusted. "
        "What this model allocates does not follow from the batch's shape alone, as with control flow or routing "
        "that depends on the data. memory_budget and auto_micro_batch need no forecast.",
        error=error,
        tolerance=TOLERANCE,
    )
