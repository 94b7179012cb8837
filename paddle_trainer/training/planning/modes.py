"""What a trainer's arguments change about its memory, beyond what a pass of the bare model shows."""

import math
from typing import Any

from paddle_trainer.capture.layers import is_static
from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.planning.steady import Steady, has_stepped

_FLOAT32_BYTES = 4

# In these a pass is a collective, or the trainer changes the model when training starts. Each stack has its own names.
_UNSUPPORTED = {
    "tensor parallelism": ("tensor_parallel_degree", "tensor_model_parallel_size"),
    "pipeline parallelism": ("pipeline_parallel_degree", "pipeline_model_parallel_size"),
    "sequence parallelism": ("sep_parallel_degree", "sep_parallel_size", "context_parallel_degree"),
    "expert parallelism": ("use_expert_parallel",),
    "auto parallelism": ("enable_auto_parallel",),
    "a distributed data loader": ("distributed_dataloader",),
    "an offloaded optimizer": ("offload_optim", "tensorwise_offload_optimizer"),
}


def _sharding(args: Any) -> set[str]:
    return {getattr(option, "value", option) for option in args.sharding or ()}


def _shards(args: Any) -> int:
    degree: int = max(getattr(args, "sharding_parallel_degree", 0), getattr(args, "sharding_parallel_size", 0))
    return degree if degree > 0 else int(args.world_size)


def refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    if trainer.model is None:
        raise PlanningError("Probes run the model, and this trainer has none.")
    if is_static(trainer.model):  # its operators run on the executor's threads, in no fixed order
        raise PlanningError("Memory cannot be forecast for a model compiled with to_static. Plan before compiling it.")
    for mode, names in _UNSUPPORTED.items():
        values = [getattr(args, name, None) or 0 for name in names]
        if any(value is True or value > 1 for value in values):
            raise PlanningError(f"Memory cannot be forecast with {mode}.")
    if stages := _sharding(args) - {"stage1"}:
        raise PlanningError(f"Memory cannot be forecast with sharding={' '.join(sorted(stages))!r}.")


def adjust_steady(steady: Steady, trainer: Any, notes: list[str]) -> Steady:
    """Adds what the trainer sets up only when training starts, and a note for each figure that is calculated."""
    args = trainer.args
    if getattr(args, "release_grads", False):
        notes.append("release_grads is not modelled: the real peak may be lower, by up to the gradients' size.")
    if has_stepped(trainer.optimizer):
        return steady
    trained = [parameter for parameter in trainer.model.parameters() if not parameter.stop_gradient]
    elements = [math.prod(parameter.shape) for parameter in trained] or [1]
    if args.amp_master_grad and trainer.model_wrapped is trainer.model:
        steady = steady._replace(gradients=_FLOAT32_BYTES * sum(elements))
        notes.append("The float32 gradients of amp_master_grad are calculated.")
    if _sharding(args):
        share = 1 / _shards(args) + max(elements) / sum(elements)
        steady = steady._replace(optimizer=round(steady.optimizer * min(share, 1)))
        notes.append("The sharded optimizer's state is an upper bound: an even share, and the largest parameter's.")
    if args.world_size > 1 and (not _sharding(args) or _shards(args) < args.world_size):
        steady = steady._replace(other=steady.other + steady.gradients)
        notes.append("One more copy of the gradients is counted, under other, for their exchange between ranks.")
    return steady
