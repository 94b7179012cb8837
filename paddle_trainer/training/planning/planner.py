"""Makes a `MemoryPlan` for a trainer, and leaves the trainer as it was."""

import contextlib
import copy
import gc
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import paddle

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.log import logger
from paddle_trainer.microbatch.random_state import preserved_random_state
from paddle_trainer.planning.errors import PlanningError, ProbeTooLargeError, in_brief
from paddle_trainer.planning.evaluation import EvaluationForecast, Piling
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.planning.passes import TOLERANCE, FittedPass
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.probes import fit_pass, probe_shapes
from paddle_trainer.planning.recompute import has_recompute, recompute_set, uses_recompute
from paddle_trainer.planning.samples import Samples
from paddle_trainer.planning.steady import Steady, batches_held, calculate_steady, measure_steady, with_gradients
from paddle_trainer.planning.untouched import attributes_kept, model_untouched
from paddle_trainer.training.hooks import Hooks
from paddle_trainer.training.planning.data import evaluation_data, training_samples
from paddle_trainer.training.planning.modes import adjust_steady, refuse_unsupported


class Planner:
    def __init__(self, trainer: Any, hooks: Hooks) -> None:
        self._trainer = trainer
        self._hooks = hooks

    def plan(self, *, compare_recompute: bool = True, evaluation: bool = True) -> MemoryPlan:
        trainer = self._trainer
        refuse_unsupported(trainer)
        with self._hooks.muted(), preserved_random_state():
            samples, notes = training_samples(trainer)
        gc.collect()
        with self._rehearsal():
            passes = self._fit_passes(samples, notes, compare_recompute)
            alignment = min(forecast.alignment for forecast in passes.values())
            steady = measure_steady(trainer.model, trainer.optimizer, alignment)
            steady = adjust_steady(steady, trainer, notes)
            trained = [parameter.name for parameter in with_gradients(trainer.model)]
            evaluation_peak = self._evaluation_peak(steady, notes) if evaluation else None
        held = batches_held(trainer.args.dataloader_num_workers)
        return MemoryPlan(
            batch_size=trainer.args.per_device_train_batch_size,
            seq_len=samples.length,
            recompute=uses_recompute(trainer.model),
            evaluation_peak=evaluation_peak,
            notes=notes,
            _passes=passes,
            _steady=steady,
            _input_bytes=lambda shape: held * samples.bytes_of(shape),
            _can_resize=samples.can_resize,
            _room=measure_room(),
            _trained=trained,
        )

    def calculate_steady(self) -> Steady:
        """Needs no pass, so it answers even where the gradients would not fit."""
        trainer = self._trainer
        refuse_unsupported(trainer)
        with self._rehearsal():
            return adjust_steady(calculate_steady(trainer.model, trainer.optimizer), trainer, [])

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Inside, the trainer has an optimizer that does not step, and no callbacks."""
        trainer = self._trainer
        with (
            self._hooks.muted(),
            preserved_random_state(),
            attributes_kept(trainer, trainer.callback_handler),
            model_untouched(trainer.model),
        ):
            trainer.callback_handler.callbacks = []
            trainer.state, trainer.lr_scheduler = copy.deepcopy(trainer.state), copy.copy(trainer.lr_scheduler)
            if trainer.optimizer is None:
                trainer.create_optimizer_and_scheduler(num_training_steps=max(trainer.args.max_steps, 1))
            trainer.optimizer = _never_stepping(trainer.optimizer)
            paddle.set_grad_enabled(True)
            yield

    def _fit_passes(self, samples: Samples, notes: list[str], compare_recompute: bool) -> dict[bool, FittedPass]:
        model = self._trainer.model
        step = partial(self._trainer.training_step, model)
        now = uses_recompute(model)
        try:
            passes = {now: fit_pass(step, samples)}
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            largest = probe_shapes(samples)[-1]
            raise ProbeTooLargeError(f"A probe of at most {largest} ran out of memory ({in_brief(error)}).") from None
        if compare_recompute and has_recompute(model):
            with _optional("the other setting of recompute", notes), recompute_set(model, not now):
                other = fit_pass(step, copy.copy(samples))
                shape = probe_shapes(samples)[-1]
                if other.timeline(shape).activations == passes[now].timeline(shape).activations:
                    notes.append("Recompute changes nothing in this model as it is configured.")
                else:
                    passes[not now] = other
        return passes

    def _evaluation_peak(self, steady: Steady, notes: list[str]) -> int | None:
        datasets = self._trainer.eval_dataset
        if datasets is not None:
            with _optional("evaluation", notes):
                named = datasets.values() if isinstance(datasets, Mapping) else [datasets]
                return steady.total + max(map(self._evaluation_rise, named))
        return None

    def _evaluation_rise(self, dataset: Any) -> int:
        trainer, args = self._trainer, self._trainer.args
        if getattr(args, "predict_with_generate", False):
            raise PlanningError("generation's length depends on the weights")
        samples, batches = evaluation_data(trainer, dataset)
        loss_only = trainer.compute_metrics is None or args.prediction_loss_only

        def predict(batch: Any) -> object:
            _, logits, labels = trainer.prediction_step(trainer.model, batch, loss_only)
            if logits is not None and trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
            return logits, labels

        trainer.model.eval()
        forecast = EvaluationForecast(predict, samples)
        if forecast.error > TOLERANCE:
            raise PlanningError(f"it missed a probe by {forecast.error:.1%}")
        piling = Piling(args.dataset_world_size, args.eval_accumulation_steps, get_recorder().device.is_cpu)
        held = min(batches_held(args.dataloader_num_workers), len(batches))
        inputs = held * samples.bytes_of(Shape(batches[0].rows, samples.length or 1))
        return inputs + forecast.rise(batches, piling)


def _never_stepping(optimizer: Any) -> Any:
    """An overridden `training_step` may step the optimizer itself."""
    twin = object.__new__(type(optimizer))  # `copy` recurses for ever in the wrappers that forward attributes
    vars(twin).update(vars(optimizer), step=lambda *_, **__: None)
    return twin


@contextlib.contextmanager
def _optional(part: str, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.debug("No forecast for %s", part, exc_info=error)
        notes.append(f"No forecast for {part}: {error if isinstance(error, PlanningError) else in_brief(error)}.")
