"""What a loss divides by: watched while the loss is computed, and counted in the batch.

Whatever the model, a mean ends in one of a few operations: Paddle's `mean`, or a sum divided by a count.
"""

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, cast

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import _C_ops

from paddle_trainer.compat.autograd import differentiable_zeros, gradients_kept_while_compiling
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.levers.micro_batch.splitting import Rows, Splitter, spans
from paddle_trainer.nesting import read_together, select
from paddle_trainer.protocols import Array, Batch, Call, Layer, Tensor

Numbers = NDArray[np.float64]
Shares = Numbers | Tensor  # of each part
Counts = dict[str, Numbers]  # by name, a number for each row

_PADDLE = str(Path(paddle.__file__).parent / "_")[:-1]
_OURS = str(Path(__file__).parent / "_")[:-1]
_EPSILON = 1e-4  # at most this is added to a count to keep it from being zero
ROWS = "rows"
NOTHING = "nothing"  # what a sum divides by
_POSITIONS = "masked positions"
_SHIFTED = "[:, 1:]"
_MEASURES: dict[str, Call] = {
    "not -100": lambda values: values != -100,
    "not -1": lambda values: values != -1,
    "not 0": lambda values: values != 0,
    "above 0": lambda values: values > 0,
    "sum": lambda values: values.clip(0),
}


class Site(NamedTuple):
    """Tells one mean from another, from pass to pass."""

    file: str
    line: int
    occurrence: int
    occurrences: int


class Denominator(NamedTuple):
    """Its figures stay on the device until `read_together`, so that watching never waits for it."""

    divisor: Any
    total: Any = 1  # of what is divided, where it matters whether that is 0
    stands_for_none: int | None = None  # with a total of 0, this divisor was made up

    @property
    def is_doubtful(self) -> bool:
        """0 / 1 may be one label with no loss, or a guard against no label at all."""
        return bool(self.total == 0 and self.divisor == 1 and self.stands_for_none is None)

    @property
    def value(self) -> float:
        is_empty = self.total == 0 and (self.divisor <= _EPSILON or self.divisor == self.stands_for_none)
        return 0 if is_empty else float(self.divisor)


@dataclass
class Mean:
    tensor: Tensor
    denominator: Denominator


class MeanWatch:
    """Notes each mean in a loss, with what it divides by.

    `fillers` is the number of made-up masked positions. `tap` may replace each mean as it is made.
    """

    def __init__(self, fillers: int = 0, tap: Callable[[Mean], Tensor] = lambda mean: mean.tensor) -> None:
        self._fillers = fillers
        self._tap = tap
        self._seen: defaultdict[tuple[str, int], list[Mean]] = defaultdict(list)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            intercepted(_C_ops, "mean", self._mean),
            intercepted(_C_ops, "mean_all", self._mean),
            intercepted(_C_ops, "divide", self._divide),
            intercepted(paddle.Tensor, "__truediv__", self._divide),
        ):
            yield

    @property
    def means(self) -> dict[Site, Mean]:
        return {
            Site(*place, index, len(means)): mean
            for place, means in self._seen.items()
            for index, mean in enumerate(means)
        }

    @property
    def denominators(self) -> dict[Site, Denominator]:
        return {site: mean.denominator for site, mean in self.means.items()}

    def _mean(self, mean: Call, values: Tensor, *args: object, **kwargs: object) -> object:
        if isinstance(values, paddle.Tensor) and values.shape == [0]:  # Paddle 2 would raise, and Paddle 3 give NaN
            return self._note(Mean(differentiable_zeros([], values.dtype), Denominator(0)))
        result = mean(values, *args, **kwargs)
        if not isinstance(result, paddle.Tensor) or result.ndim or not values.ndim:
            return result
        count = math.prod(values.shape)
        may_be_fillers = count == self._fillers
        return self._note(
            Mean(result, Denominator(count, result.detach(), count) if may_be_fillers else Denominator(count))
        )

    def _divide(self, divide: Call, total: Tensor, count: Tensor, *args: object, **kwargs: object) -> object:
        is_mean = isinstance(total, paddle.Tensor) and isinstance(count, paddle.Tensor) and not total.ndim
        if not is_mean or math.prod(count.shape) != 1:
            return divide(total, count, *args, **kwargs)
        figures: list[paddle.Tensor] = [each.detach().astype("float32").reshape([]) for each in (count, total)]
        is_empty = (figures[0] <= _EPSILON) & (figures[1] == 0)  # 0 / 0 would spoil the whole batch
        is_paddles_guard = _caller(_OURS).f_code.co_filename.startswith(_PADDLE)  # as in cross_entropy
        denominator = Denominator(figures[0], figures[1], 1 if is_paddles_guard else None)
        return self._note(Mean(divide(total, count + is_empty.astype(count.dtype), *args, **kwargs), denominator))

    def _note(self, mean: Mean) -> Tensor:
        caller = _caller(_OURS, _PADDLE)
        self._seen[caller.f_code.co_filename, caller.f_lineno].append(mean)
        return self._tap(mean)


def _caller(*skipped_folders: str) -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(skipped_folders):
        frame = frame.f_back
    return frame


