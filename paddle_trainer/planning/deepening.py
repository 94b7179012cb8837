"""Forecasts a pass through all of a model's blocks, from probes that ran only a few.

A block's changes are repeated for each copy of it: from the first copy to the last in forward, and the other way in
backward. A copy frees its own tensors, and those that a neighbour hands it, such as the hidden state and its gradient.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paddle_trainer.planning.forecast import PassForecast

_BEFORE_THE_BLOCKS = -1


class _Stretch(NamedTuple):
    """A part of the probed pass. The head's forward is that of a block after the last."""

    block: int
    is_backward: bool


class _TensorCopy(NamedTuple):
    made_by: int  # the index of the probed change that first names the tensor
    copy: int  # of that change's block


def deepened(probed: PassForecast, copies: Sequence[int]) -> PassForecast:
    """Repeat each block of a pass so many times. Its changes have the marks of `BlockList.run_with_marks`."""
    if max(copies, default=1) == 1:
        return probed
    repeater = _Repeater(probed, copies)
    indices, tensors = [], []
    turn = 0
    for stretch, changes in itertools.groupby(range(len(probed.changes)), repeater.stretches.__getitem__):
        for own_indices, own_tensors in repeater.repeat(stretch, list(changes)):
            indices.append(np.asarray(own_indices, int))
            tensors.append(np.asarray(own_tensors, int))
            if not stretch.is_backward:
                turn += len(own_indices)
    return probed.rearranged(np.concatenate(indices), np.concatenate(tensors), turn)


class _Repeater:
    def __init__(self, probed: PassForecast, copies: Sequence[int]) -> None:
        self._changes = probed.changes
        self._copies = defaultdict(lambda: 1, enumerate(copies))
        self.stretches = []
        for index, change in enumerate(probed.changes):
            block = change.mark if isinstance(change.mark, int) else _BEFORE_THE_BLOCKS
            is_backward = index >= probed.turn
            if is_backward:
                block = min(block, len(copies) - 1)
            self.stretches.append(_Stretch(block, is_backward))
        first_named: dict[Hashable, int] = {}
        self._made_by = [first_named.setdefault(change.tensor, index) for index, change in enumerate(probed.changes)]
        self._counterparts = self._pair_handed_tensors()

    def repeat(self, stretch: _Stretch, changes: list[int]) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """Yield, a few at a time, the changes of all copies of a stretch, and the number of the tensor of each."""
        copies = range(self._copies[stretch.block])
        pieces = [(list(piece), step) for step, piece in itertools.groupby(changes, self._step_from_maker)]
        makers = [np.array([self._made_by[index] for index in piece]) for piece, _ in pieces]
        for copy in reversed(copies) if stretch.is_backward else copies:
            for (piece, step), made_by in zip(pieces, makers, strict=True):
                if step == 0:
                    yield piece, (made_by + copy * len(self._changes)).tolist()
                    continue
                for index in piece:
                    freed = self._freed_by(index, copy)
                    yield [index] * len(freed), [each.made_by + each.copy * len(self._changes) for each in freed]

    def _step_from_maker(self, index: int) -> int:
        """Return how many blocks further on a change is than the one that made its tensor."""
        return self.stretches[index].block - self.stretches[self._made_by[index]].block

    def _freed_by(self, index: int, copy: int) -> list[_TensorCopy]:
        """List what one copy of a block frees, where the probe freed a tensor of another block."""
        made_by, step = self._made_by[index], self._step_from_maker(index)
        own_copies = self._copies[self.stretches[index].block]
        makers = range(self._copies[self.stretches[made_by].block])
        if abs(step) > 1:  # it outlives its neighbours, as a cache of keys does
            last_to_run = 0 if self.stretches[index].is_backward else own_copies - 1
            return [_TensorCopy(made_by, maker) for maker in makers if copy == last_to_run]
        if not 0 <= copy - step < own_copies:  # the neighbour is the one that the probe had
            return [_TensorCopy(made_by, makers[-1] if step > 0 else 0)]
        if made_by in self._counterparts:
            return [_TensorCopy(self._counterparts[made_by], copy - step)]
        return []  # so a tensor with no counterpart stays until the pass ends

    def _pair_handed_tensors(self) -> dict[int, int]:
        """Pair each tensor that a block is handed with the one of the same size that it hands on in the same way."""
        handed: defaultdict[tuple[_Stretch, int, Hashable], list[int]] = defaultdict(list)
        for index, change in enumerate(self._changes):
            made_by, step = self._made_by[index], self._step_from_maker(index)
            if abs(step) == 1:
                handed[self.stretches[made_by], step, change.size].append(made_by)
        counterparts: dict[int, int] = {}
        for (maker, step, size), received in handed.items():
            handed_on = handed.get((maker._replace(block=maker.block + step), step, size), [])
            counterparts |= dict(zip(sorted(received, reverse=True), sorted(handed_on, reverse=True), strict=False))
        return counterparts
