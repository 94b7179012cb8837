"""`memory_budget`: sets the ceiling that the passes stay under, and lets a forecast pick the fastest levers.

The ceiling holds without a forecast. There is none where probes would run the user's code.
"""

import contextlib
import math
from collections.abc import Iterator

from paddle_trainer.arguments import option
from paddle_trainer.compat.autograd import accumulate_in_place
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.fitting.choice import premises
from paddle_trainer.fitting.exchange import failed_ranks, largest_on_any_rank
from paddle_trainer.fitting.levers import Levers
from paddle_trainer.host.resident import trim_heap
from paddle_trainer.layout import Layout
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.known_code.origins import is_library
from paddle_trainer.levers.micro_batch.splitting import count_rows
from paddle_trainer.levers.offload.cap import Ceiling
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, in_brief
from paddle_trainer.planning.arena import Arena
from paddle_trainer.planning.chooser import PACKED, Fit, ways_to_hold_less
from paddle_trainer.planning.margin import Room, measure_room
from paddle_trainer.planning.pick import Pick
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.planner import Planner
from paddle_trainer.planning.steady import has_stepped, innermost, steady_without_probes
from paddle_trainer.protocols import Batch, Call, Trainer
from paddle_trainer.units import format_bytes

_STEADY = ("weights", "gradients", "optimizer state")


class MemoryBudget:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._run: _Run | None = None
        self._last_fit: tuple[Fit, tuple[object, ...]] | None = None  # with its premises

    @property
    def is_on(self) -> bool:
        return option(self._trainer.args, "memory_budget") is not None

    def ceiling(self) -> Ceiling:
        """The budget or, without one, all that the device has left."""
        trim_heap()
        room = measure_room()
        return Ceiling(_limit(self._trainer, room), room.overhead, is_budget=self.is_on)

    def plan(self) -> MemoryPlan:
        """With the choice that the budget has made, or that it would make."""
        planner, fit = Planner(self._trainer), None
        if self._last_fit and self._last_fit[1] == premises(self._trainer.args):
            fit = self._last_fit[0]
        elif self.is_on and not _can_be_probed(self._trainer):
            planner.notes.append("memory_budget picks nothing for this job. It offloads what does not fit.")
        elif self.is_on and planner.is_reliable:
            try:
                fit = planner.fit(int(_limit(self._trainer, planner.forecast.room)))
            except PlanningError as refusal:
                planner.notes.append(str(refusal))
        return planner.plan(fit)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        with _all_ranks_stopping():
            run = self._run = _Run(self._trainer)
        try:
            return call(*args, **kwargs)
        finally:
            self._run, self._last_fit = None, (run.pick.fit, premises(self._trainer.args)) if run.pick else None
            run.close()

    def steering(self, levers: Levers, batch: Batch) -> contextlib.AbstractContextManager[None]:
        return self._run.steering(levers, batch) if self._run else contextlib.nullcontext()


def _can_be_probed(trainer: Trainer) -> bool:
    return not (Layout.of_trainer(trainer).micro_batch_refusal or provenance.unknown_code(trainer, "training_step"))


def _limit(trainer: Trainer, room: Room) -> float:
    budget = option(trainer.args, "memory_budget")
    asked = math.inf if budget is None else room.resolve(budget)
    return asked if room.available is None else min(asked, room.available)


@contextlib.contextmanager
def _all_ranks_stopping() -> Iterator[None]:
    """If what is inside raises on any of them."""
    try:
        yield
    except Exception as error:
        if not is_device_error(error):
            failed_ranks(failed=True)
        raise
    if ranks := failed_ranks(failed=False):
        raise PlanningError(f"memory_budget cannot be met on rank {', '.join(map(str, ranks))}. Its log says why.")


