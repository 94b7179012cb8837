"""Finds the fastest choice of levers that is forecast to fit a budget, or says why there is none."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Value
from paddle_trainer.levers.choice import Candidates, Choice, candidates_for, ever_lighter_passes
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.forecast import Forecast, Shape
from paddle_trainer.planning.pace import Pace
from paddle_trainer.planning.steady import Steady
from paddle_trainer.units import format_bytes, parse_budget

PACKED = (
    "The collator packs the batch into one row, which micro-batches cannot split. Lower per_device_train_batch_size, "
    "and raise gradient_accumulation_steps."
)
_NEVER = 1 << 60  # the bytes or nanoseconds of a choice that has no forecast


@dataclass(frozen=True)
class Fit:
    """A choice that fits. Each lever's setting is an attribute too, which is None or 0 if that lever is off."""

    choice: Choice
    peak: int  # of tensors
    margin: int
    slowdown: float  # the time of forward and backward, as a multiple of the whole batch's with no lever
    evaluation_rows: int | None = None  # in a micro-batch of evaluation, if that must be smaller than training's

    def __getattr__(self, setting: str) -> Any:
        if setting not in [lever.setting for lever in LEVERS]:
            raise AttributeError(setting)
        return getattr(self.choice, setting)


class LeastBudget(NamedTuple):
    bytes: int
    choice: Choice


class Chooser:
    """Searches the values of each lever that the user has not set.

    `on_all_ranks` gives the largest of all ranks' figures. Ranks that probe together then ask the same questions.
    """

    def __init__(
        self,
        forecast: Forecast,
        pace: Pace,
        work: Workload,
        asked: Mapping[str, Value],
        on_all_ranks: Callable[[int], int] = int,
    ) -> None:
        work = work.of_batch(forecast.batch_rows(forecast.shape.rows), forecast.shape.length)
        self._is_packed = forecast.data_rows(1) is None
        if self._is_packed:
            work = replace(work, splitting="whole")
        self._forecast = forecast
        self._pace = pace
        self._asked = asked
        self._on_all_ranks = on_all_ranks
        self._candidates = candidates_for(work, asked)
        self._levers = [lever for lever in LEVERS if lever.setting in self._candidates]
        # Each value of these needs probes of its own, which are slow. So the search skips as many as it can.
        self._probed = [lever.setting for lever in self._levers if not lever.has_formula]
        self._times: dict[Choice, int] = {}

    def fastest(self, limit: int) -> Fit | None:
        """Return the fastest choice that fits. A value that the user has set is changed only if nothing else fits."""
        untouched = Choice(**{setting: values[0] for setting, values in self._candidates.items()})
        if self._excess(untouched, limit) <= 0:  # so a budget that is large enough changes nothing
            return self._fit(untouched)
        as_asked = dict(self._candidates)
        for setting, values in self._candidates.items():
            if self._asked.get(setting) is not None:
                as_asked[setting] = values[:1]
        choice = self._search(as_asked, limit)
        if choice is None and as_asked != self._candidates:
            choice = self._search(self._candidates, limit)
        if choice is None:
            return None
        return self._fit(self._heaviest_as_fast(choice, limit))

    def least(self, *, with_evaluation: bool = True) -> LeastBudget:
        """Return the smallest budget that would be accepted. A lever can also raise the peak, so each is tried off."""
        forecast = self._forecast
        if not with_evaluation:
            forecast = replace(forecast, evaluation=None)
        ends = {setting: [values[0], values[-1]] for setting, values in self._candidates.items()}
        budgets = [LeastBudget(self._need(forecast, choice), choice) for choice in _combinations(ends)]
        return min(budgets, key=lambda budget: budget.bytes)

    def refusal(self, limit: int, layout: Layout) -> str:
        """Say, after `fastest` has found nothing, what the least budget is and what else would help."""
        forecast = self._forecast
        least = self.least()
        for_training = self.least(with_evaluation=False)
        peak = forecast.peak(least.choice)  # if there is no forecast at all, this raises with the reason
        subject = "one sample" if least.choice.micro_batch_size == 1 else "the batch"
        if forecast.shape.length > 1:
            subject += f" of length {forecast.shape.length}"
        if least.choice.in_whole_batches():
            subject += f" with {least.choice.in_whole_batches()}"
        sentences = [
            f"Nothing fits a budget of {format_bytes(limit)}. The least that would is {_rounded_up(least.bytes)}: "
            f"{subject} needs {format_bytes(peak)} of tensors and a margin of {format_bytes(least.bytes - peak)}."
        ]
        if self._is_packed:
            sentences.append(PACKED)
        if for_training.bytes < least.bytes:
            sentences.append(
                f"Without evaluation, {_rounded_up(for_training.bytes)} would do. If predictions are the cause, shrink "
                "them with preprocess_logits_for_metrics, or set eval_accumulation_steps."
            )
        if for_training.bytes > limit:
            shorter = _shorter_samples(forecast, for_training.choice, limit)
            remedies = [*shorter, *ways_to_hold_less(forecast.steady, layout)]
            sentences.append(f"What else would help: {'; '.join(remedies)}.")
        return " ".join(sentences)

    def _search(self, candidates: Candidates, limit: int) -> Choice | None:
        """Try choices from the fastest on. Of two that are equally fast, the lighter comes first."""
        starts = {}
        for setting, values in candidates.items():
            starts[setting] = [values[0]]
            if setting not in self._probed:
                starts[setting] += reversed(values[1:])
        order = itertools.count()
        queue = sorted((self._time(choice), next(order), choice) for choice in _combinations(starts))
        while queue:
            _, _, choice = heapq.heappop(queue)
            excess = self._excess(choice, limit)
            if excess <= 0:
                return choice
            for lighter in self._next_to_probe(choice, candidates, excess, limit):
                heapq.heappush(queue, (self._time(lighter), next(order), lighter))
        return None

    def _next_to_probe(self, choice: Choice, candidates: Candidates, excess: int, limit: int) -> Iterator[Choice]:
        """Move each probed lever as far as it takes to lose `excess` bytes, if each of its values saves the same."""
        lightest = choice.with_values(**{setting: candidates[setting][-1] for setting in self._probed})
        if lightest == choice or self._excess(lightest, limit) > 0:
            return
        for setting in self._probed:
            values = candidates[setting]
            further = values[_place_of(choice.get(setting), values) + 1 :]
            if not further:
                continue
            at_its_end = choice.with_values(**{setting: further[-1]})
            saved = max(excess - self._excess(at_its_end, limit), self._activations_saved(choice, at_its_end), excess)
            steps = math.ceil(len(further) * excess / saved)
            yield choice.with_values(**{setting: further[steps - 1]})

    def _heaviest_as_fast(self, choice: Choice, limit: int) -> Choice:
        for lever in self._levers:
            if lever.setting in choice:
                values = lever.equally_fast(choice[lever.setting], self._candidates[lever.setting])
                heavier = [choice.with_values(**{lever.setting: value}) for value in values]
                fitting = bisect.bisect(heavier, 0, key=lambda each: self._excess(each, limit))
                choice = [choice, *heavier][fitting]
        return choice

    def _fit(self, choice: Choice) -> Fit:
        slowdown = 1.0
        if self._forecast.splits(choice) or choice.in_whole_batches():
            # The plain pass may be too large even to probe.
            times = map(self._time, [Choice(), *ever_lighter_passes(self._candidates), choice])
            plain_time = next(time for time in times if time < _NEVER)
            slowdown = round(self._time(choice) / plain_time, 2)
        return Fit(choice, self._forecast.peak(choice), self._forecast.margin(choice), slowdown)

    def _excess(self, choice: Choice, limit: int) -> int:
        forecast = self._forecast

        def own_excess() -> int:
            of_tensors = forecast.peak(choice) - limit
            if of_tensors > 0 and forecast.room.device != "cpu":
                return of_tensors  # a lower bound will do, since a device's margin is slow to work out
            return of_tensors + forecast.margin(choice)

        return self._agreed(own_excess, without_forecast=_NEVER)

    def _need(self, forecast: Forecast, choice: Choice) -> int:
        return self._agreed(lambda: forecast.peak(choice) + forecast.margin(choice), without_forecast=_NEVER)

    def _activations_saved(self, choice: Choice, lighter: Choice) -> int:
        timeline = self._forecast.timeline
        return self._agreed(lambda: timeline(choice).activations - timeline(lighter).activations, without_forecast=0)

    def _time(self, choice: Choice) -> int:
        if choice not in self._times:
            self._times[choice] = self._forecast_time(choice)
        return self._times[choice]

    def _forecast_time(self, choice: Choice) -> int:
        """Only the ends of a probed lever's range are probed. Each value in between adds the same."""
        for setting in self._probed:
            values = self._candidates[setting]
            place = _place_of(choice.get(setting), values)
            if 0 < place < len(values) - 1:
                fastest = self._time(choice.with_values(**{setting: values[0]}))
                slowest = self._time(choice.with_values(**{setting: values[-1]}))
                return fastest + (slowest - fastest) * place // (len(values) - 1)
        return self._agreed(lambda: self._pace.nanoseconds(self._forecast, choice), without_forecast=_NEVER)

    def _agreed(self, figure: Callable[[], int], *, without_forecast: int) -> int:
        try:
            own = figure()
        except PlanningError:
            own = without_forecast
        return self._on_all_ranks(own)


