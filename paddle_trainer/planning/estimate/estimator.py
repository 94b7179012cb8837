"""Makes a `Forecast` for each GPU of a job that may be the fullest, and searches for levers and layouts that fit."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec

from paddle_trainer.language import Phrase, tr
from paddle_trainer.levers.choice import OFFLOAD_STATE, Choice
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.chooser import Chooser
from paddle_trainer.planning.estimate.built import UnusableClassError
from paddle_trainer.planning.estimate.config import size_of, sizes_of
from paddle_trainer.planning.estimate.files import ConfigError
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.lazy_model import VISION, LazyModel, build_lazy_model
from paddle_trainer.planning.estimate.parts.feed_forward import experts_built
from paddle_trainer.planning.estimate.ranks import (
    RankWeights,
    blocks_of_stage,
    fullest_ranks,
    fullest_stages,
    pass_of,
    steady_of,
    weights_marked,
)
from paddle_trainer.planning.estimate.segments import ModelFormulas, probe_small_models, probed_checkpoints
from paddle_trainer.planning.estimate.small_model import WeightUse
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.planning.forecast import Forecast, PassForecast, Shape
from paddle_trainer.planning.margin import Room
from paddle_trainer.planning.probes import probe_kind
from paddle_trainer.planning.steady import BATCHES_HELD, Steady
from paddle_trainer.units import FLOAT32_BYTES

_LAYOUTS_LISTED = 3
_BYTES_OF_A_TOKEN = 16  # its id and its label


class UnknownPassError(PlanningError):
    """The weights are known, but no small model tells what a pass allocates."""


class RankForecast(NamedTuple):
    rank: RankWeights
    forecast: Forecast


class Estimator:
    """Answers for jobs that differ only in their layouts and levers. They share their models where they can."""

    def __init__(self, room: Room, progress: Callable[[str], object]) -> None:
        self.room = room
        self.notes: list[str] = []  # on the layouts that were passed over
        self._progress = progress
        self._lazy_models: dict[tuple[int, int], LazyModel] = {}  # by the degrees of tensor and expert parallel
        self._probes: dict[object, ModelFormulas | UnknownPassError] = {}
        self._ranks: dict[tuple[Job, bool], list[RankForecast]] = {}

    def lazy_model(self, job: Job) -> LazyModel:
        degrees = job.tensor_parallel, job.expert_ranks
        if degrees not in self._lazy_models:
            self._progress(tr("Counting parameters"))
            message = Phrase("{architecture} cannot train with it ({cause})", architecture=job.config.architecture)
            with failures_as(UnusableClassError, message, passing=(ConfigError,)):
                self._lazy_models[degrees] = build_lazy_model(job)
        return self._lazy_models[degrees]

    def whole_model(self, job: Job) -> LazyModel:
        return self.lazy_model(replace(job, tensor_parallel=1, expert_parallel=1))

    def least_steady(self, job: Job) -> Steady:
        """Count the steady memory without running anything. A pipeline's fullest stage has an even share at least."""
        refusal = self._split_refusal(job)
        if refusal:
            raise PlanningError(refusal)
        rank = fullest_ranks(job, 0, self.lazy_model(job).weights)[0]
        return Steady(*(size // job.pipeline_parallel for size in steady_of(job, rank, buffers=0)))

    def least(self, job: Job) -> int:
        """Return a lower bound on `needed`, under any levers that act on a pass."""
        steady = self.least_steady(job)
        return steady.total + steady.optimizer_scratch + self.room.overhead

    def peak(self, job: Job, *, routes_evenly: bool = True) -> int:
        return self.ranks(job, routes_evenly=routes_evenly)[0].forecast.peak(job.choice)

    def needed(self, job: Job) -> int:
        """Return the most that any GPU needs, margin included."""
        return max(forecast.peak(job.choice) + forecast.margin(job.choice) for _, forecast in self.ranks(job))

    def offloaded(self, job: Job, limit: int | None) -> dict[str, int]:
        """Weigh what the fullest GPU has on the host. With no limit, that is all that could go there."""
        forecast = self.ranks(job)[0].forecast
        sizes = {"optimizer": forecast.steady_under(job.choice).state_on_host}
        if job.choice.offload_activations:
            sizes["activations"] = replace(forecast, is_cached=True).offloaded(job.choice, limit or 0).bytes
        return {part: size for part, size in sizes.items() if size}

    def ranks(self, job: Job, *, routes_evenly: bool = True) -> list[RankForecast]:
        """List the GPUs that may be the fullest, and that one first."""
        if (job, routes_evenly) not in self._ranks:
            ranks = list(self._forecast_ranks(job, routes_evenly=routes_evenly))
            ranks.sort(key=lambda each: -each.forecast.peak(job.choice))
            self._ranks[job, routes_evenly] = ranks
        return self._ranks[job, routes_evenly]

    def formulas(self, job: Job, *, routes_evenly: bool = True) -> ModelFormulas:
        """Return the job's pass. Its checkpointed blocks come from one set of probes, and the others from another."""

        def with_checkpoints(count: int) -> ModelFormulas:
            return self._probed(replace(job, choice=job.choice.with_values(recompute_layers=count)), routes_evenly)

        plain = with_checkpoints(0)
        count = job.choice.recompute_layers
        if not count or job.recompute:
            return plain
        if count > len(plain.segments):
            raise ConfigError(
                tr("it has {layers} layers to recompute, not {count}", layers=len(plain.segments), count=count)
            )
        checkpointed = with_checkpoints(probed_checkpoints(self.lazy_model(job).kinds, count))
        segments = checkpointed.segments[:count] + plain.segments[count:]
        return replace(plain, segments=segments, error=max(plain.error, checkpointed.error))

    def with_levers_that_fit(self, job: Job, limit: int) -> Job | None:
        """PaddleFleet's models take only their own recompute. It comes first, as it is faster than offloading."""
        may_recompute = job.by_parts and job.code.library == "paddlefleet" and "recompute" not in job.forbidden
        if may_recompute and not job.recompute and self.least(job.with_state_offloaded()) <= limit:
            job = replace(job, recompute=True)
            if self._fits(job, limit):
                return job
        return self._with_levers(job, limit)

    def _with_levers(self, job: Job, limit: int) -> Job | None:
        """Choose levers as `plan.fit` does. They may change which GPU is the fullest, so each is checked."""
        offloaded = job if OFFLOAD_STATE in job.forbidden else job.with_state_offloaded()
        if self.least(offloaded) > limit:
            return None
        if job.pipeline_parallel > 1:
            return offloaded if self.needed(offloaded) <= limit else None
        self._progress(tr("Trying the levers"))
        model = self.lazy_model(job)
        described = msgspec.structs.replace(model.workload.model, can_chunk=self.formulas(job).has_own_loss)
        work = replace(model.workload, model=described, can_recompute=not job.recompute)
        if "micro_batch_size" in job.ruled_out:  # unlike the other levers, it has no value that forbids it
            work = replace(work, splitting="whole")
        chooser = Chooser(
            self.ranks(job)[0].forecast, model.pace, work, {**dict.fromkeys(job.ruled_out, False), **job.choice}
        )
        fit = chooser.fastest(limit)
        while fit is not None:
            choice = fit.choice
            if choice.micro_batch_size == job.batch_size:
                choice = choice.in_whole_batches()
            fitted = replace(job, choice=choice)
            excess = self.needed(fitted) - limit
            if excess <= 0:
                return fitted
            fit = chooser.fastest(fit.peak + fit.margin - excess)
        return None

    def can_be_split(self, job: Job) -> bool:
        if self._split_refusal(job):
            return False
        try:
            self.lazy_model(job)
        except ConfigError:  # some other width does not split
            return False
        return True

    def first_that_fit(self, layouts: list[Job], limit: int) -> list[Job]:
        """Return the first few layouts that fit. One that needs upstream's recompute is given it."""
        fitting = (self._made_to_fit(job, limit) for job in layouts)
        return list(itertools.islice(filter(None, fitting), _LAYOUTS_LISTED))

    def _made_to_fit(self, job: Job, limit: int) -> Job | None:
        if self.least(job) > limit:
            return None
        recomputing = replace(job, recompute=True)
        fits_with_recompute = self._fits(recomputing, limit)
        if fits_with_recompute is False:  # then it cannot fit without
            return None
        if self._fits(job, limit):
            return job
        if fits_with_recompute:
            return recomputing
        return None

    def _fits(self, job: Job, limit: int) -> bool | None:
        """Return None if the model has no recompute, or no small model runs in this layout."""
        try:
            return self.peak(job) <= limit and self.needed(job) <= limit  # the first is far quicker to work out
        except (ConfigError, UnknownPassError) as error:
            why = str(error)
            if isinstance(error, ConfigError):  # whose message is no whole sentence
                why = tr("{cause}.", cause=why)
            note = tr("Some layouts were passed over: {why}", why=why)
            if note not in self.notes:
                self.notes.append(note)
            return None

    def _split_refusal(self, job: Job) -> str | None:
        name, whole = job.config.architecture, self.whole_model(job)
        if job.tensor_parallel > 1:
            if not whole.has_tensor_parallel:
                return tr("{name} has no tensor parallel.", name=name)
            ranks = job.tensor_parallel
            for heads in sizes_of(whole.sizes, "heads"):
                if heads % ranks:
                    return tr("Its {heads} heads do not split among {ranks} GPUs.", heads=heads, ranks=ranks)
            for heads in sizes_of(whole.sizes, "key_value_heads"):
                if heads % ranks:
                    return tr("Its {heads} key-value heads do not split among {ranks} GPUs.", heads=heads, ranks=ranks)
        if job.pipeline_parallel > 1:
            if not whole.has_pipeline or len(whole.kinds) != 1:
                return tr("A pipeline needs the class {name}Pipe, and there is none.", name=name)
            if not all(blocks_of_stage(job, stage, job.config.depth) for stage in range(job.pipeline_parallel)):
                return tr(
                    "Its {depth} layers are too few for {pipeline_parallel} stages.",
                    depth=job.config.depth,
                    pipeline_parallel=job.pipeline_parallel,
                )
        return None

    def _forecast_ranks(self, job: Job, *, routes_evenly: bool) -> Iterator[RankForecast]:
        formulas = self.formulas(job, routes_evenly=routes_evenly)
        # By even routing, since an expert that one batch leaves out has a gradient from another.
        trained = weights_marked(self.formulas(job).segments, WeightUse.GRADIENT_IS_READY)
        if job.trains_vision:
            trained.add(VISION)
        for stage in fullest_stages(job, list(itertools.chain(*self.lazy_model(job).kinds))):
            blocks = blocks_of_stage(job, stage, len(formulas.segments))
            segments = [formulas.segments[block] for block in blocks]
            used = weights_marked(segments, WeightUse.FORWARD_BEGINS, WeightUse.GRADIENT_IS_READY)
            weights = {}
            for name, weight in self.lazy_model(job).weights.items():
                if job.pipeline_parallel == 1 or name in used or name.block in blocks or (name, stage) == (VISION, 0):
                    weights[name] = weight._replace(is_trained=name in trained)
            buffers = sum(size.at(formulas.dimensions) for segment in segments for size in segment.buffers)
            for rank in fullest_ranks(job, stage, weights):
                yield RankForecast(rank, self._forecast(job, rank, buffers, routes_evenly=routes_evenly))

    def _forecast(self, job: Job, rank: RankWeights, buffers: int, *, routes_evenly: bool) -> Forecast:
        @functools.cache
        def pass_of_kind(kind: Choice) -> PassForecast:
            formulas = self.formulas(replace(job, choice=kind), routes_evenly=routes_evenly)
            return pass_of(job, rank, formulas, routes_evenly=routes_evenly)

        batches = BATCHES_HELD[job.device]
        if job.pipeline_parallel > 1:  # it takes a whole step's batches at once
            batches += job.accumulation - 1
        offloaded = None
        if job.with_state_offloaded().state_switch == OFFLOAD_STATE:
            offloaded = steady_of(job.with_state_offloaded(), rank, buffers)
        return Forecast(
            shape=Shape(job.batch_size, job.seq_len),
            steady=steady_of(job, rank, buffers),
            steady_offloaded=offloaded,
            is_cached=not job.choice.offload_activations,  # the cap does without it where it must
            room=self.room,
            passes=lambda choice: pass_of_kind(probe_kind(choice)).under(choice),
            input_bytes=lambda shape: batches * shape.rows * _bytes_of_a_sample(job, shape.length),
        )

    def _has_worse_routing_to_probe(self, job: Job) -> bool:
        """Under expert parallel, `pass_of` works it out. By parts, every token may take every built expert as it is."""
        for_a_token = size_of(self.lazy_model(job).sizes, "experts_for_a_token", 1)
        is_the_worst = job.by_parts and experts_built(job.experts, for_a_token) == for_a_token
        return job.expert_ranks == 1 and not is_the_worst

    def _probed(self, job: Job, routes_evenly: bool) -> ModelFormulas:
        kind = probe_kind(job.choice.in_whole_batches())
        if not routes_evenly and not self._has_worse_routing_to_probe(job):
            return self._probed(job, routes_evenly=True)
        key = job.tensor_parallel, job.expert_ranks, job.recompute, job.chunks_mlps, kind, routes_evenly
        if key not in self._probes:
            model = self.lazy_model(job)
            self._progress(tr("Probing small models"))
            message = Phrase("No small model of it runs here ({cause}).")
            try:
                with failures_as(PlanningError, message, passing=(ConfigError,)):
                    self._probes[key] = probe_small_models(job, model, routes_evenly=routes_evenly)
            except PlanningError as error:
                self._probes[key] = UnknownPassError(str(error))
        formulas = self._probes[key]
        if isinstance(formulas, UnknownPassError):
            raise formulas
        if job.recompute and not job.by_parts:
            plain = self._probed(replace(job, recompute=False), routes_evenly)
            if len(plain.segments[-1].backward) == len(formulas.segments[-1].backward):
                raise ConfigError(
                    tr(
                        "recompute changes nothing in {architecture} as it is configured",
                        architecture=job.config.architecture,
                    )
                )
        return formulas


def _bytes_of_a_sample(job: Job, length: int) -> int:
    mask = FLOAT32_BYTES * length**2 if job.has_dense_mask else 0
    return _BYTES_OF_A_TOKEN * length + mask
