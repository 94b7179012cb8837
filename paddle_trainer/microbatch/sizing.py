"""Chooses the micro-batch size: halves it when memory runs out, and tries a larger one again later."""

_NARROW = 0.75  # of the width of the rows that did not fit
_STEPS_AT_FULL_WIDTH = 100


class Sizer:
    """`size` is None while batches run whole.

    Steps with narrower rows than those that failed soon earn a doubling, so one long batch is soon forgotten. Each
    failure after a doubling doubles the wait, so a run of n steps wastes about log(n) attempts.
    """

    def __init__(self, largest: int | None) -> None:
        self.size = largest
        self._earlier: list[int | None] = []
        self._failed_width = 0
        self._credit = 0
        self._price = _STEPS_AT_FULL_WIDTH
        self._has_grown = False

    @property
    def has_shrunk(self) -> bool:
        return bool(self._earlier)

    def shrink(self, rows: int, width: int) -> bool:
        """A batch of this many rows failed at the current size. False if no smaller size is left."""
        failed = min(self.size or rows, rows)
        if failed <= 1:
            return False
        self._earlier.append(self.size)
        self.size = (failed + 1) // 2
        self._failed_width, self._credit = width, 0
        if self._has_grown:
            self._price, self._has_grown = 2 * self._price, False
        return True

    def grow(self, width: int) -> bool:
        """A step went well, with rows of at most this width. True if the size has grown."""
        if not self._earlier:
            return False
        self._credit += _STEPS_AT_FULL_WIDTH if width <= _NARROW * self._failed_width else 1
        if self._credit < self._price:
            return False
        self.size, self._credit, self._has_grown = self._earlier.pop(), 0, True
        return True
