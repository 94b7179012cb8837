"""Forecasts evaluation: its passes, and the predictions that pile up until it ends."""

from collections.abc import Mapping
from typing import NamedTuple

import paddle

from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.language import tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.choice import Choice
from paddle_trainer.levers.micro_batch.splitting import count_rows
from paddle_trainer.nesting import tensors_in
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocations import record
from paddle_trainer.planning.allocator import arena_for
from paddle_trainer.planning.dry_run import ProbeStep
from paddle_trainer.planning.forecast import TOLERANCE, PassForecast, Shape, micro_batch_shape
from paddle_trainer.planning.growth import fit_formula
from paddle_trainer.planning.probes import fit_choice, probe_shapes
from paddle_trainer.planning.rows import evaluation_data
from paddle_trainer.planning.samples import sequence_length
from paddle_trainer.planning.steady import batches_held
from paddle_trainer.protocols import Batch, UpstreamTrainer

_PILES_LOST = 2  # a growing pile of predictions never fits the gap that the one before it has left


class EvaluationRise(NamedTuple):
    peak: int  # above what was alive before
    gaps: int  # that it can leave in one chunk of a device's memory


class _PredictionBytes(NamedTuple):
    outputs: int  # all that the model gives for a batch
    kept: int  # what the trainer keeps of that
    largest_field: int  # among what it keeps


def levers_in_evaluation(trainer: UpstreamTrainer, choice: Choice) -> Choice:
    """Return the part of a choice that changes the operators of evaluation. Equal `probe_kind`s of it share probes."""
    needs_logits = not _is_loss_only(trainer)
    idle = [lever.setting for lever in choice.levers() if not lever.has_effect(trains=False, needs_logits=needs_logits)]
    return choice.with_values(**dict.fromkeys(idle)).in_whole_batches().without_moving()


def forecast_evaluation(trainer: UpstreamTrainer, step: ProbeStep, choice: Choice) -> list["EvaluationForecast"]:
    """Probe evaluation inside a dry run, on each of the trainer's data sets for it."""
    if getattr(trainer.args, "predict_with_generate", False):
        raise PlanningError(tr("generation's length depends on the weights"))
    if Layout.of_trainer(trainer).pipeline_degree > 1:
        raise PlanningError(tr("a pipeline evaluates only batches of its own size"))
    datasets = [trainer.eval_dataset]
    if isinstance(trainer.eval_dataset, Mapping):
        datasets = list(trainer.eval_dataset.values())
    return [EvaluationForecast(trainer, step, dataset, levers_in_evaluation(trainer, choice)) for dataset in datasets]


