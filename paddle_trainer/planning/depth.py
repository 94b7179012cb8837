"""Lets a probe of a deep model run only a few of its blocks, each of which stands for those that are like it.

Which are alike is measured, in one small pass through all of them. `deepening` puts the others back into the forecast.
"""

import contextlib
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from paddle import nn

from paddle_trainer.compat.entry_points import LAYER_CALL
from paddle_trainer.compat.layer_state import tree
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.levers.replay.replay import floats_in
from paddle_trainer.planning.allocations import mark
from paddle_trainer.planning.probes import Run, record_smallest
from paddle_trainer.planning.samples import Samples
from paddle_trainer.protocols import Batch, Call, PaddleLayer

_FEWEST_BLOCKS = 6  # with fewer, finding out which are alike takes as long as it saves


class ProbedBlock(NamedTuple):
    """A block that a probe runs."""

    place: int  # in the model's list
    copies: int  # how many blocks it stands for: itself, and those that follow it
    behaviour: int  # equal for blocks that allocate the same
    is_recomputed: bool


class BlockList:
    """The list that holds a model's repeated blocks."""

    def __init__(self, model: PaddleLayer, container: nn.LayerList) -> None:
        self._container = container
        self._blocks = list(container)
        self._in_order_of_recomputing = list(repeated_blocks(model).values())
        self._behaviours = list(range(len(self._blocks)))

    @classmethod
    def of(cls, model: PaddleLayer) -> "BlockList | None":
        """Return None unless the model has a long one."""
        repeated = set(repeated_blocks(model).values())
        lists: list[nn.LayerList] = [layer for layer in tree(model) if type(layer) is nn.LayerList]
        of_blocks = [each for each in lists if repeated.issuperset(each) and _can_be_refilled(each)]
        longest = max(of_blocks, key=len, default=())
        if len(longest) < _FEWEST_BLOCKS:
            return None
        return cls(model, longest)

    def compare(self, run: Run, samples: Samples) -> list[ProbedBlock]:
        """Find out which blocks are alike. Return those to probe, or none if the model must keep them all.

        It must if a block behaves differently once others are gone, as where its place decides on recompute.
        """
        with self.holding_only(self.to_probe()):
            self._behaviours = self._measure_behaviours(run, samples)
        probed = self.to_probe()
        with self.holding_only(probed):
            among_few = self._measure_behaviours(run, samples)
        if among_few != [block.behaviour for block in probed]:
            return []
        return probed

    def to_probe(self, recompute_layers: int = 0) -> list[ProbedBlock]:
        """Pick one block from each run of like ones. The first and the last stand only for themselves."""
        recomputed = set(self._in_order_of_recomputing[:recompute_layers])
        first, *between, last = (
            ProbedBlock(place, 1, self._behaviours[place], block in recomputed)
            for place, block in enumerate(self._blocks)
        )
        runs = [list(run) for _, run in itertools.groupby(between, lambda each: (each.behaviour, each.is_recomputed))]
        return [first, *(run[0]._replace(copies=len(run)) for run in runs), last]

    @contextlib.contextmanager
    def holding_only(self, probed: Sequence[ProbedBlock]) -> Iterator[None]:
        """Take all other blocks out of the model for a while."""
        try:
            self._fill([self._blocks[block.place] for block in probed])
            yield
        finally:
            self._fill(self._blocks)

    def run_with_marks(self, run: Run, batch: Batch) -> object:
        """Mark in the recording where each block's forward and backward begin, with its present place in the list.

        The layer that follows the last one is marked as one more. Until then, the caller may hold that block's input.
        """
        places = {block: place for place, block in enumerate(self._container)}
        last_has_returned = False

        def on_layer_call(call: Call, layer: PaddleLayer, /, *args: object, **kwargs: object) -> object:
            nonlocal last_has_returned
            if last_has_returned and layer not in places:
                mark(len(places))
            last_has_returned = False
            if layer not in places:
                return call(layer, *args, **kwargs)
            place = places[layer]
            mark(place)  # under upstream's recompute, this call also begins its backward
            result = call(layer, *args, **kwargs)
            for output in floats_in(result)[:1]:
                if not output.stop_gradient:
                    output.register_hook(lambda _: mark(place))
            last_has_returned = place + 1 == len(places)
            return result

        with LAYER_CALL.subscribed(on_layer_call):
            return run(batch)

    def _fill(self, blocks: list[PaddleLayer]) -> None:
        del self._container[:]
        self._container.extend(blocks)

    def _measure_behaviours(self, run: Run, samples: Samples) -> list[int]:
        """Give each block in the list a checksum of its weights' shapes, and of what its forward makes and frees."""
        recording = record_smallest(partial(self.run_with_marks, run), samples)
        changes = defaultdict(list)
        for change, place in zip(recording.changes[: recording.turn], recording.latest_marks, strict=False):
            changes[place].append(change.size)
        behaviours = []
        for place, block in enumerate(self._container):
            weights = [(weight.shape, weight.stop_gradient) for weight in block.parameters()]
            behaviours.append(zlib.crc32(repr((type(block), weights, changes[place])).encode()))
        return behaviours


def _can_be_refilled(container: nn.LayerList) -> bool:
    """Refilling numbers the blocks from 0. A block that is listed twice has only one name here."""
    names = [name for name, _ in container.named_children()]
    return names == [str(place) for place in range(len(container))]
