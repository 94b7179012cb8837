"""When to go back to a faster choice that has run out of memory."""

_NARROW = 0.75  # of the width of the rows that did not fit
_STEPS_AT_FULL_WIDTH = 100


class Backoff:
    """Tells when to try again what has run out of memory.

    Steps with narrower rows than those that failed soon earn a try, so one long batch is soon forgotten. Each failure
    after a try doubles the wait, so a run of n steps wastes about log(n) attempts.
    """

    def __init__(self) -> None:
        self._failed_width = self._credit = 0
        self._price = _STEPS_AT_FULL_WIDTH
        self._has_tried = False

    def failed(self, width: int) -> None:
        self._price *= 2 if self._has_tried else 1
        self._failed_width, self._credit, self._has_tried = width, 0, False

    def is_due_after(self, width: int) -> bool:
        """A step went well, with rows of at most this width."""
        self._credit += _STEPS_AT_FULL_WIDTH if width <= _NARROW * self._failed_width else 1
        if self._credit < self._price:
            return False
        self._credit, self._has_tried = 0, True
        return True
