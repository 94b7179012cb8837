"""`MemoryPlan`: the answers to "will it fit?"."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.margin import Room
from paddle_trainer.planning.passes import TOLERANCE, PassForecast
from paddle_trainer.planning.steady import Steady
from paddle_trainer.planning.table import describe_plan
from paddle_trainer.sizes import whole_number
from paddle_trainer.trace.records import Breakdown

_MOST_ROWS = 1 << 40


@dataclass(repr=False, kw_only=True)
class MemoryPlan:
    """A forecast of training's memory. Sizes are bytes, and an argument left out means what the trainer has now."""

    batch_size: int
    seq_len: int | None  # of the longest input; None for data that is no sequence
    recompute: bool
    evaluation_peak: int | None = None
    notes: list[str] = field(default_factory=list)
    _passes: Mapping[bool, PassForecast]  # by whether it recomputes
    _steady: Steady
    _input_bytes: Callable[[Shape], int]
    _can_resize: bool
    _room: Room
    _trained: Sequence[str] = ()  # the names of the parameters that get a gradient

    @property
    def error(self) -> float:
        """The largest share by which the forecast missed a probe. The largest probe took no part in the fit."""
        return max(forecast.error for forecast in self._passes.values())

    @property
    def is_reliable(self) -> bool:
        """If not, asking for a figure raises `PlanningError`."""
        return self.error <= TOLERANCE

    def breakdown(
        self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None
    ) -> Breakdown:
        """The parts of `peak`, as a trace would give them."""
        shape, steady = self._shape(batch_size, seq_len), self._steady
        timeline = self._pass(recompute).timeline(shape)
        activations = timeline.activations if timeline.peak >= steady.optimizer_scratch else 0
        temporaries = max(timeline.peak, steady.optimizer_scratch) - activations
        kept = (steady.parameters, steady.gradients, steady.optimizer)
        return Breakdown(*kept, activations, temporaries, self._input_bytes(shape), steady.other)

    def peak(self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None) -> int:
        """Tensor bytes at the peak of a steady training step."""
        parts = self.breakdown(batch_size, seq_len, recompute=recompute)
        return self._steady.total + parts.activations + parts.temporaries + parts.inputs

    def margin(
        self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None
    ) -> int:
        """What the process or the card needs on top of `peak`."""
        return self._room.margin(self._pass(recompute), self._shape(batch_size, seq_len))

    def largest_batch(
        self, budget: int | str, seq_len: int | None = None, *, recompute: bool | None = None, margin: bool = True
    ) -> int:
        """The most rows whose peak and margin fit the budget, or 0. `margin=False` counts tensors alone."""
        limit = self._room.resolve(budget)
        peak, extra = (partial(size, seq_len=seq_len, recompute=recompute) for size in (self.peak, self.margin))
        most = bisect.bisect_right(range(1, _MOST_ROWS), limit, key=peak)
        if not margin:
            return most
        return bisect.bisect_right(range(1, most + 1), limit, key=lambda rows: peak(rows) + extra(rows))

    def _shape(self, batch_size: int | None, seq_len: int | None) -> Shape:
        if seq_len not in (None, self.seq_len) and not self._can_resize:
            fixed = f"takes only its data's length of {self.seq_len}" if self.seq_len else "is not given sequences"
            raise PlanningError(f"This model {fixed}, so there is no forecast for seq_len={seq_len}.")
        rows = self.batch_size if batch_size is None else whole_number("batch_size", batch_size)
        return Shape(rows, (self.seq_len or 1) if seq_len is None else whole_number("seq_len", seq_len))

    def _pass(self, recompute: bool | None) -> PassForecast:
        if not self.is_reliable:
            raise PlanningError(self._doubt())
        forecast = self._passes.get(self.recompute if recompute is None else recompute)
        if forecast is None:
            raise PlanningError(" ".join([f"There is no forecast for recompute={recompute}.", *self.notes]))
        return forecast

    def _doubt(self) -> str:
        return (
            f"No forecast: it missed a probe by {self.error:.1%}, and {TOLERANCE:.0%} is the most that is trusted. "
            "What this model allocates does not follow from the batch's shape alone, as with control flow or routing "
            "that depends on the data. auto_micro_batch=True needs no forecast."
        )

    def __repr__(self) -> str:
        return describe_plan(self) if self.is_reliable else self._doubt()
