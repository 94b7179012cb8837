"""The errors of micro-batching."""


class UnsplittableError(ValueError):
    """Splitting would change the result. The message says why, and what to do."""


class WrongWeightsError(UnsplittableError):
    """A batch has shown its predicted weights to be wrong. They have been corrected, and the work must be redone."""
