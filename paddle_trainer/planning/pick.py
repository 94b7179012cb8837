"""The choice that a forecast has made for a budget, and whether it still holds for the batch in hand."""

import math
from dataclasses import replace

from paddle_trainer.analysis.wording import count_of
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.fitting.choice import Choice
from paddle_trainer.levers.micro_batch.splitting import count_rows
from paddle_trainer.nesting import ARRAYS, leaves, tensors_in
from paddle_trainer.planning.chooser import Fit
from paddle_trainer.planning.forecast import TOLERANCE, Shape
from paddle_trainer.planning.margin import Chunks
from paddle_trainer.planning.planner import Planner
from paddle_trainer.planning.samples import item_bytes, sequence_length
from paddle_trainer.protocols import Batch, Trainer
from paddle_trainer.units import format_bytes


class Pick:
    """Raises `PlanningError` if there is no forecast, or nothing fits by it."""

    def __init__(self, trainer: Trainer, first_batch: Batch, limit: int) -> None:
        self._trainer = trainer
        self._limit = limit
        self._parameters = trainer.model.parameters()
        self._frozen = self._frozen_now()
        self._planner = Planner(trainer, first_batch)
        self._adopt(self._planner.fit(limit), self._planner.forecast.shape)
        self._too_long: int | None = None  # the shortest row that no number of rows was found for

    def _adopt(self, fit: Fit, shape: Shape) -> None:
        self.fit, self._shape = fit, shape
        forecast = self._planner.forecast
        self.chunks: Chunks | None = self._planner.chunks(fit, shape) if forecast.room.can_be_laid_out else None
        self._rise = max(forecast.timeline(fit.choice, shape).peak, forecast.steady.optimizer_scratch)

    def _frozen_now(self) -> list[bool]:
        return [parameter.stop_gradient for parameter in self._parameters]

    def follow(self, batch: Batch) -> bool:
        """Takes fewer rows at a time for a batch that is larger than any so far. True if the choice has changed."""
        rows, length = count_rows(batch), sequence_length(batch) or 1
        shape = Shape(max(rows, self._shape.rows), max(length, self._shape.length))
        can_tell = self._is_forecast(length) and (self._planner.forecast.can_resize or length <= self._shape.length)
        if shape == self._shape or not can_tell or (self._too_long and shape.length >= self._too_long):
            return False
        before, fit = self.fit.choice, self._planner.refit(self._limit, self.fit, shape)
        if fit:
            self._adopt(fit, shape)
        else:
            self._too_long = shape.length
        return self.fit.choice != before

    def _is_forecast(self, length: int) -> bool:
        """At any other length, attention takes a kernel that the probes have not seen."""
        return length % self._planner.forecast.length_step == 0

    def promise(self, batch: Batch) -> int:
        """The bytes of tensors that this batch will stay under, or 0 if the job is not the one that was probed."""
        fit, arrays = self.fit, [leaf for leaf in leaves(batch) if isinstance(leaf, ARRAYS)]
        recorder, length = get_recorder(), sequence_length(batch) or 1
        size = sum(math.prod(each.shape) * item_bytes(each) for each in arrays)
        is_larger = size > self._planner.bytes_of(self._shape) or length > self._shape.length
        # What waits on the host, as in pinned memory, has yet to be copied.
        to_come = sum(bytes_of(each) for each in tensors_in(batch) if not recorder.device.holds(each))
        peak = max(fit.peak, (recorder.live_bytes() or 0) + to_come + self._rise)
        noise = round(TOLERANCE * self._rise)
        is_another_job = is_larger or not self._is_forecast(length) or self._frozen_now() != self._frozen
        if is_another_job or peak + fit.margin > self._limit + noise:
            return 0
        return peak + noise

    def __str__(self) -> str:
        args, fit, batch = self._trainer.args, self.fit, self._shape.rows
        asked, size = Choice.of(args).micro_batch_size, fit.micro_batch_size
        rank = f" on rank {args.process_index}" if args.world_size > 1 else ""
        rows = f"micro-batches of {count_of(size, 'sample')}" if size else "whole batches"
        rows += f" of length {self._shape.length}" if self._planner.length else ""
        rows += f" (nothing fits with micro_batch_size={asked})" if asked and size and size < min(asked, batch) else ""
        levers = replace(fit.choice, micro_batch_size=None)
        rest = "" if levers == Choice() else f", with {levers}"
        limit, peak, margin = map(format_bytes, (self._limit, fit.peak, fit.margin))
        return (
            f"memory_budget of {limit}{rank}: {rows}, for a batch of {batch}{rest}. "
            f"Forecast: {peak} of tensors, margin {margin}, {fit.slowdown:.2f} times the time."
        )
