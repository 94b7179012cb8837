"""How much state there is, and how much of it visits the device at one time. It needs no Paddle."""

from paddle_trainer.layout import Layout
from paddle_trainer.trace.records import Model
from paddle_trainer.units import FLOAT32_BYTES, MIB

ADAM_BYTES = 2 * FLOAT32_BYTES  # for each weight. It is the guess wherever an optimizer cannot be asked.
PIECES_AT_ONCE = 3  # one arrives, one is updated and one leaves
ALIGNMENT = 4096  # elements. A kernel then vectorises each element as it would in the whole tensor, and rounds alike.
_SMALLEST = MIB // 4
_LARGEST = 32 * MIB  # a link is as fast as it gets well before that


def adam_bytes(model: Model, layout: Layout) -> int:
    """Count Adam's two moments, and the master weights of AMP O2, before any sharding."""
    return (ADAM_BYTES + FLOAT32_BYTES * layout.casts_parameters) * model.trainable_parameters


def piece_bytes(largest_parameter: int) -> int:
    """Size the pieces so that they fit in the room that backward has just needed for that parameter's gradient."""
    return min(max(largest_parameter // PIECES_AT_ONCE, _SMALLEST), _LARGEST)
