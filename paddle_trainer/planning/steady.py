"""The memory that a rank keeps from step to step. The optimizer's is calculated, since a step would change weights."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from paddle_trainer.capture.census import Tally, held_models, take_census
from paddle_trainer.capture.parameters import get_num_params, parameter_bytes
from paddle_trainer.capture.recorder import get_recorder
from paddle_trainer.compat.autograd import gradient_of
from paddle_trainer.compat.parallel import shard_of
from paddle_trainer.layout import Layout
from paddle_trainer.planning import PlanningError, in_brief
from paddle_trainer.protocols import Layer, Optimizer, Tensor, Trainer
from paddle_trainer.units import FLOAT32_BYTES

_WRAPPED = ("_inner_opt", "inner_optimizer", "_optim")
# The one in use, and those that Paddle's loader has read ahead. On CUDA those wait in pinned memory instead.
BATCHES_HELD = {"gpu": 1, "other device": 3, "cpu": 6}
_TENSOR_BATCHES_HELD = 8  # a collator's tensors are made on the device, and wait there


class Steady(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int
    other: int
    optimizer_scratch: int  # what the optimizer's step adds while it runs
    buckets: int = 0  # the part of `other` that DataParallel keeps, to exchange gradients during backward

    def exchanging_after_backward(self) -> "Steady":
        scratch = max(self.optimizer_scratch, self.buckets)
        return self._replace(other=self.other - self.buckets, optimizer_scratch=scratch, buckets=0)

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.other


class Share(NamedTuple):
    """A part of a parameter, for an optimizer to keep state for."""

    name: str
    shape: list[int]
    dtype: object


def measure_steady(
    model: Layer,
    optimizer: Optimizer,
    alignment: int,
    updated: Sequence[Tensor | Share] | None = None,
    set_aside: Sequence[Tensor] = (),
    others: Sequence[Layer] = (),
) -> Steady:
    """Call it after a pass. The optimizer has `updated`, or else each parameter that has a gradient.

    `set_aside` are parameters that the model will not have in training, and whose memory is left out. `others` are
    further models, such as a reference.
    """
    recorder = get_recorder()
    census = take_census(model, optimizer, recorder.device, others)
    tally = Tally(recorder.device)
    tally.add(model.parameters())
    other = (recorder.live_bytes() or 0) - sum(census) - tally.add([*set_aside, *map(gradient_of, set_aside)])
    inner, state = innermost(optimizer), census.optimizer
    if not has_stepped(optimizer):
        state += state_bytes(inner, with_gradients(model) if updated is None else list(updated), alignment)
    scratch = census.gradients * clip_copies_gradients(getattr(inner, "_grad_clip", None))
    return Steady(census.parameters, census.gradients, state, max(other, 0), scratch)


def has_stepped(optimizer: Optimizer) -> bool:
    """If so, its state exists and can be measured."""
    held = vars(innermost(optimizer))
    has_made_state = (made for name, made in held.items() if name.startswith("_already_create_accumul"))
    return any(held.get("_accumulators", {}).values()) or any(has_made_state)


def sizes_to_come(trainer: Trainer, steady: Steady) -> list[int]:
    """Of the gradients and the optimizer's state, before the first step. Each is taken to be in float32."""
    if trainer.optimizer is not None and has_stepped(trainer.optimizer):
        return []
    sizes = [FLOAT32_BYTES * math.prod(each.shape) for each in trainer.model.parameters() if not each.stop_gradient]
    return sizes * ((steady.gradients + steady.optimizer) // max(sum(sizes), 1))


def batches_held(loader_workers: int = 0, *, are_tensors: bool = False, wait_on_host: bool = False) -> int:
    """It does not count the shared memory of the loader's workers."""
    if get_recorder().device.is_cpu:
        return 0 if loader_workers else BATCHES_HELD["cpu"]
    if are_tensors and not loader_workers:
        return _TENSOR_BATCHES_HELD
    return BATCHES_HELD["gpu" if wait_on_host else "other device"]


def with_gradients(model: Layer) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if gradient_of(parameter) is not None]


def innermost(optimizer: Optimizer) -> Optimizer:
    inner = next(
        (vars(optimizer)[name] for name in _WRAPPED if vars(optimizer).get(name, optimizer) is not optimizer), None
    )
    return optimizer if inner is None else innermost(inner)


