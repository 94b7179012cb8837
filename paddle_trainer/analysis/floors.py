"""A series of any length in bounded memory."""

from collections.abc import Sequence

_MOST_POINTS = 128


class Floors:
    """The lowest value in each of at most 128 equal windows. A leak lifts the floor; spikes and sawteeth do not."""

    def __init__(self) -> None:
        self.steps: list[int] = []  # where each window begins
        self.values: list[int] = []
        self._width = 1
        self._room = 0  # in the last window

    def extend(self, steps: Sequence[int], values: Sequence[int]) -> None:
        start = 0
        while start < len(values):
            if not self._room:
                self._open_window(steps[start], values[start])
            window = values[start : start + self._room]
            self.values[-1] = min(self.values[-1], *window)
            self._room -= len(window)
            start += len(window)

    def _open_window(self, step: int, value: int) -> None:
        if len(self.values) == _MOST_POINTS:
            self.steps = self.steps[::2]
            self.values = list(map(min, self.values[::2], self.values[1::2]))
            self._width *= 2
        self.steps.append(step)
        self.values.append(value)
        self._room = self._width
