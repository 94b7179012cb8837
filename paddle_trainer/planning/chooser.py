"""Finds the fastest choice of levers that is forecast to fit a budget, or says why there is none."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from paddle_trainer.analysis.wording import Message, say_to_this_program
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Value
from paddle_trainer.levers.choice import (
    OFFLOAD_ACTIVATIONS,
    OFFLOAD_STATE,
    Candidates,
    Choice,
    candidates_for,
    ever_lighter_passes,
)
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.forecast import BLOCK_CHUNK, Forecast, Shape
from paddle_trainer.planning.pace import Pace
from paddle_trainer.planning.steady import Steady
from paddle_trainer.quantities import parse_budget
from paddle_trainer.units import format_bytes

PACKED = Phrase(
    "The collator packs the batch into one row, which micro-batches cannot split. Lower per_device_train_batch_size, "
    "and raise gradient_accumulation_steps."
)
_NEVER = 1 << 60  # the bytes or nanoseconds of a choice that has no forecast


@dataclass(frozen=True)
class Fit:
    """A choice that fits. Each lever's setting is an attribute too, which is None or 0 if that lever is off."""

    choice: Choice
    peak: int  # of tensors. With `offload_activations`, of those that cannot leave.
    margin: int
    slowdown: float  # the time of forward, backward and copies, as a multiple of the whole batch's with no lever
    evaluation_rows: int | None = None  # in a micro-batch of evaluation, if that must be smaller than training's
    is_cached: bool = True  # False if it fits only with the allocator's cache off, and so with no gaps

    def __getattr__(self, setting: str) -> Any:
        if setting not in [lever.setting for lever in LEVERS]:
            raise AttributeError(setting)
        return getattr(self.choice, setting)


class LeastBudget(NamedTuple):
    bytes: int
    choice: Choice


class NothingFitsError(PlanningError):
    """No choice is forecast to fit. The message says what would help."""

    least: LeastBudget  # for training


class _Option(NamedTuple):
    """A way to run a step."""

    choice: Choice
    is_cached: bool = True

    @property
    def only_rearranges(self) -> bool:
        return self.is_cached and not self.choice.offload_activations


