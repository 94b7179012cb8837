"""Forecasts a pass whose blocks run in chunks, from probes that cut each row in just two.

The second part stands for the last chunk, which is where a call peaks. The first stands for all earlier chunks. Their
results are still there by then, and nothing else of them is.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from paddle_trainer.levers.chunked_blocks.blocks import BlockChunking, BlockChunks
from paddle_trainer.planning.forecast import CHUNK_SHARE, SizedChange
from paddle_trainer.planning.formula import Dimensions, Formula
from paddle_trainer.protocols import PaddleLayer

HALF, QUARTER = 1 / 2, 1 / 4  # of a row, in the last chunk of a probe
_LAST = Formula.of(1 / HALF, CHUNK_SHARE)
_EARLIER = Formula.of(1 / HALF) - _LAST
# What a tensor may follow, each as a multiple of its size in a row that is cut in half. A mask has two such axes.
_FACTORS = (Formula.of(1), _LAST, _EARLIER, _LAST * _LAST, _LAST * _EARLIER, _EARLIER * _EARLIER)
_NOTHING = Formula.of(0)


class _TwoParts(BlockChunks):
    def __init__(self, last_positions: Callable[[int], int]) -> None:
        super().__init__(0)
        self._last_positions = last_positions

    def of(self, samples: int, length: int) -> Sequence[range]:
        cut = length - self._last_positions(length)
        return [part for part in (range(cut), range(cut, length)) if part]


@contextlib.contextmanager
def blocks_in_two_parts(model: PaddleLayer, last_positions: Callable[[int], int]) -> Iterator[None]:
    """Cut each row inside. `last_positions` takes its length, and gives that of the second part."""
    with BlockChunking(model, _TwoParts(last_positions), warn=lambda _: None).applied():  # the real pass will warn
        yield


def at_any_share(
    changes: Sequence[SizedChange], halved: Mapping[Any, int], quartered: Mapping[Any, int]
) -> list[SizedChange]:
    """Give the changes of a pass that was cut in half the dimension `CHUNK_SHARE`.

    `halved` and `quartered` are its tensors' sizes for one batch, with so much of a row in the last chunk.
    """
    ratios = {factor: factor.exactly_at({CHUNK_SHARE: QUARTER}) for factor in _FACTORS}

    def factor_of(tensor: Hashable) -> Formula:
        if tensor not in halved or tensor not in quartered:
            return Formula.of(1)
        ratio = quartered[tensor] / halved[tensor]
        return min(_FACTORS, key=lambda factor: abs(math.log(ratios[factor] / ratio)))

    return [change._replace(size=change.size * factor_of(change.tensor)) for change in changes]


def with_only_earlier_results(changes: Sequence[SizedChange], dimension: str, others: Dimensions) -> list[SizedChange]:
    """Drop the tensors of the first part, but for those that are there when the parts' results are joined.

    `dimension` sizes the last chunk. `others` has a value for each of the rest.
    """
    sizes = {change.size for change in changes}
    following = {size for size in sizes if any(dimension in term.dimensions for term in size.terms)}
    of_first_part = {size for size in following if size.at({**others, dimension: 0})}
    alive: set[Hashable] = set()
    results: set[Hashable] = set()
    for change in changes:
        if change.sign < 0:
            alive.discard(change.tensor)
        elif change.size in of_first_part:
            alive.add(change.tensor)
        elif "concat" in change.operator and change.size not in following and not change.size.is_constant:
            results |= alive
    kept = list(changes)
    for index, change in enumerate(changes):
        if change.size in of_first_part and change.tensor not in results:
            kept[index] = change._replace(size=_NOTHING)
    return kept
