"""Explains a phase's tensor peak from what was alive at the phase's edges."""

from collections.abc import Callable

from paddle_trainer.capture.census import Census
from paddle_trainer.trace.records import Breakdown
from paddle_trainer.units import KIB

# The loader's thread makes batches ahead, so the live bytes between steps are never quite still.
_NOISE_SHARE = 0.0025
_NOISE_BYTES = 64 * KIB

# Live bytes, the census, and the activations at one boundary between phases. A plain tuple: it is made very often.
Edge = tuple[int, Census, int]


class Edges:
    """Follows the boundaries between phases.

    A census walks every tensor, which is too slow for each boundary. Steady steps repeat, so a census is kept for each
    kind of boundary, and `verify` takes it again when a peak is about to be explained or the memory at rest moves.
    """

    def __init__(self, take_census: Callable[[], Census]) -> None:
        self._take_census = take_census
        self._kept: dict[object, Census] = {}
        self._before_pass: Edge | None = None
        self._kind: object = None
        self._at_rest: int | None = None
        self.previous: Edge = (0, Census(0, 0, 0), 0)
        self.latest = self.previous

    def begin_pass(self) -> None:
        """From the latest edge on, what the census does not explain of any rise is activations."""
        self._before_pass = self.latest

    def end_pass(self) -> None:
        self._before_pass = None

    def forget(self) -> None:
        self._kept.clear()

    def end_step(self) -> None:
        """Memory that stays after a step may be new gradients or optimizer state, as it is after the first."""
        live = self.latest[0]
        if self._at_rest is None:
            self.forget()
        elif abs(live - self._at_rest) > max(live * _NOISE_SHARE, _NOISE_BYTES):
            self.verify()
        else:
            return
        self._at_rest = live

    def add(self, live: int, kind: object) -> None:
        census = self._kept.get(kind)
        if census is None:
            census = self._kept[kind] = self._take_census()
        self._kind = kind
        self.previous, self.latest = self.latest, self._edge(live, census)

    def verify(self) -> None:
        live, kept, _ = self.latest
        census = self._take_census()
        if census != kept:
            self._kept = {self._kind: census}
            self.latest = self._edge(live, census)

    def _edge(self, live: int, census: Census) -> Edge:
        if self._before_pass is None:
            return live, census, 0
        live_before, census_before, _ = self._before_pass
        return live, census, max(live - live_before - (sum(census) - sum(census_before)), 0)

    def explain(self, peak: int, inputs: int) -> Breakdown:
        """The parts of the peak between the last two edges."""
        live, census, activations = max(self.latest, self.previous, key=lambda edge: edge[0])
        rest = live - sum(census) - activations
        # A batch from the loader's workers lies in shared memory, which Paddle does not count.
        inputs = min(inputs, max(rest, 0))
        return Breakdown(*census, activations=activations, temporaries=peak - live, inputs=inputs, other=rest - inputs)