def state_bytes(optimizer: Any, parameters: Sequence[Tensor | Share], alignment: int = 1) -> int:
    """Lets a copy of the optimizer set up its state, and notes each request in place of granting it."""
    is_cuda = get_recorder().device.is_cuda  # other kernels may bring what was made on the host over
    sizes = []

    def note(
        name: str, param: Share, dtype: object = None, fill_value: float = 0, shape: Sequence[int] = (), **more: object
    ) -> None:
        if not (is_cuda and more.get("device") == "cpu"):
            item_bytes = paddle.empty([0], dtype or param.dtype).element_size()
            sizes.append(math.ceil(math.prod(shape or param.shape) * item_bytes / alignment) * alignment)

    def note_master_weight(parameter: Share) -> Share:
        master = Share(f"{parameter.name}_master", parameter.shape, paddle.float32)
        if parameter.name not in optimizer._master_weights:  # sharding's wrappers make them at once
            note("master", master)
        return master

    try:
        made = copy.copy(optimizer)
        # It also notes which parameters it has seen, under names that differ between versions.
        vars(made).update({name: copy.copy(kept) for name, kept in vars(made).items() if isinstance(kept, set | dict)})
        made._add_accumulator, made._create_master_weight = note, note_master_weight
        made._create_accumulators(paddle.static.default_main_program().global_block(), parameters)
    except Exception as error:
        name = type(optimizer).__name__
        raise PlanningError(f"Cannot tell how much state {name} keeps ({in_brief(error)}).") from error
    return sum(sizes)


def clip_copies_gradients(clip: object) -> bool:
    """Clipping makes new gradients or works in place, depending on its kind and on Paddle's version."""
    if not isinstance(clip, paddle.nn.ClipGradByGlobalNorm | paddle.nn.ClipGradByNorm | paddle.nn.ClipGradByValue):
        return False
    gradient = paddle.full([2], 1e9)
    [(_, clipped)] = clip([(paddle.ones([2]), gradient)])
    return clipped is not gradient


def steady_after_probes(trainer: Trainer, set_aside: Sequence[Tensor], alignment: int, notes: list[str]) -> Steady:
    """With a note for what is calculated or left out."""
    args, layout, wrapped = trainer.args, Layout.of_trainer(trainer), trainer.model_wrapped
    updated, others = _updated(trainer, layout), held_models(trainer)
    steady = measure_steady(trainer.model, trainer.optimizer, alignment, updated, set_aside, others)
    if getattr(args, "release_grads", False):
        notes.append("release_grads is not modelled: the real peak may be lower, by up to the gradients' size.")
    if layout.pipeline_degree > 1:
        notes.append(
            f"This is stage {args.pipeline_parallel_rank} of the pipeline. Each rank's plan is for its own stage."
        )
    if layout.data_degree == 1 or layout.sharding_stage >= 2:  # sharding reduces its own buffers in place
        return steady
    notes.append("One more copy of the gradients is counted, for their all-reduce.")
    with_buckets = steady._replace(other=steady.other + steady.gradients, buckets=steady.gradients)
    recomputes = getattr(args, "recompute", getattr(args, "recompute_granularity", None))  # the last is PaddleFormers'
    if not isinstance(wrapped, paddle.DataParallel) or recomputes or layout.master_gradients:
        return with_buckets.exchanging_after_backward()
    return steady if has_stepped(trainer.optimizer) else with_buckets


def steady_without_probes(trainer: Trainer, *, has_gradients: bool) -> Steady:
    """Inside `train`. Until a pass has made the gradients, all that is not frozen is taken to get one."""
    model, layout = trainer.model, Layout.of_trainer(trainer)
    if has_gradients or layout.sharding_stage:
        steady = measure_steady(model, trainer.optimizer, 1, _updated(trainer, layout))
    else:
        trained = [each for each in model.parameters() if not each.stop_gradient]
        in_float32 = FLOAT32_BYTES * get_num_params(model, only_trainable=True)
        gradients = in_float32 if layout.master_gradients else parameter_bytes(model, only_trainable=True)
        steady = measure_steady(model, trainer.optimizer, 1, trained)._replace(gradients=gradients)
    return steady._replace(other=0)  # the pass may have left anything


def _updated(trainer: Trainer, layout: Layout) -> Sequence[Tensor | Share]:
    """What this rank's optimizer keeps state for. Stage 2 leaves a gradient only on those."""
    trained = with_gradients(trainer.model)
    if layout.sharding_stage == 3:
        return [_shard(parameter) for parameter in trainer.model.parameters() if not parameter.stop_gradient]
    if layout.sharding_stage != 1:
        return trained
    listed = set(map(id, innermost(trainer.optimizer)._parameter_list))
    if listed & set(map(id, trainer.model.parameters())):
        return [parameter for parameter in trained if id(parameter) in listed]
    # With split_param or fused tensors, it has slices of a buffer in place of parameters.
    return [Share(each.name, [math.prod(each.shape) // layout.sharding_degree or 1], each.dtype) for each in trained]


def _shard(parameter: Tensor) -> Tensor | Share:
    shard = shard_of(parameter)
    return parameter if shard is None else Share(f"slice@{parameter.name}", list(shard.shape), shard.dtype)
