"""Makes a trainer's `Forecast` from probes, and leaves the trainer as it was."""

import contextlib
import copy
import gc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import msgspec
import paddle

from paddle_trainer.arguments import option
from paddle_trainer.compat.attention import MASK_ALIGNMENT
from paddle_trainer.compat.autograd import has_gradient_hooks
from paddle_trainer.compat.checkpointing import has_recompute, recompute_set, uses_recompute
from paddle_trainer.compat.communication import has_synchronised_layer
from paddle_trainer.compat.errors import is_out_of_memory
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.compat.patching import Role, muted
from paddle_trainer.compat.random_state import preserved_random_state
from paddle_trainer.compat.tensors import tree
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.choice import Choice, asked_values, candidates_for, ever_lighter_passes
from paddle_trainer.levers.chunked_loss.head import can_chunk
from paddle_trainer.levers.device_errors import is_device_error
from paddle_trainer.levers.known_code.provenance import layers_of, obstacle_among, unknown_code
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.levers.workloads import workload_of
from paddle_trainer.log import logger
from paddle_trainer.planning import PlanningError, ProbeTooLargeError, in_brief
from paddle_trainer.planning.allocator import CacheLayout
from paddle_trainer.planning.chooser import Chooser, Fit
from paddle_trainer.planning.dry_run import ProbeStep, before_first_batch, dry_run, wrapped_for_training
from paddle_trainer.planning.evaluation import (
    EvaluationForecast,
    EvaluationRise,
    forecast_evaluation,
    levers_in_evaluation,
)
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.planning.forecast import TOLERANCE, Forecast, PassForecast, Shape, doubt
from paddle_trainer.planning.lockstep import Lockstep
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.planning.pace import Pace
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.probes import fit_choice, probe_kind, probe_shapes
from paddle_trainer.planning.rows import samples_of, training_samples
from paddle_trainer.planning.samples import Samples
from paddle_trainer.planning.steady import (
    Steady,
    batches_held,
    sizes_to_come,
    steady_after_probes,
)
from paddle_trainer.protocols import Batch, Tensor, Trainer

_ALIGNED = "Only lengths that are multiples of 8, as the data's are, are forecast: at others attention needs more."
_UNALIGNED = (
    "Attention is forecast with its matrix of scores. A batch whose length is a multiple of 8, as a collator's "
    "pad_to_multiple_of=8 makes it, keeps none and needs less."
)


class _Kind(NamedTuple):
    """Passes of one kind run the same operators, and differ only in their sizes."""

    choice: Choice  # as `probe_kind` gives it
    switches_recompute: bool  # upstream's, to the setting that the trainer does not have

    def __str__(self) -> str:
        names = list(self.choice)
        if self.switches_recompute:
            names.append("the other setting of recompute")
        return " with ".join(names) or "the plain pass"


class _Stage:
    """What the probes of one occasion share. Setting a dry run up is slow, so that waits for the first of them."""

    def __init__(self, trainer: Trainer, lockstep: Lockstep, stack: contextlib.ExitStack, *, in_train: bool) -> None:
        self._in_train = in_train
        self.lockstep = lockstep
        self.set_aside: list[Tensor] = []
        self._trainer, self._stack = trainer, stack

    @cached_property
    def step(self) -> ProbeStep:
        gc.collect()
        if self._in_train:
            self._stack.enter_context(before_first_batch(self._trainer))
        else:
            self._stack.enter_context(dry_run(self._trainer))
            self.set_aside = self._stack.enter_context(wrapped_for_training(self._trainer, self.lockstep))
        return ProbeStep(self._trainer, self.lockstep)


