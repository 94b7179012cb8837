"""Makes room on the stack for our wrappers, so that a program recurses as deep as it does without them."""

import sys

_WRAPPERS_FRAMES = 100  # those around an outermost call, and what our code calls at the program's deepest point
_HIGHEST_LIMIT = 2**30


class _Limit:
    """Python's recursion limit, as the program's own plus the frames that we have added."""

    def __init__(self) -> None:
        self._programs = self._ours = sys.getrecursionlimit()
        self._added = 0

    def add(self, frames: int) -> None:
        current = sys.getrecursionlimit()
        if current != self._ours:  # the program has set it
            self._programs = current
        self._added += frames
        self._ours = max(min(self._programs + self._added, _HIGHEST_LIMIT), self._programs)
        sys.setrecursionlimit(self._ours)


_limit = _Limit()


class MoreRecursion:
    """Inside, the recursion limit is higher by so many frames. Such blocks may end in any order."""

    def __init__(self, frames: int = _WRAPPERS_FRAMES) -> None:
        self._frames = frames

    def __enter__(self) -> None:
        _limit.add(self._frames)

    def __exit__(self, *_: object) -> None:
        _limit.add(-self._frames)
