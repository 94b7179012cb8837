"""The things in a batch that a loss might divide by, counted row by row."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from paddle_trainer.microbatch.nesting import on_host
from paddle_trainer.microbatch.splitting import Rows, Splitter

Counts = dict[str, Any]  # by name, an array with a number for each row

ROWS = "rows"
NOTHING = "nothing"  # what a sum divides by

_MEASURES: dict[str, Callable[[Any], Any]] = {
    "not -100": lambda values: values != -100,
    "not -1": lambda values: values != -1,
    "not 0": lambda values: values != 0,
    "above 0": lambda values: values > 0,
    "sum": lambda values: np.maximum(values, 0),
}


def count_by_row(splitter: Splitter, wanted: Collection[str] | None = None) -> Counts:
    """All counts or, to spare copies from the device, those wanted. `ROWS` is always there, and first."""
    counts: Counts = {ROWS: np.ones(splitter.rows)}
    for field, array, by_row in _fields(splitter):
        names = {f"{field}: {name}": measure for name, measure in _MEASURES.items()}
        if chosen := [name for name in names if wanted is None or name in wanted]:
            values = on_host(array)
            counts |= {name: by_row(names[name](values)) for name in chosen}
    if splitter.positions:
        counts["masked positions"] = np.bincount(splitter.positions.owners, minlength=splitter.rows)
    return counts


def _fields(splitter: Splitter) -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
    """Those shaped like labels or masks: a value for each row or each token."""
    for path, array in splitter.arrays.items():
        if array.ndim <= 2 or (array.ndim == 3 and array.shape[2] == 1):
            yield path, array, _row_sums
            if array.ndim > 1:
                yield f"{path}[:, 1:]", array, lambda values: _row_sums(values[:, 1:])
    if positions := splitter.positions:
        for name, array in positions.fields.items():
            yield name, array, lambda values: np.bincount(positions.owners, _row_sums(values), splitter.rows)


def _row_sums(values: Any) -> Any:
    return values.sum(axis=tuple(range(1, values.ndim)), dtype=np.float64)


def normalised(amounts: Sequence[float], parts: Sequence[Rows]) -> Any:
    """Each part's share. Where there is nothing to share, the parts count by their rows."""
    values = np.asarray(amounts if sum(amounts) else [len(rows) for rows in parts], np.float64)
    return values / values.sum()


def shares(counts: Counts, name: str, parts: Sequence[Rows]) -> Any:
    if name == NOTHING:
        return np.ones(len(parts))
    return normalised([counts[name][rows].sum() for rows in parts], parts)


def agree(first: Any, second: Any) -> bool:
    return bool(np.all(np.abs(first - second) <= 1e-5 * np.abs(second)))


def telling_rows(counts: Counts, names: Sequence[str], wanted: int) -> list[int]:
    """The rows on which these counts disagree the most: first those of one extreme, then those of the other."""
    useful = [counts[name] for name in names if name != NOTHING and counts[name].any()] or [counts[ROWS]]
    by_row = [count / count.sum() for count in useful]
    gap = max((other - by_row[0] for other in by_row), key=lambda gaps: np.abs(gaps).sum())
    order = np.argsort(gap, kind="stable").tolist()
    return [*order[: wanted // 2], *order[len(order) - (wanted - wanted // 2) :]]
