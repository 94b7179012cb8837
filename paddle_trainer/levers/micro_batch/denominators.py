"""Finds the means in a loss, and what each divides by, while the loss is computed.

Whatever the model, a mean ends in one of a few operations: Paddle's `mean`, or a sum divided by a count.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle

from paddle_trainer.compat import operators
from paddle_trainer.compat.autograd import differentiable_zeros, gradients_kept_while_compiling
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.random_state import preserved_paddle_random_state
from paddle_trainer.levers.micro_batch.splitting import Rows, Splitter, spans
from paddle_trainer.nesting import read_together
from paddle_trainer.protocols import Batch, Call, PaddleLayer, Tensor

_EPSILON = 1e-4  # at most this is added to a count to keep it from being zero


class Site(NamedTuple):
    """Tells one mean from another, from pass to pass."""

    file: str
    line: int
    occurrence: int
    occurrences: int


class Denominator(NamedTuple):
    """What a mean divides by. The figures stay on the device until `read_together`, so watching never waits for it."""

    divisor: Any
    total: Any = 1  # of what is divided, where it matters whether that is 0
    may_count_fillers: bool = False  # the masked positions that are made up for samples with none

    @property
    def is_doubtful(self) -> bool:
        """Whether it is 0 / 1, which may be one label with no loss, or a guard against no label at all."""
        return bool(self.total == 0 and self.divisor == 1)

    @property
    def value(self) -> float:
        if self.total == 0 and (self.divisor <= _EPSILON or self.may_count_fillers):
            return 0
        return float(self.divisor)


@dataclass
class Mean:
    tensor: Tensor
    denominator: Denominator


class MeanWatch:
    """Notes each mean in a loss, with what it divides by.

    `fillers` is the number of made-up masked positions. `replace` gives the loss another tensor in a mean's place.
    """

    def __init__(self, fillers: int = 0, replace: Callable[[Mean], Tensor] = lambda mean: mean.tensor) -> None:
        self._fillers = fillers
        self._replace = replace
        self._by_line: defaultdict[operators.CallSite, list[Mean]] = defaultdict(list)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with operators.MEAN.subscribed(self._on_mean), operators.DIVIDE.subscribed(self._on_divide):
            yield

    @property
    def means(self) -> dict[Site, Mean]:
        found = {}
        for (file, line), means in self._by_line.items():
            for occurrence, mean in enumerate(means):
                found[Site(file, line, occurrence, len(means))] = mean
        return found

    @property
    def denominators(self) -> dict[Site, Denominator]:
        return {site: mean.denominator for site, mean in self.means.items()}

    def _on_mean(self, mean: Call, values: Tensor, *args: object, **kwargs: object) -> object:
        if isinstance(values, paddle.Tensor) and values.shape == [0]:  # Paddle 2 would raise, and Paddle 3 give NaN
            return self._note(differentiable_zeros([], values.dtype), Denominator(0))
        result = mean(values, *args, **kwargs)
        if not isinstance(result, paddle.Tensor) or result.ndim or not values.ndim:
            return result
        count = math.prod(values.shape)
        if count == self._fillers:
            return self._note(result, Denominator(count, result.detach(), may_count_fillers=True))
        return self._note(result, Denominator(count))

    def _on_divide(self, divide: Call, total: Tensor, count: Tensor, *args: object, **kwargs: object) -> object:
        are_tensors = isinstance(total, paddle.Tensor) and isinstance(count, paddle.Tensor)
        if not are_tensors or total.ndim or math.prod(count.shape) != 1:
            return divide(total, count, *args, **kwargs)
        denominator = Denominator(_as_figure(count), _as_figure(total))
        is_empty = (denominator.divisor <= _EPSILON) & (denominator.total == 0)  # 0 / 0 would spoil the whole batch
        return self._note(divide(total, count + is_empty.astype(count.dtype), *args, **kwargs), denominator)

    def _note(self, tensor: Tensor, denominator: Denominator) -> Tensor:
        mean = Mean(tensor, denominator)
        self._by_line[operators.call_site()].append(mean)
        return self._replace(mean)


def _as_figure(tensor: Tensor) -> Tensor:
    return tensor.detach().astype("float32").reshape([])


class ExtraPasses:
    """Runs extra forward passes over some rows of a batch. They leave no mark on the model or on Paddle's generators.

    `loss_of` takes a batch and returns its loss, and undoes whatever else that does.
    """

    def __init__(self, model: PaddleLayer, loss_of: Callable[[Batch], Tensor]) -> None:
        self.model = model
        self.loss_of = loss_of
        self._is_static = is_static(model)

    def watching(self, watch: MeanWatch) -> contextlib.AbstractContextManager[None]:
        """Surround any pass on a micro-batch, an extra one or not."""
        if self._is_static:  # its means cannot be seen, so those of its eager passes must not be relied on either
            return gradients_kept_while_compiling(self.model)
        return watch.watching()

    def measure(self, splitter: Splitter, parts: Sequence[Rows]) -> list[dict[Site, float]]:
        """Find the denominators that the parts will have when they next run, dropout and all."""
        return self.read(splitter, parts, self._watch_each(splitter, parts))

    def read(
        self, splitter: Splitter, parts: Sequence[Rows], watched: list[dict[Site, Denominator]]
    ) -> list[dict[Site, float]]:
        """Bring each part's denominators from the device, and settle the doubtful ones."""
        by_part = []
        for rows, denominators in zip(parts, read_together(watched), strict=True):
            values = {site: denominator.value for site, denominator in denominators.items()}
            doubtful = [site for site, denominator in denominators.items() if denominator.is_doubtful]
            for site in self._guards_among(doubtful, splitter, rows):
                values[site] = 0
            by_part.append(values)
        return by_part

    def _guards_among(self, sites: list[Site], splitter: Splitter, rows: Rows) -> list[Site]:
        """Run every row twice. A true count of one then doubles, and a guard against dividing by zero does not."""
        if not sites:
            return []
        halves = [[rows[index] for index in span] for span in spans(len(rows), max(len(rows) // 2, 1))]
        doubled = read_together(self._watch_each(splitter, [half * 2 for half in halves]))
        return [site for site in sites if all(found[site].value <= 1 for found in doubled if site in found)]

    def _watch_each(self, splitter: Splitter, parts: Sequence[Rows]) -> list[dict[Site, Denominator]]:
        with preserved_paddle_random_state():
            return [self._watch(splitter, rows) for rows in parts]

    def _watch(self, splitter: Splitter, rows: Rows) -> dict[Site, Denominator]:
        batch = splitter.take(rows)
        watch = MeanWatch(splitter.fillers(rows))
        with paddle.no_grad(), self.watching(watch):
            self.loss_of(batch)
        return watch.denominators
