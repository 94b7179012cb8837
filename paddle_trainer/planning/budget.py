"""`memory_budget`: sets the ceiling that the passes stay under, and lets a forecast pick the fastest levers.

The ceiling holds without a forecast. There is none where probes would run the user's code.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from paddle_trainer.arguments import option, outer_settings
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import accumulate_in_place
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.optimizers import gradient_clip_of, has_stepped, innermost
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.fitting.controller import LeverController, Promise
from paddle_trainer.fitting.floor import named_sizes
from paddle_trainer.fitting.ranks import Ranks
from paddle_trainer.language import Phrase, joined, tr, tr_plural
from paddle_trainer.layout import Layout
from paddle_trainer.levers.choice import OFFLOAD_STATE, Choice, asked_values
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.replacements import is_known_code
from paddle_trainer.levers.micro_batch.splitting import count_rows
from paddle_trainer.levers.offload.cap import Cap, Ceiling
from paddle_trainer.log import logger
from paddle_trainer.nesting import ARRAYS, leaves, tensors_in
from paddle_trainer.planning import PlanningError, unsupported_mode
from paddle_trainer.planning.allocations import prepare_to_record
from paddle_trainer.planning.allocator import CacheLayout
from paddle_trainer.planning.arena import Arena
from paddle_trainer.planning.chooser import PACKED, Fit, LeastBudget, NothingFitsError, rounded_up, ways_to_hold_less
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.planning.forecast import TOLERANCE, Shape
from paddle_trainer.planning.margin import measure_ceiling, measure_room
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.planner import Planner
from paddle_trainer.planning.samples import item_bytes, sequence_length
from paddle_trainer.planning.steady import Steady, can_offload_state, steady_without_probes
from paddle_trainer.protocols import Batch, Call, UpstreamTrainer
from paddle_trainer.refusals import as_refusal, refusal_in
from paddle_trainer.spelling import spelled


class TrainerBudget:
    """One trainer's budget. `Fitter` asks it for the ceiling, and lets it steer each batch of training."""

    def __init__(self, trainer: UpstreamTrainer) -> None:
        self._trainer = trainer
        self._run: _BudgetedRun | None = None
        self._last_fit: Fit | None = None
        self._last_arguments: tuple[object, ...] = ()  # the last fit holds for as long as they stay the same

    @property
    def is_on(self) -> bool:
        return option(self._trainer.args, "memory_budget") is not None

    def ceiling(self) -> Ceiling:
        """Measure the budget or, without one, all that the device has left."""
        return measure_ceiling(_budgets(self._trainer))

    def plan(self) -> MemoryPlan:
        """Make a plan with the choice that the budget has made, or that it would make."""
        trainer = self._trainer
        planner = Planner(trainer)
        if self._last_fit and self._last_arguments == self._deciding_arguments():
            return planner.plan(self._last_fit)
        if not self.is_on:
            return planner.plan()
        fit = None
        if Layout.of_trainer(trainer).micro_batch_refusal or provenance.unknown_code(trainer, "training_step"):
            planner.notes.append(tr("memory_budget picks nothing for this job. It offloads what does not fit."))
        elif planner.is_reliable:
            try:
                fit = planner.fit(int(planner.forecast.room.limit(_budgets(trainer))))
            except PlanningError as refusal:
                planner.notes.append(refusal.args[0])
        return planner.plan(fit)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        with _stopping_all_ranks():
            run = self._run = _BudgetedRun(self._trainer)
        try:
            return call(*args, **kwargs)
        finally:
            self._run = None
            self._last_fit = run.pick.fit if run.pick else None
            self._last_arguments = self._deciding_arguments()
            run.close()

    def steering(self, controller: LeverController, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """Set the levers for the batch that runs inside. It does nothing outside `train`, or without a budget."""
        if self._run is None:
            return contextlib.nullcontext()
        return self._run.steering(controller, batch)

    def _deciding_arguments(self) -> tuple[object, ...]:
        args = self._trainer.args
        sizes = args.per_device_train_batch_size, args.per_device_eval_batch_size, args.gradient_accumulation_steps
        return _budgets(self._trainer), asked_values(args), *sizes


def _budgets(trainer: UpstreamTrainer) -> list[str]:
    """List the trainer's own budget, and those of the `MemoryBudget` blocks that it is in."""
    own = option(trainer.args, "memory_budget")
    if own is None:
        return []
    return [own, *outer_settings.budgets]


@contextlib.contextmanager
def _stopping_all_ranks() -> Iterator[None]:
    """Raise on every rank if the block raises on any."""
    try:
        yield
    except Exception as error:
        if not is_device_error(error):
            Ranks().failed_rank(has_failed=True)
        raise
    rank = Ranks().failed_rank(has_failed=False)
    if rank is not None:
        raise PlanningError(tr("memory_budget cannot be met on rank {rank}. Its log says why.", rank=rank))


class _BudgetedRun:
    """One call of `train`. It picks the levers at the first batch, and checks the pick at each later one."""

    def __init__(self, trainer: UpstreamTrainer) -> None:
        prepare_to_record()  # the loader will be reading ahead while the first batch is probed
        room = measure_room()
        self.pick: Pick | None = None
        self._trainer = trainer
        self._room = room
        self._limit = int(room.limit(_budgets(trainer)))
        self._parameters = trainer.model.parameters()
        self._why_no_pick: str | None = None
        self._least: LeastBudget | None = None  # if nothing fits by the forecast
        self._refusal: str | None = None  # likewise
        self._first_step: int | None = None
        asked = min(map(room.resolve, _budgets(trainer)))
        if self._limit < asked:
            logger.warning(
                tr(
                    "memory_budget is {asked:bytes}, but only {limit:bytes} is available on {device}. Keeping to that.",
                    asked=asked,
                    limit=self._limit,
                    device=room.device,
                )
            )
        self._arena: Arena | None = None
        if room.can_be_laid_out:
            self._arena = Arena(self._limit - room.overhead)

    def close(self) -> None:
        if self._arena:
            self._arena.close()

    @contextlib.contextmanager
    def steering(self, controller: LeverController, batch: Batch) -> Iterator[None]:
        """Pick the levers at the first batch, and check at each later one that they still fit."""
        is_first_batch = self._first_step is None
        if is_first_batch:
            self._first_step = self._trainer.state.global_step
            with _stopping_all_ranks(), self._explaining(batch):
                self._make_pick(controller, batch)
        promised = self._follow_pick(controller, batch, is_new=is_first_batch)
        if self._arena:
            if self.pick and promised and not self.pick.fit.is_cached:
                self._arena.do_without()
            else:
                self._arena.lay_out(self.pick.cache_layout if self.pick and promised else None)
            accumulate_in_place(self._parameters)  # or the gradients would move into a large chunk, and split it
            if not self._arena.is_whole:
                promised = 0
        controller.promise = Promise(controller.choice, promised)
        controller.refusal = self._refusal_after_oom
        with self._explaining(batch):
            yield
        if is_first_batch:
            with _stopping_all_ranks():
                self._refuse_steady_state(has_gradients=True)
        if self._arena:
            self._arena.after_pass(will_grow=not has_stepped(self._trainer.optimizer) and self._is_first_step)

    @property
    def _is_first_step(self) -> bool:
        return bool(self._trainer.state.global_step == self._first_step)

    def _make_pick(self, controller: LeverController, batch: Batch) -> None:
        obstacle = self._against_probes(controller)
        if obstacle:
            self._why_no_pick = tr("There is no forecast, because {obstacle}.", obstacle=obstacle)
        else:
            with controller.session.probing():
                self._probe(controller, batch)
        if self._why_no_pick:
            logger.info(
                tr(
                    "memory_budget of {limit:bytes}: it makes room as memory fills up. {why}",
                    limit=self._limit,
                    why=self._why_no_pick,
                )
            )
            controller.record("budget", batch)

    def _probe(self, controller: LeverController, batch: Batch) -> None:
        # Not the controller's cap, which would move the optimizer's state for good to make room for a mere probe.
        ceiling = measure_ceiling(_budgets(self._trainer))
        cap = Cap(self._trainer.model, ceiling, folder=Path(self._trainer.args.output_dir))
        try:  # If a failure is the job's own, its first pass will raise it again.
            with (
                failures_as(PlanningError, Phrase("No forecast ({cause}).")),
                contextlib.closing(cap),
                cap.holding(offloads=False, trains=True),
            ):
                planner = Planner(self._trainer, batch)
                try:  # in here, or the cap would take a refusal that quotes a probe's OOM for that OOM
                    self.pick = Pick(self._trainer, planner, self._limit)
                except NothingFitsError as error:
                    self._why_no_pick, self._least, self._refusal = str(error), error.least, refusal_in(error)
        except PlanningError as error:
            self._why_no_pick = str(error)
        controller.close()  # the probes have loaded libraries, which take room
        if self._least and self._least.bytes > self._limit:  # or else only evaluation is in the way
            self._start_from_lightest(controller, planner, self._least.choice)

    def _start_from_lightest(self, controller: LeverController, planner: Planner, lightest: Choice) -> None:
        """A forecast alone refuses no job, so try its lightest pass. If that runs out of memory, no retry helps."""
        controller.start_from(lightest)
        try:
            planner.run_one_part(lightest, controller.applied)
        except Exception as error:
            if is_out_of_memory(error) or not any(lever.is_refusal(error) for lever in lightest.levers()):
                raise
        controller.close()

    def _against_probes(self, controller: LeverController) -> str | None:
        layout = Layout.of_trainer(self._trainer)
        if layout.micro_batch_refusal:
            return tr("probes cannot run in the middle of training with {mode}", mode=layout.micro_batch_refusal)
        obstacle = controller.user_code
        if not (obstacle or self._has_librarys_optimizer):
            obstacle = tr("the optimizer is your own code")
        if Ranks(together=layout.communicates_in_passes).largest(bool(obstacle)):
            return obstacle or tr("another rank runs your own code")
        return None

    @property
    def _has_librarys_optimizer(self) -> bool:
        optimizer = innermost(self._trainer.optimizer)
        if optimizer is None:
            return True
        if not is_known_code(type(optimizer)):
            return False
        clip = gradient_clip_of(optimizer)
        return clip is None or is_known_code(type(clip))

    def _follow_pick(self, controller: LeverController, batch: Batch, *, is_new: bool) -> int:
        """Set the levers if the pick has changed. Return the bytes that it promises for this batch, or 0."""
        pick = self.pick
        if pick is None or controller.user_code:
            return 0
        if pick.follow(batch) or is_new:
            logger.info("%s", pick)
            controller.start_from(pick.choice)
            controller.record("budget", batch)
        if controller.choice != pick.choice:
            return 0
        return pick.promise(batch)

    @contextlib.contextmanager
    def _explaining(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._explain(error, batch)
            raise

    def _explain(self, error: Exception, batch: Batch) -> None:
        if self._is_first_step:
            self._refuse_steady_state(has_gradients=False)
            if self._refusal:
                as_refusal(error, self._refusal)
        if self._why_no_pick:
            error.args = (f"{error} {self._why_no_pick}",)
        if count_rows(batch) == 1 < self._trainer.args.per_device_train_batch_size:
            error.args = (f"{error} {PACKED}",)

    def _refusal_after_oom(self) -> str | None:
        if not self._is_first_step:
            return None
        return self._steady_refusal(has_gradients=False) or self._refusal

    def _refuse_steady_state(self, *, has_gradients: bool) -> None:
        refusal = self._steady_refusal(has_gradients=has_gradients)
        if refusal:
            raise as_refusal(PlanningError(refusal)) from None  # an OOM behind it would pass for the cause

    def _steady_refusal(self, *, has_gradients: bool) -> str | None:
        """Say so if what must stay between steps cannot fit. That is known before the optimizer makes its state."""
        trainer, room = self._trainer, self._room
        layout = Layout.of_trainer(trainer)
        if unsupported_mode(layout) or not self._has_librarys_optimizer:
            return None
        count = partial(steady_without_probes, trainer, has_gradients=has_gradients)
        try:
            steady = count(offloads=False)
            offloaded = count(offloads=True) if can_offload_state(trainer) else None
        except PlanningError:  # the optimizer does not tell
            return None
        if offloaded and option(trainer.args, OFFLOAD_STATE) is not False:
            steady = offloaded
        sizes = _lasting_sizes(steady, layout)
        needed = sum(sizes.values()) + room.overhead
        if needed <= self._limit:
            return None
        parts = named_sizes(sizes)
        if room.overhead:
            parts.append(room.describe_overhead())
        remedies = [tr("a larger budget"), *ways_to_hold_less(steady, layout, offloaded)]
        on_host = tr(", with the optimizer's state on the host") if steady is offloaded else None
        sentences = [
            tr(
                "memory_budget is {limit:bytes}, but training needs {needed:bytes} before any batch{on_host}: "
                "{parts:commas}. No smaller pass can help. What would: {remedies:semicolons}.",
                limit=self._limit,
                needed=needed,
                on_host=on_host,
                parts=parts,
                remedies=remedies,
            )
        ]
        if self._least:
            least = rounded_up(self._least.bytes)
            sentences.append(tr("With a batch, the least budget that would do is {least}.", least=least))
        return joined(sentences, "sentences")


def _lasting_sizes(steady: Steady, layout: Layout) -> dict[Phrase, int]:
    sizes = {Phrase("weights"): steady.parameters, Phrase("gradients"): steady.gradients}
    if layout.offloads_optimizer and steady.state_on_host:
        update = Phrase("the update under {switch}", switch=layout.upstream_offload)
        sizes[update] = steady.optimizer + steady.optimizer_scratch
    elif not steady.state_on_host:
        sizes[Phrase("optimizer state")] = steady.optimizer
    return sizes


class Pick:
    """The choice that a forecast has made, and whether it still holds for the batch in hand.

    Making one raises `PlanningError` if there is no forecast, or nothing fits by it.
    """

    def __init__(self, trainer: UpstreamTrainer, planner: Planner, limit: int) -> None:
        self._trainer = trainer
        self._limit = limit
        self._parameters = trainer.model.parameters()
        self._frozen = self._frozen_now()
        self._too_long = math.inf  # the shortest length for which no micro-batch size was found
        self._planner = planner
        self._adopt(planner.fit(limit), planner.forecast.shape)

    def follow(self, batch: Batch) -> bool:
        """Take fewer rows at a time if this batch is the largest so far. Return whether the choice has changed."""
        length = sequence_length(batch) or 1
        shape = Shape(max(count_rows(batch), self._shape.rows), max(length, self._shape.length))
        is_in_range = self._planner.forecast.can_resize or length <= self._shape.length
        if shape == self._shape or not (is_in_range and self._is_forecast(length)) or shape.length >= self._too_long:
            return False
        before = self.choice
        fit = self._planner.refit(self._limit, self.fit, shape)
        if fit:
            self._adopt(fit, shape)
        else:
            self._too_long = shape.length
        return self.choice != before

    def promise(self, batch: Batch) -> int:
        """Return the bytes of tensors that this batch will stay under, or 0 if the job is not the one probed."""
        length = sequence_length(batch) or 1
        size = sum(math.prod(leaf.shape) * item_bytes(leaf) for leaf in leaves(batch) if isinstance(leaf, ARRAYS))
        is_larger = size > self._planner.samples.bytes_of(self._shape) or length > self._shape.length
        if is_larger or not self._is_forecast(length) or self._frozen_now() != self._frozen:
            return 0
        if self.fit.offload_activations:  # the cap has work to do
            return 0
        if length <= (self.fit.block_chunk_size or 0):  # its blocks may run whole, and keep more than a longer row's
            return 0
        recorder = get_recorder()
        # What waits on the host, as in pinned memory, has yet to be copied.
        to_come = sum(bytes_of(each) for each in tensors_in(batch) if not recorder.device.holds(each))
        peak = max(self.fit.peak, (recorder.live_bytes() or 0) + to_come + self._rise)
        noise = round(TOLERANCE * self._rise)
        if peak + self.fit.margin > self._limit + noise:
            return 0
        return peak + noise

    def __str__(self) -> str:
        args, fit = self._trainer.args, self.fit
        budget = tr("memory_budget of {limit:bytes}", limit=self._limit)
        if args.world_size > 1:
            budget = tr("memory_budget of {limit:bytes} on rank {rank}", limit=self._limit, rank=args.process_index)
        clauses = [self._describe_passes(), tr("for a batch of {rows}", rows=self._shape.rows)]
        if fit.choice.in_whole_batches():
            clauses.append(tr("with {levers}", levers=str(fit.choice.in_whole_batches())))
        tensors = tr("{peak:bytes} of tensors", peak=fit.peak)
        if fit.offload_activations:
            tensors = tr("{peak:bytes} of tensors that cannot leave", peak=fit.peak)
        elif not fit.is_cached:
            clauses.append(tr("and the allocator's cache off"))
        return tr(
            "{budget}: {clauses:commas}. Forecast: {tensors}, margin {margin:bytes}, {slowdown:.2f} times the time.",
            budget=budget,
            clauses=clauses,
            tensors=tensors,
            margin=fit.margin,
            slowdown=fit.slowdown,
        )

    def _describe_passes(self) -> str:
        size, asked = self.fit.micro_batch_size, option(self._trainer.args, "micro_batch_size")
        passes = tr("whole batches")
        if size:
            passes = tr_plural("micro-batches of 1 sample", "micro-batches of {count:,} samples", count=size)
        if self._planner.samples.length:
            passes = tr("{passes} of length {length}", passes=passes, length=self._shape.length)
        if asked and size and size < min(asked, self._shape.rows):
            return tr("{passes} (nothing fits with {asked})", passes=passes, asked=spelled("micro_batch_size", asked))
        return passes

    def _adopt(self, fit: Fit, shape: Shape) -> None:
        forecast = self._planner.forecast
        self.fit = fit
        self.choice = Choice.of(self._trainer.args).with_values(**fit.choice)  # with what no forecast shows
        self.cache_layout: CacheLayout | None = None
        if forecast.room.can_be_laid_out and fit.is_cached and not fit.offload_activations:
            self.cache_layout = self._planner.cache_layout(fit, shape)
        self._shape = shape
        self._rise = max(forecast.timeline(fit.choice, shape).peak, forecast.steady_under(fit.choice).optimizer_scratch)

    def _frozen_now(self) -> list[bool]:
        return [parameter.stop_gradient for parameter in self._parameters]

    def _is_forecast(self, length: int) -> bool:
        """At any other length, attention takes a kernel that the probes have not seen."""
        return length % self._planner.forecast.length_step == 0
