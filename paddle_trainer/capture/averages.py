"""Counts the moving averages of the weights (EMA), which would pass for parameters or for other tensors."""

import weakref
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Protocol

from msgspec.structs import replace

from paddle_trainer.capture.census import Tally
from paddle_trainer.capture.weight_copies import (
    CopySample,
    WeightCopy,
    find_weight_copies,
    shows_averaging,
    trained_weights,
)
from paddle_trainer.compat.device import Device
from paddle_trainer.compat.parallel import gradients_of
from paddle_trainer.log import harmless
from paddle_trainer.protocols import PaddleLayer, Tensor
from paddle_trainer.trace.records import Breakdown
from paddle_trainer.units import KIB

_SMALLEST_COPY = 0.45  # of the trained weights' bytes: it may be in half precision
_LEAST_BYTES = 16 * KIB
_STEPS_TO_MOVE = 4  # for which a new copy is watched
_SAMPLES_KEPT = 4  # the latest may not have left the device yet
# A slow average shows only once the weights have left it behind. Some move in every tenth or hundredth step alone.
_LATER_LOOKS = frozenset(step + offset for step in (10, 100, 1000, 10_000) for offset in range(4))
_WHOLE = 0.95

Key = tuple[str, int]  # a copy's path, and its number among those with that path


class ModelOwner(Protocol):
    """What a program tells about its models."""

    def trained_models(self) -> list[PaddleLayer]: ...
    def all_models(self) -> list[PaddleLayer]:
        """List those whose weights the census counts as parameters."""


class MovingAverages:
    """A copy of the weights is a moving average if it is named as one, or if a step has shown that it is one.

    The search takes some milliseconds. So it runs only where memory has room for a copy, and then ever more rarely.
    """

    def __init__(self, program: ModelOwner, device: Device) -> None:
        self._program = program
        self._device = device
        self._bytes = self._bytes_among_parameters = 0
        self._tensors: list[weakref.ref[Tensor]] = []
        self._proved: set[Key] = set()
        self._doubted: dict[Key, list[CopySample]] = {}
        self._steps = -1  # that have ended
        self._last_look = 0
        self._watch_until = 0
        self._weight_bytes = 0
        self._held: int | None = None  # at the last look

    def look_if_due(self, held: int) -> bool:
        """Call it as training begins and as each step ends. It tells whether the averages' bytes have changed.

        `held` are the live bytes besides gradients and the optimizer's state.
        """
        self._steps += 1
        if not self._is_due(held):
            return False
        before = self._bytes
        self._held = held
        self._look(held)
        self._last_look = self._steps
        return self._bytes != before

    def _is_due(self, held: int) -> bool:
        if self._held is None:
            return True
        if self._doubted and (self._steps <= self._watch_until or self._steps in _LATER_LOOKS):
            return True
        has_changed = abs(held - self._held) > max(_SMALLEST_COPY * self._weight_bytes, _LEAST_BYTES)
        return has_changed and self._steps >= 2 * self._last_look

    @harmless
    def _look(self, held: int) -> None:
        models = self._program.trained_models()
        weights = [weight for model in models for weight in trained_weights(model)]
        self._weight_bytes = Tally(self._device).add(weights)
        spare = held - self._weight_bytes
        earlier, self._doubted = self._doubted, {}
        averages: list[WeightCopy] = []
        if self._weight_bytes >= _LEAST_BYTES and spare >= _SMALLEST_COPY * self._weight_bytes:
            averages = list(self._averages_among(find_weight_copies(models), earlier))
        tensors = _own_tensors(averages, models)
        self._tensors = list(map(weakref.ref, tensors))
        tally = Tally(self._device)
        if tensors:
            tally.add([*weights, *gradients_of(weights)])
        self._bytes = tally.add(tensors)
        self.recount()

    def _averages_among(
        self, copies: Iterator[WeightCopy], earlier: dict[Key, list[CopySample]]
    ) -> Iterator[WeightCopy]:
        numbers: Counter[str] = Counter()
        for copy in copies:
            numbers[copy.path] += 1
            key = copy.path, numbers[copy.path]
            if key not in self._proved and not copy.is_named_as_average:
                self._examine(key, [*earlier.get(key, ()), CopySample(copy, self._steps)])
            if key not in self._doubted:
                yield copy

    def _examine(self, key: Key, samples: list[CopySample]) -> None:
        if any(shows_averaging(earlier, later) for earlier, later in pairwise(samples)):
            self._proved.add(key)
            return
        self._doubted[key] = samples[-_SAMPLES_KEPT:]
        if len(samples) == 1:
            self._watch_until = self._steps + _STEPS_TO_MOVE

    @harmless
    def recount(self) -> None:
        """Call it with each census: a copy of the model counts among the parameters from when the program shows it."""
        self._bytes_among_parameters = 0
        if self._bytes:
            counted = _identities_of_tensors(self._program.all_models())
            alive = (reference() for reference in self._tensors)
            self._bytes_among_parameters = Tally(self._device).add(each for each in alive if id(each) in counted)

    def set_apart(self, parts: Breakdown) -> Breakdown:
        """Move the averages into a part of their own."""
        if not self._bytes:
            return parts
        of_parameters = min(self._bytes_among_parameters, parts.parameters)
        of_other = self._bytes - self._bytes_among_parameters
        if parts.other < _WHOLE * of_other:  # they did not exist at that moment
            of_other = 0
        of_other = min(of_other, max(parts.other, 0))
        return replace(
            parts,
            parameters=parts.parameters - of_parameters,
            other=parts.other - of_other,
            ema=of_parameters + of_other,
        )


def _identities_of_tensors(models: list[PaddleLayer]) -> set[int]:
    return {id(tensor) for model in models for tensor in (*model.parameters(), *model.buffers())}


def _own_tensors(averages: list[WeightCopy], models: list[PaddleLayer]) -> list[Tensor]:
    """List the averages' tensors. A dict may also refer to the model's own, for the weights that are not averaged."""
    if not averages:
        return []
    of_models = _identities_of_tensors(models)
    return [
        tensor for average in averages for tensor in average.tensors if average.is_layer or id(tensor) not in of_models
    ]