class Planner:
    """Each kind of pass is probed once, when it is first asked for. Where probes communicate, every rank must ask.

    Given the `first_batch` of `train`, it probes the trainer itself on that, and forecasts nothing but training.
    Otherwise it probes a copy, on rows that it reads from the data.
    """

    def __init__(self, trainer: Trainer, first_batch: Batch | None = None) -> None:
        _refuse_unsupported(trainer)
        self._in_train = first_batch is not None
        self._trainer, self._layout = trainer, Layout.of_trainer(trainer)
        self._communicates = self._layout.communicates_in_passes or has_synchronised_layer(layers_of(trainer))
        self._stage: _Stage | None = None
        self._fitted: dict[_Kind, PassForecast | PlanningError] = {}
        self._evaluations: dict[Choice, list[EvaluationForecast]] = {}  # by `probe_kind`
        self._recompute = uses_recompute(trainer.model)
        self._splits_backbone = {
            step: not self._in_train and _splits_backbone(trainer, step)
            for step in ("training_step", "prediction_step")
        }
        with self._probing() as stage:
            self._samples, self.notes = _read_samples(trainer) if first_batch is None else (samples_of(first_batch), [])
            self._samples.probe_up_to(stage.lockstep.ranks.smallest(self._samples.longest_probe))
            self._asked = asked_values(trainer.args)
            self._work = self._agreed_workload(stage.lockstep)
            first, fitted = self._first_pass()
            # Now, because further probes add to what a trainer keeps, such as DPO's metrics.
            steady = steady_after_probes(trainer, stage.set_aside, fitted.alignment, self.notes)
            self._other_recompute = None if self._in_train else self._fit_other_recompute(first)
            self.evaluation_peak = None if self._in_train else self._evaluation_peak(first, steady)
            batches = stage.step.batches
        del stage
        gc.collect()  # the wrappers' buffers
        self.forecast = self._forecast(steady, batches)
        self.length = self._samples.length
        self._error = max(each.error for each in (fitted, self._other_recompute) if each)
        self._pace = Pace(trainer.model, self._layout.precision)

    @property
    def is_reliable(self) -> bool:
        return self._error <= TOLERANCE

    @property
    def evaluates_in_training(self) -> bool:
        strategy = getattr(self._trainer.args, "evaluation_strategy", "no")
        return self.evaluation_peak is not None and getattr(strategy, "value", strategy) != "no"

    def plan(self, fit: Fit | None = None) -> MemoryPlan:
        """Of the trainer as its arguments have it, or under a budget's choice."""
        choice = fit.choice if fit else Choice.of(self._trainer.args).forecast_part()
        forecasts = {self._recompute: self._under_budget(fit) if fit else self.forecast}
        if self._other_recompute:
            switched = partial(self._pass, switches_recompute=True)
            forecasts[not self._recompute] = replace(forecasts[self._recompute], passes=switched)
        with self._probing():  # while all ranks are here
            for forecast, each in itertools.product(forecasts.values(), (choice, choice.in_whole_batches())):
                with contextlib.suppress(PlanningError):  # it is raised again when that figure is asked for
                    forecast.peak(each)
        return MemoryPlan(
            forecasts,
            choice,
            recompute=self._recompute,
            seq_len=self.length,
            error=self._error,
            fit=self.fit,
            evaluation_peak=self.evaluation_peak,
            notes=self.notes,
        )

    def fit(self, limit: int) -> Fit:
        with self._probing() as stage:
            if not self.is_reliable:
                raise PlanningError(doubt(self._error))
            forecast = self._under_budget()
            chooser = Chooser(forecast, self._pace, self._work, self._asked, stage.lockstep.ranks.largest)
            if (fit := chooser.fastest(limit)) is None:
                raise PlanningError(" ".join([chooser.refusal(limit, self._layout), *self._levers_left_alone()]))
            return self._with_evaluation_rows(fit, limit, stage.lockstep)

    def _with_evaluation_rows(self, fit: Fit, limit: int, lockstep: Lockstep) -> Fit:
        """Evaluation's piles of predictions do not shrink training's micro-batches: it takes smaller ones itself."""
        if not self.evaluates_in_training:
            return fit
        for rows in (None, *reversed(range(1, fit.micro_batch_size or 1))):
            fit = replace(fit, evaluation_rows=rows)
            fit = replace(fit, margin=self._under_budget(fit).margin(fit.choice))
            if lockstep.ranks.largest(fit.peak + fit.margin - limit) <= 0:
                break
        return fit

    def refit(self, limit: int, fit: Fit, shape: Shape) -> Fit | None:
        """For a larger batch in the middle of training, where nothing can be probed: the same levers, on fewer rows."""
        forecast = replace(self._under_budget(), shape=shape, passes=self._known_pass)
        kept: dict[str, int | None] = {lever.setting: fit.choice.get(lever.setting, 0) for lever in LEVERS}
        if not self._under_budget().splits(fit.choice):
            kept["micro_batch_size"] = self._asked["micro_batch_size"]
        return Chooser(forecast, self._pace, self._work, kept).fastest(limit)

    def bytes_of(self, shape: Shape) -> int:
        """Of a batch."""
        return self._samples.bytes_of(shape)

    def chunks(self, fit: Fit, shape: Shape | None = None) -> CacheLayout:
        return self._under_budget(fit).chunks(fit.choice, shape)

    def _under_budget(self, fit: Fit | None = None) -> Forecast:
        forecast = self.forecast
        evaluation = partial(self._evaluation_room, fit.evaluation_rows) if fit else self._least_evaluation_room
        return replace(
            forecast,
            is_laid_out=forecast.room.can_be_laid_out,
            may_split_later=not self._layout.micro_batch_refusal,
            evaluation=evaluation if self.evaluates_in_training else None,
        )

    def _agreed_workload(self, lockstep: Lockstep) -> Workload:
        """Describe the model by what every rank that probes with this one can do."""
        trainer, ranks = self._trainer, lockstep.ranks
        work = workload_of(trainer.model, self._layout)
        blocks = repeated_blocks(trainer.model).values()
        are_upstreams = not any(obstacle_among(tree(block), training=True) for block in blocks)
        model = msgspec.structs.replace(
            work.model,
            can_chunk=bool(ranks.smallest(work.model.words > 0 and can_chunk(trainer))),
            blocks=work.model.blocks[: ranks.smallest(len(blocks))],
        )
        return replace(work, model=model, can_recompute=bool(ranks.smallest(are_upstreams)))

    def _levers_left_alone(self) -> Iterator[str]:
        for lever in LEVERS:
            value = self._asked[lever.setting]
            if lever.is_forecast and not lever.may_change(value):
                yield f"{lever.setting}={value} is left as you set it."
        yield from dict.fromkeys(str(each) for each in self._fitted.values() if isinstance(each, PlanningError))

    def _forecast(self, steady: Steady, batches_in_step: int) -> Forecast:
        trainer, args, samples = self._trainer, self._trainer.args, self._samples
        held = _batches_held(trainer, samples) + batches_in_step - 1
        kept = args.gradient_accumulation_steps - batches_in_step
        if samples.length and not samples.can_resize:
            self.notes.append(f"The probes have the data's own length, because {samples.why_not_resized}.")
        if samples.is_attention_aligned is not None:
            self.notes.append(_ALIGNED if samples.is_attention_aligned else _UNALIGNED)
        return Forecast(
            shape=Shape(samples.batch_size, samples.length or 1),
            steady=steady,
            room=measure_room(sizes_to_come(trainer, steady)),
            passes=self._pass,
            input_bytes=lambda shape: held * samples.bytes_of(shape),
            redo_bytes=lambda shape: kept * samples.bytes_of(shape),
            may_split_later=option(args, "auto_micro_batch"),
            inputs_wait_on_host=samples.wait_on_host and not samples.are_tensors,
            can_resize=samples.can_resize,
            length_step=MASK_ALIGNMENT if samples.is_attention_aligned else 1,
            data_rows=samples.rows_in,
            splits_backbone=self._splits_backbone["training_step"],
        )

    @contextlib.contextmanager
    def _probing(self) -> Iterator[_Stage]:
        if self._stage:
            yield self._stage
            return
        lockstep = Lockstep(is_needed=self._communicates)
        with muted(Role.TRACING), lockstep.watching(), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_stage", None)
            self._stage = _Stage(self._trainer, lockstep, stack, in_train=self._in_train)
            yield self._stage
        self._communicates = lockstep.is_needed  # as a loss does that gathers its metrics

    def _first_pass(self) -> tuple[Choice, PassForecast]:
        """The user's own, or if that is too large even to probe, a smaller one."""
        own, *smaller = ever_lighter_passes(candidates_for(self._work, self._asked))
        try:
            return own, self._pass(own)
        except ProbeTooLargeError:
            for choice in smaller:
                with contextlib.suppress(PlanningError):
                    return choice, self._pass(choice)
            raise

    def _pass(self, choice: Choice, *, switches_recompute: bool = False) -> PassForecast:
        kind = _Kind(probe_kind(choice), switches_recompute)
        if kind not in self._fitted:
            with self._probing() as stage:
                self._fitted[kind] = self._fit_or_refuse(kind, stage.step)
        return self._known_pass(choice, switches_recompute=switches_recompute)

    def _known_pass(self, choice: Choice, *, switches_recompute: bool = False) -> PassForecast:
        kind = _Kind(probe_kind(choice), switches_recompute)
        fitted = self._fitted.get(kind, PlanningError(f"No forecast for {kind}: it was not probed."))
        if isinstance(fitted, PlanningError):
            raise type(fitted)(*fitted.args)  # a new one, since a traceback would keep its frames' tensors
        return fitted.under(choice)

    def _fit_or_refuse(self, kind: _Kind, step: ProbeStep) -> PassForecast | PlanningError:
        is_first = not self._fitted
        has_succeeded = any(isinstance(each, PassForecast) for each in self._fitted.values())
        samples = copy.copy(self._samples) if has_succeeded else self._samples  # what the first learns holds for all
        paddle.set_grad_enabled(True)  # a failed backward can leave it off
        try:
            return self._fit(kind, step, samples)
        except Exception as error:
            if is_out_of_memory(error):
                largest = max(probe_shapes(samples), key=math.prod)
                probe = f"A probe of at most {largest}" + (f", for {kind}," if any(kind) else "")
                return ProbeTooLargeError(f"{probe} ran out of memory ({in_brief(error)}).")
            if is_first or is_device_error(error):  # the first is the user's own pass, and its errors are theirs to see
                raise
            return PlanningError(self._note_failure(str(kind), error))

    def _fit(self, kind: _Kind, step: ProbeStep, samples: Samples) -> PassForecast:
        model, args = self._trainer.model, self._trainer.args
        keeps_gradients = args.gradient_accumulation_steps > 1 or self._layout.sharding_stage > 0
        with recompute_set(model, not self._recompute) if kind.switches_recompute else contextlib.nullcontext():
            return fit_choice(kind.choice, model, step, samples, keeps_gradients=keeps_gradients)

    def _fit_other_recompute(self, choice: Choice) -> PassForecast | None:
        if has_recompute(self._trainer.model):
            shape = probe_shapes(self._samples)[-1]
            with contextlib.suppress(PlanningError):  # a note says why
                own, other = (self._pass(choice, switches_recompute=each) for each in (False, True))
                if own.timeline(shape).activations != other.timeline(shape).activations:
                    return other
                self.notes.append("Recompute changes nothing in this model as it is configured.")
        return None

    def _evaluation_peak(self, choice: Choice, steady: Steady) -> int | None:
        if self._trainer.eval_dataset is None:
            return None
        try:
            return steady.total + max(rise.peak for rise in self._evaluation_rises(choice))
        except PlanningError as error:
            self._note_failure("evaluation", error)
            return None

    def _least_evaluation_room(self, choice: Choice) -> int:
        return min(self._evaluation_room(rows, choice) for rows in (None, choice.micro_batch_size and 1))

    def _evaluation_room(self, rows: int | None, choice: Choice) -> int:
        """In micro-batches of `rows`, or else of the choice's size. With a backbone in parts, heads see all rows."""
        size = None if self._splits_backbone["prediction_step"] else rows or choice.micro_batch_size
        choice = choice.with_values(micro_batch_size=size)
        try:
            rises = self._evaluation_rises(choice)
        except PlanningError as error:
            raise PlanningError(f"No forecast for evaluation: {error}.") from None
        return max(peak + (0 if self.forecast.room.device == "cpu" else gaps) for peak, gaps in rises)

    def _evaluation_rises(self, choice: Choice) -> list[EvaluationRise]:
        kind = probe_kind(levers_in_evaluation(self._trainer, choice))
        if kind not in self._evaluations:
            with failures_as(PlanningError, "{}"), self._probing() as stage:
                self._evaluations[kind] = forecast_evaluation(self._trainer, stage.step, kind)
        return [forecast.rise(choice) for forecast in self._evaluations[kind]]

    def _note_failure(self, part: str, error: Exception) -> str:
        logger.debug("No forecast for %s", part, exc_info=error)
        self.notes.append(f"No forecast for {part}: {error if isinstance(error, PlanningError) else in_brief(error)}.")
        return self.notes[-1]


