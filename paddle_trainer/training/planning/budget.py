"""`memory_budget`: picks the largest micro-batch that fits, before training starts."""

from collections.abc import Callable
from typing import Any

from paddle_trainer.log import logger
from paddle_trainer.microbatch.splitting import count_rows
from paddle_trainer.planning.errors import PlanningError, ProbeTooLargeError
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.recompute import has_recompute, uses_recompute
from paddle_trainer.planning.samples import sequence_length
from paddle_trainer.planning.steady import batches_held
from paddle_trainer.training.arguments import tracing_options
from paddle_trainer.training.hooks import Call, Hooks
from paddle_trainer.training.micro_batching.ranks import failed_ranks
from paddle_trainer.training.planning.cache import TidyCache
from paddle_trainer.training.planning.planner import Planner
from paddle_trainer.units import format_bytes

_STEADY = ("weights", "gradients", "optimizer state", "other tensors")


class MemoryBudget:
    """Add it after the stages' hooks, so that its probes are in no stage's figures."""

    def __init__(self, trainer: Any, hooks: Hooks, set_size: Callable[[int, str], None]) -> None:
        self._trainer = trainer
        self._planner = Planner(trainer, hooks)
        self._set_size = set_size
        self._plan: MemoryPlan | None = None
        self._budget = self._size = self._longest = 0
        if tracing_options(trainer.args).memory_budget is not None:
            hooks.around("train", self._train)
            hooks.around("training_step", self._training_step)
            self._cache = TidyCache(trainer, hooks)

    def _train(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        try:
            self._choose()
        except Exception:
            failed_ranks(failed=True)
            raise
        if ranks := failed_ranks(failed=False):
            raise PlanningError(f"memory_budget cannot be met on rank {', '.join(map(str, ranks))}. Its log says why.")
        return call(*args, **kwargs)

    def _choose(self) -> None:
        args = self._trainer.args
        self._plan = None
        self._budget = self._checked_budget()
        self._size = min(args.per_device_train_batch_size, args.micro_batch_size or args.per_device_train_batch_size)
        try:
            plan = self._planner.plan(compare_recompute=False, evaluation=args.do_eval)
        except ProbeTooLargeError as error:
            logger.warning("memory_budget: %s Training in micro-batches of one row, with no forecast.", error)
            self._set_size(1, "budget")
            return
        size = self._largest(plan, args.per_device_train_batch_size, plan.seq_len)
        if size == 0:
            raise PlanningError(self._no_row_fits(plan))
        self._plan, self._size, self._longest = plan, min(size, self._size), plan.seq_len or 0
        self._apply(plan, plan.seq_len)
        self._cache.start(plan._trained)
        self._check_evaluation(plan)

    def _checked_budget(self) -> int:
        room = measure_room()
        budget = room.resolve(self._trainer.args.memory_budget)
        if room.available is not None and budget > room.available:
            sizes = format_bytes(budget), format_bytes(room.available), room.device
            logger.warning("memory_budget is %s, but only %s is available on %s. Planning for that.", *sizes)
            budget = room.available
        steady = self._planner.calculate_steady()
        if steady.total + room.overhead > budget:
            parts = [f"{name} {format_bytes(size)}" for name, size in zip(_STEADY, steady, strict=False) if size]
            parts += [f"{format_bytes(room.overhead)} {room.overhead_is}"] if room.overhead else []
            raise PlanningError(
                f"memory_budget is {format_bytes(budget)}, but training needs "
                f"{format_bytes(steady.total + room.overhead)} before any batch: {', '.join(parts)}. No micro-batch "
                "can help. What would: a larger budget, LoRA or frozen layers, an optimizer with less state, 16-bit "
                'weights (bf16=True, fp16_opt_level="O2"), or sharding="stage1" over several cards.'
            )
        return budget

    def _largest(self, plan: MemoryPlan, rows: int, length: int | None) -> int:
        """The loader's batches stay whole, and those of one optimizer step are kept in case it must be redone."""
        whole = plan._input_bytes(Shape(rows, length or 1))
        kept = whole * (self._trainer.args.gradient_accumulation_steps - 1) // batches_held()
        room = self._budget - whole - kept
        return plan.largest_batch(max(room, 1), length)

    def _no_row_fits(self, plan: MemoryPlan) -> str:
        model = self._trainer.model
        helps = ["a larger budget", "LoRA or frozen layers"]
        helps += ["shorter inputs"] if plan.seq_len else []
        helps += ["recompute"] if has_recompute(model) and not uses_recompute(model) else []
        return (
            f"memory_budget is {format_bytes(self._budget)}, but one row{_of_length(plan.seq_len)} needs "
            f"{format_bytes(plan.peak(1))} of tensors and a margin of {format_bytes(plan.margin(1))}. "
            f"What would help: {', '.join(helps)}."
        )

    def _apply(self, plan: MemoryPlan, length: int | None) -> None:
        self._set_size(self._size, "budget")
        args = self._trainer.args
        logger.info(
            "memory_budget of %s%s: micro-batches of %d rows%s, for a batch of %d. Forecast: %s of tensors, margin %s.",
            format_bytes(self._budget),
            f" on rank {args.process_index}" if args.world_size > 1 else "",
            self._size,
            _of_length(length),
            args.per_device_train_batch_size,
            format_bytes(plan.peak(self._size, length)),
            format_bytes(plan.margin(self._size, length)),
        )

    def _check_evaluation(self, plan: MemoryPlan) -> None:
        if plan.evaluation_peak is not None and plan.evaluation_peak + plan._room.overhead > self._budget:
            logger.warning(
                "memory_budget: evaluation in whole batches would need %s of tensors. If predictions are the cause, "
                "shrink them with preprocess_logits_for_metrics, or set eval_accumulation_steps.",
                format_bytes(plan.evaluation_peak),
            )

    def _training_step(self, call: Call, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Iterable and very large data can hold a longer row than any that planning has read."""
        plan = self._plan
        if plan is not None and plan._can_resize and (length := sequence_length(inputs) or 0) > self._longest:
            self._longest = length
            size = self._largest(plan, count_rows(inputs), length)
            if size == 0:
                logger.warning("memory_budget: even one row of length %d is forecast to exceed the budget.", length)
            if max(size, 1) < self._size:
                self._size = max(size, 1)
                self._apply(plan, length)
        return call(model, inputs, *args, **kwargs)


def _of_length(length: int | None) -> str:
    return f" of length {length}" if length else ""