class EvaluationForecast:
    """The memory of evaluating on one data set. Making one runs its probes."""

    def __init__(self, trainer: UpstreamTrainer, step: ProbeStep, dataset: object, choice: Choice) -> None:
        args = trainer.args
        samples, self._batches = evaluation_data(trainer, dataset)
        if not self._batches:
            raise PlanningError(tr("its data makes no batch"))
        seen: dict[tuple[int, int | None], _PredictionBytes] = {}

        def run(batch: Batch) -> None:
            extent = _extent_of(batch)  # before the trainer pops a field
            seen[extent] = _predict(trainer, step, batch)

        step.model.eval()
        self._pass = fit_choice(choice, trainer.model, run, samples)
        if not samples.can_resize:
            self._batches = [Shape(shape.rows, samples.length or 1) for shape in self._batches]
        probed = {shape: seen[_extent_of(samples.batch(shape))] for shape in probe_shapes(samples)}
        self._prediction_formulas = [
            fit_formula({shape: getattr(sizes, field) for shape, sizes in probed.items()})
            for field in _PredictionBytes._fields
        ]
        self._samples = samples
        self._ranks = args.dataset_world_size  # each gathers the predictions of all
        self._batches_in_a_pile = args.eval_accumulation_steps or len(self._batches)  # then it moves to the host
        self._host_is_device = get_recorder().device.is_cpu
        self._batches_held = batches_held(
            args.dataloader_num_workers, are_tensors=samples.are_tensors, wait_on_host=samples.wait_on_host
        )
        self._padding_copies = _copies_made_by_padding()
        self._rises: dict[Choice, EvaluationRise] = {}

    def rise(self, choice: Choice) -> EvaluationRise:
        """Forecast it at the choice's sizes of micro-batch and chunk."""
        if self._pass.error > TOLERANCE:
            raise PlanningError(tr("it missed a probe by {error:.1%}", error=self._pass.error))
        sizes = Choice(**{lever.setting: choice[lever.setting] for lever in choice.levers() if lever.has_formula})
        if sizes not in self._rises:
            self._rises[sizes] = self._forecast(sizes)
        return self._rises[sizes]

    def _forecast(self, choice: Choice) -> EvaluationRise:
        one_pass = self._pass.under(choice)
        pass_peaks = {shape: self._pass_peak(one_pass, choice, shape) for shape in set(self._batches)}
        input_bytes = {shape: self._samples.bytes_of(shape) for shape in pass_peaks}
        peak = largest_pile = 0
        for start in range(0, len(self._batches), self._batches_in_a_pile):
            shapes = self._batches[start : start + self._batches_in_a_pile]
            rows = longest = pile = latest = 0  # `latest` is a batch's predictions, which outlive their joining
            for index, shape in enumerate(shapes, start):
                inputs = sum(input_bytes[held] for held in self._batches[index : index + self._batches_held])
                peak = max(peak, inputs + pile + latest + pass_peaks[shape])
                is_padded = self._predictions(1, shape.length).kept != self._predictions(1, longest).kept
                rows += shape.rows * self._ranks
                longest = max(longest, shape.length)
                joined = self._predictions(rows, longest)
                if pile:
                    # Joining makes a new pile, padded to the longest, beside the old one. It goes a field at a time.
                    latest = self._predictions(shape.rows * self._ranks, shape.length).kept
                    padding = self._padding_copies * max(pile, latest) if is_padded else 0
                    peak = max(peak, inputs + pile + latest + joined.largest_field + padding)
                pile = joined.kept
                largest_pile = max(largest_pile, pile)
            on_its_way = joined.largest_field if self._host_is_device else 0
            peak = max(peak, inputs + pile + latest + on_its_way)
        highest = micro_batch_shape(max(pass_peaks, key=pass_peaks.__getitem__), choice, self._samples.rows_in)
        gaps = arena_for(one_pass.requests(highest)) - one_pass.timeline(highest).peak
        return EvaluationRise(peak, gaps + _PILES_LOST * largest_pile)

    def _pass_peak(self, one_pass: PassForecast, choice: Choice, shape: Shape) -> int:
        part = micro_batch_shape(shape, choice, self._samples.rows_in)
        peak = one_pass.timeline(part).peak
        if part == shape:
            return peak
        outputs = self._predictions(*shape).outputs
        of_earlier_parts = outputs - self._predictions(*part).outputs
        return max(peak + of_earlier_parts, 2 * outputs)  # the second is while the parts' outputs are joined

    def _predictions(self, rows: int, length: int) -> _PredictionBytes:
        dimensions = Shape(rows, length).dimensions
        return _PredictionBytes(*(formula.at(dimensions) for formula in self._prediction_formulas))


def _is_loss_only(trainer: UpstreamTrainer) -> bool:
    return trainer.compute_metrics is None or trainer.args.prediction_loss_only


def _extent_of(batch: Batch) -> tuple[int, int | None]:
    return count_rows(batch), sequence_length(batch)


def _predict(trainer: UpstreamTrainer, step: ProbeStep, batch: Batch) -> _PredictionBytes:
    with step.lockstep.one_pass():
        _, logits, labels = trainer.prediction_step(step.model, batch, _is_loss_only(trainer))
    outputs = sum(map(bytes_of, tensors_in((logits, labels))))
    if logits is not None and trainer.preprocess_logits_for_metrics:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    kept = list(map(bytes_of, tensors_in((logits, labels))))
    return _PredictionBytes(outputs, sum(kept), max(kept, default=0))


def _copies_made_by_padding() -> int:
    """Writing a pile into a wider one copies it on the way, on some devices."""
    pile = paddle.zeros([64, 63, 16])

    def pad() -> None:
        wider = paddle.zeros([65, 64, 16])
        wider[:64, :63] = pile

    return round(record(pad).peak / bytes_of(pile)) - 1