def _batches_held(trainer: Trainer, samples: Samples) -> int:
    workers = trainer.args.dataloader_num_workers
    return batches_held(workers, are_tensors=samples.are_tensors, wait_on_host=samples.wait_on_host)


def _read_samples(trainer: Trainer) -> tuple[Samples, list[str]]:
    with muted(Role.TRACING), preserved_random_state():
        return training_samples(trainer)


def _splits_backbone(trainer: Trainer, step: str) -> bool:
    """As a `Route` will decide. The hooks of a model that is already wrapped are the wrapper's."""
    if hasattr(trainer, "micro_batch_weight"):
        return False
    has_hooks = step == "training_step" and trainer.model_wrapped is trainer.model and has_gradient_hooks(trainer.model)
    return has_hooks or bool(unknown_code(trainer, step))


def _refuse_unsupported(trainer: Trainer) -> None:
    if trainer.model is None:
        raise PlanningError("Probes run the model, and this trainer has none.")
    if is_static(trainer.model):  # its operators run on the executor's threads, in no fixed order
        raise PlanningError("Memory cannot be forecast for a model compiled with to_static. Plan before compiling it.")
    if mode := Layout.of_trainer(trainer).planning_refusal:
        raise PlanningError(f"Memory cannot be forecast with {mode}.")
