"""Reads rows from a data set without changing what training will read from it."""

import copy
import heapq
import inspect
import itertools
import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import numpy as np
import paddle

from paddle_trainer.microbatch.nesting import ARRAYS, children, leaves, rebuild
from paddle_trainer.microbatch.random_state import preserved_random_state
from paddle_trainer.planning.errors import PlanningError

T = TypeVar("T")

MOST_ROWS_READ = 10_000
_ROWS_PEEKED = 64
_ROWS_KEPT = 16
_STATEFUL = (random.Random, np.random.Generator, np.random.RandomState, Iterator)


def twin(original: T) -> T:
    """A copy with counters, orders and generators of its own, which shares the data itself.

    Raises TypeError for one that holds something that can be read only once, such as a generator or an open file.
    """
    if inspect.isroutine(original) or not hasattr(original, "__dict__"):
        return original
    made = copy.copy(original)
    for name, value in vars(original).items():
        if isinstance(value, paddle.io.Dataset):
            vars(made)[name] = twin(value)
        elif isinstance(value, _STATEFUL):
            vars(made)[name] = copy.deepcopy(value)
        elif type(value) in (list, dict):
            vars(made)[name] = copy.copy(value)
    return made


def twin_if_possible(original: T) -> T:
    try:
        return twin(original)
    except TypeError:
        return original


def spread_over(dataset: Any) -> Iterator[Any]:
    """All rows of a small data set, and evenly spaced ones of a large one."""
    count = len(dataset)
    indices = np.linspace(0, count - 1, min(count, MOST_ROWS_READ)).round().astype(int)
    return (dataset[index] for index in indices.tolist())


def fresh(row: object) -> Any:
    """A copy for a collator, which may pop a row's fields or pad them in place."""
    if (pairs := children(row)) is None:
        return row
    return rebuild(row, [field.copy() if isinstance(field, list | dict | np.ndarray) else field for _, field in pairs])


def _field_lengths(row: object) -> list[int]:
    fields = [field for _, field in children(row) or [(0, row)]]
    return [len(field) if isinstance(field, Sized) and getattr(field, "ndim", 1) > 0 else 0 for field in fields]


def longest_rows(rows: Iterable[Any]) -> list[Any]:
    """The longest few, and the longest in each field."""
    overall: list[tuple[int, int, Any]] = []
    by_field: dict[int, tuple[int, int, Any]] = {}
    for index, row in enumerate(rows):
        lengths = _field_lengths(row)
        (heapq.heappush if len(overall) < _ROWS_KEPT else heapq.heappushpop)(overall, (sum(lengths), -index, row))
        for field, length in enumerate(lengths):
            by_field[field] = max(by_field.get(field, (-1, 0, None)), (length, -index, row))
    return list({index: row for _, index, row in (*sorted(overall, reverse=True), *by_field.values())}.values())


def peek(dataset: Any, replace: Callable[[Any], object], *, has_workers: bool) -> list[Any]:
    """The first rows of iterable data. If reading used them up, `replace` gets a data set that yields them again."""
    try:
        first, second = twin(dataset), twin(dataset)
    except TypeError:
        if has_workers:  # each would go on from where this process stopped, in place of reading its own share
            raise PlanningError(
                "This iterable data can be read only once, so planning cannot look at it before the loader's workers "
                "do. Open its source inside __iter__, or set dataloader_num_workers=0."
            ) from None
        first, second = dataset, None
    with preserved_random_state():
        stream = iter(first)
        rows = list(itertools.islice(stream, _ROWS_PEEKED))
    with preserved_random_state():
        again = [] if second is None else list(itertools.islice(second, 1))
    if rows and not (again and _contents(again[0]) == _contents(rows[0])):
        replace(Resumed(dataset, itertools.chain(rows + again, stream)))
    return rows


def _contents(row: object) -> object:
    """Comparable with `==`, whatever arrays it holds."""
    return [np.asarray(leaf).tobytes() if isinstance(leaf, ARRAYS) else pickle.dumps(leaf) for leaf in leaves(row)]


class Resumed(paddle.io.IterableDataset):  # type: ignore[misc]
    """Iterable data whose next pass has already begun."""

    def __init__(self, dataset: Any, begun: Iterator[Any]) -> None:
        self._dataset = dataset
        self._begun: Iterator[Any] | None = begun

    def __iter__(self) -> Iterator[Any]:
        # A generator, because the loader makes iterators that it never reads.
        begun, self._begun = self._begun, None
        yield from self._dataset if begun is None else begun

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)
