"""The memory that a rank keeps from step to step. The optimizer's is calculated, since a step would change weights."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import paddle

from paddle_trainer.capture.census import Tally, held_models, take_census
from paddle_trainer.capture.parameters import get_num_params, parameter_bytes
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import gradient_of
from paddle_trainer.compat.optimizers import (
    ParameterShape,
    gradient_clip_of,
    has_stepped,
    innermost,
    parameters_of,
    state_sizes,
)
from paddle_trainer.compat.parallel import shard_of
from paddle_trainer.layout import Layout
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocator import aligned
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.protocols import PaddleLayer, Tensor, UpstreamTrainer
from paddle_trainer.units import FLOAT32_BYTES

# The batch in use, and those that Paddle's loader has read ahead. On CUDA those wait in pinned memory instead.
BATCHES_HELD = {"gpu": 1, "other device": 3, "cpu": 6}
_TENSOR_BATCHES_HELD = 8  # a collator's tensors are made on the device, and wait there


class Steady(NamedTuple):
    """Bytes of tensors that do not depend on the batch."""

    parameters: int
    gradients: int
    optimizer: int
    other: int
    optimizer_scratch: int  # what the optimizer's step adds while it runs
    buckets: int = 0  # the part of `other` that DataParallel keeps, to all-reduce gradients during backward

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.other

    def with_all_reduce(self, layout: Layout, *, recomputes: bool) -> "Steady":
        """Add the copy of the gradients that data parallelism takes. `recomputes` is upstream's own setting."""
        if not all_reduces_a_copy(layout):
            return self
        with_buckets = self._replace(other=self.other + self.gradients, buckets=self.gradients)
        if recomputes or layout.master_gradients or layout.split_model_modes or layout.sharding_stage:
            return with_buckets.reducing_after_backward()
        return with_buckets

    def reducing_after_backward(self) -> "Steady":
        """Return the same for a trainer that copies the gradients only for a moment, just before the update."""
        scratch = max(self.optimizer_scratch, self.buckets)
        return self._replace(other=self.other - self.buckets, optimizer_scratch=scratch, buckets=0)


def all_reduces_a_copy(layout: Layout) -> bool:
    return layout.data_degree > 1 and layout.sharding_stage < 2  # the higher stages reduce their own buffers in place


def clip_copies_gradients(clip: object) -> bool:
    """Tell whether clipping makes new gradients. It may work in place, depending on its kind and Paddle's version."""
    if not isinstance(clip, paddle.nn.ClipGradByGlobalNorm | paddle.nn.ClipGradByNorm | paddle.nn.ClipGradByValue):
        return False
    gradient = paddle.full([2], 1e9)
    [(_, clipped)] = clip([(paddle.ones([2]), gradient)])
    return clipped is not gradient


def steady_after_probes(
    trainer: UpstreamTrainer, set_aside: Sequence[Tensor], alignment: int, notes: list[str]
) -> Steady:
    """Count a trainer's steady memory, and add a note for what is calculated or left out.

    `set_aside` are parameters that the model will not have in training, and whose memory is left out.
    """
    args, layout = trainer.args, Layout.of_trainer(trainer)
    steady = _measure(trainer, _updated_by_this_rank(trainer), alignment, held_models(trainer))
    tally = Tally(get_recorder().device)
    tally.add(trainer.model.parameters())
    bytes_set_aside = tally.add([*set_aside, *map(gradient_of, set_aside)])
    steady = steady._replace(other=max(steady.other - bytes_set_aside, 0))
    if getattr(args, "release_grads", False):
        notes.append("release_grads is not modelled: the real peak may be lower, by up to the gradients' size.")
    if layout.pipeline_degree > 1:
        stage = args.pipeline_parallel_rank
        notes.append(f"This is stage {stage} of the pipeline. Each rank's plan is for its own stage.")
    if all_reduces_a_copy(layout):
        notes.append("One more copy of the gradients is counted, for their all-reduce.")
    recomputes = getattr(args, "recompute", getattr(args, "recompute_granularity", None))  # the last is PaddleFormers'
    reducing = steady.with_all_reduce(layout, recomputes=bool(recomputes))
    if reducing.buckets and has_stepped(trainer.optimizer):  # the buckets exist, and have been measured
        return steady
    return reducing


