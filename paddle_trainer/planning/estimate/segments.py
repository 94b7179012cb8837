"""Cuts small models' passes into a segment for each block, and gives each allocation in them its formula.

Two small models settle the formulas. A third, with other widths and more blocks, takes no part in that and checks them.
Each block of the true model then gets the segment of its counterpart in the small ones.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_trainer.compat.simulated_gpu import routed
from paddle_trainer.language import tr
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocations import BACKWARD_BEGINS, Allocation, MemoryChange
from paddle_trainer.planning.estimate.config import size_of
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.lazy_model import VISION, LazyModel, as_a_rank
from paddle_trainer.planning.estimate.small_model import BlockMark, SmallModelPass, WeightMark, record_small_model
from paddle_trainer.planning.estimate.widths import RatioSolver, Widths
from paddle_trainer.planning.forecast import TOLERANCE
from paddle_trainer.planning.formula import Dimensions, Formula

Kinds = Sequence[Sequence[int]]  # as in `LazyModel`

_SMALL_TENSOR = 1024  # bytes. A miss counts as a share of so many at least.
_FEWEST_BLOCKS = 3  # a first, a last and one between
_MOST_HEADS_KEPT = 64


class _NoFormulaError(PlanningError):
    def __init__(self, how: str) -> None:
        super().__init__(tr("What this model allocates does not follow from its shape alone: {how}.", how=how))


class SegmentChange(NamedTuple):
    """An allocation or a free."""

    allocation: Allocation
    sign: int
    size: Formula
    is_shared: bool  # it is freed in another block's segment than it is allocated in
    is_from_forward: bool


class Segment(NamedTuple):
    """A block's share of the pass. The first has the embeddings too, and the last has the head and the loss."""

    forward: list[SegmentChange | WeightMark]
    backward: list[SegmentChange | WeightMark]
    buffers: list[Formula]

    def moved(self, blocks: int) -> "Segment":
        """Return the same for the block so much further on, with marks that name that one's weights."""

        def moved_entries(entries: list[SegmentChange | WeightMark]) -> Iterator[SegmentChange | WeightMark]:
            for entry in entries:
                if isinstance(entry, WeightMark):
                    yield WeightMark(entry.use, tuple(name.moved(blocks) for name in entry.weights))
                else:
                    yield entry

        return Segment(list(moved_entries(self.forward)), list(moved_entries(self.backward)), self.buffers)


@dataclass(frozen=True)
class ModelFormulas:
    """The pass of the true model."""

    segments: list[Segment]  # for each of its blocks
    dimensions: Dimensions  # its widths
    error: float  # the largest share by which a tensor of the third small model was missed
    depths: tuple[int, ...]  # of the small models
    has_own_loss: bool


def probe_small_models(job: Job, model: LazyModel, *, routes_evenly: bool) -> ModelFormulas:
    """Find the formulas. `routes_evenly` is how a mixture of experts spreads its tokens.

    Any `recompute_layers` must be a count that `probed_checkpoints` gives.
    """
    with as_a_rank(job), routed(size_of(job.config.values | model.sizes, "experts"), evenly=routes_evenly):
        try:
            return _probe(job, model, Widths(job, model.sizes, keeps_heads=False), _FEWEST_BLOCKS)
        except _NoFormulaError:
            if size_of(model.sizes, "heads") > _MOST_HEADS_KEPT:
                raise
        # ALiBi branches on the number of heads, and the second block from an end may be unlike the middle ones.
        return _probe(job, model, Widths(job, model.sizes, keeps_heads=True), _FEWEST_BLOCKS + 2)


def probed_checkpoints(kinds: Kinds, count: int) -> int:
    """Return how many blocks to checkpoint in the probes whose first `count` segments are wanted.

    A checkpointed block keeps its inputs, and those may be tensors that all of its stack share, such as T5's position
    bias. So it matters which stacks have such blocks, and whether any comes after the first, which makes the bias.
    """
    start = 0
    for stack in kinds:
        if start + 1 < count <= start + len(stack):
            return start + len(stack)
        start += len(stack)
    return count


def _probe(job: Job, model: LazyModel, widths: Widths, fewest_blocks: int) -> ModelFormulas:
    depth, check_depth = _depths(model.kinds, fewest_blocks, job.config.depth)
    dimensions = widths.small_dimensions()

    def record(values: Mapping[str, int], depth: int) -> SmallModelPass:
        choice = job.choice
        if choice.recompute_layers:
            last_checkpointed = _counterparts(model.kinds, depth)[choice.recompute_layers - 1]
            choice = choice.with_values(recompute_layers=last_checkpointed + 1)
        return record_small_model(replace(job, choice=choice), widths.config_at(values, depth), values)

    first = record(dimensions.first, depth)
    second = record(dimensions.second, depth)
    check = record(dimensions.check, check_depth)
    solver = RatioSolver(dimensions.first, dimensions.second)
    counterparts = _counterparts(model.kinds, depth)
    segments = _segments(solver, first, second, max(counterparts) + 1)

    check_kinds = [stack[:check_depth] for stack in model.kinds]
    error = _largest_miss([segments[block] for block in _counterparts(check_kinds, depth)], dimensions.check, check)
    if error > TOLERANCE:
        raise _NoFormulaError(tr("the formulas missed a tensor of a third small model by {error:.1%}", error=error))
    # The weights are known at the true widths. They show a width that the model rounds, or works out in its own way.
    for name, weight in model.weights.items():
        if name == VISION:
            continue
        small_name = name
        if name.block is not None:
            small_name = name._replace(block=counterparts[name.block])
        if small_name not in first.weights or small_name not in second.weights:
            raise _NoFormulaError(tr("its small models have no {name}", name=name.name))
        elements = _solve(solver, first.weights[small_name], second.weights[small_name]).at(widths.true_dimensions)
        if elements * weight.copies != weight.elements:
            raise _NoFormulaError(
                tr(
                    "{name} has {true_elements:,} elements, and its formula gives {elements:,}",
                    name=name.name,
                    true_elements=weight.elements,
                    elements=elements,
                )
            )

    true_segments = [segments[small].moved(block - small) for block, small in enumerate(counterparts)]
    depths = tuple(sorted({depth, check_depth}))
    return ModelFormulas(true_segments, widths.true_dimensions, error, depths, first.has_own_loss)


