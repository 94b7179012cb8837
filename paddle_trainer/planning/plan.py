"""`MemoryPlan`: the public answers to "will it fit?", as figures and as text."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import asdict

from paddle_trainer.levers.choice import Choice
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.chooser import Fit
from paddle_trainer.planning.forecast import PLAIN, TOLERANCE, Forecast, Shape, doubt
from paddle_trainer.trace.records import Breakdown
from paddle_trainer.units import format_bytes, whole_number

_SCALES = (0.5, 1, 2, 4)
_CELL = 15


class MemoryPlan:
    """A forecast of training's memory. Sizes are bytes, and an argument left out means what the trainer has now.

    So without `batch_size` the trainer's batch runs in its micro-batches. A `batch_size` that is given runs whole.
    """

    def __init__(
        self,
        forecasts: Mapping[bool, Forecast],
        choice: Choice = PLAIN,
        *,
        recompute: bool,
        seq_len: int | None,
        error: float,
        fit: Callable[[int], Fit],
        evaluation_peak: int | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """There is a forecast for each setting of upstream's recompute that makes a difference."""
        self._forecasts, self._own, self._choice = forecasts, forecasts[recompute], choice
        self.batch_size = self._own.shape.rows
        self.seq_len = seq_len  # of the longest input; None for data that is no sequence
        self.recompute = recompute
        self.micro_batch_size = choice.micro_batch_size if self._own.splits(choice) else None
        self.loss_chunk_size, self.recompute_layers = choice.loss_chunk_size, choice.recompute_layers
        self.evaluation_peak = evaluation_peak
        self.notes = list(notes)
        if self.micro_batch_size:
            self.notes.append(
                f"The trainer's own peak is forecast in micro-batches of {self.micro_batch_size}. A batch size that "
                "you give, or that a table lists, runs whole."
            )
        self._whole = choice.in_whole_batches()
        # The largest share by which the forecast missed a probe. The largest probe took no part in the fit.
        self.error = error
        self._fit = fit

    @property
    def is_reliable(self) -> bool:
        """If not, asking for a figure raises `PlanningError`."""
        return self.error <= TOLERANCE

    def peak(self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None) -> int:
        """Tensor bytes at the peak of a steady training step."""
        return self._forecast(recompute).peak(*self._question(batch_size, seq_len))

    def breakdown(
        self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None
    ) -> Breakdown:
        """The parts of `peak`, as a trace would give them."""
        return self._forecast(recompute).breakdown(*self._question(batch_size, seq_len))

    def margin(
        self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None
    ) -> int:
        """What the process or the card needs on top of `peak`."""
        return self._forecast(recompute).margin(*self._question(batch_size, seq_len))

    def largest_batch(
        self, budget: int | str, seq_len: int | None = None, *, recompute: bool | None = None, margin: bool = True
    ) -> int:
        """The most rows that fit the budget in one whole pass, or 0. `margin=False` counts tensors alone."""
        limit = self._own.room.resolve(budget)
        return self._forecast(recompute).largest_batch(limit, self._whole, self._length(seq_len), margin=margin)

    def fit(self, budget: int | str) -> Fit:
        """The fastest mix of micro-batch, loss chunk and recomputed blocks that fits: what `memory_budget` would pick.

        It may run more probes. If nothing fits, `PlanningError` gives the least that would.
        """
        return self._fit(self._own.room.resolve(budget))

    def _forecast(self, recompute: bool | None) -> Forecast:
        if not self.is_reliable:
            raise PlanningError(doubt(self.error))
        if recompute is not None and recompute not in self._forecasts:
            raise PlanningError(" ".join([f"There is no forecast for recompute={recompute}.", *self.notes]))
        return self._own if recompute is None else self._forecasts[recompute]

    def _question(self, batch_size: int | None, seq_len: int | None) -> tuple[Choice, Shape]:
        if batch_size is None:
            return self._choice, Shape(self.batch_size, self._length(seq_len))
        return self._whole, Shape(whole_number("batch_size", batch_size), self._length(seq_len))

    def _length(self, seq_len: int | None) -> int:
        if seq_len not in (None, self.seq_len) and not self._own.can_resize:
            fixed = (
                f"is probed at only its data's length of {self.seq_len}" if self.seq_len else "is not given sequences"
            )
            refusal = f"This model {fixed}, so there is no forecast for seq_len={seq_len}."
            raise PlanningError(" ".join([refusal, *self.notes]))
        length = self._own.shape.length if seq_len is None else whole_number("seq_len", seq_len)
        if length % self._own.length_step:
            raise PlanningError(" ".join([f"There is no forecast for seq_len={seq_len}.", *self.notes]))
        return length

    def __repr__(self) -> str:
        try:
            room, margin = self._own.room, self.margin()
        except PlanningError as refusal:
            return str(refusal)
        shape = f"batch size {self.batch_size}"
        shape += f" in micro-batches of {self.micro_batch_size}" if self.micro_batch_size else ""
        shape += f", length {self.seq_len}" if self.seq_len else ""
        shape += "" if self._whole == PLAIN else f", with {self._whole}"
        parts = (f"{name} {format_bytes(size)}" for name, size in asdict(self.breakdown()).items() if size)
        lines = [
            f"Peak on {room.device} at {shape}: {format_bytes(self.peak())} of tensors",
            f"  {', '.join(parts)}",
            f"Margin on top: {format_bytes(margin)}",
            f"  {room.describe(margin)}",
        ]
        if self.evaluation_peak is not None:
            lines.append(f"Evaluation during training: {format_bytes(self.evaluation_peak)} of tensors")
        for recompute in sorted(self._forecasts):
            title = ("With recompute" if recompute else "Without recompute") if len(self._forecasts) > 1 else "Peaks"
            lines += ["", *self._grid(title, recompute)]
        lines.append("")
        if room.available is not None:
            lines.append(f"+ fits, with its margin, in the {format_bytes(room.available)} available; - does not.")
        lines.append(f"The forecast missed its probes by at most {self.error:.2%}.")
        return "\n".join([*lines, *self.notes])

    def _grid(self, title: str, recompute: bool) -> list[str]:
        lengths = _scaled(self.seq_len) if self.seq_len and self._own.can_resize else [self.seq_len]
        lengths = [length for length in lengths if (length or 0) % self._own.length_step == 0]
        rows = [[title, *(f"length {length}  " if length else "" for length in lengths)]]
        for size in _scaled(self.batch_size):
            rows.append([f"  batch size {size}", *(self._cell(size, length, recompute) for length in lengths)])
        return [(f"{head:<20}" + "".join(cell.rjust(_CELL) for cell in cells)).rstrip() for head, *cells in rows]

    def _cell(self, size: int, length: int | None, recompute: bool) -> str:
        peak, available = self.peak(size, length, recompute=recompute), self._own.room.available
        if available is None:
            return f"{format_bytes(peak)}  "
        fits = peak + self.margin(size, length, recompute=recompute) <= available
        return f"{format_bytes(peak)} {'+' if fits else '-'}"


def _scaled(size: int) -> list[int]:
    return sorted({max(int(size * scale), 1) for scale in _SCALES})
