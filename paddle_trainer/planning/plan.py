"""`MemoryPlan`: the public answers to "will it fit?", as figures and as text."""

from collections.abc import Callable, Mapping, Sequence

from rich.cells import cell_len

from paddle_trainer.fitting.floor import named_sizes
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.levers.choice import Choice
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.chooser import Fit
from paddle_trainer.planning.forecast import TOLERANCE, Forecast, Shape, doubt
from paddle_trainer.quantities import whole_number
from paddle_trainer.trace.records import Breakdown
from paddle_trainer.units import format_bytes

_SCALES = (0.5, 1, 2, 4)
_HEADING, _CELL = 20, 15  # widths in a table


class MemoryPlan:
    """A forecast of training's memory. Sizes are bytes, and an argument left out means what the trainer has now.

    So without `batch_size` the trainer's batch runs in its micro-batches. A `batch_size` that is given runs whole.
    """

    def __init__(
        self,
        forecasts: Mapping[bool, Forecast],
        choice: Choice,
        *,
        recompute: bool,
        seq_len: int | None,
        error: float,
        fit: Callable[[int], Fit],
        evaluation_peak: int | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        """There is a forecast for each setting of upstream's recompute that makes a difference."""
        self._forecasts = forecasts
        self._own = forecasts[recompute]
        self._choice = choice
        self.batch_size = self._own.shape.rows
        self.seq_len = seq_len  # of the longest input; None for data that is no sequence
        self.recompute = recompute
        self.micro_batch_size = choice.micro_batch_size if self._own.splits(choice) else None
        self.loss_chunk_size = choice.loss_chunk_size
        self.recompute_layers = choice.recompute_layers
        self.block_chunk_size = choice.block_chunk_size
        self.state_on_host = self._own.steady_under(choice).state_on_host  # of the optimizer's
        self.evaluation_peak = evaluation_peak
        self.notes = list(notes)
        if self.micro_batch_size:
            self.notes.append(
                tr(
                    "The trainer's own peak is forecast in micro-batches of {size}. A batch size that you give, or "
                    "that a table lists, runs whole.",
                    size=self.micro_batch_size,
                )
            )
        self._whole = choice.in_whole_batches()
        # The largest share by which the forecast missed a probe. The largest probe took no part in the fit.
        self.error = error
        self._fit = fit

    @property
    def is_reliable(self) -> bool:
        """Whether the forecast is trusted. If not, asking for a figure raises `PlanningError`."""
        return self.error <= TOLERANCE

    def peak(self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None) -> int:
        """Return the bytes of tensors at the peak of a steady training step."""
        return self._forecast(recompute).peak(*self._question(batch_size, seq_len))

    def breakdown(
        self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None
    ) -> Breakdown:
        """Return the parts of `peak`, as a trace would give them."""
        return self._forecast(recompute).breakdown(*self._question(batch_size, seq_len))

    def margin(
        self, batch_size: int | None = None, seq_len: int | None = None, *, recompute: bool | None = None
    ) -> int:
        """Return what the process or the GPU needs on top of `peak`."""
        return self._forecast(recompute).margin(*self._question(batch_size, seq_len))

    def largest_batch(
        self, budget: int | str, seq_len: int | None = None, *, recompute: bool | None = None, margin: bool = True
    ) -> int:
        """Return the most samples that fit the budget in one whole pass, or 0. `margin=False` counts tensors alone."""
        limit = self._own.room.resolve(budget)
        return self._forecast(recompute).largest_batch(limit, self._whole, self._length(seq_len), margin=margin)

    def fit(self, budget: int | str) -> Fit:
        """Return the fastest choice of levers that fits: what `memory_budget` would pick.

        It may run more probes. If nothing fits, `PlanningError` gives the least that would.
        """
        return self._fit(self._own.room.resolve(budget))

    def _forecast(self, recompute: bool | None) -> Forecast:
        if not self.is_reliable:
            raise PlanningError(doubt(self.error))
        if recompute is None:
            return self._own
        if recompute not in self._forecasts:
            raise self._error_with_notes(tr("There is no forecast for recompute={value}.", value=recompute))
        return self._forecasts[recompute]

    def _question(self, batch_size: int | None, seq_len: int | None) -> tuple[Choice, Shape]:
        if batch_size is None:
            return self._choice, Shape(self.batch_size, self._length(seq_len))
        return self._whole, Shape(whole_number("batch_size", batch_size), self._length(seq_len))

    def _length(self, seq_len: int | None) -> int:
        if seq_len not in (None, self.seq_len) and not self._own.can_resize:
            reason = tr("This model is not given sequences")
            if self.seq_len:
                reason = tr("This model is probed at only its data's length of {length}", length=self.seq_len)
            refusal = tr("{reason}, so there is no forecast for seq_len={value}.", reason=reason, value=seq_len)
            raise self._error_with_notes(refusal)
        length = self._own.shape.length
        if seq_len is not None:
            length = whole_number("seq_len", seq_len)
        if length % self._own.length_step:
            raise self._error_with_notes(tr("There is no forecast for seq_len={value}.", value=seq_len))
        return length

    def _error_with_notes(self, message: str) -> PlanningError:
        return PlanningError(joined([message, *self.notes], "sentences"))

    def __repr__(self) -> str:
        try:
            margin = self.margin()
        except PlanningError as refusal:
            return str(refusal)
        room = self._own.room
        batch = self._describe_batch()
        lines = [
            tr(
                "Peak on {device} at {batch}: {peak:bytes} of tensors",
                device=room.device,
                batch=batch,
                peak=self.peak(),
            ),
            f"  {_describe_parts(self.breakdown())}",
            tr("Margin on top: {margin:bytes}", margin=margin),
            f"  {room.describe(margin)}",
        ]
        if self.state_on_host:
            lines.append(tr("On the host: {size:bytes} of optimizer state", size=self.state_on_host))
        if self.evaluation_peak is not None:
            lines.append(tr("Evaluation during training: {peak:bytes} of tensors", peak=self.evaluation_peak))
        for recompute in sorted(self._forecasts):
            lines += ["", *self._table(recompute)]
        lines.append("")
        if room.available is not None:
            lines.append(tr("+ fits, with its margin, in the {size:bytes} available; - does not.", size=room.available))
        lines.append(tr("The forecast missed its probes by at most {error:.2%}.", error=self.error))
        return "\n".join([*lines, *self.notes])

    def _describe_batch(self) -> str:
        batch = tr("batch size {size}", size=self.batch_size)
        if self.micro_batch_size:
            batch = tr("batch size {size} in micro-batches of {part}", size=self.batch_size, part=self.micro_batch_size)
        clauses = [batch]
        if self.seq_len:
            clauses.append(tr("length {length}", length=self.seq_len))
        if self._whole:
            clauses.append(tr("with {levers}", levers=str(self._whole)))
        return joined(clauses, "commas")

    def _table(self, recompute: bool) -> list[str]:
        """Lay out the peaks of several batch sizes against several lengths."""
        title = tr("Peaks")
        if len(self._forecasts) > 1:
            title = tr("With recompute") if recompute else tr("Without recompute")
        lengths = [self.seq_len]
        if self.seq_len and self._own.can_resize:
            lengths = [length for length in _scaled(self.seq_len) if length % self._own.length_step == 0]
        columns = [tr("length {length}", length=length) for length in lengths if length]
        lines = [_table_line(title, [f"{column}  " for column in columns])]
        for size in _scaled(self.batch_size):
            heading = tr("batch size {size}", size=size)
            lines.append(_table_line(f"  {heading}", [self._cell(size, each, recompute) for each in lengths]))
        return lines

    def _cell(self, size: int, length: int | None, recompute: bool) -> str:
        peak = self.peak(size, length, recompute=recompute)
        available = self._own.room.available
        if available is None:
            return f"{format_bytes(peak)}  "
        if peak + self.margin(size, length, recompute=recompute) <= available:
            return f"{format_bytes(peak)} +"
        return f"{format_bytes(peak)} -"


def _describe_parts(parts: Breakdown) -> str:
    sizes = {
        Phrase("parameters"): parts.parameters,
        Phrase("gradients"): parts.gradients,
        Phrase("optimizer"): parts.optimizer,
        Phrase("activations"): parts.activations,
        Phrase("temporaries"): parts.temporaries,
        Phrase("inputs"): parts.inputs,
        Phrase("other"): parts.other,
    }
    return joined(named_sizes(sizes), "commas")


def _table_line(heading: str, cells: list[str]) -> str:
    aligned = [_padding(cell, _CELL) + cell for cell in cells]
    return "".join([heading, _padding(heading, _HEADING), *aligned]).rstrip()


def _padding(text: str, width: int) -> str:
    """A Chinese character takes two columns."""
    return " " * (width - cell_len(text))


def _scaled(size: int) -> list[int]:
    return sorted({max(int(size * scale), 1) for scale in _SCALES})
