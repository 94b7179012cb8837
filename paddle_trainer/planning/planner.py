"""Puts a trainer's probes together into a `Forecast`, and answers from that: with a plan, or with a fit."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import msgspec

from paddle_trainer.arguments import option
from paddle_trainer.compat.attention import MASK_ALIGNMENT
from paddle_trainer.compat.autograd import has_gradient_hooks
from paddle_trainer.compat.checkpointing import has_recompute
from paddle_trainer.compat.layer_state import tree
from paddle_trainer.compat.optimizers import innermost
from paddle_trainer.compat.parallel import is_static
from paddle_trainer.fitting.ranks import Ranks
from paddle_trainer.language import Phrase, joined, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Context, Value
from paddle_trainer.levers.choice import (
    OFFLOAD_ACTIVATIONS,
    OFFLOAD_STATE,
    Choice,
    asked_values,
    candidates_for,
    ever_lighter_passes,
)
from paddle_trainer.levers.chunked_loss.head import can_chunk
from paddle_trainer.levers.known_code.provenance import obstacle_among, unknown_code
from paddle_trainer.levers.optimizer_state.hosting import is_hosted
from paddle_trainer.levers.pricing import Workload
from paddle_trainer.levers.recompute.blocks import repeated_blocks
from paddle_trainer.levers.workloads import workload_of
from paddle_trainer.planning import PlanningError, ProbeTooLargeError, unsupported_mode
from paddle_trainer.planning.allocator import CacheLayout
from paddle_trainer.planning.chooser import Chooser, Fit, NothingFitsError
from paddle_trainer.planning.forecast import TOLERANCE, Forecast, Shape, doubt
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.planning.pace import Pace
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.prober import Prober
from paddle_trainer.planning.probes import probe_shapes
from paddle_trainer.planning.steady import (
    Steady,
    batches_held,
    can_offload_state,
    notes_on_steady,
    sizes_to_come,
    steady_after_probes,
)
from paddle_trainer.protocols import Batch, UpstreamTrainer
from paddle_trainer.refusals import as_refusal
from paddle_trainer.spelling import spelled

_ALIGNED = Phrase(
    "Only lengths that are multiples of 8, as the data's are, are forecast: at others attention needs more."
)
_OFFLOADS = Phrase("The peaks are those without offload_activations, which keeps a pass within whatever room there is.")
_UNALIGNED = Phrase(
    "Attention is forecast with its matrix of scores. A batch whose length is a multiple of 8, as a collator's "
    "pad_to_multiple_of=8 makes it, keeps none and needs less."
)


class Planner:
    """Forecasts one trainer's memory. Given the `first_batch` of `train`, it forecasts nothing but training."""

    def __init__(self, trainer: UpstreamTrainer, first_batch: Batch | None = None) -> None:
        _refuse_unsupported(trainer)
        in_train = first_batch is not None
        self._trainer = trainer
        self._layout = Layout.of_trainer(trainer)
        self._asked = asked_values(trainer.args)
        self._prober = prober = Prober(trainer, in_train=in_train)
        self._evaluation_rise: int | None = None
        self._has_other_recompute = False
        self._evaluation_splits_backbone = not in_train and _splits_backbone(trainer, "prediction_step")
        splits_backbone = not in_train and _splits_backbone(trainer, "training_step")
        self.notes = prober.notes
        with prober.probing() as probes:
            prober.read_samples(first_batch)
            self._work = self._agreed_workload(probes.lockstep.ranks)
            if in_train:
                prober.find_like_blocks()
            first_choice = self._first_that_can_be_probed()
            first_pass = prober.training_pass(first_choice)
            self._error = first_pass.error
            # Now, because further probes add to what a trainer keeps, such as DPO's metrics.
            count_steady = partial(steady_after_probes, trainer, probes.set_aside, first_pass.alignment)
            steady = count_steady()
            offloaded = count_steady(offloads=True) if can_offload_state(trainer) else None
            if offloaded and is_hosted(innermost(trainer.optimizer)):  # it never comes back
                self._asked[OFFLOAD_STATE] = True
            self.notes += notes_on_steady(trainer)
            if not in_train:
                self._probe_other_recompute(first_choice)
                self._probe_evaluation(first_choice)
            batches_in_step = probes.step.batches
        del probes
        gc.collect()  # the wrappers' buffers
        self.samples = prober.samples
        self.forecast = self._make_forecast(steady, offloaded, batches_in_step, splits_backbone=splits_backbone)
        self._pace = Pace(trainer.model, self._layout, accumulation=trainer.args.gradient_accumulation_steps)

    @property
    def is_reliable(self) -> bool:
        return self._error <= TOLERANCE

    def plan(self, fit: Fit | None = None) -> MemoryPlan:
        """Make a plan of the trainer as its arguments have it, or under a budget's choice."""
        prober = self._prober
        choice = Choice(**self._asked)
        forecast = self.forecast
        if fit:
            choice = fit.choice
            forecast = self._under_budget(fit)
        notes = list(self.notes)
        if choice.offload_activations:
            notes.append(_OFFLOADS.say())
            choice = choice.with_values(offload_activations=None)
        evaluation_peak = None
        if self._evaluation_rise is not None:
            evaluation_peak = self.forecast.steady_under(choice.in_whole_batches()).total + self._evaluation_rise
        forecasts = {prober.uses_recompute: forecast}
        if self._has_other_recompute:
            switched = partial(prober.training_pass, switches_recompute=True)
            forecasts[not prober.uses_recompute] = replace(forecast, passes=switched)
        with prober.probing():  # all that printing the plan needs, while all ranks are here
            for each in forecasts.values():
                for question in (choice, choice.in_whole_batches()):
                    with contextlib.suppress(PlanningError):  # it is raised again when that figure is asked for
                        each.peak(question)
        return MemoryPlan(
            forecasts,
            choice,
            recompute=prober.uses_recompute,
            seq_len=self.samples.length,
            error=self._error,
            fit=self.fit,
            evaluation_peak=evaluation_peak,
            notes=notes,
        )

    def fit(self, limit: int) -> Fit:
        """Return the fastest choice that fits in so many bytes, or raise `PlanningError` with the least that would."""
        with self._prober.probing() as probes:
            if not self.is_reliable:
                raise PlanningError(doubt(self._error))
            ranks = probes.lockstep.ranks
            chooser = Chooser(self._under_budget(), self._pace, self._work, self._asked, ranks.largest)
            fit = chooser.fastest(limit)
            if fit is None:
                refusal = chooser.refusal(limit, self._layout)
                sentences = [refusal, *self._levers_left_alone(), *self._prober.failures()]
                error = NothingFitsError(joined(sentences, "sentences"))
                as_refusal(error, refusal)  # the failures may quote the model's own errors
                error.least = chooser.least_for_training()
                raise error
            return self._with_evaluation_rows(fit, limit, ranks)

    def run_one_part(self, choice: Choice, applying: Callable[[], Context]) -> None:
        """Run one micro-batch at its full size, and keep nothing of it. `applying` puts the choice's levers on."""
        with self._prober.probing() as probes:
            step, batch = probes.step, self.samples.batch(self.forecast.part(choice))
            with applying():
                step(batch)

    def refit(self, limit: int, fit: Fit, shape: Shape) -> Fit | None:
        """Fit a larger batch in the middle of training, where nothing can be probed: the same levers, on fewer rows."""
        forecast = self._under_budget()
        kept: dict[str, Value] = {lever.setting: fit.choice.get(lever.setting, 0) for lever in LEVERS}
        if not forecast.splits(fit.choice):
            kept["micro_batch_size"] = self._asked["micro_batch_size"]
        kept[OFFLOAD_ACTIVATIONS] = self._asked[OFFLOAD_ACTIVATIONS]
        forecast = replace(forecast, shape=shape, passes=self._prober.known_pass)
        return Chooser(forecast, self._pace, self._work, kept).fastest(limit)

    def cache_layout(self, fit: Fit, shape: Shape) -> CacheLayout:
        return self._under_budget(fit).chunks(fit.choice, shape)

    def _agreed_workload(self, ranks: Ranks) -> Workload:
        """Describe the model by what every rank that probes with this one can do."""
        trainer = self._trainer
        work = workload_of(trainer.model, self._layout)
        blocks = repeated_blocks(trainer.model).values()
        are_upstreams = not any(obstacle_among(tree(block), training=True) for block in blocks)
        model = msgspec.structs.replace(
            work.model,
            can_chunk=bool(ranks.smallest(work.model.words > 0 and can_chunk(trainer))),
            blocks=work.model.blocks[: ranks.smallest(len(blocks))],
        )
        return replace(work, model=model, can_recompute=bool(ranks.smallest(are_upstreams)))

    def _first_that_can_be_probed(self) -> Choice:
        """Probe the user's own pass or, if that is too large even to probe, a lighter one."""
        own, *lighter = ever_lighter_passes(candidates_for(self._work, self._asked))
        try:
            self._prober.training_pass(own)
        except ProbeTooLargeError:
            for choice in lighter:
                with contextlib.suppress(PlanningError):
                    self._prober.training_pass(choice)
                    return choice
            raise
        return own

    def _probe_other_recompute(self, choice: Choice) -> None:
        """Probe upstream's own recompute in the setting that the trainer does not have."""
        if not has_recompute(self._trainer.model):
            return
        prober = self._prober
        shape = probe_shapes(prober.samples)[-1]
        with contextlib.suppress(PlanningError):  # a note says why
            own = prober.training_pass(choice)
            other = prober.training_pass(choice, switches_recompute=True)
            if own.timeline(shape).activations == other.timeline(shape).activations:
                self.notes.append(tr("Recompute changes nothing in this model as it is configured."))
            else:
                self._has_other_recompute = True
                self._error = max(self._error, other.error)

    def _probe_evaluation(self, choice: Choice) -> None:
        if self._trainer.eval_dataset is None:
            return
        try:
            self._evaluation_rise = max(rise.peak for rise in self._prober.evaluation_rises(choice))
        except PlanningError as error:
            self.notes.append(tr("No forecast for evaluation: {reason}.", reason=error.args[0]))

    def _make_forecast(
        self, steady: Steady, offloaded: Steady | None, batches_in_step: int, *, splits_backbone: bool
    ) -> Forecast:
        args, samples = self._trainer.args, self.samples
        in_loader = batches_held(
            args.dataloader_num_workers, are_tensors=samples.are_tensors, wait_on_host=samples.wait_on_host
        )
        held = in_loader + batches_in_step - 1
        kept_to_redo = args.gradient_accumulation_steps - batches_in_step
        if samples.length and not samples.can_resize:
            self.notes.append(
                tr("The probes have the data's own length, because {reason}.", reason=samples.why_not_resized)
            )
        length_step = 1
        if samples.is_attention_aligned:
            length_step = MASK_ALIGNMENT
            self.notes.append(_ALIGNED.say())
        elif samples.is_attention_aligned is not None:
            self.notes.append(_UNALIGNED.say())
        return Forecast(
            shape=Shape(samples.batch_size, samples.length or 1),
            steady=steady,
            steady_offloaded=offloaded,
            room=measure_room(sizes_to_come(self._trainer, steady)),
            passes=self._prober.training_pass,
            input_bytes=lambda shape: held * samples.bytes_of(shape),
            redo_bytes=lambda shape: kept_to_redo * samples.bytes_of(shape),
            may_split_later=option(args, "auto_micro_batch"),
            inputs_wait_on_host=samples.wait_on_host and not samples.are_tensors,
            can_resize=samples.can_resize,
            length_step=length_step,
            data_rows=samples.rows_in,
            splits_backbone=splits_backbone,
        )

    def _under_budget(self, fit: Fit | None = None) -> Forecast:
        """Return the forecast with the cache that a budget lays out, and with room for evaluation."""
        forecast = replace(
            self.forecast,
            is_laid_out=self.forecast.room.can_be_laid_out,
            is_cached=fit is None or fit.is_cached,
            may_split_later=not self._layout.micro_batch_refusal,
        )
        if not self._evaluates_in_training:
            return forecast
        if fit is None:
            return replace(forecast, evaluation=self._least_evaluation_room)
        return replace(forecast, evaluation=partial(self._evaluation_room, fit.evaluation_rows))

    def _levers_left_alone(self) -> Iterator[str]:
        for lever in LEVERS:
            value = self._asked[lever.setting]
            if not lever.may_change(value):
                yield tr("{setting} is left as you set it.", setting=spelled(lever.setting, value))

    @property
    def _evaluates_in_training(self) -> bool:
        strategy = getattr(self._trainer.args, "evaluation_strategy", "no")
        return self._evaluation_rise is not None and getattr(strategy, "value", strategy) != "no"

    def _with_evaluation_rows(self, fit: Fit, limit: int, ranks: Ranks) -> Fit:
        """Give evaluation smaller micro-batches if it needs them, so that its predictions do not shrink training's."""
        if not self._evaluates_in_training:
            return fit
        for rows in (None, *reversed(range(1, fit.micro_batch_size or 1))):
            fit = replace(fit, evaluation_rows=rows)
            fit = replace(fit, margin=self._under_budget(fit).margin(fit.choice))
            if ranks.largest(fit.peak + fit.margin - limit) <= 0:
                break
        return fit

    def _least_evaluation_room(self, choice: Choice) -> int:
        room = self._evaluation_room(None, choice)
        if choice.micro_batch_size:
            room = min(room, self._evaluation_room(1, choice))
        return room

    def _evaluation_room(self, rows: int | None, choice: Choice) -> int:
        """Return what evaluation takes in micro-batches of `rows`, or else of the choice's size."""
        if self._evaluation_splits_backbone:  # then the heads see all rows
            choice = choice.in_whole_batches()
        elif rows:
            choice = choice.with_values(micro_batch_size=rows)
        try:
            rises = self._prober.evaluation_rises(choice)
        except PlanningError as error:
            raise PlanningError(tr("No forecast for evaluation: {reason}.", reason=error.args[0])) from None
        if self.forecast.room.device == "cpu":
            return max(rise.peak for rise in rises)
        return max(rise.peak + rise.gaps for rise in rises)


def _splits_backbone(trainer: UpstreamTrainer, step: str) -> bool:
    """Foresee the way that `MicroBatches` will take. The hooks of a model that is already wrapped are the wrapper's."""
    if hasattr(trainer, "micro_batch_weight"):
        return False
    has_hooks = step == "training_step" and trainer.model_wrapped is trainer.model and has_gradient_hooks(trainer.model)
    return has_hooks or bool(unknown_code(trainer, step))


def _refuse_unsupported(trainer: UpstreamTrainer) -> None:
    if trainer.model is None:
        raise PlanningError(tr("Probes run the model, and this trainer has none."))
    if is_static(trainer.model):  # its operators run on the executor's threads, in no fixed order
        raise PlanningError(
            tr("Memory cannot be forecast for a model compiled with to_static. Plan before compiling it.")
        )
    mode = unsupported_mode(Layout.of_trainer(trainer))
    if mode:
        raise PlanningError(tr("Memory cannot be forecast with {mode}.", mode=mode))