def steady_without_probes(trainer: UpstreamTrainer, *, has_gradients: bool) -> Steady:
    """Count it inside `train`. Until a pass has made the gradients, all that is not frozen is taken to get one."""
    model, layout = trainer.model, Layout.of_trainer(trainer)
    if has_gradients or layout.sharding_stage:
        steady = _measure(trainer, _updated_by_this_rank(trainer))
    else:
        gradients = parameter_bytes(model, only_trainable=True)
        if layout.master_gradients:
            gradients = FLOAT32_BYTES * get_num_params(model, only_trainable=True)
        steady = _measure(trainer, _trainable(model))._replace(gradients=gradients)
    return steady._replace(other=0)  # the pass may have left anything


def sizes_to_come(trainer: UpstreamTrainer, steady: Steady) -> list[int]:
    """List the sizes of the gradients and the state that the first step will make. Each is taken to be in float32."""
    if trainer.optimizer is not None and has_stepped(trainer.optimizer):
        return []
    sizes = [FLOAT32_BYTES * math.prod(parameter.shape) for parameter in _trainable(trainer.model)]
    copies = (steady.gradients + steady.optimizer) // max(sum(sizes), 1)
    return sizes * copies


def batches_held(loader_workers: int = 0, *, are_tensors: bool = False, wait_on_host: bool = False) -> int:
    """Count the batches on the current device. The shared memory of the loader's workers is left out."""
    if get_recorder().device.is_cpu:
        return 0 if loader_workers else BATCHES_HELD["cpu"]
    if are_tensors and not loader_workers:
        return _TENSOR_BATCHES_HELD
    if wait_on_host:
        return BATCHES_HELD["gpu"]
    return BATCHES_HELD["other device"]


def _measure(
    trainer: UpstreamTrainer,
    updated: Sequence[Tensor | ParameterShape],
    alignment: int = 1,
    other_models: Sequence[PaddleLayer] = (),
) -> Steady:
    recorder, optimizer = get_recorder(), trainer.optimizer
    census = take_census(trainer.model, optimizer, recorder.device, other_models)
    other = (recorder.live_bytes() or 0) - sum(census)
    state = census.optimizer
    if not has_stepped(optimizer):
        name = type(innermost(optimizer)).__name__
        with failures_as(PlanningError, f"Cannot tell how much state {name} keeps ({{}})."):
            sizes = state_sizes(optimizer, updated, is_cuda=recorder.device.is_cuda)
        state += sum(aligned(size, alignment) for size in sizes)
    scratch = 0
    if clip_copies_gradients(gradient_clip_of(optimizer)):
        scratch = census.gradients
    return Steady(census.parameters, census.gradients, state, other, scratch)


def _trainable(model: PaddleLayer) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if not parameter.stop_gradient]


def _updated_by_this_rank(trainer: UpstreamTrainer) -> Sequence[Tensor | ParameterShape]:
    """List what this rank's optimizer keeps state for. Sharding stage 2 leaves a gradient only on those."""
    model, layout = trainer.model, Layout.of_trainer(trainer)
    if layout.sharding_stage == 3:
        return [_own_shard(parameter) for parameter in _trainable(model)]
    trained = [parameter for parameter in model.parameters() if gradient_of(parameter) is not None]
    if layout.sharding_stage != 1:
        return trained
    listed = set(map(id, parameters_of(innermost(trainer.optimizer))))
    if listed & set(map(id, model.parameters())):
        return [parameter for parameter in trained if id(parameter) in listed]
    # With split_param or fused tensors, it has slices of a buffer in place of parameters.
    slices = []
    for parameter in trained:
        elements = max(math.prod(parameter.shape) // layout.sharding_degree, 1)
        slices.append(ParameterShape(parameter.name, [elements], parameter.dtype))
    return slices


def _own_shard(parameter: Tensor) -> Tensor | ParameterShape:
    shard = shard_of(parameter)
    if shard is None:
        return parameter
    return ParameterShape(f"slice@{parameter.name}", list(shard.shape), shard.dtype)
