"""What a trainer's arguments change about its memory, beyond what a pass of the bare model shows."""

import math
from typing import Any

from paddle_trainer.capture.layers import is_static
from paddle_trainer.planning.errors import PlanningError
from paddle_trainer.planning.steady import Steady, has_stepped
from paddle_trainer.training.parallel import sharding_degree, sharding_stages, split_model_modes

_FLOAT32_BYTES = 4

# With these a pass is a collective, or the trainer moves the optimizer's state when training starts.
_UNSUPPORTED_FLAGS = {
    "distributed_dataloader": "a distributed data loader",
    "offload_optim": "an offloaded optimizer",
    "tensorwise_offload_optimizer": "an offloaded optimizer",
}


def refuse_unsupported(trainer: Any) -> None:
    args = trainer.args
    if trainer.model is None:
        raise PlanningError("Probes run the model, and this trainer has none.")
    if is_static(trainer.model):  # its operators run on the executor's threads, in no fixed order
        raise PlanningError("Memory cannot be forecast for a model compiled with to_static. Plan before compiling it.")
    flagged = [mode for name, mode in _UNSUPPORTED_FLAGS.items() if getattr(args, name, False)]
    if modes := split_model_modes(args) + flagged:
        raise PlanningError(f"Memory cannot be forecast with {modes[0]}.")
    if stages := sharding_stages(args) - {"stage1"}:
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
    if sharding_stages(args):
        share = 1 / sharding_degree(args) + max(elements) / sum(elements)
        steady = steady._replace(optimizer=round(steady.optimizer * min(share, 1)))
        notes.append("The sharded optimizer's state is an upper bound: an even share, and the largest parameter's.")
    if args.world_size > 1 and (not sharding_stages(args) or sharding_degree(args) < args.world_size):
        steady = steady._replace(other=steady.other + steady.gradients)
        notes.append("One more copy of the gradients is counted, under other, for their exchange between ranks.")
    return steady
