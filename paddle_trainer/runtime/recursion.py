"""Makes room on the stack for our wrappers, so that a program recurses as deep as it does without them."""

import sys

WRAPPERS_FRAMES = 100  # those around an outermost call, and what our code calls at the program's deepest point


class MoreRecursion:
    """Inside, the recursion limit is higher by so many frames. A limit that the program sets meanwhile stays."""

    __slots__ = ("_earlier", "_frames")

    def __init__(self, frames: int = WRAPPERS_FRAMES) -> None:
        self._frames = frames

    def __enter__(self) -> None:
        self._earlier = sys.getrecursionlimit()
        sys.setrecursionlimit(self._raised())

    def __exit__(self, *_: object) -> None:
        if sys.getrecursionlimit() == self._raised():
            sys.setrecursionlimit(self._earlier)

    def _raised(self) -> int:
        return min(self._earlier + self._frames, 2**31 - 1)