def _combinations(candidates: Candidates) -> list[Choice]:
    combinations = itertools.product(*candidates.values())
    choices = (Choice(**dict(zip(candidates, values, strict=True))) for values in combinations)
    return list(dict.fromkeys(choices))


def _place_of(value: Value, values: Sequence[Value]) -> int:
    if not value:
        return 0
    return values.index(value)


def _shorter_samples(forecast: Forecast, choice: Choice, limit: int) -> Iterator[str]:
    def need(length: int) -> int:
        shape = Shape(forecast.shape.rows, length)
        return forecast.peak(choice, shape) + forecast.margin(choice, shape)

    if forecast.can_resize:
        longest = bisect.bisect(range(1, forecast.shape.length), limit, key=need)
        if longest:
            yield f"shorter samples, of at most {longest} tokens, fit"


def ways_to_hold_less(steady: Steady, layout: Layout) -> Iterator[str]:
    """Name what would shrink the tensors that stay between steps, which no lever can."""
    for_training = steady.gradients + steady.optimizer
    if for_training > steady.parameters / 10:
        yield f"LoRA or frozen layers free up to {format_bytes(for_training)} of gradients and optimizer state"
    if steady.optimizer and (layout.may_shard or layout.world_size == 1):
        cards = max(layout.data_degree, 2)
        freed = format_bytes(steady.optimizer - steady.optimizer // cards)
        yield f'sharding="stage1" over {cards} GPUs frees up to {freed} of optimizer state on each'
    if not layout.casts_parameters:
        yield '16-bit weights (bf16=True, fp16_opt_level="O2") shrink the weights, gradients and activations'


def _rounded_up(size: int) -> str:
    """Format a size so that, given as a budget, the text is not less than it."""
    raised = (format_bytes(size + size * step // 1000) for step in itertools.count())
    return next(text for text in raised if parse_budget(text).of(0) >= size)
