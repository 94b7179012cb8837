"""The private parts of a trainer and its optimizer that fitting needs."""

from paddle_trainer.compat.private import PrivateAttribute
from paddle_trainer.protocols import Batch, Optimizer, Trainer

_PREPARE_INPUTS = PrivateAttribute("_prepare_inputs", "probing the loss for micro-batches")
_GRADIENT_CLIP = PrivateAttribute("_grad_clip", "a budget's check of the optimizer")


def prepare_inputs(trainer: Trainer, batch: Batch) -> Batch:
    """Put a batch on the device, as the trainer does before a pass."""
    prepared: Batch = _PREPARE_INPUTS.of(trainer)(batch)
    return prepared


def gradient_clip_of(optimizer: Optimizer) -> object:
    """Return what clips the gradients of one of Paddle's optimizers, or None."""
    return _GRADIENT_CLIP.of(optimizer)
