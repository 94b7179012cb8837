"""Probes shallow copies of a model, and extrapolates to its depth."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_trainer.capture.oom import is_out_of_memory
from paddle_trainer.capture.parameters import get_num_params
from paddle_trainer.estimation.config import ConfigError, ModelConfig
from paddle_trainer.estimation.upstream import add_lora, build_model
from paddle_trainer.planning.allocations import record
from paddle_trainer.planning.errors import PlanningError, in_brief
from paddle_trainer.planning.growth import Shape
from paddle_trainer.planning.margin import measure_room
from paddle_trainer.planning.passes import DeepenedPass, FittedPass, PassForecast
from paddle_trainer.planning.plan import MemoryPlan
from paddle_trainer.planning.probes import fit_pass, sequence_shapes
from paddle_trainer.planning.recompute import recompute_set
from paddle_trainer.planning.samples import Samples
from paddle_trainer.planning.steady import Steady, batches_held, measure_steady
from paddle_trainer.units import format_bytes

_FLOAT32_BYTES = 4
_PROBED_LENGTH = 128  # as if the data had it, which makes the longest probe 32
_PROBE_HEADROOM = 1.1  # for the probes' few activations
_OPTIMIZERS = {"adamw": "AdamW", "momentum": "Momentum", "sgd": "SGD"}

Progress = Callable[[str, float], object]  # what is being done, and the share that is done


@dataclass(frozen=True)
class Job:
    config: ModelConfig
    batch_size: int
    seq_len: int
    recompute: bool = False
    lora_rank: int | None = None
    lora_targets: list[str] | None = None
    optimizer: str = "adamw"
    half_precision: bool = False

    @property
    def depths(self) -> tuple[int, ...]:
        """Not 1: a first layer differs from the rest where its input needs no gradient, as with LoRA."""
        return (2, 3) if self.config.depth > 3 else (self.config.depth,)


class Estimate(NamedTuple):
    plan: MemoryPlan
    parameters: int  # of the model without adapters


class _Probed(NamedTuple):
    forecast: FittedPass
    steady: Steady


def estimate(job: Job, progress: Progress) -> Estimate:
    try:
        progress("Counting parameters", 0)
        parameters = _check_probes(job)
        _check_length(job)
        samples = Samples([_row(job.config, _PROBED_LENGTH)], _stack)
        probed = [_probe(job, depth, samples, progress) for depth in job.depths]
    except (ConfigError, PlanningError):
        raise
    except Exception as error:  # a model can reject its configuration in any way
        if is_out_of_memory(error):
            raise PlanningError(f"The probes ran out of memory ({in_brief(error)}).") from error
        raise ConfigError(f"{job.config.architecture} cannot train with it ({in_brief(error)})") from error
    forecast, steady = _deepen(probed, job.config.depth - job.depths[-1])
    gc.collect()
    plan = MemoryPlan(
        batch_size=job.batch_size,
        seq_len=job.seq_len,
        recompute=job.recompute,
        _passes={job.recompute: forecast},
        _steady=_in_half_precision(steady) if job.half_precision else steady,
        _input_bytes=lambda shape: batches_held() * samples.bytes_of(shape),
        _can_resize=True,
        _room=measure_room(),
    )
    return Estimate(plan, parameters)


def _check_probes(job: Job) -> int:
    """Builds without allocating. Returns the full model's parameter count."""
    with paddle.LazyGuard():
        models = [build_model(job.config, depth) for depth in (*job.depths, job.config.depth)]
    *shallow, full = map(get_num_params, models)
    if full != shallow[-1] + (job.config.depth - job.depths[-1]) * (shallow[-1] - shallow[0]):
        raise ConfigError("its layers differ from one another, so a few of them do not stand for all")
    largest = max(math.prod(parameter.shape) for parameter in models[0].parameters())
    # Weights and their gradients. The largest gradient is made once more to be added, twice if its weight is tied.
    tensors = _FLOAT32_BYTES * (shallow[-1] * (1 if job.lora_rank else 2) + 2 * largest)
    room = measure_room()
    needed = round(tensors * _PROBE_HEADROOM) + room.overhead
    if room.available is not None and needed > room.available:
        raise PlanningError(
            f"Its probes, with {job.depths[-1]} of {job.config.depth} layers, need about {format_bytes(needed)}, and "
            f"{room.device} has {format_bytes(room.available)} available. The whole model's {full:,} parameters take "
            f"{format_bytes(full * _FLOAT32_BYTES)} in float32."
        )
    return full


