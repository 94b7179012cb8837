"""Counts what a loss may divide by in each row of a batch, such as its labels that are not -100."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from paddle_trainer.levers.micro_batch.splitting import Rows, Splitter
from paddle_trainer.nesting import read_together, select
from paddle_trainer.protocols import Call, Tensor

Numbers = NDArray[np.float64]
Shares = Numbers | Tensor  # of each part

_MEASURES: dict[str, Call] = {
    "not -100": lambda values: values != -100,
    "not -1": lambda values: values != -1,
    "not 0": lambda values: values != 0,
    "above 0": lambda values: values > 0,
    "sum": lambda values: values.clip(0),
}


class Count(NamedTuple):
    """One way to count: a measure of a field's values or, with no field, of the batch itself."""

    measure: str
    field: str | None = None
    skips_first_token: bool = False  # as a causal model does that shifts its labels

    def of(self, values: Any) -> Any:
        """Return what each of the field's values adds to the count."""
        if self.skips_first_token:
            values = values[:, 1:]
        return _MEASURES[self.measure](values)


RowCounts = dict[Count, Numbers]

ROWS = Count("rows")
NOTHING = Count("nothing")  # what a sum divides by
_POSITIONS = Count("masked positions")  # no message: an identifier


def count_by_row(splitter: Splitter, wanted: Collection[Count] | None = None) -> RowCounts:
    """Take all counts or, to spare copies from the device, those wanted. Those that need no copy come first."""
    positions = splitter.positions
    arrays = dict(splitter.arrays)
    by_row = {ROWS: np.ones(splitter.rows)}
    if positions:
        arrays |= positions.fields
        by_row[_POSITIONS] = np.bincount(positions.owners, minlength=splitter.rows).astype(float)
    counts = [count for count in _counts_of_fields(splitter) if wanted is None or count in wanted]
    on_host = read_together({count.field: arrays[count.field] for count in counts if count.field is not None})
    for count in counts:
        amounts = count.of(on_host[count.field])
        by_row[count] = amounts.sum(axis=tuple(range(1, amounts.ndim)), dtype=np.float64)
        if positions and count.field in positions.fields:
            by_row[count] = np.bincount(positions.owners, by_row[count], splitter.rows).astype(float)
    return by_row


def _counts_of_fields(splitter: Splitter) -> Iterator[Count]:
    """Give the counts of the fields that are shaped like labels or masks, with a value for each row or each token."""
    for field, array in splitter.arrays.items():
        if array.ndim <= 2 or (array.ndim == 3 and array.shape[2] == 1):
            yield from (Count(measure, field) for measure in _MEASURES)
            if array.ndim > 1:
                yield from (Count(measure, field, skips_first_token=True) for measure in _MEASURES)
    if splitter.positions:
        yield from (Count(measure, field) for field in splitter.positions.fields for measure in _MEASURES)


def normalised(amounts: Sequence[float], parts: Sequence[Rows]) -> Numbers:
    """Turn each part's amount into its share. Where there is nothing to share, the parts count by their rows."""
    if not sum(amounts):
        amounts = [len(rows) for rows in parts]
    values = np.asarray(amounts, np.float64)
    return values / float(values.sum())


def shares(by_row: RowCounts, count: Count, parts: Sequence[Rows]) -> Numbers:
    """Return each part's share of a count."""
    if count == NOTHING:
        return np.ones(len(parts))
    return normalised([by_row[count][rows].sum() for rows in parts], parts)


def shares_without_waiting(splitter: Splitter, count: Count, parts: Sequence[Rows]) -> Shares | None:
    """Return `shares`, left on the device if the field is a tensor. Return None if the batch lacks the field."""
    array = None
    if count.field is not None:
        array = splitter.arrays.get(count.field)
    if not isinstance(array, paddle.Tensor):
        by_row = count_by_row(splitter, [count])
        if count not in by_row:
            return None
        return shares(by_row, count, parts)
    by_value = count.of(array.detach().astype("float32")).astype("float32")
    amounts = paddle.stack([select(by_value, rows).sum() for rows in parts])
    rows_in_parts = paddle.to_tensor([float(len(rows)) for rows in parts], "float32", amounts.place)
    amounts += rows_in_parts * (amounts.sum() == 0).astype("float32")
    on_device: Tensor = amounts / amounts.sum()
    return on_device


def agree(first: Numbers, second: Numbers) -> bool:
    return bool(np.all(np.abs(first - second) <= 1e-5 * np.abs(second)))


def most_different_rows(by_row: RowCounts, counts: Sequence[Count], wanted: int) -> list[int]:
    """Pick the rows on which these counts disagree most: first those of one extreme, then those of the other."""
    useful = [by_row[count] for count in counts if count != NOTHING and by_row[count].any()] or [by_row[ROWS]]
    fractions = [amounts / amounts.sum() for amounts in useful]
    differences = [other - fractions[0] for other in fractions]
    largest = max(differences, key=lambda difference: np.abs(difference).sum())
    order = np.argsort(largest, kind="stable").tolist()
    lowest = wanted // 2
    highest = wanted - lowest
    return [*order[:lowest], *order[len(order) - highest :]]
