"""Makes room on the stack for our wrappers, so that a program recurses as deep as it does without them."""

import sys

WRAPPERS_FRAMES = 100  # those around an outermost call, and what our code calls at the program's deepest point
_HIGHEST_LIMIT = 2**30

_programs_limit = _our_limit = sys.getrecursionlimit()
_added = 0


def add_frames(frames: int) -> None:
    """Raise Python's recursion limit, or lower it again. The program's own limit stays underneath."""
    global _programs_limit, _our_limit, _added
    current = sys.getrecursionlimit()
    if current != _our_limit:  # the program has set it
        _programs_limit = current
    _added += frames
    _our_limit = _programs_limit + _added
    if _our_limit > _HIGHEST_LIMIT:
        _our_limit = max(_HIGHEST_LIMIT, _programs_limit)
    sys.setrecursionlimit(_our_limit)


class MoreRecursion:
    """Inside, the recursion limit is higher by so many frames. Such blocks may end in any order."""

    def __init__(self, frames: int = WRAPPERS_FRAMES) -> None:
        self._frames = frames

    def __enter__(self) -> None:
        add_frames(self._frames)

    def __exit__(self, *_: object) -> None:
        add_frames(-self._frames)