class Passes:
    """Extra forward passes over some rows of a batch. They leave no mark on the model or on Paddle's random state.

    `loss_of` takes a batch and returns its loss, and undoes whatever else that does.
    """

    def __init__(self, model: Layer, loss_of: Callable[[Batch], Tensor]) -> None:
        self.model = model
        self.loss_of = loss_of
        self._static = is_static(model)

    def watching(self, watch: MeanWatch) -> contextlib.AbstractContextManager[None]:
        """A compiled model's means cannot be seen, so those of its eager passes must not be relied on either."""
        return gradients_kept_while_compiling(self.model) if self._static else watch.watching()

    def measure(self, splitter: Splitter, parts: Sequence[Rows]) -> list[dict[Site, float]]:
        """The denominators that the parts will have when they next run, dropout and all."""
        with preserved_paddle_random_state():
            seen = [self._denominators(splitter, rows) for rows in parts]
        return self.resolve(splitter, parts, seen)

    def resolve(
        self, splitter: Splitter, parts: Sequence[Rows], seen: list[dict[Site, Denominator]]
    ) -> list[dict[Site, float]]:
        return [self._resolve(splitter, *pair) for pair in zip(parts, read_together(seen), strict=True)]

    def _resolve(self, splitter: Splitter, rows: Rows, seen: dict[Site, Denominator]) -> dict[Site, float]:
        found = {site: denominator.value for site, denominator in seen.items()}
        if doubtful := [site for site, denominator in seen.items() if denominator.is_doubtful]:
            # With every row twice, a true count of one doubles. A guard against dividing by zero does not.
            pieces = [[rows[index] for index in span] for span in spans(len(rows), max(len(rows) // 2, 1))]
            with preserved_paddle_random_state():
                doubled = read_together([self._denominators(splitter, piece * 2) for piece in pieces])
            found |= {site: 0 for site in doubtful if all(each[site].value <= 1 for each in doubled if site in each)}
        return found

    def _denominators(self, splitter: Splitter, rows: Rows) -> dict[Site, Denominator]:
        batch, watch = splitter.take(rows), MeanWatch(splitter.fillers(rows))
        with paddle.no_grad(), self.watching(watch):
            self.loss_of(batch)
        return watch.denominators


def count_by_row(splitter: Splitter, wanted: Collection[str] | None = None) -> Counts:
    """All counts or, to spare copies from the device, those wanted. Those that need no copy come first."""
    counts: Counts = {ROWS: np.ones(splitter.rows)}
    if splitter.positions:
        counts[_POSITIONS] = np.bincount(splitter.positions.owners, minlength=splitter.rows).astype(float)
    fields = {field: array for field, array in _fields(splitter) if wanted is None or _names(field).keys() & wanted}
    for field, values in read_together(fields).items():
        for name, measure in _names(field).items():
            sums = measure(_counted(field, values)).sum(axis=tuple(range(1, values.ndim)), dtype=np.float64)
            if splitter.positions and field in splitter.positions.fields:
                sums = np.bincount(splitter.positions.owners, sums, splitter.rows)
            counts[name] = sums
    return counts


def shares_without_waiting(splitter: Splitter, name: str, parts: Sequence[Rows]) -> Shares | None:
    """As `shares` gives them, but left on the device if the count is in a tensor."""
    field = name.rpartition(": ")[0]
    array = splitter.arrays.get(field.removesuffix(_SHIFTED))
    if not isinstance(array, paddle.Tensor):
        counts = count_by_row(splitter, [name])
        return shares(counts, name, parts) if name in counts else None
    values = _counted(field, array).detach().astype("float32")
    measured = _names(field)[name](values).astype("float32")
    amounts = paddle.stack([select(measured, rows).sum() for rows in parts])
    by_rows = paddle.to_tensor([float(len(rows)) for rows in parts], "float32", amounts.place)
    amounts += by_rows * (amounts.sum() == 0).astype("float32")
    return cast(Tensor, amounts / amounts.sum())


def _counted(field: str, values: Any) -> Any:
    return values[:, 1:] if field.endswith(_SHIFTED) else values


def _names(field: str) -> dict[str, Call]:
    return {f"{field}: {name}": measure for name, measure in _MEASURES.items()}


def _fields(splitter: Splitter) -> Iterator[tuple[str, Array]]:
    """Those shaped like labels or masks: a value for each row or each token."""
    for path, array in splitter.arrays.items():
        if array.ndim <= 2 or (array.ndim == 3 and array.shape[2] == 1):
            yield path, array
            if array.ndim > 1:
                yield path + _SHIFTED, array
    if splitter.positions:
        yield from splitter.positions.fields.items()


def normalised(amounts: Sequence[float], parts: Sequence[Rows]) -> Numbers:
    """Each part's share. Where there is nothing to share, the parts count by their rows."""
    values = np.asarray(amounts if sum(amounts) else [len(rows) for rows in parts], np.float64)
    return values / float(values.sum())


def shares(counts: Counts, name: str, parts: Sequence[Rows]) -> Numbers:
    if name == NOTHING:
        return np.ones(len(parts))
    return normalised([counts[name][rows].sum() for rows in parts], parts)


def agree(first: Numbers, second: Numbers) -> bool:
    return bool(np.all(np.abs(first - second) <= 1e-5 * np.abs(second)))


def telling_rows(counts: Counts, names: Sequence[str], wanted: int) -> list[int]:
    """The rows on which these counts disagree the most: first those of one extreme, then those of the other."""
    useful = [counts[name] for name in names if name != NOTHING and counts[name].any()] or [counts[ROWS]]
    by_row = [count / count.sum() for count in useful]
    gap = max((other - by_row[0] for other in by_row), key=lambda gaps: np.abs(gaps).sum())
    order = np.argsort(gap, kind="stable").tolist()
    return [*order[: wanted // 2], *order[len(order) - (wanted - wanted // 2) :]]
