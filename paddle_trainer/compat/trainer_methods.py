"""The private parts of a trainer that fitting needs."""

from paddle_trainer.compat.private import PrivateAttribute
from paddle_trainer.protocols import Batch, UpstreamTrainer

_PREPARE_INPUTS = PrivateAttribute("_prepare_inputs", "probing the loss for micro-batches")


def prepare_inputs(trainer: UpstreamTrainer, batch: Batch) -> Batch:
    """Put a batch on the device, as the trainer does before a pass."""
    prepared: Batch = _PREPARE_INPUTS.of(trainer)(batch)
    return prepared