class _TooHeavy(NamedTuple):
    """A choice that does not fit, and whose probed levers have yet to be moved on."""

    choice: Choice
    excess: int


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
        self._probes_only_recompute = self._probed == ["recompute_layers"]
        self._may_offload = asked.get(OFFLOAD_ACTIVATIONS) is not False
        self._places_of_state = [asked.get(OFFLOAD_STATE)]
        can_state_leave = on_all_ranks(forecast.steady_offloaded is not None)
        if asked.get(OFFLOAD_STATE) is None and can_state_leave:
            self._places_of_state.append(True)
        self._times: dict[Choice, int] = {}
        self._ruled_out: dict[tuple[int, int], int] = {}

    def fastest(self, limit: int) -> Fit | None:
        """Return the fastest choice that fits.

        A value that the user has set is changed only if nothing else fits, and the state leaves only after that.
        """
        as_asked = dict(self._candidates)
        for setting, values in self._candidates.items():
            if self._asked.get(setting) is not None:
                as_asked[setting] = values[:1]
        searches = [as_asked]
        if as_asked != self._candidates:
            searches.append(dict(self._candidates))
        for state, candidates in itertools.product(self._places_of_state, searches):
            option = self._search_whole_blocks_first(candidates | {OFFLOAD_STATE: [state]}, limit)
            if option:
                return self._fit(self._heaviest_as_fast(option, limit), limit)
        return None

    def least(self, *, with_evaluation: bool = True) -> LeastBudget:
        """Return the smallest budget that would be accepted. A lever can also raise the peak, so each is tried off."""
        ends = {setting: [values[0], values[-1]] for setting, values in self._candidates.items()}
        budgets = []
        for choice in _combinations(ends | {OFFLOAD_STATE: self._places_of_state}):
            for option in (self._without_gaps(choice), *self._offloading(choice)):
                budgets.append(LeastBudget(self._need(option, with_evaluation=with_evaluation), option.choice))
        return min(budgets, key=lambda budget: budget.bytes)

    def least_for_training(self) -> LeastBudget:
        """Return the smallest budget without evaluation, and the fastest choice that fits it."""
        least = self.least(with_evaluation=False)
        fit = self.fastest(least.bytes) if least.bytes < _NEVER else None
        return least._replace(choice=fit.choice) if fit else least

    def refusal(self, limit: int, layout: Layout) -> str:
        """Say, after `fastest` has found nothing, what the least budget is and what else would help."""
        least = self.least()
        for_training = self.least(with_evaluation=False)
        forecast = self._forecast_of(self._without_gaps(for_training.choice))
        peak = forecast.peak(least.choice)  # if there is no forecast at all, this raises with the reason
        subject = tr("one sample") if least.choice.micro_batch_size == 1 else tr("the batch")
        if forecast.shape.length > 1:
            subject = tr("{subject} of length {length}", subject=subject, length=forecast.shape.length)
        if least.choice.in_whole_batches():
            subject = tr("{subject} with {levers}", subject=subject, levers=str(least.choice.in_whole_batches()))
        sentences = [
            tr(
                "Nothing fits a budget of {limit:bytes}. The least that would is {least}: "
                "{subject} needs {peak:bytes} of tensors and a margin of {margin:bytes}.",
                limit=limit,
                least=rounded_up(least.bytes),
                subject=subject,
                peak=peak,
                margin=least.bytes - peak,
            )
        ]
        if self._is_packed:
            sentences.append(PACKED.say())
        if for_training.bytes < least.bytes:
            size = rounded_up(for_training.bytes)
            sentences.append(say_to_this_program(Message("budget.without_evaluation", size=size)))
        if for_training.bytes > limit:
            shorter = _shorter_samples(forecast, for_training.choice, limit, is_packed=self._is_packed)
            steady = forecast.steady_under(for_training.choice)
            remedies = [*shorter, *ways_to_hold_less(steady, layout, forecast.steady_offloaded)]
            sentences.append(tr("What else would help: {remedies:semicolons}.", remedies=remedies))
        return joined(sentences, "sentences")

    def _search_whole_blocks_first(self, candidates: Candidates, limit: int) -> _Option | None:
        """Blocks in chunks double the probes, so they are left out if the time that they add rules them out."""
        untouched = _Option(Choice(**{setting: values[0] for setting, values in candidates.items()}))
        if self._excess(untouched, limit) <= 0:  # so a budget that is large enough changes nothing
            return untouched
        sizes = candidates[BLOCK_CHUNK]
        if len(sizes) > 1:
            option = self._search({**candidates, BLOCK_CHUNK: sizes[:1]}, limit)
            added = partial(self._pace.least_added, self._forecast, Choice(block_chunk_size=sizes[1]), limit)
            in_chunks = self._time(untouched, limit) + self._agreed(added, without_forecast=0)
            if option and self._time(option, limit) <= in_chunks < _NEVER:
                return option
        return self._search(candidates, limit)

    def _search(self, candidates: Candidates, limit: int) -> _Option | None:
        """Try options from the fastest on. Of two that are equally fast, the lighter comes first.

        Probes of recompute are the slowest, so they wait until everything that must be faster has been ruled out.
        """
        starts = {}
        for setting, values in candidates.items():
            starts[setting] = [values[0]]
            if setting not in self._probed:
                starts[setting] += reversed(values[1:])
        queue: list[tuple[int, int, _Option | _TooHeavy]] = []
        order = itertools.count()
        seen: set[_Option] = set()

        def add(options: Iterable[_Option]) -> None:
            for option in options:
                if option not in seen:
                    seen.add(option)
                    heapq.heappush(queue, (self._time(option, limit), next(order), option))

        add(map(_Option, _combinations(starts)))
        while queue:
            time, _, option = heapq.heappop(queue)
            if isinstance(option, _TooHeavy):
                add(map(_Option, self._next_to_probe(option.choice, candidates, option.excess, limit)))
                continue
            excess = self._excess(option, limit)
            if excess <= 0:
                return option
            if option.only_rearranges:
                add([self._without_gaps(option.choice), *self._offloading(option.choice)])
                time += self._least_for_recompute(option.choice, excess, limit)
                heapq.heappush(queue, (time, next(order), _TooHeavy(option.choice, excess)))
        return None

    def _least_for_recompute(self, choice: Choice, excess: int, limit: int) -> int:
        """Return the least time that recompute adds to lose `excess` bytes. At best, it frees a block's whole share."""
        if not self._probes_only_recompute or choice.recompute_layers:
            return 0
        forecast = self._forecast

        def least_time() -> int:
            margin = forecast.margin(choice, with_gaps=False) - forecast.room.overhead
            share = min(excess / max(forecast.timeline(choice).activations + margin, 1), 1)
            return self._pace.least_for_recompute(forecast, choice, share, limit)

        return self._agreed(least_time, without_forecast=0)

    def _without_gaps(self, choice: Choice) -> _Option:
        """Turn the allocator's cache off, where that is possible."""
        return _Option(choice, is_cached=not self._forecast.is_laid_out and not choice.offload_activations)

    def _offloading(self, choice: Choice) -> list[_Option]:
        """The cap keeps the cache where it has room for the gaps, and otherwise turns it off."""
        if not self._may_offload:
            return []
        choice = choice.with_values(offload_activations=True)
        return [_Option(choice), _Option(choice, is_cached=False)]

    def _next_to_probe(self, choice: Choice, candidates: Candidates, excess: int, limit: int) -> Iterator[Choice]:
        """Move each probed lever as far as it takes to lose `excess` bytes, if each of its values saves the same."""
        lightest = choice.with_values(**{setting: candidates[setting][-1] for setting in self._probed})
        if lightest == choice or self._is_beyond_recompute(choice, limit):
            return
        if self._excess(self._without_gaps(lightest), limit) > 0:
            yield lightest  # which may yet fit with the rest offloaded
            return
        for setting in self._probed:
            values = candidates[setting]
            further = values[_place_of(choice.get(setting), values) + 1 :]
            if not further:
                continue
            at_its_end = choice.with_values(**{setting: further[-1]})
            excess_at_end = self._excess(self._without_gaps(at_its_end), limit)
            saved = max(excess - excess_at_end, self._activations_saved(choice, at_its_end), excess)
            steps = math.ceil(len(further) * excess / saved)
            yield choice.with_values(**{setting: further[steps - 1]})

    def _is_beyond_recompute(self, choice: Choice, limit: int) -> bool:
        """Tell, with no probe of recompute, that a pass would not fit even if forward kept nothing for backward."""
        if not self._probes_only_recompute:
            return False
        forecast, offloading = self._forecast, choice.with_values(offload_activations=True)

        def least_need() -> int:
            return forecast.peak(offloading) - forecast.timeline(offloading).activations + forecast.room.overhead

        return self._agreed(lambda: least_need() - limit, without_forecast=0) > 0

    def _heaviest_as_fast(self, option: _Option, limit: int) -> _Option:
        if option.choice.offload_activations:  # a heavier pass would move more
            return option
        for lever in self._levers:
            choice = option.choice
            if lever.setting in choice:
                values = lever.equally_fast(choice[lever.setting], self._candidates[lever.setting])
                heavier = [option._replace(choice=choice.with_values(**{lever.setting: value})) for value in values]
                fitting = bisect.bisect(heavier, 0, key=lambda each: self._excess(each, limit))
                option = [option, *heavier][fitting]
        return option

    def _fit(self, option: _Option, limit: int) -> Fit:
        choice, forecast = option.choice, self._forecast_of(option)
        slowdown = 1.0
        if forecast.splits(choice) or choice.in_whole_batches() or not option.is_cached:
            # The plain pass may be too large even to probe.
            plainest = [*map(_Option, [Choice(), *ever_lighter_passes(self._candidates)]), option]
            times = (self._time(each, limit) for each in plainest)
            plain_time = next(time for time in times if time < _NEVER)
            slowdown = round(self._time(option, limit) / plain_time, 2)
        return Fit(choice, forecast.peak(choice), forecast.margin(choice), slowdown, is_cached=option.is_cached)

    def _forecast_of(self, option: _Option) -> Forecast:
        return replace(self._forecast, is_cached=option.is_cached)

    def _excess(self, option: _Option, limit: int) -> int:
        forecast = self._forecast_of(option)

        def own_excess() -> int:
            of_tensors = forecast.peak(option.choice) - limit
            excess = of_tensors + forecast.margin(option.choice, with_gaps=False)
            if excess > 0:  # a lower bound will do, since a device's gaps are slow to work out
                return excess
            if option.only_rearranges:
                return self._excess_with_gaps(option.choice, excess, limit)
            return forecast.excess_on_host(option.choice, limit) or excess

        return self._agreed(own_excess, without_forecast=_NEVER)

    def _excess_with_gaps(self, choice: Choice, without_gaps: int, limit: int) -> int:
        """Many sizes of chunk give the same peak. Once the gaps have ruled one out, the slower ones are not tried."""
        if (limit, without_gaps) not in self._ruled_out:
            forecast = self._forecast_of(_Option(choice))
            excess = forecast.peak(choice) + forecast.margin(choice) - limit
            if excess <= 0:
                return excess
            self._ruled_out[limit, without_gaps] = excess
        return self._ruled_out[limit, without_gaps]

    def _need(self, option: _Option, *, with_evaluation: bool) -> int:
        choice, forecast = option.choice, self._forecast_of(option)
        if not with_evaluation:
            forecast = replace(forecast, evaluation=None)
        return self._agreed(lambda: forecast.peak(choice) + forecast.margin(choice), without_forecast=_NEVER)

    def _activations_saved(self, choice: Choice, lighter: Choice) -> int:
        timeline = self._forecast.timeline
        return self._agreed(lambda: timeline(choice).activations - timeline(lighter).activations, without_forecast=0)

    def _time(self, option: _Option, limit: int) -> int:
        if not option.only_rearranges:  # its choice has been probed by now
            return self._priced(option, limit)
        if option.choice not in self._times:
            self._times[option.choice] = self._time_from_the_ends(option.choice, limit)
        return self._times[option.choice]

    def _time_from_the_ends(self, choice: Choice, limit: int) -> int:
        """Only the ends of a probed lever's range are probed. Each value in between adds the same."""
        for setting in self._probed:
            values = self._candidates[setting]
            place = _place_of(choice.get(setting), values)
            if 0 < place < len(values) - 1:
                fastest = self._time(_Option(choice.with_values(**{setting: values[0]})), limit)
                slowest = self._time(_Option(choice.with_values(**{setting: values[-1]})), limit)
                return fastest + (slowest - fastest) * place // (len(values) - 1)
        return self._priced(_Option(choice), limit)

    def _priced(self, option: _Option, limit: int) -> int:
        price = partial(self._pace.nanoseconds, self._forecast_of(option), option.choice, limit)
        return self._agreed(price, without_forecast=_NEVER)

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