class _Run:
    """One call of `train`."""

    def __init__(self, trainer: Trainer) -> None:
        self.pick: Pick | None = None
        self._trainer = trainer
        self._room = room = measure_room()
        self._limit = int(_limit(trainer, room))
        if self._limit < (asked := room.resolve(option(trainer.args, "memory_budget"))):
            sizes = format_bytes(asked), format_bytes(self._limit), room.device
            logger.warning("memory_budget is %s, but only %s is available on %s. Keeping to that.", *sizes)
        self._arena = Arena(self._limit - room.overhead) if room.can_be_laid_out else None
        self._parameters = trainer.model.parameters()
        self._no_pick: str | None = None  # why
        self._first_step: int | None = None

    def close(self) -> None:
        if self._arena:
            self._arena.close()

    @contextlib.contextmanager
    def steering(self, levers: Levers, batch: Batch) -> Iterator[None]:
        is_first = self._first_step is None
        if is_first:
            self._choose(levers, batch)
        self._prepare(levers, batch, is_new=is_first)
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                self._explain(error, batch)
            raise
        if is_first:
            with _all_ranks_stopping():
                self._refuse_steady_state(has_gradients=True)
        if self._arena:
            self._arena.after_pass(will_grow=not has_stepped(self._trainer.optimizer) and self._is_first_step)

    @property
    def _is_first_step(self) -> bool:
        return bool(self._trainer.state.global_step == self._first_step)

    def _choose(self, levers: Levers, batch: Batch) -> None:
        self._first_step = self._trainer.state.global_step
        if obstacle := self._against_probes(levers):
            self._no_pick = f"There is no forecast, because {obstacle}."
        else:
            with levers.session.probing():
                self._probe(levers, batch)
        if self._no_pick:
            limit = format_bytes(self._limit)
            logger.info("memory_budget of %s: it makes room as memory fills up. %s", limit, self._no_pick)
            levers.record("budget", batch)

    def _probe(self, levers: Levers, batch: Batch) -> None:
        try:
            with levers.cap.holding(offloads=False, trains=True):
                self.pick = Pick(self._trainer, batch, self._limit)
        except Exception as error:  # if it is the job's own, its first pass will raise it again
            if is_device_error(error):
                raise
            logger.debug("No pick", exc_info=error)
            self._no_pick = str(error) if isinstance(error, PlanningError) else f"No forecast ({in_brief(error)})."
        levers.close()  # the probes have loaded libraries, which take room

    def _against_probes(self, levers: Levers) -> str | None:
        layout = Layout.of_trainer(self._trainer)
        obstacle = levers.unknown_code
        if not self._has_librarys_optimizer:
            obstacle = obstacle or "the optimizer is your own code"
        if layout.micro_batch_refusal:
            return f"probes cannot run in the middle of training with {layout.micro_batch_refusal}"
        if layout.communicates_in_passes and largest_on_any_rank(bool(obstacle))[0]:
            return obstacle or "another rank runs your own code"
        return obstacle

    @property
    def _has_librarys_optimizer(self) -> bool:
        optimizer = innermost(self._trainer.optimizer)
        parts = optimizer, getattr(optimizer, "_grad_clip", None)
        return all(is_library(type(part)) for part in parts if part is not None)

    def _prepare(self, levers: Levers, batch: Batch, *, is_new: bool) -> None:
        pick, promised = self.pick, 0
        if pick and not levers.unknown_code:
            if pick.follow(batch) or is_new:
                logger.info("%s", pick)
                levers.start_from(pick.fit.choice)
                levers.record("budget", batch)
            promised = pick.promise(batch) if levers.choice == pick.fit.choice else 0
        if self._arena:
            self._arena.lay_out(pick.chunks if pick and promised else None)
            accumulate_in_place(self._parameters)  # or they would move into a large chunk, and split it
            promised = promised if self._arena.is_whole else 0
        levers.promise = levers.choice, promised

    def _explain(self, error: Exception, batch: Batch) -> None:
        if self._is_first_step:
            self._refuse_steady_state(has_gradients=False)
        if self._no_pick:
            error.args = (f"{error} {self._no_pick}",)
        if count_rows(batch) == 1 < self._trainer.args.per_device_train_batch_size:
            error.args = (f"{error} {PACKED}",)

    def _refuse_steady_state(self, *, has_gradients: bool) -> None:
        """Before the optimizer makes its state, which nothing can offload."""
        layout, room = Layout.of_trainer(self._trainer), self._room
        if layout.planning_refusal or not self._has_librarys_optimizer:
            return
        try:
            steady = steady_without_probes(self._trainer, has_gradients=has_gradients)
        except PlanningError:  # the optimizer does not tell
            return
        if steady.total + room.overhead <= self._limit:
            return
        parts = [f"{name} {format_bytes(size)}" for name, size in zip(_STEADY, steady, strict=False) if size]
        parts += [f"{format_bytes(room.overhead)} {room.overhead_is}"] if room.overhead else []
        helps = ["a larger budget", *ways_to_hold_less(steady, layout)]
        raise PlanningError(
            f"memory_budget is {format_bytes(self._limit)}, but training needs "
            f"{format_bytes(steady.total + room.overhead)} before any batch: {', '.join(parts)}. No smaller pass "
            f"can help. What would: {'; '.join(helps)}."
        )
