"""Names a run, alike on every rank."""

import secrets
import time


def name_run(world_size: int) -> str:
    """`secrets` leaves Python's seeded generator alone, and differs between runs that share a seed."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