def _check_length(job: Job) -> None:
    most = job.config.most_positions
    if most and job.seq_len > most and not job.config.values.get("rope_scaling"):
        raise ConfigError(f"it allows {most:,} positions, and --seq-len is {job.seq_len:,}")


def _row(config: ModelConfig, length: int) -> dict[str, Any]:
    """Tokens from the middle of the vocabulary, where no padding is."""
    tokens = np.full(min(length, config.most_positions or length), config.values["vocab_size"] // 2, "int64")
    zero = np.zeros((), "int64")
    if config.architecture.endswith("QuestionAnswering"):
        return {"input_ids": tokens, "start_positions": zero, "end_positions": zero}
    if config.architecture.endswith("SequenceClassification"):
        return {"input_ids": tokens, "labels": zero}
    return {"input_ids": tokens, "labels": 0 * tokens if config.architecture.endswith("Classification") else tokens}


def _stack(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def _probe(job: Job, depth: int, samples: Samples, progress: Progress) -> _Probed:
    shapes = sequence_shapes(_PROBED_LENGTH)
    done = iter(np.cumsum([rows * length for rows, length in shapes]) / sum(map(math.prod, shapes)))

    def report(share: float) -> None:
        progress(f"Probing a copy with {depth} layers", (job.depths.index(depth) + share) / len(job.depths))

    report(0)
    gc.collect()  # the copy before this one
    model = build_model(job.config, depth)
    if job.lora_rank:
        model = add_lora(model, job.lora_rank, job.lora_targets)
    model.train()
    with recompute_set(model, job.recompute):
        forecast = fit_pass(partial(_step, model), samples, lambda: report(next(done, 1.0)))
    if not samples.can_resize:
        raise ConfigError(f"{job.config.architecture} takes no short sequences, so it cannot be probed")
    if job.recompute:
        _check_recompute(job, model, samples, forecast)
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)  # as a trainer has by default
    optimizer = getattr(paddle.optimizer, _OPTIMIZERS[job.optimizer])(parameters=model.parameters(), grad_clip=clip)
    return _Probed(forecast, measure_steady(model, optimizer, forecast.alignment))


def _check_recompute(job: Job, model: Any, samples: Samples, forecast: FittedPass) -> None:
    shape = Shape(2, 8)
    batch = samples.batch(shape)
    with recompute_set(model, False):
        plain = record(partial(_step, model, batch))
    if len(plain.events) == len(forecast.timeline(shape).levels) - 1:
        raise ConfigError(f"recompute changes nothing in {job.config.architecture} as it is configured")


def _step(model: Any, batch: dict[str, Any]) -> None:
    _loss(model, batch).backward()


def _loss(model: Any, batch: dict[str, Any]) -> Any:
    """A function of its own, so that the other outputs are freed before backward, as in a trainer."""
    advice = "Name a class with a head with --architecture, such as one that ends in ForSequenceClassification"
    try:
        outputs = model(**batch)
    except TypeError as error:
        if "labels" not in str(error):
            raise
        raise ConfigError(f"its model takes no labels. {advice}") from None
    loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0] if isinstance(outputs, tuple) else outputs
    if loss.size != 1:
        raise ConfigError(f"its model returns no loss. {advice}")
    return loss


def _deepen(probed: list[_Probed], further_layers: int) -> tuple[PassForecast, Steady]:
    shallow, deeper = probed[0], probed[-1]
    sizes = (more + further_layers * (more - less) for less, more in zip(shallow.steady, deeper.steady, strict=True))
    steady = Steady(*(max(size, 0) for size in sizes))
    return DeepenedPass(shallow.forecast, deeper.forecast, further_layers), steady


def _in_half_precision(steady: Steady) -> Steady:
    """The optimizer keeps its state in float32, and adds a float32 copy of each weight that it trains."""
    return steady._replace(
        parameters=steady.parameters // 2,
        gradients=steady.gradients // 2,
        optimizer=steady.optimizer + steady.gradients,
        optimizer_scratch=steady.optimizer_scratch // 2,
    )
