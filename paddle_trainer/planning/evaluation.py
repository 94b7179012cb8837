"""Forecasts evaluation's peak: its passes, and the predictions that pile up until it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from paddle_trainer.capture.census import tensors_in
from paddle_trainer.planning.allocations import record
from paddle_trainer.planning.growth import Growth, Shape
from paddle_trainer.planning.probes import fit_pass, probe_shapes
from paddle_trainer.planning.samples import Samples


@dataclass(frozen=True)
class Piling:
    """How a trainer keeps predictions."""

    ranks: int  # each gathers the rows of all
    batches_on_device: int | None  # after so many they move to the host
    host_is_device: bool


class EvaluationForecast:
    def __init__(self, predict: Callable[[Any], object], samples: Samples) -> None:
        """`predict` takes a batch, and returns the tensors that the trainer keeps of it."""
        kept: list[int] = []

        def run(batch: Any) -> None:
            kept.append(sum(int(tensor.size) * tensor.element_size() for tensor in tensors_in(predict(batch))))

        self._samples = samples
        self._pass = fit_pass(run, samples)
        shapes = probe_shapes(samples)
        self._kept = Growth(shapes, np.array(kept[-len(shapes) :], dtype=float)[:, None])
        self.error = self._pass.error

    def rise(self, batches: Sequence[Shape], piling: Piling) -> int:
        """The peak above what was alive before."""
        if not self._samples.can_resize:
            batches = [Shape(rows, self._samples.length or 1) for rows, _ in batches]
        passes = {shape: self._pass.timeline(shape).peak for shape in set(batches)}
        copies = _copies_made_by_padding()
        peak = pile = previous = rows = widest = 0
        for count, shape in enumerate(batches, start=1):
            peak = max(peak, pile + previous + passes[shape])
            previous = self._kept_bytes(shape.rows * piling.ranks, shape.length)
            is_padded = self._kept_bytes(1, shape.length) != self._kept_bytes(1, widest)
            rows, widest = rows + shape.rows * piling.ranks, max(widest, shape.length)
            if pile:  # joining makes a new pile, padded to the longest row, beside the old one
                joined = self._kept_bytes(rows, widest)
                peak, pile = max(peak, pile + previous + joined + is_padded * copies * max(pile, previous)), joined
            else:
                pile, previous = previous, 0
            if count == len(batches) or count % (piling.batches_on_device or len(batches)) == 0:
                peak = max(peak, pile + previous + pile * piling.host_is_device)
                pile = previous = rows = widest = 0
        return peak

    def _kept_bytes(self, rows: int, length: int) -> int:
        return int(self._kept.at(Shape(rows, length))[0])


def _copies_made_by_padding() -> int:
    """Writing a pile into a wider one copies it on the way, on some devices."""
    pile = paddle.zeros([64, 63, 16])

    def pad() -> None:
        wider = paddle.zeros([65, 64, 16])
        wider[:64, :63] = pile

    return round(record(pad).peak / int(pile.size * pile.element_size())) - 1
