"""The errors of micro-batching."""


class UnsplittableError(ValueError):
    """Splitting would change the result. The message says why, and what to do."""
