"""Learns the usual shape of each named input of a model, and tells which one of a call is far larger."""

import math
from collections.abc import Mapping
from typing import Generic, TypeVar

from paddle_trainer.trace.records import UnusualField

T = TypeVar("T")
Shapes = Mapping[str, tuple[int, ...]]  # by the name of a field

MOST_FIELDS = 64
_CLASSES_IN_A_DOUBLING = 16
_LARGE = 0.9  # the quantile that a large but ordinary batch has
_TIMES_THE_LARGE = 2
_TIMES_THE_USUAL = 4  # multi-scale training stays below this
_DOUBT = 32  # shared among the calls that were seen, and added to that: a few calls say little about what is usual


class SizeHistogram(Generic[T]):
    """Counts things by their size, in classes that are 4% wide. Each class keeps its largest thing."""

    def __init__(self) -> None:
        self.count = 0
        self._counts: dict[int, int] = {}
        self._largest: dict[int, tuple[int, T]] = {}

    def add(self, size: int, thing: T, count: int = 1) -> None:
        """`size` must be above 0."""
        number = int(_CLASSES_IN_A_DOUBLING * math.log2(size))
        self.count += count
        self._counts[number] = self._counts.get(number, 0) + count
        if number not in self._largest or size > self._largest[number][0]:
            self._largest[number] = size, thing

    def quantile(self, share: float) -> T:
        """Return the thing that this share is no larger than. Unless it is the only one, that is never the largest."""
        rank = int(share * (self.count - 1))
        for number in sorted(self._counts):
            rank -= self._counts[number]
            if rank < 0:
                break
        return self._largest[number][1]

    def largest_below(self, limit: float) -> T:
        return max((pair for pair in self._largest.values() if pair[0] < limit), key=lambda pair: pair[0])[1]


class UsualShapes:
    """The shapes that one model's inputs have had, in bounded memory.

    `add` each call that has succeeded, or a fair sample of them. A call may be judged before or after it is added.
    """

    def __init__(self) -> None:
        self._fields: dict[str, SizeHistogram[tuple[int, ...]]] = {}
        self._most_elements: dict[str, int] = {}
        self._last: Shapes = {}
        self._repeats = 0  # of the last, not yet counted

    def add(self, shapes: Shapes) -> None:
        """Count a call. It keeps the mapping, which must not change afterwards."""
        if shapes != self._last:
            self._count_repeats()
            self._last = shapes
        self._repeats += 1

    def is_outdone_by(self, shapes: Shapes) -> bool:
        """Tell whether a field is larger than in any call so far. This is far quicker than `unusual`."""
        if shapes == self._last:
            return False
        self._count_repeats()
        return any(math.prod(shape) > self._most_elements.get(name, math.inf) for name, shape in shapes.items())

    def _count_repeats(self) -> None:
        repeats, self._repeats = self._repeats, 0
        if not repeats:
            return
        for name, shape in self._last.items():
            if name not in self._fields and len(self._fields) < MOST_FIELDS:
                self._fields[name] = SizeHistogram()
            size = math.prod(shape)
            if size > 0 and name in self._fields:
                self._fields[name].add(size, shape, repeats)
                self._most_elements[name] = max(size, self._most_elements.get(name, 0))

    def unusual(self, shapes: Shapes) -> UnusualField | None:
        """Find the field that is most unusual. Of several that are about as much, it is the largest."""
        self._count_repeats()
        found = list(filter(None, (self._judge(name, shape) for name, shape in shapes.items())))
        if not found:
            return None
        most = max(map(times_the_usual, found))
        alike = [field for field in found if 2 * times_the_usual(field) > most]
        return max(alike, key=lambda field: math.prod(field.shape))

    def _judge(self, name: str, shape: tuple[int, ...]) -> UnusualField | None:
        seen = self._fields.get(name)
        if seen is None or not seen.count:
            return None
        usual, large = seen.quantile(0.5), seen.quantile(_LARGE)
        times = _TIMES_THE_USUAL + _DOUBT / seen.count
        least = max(times * math.prod(usual), _TIMES_THE_LARGE * math.prod(large))
        if math.prod(shape) < least:
            return None
        return UnusualField(name=name, shape=shape, usual=usual, ordinary=seen.largest_below(least))


def times_the_usual(field: UnusualField) -> float:
    """Compare by the number of elements."""
    return math.prod(field.shape) / max(math.prod(field.usual), 1)
