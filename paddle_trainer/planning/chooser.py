"""Finds the fastest mix of micro-batch, loss chunk and recomputed blocks that fits a budget."""

import bisect
import contextlib
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from paddle_trainer.fitting.choice import Choice
from paddle_trainer.layout import Layout
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.forecast import Forecast, Shape
from paddle_trainer.planning.pace import Pace
from paddle_trainer.planning.steady import Steady
from paddle_trainer.units import format_bytes, parse_budget

CHUNKS = tuple(2**power for power in range(3, 11))  # a larger one is no faster
PACKED = (
    "The collator packs the batch into one row, which micro-batches cannot split. Lower per_device_train_batch_size, "
    "and raise gradient_accumulation_steps."
)
_NEVER = 1 << 60  # the bytes or nanoseconds of a choice that has no forecast


@dataclass(frozen=True)
class Fit:
    """The three sizes are named after their arguments. None and 0 mean that a lever is off."""

    micro_batch_size: int | None
    loss_chunk_size: int | None
    recompute_layers: int
    peak: int  # of tensors
    margin: int
    slowdown: float  # the time of forward and backward, as a multiple of the whole batch's with no lever
    evaluation_rows: int | None = None  # in a micro-batch of evaluation, if that must be smaller than training's

    @property
    def choice(self) -> Choice:
        return Choice(self.micro_batch_size, self.loss_chunk_size, self.recompute_layers)


@dataclass(frozen=True)
class Menu:
    """What may be chosen. A lever that the user has set has one value."""

    most_rows: int | None  # in a micro-batch. None where batches cannot be split.
    chunks: Sequence[int | None]
    counts: range  # of recomputed blocks
    keeps_rows: bool = False  # the user set `most_rows`, so fewer are the last resort


