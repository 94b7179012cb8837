"""Ways to keep a run of any length in bounded memory without losing a peak."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec.structs import astuple

from paddle_trainer.analysis.readings import peak_of, step_peak, step_wall
from paddle_trainer.analysis.step_totals import PHASES
from paddle_trainer.trace.records import AnyRecord, Step, Timing

T = TypeVar("T")
Point = tuple[int, int, int]  # bytes, at, step. Bytes come first, so that points compare by size.


class Buckets(Generic[T]):
    """At most `most` equal stretches of an axis, each with one value. Stretches double in width to make room."""

    def __init__(self, most: int, merge: Callable[[T, T], T]) -> None:
        self._most = max(most, 2)  # no widening ever joins the two sides of zero
        self._merge = merge
        self._shift = 0
        self._values: dict[int, T] = {}

    @property
    def is_thinned(self) -> bool:
        return self._shift > 0

    def add(self, position: int, value: T) -> None:
        self._put(position >> self._shift, value)
        while len(self._values) > self._most:
            narrow, self._values = self._values, {}
            self._shift += 1
            for key, kept in narrow.items():
                self._put(key >> 1, kept)

    def _put(self, key: int, value: T) -> None:
        earlier = self._values.get(key)
        self._values[key] = value if earlier is None else self._merge(earlier, value)

    def values(self) -> list[T]:
        return [self._values[key] for key in sorted(self._values)]


def _extremes(one: tuple[Point, Point], other: tuple[Point, Point]) -> tuple[Point, Point]:
    return (one[0] if one[0] < other[0] else other[0], one[1] if one[1] > other[1] else other[1])


class Curve:
    """Bytes over time. Thinning keeps the lowest and the highest point of each stretch, and the latest point."""

    def __init__(self, stretches: int) -> None:
        self._buckets = Buckets(stretches, _extremes)
        self._latest: Point | None = None

    @property
    def is_thinned(self) -> bool:
        return self._buckets.is_thinned

    def add(self, size: int | None, at: int, step: int) -> None:
        if size is not None:
            point = (size, at, step)
            self._buckets.add(at, (point, point))
            if self._latest is None or at >= self._latest[1]:
                self._latest = point

    def points(self) -> list[Point]:
        if self._latest is None:
            return []
        kept = {self._latest, *(point for pair in self._buckets.values() for point in pair)}
        return sorted(kept, key=lambda point: point[1:])


@dataclass(slots=True)
class StepBlock:
    """The times of neighbouring steps. On an accelerator, fewer steps may have phase times than have a wall time."""

    first: int
    last: int
    steps: int
    wall: int
    slowest: int
    timed: int
    phases: list[int]

    @classmethod
    def of(cls, record: Step | Timing) -> "StepBlock":
        wall = step_wall(record) if isinstance(record, Step) else None
        times = record.times
        phases = list(astuple(times)) if times else [0] * len(PHASES)
        return cls(record.step, record.step, wall is not None, wall or 0, wall or 0, times is not None, phases)

    def absorb(self, other: "StepBlock") -> "StepBlock":
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.steps += other.steps
        self.wall += other.wall
        self.slowest = max(self.slowest, other.slowest)
        self.timed += other.timed
        self.phases = [ours + theirs for ours, theirs in zip(self.phases, other.phases, strict=True)]
        return self


_EXTREMES: tuple[Callable[[Step], int | None], ...] = (
    step_wall,
    step_peak,
    lambda step: peak_of(step.rss),
    lambda step: peak_of(step.reserved),
)


def extreme_steps(records: Iterable[AnyRecord], stride: int) -> Iterator[AnyRecord]:
    """Of every `stride` steps, only the slowest and those that hold a memory peak. Other kinds of record all pass."""
    held: list[Step | Timing] = []
    steps = 0
    for record in records:
        if not isinstance(record, Step | Timing):
            yield record
            continue
        held.append(record)
        steps += isinstance(record, Step)
        if steps == stride:
            yield from _extremes_among(held)
            held, steps = [], 0
    yield from _extremes_among(held)


def _extremes_among(held: list[Step | Timing]) -> Iterator[Step | Timing]:
    steps = [record for record in held if isinstance(record, Step)]
    kept = set()
    for figure in _EXTREMES if steps else ():
        sizes = [figure(step) or 0 for step in steps]
        kept.add(steps[sizes.index(max(sizes))].step)
    return (record for record in held if isinstance(record, Timing) or record.step in kept)
