"""How much state visits the device at one time. It needs no Paddle."""

from paddle_trainer.units import MIB

PIECES_AT_ONCE = 3  # one arrives, one is updated and one leaves
ALIGNMENT = 4096  # elements. A kernel then vectorises each element as it would in the whole tensor, and rounds alike.
_SMALLEST = MIB // 4
_LARGEST = 32 * MIB  # a link is as fast as it gets well before that


def piece_bytes(largest_parameter: int) -> int:
    """Size the pieces so that they fit in the room that backward has just needed for that parameter's gradient."""
    return min(max(largest_parameter // PIECES_AT_ONCE, _SMALLEST), _LARGEST)