class Chooser:
    """`agreed` gives the largest of all ranks' values. Ranks that probe together then ask the same questions."""

    def __init__(self, forecast: Forecast, pace: Pace, menu: Menu, agreed: Callable[[int], int] = int) -> None:
        self._forecast, self._pace, self._menu, self._agreed = forecast, pace, menu, agreed
        self._time = cache(self._time_of)

    def fastest(self, limit: int) -> Fit | None:
        menu, forecast = self._menu, self._forecast
        untouched = Choice(menu.most_rows, menu.chunks[0], menu.counts[0])
        if self._excess(forecast, untouched, limit) <= 0:  # so a budget that is large enough changes nothing
            return self._fit(forecast, untouched)
        for sizes in ([menu.most_rows], self._sizes()[1:]) if menu.keeps_rows else (self._sizes(),):
            if choice := self._search(forecast, sizes, limit):
                return self._fit(forecast, self._with_most_rows(forecast, choice, limit))
        return None

    def least(self, *, with_evaluation: bool = True) -> tuple[int, Choice]:
        """The smallest budget that would be accepted, with its choice."""
        menu = self._menu
        sizes = {menu.most_rows, self._sizes()[-1]}
        chunks = dict.fromkeys([menu.chunks[0], *menu.chunks[1:2]])
        choices = itertools.starmap(Choice, itertools.product(sizes, chunks, sorted({menu.counts[0], menu.counts[-1]})))
        forecast = self._forecast if with_evaluation else replace(self._forecast, evaluation=None)
        return min(((self._need(forecast, each), each) for each in choices), key=lambda pair: pair[0])

    def _sizes(self) -> list[int | None]:
        """Largest first: the least size for each number of parts."""
        most, forecast = self._menu.most_rows, self._forecast
        if most is None or forecast.data_rows(1) is None:
            return [most]
        rows = forecast.batch_rows(forecast.shape.rows)
        sizes = {math.ceil(rows / parts) for parts in range(1, rows + 1)}
        return [most, *sorted((size for size in sizes if size < most), reverse=True)]

    def _search(self, forecast: Forecast, sizes: Sequence[int | None], limit: int) -> Choice | None:
        """From the fastest on. Each count of blocks needs probes of its own, so those that cannot do are skipped."""
        order, counts = itertools.count(), self._menu.counts
        first = (Choice(size, chunk, counts[0]) for size in sizes for chunk in self._menu.chunks)
        queue = sorted((self._time(forecast.splits_backbone, choice), next(order), choice) for choice in first)
        while queue:
            *_, choice = heapq.heappop(queue)
            if (excess := self._excess(forecast, choice, limit)) <= 0:
                return choice
            fullest, left = replace(choice, recompute_layers=counts[-1]), counts[-1] - choice.recompute_layers
            if left and (spare := -self._excess(forecast, fullest, limit)) >= 0:
                saved = max(excess + spare, self._activations_saved(forecast, choice, fullest))
                choice = replace(choice, recompute_layers=choice.recompute_layers + math.ceil(left * excess / saved))
                heapq.heappush(queue, (self._time(forecast.splits_backbone, choice), next(order), choice))
        return None

    def _activations_saved(self, forecast: Forecast, choice: Choice, other: Choice) -> int:
        saved = 0
        with contextlib.suppress(PlanningError):
            saved = forecast.timeline(choice).activations - forecast.timeline(other).activations
        return self._agreed(saved)

    def _with_most_rows(self, forecast: Forecast, choice: Choice, limit: int) -> Choice:
        """Evaluation's batches, and an epoch's last, may then need fewer parts."""
        if not (size := choice.micro_batch_size):
            return choice
        larger = range(size + 1, min((each for each in self._sizes() if each and each > size), default=size))
        more = bisect.bisect(
            larger, 0, key=lambda rows: self._excess(forecast, replace(choice, micro_batch_size=rows), limit)
        )
        return replace(choice, micro_batch_size=size + more)

    def _excess(self, forecast: Forecast, choice: Choice, limit: int) -> int:
        """A lower bound where the tensors alone are too large: a device's margin is slow to work out."""
        excess = _NEVER
        with contextlib.suppress(PlanningError):
            beyond = forecast.peak(choice) - limit
            excess = beyond if beyond > 0 and forecast.room.device != "cpu" else beyond + forecast.margin(choice)
        return self._agreed(excess)

    def _need(self, forecast: Forecast, choice: Choice) -> int:
        need = _NEVER
        with contextlib.suppress(PlanningError):
            need = forecast.peak(choice) + forecast.margin(choice)
        return self._agreed(need)

    def _time_of(self, splits_backbone: bool, choice: Choice) -> int:
        """Each block costs the same, so only the ends of their range are probed."""
        counts, count = self._menu.counts, choice.recompute_layers
        if counts[0] < count < counts[-1]:
            fewest, most = (
                self._time(splits_backbone, replace(choice, recompute_layers=counts[end])) for end in (0, -1)
            )
            return fewest + (most - fewest) * (count - counts[0]) // (len(counts) - 1)
        time = _NEVER
        with contextlib.suppress(PlanningError):
            time = self._pace.nanoseconds(replace(self._forecast, splits_backbone=splits_backbone), choice)
        return self._agreed(time)

    def _fit(self, forecast: Forecast, choice: Choice) -> Fit:
        slowdown = 1.0
        if forecast.splits(choice) or choice.loss_chunk_size or choice.recompute_layers:
            # If the plain pass is too large even to probe, the largest chunks come closest to it.
            wholes = (
                Choice(None, chunk, count) for count in (0, self._menu.counts[-1]) for chunk in (None, CHUNKS[-1])
            )
            plain = next(time for each in (*wholes, choice) if (time := self._time(False, each)) < _NEVER)
            slowdown = round(self._time(forecast.splits_backbone, choice) / plain, 2)
        return Fit(
            choice.micro_batch_size,
            choice.loss_chunk_size,
            choice.recompute_layers,
            peak=forecast.peak(choice),
            margin=forecast.margin(choice),
            slowdown=slowdown,
        )

    def refusal(self, limit: int, layout: Layout) -> str:
        """After `fastest` has found nothing: the least that would fit, and what else would help."""
        (need, choice), (training_needs, lightest) = self.least(), self.least(with_evaluation=False)
        forecast = self._forecast
        peak = forecast.peak(choice)  # if there is no forecast at all, this says why
        length = f" of length {forecast.shape.length}" if forecast.shape.length > 1 else ""
        what = f"one sample{length}" if choice.micro_batch_size == 1 else f"the batch{length}"
        levers = replace(choice, micro_batch_size=None)
        sentences = [
            f"Nothing fits a budget of {format_bytes(limit)}. The least that would is {_rounded_up(need)}: "
            f"{what}{'' if levers == Choice() else f' with {levers}'} needs {format_bytes(peak)} of tensors and a "
            f"margin of {format_bytes(need - peak)}."
        ]
        if forecast.data_rows(1) is None:
            sentences.append(PACKED)
        if training_needs < need:
            sentences.append(
                f"Without evaluation, {_rounded_up(training_needs)} would do. If predictions are the cause, shrink "
                "them with preprocess_logits_for_metrics, or set eval_accumulation_steps."
            )
        if training_needs > limit:
            shorter = _shorter_rows(forecast, lightest, limit)
            helps = [*shorter, *ways_to_hold_less(forecast.steady, layout)]
            sentences.append(f"What else would help: {'; '.join(helps)}.")
        return " ".join(sentences)


def _shorter_rows(forecast: Forecast, choice: Choice, limit: int) -> Iterator[str]:
    def need(length: int) -> int:
        shape = Shape(forecast.shape.rows, length)
        return forecast.peak(choice, shape) + forecast.margin(choice, shape)

    if forecast.can_resize and (longest := bisect.bisect(range(1, forecast.shape.length), limit, key=need)):
        yield f"shorter samples, of at most {longest} tokens, fit"


def ways_to_hold_less(steady: Steady, layout: Layout) -> Iterator[str]:
    if (trained := steady.gradients + steady.optimizer) > steady.parameters / 10:
        yield f"LoRA or frozen layers free up to {format_bytes(trained)} of gradients and optimizer state"
    if steady.optimizer and (layout.may_shard or layout.world_size == 1):
        cards = max(layout.data_degree, 2)
        freed = format_bytes(steady.optimizer - steady.optimizer // cards)
        yield f'sharding="stage1" over {cards} GPUs frees up to {freed} of optimizer state on each'
    if not layout.casts_parameters:
        yield '16-bit weights (bf16=True, fp16_opt_level="O2") shrink the weights, gradients and activations'


def _rounded_up(size: int) -> str:
    """As a budget, the text must not be less than `size`."""
    raised = (format_bytes(size + size * step // 1000) for step in itertools.count())
    return next(text for text in raised if parse_budget(text).of(0) >= size)
