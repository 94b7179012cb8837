"""The memory that a rank keeps from step to step. The optimizer's is calculated, since a step would change weights."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import paddle

from paddle_trainer.capture.census import Tally, held_models, take_census
from paddle_trainer.capture.parameters import get_num_params, parameter_bytes
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat import optimizer_state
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
from paddle_trainer.compat.storage import bytes_of
from paddle_trainer.language import Phrase, tr
from paddle_trainer.layout import Layout
from paddle_trainer.levers.choice import OFFLOAD_STATE
from paddle_trainer.planning import PlanningError
from paddle_trainer.planning.allocator import aligned
from paddle_trainer.planning.failures import failures_as
from paddle_trainer.planning.hosted_state import HostedState, ParameterState
from paddle_trainer.protocols import Optimizer, PaddleLayer, Tensor, UpstreamTrainer
from paddle_trainer.units import FLOAT32_BYTES

# The batch in use, and those that Paddle's loader has read ahead. On CUDA those wait in pinned memory instead.
BATCHES_HELD = {"gpu": 1, "other device": 3, "cpu": 6}  # no message: identifiers
_TENSOR_BATCHES_HELD = 8  # a collator's tensors are made on the device, and wait there
_COPIES_IN_A_CLIP = 3  # of one gradient, where `offload_optimizer_state` has them clipped one at a time


class Steady(NamedTuple):
    """Bytes of tensors that do not depend on the batch."""

    parameters: int
    gradients: int
    optimizer: int
    other: int
    optimizer_scratch: int  # what the optimizer's step adds while it runs
    buckets: int = 0  # the part of `other` that DataParallel keeps, to all-reduce gradients during backward
    largest_parameter: int = 0
    state_on_host: int = 0  # which visits the device in each update, and is no part of `total`

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.other

    def with_state_on_host(self, hosted: HostedState) -> "Steady":
        """Return the same with only what stays of the state. Call it before `with_all_reduce`."""
        scratch = self.optimizer_scratch + hosted.in_update
        return self._replace(optimizer=hosted.on_device, optimizer_scratch=scratch, state_on_host=hosted.on_host)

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


def can_offload_state(trainer: UpstreamTrainer) -> bool:
    """Tell whether `offload_optimizer_state` would move this trainer's state."""
    if get_recorder().device.is_cpu or Layout.of_trainer(trainer).offloads_optimizer:
        return False
    optimizer = innermost(trainer.optimizer)
    return optimizer_state.is_paddles(optimizer) and not optimizer_state.why_state_stays(optimizer)


def notes_on_steady(trainer: UpstreamTrainer) -> Iterator[str]:
    """Say what is calculated or left out."""
    args, layout = trainer.args, Layout.of_trainer(trainer)
    if getattr(args, "release_grads", False):
        yield tr("release_grads is not modelled: the real peak may be lower, by up to the gradients' size.")
    if layout.pipeline_degree > 1:
        yield tr(
            "This is stage {stage} of the pipeline. Each rank's plan is for its own stage.",
            stage=args.pipeline_parallel_rank,
        )
    if all_reduces_a_copy(layout):
        yield tr("One more copy of the gradients is counted, for their all-reduce.")


def steady_after_probes(
    trainer: UpstreamTrainer, set_aside: Sequence[Tensor], alignment: int, *, offloads: bool = False
) -> Steady:
    """Count a trainer's steady memory. If it `offloads`, that is with `offload_optimizer_state`.

    `set_aside` are parameters that the model will not have in training, and whose memory is left out.
    """
    args, layout = trainer.args, Layout.of_trainer(trainer)
    steady = _measure(trainer, _updated_by_this_rank(trainer), alignment, held_models(trainer), offloads=offloads)
    tally = Tally(get_recorder().device)
    tally.add(trainer.model.parameters())
    bytes_set_aside = tally.add([*set_aside, *map(gradient_of, set_aside)])
    steady = steady._replace(other=max(steady.other - bytes_set_aside, 0))
    recomputes = getattr(args, "recompute", getattr(args, "recompute_granularity", None))  # the last is PaddleFormers'
    reducing = steady.with_all_reduce(layout, recomputes=bool(recomputes))
    if reducing.buckets and has_stepped(trainer.optimizer):  # the buckets exist, and have been measured
        return steady
    return reducing