def _shorter_samples(forecast: Forecast, choice: Choice, limit: int, *, is_packed: bool) -> Iterator[str]:
    def need(length: int) -> int:
        shape = Shape(forecast.shape.rows, length)
        return forecast.peak(choice, shape) + forecast.margin(choice, shape)

    if forecast.can_resize:
        longest = bisect.bisect(range(1, forecast.shape.length), limit, key=need)
        if longest:
            yield say_to_this_program(Message("budget.shorter_row" if is_packed else "budget.shorter", length=longest))


def ways_to_hold_less(steady: Steady, layout: Layout, offloaded: Steady | None) -> Iterator[str]:
    """Name what would shrink the tensors that stay between steps. `offloaded` has the state on the host."""
    if offloaded and offloaded.state_on_host > steady.state_on_host:
        yield say_to_this_program(Message("budget.offload_state", size=steady.optimizer - offloaded.optimizer))
    for_training = steady.gradients + steady.optimizer
    if for_training > steady.parameters / 10:
        what = Message("budget.gradients" if steady.state_on_host else "budget.gradients_and_state")
        yield say_to_this_program(Message("budget.lora", size=for_training, what=what))
    if steady.optimizer and not steady.state_on_host and (layout.may_shard or layout.world_size == 1):
        cards = max(layout.data_degree, 2)
        freed = steady.optimizer - steady.optimizer // cards
        yield say_to_this_program(Message("budget.shard", cards=cards, size=freed))
    if not layout.casts_parameters:
        yield say_to_this_program(Message("budget.half"))


def rounded_up(size: int) -> str:
    """Format a size so that, given as a budget, the text is not less than it."""
    raised = (format_bytes(size + size * step // 1000) for step in itertools.count())
    return next(text for text in raised if parse_budget(text).of(0) >= size)
