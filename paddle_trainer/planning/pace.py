"""Forecasts the time of a step's passes, to rank the choices that fit.

Probes are too small to time: an accelerator spends them waiting for the host. So a pass's effort is counted, as
operators, bytes written, multiplications and bytes offloaded, and each is priced at a rate measured on the device.
Copies are priced as if nothing ran beside them.
"""

import math
from dataclasses import replace

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.layout import Layout
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.pricing import Effort
from paddle_trainer.levers.workloads import matrices_of, workload_of
from paddle_trainer.planning.forecast import Forecast, Shape
from paddle_trainer.planning.rates import Rates, measured_rates
from paddle_trainer.protocols import PaddleLayer

_OPERATORS_OF_A_MOVE = 10  # to take one tensor off the device and bring it back
_OPERATORS_OF_A_CHECK = 32  # at least, for the two fingerprints of a tensor that is recomputed
_UNCACHED_OPERATORS = 10  # what one costs without the allocator's cache, on a device that cannot be measured


class Pace:
    """Prices the passes of one model. `rates` are for a device that this machine does not have."""

    def __init__(self, model: PaddleLayer, layout: Layout, rates: Rates | None = None, accumulation: int = 1) -> None:
        self._accumulation = accumulation
        self._precision = layout.precision
        self._rates = rates
        self._work = workload_of(model, layout)
        self._multiplications_per_token = 0
        for weight in matrices_of(model):
            products = 2 if weight.stop_gradient else 3  # one in forward, and in backward one for each gradient
            self._multiplications_per_token += products * math.prod(weight.shape)

    def nanoseconds(self, forecast: Forecast, choice: Choice, limit: int) -> int:
        """Forecast forward and backward of one batch in all its parts, with its share of the state's visits."""
        return round(self._rates_for(forecast, limit).of(self.effort(forecast, choice, limit)))

    def least_added(self, forecast: Forecast, choice: Choice, limit: int) -> int:
        """Return a lower bound, which needs no probe, on the nanoseconds that a choice's levers add to a batch."""
        work = self._work.of_batch(*forecast.shape)
        efforts = [lever.added_effort(choice[lever.setting], work, Effort()) for lever in choice.levers()]
        rates = self._rates_for(forecast, limit)
        return round(sum(rates.of(effort._replace(bytes_written=0)) for effort in efforts))

    def least_for_recompute(self, forecast: Forecast, choice: Choice, share: float, limit: int) -> int:
        """Return a lower bound, which needs no probe, on the nanoseconds that recomputing a share of blocks adds."""
        one_pass, part = forecast.highest_pass(choice.in_whole_batches(), forecast.part(choice))
        saved_tensors = len(one_pass.saved(part)) * (forecast.shape.rows // part.rows)
        work = self._work.of_batch(*forecast.shape)
        for_all_blocks = Effort(
            operators=_OPERATORS_OF_A_CHECK * saved_tensors, multiplications=work.tokens * sum(work.block_weights)
        )
        return round(self._rates_for(forecast, limit).of(for_all_blocks.times(share)))

    def effort(self, forecast: Forecast, choice: Choice, limit: int) -> Effort:
        if not forecast.splits(choice):
            choice = choice.in_whole_batches()
        part = forecast.part(choice)
        full_parts, rows_left = divmod(forecast.shape.rows, part.rows)
        effort = self._one_pass(forecast, choice, part, limit).times(full_parts)
        if rows_left:
            effort = effort.plus(self._one_pass(forecast, choice, Shape(rows_left, part.length), limit))
        return effort.plus(Effort(bytes_moved=forecast.steady_under(choice).state_on_host / self._accumulation))

    def _rates_for(self, forecast: Forecast, limit: int) -> Rates:
        if self._rates is None:
            room = limit - forecast.room.overhead - forecast.room.stranded - (get_recorder().live_bytes() or 0)
            return measured_rates(self._precision, room, is_cached=forecast.is_cached)
        if forecast.is_cached:
            return self._rates
        return self._rates._replace(operator=_UNCACHED_OPERATORS * self._rates.operator)

    def _one_pass(self, forecast: Forecast, choice: Choice, shape: Shape, limit: int) -> Effort:
        work = self._work.of_batch(shape.rows, shape.length)
        if forecast.splits_backbone:
            work = replace(work, splitting="backbone")
        one_pass, _ = forecast.highest_pass(choice.in_whole_batches(), shape)
        allocations = one_pass.allocated(shape)
        effort = Effort(
            operators=len(allocations),
            bytes_written=allocations.sum() + forecast.steady.gradients,  # each pass adds to the gradients
            multiplications=work.tokens * self._multiplications_per_token,
        )
        added = Effort()
        for lever in choice.levers():
            added = added.plus(lever.added_effort(choice[lever.setting], work, effort))
        if choice.offload_activations:
            moved = forecast.offloaded(choice, limit, shape)
            added = added.plus(Effort(operators=_OPERATORS_OF_A_MOVE * moved.tensors, bytes_moved=moved.bytes))
        return effort.plus(added)