def steady_without_probes(trainer: UpstreamTrainer, *, has_gradients: bool, offloads: bool) -> Steady:
    """Count it inside `train`. Until a pass has made the gradients, all that is not frozen is taken to get one."""
    model, layout = trainer.model, Layout.of_trainer(trainer)
    if has_gradients or layout.sharding_stage:
        steady = _measure(trainer, _updated_by_this_rank(trainer), offloads=offloads)
    else:
        gradients = parameter_bytes(model, only_trainable=True)
        if layout.master_gradients:
            gradients = FLOAT32_BYTES * get_num_params(model, only_trainable=True)
        steady = _measure(trainer, _trainable(model), offloads=offloads)._replace(gradients=gradients)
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
    # no message: an identifier
    return BATCHES_HELD["other device"]


def _measure(
    trainer: UpstreamTrainer,
    updated: Sequence[Tensor | ParameterShape],
    alignment: int = 1,
    other_models: Sequence[PaddleLayer] = (),
    *,
    offloads: bool,
) -> Steady:
    recorder, optimizer = get_recorder(), trainer.optimizer
    census = take_census(trainer.model, optimizer, recorder.device, other_models)
    other = (recorder.live_bytes() or 0) - sum(census)
    state = census.optimizer
    if not has_stepped(optimizer):
        with _sizing_state_of(optimizer):
            sizes = state_sizes(optimizer, updated, is_cuda=recorder.device.is_cuda)
        state += max(sum(aligned(size, alignment) for size in sizes) - _loaded_bytes(optimizer), 0)
    largest = max(map(bytes_of, trainer.model.parameters()), default=0)
    scratch = 0
    if clip_copies_gradients(gradient_clip_of(optimizer)):
        scratch = census.gradients
    steady = Steady(census.parameters, census.gradients, state, other, scratch, largest_parameter=largest)
    switch = OFFLOAD_STATE if offloads else _upstreams_switch(trainer)
    if switch is None:
        return steady
    if offloads and scratch and _clips_one_at_a_time(optimizer):
        steady = steady._replace(optimizer_scratch=min(scratch, _COPIES_IN_A_CLIP * largest))
    return steady.with_state_on_host(_hosted_state(optimizer, switch, updated, alignment))


def _sizing_state_of(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    name = type(innermost(optimizer)).__name__
    return failures_as(PlanningError, Phrase("Cannot tell how much state {name} keeps ({cause}).", name=name))


def _loaded_bytes(optimizer: Optimizer) -> int:
    """Weigh what a checkpoint has put on the device. The first update makes the state of that, and not beside it."""
    if not optimizer_state.is_paddles(innermost(optimizer)):
        return 0
    return Tally(get_recorder().device).add(optimizer_state.loaded_state(innermost(optimizer)))


def _upstreams_switch(trainer: UpstreamTrainer) -> str | None:
    switch = Layout.of_trainer(trainer).upstream_offload
    if switch is None or get_recorder().device.is_cpu:
        return None
    optimizer = innermost(trainer.optimizer)
    if not isinstance(optimizer, paddle.optimizer.Adam | paddle.optimizer.AdamW):
        name = type(optimizer).__name__
        raise PlanningError(
            tr("{switch} is forecast for Adam and AdamW only, and not for {name}.", switch=switch, name=name)
        )
    return switch


def _clips_one_at_a_time(optimizer: Optimizer) -> bool:
    inner = innermost(optimizer)
    is_copying = optimizer_state.copying_clip(inner, None) is not None
    return is_copying and optimizer_state.treats_gradients_apart(inner, parameters_of(inner))


def _hosted_state(
    optimizer: Optimizer, switch: str, updated: Sequence[Tensor | ParameterShape], alignment: int
) -> HostedState:
    is_cuda = get_recorder().device.is_cuda
    state_for = functools.cache(functools.partial(ParameterState.of, optimizer, is_cuda=is_cuda, alignment=alignment))
    with _sizing_state_of(optimizer):
        states = [state_for(math.prod(parameter.shape), parameter.dtype) for parameter in updated]
    inner = innermost(optimizer)
    largest = max(map(bytes_of, parameters_of(inner)), default=0)
    return HostedState.of(switch, states, largest, is_elementwise=optimizer_state.is_elementwise(inner))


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
