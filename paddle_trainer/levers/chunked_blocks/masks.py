"""Makes the rows of a causal mask that one chunk of queries needs, so that the whole square never exists."""

from dataclasses import dataclass

import paddle

from paddle_trainer.protocols import Call, Tensor


@dataclass(frozen=True, eq=False)
class LazyMask:
    """A call of upstream's `make` that has been put off. It goes through the blocks in the place of the mask."""

    make: Call  # takes which keys count, the queries' shape and the number of keys before them
    padding: Tensor  # for each sample, which keys count
    queries: int

    def rows(self, queries: range) -> Tensor:
        """Ask for them as if all earlier tokens were in a cache.

        The later keys are masked, and not left out: a query that may see no key, as in left padding, attends to all.
        """
        samples, keys = self.padding.shape
        cached = keys - self.queries
        seen = cached + queries.stop
        shape = samples, len(queries)
        parts = [self.make(self.padding[:, :seen], shape, cached + queries.start)]
        if seen < keys:
            parts.append(self.make(paddle.zeros([*shape, keys - seen], "bool"), shape, 0))
        with paddle.amp.auto_cast(enable=False):
            rows: Tensor = paddle.concat(parts, -1)
        return rows

    def whole(self) -> Tensor:
        return self.rows(range(self.queries))


def causal_rows(queries: range, samples: int, keys: int, dtype: object) -> Tensor:
    """Make the rows that PaddleNLP's attention means by no mask. Left to itself, it would put each chunk first."""
    lowest = paddle.full([samples, 1, len(queries), keys], paddle.finfo(dtype).min, dtype)
    rows: Tensor = paddle.triu(lowest, diagonal=queries.start + 1)
    return rows
