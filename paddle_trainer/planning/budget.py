"""`memory_budget`: applies the fastest choice that fits, and keeps a device's cache as its margin assumes it to be."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import paddle

from paddle_trainer.analysis.wording import count_of
from paddle_trainer.arguments import option
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import accumulate_in_place
from paddle_trainer.compat.device import not_caching
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.fitting.choice import Choice, premises
from paddle_trainer.fitting.exchange import failed_ranks
from paddle_trainer.fitting.splitting import count_rows
from paddle_trainer.layout import Layout
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, ProbeTooLargeError
from paddle_trainer.planning.chooser import Fit, ways_to_hold_less
from paddle_trainer.planning.forecast import Shape
from paddle_trainer.planning.margin import Chunks, Room, measure_room
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.planner import Planner, calculate_steady
from paddle_trainer.planning.samples import sequence_length
from paddle_trainer.planning.steady import has_stepped
from paddle_trainer.protocols import Batch, Call, Layer, Trainer
from paddle_trainer.units import format_bytes

_STEADY = ("weights", "gradients", "optimizer state", "other tensors")


class MemoryBudget:
    """Its hooks lie outside the stages', so that its probes are in no stage's figures."""

    def __init__(self, trainer: Trainer, apply: Callable[..., None]) -> None:
        self._trainer = trainer
        self._apply_choice = apply
        self._planner: Planner | None = None  # while training goes on with a forecast
        self._fit: Fit | None = None
        self._premises: tuple[object, ...] = ()  # of that fit
        self._cache: _Cache | None = None
        self._limit = self._longest = 0

    @property
    def is_on(self) -> bool:
        return option(self._trainer.args, "memory_budget") is not None

    def plan(self) -> MemoryPlan:
        """With the choice that the budget has made, or that it would make."""
        planner = Planner(self._trainer)
        fit = self._fit if self._premises == premises(self._trainer.args) else None
        if self.is_on and fit is None and planner.is_reliable:
            try:
                fit = planner.fit(self._usable(planner.forecast.room))
            except PlanningError as refusal:
                planner.notes.append(str(refusal))
        return planner.plan(fit)

    def train(self, call: Call, *args: object, **kwargs: object) -> object:
        self._planner = self._fit = None
        self._on_all_ranks(self._check_steady)
        self._on_all_ranks(self._choose)
        with contextlib.ExitStack() as stack:
            stack.callback(vars(self).update, _planner=None, _cache=None)
            if self._planner and self._fit and self._planner.forecast.room.can_be_laid_out:
                limit = self._limit - self._planner.forecast.room.overhead
                self._cache = stack.enter_context(_Cache.of(limit, self._planner.chunks(self._fit)))
            return call(*args, **kwargs)

    def training_step(self, call: Call, model: Layer, inputs: Batch, *args: object, **kwargs: object) -> object:
        planner, cache = self._planner, self._cache
        if planner and self._fit:
            self._heed_longer_rows(planner, self._fit, inputs)
        if cache:
            cache.lay_out()
            accumulate_in_place(self._trainer.model.parameters())  # or they would move into the arena, and split it
        loss = call(model, inputs, *args, **kwargs)
        if planner and cache:
            cache.after_pass(
                will_grow=bool(planner.forecast.steady.optimizer) and not has_stepped(self._trainer.optimizer)
            )
        return loss

    def _on_all_ranks(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:
            failed_ranks(failed=True)
            raise
        if ranks := failed_ranks(failed=False):
            raise PlanningError(f"memory_budget cannot be met on rank {', '.join(map(str, ranks))}. Its log says why.")

    def _asked(self, room: Room) -> int:
        return room.resolve(option(self._trainer.args, "memory_budget"))

    def _usable(self, room: Room) -> int:
        return self._asked(room) if room.available is None else min(self._asked(room), room.available)

    def _check_steady(self) -> None:
        room = measure_room()
        self._limit = self._usable(room)
        if self._limit < self._asked(room):
            sizes = format_bytes(self._asked(room)), format_bytes(self._limit), room.device
            logger.warning("memory_budget is %s, but only %s is available on %s. Planning for that.", *sizes)
        steady = calculate_steady(self._trainer)
        if steady.total + room.overhead > self._limit:
            parts = [f"{name} {format_bytes(size)}" for name, size in zip(_STEADY, steady, strict=False) if size]
            parts += [f"{format_bytes(room.overhead)} {room.overhead_is}"] if room.overhead else []
            helps = ["a larger budget", *ways_to_hold_less(steady, Layout.of_trainer(self._trainer))]
            raise PlanningError(
                f"memory_budget is {format_bytes(self._limit)}, but training needs "
                f"{format_bytes(steady.total + room.overhead)} before any batch: {', '.join(parts)}. No smaller pass "
                f"can help. What would: {'; '.join(helps)}."
            )

    def _choose(self) -> None:
        args = self._trainer.args
        try:
            planner = Planner(self._trainer, compare_recompute=False, evaluation=args.do_eval)
        except ProbeTooLargeError as error:
            logger.warning("memory_budget: %s Training in micro-batches of one sample, with no forecast.", error)
            self._apply_choice(replace(Choice.of(args), micro_batch_size=1))
            return
        self._planner, self._longest = planner, planner.length or 0
        self._apply(fit := planner.fit(self._limit))
        logger.info("%s", self._describe(fit))
        later = 0 if planner.evaluates_in_training else planner.evaluation_peak
        if later and later + planner.forecast.room.overhead > self._limit:
            logger.warning(
                "memory_budget: evaluation in whole batches would need %s of tensors. If predictions are the "
                "cause, shrink them with preprocess_logits_for_metrics, or set eval_accumulation_steps.",
                format_bytes(later),
            )

    def _apply(self, fit: Fit) -> None:
        self._fit, self._premises = fit, premises(self._trainer.args)
        self._apply_choice(fit.choice, falls_back=not fit.is_proved, evaluation_rows=fit.evaluation_rows)

    def _describe(self, fit: Fit) -> str:
        args = self._trainer.args
        batch, asked, size = args.per_device_train_batch_size, Choice.of(args).micro_batch_size, fit.micro_batch_size
        rank = f" on rank {args.process_index}" if args.world_size > 1 else ""
        rows = f"micro-batches of {count_of(size, 'sample')}" if size else "whole batches"
        rows += f" of length {self._longest}" if self._longest else ""
        rows += f" (nothing fits with micro_batch_size={asked})" if asked and size and size < min(asked, batch) else ""
        levers = replace(fit.choice, micro_batch_size=None)
        rest = "" if levers == Choice() else f", with {levers}"
        rest += f"; evaluation takes {fit.evaluation_rows} samples at a time" if fit.evaluation_rows else ""
        limit, peak, margin = map(format_bytes, (self._limit, fit.peak, fit.margin))
        return (
            f"memory_budget of {limit}{rank}: {rows}, for a batch of {batch}{rest}. "
            f"Forecast: {peak} of tensors, margin {margin}, {fit.slowdown:.2f} times the time."
        )

    def _heed_longer_rows(self, planner: Planner, fit: Fit, inputs: Batch) -> None:
        """Iterable and very large data can hold a longer row than any that planning has read."""
        length = sequence_length(inputs) or 0
        if length <= self._longest or not planner.forecast.can_resize:
            return
        if not (rows := planner.forecast.data_rows(count_rows(inputs))):  # its length is that of all its rows
            return
        self._longest, shape = length, Shape(max(rows, planner.forecast.shape.rows), length)
        found = planner.refit(self._limit, fit, shape)
        if found is None:
            logger.warning("memory_budget: even one sample of length %d is forecast to exceed the budget.", length)
            found = replace(fit, micro_batch_size=fit.micro_batch_size and 1)
        elif (found.choice, found.is_proved) != (fit.choice, fit.is_proved):
            logger.info("%s", self._describe(found))
        if (found.choice, found.is_proved) != (fit.choice, fit.is_proved):
            self._apply(found)
        if self._cache:
            self._cache.chunks = planner.chunks(found, shape)


class _Cache:
    """Lays a device's cache out, so that a step's large tensors share one chunk and nothing else is in it.

    Left alone, the allocator reserves a chunk for each large tensor. A small one that outlives the step, such as the
    next batch, is then cut from a large chunk that happens to be free, and the rest of that chunk is lost.
    """

    def __init__(self, limit: int, chunks: Chunks) -> None:
        self.chunks = chunks
        self._limit = limit
        self._recorder = get_recorder()
        self._uncached = contextlib.ExitStack()
        self._has_run_a_pass = False
        self._laid_out: tuple[Chunks, int | None] | None = None  # with the bytes that were then reserved

    @classmethod
    @contextlib.contextmanager
    def of(cls, limit: int, chunks: Chunks) -> Iterator["_Cache"]:
        cache = cls(limit, chunks)
        try:
            with cache._uncached:
                cache._stop_caching()  # the first pass makes the gradients, and whatever a model keeps
                yield cache
        finally:
            cache._recorder.device.empty_cache()

    def _stop_caching(self) -> None:
        """Without a cache each tensor gets a chunk of its own, so those that stay pin nothing. That is slow."""
        self._uncached.close()
        self._uncached.enter_context(self._recorder.releasing())
        self._uncached.enter_context(not_caching())
        self._recorder.device.empty_cache()

    def after_pass(self, *, will_grow: bool) -> None:
        """`will_grow` if the optimizer has yet to make its state."""
        self._has_run_a_pass = True
        if will_grow:
            self._stop_caching()
            self._laid_out = None

    def lay_out(self) -> None:
        """Again whenever something has outgrown the chunks, or has released them."""
        recorder = self._recorder
        if not self._has_run_a_pass or self._laid_out == (self.chunks, recorder.reserved_bytes()):
            return
        self._uncached.close()
        recorder.device.empty_cache()
        try:
            with recorder.unrecorded():
                self._reserve()
        except Exception as error:  # another process has taken the room. The pass may yet find enough.
            if not is_out_of_memory(error):
                raise
        self._laid_out = self.chunks, recorder.reserved_bytes()

    def _reserve(self) -> None:
        held = [paddle.empty([size // 4], "float32") for size in self.chunks.small]
        left = self._limit - (self._recorder.reserved_bytes() or 0)
        if (size := self.chunks.arena_within(left)) > 0:
            held.append(paddle.empty([size // 4], "float32"))