def _depths(kinds: Kinds, least: int, most: int) -> tuple[int, int]:
    """Return the two least depths that have each stack's first and last block, and one of each kind between."""

    def has_every_kind(stack: Sequence[int], depth: int) -> bool:
        if depth >= len(stack):
            return True
        return stack[depth - 1] == stack[-1] and set(stack[1:-1]) <= set(stack[1 : depth - 1])

    enough = (depth for depth in range(least, most) if kinds and all(has_every_kind(stack, depth) for stack in kinds))
    return next(enough, most), next(enough, most)


def _counterparts(kinds: Kinds, depth: int) -> list[int]:
    """List, for each block, the one that is like it in a model of this depth. With no blocks there is one segment."""
    counterparts: list[int] = []
    for stack in kinds:
        start = max(counterparts, default=-1) + 1
        counterparts += [start + _counterpart(stack, index, depth) for index in range(len(stack))]
    return counterparts or [0]


def _counterpart(stack: Sequence[int], index: int, depth: int) -> int:
    """A block near an end keeps its place, since it may be the first or the last to use a tensor that all share."""
    if index < 2 or len(stack) <= depth:
        return index
    from_the_end = len(stack) - index
    if from_the_end <= 2 and stack[depth - from_the_end] == stack[index]:
        return depth - from_the_end
    alike = [small for small in range(1, depth - 1) if stack[small] == stack[index]]
    return min(alike, key=lambda small: abs(small - depth // 2))


class _PlaceInPass(NamedTuple):
    block: int
    is_forward: bool


def _segments(solver: RatioSolver, first: SmallModelPass, second: SmallModelPass, blocks: int) -> list[Segment]:
    if list(map(_without_size, first.entries)) != list(map(_without_size, second.entries)):
        raise _NoFormulaError(tr("two small models of different widths took different paths"))
    places = list(_places(first.entries))
    lives: dict[Allocation, list[_PlaceInPass]] = {}  # where each is allocated and, if it is, freed
    for place, entry in zip(places, first.entries, strict=True):
        if isinstance(entry, MemoryChange):
            lives.setdefault(entry.allocation, []).append(place)

    segments = [Segment([], [], []) for _ in range(blocks)]
    for place, entry, other in zip(places, first.entries, second.entries, strict=True):
        segment = segments[place.block]
        entries = segment.forward if place.is_forward else segment.backward
        if isinstance(entry, WeightMark):
            entries.append(entry)
        elif isinstance(entry, MemoryChange) and isinstance(other, MemoryChange):
            size = _solve(solver, abs(entry.size), abs(other.size))
            made, last = lives[entry.allocation][0], lives[entry.allocation][-1]
            entries.append(SegmentChange(entry.allocation, entry.sign, size, made.block != last.block, made.is_forward))
    for name, size_in_first in first.buffers.items():
        segments[name.block or 0].buffers.append(_solve(solver, size_in_first, second.buffers[name]))
    return segments


def _without_size(entry: object) -> object:
    if isinstance(entry, MemoryChange):
        return entry.sign
    return entry


def _places(entries: list[object]) -> Iterator[_PlaceInPass]:
    block, is_forward = 0, True
    for entry in entries:
        if entry == BACKWARD_BEGINS:
            is_forward = False
        elif isinstance(entry, BlockMark) and is_forward:
            block = entry.block
        elif isinstance(entry, BlockMark):
            block = min(block, max(entry.block - 1, 0))
        yield _PlaceInPass(block, is_forward)


def _solve(solver: RatioSolver, first: int, second: int) -> Formula:
    formula = solver.solve(first, second)
    if formula is None:
        raise _NoFormulaError(
            tr(
                "a size of {first:,} in one small model is {second:,} in the next, which no formula gives",
                first=first,
                second=second,
            )
        )
    return formula


def _largest_miss(segments: Sequence[Segment], dimensions: Dimensions, check: SmallModelPass) -> float:
    """Return the most by which any tensor was missed, as a share of it. A small one may be large in truth."""
    entries = itertools.chain(*(each.forward for each in segments), *(each.backward for each in reversed(segments)))
    expected = [entry.sign * entry.size.at(dimensions) for entry in entries if isinstance(entry, SegmentChange)]
    seen = [entry.size for entry in check.entries if isinstance(entry, MemoryChange)]
    if len(expected) != len(seen):
        raise _NoFormulaError(
            tr(
                "a third small model allocated and freed {seen:,} times, where {expected:,} were forecast",
                seen=len(seen),
                expected=len(expected),
            )
        )
    return max(abs(size - true) / max(abs(true), _SMALL_TENSOR) for size, true in zip(expected, seen, strict=True))
